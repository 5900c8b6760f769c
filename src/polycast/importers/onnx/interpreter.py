"""Runs an ONNX graph on symbolic tensors."""

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from polycast.base.errors import ModelError, TooLargeError, UnsupportedError
from polycast.importers.errors import wrap_model_errors
from polycast.importers.onnx.application import apply_operator
from polycast.importers.onnx.control import CONTROL_FLOW, Subgraph
from polycast.importers.onnx.functions import get_standard_body, has_standard_body
from polycast.importers.onnx.registry import OPERATORS, Operation, Step
from polycast.importers.onnx.schema import Message
from polycast.importers.onnx.tensors import FLOAT, read_sparse_tensor, read_tensor
from polycast.importers.onnx.values import TypedValue, make_constant
from polycast.tracing.builder import MAX_GRAPH_ELEMENTS, MAX_NODES, Builder
from polycast.tracing.element_types import ObstacleError
from polycast.tracing.folding import Blocked, Kind, collect_obstacles

type Values = MutableMapping[str, Any]  # name -> TypedValue or Blocked

MAX_NESTING = 32  # functions and subgraphs inside one another
RANDOM_OPERATORS = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
)  # fmt: skip

wrap_onnx_errors = partial(
    wrap_model_errors, remedy="Check the shape of the input, or export the model again."
)


@dataclass(frozen=True)
class Scope:
    """What a list of nodes is run in."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, Any] = field(default_factory=dict)  # the calling node's attributes
    label: str = ""  # of the standard operator whose body this is
    depth: int = 0


def get_opsets(owner: Message) -> dict[str, int]:
    return {_get_domain(entry): entry.version for entry in owner.opset_import}


def get_operator_name(node: Message) -> str:
    return f"{_get_domain(node)}.{node.op_type}" if _get_domain(node) else str(node.op_type)


def _get_function_key(node: Message) -> tuple[str, ...]:
    return node.domain, node.op_type, node.overload


def _get_domain(entry: Message) -> str:
    return "" if entry.domain == "ai.onnx" else entry.domain


def _find_live_nodes(nodes: Sequence[Any], requested: Iterable[str]) -> tuple[list[Any], set[str]]:
    """The nodes that `requested` needs, in order, and the names of all that is read."""
    needed, retained = set(requested), []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            retained.append(node)
            needed.update(filter(None, node.input))
            for body in (a.g for a in node.attribute if a.HasField("g")):
                needed |= _find_live_nodes(body.node, [output.name for output in body.output])[1]
    return retained[::-1], needed


class Interpreter:
    def __init__(self, model: Message, directory: Path | None, builder: Builder) -> None:
        self.directory, self.builder = directory, builder
        self.functions: dict[tuple[str, ...], Any] = {
            (f.domain, f.name, f.overload): f for f in model.functions
        }
        self.n_steps = self.n_folded = 0
        self.steps: list[Step] = []

    def run_graph(
        self, graph: Message, values: dict[str, Any], requested: Sequence[str], scope: Scope
    ) -> list[Any]:
        """`values` holds the graph's inputs."""
        nodes, needed = _find_live_nodes(graph.node, requested)
        self._check_expansion(nodes)
        return self._run_nodes(
            nodes, needed, self._read_weights(graph, needed) | values, requested, scope
        )

    def _check_expansion(self, nodes: Sequence[Any]) -> None:
        """Count the steps first: a few functions that call each other twice can stand for 2³⁰."""

        @cache
        def count_steps(key: tuple[str, ...], depth: int) -> int:
            if key not in self.functions or depth > MAX_NESTING:
                return 1
            return 1 + sum(
                count_steps(_get_function_key(node), depth + 1) for node in self.functions[key].node
            )

        _check_totals(sum(count_steps(_get_function_key(node), 0) for node in nodes), 0)

    def _read_weights(self, graph: Message, needed: set[str]) -> dict[str, Any]:
        values = {}
        for tensor in graph.initializer:
            if tensor.name in needed:
                values[tensor.name] = self._read_stored(graph, read_tensor, tensor, tensor)
        for sparse in graph.sparse_initializer:
            if sparse.values.name in needed:
                values[sparse.values.name] = self._read_stored(
                    graph, read_sparse_tensor, sparse, sparse.values
                )
        return values

    def _read_stored(
        self, graph: Message, read: Any, stored: Message, entries: Any
    ) -> TypedValue | Blocked:
        try:
            with wrap_onnx_errors(f"the model's tensor {entries.name!r}"):
                array = read(stored, self.directory)
        except UnsupportedError as error:
            return Blocked((str(error),), varies=False)
        if array.dtype.kind == "f" and np.isnan(array).any():
            readers = {node.op_type for node in graph.node if entries.name in node.input}
            if array.size > 1 or readers != {"Where"}:  # which marks a result as undefined
                raise ModelError(
                    f"The weights {entries.name!r} hold NaN. Train or export them again."
                )
        self._add_to_totals(0, array.size)
        return make_constant(array, entries.data_type)

    def _run_nodes(
        self,
        nodes: list[Any],
        needed: set[str],
        values: Values,
        requested: Sequence[str],
        scope: Scope,
    ) -> list[Any]:
        self._add_to_totals(len(nodes) + 1, 0)
        if scope.depth > MAX_NESTING:
            raise TooLargeError(
                f"The model nests functions or subgraphs more than {MAX_NESTING} deep. Inline them."
            )
        for node in nodes:
            name = get_operator_name(node)
            label = scope.label or f"{name} {node.name or node.output[0]!r}"
            with wrap_onnx_errors(f"the model's operation {label}"), self.builder.use_label(label):
                used = [output in needed for output in node.output]
                try:
                    results = self._run_node(node, name, values, used, scope)
                except ObstacleError as error:
                    results = [Blocked((f"{name} with {error.reason}",))] * len(used)
                except UnsupportedError as error:
                    results = [Blocked((str(error),))] * len(used)
                absent = Blocked((f"the further outputs of {name}",))
                for i, output in enumerate(node.output):
                    values[output] = results[i] if i < len(results) else absent
        return [_get_value(values, name) for name in requested]

    def _run_node(
        self, node: Message, name: str, values: Values, used: list[bool], scope: Scope
    ) -> list[Any]:
        inputs = [_get_value(values, source) if source else None for source in node.input]
        attributes = _bind_attributes(node, scope)
        local = self.functions.get(_get_function_key(node))
        if local is not None and (_get_domain(node) or name not in OPERATORS):
            return self._call_function(local, inputs, attributes, used, scope)
        opset = scope.opsets.get(_get_domain(node), 1)
        blocked = [value for value in inputs if isinstance(value, Blocked)]
        if blocked or name in RANDOM_OPERATORS:
            return [_propagate_blocked(node, name, opset, inputs)] * len(used)
        if name not in OPERATORS and name not in CONTROL_FLOW:
            body = get_standard_body(node, _get_domain(node), opset, attributes, inputs)
            if body is None:
                raise UnsupportedError(name)
            return self._call_function(
                body, inputs, attributes, used, replace(scope, label=self.builder.label)
            )

        first = next(filter(None, inputs), None)
        op = Operation(name, opset, inputs, used, first.type if first else FLOAT, self.steps)
        settings = {key: self._decode_attribute(a, values, scope) for key, a in attributes.items()}
        if name in CONTROL_FLOW:
            return CONTROL_FLOW[name](op, self.builder, **settings)
        results = apply_operator(OPERATORS[name], op, settings, self.builder)
        arrays = [y.known for y in results if isinstance(y.known, np.ndarray)]
        self._add_to_totals(0, sum(array.size for array in arrays if array.flags.owndata))
        return results

    def _call_function(
        self,
        function: Any,
        inputs: list[Any],
        provided: Mapping[str, Any],
        used: list[bool],
        outer: Scope,
    ) -> list[Any]:
        arguments = {default.name: default for default in function.attribute_proto} | dict(provided)
        opsets = {**outer.opsets, **get_opsets(function)}
        scope = Scope(opsets, arguments, outer.label, outer.depth + 1)
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        requested = [name for name, use in zip(function.output, used, strict=False) if use]
        self._run_nodes(*_find_live_nodes(function.node, requested), values, requested, scope)
        return [values.get(name) for name in function.output]

    def _compile_subgraph(self, graph: Message, outer: Values, scope: Scope) -> Subgraph:
        names, requested = [port.name for port in graph.input], [port.name for port in graph.output]
        nodes, needed = _find_live_nodes(graph.node, requested)
        weights, inner = self._read_weights(graph, needed), replace(scope, depth=scope.depth + 1)

        def run(inputs: list[Any]) -> list[Any]:
            values = ChainMap(dict(zip(names, inputs, strict=True)), weights, outer)
            return self._run_nodes(nodes, needed, values, requested, inner)

        return run

    def _decode_attribute(self, attribute: Message, values: Values, scope: Scope) -> Any:
        """An attribute as a Python value; a subgraph becomes a function of its inputs."""
        match attribute.type:
            case 1:
                return attribute.f
            case 2:
                return attribute.i
            case 3:
                return attribute.s.decode()
            case 4:
                return make_constant(
                    read_tensor(attribute.t, self.directory), attribute.t.data_type
                )
            case 5:
                return self._compile_subgraph(attribute.g, values, scope)
            case 6:
                return list(attribute.floats)
            case 7:
                return list(attribute.ints)
            case 8:
                return [text.decode() for text in attribute.strings]
            case 11:
                return make_constant(read_sparse_tensor(attribute.sparse_tensor, self.directory))
        raise ValueError(f"the attribute {attribute.name} has an unknown type")

    def _add_to_totals(self, steps: int, constants: int) -> None:
        self.n_steps, self.n_folded = self.n_steps + steps, self.n_folded + constants
        _check_totals(self.n_steps, self.n_folded)


def _check_totals(steps: int, constants: int) -> None:
    if steps > MAX_NODES or constants > MAX_GRAPH_ELEMENTS:
        raise TooLargeError(
            f"The model runs more than {MAX_NODES:,} operations, or holds more than "
            f"{MAX_GRAPH_ELEMENTS:,} constants. Use a smaller model or a shorter sequence."
        )


def _get_value(values: Values, name: str) -> Any:
    if name not in values:
        raise ModelError(
            f"The model reads {name!r} before anything defines it. Export the model again."
        )
    return values[name]


def _bind_attributes(node: Message, scope: Scope) -> dict[str, Any]:
    """Inside a function, an attribute may stand for one of the calling node's."""
    return {
        a.name: scope.arguments[a.ref_attr_name] if a.ref_attr_name else a
        for a in node.attribute
        if not a.ref_attr_name or a.ref_attr_name in scope.arguments
    }


def _propagate_blocked(node: Message, name: str, opset: int, inputs: Sequence[Any]) -> Blocked:
    """The obstacles before a node that cannot run, with its own if it would be one too."""
    obstacles = set(collect_obstacles(inputs))
    varies = any(
        value.varies if isinstance(value, Blocked) else value.known is None
        for value in filter(None, inputs)
    )
    kind = OPERATORS[name].kind if name in OPERATORS else None
    if name in RANDOM_OPERATORS:
        obstacles.add(f"{name} (random)")
    elif kind is Kind.CONSTANT and varies:
        obstacles.add(f"{name} on a value that depends on the input")
    elif not (kind or name in CONTROL_FLOW or has_standard_body(node, _get_domain(node), opset)):
        obstacles.add(name)
    return Blocked(tuple(obstacles), varies and kind is not Kind.SHAPE)
