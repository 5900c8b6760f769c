"""polycast reach"""

from typing import Annotated

from typer import Option

from polycast.cli.execution import ExecutionOptions
from polycast.cli.loops import LoopOptions, describe_tube, print_tube
from polycast.cli.options import Json, Output
from polycast.cli.output import write_json
from polycast.cli.terminal import print_text

EXAMPLES = """
polycast reach loop.toml --plot tube.png
polycast reach loop.toml --rtol 0.01 -o tube.npz --json
"""


def command(
    source: LoopOptions,
    execution: ExecutionOptions,
    rtol: Annotated[
        float, Option(metavar="R", help="How much wider than the simulations the tube may be.")
    ] = 0.05,
    max_cells: Annotated[
        int, Option(metavar="N", help="Split the initial box into at most this many cells.")
    ] = 256,
    output: Output = None,
    json: Json = False,
) -> None:
    """Prove bounds on every state that a closed loop can reach.

    The file's requirements are drawn in plots, but not decided: verify-loop does that.
    """
    from dataclasses import replace

    from polycast.dynamics import reach
    from polycast.dynamics.requirements import load_requirements

    problem = source.load(output, execution.checkpoint, needs_requirements=False)
    box, summaries = problem.initial_box, []
    if problem.requirements:
        loaded = load_requirements(
            problem.requirements, problem.state_names, box.center, problem.time
        )
        summaries = [requirement.summary for requirement in loaded]
    with execution.start_executor(output) as options:
        tube = reach(
            problem.loop,
            box,
            time=problem.time,
            rtol=rtol,
            max_cells=max_cells,
            time_limit=source.time_limit,
            **options,
        )
    tube = replace(tube, requirements=tuple(summaries))
    if output is not None:
        tube.save(output)
    source.write_pictures(tube)
    if json:
        write_json(describe_tube(tube) | {"file": output})
        return
    print_tube(tube)
    if not tube.tight:
        print_text(f"\nThe bounds hold, but {tube.cells:,} cells did not bring them within --rtol.")
    if output is not None:
        print_text(f"\nSaved {output}")
