"""Keras's activations by name, with its defaults."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polycast.importers.keras.layer import Layer
from polycast.tracing import activations
from polycast.tracing.tensor import Operand, apply_function


def relu(
    x: Operand, negative_slope: float = 0, max_value: Any = None, threshold: float = 0
) -> Operand:
    if threshold != 0:  # with max_value, Keras clips from below too, at 0
        positive = x if max_value is None else np.clip(x, 0.0, max_value)
        return np.where(x > threshold, positive, (x - threshold) * negative_slope)
    y = apply_function(x, "leaky_relu", negative_slope) if negative_slope else np.maximum(x, 0.0)
    return y if max_value is None else np.minimum(y, max_value)


def _glu(x: Operand, axis: int = -1) -> Operand:
    value, gate = np.split(x, 2, axis)
    return value * activations.sigmoid(gate)


ACTIVATIONS: dict[str, Callable[..., Operand]] = {
    "linear": lambda x: x,
    "relu": relu,
    "relu6": lambda x: np.clip(x, 0.0, 6.0),
    "leaky_relu": lambda x, negative_slope=0.2: relu(x, negative_slope),
    "elu": lambda x, alpha=1.0: apply_function(x, "elu", alpha),
    "celu": activations.celu,
    "selu": activations.selu,
    "gelu": activations.gelu,
    "glu": _glu,
    "silu": activations.silu,
    "swish": activations.silu,
    "mish": activations.mish,
    "tanh": np.tanh,
    "sigmoid": activations.sigmoid,
    "log_sigmoid": lambda x: -apply_function(-x, "softplus"),
    "exponential": np.exp,
    "softplus": lambda x: apply_function(x, "softplus"),
    "softsign": activations.softsign,
    "softmax": activations.softmax,
    "log_softmax": activations.log_softmax,
    "squareplus": lambda x, b=4: (x + np.sqrt(x * x + b)) * 0.5,
    "sparse_plus": lambda x: (np.clip(x, -1.0, 1.0) + 1) ** 2 * 0.25 + np.maximum(x - 1, 0.0),
    "sparse_sigmoid": lambda x: activations.hard_sigmoid(x, 0.5),
    "hard_sigmoid": activations.hard_sigmoid,
    "keras2_hard_sigmoid": lambda x: activations.hard_sigmoid(x, 0.2),
    "hard_silu": activations.hard_swish,
    "hard_swish": activations.hard_swish,
    "hard_tanh": lambda x: np.clip(x, -1.0, 1.0),
    "hard_shrink": lambda x, threshold=0.5: np.where(np.abs(x) > threshold, x, 0.0),
    "soft_shrink": lambda x, threshold=0.5: x - np.clip(x, -threshold, threshold),
    "tanh_shrink": lambda x: x - np.tanh(x),
}


def get_activation(layer: Layer, option: str = "activation") -> Callable[[Operand], Operand]:
    """The layer's activation: a name, a function of keras.ops, or a layer without weights."""
    name = layer.get(option) or "linear"
    if isinstance(name, dict) and str(name.get("module")).startswith("keras"):
        if name["class_name"] != "function" and (inner := layer.get_part(option)).rule is not None:
            return inner
        if name["config"] == "gelu" and "activations" not in name["module"]:
            return partial(activations.gelu, approximate=True)  # the default in keras.ops
        name = name["config"] if name["class_name"] == "function" else name
    if not isinstance(name, str) or name not in ACTIVATIONS:
        shown = (
            name.get("registered_name") or name["class_name"] if isinstance(name, dict) else name
        )
        layer.reject(f"the activation {shown!r}")
    return ACTIVATIONS[name]
