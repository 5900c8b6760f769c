"""Radial units and other kernels, between an input and stored centres."""

from typing import Any

import numpy as np

from polycast.tracing.tensor import Operand


def compute_squared_distances(x: Operand, centers: Operand) -> Operand:
    """‖x - c‖² from x (..., inputs) to each of the centres (units, inputs), as (..., units).

    Differences come first: expanding the square would cancel near a centre.
    """
    offsets = x[..., None, :] - centers
    return np.sum(offsets * offsets, -1)


def evaluate_kernel(
    kernel: str, x: Operand, centers: Operand, gamma: Operand, degree: Operand, offset: Operand
) -> Operand:
    """The four kernels of support vector machines, in the shapes of `compute_squared_distances`."""
    if kernel == "rbf":
        return np.exp(compute_squared_distances(x, centers) * -gamma)
    products = x @ centers.T
    if kernel == "linear":
        return products
    outer: Any = {"poly": lambda u: u**degree, "sigmoid": np.tanh}[kernel]
    return outer(products * gamma + offset)
