"""Branches and loops. They are unrolled, so their conditions must not depend on the data."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from polycast.base.errors import TooLargeError
from polycast.importers.onnx.application import apply_operator
from polycast.importers.onnx.registry import OPERATORS, Operation
from polycast.importers.onnx.values import TypedValue, make_constant
from polycast.tracing.builder import Builder
from polycast.tracing.folding import Blocked, collect_obstacles

type Subgraph = Callable[[list[Any]], list[Any]]

MAX_ITERATIONS = 20_000


def _run_if(
    op: Operation, builder: Builder, *, then_branch: Subgraph, else_branch: Subgraph
) -> Any:
    return (then_branch if _get_constant_condition(op, op.inputs[0]) else else_branch)([])


def _run_loop(op: Operation, builder: Builder, *, body: Subgraph) -> Any:
    limit, condition, *carried = op.inputs
    max_count: Any = None if limit is None else _get_constant_condition(op, limit)
    if condition is None:
        _check_iterations(np.inf if max_count is None else max_count)
    keep_going, rows = condition or make_constant(np.array(True)), []
    for iteration in count():
        if (max_count is not None and iteration >= max_count) or (
            condition and not _get_constant_condition(op, keep_going)
        ):
            break
        _check_iterations(iteration)
        is_typical = iteration == 1 and max_count is not None and max_count <= MAX_ITERATIONS
        with builder.check_repetition(max_count - 2 if is_typical else 0):
            keep_going, *results = body([make_constant(np.array(iteration)), keep_going, *carried])
        if blocked := _merge_blocked([keep_going, *results]):
            return [blocked] * len(op.requested)
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    return carried + [_stack_values(column, 0, op, builder) for column in zip(*rows, strict=True)]


def _run_scan(
    op: Operation,
    builder: Builder,
    *,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Any = None,
) -> Any:
    if op.opset < 9:
        raise op.make_error("before opset 9")
    if not 0 < num_scan_inputs <= len(op.inputs):
        raise ValueError("num_scan_inputs is out of range")
    carried: list[Any] = list(op.inputs[:-num_scan_inputs])
    scanned: list[Any] = list(op.inputs[-num_scan_inputs:])
    axes = scan_input_axes or [0] * num_scan_inputs
    backwards = scan_input_directions or [0] * num_scan_inputs
    _check_iterations(length := scanned[0].exact.shape[axes[0]])
    rows = []
    for t in range(length):
        slices = [
            _apply_layout_operator(
                "Gather", [x, make_constant(np.array(~t if back else t))], op, builder, axis=axis
            )
            for x, axis, back in zip(scanned, axes, backwards, strict=True)
        ]
        with builder.check_repetition(length - 2 if t == 1 else 0):
            results = body(carried + slices)
        if blocked := _merge_blocked(results):
            return [blocked] * len(op.requested)
        carried, row = results[: len(carried)], results[len(carried) :]
        rows.append(row)
    columns = list(zip(*rows, strict=True))
    axes = scan_output_axes or [0] * len(columns)
    backwards = scan_output_directions or [0] * len(columns)
    return carried + [
        _stack_values(column[::-1] if back else column, axis, op, builder)
        for column, axis, back in zip(columns, axes, backwards, strict=True)
    ]


def _get_constant_condition(op: Operation, value: Any) -> Any:
    if value.known is None:
        raise op.make_error("whose condition depends on the data (data-dependent control flow)")
    return value.known.item()


def _check_iterations(iterations: float) -> None:
    if iterations > MAX_ITERATIONS:
        raise TooLargeError(
            f"A loop in the model runs more than {MAX_ITERATIONS:,} times. Use a shorter sequence."
        )


def _merge_blocked(results: Sequence[Any]) -> Blocked | None:
    obstacles = collect_obstacles(results)
    return Blocked(obstacles) if obstacles else None


def _apply_layout_operator(
    name: str, inputs: Any, op: Operation, builder: Builder, **attributes: Any
) -> TypedValue:
    inner = Operation(name, op.opset, inputs, [True], inputs[0].type, op.steps)
    return apply_operator(OPERATORS[name], inner, attributes, builder)[0]


def _stack_values(
    values: Sequence[TypedValue], axis: int, op: Operation, builder: Builder
) -> TypedValue:
    sequence = _apply_layout_operator("SequenceConstruct", values, op, builder)
    return _apply_layout_operator(
        "ConcatFromSequence", [sequence], op, builder, axis=axis, new_axis=1
    )


CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {
    "If": _run_if,
    "Loop": _run_loop,
    "Scan": _run_scan,
}
