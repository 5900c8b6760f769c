"""polycast region-of-attraction"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from polycast.base.errors import InputError, import_extra
from polycast.cli.describe import describe_region, print_region
from polycast.cli.options import BoxOptions, Json, Output, check_output, make_vector_option
from polycast.cli.output import write_json
from polycast.cli.terminal import print_text

EXAMPLES = """
polycast region-of-attraction loop.toml --lower -3,-8 --upper 3,8 --plot region.png
polycast region-of-attraction loop.toml --at 1,0 --lyapunov v.onnx -o region.npz
"""


def command(
    path: Annotated[Path, Argument(metavar="LOOP", help="A .toml file that states the loop.")],
    region: BoxOptions,
    at: Annotated[str, make_vector_option("--at", "The equilibrium")] = "0",
    lyapunov: Annotated[
        Path | None,
        Option(metavar="FILE", help="A model or saved polynomial to use as V; else one is found."),
    ] = None,
    rtol: Annotated[
        float, Option(metavar="X", help="How far the level may be below the best for V.")
    ] = 0.005,
    time_limit: Annotated[
        float, Option(metavar="SECONDS", help="Stop enlarging the region after this long.")
    ] = 60.0,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the region to a .png, .svg or .pdf file.")
    ] = None,
    output: Output = None,
    json: Json = False,
) -> None:
    """Prove from which states a closed loop converges to an equilibrium.

    The box holds the states that trajectories may visit; by default it is the file's [initial].
    """
    from polycast.cli.values import read_vector
    from polycast.dynamics import prove_region_of_attraction, read_loop_file
    from polycast.report.figure_files import get_plot_format

    problem = read_loop_file(path)
    if plot is not None:
        get_plot_format(plot)
        import_extra("matplotlib", "plot")
        if output is not None and plot.resolve() == output.resolve():
            raise InputError("--plot and -o name the same file. Give each its own.")
    for written in filter(None, [plot, output]):
        check_output(written, [path, at, lyapunov, *problem.model_paths, *vars(region).values()])
    result = prove_region_of_attraction(
        problem.loop,
        read_vector(at, problem.state_names, "--at"),
        region.load(problem.state_names) if region.is_provided else problem.initial_box,
        continuous=problem.loop.continuous,
        lyapunov=lyapunov,
        rtol=rtol,
        time_limit=time_limit,
    )
    if output is not None:
        result.save(output)
    if plot is not None:
        result.plot(plot)
    if json:
        write_json(describe_region(result) | {"file": output})
        return
    print_region(result, max_terms=12 if output is None else 6)
    if output is not None:
        print_text(f"\nSaved {output}")
