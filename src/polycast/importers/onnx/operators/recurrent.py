"""RNN, GRU and LSTM."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from polycast.importers.onnx.operators.elementwise import ACTIVATIONS
from polycast.importers.onnx.registry import Operation, define_family
from polycast.tracing.layers.recurrent import (
    Activation,
    Cell,
    GRUCell,
    LSTMCell,
    RNNCell,
    run_sequence,
    split_gates,
)
from polycast.tracing.tensor import Operand

operator = define_family("Recurrent")

_GATE_ORDER = {"RNN": "h", "GRU": "zrh", "LSTM": "iofc"}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
_REVERSE_FLAGS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_FORMULAS = ACTIVATIONS | {
    "Affine": lambda x, *, alpha=1.0, beta=0.0: x * alpha + beta,
    "ScaledTanh": lambda x, *, alpha=1.0, beta=1.0: np.tanh(x * beta) * alpha,
}


@operator("RNN", "GRU", "LSTM")
def _run_recurrent(
    op: Operation,
    x: Operand,
    input_weights: Operand,
    hidden_weights: Operand,
    biases: Operand = None,
    _: Operand = None,
    initial_h: Operand = None,
    initial_c: Operand = None,
    peepholes: Operand = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> Operand:
    initial = [initial_h, initial_c][: 2 if op.name == "LSTM" else 1]
    if layout:  # the batch comes first
        x, *initial = (None if part is None else np.swapaxes(part, 0, 1) for part in (x, *initial))
    backwards = _REVERSE_FLAGS[direction]
    names = activations or _DEFAULT_ACTIVATIONS[op.name] * len(backwards)
    functions = _iterate_activations(op, names, activation_alpha, activation_beta)
    runs = []
    for i, reverse in enumerate(backwards):
        both_biases = () if biases is None else np.split(biases[i], 2)
        order = _GATE_ORDER[op.name]
        gates = split_gates(order, input_weights[i].T, hidden_weights[i].T, *both_biases)
        cell: Cell
        f = _clip_argument(next(functions), clip)
        if op.name == "RNN":
            cell = RNNCell(gates, f)
        elif op.name == "GRU":
            cell = GRUCell(
                gates, _clip_argument(next(functions), clip), f, bool(linear_before_reset)
            )
        else:
            g, h = _clip_argument(next(functions), clip), next(functions)
            peephole_weights = (
                None
                if peepholes is None
                else dict(zip("iof", np.split(peepholes[i], 3), strict=True))
            )
            cell = LSTMCell(gates, g, f, h, peephole_weights, coupled=bool(input_forget))
        state = [None if part is None else part[i] for part in initial]
        runs.append(run_sequence(cell, x, state, reverse=reverse, lengths=op.get_constant(4)))
    outputs, states = zip(*runs, strict=True)
    y = np.stack(outputs, axis=1)  # (steps, directions, batch, units)
    last = [np.stack(parts, axis=layout) for parts in zip(*states, strict=True)]
    return np.moveaxis(y, 2, 0) if layout else y, *last


def _iterate_activations(
    op: Operation, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    """Each function takes the next alpha and beta only if it has such a parameter."""
    formulas = {name.lower(): formula for name, formula in _FORMULAS.items()}
    parameters = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        if name.lower() not in formulas:
            raise op.make_error(f"with the activation {name}")
        formula = formulas[name.lower()]
        keys = [key for key in formula.__kwdefaults__ or () if parameters.get(key)]
        yield partial(formula, **{key: parameters[key].pop(0) for key in keys})
    raise ValueError("too few activations are listed")


def _clip_argument(function: Activation, limit: float | None) -> Activation:
    return function if limit is None else lambda x: function(np.clip(x, -limit, limit))
