"""What the regressor and the classifier share: parameters, input handling, saving and exports."""

from __future__ import annotations  # so that inspect.signature works with lazy imports

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import sparse
from sklearn import exceptions
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_X_y, validate_data

from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats, Indices, as_count, as_floats, as_indices, as_names
from polycast.base.errors import InputError, PolycastError, TooLargeError
from polycast.base.names import get_labels
from polycast.files.access import PathLike
from polycast.files.archive import Saveable
from polycast.machines.encoding import Encoding, as_columns, needs_encoding
from polycast.machines.form import Factors, Form, as_csr, is_sparse
from polycast.machines.network_forms import CubeForm
from polycast.machines.problem import TrainingProblem
from polycast.machines.selection import compute_held_out_losses
from polycast.machines.training import FORMS, LEARNERS, TrainingSettings
from polycast.polynomial.box import Box

if TYPE_CHECKING:
    from polycast.graph.cost import Cost
    from polycast.report.verdict import Verdict

type Rows = ArrayLike | Mapping[str, ArrayLike]
type Columns = Sequence[int | str]

MAX_FEATURES = 20_000_000
MAX_EMPTY_COLUMNS = 100_000  # of a sparse matrix; more of them share one feature
MAX_DEGREE = 64
_ARRAY_OPTIONS = {"accept_sparse": "csr", "dtype": np.float64}


class NotFittedError(PolycastError, exceptions.NotFittedError):  # type: ignore[misc]
    """A machine is used before it is trained."""


class _TypeError(InputError, TypeError):
    """scikit-learn's conventions require a TypeError for a cell that is not a number."""


class PolynomialMachine(BaseEstimator, Saveable):  # type: ignore[misc]
    """The methods of both `PolynomialMachineRegressor` and `PolynomialMachineClassifier`."""

    def __init__(
        self,
        reconciliation: str = "fm",
        *,
        degree: int = 2,
        rank: int = 8,
        units: int = 16,
        views: int | Sequence[Columns] | None = None,
        n_iter: int | None = None,
        categorical: Columns | None = None,
        handle_unknown: str = "error",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.reconciliation = reconciliation
        self.degree = degree
        self.rank = rank
        self.units = units
        self.views = views
        self.n_iter = n_iter
        self.categorical = categorical
        self.handle_unknown = handle_unknown
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "form_")

    def fit(self, X: Rows, y: ArrayLike) -> Self:
        """Train on a dense or sparse matrix, a data frame, or a dictionary of columns.

        Raises
        ------
        InputError
            If a parameter is invalid, or a target is missing.
        TooLargeError
            If the machine would be past a limit on its size.
        """
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)  # a fit that fails must not leave parts of two machines
        if self.reconciliation not in (*LEARNERS, "auto"):
            raise InputError(
                f"There is no reconciliation {self.reconciliation!r}. "
                f"Choose one of: {', '.join(LEARNERS)}, auto."
            )
        title = getattr(y, "name", None)
        if isinstance(y, np.ma.MaskedArray) and np.ma.is_masked(y):
            raise InputError("y has masked entries. Remove their rows.")
        with _as_input_errors():
            rows, y = self._validate_training_data(X, y)
            target, n_classes = self._encode_target(y)
            rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        settings = self._validate_settings()
        self.reconciliation_ = self.reconciliation
        if self.reconciliation == "auto":
            self.losses_ = compute_held_out_losses(rows, target, n_classes, settings, rng)
            self.reconciliation_ = min(self.losses_, key=self.losses_.__getitem__)
        problem = TrainingProblem(rows, target, n_classes)
        form = LEARNERS[self.reconciliation_](problem, settings, rng)
        self.target_name_ = title if isinstance(title, str) else "y"
        sides = (rows.min(axis=0), rows.max(axis=0))
        self.training_range_ = np.stack([s.toarray() if is_sparse(s) else s for s in sides])
        self.feature_means_ = np.asarray(rows.mean(axis=0))
        self.form_ = self._name_form(form)
        return self

    def _validate_training_data(self, X: Any, y: Any) -> tuple[Any, Any]:
        self.encoding_: Encoding | None = None
        self.used_columns_: Indices | None = None
        if self.categorical is not None or _is_dictionary(X) or needs_encoding(X):
            columns = as_columns(X)
            self.encoding_ = Encoding.from_columns(columns, self.categorical)
            self.n_features_in_ = len(columns)
            if tuple(columns) == get_labels(X):
                self.feature_names_in_ = np.array(list(columns), dtype=object)
            rows, y = check_X_y(self.encoding_.transform(columns, True), y, **_ARRAY_OPTIONS)
        else:
            rows, y = validate_data(self, X, y, **_ARRAY_OPTIONS)
            if is_sparse(rows) and rows.shape[1] > MAX_EMPTY_COLUMNS:
                used = np.unique(rows.indices).astype(np.int64)
                if rows.shape[1] - len(used) > MAX_EMPTY_COLUMNS:
                    self.used_columns_, rows = used, _merge_empty_columns(rows, used)
        if rows.shape[1] > MAX_FEATURES:
            raise TooLargeError(
                f"There are {rows.shape[1]:,} features, past the limit of {MAX_FEATURES:,}. "
                "Drop the rare ones."
            )
        return as_csr(rows) if is_sparse(rows) else rows, y

    def _encode_target(self, y: Any) -> tuple[NDArray[Any], int]:
        """Return what to learn, and the number of classes, or 0."""
        raise NotImplementedError

    def _get_score_names(self) -> list[str]:
        raise NotImplementedError

    def _name_form(self, form: Form) -> Form:
        names = getattr(self, "feature_names_in_", None)
        if self.encoding_ is not None:
            names = self.encoding_.feature_names
        elif self.used_columns_ is not None:
            names = [*(f"x{index}" for index in self.used_columns_.tolist()), "other"]
        return form.named(names, self._get_score_names())

    def _validate_settings(self) -> TrainingSettings:
        if (degree := as_count(self.degree, "degree", 1)) > MAX_DEGREE:
            raise TooLargeError(f"degree={degree} is past the limit of {MAX_DEGREE}. Lower it.")
        if self.handle_unknown not in ("error", "ignore"):
            raise InputError(f'handle_unknown is "error" or "ignore", not {self.handle_unknown!r}.')
        return TrainingSettings(
            degree,
            as_count(self.rank, "rank", 1),
            as_count(self.units, "units", 1),
            self._assign_views(degree),
            None if self.n_iter is None else as_count(self.n_iter, "n_iter", 1),
        )

    def _assign_views(self, degree: int) -> Indices:
        """Number each feature's view. The features of one column go into the same view."""
        used = self.used_columns_
        width = self.n_features_in_ if used is None else len(used) + 1
        if self.views is None or isinstance(self.views, Integral):
            count = min(as_count(degree if self.views is None else self.views, "views", 1), width)
            numbers = np.arange(width) * count // width
        elif not np.iterable(self.views):
            raise InputError("views must be a whole number, or a list of lists of columns.")
        else:
            names = as_names(getattr(self, "feature_names_in_", None), self.n_features_in_, "x")
            groups = [list(as_indices(view, names, "views")) for view in self.views]
            counts = np.bincount([j for group in groups for j in group], minlength=len(names))
            if not all(groups) or (counts != 1).any():
                column = int((counts != 1).argmax())
                raise InputError(
                    "views must put every column in exactly one view, and none may be empty; "
                    f"column {names[column]!r} is in {counts[column]}."
                )
            numbers = np.empty(len(names), np.int64)
            for number, group in enumerate(groups):
                numbers[group] = number
            if used is not None:
                numbers = np.unique(numbers[np.r_[used, used[-1]]], return_inverse=True)[1]
        return numbers if self.encoding_ is None else np.repeat(numbers, self.encoding_.widths)

    def _get_fitted_form(self) -> Form:
        if not hasattr(self, "form_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        return self.form_

    def _transform_rows(self, X: Any) -> Any:
        form, encoding = self._get_fitted_form(), self.encoding_
        if encoding is None and not is_sparse(X) and (get_labels(X) or needs_encoding(X)):
            means = getattr(self, "feature_means_", np.nan)
            encoding = Encoding(form.input_names, [None] * form.n_inputs, False, means)
        if encoding is not None:
            columns = as_columns(X, encoding.names)
            return encoding.transform(columns, self.handle_unknown != "ignore")
        with _as_input_errors():
            rows = validate_data(self, X, reset=False, **_ARRAY_OPTIONS)
        return (
            rows if self.used_columns_ is None else _merge_empty_columns(rows, self.used_columns_)
        )

    def _compute_scores(self, X: Rows) -> Floats:
        return self._get_fitted_form()(self._transform_rows(X))

    def encode_center(self, at: Any) -> Any:
        """Convert a frame or one labelled row to the features of `form_`, as `taylor` needs."""
        features, labels = self._get_fitted_form().input_names, get_labels(at)
        if self.encoding_ is None or labels is None or set(features) <= set(labels):
            return at
        rows = self._transform_rows(at)
        rows = rows.toarray() if is_sparse(rows) else rows
        return rows if len(rows) > 1 or hasattr(at, "columns") else rows[0]

    def factors(self) -> Factors:
        """Return the parameter count, the dimension, ψ and κ of `form_`."""
        return self._get_fitted_form().factors()

    def to_polynomial(self) -> Polynomial:
        """Write out the machine as a polynomial of its encoded features, with their `box`.

        A classifier gives its scores, named "margin(class)".

        Raises
        ------
        InputError
            For a perceptron or a network, which is not a polynomial.
        """
        if isinstance(form := self._get_fitted_form(), CubeForm):
            raise InputError(
                f"A machine of kind {self.reconciliation_} is not a polynomial. Use approximate, "
                "taylor or multilinear on it first."
            )
        p = form.to_polynomial().representation
        if hasattr(self, "classes_"):
            p = replace(p, output_names=tuple(f"margin({name})" for name in p.output_names))
        box = Box(*self.training_range_) if hasattr(self, "training_range_") else None
        return Polynomial.from_representation(replace(p, data_box=box))

    def export(self, to: str, path: PathLike | None = None, **options: object) -> str | bytes:
        """Export `to_polynomial()`; see `Polynomial.export`."""
        return self.to_polynomial().export(to, path, **options)

    def estimate_cost(self, precision: str = "float") -> Cost:
        """Count the data and the operations of the C export; see `Polynomial.estimate_cost`."""
        return self.to_polynomial().estimate_cost(precision)

    def report(self, path: PathLike, **options: Any) -> Verdict:
        """Write an HTML page on `to_polynomial()`; see `Polynomial.report`."""
        return self.to_polynomial().report(path, **options)

    def to_fields(self) -> dict[str, Any]:
        form, encoding = self._get_fitted_form(), self.encoding_
        parameters = {key: _to_json_value(value) for key, value in self.get_params().items()}
        if not isinstance(self.random_state, Integral):
            parameters["random_state"] = None
        fields = form.to_fields() | {
            "parameters": parameters,
            "reconciliation": self.reconciliation_,
            "columns": _to_json_value(getattr(self, "feature_names_in_", None)),
            "levels": None if encoding is None else encoding.levels,
            "target": self.target_name_,
            "classes": _to_json_value(getattr(self, "classes_", None)),
        }
        if encoding is not None:
            fields |= {"has_missing": encoding.has_missing, "column_means": encoding.means}
        if self.used_columns_ is not None:
            fields |= {"used_columns": self.used_columns_, "column_count": self.n_features_in_}
        if hasattr(self, "training_range_"):
            fields |= {"training_range": self.training_range_, "feature_means": self.feature_means_}
        return fields

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        self = cls(**fields["parameters"])
        form = FORMS[fields["form"]].from_fields(fields)
        names, levels = fields["columns"], fields["levels"]
        self.encoding_, self.used_columns_, self.n_features_in_ = None, None, form.n_inputs
        if levels is not None:
            missing = fields.get("has_missing", False), fields.get("column_means", np.nan)
            self.encoding_, self.n_features_in_ = Encoding(names, levels, *missing), len(levels)
        if "used_columns" in fields:
            self.used_columns_ = np.unique(np.asarray(fields["used_columns"], np.int64))
            self.n_features_in_ = as_count(fields["column_count"], "column_count", 1)
        if names is not None:
            self.feature_names_in_ = np.array(as_names(names, self.n_features_in_, "x"), object)
        if "training_range" in fields:
            width = form.n_inputs
            self.training_range_ = as_floats(fields["training_range"], "range").reshape(2, width)
            self.feature_means_ = as_floats(fields["feature_means"], "means").reshape(width)
        self.reconciliation_ = str(fields["reconciliation"])
        self.form_ = self._restore_target(fields)._name_form(form)
        return self

    def _restore_target(self, fields: Mapping[str, Any]) -> Self:
        self.target_name_ = str(fields["target"])
        return self


def _merge_empty_columns(rows: Any, used: Indices) -> Any:
    """Keep the `used` columns of a sparse matrix, and add the others up in one more."""
    rows = as_csr(rows)
    indices = np.searchsorted(used, rows.indices)
    indices[np.append(used, -1)[indices] != rows.indices] = len(used)
    shape = rows.shape[0], len(used) + 1
    return as_csr(sparse.csr_array((rows.data, indices, rows.indptr), shape))


@contextmanager
def _as_input_errors() -> Iterator[None]:
    """Raise scikit-learn's complaints about the data as InputErrors."""
    try:
        yield
    except PolycastError:
        raise
    except (ValueError, TypeError, OverflowError) as error:
        message = str(error)
        if "contains NaN" in message:  # what follows is advice about other estimators
            message = f"{message.splitlines()[0]} Fill in the missing values, or drop their rows."
        raise (_TypeError if isinstance(error, TypeError) else InputError)(message) from error


def _is_dictionary(X: object) -> bool:
    return isinstance(X, Mapping) and not is_sparse(X)  # SciPy's dok format is a dict


def _to_json_value(value: Any) -> Any:
    if isinstance(value, str) or not np.iterable(value):
        return value.item() if isinstance(value, np.generic) else value
    return [_to_json_value(item) for item in value]
