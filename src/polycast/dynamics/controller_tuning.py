"""Adjusts a polynomial controller's coefficients so that its own loop meets the requirements.

Imitation alone can fail where small errors accumulate over the horizon. This runs
Levenberg-Marquardt on the shortfall of every margin, and on the excess of the deviation over its
tolerance. A step's length is its root-mean-square change to the controls.
"""

from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats
from polycast.dynamics.controller_fitting import Samples, SparsePolynomial
from polycast.dynamics.loop_problem import LoopProblem
from polycast.dynamics.loop_simulation import Scenarios, simulate_loop
from polycast.graph.evaluate import evaluate_graph

MAX_ITERATIONS = 12
MAX_TUNED_VALUES = 20_000_000  # coefficients × scenarios × times × states
DIFFERENCE_STEP = 1e-6  # of a control's range
DAMPING_FACTORS = np.geomspace(1e-9, 1, 10)  # of the Jacobian's largest squared singular value


def tune_coefficients(
    problem: LoopProblem,
    polynomial: SparsePolynomial,
    samples: Samples,
    scenarios: Scenarios,
    target_margins: Floats,
    tolerance: Floats,
    max_steps: int,
) -> SparsePolynomial:
    """The polynomial, changed until each requirement's margin nears its target on `scenarios`."""
    support, count = polynomial.support, int(polynomial.support.sum())
    if count * scenarios.states.size * len(problem.times) > MAX_TUNED_VALUES:
        return polynomial
    monomials = polynomial.evaluate_monomials(samples.states)
    directions = _build_directions(monomials, support, np.ptp(samples.controls, axis=0))
    # A trial step must not make the controls explode, or its simulation would crawl.
    limits = np.stack([samples.controls.min(axis=0), samples.controls.max(axis=0)])
    limits = (limits + np.outer([-1, 1], np.ptp(limits, axis=0))).clip(*polynomial.clip)
    bounded = replace(polynomial, clip=limits)
    monomials, controls = monomials[samples.is_visited], samples.controls[samples.is_visited]

    def compute_residuals(coefficients: Floats) -> Floats:
        """(variants, terms, outputs) -> (variants, residuals)."""
        shortfalls = _simulate_variants(
            problem, bounded, coefficients, scenarios, target_margins, max_steps
        )
        if np.isinf(tolerance).all():
            return shortfalls
        deviations = np.abs((monomials @ coefficients).clip(*polynomial.clip) - controls)
        excess = 10 * np.maximum(deviations / tolerance - 0.85, 0)
        return np.hstack([shortfalls, excess.reshape(len(coefficients), -1)])

    coefficients = polynomial.coefficients
    for _ in range(MAX_ITERATIONS):
        probes = np.concatenate([0 * directions[:1], DIFFERENCE_STEP * directions])
        residuals = compute_residuals(coefficients + probes)
        residuals = residuals[:, residuals.any(axis=0)]
        if not np.isfinite(residuals).all() or residuals.max(initial=0) < 0.3:
            break
        jacobian = (residuals[1:] - residuals[0]) / DIFFERENCE_STEP
        values, vectors = np.linalg.eigh(jacobian @ jacobian.T)
        damping = DAMPING_FACTORS[:, None] * values[-1] + 1e-300
        steps = (-(jacobian @ residuals[0]) @ vectors / (np.abs(values) + damping)) @ vectors.T
        steps /= np.maximum(1, np.linalg.norm(steps, axis=1, keepdims=True) / 0.05)
        trials = coefficients + np.tensordot(steps, directions, 1)
        losses = np.nan_to_num((compute_residuals(trials) ** 2).sum(axis=1), nan=np.inf)
        if not losses.min() < 0.95 * (residuals[0] ** 2).sum():
            break
        coefficients = trials[losses.argmin()]
    return replace(polynomial, coefficients=coefficients)


def _build_directions(monomials: Floats, support: np.ndarray, ranges: Floats) -> Floats:
    """(coefficients, terms, outputs): changes that are orthonormal on the samples."""
    directions = []
    for output, rows in enumerate(support.T):
        _, values, vectors = np.linalg.svd(monomials[:, rows], full_matrices=False)
        block = np.zeros((len(values), *support.shape))
        lengths = np.maximum(values, 1e-6 * values.max(initial=0)) / np.sqrt(len(monomials))
        block[:, rows, output] = ranges[output] * vectors / lengths[:, None]
        directions.append(block)
    return np.concatenate(directions)


def _simulate_variants(
    problem: LoopProblem,
    polynomial: SparsePolynomial,
    coefficients: Floats,
    scenarios: Scenarios,
    target_margins: Floats,
    max_steps: int,
) -> Floats:
    """(variants, residuals): by what fraction each margin falls short of its target."""
    loop, variant_count, count = problem.loop, len(coefficients), len(scenarios.states)

    def compute_controls(states: Floats) -> Floats:
        monomials = polynomial.evaluate_monomials(states[:, loop.state_indices])
        controls = monomials.reshape(variant_count, count, -1) @ coefficients
        return controls.reshape(len(states), -1).clip(*polynomial.clip)[:, loop.control_indices]

    repeated = scenarios.select_rows(np.tile(np.arange(count), variant_count))
    states = simulate_loop(
        loop.system,
        repeated,
        problem.times,
        rtol=1e-4,
        max_steps=max_steps,
        policy=compute_controls,
    ).states
    shortfalls = []
    for margin, target in zip(problem.margins, target_margins, strict=True):
        covered = states[margin.covers(problem.times)].swapaxes(0, 1)
        values = evaluate_graph(margin.graph, covered.reshape(-1, states.shape[2]))
        shortfalls.append(np.maximum(1 - values / target, 0).reshape(variant_count, -1))
    return np.hstack(shortfalls)
