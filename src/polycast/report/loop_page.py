"""The HTML report on a loop."""

import numpy as np

from polycast.files.access import PathLike, atomic_write
from polycast.report.html import render_figure, render_page, render_table, render_verdict
from polycast.report.loop_data import TubeData, format_interval
from polycast.report.loop_plots import plot_phase_plane, plot_tube_over_time


def write_loop_report(tube: TubeData, path: PathLike, status: str, claim: str) -> None:
    """Write the verdict, the requirements, the bounds and their plots as one page."""
    details = [
        "The tube is proved, rounding included, for the real-valued functions that the models' "
        "weights define. The simulations are not proved."
    ]
    details += [f"Requirement: {requirement}" for requirement in tube.requirements]
    lower = np.vstack([tube.lower, tube.span_lower]).min(axis=0)
    upper = np.vstack([tube.upper, tube.span_upper]).max(axis=0)
    boxes = (tube.lower[0], tube.upper[0]), (lower, upper), (tube.lower[-1], tube.upper[-1])
    rows = (
        (name, *(format_interval(lower[i], upper[i]) for lower, upper in boxes))
        for i, name in enumerate(tube.names)
    )
    header = "state", "initially", "throughout", f"at t = {tube.times[-1]:g}"
    figures = [render_figure("Against time", plot_tube_over_time(tube), len(tube.names) > 3)]
    if len(tube.names) > 1:
        figures.append(render_figure("Phase plane", plot_phase_plane(tube, _choose_phase(tube))))
    body = (
        render_verdict(status, claim, details)
        + render_table(header, rows, len(tube.names))
        + f'<h2>Tube</h2><div class="pair">{"".join(figures)}</div>'
    )
    with atomic_write(path) as stream:
        stream.write(render_page("Closed loop", body).encode())


def _choose_phase(tube: TubeData) -> tuple[int, int]:
    """The two states that the most requirements bound; on a tie, the first."""
    counts = np.zeros(len(tube.names))
    for requirement in tube.requirements:
        if requirement.bounds is not None:
            counts += np.isfinite(requirement.bounds).any(axis=0)
    first, second = sorted(np.argsort(-counts, kind="stable")[:2].tolist())
    return first, second
