"""JAX's primitives, as NumPy calls on tensors and constants.

A rule takes the equation's inputs, then its parameters. One that only moves values has no rule:
JAX runs it on the element indices.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from polycast.base.symbolic import find_symbolic
from polycast.tracing import activations
from polycast.tracing.builder import check_size
from polycast.tracing.element_types import ObstacleError
from polycast.tracing.folding import Kind
from polycast.tracing.layers.convolution import convolve
from polycast.tracing.layers.pooling import average_pool, max_pool
from polycast.tracing.numpy_rules.choices import select_by_index
from polycast.tracing.numpy_rules.moving import add_at_indices
from polycast.tracing.tensor import Ints, Operand, Tensor, apply_function

type Function = Callable[..., Operand]


class Rule(NamedTuple):
    kind: Kind
    function: Function


RULES: dict[str, Rule] = {}

# Parameters that choose a device, a layout or an accuracy, or that repeat the result's type.
IGNORED_PARAMETERS = frozenset([
    "accuracy", "sharding", "out_sharding", "precision", "preferred_element_type", "out_dtype",
    "index_dtype", "weak_type", "new_dtype", "is_stable", "unique_indices", "indices_are_sorted",
])  # fmt: skip


def register_rules(kind: Kind, functions: dict[str, Function]) -> None:
    """Each key lists primitives, separated by spaces."""
    for names, function in functions.items():
        RULES.update(dict.fromkeys(names.split(), Rule(kind, function)))


def _divide(a: Operand, b: Operand) -> Operand:
    if a.dtype.kind == "f":
        return a / b
    if find_symbolic([a, b]) is not None:
        raise ObstacleError("integer division (convert to a float type first)")
    return (a - np.fmod(a, b)) // b


def _select_n(which: Operand, *cases: Operand) -> Operand:
    if which.dtype == bool:
        return np.where(which, cases[1], cases[0])
    return select_by_index(np.stack(cases, axis=-1), which)


def _broadcast_in_dim(x: Operand, *, shape: Sequence[int], broadcast_dimensions: Ints) -> Operand:
    added = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, tuple(added)), shape)


def _reshape(x: Operand, *, new_sizes: Sequence[int], dimensions: Sequence[int] | None) -> Operand:
    return (x if dimensions is None else np.transpose(x, dimensions)).reshape(new_sizes)


def _slice(
    x: Operand, *, start_indices: Ints, limit_indices: Ints, strides: Ints | None
) -> Operand:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim, strict=True))]


def _pad(x: Operand, value: Operand, *, padding_config: Sequence[Sequence[int]]) -> Operand:
    """Each axis has (before, after, between); a negative width crops."""
    for axis, (before, after, between) in enumerate(padding_config):
        length = x.shape[axis]
        count = before + after + length + max(length - 1, 0) * between
        check_size(count * (x.size // max(length, 1)))
        source, remainder = np.divmod(np.arange(count) - before, between + 1)
        source[(remainder != 0) | (source < 0) | (source >= length)] = length
        fill = np.broadcast_to(value, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        x = np.take(np.concatenate([x, fill], axis), source, axis)
    return x


def _sort(x: Operand, *others: Operand, dimension: int, num_keys: int) -> Operand:
    if others:
        raise ObstacleError("several operands, as in argsort")
    return np.sort(x, dimension)


def _accumulate(function: Function, x: Operand, *, axis: int, reverse: bool) -> Operand:
    return np.flip(function(np.flip(x, axis), axis), axis) if reverse else function(x, axis)


def _dot_general(a: Operand, b: Operand, *, dimension_numbers: Any) -> Operand:
    """The result's axes are the batch axes, then the free axes of a, then those of b."""
    (summed_a, summed_b), (batch_a, batch_b) = dimension_numbers
    free_a = [axis for axis in range(a.ndim) if axis not in (*batch_a, *summed_a)]
    free_b = [axis for axis in range(b.ndim) if axis not in (*batch_b, *summed_b)]

    def arrange(x: Operand, *groups: Sequence[int]) -> Operand:
        lengths = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose([axis for group in groups for axis in group]).reshape(lengths)

    shape = [*(a.shape[axis] for axis in (*batch_a, *free_a)), *(b.shape[axis] for axis in free_b)]
    product = arrange(a, batch_a, free_a, summed_a) @ arrange(b, batch_b, summed_b, free_b)
    return product.reshape(shape)


def _conv_general_dilated(
    x: Operand,
    weights: Operand,
    *,
    window_strides: Ints,
    padding: Sequence[Ints],
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
) -> Operand:
    if batch_group_count != 1:
        raise ObstacleError("batch groups")
    x_axes, weight_axes, result_axes = dimension_numbers
    widths = [(*pair, step - 1) for pair, step in zip(padding, lhs_dilation, strict=True)]
    x = _pad(x.transpose(x_axes), 0.0, padding_config=[(0, 0, 0)] * 2 + widths)
    options: dict[str, Any] = {
        "strides": window_strides,
        "dilations": rhs_dilation,
        "groups": feature_group_count,
    }
    return convolve(x, weights.transpose(weight_axes), **options).transpose(np.argsort(result_axes))


def _reduce_window(
    pool: Function,
    x: Operand,
    *,
    window_dimensions: Ints,
    window_strides: Ints,
    padding: Sequence[Ints],
    base_dilation: Ints,
    window_dilation: Ints,
) -> Operand:
    if any(step != 1 for step in base_dilation):
        raise ObstacleError("base_dilation")
    options = {"strides": window_strides, "pads": padding, "dilations": window_dilation}
    return pool(x[None, None], window_dimensions, **options)[0, 0]


def _integer_pow(x: Operand, *, y: int) -> Operand:
    return x**y


_LIKE_NUMPY = "exp exp2 expm1 log log2 log1p sin cos tan sinh cosh tanh asin acos atan atan2 asinh"
register_rules(
    Kind.GENERAL,
    {name: getattr(np, name) for name in f"{_LIKE_NUMPY} acosh atanh cbrt square".split()},
)
register_rules(Kind.GENERAL, {
    "logistic": activations.sigmoid, "integer_pow": _integer_pow, "rsqrt": lambda x: x**-0.5,
    "erf": lambda x: apply_function(x, "erf"), "erfc": lambda x: 1 - apply_function(x, "erf"),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "reduce_sum": lambda x, axes: np.sum(x, tuple(axes)),
    "reduce_prod": lambda x, axes: np.prod(x, tuple(axes)),
    "cumsum": partial(_accumulate, np.cumsum), "cumprod": partial(_accumulate, np.cumprod),
    "cumlogsumexp": partial(_accumulate, activations.logcumsumexp),
    "conv_general_dilated": _conv_general_dilated,
    "reduce_window_sum": partial(_reduce_window, partial(average_pool, divisor=1)),
})  # fmt: skip
register_rules(Kind.SUM, {"add add_any": np.add, "sub": np.subtract})
register_rules(Kind.PRODUCT, {"mul": np.multiply, "div": _divide, "sqrt": np.sqrt})
register_rules(Kind.MATMUL, {"dot_general": _dot_general})
register_rules(Kind.POWER, {"pow": np.power})
register_rules(Kind.EXACT, {
    "neg": np.negative, "abs": np.abs, "sign": np.sign, "max": np.maximum, "min": np.minimum,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "not": np.invert, "is_finite": np.isfinite, "select_n": _select_n, "sort": _sort,
    "clamp": lambda lower, x, upper: np.clip(x, lower, upper),
    "reduce_max": lambda x, axes: np.max(x, tuple(axes)),
    "reduce_min": lambda x, axes: np.min(x, tuple(axes)),
    "reduce_and": lambda x, axes: np.all(x, tuple(axes)),
    "reduce_or": lambda x, axes: np.any(x, tuple(axes)),
    "argmax": lambda x, axes: np.argmax(x, *axes), "argmin": lambda x, axes: np.argmin(x, *axes),
    "reduce_window_max": partial(_reduce_window, max_pool),
    # Every result is converted to its declared type.
    "convert_element_type copy stop_gradient name real sharding_constraint": lambda x, **_: x,
    "device_put optimization_barrier": lambda *parts, **_: list(parts),
    "broadcast_in_dim": _broadcast_in_dim, "reshape": _reshape, "slice": _slice, "pad": _pad,
    "transpose": lambda x, permutation: np.transpose(x, permutation),
    "squeeze": lambda x, dimensions: np.squeeze(x, tuple(dimensions)),
    "rev": lambda x, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, reps: np.tile(x, reps),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
})  # fmt: skip

# For each indexing primitive, the positions of the inputs that hold values; the rest are indices.
INDEXING = {
    "gather": (0,), "dynamic_slice": (0,), "dynamic_update_slice": (0, 1), "scatter": (0, 2),
}  # fmt: skip


def apply_indexing(equation: JaxprEqn, *inputs: Operand) -> Operand:
    """Run an indexing primitive on the positions of its values, to see where each one goes."""
    primitive, parameters, arguments = equation.primitive, dict(equation.params), list(inputs)
    values, start = [], 0
    for position in INDEXING[primitive.name]:
        values.append(np.ravel(x := inputs[position]))
        arguments[position] = np.arange(start, start := start + x.size, dtype=np.int32)
        arguments[position] = arguments[position].reshape(x.shape)
    _require_constant(arguments)
    if "fill_value" in parameters:
        parameters["fill_value"] = -1
    sources = np.asarray(primitive.bind(*arguments, **parameters))
    if (sources < 0).any():
        raise ObstacleError("an index that is out of range")
    return np.concatenate(values)[sources]


def apply_scatter_add(
    equation: JaxprEqn, x: Operand, indices: Operand, updates: Operand
) -> Operand:
    """The target of each update comes from the gather that is this scatter's transpose."""
    import jax

    _require_constant([indices])

    def scatter(values: Any) -> Any:
        options = equation.params["dimension_numbers"]
        zeros = np.zeros(x.shape, np.float32)
        return jax.lax.scatter_add(zeros, indices, values, options, mode=equation.params["mode"])

    if x.size >= 2**24:
        raise ObstacleError("more than 2^24 values")
    positions = np.arange(1, x.size + 1, dtype=np.float32).reshape(x.shape)
    (targets,) = jax.vjp(scatter, np.zeros(updates.shape, np.float32))[1](positions)
    is_applied = (targets := np.asarray(targets)) > 0  # an update out of range is dropped
    return add_at_indices(x, targets[is_applied] - 1, updates[is_applied])


def _require_constant(indices: Sequence[Operand]) -> None:
    if any(isinstance(index, Tensor) for index in indices):
        raise ObstacleError("an index that depends on the input")
