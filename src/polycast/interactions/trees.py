"""The exact polynomial of a tree ensemble at any width, and its indices for many rows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError, UnsupportedError
from polycast.importers.rows import RowCodec
from polycast.importers.trees.ensemble import TreeEnsemble
from polycast.importers.trees.nodes import measure_depth
from polycast.interactions.tree_kernels import IndexScratch, add_indices, list_terms
from polycast.interactions.tree_walk import (
    MAX_PATH_FEATURES,
    NEXT_TREE,
    PATH_TOO_LONG,
    Walk,
    create_walk,
)
from polycast.native.threads import run_tasks
from polycast.polynomial import subsets
from polycast.polynomial.terms import MAX_COEFFICIENTS, check_value_count

MAX_TERMS = 5_000_000  # of one row's polynomial, before equal terms are merged
MAX_TABLE_BITS = 20
MAX_TASKS = 8
MAX_PARTIAL_SUMS = 2**22  # values that the tasks hold, beyond those of the first two
VISITS_PER_ROUND = 2e8  # nodes × rows × sets between two reports of progress


@dataclass(frozen=True)
class TreeRows:
    """The explained rows and the background, as an ensemble's trees read them."""

    ensemble: TreeEnsemble
    inputs: Floats  # (used columns, explained rows + background rows)
    features: Indices  # (used columns,): the varied feature that each belongs to, or -1
    feature_count: int
    explained_count: int

    @property
    def background_count(self) -> int:
        return int(self.inputs.shape[1]) - self.explained_count

    @cached_property
    def depth(self) -> int:
        return measure_depth(self.ensemble.nodes)

    def compute_base_value(self) -> Floats:
        background = np.ascontiguousarray(self.inputs[:, self.explained_count :])
        return np.asarray(self.ensemble.compute_margin(background).mean(axis=0))

    def list_terms(self, row: int) -> tuple[Indices, Floats]:
        """List one row's terms: ascending features padded with -1, and coefficients.

        A term may be listed several times.
        """
        inputs = np.delete(self.inputs, np.delete(np.arange(self.explained_count), row), axis=1)
        single = replace(self, inputs=np.ascontiguousarray(inputs), explained_count=1)
        bias, tree_count = self.ensemble.bias, len(self.ensemble.nodes.roots)
        length = max(1, min(self.depth, self.feature_count, MAX_PATH_FEATURES))

        def run_walk(count: int) -> tuple[float, Indices, Floats]:
            factors, coefficients = np.full((count, length), -1), np.zeros((count, len(bias)))
            walk, scratch = single._create_walk(), np.zeros(MAX_PATH_FEATURES, np.int64)
            return (
                list_terms(factors, coefficients, walk, tree_count, scratch),
                factors,
                coefficients,
            )

        count = run_walk(0)[0]
        _check_walk(count)
        if count > (limit := min(MAX_TERMS, MAX_COEFFICIENTS // (length + len(bias)))):
            raise TooLargeError(
                f"Trees of depth {self.depth} give this row {count:,.0f} terms, past the limit of "
                f"{limit:,}. Shapley values and interactions need no terms: give `at` as a table "
                "of rows. For a polynomial, give budget= (--budget) or max_order= (--max-order)."
            )
        _, factors, coefficients = run_walk(int(count) + 1)
        coefficients /= self.background_count
        coefficients[-1] = bias
        return factors, coefficients

    def compute_indices(self, weights: Floats, size: int) -> Floats:
        """Compute the (rows, sets, outputs) indices of every set of `size` features.

        `weights[a, b]` is the index's mean of t^a (1 - t)^b; see `tree_kernels`.
        """
        nodes, row_count = self.ensemble.nodes, self.explained_count
        bit_count = min(self.depth, self.feature_count, MAX_PATH_FEATURES)
        shape = math.comb(self.feature_count, size), len(self.ensemble.bias), row_count
        check_value_count(2 * math.prod(shape), f"The indices of {row_count:,} rows")
        subset_count = max(1, math.comb(bit_count, size))
        task_count = int(
            np.clip(MAX_PARTIAL_SUMS // (math.prod(shape) + self.inputs.size), 2, MAX_TASKS)
        )
        binomials = np.array(subsets.get_binomials(self.feature_count, size))
        sums = np.zeros((task_count, *shape))  # a fixed number, so that threads change no digit
        walks = [self._create_walk() for _ in sums]
        scratches = [
            IndexScratch(
                np.zeros(MAX_PATH_FEATURES, np.int64),
                np.zeros(subset_count, np.int64),
                np.empty((subset_count, min(row_count, 2**bit_count))),
                np.zeros((bit_count + 1, self.background_count // 64 + 1), np.int64),
                np.empty((2, 2 ** min(bit_count, MAX_TABLE_BITS))),
            )
            for _ in sums
        ]
        visits = len(nodes.columns) * self.inputs.shape[1] * subset_count
        round_count = min(len(nodes.roots) // task_count, int(visits / VISITS_PER_ROUND)) + 1
        cuts = np.linspace(0, len(nodes.roots), round_count * task_count + 1).astype(int).tolist()
        for first in range(0, len(cuts) - 1, task_count):
            progress.report_progress("Walking the trees", first / len(cuts))

            def add_trees(task: int, first: int = first) -> None:
                walk, stop = walks[task], cuts[first + task + 1]
                walk.state[NEXT_TREE] = cuts[first + task]
                _check_walk(
                    add_indices(sums[task], walk, stop, scratches[task], weights, binomials)
                )

            run_tasks(add_trees, task_count)
        total: Floats = sums.sum(axis=0).transpose(2, 0, 1)
        total /= self.background_count
        return total if size else total + self.ensemble.bias

    def _create_walk(self) -> Walk:
        nodes = self.ensemble.nodes
        return create_walk(nodes, self.inputs, self.features, self.explained_count, self.depth)


def encode_tree_rows(
    ensemble: TreeEnsemble, codec: RowCodec, at: Floats, background: Floats, varied: list[int]
) -> TreeRows:
    """Encode the rows as the trees read them, and assign each of those columns to a feature."""
    values = np.concatenate([at, background])
    inputs = ensemble.encode_rows(values, codec)
    origins = ensemble.used_columns
    if ensemble.transform is not None:
        origins = _find_origins(ensemble, codec, values, inputs)
    features = np.full(len(codec.names), -1)
    features[varied] = np.arange(len(varied))
    return TreeRows(ensemble, inputs, features[origins], len(varied), len(at))


def _check_walk(result: float) -> None:
    if result == PATH_TOO_LONG:
        raise TooLargeError(
            f"A path of a tree splits on more features than the limit of {MAX_PATH_FEATURES}. "
            "Limit the trees' depth, or give budget= (--budget) to sample the model."
        )


def _find_origins(
    ensemble: TreeEnsemble, codec: RowCodec, values: Floats, inputs: Floats
) -> Indices:
    """Find the one column of the user's that each transformed column depends on.

    Any transformer will do, since it is only called. Mixture b takes the columns whose index has
    bit b from the first row, so the transformed columns that it changes have that bit in their
    origin. The complements and random mixtures then confirm that there is no second origin.
    """
    rng, (row_count, column_count) = np.random.default_rng(0), values.shape
    is_different = ~_are_equal(inputs, inputs[:, :1])
    rows = np.union1d(is_different.argmax(axis=1), rng.integers(row_count, size=8))
    bit_count = (column_count - 1).bit_length()
    masks = np.arange(column_count) >> np.arange(bit_count)[:, None] & 1 > 0
    masks = np.concatenate(
        [np.repeat(np.r_[masks, ~masks], len(rows), axis=0), rng.random((256, column_count)) < 0.5]
    )
    sources = np.r_[np.tile(rows, 2 * bit_count), rng.integers(row_count, size=256)]
    donors = np.r_[np.zeros(len(masks) - 256, np.int64), rng.integers(row_count, size=256)]
    mixed = ensemble.encode_rows(np.where(masks, values[donors], values[sources]), codec)
    is_changed = ~_are_equal(mixed, inputs[:, sources])[:, : bit_count * len(rows)]
    has_bit = is_changed.reshape(len(inputs), bit_count, len(rows)).any(axis=2)
    origins = np.minimum(has_bit @ (1 << np.arange(bit_count)), column_count - 1)
    expected = np.where(masks.T[origins], inputs[:, donors], inputs[:, sources])
    if not _are_equal(mixed, expected).all():
        raise UnsupportedError(
            "The pipeline combines several columns into one before its trees, so it is not a sum "
            "of trees in the original columns. Give budget= (--budget) to sample it, or explain "
            "the last step in the transformed columns."
        )
    return np.asarray(origins)


def _are_equal(left: Floats, right: Floats) -> np.typing.NDArray[np.bool_]:
    return np.asarray((left == right) | (np.isnan(left) & np.isnan(right)))
