"""Taylor coefficients from PyTorch's autodiff, which also serves Keras as its backend."""

import math

import numpy as np
import torch

import polycast as pc


def assert_same_series(model, function, point, order=3, tolerance=1e-10):
    """Compare each degree along a random line. `function` maps a flat tensor to a flat tensor."""
    rng = np.random.default_rng(7)
    wrt = np.sort(rng.permutation(len(point))[:5])
    direction = np.zeros(len(point))
    direction[wrt] = rng.normal(size=len(wrt))
    p = pc.taylor(model, at=point, order=order, wrt=wrt.tolist())
    terms = p.coefficients * np.prod(direction[wrt] ** p.exponents, axis=1)[:, None]

    t = torch.zeros((), dtype=torch.float64, requires_grad=True)
    values = function(torch.tensor(point) + t * torch.tensor(direction))
    np.testing.assert_allclose(model(point), values.detach(), rtol=tolerance, atol=tolerance)
    mix = rng.normal(size=len(values))
    derivative = values.double() @ torch.tensor(mix)
    for degree in range(1, order + 1):
        (derivative,) = torch.autograd.grad(derivative + t**9, t, create_graph=True)
        actual = terms[p.exponents.sum(axis=1) == degree].sum(axis=0) @ mix
        expected = derivative.item() / math.factorial(degree)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
