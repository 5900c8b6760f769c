"""polycast bounds"""

from typing import TYPE_CHECKING, Annotated

from typer import Option

from polycast.cli.execution import ExecutionOptions
from polycast.cli.options import BoxOptions, Json, ModelOptions
from polycast.cli.output import write_json
from polycast.cli.terminal import print_table, print_text

if TYPE_CHECKING:
    from polycast.graph.model import Model
    from polycast.regions.bounds import Bounds

EXAMPLES = """
polycast bounds model.onnx --lower -1 --upper 1
polycast bounds model.onnx --box property.vnnlib --rtol 0.1 --json
"""


def command(
    source: ModelOptions,
    region: BoxOptions,
    work: ExecutionOptions,
    rtol: Annotated[
        float, Option(metavar="X", help="How much wider than the true range a bound may be.")
    ] = 0.01,
    time_limit: Annotated[float, Option(metavar="SECONDS", help="Give up after this long.")] = 60.0,
    json: Json = False,
) -> None:
    """Prove the range of each output of a model over a box.

    Also gives the extremes that were observed, and their inputs. If time runs out before --rtol is
    met, the wider bounds that were proved are printed, and the command fails.
    """
    from polycast.regions.bounds import bounds
    from polycast.regions.budget import BudgetError

    model = source.load()
    box = region.load(model.input_names)
    try:
        with work.start_executor() as keywords:
            result = bounds(model, box, rtol, time_limit=time_limit, **keywords)
    except BudgetError as error:
        if error.result is not None:
            _print_bounds(model, error.result, json, tight=False)
        raise
    _print_bounds(model, result, json, tight=True)


def _print_bounds(model: Model, result: Bounds, json: bool, tight: bool) -> None:
    from polycast.base.arrays import format_list

    attained, names = result.observed, model.output_names
    if json:
        proved = {"lower": result.lower, "upper": result.upper}
        observed = {"lower": attained.lower, "upper": attained.upper}
        observed |= {"argmin": result.argmin, "argmax": result.argmax}
        labels = {"input_names": model.input_names, "output_names": names}
        status = {"tight": tight, "undecided_fraction": result.undecided_fraction}
        write_json(labels | {"proved": proved, "observed": observed} | status)
        return
    ends = (map(repr, side.tolist()) for side in (result.lower, result.upper))
    print_table(["output", "proved lower", "proved upper"], zip(names, *ends, strict=True))
    print_text()
    lowest, highest = (
        [format_list([f"{x:.6g}" for x in point], 6) for point in points]
        for points in (result.argmin, result.argmax)
    )
    rows = zip(names, attained.lower, lowest, attained.upper, highest, strict=True)
    print_table(["output", "observed minimum", "at", "observed maximum", "at"], rows)
