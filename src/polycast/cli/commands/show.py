"""polycast show"""

from typing import Annotated

from typer import Option

from polycast.cli.describe import describe_result, print_result
from polycast.cli.loops import LOOP_KINDS, show_loop_result
from polycast.cli.options import Json, SavedFile
from polycast.cli.output import write_json

EXAMPLES = """
polycast show model.npz
polycast show model.npz --all --digits 17
polycast show model.npz --json
"""


def command(
    saved: SavedFile,
    terms: Annotated[int, Option(min=1, metavar="N", help="Terms to print per output.")] = 12,
    everything: Annotated[bool, Option("--all", help="Print every term and output.")] = False,
    digits: Annotated[
        int, Option(min=1, max=17, metavar="N", help="Digits to print per coefficient.")
    ] = 6,
    json: Json = False,
) -> None:
    """Print a saved result.

    --json gives every term, with all its digits.
    """
    from polycast.api.load import load

    result = load(saved)
    if result.kind in LOOP_KINDS:
        show_loop_result(result, json)
    elif json:
        write_json(describe_result(result))
    else:
        print_result(result, None if everything else terms, digits)
