"""Operators that rearrange a tensor, or read its shape. None adds a node to the graph."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from polycast.importers.onnx.registry import Operation, define_family
from polycast.importers.onnx.tensors import FLOAT, INT64
from polycast.tracing.builder import check_size
from polycast.tracing.folding import Kind
from polycast.tracing.tensor import Ints, Operand

operator = define_family("Shapes", Kind.EXACT)
sequence = define_family("Sequences", Kind.EXACT)

MAX_PARTS = 100_000  # of a split

operator("Identity")(lambda op, x: x)


@operator("Dropout", note="not in training mode")
def _dropout(
    op: Operation, x: Operand, *_: Operand, ratio: float = 0.5, seed: int = 0, is_test: int = 0
) -> Operand:
    training = not is_test if op.opset < 7 else op.get_constant(2, False)
    if training and op.get_constant(1, ratio) > 0:
        raise op.make_error("in training mode (random; export after model.eval())")
    return x, np.broadcast_to(True, x.shape)


@operator("Shape", kind=Kind.SHAPE)
def _shape(op: Operation, x: Operand, *, start: int = 0, end: int | None = None) -> Operand:
    op.type = INT64
    return np.array(x.shape[start:end], np.int64)


@operator("Size", kind=Kind.SHAPE)
def _size(op: Operation, x: Operand) -> Operand:
    op.type = INT64
    return x.size


@operator("EyeLike", kind=Kind.SHAPE)
def _eye_like(op: Operation, x: Operand, *, k: int = 0, dtype: int = 0) -> Operand:
    op.type = dtype or op.type
    rows, columns = x.shape
    return np.eye(rows, columns, k)


@operator("Reshape")
def _reshape(op: Operation, x: Operand, shape: Operand, *, allowzero: int = 0) -> Operand:
    return x.reshape(
        [n if n or allowzero else x.shape[i] for i, n in enumerate(op.get_integers(1))]
    )


@operator("Flatten")
def flatten(op: Operation, x: Operand, *, axis: int = 1) -> Operand:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def _squeeze(op: Operation, x: Operand, _: Operand = None, *, axes: Any = None) -> Operand:
    axes = op.get_integers(1, axes)
    return np.squeeze(x, None if axes is None else tuple(axes))


@operator("Unsqueeze")
def _unsqueeze(op: Operation, x: Operand, _: Operand = None, *, axes: Any = None) -> Operand:
    return np.expand_dims(x, tuple(op.get_integers(1, axes)))


@operator("Transpose")
def _transpose(op: Operation, x: Operand, *, perm: Ints | None = None) -> Operand:
    return np.transpose(x, perm)


@operator("Concat")
def _concat(op: Operation, *parts: Operand, axis: int) -> Operand:
    check_size(sum(part.size for part in parts))
    return np.concatenate(parts, axis)


@operator("Split")
def _split(
    op: Operation,
    x: Operand,
    _: Operand = None,
    *,
    axis: int = 0,
    split: Operand = None,
    num_outputs: int = 0,
) -> Operand:
    sizes = op.get_integers(1, split)
    if sizes is None:
        size = math.ceil(x.shape[axis] / len(op.requested))
        return tuple(np.split(x, [size * i for i in range(1, len(op.requested))], axis))
    return tuple(_split_by_sizes(x, sizes, axis))


def _split_by_sizes(x: Operand, sizes: list[int], axis: int) -> list[Operand]:
    if len(sizes) > MAX_PARTS or sum(sizes) != x.shape[axis] or min(sizes) < 0:
        raise ValueError(f"the parts do not add up to {x.shape[axis]}, or are too many")
    return np.split(x, list(accumulate(sizes[:-1])), axis)


@operator("Expand")
def _expand(op: Operation, x: Operand, _: Operand) -> Operand:
    shape = np.broadcast_shapes(x.shape, op.get_integers(1))
    check_size(math.prod(shape))
    return np.broadcast_to(x, shape)


@operator("Tile")
def _tile(op: Operation, x: Operand, _: Operand) -> Operand:
    check_size(max(x.size, 1) * math.prod(max(count, 1) for count in op.get_integers(1)))
    return np.tile(x, op.get_integers(1))


@operator("Pad")
def _pad(
    op: Operation,
    x: Operand,
    _: Operand = None,
    fill: Operand = None,
    axes: Any = None,
    *,
    mode: Any = "constant",
    pads: Ints | None = None,
    value: float = 0.0,
) -> Operand:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise op.make_error(f"in mode {mode!r}")
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[op.get_integers(3, np.arange(x.ndim))] = np.reshape(op.get_integers(1, pads), (2, -1)).T
    cuts, widths = np.maximum(-widths, 0).tolist(), np.maximum(widths, 0)
    x = x[tuple(slice(before, -after or None) for before, after in cuts)]
    check_size(math.prod(n + sum(w) for n, w in zip(x.shape, widths.tolist(), strict=True)))
    if mode != "constant":
        return np.pad(x, widths, mode)
    inside = np.pad(np.ones(x.shape, bool), widths)
    fill = np.array(value, x.dtype) if fill is None else fill.reshape(())
    return np.where(inside, np.pad(x, widths), fill)


@operator("DepthToSpace")
def _depth_to_space(op: Operation, x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    (n, _, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, -1, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, -1, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, -1, h * b, w * b)


@operator("SpaceToDepth")
def _space_to_depth(op: Operation, x: Operand, *, blocksize: int, mode: str = "DCR") -> Operand:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return x.reshape(n, c, h // b, b, w // b, b).transpose(order).reshape(n, -1, h // b, w // b)


sequence("SequenceConstruct")(lambda op, *parts: list(parts))
sequence("SequenceAt")(lambda op, parts, _: parts[op.get_constant(1).item()])


@sequence("SequenceEmpty")
def _sequence_empty(op: Operation, *, dtype: int = FLOAT) -> Operand:
    op.type = dtype
    return []


@sequence("SequenceLength", kind=Kind.SHAPE)
def _sequence_length(op: Operation, parts: list[Operand]) -> Operand:
    op.type = INT64
    return len(parts)


@sequence("SequenceInsert")
def _sequence_insert(
    op: Operation, parts: list[Operand], part: Operand, _: Operand = None
) -> Operand:
    (position,) = op.get_integers(2, len(parts))
    return [*parts[:position], part, *parts[position:]]


@sequence("SplitToSequence")
def _split_to_sequence(
    op: Operation, x: Operand, split: Operand = None, *, axis: int = 0, keepdims: int = 1
) -> Operand:
    sizes = op.get_integers(1, 1)
    if split is None or split.ndim == 0:
        count, left = divmod(x.shape[axis], sizes[0])
        sizes = sizes * min(count, MAX_PARTS + 1) + [left] * (left > 0)
    parts = _split_by_sizes(x, sizes, axis)
    return parts if keepdims or split is not None else [np.squeeze(part, axis) for part in parts]


@sequence("ConcatFromSequence")
def _concat_sequence(
    op: Operation, parts: list[Operand], *, axis: int, new_axis: int = 0
) -> Operand:
    return _concat(op, *(np.expand_dims(p, axis) if new_axis else p for p in parts), axis=axis)
