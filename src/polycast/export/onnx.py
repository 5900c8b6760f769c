"""An ONNX model in float64: x (batch, inputs) -> y (batch, outputs)."""

import json
from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from polycast.export import comments
from polycast.export.programs import build_vector_code
from polycast.polynomial.representation import Representation

OPSET, IR_VERSION = 17, 8


def to_onnx(p: Representation, extrapolate: bool = False) -> bytes:
    """ONNX cannot raise an error, so outside the region y is NaN, unless `extrapolate`."""
    code = build_vector_code(p, can_index=True, slack=None if extrapolate else 0.0)
    nodes: list[NodeProto] = []

    def add_node(operator: str, *inputs: str, **attributes: int) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"v{len(nodes)}"]))
        nodes[-1].attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return f"v{len(nodes) - 1}"

    def compare(operator: str, left: str, right: str, to: int = TensorProto.DOUBLE) -> str:
        return add_node("Cast", add_node(operator, left, right), to=to)

    def select_rows(table: str, index: str) -> str:
        return add_node("Gather", table, add_node("Squeeze", index, "last_axis"))

    operators: dict[str, Callable[..., str]] = {
        "add": partial(add_node, "Add"),
        "subtract": partial(add_node, "Sub"),
        "multiply": partial(add_node, "Mul"),
        "minimum": partial(add_node, "Min"),
        "maximum": partial(add_node, "Max"),
        "greater": partial(compare, "Greater"),
        "greater_equal": partial(compare, "GreaterOrEqual"),
        "matmul": partial(add_node, "MatMul"),
        "columns": partial(add_node, "Gather", axis=1),
        "concatenate": partial(add_node, "Concat", axis=1),
        "select_side": partial(compare, "GreaterOrEqual", to=TensorProto.INT64),
        "rows": select_rows,
    }
    y, outside = code.run(operators, "x", {name: name for name in code.constants})
    if outside is not None:
        add_node("Where", add_node("Greater", outside, "half"), "nan", y)
    nodes[-1].output[0] = "y"
    extras = {"last_axis": np.array([1]), "half": np.array(0.5), "nan": np.array(np.nan)}
    used = {name for node in nodes for name in node.input}
    constants = [
        numpy_helper.from_array(values, name)
        for name, values in (code.constants | extras).items()
        if name in used
    ]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["batch", width])]
        for name, width in (("x", p.n_inputs), ("y", p.n_outputs))
    )
    model = helper.make_model(
        helper.make_graph(nodes, "polynomial", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="polycast",
        doc_string="\n".join(comments.describe_result(p)),
    )
    names = {"input_names": p.input_names, "output_names": p.output_names}
    helper.set_model_props(model, {key: json.dumps(value) for key, value in names.items()})
    content: bytes = model.SerializeToString()
    return content
