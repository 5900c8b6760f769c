"""The functions of keras.ops, and the operators, as they appear in a Functional model."""

from functools import partial
from typing import Any

import numpy as np

from polycast.importers.keras.activations import ACTIVATIONS
from polycast.importers.keras.layer import OPERATIONS, Layer, Rule, cast_tensor, to_snake_case
from polycast.tracing.tensor import Operand, apply_function


def _apply_operation(function: Rule, layer: Layer, *args: Any, **kwargs: Any) -> Operand:
    """An operation's options are its function's keyword arguments."""
    options = {key: layer[key] for key in layer.config if key not in ("name", "dtype")}
    if isinstance(options.get("axis"), list):
        options["axis"] = tuple(options["axis"])
    return function(*args, **kwargs, **options)


def _get_item(x: Operand, key: Any) -> Operand:
    is_index_list = isinstance(key, list) and all(isinstance(item, int) for item in key)
    if is_index_list:
        raise ValueError("a list of indices is stored like a tuple; use keras.ops.take")
    return x[tuple(key) if isinstance(key, list) else key]


_LIKE_NUMPY = (
    "Add Subtract Multiply Divide TrueDivide Negative Power Square Sqrt Reciprocal Abs Absolute "
    "Sign Exp Expm1 Log Log1p Log2 Log10 Sin Cos Tan Sinh Cosh Tanh Arcsin Arccos Arctan Arctan2 "
    "Arcsinh Arccosh Arctanh Maximum Minimum Greater GreaterEqual Less LessEqual Where Matmul Dot "
    "Sum Mean Prod Var Std Cumsum Concatenate Stack Transpose ExpandDims Squeeze Moveaxis Swapaxes "
    "Flip Roll Repeat Take"
)
_LIKE_ACTIVATIONS = (
    "Relu Relu6 LeakyRelu Elu Celu Selu Gelu Glu Silu Sigmoid LogSigmoid Softplus Softsign Softmax "
    "LogSoftmax Squareplus HardSigmoid HardSilu HardTanh HardShrink SoftShrink TanhShrink"
)
_FUNCTIONS: dict[str, Rule] = {
    **{kind: getattr(np, to_snake_case(kind)) for kind in _LIKE_NUMPY.split()},
    **{kind: ACTIVATIONS[to_snake_case(kind)] for kind in _LIKE_ACTIVATIONS.split()},
    "ReLU": ACTIVATIONS["relu"],
    "GetItem": _get_item,
    "Reshape": lambda x, newshape: np.reshape(x, newshape),
    "Tile": lambda x, repeats: np.tile(x, repeats),
    "Split": lambda x, indices_or_sections, axis: np.split(x, indices_or_sections, axis),
    "Clip": lambda x, x_min, x_max: np.clip(x, x_min, x_max),
    "Max": lambda x, initial, **axes: _apply_initial(np.maximum, np.max(x, **axes), initial),
    "Min": lambda x, initial, **axes: _apply_initial(np.minimum, np.min(x, **axes), initial),
    "Einsum": lambda *operands, subscripts: np.einsum(subscripts, *operands),
    "Erf": lambda x: apply_function(x, "erf"),
    "Rsqrt": lambda x: x**-0.5,
}


def _apply_initial(pairwise: Rule, x: Operand, initial: Any) -> Operand:
    return x if initial is None else pairwise(x, initial)


OPERATIONS |= {kind: partial(_apply_operation, function) for kind, function in _FUNCTIONS.items()}
OPERATIONS["Cast"] = lambda layer, x: cast_tensor(x, layer["dtype"])
