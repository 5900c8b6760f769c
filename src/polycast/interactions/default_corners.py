"""Whether 1 and 0 may stand for present and absent, when a call gives neither."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from polycast.base.errors import InputError, format_list

# Attributes in which scikit-learn's estimators keep values in the units of their features
_TRAINING_VALUES = (
    "mean_", "means_", "center_", "data_min_", "data_max_", "max_abs_", "support_vectors_",
    "theta_", "statistics_", "X_fit_", "X_train_", "_fit_X", "centroids_", "training_range_",
)  # fmt: skip
_REMEDY = (
    "Give each feature's value when present and when absent, with at and baseline (--at, "
    "--baseline): a row and a table of rows, a high and a low value, or two categories. If the "
    "features are 0 and 1, give at=1, baseline=0."
)


def require_binary_values(values: Iterable[object]) -> None:
    """Refuse a model that holds a value which features of 0 and 1 cannot have produced."""
    for value in values:
        if isinstance(value, str) or (isinstance(value, int | float) and not 0 <= value <= 1):
            raise InputError(
                f"The model was not trained on zeros and ones: it holds the value {value!r}. "
                + _REMEDY
            )


def require_binary_training(estimator: Any) -> None:
    """Refuse a fitted estimator unless it shows that it was trained on zeros and ones.

    A linear regressor needs no such evidence: its effects are the same at every point.
    """
    if not hasattr(estimator, "get_params") or not hasattr(estimator, "n_features_in_"):
        return
    if (encoding := getattr(estimator, "encoding_", None)) is not None:
        widths = zip(encoding.names, encoding.widths, strict=True)
        if wide := [name for name, width in widths if width > 1]:
            raise InputError(
                f"One column is one feature, but {format_list(wide)} can take more than two "
                "categories or be missing, so present and absent have no default. " + _REMEDY
            )
    stored = _list_training_values(estimator)
    for values in stored:
        require_binary_values(values.ravel().tolist())
    is_linear = hasattr(estimator, "coef_") and not hasattr(estimator, "predict_proba")
    if not (stored or is_linear or hasattr(estimator, "binarize")):
        raise InputError(
            f"A {type(estimator).__name__} keeps no record of the values it was trained on. "
            + _REMEDY
        )


def _list_training_values(estimator: Any) -> list[np.ndarray]:
    if hasattr(estimator, "best_estimator_"):
        return _list_training_values(estimator.best_estimator_)
    if hasattr(estimator, "named_steps"):
        return _list_training_values(estimator[0])
    if hasattr(estimator, "tree_"):
        return [estimator.tree_.threshold[estimator.tree_.feature >= 0]]
    stored = [getattr(estimator, name, None) for name in _TRAINING_VALUES]
    stored.append(getattr(getattr(estimator, "form_", None), "center", None))  # a machine's means
    stored += getattr(estimator, "categories_", [])
    parts = [part for _, part, _ in getattr(estimator, "transformers_", [])]
    members = getattr(estimator, "estimators_", [])
    parts += getattr(members, "flat", members)
    stored += [values for part in parts for values in _list_training_values(part)]
    return [values for values in stored if isinstance(values, np.ndarray)]
