"""Operators that gather or scatter entries."""

import math
from typing import Any

import numpy as np

from polycast.base.arrays import Indices
from polycast.importers.onnx.registry import Operation, define_family
from polycast.tracing.builder import check_size
from polycast.tracing.folding import Kind
from polycast.tracing.numpy_rules.choices import select_by_index
from polycast.tracing.tensor import Ints, Operand

operator = define_family("Indexing", Kind.EXACT)

_LOOKUP_NOTE = "the only operators whose indices may depend on the input"
_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@operator("Slice")
def _slice(
    op: Operation,
    x: Operand,
    *_: Operand,
    starts: Ints | None = None,
    ends: Ints | None = None,
    axes: Any = None,
) -> Operand:
    starts, ends = op.get_integers(1, starts), op.get_integers(2, ends)
    axes, steps = (
        op.get_integers(3, axes) or range(len(starts)),
        op.get_integers(4, [1] * len(starts)),
    )
    key = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@operator("Gather", note=_LOOKUP_NOTE)
def _gather(op: Operation, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    if not op.is_constant(1):
        table = np.moveaxis(x, axis := range(x.ndim)[axis], -1)
        table = np.expand_dims(table, tuple(range(axis, axis + indices.ndim)))
        return select_by_index(table, indices[(..., *[None] * (x.ndim - 1 - axis))])
    indices = op.get_constant(1)
    check_size(x.size // max(x.shape[axis], 1) * indices.size)
    return np.take(x, indices, axis)


def _build_element_key(indices: Indices, axis: int) -> tuple[Indices, ...]:
    key: list[Operand] = list(np.indices(indices.shape, sparse=True))
    key[axis] = indices
    return tuple(key)


def _build_tuple_key(indices: Indices, x: Operand, batch_dims: int = 0) -> tuple[Indices, ...]:
    check_size(math.prod(indices.shape[:-1]) * math.prod(x.shape[batch_dims + indices.shape[-1] :]))
    batch = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return (*batch, *np.moveaxis(indices, -1, 0))


@operator("GatherElements", note=_LOOKUP_NOTE)
def _gather_elements(op: Operation, x: Operand, indices: Operand, *, axis: int = 0) -> Operand:
    if not op.is_constant(1):
        key = [slice(length) for length in indices.shape]
        key[axis := range(x.ndim)[axis]] = slice(None)
        return select_by_index(np.expand_dims(np.moveaxis(x[tuple(key)], axis, -1), axis), indices)
    return x[_build_element_key(op.get_constant(1), axis)]


@operator("GatherND")
def _gather_nd(op: Operation, x: Operand, _: Operand, *, batch_dims: int = 0) -> Operand:
    indices = op.get_constant(1)
    if indices.shape[-1] == 0:
        raise ValueError("the index tuples are empty")
    return x[_build_tuple_key(indices, x, batch_dims)]


@operator("Scatter", "ScatterElements", note="no mean reduction")
def _scatter_elements(
    op: Operation,
    x: Operand,
    _: Operand,
    updates: Operand,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Operand:
    return _scatter_updates(op, x, _build_element_key(op.get_constant(1), axis), updates, reduction)


@operator("ScatterND", note="no mean reduction")
def _scatter_nd(
    op: Operation, x: Operand, _: Operand, updates: Operand, *, reduction: str = "none"
) -> Operand:
    return _scatter_updates(op, x, _build_tuple_key(op.get_constant(1), x), updates, reduction)


def _scatter_updates(
    op: Operation, x: Operand, key: Any, updates: Operand, reduction: str
) -> Operand:
    sources = np.arange(x.size)
    targets = np.broadcast_to(sources.reshape(x.shape)[key], updates.shape).ravel()
    pool = np.concatenate([x.ravel(), updates.ravel()])
    if reduction == "none":
        sources[targets] = x.size + np.arange(updates.size)
        return pool[sources].reshape(x.shape)
    if reduction not in _REDUCTIONS or (
        op.is_constant(0) and op.is_constant(2) and pool.dtype.kind == "f"
    ):
        raise op.make_error(f"with the reduction {reduction!r} here")  # folding one would round
    # Round r takes the r-th update of every target, so no round has a target twice.
    order = np.argsort(targets, kind="stable")
    rounds = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    by_round = order[np.argsort(rounds, kind="stable")]
    for selected in np.split(by_round, np.cumsum(np.bincount(rounds))[:-1]):
        hit = targets[selected]
        pool[hit] = _REDUCTIONS[reduction](pool[hit], pool[x.size + selected])
    return pool[: x.size].reshape(x.shape)


@operator("Compress")
def _compress(op: Operation, x: Operand, _: Operand, *, axis: int | None = None) -> Operand:
    return np.take(x, np.flatnonzero(op.get_constant(1)), axis)


@operator("Trilu")
def _trilu(op: Operation, x: Operand, _: Operand = None, *, upper: int = 1) -> Operand:
    (k,) = op.get_integers(1, 0)
    offsets = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(offsets >= k if upper else offsets <= k, x, np.zeros((), x.dtype))


@operator("ReverseSequence")
def _reverse_sequence(
    op: Operation, x: Operand, _: Operand, *, batch_axis: int = 1, time_axis: int = 0
) -> Operand:
    x = np.moveaxis(x, (time_axis, batch_axis), (0, 1))
    lengths, time = op.get_constant(1), np.arange(len(x))[:, None]
    flipped = x[np.where(time < lengths, lengths - 1 - time, time), np.arange(x.shape[1])]
    return np.moveaxis(flipped, (0, 1), (time_axis, batch_axis))


@operator("OneHot")
def _one_hot(
    op: Operation, indices: Operand, _: Operand, values: Operand, *, axis: int = -1
) -> Operand:
    indices, (depth,) = op.get_constant(0).astype(np.int64), op.get_integers(1)
    check_size(max(indices.size, 1) * depth)
    op.take_type(2)
    one_hot = np.where(indices < 0, indices + depth, indices)[..., None] == np.arange(depth)
    return np.moveaxis(values[one_hot.astype(np.int64)], -1, axis)
