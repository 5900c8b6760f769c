"""The comparison of a graph with its source on a box, which every proof runs."""

import copy
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from onnx_models import make_model, node

import polycast as pc
from polycast.importers import MismatchError, check_source
from polycast.importers.onnx.registry import OPERATORS


def make_deceptive(lower, upper):
    """Return a function that is traced as -x, but that is -x - 1 on numbers in (lower, upper)."""

    def function(x):
        is_hidden = isinstance(x, np.ndarray) and lower < x[0] < upper
        return -x - is_hidden

    return function


def test_check_source_finds_mismatch_at_corner_interior_and_given_point():
    for lower, upper, points in [(3.999, 9, None), (1, 1.9, None), (1.23, 1.2301, [1.23005])]:
        model = pc.load_model(make_deceptive(lower, upper), example=[0.0])
        check_source(model, [-4], [0.9])
        with pytest.raises(MismatchError, match="its source gives"):
            check_source(model, [-4], [4], points)


def test_check_source_reaches_inner_models():
    inner = pc.load_model(make_deceptive(3, 9), example=[0.0])
    for model in (
        pc.load_model(lambda x: inner(4 * x), example=[0.0]),
        pc.load_model(inner, names="u"),
    ):
        check_source(model, [-4], [0.5])
        with pytest.raises(MismatchError):
            check_source(model, [-4], [4])


def test_check_source_follows_fixed_inputs_and_selected_outputs():
    def function(x, gain):
        return {"first": gain * x, "second": make_deceptive(3, 9)(x)}

    options = {"example": (np.zeros(2), 1.0), "fixed": {"gain": 2.0, 1: 7.0}}
    check_source(pc.load_model(function, outputs=[1, 0], **options), [-4], [4])
    with pytest.raises(MismatchError, match="y3"):
        check_source(pc.load_model(function, outputs=[0, 3], **options), [-4], [4])


def test_check_source_finds_onnx_tracing_fault(monkeypatch):
    def faulty(op, x):
        return np.minimum(x, 3.0) if isinstance(x, np.ndarray) else x

    monkeypatch.setitem(OPERATORS, "Identity", copy.replace(OPERATORS["Identity"], rule=faulty))
    model = pc.load_model(make_model([node("Identity", ["x"], ["y"])], {"x": [1]}))
    with pytest.raises(MismatchError):
        check_source(model, [0], [4])


def test_check_source_tolerates_float32_rounding():
    weights = np.random.default_rng(0).normal(size=(3, 50)).astype("f4")

    def function(x):
        u = x.astype("f4") @ weights
        return [((u + 1e4) - 1e4).sum(), np.where(u[0] > 0.3, 1.0, 0.0), np.exp(-200 - u[1])]

    model, direction = pc.load_model(function, example=np.zeros(3)), weights[:, 0].astype(float)
    at_jump = np.outer(0.3 + np.linspace(-1e-7, 1e-7, 16), direction / (direction @ direction))
    check_source(model, -np.ones(3), np.ones(3), at_jump)
    assert model.epsilon == np.finfo("f4").eps


def test_check_source_ignores_source_modified_after_loading():
    gain = np.ones(1)
    model = pc.load_model(lambda x: gain * x, example=[0.0])
    gain[0] = 2
    assert pc.bounds(model, pc.Box([0], [1])).upper[0] == pytest.approx(1)


BOX = pc.Box([-4], [4])


@pytest.mark.parametrize(
    "prove",
    [
        lambda model: pc.bounds(model, BOX),
        lambda model: pc.certify(model, pc.taylor(model, at=[0], order=1), BOX),
        lambda model: pc.approximate(model, BOX, tol=0.1),
        lambda model: pc.verify(model, BOX, requirements="y0 >= -4.5"),
        lambda model: pc.bound_lipschitz_constant(model, BOX),
        lambda model: pc.dynamics.reach(model, BOX, steps=2),
    ],
)
def test_proofs_compare_graph_with_source(prove):
    with pytest.raises(MismatchError):
        prove(pc.load_model(make_deceptive(3, 9), example=[0.0]))


def test_pickle_drops_source():
    lock = threading.Lock()
    model = pc.load_model(lambda x: x * (lock is not None), example=[0.0])
    restored = pickle.loads(pickle.dumps(model))
    assert restored.source is None and restored([2]) == 2
    assert copy.deepcopy(model).source is model.source


def test_digest_depends_on_content_alone():
    code = "import numpy as np, polycast as pc; print(pc.load_model(np.tanh, example=[0]).digest)"
    digest = subprocess.check_output([sys.executable, "-c", code], text=True).strip()
    assert pc.load_model(lambda u: np.tanh(u), example=[5], names="u").digest == digest
    functions = [
        np.tanh,
        np.sin,
        lambda x: x * 0.1,
        lambda x: x * np.nextafter(0.1, 1),
        lambda x: x + 0.1,
    ]
    assert len({pc.load_model(f, example=[0]).digest for f in functions}) == len(functions)
