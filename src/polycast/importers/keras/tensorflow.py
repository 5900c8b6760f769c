"""The TensorFlow functions that Keras 2 wraps in a layer when they are applied to its tensors."""

from functools import partial
from typing import Any

import numpy as np

from polycast.importers.keras.layer import Json, Layer, Rule, register_rule
from polycast.tracing.tensor import Operand


def _apply_binary(function: Rule, x: Operand, y: Operand) -> Operand:
    return function(x, y)


def _reduce_axes(function: Rule, x: Operand, axis: Json = None, keepdims: bool = False) -> Operand:
    return function(x, tuple(axis) if isinstance(axis, list) else axis, keepdims=keepdims)


_TF_FUNCTIONS: dict[str, Rule] = {
    **{
        f"math.{name}": getattr(np, name)
        for name in ("abs", "cos", "exp", "log", "negative", "sin", "sqrt", "square", "tanh")
    },
    **{
        f"math.{name}": partial(_apply_binary, getattr(np, name))
        for name in ("add", "subtract", "multiply", "divide", "pow", "maximum", "minimum")
    },
    **{
        f"math.reduce_{name}": partial(_reduce_axes, getattr(np, name))
        for name in ("sum", "mean", "max", "min")
    },
    "__operators__.add": lambda x, y: x + y,
    "math.truediv": lambda x, y: np.divide(x, y),
    "concat": lambda values, axis: np.concatenate(values, axis),
    "expand_dims": lambda x, axis: np.expand_dims(x, axis),
    "reshape": lambda x, shape: np.reshape(x, shape),
    "clip_by_value": lambda x, clip_value_min, clip_value_max: np.clip(
        x, clip_value_min, clip_value_max
    ),
    "__operators__.getitem": lambda x, slice_spec: x[_decode_key(slice_spec)],
}


def _decode_key(key: Json) -> Any:
    if isinstance(key, dict):
        return slice(key["start"], key["stop"], key["step"])
    return tuple(map(_decode_key, key)) if isinstance(key, list) else key


@register_rule("TFOpLambda", "SlicingOpLambda")
def _call_tf_function(layer: Layer, *args: Operand, name: object = None, **kwargs: Any) -> Operand:
    if layer["function"] not in _TF_FUNCTIONS:
        layer.reject(f"the function tf.{layer['function']}")
    return _TF_FUNCTIONS[layer["function"]](*args, **kwargs)
