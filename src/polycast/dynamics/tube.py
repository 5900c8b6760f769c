"""The proved bounds on a loop's states over time."""

from __future__ import annotations  # so that inspect.signature works without matplotlib

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from polycast.base.arrays import Floats, as_floats, as_names
from polycast.base.errors import InputError
from polycast.dynamics.systems import as_finite_number
from polycast.files.access import PathLike
from polycast.files.archive import Saveable
from polycast.polynomial.box import Box
from polycast.report.figure_files import save_figure
from polycast.report.loop_data import RequirementSummary
from polycast.report.loop_page import write_loop_report
from polycast.report.loop_plots import plot_phase_plane, plot_tube_over_time

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_EMPTY = np.empty(0)


class LoopRecord(Saveable):
    """A saved result about a loop, which is not a function."""

    def to_model(self) -> NoReturn:
        """Refuse, with the cause, when such a file is given in place of a model."""
        raise InputError(
            f"A {type(self).__name__} holds bounds on a loop, and is not a model or a polynomial. "
            "Use `polycast show` to print it."
        )


@dataclass(frozen=True, repr=False, eq=False)
class Tube(LoopRecord):
    """Boxes that are proved to hold every state that a loop can reach.

    The proof includes rounding, and is about the real-valued functions that the models' weights
    define. `tube[k]` is the box at `times[k]`, and `polycast.load` reads what `save` wrote.

    Attributes
    ----------
    lower, upper
        (times, states): the proved bounds at each of `times`.
    observed_lower, observed_upper
        (times, states): the extremes of simulated trajectories, which are not proved.
    cells
        The number of parts into which the initial box was split.
    tight
        Whether the widths came within `rtol` of the observed ones. The bounds hold either way.
    times
        From 0 to the horizon, with every control instant. For a step map, the step numbers.
    span_lower, span_upper
        (times - 1, states): the proved bounds at every instant between consecutive times.
    names
        The names of the states.
    simulations
        (trajectories, times, states): a few of the simulated trajectories, for plots.
    requirements
        The requirements that were checked, if any, for plots.

    Examples
    --------
    >>> import polycast as pc
    >>> tube = pc.dynamics.reach(lambda x: -x, pc.Box([1], [2]), time=1)
    >>> box = tube.get_bounds(0.5, 1)
    >>> box.lower.round(2).tolist(), box.upper.round(1).tolist()
    ([0.37], [1.2])
    """

    kind = "tube"

    lower: Floats
    upper: Floats
    observed_lower: Floats
    observed_upper: Floats
    cells: int
    tight: bool
    times: Floats = field(default_factory=_EMPTY.copy)
    span_lower: Floats = field(default_factory=_EMPTY.copy)
    span_upper: Floats = field(default_factory=_EMPTY.copy)
    names: tuple[str, ...] = ()
    simulations: Floats = field(default_factory=_EMPTY.copy)
    requirements: tuple[RequirementSummary, ...] = ()

    def __post_init__(self) -> None:
        lower, upper = as_floats(self.lower, "lower"), as_floats(self.upper, "upper")
        count, n = lower.shape
        defaults = {  # those of a step map
            "times": np.arange(count),
            "span_lower": np.minimum(lower[:-1], lower[1:]),
            "span_upper": np.maximum(upper[:-1], upper[1:]),
            "simulations": np.empty((0, count, n)),
        }
        for name in ("lower", "upper", "observed_lower", "observed_upper", *defaults):
            default = defaults.get(name, lower)
            array = np.array(
                getattr(self, name) if np.size(getattr(self, name)) else default, float
            )
            shape = (len(array), count, n) if name == "simulations" else default.shape
            if array.shape != shape:
                raise InputError(f"{name} has shape {array.shape}; expected {shape}.")
            array.flags.writeable = False
            object.__setattr__(self, name, array)
        object.__setattr__(self, "names", as_names(self.names or None, n, "x"))

    def __len__(self) -> int:
        return len(self.lower)

    def __getitem__(self, index: int) -> Box:
        return Box(self.lower[index], self.upper[index])

    def __repr__(self) -> str:
        sizes = f"{len(self):,} times to {self.times[-1]:g}, {len(self.names)} states"
        return f"Tube({sizes}, {self.cells} cells, proved{'' if self.tight else ', not tight'})"

    def get_bounds(self, start: float = 0.0, stop: float | None = None) -> Box:
        """Return a box that holds the state at every instant from `start` to `stop`.

        By default that is the whole horizon. Raises `InputError` for a time outside the tube.
        """
        start = as_finite_number(start, "start")
        stop = float(self.times[-1]) if stop is None else as_finite_number(stop, "stop")
        if not 0 <= start <= stop <= self.times[-1]:
            raise InputError(
                f"Expected 0 <= start <= stop <= {self.times[-1]:g}; got {start:g} and {stop:g}."
            )
        first = int(np.searchsorted(self.times, start, "right")) - 1
        last = int(np.searchsorted(self.times, stop, "left"))
        if first == last:
            return self[first]
        return Box(self.span_lower[first:last].min(axis=0), self.span_upper[first:last].max(axis=0))

    def plot(
        self, path: PathLike | None = None, *, phase: tuple[int | str, int | str] | None = None
    ) -> Figure:
        """Draw the tube with its simulations, goals and obstacles.

        Parameters
        ----------
        path
            A .png, .svg or .pdf file to write.
        phase
            Two states, by name or index, to draw against each other. By default each state is
            drawn against time.
        """
        figure = plot_tube_over_time(self) if phase is None else plot_phase_plane(self, phase)
        return save_figure(figure, path)

    def report(self, path: PathLike) -> None:
        """Write one HTML page with the bounds and their plots."""
        claim = f"Every trajectory stays in the tube until t = {self.times[-1]:g}."
        write_loop_report(self, path, "Proved", claim)

    def to_fields(self) -> dict[str, Any]:
        requirements = [
            [*item[:-1], None if item.bounds is None else [list(map(str, x)) for x in item.bounds]]
            for item in self.requirements
        ]
        return vars(self) | {"requirements": requirements}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        requirements = tuple(
            RequirementSummary(
                str(kind),
                str(text),
                float(start),
                float(stop),
                None
                if bounds is None
                else np.array(bounds, float).reshape(2, len(fields["names"])),
            )
            for kind, text, start, stop, bounds in fields["requirements"]
        )
        values = {name: fields[name] for name in cls.__dataclass_fields__}
        values["requirements"] = requirements
        tube = cls(**values)
        if not ((np.diff(tube.times) > 0).all() and (tube.lower <= tube.upper).all()):
            raise ValueError("the times or the bounds are out of order")
        return tube
