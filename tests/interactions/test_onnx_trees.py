"""ONNX's tree operators, against onnxruntime."""

from itertools import product

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import polycast as pc

X = np.round(np.random.default_rng(0).normal(size=(200, 3)), 1).astype(np.float32)
TARGET = X[:, 0] * X[:, 1] + X[:, 2]
MASKS = np.array(list(product((False, True), repeat=3)))


def assert_matches_runtime(model, rows, **options):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    batch = pc.multilinear(model, at=rows[1:], baseline=rows[0], **options)
    for row, b in zip(rows[1:], batch, strict=True):
        expected = session.run(None, {"X": np.where(MASKS, row, rows[0])})[-1]
        if isinstance(expected, list):
            expected = [list(scores.values()) for scores in expected]
        np.testing.assert_allclose(b(MASKS), expected, atol=1e-5)


def build_model(operator, version, **attributes):
    node = helper.make_node(operator, ["X"], ["Y"], domain="ai.onnx.ml", n_targets=1, **attributes)
    ports = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [None, k])
        for n, k in (("X", 3), ("Y", 1))
    ]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", version)]
    graph = helper.make_graph([node], "trees", ports[:1], ports[1:])
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (
            make_pipeline(StandardScaler(), ensemble.GradientBoostingRegressor(n_estimators=4)),
            TARGET,
        ),
        (ensemble.RandomForestClassifier(3, max_depth=4), TARGET > 0),
        (ensemble.GradientBoostingClassifier(n_estimators=4), TARGET > 0),
        (ensemble.GradientBoostingClassifier(n_estimators=2), np.digitize(TARGET, [-1, 1])),
    ],
)
def test_multilinear_matches_converted_estimator(estimator, target):
    is_classifier = target.dtype.kind != "f"
    model = to_onnx(estimator.fit(X, target.astype(int) if is_classifier else target), X[:1])
    assert_matches_runtime(model, X[:6], scale="probability" if is_classifier else None)


@pytest.mark.parametrize("mode", ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"])
def test_multilinear_matches_each_comparison(mode):
    model = build_model(
        "TreeEnsembleRegressor", 3, nodes_treeids=[0] * 5, nodes_nodeids=[0, 1, 2, 3, 4],
        nodes_featureids=[0, 0, 2, 0, 0], nodes_values=[0.1, 0, 0.1, 0, 0],
        nodes_modes=[f"BRANCH_{mode}", "LEAF", f"BRANCH_{mode}", "LEAF", "LEAF"],
        nodes_truenodeids=[1, 0, 3, 0, 0], nodes_falsenodeids=[2, 0, 4, 0, 0],
        nodes_missing_value_tracks_true=[1, 0, int(mode == "NEQ"), 0, 0], base_values=[7.0],
        target_treeids=[0] * 3, target_nodeids=[1, 3, 4], target_ids=[0] * 3,
        target_weights=[1.0, 2.0, 4.0],
    )  # fmt: skip
    rows = np.array([[0.1, 0, 0], [0, 0, 0.1], [1, 0, 1], [np.nan, 0, np.nan]], np.float32)
    assert_matches_runtime(model, rows)


def test_multilinear_matches_set_membership_and_rejects_damage(tmp_path):
    def make_tensor(values, dtype=np.float32):
        return numpy_helper.from_array(np.array(values, dtype))

    attributes = {
        "tree_roots": [0], "nodes_featureids": [1, 0], "nodes_splits": make_tensor([0.5, 0]),
        "nodes_modes": make_tensor([0, 6], np.uint8), "nodes_truenodeids": [1, 0],
        "nodes_trueleafs": [0, 1], "nodes_falsenodeids": [2, 1], "nodes_falseleafs": [1, 1],
        "membership_values": make_tensor([1.5, 3, np.nan]), "leaf_targetids": [0] * 3,
        "leaf_weights": make_tensor([1, 2, 4]),
    }  # fmt: skip
    model = build_model("TreeEnsemble", 5, **attributes)
    assert_matches_runtime(model, np.array([[2, 0, 0], [1.5, 1, 0], [3, 0.5, 0]], np.float32))
    cyclic = build_model("TreeEnsemble", 5, **attributes | {"nodes_truenodeids": [0, 0]})
    for content in (cyclic.SerializeToString(), model.SerializeToString()[:-3]):
        (tmp_path / "m.onnx").write_bytes(content)
        with pytest.raises(pc.ModelError, match="damaged"):
            pc.multilinear(tmp_path / "m.onnx", at=1, baseline=0)
