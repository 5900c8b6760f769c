"""What transformers compute, for one symbolic sample. A centre is subtracted before any scaling
or projection, because the folded offset could cancel."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from polycast.importers.namespace import copy_for_tracing
from polycast.importers.sklearn.kernels import as_dense_floats, evaluate_pairwise_kernel
from polycast.tracing.guards import guard_numpy_trace
from polycast.tracing.tensor import Operand


def _get_center_and_scale(scaler: BaseEstimator) -> tuple[Operand, Operand]:
    center = scaler.mean_ if getattr(scaler, "with_mean", 0) else getattr(scaler, "center_", None)
    return 0.0 if center is None else center, 1.0 if scaler.scale_ is None else scaler.scale_


def _apply_scaler(scaler: BaseEstimator, x: Operand) -> Operand:
    center, scale = _get_center_and_scale(scaler)
    return _clip_to_range(scaler, (x - center) / scale)


def _invert_scaler(scaler: BaseEstimator, x: Operand) -> Operand:
    center, scale = _get_center_and_scale(scaler)
    return x * scale + center


def _clip_to_range(scaler: BaseEstimator, x: Operand) -> Operand:
    limits = getattr(scaler, "feature_range", (-1.0, 1.0))
    return np.clip(x, *limits) if getattr(scaler, "clip", False) else x


def _apply_pca(pca: BaseEstimator, x: Operand) -> Operand:
    scores = (x - pca.mean_) @ pca.components_.T
    if not pca.whiten:
        return scores
    variance = pca.explained_variance_
    return scores / np.maximum(np.sqrt(as_dense_floats(variance)), np.finfo(variance.dtype).eps)


def _apply_polynomial_features(features: BaseEstimator, x: Operand) -> Operand:
    powers = features.powers_.astype(np.int64)
    degrees, result = powers.sum(axis=1), x.lift(np.ones(len(powers)))
    for degree in np.unique(degrees):
        rows, variables = np.nonzero(selected := powers[degrees == degree])
        factors = np.repeat(variables, selected[rows, variables]).reshape(len(selected), degree)
        result[degrees == degree] = np.prod(x[factors], axis=1)
    return result


def _apply_power_transform(transformer: BaseEstimator, x: Operand) -> Operand:
    def box_cox(
        logarithm: Operand, power: Operand
    ) -> Operand:  # (e^(λ·log) - 1) / λ, which is log at λ = 0
        safe = np.where(power == 0, 1.0, power)
        return np.where(power == 0, logarithm, np.expm1(logarithm * safe) / safe)

    powers = as_dense_floats(transformer.lambdas_)
    if transformer.method == "box-cox":
        y = box_cox(np.log(x), powers)
    else:
        positive = np.maximum(x, 0.0)
        y = box_cox(np.log1p(positive), powers) - box_cox(np.log1p(positive - x), 2 - powers)
    return _apply_scaler(transformer._scaler, y) if transformer.standardize else y


def _apply_imputer(imputer: BaseEstimator, x: Operand) -> Operand:
    """No input is NaN, but a number such as 0 may be what marks a missing value."""
    fills, mark = as_dense_floats(imputer.statistics_), imputer.missing_values
    missing = x == mark if isinstance(mark, Real) and mark == mark else np.zeros(len(x), bool)
    filled = np.where(missing, np.nan_to_num(fills), x)
    flags = missing[imputer.indicator_.features_] if imputer.add_indicator else []
    return np.append(filled[~np.isnan(fills) | imputer.keep_empty_features], flags)


def _apply_nystroem(basis: BaseEstimator, x: Operand) -> Operand:
    options = basis._get_kernel_params()
    return basis.normalization_ @ evaluate_pairwise_kernel(
        basis.kernel, x, basis.components_, **options
    )


def _apply_rbf_sampler(sampler: BaseEstimator, x: Operand) -> Operand:
    angles = x @ sampler.random_weights_ + sampler.random_offset_
    return np.cos(angles) * np.sqrt(2 / sampler.n_components)


def _apply_function(function: Any, x: Operand, options: Any) -> Operand:
    if function is None:
        return x
    with guard_numpy_trace(x.builder):
        return x.lift(copy_for_tracing(function)(x[None].copy(), **options or {}))


_SCALERS = ("StandardScaler", "RobustScaler", "MaxAbsScaler")
_NORMS = {"l1": 1, "l2": 2, "max": np.inf}

TRANSFORMS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(_SCALERS, _apply_scaler),
    "MinMaxScaler": lambda scaler, x: _clip_to_range(scaler, x * scaler.scale_ + scaler.min_),
    "Normalizer": lambda normalizer, x: x / np.linalg.norm(x, _NORMS[normalizer.norm]),
    "PowerTransformer": _apply_power_transform,
    "PolynomialFeatures": _apply_polynomial_features,
    "PCA": _apply_pca,
    "IncrementalPCA": _apply_pca,
    "TruncatedSVD": lambda svd, x: x @ svd.components_.T,
    "FastICA": lambda ica, x: (x - ica.mean_ if ica.whiten else x) @ ica.components_.T,
    "BaseRandomProjection": lambda projection, x: x @ as_dense_floats(projection.components_).T,
    "SelectorMixin": lambda selector, x: x[selector.get_support()],
    "SimpleImputer": _apply_imputer,
    "Nystroem": _apply_nystroem,
    "RBFSampler": _apply_rbf_sampler,
    "FunctionTransformer": lambda step, x: _apply_function(step.func, x, step.kw_args),
}

INVERSES: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(_SCALERS, _invert_scaler),
    "MinMaxScaler": lambda scaler, x: (x - scaler.min_) / scaler.scale_,
    "FunctionTransformer": lambda step, x: _apply_function(step.inverse_func, x, step.inv_kw_args),
}
