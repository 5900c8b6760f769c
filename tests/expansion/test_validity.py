"""Observed radii against radii known in closed form."""

import numpy as np
import pytest

import polycast as pc
from polycast.expansion.validity import TOLERANCES, observed_validity


def validity(function, at, order, **options):
    model = pc.load_model(function, example=np.zeros(len(at)))
    return observed_validity(model, pc.taylor(model, at=at, order=order, **options))


def assert_just_inside(found, exact, slack=0.85):
    ratios = np.array(found.radii) / exact
    assert (slack < ratios).all() and (ratios < 1).all(), ratios


@pytest.mark.parametrize("n", [1, 2, 12, 30])
def test_observed_validity_finds_worst_corner(n):
    weights = np.random.default_rng(n).normal(size=n)
    found = validity(lambda x: (weights @ (x - 5)) ** 3, np.full(n, 5.0), order=2)
    assert_just_inside(found, np.cbrt(TOLERANCES) / np.abs(weights).sum())


def test_observed_validity_finds_error_away_from_corners():
    found = validity(lambda x: x[0] ** 2 - x[1] ** 2, [0, 0], order=1)
    assert_just_inside(found, np.sqrt(TOLERANCES))


def test_observed_validity_keeps_fixed_inputs():
    found = validity(lambda x: x[0] * x[2] ** 2 + x[1], [4, 7, 1], order=1, wrt=[2, 1])
    assert_just_inside(found, np.sqrt(TOLERANCES) / 2)


def test_observed_validity_stops_at_domain_boundary():
    assert_just_inside(validity(lambda x: 1e-9 * np.sqrt(x), [0.25], order=2), 0.25)


def test_observed_validity_of_exact_polynomial_is_search_radius():
    found = validity(lambda x: x[0] * x[1] + 1, [0, 0], order=2)
    assert found.radii == (found.searched,) * 3


def test_observed_validity_at_jump_is_zero():
    assert validity(lambda x: np.where(x > 0, 1.0, 0.0), [0], order=2).radii == (0, 0, 0)


def test_observed_validity_rejects_other_model():
    p = pc.Polynomial([0, 0], [0])
    assert_just_inside(observed_validity(np.square, p, [0.25]), 0.5)
    with pytest.raises(pc.InputError, match="do not match"):
        observed_validity(pc.load_model(np.square, example=[0, 0]), p)
