"""Saving a figure in the format that its file's name asks for."""

import io
from pathlib import Path
from typing import TYPE_CHECKING

from polycast.base.errors import InputError, format_list
from polycast.files.access import PathLike, as_path, atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLOT_FORMATS = ("png", "svg", "pdf")


def get_plot_format(path: PathLike) -> str:
    suffix = Path(as_path(path)).suffix.lower()[1:]
    if suffix not in PLOT_FORMATS:
        raise InputError(
            f"Cannot draw to {path}. End its name in one of: {format_list(PLOT_FORMATS)}."
        )
    return suffix


def save_figure(figure: Figure, path: PathLike | None) -> Figure:
    """Write the figure atomically, if there is a path, and return it."""
    if path is not None:
        figure.savefig(picture := io.BytesIO(), format=get_plot_format(path), dpi=130)
        with atomic_write(path) as stream:
            stream.write(picture.getvalue())
    return figure
