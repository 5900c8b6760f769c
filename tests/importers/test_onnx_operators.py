"""Operators against the standard's own cases, and against onnxruntime where those are thin."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_models import collect_node_cases, make_model, node, run_node_case, run_runtime

import polycast as pc
from polycast.importers.onnx.schema import MESSAGES
from polycast.importers.onnx.table import format_operator_page

rng = np.random.default_rng(0)


def test_load_model_passes_or_rejects_node_cases():
    outcomes = defaultdict(list)
    for case in collect_node_cases():
        outcomes[run_node_case(case)].append(case.name)
    counted = {"symbolic", "constant", "refused", "half precision", "near zero", "non-finite input"}
    assert not {outcome: names for outcome, names in outcomes.items() if outcome not in counted}
    assert outcomes["non-finite input"] == ["test_logcumsumexp_special_values"]
    assert len(outcomes["symbolic"]) >= 600
    assert len(outcomes["half precision"]) <= 4 and len(outcomes["near zero"]) <= 9


def test_format_operator_page_matches_manual():
    assert (
        Path(__file__).parents[2] / "docs/reference/operators.md"
    ).read_text() == format_operator_page()


def test_schema_matches_onnx_field_numbers():
    nested = {"Tensor": onnx.TypeProto.Tensor, "Dimension": onnx.TensorShapeProto.Dimension}
    for message, fields in MESSAGES.items():
        standard = (nested.get(message) or getattr(onnx, message)).DESCRIPTOR.fields_by_name
        for name, number, _ in map(str.split, fields.split(",")):
            assert standard[name].number == int(number), (message, name)


def assert_like_runtime(proto, shape):
    x = rng.normal(size=shape).astype("f4")
    expected, actual = run_runtime(proto, {"x": x}), pc.load_model(proto)(x.ravel())
    return actual.shape == expected.shape and np.allclose(actual, expected, rtol=1e-4, atol=2e-5)


def single(name, shape, weights=(), opset=17, outputs=("y",), **attributes):
    """One node on x and constants; None leaves an input out."""
    names = ["" if w is None else f"w{i}" for i, w in enumerate(weights)]
    stored = {name: w for name, w in zip(names, weights, strict=True) if name}
    operation = node(name, ["x", *names], outputs, **attributes)
    return make_model([operation], {"x": list(shape)}, outputs, stored, opset)


@pytest.mark.parametrize(
    ("name", "opset", "weights", "attributes"),
    [
        ("Softmax", 11, [], {}),
        ("LogSoftmax", 11, [], {"axis": 2}),
        ("Hardmax", 11, [], {"axis": -2}),
        ("Clip", 7, [], {"min": -0.3}),
        ("Slice", 9, [], {"starts": [1, -3], "ends": [99, -1], "axes": [1, 3]}),
        ("Slice", 13, [[-99], [-99], [3], [-1]], {}),
        ("Pad", 10, [], {"pads": [0, 0, 1, -1, 0, 0, -2, 2], "value": 0.5}),
        ("Squeeze", 11, [], {"axes": [0]}),
        ("Unsqueeze", 11, [], {"axes": [-1, 1]}),
        ("ReduceMean", 11, [], {"axes": [1, -1], "keepdims": 0}),
        ("Dropout", 10, [], {"ratio": 0.5}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 3.0], "mode": "linear"}),
        ("Upsample", 9, [[1.0, 1.0, 2.0, 1.5]], {}),
        ("Resize", 10, [[1.0, 1.0, 0.6, 2.0]], {}),
        ("Resize", 13, [None, [1.0, 1.0, 0.6, 1.4]], {"mode": "linear"}),
        ("GroupNormalization", 21, [rng.normal(size=4)] * 2, {"num_groups": 2}),
        ("BatchNormalization", 9, rng.uniform(0.5, 2, (4, 4)), {"epsilon": 0.1}),
        ("PRelu", 16, [rng.normal(size=(4, 1, 1))], {}),
        ("Celu", 12, [], {"alpha": -1.5}),
        ("Gelu", 20, [], {}),
        ("Gelu", 20, [], {"approximate": "tanh"}),
        ("Pow", 15, [[2, 3, 0, -1, 1, 4]], {}),
    ],
)
def test_load_model_matches_runtime_on_old_opsets_and_edge_cases(name, opset, weights, attributes):
    assert assert_like_runtime(
        single(name, (1, 4, 5, 6), list(weights), opset, **attributes), (1, 4, 5, 6)
    )


@pytest.mark.parametrize("largest", [0, 1])
def test_load_model_reads_top_k_values(largest):
    operation = node("TopK", ["x", "k"], ["y", "places"], axis=0, largest=largest)
    assert assert_like_runtime(make_model([operation], {"x": [5, 3]}, weights={"k": [2]}), (5, 3))


def test_load_model_broadcasts_in_opset_6():
    model = pc.load_model(single("Mul", (1, 2, 2), [[1.0, 10.0]], 6, broadcast=1, axis=1))
    assert model([1, 2, 3, 4]).tolist() == [1, 2, 30, 40]


@pytest.mark.parametrize("seed", range(60))
def test_load_model_matches_runtime_on_random_windows(seed):
    draw = np.random.default_rng(seed)
    rank, groups = int(draw.integers(1, 4)), int(draw.integers(1, 4))
    shape = (2, groups * int(draw.integers(1, 3)), *draw.integers(5, 8, rank).tolist())
    kernel, width = draw.integers(2, 4, rank).tolist(), int(draw.choice([1, 2, 5]))
    name = ["Conv", "ConvTranspose", "MaxPool", "AveragePool"][seed % 4]
    options = {"kernel_shape": kernel, "strides": draw.integers(1, 3, rank).tolist()}
    if draw.random() < 0.3:
        options["auto_pad"] = str(draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    else:
        options["pads"] = draw.integers(0, 2, 2 * rank).tolist()
        options["dilations"] = draw.integers(1, 2 if name == "AveragePool" else 3, rank).tolist()
        options |= {"ceil_mode": int(draw.integers(2))} if "Pool" in name else {}
    weights = []
    if "Conv" in name:
        sizes = (groups * width, shape[1] // groups) if name == "Conv" else (shape[1], width)
        weights = [draw.normal(size=(*sizes, *kernel)), draw.normal(size=groups * width)]
        options["group"] = groups
    if name == "AveragePool":
        options["count_include_pad"] = int(draw.integers(2))
    assert assert_like_runtime(single(name, shape, weights, 19, **options), shape)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("name", "functions", "options"),
    [
        ("RNN", [], {}),
        ("RNN", ["Relu"], {"clip": 0.7}),
        ("GRU", [], {}),
        ("GRU", [], {"linear_before_reset": 1, "clip": 0.7}),
        ("GRU", ["HardSigmoid", "Softsign"], {"alpha": 0.3, "beta": 0.4}),
        ("LSTM", [], {"clip": 0.7}),
        ("LSTM", ["Sigmoid", "Elu", "Softsign"], {"input_forget": 1, "alpha": 0.3}),
    ],
)
def test_load_model_matches_runtime_on_recurrent_options(name, functions, options, direction):
    ways, rows = 1 + (direction == "bidirectional"), 2 * {"RNN": 1, "GRU": 3, "LSTM": 4}[name]
    options = {f"activation_{k}" if k in ("alpha", "beta") else k: v for k, v in options.items()}
    options = {k: [v] * ways if k.startswith("activation") else v for k, v in options.items()}
    options |= {"activations": functions * ways} if functions else {}
    shapes = [(ways, rows, 3), (ways, rows, 2), (ways, 2 * rows), (ways, 2, 2)]
    shapes += [(ways, 2, 2), (ways, 6)] if name == "LSTM" else []
    weights = [rng.normal(size=shape) for shape in shapes]
    weights.insert(3, np.array([4, 2], "i4"))  # the second sequence ends early
    outputs = ["y", "h", "c"][: 2 + (name == "LSTM")]
    proto = single(
        name, (4, 2, 3), weights, 14, outputs, hidden_size=2, direction=direction, **options
    )
    assert assert_like_runtime(proto, (4, 2, 3))


def make_subgraph(nodes, inputs, outputs):
    def ports(names):
        kinds = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "on": TensorProto.BOOL}
        shapes = dict.fromkeys(kinds, ())
        return [helper.make_tensor_value_info(n, kinds.get(n, 1), shapes.get(n)) for n in names]

    return helper.make_graph(nodes, "body", ports(inputs), ports(outputs))


def test_load_model_unrolls_loop():
    body = [
        node("Gather", ["x", "i"], ["row"]),
        node("Add", ["h", "row"], ["sum"]),
        node("Tanh", ["sum"], ["next"]),
        node("Less", ["i", "two"], ["on"]),
    ]
    graph = make_subgraph(body, ["i", "go", "h"], ["on", "next", "sum"])
    loop = node("Loop", ["most", "yes", "start"], ["last", "sums"], body=graph)
    weights = {"most": 9, "yes": True, "start": np.ones(2), "two": 2}
    proto = make_model([loop], {"x": [5, 2]}, ["last", "sums"], weights)
    assert assert_like_runtime(proto, (5, 2)) and pc.load_model(proto).outputs[1].shape == (3, 2)


def test_load_model_rejects_data_dependent_branch():
    branches = {
        f"{side}_branch": make_subgraph([node(name, ["x"], [side])], [], [side])
        for side, name in (("then", "Sin"), ("else", "Floor"))
    }
    nodes = [node("Greater", ["t", "zero"], ["c"]), node("If", ["c"], ["y"], **branches)]
    proto = make_model(nodes, {"x": [1], "t": []}, weights={"zero": 0.0})
    assert pc.load_model(proto, fixed={"t": 1})([2]) == np.sin(2)
    with pytest.raises(pc.UnsupportedError, match=r"If .*data-dependent control flow"):
        pc.load_model(proto)


def test_load_model_inlines_local_functions():
    leaky = node("LeakyRelu", ["u"], ["v"])
    leaky.attribute.append(onnx.AttributeProto(name="alpha", ref_attr_name="slope", type=1))
    opsets = [helper.make_opsetid("", 17)]
    function = helper.make_function("local", "Leak", ["u"], ["v"], [leaky], opsets)
    function.attribute_proto.append(helper.make_attribute("slope", 0.5))
    nodes = [
        node("Leak", ["x"], ["a"], domain="local", slope=0.25),
        node("Leak", ["a"], ["y"], domain="local"),
    ]
    assert pc.load_model(make_model(nodes, {"x": [1]}, functions=[function]))([-8]) == -1


def test_load_model_computes_shapes_in_source_precision():
    nodes = [  # 10 × 0.7 is 7 in float32, and just under 7 with the same numbers in float64
        node("Shape", ["x"], ["n"]),
        node("Cast", ["n"], ["real"], to=TensorProto.FLOAT),
        node("Mul", ["real", "share"], ["part"]),
        node("Cast", ["part"], ["end"], to=TensorProto.INT64),
        node("Slice", ["x", "start", "end"], ["y"]),
    ]
    assert assert_like_runtime(
        make_model(nodes, {"x": [10]}, weights={"share": 0.7, "start": [0]}), 10
    )


def test_load_model_keeps_cancelling_constants_in_graph():
    nodes = [  # 1/3 - 0.333... is not the 0 that float64 gives
        node("Reciprocal", ["three"], ["a"]),
        node("Sub", ["a", "third"], ["b"]),
        node("Mul", ["x", "b"], ["y"]),
    ]
    proto = make_model(nodes, {"x": [1]}, weights={"three": 3.0, "third": 1 / 3}, dtype="f8")
    box = pc.bounds(proto, pc.Box([1e20], [1e20]))
    assert box.lower[0] <= 1e20 / 3 / 2**54 <= box.upper[0]


def test_load_model_removes_infinity_from_masked_softmax():
    nodes = [node("Add", ["x", "mask"], ["a"]), node("Softmax", ["a"], ["y"])]
    proto = make_model(nodes, {"x": [3, 3]}, weights={"mask": np.triu(np.full((3, 3), -np.inf), 1)})
    assert assert_like_runtime(proto, (3, 3))
    biases = [
        n.bias for n in pc.load_model(proto).graph.nodes if getattr(n, "bias", None) is not None
    ]
    assert all(np.isfinite(bias).all() for bias in biases)


def test_load_model_lists_every_live_obstacle():
    nodes = [
        node("Det", ["x"], ["dead"]),
        node("Floor", ["x"], ["a"]),
        node("Mystery", ["a"], ["b"], domain="local"),
        node("Shape", ["b"], ["n"]),
        node("Mod", ["n", "n"], ["m"]),
        node("GridSample", ["b", "m"], ["c"]),
        node("Tanh", ["x"], ["d"], wobble=1),
        node("Add", ["c", "d"], ["y"]),
    ]
    with pytest.raises(pc.UnsupportedError) as caught:
        pc.load_model(make_model(nodes, {"x": [2, 2]}))
    message = str(caught.value)
    assert all(word in message for word in ("Floor", "local.Mystery", "GridSample", "wobble"))
    assert "Det" not in message and "Mod " not in message


def test_load_model_rejects_training_mode():
    statistics = list(np.ones((4, 2)))
    for proto in (
        single("BatchNormalization", (3, 2), statistics, training_mode=1),
        single("Dropout", (3, 2), [0.5, True]),
    ):
        with pytest.raises(pc.UnsupportedError, match=r"training mode.*model.eval\(\)"):
            pc.load_model(proto)


@pytest.mark.parametrize("squared", [True, False])
def test_taylor_handles_radial_unit_at_center(squared):
    nodes = [
        node("Sub", ["x", "c"], ["d"]),
        node("ReduceSumSquare" if squared else "ReduceL2", ["d"], ["r"], name="distance"),
        node("Mul", ["r", "minus_beta"], ["e"]),
        node("Exp", ["e"], ["y"]),
    ]
    proto = make_model(nodes, {"x": [2]}, weights={"c": [1.0, 2.0], "minus_beta": -0.5})
    if squared:
        assert pc.taylor(proto, [1, 2], 2).coefficients.ravel().tolist() == [1, 0, 0, -0.5, 0, -0.5]
    else:
        with pytest.raises(pc.SingularityError, match="ReduceL2 'distance'"):
            pc.taylor(proto, [1, 2], 2)


def test_load_model_rounds_default_attribute_to_float32():
    assert pc.load_model(single("LeakyRelu", (1,), []))([-1]) == -float(np.float32(0.01))


def test_load_model_fuses_silu():
    proto = make_model([node("Sigmoid", ["x"], ["s"]), node("Mul", ["s", "x"], ["y"])], {"x": [3]})
    assert assert_like_runtime(proto, 3)
    assert [n.function.name for n in pc.load_model(proto).graph.nodes[1:]] == ["silu"]
