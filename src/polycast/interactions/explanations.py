"""Choose how to compute the polynomial of each explained row: from trees, corners or samples."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError, TooLargeError, UnsupportedError
from polycast.fitting.errors import Errors
from polycast.importers.trees.load import find_tree_library, load_ensemble
from polycast.interactions import indices
from polycast.interactions.corners import CornerJob, Execution, count_corners, evaluate_corners
from polycast.interactions.games import SCALES, Game, Request, build_game
from polycast.interactions.indices import IndexWeight
from polycast.interactions.polynomials import (
    build_multilinear,
    merge_terms,
    transform_corner_values,
)
from polycast.interactions.tree_games import TreeFunction, build_tree_game
from polycast.interactions.tree_walk import MAX_PATH_FEATURES
from polycast.interactions.trees import TreeRows, encode_tree_rows
from polycast.polynomial import subsets
from polycast.polynomial.reduction import truncate
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.terms import check_subset_count

MAX_PAIR_VALUES = 30_000_000  # rows × pairs × outputs
MAX_DENSE_TREE_TERMS = 2**20  # up to here, one row against one baseline has every subset


@dataclass(frozen=True)
class ListedExplanations:
    """A polynomial for each explained row; if they are sampled, each one's held-out error."""

    game: Game
    polynomials: list[Representation]
    held_out: list[Errors] | None = None

    def get_polynomial(self, row: int) -> Representation:
        return self.polynomials[row]

    def compute_base_values(self) -> Floats:
        return np.array([p.coefficients[0, 0] for p in self.polynomials])

    def compute_indices(self, weight: IndexWeight, size: int) -> Floats:
        """Compute the (rows, sets, outputs) index of every set of `size` features."""
        self.polynomials[0].require_complete("A Shapley or Banzhaf index")
        if size == 1:
            return np.array([indices.compute_feature_values(p, weight) for p in self.polynomials])
        dense = DenseTermSet(self.polynomials[0].terms.variables, size, multilinear=True)
        results = (indices.compute_interaction_indices(p, weight, size) for p in self.polynomials)
        rows = dense.get_degree_slice(size)
        return np.array([result.with_terms(dense).coefficients[0, rows] for result in results])


@dataclass(frozen=True)
class TreeExplanations:
    """The same for trees, whose polynomials are built on request and whose indices need none."""

    game: Game
    function: TreeFunction
    rows: TreeRows
    held_out: None = None

    def get_polynomial(self, row: int) -> Representation:
        factors, values = self.rows.list_terms(row)
        names = self.game.mixtures.feature_names
        terms, margin = merge_terms(factors, values, len(names))
        coefficients = self._select_outputs(margin)
        coefficients[0] += self._get_offsets()
        return build_multilinear(terms, coefficients, names, self.game.output_names)

    def compute_base_values(self) -> Floats:
        value = self._select_outputs(self.rows.compute_base_value()) + self._get_offsets()
        return np.tile(value, (self.rows.explained_count, 1))

    def compute_indices(self, weight: IndexWeight, size: int) -> Floats:
        counts = range(min(self.rows.depth, MAX_PATH_FEATURES) + 1)
        weights = np.array([[weight(a, b) for b in counts] for a in counts])
        values = self._select_outputs(self.rows.compute_indices(weights, size))
        return values if size else values + self._get_offsets()

    def _select_outputs(self, margin: Floats) -> Floats:
        return np.ascontiguousarray(self.function.map_margin(margin)[..., self.game.outputs])

    def _get_offsets(self) -> Floats:
        return np.array(self.function.offsets)[self.game.outputs]


type Explanations = ListedExplanations | TreeExplanations


def explain_model(
    source: Any, request: Request, rng: np.random.Generator, execution: Execution
) -> Explanations:
    if not isinstance(request.scale, str | None) or request.scale not in (None, *SCALES):
        raise InputError(f"scale must be one of {', '.join(SCALES)}; got {request.scale!r}.")
    if request.budget is not None and request.max_order is not None:
        raise InputError("budget chooses the orders itself. Leave out max_order or budget.")
    estimator, tree_request = _unbind_method(source, request)
    if (library := find_tree_library(estimator)) is None:
        return _explain_game(build_game(source, request), request, rng, execution)
    try:
        game = build_tree_game(estimator, load_ensemble(estimator, library), tree_request)
        return _explain_trees(game, request) or _explain_game(game, request, rng, execution)
    except UnsupportedError:
        if hasattr(estimator, "predict"):
            with suppress(TooLargeError):  # the model's own predictions need no trees
                return _explain_game(build_game(source, request), request, rng, execution)
        raise


def _unbind_method(source: Any, request: Request) -> tuple[Any, Request]:
    """Turn an estimator's bound method into the estimator and a scale, unless it gives labels."""
    owner, method = getattr(source, "__self__", None), getattr(source, "__name__", None)
    scale = next((scale for scale, name in SCALES.items() if name == method), None)
    if owner is None or scale is None or (method == "predict" and hasattr(owner, "classes_")):
        return source, request
    return owner, request._replace(scale=request.scale or scale)


def _explain_trees(game: Game, request: Request) -> Explanations | None:
    """Use the trees' structure, or return None if the game has to be evaluated on corners."""
    function, mixtures = game.function, game.mixtures
    assert isinstance(function, TreeFunction)
    if function.link != "identity" or request.budget is not None:
        return None
    rows = encode_tree_rows(
        function.ensemble, mixtures.codec, mixtures.at, mixtures.background, mixtures.varied
    )
    explanations = TreeExplanations(game, function, rows)
    if mixtures.is_batch:
        return explanations if request.max_order is None else None
    width = len(mixtures.varied)
    order = width if request.max_order is None else min(request.max_order, width)
    try:
        p = explanations.get_polynomial(0)
    except TooLargeError:
        with suppress(TooLargeError):
            if count_corners(game, order) * len(mixtures.background) <= 2**27:
                return None
        raise
    if order < width:
        p = replace(truncate(p, min(order, p.order)), complete=order >= p.order)
    is_small = order <= 20 and subsets.count_subsets(width, order) <= MAX_DENSE_TREE_TERMS
    if is_small and len(mixtures.background) == 1:
        p = p.with_terms(DenseTermSet(p.terms.variables, order, multilinear=True))
    return ListedExplanations(game, [p])


def _explain_game(
    game: Game, request: Request, rng: np.random.Generator, execution: Execution
) -> ListedExplanations:
    names = game.mixtures.feature_names
    if request.budget is not None:
        from polycast.interactions.sampling import fit_sampled_polynomials  # slow to import

        sampled = fit_sampled_polynomials(game, request.budget, rng, execution)
        return ListedExplanations(
            game, [s.polynomial for s in sampled], [s.held_out for s in sampled]
        )
    degree = min(game.degree, len(names))
    order = degree if request.max_order is None else min(request.max_order, degree)
    tables = evaluate_corners(CornerJob(game, order), count_corners(game, order), execution)
    transformed = [transform_corner_values(values, len(names), order) for values in tables]
    polynomials = [
        build_multilinear(terms, coefficients, names, game.output_names, order == degree)
        for terms, coefficients in transformed
    ]
    return ListedExplanations(game, polynomials)


def rank_pairs(explanations: Explanations) -> tuple[Indices, Floats]:
    """List the (pairs, 2) features and mean |Shapley interaction index| of pairs, largest first."""
    mixtures = explanations.game.mixtures
    width = len(mixtures.varied)
    if (
        count := len(mixtures.at) * math.comb(width, 2) * explanations.game.output_count
    ) > MAX_PAIR_VALUES:
        raise TooLargeError(
            f"The pairs of these rows have {count:,} values, past the limit of "
            f"{MAX_PAIR_VALUES:,}. Explain fewer rows."
        )
    means = np.abs(explanations.compute_indices(indices.compute_shapley_weight, 2)).mean(axis=0)
    ranked = np.argsort(-means.max(axis=1), kind="stable")[: np.count_nonzero(means.max(axis=1))]
    return np.column_stack(np.tril_indices(width, -1)[::-1])[ranked], means[ranked]


def compute_interactions(
    explanations: Explanations, weight: IndexWeight, order: int
) -> list[Representation]:
    """Compute, for each row, the index of every set of at most `order` features."""
    game = explanations.game
    names, row_count = game.mixtures.feature_names, len(game.mixtures.at)
    order = min(order, len(names))
    check_subset_count(len(names), order, row_count * game.output_count)
    levels = [explanations.compute_indices(weight, size) for size in range(order + 1)]
    terms = DenseTermSet(tuple(range(len(names))), order, multilinear=True)
    centers, complete = np.zeros((1, len(names))), order == len(names)
    return [
        Representation(terms, values[None], centers, names, game.output_names, complete=complete)
        for values in np.concatenate(levels, axis=1)
    ]
