"""Linear arithmetic on tangents: (directions, elements) arrays of derivatives.

A tangent is None if it is zero, an array while it is a constant that was computed without
rounding, and otherwise a tensor.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats
from polycast.graph.maps import Dense, Diagonal, Map, Sparse
from polycast.graph.nodes import Linear
from polycast.tracing.builder import Builder, check_size
from polycast.tracing.tensor import Tensor, get_indices

type Tangent = Tensor | Floats | None


def scale_tangent(tangent: Tangent, factor: Tensor | None) -> Tangent:
    """Multiply each direction of `tangent` by `factor`; None stands for 1."""
    if tangent is None or factor is None:
        return tangent
    if isinstance(tangent, np.ndarray) and (tangent == 1).all():
        return factor.with_indices(np.broadcast_to(factor.indices, tangent.shape))
    return factor.lift(tangent * factor)


def sum_tangents(
    builder: Builder, terms: Sequence[tuple[Tangent, Map | None]], size: int
) -> Tangent:
    """Return Σ map(tangent), of `size` elements. A map of None is the identity."""
    present = [(tangent, linear_map) for tangent, linear_map in terms if tangent is not None]
    if not present:
        return None
    if len(present) == 1 and present[0][1] is None:
        return present[0][0]
    count = len(present[0][0])
    check_size(count * size)
    pairs = [(tangent, linear_map or Diagonal(np.ones(size))) for tangent, linear_map in present]
    if (constant := _fold_constants(pairs, (count, size))) is not None:
        return constant
    node_terms = tuple(
        (builder.gather_node(get_indices(t, builder)), _tile_map(m, count, t.shape[1], size))
        for t, m in pairs
    )
    return Tensor(builder, builder.add(Linear(count * size, node_terms)).reshape(count, size))


def count_products(linear_map: Map, is_nonzero: np.ndarray, size: int) -> Floats:
    """Return, for each of the map's `size` outputs, the number of non-zero products in its sum."""
    counts = np.zeros((*is_nonzero.shape[:-1], size))
    pattern = replace(linear_map, weights=(linear_map.weights != 0).astype(np.float64))
    pattern.add_to(counts, is_nonzero.astype(np.float64))
    return counts


def _fold_constants(
    terms: Sequence[tuple[Tensor | Floats, Map]], shape: tuple[int, int]
) -> Floats | None:
    """Return the sum if it only moves weights, so that nothing is rounded; else None."""
    total, counts = np.zeros((2, *shape))
    for tangent, linear_map in terms:
        if isinstance(tangent, Tensor) or not (_is_sign(tangent) or _is_sign(linear_map.weights)):
            return None
        counts += count_products(linear_map, tangent != 0, shape[1])
        linear_map.add_to(total, tangent)
    return total if counts.max() <= 1 else None


def _is_sign(values: Floats) -> bool:
    return bool((values == np.sign(values)).all())


def _tile_map(linear_map: Map, count: int, input_size: int, output_size: int) -> Map:
    """Return the map that applies `linear_map` to each of `count` consecutive vectors."""
    if isinstance(linear_map, Dense):
        return replace(linear_map, repeat=linear_map.repeat * count)
    check_size(count * len(linear_map.weights))
    weights, offsets = np.tile(linear_map.weights, count), np.arange(count)[:, None]
    if isinstance(linear_map, Diagonal):
        return Diagonal(weights)
    rows = linear_map.rows + offsets * output_size
    columns = linear_map.columns + offsets * input_size
    return Sparse(rows.ravel(), columns.ravel(), weights)
