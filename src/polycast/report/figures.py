"""The colours and styles that every plot shares."""

from typing import TYPE_CHECKING

from polycast.base.errors import InputError, import_extra
from polycast.polynomial.text import escape_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INK, BLUE, PALE, ORANGE = "#22303c", "#1f6fb2", "#a9cbe8", "#e07b1a"


def create_figure(figure: Figure | None = None, size: tuple[float, float] = (5.4, 3.3)) -> Figure:
    """Return the user's `figure`, or a new one that does not involve pyplot."""
    if figure is None:
        figure = import_extra("matplotlib.figure", "plot").Figure(size, layout="constrained")
    elif not hasattr(figure, "subplots"):
        raise InputError(f"figure is {figure!r:.60}; expected one such as pyplot.figure().")
    return figure


def format_label(name: str, max_length: int = 28) -> str:
    """Return a user's name, shortened and escaped from matplotlib's mathematics."""
    text = escape_name(name)
    return (text if len(text) <= max_length else text[: max_length - 1] + "…").replace("$", r"\$")


def style_axes(axes: Axes, x_label: str, y_label: str = "") -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    axes.locator_params(axis="x", nbins=6)


def style_bar_axes(axes: Axes, bar_count: int, x_label: str) -> None:
    axes.set_ylim(max(bar_count, 5) - 0.5, -0.5)  # the first on top, and none too thick
    style_axes(axes, x_label)


def draw_message(figure: Figure, text: str) -> Figure:
    axes = figure.subplots()
    axes.text(0.5, 0.5, text, ha="center", va="center", transform=axes.transAxes)
    axes.set_axis_off()
    return figure
