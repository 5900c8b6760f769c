"""polycast certify"""

from typing import Annotated

from typer import Option

from polycast.cli.execution import ExecutionOptions
from polycast.cli.options import BoxOptions, Json, ModelOptions, SavedFile
from polycast.cli.output import write_json
from polycast.cli.terminal import print_table, print_text

EXAMPLES = """
polycast certify model.onnx taylor.npz --lower -0.1 --upper 0.1
polycast certify model.onnx taylor.npz --box property.vnnlib --json
polycast certify model.onnx pieces.npz --rtol 0.01
"""


def command(
    source: ModelOptions,
    saved: SavedFile,
    region: BoxOptions,
    work: ExecutionOptions,
    rtol: Annotated[
        float, Option(metavar="X", help="Stop when the proved error is this near the observed.")
    ] = 0.1,
    time_limit: Annotated[
        float, Option(metavar="SECONDS", help="Stop tightening the bound after this long.")
    ] = 10.0,
    json: Json = False,
) -> None:
    """Prove how far a saved polynomial can be from a model over a box.

    A piecewise polynomial has its own box. For one made with --wrt, --lower and --upper are over
    those inputs, and the others stay fixed.
    """
    from polycast.api.load import load
    from polycast.polynomial.representation import as_representation
    from polycast.regions.certify import certificate

    model, p = source.load(), as_representation(load(saved))
    names = p.input_names if p.fixed_inputs and region.box is None else model.input_names
    box = None if p.box is not None and not region.is_provided else region.load(names)
    with work.start_executor() as keywords:
        result = certificate(model, p, box, rtol, time_limit=time_limit, **keywords)
    if json:
        labels = {"input_names": model.input_names, "output_names": model.output_names}
        write_json(labels | result._asdict())
        return
    proved = map(repr, result.error_bound.tolist())
    rows = zip(model.output_names, proved, result.observed_error, strict=True)
    print_table(["output", "proved error", "observed error"], rows, digits=3)
    if not result.tight:
        print_text("\nThe search stopped short of --rtol. The bounds are proved, but may be loose.")
