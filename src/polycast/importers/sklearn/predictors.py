"""What regressors and classifiers compute, for one symbolic sample."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from polycast.base.errors import UnsupportedError
from polycast.importers.sklearn.kernels import (
    as_dense_floats,
    evaluate_covariance,
    evaluate_pairwise_kernel,
)
from polycast.tracing.activations import sigmoid, softmax
from polycast.tracing.tensor import Operand

_ACTIVATIONS: dict[str, Callable[[Operand], Operand]] = {
    "identity": np.copy,
    "logistic": sigmoid,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0.0),
    "softmax": softmax,
    "exp": np.exp,
}


def _predict_linear(model: BaseEstimator, x: Operand) -> Operand:
    return x @ np.atleast_2d(as_dense_floats(model.coef_)).T + as_dense_floats(model.intercept_)


def _predict_generalized_linear(model: BaseEstimator, x: Operand) -> Operand:
    is_log = type(model._base_loss.link).__name__ == "LogLink"
    return np.exp(_predict_linear(model, x)) if is_log else _predict_linear(model, x)


def _compute_logits(network: BaseEstimator, x: Operand) -> Operand:
    """A perceptron's output before its last activation."""
    for i, (weights, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        with x.builder.use_label(f"{type(network).__name__} layer {i}"):
            x = (_ACTIVATIONS[network.activation](x) if i else x) @ weights + bias
    return x


def _predict_mlp(network: BaseEstimator, x: Operand) -> Operand:
    return _ACTIVATIONS[network.out_activation_](_compute_logits(network, x))


def _predict_kernel_ridge(model: BaseEstimator, x: Operand) -> Operand:
    similarity = evaluate_pairwise_kernel(
        model.kernel, x, model.X_fit_, model.gamma, model.degree, model.coef0
    )
    return similarity @ as_dense_floats(model.dual_coef_)


def _predict_svm(model: BaseEstimator, x: Operand) -> Operand:
    if len(getattr(model, "classes_", ())) > 2:
        raise UnsupportedError(
            "An SVC with more than two classes decides by votes. Fit one SVC for each class, or "
            "use LogisticRegression or MLPClassifier."
        )
    points = model.support_vectors_
    similarity = evaluate_pairwise_kernel(
        model.kernel, x, points, model._gamma, model.degree, model.coef0
    )
    return similarity @ as_dense_floats(model.dual_coef_).T + model.intercept_


def _predict_gaussian_process(model: BaseEstimator, x: Operand) -> Operand:
    if not hasattr(model, "X_train_"):
        raise UnsupportedError("The Gaussian process has no data. Call its fit(X, y) first.")
    mean = evaluate_covariance(model.kernel_, x, as_dense_floats(model.X_train_)) @ model.alpha_
    return mean * model._y_train_std + model._y_train_mean


def _convert_to_probabilities(
    scores: Operand, of_several: Callable[[Operand], Operand] = softmax
) -> Operand:
    """One score stands for two classes. σ(-s) keeps the digits that 1 - σ(s) would lose."""
    return sigmoid(scores * [-1.0, 1.0]) if scores.size == 1 else of_several(scores)


def _normalize_one_vs_rest(scores: Operand) -> Operand:
    return sigmoid(scores) / np.sum(sigmoid(scores))


def _predict_logistic(model: BaseEstimator, x: Operand) -> Operand:
    scores = _predict_linear(model, x)
    # Before scikit-learn 1.8, `multi_class` and the solver could ask for another normalisation.
    selected = getattr(model, "multi_class", None)
    if selected == "multinomial":
        return _convert_to_probabilities(scores * 2.0 if scores.size == 1 else scores)
    separate = selected == "ovr" or model.solver == "liblinear"
    return _convert_to_probabilities(scores, _normalize_one_vs_rest if separate else softmax)


def _predict_sgd_probabilities(model: BaseEstimator, x: Operand) -> Operand:
    if model.loss != "log_loss":
        raise UnsupportedError(f"The loss {model.loss!r} is not supported. Use loss='log_loss'.")
    return _convert_to_probabilities(_predict_linear(model, x), _normalize_one_vs_rest)


def _reject_svc_probabilities(model: BaseEstimator, x: Operand) -> Operand:
    raise UnsupportedError(
        "An SVC finds its probabilities by iteration. Call set_params(probability=False) on it, "
        "and its decision function is imported."
    )


PREDICTORS: dict[str, Callable[[Any, Any], Any]] = {
    "MLPRegressor": _predict_mlp,
    "LinearModel": _predict_linear,
    "BaseSGDRegressor": _predict_linear,
    "_GeneralizedLinearRegressor": _predict_generalized_linear,
    "_PLS": lambda model, x: _predict_linear(model, x - model._x_mean),
    "KernelRidge": _predict_kernel_ridge,
    "SVR": _predict_svm,
    "NuSVR": _predict_svm,
    "GaussianProcessRegressor": _predict_gaussian_process,
}

PROBABILITIES: dict[str, Callable[[Any, Any], Any]] = {
    "MLPClassifier": lambda network, x: _convert_to_probabilities(
        _compute_logits(network, x), _ACTIVATIONS[network.out_activation_]
    ),
    "LogisticRegression": _predict_logistic,
    "SGDClassifier": _predict_sgd_probabilities,
    "LinearDiscriminantAnalysis": lambda model, x: _convert_to_probabilities(
        _predict_linear(model, x)
    ),
    "BaseSVC": _reject_svc_probabilities,
}

SCORES: dict[str, Callable[[Any, Any], Any]] = {
    "LinearClassifierMixin": _predict_linear,
    "BaseSVC": _predict_svm,
    "OneClassSVM": _predict_svm,
}
