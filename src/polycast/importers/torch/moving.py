"""Operators that only create or move entries. PyTorch runs them on the element indices."""

from typing import Any

import numpy as np
import torch
from torch.fx.node import map_aggregate

from polycast.base.errors import UnsupportedError
from polycast.base.symbolic import find_symbolic
from polycast.importers.torch.registry import register_rule, register_rules
from polycast.tracing.folding import Kind
from polycast.tracing.numpy_rules.moving import add_at_indices
from polycast.tracing.tensor import NeedsValueError, Operand, Tensor, get_indices

_INDICES = {"index", "indices", "repeats", "tensor_indices_or_sections"}


@register_rule(
    "alias atleast_1d atleast_2d broadcast_tensors broadcast_to cat channel_shuffle chunk clone "
    "column_stack concat concatenate constant_pad_nd contiguous detach diag diag_embed diagonal "
    "diagonal_scatter embedding expand expand_as flatten flip gather hstack im2col index.Tensor "
    "index_copy index_select lift_fresh_copy mT meshgrid movedim narrow numpy_T pad permute "
    "permute_copy pixel_shuffle pixel_unshuffle ravel reflection_pad1d reflection_pad2d "
    "reflection_pad3d repeat repeat_interleave.self_int repeat_interleave.self_Tensor "
    "replication_pad1d replication_pad2d replication_pad3d reshape reshape_as roll rot90 "
    "scatter.src scatter.value select select_scatter slice slice_scatter split split_with_sizes "
    "squeeze stack swapaxes t take take_along_dim tensor_split tile transpose tril triu unbind "
    "unflatten unfold unsqueeze upsample_nearest1d upsample_nearest2d upsample_nearest3d view "
    "view_as view_copy vstack _unsafe_index _unsafe_view",
    Kind.EXACT,
    first="operator",
)
def _rearrange_indices(operator: Any, *args: Any, **kwargs: Any) -> Operand:
    """Elements are counted from a constant zero, so the zeros that an operator adds stay zeros."""
    names = [parameter.name for parameter in operator._schema.arguments]
    tensor = find_symbolic(args)
    zero = 0 if tensor is None else get_indices(0.0, tensor.builder)

    def encode(name: str, value: Any) -> Operand:
        if name in _INDICES and isinstance(value, Tensor):
            raise NeedsValueError
        is_fill = name == "value" and value is not None
        if not is_fill and not isinstance(value, Tensor | np.ndarray):
            return value
        if name in _INDICES:
            return torch.tensor(value)
        if tensor is not None:
            value = get_indices(value, tensor.builder) - zero
        return float(value) if is_fill else torch.from_numpy(np.array(value, dtype=np.float64))

    def decode(result: Any) -> Operand:
        array = result.numpy()
        return array if tensor is None else Tensor(tensor.builder, np.int64(array) + zero)

    arguments = [
        map_aggregate(value, lambda item, name=name: encode(name, item))
        for name, value in zip(names, args, strict=False)
    ]
    if "view" in operator.__name__:  # the only operators that mind the order in memory
        arguments[0] = arguments[0].contiguous()
    return map_aggregate(operator(*arguments, **kwargs), decode)


@register_rule("index_put _unsafe_index_put", Kind.EXACT)  # it adds only in the graph
def _index_put(x: Operand, indices: Any, values: Any, accumulate: bool) -> Operand:
    if find_symbolic(indices) is not None and len(indices) == 1 and np.size(values) == 1:
        mask = indices[0].reshape(indices[0].shape + (1,) * (x.ndim - indices[0].ndim))
        new = mask.lift(x) + values if accumulate else np.reshape(values, ())
        return np.where(mask, new, x)  # x[x < 0] = 0
    if not accumulate:
        return _rearrange_indices(torch.ops.aten.index_put.default, x, indices, values)
    return _add_at(
        x, _rearrange_indices(torch.ops.aten.index.Tensor, _make_index_grid(x), indices), values
    )


@register_rule("scatter_add")
def _scatter_add(x: Operand, dim: int, index: Any, source: Any) -> Operand:
    targets = _rearrange_indices(torch.ops.aten.gather.default, _make_index_grid(x), dim, index)
    return _add_at(x, targets, source[tuple(map(slice, index.shape))])


def _add_at(x: Operand, targets: Any, values: Any) -> Operand:
    if find_symbolic([x, values]) is None and x.dtype.kind == "f":
        raise UnsupportedError(", of weights (store its result instead)")
    return add_at_indices(x, targets, values)


def _make_index_grid(x: Operand) -> Operand:
    return np.arange(x.size).reshape(x.shape)


register_rules(
    Kind.SHAPE,
    {
        "empty_like full_like new_empty new_full new_ones new_zeros ones_like zeros_like sym_size "
        "sym_numel": None
    },
)
register_rules(
    Kind.CONSTANT,
    {
        "arange empty eye full linspace ones scalar_tensor zeros ceil floor floor_divide round "
        "trunc _assert_tensor_metadata": None
    },
)
