from contextlib import suppress
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit, softmax
from sklearn.utils.estimator_checks import check_estimator

import polycast as pc
from polycast.files.archive import write_archive
from polycast.machines import descent

Regressor, Classifier = pc.PolynomialMachineRegressor, pc.PolynomialMachineClassifier
KINDS = ["linear", "polynomial", "fm", "mvm", "perceptron", "network"]
TRUTHS = {
    "linear": lambda x: x[:, 0] - 2 * x[:, 3],
    "polynomial": lambda x: x[:, 0] ** 2 + x[:, 1] * x[:, 2],
    "fm": lambda x: x[:, 0] * x[:, 1] - x[:, 2] * x[:, 3] + x[:, 0],
    "mvm": lambda x: (1 + x[:, 0] - x[:, 1]) * (x[:, 2] + 2),
    "perceptron": lambda x: expit(3 * x[:, 0] - x[:, 1]),
    "network": lambda x: np.sin(x[:, 0] + x[:, 1]) + np.abs(x[:, 2]),
}


@pytest.mark.parametrize("estimator_class", [Regressor, Classifier])
@pytest.mark.parametrize("kind", KINDS)
def test_estimators_pass_scikit_learn_checks(estimator_class, kind):
    iterations = (
        None
        if kind == "fm" and estimator_class is Regressor
        else 12
        if kind in ("fm", "mvm")
        else 4
    )
    check_estimator(estimator_class(kind, n_iter=iterations), on_skip=None)


@pytest.mark.parametrize("kind", KINDS)
def test_fit_recovers_each_family_in_raw_units(kind, tmp_path):
    rng = np.random.default_rng(0)
    z = rng.standard_normal((600, 4))
    X = np.column_stack([z * [1, 1000, 1e-3, 1] + [0, 5000, 1, -3], np.full(600, 0.1)])
    y = 50 * TRUTHS[kind](z) + 1000
    y += 0.05 * y.std() * rng.standard_normal(600)
    views = [[0, 1], [2, 3, 4]]
    machine = Regressor(kind, views=views, units=8).fit(X[:300], y[:300])
    assert machine.score(X[300:], y[300:]) > 0.97
    predicted = machine.predict(X)
    np.testing.assert_allclose(pc.load_model(machine)(X)[:, 0], predicted, rtol=1e-9)
    np.testing.assert_allclose(machine.predict(X + np.eye(5)[4]), predicted, rtol=1e-12)
    if kind not in ("perceptron", "network"):
        _, _, psi, kappa = machine.factors()
        np.testing.assert_allclose((kappa(X) @ psi())[:, 0], predicted, rtol=1e-8)
    machine.save(tmp_path / "m.npz")
    loaded = pc.load(tmp_path / "m.npz")
    assert loaded.get_params() == machine.get_params()
    np.testing.assert_allclose(loaded.predict(X), predicted, rtol=1e-13)


def test_taylor_and_approximate_accept_machines():
    X = np.random.default_rng(0).standard_normal((200, 3))
    machine = Regressor(degree=3, rank=2, n_iter=30).fit(X, X.prod(axis=1))
    p = pc.taylor(machine, at=[0.5, 0, -1], order=3)
    np.testing.assert_allclose(p(X)[:, 0], machine.predict(X), atol=1e-9)
    assert p.coefficient((1, 1, 1))[0] == pytest.approx(1, abs=0.02)
    classifier = Classifier("linear").fit(X, X[:, 0] + X[::-1, 0] > 0)
    q = pc.approximate(classifier, pc.Box([-0.3] * 3, [0.3] * 3), order=3)
    inside = X.clip(-0.3, 0.3)
    assert (abs(q(inside) - classifier.predict_proba(inside)) <= q.error_bound).all()


@pytest.mark.parametrize("kind", ["linear", "polynomial", "fm", "mvm"])
def test_fit_is_equal_on_dense_and_sparse_rows(kind):
    rng = np.random.default_rng(0)
    X = rng.integers(1, 3, (150, 6)) * (rng.random((150, 6)) < [0.9, 0.5, 0.1, 0.1, 0.1, 0])
    y = X[:, 0] * X[:, 2] + rng.standard_normal(150)
    dense, packed = (Regressor(kind, n_iter=6).fit(rows, y) for rows in (X, sparse.coo_matrix(X)))
    np.testing.assert_allclose(packed.predict(sparse.csc_array(X)), dense.predict(X), atol=1e-6)


def test_fit_omits_powers_of_binary_features():
    X = np.array(list(product((0, 1), (0, 1), (-1, 0, 1))), float)
    members = Regressor("polynomial").fit(X, X.sum(axis=1)).form_.members().tolist()
    assert members[4:] == [[0, 1], [0, 2], [1, 2], [2, 2]]


def test_fit_depends_only_on_random_state():
    X = np.random.default_rng(0).standard_normal((30, 3))
    a, b, c = (Regressor(n_iter=5, random_state=s).fit(X, X[:, 0]).predict(X) for s in (1, 1, 2))
    assert (a == b).all() and (a != c).any()


def test_fit_reaches_noise_level_on_ratings():
    rng = np.random.default_rng(0)
    users, items = rng.integers(100, size=(2, 11_000))
    left, right = rng.standard_normal((2, 100, 3))
    y = (left[users] * right[items]).sum(axis=1) + 0.3 * rng.standard_normal(11_000)
    X = np.column_stack([users, items])
    machine = Regressor(rank=4, n_iter=40, categorical=[0, 1]).fit(X[:10_000], y[:10_000])
    assert np.std(machine.predict(X[10_000:]) - y[10_000:]) < 0.33


@pytest.mark.parametrize("kind", ["polynomial", "fm", "network"])
@pytest.mark.parametrize("n_classes", [2, 3])
def test_predict_proba_matches_true_probabilities(kind, n_classes):
    rng = np.random.default_rng(0)
    X = rng.integers(2, size=(1200, 4)) * 2.0 - 1
    truth = softmax(1.5 * np.stack([X[:, 0] * X[:, 1], X[:, 2], -X[:, 2]], 1)[:, :n_classes], 1)
    y = np.array(["a", "b", "c"])[(rng.random((1200, 1)) > truth.cumsum(axis=1)).sum(axis=1)]
    machine = Classifier(kind, rank=3, units=6, n_iter=60).fit(X, y)
    assert np.abs(machine.predict_proba(X) - truth).mean() < 0.04
    np.testing.assert_allclose(
        pc.multilinear(machine, baseline=-1)(X > 0), machine.predict_proba(X)
    )


@pytest.mark.parametrize(
    "network",
    [
        descent.Network(3, 2, 3, classes=True),
        descent.Network(3, 2, 1, classes=False),
        descent.Network(3, 0, 1, classes=True),
        descent.Network(3, 0, 1, classes=False, squash=True),
    ],
)
def test_compute_loss_gradient_matches_finite_differences(network):
    rng = np.random.default_rng(0)
    target = np.eye(3)[rng.integers(3, size=9), : network.n_outputs]
    batches = network.split_batches(rng.standard_normal((9, 3)), target)
    flat = rng.standard_normal(network.initialize_parameters(3, rng).size)
    slopes = [
        (
            network.compute_loss(flat + h, batches, 0.3)[0]
            - network.compute_loss(flat - h, batches, 0.3)[0]
        )
        / 2e-6
        for h in 1e-6 * np.eye(len(flat))
    ]
    np.testing.assert_allclose(network.compute_loss(flat, batches, 0.3)[1], slopes, atol=1e-6)


def test_fit_predicts_protein_fluorescence(shared):
    table = np.loadtxt(shared / "data/poelwijk_fluorescence.csv", delimiter=",", skiprows=1)
    table = table[np.random.default_rng(0).permutation(8192)]
    train, test = ((part[:, :13], part[:, -1]) for part in np.split(table, [1000]))
    assert Regressor().fit(*train).score(*test) > 0.85
    assert Regressor("auto").fit(*train).score(*test) > 0.949


def test_predict_matches_text_columns_by_name(tmp_path):
    X = pd.DataFrame(
        product("ny", ["red", "green", "?"], [0.5, 2, 3]), columns=["on", "hue", "size"]
    )
    y = pd.Series((X.on == "y") * X["size"] + (X.hue == "red"), name="price")
    Regressor("polynomial").fit(X, y).save(tmp_path / "m.npz")
    machine = pc.load(tmp_path / "m.npz")
    assert machine.form_.input_names == ("on=y", "hue=?", "hue=green", "hue=red", "size")
    np.testing.assert_allclose(machine.predict(X[["size", "on", "hue"]]), y, atol=1e-4)
    b = pc.multilinear(machine, at=["y", "red", 3], baseline={"size": 1, "on": "n", "hue": "?"})
    np.testing.assert_allclose([b["on", "size"], b["hue"]], [[2], [1]], atol=1e-4)
    with pytest.raises(pc.InputError, match=r"'blue' in row 0.*handle_unknown"):
        machine.predict(X.assign(hue="blue"))
    assert np.isfinite(machine.set_params(handle_unknown="ignore").predict(X.assign(hue="b"))).all()
    with pytest.raises(pc.InputError, match="row 1"):
        machine.fit(X.assign(hue=["red", 2] * 9), y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X: Regressor("tree").fit(X, X[0]), "Choose one of"),
        (lambda X: Regressor(rank=0).fit(X, X[0]), "rank"),
        (lambda X: Regressor(rank=10**6).fit(X, X[0]), "Lower the rank"),
        (lambda X: Regressor("network", units=10**9).fit(X, X[0]), "fewer units"),
        (lambda X: Regressor("mvm", views=[[0], [1]]).fit(X, X[0]), "exactly one view"),
        (lambda X: Regressor("polynomial").fit(np.tile(X, 2000), X[0]), '"fm"'),
        (lambda X: Regressor().fit(X, X[0] * np.nan), "Fill in"),
        (lambda X: Regressor().fit(sparse.csr_array(X * np.nan), X[0]), "Fill in"),
        (lambda X: Regressor().fit(X * 1e200, X[0]), "Rescale"),
        (lambda X: Regressor().fit(X, ["a", "b", "c"]), "classifier"),
        (lambda X: Classifier().fit(X, [1, 1, 1]), "one class"),
        (lambda X: Regressor().predict(X), "not fitted"),
        (lambda X: pc.load_model(Regressor()), "not fitted"),
    ],
)
def test_invalid_arguments_raise_polycast_error(call, message):
    with pytest.raises(pc.PolycastError, match=message):
        call(np.eye(3))


@pytest.mark.parametrize("kind", KINDS)
def test_load_rejects_or_opens_damaged_machine(kind, tmp_path):
    X = {"a": np.array(list("pqrpqrpq")), "b": np.arange(8.0)}
    machine = Classifier(kind, n_iter=2).fit(X, X["b"] % 3)
    fields, path = machine.to_fields(), tmp_path / "m.npz"
    for key, value in fields.items():
        changes = [None, "text", -1, [], [[1, "a"], 2], {}, np.zeros((2, 0))]
        if isinstance(value, np.ndarray | list):
            changes += [value[1:], value + value]
        for change in changes:
            write_archive(path, "classifier", fields | {key: change})
            with suppress(pc.PolycastError):
                loaded = pc.load(path)
                assert loaded.predict_proba(X).shape == (8, len(loaded.classes_))


@pytest.mark.parametrize("kind", KINDS)
def test_predict_ignores_constant_column(kind):
    x = np.random.default_rng(0).normal(size=(60, 4)) * [1, 1, 1, 0]
    machine = Regressor(kind, n_iter=5).fit(x, x[:, 0] * x[:, 2] + x[:, 1])
    np.testing.assert_allclose(machine.predict(x + np.eye(4)[3]), machine.predict(x), atol=1e-12)


def test_fit_rejects_values_outside_float64():
    x = np.arange(8.0)[:, None]
    for rows, y in ((x * 1e-170, x[:, 0]), (x, x[:, 0] * 1e-170)):
        with pytest.raises(pc.InputError, match="underflow"):
            Regressor("linear").fit(rows, y)
    with pytest.raises(pc.InputError, match="one float"):
        Regressor("linear", categorical=["id"]).fit({"id": 2**60 + np.arange(8)}, x[:, 0])


def test_fit_encodes_numeric_pandas_categorical():
    frame = pd.DataFrame({"shop": pd.Categorical([1, 2, 3] * 10)})
    machine = Regressor("linear").fit(frame, [0.0, 5.0, 0.0] * 10)
    np.testing.assert_allclose(machine.predict(frame[:3]), [0, 5, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("function", "degree"),
    [
        (lambda X: X[:, 0] ** 2, 2),
        (lambda X: X[:, 0] ** 2 - 3 * X[:, 1] ** 2 + X[:, 0] * X[:, 2], 2),
        (lambda X: X[:, 1] ** 3, 3),
    ],
)
@pytest.mark.parametrize("density", [1.0, 0.15])
def test_factorization_machine_learns_powers_of_numeric_columns(function, degree, density):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (900, 3)) * (rng.random((900, 3)) < density)
    machine = Regressor(degree=degree, n_iter=60).fit(100 * X[:700], function(X[:700]))
    assert machine.score(100 * X[700:], function(X[700:])) > 0.99
    polynomial = machine.to_polynomial()
    np.testing.assert_allclose(polynomial(100 * X)[:, 0], machine.predict(100 * X), atol=1e-9)


def test_classifier_learns_circle():
    X = np.random.default_rng(0).normal(size=(500, 2))
    inside = (X**2).sum(axis=1) < 1.4
    assert Classifier(n_iter=100).fit(X[:400], inside[:400]).score(X[400:], inside[400:]) > 0.93


def test_fit_takes_missing_cells(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=200), "b": rng.normal(size=200)})
    X["c"] = rng.choice(np.array(["u", "v", "w", None]), 200)
    X.loc[::4, "a"] = np.nan
    y = X.a.fillna(5) + X.b + 3 * X.c.isna()
    Regressor("linear").fit(X, y).save(tmp_path / "m.npz")
    machine = pc.load(tmp_path / "m.npz")
    np.testing.assert_allclose(machine.predict(X.convert_dtypes()), y, atol=1e-4)
    np.testing.assert_allclose(machine.predict(X.assign(b=np.nan)), y - X.b + X.b.mean(), atol=1e-4)
    masked = np.ma.masked_invalid(X[["a", "b"]].to_numpy())
    masked.data[masked.mask] = 1e6
    expected = X.a.fillna(5) + X.b
    np.testing.assert_allclose(
        Regressor("linear").fit(masked, expected).predict(masked), expected, atol=1e-4
    )
    for row in (X.iloc[0], X.iloc[1], dict(X.iloc[2])):
        p = pc.taylor(machine, at=row, order=1, wrt=["b"])
        np.testing.assert_allclose(p.coefficients[:, 0], [machine.predict(row)[0], 1], atol=1e-4)


@pytest.mark.parametrize("kind", ["fm", "mvm"])
def test_predict_interval_has_its_coverage(kind, tmp_path):
    rng, coverages = np.random.default_rng(0), []
    for _ in range(10):  # the coverage of one training set varies with its noise
        X = rng.normal(size=(1000, 4))
        y = 100 + 10 * (X[:, 0] * X[:, 3] + X[:, 1] + 0.5 * rng.normal(size=1000))
        Regressor(kind, n_iter=60).fit(X[:300], y[:300]).save(tmp_path / "m.npz")
        machine = pc.load(tmp_path / "m.npz")
        lower, upper = machine.predict_interval(X[300:], 0.8).T
        coverages.append(np.mean((lower < y[300:]) & (y[300:] < upper)))
    assert np.mean(coverages) == pytest.approx(0.8, abs=0.025)
    np.testing.assert_allclose((lower + upper) / 2, machine.predict(X[300:]))
    assert np.ptp(machine.predict_interval(10 + X[:1])) > 2 * np.ptp(
        machine.predict_interval(X[:1])
    )
    with pytest.raises(pc.InputError, match="posterior"):
        Regressor("linear").fit(X, y).predict_interval(X)


def test_multilinear_treats_categorical_column_as_one_feature():
    X = pd.DataFrame(product("abcd", (0, 1)), columns=["c", "x"]).loc[np.arange(80) % 8]
    machine = Regressor(n_iter=90).fit(X, X.c.map({"a": 0, "b": 3, "c": 1, "d": 7}) + 2 * X.x)
    with pytest.raises(pc.InputError, match="One column is one feature"):
        pc.multilinear(machine)
    b = pc.multilinear(machine, at={"c": "d", "x": 1}, baseline={"c": "b", "x": 0})
    np.testing.assert_allclose(b.coefficients[:, 0], [3, 4, 2, 0], atol=0.05)


def test_predict_matches_numeric_frame_by_name():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["angle", "rate"])
    machine = Regressor("linear").fit(X, X.angle)
    renamed = X[["rate", "angle"]].set_axis(["Rate (rad/s)", " ANGLE"], axis=1)
    np.testing.assert_allclose(machine.predict(renamed), machine.predict(X))
    with pytest.raises(pc.InputError, match="do not match"):
        machine.predict(X.set_axis(["p", "q"], axis=1))


def test_export_writes_machine_with_its_data_box():
    X = np.random.default_rng(0).uniform(100, 200, (60, 2))
    machine = Regressor("polynomial").fit(X, X.prod(axis=1))
    assert machine.to_polynomial().box == pc.Box(X.min(axis=0), X.max(axis=0))
    assert machine.export("c") == machine.to_polynomial().export("c")
    with pytest.raises(pc.InputError, match="not a polynomial"):
        Regressor("network", n_iter=2).fit(X, X[:, 0]).export("c")
