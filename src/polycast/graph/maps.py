"""The three forms of a linear map between flat vectors.

`add_to(out, values)` does out += map(values) along the last axis, for any leading axes.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from polycast.base.arrays import Floats, Indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True, eq=False)
class Dense:
    """One matrix applied to each of `repeat` consecutive slices: a dense layer, or a convolution
    on its gathered patches."""

    weights: Floats  # (inputs per slice, outputs per slice)
    repeat: int = 1
    exact: bool = False  # whether the weights are `verbatim`: no rounding lies behind them

    def apply(self, values: Floats) -> Floats:
        if self.repeat == 1 and values.ndim == 2:
            product: Floats = values.dot(self.weights)
            return product
        product = values.reshape(-1, self.weights.shape[0]) @ self.weights
        return product.reshape(*values.shape[:-1], self.repeat * self.weights.shape[1])

    def add_to(self, out: Floats, values: Floats) -> None:
        out += self.apply(values)

    def transpose(self) -> Dense:
        return Dense(self.weights.T, self.repeat)


@dataclass(frozen=True, eq=False)
class Diagonal:
    """out[i] = weights[i] · values[i]."""

    weights: Floats

    def apply(self, values: Floats) -> Floats:
        return values * self.weights

    def add_to(self, out: Floats, values: Floats) -> None:
        out += self.apply(values)

    def transpose(self) -> Diagonal:
        return self


@dataclass(frozen=True, eq=False)
class Sparse:
    """out[rows[k]] += weights[k] · values[columns[k]], for every k."""

    rows: Indices
    columns: Indices
    weights: Floats

    def add_to(self, out: Floats, values: Floats) -> None:
        targets, matrix = self._compressed
        if matrix is None:
            out[..., targets] += values.take(self.columns, axis=-1) * self.weights
        else:
            flat = values.reshape(-1, values.shape[-1])[:, : matrix.shape[1]]
            out[..., targets] += (matrix @ flat.T).T.reshape(*out.shape[:-1], matrix.shape[0])

    def transpose(self) -> Sparse:
        return Sparse(self.columns, self.rows, self.weights)

    @cached_property
    def _compressed(self) -> tuple[Indices | slice, csr_array | None]:
        """The rows that are written, and a matrix for them unless each has a single entry."""
        targets, row_indices, counts = np.unique(self.rows, return_inverse=True, return_counts=True)
        if len(targets) == len(self.rows):
            return _as_slice(self.rows), None
        from scipy.sparse import csr_array

        # Built from index pointers, so that repeated entries are not added (and rounded) first.
        by_row = np.argsort(row_indices, kind="stable")
        pointers = np.concatenate([[0], np.cumsum(counts)])
        return _as_slice(targets), csr_array((self.weights[by_row], self.columns[by_row], pointers))


def _as_slice(indices: Indices) -> Indices | slice:
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


type Map = Dense | Diagonal | Sparse
