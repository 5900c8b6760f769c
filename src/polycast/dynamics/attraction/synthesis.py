"""Finding a Lyapunov function. Nothing here is trusted: each candidate is proved.

Simulation ranks sampled states by their cost to reach the equilibrium, which is the solution of
Zubov's equation up to a monotone map. A linear program then finds a polynomial that decreases on
the cheaper states and is at least 1 on all others. States at which it fails join the samples.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError, SingularityError
from polycast.dynamics.attraction.candidates import Candidate, Proof, Samples, prove_candidate
from polycast.dynamics.attraction.system import StableSystem
from polycast.graph.evaluate import evaluate_graph
from polycast.polynomial.terms import build_exponents, count_terms, evaluate_monomials
from polycast.regions.budget import BudgetError, Deadline

ORDERS, MAX_TERMS = (4, 6, 8), 220
FRACTIONS = (0.97, 0.85, 0.6, 0.3)  # of the converging states, on which a candidate is to decrease
TRAINING_COUNT, ADDED_COUNT, ROUND_COUNT = 3000, 200, 3  # states at first, and in each round
MAX_STEPS = 1000  # of a simulation
MIN_DECREASE = 0.1  # of V, relative to that of the cost scaled to 1 at the region's edge
MIN_GAIN = 1.02  # in volume, for which one candidate replaces another
GOOD_LEVEL = 0.9  # a candidate that holds up to this level, of the 1 aimed at, is not fitted again


def find_lyapunov_function(
    samples: Samples, names: Sequence[str], rtol: float, deadline: Deadline
) -> tuple[Polynomial, Proof]:
    """Prove the linearisation's quadratic function, and then higher orders while they gain."""
    system, identity = samples.system, np.eye(len(names), dtype=np.int64)
    rows, columns = np.triu_indices(len(names))
    coefficients = (system.metric.T @ system.metric)[rows, columns] * np.where(
        rows == columns, 1, 2
    )
    p = _build_polynomial(system, identity[rows] + identity[columns], coefficients, names)
    quadratic = samples.assess(p.to_model().graph)
    best = p, prove_candidate(samples, quadratic, rtol, deadline)
    orders = [order for order in ORDERS if count_terms(len(names), order) <= MAX_TERMS]
    if not orders or MIN_GAIN * best[1].volume >= 1:
        return best
    samples.focus(quadratic.graph, best[1].level.proved)
    search = _Search(samples, quadratic._replace(level=best[1].level.proved), best, rtol, deadline)
    for order in orders:
        search.fit_order(order)
        if search.best is best:
            break
        best = search.best
    return best


class _Search:
    """The training states with their costs, and the best function that is proved so far."""

    def __init__(
        self,
        samples: Samples,
        quadratic: Candidate,
        best: tuple[Polynomial, Proof],
        rtol: float,
        deadline: Deadline,
    ) -> None:
        self.best, self._samples, self._system = best, samples, samples.system
        self._quadratic, self._rtol, self._deadline = quadratic, rtol, deadline
        self._points = samples.points[:TRAINING_COUNT]
        self._costs = _simulate_costs(self._system, quadratic, self._points, deadline)
        is_converging = np.isfinite(self._costs)
        offsets = self._points[is_converging] - self._system.equilibrium
        self._scales = np.abs(offsets).max(axis=0, initial=0.0)
        self._limits = (
            np.quantile(self._costs[is_converging], FRACTIONS) if len(offsets) > 50 else ()
        )

    def fit_order(self, order: int) -> None:
        """Aim at ever smaller regions, until a polynomial of `order` holds on one."""
        system, names = self._system, self.best[0].input_names
        exponents = build_exponents(len(names), order)[len(names) + 1 :]
        for limit in self._limits:
            for _ in range(ROUND_COUNT):
                if self._deadline.is_expired():
                    return
                weights = _solve_program(
                    system, self._points, self._costs, limit, self._scales, order
                )
                if weights is None:
                    break
                coefficients = weights / np.prod(self._scales**exponents, axis=1)
                if self._try_polynomial(_build_polynomial(system, exponents, coefficients, names)):
                    return

    def _try_polynomial(self, p: Polynomial) -> bool:
        """Prove `p` if it promises a gain, and train on its failures. Return whether it holds."""
        system, candidate = self._system, self._samples.assess(p.to_model().graph)
        level, added = candidate.level, candidate.obstacles[p(candidate.obstacles)[:, 0] < 1]
        added = added[:: len(added) // ADDED_COUNT + 1]
        if candidate.volume > MIN_GAIN * self.best[1].volume:
            level = 0.0
            with suppress(BudgetError, InputError, SingularityError):
                proof = prove_candidate(self._samples, candidate, self._rtol, self._deadline)
                if proof.volume > self.best[1].volume:
                    self.best = p, proof
                level, offsets = proof.level.proved, proof.level.obstacle - system.equilibrium
                noise = np.random.default_rng(0).normal(size=(ADDED_COUNT // 4, len(offsets)))
                nearby = (
                    proof.level.obstacle
                    + 0.1 * np.abs(offsets / self._scales).max() * self._scales * noise
                )
                added = np.vstack(
                    [
                        added,
                        proof.level.obstacle,
                        np.clip(nearby, system.box.lower, system.box.upper),
                    ]
                )
        costs = _simulate_costs(system, self._quadratic, added, self._deadline)
        self._points, self._costs = np.vstack([self._points, added]), np.append(self._costs, costs)
        return level > GOOD_LEVEL


def _build_polynomial(
    system: StableSystem, exponents: Indices, coefficients: Floats, names: Sequence[str]
) -> Polynomial:
    return Polynomial.from_terms(
        exponents, coefficients, system.equilibrium, input_names=names, output_names=["V"]
    )


def _compute_running_cost(system: StableSystem, points: Floats) -> Floats:
    return np.asarray(np.square((points - system.equilibrium) / (system.box.width / 2)).sum(axis=1))


def _simulate_costs(
    system: StableSystem, quadratic: Candidate, points: Floats, deadline: Deadline
) -> Floats:
    """Return the cost to converge from each point; infinite if it leaves the box or is too slow."""
    graph, box = system.graph, system.box
    step = 0.25 / np.abs(np.linalg.eigvals(system.jacobian)).max() if system.continuous else 1.0
    costs = np.full(len(points), np.inf)
    rows = np.flatnonzero(~system.is_leaving(points, evaluate_graph(graph, points)))
    x, totals = points[rows], np.zeros(len(rows))
    for _ in range(MAX_STEPS):
        values = evaluate_graph(quadratic.graph, x)[:, 0]
        has_arrived = values <= quadratic.level / 4
        costs[rows[has_arrived]] = (totals + values)[has_arrived]
        is_active = ~has_arrived & ((box.lower <= x) & (x <= box.upper)).all(axis=1)
        rows, x, totals = rows[is_active], x[is_active], totals[is_active]
        if not len(rows) or deadline.is_expired():
            break
        totals += step * _compute_running_cost(system, x)
        k1 = evaluate_graph(graph, x)
        if system.continuous:  # Runge-Kutta
            k2 = evaluate_graph(graph, x + step / 2 * k1)
            k3 = evaluate_graph(graph, x + step / 2 * k2)
            x = x + step / 6 * (k1 + 2 * k2 + 2 * k3 + evaluate_graph(graph, x + step * k3))
        else:
            x = k1
    return costs


def _solve_program(
    system: StableSystem,
    points: Floats,
    costs: Floats,
    limit: float,
    scales: Floats,
    order: int,
) -> Floats | None:
    """Return the weights of the monomials of degree 2 and above, or None if there are none.

    `limit` is the cost at the edge of the region that is aimed at.
    """
    from scipy.optimize import linprog

    def evaluate_features(x: Floats) -> Floats:
        return evaluate_monomials((x - system.equilibrium) / scales, order)[:, len(scales) + 1 :]

    inner = points[costs <= limit]
    values = evaluate_graph(system.graph, inner)
    if system.continuous:
        step = 1e-6 / np.abs(system.jacobian * scales / scales[:, None]).max()
        changes = evaluate_features(inner + step * values) - evaluate_features(
            inner - step * values
        )
        changes /= 2 * step
    else:
        changes = evaluate_features(values) - evaluate_features(inner)
    decrease = changes * (limit / _compute_running_cost(system, inner))[:, None]
    outer = points[costs > limit]
    # Far out V must grow as its order allows, or it would dip below 1 between the samples.
    floors = (
        np.maximum(1.0, np.abs((outer - system.equilibrium) / scales).max(axis=1) / 1.5) ** order
    )
    matrix = np.vstack([decrease, -evaluate_features(outer)])
    limits = np.concatenate([np.full(len(inner), -MIN_DECREASE), -floors])
    norms = np.abs(matrix).max(axis=1)
    if not np.isfinite(norms).all() or not norms.all():
        return None
    objective = evaluate_features(inner).mean(axis=0)
    solution = linprog(objective, matrix / norms[:, None], limits / norms, bounds=(-1e4, 1e4))
    return np.asarray(solution.x) if solution.success else None
