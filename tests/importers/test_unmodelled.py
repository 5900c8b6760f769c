"""NumPy functions and ONNX files that a graph of real numbers could misrepresent."""

import contextlib
import gzip
from fractions import Fraction
from typing import TYPE_CHECKING

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx_models import make_model, node, run_runtime

import polycast as pc
from polycast.importers.onnx import NEWEST_OPSETS

if TYPE_CHECKING:
    from numpy.typing import NDArray

OFFSET = np.array([1.0])


def add_contact(force, x):
    force += -50 * np.maximum(x - 1, 0)


def write_through_helper(x):
    force = np.zeros(1)
    add_contact(force, x)
    return force - x


def write_through_out(x):
    force = np.zeros(1)
    np.subtract(force, 50 * np.maximum(x - 1, 0), out=force)
    return force - x


def write_through_view(x):
    forces = np.zeros(2)
    add_contact(forces[1:], x)
    return forces.sum() - x


def write_to_scalar_array(x):
    force = np.zeros(())
    add_contact(force, x[0])
    return force - x


def write_to_object_array(x):
    force = np.r_[-x[0]]
    add_contact(force, x)
    return force


def write_to_private_copy(x):
    force = OFFSET - 1
    force += -50 * np.maximum(x - 1, 0)
    return force - x


def sort_in_place(x):
    forces = np.concatenate([-x, 50 - 51 * x])
    forces.sort()
    return forces[0]


@pytest.mark.parametrize(
    "function",
    [
        write_through_helper, write_through_out, write_through_view, write_to_scalar_array,
        write_to_object_array, write_to_private_copy, sort_in_place,
    ],
)  # fmt: skip
def test_load_model_follows_in_place_writes(function):
    assert pc.load_model(function, example=[0.0])([[2.0], [-2.0]]).tolist() == [[-52], [2]]


def write_to_computed_array(x):
    force = OFFSET - 1
    add_contact(force, x)
    return force - x


def read_stale_alias(x):
    def compute_force():
        force = OFFSET - 1
        add_contact(force, x)
        return force * 2

    return compute_force() - x


def write_to_global(x):
    add_contact(OFFSET, x)
    return x


def swallow_branch(x):
    try:
        if x[0] > 5:
            return 0 * x
    except Exception:
        pass
    return x


def swallow_function(x):
    with contextlib.suppress(Exception):
        x = x - np.floor(x / 7 + 0.5)
    return x


def swallow_attribute(x):
    try:
        return x - 5 * (x.flat[0] > 5)
    except AttributeError:
        return x


def undefined(x):
    return np.sqrt(3 - x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (write_to_computed_array, "in place"),
        (read_stale_alias, "in place"),
        (write_to_global, "in place"),
        (swallow_branch, "catches an exception.*swallow_branch"),
        (swallow_function, "catches an exception.*floor"),
        (swallow_attribute, "catches an exception.*flat"),
        (lambda x: (x > 5).astype(np.uint8) - (x > 2).astype(np.uint8), "uint8.*wrap around"),
        (lambda x: np.where(x > 2, np.int8(100), np.int8(0)) * 2, "int8.*wrap around"),
        (lambda x: np.diff(np.concatenate([x > 2, x > 5]).astype(np.uint16)), "wrap around"),
        (lambda x: ~((x > 2) * 1), "bitwise"),
        (lambda x: x.astype(np.float16), "narrowing cast to float16"),
        (lambda x: np.array([x[0]], np.float16), "narrowing cast to float16"),
        (lambda x: np.sum(x, dtype=np.float16), "narrowing cast to float16"),
        (lambda x: np.where(np.isnan(undefined(x)), 100, x), "NaN"),
        (lambda x: np.nan_to_num(undefined(x)), "NaN"),
        (lambda x: np.fmax(undefined(x), 1), "NaN"),
        (lambda x: np.where((u := undefined(x)) == u, 1, x), "NaN"),
    ],
)
def test_load_model_rejects_unmodelled_numpy(function, message):
    with pytest.raises(pc.UnsupportedError, match=message):
        pc.load_model(function, example=[0.0])
    assert OFFSET == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x > 5).astype(np.int8) - (x > 2).astype(np.int8),
        lambda x: np.concatenate([x > 2, x > 5]) @ np.concatenate([x > 0, x > 1]),
        lambda x: np.maximum(x > 2, x > 5) + (x > 3),
        lambda x: np.full_like(x > 2, 0.5) + np.full_like((x > 2) * 1, 2.5),
        lambda x: np.nan_to_num(np.log(np.sqrt(x * x + 1) + np.abs(x)) / (2 + np.sin(x))),
    ],
)
def test_load_model_follows_numpy_types(function):
    model = pc.load_model(function, example=[0.0])
    for point in np.array([[-1.0], [2.5], [4.0], [6.0]]):
        np.testing.assert_allclose(model(point), function(point))


def test_load_model_ignores_unresolved_annotations():
    def function(x: NDArray) -> NDArray:
        return 2 * x

    assert pc.load_model(function, example=[0.0])([2]) == 4


def test_load_model_rejects_model_subclass_that_overrides_call():
    class Clipped(pc.Model):
        def __call__(self, points):
            return np.minimum(super().__call__(points), 5)

    with pytest.raises(pc.UnsupportedError, match="overrides the method '__call__'"):
        pc.load_model(Clipped(pc.load_model(np.exp, example=[0.0]).graph))


def make_scalar_model(nodes, weights=None, **options):
    return make_model(nodes, {"x": [1]}, weights=weights, **options)


def replace_nan(operator):
    nodes = [node(operator, ["x"], ["u"]), node("IsNaN", ["u"], ["c"])]
    return make_scalar_model([*nodes, node("Where", ["c", "k", "x"], ["y"])], {"k": 100.0})


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (replace_nan("Sqrt"), "IsNaN with a NaN"),
        (replace_nan("Log"), "IsNaN with a NaN"),
        (replace_nan("Acos"), "IsNaN with a NaN"),
        (
            make_scalar_model(
                [node("Add", ["a", "b"], ["s"]), node("Greater", ["s", "a"], ["c"]),
                 node("Where", ["c", "x", "a"], ["y"])],
                {"a": 1.0, "b": 1e-9},
            ),
            "Greater with constants",
        ),
        (
            make_scalar_model(
                [node("Cast", ["x"], ["h"], to=TensorProto.FLOAT16),
                 node("Cast", ["h"], ["y"], to=TensorProto.FLOAT)]
            ),
            "narrowing cast to float16",
        ),
        (
            make_scalar_model(
                [node("Greater", ["x", "a"], ["c"]),
                 node("Cast", ["c"], ["i"], to=TensorProto.UINT8),
                 node("Sub", ["i", "one"], ["y"])],
                {"a": 1.0, "one": np.uint8(1)},
            ),
            "wrap around",
        ),
        (make_scalar_model([node("Tanh", ["x"], ["y"])], opset=99), "opset 99"),
    ],
)  # fmt: skip
def test_load_model_rejects_unmodelled_onnx(proto, message):
    with pytest.raises(pc.UnsupportedError, match=message):
        pc.load_model(proto)


@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax", "Tanh"])
def test_load_model_decides_nan_test_of_total_function(operator):
    assert pc.load_model(replace_nan(operator))([-1]) == -1


TENTH = Fraction(float(np.float32(0.1)))


@pytest.mark.parametrize(
    ("nodes", "weights", "expected"),
    [
        (
            [node("DequantizeLinear", ["q", "s"], ["w"]), node("Mul", ["x", "w"], ["y"])],
            {"q": np.uint8(77), "s": 0.1},
            77 * TENTH * 10**9,
        ),
        (
            [node("Div", ["a", "b"], ["e"]), node("Pow", ["x", "e"], ["y"])],
            {"a": 1.0, "b": 3.0},
            1000,
        ),
        (
            [node("Range", ["a", "b", "s"], ["r"]), node("ReduceMax", ["r"], ["m"]),
             node("Mul", ["x", "m"], ["y"])],
            {"a": 0.0, "b": 0.75, "s": 0.1},
            7 * TENTH * 10**9,
        ),
        (
            [node("Div", ["a", "b"], ["h"]), node("Clip", ["x", "", "h"], ["y"])],
            {"a": 1.0, "b": 3.0},
            Fraction(1, 3),
        ),
    ],
)  # fmt: skip
def test_load_model_folds_onnx_constants_as_reals(nodes, weights, expected):
    model = pc.load_model(make_scalar_model(nodes, weights))
    assert model([1e9])[0] == pytest.approx(float(expected), 1e-14)


def test_newest_opsets_are_those_of_the_onnx_package():
    assert NEWEST_OPSETS[""] <= onnx.defs.onnx_opset_version()
    assert NEWEST_OPSETS["ai.onnx.ml"] <= onnx.defs.onnx_ml_opset_version()


@pytest.mark.parametrize(
    ("operator", "axis"), [("Gather", 0), ("Gather", 1), ("GatherElements", 1)]
)
def test_load_model_follows_input_dependent_index(operator, axis):
    nodes = [
        node("ArgMax", ["x"], ["i"], axis=1),
        node("Sub", ["i", "two"], ["j"]),
        node(operator, ["x", "j"], ["y"], axis=axis),
    ]
    proto = make_model(nodes, {"x": [3, 3]}, weights={"two": np.int64(2)})
    model = pc.load_model(proto)
    for x in np.random.default_rng(0).normal(size=(5, 3, 3)).astype("f4"):
        np.testing.assert_array_equal(model(x.ravel()), run_runtime(proto, {"x": x}))


def test_load_model_reads_gzipped_onnx(tmp_path):
    data = gzip.compress(make_scalar_model([node("Neg", ["x"], ["y"])]).SerializeToString())
    (path := tmp_path / "m.onnx.gz").write_bytes(data)
    assert pc.load_model(path)([2]) == -2
    path.write_bytes(data[:-12])
    with pytest.raises(pc.ModelError, match="Cannot read"):
        pc.load_model(path)
