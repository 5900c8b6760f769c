"""Running an exported program on symbolic tensors."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate, map_arg

from polycast.base.arrays import format_list
from polycast.base.errors import ModelError, PolycastError, UnsupportedError
from polycast.graph.nodes import Linear
from polycast.importers.torch.registry import Rule, find_rule, get_numpy_type
from polycast.tracing.builder import Builder, check_size
from polycast.tracing.element_types import (
    ObstacleError,
    check_float_type,
    check_integer_range,
    declare_float_type,
)
from polycast.tracing.folding import Blocked, Kind, Value, collect_obstacles, fold_operation
from polycast.tracing.tensor import NeedsValueError, Operand, Tensor

_IGNORED_KEYWORDS = {
    "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy",
}  # fmt: skip


def _wrap_constant(known: Any) -> Any:
    """Return PyTorch's own result as a `Value`, a list of them, or `Blocked`."""
    if isinstance(known, list | tuple):
        return [_wrap_constant(part) for part in known]
    if not isinstance(known, torch.Tensor):
        return Value(known, known, is_real=False)
    if known.is_complex() or known.is_quantized:
        return Blocked((f"a tensor of type {known.dtype}",))
    known = known.detach().cpu().to_dense()
    is_real = known.is_floating_point()
    return Value(
        (known.float() if is_real and known.itemsize < 4 else known).numpy(), known, is_real
    )


class Interpreter:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.nodes = list(program.graph.nodes)
        placeholders = [node for node in self.nodes if node.op == "placeholder"]
        state = program.state_dict | program.constants
        signature = program.graph_signature
        mutated = {s.target for s in signature.output_specs if s.kind.name.endswith("_MUTATION")}
        self.inputs, self.weights, self.mutated = [], {}, {}
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            if spec.kind.name == "USER_INPUT":
                self.inputs.append(node)
            elif isinstance(weight := state.get(spec.target), torch.Tensor):
                self.weights[node] = _wrap_constant(weight.clone())  # the model may write to it
                if spec.target in mutated:
                    self.mutated[node] = spec.target.removeprefix("source.")
        results = zip(self.nodes[-1].args[0], signature.output_specs, strict=True)
        self.outputs = [node for node, spec in results if spec.kind.name == "USER_OUTPUT"]

    def run(
        self,
        inputs: Sequence[Any],
        known: Sequence[Any],
        requested: Sequence[int],
        builder: Builder,
    ) -> list[Any]:
        """The outputs at the positions `requested`. `known` holds the inputs that are fixed."""
        outputs = [self.outputs[position] for position in requested]
        needed = set(outputs)
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        values = dict(self.weights)
        for node in needed & values.keys():
            if isinstance(values[node], Value) and np.isnan(values[node].exact).any():
                name = node.name.partition("source_")[2] or node.name
                raise ModelError(f"The weights {name!r} hold NaN. Train the model again.")
        for node, x, fixed in zip(self.inputs, inputs, known, strict=True):
            dtype = node.meta["val"].dtype
            declare_float_type(builder, _get_type_name(dtype))
            values[node] = Value(x, fixed, dtype.is_floating_point)
        # A buffer that the model writes to gets a node of its own, to see whether it is also read.
        states = {}
        for node in needed & self.mutated.keys():
            if (size := (stored := values[node]).exact.size) > 0:
                position = builder.append(Linear(size, (), stored.exact.astype(float).ravel()))
                indices = builder.get_node_indices(position).reshape(stored.exact.shape)
                dtype = get_numpy_type(stored.known.dtype)
                values[node] = Value(Tensor(builder, indices, dtype), None, stored.is_real)
                states[position] = self.mutated[node]
        for node in self.nodes:
            if node in needed and node not in values:
                with builder.use_label(_format_node_label(node)), np.errstate(all="ignore"):
                    values[node] = _evaluate_node(node, values, builder)
        results = [values[node] for node in outputs]
        if obstacles := _collect_obstacles(results):
            raise UnsupportedError(
                f"The model's output depends on what polycast cannot expand: "
                f"{format_list(obstacles, 40)}. Rewrite those parts, or choose other outputs."
            )
        tensors = [result.operand for result in results]
        _reject_state(states, tensors, builder)
        return tensors


def _reject_state(states: dict[int, str], outputs: Sequence[Operand], builder: Builder) -> None:
    nodes = {n for y in outputs if isinstance(y, Tensor) for n in builder.find_nodes(y.indices)}
    for position, name in states.items():
        if not nodes.isdisjoint(builder.find_dependents({position})):
            raise UnsupportedError(
                f"The model keeps state: it writes to {name!r}, and its output depends on the "
                "previous content. Pass that state to forward as an argument, and return it."
            )


def _get_type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _format_node_label(node: torch.fx.Node) -> str:
    """The operator, and the submodule that called it."""
    name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
    stack = list((node.meta.get("nn_module_stack") or {}).values())
    path = stack[-1][0].partition(".")[2] if stack else ""
    return f"{stack[-1][1].rpartition('.')[2]} {path!r} ({name})" if path else name


def _flatten_arguments(structure: Any) -> list[Any]:
    if isinstance(structure, dict):
        structure = list(structure.values())
    if isinstance(structure, list | tuple):
        return [leaf for item in structure for leaf in _flatten_arguments(item)]
    return [structure]


def _collect_obstacles(values: Any) -> tuple[str, ...]:
    return collect_obstacles(_flatten_arguments(values))


def _evaluate_node(node: torch.fx.Node, values: dict[Any, Any], builder: Builder) -> Any:
    """A `Value`, a list of them, or `Blocked`."""
    if node.op != "call_function":
        return Blocked(())  # a branch or a loop's body; the operator that runs it is named
    operands = [values[source] for source in node.all_input_nodes]
    if node.target is operator.getitem and isinstance(operands[0], list):
        return operands[0][node.args[1]]
    rule, title = find_rule(node.target), builder.label
    if _is_random(node) and rule is None:
        return Blocked(
            (*_collect_obstacles(operands), f"{title}, which is random (call model.eval())")
        )
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return Blocked((f"{title}, which is data-dependent control flow (use torch.where)",))
    if any(isinstance(value, Blocked) for value in operands):
        lacks_rule = rule is None or rule.kind is Kind.CONSTANT
        return Blocked((*_collect_obstacles(operands), *[title] * lacks_rule))
    try:
        for result in _flatten_arguments(node.meta.get("val")):
            if all(isinstance(length, int) for length in getattr(result, "shape", [None])):
                check_size(math.prod(result.shape))
        return _apply_rule(node, rule, map_arg((node.args, node.kwargs), values.get), builder)
    except NeedsValueError:
        return Blocked((f"{title}, with an index or a mask that depends on the input",))
    except ObstacleError as error:
        return Blocked((f"{title}, with {error.reason}",))
    except UnsupportedError as error:
        return Blocked((f"{title}{error}",))
    except PolycastError:
        raise
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(
            f"Cannot import {title} ({type(error).__name__}: {error}). Check that the model runs "
            "on the example and the fixed inputs, or rewrite that operation."
        ) from error


def _apply_rule(node: torch.fx.Node, rule: Rule | None, arguments: Any, builder: Builder) -> Any:
    operands = [value for value in _flatten_arguments(arguments) if isinstance(value, Value)]
    has_reals, declared = any(value.is_real for value in operands), node.meta.get("val")
    kind, known, native = rule and rule.kind, None, None
    if kind is Kind.SHAPE:
        args, kwargs = _map_values(arguments, lambda v: _make_placeholder(v, node))
        return _wrap_constant(_zero_uninitialized(node, node.target(*args, **kwargs)))
    if all(value.known is not None for value in operands):
        args, kwargs = _map_values(arguments, lambda v: v.known)
        with torch.random.fork_rng(devices=[], enabled=_is_random(node)):
            known = _zero_uninitialized(node, node.target(*args, **kwargs))
        native = _flatten_arguments(constant := _wrap_constant(known))
        if kind is Kind.CONSTANT or not operands or _collect_obstacles(native):
            return constant
        if rule is None and not (has_reals and any(value.is_real for value in native)):
            return constant
    elif torch.Tag.data_dependent_output in getattr(node.target, "tags", ()):
        raise UnsupportedError(", which reads a value as a Python number (leave out .item())")
    if rule is None or kind is Kind.CONSTANT:
        raise UnsupportedError("" if known is None else ", of weights (store its result instead)")
    if known is None and has_reals and kind is not Kind.EXACT and _is_integer(declared):
        raise ObstacleError(f"a cast to {declared.dtype}, which truncates (keep the value real)")

    def run(values: list[Operand]) -> list[Operand]:
        by_operand = dict(zip(operands, values, strict=True))
        args, kwargs = _fill_defaults(node.target, *_map_values(arguments, by_operand.get))
        if rule.first is not None:
            args.insert(0, node.target if rule.first == "operator" else declared.dtype)
        return [rule.function(*args, **kwargs)]

    rounding_count = 1 + (node.kwargs.get("alpha", 1) != 1)  # a + alpha · b
    folded = fold_operation(rule.kind, operands, run, native, builder, rounding_count)
    return constant if folded is None else _wrap_result(folded[0][0], known, declared, folded[1])


def _is_integer(declared: Any) -> bool:
    return isinstance(declared, torch.Tensor) and get_numpy_type(declared.dtype).kind in "iu"


def _map_values(arguments: Any, form: Any) -> Any:
    return map_aggregate(arguments, lambda item: form(item) if isinstance(item, Value) else item)


def _is_random(node: torch.fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_real(known: Any) -> bool:
    return isinstance(known, torch.Tensor) and known.is_floating_point()


def _make_placeholder(value: Value, node: torch.fx.Node) -> Any:
    """A tensor of the same shape and type."""
    if value.known is not None:
        return value.known
    return torch.zeros(value.exact.shape, dtype=node.args[0].meta["val"].dtype)


def _zero_uninitialized(node: torch.fx.Node, result: Any) -> Any:
    """Memory that PyTorch leaves unset must not reach the graph."""
    return result.zero_() if "empty" in node.target.__name__ else result


def _fill_defaults(target: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    positional, keywords = list(args), {}
    for parameter in target._schema.arguments[len(args) :]:
        value = kwargs.get(parameter.name, parameter.default_value)
        if not parameter.kwarg_only:
            positional.append(value)
        elif parameter.name not in _IGNORED_KEYWORDS:
            keywords[parameter.name] = value
    return positional, keywords


def _wrap_result(result: Any, known: Any, declared: Any, roundings: int) -> Any:
    """A rule's result as a `Value` of the type that the program declares."""
    if isinstance(result, Blocked):
        return result
    if isinstance(declared, list | tuple):
        parts = list(result) if isinstance(result, list | tuple) else [result]
        parts += [Blocked(("the indices or statistics that an operator also gives",))] * len(
            declared
        )
        rows = zip(parts, known or [None] * len(declared), declared, strict=False)
        return [
            _wrap_constant(k)
            if k is not None and not _is_real(k)
            else _wrap_result(part, k, meta, roundings)
            for part, k, meta in rows
        ]
    if declared.is_complex():
        raise UnsupportedError(", which is complex")
    dtype, is_real = get_numpy_type(declared.dtype), declared.is_floating_point()
    if not isinstance(result, Tensor):
        return Value(np.asarray(result, dtype), known, is_real, roundings)
    if is_real and known is None:
        check_float_type(result.builder, _get_type_name(declared.dtype))
    elif dtype.kind in "iu":
        check_integer_range(result.builder, result.indices, dtype)
    return Value(Tensor(result.builder, result.indices, dtype), known, is_real, roundings)
