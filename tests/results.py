"""Seeded results of each kind, and their exact values in rational arithmetic."""

import math
from fractions import Fraction
from itertools import combinations

import numpy as np

import polycast as pc
from polycast.polynomial.tree import Tree

KINDS = ("polynomial", "piecewise", "multilinear")
ODD_NAMES = (
    "a */ int boom; /* ??/",
    "b\n__import__('os').abort() \\\r%{ \x1b[31m\x00",
    "=SUM(A1);@1,\"'<script>alert(1)</script>",
    "$\\input{x}^^5c~&#_ θ 速度 \u2028\ud800",
)


def make_random_polynomial(seed=0, inputs=3, order=3, outputs=2, center=None, **names):
    rng = np.random.default_rng(seed)
    coefficients = rng.normal(size=(math.comb(inputs + order, order), outputs))
    return pc.Polynomial(
        coefficients, 5 * rng.normal(size=inputs) if center is None else center, **names
    )


def make_random_piecewise(seed=0, box=None, pieces=7, order=3, outputs=2, **names):
    """Its pieces do not meet, so a wrong lookup shows. It is its own model, with a bound of 0."""
    rng = np.random.default_rng(seed)
    box = box or pc.Box([4.1, 0.3, -1.7], [5.3, 0.3, 0.6])
    variables = np.flatnonzero(box.width)
    axes, thresholds, children, waiting = [], [], [], [(None, box.lower, box.upper)]
    for cut in range(pieces - 1):
        slot, lower, upper = waiting.pop(rng.integers(min(3, len(waiting))))
        axes.append(rng.choice(variables))
        thresholds.append((lower + rng.uniform(0.3, 0.7) * (upper - lower))[axes[-1]])
        children += [0, 0]
        if slot is not None:
            children[slot] = cut
        on_axis = np.arange(len(box)) == axes[-1]
        waiting.append((2 * cut, lower, np.where(on_axis, thresholds[-1], upper)))
        waiting.append((2 * cut + 1, np.where(on_axis, thresholds[-1], lower), upper))
    for piece, (slot, _, _) in enumerate(waiting if axes else []):
        children[slot] = -1 - piece
    tree = Tree(np.array(axes, int), np.array(thresholds), np.array(children, int).reshape(-1, 2))
    coefficients = rng.normal(size=(pieces, math.comb(len(variables) + order, order), outputs))
    return pc.Piecewise(box, tree, coefficients, variables, np.zeros((pieces, outputs)), **names)


def make_random_result(kind, seed=0, **names):
    """Three inputs and two outputs."""
    if kind == "multilinear":
        coefficients = np.random.default_rng(seed).normal(size=(8, 2))
        return pc.Multilinear(coefficients, **{"input_names": ("x0", "x1", "x2")} | names)
    return (make_random_polynomial if kind == "polynomial" else make_random_piecewise)(
        seed, **names
    )


def sample_result_points(result, count=40):
    """Points where the result holds; for pieces, their corners too."""
    rng, inputs = np.random.default_rng(1), result.n_inputs
    if isinstance(result, pc.Piecewise):
        if "rotation" in result.stages:  # its corners are in the rotated axes
            return result.box.sample(count, 1)
        return np.vstack([result.box.sample(count, 1), result.lowers, result.uppers])
    if isinstance(result, pc.Multilinear):
        return rng.integers(2, size=(count, inputs)).astype(float)
    return result.center + rng.uniform(-1, 1, (count, inputs))


def get_terms_at(result, point):
    """(centre, exponents, coefficients) of the polynomial that holds at a point."""
    if isinstance(result, pc.Multilinear):
        inputs = range(result.n_inputs)
        subsets = [s for k in range(result.order + 1) for s in combinations(inputs, k)]
        exponents = [[int(i in s) for i in inputs] for s in subsets]
        return np.zeros(len(inputs)), exponents, np.array([result[s] for s in subsets])
    if isinstance(result, pc.Piecewise):
        result = result.pieces[result.piece_of(point)[0]].polynomial
    return result.center, result.exponents.tolist(), result.coefficients


def compute_exact_value(result, point, derivative=()):
    """(outputs,) Fractions; differentiated once in each input that `derivative` lists."""
    center, exponents, coefficients = get_terms_at(result, point)
    offsets = [Fraction(float(x)) - Fraction(c) for x, c in zip(point, center, strict=True)]
    total = np.zeros(result.n_outputs, object)
    for powers, row in zip(exponents, coefficients, strict=True):
        if row.any():
            monomial = math.prod(
                math.perm(k, derivative.count(i)) * offsets[i] ** max(k - derivative.count(i), 0)
                for i, k in enumerate(powers)
            )
            total += [Fraction(c) * monomial for c in row]
    return total


def compute_exact_values(result, points, derivative=()):
    return np.array([compute_exact_value(result, point, derivative) for point in points], float)
