"""Small ONNX models for tests, and the runner for the onnx package's own node cases."""

import warnings

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import polycast as pc

node = helper.make_node


def make_model(nodes, inputs, outputs=("y",), weights=None, opset=17, dtype="f4", **options):
    """`inputs` maps names to shapes, or to (shape, element type); `weights` to arrays."""
    code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    typed = {k: v if isinstance(v, tuple) else (v, code) for k, v in inputs.items()}
    arrays = {name: np.asarray(value) for name, value in (weights or {}).items()}
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info(name, kind, shape) for name, (shape, kind) in typed.items()],
        [helper.make_tensor_value_info(name, code, None) for name in outputs],
        [
            numpy_helper.from_array(a.astype(dtype) if a.dtype.kind == "f" else a, name)
            for name, a in arrays.items()
        ],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **options)


def run_runtime(source, feeds, outputs=None):
    """onnxruntime's outputs, flattened and joined."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    data = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    session = onnxruntime.InferenceSession(data, options)
    return np.concatenate([y.ravel() for y in session.run(outputs, feeds)])


def collect_node_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases()


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def _is_tensor(value):
    return isinstance(value, np.ndarray | np.generic)


def run_node_case(case):
    """Make all inputs but the first constant, and say how the case ends.

    "symbolic": right, and the first input reaches the output through the graph. "constant": right,
    but the output does not depend on it. "refused": a PolycastError. Two outcomes are not
    passes, but only rounding: "half precision" is within two units of the case's 16-bit type, and
    "near zero" is off by less than 1e-17. Anything else says what is wrong.
    """
    inputs, expected = ([_array(v) for v in values] for values in case.data_sets[0])
    proto = onnx.ModelProto.FromString(case.model.SerializeToString())
    for port, value in zip(proto.graph.input[1:], inputs[1:], strict=False):
        if _is_tensor(value):
            proto.graph.initializer.append(numpy_helper.from_array(np.asarray(value), port.name))
    try:
        model = pc.load_model(
            proto, example=inputs[0] if inputs and _is_tensor(inputs[0]) else None
        )
    except pc.PolycastError:
        return "refused"
    if [port.shape for port in model.outputs] != [np.shape(y) for y in expected]:
        return f"shapes {model.outputs}"
    actual = model(np.ravel(inputs[0]).astype(np.float64))
    reference = np.concatenate([np.ravel(y).astype(np.float64) for y in expected])
    off = ~np.isclose(actual, reference, case.rtol, case.atol, equal_nan=True)
    if off.any() and not np.isfinite(inputs[0].astype(np.float64)).all():
        return "non-finite input"
    if not off.any():
        return "symbolic" if any(0 in n.sources for n in model.graph.nodes) else "constant"
    error = np.abs(actual[off] - reference[off])
    two_ulps = {"float16": 2.0**-9, "bfloat16": 2.0**-6}.get(inputs[0].dtype.name, 0)
    if (error <= two_ulps * np.abs(reference[off])).all():
        return "half precision"
    return "near zero" if error.max() < 1e-17 else f"off by {error.max()}"
