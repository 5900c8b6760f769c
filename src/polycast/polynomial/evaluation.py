"""The values of any representation at points. numba is imported only once a kernel is needed."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.polynomial import subsets
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import SparseTermSet
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.tree import Tree

type Evaluator = Callable[[Floats], Floats]


def evaluate_representation(p: Representation, points: Floats) -> Floats:
    """Map C-ordered (n, inputs) points to (n, outputs), with no check of the region."""
    return build_evaluator(p)(points)


def build_evaluator(p: Representation) -> Evaluator:
    """Return `evaluate_representation` for one `p`, with its tables prepared."""
    evaluate = _build_piece_evaluator(p)
    if p.rotation is None and p.clip is None:
        return evaluate

    def evaluate_stages(points: Floats) -> Floats:
        values = evaluate(points if p.rotation is None else p.rotation.transform_points(points))
        return values if p.clip is None else np.clip(values, *p.clip, out=values)

    return evaluate_stages


def build_dense_evaluator(coefficients: Floats, center: Floats, order: int) -> Evaluator:
    """Return the evaluator of one polynomial with every term up to `order`."""
    from polycast.polynomial.dense_evaluation import evaluate_dense

    return partial(evaluate_dense, coefficients, center, order)


def find_pieces(p: Representation, points: Floats) -> Indices:
    """Return the (n,) piece that the tree selects for each of the (n, inputs) points."""
    from polycast.polynomial.piece_evaluation import locate_pieces

    pieces = np.zeros(len(points), np.int64)
    if p.tree is not None:
        z = points if p.rotation is None else p.rotation.transform_points(points)
        locate_pieces(*p.tree, z, pieces)
    return pieces


def _build_piece_evaluator(p: Representation) -> Evaluator:
    coefficients, terms = p.coefficients, p.terms
    if p.n_pieces == 1 and isinstance(terms, SparseTermSet):
        from polycast.polynomial.sparse_evaluation import evaluate_sparse

        return partial(evaluate_sparse, coefficients[0], p.centers[0], *terms.get_parents())
    if terms.multilinear:
        return partial(subsets.evaluate_multilinear, coefficients[0], p.order)

    if p.n_pieces == 1 and len(terms.variables) == p.n_inputs:
        return build_dense_evaluator(coefficients[0], p.centers[0], p.order)
    p = p.with_terms(DenseTermSet(terms.variables, p.order))
    return partial(_evaluate_blended, p) if p.blend else _TreeEvaluator(p)


class _TreeEvaluator:
    def __init__(self, p: Representation) -> None:
        from polycast.native.threads import run_ranges
        from polycast.polynomial.dense_evaluation import get_schedule
        from polycast.polynomial.piece_evaluation import evaluate_pieces

        variables = np.array(p.terms.variables, np.int64)
        tree, steps = p.tree or Tree.single_piece(), get_schedule(len(variables), p.order)
        arrays = *tree, variables, p.centers.take(variables, axis=1), p.coefficients, steps
        self.evaluate, self.run_ranges = partial(evaluate_pieces, *arrays), run_ranges
        self.n_outputs = p.n_outputs
        # Points per task: several for each piece, and few enough for Ctrl-C to be prompt.
        self.step = min(max(8192, 32 * p.n_pieces), 32 + 2**28 // p.coefficients[0].size)

    def __call__(self, points: Floats) -> Floats:
        values = np.empty((len(points), self.n_outputs))
        if len(points) <= self.step:
            self.evaluate(points, values)
        else:
            self.run_ranges(
                lambda a, b: self.evaluate(points[a:b], values[a:b]), len(points), self.step
            )
        return values


def _evaluate_blended(p: Representation, z: Floats) -> Floats:
    from polycast.polynomial.dense_evaluation import evaluate_dense

    values, variables = np.zeros((len(z), p.n_outputs)), list(p.terms.variables)
    for piece, rows, weights in _find_blend_weights(p, z):
        center, points = p.centers[piece, variables], np.ascontiguousarray(z[rows][:, variables])
        part = evaluate_dense(p.coefficients[piece], center, p.order, points)
        values[rows] += weights[:, None] * part
    return values


def _find_blend_weights(p: Representation, z: Floats) -> Iterator[tuple[int, Indices, Floats]]:
    """Yield each piece with the rows in which it has a weight other than 0, and those weights."""
    assert p.tree is not None and p.overlap is not None
    axes, thresholds, children = p.tree
    pending = [(0 if len(axes) else -1, np.arange(len(z)), np.ones(len(z)))]
    while pending:
        node, rows, weights = pending.pop()
        if node < 0:
            yield -1 - node, rows, weights
            continue
        axis = axes[node]
        upper = np.clip(0.5 + (z[rows, axis] - thresholds[node]) / p.overlap[axis], 0, 1)
        for child, fraction in zip(children[node].tolist(), (1 - upper, upper), strict=True):
            if (reached := fraction != 0).any():
                pending.append((child, rows[reached], (weights * fraction)[reached]))
