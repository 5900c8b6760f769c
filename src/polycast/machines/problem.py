"""Training data, centred and scaled so that one prior suits every feature."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.machines.form import Matrix, as_csr, center_rows, is_sparse

CENTERED_DENSITY = 0.2  # centring makes a column dense, so it needs this fraction of non-zeros


class TrainingProblem:
    """`rows` is (x - center) · scale, and `target` is (y - offset) / deviation or class numbers.

    What is centred depends on the values, not on whether they came dense or sparse. A constant
    column has scale 0, so it never moves a prediction. But where most features are rare, one that
    is in no row is one more of them, and `prior_scale` lets a sampled machine treat it as typical.
    """

    def __init__(self, rows: Matrix, target: NDArray[Any], n_classes: int) -> None:
        row_count, width = rows.shape
        if not is_sparse(rows) and np.count_nonzero(rows) < CENTERED_DENSITY * rows.size:
            rows = as_csr(rows)
        if is_sparse(rows):
            counts = np.bincount(rows.indices, rows.data != 0, width)
        else:
            counts = np.count_nonzero(rows, axis=0)
        dense = np.flatnonzero(counts >= CENTERED_DENSITY * row_count)
        columns = rows[:, dense].toarray() if is_sparse(rows) else rows[:, dense]
        self.center, counts[dense] = np.zeros(width), row_count
        self.center[dense] = columns[0] + (columns - columns[0]).mean(axis=0)  # exact if constant
        rows = center_rows(rows, self.center)
        self.offset, self.deviation = 0.0, 1.0
        with np.errstate(all="ignore"):
            sizes = np.sqrt((rows * rows).sum(axis=0) / np.maximum(counts, 1))
            if not n_classes:
                self.offset, self.deviation = target.mean(), target.std()
        if not (np.isfinite(sizes).all() and np.isfinite(self.deviation)):
            raise InputError("The squares of the data overflow. Rescale the largest columns.")
        underflowed = rows[:, np.flatnonzero((sizes == 0) & (counts > 0))]
        if abs(underflowed).sum() > 0 or (self.deviation == 0 and np.ptp(target) > 0):
            raise InputError("The squares of the data underflow. Rescale the smallest columns.")
        self.scale = np.divide(1, sizes, out=np.zeros(width), where=sizes > 0)
        self.prior_scale = self.scale + (counts == 0) * (np.count_nonzero(counts) > 2 * len(dense))
        if is_sparse(rows):
            values = rows.data * self.scale[rows.indices]
            self.rows = sparse.csr_array((values, rows.indices, rows.indptr), rows.shape)
        else:
            self.rows = rows * self.scale
        self.target = target if n_classes else (target - self.offset) / (self.deviation or 1.0)
        self.n_classes = n_classes

    @property
    def target_columns(self) -> Floats:
        """The (n, outputs) targets: values, or a 0/1 column per class (one for two classes)."""
        if self.n_classes > 2:
            return np.asarray(self.target[:, None] == np.arange(self.n_classes), np.float64)
        return np.asarray(self.target[:, None] * 1.0)

    def unscale_layer(self, layer: Floats) -> tuple[Floats, Floats]:
        """Return (weights, bias) on x, from a matrix on `rows` whose last row is its bias."""
        weights = layer[:-1] * self.scale[:, None]
        return weights, layer[-1] - self.center @ weights

    def find_two_valued_columns(self) -> NDArray[np.bool_]:
        """Find the columns with at most two values. On those, their powers are linear in them."""
        row_count, width = self.rows.shape
        if not is_sparse(self.rows):
            is_extreme = (self.rows == self.rows.min(axis=0)) | (self.rows == self.rows.max(axis=0))
            return np.asarray(is_extreme.all(axis=0))
        lowest, highest = self.rows.min(axis=0).toarray(), self.rows.max(axis=0).toarray()
        values, columns = self.rows.data, self.rows.indices
        is_between = (values > lowest[columns]) & (values < highest[columns])
        has_zero = np.bincount(columns, values != 0, width) < row_count
        has_third = np.bincount(columns, is_between, width) > 0
        return np.asarray(~has_third & ~(has_zero & (lowest * highest < 0)))
