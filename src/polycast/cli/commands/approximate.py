"""polycast approximate"""

from pathlib import Path
from typing import Annotated

from typer import Option

from polycast.base.errors import InputError
from polycast.cli.describe import describe_result, estimate_costs, print_costs, print_piecewise
from polycast.cli.execution import ExecutionOptions
from polycast.cli.options import (
    BoxOptions,
    InputScale,
    Json,
    ModelOptions,
    Output,
    OutputScale,
    check_output,
    make_vector_option,
)
from polycast.cli.output import write_json
from polycast.cli.terminal import print_diagnostic, print_text

EXAMPLES = """
polycast approximate model.onnx --lower -1 --upper 1 --tol 1e-3 -o model.npz
polycast approximate model.onnx --lower -1,0 --upper 1,2 --order 4 --json
polycast approximate model.onnx --box property.vnnlib --tol 0.01 --max-pieces 64
polycast approximate model.onnx --points states.csv --tol 1e-3
polycast approximate adc.onnx --lower 0 --upper 4095 --tol 0.1 --precision int32 --input-scale 1
"""


def command(
    source: ModelOptions,
    region: BoxOptions,
    work: ExecutionOptions,
    points: Annotated[
        Path | None,
        Option(metavar="FILE", help="Sample points in place of a box; the error is only observed."),
    ] = None,
    tol: Annotated[
        str | None, make_vector_option("--tol", "The error to prove, per output")
    ] = None,
    order: Annotated[
        int | None, Option(metavar="N", help="The highest degree; with --tol, chosen if not given.")
    ] = None,
    precision: Annotated[
        str | None,
        Option(metavar="TYPE", help="int32, float or double: --tol covers such C code's rounding."),
    ] = None,
    input_scale: InputScale = None,
    output_scale: OutputScale = None,
    max_bytes: Annotated[
        int | None, Option(metavar="N", help="A flash budget for the C code and its data.")
    ] = None,
    monotone: Annotated[
        str | None, Option(metavar="INPUTS", help="Prove every output monotone in these inputs.")
    ] = None,
    blend: Annotated[
        bool, Option("--blend", help="Mix neighbouring pieces, so that the result is continuous.")
    ] = False,
    through: Annotated[
        str | None, make_vector_option("--through", "A point at which to equal the model")
    ] = None,
    rotate: Annotated[bool, Option(help="Allow rotated axes, if that is smaller.")] = True,
    clip: Annotated[bool, Option(help="Allow an exact final clip, if that is smaller.")] = True,
    max_pieces: Annotated[int, Option(metavar="N", help="Give up past this many pieces.")] = 10_000,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="By default 120 with --tol, and 10 without.")
    ] = None,
    output: Output = None,
    partial: Annotated[
        Path | None, Option(metavar="FILE", help="If --tol is not met, save what was reached here.")
    ] = None,
    json: Json = False,
) -> None:
    """Fit polynomials to a model over a box, and prove their error.

    With --tol, the box is split until the proved error is that small; if a limit comes first, the
    command fails and leaves -o alone. With --order alone, there is one polynomial. Several rows in
    --lower and --upper, or several boxes in --box, give their union. With --points, a table or a
    .npy file, there is one polynomial, whose error is observed on held-out points and not proved.
    """
    from polycast.api.approximate import approximate
    from polycast.cli.values import read_indices, read_optional_vector, read_points
    from polycast.regions.budget import BudgetError

    if points is not None and region.is_provided:
        raise InputError("Give either --points or a box (--lower and --upper, or --box), not both.")
    if partial is not None:
        check_output(
            partial, [output, points, tol, through, *vars(source).values(), *vars(region).values()]
        )
    model = source.load()
    names = model.input_names
    domain = region.load_union(names) if points is None else read_points(points, names)
    point = read_optional_vector(through, model.input_names, "--through")
    tolerance = read_optional_vector(tol, model.output_names, "--tol")
    try:
        with work.start_executor(output, partial) as where:
            q = approximate(
                model,
                domain,
                order,
                tolerance,
                precision=precision,
                input_scale=read_optional_vector(input_scale, model.input_names, "--input-scale"),
                output_scale=read_optional_vector(
                    output_scale, model.output_names, "--output-scale"
                ),
                max_bytes=max_bytes,
                monotone=read_indices(monotone, model.input_names, "--monotone"),
                blend=blend,
                through=point,
                rotate=rotate,
                clip=clip,
                max_pieces=max_pieces,
                time_limit="auto" if time_limit is None else time_limit,
                **where,
            )
    except BudgetError as error:
        if partial is not None and error.result is not None:
            error.result.save(partial)
            print_diagnostic(f"Saved what was reached to {partial}")
        raise
    if output is not None:
        q.save(output)
    costs = estimate_costs(q, model, precision or "float")
    if json:
        write_json(describe_result(q, terms=output is None) | {"cost": costs, "file": output})
        return
    print_piecewise(q, max_terms=12 if output is None else 6)
    print_costs(costs)
    if output is not None:
        print_text(f"\nSaved {output}")
