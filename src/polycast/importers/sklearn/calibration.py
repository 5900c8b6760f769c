"""CalibratedClassifierCV: the mean, over its folds, of each classifier's calibrated scores."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from polycast.tracing.activations import sigmoid, softmax
from polycast.tracing.tensor import Operand

type Step = Callable[[Operand], Operand]

_EPSILON = float(np.finfo(np.float64).eps)


def lower_calibrated(model: BaseEstimator, method: str, lower: Callable[[Any, str], Step]) -> Step:
    steps = []
    for fold in model.calibrated_classifiers_:
        has_scores = hasattr(fold.estimator, "decision_function")
        score = lower(fold.estimator, "decision_function" if has_scores else "predict_proba")
        steps.append(partial(_calibrate, fold, score, has_scores))
    return lambda x: np.mean(np.stack([step(x) for step in steps]), 0)


def _calibrate(fold: Any, score: Step, has_scores: bool, x: Operand) -> Operand:
    scores, is_binary = score(x), len(fold.classes) == 2
    if not has_scores and fold.method != "isotonic":  # probabilities become logits
        scores = np.clip(scores, _EPSILON, 1 - _EPSILON)
        scores = np.log(scores) - (np.log1p(-scores) if fold.method == "sigmoid" else 0.0)
    if fold.method == "temperature":
        scores = scores * [-1.0, 1.0] if scores.size == 1 else scores
        return softmax(scores * float(fold.calibrators[0].beta_))
    scores = scores[-1:] if is_binary else scores
    values = np.stack([
        np.interp(s, c.X_thresholds_, c.y_thresholds_)
        if fold.method == "isotonic"
        else sigmoid(-(s * c.a_ + c.b_))
        for s, c in zip(scores, fold.calibrators, strict=True)
    ])  # fmt: skip
    if is_binary:
        return np.concatenate([1 - values, values])
    total = np.sum(values)
    return np.where(total > 0, values / total, 1 / len(values))
