import numpy as np
import pandas as pd
import pytest

import polycast as pc
from polycast.polynomial.terms import evaluate_monomials

RNG = np.random.default_rng(0)
X = RNG.uniform(-1, 1, (400, 2))
Y = np.stack([np.sin(3 * X[:, 0]) * X[:, 1], np.exp(X[:, 1])], axis=1)


def test_fit_matches_least_squares_on_all_rows():
    p, basis = pc.fit(X, Y, order=3), evaluate_monomials(X, 3)
    expected = basis @ np.linalg.lstsq(basis, Y)[0]
    assert p(X) == pytest.approx(expected, abs=1e-12)
    assert p.training.rms == pytest.approx(np.sqrt(((expected - Y) ** 2).mean(axis=0)))


def test_fit_accepts_badly_scaled_and_constant_columns():
    scaled = np.column_stack([1e9 + 1e3 * X[:, 0], np.full(400, 7.0), 1e-9 * X[:, 1]])
    p = pc.fit(scaled, Y, order=8)
    assert p(scaled) == pytest.approx(pc.fit(X, Y, order=8)(X), abs=1e-8)
    assert not p.coefficients[p.exponents[:, 1] > 0].any()


@pytest.mark.parametrize("order", [2, 7, 12, 13, 17])
def test_fit_is_accurate_on_clustered_data(order):
    """With these orders κ runs from 20 to past 1e5, through each way of solving."""
    x = np.random.default_rng(2).lognormal(sigma=0.6, size=(3000, 1))
    unit = (2 * x[:, 0] - x.max() - x.min()) / np.ptp(x)
    truth = np.polynomial.Chebyshev(np.ones(order + 1))
    condition = np.linalg.cond(np.polynomial.chebyshev.chebvander(unit, order))
    grid = np.linspace(-1, 1, 101)  # also where there are no rows
    fitted = pc.fit(x, truth(unit), order)((grid[:, None] * np.ptp(x) + x.max() + x.min()) / 2)
    assert np.abs(fitted[:, 0] - truth(grid)).max() < 2e-14 * condition + 1e-15 * 2.5**order


def test_fit_accepts_targets_whose_sums_overflow():
    p = pc.fit(X, 1e306 * Y, order=2)
    assert p(X) / 1e306 == pytest.approx(pc.fit(X, Y, order=2)(X), abs=1e-12)


@pytest.mark.parametrize(
    ("columns", "order", "cause"),
    [
        (np.repeat([[0.0], [1], [2]], 10, axis=0), 5, "'x0' has only 3 distinct values"),
        (np.c_[X[:, 0], np.round(2 * X[:, 1])], 5, "'x1' has only 5 distinct values"),
        (X[:, [0, 1, 1]], 3, "functions of others"),
        (np.c_[np.cos(3 * X[:, 0]), np.sin(3 * X[:, 0])], 2, "functions of others"),
        (np.eye(3)[np.arange(30) % 3], 1, "functions of others"),
    ],
)
def test_fit_rejects_undetermined_coefficients(columns, order, cause):
    with pytest.raises(pc.InputError, match=f"do not determine.*{cause}"):
        pc.fit(columns, columns[:, 0], order)


def test_fit_rejects_points_far_outside_the_data(tmp_path):
    p = pc.fit(100.5 + X / 2, Y, order=5)
    p.rename(["a", "b"]).save(tmp_path / "p.npz")
    for result in (p, pc.load(tmp_path / "p.npz"), tmp_path / "p.npz"):
        with pytest.raises(pc.InputError, match="far outside the data"):
            pc.multilinear(result)
    with pytest.raises(pc.InputError, match="far outside the data"):
        p([1, 1])
    b = pc.multilinear(p, at=100.9, baseline=100.1)
    assert b([1, 0]) == pytest.approx(p([100.9, 100.1]))


def test_fit_reads_dates_in_any_resolution_and_rejects_masked_rows():
    days = np.arange("2020-01-01", "2020-01-21", dtype="datetime64[D]")
    p = pc.fit(pd.DataFrame({"day": days.astype("datetime64[s]")}), np.arange(20.0), order=1)
    later = pd.DataFrame({"day": days[10:11].astype("datetime64[ms]")})
    assert p(later)[0, 0] == pytest.approx(10)
    with pytest.raises(pc.InputError, match="masked"):
        pc.fit(X, np.ma.masked_greater(Y, 2), order=1)


def test_fit_omits_powers_of_binary_columns():
    bits = (X > 0).astype(float)
    p = pc.fit(bits, 1 + bits[:, 0] * bits[:, 1], order=4)
    assert p.training.worst < 1e-12 and p([0.5, 0.5]) == pytest.approx(1.25)


def test_fit_held_out_error_detects_overfitting():
    noise = np.random.default_rng(1).normal(size=60)
    plain, ridged = (pc.fit(X[:60], noise, order=7, ridge=ridge) for ridge in (0, 10))
    assert plain.held_out.rows == 12 and plain.held_out.rms > 3 * plain.training.rms
    assert ridged.held_out.rms < plain.held_out.rms / 2
    assert pc.fit(X, Y, order=1, holdout=0).held_out is None


def test_fit_ridge_does_not_penalize_constant():
    x = np.linspace(-1, 1, 9)
    basis, y = np.polynomial.chebyshev.chebvander(x, 3), 100 + np.exp(x)
    expected = basis @ np.linalg.solve(basis.T @ basis + np.diag([0, 2, 2, 2]), basis.T @ y)
    assert pc.fit(x, y, order=3, ridge=2)(x[:, None])[:, 0] == pytest.approx(expected)


def test_fit_takes_names_from_frames_and_saves(tmp_path):
    p = pc.fit(pd.DataFrame(X, columns=["a", "b"]), pd.Series(Y[:, 0], name="lift"), order=2)
    p.save(tmp_path / "p.npz")
    again = pc.load(tmp_path / "p.npz")
    assert (again.input_names, again.output_names) == (("a", "b"), ("lift",))
    assert np.array_equal(again(X), p(X))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X[:5], Y[:5], 3), {}, "do not determine"),
        ((X, Y[:5], 1), {}, "one row of each"),
        ((X[:0], Y[:0], 1), {}, "one row of each"),
        ((X * np.nan, Y, 1), {}, "finite"),
        ((X, Y, 1), {"ridge": -1}, "ridge"),
        ((X, Y, 1), {"holdout": 1}, "holdout"),
        ((X, Y, 200), {}, "limits"),
    ],
)
def test_fit_rejects_invalid_arguments(arguments, options, message):
    with pytest.raises(pc.PolycastError, match=message):
        pc.fit(*arguments, **options)
