"""Moving values about: NumPy's own function, run on the element indices."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from polycast.base.errors import UnsupportedError
from polycast.base.symbolic import find_symbolic
from polycast.tracing.builder import check_size
from polycast.tracing.numpy_rules.registry import Rule, register_rule
from polycast.tracing.tensor import (
    RULES,
    NeedsValueError,
    Operand,
    Tensor,
    get_indices,
    lift_value,
    sum_weighted,
)


def _rearrange_indices(function: Rule, x: Tensor, *args: Any, **kwargs: Any) -> Operand:
    if find_symbolic([args, list(kwargs.values())]) is not None:
        raise NeedsValueError
    if function in _RESULT_SIZES:
        check_size(_RESULT_SIZES[function](x.indices, *args, **kwargs))
    result = function(x.indices, *args, **kwargs)
    if isinstance(result, list | tuple):
        return type(result)(map(x.with_indices, result))
    check_size(np.size(result))
    return x.with_indices(result)


def _count_per_slice(indices: Any, axis: int | None) -> int:
    """How many elements share one position along `axis`."""
    return 1 if axis is None else indices.size // max(indices.shape[axis], 1)


def _count_repeated(indices: Any, repeats: Any, axis: int | None = None) -> int:
    if np.size(repeats) == 1:
        return int(indices.size * int(np.ravel(repeats)[0]))
    return _count_per_slice(indices, axis) * sum(map(int, repeats))


# For the functions that can allocate far more than they are given.
_RESULT_SIZES: dict[Any, Rule] = {
    np.tile: lambda indices, reps: indices.size * math.prod(map(int, np.ravel(reps))),
    np.repeat: _count_repeated,
    np.take: lambda array, indices, axis=None, mode=None: (
        np.size(indices) * _count_per_slice(array, axis)
    ),
    np.take_along_axis: lambda array, indices, axis=-1: math.prod(
        np.shape(indices)
        if axis is None
        else _broadcast_except_axis(array.shape, indices.shape, axis)
    ),
}


def _broadcast_except_axis(shape: Any, requested: Any, axis: int) -> Operand:
    lengths = list(shape)
    lengths[axis] = 1
    return np.broadcast_shapes(lengths, requested)


_function: Any
for _function in (
    np.reshape, np.ravel, np.transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.squeeze,
    np.expand_dims, np.matrix_transpose, np.broadcast_to, np.flip, np.fliplr, np.flipud, np.rot90,
    np.roll, np.tile, np.repeat, np.take, np.take_along_axis, np.copy, np.split, np.array_split,
    np.hsplit, np.vsplit, np.dsplit, np.diagonal, np.delete, np.atleast_1d, np.atleast_2d,
    np.atleast_3d, np.real, sliding_window_view,
):  # fmt: skip
    register_rule(_function)(partial(_rearrange_indices, _function))

register_rule(np.shape)(lambda x: x.shape)
register_rule(np.ndim)(lambda x: x.ndim)
register_rule(np.size)(lambda x, axis=None: np.size(x.indices, axis))
register_rule(np.astype)(Tensor.astype)


def _join_tensors(function: Rule, parts: Any, *args: Any, **kwargs: Any) -> Tensor:
    builder = find_symbolic(parts).builder
    tensors = [lift_value(part, builder) for part in parts]
    check_size(sum(tensor.size for tensor in tensors))
    indices = function([tensor.indices for tensor in tensors], *args, **kwargs)
    return Tensor(builder, indices, np.result_type(*{tensor.dtype for tensor in tensors}))


for _function in (np.concatenate, np.stack, np.hstack, np.vstack, np.dstack, np.column_stack):
    RULES[_function] = partial(_join_tensors, _function)


@register_rule(np.append)
def _append(x: Operand, values: Operand, axis: int | None = None) -> Tensor:
    return _join_tensors(lambda indices: np.append(indices[0], indices[1], axis), [x, values])


@register_rule(np.insert)
def _insert(x: Operand, obj: Any, values: Operand, axis: int | None = None) -> Tensor:
    return _join_tensors(lambda indices: np.insert(indices[0], obj, indices[1], axis), [x, values])


def _block(blocks: Any) -> Tensor:
    builder = find_symbolic(blocks).builder

    def convert_block(part: Any) -> Operand:
        return (
            list(map(convert_block, part)) if isinstance(part, list) else get_indices(part, builder)
        )

    return Tensor(builder, np.block(convert_block(blocks)))


RULES[np.block] = _block


@register_rule(np.broadcast_arrays)
def broadcast_arrays(*arrays: Operand) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*map(np.shape, arrays))
    return tuple(np.broadcast_to(array, shape) for array in arrays)


@register_rule(np.full_like)
def _full_like(
    x: Operand, fill_value: Operand, dtype: DTypeLike | None = None, *, shape: Any = None
) -> Operand:
    shape = np.shape(x) if shape is None else shape
    tensor, dtype = find_symbolic([x, fill_value]), np.dtype(dtype or getattr(x, "dtype", float))
    if dtype.kind in "iu" and find_symbolic(fill_value) is None:
        filled = Tensor(
            tensor.builder, get_indices(np.array(fill_value, dtype), tensor.builder), dtype
        )
    else:
        filled = tensor.lift(fill_value).astype(dtype)
    return np.broadcast_to(filled, shape).copy()


for _function, _fill in {np.zeros_like: False, np.empty_like: False, np.ones_like: True}.items():
    register_rule(_function)(
        lambda x, *args, fill=_fill, **kwargs: _full_like(x, fill, *args, **kwargs)
    )


@register_rule(np.pad)
def _pad(
    x: Tensor, pad_width: Any, mode: Any = "constant", constant_values: Operand = 0.0
) -> Tensor:
    widths = np.broadcast_to(pad_width, (x.ndim, 2)).tolist()
    check_size(math.prod(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)))
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return x.with_indices(np.pad(x.indices, pad_width, mode))
    if mode != "constant":
        raise UnsupportedError(f"Padding mode {mode!r} is not supported. Pad with a constant.")
    fill = get_indices(constant_values, x.builder)
    return Tensor(x.builder, np.pad(x.indices, pad_width, constant_values=fill))


def _rearrange_with_zeros(function: Rule, x: Tensor, k: int = 0) -> Tensor:
    """For functions that write zeros between the values they move."""
    check_size((x.size + abs(int(k))) ** 2 if x.ndim == 1 else x.size)
    zero = get_indices(0.0, x.builder)
    return x.with_indices(function(x.indices - zero, k) + zero)


for _function in (np.diag, np.tril, np.triu):
    register_rule(_function)(partial(_rearrange_with_zeros, _function))


def add_at_indices(x: Operand, targets: Operand, values: Operand) -> Operand:
    """x plus each value at its flat target. Targets with equally many values share one sum."""
    tensor = find_symbolic([x, values])
    if tensor is None:
        np.add.at(total := x.flatten(), targets.astype(np.int64), values)
        return total.reshape(x.shape)
    targets, values = targets.astype(np.int64), tensor.lift(np.broadcast_to(values, targets.shape))
    by_target = values.ravel()[np.argsort(targets, None, kind="stable")]
    counts = np.bincount(targets.ravel(), minlength=x.size)
    starts, sums = np.cumsum(counts) - counts, tensor.lift(np.zeros(x.size))
    for count in np.unique(counts[counts > 0]):
        group = starts[counts == count, None] + np.arange(count)
        sums[counts == count] = sum_weighted(by_target[group], 1.0)
    return x + sums.reshape(x.shape)
