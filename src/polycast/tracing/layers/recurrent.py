"""Recurrent cells, and the loop that runs one over a sequence or, in one-step mode, once."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from polycast.base.errors import InputError, UnsupportedError
from polycast.tracing.activations import sigmoid
from polycast.tracing.builder import Builder, check_totals
from polycast.tracing.layers.stepping import ONE_STEP_REMEDY, RecordingBuilder, SteppingBuilder
from polycast.tracing.tensor import Operand, find_builder, lift_value

type Activation = Callable[[Operand], Operand]
type State = tuple[Any, ...]  # (h,) or (h, c), each (batch, units); h is also the output


class Gate(NamedTuple):
    """x W + b + h R + b': a dense layer on z = [h; x]."""

    input_weights: Any  # (inputs, units)
    hidden_weights: Any  # (units, units)
    input_bias: Any = None
    hidden_bias: Any = None

    def from_input(self, x: Operand) -> Operand:
        return _add_bias(x @ self.input_weights, self.input_bias)

    def from_hidden(self, h: Operand) -> Operand:
        return _add_bias(h @ self.hidden_weights, self.hidden_bias)

    def __call__(self, x: Operand, h: Operand) -> Operand:
        return self.from_input(x) + self.from_hidden(h)


def split_gates(
    order: str,
    input_weights: Operand,
    hidden_weights: Operand,
    input_bias: Operand = None,
    hidden_bias: Operand = None,
) -> dict[str, Gate]:
    """Cut weights (inputs, gates · units) and biases into gates, one for each letter of `order`."""
    parts = [
        [None] * len(order) if stacked is None else np.split(stacked, len(order), axis=-1)
        for stacked in (input_weights, hidden_weights, input_bias, hidden_bias)
    ]
    return {letter: Gate(*gate) for letter, *gate in zip(order, *parts, strict=True)}


def _add_bias(x: Operand, bias: Operand) -> Operand:
    return x if bias is None else x + bias


@dataclass(frozen=True)
class RNNCell:
    """Its one gate is called h."""

    gates: dict[str, Gate]
    activation: Activation = np.tanh

    def __call__(self, x: Operand, state: State) -> State:
        return (self.activation(self.gates["h"](x, state[0])),)


@dataclass(frozen=True)
class GRUCell:
    """Its gates are z (update), r (reset) and h. `reset_after` resets h R + b', and not h."""

    gates: dict[str, Gate]
    activation: Activation = np.tanh
    gate_activation: Activation = sigmoid
    reset_after: bool = True

    def __call__(self, x: Operand, state: State) -> State:
        (h,), gate = state, self.gates["h"]
        update, reset = (self.gate_activation(self.gates[name](x, h)) for name in "zr")
        memory = reset * gate.from_hidden(h) if self.reset_after else gate.from_hidden(reset * h)
        candidate = self.activation(gate.from_input(x) + memory)
        return (candidate + update * (h - candidate),)


@dataclass(frozen=True)
class LSTMCell:
    """Its gates are i (input), f (forget), c (candidate) and o (output)."""

    gates: dict[str, Gate]
    activation: Activation = np.tanh
    gate_activation: Activation = sigmoid
    output_activation: Activation | None = None  # on the cell state; by default, `activation`
    peepholes: dict[str, Any] | None = None  # weights on the cell state, for i, f and o
    projection: Operand = None  # (units, outputs)
    coupled: bool = False  # forget = 1 - input

    def __call__(self, x: Operand, state: State) -> State:
        h, c = state
        input_gate = self._evaluate_gate("i", x, h, c)
        forget_gate = 1 - input_gate if self.coupled else self._evaluate_gate("f", x, h, c)
        c = forget_gate * c + input_gate * self.activation(self.gates["c"](x, h))
        h = self._evaluate_gate("o", x, h, c) * (self.output_activation or self.activation)(c)
        return h if self.projection is None else h @ self.projection, c

    def _evaluate_gate(self, name: str, x: Operand, h: Operand, c: Operand) -> Operand:
        peephole_term = None if self.peepholes is None else c * self.peepholes[name]
        return self.gate_activation(_add_bias(self.gates[name](x, h), peephole_term))


type Cell = RNNCell | GRUCell | LSTMCell


def run_sequence(
    cell: Cell,
    x: Operand,
    state: Sequence[Any] | None = None,
    *,
    reverse: bool = False,
    lengths: Operand = None,
) -> tuple[Any, State]:
    """x (steps, batch, inputs) -> the outputs (steps, batch, units), and the last state.

    A part of `state` that is None starts at zero. With `reverse` the steps run last to first, and
    each output stays at its input's place. Past its entry in `lengths`, a row gives zeros.
    """
    check_totals(3 * len(x))  # no cell has fewer operations
    carried = _build_initial_state(cell, x.shape[1], state)
    builder = find_builder([x, carried, list(cell.gates.values())])
    if isinstance(builder, RecordingBuilder):
        builder.runs.append(x.shape[:2])
    if isinstance(builder, SteppingBuilder):
        _check_one_step(len(x), reverse)
        carried = tuple(map(builder.take_state, carried))
    if builder is not None:
        cell, x = _lift_hidden_biases(cell, builder), lift_value(x, builder)
        carried = tuple(lift_value(part, builder) for part in carried)
    outputs: list[Operand] = []
    for t in range(len(x))[:: -1 if reverse else 1]:
        is_typical = len(outputs) == 1  # the first step also makes the constants
        with builder.check_repetition(len(x) - 2) if builder and is_typical else nullcontext():
            new = cell(x[t], carried)
        if lengths is None or (active := np.reshape(t < lengths, (-1, 1))).all():
            carried, output = new, new[0]
        else:
            carried = tuple(np.where(active, *pair) for pair in zip(new, carried, strict=True))
            output = np.where(active, new[0], 0.0)
        outputs.append(output)
    if isinstance(builder, SteppingBuilder):
        builder.next_states += carried
    return np.stack(outputs[:: -1 if reverse else 1]), carried


def _build_initial_state(cell: Cell, batch: int, provided: Sequence[Any] | None) -> State:
    """h has as many entries as a gate reads, and c as many as it gives."""
    sizes = next(iter(cell.gates.values())).hidden_weights.shape
    shapes = [(batch, size) for size in sizes[: 2 if isinstance(cell, LSTMCell) else 1]]
    return tuple(
        np.zeros(shape) if part is None else np.broadcast_to(part, shape)
        for shape, part in zip(shapes, provided or [None] * len(shapes), strict=True)
    )


def _lift_hidden_biases(cell: Cell, builder: Builder) -> Cell:
    """A gate's two biases are never added up front. As a node, the second is one more term."""
    gates = {
        name: gate._replace(hidden_bias=lift_value(gate.hidden_bias, builder))
        for name, gate in cell.gates.items()
        if gate.hidden_bias is not None
    }
    return replace(cell, gates=cell.gates | gates)


def _check_one_step(steps: int, reverse: bool) -> None:
    if reverse:
        raise UnsupportedError(
            "A recurrent layer that runs backwards needs the whole sequence, so it has no single "
            "step. Load the model without `step`."
        )
    if steps != 1:
        raise InputError(
            f"One step was asked for, but a recurrent layer gets {steps} steps. {ONE_STEP_REMEDY}"
        )
