"""The assumptions of docs/theory/proof.md hold here, and a proof is refused where they do not."""

import ctypes
import ctypes.util
import platform
from dataclasses import replace

import mpmath as mp
import numpy as np
import pytest
from proof_oracle import EVERY_FUNCTION, get_exact_function
from taylor_oracle import expand_univariate

import polycast as pc
from polycast.base.rounding import VALUE_ERROR, inflate_bound
from polycast.enclosure.compiled_functions import evaluate_function, pack_functions
from polycast.enclosure.kernels.univariate import SPARE_NODES
from polycast.enclosure.term_table import MAX_ORDER
from polycast.export import c_error_bound
from polycast.graph.functions import get_function
from polycast.graph.maps import Dense
from polycast.graph.nodes import Elementwise, Graph, Input, Linear
from polycast.native.jit import kernel
from polycast.tracing.verbatim import is_verbatim, mark_verbatim

every_record = pytest.mark.parametrize("f", EVERY_FUNCTION, ids=repr)


def select_domain_points(f, points):
    points = np.unique(np.r_[points, np.negative(points)])
    return points[(points > f.domain[0]) & (points < f.domain[1]) & ~np.isin(points, f.poles)]


@kernel(_nrt=False)
def evaluate_compiled(functions, points, values):
    for i in range(len(points)):
        values[i] = evaluate_function(functions[0], points[i])


@every_record
@mp.workprec(160)
@np.errstate(all="ignore")
def test_evaluate_function_is_accurate_over_whole_range(f):
    rng = np.random.default_rng(0)
    sizes = [10 ** rng.uniform(*span, 30) for span in [(-300, 0), (-2, 1), (1, 2.9), (3, 15)]]
    near_one, zeros = 1 - 10 ** rng.uniform(-16, -1, 15), np.pi / 2 * rng.integers(1, 10**6, 15)
    points = select_domain_points(f, np.concatenate([*sizes, near_one, zeros]))
    points = points[np.isfinite(f.value(points))]
    exact = [get_exact_function(f, mp.mpf(u)) for u in points]
    assert len(points) > 50 and all(f.limits[0] <= y <= f.limits[1] for y in exact)
    values = np.empty(len(points))
    evaluate_compiled(pack_functions([f]), points, values)
    for value, y in zip(values.tolist(), exact, strict=True):
        assert abs(value - y) <= VALUE_ERROR * abs(value) + 1e-300
    breaks = np.searchsorted(points, sorted({*f.kinks, *f.poles}))
    for steps in map(np.diff, np.split(f.value(points), breaks)):
        assert not f.monotone or (steps >= 0).all() or (steps <= 0).all()


@every_record
@mp.workprec(1200)
def test_value_before_kink_equals_left_limit(f):
    for kink in f.kinks:
        value = f.value(np.nextafter([kink], -np.inf)).item()
        limit = get_exact_function(f, mp.mpf(kink) - mp.mpf(2) ** -1100)
        assert abs(value - limit) <= VALUE_ERROR * abs(value) + 1e-300


@every_record
@mp.workprec(80)
@np.errstate(all="ignore")
def test_derivative_bound_holds_to_highest_order(f):
    breaks = sorted({*f.kinks, *f.poles})
    points = select_domain_points(f, [1e-6, 1 - 1e-6, 11.0])
    sides = np.searchsorted(breaks, points, "right")
    for u, side in zip(points.tolist(), sides, strict=True):
        around = points[sides == side]  # u alone, and the widest smooth interval that holds it
        lower, upper = np.array([u, around[0]]), np.array([u, around[-1]])
        for k, coefficient in enumerate(
            expand_univariate(f, u, MAX_ORDER + 1 + SPARE_NODES)[1:], 1
        ):
            assert (
                abs(coefficient)
                <= min(
                    inflate_bound(f.bound(k, *s, *(*f.parameters, 0, 0)[:2]))
                    for s in zip(lower, upper, strict=True)
                )
                + 1e-22
            )


def assert_no_proof(q, model, message):
    for attempt in (
        lambda: pc.bounds(model, q.box),
        lambda: pc.dynamics.reach(model, q.box, 1),
        lambda: q.truncate(1),
        lambda: c_error_bound(q),
    ):
        with pytest.raises(pc.PolycastError, match=message):
            attempt()


@pytest.fixture(scope="module")
def q():
    return pc.approximate(np.tanh, pc.Box(0, 1), order=2)


def test_proofs_reject_flush_to_zero(q):
    """Flushed, this weight counts as 0, and the range [0, 1] would be "proved" to be [0, 0]."""
    torch = pytest.importorskip("torch")
    model = pc.load_model(lambda x: x * 1e300 * 1e-310 * 1e10, example=np.zeros(1))
    assert pc.bounds(model, q.box).upper > 0.99
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush")
    try:
        assert_no_proof(q, model, "flush tiny numbers")
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the modes are numbered for x86")
@pytest.mark.parametrize("mode", [0x400, 0x800, 0xC00])
def test_proofs_reject_directed_rounding(q, mode):
    library = ctypes.CDLL(ctypes.util.find_library("m"))
    model = pc.load_model(np.tanh, example=np.zeros(1))
    library.fesetround(mode)
    try:
        assert_no_proof(q, model, "round in one direction")
    finally:
        library.fesetround(0)


def test_proofs_reject_inaccurate_library():
    inaccurate = replace(get_function("exp"), value=lambda u: np.exp(u) * (1 + 1e-14))
    with pytest.raises(pc.PolycastError, match="within 8 ulps"):
        pc.bounds(pc.Model(Graph((Input(1), Elementwise(1, 0, inaccurate)))), pc.Box(0, 1))


def test_is_verbatim_accepts_only_unmodified_weights():
    weights = mark_verbatim(np.full((2, 4), 3.0, np.float32))
    assert all(map(is_verbatim, [weights, weights.T, weights[1:, ::2], weights.reshape(4, 2)]))
    computed = [1 / (1 / weights), weights.copy(), np.broadcast_to(weights + 0, (2, 4)), np.eye(2)]
    assert not any(map(is_verbatim, computed))
    with pytest.raises(ValueError, match="read-only"):
        weights *= 2

    def exact(matrix):
        graph = pc.load_model(lambda x: x @ matrix, example=np.zeros(2)).graph
        maps = [each for n in graph.nodes if isinstance(n, Linear) for _, each in n.terms]
        return [each.exact for each in maps if isinstance(each, Dense)]

    assert exact(weights) == [True] and exact(1 / (1 / weights)) == [False]
