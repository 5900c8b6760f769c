from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest

from polycast.enclosure.constrained_range import bound_constrained_minimum
from polycast.enclosure.matrix_norms import (
    bound_inverse_defect,
    bound_matrix_norms,
    convert_to_zonotopes,
)
from polycast.enclosure.taylor_models import TaylorModels


def make_models(coefficients, symbols=None):
    """Order-1 models of one cell, with intervals too wide to help."""
    coefficients = np.array([coefficients], float)
    symbols = coefficients[..., :0] if symbols is None else symbols[None]
    zeros = np.zeros(coefficients.shape[:2])
    return TaylorModels(
        coefficients.shape[2] - 1, 1, coefficients, symbols, zeros, zeros - 1e30, zeros + 1e30
    )


@pytest.mark.parametrize("norm", [1, 2, np.inf])
@pytest.mark.parametrize("seed", range(8))
def test_bound_matrix_norms_covers_vertices(seed, norm):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(1, 4, size=2)
    entries = rng.normal(size=(rows * columns, 4)) * [1, *[10.0 ** -rng.integers(12)] * 3]
    matrices = convert_to_zonotopes(make_models(entries[:, :2], entries[:, 2:]), rows)
    (bound,) = bound_matrix_norms(matrices, norm)
    norms = []
    with mp.workprec(200):
        for signs in np.ndindex(2, 2, 2):
            vertex = mp.matrix(entries) * mp.matrix([1, *(2 * s - 1 for s in signs)])
            matrix = mp.matrix(np.reshape(vertex.tolist(), (rows, columns)).tolist())
            is_spectral = norm == 2
            norms.append(
                max(mp.svd(matrix, compute_uv=False)) if is_spectral else mp.mnorm(matrix, norm)
            )
    assert max(norms) <= bound <= 3 * max(norms)


def test_inverse_defect_covers_product_that_rounds_to_one():
    third = np.array([[1 / 3]])
    assert bound_inverse_defect(third, np.array([[3.0]])) >= abs(Fraction(1 / 3) * 3 - 1)


def test_lagrangian_covers_rounding_of_multiplier():
    for root, slope, constraint_slope in np.random.default_rng(0).uniform(0.1, 1, (200, 3)):
        f, g = [-root * slope, slope], [-root * constraint_slope, constraint_slope]
        (bound,) = bound_constrained_minimum(make_models([f, g]), 0, np.array([1]), np.ones(1))
        t = -Fraction(g[0]) / Fraction(g[1])
        assert bound <= Fraction(f[0]) + Fraction(f[1]) * t
