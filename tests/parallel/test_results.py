"""On any executor, a result is that of one process, bit for bit, and so is an error."""

import numpy as np
import pytest
from executors import ShufflingExecutor
from networks import make_dense_model, make_random_layers, make_random_model

import polycast as pc
from polycast.expansion.batches import ExpansionRequest, expand_batch
from polycast.expansion.plan import get_expansion_plan

BOX = pc.Box([-3, -3], [3, 3])


def assert_same(actual, expected):
    """Equal bits, in every saved field."""
    expected = expected.to_fields()
    for name, value in actual.to_fields().items():
        np.testing.assert_array_equal(value, expected[name], err_msg=name, strict=True)


def test_taylor_matches_serial_result(executor, net):
    centers = np.random.default_rng(0).normal(size=(101, 2))
    actual = pc.taylor(net, centers, 4, executor=executor)
    np.testing.assert_array_equal(actual.coefficients, pc.taylor(net, centers, 4).coefficients)
    np.testing.assert_allclose(actual.coefficients[:, 0], net(centers), atol=1e-14)


def test_multilinear_matches_serial_result(executor, wide):
    actual = pc.multilinear(wide, executor=executor)
    assert_same(actual, pc.multilinear(wide))
    corners = np.random.default_rng(0).integers(0, 2, (20, 15))
    np.testing.assert_allclose(actual(corners), wide(corners), atol=1e-9)


def test_searches_match_serial_results(executor, net):
    q = pc.approximate(net, BOX, tol=1e-3, executor=executor)
    assert q.n_pieces > 4
    assert_same(q, pc.approximate(net, BOX, tol=1e-3))

    actual, expected = (pc.bounds(net, BOX, 1e-4, executor=e) for e in (executor, None))
    assert actual == expected and actual.observed == expected.observed
    np.testing.assert_array_equal(actual.argmax, expected.argmax)

    actual, expected = (pc.certify(net, q, time_limit=None, executor=e) for e in (executor, None))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("seed", range(6))
def test_results_ignore_worker_count_and_order(seed):
    model, pool = (
        make_random_model(seed, n_inputs=2),
        ShufflingExecutor(workers=1 + 3 * seed, seed=seed),
    )
    centers = np.random.default_rng(seed).normal(size=(37, 2))
    actual, expected = (pc.taylor(model, centers, 3, executor=e) for e in (pool, None))
    np.testing.assert_array_equal(actual.coefficients, expected.coefficients)
    box = pc.Box([0, 0], [0.5, 0.5])
    assert pc.bounds(model, box, 0.3, executor=pool) == pc.bounds(model, box, 0.3)


def test_taylor_on_executor_keeps_kinks_and_fixed_inputs(threads):
    model = pc.load_model(lambda x: np.abs(x[0]) * x[1], example=np.zeros(2))
    centers = np.stack([np.arange(-40.0, 10), np.ones(50)], axis=1)
    actual = pc.taylor(model, centers, 2, wrt=[0], executor=threads)
    assert [i for i, p in enumerate(actual) if p.kinks] == [40]
    assert actual[3].held == {"x1": 1.0}
    assert len(pc.taylor(model, centers[:0], 2, executor=threads)) == 0
    assert pc.taylor(model, [2.0, 3.0], 2, executor=threads)([1.0, 5.0]) == 5


def test_expand_batch_uses_caller_summation_order():
    graph = make_dense_model(make_random_layers([20, 256, 256, 1])).graph
    plans = [get_expansion_plan(graph, 3, None, cores) for cores in (1, 8)]
    results = [plan.expand(np.ones((1, 20)))[0] for plan in plans]
    assert not np.array_equal(*results)
    for cores, result in zip((1, 8), results, strict=True):
        actual, _ = expand_batch(ExpansionRequest(graph, 3, None, cores), np.ones((1, 20)), 0)
        np.testing.assert_array_equal(actual, result)


def test_multilinear_sends_lambda_to_workers(executor):
    table = {0: 1.0, 1: 5.0, 2: -2.0}
    b = pc.multilinear(lambda z: table[int(z[0] + z[3])], n_inputs=4, executor=executor)
    assert (b[()], b[(0,)], b[(3,)], b[(0, 3)], b[(1,)]) == (1, 4, 4, -11, 0)


def test_forked_worker_runs_openmp_model(fork):
    from sklearn.ensemble import HistGradientBoostingRegressor

    X = np.random.default_rng(0).integers(0, 2, (200, 5)).astype(float)
    trees = HistGradientBoostingRegressor(max_iter=5).fit(X, X[:, 0] * X[:, 1])
    assert_same(pc.multilinear(trees, executor=fork), pc.multilinear(trees))


def test_executor_raises_serial_error(executor):
    logarithm = pc.load_model(lambda x: np.log(x.sum()), example=np.ones(14))
    centers = np.ones((90, 14))
    centers[[41, 60, 89]] = 0
    calls = [
        lambda **options: pc.taylor(logarithm, centers, 1, **options),
        lambda **options: pc.multilinear(logarithm, at=-1, baseline=1, **options),
    ]
    for call, index in zip(calls, ["centre 41", "x0, x1, x2, x3, x4, x5, x6 present"], strict=True):
        with pytest.raises(pc.SingularityError, match=index) as expected:
            call()
        with pytest.raises(pc.SingularityError) as actual:
            call(executor=executor)
        assert str(actual.value) == str(expected.value)


def test_bounds_on_executor_hold_after_timeout(threads, net):
    with pytest.raises(pc.BudgetError) as error:
        pc.bounds(net, BOX, 1e-9, time_limit=1e-4, executor=threads)
    values = net(np.random.default_rng(0).uniform(-3, 3, (500, 2)))
    assert error.value.result.contains(values).all()


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "gpu", None, 0])
def test_jobs_without_gpu_backend_reject_other_devices(net, device):
    x, p, b = np.ones(2), pc.taylor(net, 0, 2), pc.multilinear(net)
    q = pc.approximate(net, pc.Box([0, 0], [1, 1]), order=1)
    for call in [
        lambda **options: pc.multilinear(net, **options).coefficients,
        *(lambda f=f, **options: f(x, **options) for f in (p, q, b)),
    ]:
        np.testing.assert_array_equal(call(device="cpu"), call())
        with pytest.raises(
            pc.InputError, match="no GPU backend" if "cuda" in str(device) else "expected"
        ):
            call(device=device)
