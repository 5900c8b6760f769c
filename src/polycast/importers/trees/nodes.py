"""The nodes of every tree of an ensemble, in one set of arrays."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import ModelError


class Nodes(NamedTuple):
    """A row goes to child 0 if x[column] <= threshold.

    Where the threshold is NaN, it goes to child 0 if x[column] is one of
    members[member_starts[node]:member_starts[node + 1]]. A NaN in the row goes to child 0 if
    `missing_first`. A leaf adds its values to the outputs that start at `first_outputs[node]`.
    """

    roots: Indices  # (trees,)
    children: Indices  # (nodes, 2); -1 at a leaf
    columns: Indices
    thresholds: Floats
    missing_first: NDArray[np.bool_]
    member_starts: Indices  # (nodes + 1,)
    members: Floats
    values: Floats  # (nodes, width)
    first_outputs: Indices


def build_nodes(
    sizes: ArrayLike,
    children: ArrayLike,
    columns: ArrayLike,
    thresholds: ArrayLike,
    missing_first: ArrayLike,
    values: ArrayLike,
    first_outputs: ArrayLike = 0,
    member_sets: dict[int, ArrayLike] | None = None,
) -> Nodes:
    """Join trees of these `sizes`, whose (nodes, 2) `children` count from their own root.

    `member_sets` maps the index of each categorical node, among all nodes, to its members.
    """
    sizes, local = np.asarray(sizes, np.int64), np.asarray(children, np.int64)
    count, roots = int(sizes.sum()), np.cumsum(sizes) - sizes
    is_leaf = local[:, 0] < 0
    in_range = (local > 0) & (local < np.repeat(sizes, sizes)[:, None])
    joined = np.where(is_leaf[:, None], -1, local + np.repeat(roots, sizes)[:, None])
    if not (sizes > 0).all() or not in_range[~is_leaf].all():
        raise ModelError(
            "A node of the model names a child outside its tree. Save the model again."
        )
    if np.bincount(joined[~is_leaf].ravel()).max(initial=0) > 1:  # so no path is a cycle
        raise ModelError("A node of the model has two parents. Save the model again.")
    sets = {
        node: np.asarray(members, float) for node, members in sorted((member_sets or {}).items())
    }
    limits, member_starts = np.array(thresholds, np.float64), np.zeros(count + 1, np.int64)
    limits[list(sets)] = np.nan
    member_starts[1:][list(sets)] = [len(members) for members in sets.values()]
    nodes = Nodes(
        roots,
        np.ascontiguousarray(joined),
        np.where(is_leaf, 0, np.asarray(columns, np.int64)),
        limits.reshape(count),
        np.array(missing_first, np.bool_).reshape(count),
        np.cumsum(member_starts),
        np.concatenate([np.zeros(0), *sets.values()]),
        np.ascontiguousarray(np.where(is_leaf[:, None], np.reshape(values, (count, -1)), 0.0)),
        np.array(np.broadcast_to(first_outputs, count), np.int64),
    )
    if not np.isfinite(nodes.values).all():
        raise ModelError("A leaf of the model is NaN or infinite. Train or save the model again.")
    return nodes


def measure_depth(nodes: Nodes) -> int:
    """Count the splits on the longest path."""
    depth, level = 0, nodes.roots
    while len(level := nodes.children[level[nodes.children[level, 0] >= 0]].ravel()):
        depth += 1
    return depth


def unpack_bitset(words: ArrayLike) -> Indices:
    """List the set bits of 32-bit words."""
    octets = np.ascontiguousarray(words, "<u4").view(np.uint8)
    return np.flatnonzero(np.unpackbits(octets, bitorder="little"))
