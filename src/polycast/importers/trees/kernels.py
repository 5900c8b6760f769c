"""The compiled evaluation of trees. Inputs are stored by column: (columns, rows)."""

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.importers.trees.nodes import Nodes
from polycast.native.jit import kernel, subroutine


@subroutine(_nrt=False)
def route_rows(goes_first: NDArray[np.bool_], column: Floats, nodes: Nodes, node: int) -> None:
    """Set, for each value of the node's column, whether it goes to child 0."""
    threshold, missing_first = nodes.thresholds[node], nodes.missing_first[node]
    for row in range(len(column)):
        goes_first[row] = (column[row] <= threshold) | (missing_first & np.isnan(column[row]))
    for index in range(nodes.member_starts[node], nodes.member_starts[node + 1]):
        member = nodes.members[index]
        for row in range(len(column)):
            goes_first[row] |= column[row] == member


@kernel(_nrt=False)
def add_leaf_values(sums: Floats, inputs: Floats, nodes: Nodes, start: int, stop: int) -> None:
    """Add every tree's leaf to these rows of the (rows, outputs) sums."""
    for root in nodes.roots:
        for row in range(start, stop):
            node = root
            while nodes.children[node, 0] >= 0:
                x = inputs[nodes.columns[node], row]
                is_first = (x <= nodes.thresholds[node]) | (nodes.missing_first[node] & np.isnan(x))
                for index in range(nodes.member_starts[node], nodes.member_starts[node + 1]):
                    is_first |= x == nodes.members[index]
                node = nodes.children[node, 0 if is_first else 1]
            for j in range(nodes.values.shape[1]):
                sums[row, nodes.first_outputs[node] + j] += nodes.values[node, j]
