"""Shapley and Banzhaf interaction indices, from the Möbius coefficients m.

The index of a set S is the mean of the polynomial's derivative along S at z = (t, ..., t), where t
is uniform on [0, 1] for Shapley's index and 1/2 for Banzhaf's: Σ_{T ⊇ S} m[T] · E t^(|T| - |S|).
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import combinations

import numpy as np

from polycast.base.arrays import Floats
from polycast.interactions.polynomials import merge_terms
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import pad_factors
from polycast.polynomial.subsets import add_supersets, get_size_slice
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.terms import check_value_count

type IndexWeight = Callable[[int, int], float]  # (a, b) -> the mean of t^a (1 - t)^b


def compute_shapley_weight(present: int, absent: int) -> float:
    return 1 / ((present + absent + 1) * math.comb(present + absent, present))


def compute_banzhaf_weight(present: int, absent: int) -> float:
    return 0.5 ** (present + absent)


def compute_feature_values(p: Representation, weight: IndexWeight) -> Floats:
    """Compute the (inputs, outputs) index of each single feature."""
    if isinstance(p.terms, DenseTermSet):
        return _compute_dense_level(p, weight, 1)
    values = np.zeros((p.n_inputs, p.n_outputs))
    for degree in range(1, p.order + 1):
        weighted = weight(degree - 1, 0) * p.coefficients[0, p.terms.get_degree_slice(degree)]
        np.add.at(values, p.terms.get_factors(degree), weighted[:, None])
    return values


def compute_interaction_indices(
    p: Representation, weight: IndexWeight, order: int
) -> Representation:
    """Compute the index of each set of at most `order` features; sparse if `p` is."""
    order = min(order, p.order)
    p = replace(p, box=None, corners=None, complete=order == p.order)
    if isinstance(p.terms, DenseTermSet):
        levels = [_compute_dense_level(p, weight, size) for size in range(order + 1)]
        return p.with_coefficients(np.concatenate(levels)[None], terms=p.terms.with_order(order))
    factors, values, count = [], [], 0
    for degree in range(p.order + 1):
        members = p.terms.get_factors(degree)
        coefficients = p.coefficients[0, p.terms.get_degree_slice(degree)]
        for size in range(min(degree, order) + 1):
            count += len(members) * math.comb(degree, size) * (order + p.n_outputs)
            check_value_count(count, f"The list of interactions up to order {order}")
            for part in combinations(range(degree), size):
                factors.append(pad_factors(members[:, part], order))
                values.append(weight(degree - size, 0) * coefficients)
    terms, merged = merge_terms(np.concatenate(factors), np.concatenate(values), p.n_inputs)
    return p.with_coefficients(merged[None], terms=terms)


def _compute_dense_level(p: Representation, weight: IndexWeight, size: int) -> Floats:
    """Compute the indices of all sets of this size, by Horner's scheme in "drop one member".

    Dropping j members one at a time reaches S from T in j! ways, hence the divisions.
    """
    coefficients, width = p.coefficients[0], p.n_inputs
    if size > p.order:
        return np.zeros((math.comb(width, size), p.n_outputs))
    total = weight(p.order - size, 0) * coefficients[get_size_slice(width, p.order)]
    for level in range(p.order, size, -1):
        lower = weight(level - 1 - size, 0) * coefficients[get_size_slice(width, level - 1)]
        add_supersets(lower, total, width, level, 1 / (level - size))
        total = lower
    return np.asarray(total)
