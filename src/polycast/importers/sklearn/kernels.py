"""Kernels between one symbolic sample (inputs,) and stored points (n, inputs), giving (n,)."""

import math
from typing import Any

import numpy as np

from polycast.base.errors import UnsupportedError
from polycast.tracing.layers.radial import compute_squared_distances, evaluate_kernel
from polycast.tracing.tensor import Operand


def as_dense_floats(array: Any) -> Operand:
    """A fitted attribute, which may be sparse or float32, as a float64 array."""
    return np.asarray(array.toarray() if hasattr(array, "toarray") else array, dtype=np.float64)


def evaluate_pairwise_kernel(
    name: Any,
    x: Operand,
    points: Operand,
    gamma: Operand = None,
    degree: Operand = None,
    coef0: Any = None,
) -> Operand:
    """A kernel of `sklearn.metrics.pairwise`, with that module's defaults."""
    points = as_dense_floats(points)
    gamma = 1 / len(x) if gamma is None else gamma
    degree, coef0 = 3 if degree is None else degree, 1 if coef0 is None else coef0
    match name:
        case "linear" | "poly" | "polynomial" | "sigmoid" | "rbf":
            return evaluate_kernel(name.removesuffix("nomial"), x, points, gamma, degree, coef0)
        case "laplacian":
            return np.exp(np.sum(np.abs(x - points), -1) * -gamma)
        case "cosine":
            lengths = np.linalg.norm(x.lift(points), axis=1) + ~points.any(axis=1)  # 0 stays 0
            return points @ x / lengths / np.linalg.norm(x)
    raise _make_kernel_error(name)


def evaluate_covariance(kernel: Any, x: Operand, points: Operand) -> Operand:
    """A kernel of `sklearn.gaussian_process.kernels`."""
    if not type(kernel).__module__.startswith("sklearn."):
        raise _make_kernel_error(kernel)
    match type(kernel).__name__:
        case "Sum":
            return evaluate_covariance(kernel.k1, x, points) + evaluate_covariance(
                kernel.k2, x, points
            )
        case "Product":
            left, right = sorted((kernel.k1, kernel.k2), key=lambda k: hasattr(k, "constant_value"))
            factor = getattr(right, "constant_value", None) or evaluate_covariance(right, x, points)
            return evaluate_covariance(left, x, points) * factor
        case "Exponentiation":
            return evaluate_covariance(kernel.kernel, x, points) ** kernel.exponent
        case "ConstantKernel" | "WhiteKernel":  # noise adds nothing between different samples
            return x.lift(np.full(len(points), getattr(kernel, "constant_value", 0.0)))
        case "DotProduct":
            return points @ x + kernel.sigma_0**2
        case "RBF" | "Matern":
            return _evaluate_matern(
                _compute_scaled_distances(kernel, x, points), getattr(kernel, "nu", math.inf)
            )
        case "RationalQuadratic":
            return (
                1 + _compute_scaled_distances(kernel, x, points) / (2 * kernel.alpha)
            ) ** -kernel.alpha
        case "ExpSineSquared":  # sin² is even, so with one input there is no square root
            distances = (
                x - points[:, 0] if len(x) == 1 else np.sqrt(compute_squared_distances(x, points))
            )
            waves = np.sin(distances * (math.pi / kernel.periodicity))
            return np.exp(waves * waves * (-2 / kernel.length_scale**2))
        case "PairwiseKernel":
            options = kernel.pairwise_kernels_kwargs or {}
            return evaluate_pairwise_kernel(kernel.metric, x, points, kernel.gamma, **options)
    raise _make_kernel_error(kernel)


def _compute_scaled_distances(kernel: Any, x: Operand, points: Operand) -> Operand:
    scale = as_dense_floats(kernel.length_scale).squeeze()
    if scale.ndim == 0:
        return compute_squared_distances(x, points) / scale**2
    return compute_squared_distances(x / scale, points / scale)


def _evaluate_matern(squared: Operand, nu: float) -> Operand:
    if nu == math.inf:
        return np.exp(squared * -0.5)
    if nu not in (0.5, 1.5, 2.5):
        raise _make_kernel_error(f"Matern(nu={nu})")
    r = np.sqrt(squared) * math.sqrt(2 * nu)
    return np.exp(-r) * (1.0 if nu == 0.5 else 1 + r if nu == 1.5 else 1 + r + squared * (5 / 3))


def _make_kernel_error(kernel: Any) -> UnsupportedError:
    return UnsupportedError(
        f"The kernel {kernel!r} is not supported. Use a linear, polynomial, RBF or sigmoid "
        "kernel, or a Matern kernel with nu = 0.5, 1.5 or 2.5."
    )
