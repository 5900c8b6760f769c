"""A content digest of a graph, which identifies the model that a proof is about."""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from polycast.graph.maps import Dense, Sparse
from polycast.graph.nodes import Elementwise, Graph, Linear, Node, Select


def compute_digest(graph: Graph) -> str:
    """Return the hexadecimal SHA-256 of the graph's operations and weights.

    Labels do not count. Numbers are hashed as little-endian float64, so that the digest is the
    same in every process and on every platform.
    """
    digest = hashlib.sha256()
    for node in graph.nodes:
        name = node.function.name if isinstance(node, Elementwise) else type(node).__name__
        digest.update(f"{name} {node.size} {[int(source) for source in node.sources]}".encode())
        for values in _iterate_parameters(node):
            array = np.ascontiguousarray(values, "<f8")
            digest.update(str(array.shape).encode())
            digest.update(array.data)
    return digest.hexdigest()


def _iterate_parameters(node: Node) -> Iterator[ArrayLike]:
    if isinstance(node, Elementwise):
        yield node.function.parameters
    elif isinstance(node, Select):
        yield node.group
    elif isinstance(node, Linear):
        yield () if node.bias is None else node.bias
        for _, linear_map in node.terms:
            yield linear_map.weights
            if isinstance(linear_map, Dense):
                yield linear_map.repeat
            elif isinstance(linear_map, Sparse):
                yield np.stack([linear_map.rows, linear_map.columns])
