"""The kernels' diagnostics, as lists of kinks and as the causes of errors."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.expansion.flags import KINK, SINGULARITY
from polycast.expansion.kinks import compute_side_offsets
from polycast.graph.evaluate import evaluate_node
from polycast.graph.maps import Dense, Sparse
from polycast.graph.nodes import Elementwise, Linear, Node, Select
from polycast.polynomial.representation import Kink


def list_kinks(nodes: tuple[Node, ...], diagnostics: Indices) -> tuple[Kink, ...]:
    """Return the kinks among one centre's diagnostics."""
    units = defaultdict(list)
    for index, element in sorted(diagnostics[diagnostics[:, 0] == KINK, 2:].tolist()):
        units[nodes[index]].append(element)
    return tuple(
        Kink(node.title, tuple(elements))
        for node, elements in units.items()
        if isinstance(node, Elementwise | Select)
    )


def find_singular_node(
    nodes: tuple[Node, ...], center: Floats, diagnostics: Indices, sides: NDArray[np.int32]
) -> tuple[str, float] | None:
    """Return the operation and argument of a singular element that reaches the output, if any.

    `diagnostics` and `sides` are those of the run at this one centre.
    """
    singular = diagnostics[diagnostics[:, 0] == SINGULARITY]
    if not len(singular):
        return None
    # Each element carries the index in `causes` of a singular element that it depends on, or 0.
    values, labels, causes = [center[None]], [np.zeros(len(center), np.int64)], [("", 0.0)]
    offsets = compute_side_offsets(nodes)
    for index, node in enumerate(nodes[1:], 1):
        value, own_sides = (
            evaluate_node(node, values, 1),
            sides[offsets[index] : offsets[index + 1]],
        )
        if isinstance(node, Select):
            default = values[node.keys].reshape(node.size, -1).argmax(axis=1)
            winners = np.where(own_sides, own_sides, default) + node.group * np.arange(node.size)
            value, key_labels = values[node.values][:, winners], labels[node.keys]
            label = np.maximum(
                labels[node.values][winners], key_labels.reshape(node.size, -1).max(1)
            )
        elif isinstance(node, Linear):
            label = _propagate_labels(node, labels)
        else:
            label = np.max([labels[source] for source in node.sources], axis=0)
        if isinstance(node, Elementwise):
            argument = values[node.source]
            if node.function.piecewise_degree == 0:
                left = node.function.value(np.nextafter(argument, -np.inf))
                value = np.where(own_sides, left, value)
            for element in np.sort(singular[singular[:, 2] == index, 3]):
                value[0, element] = 0.0  # as in the kernels
                if not label[element]:
                    label[element] = len(causes)
                    causes.append((node.title, argument[0, element]))
        values.append(value)
        labels.append(label)
    return causes[labels[-1].max()] if labels[-1].any() else None


def _propagate_labels(node: Linear, labels: list[Indices]) -> Indices:
    label = np.zeros(node.size, np.int64)
    for source, linear_map in node.terms:
        if isinstance(linear_map, Sparse):
            np.maximum.at(label, linear_map.rows, labels[source][linear_map.columns])
        else:
            slice_count = linear_map.repeat if isinstance(linear_map, Dense) else node.size
            largest = labels[source].reshape(slice_count, -1).max(axis=1)
            label = np.maximum(label, np.repeat(largest, node.size // slice_count))
    return label
