"""The equilibrium's own neighbourhood, in which no bound can show that V decreases.

There the system is proved to contract instead. With T the metric, let |T J T⁻¹|₂ <= ρ < 1 for every
Jacobian J on the ball |T (x - x0)| <= r, and let one step move x0 by at most ε < (1 - ρ) r. Then
the ball is invariant, and all of it converges to one equilibrium, within ε / (1 - ρ) of x0. In
continuous time the same test is applied to the Euler map x + h f(x): for any h > 0, (ρ - 1) / h
bounds the logarithmic norm of the Jacobian of f.
"""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import SingularityError
from polycast.base.rounding import inflate_bound, round_down
from polycast.dynamics.attraction.system import StableSystem, format_point
from polycast.enclosure.matrix_norms import bound_inverse_defect
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.taylor_models import TaylorModels
from polycast.graph.nodes import Graph
from polycast.polynomial.box import Box
from polycast.regions.budget import Deadline
from polycast.regions.lipschitz import LipschitzSearch
from polycast.regions.problem import enclose_intervals
from polycast.tracing.tensor import create_input_tensors, finish_graph

MAX_HALVINGS = 40
MAX_CELLS = 64  # for one radius; a smaller radius is cheaper than more cells


class Neighborhood(NamedTuple):
    """The ball of `radius` in the system's metric lies in the box, and V <= `level` on it.

    It converges to an equilibrium within `equilibrium_error` of its centre, in each state.
    """

    radius: float
    level: float
    equilibrium_error: Floats


def prove_neighborhood(system: StableSystem, lyapunov: Graph, max_level: float) -> Neighborhood:
    """Return a large ball that contracts, and on which `lyapunov` is at most `max_level`."""
    metric, center, box, n = system.metric, system.equilibrium, system.box, len(system.box)
    basis = np.linalg.inv(metric)  # only nearly the inverse: |T S z| >= shrinkage · |z|
    shrinkage = float(round_down(1 - bound_inverse_defect(metric, basis)))
    time_step, linear_rate = _choose_time_step(metric @ system.jacobian @ basis, system.continuous)

    (z,) = create_input_tensors([(n,)])
    x = z @ basis.T + center
    values = x.apply_graph(system.graph)
    step = finish_graph(
        z.builder, [(x + values * time_step if system.continuous else values) @ metric.T]
    )
    extent = finish_graph(z.builder, [x, x.apply_graph(lyapunov)])
    motion = finish_graph(
        z.builder, [(values * time_step if system.continuous else values - x) @ metric.T]
    )
    residual = enclose_intervals(motion, *np.zeros((2, 1, n))).outputs
    drift = float(inflate_bound(np.maximum(-residual.lower, residual.upper).sum()))

    goal = 1 - (1 - linear_rate) / 8
    distances = np.minimum(center - box.lower, box.upper - center)
    half_width = float((distances / np.abs(basis).sum(axis=1)).min())
    for _ in range(MAX_HALVINGS):
        half_width /= 2
        corner = np.full(n, half_width)
        cube = TaylorModels.from_cells(-corner[None], corner[None], np.arange(n), 2)
        ranges = enclose_graph(extent, cube).outputs
        (lower,), (upper,) = ranges.lower, ranges.upper
        if not (
            upper[n] <= max_level
            and (box.lower < lower[:n]).all()
            and (upper[:n] < box.upper).all()
        ):
            continue
        search = LipschitzSearch(step, Box(-corner, corner), 2)
        search.run(
            lambda attained: np.where(attained > goal, np.inf, goal), Deadline(None), MAX_CELLS
        )
        gap = float(round_down(1 - inflate_bound(search.upper / shrinkage)))
        radius = float(round_down(half_width * shrinkage))
        if shrinkage > 0 and gap > 0 and inflate_bound(drift / gap) < radius:
            error = inflate_bound(np.abs(basis).sum(axis=1) * (drift / gap / shrinkage))
            return Neighborhood(radius, float(upper[n]), error)
    raise SingularityError(
        f"No neighbourhood of ({format_point(center)}) is proved to contract. The system may jump "
        "there, or kinks through that point may give it slopes that no one quadratic form covers, "
        "or it is too close to instability for float64."
    )


def _choose_time_step(matrix: Floats, continuous: bool) -> tuple[float, float]:
    """Return a step h for the Euler map, and the 2-norm of the linearised step."""
    if not continuous:
        return 1.0, float(np.linalg.norm(matrix, 2))
    steps = 2.0 ** -np.arange(40) / np.linalg.norm(matrix, 2)
    norms = np.linalg.matrix_norm(np.eye(len(matrix)) + steps[:, None, None] * matrix, ord=2)
    index = min(int(norms.argmin()) + 1, len(steps) - 1)  # shorter, for larger Jacobians nearby
    return float(steps[index]), float(norms[index])
