"""Tree ensembles, against their own libraries' predictions on every mixture of rows."""

import json
from itertools import product

import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import ensemble, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import polycast as pc
from polycast.importers.trees import lightgbm as lightgbm_reader

RNG = np.random.default_rng(0)
NUMBERS = np.round(RNG.normal(size=(300, 5)), 1)
TARGET = NUMBERS[:, 0] * NUMBERS[:, 1] + np.abs(NUMBERS[:, 2]) * (NUMBERS[:, 3] > 0) + NUMBERS[:, 4]
MISSING = np.where(RNG.random(NUMBERS.shape) < 0.15, np.nan, NUMBERS)
CLASSES = np.digitize(TARGET, [-0.5, 1])
FRAME = pd.DataFrame(MISSING[:, :3], columns=["age", "net pay", "size"]).assign(
    town=pd.Categorical(np.array(["é", "b", "c", "d", None])[RNG.integers(5, size=300)]),
    code=pd.Categorical(RNG.choice([5, 7, 9], 300)),
)
FRAME_TARGET = TARGET + 2 * FRAME.town.isin(["é", "d"]) * (1 + (FRAME.code == 7))
MASKS = np.array(list(product((False, True), repeat=5)))


def make_lightgbm(kind=lightgbm.LGBMRegressor, **options):
    options = {"min_child_samples": 4, "min_data_per_group": 5, "n_jobs": 1} | options
    return kind(n_estimators=8, verbose=-1, **options)


def make_xgboost(kind=xgboost.XGBRegressor, **options):
    return kind(n_estimators=8, max_depth=5, n_jobs=1, enable_categorical=True, **options)


def enumerate_game(predict, row, background):
    """The exact polynomial, from the mean prediction on every mixture."""
    present = np.repeat(MASKS, len(background), axis=0)
    if isinstance(background, pd.DataFrame):
        tiled = pd.concat([background] * len(MASKS), ignore_index=True)
        rows = tiled.mask(present, pd.concat([row] * len(tiled), ignore_index=True))
    else:
        rows = np.where(present, row, np.tile(background, (len(MASKS), 1)))
    values = np.asarray(predict(rows), float).reshape(len(MASKS), len(background), -1)
    return pc.multilinear(values.mean(axis=1))


def assert_exact(source, predict, X, atol=1e-5, **options):
    batch = pc.multilinear(source, at=X[:40], baseline=X[40:70], **options)
    shapley, banzhaf, triples = batch.shapley(), batch.banzhaf(), batch.shapley_interactions(3)
    for row in (0, 7, 39):
        expected = enumerate_game(predict, X[row : row + 1], X[40:70])
        for actual, value in [
            (batch[row](MASKS), expected(MASKS)),
            (batch.base_values[row], expected[()]),
            (shapley[row], expected.shapley()),
            (banzhaf[row], expected.banzhaf()),
            (triples[row].coefficients, expected.shapley_interactions(3).coefficients),
        ]:
            np.testing.assert_allclose(actual, value, rtol=0, atol=atol)
    return batch


@pytest.mark.parametrize(
    ("model", "X"),
    [
        (tree.DecisionTreeRegressor(random_state=0), MISSING),
        (ensemble.ExtraTreesRegressor(3, random_state=0), MISSING),
        (ensemble.BaggingRegressor(n_estimators=3, max_features=3, random_state=0), NUMBERS),
        (ensemble.GradientBoostingRegressor(n_estimators=8), NUMBERS),
        (ensemble.HistGradientBoostingRegressor(max_iter=8), MISSING),
        (ensemble.HistGradientBoostingRegressor(max_iter=8), FRAME),
        (ensemble.RandomForestRegressor(3, categorical_features="from_dtype"), FRAME),
        (ensemble.ExtraTreesRegressor(3, categorical_features="from_dtype"), FRAME),
        (make_lightgbm(), FRAME),
        (make_lightgbm(zero_as_missing=True), MISSING),
        (make_lightgbm(use_missing=False), MISSING),
        (make_lightgbm(boosting_type="rf", subsample=0.5, subsample_freq=1), MISSING),
        (make_xgboost(), FRAME),
        (make_xgboost(missing=0.1), NUMBERS),
        (make_xgboost(rate_drop=0.5, num_parallel_tree=2), MISSING),
    ],
    ids=lambda value: type(value).__name__,
)
def test_multilinear_matches_regressor(model, X):
    model.fit(X, FRAME_TARGET)
    assert assert_exact(model, model.predict, X).scale == "prediction"


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(
    ("model", "predict", "scale"),
    [
        (ensemble.RandomForestClassifier(3), lambda m, X: m.predict_proba(X), "probability"),
        (
            ensemble.AdaBoostClassifier(n_estimators=5),
            lambda m, X: m.decision_function(X),
            "margin",
        ),
        (
            ensemble.GradientBoostingClassifier(n_estimators=3),
            lambda m, X: m.decision_function(X),
            "margin",
        ),
        (
            make_lightgbm(lightgbm.LGBMClassifier),
            lambda m, X: m.predict(X, raw_score=True),
            "margin",
        ),
        (
            make_xgboost(xgboost.XGBClassifier),
            lambda m, X: m.predict(X, output_margin=True),
            "margin",
        ),
    ],
)
def test_multilinear_matches_classifier(model, predict, scale, class_count):
    model.fit(NUMBERS, CLASSES.clip(0, class_count - 1))
    batch = assert_exact(model, lambda X: predict(model, X), NUMBERS)
    assert batch.scale == scale
    assert batch.output_names[-1] == ("margin({})" if scale == "margin" else "{}").format(
        class_count - 1
    )
    expected = model.predict_proba(np.where(MASKS, NUMBERS[0], NUMBERS[1]))
    b = pc.multilinear(model, at=NUMBERS[0], baseline=NUMBERS[1])
    assert b.scale == "probability"
    np.testing.assert_allclose(b(MASKS), expected, atol=1e-6)


def test_multilinear_matches_vector_leaves_and_early_stopping():
    targets = np.c_[TARGET, NUMBERS[:, 0] ** 2]
    model = make_xgboost(multi_strategy="multi_output_tree").fit(NUMBERS, targets)
    assert_exact(model, model.predict, NUMBERS)
    model = make_xgboost(early_stopping_rounds=3)
    model.fit(NUMBERS, TARGET, eval_set=[(NUMBERS, TARGET / 2)], verbose=False)
    assert model.best_iteration < model.get_booster().num_boosted_rounds() - 1
    assert_exact(model, model.predict, NUMBERS)


def test_multilinear_explains_log_link_on_either_scale():
    model = make_lightgbm(objective="poisson").fit(NUMBERS, np.abs(TARGET))
    assert assert_exact(model, lambda X: np.log(model.predict(X)), NUMBERS).scale == "margin"
    assert_exact(model, model.predict, NUMBERS, scale="prediction")


@pytest.mark.parametrize("last", [make_xgboost(), ensemble.RandomForestRegressor(3)])
@pytest.mark.parametrize("sparse_threshold", [0.0, 1.0])
def test_multilinear_explains_pipeline_in_original_columns(last, sparse_threshold):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    encoder = make_column_transformer(
        (OneHotEncoder(), ["town", "code"]), remainder=numbers, sparse_threshold=sparse_threshold
    )
    model = make_pipeline(encoder, last).fit(FRAME, FRAME_TARGET)
    assert assert_exact(model, model.predict, FRAME).input_names == tuple(FRAME)


class ClippedForest(ensemble.RandomForestRegressor):
    def predict(self, X):
        return super().predict(X).clip(0)


@pytest.mark.parametrize(
    "model",
    [
        ClippedForest(2),
        make_pipeline(PCA(3), tree.DecisionTreeRegressor()),
        make_lightgbm(linear_tree=True),
    ],
)
def test_multilinear_calls_models_that_are_not_sums_of_trees(model):
    assert_exact(model.fit(NUMBERS, TARGET), model.predict, NUMBERS)
    wide = RNG.normal(size=(60, 40))
    with pytest.raises(pc.UnsupportedError, match="budget="):
        pc.multilinear(model.fit(wide, wide.sum(axis=1)), at=wide[0], baseline=wide[1])


def test_multilinear_rejects_trees_that_differ_from_their_library(monkeypatch):
    wide = RNG.integers(5, size=(200, 40)) * 1.0
    model = make_lightgbm().fit(wide, wide.sum(axis=1))
    build = lightgbm_reader.build_nodes

    def build_with_strict_comparison(*arguments):
        nodes = build(*arguments)
        return nodes._replace(thresholds=np.nextafter(nodes.thresholds, -np.inf))

    monkeypatch.setattr(lightgbm_reader, "build_nodes", build_with_strict_comparison)
    with pytest.raises(pc.UnsupportedError, match="differ from LightGBM's own"):
        pc.multilinear(model, at=wide[0], baseline=wide[1])


def test_sparse_polynomial_has_every_method_of_the_dense_one(tmp_path):
    model = make_lightgbm().fit(FRAME, FRAME_TARGET)
    pc.multilinear(model, at=FRAME.iloc[3], baseline=FRAME[40:70]).save(tmp_path / "b.npz")
    b, dense = pc.load(tmp_path / "b.npz"), enumerate_game(model.predict, FRAME[3:4], FRAME[40:70])
    assert b.background_count == 30 and b.at_cells[3] == FRAME.town[3]
    np.testing.assert_allclose(
        b.variance_by_order(), dense.variance_by_order()[: b.order + 1], atol=1e-12
    )
    np.testing.assert_allclose(
        b.best_approximation(2)[0](MASKS), dense.best_approximation(2)[0](MASKS)
    )
    np.testing.assert_allclose(b.banzhaf_interactions()[0, 3], dense.banzhaf_interactions()[0, 3])
    np.testing.assert_allclose(b.values()[1], b(np.eye(5)[0]))
    assert [d.subset for d in b.drivers(4)] == [d.subset for d in dense.drivers(4)]


def test_multilinear_holds_other_inputs_at_the_background():
    model = make_xgboost().fit(MISSING, TARGET)
    batch = pc.multilinear(model, at=MISSING[:30], baseline=MISSING[40:70], wrt=[3, 0])
    full = enumerate_game(model.predict, MISSING[4], MISSING[40:70])
    expected = full.fix({1: 0, 2: 0, 4: 0}).shapley()[::-1]
    np.testing.assert_allclose(batch.shapley()[4], expected, atol=1e-5)
    np.testing.assert_allclose(batch[4].shapley(), expected, atol=1e-5)


def test_multilinear_takes_wide_deep_forests_by_rows_only():
    X = RNG.normal(size=(1500, 90))
    forest = ensemble.ExtraTreesRegressor(20, max_features=1, random_state=0).fit(X, X.sum(axis=1))
    with pytest.raises(pc.TooLargeError, match=r"limit of 5,000,000.*table of rows"):
        pc.multilinear(forest, at=X[0], baseline=X)
    batch = pc.multilinear(forest, at=X[:1], baseline=X[:50])
    total = batch.shapley().sum() + batch.base_values[0, 0]
    assert total == pytest.approx(forest.predict(X[:1])[0], abs=1e-10)
    low = pc.multilinear(forest, at=X[0], baseline=X[1], max_order=1)
    mixed = np.where(np.eye(90), X[0], X[1])
    np.testing.assert_allclose(low(np.eye(90))[:, 0], forest.predict(mixed), atol=1e-12)


@pytest.mark.parametrize(
    "model", [make_lightgbm(), make_xgboost(), ensemble.HistGradientBoostingRegressor(max_iter=3)]
)
def test_multilinear_takes_default_corners_only_for_binary_training(model):
    with pytest.raises(pc.InputError, match="not trained on zeros and ones"):
        pc.multilinear(model.fit(150 + 10 * NUMBERS, TARGET))
    b = pc.multilinear(model.fit(1.0 * (NUMBERS > 0), TARGET))
    np.testing.assert_allclose(b(MASKS)[:, 0], model.predict(1.0 * MASKS), atol=1e-5)


def test_multilinear_reads_model_files(tmp_path):
    booster = make_lightgbm().fit(FRAME, FRAME_TARGET).booster_
    (tmp_path / "m.txt").write_text(booster.model_to_string(), newline="\r\n")
    assert_exact(tmp_path / "m.txt", booster.predict, FRAME)
    model = make_xgboost(xgboost.XGBClassifier).fit(FRAME, FRAME_TARGET > 1)
    model.save_model(tmp_path / "m.ubj")
    assert_exact(tmp_path / "m.ubj", lambda X: model.predict(X, output_margin=True), FRAME)


def test_multilinear_rejects_damaged_files(tmp_path):
    text = make_lightgbm().fit(NUMBERS, TARGET).booster_.model_to_string()
    document = json.loads(make_xgboost().fit(NUMBERS, TARGET).get_booster().save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["trees"][0]["left_children"][1] = 10**6
    for content in (
        text[: len(text) // 2],
        text.replace("num_leaves=", "num_leaves=9"),
        json.dumps(document),
    ):
        (tmp_path / "model").write_text(content)
        with pytest.raises(pc.ModelError, match="Save the model again"):
            pc.multilinear(tmp_path / "model", at=NUMBERS[0], baseline=NUMBERS[1])


def test_conversions_match_shap_and_shapiq():
    shap = pytest.importorskip("shap")
    model = make_xgboost().fit(NUMBERS, TARGET)
    batch = pc.multilinear(model, at=NUMBERS[:5], baseline=NUMBERS[40:70])
    expected = shap.TreeExplainer(model, NUMBERS[40:70])(NUMBERS[:5])
    np.testing.assert_allclose(batch.to_shap().values, expected.values, atol=1e-5)
    np.testing.assert_allclose(batch[2].to_shap().base_values, expected.base_values[2], atol=1e-5)
    matrices = batch.to_shap(interactions=True).values
    assert 2 * matrices[1, 3, 0] == pytest.approx(batch[1].shapley_interactions()[0, 3][0])
    np.testing.assert_allclose(matrices.sum(axis=2), expected.values, atol=1e-5)
    shapiq, b = pytest.importorskip("shapiq"), batch[0]
    computer = shapiq.ExactComputer(n_players=5, game=lambda masks: b(masks)[:, 0])
    for index in ("k-SII", "SII", "BII"):
        converted, exact = b.to_shapiq(2, index), computer(index, order=2)
        for subset in [(0,), (4,), (0, 1), (2, 3)]:
            assert converted[subset] == pytest.approx(exact[subset], abs=1e-9)
