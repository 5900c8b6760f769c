"""The smooth parts of ai.onnx.ml, which scikit-learn's converter writes."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from polycast.importers.onnx.operators.linear import matmul
from polycast.importers.onnx.operators.reductions import lp_normalization
from polycast.importers.onnx.registry import Operation, define_family
from polycast.tracing.activations import sigmoid, softmax
from polycast.tracing.builder import check_size
from polycast.tracing.folding import Kind
from polycast.tracing.layers.radial import evaluate_kernel
from polycast.tracing.tensor import Ints, Operand, Tensor

operator = define_family("Classical machine learning")

_TRANSFORMS: dict[str, Any] = {"NONE": np.copy, "LOGISTIC": sigmoid, "SOFTMAX": softmax}


@operator("ai.onnx.ml.Scaler")
def _scaler(op: Operation, x: Operand, *, offset: Operand = 0.0, scale: Operand = 1.0) -> Operand:
    return (x - np.asarray(offset)) * np.asarray(scale)


@operator("ai.onnx.ml.Normalizer", note="L1 and L2")
def _normalizer(op: Operation, x: Operand, *, norm: str = "MAX") -> Operand:
    if norm not in ("L1", "L2"):
        raise op.make_error(f"with the norm {norm}")
    return lp_normalization(op, x, p=int(norm[1]))


@operator("ai.onnx.ml.Imputer", kind=Kind.EXACT, note="of NaN only on the model's own input")
def _imputer(
    op: Operation,
    x: Operand,
    *,
    imputed_value_floats: Sequence[float],
    replaced_value_float: float = 0.0,
) -> Operand:
    if not np.isnan(replaced_value_float):
        return np.where(x == replaced_value_float, np.asarray(imputed_value_floats), x)
    if not isinstance(x, Tensor):
        return np.where(np.isnan(x), imputed_value_floats, x)
    if (x.indices >= x.builder.nodes[0].size).any():
        raise op.make_error("of a computed NaN (give the estimator itself to load_model)")
    return x


@operator("ai.onnx.ml.ArrayFeatureExtractor", kind=Kind.EXACT)
def _array_feature_extractor(op: Operation, x: Operand, _: Operand) -> Operand:
    return np.take(np.atleast_2d(x), op.get_constant(1).ravel(), -1)


@operator("ai.onnx.ml.ZipMap", kind=Kind.EXACT, note="gives the values, in the order of the labels")
def _zip_map(
    op: Operation,
    x: Operand,
    *,
    classlabels_int64s: Ints = (),
    classlabels_strings: Sequence[str] = (),
) -> Operand:
    return x


@operator("ai.onnx.ml.LinearRegressor", note="no post_transform")
def _linear_regressor(
    op: Operation,
    x: Operand,
    *,
    coefficients: Sequence[float],
    intercepts: ArrayLike = 0.0,
    targets: int = 1,
    post_transform: str = "NONE",
) -> Operand:
    if post_transform != "NONE":
        raise op.make_error("with a post_transform")
    weights = np.reshape(coefficients, (targets, -1))
    return matmul(op, np.atleast_2d(x), weights.T) + np.asarray(intercepts)


@operator("ai.onnx.ml.LinearClassifier", note="scores and probabilities, but no labels")
def _linear_classifier(
    op: Operation,
    x: Operand,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float],
    intercepts: ArrayLike = 0.0,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> Operand:
    count = len(classlabels_ints or classlabels_strings)
    if op.requested[0] or post_transform not in _TRANSFORMS:
        raise op.make_error("for its labels" if op.requested[0] else f"with {post_transform}")
    if len(coefficients) != count * x.shape[-1]:
        raise op.make_error("without a row of coefficients for each class")
    scores = _linear_regressor(
        op, x, coefficients=coefficients, intercepts=intercepts, targets=count
    )
    return np.zeros(0), _TRANSFORMS[post_transform](scores)


@operator("ai.onnx.ml.SVMRegressor", note="no one_class or post_transform")
def _svm_regressor(
    op: Operation,
    x: Operand,
    *,
    coefficients: Sequence[float],
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
) -> Operand:
    if one_class or post_transform != "NONE":
        raise op.make_error("with one_class or a post_transform")
    if n_supports:
        gamma, offset, degree = kernel_params
        points = np.reshape(support_vectors, (n_supports, -1))
        x = evaluate_kernel(kernel_type.lower(), x, points, gamma, degree, offset)
    return _linear_regressor(op, x, coefficients=coefficients, intercepts=rho[0])


@operator("ai.onnx.ml.SVMClassifier", note="scores, but no labels or calibrated probabilities")
def _svm_classifier(
    op: Operation,
    x: Operand,
    *,
    classlabels_ints: Ints = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float],
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float],
    support_vectors: Sequence[float] = (),
    vectors_per_class: Ints = (),
) -> Operand:
    if op.requested[0] or prob_a or prob_b or post_transform != "NONE":
        raise op.make_error("for its labels, with probabilities or with a post_transform")
    count, x = len(classlabels_ints or classlabels_strings), np.atleast_2d(x)
    gamma, offset, degree = kernel_params
    if not sum(vectors_per_class):  # a linear model, with one row of coefficients per class
        rows = np.reshape(coefficients, (count, -1))
        return np.zeros(0), evaluate_kernel(
            kernel_type.lower(), x, rows, gamma, degree, offset
        ) + rho[0]
    points = np.reshape(support_vectors, (sum(vectors_per_class), -1))
    kernels = evaluate_kernel(kernel_type.lower(), x, points, gamma, degree, offset)
    # libsvm's layout: for the pair i < j, class i's vectors use row j - 1, and class j's use row i.
    owner, rows = (
        np.repeat(range(count), vectors_per_class),
        np.reshape(coefficients, (count - 1, -1)),
    )
    check_size(count**2 * len(owner))
    weights = [
        rows[j - 1] * (owner == i) + rows[i] * (owner == j)
        for i, j in combinations(range(count), 2)
    ]
    scores = kernels @ np.transpose(weights) + np.asarray(rho)
    return np.zeros(0), scores * [-1.0, 1.0] if count == 2 else scores
