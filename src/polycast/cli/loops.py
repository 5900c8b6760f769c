"""What the commands on a loop file share: their options, and how they write a tube."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from polycast.base.errors import InputError, import_extra
from polycast.cli.options import check_output
from polycast.cli.output import write_json
from polycast.cli.terminal import print_table, print_text

if TYPE_CHECKING:
    from polycast.dynamics import LoopFile, LoopVerification, Tube

LOOP_KINDS = ("tube", "loop_verification")


@dataclass
class LoopOptions:
    """A loop file and the pictures of its tube. As a parameter's type, it stands for all these."""

    path: Annotated[Path, Argument(metavar="LOOP", help="A .toml file that states the loop.")]
    time_limit: Annotated[float, Option(metavar="SECONDS", help="Give up after this long.")] = 120.0
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the tube to a .png, .svg or .pdf file.")
    ] = None
    phase: Annotated[
        str | None, Option(metavar="A,B", help="Let --plot draw these states against each other.")
    ] = None
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML page with the tube.")
    ] = None

    def load(self, *outputs: Path | None, needs_requirements: bool = True) -> LoopFile:
        """Read the file, and check every file to be written before any long work."""
        from polycast.dynamics.loop_file import read_loop_file
        from polycast.report.figure_files import get_plot_format

        problem = read_loop_file(self.path)
        if needs_requirements and not problem.requirements:
            raise InputError(
                f'{self.path} has no [[requirements]]. Add one, such as always = "x <= 1".'
            )
        written = [path for path in (self.plot, self.report, *outputs) if path is not None]
        if len({path.resolve() for path in written}) < len(written):
            raise InputError("Two outputs name the same file. Give each its own.")
        for path in written:
            check_output(path, [self.path, *problem.model_paths])
        if self.plot is not None:
            get_plot_format(self.plot)
        if self.plot is not None or self.report is not None:
            import_extra("matplotlib", "plot")
        if self.phase is not None and self.plot is None:
            raise InputError("--phase chooses what --plot draws. Give --plot FILE too.")
        self.read_phase(problem.state_names)
        return problem

    def read_phase(self, names: tuple[str, ...]) -> tuple[int, int] | None:
        from polycast.cli.values import read_indices

        indices = read_indices(self.phase, names, "--phase")
        if indices is not None and len(indices) != 2:
            raise InputError(f"--phase must name two states; got {self.phase!r}.")
        return None if indices is None else (indices[0], indices[1])

    def write_pictures(self, result: Tube | LoopVerification) -> None:
        from polycast.dynamics import Tube

        if self.plot is not None:
            tube = result if isinstance(result, Tube) else result.tube
            tube.plot(self.plot, phase=self.read_phase(tube.names))
        if self.report is not None:
            result.report(self.report)


def describe_tube(tube: Tube) -> dict[str, object]:
    """Return the JSON fields of a tube."""
    omitted = ("simulations", "requirements")
    return {name: value for name, value in vars(tube).items() if name not in omitted}


def describe_verification(result: LoopVerification) -> dict[str, object]:
    requirements = [str(requirement) for requirement in result.tube.requirements]
    return vars(result) | {"requirements": requirements, "tube": describe_tube(result.tube)}


def print_tube(tube: Tube) -> None:
    from polycast.report.loop_data import format_interval

    boxes = tube.get_bounds(), tube[-1]
    print_table(
        ["state", "proved throughout", f"proved at t = {tube.times[-1]:g}"],
        (
            [name, *(format_interval(box.lower[i], box.upper[i]) for box in boxes)]
            for i, name in enumerate(tube.names)
        ),
    )


def print_verification(result: LoopVerification) -> None:
    print_text(f"{'Proved' if result.holds else 'Violated'}. {result.describe_verdict()}")
    if result.holds:
        for requirement in result.tube.requirements:
            print_text(f"  {requirement}")
        print_text()
        print_tube(result.tube)
    elif result.disturbances is not None or result.control_errors is not None:
        print_text("It needs the disturbance or control error that --json lists.")


def show_loop_result(result: Tube | LoopVerification, is_json: bool) -> None:
    """Print a saved tube or verdict."""
    from polycast.dynamics import Tube

    if isinstance(result, Tube):
        write_json(describe_tube(result)) if is_json else print_tube(result)
    else:
        write_json(describe_verification(result)) if is_json else print_verification(result)
