"""Files that are split, damaged or too large."""

import contextlib

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import make_model, node

import polycast as pc


def scaling():
    return make_model([node("Mul", ["x", "w"], ["y"])], {"x": [2]}, weights={"w": [2.0, 3.0]})


def save_with_external_weights(directory, **entries):
    proto = scaling()
    (tensor,) = proto.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    (directory / "m.onnx").write_bytes(proto.SerializeToString())
    return directory / "m.onnx"


def test_load_model_reads_external_weights(tmp_path):
    onnx.save(scaling(), tmp_path / "saved.onnx", save_as_external_data=True, size_threshold=0)
    assert pc.load_model(tmp_path / "saved.onnx")([1, 1]).tolist() == [2, 3]
    (tmp_path / "w").write_bytes(np.array([0, 5, 7, 0], "<f4").tobytes())
    path = save_with_external_weights(tmp_path, location="w", offset=4, length=8)
    assert pc.load_model(path)([1, 1]).tolist() == [5, 7]
    with pytest.raises(pc.ModelError, match="path"):
        pc.load_model(onnx.load(path, load_external_data=False))
    with pytest.raises(pc.ModelError, match="cut short"):
        pc.load_model(save_with_external_weights(tmp_path, location="w", length=2**60))
    with pytest.raises(pc.ModelError, match="missing"):
        pc.load_model(save_with_external_weights(tmp_path, location="absent"))


def test_load_model_rejects_weights_outside_model_directory(tmp_path):
    (directory := tmp_path / "model").mkdir()
    (outside := tmp_path / "other").write_bytes(bytes(8))
    (directory / "link").symlink_to(outside)
    for location in ("../other", outside, "link"):
        with pytest.raises(pc.ModelError, match="outside its own directory"):
            pc.load_model(save_with_external_weights(directory, location=location))


@pytest.mark.parametrize("code", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "INT8", "UINT64"])
def test_load_model_reads_weights_stored_as_lists(code):
    nodes = [node("Cast", ["w"], ["v"], to=1), node("Mul", ["x", "v"], ["y"])]
    proto = make_model(nodes, {"x": [2]})
    proto.graph.initializer.append(helper.make_tensor("w", getattr(TensorProto, code), [2], [2, 3]))
    assert pc.load_model(proto)([1, 1]).tolist() == [2, 3]


def test_load_model_reads_sparse_and_quantized_weights():
    nodes = [
        node("DequantizeLinear", ["q", "s", "z"], ["w"], axis=0),
        node("Mul", ["x", "w"], ["y"]),
    ]
    proto = make_model(nodes, {"x": [2]}, weights={"s": [0.5, 2.0], "z": np.array([1, 1], "i1")})
    values, places = helper.make_tensor("q", 3, [1], [9]), helper.make_tensor("", 7, [1], [1])
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2]))
    assert pc.load_model(proto)([1, 1]).tolist() == [-0.5, 16]


HUGE = [10**6, 10**6]


@pytest.mark.parametrize(
    ("name", "inputs", "weights", "attributes"),
    [
        ("Expand", "x n", {"n": HUGE}, {}),
        ("Tile", "x n", {"n": HUGE}, {}),
        ("Pad", "x n", {"n": HUGE * 2}, {}),
        ("ConstantOfShape", "n", {"n": HUGE}, {}),
        ("Range", "a b c", {"a": 0, "b": 10**12, "c": 1}, {}),
        ("OneHot", "a b c", {"a": [0], "b": 10**12, "c": [0.0, 1.0]}, {}),
        ("Add", "a b", {"a": np.ones((10**5, 1)), "b": np.ones(10**5)}, {}),
        ("MatMul", "a b", {"a": np.ones((10**5, 1)), "b": np.ones((1, 10**5))}, {}),
        ("Resize", "x _ n", {"n": [1e12, 1.0]}, {}),
        ("MaxPool", "a", {"a": [[[1.0]]]}, {"kernel_shape": [2], "pads": [10**12, 0]}),
        ("ConvTranspose", "a a", {"a": [[[1.0, 1.0]]]}, {"strides": [10**12]}),
    ],
)
def test_load_model_rejects_huge_tensor_before_allocation(name, inputs, weights, attributes):
    operation = node(name, [n.strip("_") for n in inputs.split()], ["y"], **attributes)
    with pytest.raises(pc.TooLargeError, match="limit"):
        pc.load_model(make_model([operation], {"x": [1, 1]}, weights=weights))


@pytest.mark.parametrize("shape", [HUGE, [2**62, 2**62], [10**7]])
def test_load_model_rejects_huge_input(shape):
    with pytest.raises(pc.TooLargeError, match="limit"):
        pc.load_model(make_model([node("Tanh", ["x"], ["y"])], {"x": shape}))


def test_load_model_rejects_missing_or_nan_weights():
    proto = scaling()
    proto.graph.initializer[0].dims[:] = HUGE
    with pytest.raises(pc.ModelError, match="tensor 'w'"):
        pc.load_model(proto)
    with pytest.raises(pc.ModelError, match="NaN"):
        pc.load_model(make_model(proto.graph.node, {"x": [1]}, weights={"w": np.nan}))


@pytest.mark.parametrize("calls", [1, 2])
def test_load_model_rejects_recursive_function(calls):
    body = [
        node("F", [a], [b], domain="local") for a, b in (["uw", "wv"] if calls == 2 else ["uv"])
    ]
    function = helper.make_function("local", "F", ["u"], ["v"], body, [])
    proto = make_model([node("F", ["x"], ["y"], domain="local")], {"x": [1]}, functions=[function])
    with pytest.raises(pc.TooLargeError):
        pc.load_model(proto)


def make_varied_model():
    rng = np.random.default_rng(0)
    nodes = [
        node("Conv", ["x", "k"], ["a"], pads=[1, 1], strides=[2]),
        node("MaxPool", ["a"], ["b"], kernel_shape=[2]),
        node("Transpose", ["b"], ["c"], perm=[2, 0, 1]),
        node("GRU", ["c", "w", "r"], ["d"], hidden_size=1, direction="forward"),
        node("Reshape", ["d", "shape"], ["e"]),
        node("MeanVarianceNormalization", ["e"], ["f"], axes=[1]),
        node("Gather", ["f", "places"], ["g"], axis=1),
        node("Softmax", ["g"], ["y"]),
    ]
    weights = {
        n: rng.normal(size=s) for n, s in {"k": (1, 1, 2), "w": (1, 3, 1), "r": (1, 3, 1)}.items()
    }
    return make_model(
        nodes, {"x": [1, 1, 8]}, weights=weights | {"shape": [1, -1], "places": [0, 2]}
    )


def test_load_model_rejects_truncated_file(tmp_path):
    data = make_varied_model().SerializeToString()
    expected = pc.load_model(make_varied_model())(np.arange(8))
    for length in range(0, len(data), 3):
        (tmp_path / "m.onnx").write_bytes(data[:length])
        with contextlib.suppress(pc.ModelError):
            assert (pc.load_model(tmp_path / "m.onnx")(np.arange(8)) == expected).all()


def test_load_model_survives_mutated_files(tmp_path):
    rng, loaded = np.random.default_rng(0), 0
    original = np.frombuffer(make_varied_model().SerializeToString(), np.uint8)
    for _ in range(400):
        data = original.copy()
        data[rng.integers(len(data))] = rng.choice([0, 1, 2, 3, 127, 255, rng.integers(256)])
        (tmp_path / "m.onnx").write_bytes(data.tobytes())
        with contextlib.suppress(pc.PolycastError):
            model = pc.load_model(tmp_path / "m.onnx")
            loaded += model(np.ones(model.n_inputs)).shape == (model.n_outputs,)
    assert 20 < loaded < 380


def test_load_model_rejects_long_loop_after_second_iteration():
    chain = " ".join(f"b{i + 1} = Tanh(b{i})" for i in range(100))
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 17]>
        m (float[1] x) => (float[1] y) <int64 n = {{19000}}>
        {{ y = Loop <body = turn (i, going, b0) => (going, b100) {{ {chain} }}> (n, , x) }}
    """)
    with pytest.raises(pc.TooLargeError, match="intermediate values"):
        pc.load_model(proto)


@pytest.mark.parametrize("transpose", [0, 1])
def test_load_model_marks_only_stored_matrices_exact(transpose):
    nodes = [
        node("Gemm", ["x", "w"], ["h"], transB=transpose),
        node("Mul", ["w", "w"], ["squares"]),
        node("MatMul", ["h", "squares"], ["y"]),
    ]
    model = pc.load_model(make_model(nodes, {"x": [1, 2]}, weights={"w": np.eye(2) / 3}))
    assert [layer.terms[0][1].exact for layer in model.graph.nodes[1:]] == [True, False]
