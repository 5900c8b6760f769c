"""Every analysis takes every framework's model, and its claims hold for the original."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

import polycast as pc
from polycast.tracing.tensor import RULES

BOX = pc.Box([0.1, -0.2], [0.4, 0.1])
POINTS = np.random.default_rng(0).uniform(BOX.lower, BOX.upper, (200, 2))


def equations():
    def function(x):
        a, b = x
        return np.linalg.solve([[2 + np.cos(a), b], [b, 1]], [np.arctan2(b, 1 + a), a * b])

    return function, np.array([function(x) for x in POINTS])


def pipeline():
    X = np.random.default_rng(1).normal(size=(30, 2))
    estimator = make_pipeline(StandardScaler(), PCA(whiten=True), SVR()).fit(X, np.sin(X.sum(1)))
    return estimator, estimator.predict(POINTS)[:, None]


def attention():
    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm = torch.nn.Linear(1, 3), torch.nn.LayerNorm(3)

        def forward(self, x):
            tokens = self.norm(self.embed(x[:, None]))
            mask = torch.full((2, 2), -torch.inf).triu(1)
            return ((tokens @ tokens.T + mask).softmax(-1) @ tokens)[:, 0]

    torch.manual_seed(0)
    module = Masked().double()
    return module, torch.stack([module(x) for x in torch.tensor(POINTS)]).detach().numpy()


@pytest.mark.parametrize("make", [equations, pipeline, attention])
def test_proofs_enclose_source(make):
    source, expected = make()
    q = pc.approximate(source, BOX, order=4)
    assert (np.abs(q(POINTS) - expected) <= q.error_bound).all() and q.error_bound.max() < 1e-3
    p = pc.taylor(source, at=[0.25, -0.05], order=2)
    assert (np.abs(p(POINTS) - expected) <= np.asarray(pc.certify(source, p, BOX))).all()
    outputs = pc.bounds(source, BOX)
    assert (outputs.lower <= expected).all() and (expected <= outputs.upper).all()


def test_manual_lists_every_numpy_rule():
    page = (Path(__file__).parents[2] / "docs/guides/frameworks.md").read_text(encoding="utf-8")
    names = {getattr(key, "__name__", key) for key in RULES if not isinstance(key, tuple)}
    operators = re.compile(
        "add|subtract|multiply|divide|power|absolute|invert|.*equal|greater|less"
    )
    spelt = {n for n in names if not operators.fullmatch(n) and not n.startswith(("logic", "bit"))}
    assert spelt <= set(re.findall(r"\w+", page))


def test_analyses_accept_torch_function_at_numpy_points():
    linear = torch.nn.Linear(2, 2)
    weights, bias = (p.detach().double().numpy() for p in linear.parameters())

    def function(x):
        return linear(x)

    for at in ([1, 2], torch.tensor([1, 2]), torch.tensor([[1.0, 2.0]])):
        actual = pc.taylor(function, at=at, order=0).coefficients
        np.testing.assert_allclose(actual.ravel(), weights @ [1, 2] + bias)
    assert (pc.bounds(function, BOX).upper >= POINTS @ weights.T + bias).all()
    np.testing.assert_allclose(pc.dynamics.rollout(function, [0, 0], 1).states[1], bias)
    assert pc.taylor(lambda x: x.var(), at=torch.tensor([0.0, 2.0]), order=0)([0, 2]) == 2
    with pytest.raises(pc.ModelError, match=r"flat input of 4 values.*example="):
        pc.taylor(torch.nn.Conv2d(1, 1, 2), at=np.zeros(4), order=1)
