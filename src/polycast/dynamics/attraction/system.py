"""An autonomous system near a stable equilibrium, in a box."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, format_list
from polycast.base.errors import InputError
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Graph
from polycast.polynomial.box import Box
from polycast.regions.problem import evaluate_finite
from polycast.tracing.derivatives.transform import build_guarded_jacobian

MAX_EQUILIBRIUM_SHIFT = 0.01  # of the box's half-widths
NEWTON_STEPS = 20
STABILITY_MARGIN = 1e-9  # relative; an eigenvalue nearer the boundary counts as on it


class StableSystem(NamedTuple):
    """`graph` gives dx/dt if `continuous`, and else the next state.

    With z = metric @ (x - equilibrium), |z|² is the cost to converge under the linearised system,
    whose matrix is `jacobian`. The cost sums the squared offsets, in half-widths of the box.
    """

    graph: Graph
    continuous: bool
    box: Box
    equilibrium: Floats
    jacobian: Floats
    metric: Floats

    def is_leaving(self, points: Floats, values: Floats) -> NDArray[np.bool_]:
        """Return whether the system leaves the box at `points`, where `graph` has `values`."""
        lower, upper = self.box.lower, self.box.upper
        if self.continuous:
            stays = ((points > lower) | (values > 0)) & ((points < upper) | (values < 0))
        else:
            stays = (lower <= values) & (values <= upper)
        return np.asarray(~stays.all(axis=-1))


def build_stable_system(graph: Graph, continuous: bool, box: Box, at: Floats) -> StableSystem:
    """Refine `at` to an equilibrium, and refuse it unless its linearisation is stable."""
    import scipy.linalg

    if not ((box.lower < at) & (at < box.upper)).all():
        raise InputError(f"at = ({format_point(at)}) must lie strictly inside box, {box!r}.")
    scales = box.width / 2
    equilibrium, jacobian = _refine_equilibrium(graph, continuous, at, scales)
    scaled = jacobian * scales / scales[:, None]
    eigenvalues = np.linalg.eigvals(scaled)
    size = np.abs(eigenvalues).max()
    growth = eigenvalues.real / (size or 1.0) if continuous else np.abs(eigenvalues) - 1
    if growth.max() > -STABILITY_MARGIN:
        worst = complex(eigenvalues[growth.argmax()])
        expected = "a negative real part" if continuous else "a modulus below 1"
        raise InputError(
            f"The equilibrium at ({format_point(equilibrium)}) is not exponentially stable: its "
            f"linearisation has the eigenvalue {worst if worst.imag else worst.real:.6g}; expected "
            f"{expected}. Check at, and that continuous={continuous} fits the model."
        )
    if continuous:
        form = scipy.linalg.solve_continuous_lyapunov(scaled.T, -np.eye(len(at)))
    else:
        form = scipy.linalg.solve_discrete_lyapunov(scaled.T, np.eye(len(at)))
    values, vectors = np.linalg.eigh(form / 2 + form.T / 2)
    weights = np.sqrt(np.maximum(values, 1e-16 * values[-1]))
    metric = weights[:, None] * vectors.T / scales
    return StableSystem(graph, continuous, box, equilibrium, jacobian, metric)


def format_point(point: Floats) -> str:
    """Return the coordinates of `point`, for a message."""
    return format_list([f"{x:.6g}" for x in point + 0.0])


def _refine_equilibrium(
    graph: Graph, continuous: bool, at: Floats, scales: Floats
) -> tuple[Floats, Floats]:
    """Return the limit of Newton's method from `at`, and the Jacobian there."""
    n = len(at)
    derivative = build_guarded_jacobian(graph, range(n))
    # Just beside the point, where all kinks through it take the same side.
    offset = 1e-9 * scales * np.random.default_rng(0).uniform(1, 2, n)
    point, residuals = at, []
    for _ in range(NEWTON_STEPS):
        residuals.append(evaluate_finite(graph, point[None])[0] - (0 if continuous else point))
        jacobian = evaluate_graph(derivative, (point + offset)[None])[0, : n * n].reshape(n, n)
        if not np.isfinite(jacobian).all():
            break
        matrix = (jacobian - (0 if continuous else np.eye(n))) * scales / scales[:, None]
        step = np.linalg.lstsq(matrix, -residuals[-1] / scales)[0]
        if np.abs(residuals[-1] / scales).max() <= 1e-13 * np.abs(matrix).max() * (
            1 + np.abs(point / scales).max()
        ):
            # An entry that is proportional to the offset, or to a power of it, is 0 at the point.
            farther = evaluate_graph(derivative, (point + 2 * offset)[None])[0, : n * n]
            vanishes = np.abs(farther.reshape(n, n) - jacobian) > np.abs(jacobian) / 2
            return point, np.where(vanishes, 0.0, jacobian)
        point = point + step * scales
        if np.abs((point - at) / scales).max() > MAX_EQUILIBRIUM_SHIFT:
            break
    raise InputError(
        f"at = ({format_point(at)}) is no equilibrium: the residual "
        f"{'f(x)' if continuous else 'f(x) - x'} is ({format_point(residuals[0])}) there, and no "
        f"equilibrium was found within {MAX_EQUILIBRIUM_SHIFT:.0%} of the box's half-widths. Check "
        f"continuous={continuous}, or locate one with polycast.dynamics.equilibria."
    )
