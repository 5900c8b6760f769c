"""TFLite (LiteRT) files of float models. No runtime is needed, and nothing in the file runs."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from polycast.base.errors import ModelError, UnsupportedError, format_list
from polycast.files.access import PathLike
from polycast.importers.containers import read_model_file
from polycast.importers.errors import wrap_model_errors
from polycast.importers.spec import Example, InputSpec, ModelSpec, Reference, Trace, TraceCall
from polycast.importers.tflite import schema
from polycast.importers.tflite.operators import FUSED_ACTIVATIONS, RULES
from polycast.importers.tflite.schema import Table
from polycast.tracing.builder import Builder, check_size, check_totals
from polycast.tracing.element_types import ObstacleError
from polycast.tracing.folding import (
    Blocked,
    Kind,
    Value,
    apply_typed_rule,
    collect_obstacles,
    wrap_constant,
)
from polycast.tracing.tensor import Operand

MAX_FILE_BYTES = 2**31

wrap_tflite_errors = partial(wrap_model_errors, remedy="Convert or download the model again.")


class Node(NamedTuple):
    name: str
    inputs: list[int]  # tensor indices; -1 is an absent input
    outputs: list[int]
    options: dict[str, Operand]


def read_spec(source: PathLike, example: Example) -> ModelSpec:
    data = read_model_file(Path(source), MAX_FILE_BYTES, "Use a smaller model.")
    with wrap_tflite_errors(str(source)):
        if data[4:8] != b"TFL3":
            raise ValueError("it lacks TFLite's file identifier")
        program = Program(Table(data, 0))
        input_specs = [program.get_input_spec(*item) for item in program.inputs.items()]

    def forward(call: TraceCall) -> Trace:
        with wrap_tflite_errors(str(source)), np.errstate(all="ignore"):
            outputs = program.trace(call)
        return Trace(outputs, Reference(partial(program.evaluate, call.requested)))

    layers = Counter(node.name for node in program.nodes)
    return ModelSpec(input_specs, forward, list(program.outputs), layers=layers)


class Program:
    """The main subgraph of a file."""

    def __init__(self, model: Table) -> None:
        graph = model.read_tables(schema.MODEL_SUBGRAPHS)[0]
        self.buffers = model.read_tables(schema.MODEL_BUFFERS)
        self.tensors = graph.read_tables(schema.GRAPH_TENSORS)
        names = list(map(_read_operator_name, model.read_tables(schema.MODEL_OPERATOR_CODES)))
        self.nodes = [_read_node(t, names) for t in graph.read_tables(schema.GRAPH_OPERATORS)]
        check_totals(len(self.nodes))
        # A signature has the names that the user chose, such as state for serving_default_state:0.
        signatures = model.read_tables(schema.MODEL_SIGNATURES)
        main = [s for s in signatures if s.read_scalar(schema.SIGNATURE_SUBGRAPH, "I") == 0][:1]
        self.inputs = self._name_ports(graph, schema.GRAPH_INPUTS, main, schema.SIGNATURE_INPUTS)
        self.outputs = self._name_ports(graph, schema.GRAPH_OUTPUTS, main, schema.SIGNATURE_OUTPUTS)

    def _name_ports(
        self, graph: Table, field: int, signatures: Sequence[Table], signature_field: int
    ) -> dict[str, int]:
        names = {
            entry.read_scalar(schema.ENTRY_TENSOR, "I"): entry.read_text(schema.ENTRY_NAME)
            for signature in signatures
            for entry in signature.read_tables(signature_field)
        }
        ports: dict[str, int] = {}
        for index in graph.read_vector(field).tolist():
            name = names.get(index) or self.tensors[index].read_text(schema.TENSOR_NAME)
            ports[name if name and name not in ports else f"tensor{len(ports)}"] = index
        return ports

    def get_dtype(self, index: int) -> np.dtype:
        tensor = self.tensors[index]
        code = tensor.read_scalar(schema.TENSOR_TYPE, "b")
        quantization = tensor.read_table(schema.TENSOR_QUANTIZATION)
        is_quantized = quantization and quantization.read_vector(schema.QUANTIZATION_SCALE).size
        if is_quantized or code not in schema.TENSOR_TYPES:
            raise UnsupportedError(
                f"The tensor {tensor.read_text(schema.TENSOR_NAME)!r} is quantised or not numeric, "
                "and polycast reads float TFLite models. Convert the model without quantisation."
            )
        return np.dtype(schema.TENSOR_TYPES[code])

    def get_input_spec(self, name: str, index: int) -> InputSpec:
        tensor = self.tensors[index]
        shape = tensor.read_vector(schema.TENSOR_SHAPE_SIGNATURE).tolist()
        shape = shape or tensor.read_vector(schema.TENSOR_SHAPE).tolist()
        return InputSpec(name, tuple(n if n >= 0 else None for n in shape), self.get_dtype(index))

    def _read_constant(self, index: int) -> Value | Blocked:
        tensor = self.tensors[index]
        if tensor.read_scalar(schema.TENSOR_IS_VARIABLE, "?"):
            return Blocked(("a variable that keeps its value between calls (unroll the layer)",))
        if tensor.read_table(schema.TENSOR_SPARSITY):
            return Blocked(("sparse weights",))
        if np.isnan(array := self._read_array(index)).any():
            name = tensor.read_text(schema.TENSOR_NAME)
            raise ModelError(f"The weights {name!r} hold NaN. Train or convert them again.")
        return wrap_constant(array)

    def _read_array(self, index: int) -> Operand:
        tensor = self.tensors[index]
        buffer = self.buffers[tensor.read_scalar(schema.TENSOR_BUFFER, "I")]
        data: Operand = buffer.read_vector(schema.BUFFER_DATA, "u1")
        if (offset := buffer.read_scalar(schema.BUFFER_OFFSET, "Q")) > 1:  # after the flatbuffer
            data = np.frombuffer(
                buffer.data, "u1", buffer.read_scalar(schema.BUFFER_SIZE, "Q"), offset
            )
        return data.view(self.get_dtype(index)).reshape(tensor.read_vector(schema.TENSOR_SHAPE))

    def _find_live_nodes(self, requested: Sequence[str]) -> list[Node]:
        needed, live = {self.outputs[name] for name in requested}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                live.append(node)
                needed.update(node.inputs)
        return live[::-1]

    def trace(self, call: TraceCall) -> dict[str, Operand]:
        values: dict[int, Value | Blocked] = {}
        for (name, index), x in zip(self.inputs.items(), call.inputs, strict=True):
            is_fixed = name in call.fixed
            values[index] = wrap_constant(call.fixed[name]) if is_fixed else Value(x)

        def get_value(index: int) -> Value | Blocked:
            if index not in values:
                values[index] = self._read_constant(index)
            return values[index]

        for node in self._find_live_nodes(call.requested):
            operands = [get_value(index) for index in node.inputs if index >= 0]
            with call.builder.use_label(f"{node.name} {node.outputs[0]}"):
                results = self._trace_node(node, operands, call.builder)
            values |= dict(zip(node.outputs, results, strict=True))
        outputs = {name: get_value(self.outputs[name]) for name in call.requested}
        if obstacles := collect_obstacles(outputs.values()):
            raise UnsupportedError(
                f"The model's output needs what is not supported: {format_list(obstacles, 40)}. "
                "Convert the model without it, or give load_model the original model."
            )
        return {name: y.operand for name, y in outputs.items() if isinstance(y, Value)}

    def _trace_node(
        self, node: Node, operands: Sequence[Value | Blocked], builder: Builder
    ) -> Sequence[Value | Blocked]:
        obstacles = collect_obstacles(operands) + (node.name,) * (node.name not in RULES)
        if not obstacles:
            values = [value for value in operands if isinstance(value, Value)]
            try:
                return self._fold_node(node, values, builder)
            except ObstacleError as error:
                obstacles = (f"{node.name} with {error.reason}",)
            except UnsupportedError as error:
                obstacles = (f"{node.name}: {error}",)
        return [Blocked(obstacles)] * len(node.outputs)

    def _fold_node(self, node: Node, operands: list[Value], builder: Builder) -> Sequence[Value]:
        rule, dtypes = RULES[node.name], list(map(self.get_dtype, node.outputs))
        settings = [value for i, value in enumerate(operands) if i in rule.settings]
        if any(value.known is None for value in settings):
            raise ObstacleError("a shape or an index that depends on the input")
        function = partial(_run_node, node)
        return apply_typed_rule(rule.kind, function, operands, dtypes, builder, node.name == "CAST")

    def evaluate(self, requested: Sequence[str], *inputs: Operand) -> Mapping[str, Operand]:
        """Run the graph on numbers, each tensor in its declared type."""
        pairs = zip(self.inputs.values(), inputs, strict=True)
        values = {index: x.astype(self.get_dtype(index)) for index, x in pairs}

        def get_array(index: int) -> Operand:
            return values[index] if index in values else self._read_array(index)

        for node in self._find_live_nodes(requested):
            results = _run_node(node, *(get_array(index) for index in node.inputs if index >= 0))
            for index, y in zip(node.outputs, results, strict=True):
                values[index] = np.asarray(y).astype(self.get_dtype(index))
        return {name: get_array(self.outputs[name]) for name in requested}


def _run_node(node: Node, *arguments: Operand) -> list[Operand]:
    rule, options, remaining = RULES[node.name], dict(node.options), iter(arguments)
    activation = options.pop("activation", 0)
    if activation and activation not in FUSED_ACTIVATIONS:
        raise ObstacleError(f"the fused activation {activation}")
    if rule.kind in (Kind.SUM, Kind.PRODUCT, Kind.POWER):
        check_size(math.prod(np.broadcast_shapes(*map(np.shape, arguments))))
    y = rule.function(*(next(remaining) if i >= 0 else None for i in node.inputs), **options)
    y = FUSED_ACTIVATIONS[activation](y) if activation else y
    return y if isinstance(y, list) else [y]


def _read_operator_name(code: Table) -> str:
    number = max(code.read_scalar(schema.CODE_SHORT, "b"), code.read_scalar(schema.CODE_LONG, "i"))
    if not 0 <= number < len(schema.OPERATOR_NAMES):
        return f"the operator {number}"
    name = schema.OPERATOR_NAMES[number]
    return f"{code.read_text(schema.CODE_CUSTOM_NAME)} (custom)" if name == "CUSTOM" else name


def _read_node(operator: Table, names: Sequence[str]) -> Node:
    name = names[operator.read_scalar(schema.OPERATOR_CODE_INDEX, "I")]
    table, options = operator.read_table(schema.OPERATOR_OPTIONS), {}
    for field, text in enumerate(RULES[name].fields.split() if name in RULES else ()):
        option, _, spelling = text.partition(":")
        code, _, default = spelling.partition("=")
        value: Operand = [] if code == "v" else int(default or 0)
        if table is not None:
            is_vector = code == "v"
            value = (
                table.read_vector(field).tolist()
                if is_vector
                else table.read_scalar(field, code, value)
            )
        options[option] = value
    options.pop("_", None)
    inputs, outputs = (
        operator.read_vector(field).tolist()
        for field in (schema.OPERATOR_INPUTS, schema.OPERATOR_OUTPUTS)
    )
    return Node(name, inputs, outputs, options)
