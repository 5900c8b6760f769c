"""The public models, and `polycast inspect` on them."""

import json

import numpy as np
import onnx
import pytest
from command import get_error_message, run_command
from onnx.reference import ReferenceEvaluator
from onnx_models import make_model, node, run_runtime

import polycast as pc
from polycast.graph.maps import Dense

NAMES = """acasxu_1_1 airplane_relu_keras2onnx attitude_sigmoid_torch calcite_tanh_idaes
docking_tanh_tf2onnx go1_swish_tf2onnx godot_flyby_tanh guitar_lstm_torch mnist_attention_tf2onnx
mnist_cnn_cntk mnist_leakyrelu_torch pinn_burgers_tanh pose_gru_torch quad_sigmoid_torch
taxinet_relu_tf2onnx tora_relu_matlab unity_3dball_swish"""
OPTIONS = {
    "pose_gru_torch": {"example": np.zeros((1, 10, 34))},
    "unity_3dball_swish": {"outputs": "deterministic_continuous_actions"},
}


@pytest.mark.parametrize("name", NAMES.split())
def test_load_model_matches_onnxruntime(shared, name):
    path = shared / "models" / f"{name}.onnx"
    manifest = json.loads((shared / "models" / "manifest.json").read_text())
    entry = next(entry for entry in manifest if entry["file"] == path.name)
    model = pc.load_model(path, **OPTIONS.get(name, {}))
    box = entry.get("box_lo", -1), entry.get("box_hi", 1)
    points = np.random.default_rng(0).uniform(*box, (8, model.n_inputs)).astype("f4")
    cuts = np.cumsum([np.prod(port.shape) for port in model.inputs])[:-1]

    def runtime(point):
        parts = zip(model.inputs, np.split(point, cuts), strict=True)
        feeds = {port.name: part.reshape(port.shape) for port, part in parts}
        return run_runtime(path, feeds, [port.name for port in model.outputs])

    expected = np.array([runtime(point) for point in points])
    assert np.abs(model(points) - expected).max() < 5e-5 * np.abs(expected).max()  # float32


def test_load_model_reads_model_that_onnxruntime_rejects(shared):
    path = shared / "models" / "acc_relu_matlab_opset6.onnx"
    proto, point = onnx.load(path), np.array([30, 1.4, 30.1, 90, 2])
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in proto.graph.initializer}
    x = point - weights[proto.graph.node[0].input[1]].ravel()
    for layer in proto.graph.node[1:]:
        if layer.op_type == "Gemm":
            x = weights[layer.input[1]] @ x + weights[layer.input[2]]
        else:
            x = np.maximum(x, 0)
    assert np.allclose(pc.load_model(path)(point), x, rtol=1e-13)


@pytest.mark.parametrize("name", ["calcite_tanh_idaes", "quad_sigmoid_torch"])
def test_load_model_computes_in_float64(shared, name):
    proto = onnx.load(shared / "models" / f"{name}.onnx")
    model = pc.load_model(proto)
    for t in proto.graph.initializer:
        t.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(t).astype("f8"), t.name))
    x = np.random.default_rng(0).random((5, 12))
    (expected,) = ReferenceEvaluator(proto).run(None, {model.inputs[0].name: x})
    assert np.allclose(model(x), expected, rtol=1e-11, atol=1e-13)


def test_load_model_suggests_deterministic_output(shared):
    with pytest.raises(pc.UnsupportedError, match=r"RandomNormalLike.*outputs=\['deterministic_c"):
        pc.load_model(shared / "models" / "unity_3dball_swish.onnx")


def test_load_model_keeps_convolution_matrices_small(shared):
    graph = pc.load_model(shared / "models" / "mnist_cnn_cntk.onnx").graph
    maps = [m for n in graph.nodes for _, m in getattr(n, "terms", ()) if isinstance(m, Dense)]
    assert [m.weights.shape for m in maps] == [(25, 8), (200, 16), (256, 10)]


def test_load_model_steps_match_stacked_gru_sequence(shared):
    path = shared / "models" / "pose_gru_torch.onnx"
    sequence = np.random.default_rng(0).normal(size=(1, 7, 34))
    step = pc.load_model(path, step=True)
    state = step.initial_state
    for x in sequence[0]:
        state, y = np.split(step(np.concatenate([state, x])), [step.n_states])
    assert np.allclose(y, pc.load_model(path, example=sequence)(sequence), rtol=1e-11, atol=0)


def test_load_model_matches_onnx_version_of_nnet(shared):
    raw = pc.load_model(shared / "models" / "acasxu_sisl.nnet")
    scaled = pc.load_model(shared / "models" / "acasxu_1_1.onnx")
    means, ranges = [19791.091, 0, 0, 650, 600], [60261, 6.28318530718, 6.28318530718, 1100, 1200]
    x = np.random.default_rng(0).uniform([0, -3, -3, 100, 0], [6e4, 3, 3, 1200, 1200], (20, 5))
    assert np.allclose(raw(x), scaled((x - means) / ranges) * 373.94992 + 7.5188840201, atol=1e-2)


def test_inspect_describes_model(shared):
    facts = run_command("inspect", shared / "models" / "quad_sigmoid_torch.onnx", "--json").json
    assert facts["inputs"] == [{"name": "x", "shape": [1, 12]}]
    assert (facts["layers"], facts["smoothness"]) == ({"Gemm": 4, "Sigmoid": 3}, "smooth")
    assert [job["terms"] for job in facts["jobs"][:4]] == [13, 91, 455, 1820]

    mnist = shared / "models" / "mnist_cnn_cntk.onnx"
    assert (
        "piecewise linear" in (text := run_command("inspect", mnist).out)
        and "past the limits" in text
    )
    assert "past the limits" not in run_command("inspect", mnist, "--wrt", "0,1,2").out

    unity = shared / "models" / "unity_3dball_swish.onnx"
    assert "RandomNormalLike (random)" in run_command("inspect", unity).out
    selected = run_command("inspect", unity, "--output-name", "deterministic_continuous_actions")
    assert "Unsupported: nothing" in selected.out and "piecewise smooth" in selected.out
    assert (
        "--shape 1,10,34" in run_command("inspect", shared / "models" / "pose_gru_torch.onnx").out
    )


def test_inspect_escapes_names_and_rejects_corrupted_file(tmp_path):
    data = make_model([node("Log", ["\x1b[2J"], ["y"])], {"\x1b[2J": [2]}).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data)
    text = run_command("inspect", tmp_path / "m.onnx").out
    assert "\x1b" not in text and "singular at some arguments: log" in text
    (tmp_path / "m.onnx").write_bytes(data[:30])
    assert "cut short" in get_error_message("inspect", tmp_path / "m.onnx")
