"""Check that one step of a recurrent model, repeated, is the model on a longer sequence.

The step is the model run on a sequence of length one. That loses whatever else looks along time,
such as a convolution, pooling, attention or a sum. No format says which axis is time, so axes are
lengthened in turn until the recurrent layers take more steps.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, islice, product
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import PolycastError, UnsupportedError
from polycast.graph.evaluate import evaluate_graph, evaluate_node
from polycast.importers.spec import InputSpec, ModelSpec, TraceCall
from polycast.tracing.layers.stepping import RecordingBuilder, SteppingBuilder
from polycast.tracing.tensor import Tensor, finish_graph, lift_value

type TimeAxes = dict[str, int]  # the time axis of each input that has one

STEPS = 17  # a prime, which no stride divides
MAX_CHOICES = 32  # of time axes
SCALES = np.array([1.0, 0.01, 0.3, 3.0, 100.0])  # of the trial inputs, whose units are unknown
TOLERANCE = 1e-9  # both sides do the same float64 arithmetic, but for the order of sums


class CallLayout(NamedTuple):
    """How a model is called: each input's shape, sample (if any) and value (if it is fixed)."""

    shapes: Mapping[str, tuple[int, ...]]
    samples: Mapping[str, Any]
    fixed: Mapping[str, np.ndarray]
    requested: tuple[str, ...]

    @property
    def free_sizes(self) -> dict[str, int]:
        return {k: math.prod(shape) for k, shape in self.shapes.items() if k not in self.fixed}

    def lengthen_axes(self, axes: TimeAxes, count: int) -> CallLayout:
        shapes, samples, fixed = dict(self.shapes), dict(self.samples), dict(self.fixed)
        for name, shape in self.shapes.items():
            key: Any = ...
            if (axis := axes.get(name)) is not None:
                shapes[name] = (*shape[:axis], shape[axis] * count, *shape[axis + 1 :])
                key = (*[slice(None)] * axis, list(range(shape[axis])) * count)
            for values in (samples, fixed):
                if hasattr(values.get(name), "detach"):  # a torch tensor stays one
                    values[name] = values[name].reshape(shape)[key]
                elif name in values and (name in axes or hasattr(values[name], "shape")):
                    values[name] = np.reshape(values[name], shape)[key]
        return CallLayout(shapes, samples, fixed, self.requested)

    def run(self, spec: ModelSpec, builder: Any, n_states: int = 0) -> Mapping[str, Any]:
        inputs: list[Any] = []
        start = n_states
        for input_spec in spec.inputs:
            shape, value = self.shapes[input_spec.name], self.fixed.get(input_spec.name)
            if value is None:
                indices = np.arange(start, start := start + math.prod(shape))
                inputs.append(Tensor(builder, indices.reshape(shape)))
            else:
                inputs.append(lift_value(value, builder) if input_spec.is_real else value)
        return spec.forward(TraceCall(inputs, self.requested, builder, self.fixed)).outputs


def check_step_equivalence(
    read_spec: Callable[[Any], ModelSpec], spec: ModelSpec, one_step: CallLayout, n_states: int
) -> None:
    """`describe` gives the model's spec for other samples, by name."""
    step = SteppingBuilder(n_states, sum(one_step.free_sizes.values()))
    outputs = one_step.run(spec, step, n_states)
    batches = {batch for _, batch in step.runs}
    for axes in _enumerate_time_axes(spec.inputs, one_step):
        declared = [
            n for s in spec.inputs if (n := _get_declared_length(s, one_step, axes.get(s.name)))
        ]
        for count in (STEPS, *(declared[:1] or [2])):
            sequence_outputs = None
            with suppress(PolycastError):  # it may take no other length on these axes
                sequence_layout = one_step.lengthen_axes(axes, count)
                builder = RecordingBuilder(sum(sequence_layout.free_sizes.values()))
                sequence_outputs = sequence_layout.run(read_spec(sequence_layout.samples), builder)
            if sequence_outputs is None:
                continue
            steps = sum(steps for steps, _ in builder.runs)
            if steps > len(step.runs) and batches == {batch for _, batch in builder.runs}:
                return _compare_step_with_sequence(
                    step,
                    outputs,
                    builder,
                    sequence_outputs,
                    *_sample_sequences(one_step, axes, count),
                )
            if declared:
                raise _make_step_error("it does not give each step to its recurrent layers")
            break
    return None  # the model takes one step only


def _get_declared_length(input_spec: InputSpec, one_step: CallLayout, axis: int | None) -> int:
    """The declared length of an axis that the example cut down to one step; else 0."""
    if (
        axis is None
        or input_spec.shape is None
        or not isinstance(length := input_spec.shape[axis], int)
    ):
        return 0
    return length if length != one_step.shapes[input_spec.name][axis] else 0


def _enumerate_time_axes(input_specs: Any, one_step: CallLayout) -> Iterator[TimeAxes]:
    """Ways to give some inputs a time axis, the likeliest first."""

    def score_axis(input_spec: InputSpec, axis: int | None) -> int:
        if axis is None:
            return 3
        if _get_declared_length(input_spec, one_step, axis):
            return -9
        is_open = input_spec.shape is None or not isinstance(input_spec.shape[axis], int)
        return (axis == 0) + (
            0 if is_open else 1 if one_step.shapes[input_spec.name][axis] == 1 else 4
        )

    def score_choice(choice: Any) -> int:
        return sum(map(score_axis, input_specs, choice, strict=False))

    ranked = [
        sorted([None, *range(len(one_step.shapes[s.name]))], key=lambda axis: score_axis(s, axis))
        for s in input_specs
    ]
    for choice in sorted(islice(product(*ranked), MAX_CHOICES**2), key=score_choice)[:MAX_CHOICES]:
        if axes := {s.name: a for s, a in zip(input_specs, choice, strict=True) if a is not None}:
            yield axes


def _sample_sequences(one_step: CallLayout, axes: TimeAxes, count: int) -> tuple[Floats, Floats]:
    """Random sequences: as (count, trials, inputs of a step), and as (trials, all the inputs)."""
    rng, by_step, sequences = np.random.default_rng(0), [], []
    for name, size in one_step.free_sizes.items():
        x = rng.uniform(-1, 1, (count if name in axes else 1, len(SCALES), size)) * SCALES[:, None]
        x[:, 0] = np.abs(x[:, 0])  # for a model that takes a logarithm
        by_step.append(np.broadcast_to(x, (count, len(SCALES), size)))
        tensors = x.reshape(len(x), len(SCALES), *one_step.shapes[name])
        sequence = np.concatenate(tensors, 1 + axes[name]) if name in axes else tensors[0]
        sequences.append(sequence.reshape(len(SCALES), -1))
    return np.concatenate(by_step, -1), np.concatenate(sequences, -1)


def _compare_step_with_sequence(
    step: SteppingBuilder,
    outputs: Mapping[str, Any],
    builder: RecordingBuilder,
    sequence_outputs: Mapping[str, Any],
    by_step: Floats,
    sequences: Floats,
) -> None:
    start = finish_graph(step, [Tensor(step, indices) for indices in step.replaced])
    advance = finish_graph(step, step.next_states)
    state = evaluate_graph(
        start, np.hstack([np.zeros((len(sequences), step.n_states)), by_step[0]])
    )
    step_inputs = []
    for x in by_step:
        step_inputs.append(np.hstack([state, x]))
        state = evaluate_graph(advance, step_inputs[-1])
    points = np.stack(step_inputs, 1)  # (trials, steps, inputs)
    for name, y in sequence_outputs.items():
        if np.size(y) == 0:
            continue
        actual = evaluate_graph(finish_graph(step, [outputs[name]]), np.concatenate(points))
        expected = evaluate_graph(finish_graph(builder, [y]), sequences)
        if not _matches_sequence_output(
            actual.reshape(*points.shape[:2], -1), expected, np.shape(y)
        ):
            label = _find_first_unmatched_node(step, points[0], builder, sequences[:1])
            raise _make_step_error(f"{label or f'the output {name!r}'} looks along time")


def _matches_sequence_output(actual: Floats, expected: Floats, shape: tuple[int, ...]) -> bool:
    """Whether an output is that of the last step, or those of all the steps along some axis."""
    trials, count, size = actual.shape
    layouts = [actual[:, -1]] + [
        actual.reshape(trials, count, outer, -1).swapaxes(1, 2).reshape(trials, -1)
        for outer in accumulate(shape, mul, initial=1)
        if size % outer == 0
    ]
    tolerance = TOLERANCE * np.where(np.isfinite(expected), np.abs(expected), 0.0).max(
        1, keepdims=True
    )
    return any(
        layout.shape == expected.shape and np.isclose(layout, expected, 0, tolerance, True).all()
        for layout in layouts
    )


@np.errstate(all="ignore")
def _find_first_unmatched_node(step: Any, points: Floats, builder: Any, sequence: Floats) -> str:
    """The first operation on the sequence with a value that arises in none of the steps."""

    def evaluate_nodes(nodes: Any, inputs: Floats) -> list[Floats]:
        values = [inputs]
        for node in nodes[1:]:
            values.append(evaluate_node(node, values, len(inputs)))
        return values

    step_values = np.unique(
        np.concatenate([*evaluate_nodes(step.nodes, points), [[0.0]]], axis=None)
    )
    for label, value in zip(builder.labels, evaluate_nodes(builder.nodes, sequence), strict=True):
        value = value[np.isfinite(value)]
        tolerance = 1e-12 * np.abs(value).max(initial=0)
        if (
            step_values.searchsorted(value - tolerance)
            == step_values.searchsorted(value + tolerance, "right")
        ).any():
            return str(label)
    return ""


def _make_step_error(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"One step of this model, repeated, is not the model on a sequence: {reason}. Load the "
        "whole sequence without step= or --step, or choose outputs that come before that part."
    )
