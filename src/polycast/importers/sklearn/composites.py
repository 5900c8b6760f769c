"""From an estimator to a function of one symbolic sample, through the estimators that it holds.

A rule is found by the name of the estimator's class, or of its nearest base in scikit-learn.
"""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from polycast.base.errors import ModelError, UnsupportedError
from polycast.importers.sklearn.calibration import lower_calibrated
from polycast.importers.sklearn.predictors import PREDICTORS, PROBABILITIES, SCORES
from polycast.importers.sklearn.transformers import INVERSES, TRANSFORMS
from polycast.tracing.guards import reject_overrides
from polycast.tracing.tensor import Operand

type Step = Callable[[Operand], Operand]
type Lower = Callable[[Any, str], Step]

_RULES = {
    "predict": PREDICTORS,
    "predict_proba": PROBABILITIES,
    "decision_function": SCORES,
    "transform": TRANSFORMS,
    "inverse_transform": INVERSES,
}


def lower_estimator(estimator: BaseEstimator, method: str) -> Step:
    """`estimator.method` for one sample. Every unsupported part is listed at once."""
    missing: list[str] = []

    def lower(part: BaseEstimator, method: str) -> Step:
        if part is None or part == "passthrough":
            return np.copy
        for package in ("sklearn", "polycast"):
            reject_overrides(part, package, filter(_is_prediction_method, dir(part)))
        if hasattr(part, "to_model"):
            model: Step = part.to_model()
            return model
        for base in type(part).__mro__:
            if base.__module__.startswith("sklearn."):
                if base.__name__ in _COMPOSITES:
                    return _COMPOSITES[base.__name__](part, method, lower)
                if base.__name__ in _RULES[method]:
                    return _make_labelled_step(_RULES[method][base.__name__], part)
        missing.append(f"{type(part).__name__}.{method}")
        return np.copy

    function = lower(estimator, method)
    if missing:
        raise UnsupportedError(
            f"These parts of the estimator are not supported: {', '.join(dict.fromkeys(missing))}. "
            "Use those that the manual lists, or fit a polynomial to the estimator's predictions "
            "with polycast.fit(X, Y). For the interactions of a tree ensemble, use "
            "polycast.multilinear."
        )
    return function


def _is_prediction_method(name: str) -> bool:
    """Whether overriding `name`, such as _decision_function, can change the predictions."""
    words = "predict|decision|transform|forward|kernel$|support|scale|iter$|validate_x"
    return re.search(words, name) is not None and "fit" not in name and "request" not in name


def _make_labelled_step(rule: Callable[[Any, Any], Any], estimator: BaseEstimator) -> Step:
    name = type(estimator).__name__

    def step(x: Operand) -> Operand:
        if any(getattr(value, "dtype", None) == np.float32 for value in vars(estimator).values()):
            x = x.astype(np.float32)  # nothing is rounded; the comparison allows for it
        try:
            with x.builder.use_label(name):
                return x.lift(rule(estimator, x)).ravel()
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"Cannot read the {name} ({type(error).__name__}: {error}). "
                "Fit it again with the installed scikit-learn; a function in it must work on "
                "NumPy arrays."
            ) from error

    return step


def _compose_steps(steps: list[Step]) -> Step:
    return lambda x: reduce(lambda value, step: step(value), steps, x)


def _lower_pipeline(pipeline: BaseEstimator, method: str, lower: Lower) -> Step:
    parts = [part for _, part in pipeline.steps]
    if method == "inverse_transform":
        return _compose_steps([lower(part, method) for part in reversed(parts)])
    return _compose_steps(
        [*(lower(part, "transform") for part in parts[:-1]), lower(parts[-1], method)]
    )


def _concatenate_steps(
    union: BaseEstimator, parts: list[tuple[str, Any, Any]], lower: Lower
) -> Step:
    """Each (name, transformer, columns) in turn, weighted and joined."""
    weights = union.transformer_weights or {}
    steps = [
        (lower(part, "transform"), columns, weights.get(name, 1.0))
        for name, part, columns in parts
        if part != "drop" and columns != []
    ]
    return lambda x: np.concatenate([step(x[columns]) * weight for step, columns, weight in steps])


def _lower_column_transformer(union: BaseEstimator, method: str, lower: Lower) -> Step:
    columns = union._transformer_to_input_indices
    parts = [(name, part, list(columns[name])) for name, part, _ in union.transformers_]
    return _concatenate_steps(union, parts, lower)


def _lower_feature_union(union: BaseEstimator, method: str, lower: Lower) -> Step:
    parts = [(name, part, slice(None)) for name, part in union.transformer_list]
    return _concatenate_steps(union, parts, lower)


def _lower_voting(ensemble: BaseEstimator, method: str, lower: Lower) -> Step:
    if method == "predict" and hasattr(ensemble, "classes_"):
        raise UnsupportedError("Hard voting gives labels, not numbers. Use voting='soft'.")
    steps = [lower(member, method) for member in ensemble.estimators_]
    weights = ensemble._weights_not_none
    return lambda x: np.average(np.stack([step(x) for step in steps]), 0, weights)


def _lower_multi_output(ensemble: BaseEstimator, method: str, lower: Lower) -> Step:
    steps = [lower(member, method) for member in ensemble.estimators_]
    return lambda x: np.concatenate([step(x) for step in steps])


_COMPOSITES: dict[str, Callable[[Any, str, Lower], Step]] = {
    "Pipeline": _lower_pipeline,
    "ColumnTransformer": _lower_column_transformer,
    "FeatureUnion": _lower_feature_union,
    "VotingRegressor": _lower_voting,
    "VotingClassifier": _lower_voting,
    "MultiOutputRegressor": _lower_multi_output,
    "BaseSearchCV": lambda search, method, lower: lower(search.best_estimator_, method),
    "FrozenEstimator": lambda frozen, method, lower: lower(frozen.estimator, method),
    "CalibratedClassifierCV": lower_calibrated,
    "RANSACRegressor": lambda ransac, method, lower: lower(ransac.estimator_, method),
    "TransformedTargetRegressor": lambda model, method, lower: _compose_steps(
        [lower(model.regressor_, "predict"), lower(model.transformer_, "inverse_transform")]
    ),
}
