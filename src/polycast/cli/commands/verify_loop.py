"""polycast verify-loop"""

from typer import Exit

from polycast.cli.commands.verify import VIOLATED_EXIT_STATUS
from polycast.cli.execution import ExecutionOptions
from polycast.cli.loops import LoopOptions, describe_verification, print_verification
from polycast.cli.options import Json, Output
from polycast.cli.output import write_json

EXAMPLES = """
polycast verify-loop loop.toml
polycast verify-loop loop.toml --plot tube.png --phase angle,rate --report loop.html
polycast verify-loop loop.toml --time-limit 600 --workers 4 --json
"""


def command(
    source: LoopOptions, execution: ExecutionOptions, output: Output = None, json: Json = False
) -> None:
    """Prove that a closed loop meets its requirements, or find an initial state that does not.

    The exit status is 0 if they hold, 3 if one is violated, and 1 if the time runs out.
    """
    from polycast.dynamics import verify_loop

    problem = source.load(output, execution.checkpoint)
    with execution.start_executor(output) as options:
        result = verify_loop(*problem.arguments, time_limit=source.time_limit, **options)
    if output is not None:
        result.save(output)
    source.write_pictures(result)
    if json:
        write_json(describe_verification(result) | {"file": output})
    else:
        print_verification(result)
    if not result.holds:
        raise Exit(VIOLATED_EXIT_STATUS)
