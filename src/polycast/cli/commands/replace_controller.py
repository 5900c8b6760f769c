"""polycast replace-controller"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from polycast.base.errors import InputError
from polycast.cli.commands.verify import VIOLATED_EXIT_STATUS
from polycast.cli.describe import describe_result
from polycast.cli.execution import ExecutionOptions
from polycast.cli.loops import LoopOptions
from polycast.cli.options import InputScale, Json, OutputScale, make_vector_option
from polycast.cli.output import write_json
from polycast.cli.terminal import print_diagnostic, print_table, print_text

if TYPE_CHECKING:
    from polycast.dynamics import ProvedController
    from polycast.graph.cost import Cost

EXAMPLES = """
polycast replace-controller loop.toml -o controller.c
polycast replace-controller loop.toml --precision int32 -o controller.c --save controller.npz
polycast replace-controller loop.toml --tol inf --plot tube.png --json
"""


def command(
    source: LoopOptions,
    execution: ExecutionOptions,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The C file to write, or a .npz to save."),
    ] = None,
    tol: Annotated[
        str | None,
        make_vector_option("--tol", "Largest distance from the original (5% of its range), or inf"),
    ] = None,
    precision: Annotated[
        str, Option(metavar="float|double|int32", help="The arithmetic of the C code.")
    ] = "float",
    input_scale: InputScale = None,
    output_scale: OutputScale = None,
    name: Annotated[str | None, Option(metavar="WORD", help="The C function's name.")] = None,
    save: Annotated[
        Path | None, Option(metavar="FILE", help="Also save the result, with its proof, as .npz.")
    ] = None,
    json: Json = False,
) -> None:
    """Replace a loop's controller by small C code that is proved to meet the requirements.

    The exit status is 3 if nothing is proved and the original violates a requirement too.
    """
    import math

    from polycast.cli.values import read_optional_vector
    from polycast.dynamics import ReplacementError, replace_controller
    from polycast.importers import load_model

    if execution.checkpoint is not None:
        raise InputError("replace-controller makes many short proofs, and takes no --checkpoint.")
    problem = source.load(output, save)
    if problem.loop.controller is None:
        raise InputError(f'{source.path} has no controller to replace. Add controller = "FILE".')
    original = load_model(problem.loop.controller)
    is_unlimited = tol is not None and tol.strip().lower() == "inf"
    inputs, outputs = original.input_names, original.output_names
    tolerance = math.inf if is_unlimited else read_optional_vector(tol, outputs, "--tol")
    try:
        with execution.start_executor() as options:
            q = replace_controller(
                *problem.arguments,
                tol=tolerance,
                precision=precision,
                input_scale=read_optional_vector(input_scale, inputs, "--input-scale"),
                output_scale=read_optional_vector(output_scale, outputs, "--output-scale"),
                time_limit=source.time_limit,
                executor=options["executor"],
            )
    except ReplacementError as error:
        if error.counterexample is None:
            raise
        print_diagnostic(f"Error: {error}")
        raise Exit(VIOLATED_EXIT_STATUS) from None
    if save is not None:
        q.save(save)
    if output is not None and output.suffix.lower() == ".npz":
        q.save(output)
    elif output is not None:
        q.export("c", output, **({} if name is None else {"name": name}))
    source.write_pictures(q.verification)
    costs = {
        "original": original.estimate_cost(precision),
        "replacement": q.estimate_cost(precision),
    }
    if json:
        requirements = [str(item) for item in q.verification.tube.requirements]
        summary = {"requirements": requirements, "precision": precision, "cost": costs}
        write_json(describe_result(q, terms=output is None) | summary | {"file": output})
        return
    _print_summary(q, precision, costs)
    if written := [str(path) for path in (output, save, source.plot, source.report) if path]:
        print_text(f"\nWrote {', '.join(written)}")


def _print_summary(q: ProvedController, precision: str, costs: dict[str, Cost]) -> None:
    tube = q.verification.tube
    print_text(f"Proved: with this controller as {precision} C code, from every initial state,")
    for requirement in tube.requirements:
        print_text(f"  {requirement}")
    print_text()
    print_text(q.to_text() if q.n_pieces == 1 else f"{q.n_pieces:,} pieces of order {q.order}")
    print_text()
    print_table(
        ["controller", "bytes of data", "operations"],
        (
            [role, f"{cost.byte_count:,}", f"{cost.operation_count:,}"]
            for role, cost in costs.items()
        ),
    )
    print_text()
    for label, errors in (("proved", q.error_bound), ("observed", q.observed_error)):
        if errors is not None:
            distances = ", ".join(f"{error:.3g}" for error in errors)
            print_text(f"Largest distance from the original, {label}: {distances}")
    if costs["replacement"].byte_count > costs["original"].byte_count:
        print_text("The replacement is larger than the original. A larger --tol may shrink it.")
    if costs["replacement"].operation_count > costs["original"].operation_count:
        print_text("The replacement is slower than the original. A larger --tol may speed it up.")
