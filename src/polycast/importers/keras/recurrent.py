"""Recurrent layers and their wrappers. Sequences are (batch, steps, features)."""

from collections.abc import Callable
from typing import Any

import numpy as np

from polycast.importers.keras.activations import get_activation
from polycast.importers.keras.layer import Layer, flatten_structure, register_rule
from polycast.tracing.layers import recurrent
from polycast.tracing.tensor import Operand

_GATES = {"SimpleRNN": "h", "GRU": "zrh", "LSTM": "ifco"}


def _build_cell(layer: Layer, weights: list[Operand]) -> recurrent.Cell:
    """From a cell, or from a layer that holds its cell's options itself."""
    kind, (kernel, recurrent_kernel, *bias) = layer.kind.removesuffix("Cell"), weights
    if len(bias) != layer["use_bias"]:
        raise ValueError("the stored weights do not fit the layer")
    biases = np.atleast_2d(bias[0]) if bias else ()  # a GRU that resets late has two
    gates = recurrent.split_gates(_GATES[kind], kernel, recurrent_kernel, *biases)
    if kind == "SimpleRNN":
        return recurrent.RNNCell(gates, get_activation(layer))
    both = get_activation(layer), get_activation(layer, "recurrent_activation")
    if kind == "GRU":
        return recurrent.GRUCell(gates, *both, reset_after=layer["reset_after"])
    return recurrent.LSTMCell(gates, *both)


def _build_cells(layer: Layer) -> list[recurrent.Cell]:
    if layer.kind != "RNN":
        return [_build_cell(layer, layer.get_weights("cell"))]
    cell = layer.get_part("cell")
    parts = cell.get_parts("cells") if cell.kind == "StackedRNNCells" else [cell]
    cells = [_build_cell(part, part.get_weights()) for part in parts]
    for part in parts:
        part.require_options_read()
    return cells


@register_rule("RNN", *_GATES)
def _run_recurrent_layer(layer: Layer, x: Operand, initial_state: Operand = None) -> list[Operand]:
    backwards, provided, steps = (
        layer["go_backwards"],
        flatten_structure(initial_state),
        x.swapaxes(0, 1),
    )
    finals: list[Operand] = []
    for cell in _build_cells(layer):
        count = 2 if isinstance(cell, recurrent.LSTMCell) else 1
        state, provided = provided[:count] or None, provided[count:]
        steps, final = recurrent.run_sequence(cell, steps, state, reverse=backwards)
        finals += final
    steps = steps[::-1] if backwards else steps  # Keras leaves them in the order they were made
    y = steps.swapaxes(0, 1) if layer["return_sequences"] else steps[-1]
    return [y, *finals] if layer["return_state"] else [y]


@register_rule("StackedRNNCells", *(f"{kind}Cell" for kind in _GATES))
def _reject_bare_cell(layer: Layer, *args: Any, **kwargs: Any) -> None:
    layer.reject("no RNN layer around it")


@register_rule("Bidirectional")
def _bidirectional(layer: Layer, x: Operand, initial_state: Operand = None) -> list[Operand]:
    (forward_layer, backward_layer), provided = (
        layer.get_children(),
        flatten_structure(initial_state),
    )
    y, *states = forward_layer(x, initial_state=provided[: len(provided) // 2])
    reverse, *reverse_states = backward_layer(x, initial_state=provided[len(provided) // 2 :])
    both = [y, reverse[:, ::-1] if backward_layer["return_sequences"] else reverse]
    merges: dict[str | None, Callable[[], list[Operand]]] = {
        None: lambda: both,
        "concat": lambda: [np.concatenate(both, -1)],
        "sum": lambda: [np.add(*both)],
        "ave": lambda: [np.add(*both) * 0.5],
        "mul": lambda: [np.multiply(*both)],
    }
    return [*merges[layer["merge_mode"]](), *states, *reverse_states]


@register_rule("TimeDistributed")
def _time_distributed(layer: Layer, x: Operand) -> Operand:
    (y,) = flatten_structure(layer.get_part("layer")(x.reshape(-1, *x.shape[2:])))
    return y.reshape(*x.shape[:2], *y.shape[1:])
