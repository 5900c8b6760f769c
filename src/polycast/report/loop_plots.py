"""Pictures of a tube: each state against time, and two states against each other."""

from typing import TYPE_CHECKING

import numpy as np

from polycast.base.arrays import Floats, as_indices
from polycast.base.errors import InputError, import_extra
from polycast.report.figures import BLUE, INK, PALE, create_figure, format_label, style_axes
from polycast.report.loop_data import RequirementSummary, TubeData

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 12
MAX_BOXES = 2_000  # more spans are merged
GREEN, RED = "#1e8a4c", "#c62f2f"
_LABELS = {"Always": "required", "AtEnd": "goal", "Avoid": "obstacle"}


def plot_tube_over_time(tube: TubeData) -> Figure:
    """One panel for each of the first 12 states."""
    count = min(len(tube.names), MAX_PANELS)
    column_count = 1 if count <= 3 else 2
    row_count = -(-count // column_count)
    figure = create_figure(size=(4 + 3 * column_count, 0.9 + 1.7 * row_count))
    panels = [figure.add_subplot(row_count, column_count, i + 1) for i in range(count)]
    times, lower, upper = _merge_spans(tube)
    for i, axes in enumerate(panels):
        bottom, top = (np.repeat(bounds[:, i], 2) for bounds in (lower, upper))
        axes.fill_between(
            np.repeat(times, 2)[1:-1], bottom, top, color=PALE, lw=0, label="proved tube"
        )
        _draw_simulations(axes, tube.times[:, None], tube.simulations[:, :, i].T)
        regions = [
            (item, np.column_stack([[item.start, item.stop], item.bounds[:, i]]))
            for item in tube.requirements
            # An obstacle in several states is not one in each of them alone.
            if item.bounds is not None
            and np.isfinite(item.bounds[:, i]).any()
            and (item.kind != "Avoid" or np.isfinite(item.bounds).any(axis=0).sum() == 1)
        ]
        _draw_regions(axes, regions)
        style_axes(axes, "time" if i >= count - column_count else "", format_label(tube.names[i]))
    _draw_legend(figure)
    return figure


def plot_phase_plane(tube: TubeData, states: tuple[int | str, int | str]) -> Figure:
    """The projection of the tube, and of each requirement that is a box, onto two states."""
    pair = list(as_indices(states, tube.names, "phase"))
    if len(pair) != 2:
        raise InputError(f"phase must name two states; got {states!r:.60}.")
    figure = create_figure(size=(6, 5))
    axes = figure.subplots()
    _, lower, upper = _merge_spans(tube)
    corners = _list_corners(lower[:, pair], upper[:, pair])
    boxes = import_extra("matplotlib.collections", "plot").PolyCollection
    axes.add_collection(boxes(corners, color=PALE, lw=0.3, label="proved tube"))
    _draw_simulations(axes, *tube.simulations[:, :, pair].T)
    start = _list_corners(tube.lower[:1, pair], tube.upper[:1, pair])[0]
    axes.fill(*start.T, facecolor="none", edgecolor=BLUE, lw=1.5, zorder=3, label="initial box")
    regions = [
        (item, item.bounds[:, pair])
        for item in tube.requirements
        if item.bounds is not None and np.isfinite(item.bounds[:, pair]).any()
    ]
    _draw_regions(axes, regions)
    style_axes(axes, *(format_label(tube.names[i]) for i in pair))
    _draw_legend(figure)
    return figure


def _merge_spans(tube: TubeData) -> tuple[Floats, Floats, Floats]:
    """At most MAX_BOXES spans: their ends, and their lower and upper bounds."""
    if len(tube.times) == 1:
        return np.repeat(tube.times, 2), tube.lower, tube.upper
    starts = np.arange(0, len(tube.span_lower), -(-len(tube.span_lower) // MAX_BOXES))
    return (
        np.append(tube.times[starts], tube.times[-1]),
        np.minimum.reduceat(tube.span_lower, starts),
        np.maximum.reduceat(tube.span_upper, starts),
    )


def _list_corners(lower: Floats, upper: Floats) -> Floats:
    """(boxes, 2) and (boxes, 2) -> (boxes, 4, 2)."""
    is_upper = np.array([[0, 0], [1, 0], [1, 1], [0, 1]], bool)
    return np.where(is_upper, upper[:, None], lower[:, None])


def _draw_simulations(axes: Axes, x: Floats, y: Floats) -> None:
    if y.size:
        axes.plot(x, y, color=INK, lw=0.4, alpha=0.7)[0].set_label("simulations")


def _draw_regions(axes: Axes, regions: list[tuple[RequirementSummary, Floats]]) -> None:
    """Draw (2, 2) boxes. The view grows to show those within twice its size."""
    axes.autoscale_view()
    view = np.array([axes.get_xlim(), axes.get_ylim()]).T
    size = view[1] - view[0]
    far = view + [[-2], [2]] * size
    for _, bounds in regions:
        is_near = (far[0] <= bounds) & (bounds <= far[1])
        view[0] = np.minimum(view[0], np.where(is_near, bounds - size / 20, np.inf).min(axis=0))
        view[1] = np.maximum(view[1], np.where(is_near, bounds + size / 20, -np.inf).max(axis=0))
    for item, bounds in regions:
        lower, upper = bounds.clip(view[0] - size, view[1] + size)
        color = RED if item.kind == "Avoid" else GREEN
        axes.fill(
            *_list_corners(lower[None], upper[None])[0].T,
            facecolor=(color, 0.04 if item.kind == "Always" else 0.25),
            edgecolor=color,
            lw=1 if item.kind == "Always" else 2,
            linestyle="--" if item.kind == "Always" else "-",
            zorder=3,
            label=_LABELS.get(item.kind),
        )
    axes.set(xlim=view[:, 0], ylim=view[:, 1])


def _draw_legend(figure: Figure) -> None:
    handles: dict[str, Artist] = {}
    for axes in figure.axes:
        artists, labels = axes.get_legend_handles_labels()
        handles.update(zip(labels, artists, strict=True))
    figure.legend(
        list(handles.values()),
        list(handles),
        loc="outside upper center",
        ncols=5,
        frameon=False,
        fontsize=9,
    )
