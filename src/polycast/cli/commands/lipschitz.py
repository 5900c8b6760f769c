"""polycast lipschitz"""

from typing import Annotated

from typer import Option

from polycast.base.errors import format_list
from polycast.cli.execution import ExecutionOptions
from polycast.cli.options import BoxOptions, Json, ModelOptions
from polycast.cli.output import write_json
from polycast.cli.terminal import print_text

EXAMPLES = """
polycast lipschitz model.onnx --lower -1 --upper 1
polycast lipschitz model.onnx --box property.vnnlib --norm 2 --rtol 0.05 --json
"""


def command(
    source: ModelOptions,
    region: BoxOptions,
    execution: ExecutionOptions,
    norm: Annotated[
        float, Option(metavar="1|2|inf", help="The norm of the inputs and the outputs.")
    ] = float("inf"),
    rtol: Annotated[
        float, Option(metavar="X", help="Stop when the proved value is this near the attained.")
    ] = 0.01,
    time_limit: Annotated[
        float, Option(metavar="SECONDS", help="Stop tightening the bound after this long.")
    ] = 10.0,
    json: Json = False,
) -> None:
    """Prove a Lipschitz constant of a model over a box.

    Also gives the largest slope that was attained, and its input.
    """
    from polycast.api.lipschitz import bound_lipschitz_constant

    model = source.load()
    box = region.load(model.input_names)
    with execution.start_executor() as options:
        result = bound_lipschitz_constant(model, box, norm, rtol, time_limit=time_limit, **options)
    if json:
        write_json({"input_names": model.input_names, "norm": f"{norm:g}"} | result._asdict())
        return
    point = [f"{name} = {x:.6g}" for name, x in zip(model.input_names, result.point, strict=True)]
    print_text(f"Lipschitz constant in the {norm:g}-norm")
    print_text(f"Proved:   at most {result.upper!r}")
    print_text(f"Attained: {result.lower:.6g}, at {format_list(point)}")
    if not result.tight:
        print_text("\nThe search stopped short of --rtol. The bound is proved, but may be loose.")
