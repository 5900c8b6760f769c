"""What a roll-out returns, and what it raises."""

from __future__ import annotations  # so that inspect.signature works without matplotlib

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.base.errors import PolycastError
from polycast.files.access import PathLike
from polycast.report.figure_files import save_figure
from polycast.report.figures import create_figure, format_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_PANELS = 12
MAX_LINES = 100


@dataclass(frozen=True, repr=False, eq=False)
class Trajectory:
    """The states of a `rollout`. With many initial states, each array has a first axis for them.

    Attributes
    ----------
    states
        (steps + 1, states). Row 0 is the initial state, whether or not it meets the constraints.
    residuals
        (steps + 1,): the largest amount by which each state misses a constraint.
    status
        (steps + 1,): the `Status` of each state.
    hidden
        The recurrent state after the last step, from which a roll-out can continue.
    names
        The names of the states.
    expansions
        The number of Taylor polynomials that `reexpand` made.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.dynamics.rollout(lambda x: x / 2, [8], 3).states.tolist()
    [[8.0], [4.0], [2.0], [1.0]]
    """

    states: Floats
    residuals: Floats
    status: NDArray[np.int8]
    hidden: Floats
    names: tuple[str, ...]
    expansions: int = 0

    @property
    def steps(self) -> int:
        return int(self.states.shape[-2]) - 1

    def __repr__(self) -> str:
        starts = f"{len(self.states):,} starts, " if self.states.ndim == 3 else ""
        worst = self.residuals[..., 1:].max(initial=0)
        return (
            f"Trajectory({starts}{self.steps:,} steps, {len(self.names)} states, "
            f"largest residual {worst:.2g})"
        )

    def plot(self, path: PathLike | None = None) -> Figure:
        """Draw the first 12 states of the first 100 trajectories, to a .png, .svg or .pdf file."""
        names = self.names[:MAX_PANELS]
        figure = create_figure(size=(7, 0.8 + 1.3 * len(names)))
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        runs = (self.states if self.states.ndim == 3 else self.states[None])[:MAX_LINES]
        for column, (panel, name) in enumerate(zip(panels, names, strict=True)):
            panel.plot(runs[:, :, column].T.clip(-1e300, 1e300), linewidth=1)
            panel.set_ylabel(format_label(name))
        panels[-1].set_xlabel("step")
        return save_figure(figure, path)


class RolloutError(PolycastError):
    """A step of a `rollout` could not be taken.

    Attributes
    ----------
    reason
        "infeasible", "overflow", "outside" (a polynomial's region) or "singular" (no expansion).
    step, start
        The step that should have made states[step], and the index of the initial state.
    trajectory, states
        The roll-out before that step, and its states.

    Examples
    --------
    >>> import polycast as pc
    >>> try:
    ...     pc.dynamics.rollout(lambda x: x * x, [1e100], 5)
    ... except pc.dynamics.RolloutError as error:
    ...     print(error.reason, error.step)
    overflow 2
    """

    def __init__(self, message: str, reason: str, start: int, trajectory: Trajectory) -> None:
        super().__init__(message)
        self.reason, self.start, self.trajectory = reason, start, trajectory
        self.step, self.states = trajectory.steps + 1, trajectory.states

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.reason, self.start, self.trajectory)
