"""ONNX models: a file, or a `ModelProto`."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from polycast.base.errors import ModelError, UnsupportedError
from polycast.importers.containers import read_model_file
from polycast.importers.formats import make_unknown_format_error
from polycast.importers.onnx import operators  # noqa: F401  (registers the rules)
from polycast.importers.onnx.interpreter import (
    Interpreter,
    Scope,
    get_operator_name,
    get_opsets,
    wrap_onnx_errors,
)
from polycast.importers.onnx.replay import Replay
from polycast.importers.onnx.schema import Message, parse_message
from polycast.importers.onnx.tensors import BFLOAT16, NUMPY_TYPES, get_storage_type, get_type_name
from polycast.importers.onnx.values import TypedValue, make_value
from polycast.importers.spec import Example, InputSpec, ModelSpec, Reference, Trace, TraceCall
from polycast.tracing.builder import check_totals
from polycast.tracing.element_types import declare_float_type
from polycast.tracing.folding import Blocked, collect_obstacles

OLDEST_OPSET = 6
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5}  # a later one may give an operator another meaning
MAX_FILE_BYTES = 2**31  # protobuf's own limit


def read_spec(source: Any, example: Example) -> ModelSpec:
    model, directory = _read_model(source)
    graph = model.graph
    check_totals(len(graph.node))
    weights = {t.name for t in graph.initializer} | {
        s.values.name for s in graph.sparse_initializer
    }
    ports = [port for port in graph.input if port.name not in weights]

    def forward(call: TraceCall) -> Trace:
        inputs = {}
        for port, x in zip(ports, call.inputs, strict=True):
            declare_float_type(call.builder, get_type_name(code := port.type.tensor_type.elem_type))
            inputs[port.name] = _make_input_value(x, call.fixed.get(port.name), code)
        interpreter, scope = Interpreter(model, directory, call.builder), Scope(get_opsets(model))
        with np.errstate(all="ignore"), wrap_onnx_errors("the model"):
            values = interpreter.run_graph(graph, inputs, call.requested, scope)
            results = dict(zip(call.requested, values, strict=True))
            tensors = _unwrap_outputs(results)
        return Trace(tensors, Reference(Replay(list(inputs.values()), interpreter.steps, results)))

    input_specs = [_read_input_spec(port) for port in ports]
    outputs = list(dict.fromkeys(port.name for port in _get_default_outputs(model)))
    # Several inputs of one number each are named quantities, unlike a lone tensor called "input".
    real = [input_spec for input_spec in input_specs if input_spec.is_real]
    is_named = len(real) > 1 and all(set((s.shape or ())[1:]) <= {1} for s in real)
    return ModelSpec(
        input_specs,
        forward,
        outputs=outputs,
        input_names=_get_stored_names(model, "input_names")
        or ([input_spec.name for input_spec in real] if is_named else None),
        output_names=_get_stored_names(model, "output_names")
        or _get_class_names(graph, outputs)
        or (outputs if is_named else None),
        inner=[name for node in graph.node for name in node.output if name],
        layers=Counter(get_operator_name(node) for node in graph.node),
    )


def _get_default_outputs(model: Message) -> list[Any]:
    """A scikit-learn classifier stands for its probabilities or scores, and not its labels."""
    ports = list(model.graph.output)
    has_label = len(ports) == 2 and ports[0].name in ("label", "output_label")
    return ports[1:] if has_label and "ai.onnx.ml" in get_opsets(model) else ports


def _get_stored_names(model: Message, key: str) -> list[str]:
    """Return the names that polycast's own export stores in the metadata, as a JSON list."""
    for entry in model.metadata_props:
        with suppress(ValueError, RecursionError):
            if entry.key == key and isinstance(names := json.loads(entry.value), list):
                return list(map(str, names))
    return []


def _get_class_names(graph: Message, outputs: list[str]) -> list[str]:
    return [
        f"p_{label}"
        for node in graph.node
        if node.op_type == "ZipMap" and list(node.output) == outputs
        for labels in node.attribute
        for label in (*labels.ints, *(text.decode(errors="replace") for text in labels.strings))
    ]


def _read_model(source: Any) -> tuple[Any, Path | None]:
    """The model, and the directory of its external weights."""
    if not isinstance(source, str | os.PathLike):
        title, directory, data = "The model", None, source.SerializeToString()
    else:
        title, directory = str(source), Path(source).parent
        data = read_model_file(Path(source), MAX_FILE_BYTES, "Save it with external data.")
    try:
        model = parse_message("ModelProto", data)
    except DecodeError:
        model = None
    if model is None or not model.graph.output or not model.opset_import:
        if directory is not None and ".onnx" not in Path(source).name.lower():
            raise make_unknown_format_error(Path(source))
        raise ModelError(
            f"{title} is not a whole ONNX model: it is cut short, damaged or of another kind. "
            "Export or download it again."
        )
    names = [port.name for port in model.graph.input]
    every = [*names, *(port.name for port in model.graph.output)]
    if len(set(names)) < len(names) or not all(isinstance(name, str) for name in every):
        raise ModelError(f"{title} has damaged or repeated input or output names. Export it again.")
    if (opset := get_opsets(model).get("", OLDEST_OPSET)) < OLDEST_OPSET:
        raise UnsupportedError(
            f"{title} uses opset {opset}, and the oldest supported is {OLDEST_OPSET}. "
            "Update it with onnx.version_converter.convert_version(model, 13)."
        )
    for opsets in map(get_opsets, (model, *model.functions)):
        for domain, newest in NEWEST_OPSETS.items():
            if opsets.get(domain, 0) > newest:
                raise UnsupportedError(
                    f"{title} uses opset {opsets[domain]} of {domain or 'ai.onnx'}, and the newest "
                    f"supported is {newest}. Export it with that opset, or update polycast."
                )
    return model, directory


def _read_input_spec(port: Message) -> InputSpec:
    declared = port.type.tensor_type
    if declared.elem_type not in (*NUMPY_TYPES, BFLOAT16):
        raise UnsupportedError(
            f"The input {port.name!r} is not a tensor of ordinary numbers. "
            "Export the model with float inputs."
        )
    shape = tuple(
        d.dim_value if d.dim_value > 0 else d.dim_param or None for d in declared.shape.dim
    )
    dtype = get_storage_type(declared.elem_type)
    return InputSpec(port.name, shape if declared.HasField("shape") else None, dtype)


def _make_input_value(x: Any, fixed: np.ndarray | None, code: int) -> TypedValue:
    """A fixed input is folded like any stored constant."""
    if fixed is None:
        return make_value(x, None, code)
    return make_value(fixed, fixed.astype(get_storage_type(code)), code)


def _unwrap_outputs(results: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs' tensors, or one error that lists every obstacle."""
    blocked = {name: value for name, value in results.items() if isinstance(value, Blocked)}
    if not blocked:
        if any(isinstance(value.exact, list) for value in results.values()):
            raise UnsupportedError("An output is a sequence. Export the model with tensor outputs.")
        return {name: value.operand for name, value in results.items()}
    obstacles = sorted(collect_obstacles(blocked.values()))
    usable = [name for name, y in results.items() if name not in blocked and y.known is None]
    remedy = (
        f"Choose an output that avoids this: outputs={usable[:8]}, or --output-name {usable[0]}."
        if usable
        else "Export the model without it, or name an earlier tensor in outputs= or --output-name."
    )
    raise UnsupportedError(
        f"The output {next(iter(blocked))!r} needs what is not supported: "
        f"{'; '.join(obstacles)}. {remedy}"
    )
