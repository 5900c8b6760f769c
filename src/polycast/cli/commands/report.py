"""polycast report"""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from typer import Option

from polycast.cli.options import BoxOptions, Json, ModelOptions, SavedFile
from polycast.cli.output import write_json
from polycast.cli.terminal import print_text

EXAMPLES = """
polycast report controller.npz --model controller.onnx -o report.html
polycast report taylor.npz --model controller.onnx --lower -0.5 --upper 0.5 -o report.html
"""


@dataclass
class _OptionalModel(ModelOptions):
    model: Annotated[
        Path | None, Option("--model", metavar="MODEL", help="The model to compare with.")
    ] = None  # type: ignore[assignment]


def command(
    saved: SavedFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The page to write.")],
    source: _OptionalModel,
    region: BoxOptions,
    draw: Annotated[
        str | None,
        Option(metavar="OUTPUTS", help="Draw these outputs (0,2); by default the three worst."),
    ] = None,
    json: Json = False,
) -> None:
    """Write one HTML page on a saved polynomial, and how well it matches its model."""
    from polycast.api.load import load
    from polycast.cli.values import read_indices
    from polycast.polynomial.representation import as_representation
    from polycast.report import write_report

    result = load(saved)
    representation = as_representation(result, partial=True)
    verdict = write_report(
        result,
        output,
        model=None if source.model is None else source.load(),
        box=region.load(representation.input_names) if region.is_provided else None,
        outputs=read_indices(draw, representation.output_names, "--draw"),
    )
    if json:
        write_json({"output": output, **verdict._asdict()})
    else:
        print_text(f"{verdict.status}. {verdict.claim}\nWrote {output}.")
