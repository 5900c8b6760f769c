"""Backgrounds, many rows and budgets for models that can only be called."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.neural_network import MLPRegressor

import polycast as pc

X = np.random.default_rng(0).normal(size=(30, 3))
MASKS = np.array(list(product((False, True), repeat=3)))


def predict(rows):
    return np.c_[np.tanh(rows[:, 0] * rows[:, 1]) + rows[:, 2], rows.prod(axis=1)]


@pytest.mark.parametrize("as_graph", [False, True])
def test_multilinear_averages_over_background(as_graph):
    model = pc.load_model(lambda x: predict(x[None])[0], example=X[0]) if as_graph else predict
    batch = pc.multilinear(model, at=X[:4], baseline=X[4:])
    for row, b in zip(X[:4], batch, strict=True):
        expected = [predict(np.where(mask, row, X[4:])).mean(axis=0) for mask in MASKS]
        np.testing.assert_allclose(b(MASKS), expected, atol=1e-14)
    single = pc.multilinear(model, at=X[2], baseline=X[4:])
    assert type(single) is pc.Multilinear and batch.shapley().shape == (4, 3, 2)
    np.testing.assert_allclose(batch.shapley()[2], single.shapley())
    np.testing.assert_allclose(
        batch.shapley_interactions()[2][0, 2], single.shapley_interactions()[0, 2]
    )


def test_multilinear_matches_rows_and_background_by_name():
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = Ridge().fit(frame, X @ [1, 2, 3])
    batch = pc.multilinear(
        model, at=frame[["c", "a", "b"]], baseline=frame.rename(columns=str.upper)
    )
    np.testing.assert_allclose(batch.shapley()[..., 0], (X - X.mean(axis=0)) * model.coef_)
    with pytest.raises(pc.InputError, match="do not match"):
        pc.multilinear(model, at=frame.set_axis(list("pqr"), axis=1), baseline=frame)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model", [MLPRegressor(max_iter=2), KNeighborsRegressor(), LogisticRegression()]
)
def test_multilinear_rejects_default_corners_without_binary_training(model):
    with pytest.raises(pc.InputError, match="at=1, baseline=0"):
        pc.multilinear(model.fit(150 + X, X[:, 0] > 0))


@pytest.mark.parametrize("is_parity", [False, True])
def test_budget_recovers_sparse_function_and_is_not_exact(is_parity, tmp_path):
    rng, calls = np.random.default_rng(1), []
    subsets = [rng.choice(50, size, replace=False) for size in [1, 2, 3, 3] * 3]
    weights = rng.normal(size=12)

    def function(Z):
        calls.append(len(Z))
        factors = 1 - 2 * Z if is_parity else Z
        return np.column_stack([factors[:, subset].prod(axis=1) for subset in subsets]) @ weights

    pc.multilinear(function, n_inputs=50, budget=1000).save(tmp_path / "b.npz")
    assert sum(calls) <= 1000
    b, masks = pc.load(tmp_path / "b.npz"), rng.integers(2, size=(200, 50))
    np.testing.assert_allclose(b(masks)[:, 0], function(masks), atol=1e-10)
    assert b.held_out.r2[0] == pytest.approx(1) and (is_parity or len(b.terms()[0]) == 12)
    exact = pc.multilinear(lambda Z: Z[:, 0], n_inputs=50, max_order=1).truncate(1)
    for derived in (b, 2 * b, exact + b, b.truncate(1), b.fix({0: 1}), b.best_approximation(1)[0]):
        assert type(derived) is pc.SampledMultilinear and not isinstance(derived, pc.Multilinear)


def test_budget_reports_honest_r2():
    rng = np.random.default_rng(0)
    weights, masks = rng.normal(size=25) * 0.8 ** np.arange(25), rng.integers(2, size=(2000, 25))
    b = pc.multilinear(lambda Z: np.tanh(Z @ weights - weights.sum() / 2), n_inputs=25, budget=300)
    expected = np.tanh(masks @ weights - weights.sum() / 2)
    r2 = 1 - np.mean((b(masks)[:, 0] - expected) ** 2) / expected.var()
    assert r2 > 0.99 and b.held_out.r2[0] == pytest.approx(r2, abs=0.01)
    noise = pc.multilinear(
        lambda Z: np.sin(1e6 * np.round(Z @ weights, 9)), n_inputs=25, budget=300
    )
    assert noise.held_out.r2[0] < 0.2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 5}, "at least"),
        ({"budget": 100, "max_order": 2}, "Leave out"),
        ({"scale": "logit"}, "one of"),
        ({"scale": "margin"}, "decision_function"),
        ({"baseline": X[:0]}, "no rows"),
        ({"baseline": X[:, :2]}, "shape"),
    ],
)
def test_multilinear_rejects_invalid_options(options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.multilinear(predict, at=X[0], **options)
