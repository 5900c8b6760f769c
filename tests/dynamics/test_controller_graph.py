"""The graph of a polynomial controller, against its monomials."""

import numpy as np
import pytest

import polycast as pc
from polycast.dynamics.controller_fitting import SparsePolynomial, find_input_ranges
from polycast.dynamics.controller_graph import build_horner_model
from polycast.polynomial.term_set import DenseTermSet


@pytest.mark.parametrize("density", [0.0, 0.05, 0.3, 1.0])
@pytest.mark.parametrize("limit", [np.inf, 0.5])
def test_build_horner_model_equals_sum_of_monomials(density, limit):
    rng, factors = np.random.default_rng(0), DenseTermSet((0, 1, 2), 4).list_factors()
    support = rng.random((len(factors), 3)) < density
    clip = np.array([[-limit, -np.inf, -limit], [limit, limit, np.inf]])
    coefficients = rng.normal(size=support.shape) * support
    center, scale = rng.normal(size=3), 1 + rng.random(3)
    polynomial = SparsePolynomial(center, scale, clip, factors, support, coefficients)
    box = pc.Box([-2] * 3, [2] * 3)
    model = build_horner_model(
        polynomial.build_representation(pc.load_model(np.sin, example=center), box)
    )
    states = box.sample(200, 0)
    np.testing.assert_allclose(model(states), polynomial(states), atol=1e-11)


def test_find_input_ranges_widens_input_that_barely_varies():
    controller = pc.load_model(lambda x: x[:1] + x[1:2] + x[2:], example=np.zeros(3))
    visited = np.linspace(0, 1, 50)[:, None] * [1, 1e-4, 0]
    ranges = find_input_ranges(controller, visited, np.ones(1))
    assert ranges.tolist() == [1, 1e-4 * 2**11, 0]
