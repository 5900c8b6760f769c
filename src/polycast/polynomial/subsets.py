"""Subsets as multilinear terms, and the transforms between subsets of different sizes.

Subsets are ordered as in `terms`. For three features: {}; {0}, {1}, {2}; {0,1}, {0,2}, {1,2};
{0,1,2}. Truncating at a size keeps a prefix, so the full cube and its low orders share one
transform.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Floats, Indices
from polycast.polynomial import terms
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.terms import check_subset_count as check_subset_count


def count_subsets(n_inputs: int, order: int) -> int:
    """Count the subsets with `order` members or fewer."""
    return terms.count_terms(n_inputs, order, True)


def get_size_slice(n_inputs: int, size: int) -> slice:
    """Return the indices of the subsets of exactly this size."""
    return terms.get_degree_slice(n_inputs, size, True)


def get_binomials(n_inputs: int, order: int) -> Indices:
    """Return table[r, i] = C(i, r): what feature i adds to a rank as the r-th member."""
    return terms.get_rank_table(n_inputs, order, True)


def get_size_starts(n_inputs: int, order: int) -> Indices:
    """Return the index at which each size from 0 to `order + 1` starts."""
    return np.concatenate([[0], np.cumsum(get_binomials(n_inputs, order)[:, -1])])


def get_members(indices: ArrayLike, n_inputs: int, order: int) -> Indices:
    """Return the (k, order) ascending members of the subsets at `indices`, padded with -1."""
    return DenseTermSet(tuple(range(n_inputs)), order, True).list_factors(indices)


def rank_masks(present: NDArray[np.bool_]) -> Indices:
    """Return the indices of the subsets that the rows of a boolean matrix mark."""
    n_inputs, sizes = present.shape[1], present.sum(axis=1)
    order = int(sizes.max(initial=0))
    table, rank = get_binomials(n_inputs, order), np.zeros(len(present), np.int64)
    indices: Indices = get_size_starts(n_inputs, order)[sizes]
    for i, column in enumerate(present.T):
        rank += column
        indices += column * table[rank, i]
    return indices


def build_corners(at: Floats, baseline: Floats, order: int, start: int, stop: int) -> Floats:
    """(stop - start, inputs): for each subset, `at` on its members and `baseline` elsewhere."""
    from polycast.polynomial import subset_kernels

    points = np.empty((stop - start, len(at)))
    subset_kernels.fill_corners(points, at, baseline, get_binomials(len(at), order), start)
    return points


def sum_over_subsets(values: Floats, n_inputs: int, order: int, factor: float) -> None:
    """In place, values[S] <- Σ_{T ⊆ S} factor^(|S| - |T|) values[T].

    A factor of -1 is the Möbius transform, and 1 undoes it. Pass r takes the difference along
    each subset's r-th member, so the cost is one addition per member of each subset.
    """
    from polycast.polynomial import subset_kernels

    table, levels = get_binomials(n_inputs, order), _split_by_size(values, n_inputs, order)
    for r in range(1, order + 1):
        for size in range(order, r - 1, -1):
            subset_kernels.add_between_sizes(
                levels[size], levels[size - 1], table, size, r, factor, True
            )


def sum_over_supersets(values: Floats, n_inputs: int, order: int, factor: float) -> None:
    """In place, values[S] <- Σ_{T ⊇ S} factor^(|T| - |S|) values[T]: the transpose of the above.

    On coefficients, this rewrites the polynomial in the variables x - factor.
    """
    from polycast.polynomial import subset_kernels

    table, levels = get_binomials(n_inputs, order), _split_by_size(values, n_inputs, order)
    for r in range(order, 0, -1):
        for size in range(r, order + 1):
            subset_kernels.add_between_sizes(
                levels[size], levels[size - 1], table, size, r, factor, False
            )


def add_supersets(small: Floats, large: Floats, n_inputs: int, size: int, factor: float) -> None:
    """small[S] += factor · Σ_i large[S + {i}], where `large` holds the subsets of this size."""
    from polycast.polynomial import subset_kernels

    for r in range(1, size + 1):
        subset_kernels.add_between_sizes(
            large.ravel(), small.ravel(), get_binomials(n_inputs, size), size, r, factor, False
        )


def evaluate_multilinear(coefficients: Floats, order: int, points: Floats) -> Floats:
    """(n, outputs): Σ_S coefficients[S] Π_{i in S} x_i, visiting only each row's non-zeros."""
    from polycast.polynomial import subset_kernels

    n_inputs, out = points.shape[1], np.empty((len(points), coefficients.shape[1]))
    subset_kernels.evaluate_multilinear(
        out, coefficients, points, get_binomials(n_inputs, order), get_size_starts(n_inputs, order)
    )
    return out


def evaluate_jacobian(coefficients: Floats, order: int, points: Floats) -> Floats:
    """(n, outputs, inputs): the Jacobian of that sum, at three operations per coefficient."""
    from polycast.polynomial import subset_kernels

    n_inputs = points.shape[1]
    out, columns = np.zeros((len(points), coefficients.shape[1], n_inputs)), coefficients.T.copy()
    subset_kernels.add_jacobian(
        out, columns, points, get_binomials(n_inputs, order), get_size_starts(n_inputs, order)
    )
    return out


def _split_by_size(values: Floats, n_inputs: int, order: int) -> list[Floats]:
    """Flat views of the rows of each size."""
    return [part.ravel() for part in np.split(values, get_size_starts(n_inputs, order)[1:-1])]
