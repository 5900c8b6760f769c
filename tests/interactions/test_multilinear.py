"""The transform and what is read from it, against the definitions computed by brute force."""

import math
import subprocess
import sys
from itertools import combinations, product

import numpy as np
import pytest

import polycast as pc


def list_corners(d):
    return np.array(list(product((0.0, 1.0), repeat=d)))


def list_subsets(features, max_size=None):
    sizes = range(len(features) + 1 if max_size is None else max_size + 1)
    return [subset for size in sizes for subset in combinations(features, size)]


def compute_difference(table, subset, others=()):
    """Σ over T ⊆ subset of (-1)^(|subset| - |T|) f(T + others), from a truth table."""
    d = len(table).bit_length() - 1
    return sum(
        (-1) ** (len(subset) - len(part)) * table[sum(2 ** (d - 1 - i) for i in part + others)]
        for part in list_subsets(subset)
    )


@pytest.fixture(params=[(1, 1), (2, 3), (5, 2), (6, 1)], ids=str)
def game(request):
    d, outputs = request.param
    table = np.random.default_rng(d).standard_normal((2**d, outputs))
    return d, table, pc.multilinear(table)


def assert_close(a, b):
    np.testing.assert_allclose(a, b, rtol=0, atol=1e-12)


def test_multilinear_matches_finite_differences(game):
    d, table, b = game
    for subset in list_subsets(range(d)):
        assert_close(b[subset], compute_difference(table, subset))
    assert_close(b(list_corners(d)), table)
    assert_close([b(point) for point in list_corners(d)], table)
    members, values = b.terms()
    assert_close([b[row[row >= 0]] for row in members], values)
    assert len(members) == 2**d


def test_extension_averages_independent_features(game):
    d, table, b = game
    probabilities = np.random.default_rng(0).random(d)
    assert_close(
        b.extension(probabilities),
        np.where(list_corners(d), probabilities, 1 - probabilities).prod(axis=1) @ table,
    )
    assert_close(b.to_polynomial()(probabilities), b.extension(probabilities))


def test_interaction_indices_match_definitions(game):
    d, table, b = game
    shapley, banzhaf = b.shapley_interactions(3), b.banzhaf_interactions(3)
    for subset in list_subsets(range(d), 3):
        rest = list_subsets([i for i in range(d) if i not in subset])
        effects = np.array([compute_difference(table, subset, others) for others in rest])
        free = d - len(subset)
        weights = np.array([1 / ((free + 1) * math.comb(free, len(others))) for others in rest])
        assert_close(shapley[subset], weights @ effects)
        assert_close(banzhaf[subset], effects.mean(axis=0))
    assert_close(b.shapley(), [shapley[i] for i in range(d)])
    assert_close(b.banzhaf(), [banzhaf[i] for i in range(d)])
    assert_close(b.shapley().sum(axis=0), table[-1] - table[0])


def test_walsh_and_drivers_match_definitions(game):
    d, table, b = game
    spectrum, variance = b.walsh(), np.zeros((d + 1, b.n_outputs))
    for subset in list_subsets(range(d)):
        expected = (1 - 2 * list_corners(d)[:, subset]).prod(axis=1) @ table / 2**d
        assert_close(spectrum[subset], expected)
        variance[len(subset)] += expected**2 * bool(subset)
    assert_close(b.variance_by_order(), variance)
    drivers = b.drivers(2**d)
    for subset, _, share, effect in drivers:
        assert_close(share, spectrum[subset] ** 2 / table.var(axis=0))
        assert_close(effect, b.banzhaf_interactions(d)[subset])
    assert (np.diff([driver.share.max() for driver in drivers]) <= 0).all()


def test_best_approximation_matches_least_squares(game):
    d, table, b = game
    for order in range(d + 2):
        columns = [
            list_corners(d)[:, subset].prod(axis=1) for subset in list_subsets(range(d), order)
        ]
        design = np.column_stack(columns)
        fitted = design @ np.linalg.lstsq(design, table)[0]
        polynomial, error = b.best_approximation(order)
        assert_close(polynomial(list_corners(d)), fitted)
        assert_close(error, ((fitted - table) ** 2).mean(axis=0))


def test_multilinear_takes_polynomial_as_model():
    x, y = pc.variables(2)
    assert_close(pc.multilinear(x * x * y + 1, at=2).coefficients[:, 0], [1, 0, 0, 8])


def test_multilinear_of_sigmoid_is_difference_not_slope():
    b = pc.multilinear(lambda x: 1 / (1 + np.exp(-x[0])), n_inputs=1)
    assert b[0][0] == pytest.approx(0.2310585786300049, abs=1e-15)


def test_multilinear_computes_low_orders_of_wide_model():
    weights = np.random.default_rng(0).standard_normal(300) / 4
    b = pc.multilinear(lambda X: np.exp(X @ weights), n_inputs=300, max_order=2)
    assert not b.complete and b.n_terms == 45151
    for subset in [(), (299,), (0, 1), (17, 299), (298, 150)]:
        assert_close(b[subset], np.expm1(weights[list(subset)]).prod())
    point = np.isin(np.arange(300), (5, 200))
    assert_close(b(point), np.exp(weights[5] + weights[200]))


@pytest.mark.parametrize(
    "use",
    [
        lambda b: b.shapley(),
        lambda b: b.banzhaf(),
        lambda b: b.shapley_interactions(),
        lambda b: b.walsh(),
        lambda b: b.drivers(),
        lambda b: b.variance_by_order(),
        lambda b: b.best_approximation(1),
        lambda b: b.extension([0.5] * 4),
        lambda b: b.to_polynomial(),
        lambda b: b[0, 1, 2],
        lambda b: b([1, 1, 1, 0]),
    ],
)
def test_incomplete_multilinear_rejects_higher_orders(use):
    with pytest.raises(pc.InputError, match="max_order"):
        use(pc.multilinear(np.arange(16.0) ** 3, max_order=2))


def test_multilinear_keeps_names_through_saving(tmp_path):
    def model(X):
        return np.column_stack([3 * X[:, 0] * X[:, 2] - 5 * X[:, 1], np.ones(len(X))])

    b = pc.multilinear(model, names=["a", "b", "c"], at=[1, 1, 2], max_order=2)
    assert [(t.names, t.value[0]) for t in b.largest()] == [(("a", "c"), 6), (("b",), -5)]
    assert b.largest(min_order=2)[0].subset == (0, 2) and b.largest(output=1) == []
    b.save(tmp_path / "b.npz")
    loaded = pc.load(tmp_path / "b.npz")
    assert loaded["c", "a"][0] == 6 and not loaded.complete and loaded.at.tolist() == [1, 1, 2]
    assert b.truncate(2)([1, 1, 1])[0] == 1
    share = pc.multilinear(model, n_inputs=3).drivers(1)[0].share
    assert share[0] > 0.5 and np.isnan(share[1])


def test_multilinear_reads_every_table_form():
    pd = pytest.importorskip("pandas")
    values, order = np.arange(8.0) ** 2, np.random.default_rng(0).permutation(8)
    frame = pd.DataFrame(list_corners(3), columns=["a", "b", "c"]).assign(
        other=values / 3, y=values
    )
    expected = pc.multilinear(values).coefficients
    for table in [
        values.reshape(2, 2, 2),
        (list_corners(3)[order], values[order]),
        frame.iloc[order],
    ]:
        assert_close(pc.multilinear(table).coefficients, expected)
    low = frame[frame[["a", "b", "c"]].sum(axis=1) <= 1]
    b = pc.multilinear(low, max_order=1, outputs="other")
    assert_close(b.coefficients, expected[:4] / 3)
    assert b.input_names == ("a", "b", "c") and b.output_names == ("other",)


@pytest.mark.parametrize(
    ("function", "of_batch"),
    [
        (lambda x: x[0] * x[1] + x[2], lambda X: X[:, 0] * X[:, 1] + X[:, 2]),
        (lambda x: x / x.sum(), lambda X: X / X.sum(axis=1, keepdims=True)),
        (lambda x: x[::-1], lambda X: X[:, ::-1]),
        (lambda x: math.sin(x[0]) if x[1] > 1 else 0, lambda X: np.sin(X[:, 0]) * (X[:, 1] > 1)),
    ],
)
def test_multilinear_detects_calling_convention(function, of_batch):
    at, baseline = np.array([2.0, 3, 5]), np.array([1.0, 0.5, -1])
    expected = of_batch(np.where(list_corners(3), at, baseline)).reshape(8, -1)
    for source in (function, of_batch):
        assert_close(pc.multilinear(source, at=at, baseline=baseline)(list_corners(3)), expected)


def test_multilinear_takes_named_and_text_columns():
    pd = pytest.importorskip("pandas")
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    X = pd.DataFrame(np.tile(list_corners(4), (8, 1)), columns=["a", "b", "c", "d"])
    y = np.where(X.b != X.d, "odd", "even")
    forest = RandomForestClassifier(10, random_state=0).fit(X, y)
    for source in (forest, forest.predict_proba):
        b = pc.multilinear(source)
        assert_close(b(X[["d", "c", "b", "a"]]), forest.predict_proba(X))
        assert b.output_names == ("even", "odd") and b.drivers(1)[0].names == ("b", "d")
    with pytest.raises(pc.InputError, match="predict_proba"):
        pc.multilinear(forest.predict)
    text = X.map({0.0: "no", 1.0: "yes"}.get)
    pipeline = make_pipeline(OneHotEncoder(), forest).fit(text, y)
    b = pc.multilinear(pipeline, at=text.iloc[15], baseline="no", outputs="odd")
    assert_close(b(X)[:, 0], pipeline.predict_proba(text)[:, 1])


def test_multilinear_finds_high_orders_of_normalized_machine():
    plain = pc.machines.FactorizationMachine(np.ones((4, 1)))
    b = pc.multilinear(lambda X: plain(X / np.sqrt(X.sum(1, keepdims=True).clip(1))), n_inputs=4)
    assert_close([b[0, 1], b[0, 1, 2]], [[0.5], [-0.5]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pc.multilinear(lambda X: X.sum(1), n_inputs=60), "max_order=6"),
        (lambda: pc.multilinear(lambda X: X.sum(1), n_inputs=9000, max_order=2), "max_order=1"),
        (lambda: pc.multilinear(lambda X: X.sum(1)), "n_inputs="),
        (lambda: pc.multilinear(lambda X: np.where(X[:, 1], np.nan, 0), n_inputs=2), "x1 present"),
        (lambda: pc.multilinear(lambda X: X.sum(1), at=[1, np.nan]), "finite"),
        (lambda: pc.multilinear(lambda X: 1 / 0, n_inputs=2), "ZeroDivisionError"),
        (lambda: pc.multilinear([0, 1, np.nan, 2]), "finite"),
        (lambda: pc.multilinear([0, 1, 2]), r"2\^d"),
        (lambda: pc.multilinear((list_corners(2)[:3], np.ones(3))), "3 of the 4"),
        (lambda: pc.multilinear((list_corners(2)[[0, 1, 2, 2]], np.ones(4))), "Rows 2 and 3"),
        (lambda: pc.multilinear((2 * list_corners(2), np.ones(4))), "0 or 1"),
        (lambda: pc.multilinear(np.ones(4))([0.5, 1]), "0 or 1"),
        (lambda: pc.multilinear(np.ones(4))([np.nan, 1]), "0 or 1"),
        (lambda: pc.multilinear(np.ones(4))["nope"], "no match"),
        (lambda: pc.multilinear(np.ones(4), max_order=-1), "whole number"),
        (lambda: pc.multilinear(np.sum, n_inputs=2_000_000), "Use fewer"),
        (lambda: pc.multilinear(np.sum, at=[[1], [1, 2]]), "real numbers"),
        (lambda: pc.multilinear(object()), "not a model"),
    ],
)
def test_multilinear_rejects_invalid_arguments(call, message):
    with pytest.raises(pc.PolycastError, match=message):
        call()


def test_multilinear_does_not_import_scikit_learn():
    code = "import sys, polycast as pc; pc.multilinear; sys.exit('sklearn' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_multilinear_takes_torch_modules_and_functions():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    net = torch.nn.Sequential(
        torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2)
    ).double()
    expected = net(torch.tensor(list_corners(3))).detach().numpy()
    assert_close(pc.multilinear(net, n_inputs=3)(list_corners(3)), expected)
    ones = torch.ones(3, dtype=torch.float64)
    assert_close(pc.multilinear(lambda x: 2 * net(x), at=ones)(list_corners(3)), 2 * expected)


def test_drivers_ignore_rounding_noise():
    def model(z):
        angle = z @ np.arange(1.0, 6)
        return np.column_stack([np.sin(angle) ** 2 + np.cos(angle) ** 2, z[:, 1]])

    b = pc.multilinear(model, n_inputs=5)
    assert b.coefficients[1:, 0].any() and b.drivers(output=0) == []
    assert b.variance_by_order().sum(axis=0).tolist() == [0, 0.25]
    (driver,) = b.drivers()
    assert driver.subset == (1,) and np.isnan(driver.share[0]) and driver.share[1] == 1


def test_largest_rejects_missing_orders():
    low = pc.multilinear(np.arange(8.0) ** 2, max_order=1)
    with pytest.raises(pc.InputError, match="orders above 1"):
        low.largest(min_order=2)
