"""A tree ensemble in the terms of its user's columns, and its comparison with its library."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices, as_names, format_list
from polycast.base.errors import InputError, ModelError, UnsupportedError
from polycast.base.names import get_labels
from polycast.importers.rows import RowCodec
from polycast.importers.trees.kernels import add_leaf_values
from polycast.importers.trees.nodes import Nodes
from polycast.native.threads import run_ranges
from polycast.tracing.activations import sigmoid, softmax

PROBE_COUNT = 128
LINK_PROBE_COUNT = 16
ROWS_PER_TASK = 512
LINKS: dict[str, Callable[[Floats], Floats]] = {
    "identity": np.positive,
    "sigmoid": sigmoid,
    "softmax": softmax,
    "exp": np.exp,
}


class Reference(NamedTuple):
    """The library's own functions of a (rows, columns) matrix."""

    predict_margin: Callable[[Any], Any]
    predict: Callable[[Any], Any]


@dataclass(frozen=True)
class CellRules:
    """How a library reads the cells of its input before any tree sees them."""

    dtype: type[np.floating] = np.float64
    zero_limit: float = 0.0  # smaller magnitudes are 0
    sums_in_float32: bool = False
    missing_values: Mapping[int, float] = field(default_factory=dict)  # by column; read as NaN
    code_columns: Sequence[int] = ()  # rounded to integers
    round_code: Callable[[Floats], Floats] = np.trunc
    sparse_fill: float = 0.0  # the value of a sparse matrix's absent entries
    categories: Mapping[int, Sequence[Hashable]] = field(default_factory=dict)  # by column
    ordered_categories: Sequence[Sequence[Hashable]] = ()  # of the rows' label columns, in order
    accepts_missing: bool = True
    accepts_unknown: bool = True  # whether an unknown label is a missing cell or an error


@dataclass(frozen=True)
class TreeEnsemble:
    """The margin is `bias` plus the sum of the trees, and the prediction is `link` of the margin.

    The trees read a matrix of `width` columns: the user's rows, or `transform` of them.
    `nodes.columns` holds indices into `used_columns`, which holds indices into that matrix.
    """

    library: str
    nodes: Nodes
    width: int
    rules: CellRules
    input_names: Sequence[str] | None = None
    classes: Sequence[Hashable] | None = None
    used_columns: Indices = field(default_factory=lambda: np.zeros(0, np.int64))
    bias: Floats = field(default_factory=lambda: np.zeros(1))
    link: str | None = None  # a key of LINKS; None if it is none of them
    transform: Callable[[Any], Any] | None = None
    input_count: int | None = None  # of `transform`

    def count_inputs(self) -> int | None:
        return self.width if self.transform is None else self.input_count

    def list_input_names(self) -> tuple[str, ...]:
        return as_names(self.input_names, self.count_inputs() or 0, "x")

    def encode_rows(self, values: Floats, codec: RowCodec) -> Floats:
        """Convert (rows, inputs) values of `codec` to the (used columns, rows) that trees read."""
        if self.transform is not None:
            table = _call_library(self.transform, codec.decode_rows(values), self.library)
            if hasattr(table, "tocsc"):
                stored = table.tocsc()[:, self.used_columns].tocoo()
                columns = np.full(stored.shape[::-1], self.rules.sparse_fill)
                columns[stored.col, stored.row] = stored.data
                return self._apply_rules(columns)
            codec = RowCodec(get_labels(table) or tuple(map(str, range(self.width))))
            (values,) = codec.encode_tables({"The transformed rows": table})
        columns = np.ascontiguousarray(values[:, self.used_columns].T)
        categories = self._place_categories(codec)
        for index, column in enumerate(self.used_columns.tolist()):
            if column in codec.labels or (column in categories and codec.has_named_rows):
                columns[index] = self._encode_labels(columns[index], column, codec, categories)
        return self._apply_rules(columns)

    def compute_margin(self, columns: Floats) -> Floats:
        """Compute the (rows, outputs) margin from the result of `encode_rows`."""
        sums = np.tile(self.bias, (columns.shape[1], 1))
        run_ranges(
            lambda start, stop: add_leaf_values(sums, columns, self.nodes, start, stop),
            len(sums),
            ROWS_PER_TASK,
        )
        return sums

    def _apply_rules(self, columns: Floats) -> Floats:
        rules = self.rules
        if not rules.accepts_missing and np.isnan(columns).any():
            raise InputError(
                "at or baseline has a missing cell, and this model takes none. Fill it."
            )
        with np.errstate(over="ignore"):
            columns = columns.astype(rules.dtype).astype(np.float64, copy=False)
        columns[np.abs(columns) <= rules.zero_limit] = 0
        if rules.missing_values:
            missing = [rules.missing_values.get(c, np.nan) for c in self.used_columns.tolist()]
            columns[columns == np.array(missing, rules.dtype)[:, None]] = np.nan
        has_codes = np.isin(self.used_columns, rules.code_columns)
        columns[has_codes] = rules.round_code(columns[has_codes])
        return columns

    def _place_categories(self, codec: RowCodec) -> Mapping[int, Sequence[Hashable]]:
        ordered = self.rules.ordered_categories
        if len(codec.labels) == len(ordered) > 0:
            return dict(zip(sorted(codec.labels), ordered, strict=True))
        if codec.has_named_rows and len(self.rules.categories) < len(ordered):
            raise InputError(
                f"The model was trained on {len(ordered)} categorical columns, but the rows have "
                f"{len(codec.labels)}. Give data frames with the dtypes of training."
            )
        return self.rules.categories

    def _encode_labels(
        self,
        cells: Floats,
        column: int,
        codec: RowCodec,
        categories: Mapping[int, Sequence[Hashable]],
    ) -> Floats:
        """Replace a column's labels by their indices among the categories of training."""
        if column not in categories:
            if not hasattr(codec.dtypes.get(column), "categories"):
                raise InputError(
                    f"Column {codec.names[column]!r} holds text, but the model stores no "
                    "categories for it. Give the numbers that it was trained on."
                )
            return np.where(cells < len(codec.dtypes[column].categories), cells, np.nan)
        if column in codec.labels:
            labels, indices = list(codec.labels[column]), np.nan_to_num(cells, nan=-1).astype(int)
        else:
            distinct, indices = np.unique(cells, return_inverse=True)
            labels = distinct.tolist()
        code_of = {label: code for code, label in enumerate(categories[column])}
        codes = np.array([*(code_of.get(label, np.nan) for label in labels), np.nan])[indices]
        unknown = np.flatnonzero(np.isnan(codes) & ~np.isnan(cells))
        is_mistyped = len(unknown) and len({isinstance(x, str) for x in (*labels, *code_of)}) > 1
        if is_mistyped or (len(unknown) and not self.rules.accepts_unknown):
            raise InputError(
                f"Column {codec.names[column]!r} has the value {labels[indices[unknown[0]]]!r}; "
                f"expected one of the categories of training: {format_list(list(code_of))}."
            )
        return np.asarray(codes)


def calibrate_ensemble(ensemble: TreeEnsemble, reference: Reference) -> TreeEnsemble:
    """Take the bias and the link from the library's predictions, and refuse any other difference.

    The probe rows lie on the thresholds and on the floats next to them, and have missing cells.
    """
    nodes, is_split = ensemble.nodes, ensemble.nodes.children[:, 0] >= 0
    used_columns = np.unique(nodes.columns[is_split])
    if not ((used_columns >= 0) & (used_columns < ensemble.width)).all():
        raise ModelError("A split of the model reads a column that it lacks. Save the model again.")
    if nodes.first_outputs.min() < 0 or nodes.first_outputs.max() > len(nodes.values):
        raise ModelError("A leaf of the model names an output that it lacks. Save the model again.")
    nodes = nodes._replace(columns=np.searchsorted(used_columns, nodes.columns))
    output_count = int(nodes.first_outputs.max()) + nodes.values.shape[1]
    ensemble = replace(
        ensemble, nodes=nodes, used_columns=used_columns, bias=np.zeros(output_count)
    )

    columns = _build_probes(ensemble)
    probes = np.zeros((PROBE_COUNT, ensemble.width))
    probes[:, used_columns] = columns.T
    sums = ensemble.compute_margin(ensemble._apply_rules(columns))
    expected = _predict_matrix(reference.predict_margin, probes, ensemble.library)
    if expected.shape[1] < output_count:
        raise ModelError("A leaf of the model names an output that it lacks. Save the model again.")
    bias = np.median(expected[:, -output_count:] - sums, axis=0)
    magnitude = np.maximum.reduceat(np.abs(nodes.values).max(axis=1), nodes.roots).sum()
    epsilon = (5e-7 if ensemble.rules.sums_in_float32 else 1e-14) * np.sqrt(len(nodes.roots) + 1)
    error = np.abs(sums + bias - expected[:, -output_count:]).max()
    if not error <= epsilon * (magnitude + np.abs(bias).max()):
        raise UnsupportedError(
            f"The trees read from this model differ from {ensemble.library}'s own predictions by "
            f"{error:.3g}, so it is not a plain sum of trees. Give budget= (--budget) to sample "
            "an estimator as a black box."
        )
    ensemble = replace(ensemble, bias=bias)

    predictions = _predict_matrix(reference.predict, probes[:LINK_PROBE_COUNT], ensemble.library)
    for name, link in LINKS.items():
        with np.errstate(over="ignore"):
            linked = link(expected[:LINK_PROBE_COUNT, -output_count:])
        if np.allclose(linked, predictions[:, -output_count:], rtol=1e-5, atol=1e-7):
            return replace(ensemble, link=name)
    return ensemble


def _call_library(function: Callable[[Any], Any], rows: Any, library: str) -> Any:
    try:
        return function(rows)
    except Exception as error:
        raise ModelError(
            f"{library} failed on rows of this model ({type(error).__name__}: {error!s:.300}). "
            "Check that the model is intact, and that at and baseline hold values that it takes."
        ) from error


def _predict_matrix(function: Callable[[Any], Any], rows: Floats, library: str) -> Floats:
    return np.asarray(_call_library(function, rows, library), np.float64).reshape(len(rows), -1)


def _build_probes(ensemble: TreeEnsemble) -> Floats:
    """Build (used columns, PROBE_COUNT) values, each drawn from the splits on its column."""
    nodes, rng = ensemble.nodes, np.random.default_rng(0)
    is_numeric = (nodes.children[:, 0] >= 0) & (np.abs(nodes.thresholds) < 1e38)
    limits = nodes.thresholds[is_numeric]
    rounded = limits.astype(ensemble.rules.dtype)
    neighbors = [limits, np.nextafter(rounded, np.inf), np.nextafter(rounded, -np.inf)]
    member_columns = np.repeat(nodes.columns, np.diff(nodes.member_starts))
    every_column = np.arange(len(ensemble.used_columns))
    values = np.concatenate([*neighbors, nodes.members, np.zeros(len(every_column))])
    columns = np.concatenate([*[nodes.columns[is_numeric]] * 3, member_columns, every_column])
    counts = np.bincount(columns)[:, None]
    draws = np.cumsum(counts)[:, None] - 1 - rng.integers(counts, size=(len(counts), PROBE_COUNT))
    probes = values[np.argsort(columns, kind="stable")][draws]
    if ensemble.rules.accepts_missing:
        probes[rng.random(probes.shape) < 0.1] = np.nan
    return np.asarray(probes)
