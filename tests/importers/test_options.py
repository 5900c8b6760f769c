"""What `load_model` does for every kind of source."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto
from onnx_models import make_model, node

import polycast as pc


@pytest.fixture
def two_by_two():
    """sum = a + b and product = a · b · gain, over a batch."""
    nodes = [
        node("Add", ["a", "b"], ["sum"]),
        node("Mul", ["a", "b"], ["ab"]),
        node("Mul", ["ab", "gain"], ["product"]),
    ]
    return make_model(nodes, {"a": ["N", 2], "b": ["N", 2], "gain": [1]}, ["sum", "product"])


def test_load_model_concatenates_tensors_in_order(two_by_two):
    model = pc.load_model(two_by_two)
    assert model.inputs == (("a", (1, 2)), ("b", (1, 2)), ("gain", (1,)))
    assert model([1, 2, 3, 4, 10]).tolist() == [4, 6, 30, 80]
    assert pc.load_model(model) is model


@pytest.mark.parametrize("loaded_first", [False, True])
@pytest.mark.parametrize(
    ("options", "point", "expected", "names"),
    [
        ({"outputs": "product"}, [1, 2, 3, 4, 10], [30, 80], "x0 x1 x2 x3 x4"),
        ({"outputs": ["product", "sum"]}, [1, 2, 3, 4, 10], [30, 80, 4, 6], "x0 x1 x2 x3 x4"),
        ({"outputs": [3, "y0"]}, [1, 2, 3, 4, 10], [80, 4], "x0 x1 x2 x3 x4"),
        ({"fixed": {"b": [3, 4], "gain": 10}}, [1, 2], [4, 6, 30, 80], "x0 x1"),
        ({"fixed": {"b": 3}}, [1, 2, 10], [4, 5, 30, 60], "x0 x1 x2"),
        ({"fixed": {1: 2, "x4": 10}}, [1, 3, 4], [4, 6, 30, 80], "x0 x2 x3"),
        ({"fixed": {"q": 2}, "names": list("pqrst")}, [1, 3, 4, 10], [4, 6, 30, 80], "p r s t"),
        ({"fixed": {1: 2}, "names": list("prst")}, [1, 3, 4, 10], [4, 6, 30, 80], "p r s t"),
    ],
)
def test_load_model_applies_options(two_by_two, loaded_first, options, point, expected, names):
    model = pc.load_model(pc.load_model(two_by_two) if loaded_first else two_by_two, **options)
    assert model(point).tolist() == expected
    assert len(model.input_names) == len(point)
    assert loaded_first or model.input_names == tuple(names.split())


def test_load_model_selects_inner_tensor(two_by_two):
    assert pc.load_model(two_by_two, outputs="ab")([1, 2, 3, 4, 10]).tolist() == [3, 8]


def test_load_model_keeps_fixed_value_in_float64():
    nodes = [node("Identity", ["b"], ["c"]), node("Add", ["a", "c"], ["y"])]
    model = pc.load_model(make_model(nodes, {"a": [1], "b": [1]}), fixed={"b": 0.1})
    assert model([0]) == 0.1


def test_load_model_resolves_shared_axis_from_one_sample(two_by_two):
    model = pc.load_model(two_by_two, example={"b": np.zeros((3, 2))})
    assert [port.shape for port in model.inputs] == [(3, 2), (3, 2), (1,)]


@pytest.mark.parametrize("shape", [(1, 5, 3), (5, 3), (15,)])
def test_load_model_accepts_flat_or_unbatched_example(shape):
    proto = make_model([node("Tanh", ["x"], ["y"])], {"x": ["N", "T", 3]})
    assert pc.load_model(proto, example=np.zeros(shape)).inputs[0].shape == (1, 5, 3)
    with pytest.raises(pc.ModelError, match=r"example=numpy.zeros\(\(1, 10, 3\)\).*--shape 1,10,3"):
        pc.load_model(proto)


def test_load_model_reads_embedding_of_fixed_indices():
    table = np.arange(8.0).reshape(4, 2)
    nodes = [node("Gather", ["table", "ids"], ["e"]), node("Mul", ["e", "x"], ["y"])]
    proto = make_model(
        nodes, {"ids": (["T"], TensorProto.INT64), "x": [2]}, weights={"table": table}
    )
    assert pc.load_model(proto, fixed={"ids": [3, 1]})([1, 10]).tolist() == [6, 70, 2, 30]
    with pytest.raises(pc.UnsupportedError, match="--fix ids="):
        pc.load_model(proto)
    with pytest.raises(pc.InputError, match="whole numbers"):
        pc.load_model(proto, fixed={"ids": [0.5]})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "total"}, "no output 'total'.*sum, product"),
        ({"outputs": [4]}, "0 to 3"),
        ({"outputs": []}, "empty"),
        ({"outputs": ["sum", "sum"]}, "twice"),
        ({"fixed": {"c": 1}}, "no input 'c'.*a, b, gain"),
        ({"fixed": {"b": [1, 2, 3]}}, "shape"),
        ({"fixed": {"gain": [1, 2]}}, "takes 1 values"),
        ({"fixed": {"gain": np.nan}}, "finite"),
        ({"fixed": {0: 1, "x0": 2}}, "twice"),
        ({"fixed": [1, 2]}, "dictionary"),
        ({"fixed": {"a": 0, "b": 0, "gain": 0}}, "at least one free"),
        ({"names": ["p", "q"]}, "5 distinct names"),
        ({"example": np.zeros((2, 3))}, r"shape \(N, 2\)"),
        ({"example": {"z": 0}}, "no input 'z'"),
        ({"step": True}, "no recurrent layer"),
    ],
)
def test_load_model_rejects_invalid_options(two_by_two, options, message):
    with pytest.raises(pc.PolycastError, match=message):
        pc.load_model(two_by_two, **options)


def test_load_model_reads_saved_polynomial(two_by_two, tmp_path):
    p = pc.taylor(two_by_two, at=np.zeros(5), order=3)
    p.save(tmp_path / "p.npz")
    for source in (p, tmp_path / "p.npz"):
        assert np.allclose(pc.load_model(source, fixed={4: 10})([1, 2, 3, 4]), [4, 6, 30, 80])


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(
    ("name", "remedy"),
    [("m.pt", "torch.onnx.export"), ("m.PKL", "joblib.load"), ("m.onnx", "joblib.load")],
)
def test_load_model_rejects_pickle_without_running_it(tmp_path, name, remedy):
    (tmp_path / name).write_bytes(pickle.dumps(LeavesAMark(str(tmp_path / "mark"))))
    with pytest.raises(pc.ModelError, match=remedy):
        pc.load_model(tmp_path / name)
    assert not (tmp_path / "mark").exists()


def test_load_model_rejects_non_model_file(tmp_path):
    (tmp_path / "empty.onnx").touch()
    (tmp_path / "notes.txt").write_text("angle,rate\n1,2\n")
    for source, message in [
        (tmp_path / "absent.onnx", "does not exist"),
        (tmp_path, "not a file"),
        (tmp_path / "empty.onnx", "empty"),
        (tmp_path / "notes.txt", "not in a format"),
        ([1, 2], "list is not a model"),
    ]:
        with pytest.raises(pc.PolycastError, match=message):
            pc.load_model(source)


def test_load_model_imports_no_framework_for_onnx_file(two_by_two, tmp_path):
    (tmp_path / "m.onnx").write_bytes(two_by_two.SerializeToString())
    code = "import sys, polycast; polycast.load_model('m.onnx'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert "polycast.importers.onnx" in loaded
    assert not {"onnx", "scipy", "torch", "keras", "sklearn", "numba"} & set(loaded)
