"""The files that today's converters write, and the remedies that lead to them."""

import os

import joblib
import numpy as np
import pytest
import safetensors.torch
import scipy.io
import torch
from onnx_models import run_runtime
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, PolynomialFeatures, StandardScaler
from sklearn.svm import SVC, SVR
from torch import nn

import polycast as pc

os.environ["KERAS_BACKEND"] = "torch"
import keras

pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
Y = np.sin(X.sum(1))
LABELS = np.array(["low", "mid", "high"])[np.digitize(Y, [-0.4, 0.4])]


@pytest.mark.parametrize(
    ("steps", "target"),
    [
        ([StandardScaler(), MLPClassifier((4,), max_iter=3, random_state=0)], LABELS),
        ([PolynomialFeatures(2), LogisticRegression()], (Y > 0) * 1),
        ([make_column_transformer((StandardScaler(), [2, 0])), LogisticRegression()], LABELS),
        ([SimpleImputer(), Normalizer(), Ridge()], Y),
        ([SimpleImputer(missing_values=0.0), SVR()], Y),
        ([SVR(kernel="poly", coef0=0.5)], Y),
    ],
)
def test_load_model_matches_pipeline_and_its_onnx_export(steps, target):
    skl2onnx = pytest.importorskip("skl2onnx")
    pipeline, points = make_pipeline(*steps).fit(X, target), X[:4] * (X[:4] > -0.2)
    expected = getattr(pipeline, "predict_proba", pipeline.predict)(points).reshape(4, -1)
    live, exported = pc.load_model(pipeline), pc.load_model(skl2onnx.to_onnx(pipeline, X[:1]))
    assert exported.output_names == live.output_names
    for model in (live, exported):
        np.testing.assert_allclose(model(points), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "target"), [("linear", Y > 0), ("linear", LABELS), ("rbf", LABELS)]
)
def test_load_model_matches_runtime_on_svm_classifier(kernel, target):
    skl2onnx = pytest.importorskip("skl2onnx")
    classifier = SVC(kernel=kernel, decision_function_shape="ovo").fit(X, target)
    proto = skl2onnx.to_onnx(classifier, X[:1])
    expected = run_runtime(proto, {"X": X}, [proto.graph.output[1].name])
    np.testing.assert_allclose(pc.load_model(proto)(X).ravel(), expected, atol=1e-5)


def follow_remedy(path, description, **names):
    """Run the lines of Python that the refusal of a file prints, and return their variables."""
    with pytest.raises(pc.ModelError, match=description) as caught:
        pc.load_model(path)
    assert "damaged" not in str(caught.value)
    code = [line.strip() for line in str(caught.value).splitlines() if line.startswith("    ")]
    names |= {"torch": torch, "joblib": joblib, "polycast": pc, "numpy": np, "scipy": scipy}
    exec("\n".join(code), names)
    return names


def save_torchscript(module, path):
    torch.jit._script.script(module).save(path)


@pytest.mark.parametrize(
    ("name", "save", "description"),
    [
        ("whole.pt", torch.save, "pickle"),
        ("weights.pth", lambda module, path: torch.save(module.state_dict(), path), "state dict"),
        ("model.bin", lambda module, path: torch.save(module.state_dict(), path), "weights alone"),
        (
            "m.safetensors",
            lambda m, path: safetensors.torch.save_file(m.state_dict(), path),
            "safetensors file",
        ),
        ("script.pt", save_torchscript, "TorchScript"),
    ],
)
def test_remedy_loads_pytorch_file(tmp_path, monkeypatch, name, save, description):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    trained, module = (nn.Sequential(nn.Linear(3, 4), nn.Dropout(), nn.GELU()) for _ in range(2))
    save(trained, name)
    names = {"module": module, "example": torch.zeros(1, 3), "safetensors": safetensors}
    expected = trained.eval()(torch.tensor(X)).detach()
    for model in (follow_remedy(name, description, **names)["model"], pc.load_model("model.onnx")):
        np.testing.assert_allclose(model(X), expected, atol=1e-4)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("state", torch.zeros(1, 3))

    def forward(self, x):
        self.state.copy_(torch.tanh(self.state + x))
        return self.state * 2


def test_remedy_rejects_torchscript_with_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_torchscript(Memory(), "policy.pt")
    with pytest.raises(pc.UnsupportedError, match="keeps state"):
        follow_remedy("policy.pt", "TorchScript", example=torch.zeros(1, 3))
    assert not (tmp_path / "model.onnx").exists()


def test_remedy_loads_pickle(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    joblib.dump(ridge := Ridge().fit(X, Y), "it's.joblib")
    model = follow_remedy("it's.joblib", "pickle")["model"]
    np.testing.assert_allclose(model(X)[:, 0], ridge.predict(X), 1e-4)


@pytest.mark.parametrize(
    ("name", "save", "description"),
    [
        ("weights.mat", lambda path: scipy.io.savemat(path, {"W": X}), "MATLAB"),
        ("weights.npz", lambda path: np.savez(path, W=X), "NumPy file"),
    ],
)
def test_remedy_loads_arrays(tmp_path, name, save, description):
    save(tmp_path / name)
    names = {"network": lambda weights, x: np.tanh(weights["W"] @ x), "example": np.zeros(3)}
    model = follow_remedy(tmp_path / name, description, **names)["model"]
    np.testing.assert_allclose(model([1, 0, 0]), np.tanh(X[:, 0]), 1e-6)


def test_remedy_loads_keras_weights(tmp_path):
    trained, network = (keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)]) for _ in "ab")
    trained.save_weights(tmp_path / "m.weights.h5")
    model = follow_remedy(tmp_path / "m.weights.h5", "weights alone", network=network)["model"]
    np.testing.assert_allclose(model(X), trained(X).detach(), atol=1e-5)


def test_load_model_reads_hdf5_of_keras_3(tmp_path):
    layers, x = keras.layers, keras.Input((3,))
    inner = keras.Sequential([layers.Dense(4, "hard_sigmoid"), layers.BatchNormalization()])
    sequence = layers.Reshape((2, 2))(inner(x))
    sequence = layers.MultiHeadAttention(1, 2)(sequence, sequence)
    y = layers.Bidirectional(layers.GRU(2))(sequence)
    network = keras.Model(x, layers.Add()([y * 2.0 + y, keras.ops.tanh(y)])[:, 1:])
    network.save(tmp_path / "m.h5")
    np.testing.assert_allclose(pc.load_model(tmp_path / "m.h5")(X), network(X).detach(), atol=1e-5)
