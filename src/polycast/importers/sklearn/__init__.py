"""Fitted scikit-learn estimators and pipelines, in the raw units of their features."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from polycast.base.errors import ModelError
from polycast.importers.sklearn.composites import lower_estimator
from polycast.importers.spec import Example, InputSpec, ModelSpec, Reference, Trace, TraceCall

# The first of these that an estimator has is the function that is imported.
_METHODS = ("predict_proba", "decision_function", "predict", "transform")


def read_spec(source: BaseEstimator, example: Example) -> ModelSpec:
    try:
        check_is_fitted(source)
    except (NotFittedError, TypeError) as error:
        raise ModelError(
            f"The {type(source).__name__} is not a fitted estimator. Call its fit(X, y) first."
        ) from error
    method = next((name for name in _METHODS if hasattr(source, name)), "predict")
    function = lower_estimator(source, method)
    names = getattr(source, "feature_names_in_", None)
    count = getattr(source, "n_features_in_", None)

    def evaluate(x: Any) -> dict[str, Any]:
        rows = x.reshape(1, -1)
        if names is not None:
            import pandas

            rows = pandas.DataFrame(rows, columns=names)
        y = getattr(source, method)(rows)
        return {"y": y.toarray() if hasattr(y, "toarray") else y}

    def forward(call: TraceCall) -> Trace:
        (x,) = call.inputs
        reference = Reference(evaluate, [_get_training_center(source, x.size)])
        return Trace({"y": np.ravel(function(x.ravel()))}, reference)

    return ModelSpec(
        [InputSpec("x", None if count is None else (int(count),))],
        forward,
        input_names=None if names is None else list(names),
        output_names=_get_class_names(source, method),
    )


def _get_training_center(estimator: BaseEstimator, size: int) -> Any:
    """A point among the training data if one was stored: far away, every unit is saturated."""
    estimator = getattr(estimator, "best_estimator_", estimator)
    if hasattr(estimator, "steps"):
        return _get_training_center(estimator.steps[0][1], size)
    for name in ("mean_", "center_", "data_max_", "X_fit_", "X_train_", "support_vectors_"):
        stored = getattr(estimator, name, None)
        if isinstance(stored, np.ndarray) and stored.size and stored.shape[-1] == size:
            return np.nan_to_num(stored.reshape(-1, size).mean(axis=0))
    return np.ones(size)


def _get_class_names(classifier: BaseEstimator, method: str) -> list[str] | None:
    if method not in ("predict_proba", "decision_function") or not hasattr(classifier, "classes_"):
        return None
    labels = list(classifier.classes_)
    if method == "predict_proba":
        return [f"p_{label}" for label in labels]
    return [f"score_{label}" for label in (labels[1:] if len(labels) == 2 else labels)]
