"""scikit-learn estimators against their own predictions, and derivatives of those."""
# ruff: noqa: E501

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import decomposition, linear_model, preprocessing, svm
from sklearn.base import clone, is_classifier
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestRegressor, VotingClassifier, VotingRegressor
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.impute import SimpleImputer
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import StandardScaler
from sklearn.random_projection import SparseRandomProjection
from sklearn.svm import LinearSVC

import polycast as pc

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(40, 3)), RNG.normal(size=(6, 3)) * 1.5
Y = np.exp(np.sin(X[:, 0]) + 0.3 * X[:, 1] * X[:, 2])
LABELS = {2: np.where(Y > 1, "high", "low"), 3: np.digitize(Y, [0.7, 1.4])}
SMALL = {"hidden_layer_sizes": (5, 4), "max_iter": 5, "random_state": 0}


def process(kernel, **options):
    return GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None, **options)


def make_ridge_pipeline(*steps):
    return make_pipeline(*steps, linear_model.Ridge())


REGRESSORS = [
    *(MLPRegressor(activation=name, **SMALL) for name in ("tanh", "logistic", "relu", "identity")),
    linear_model.LinearRegression(fit_intercept=False), linear_model.Lasso(0.01),
    linear_model.BayesianRidge(), linear_model.HuberRegressor(), linear_model.PoissonRegressor(),
    linear_model.SGDRegressor(random_state=0), linear_model.TweedieRegressor(power=0),
    linear_model.RANSACRegressor(random_state=0), PLSRegression(), svm.LinearSVR(random_state=0),
    *(KernelRidge(kernel=k) for k in ("linear", "poly", "rbf", "sigmoid", "laplacian", "cosine")),
    *(svm.SVR(kernel=k, coef0=0.3, degree=2) for k in ("linear", "poly", "rbf", "sigmoid")),
    svm.NuSVR(gamma="auto"), svm.SVR(epsilon=100), process(None, normalize_y=True),
    process(2.0 * kernels.RBF([1, 2, 3]) + kernels.WhiteKernel(0.1) + 0.5),
    *(process(kernels.Matern(1.3, nu=nu)) for nu in (0.5, 1.5, 2.5, np.inf)),
    process(kernels.RationalQuadratic(0.8, 1.7) * kernels.DotProduct(0.5) ** 2),
    process(kernels.ExpSineSquared(3, 200) + kernels.PairwiseKernel(0.3, metric="rbf")),
    make_ridge_pipeline(preprocessing.StandardScaler(with_mean=False), decomposition.PCA(2, whiten=True)),
    make_ridge_pipeline(preprocessing.RobustScaler(), preprocessing.PolynomialFeatures(3), "passthrough"),
    make_ridge_pipeline(preprocessing.MinMaxScaler((-1, 2), clip=True), preprocessing.Normalizer()),
    make_ridge_pipeline(preprocessing.MaxAbsScaler(), decomposition.TruncatedSVD(2)),
    make_ridge_pipeline(preprocessing.PolynomialFeatures((2, 3), interaction_only=True)),
    make_ridge_pipeline(SimpleImputer(), preprocessing.PowerTransformer(), SelectKBest(f_regression, k=2)),
    make_ridge_pipeline(preprocessing.FunctionTransformer(np.exp), preprocessing.PowerTransformer("box-cox")),
    make_ridge_pipeline(decomposition.FastICA(random_state=0), Nystroem(n_components=9, random_state=0)),
    make_ridge_pipeline(SparseRandomProjection(2, random_state=0), RBFSampler(random_state=0)),
    make_ridge_pipeline(make_union(decomposition.IncrementalPCA(1), preprocessing.Normalizer("max"))),
    make_ridge_pipeline(make_column_transformer(
        (preprocessing.StandardScaler(), [2]), ("drop", [0]), remainder="passthrough")),
    TransformedTargetRegressor(svm.SVR(), func=np.log, inverse_func=np.exp),
    TransformedTargetRegressor(svm.SVR(), transformer=make_pipeline(
        preprocessing.MinMaxScaler(), preprocessing.StandardScaler())),
    VotingRegressor([("a", svm.SVR()), ("b", "drop"), ("c", KernelRidge())], weights=[1, 2, 3]),
    GridSearchCV(svm.SVR(), {"C": [1, 2]}, cv=2),
]  # fmt: skip


def assert_matches(estimator, method="predict", points=NEW, tolerance=1e-9):
    expected = getattr(estimator, method)(points).reshape(len(points), -1)
    model = pc.load_model(estimator)
    np.testing.assert_allclose(model(points), expected, rtol=tolerance, atol=tolerance / 100)
    return model


@pytest.mark.parametrize("estimator", REGRESSORS, ids=lambda e: type(e).__name__)
def test_load_model_matches_regressor(estimator):
    assert_matches(clone(estimator).fit(X, Y))


@pytest.mark.parametrize(
    "estimator",
    [
        MLPRegressor(**SMALL), linear_model.Ridge(), KernelRidge(kernel="rbf"), PLSRegression(),
        process(None, normalize_y=True), MultiOutputRegressor(svm.SVR()),
    ],
)  # fmt: skip
def test_load_model_matches_multi_target_regressor(estimator):
    assert_matches(estimator.fit(X, np.column_stack([Y, 9 - Y * Y])))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "estimator",
    [
        MLPClassifier(activation="tanh", **SMALL), linear_model.LogisticRegression(),
        linear_model.SGDClassifier("log_loss", alpha=0.1), LinearDiscriminantAnalysis(),
        VotingClassifier([("a", MLPClassifier(**SMALL)), ("b", LinearDiscriminantAnalysis())],
                         voting="soft"),
        make_pipeline(preprocessing.StandardScaler(), svm.LinearSVC()),
        linear_model.RidgeClassifier(),
    ],
)  # fmt: skip
def test_load_model_matches_classifier(estimator, classes):
    estimator = clone(estimator).fit(X, LABELS[classes])
    if hasattr(estimator, "predict_proba"):
        names = assert_matches(estimator, "predict_proba").output_names
        assert names == {2: ("p_high", "p_low"), 3: ("p_0", "p_1", "p_2")}[classes]
    else:
        assert assert_matches(estimator, "decision_function").output_names[0].startswith("score")


def test_load_model_matches_sparse_and_float32_fits():
    assert_matches(svm.SVC().fit(X, LABELS[2]), "decision_function")
    assert_matches(MLPClassifier(**SMALL).fit(X, X > 0), "predict_proba")
    assert_matches(svm.SVR().fit(scipy.sparse.csr_matrix(X), Y))
    assert_matches(decomposition.PCA(2).fit(X), "transform")
    periodic = process(kernels.ExpSineSquared()).fit(X[:, :1], Y)
    assert_matches(periodic, points=NEW[:, :1])
    assert pc.taylor(periodic, at=X[0, :1], order=3).order == 3  # smooth at a training point
    single = make_ridge_pipeline(decomposition.PCA(whiten=True)).fit(
        np.float32(X + 30), np.float32(Y)
    )
    assert_matches(single, points=NEW + 30, tolerance=1e-3)


@pytest.mark.parametrize(
    "final",
    [
        MLPRegressor(activation="tanh", **SMALL),
        MLPClassifier(activation="tanh", **SMALL),
        svm.SVR(),
    ],
)
def test_taylor_expands_pipeline_in_raw_units(final):
    scales = np.array([1, 1000, 0.01])
    table = pd.DataFrame(X * scales + [0, 5000, 0], columns=["length", "load", "gap"])
    pipeline = make_pipeline(preprocessing.StandardScaler(), decomposition.PCA(), final)
    pipeline.fit(table, LABELS[3] if is_classifier(final) else Y)
    predict = getattr(pipeline, "predict_proba", pipeline.predict)
    p = pc.taylor(pipeline, at=table.iloc[0].to_numpy(), order=3)
    assert p.input_names == ("length", "load", "gap")
    # scikit-learn has no autodiff: fit its predictions along a line, and compare each degree.
    line = np.cos(np.linspace(0, np.pi, 25)) / 4
    for direction in RNG.normal(size=(3, 3)) * scales:
        points = pd.DataFrame(p.center + np.outer(line, direction), columns=table.columns)
        fitted = np.polynomial.polynomial.polyfit(line, predict(points).reshape(25, -1), 14)
        terms = p.coefficients * np.prod(direction**p.exponents, axis=1)[:, None]
        by_degree = [terms[p.exponents.sum(axis=1) == k].sum(axis=0) for k in range(4)]
        np.testing.assert_allclose(by_degree, fitted[:4], atol=1e-7)


def test_taylor_is_exact_at_rbf_center():
    ridge = KernelRidge(kernel="rbf", gamma=2.0).fit([[1.0]], [2.0])  # its weight is 2 / (1 + 1)
    p = pc.taylor(ridge, at=[1.0], order=4)
    np.testing.assert_allclose(p.coefficients[:, 0], [1, 0, -2, 0, 2], rtol=1e-15)
    with pytest.raises(pc.SingularityError, match="GaussianProcessRegressor"):
        pc.taylor(process(kernels.Matern()).fit(X, Y), at=X[0], order=3)  # it is only C²


class Shifted(linear_model.Ridge):
    def predict(self, X):
        return super().predict(X) + 1e-4


@pytest.mark.parametrize(
    ("estimator", "target", "message"),
    [
        (make_pipeline(preprocessing.Binarizer(), RandomForestRegressor(2)), Y,
         "Binarizer.transform, RandomForestRegressor.predict"),
        (Shifted(), Y, "overrides the method"),
        (KernelRidge(kernel=lambda a, b: a @ b), Y, "kernel"),
        (process(kernels.Matern(nu=3.0)), Y, "nu=3"),
        (svm.SVC(), LABELS[3], "votes"),
        (linear_model.Ridge(), None, "fit"),
    ],
)  # fmt: skip
def test_load_model_rejects_unsupported_source(estimator, target, message):
    with pytest.raises(pc.ModelError, match=message):
        pc.load_model(estimator if target is None else estimator.fit(X, target))


class ClippedRidge(Ridge):
    def predict(self, X):
        return np.maximum(super().predict(X), -50)


class ClippedDecision(Ridge):
    def _decision_function(self, X):
        return np.maximum(super()._decision_function(X), -50)


class ClippedScaler(StandardScaler):
    def transform(self, X, copy=None):
        return np.minimum(super().transform(X), 50)


class LoggedRidge(Ridge):
    def fit(self, X, y):
        self.n_rows_ = len(X)
        return super().fit(X, y)


def test_load_model_rejects_overridden_prediction():
    rows = np.random.default_rng(0).normal(size=(10, 2))
    patched = Ridge()
    patched.predict = lambda X: np.maximum(Ridge.predict(patched, X), -50)
    pipeline = make_pipeline(ClippedScaler(), Ridge())
    for estimator in (ClippedRidge(), ClippedDecision(), patched, pipeline):
        with pytest.raises(pc.UnsupportedError, match="overrides the method"):
            pc.load_model(estimator.fit(rows, rows[:, 0]))
    logged = LoggedRidge().fit(rows, rows[:, 0])
    np.testing.assert_allclose(pc.load_model(logged)(rows)[:, 0], logged.predict(rows))


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("method", ["sigmoid", "isotonic", "temperature"])
@pytest.mark.filterwarnings("ignore")
def test_load_model_matches_calibrated_classifier(method, n_classes):
    rows = np.random.default_rng(0).normal(size=(60, 3))
    labels = (rows + np.sin(9 * rows))[:, :n_classes].argmax(axis=1)
    frozen = FrozenEstimator(MLPClassifier((3,), max_iter=5, random_state=0).fit(rows, labels))
    for estimator in (LinearSVC(), frozen):
        classifier = CalibratedClassifierCV(estimator, method=method, cv=2).fit(rows, labels)
        expected = classifier.predict_proba(rows * 1.1)
        np.testing.assert_allclose(pc.load_model(classifier)(rows * 1.1), expected, atol=1e-9)
