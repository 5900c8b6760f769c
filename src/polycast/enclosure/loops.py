"""A closed loop and its requirements as plain data, and the times at which it is enclosed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.base.errors import TooLargeError
from polycast.base.rounding import WEIGHT_ERROR
from polycast.graph.nodes import Graph

# Times within this relative distance are one instant, so that 3 × 0.1 is 0.3. The integrator
# allows every time of the grid to be off by twice as much.
TIME_TOLERANCE = WEIGHT_ERROR
MAX_SPAN_COUNT = 1_000_000


@dataclass(frozen=True, eq=False)
class LoopSystem:
    """`plant` maps (x, u, w) to dx/dt, or to the next state if the system is not `continuous`.

    The controls u come from `controller`, a function of x, or from the rows of `schedule`. They
    are set once a `period` and held; in continuous time with no period, at every instant. The
    disturbance w is any signal between the two rows of `disturbance`. Each control may differ from
    its nominal value by up to `control_error`, independently each time that it is set.
    """

    plant: Graph
    state_count: int
    controller: Graph | None = None
    period: float | None = None
    continuous: bool = True
    disturbance: Floats | None = None
    control_error: Floats | None = None
    schedule: Floats | None = None

    @property
    def disturbance_count(self) -> int:
        return 0 if self.disturbance is None else self.disturbance.shape[1]

    @property
    def control_count(self) -> int:
        return self.plant.n_inputs - self.state_count - self.disturbance_count

    @property
    def sample_period(self) -> float | None:
        """The time between control instants or discrete steps, if there are any."""
        return 1.0 if self.period is None and not self.continuous else self.period


class Margin(NamedTuple):
    """The requirement that no output of graph(x) is negative at any time in [start, stop]."""

    graph: Graph
    start: float
    stop: float

    def covers(self, times: Floats) -> NDArray[np.bool_]:
        """Return which of `times` lie in [start, stop]."""
        slack = TIME_TOLERANCE * times
        return (self.start <= times + slack) & (times - slack <= self.stop)


def build_time_grid(
    system: LoopSystem, time: float, margins: Sequence[Margin] = (), min_span_count: int = 1
) -> Floats:
    """Return increasing times from 0 to `time`, with every control instant and each margin's start
    and stop. Periods are divided evenly until there are `min_span_count` spans. A discrete system
    has only its steps."""
    period = system.sample_period or time or 1.0
    if not time / period <= MAX_SPAN_COUNT:
        raise TooLargeError(
            f"time={time:g} is {time / period:.3g} periods of {period:g}; the limit is "
            f"{MAX_SPAN_COUNT:,}. Shorten the time, or lengthen the period."
        )
    period_count = math.floor(time / period * (1 + TIME_TOLERANCE))
    if not system.continuous:
        return np.arange(period_count + 1.0) * period
    division_count = math.ceil(min_span_count / max(period_count, 1))
    times = np.arange((period_count + 1) * division_count) / division_count * period
    times = np.append(times[times < time * (1 - TIME_TOLERANCE)], time)
    for margin in margins:
        times = insert_time(insert_time(times, margin.start), margin.stop)
    return times


def insert_time(times: Floats, time: float) -> Floats:
    """Return the grid with `time` in it, unless that lies outside or is already there."""
    if not times[0] < time < times[-1] or (np.abs(times - time) <= TIME_TOLERANCE * times).any():
        return times
    return np.insert(times, np.searchsorted(times, time), time)


def find_control_instants(system: LoopSystem, times: Floats) -> NDArray[np.bool_]:
    """Return at which of `times` the controls are set. It is the nearest to each multiple of the
    period."""
    is_instant: NDArray[np.bool_] = times == 0
    if period := system.sample_period:
        instants = np.arange(math.floor(times[-1] / period * (1 + TIME_TOLERANCE)) + 1) * period
        is_instant[np.searchsorted(times[:-1] / 2 + times[1:] / 2, instants)] = True
    return is_instant
