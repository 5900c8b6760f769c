"""A graph as the fields of a saved file. Reading checks every size and index."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polycast.graph.functions import get_function
from polycast.graph.maps import Dense, Diagonal, Map, Sparse
from polycast.graph.nodes import Elementwise, Graph, Input, Linear, Node, Product, Select

MAX_NODE_SIZE = 50_000_000


def pack_graph(graph: Graph) -> dict[str, Any]:
    """Return the field `nodes`, a list for the JSON header, and the arrays that it names."""
    arrays: dict[str, NDArray[Any]] = {}

    def store(array: NDArray[Any]) -> str:
        arrays[name := f"graph_{len(arrays)}"] = array
        return name

    def pack_map(linear_map: Map) -> list[object]:
        if isinstance(linear_map, Dense):
            return ["dense", store(linear_map.weights), int(linear_map.repeat)]
        if isinstance(linear_map, Diagonal):
            return ["diagonal", store(linear_map.weights)]
        return ["sparse", *map(store, (linear_map.weights, linear_map.rows, linear_map.columns))]

    def pack_node(node: Node) -> list[object]:
        details: list[object] = []
        match node:
            case Linear(terms=terms, bias=bias):
                details = [[pack_map(m) for _, m in terms], None if bias is None else store(bias)]
            case Elementwise():
                details = [node.function.name, node.function.parameters]
            case Select():
                details = [int(node.group)]
        return [type(node).__name__.lower(), int(node.size), list(map(int, node.sources)), *details]

    return {"nodes": list(map(pack_node, graph.nodes))} | arrays


def unpack_graph(fields: Mapping[str, Any]) -> Graph:
    """Rebuild what `pack_graph` gave, or raise ValueError."""
    nodes: list[Node] = []
    for kind, size, sources, *details in fields["nodes"]:
        _require(
            type(size) is int and 0 < size <= MAX_NODE_SIZE and (kind == "input") != bool(nodes)
        )
        _require(all(type(source) is int and 0 <= source < len(nodes) for source in sources))
        sizes, group = [nodes[source].size for source in sources], 1
        match kind, sources, details:
            case "input", [], []:
                nodes.append(Input(size))
            case "linear", _, [maps, bias]:
                pairs = zip(sizes, maps, strict=True)
                unpacked = [_unpack_map(fields, entry, width, size) for width, entry in pairs]
                bias = None if bias is None else _get_floats(fields[bias], (size,))
                nodes.append(Linear(size, tuple(zip(sources, unpacked, strict=True)), bias))
                continue
            case "elementwise", [source], [name, parameters]:
                nodes.append(Elementwise(size, source, get_function(name, *parameters)))
            case "product", [left, right], []:
                nodes.append(Product(size, left, right))
            case "select", [keys, values], [int(group)]:
                nodes.append(Select(size, keys, values, group))
            case _:
                _require(False)
        _require(all(width == size * group for width in sizes))
    _require(len(nodes) > 1)
    return Graph(tuple(nodes))


def _unpack_map(fields: Mapping[str, Any], entry: list[Any], width: int, size: int) -> Map:
    match entry:
        case ["dense", weights, int(repeat)] if repeat > 0 and width % repeat == size % repeat == 0:
            return Dense(_get_floats(fields[weights], (width // repeat, size // repeat)), repeat)
        case ["diagonal", weights] if width == size:
            return Diagonal(_get_floats(fields[weights], (size,)))
        case ["sparse", weights, rows, columns]:
            shape = (len(fields[weights]),)
            for indices, limit in (fields[rows], size), (fields[columns], width):
                _require(indices.dtype == np.int64 and indices.shape == shape)
                _require(bool(((indices >= 0) & (indices < limit)).all()))
            return Sparse(fields[rows], fields[columns], _get_floats(fields[weights], shape))
    raise ValueError("a linear map of the graph is invalid")


def _get_floats(array: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.float64]:
    _require(array.dtype == np.float64 and array.shape == shape)
    return np.ascontiguousarray(array)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("a node of the graph is invalid")
