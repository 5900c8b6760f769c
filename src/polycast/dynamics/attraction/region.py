"""What `prove_region_of_attraction` returns."""

from __future__ import annotations  # so that inspect.signature works without matplotlib

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats, as_indices, as_names, as_points
from polycast.base.errors import InputError
from polycast.files.access import PathLike
from polycast.files.archive import Saveable
from polycast.graph.model import Model
from polycast.graph.storage import pack_graph, unpack_graph
from polycast.polynomial.box import Box
from polycast.report.figure_files import save_figure
from polycast.report.figures import BLUE, INK, PALE, create_figure, format_label, style_axes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GRID_SIZE = 400
_PREFIX = "lyapunov_"


@dataclass(frozen=True, eq=False, repr=False)
class RegionOfAttraction(Saveable):
    """The states of `box` at which `lyapunov` is at most `level`.

    It is proved that a trajectory from any of them stays in the region and converges to one
    equilibrium. `save` writes it, and `polycast.load` reads it back.

    Attributes
    ----------
    lyapunov : Polynomial or Model
        The function V. It is a polynomial if polycast found it.
    level : float
        Proved. The set V <= level may reach beyond `box`; only its part inside counts.
    box : Box
    equilibrium, equilibrium_error : ndarray of shape (states,)
        The true equilibrium is proved to be within `equilibrium_error` of `equilibrium`.
    names : tuple of str
        The names of the states.
    continuous : bool
    volume_fraction : float
        The observed fraction of the box that the region fills.
    tight : bool
        Whether `level` is within `rtol` of the best for this V; False if time ran out first.
    assumptions : tuple of str
        What the claim is about, such as an equilibrium that is not exactly the point given.

    Examples
    --------
    >>> import polycast as pc
    >>> box = pc.Box([-3], [3])
    >>> region = pc.dynamics.prove_region_of_attraction(lambda x: x**3 - x, 0, box, continuous=True)
    >>> region.contains([[0.95], [1.0]]).tolist()
    [True, False]
    """

    kind: ClassVar[str] = "region_of_attraction"

    lyapunov: Polynomial | Model
    level: float
    box: Box
    equilibrium: Floats
    equilibrium_error: Floats
    names: tuple[str, ...]
    continuous: bool
    volume_fraction: float
    tight: bool
    assumptions: tuple[str, ...]

    def __post_init__(self) -> None:
        self.equilibrium.flags.writeable = self.equilibrium_error.flags.writeable = False

    def __repr__(self) -> str:
        return f"RegionOfAttraction(V <= {self.level:.6g}, {self.volume_fraction:.1%} of the box)"

    def contains(self, points: ArrayLike) -> NDArray[np.bool_] | np.bool_:
        """Test which points lie in the region.

        Parameters
        ----------
        points : array_like of shape (n, states) or (states,)

        Returns
        -------
        ndarray of bool of shape (n,), or one bool
        """
        array, is_single = as_points(points, self.names)
        is_inside = np.array(self.box.contains(array))
        is_inside[is_inside] = self.lyapunov(array[is_inside])[:, 0] <= self.level
        return is_inside[0] if is_single else is_inside

    def plot(
        self, path: PathLike | None = None, states: Sequence[str | int] | None = None
    ) -> Figure:
        """Draw the region's slice through the equilibrium, or V itself if there is one state.

        Parameters
        ----------
        path : path-like, optional
            A .png, .svg or .pdf file to write.
        states : pair of str or int, optional
            The states on the axes; by default the first two.

        Returns
        -------
        matplotlib.figure.Figure
        """
        count = min(2, len(self.names))
        indices = range(count) if states is None else as_indices(states, self.names, "states")
        if len(indices) != count:
            raise InputError(f"states must select {count} of the states; got {states!r:.60}.")
        grid = np.meshgrid(
            *(np.linspace(self.box.lower[i], self.box.upper[i], GRID_SIZE) for i in indices)
        )
        points = np.tile(self.equilibrium, (grid[0].size, 1))
        points[:, indices] = np.reshape(grid, (count, -1)).T
        values, labels = (
            self.lyapunov(points).reshape(grid[0].shape),
            [format_label(self.names[i]) for i in indices],
        )
        figure = create_figure(size=(5, 4.4))
        axes = figure.subplots()
        if count == 1:
            axes.plot(grid[0], values, color=INK)
            axes.fill_between(grid[0], values, self.level, where=values <= self.level, color=PALE)
            axes.set_ylim(np.nanmin(values), 2 * self.level - np.nanmin(values))
            labels.append("V")
        else:
            excess = np.nan_to_num(values - self.level, nan=1.0, posinf=1.0)
            axes.contourf(*grid, excess, [min(excess.min(), 0) - 1, 0], colors=[PALE])
            if excess.max() > 0:
                axes.contour(*grid, excess, [0], colors=[BLUE])
            axes.plot(*self.equilibrium[list(indices)], "o", color=INK)
        style_axes(axes, *labels)
        axes.set_title(f"Proved region of attraction: V ≤ {self.level:.4g}", fontsize=10)
        return save_figure(figure, path)

    def to_fields(self) -> dict[str, Any]:
        function = self.lyapunov
        parts = pack_graph(function.graph) if isinstance(function, Model) else function.to_fields()
        fields = {
            name: value for name, value in vars(self).items() if name not in ("lyapunov", "box")
        }
        fields |= {"lower": self.box.lower, "upper": self.box.upper}
        return fields | {_PREFIX + name: value for name, value in parts.items()}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        box = Box(fields["lower"], fields["upper"])
        names = as_names(fields["names"], len(box), "x")
        parts = {k.removeprefix(_PREFIX): v for k, v in fields.items() if k.startswith(_PREFIX)}
        lyapunov: Polynomial | Model
        if "nodes" in parts:
            lyapunov = Model(unpack_graph(parts), input_names=names, output_names=["V"])
        else:
            lyapunov = Polynomial.from_fields({"version": fields["version"]} | parts)
        if (lyapunov.n_inputs, lyapunov.n_outputs) != (len(box), 1):
            raise ValueError("the Lyapunov function does not fit the box")
        return cls(
            lyapunov,
            float(fields["level"]),
            box,
            np.array(fields["equilibrium"], np.float64).reshape(len(box)),
            np.array(fields["equilibrium_error"], np.float64).reshape(len(box)),
            names,
            bool(fields["continuous"]),
            float(fields["volume_fraction"]),
            bool(fields["tight"]),
            tuple(map(str, fields["assumptions"])),
        )
