"""A property as objectives: the margin of a condition is the least of its forms.

A point is unsafe exactly if some margin is at least 0 there (above 0, for a strict form).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError
from polycast.base.rounding import UNDERFLOW_ERROR
from polycast.enclosure.linear_bounds.objectives import FORM_DTYPE
from polycast.files.properties import Case, Direction, round_upward
from polycast.graph.maps import Dense, Sparse
from polycast.graph.nodes import Graph, Linear

MAX_CASE_FORMS = 20_000  # conditions × the forms of the longest, for one box
MAX_DENSE_WEIGHTS = 10_000  # a sparse map this small would gain nothing, and import SciPy
MAX_FORMS = 4_000_000  # the same, times the boxes


class Margins(NamedTuple):
    graph: Graph  # has one output for each direction that the forms use
    forms: NDArray[np.void]  # (cases, conditions, width) of FORM_DTYPE
    is_implied: NDArray[np.bool_]  # the forms that every candidate point meets, and the padding

    def evaluate_forms(self, cases: Indices, outputs: Floats) -> Floats:
        """From the graph's (points, outputs), return the (points, conditions, width) forms."""
        forms, rows = self.forms[cases], np.arange(len(cases))[:, None, None]
        values = outputs[rows, forms["output"]] * forms["factor"] + forms["constant"]
        values[(values == 0) & (forms["is_strict"] != 0)] = -UNDERFLOW_ERROR
        values[self.is_implied[cases]] = np.inf
        values[forms["output"][..., 0] < 0] = -np.inf
        return np.where(np.isnan(values), -np.inf, values)


def build_margins(graph: Graph, cases: list[Case], implied: set[Direction]) -> Margins:
    """Each constant is rounded up, so that a bound on a form also holds for the exact one."""
    condition_count = max(len(case.conditions) for case in cases)
    width = max(len(condition) for case in cases for condition in case.conditions)
    if condition_count * width > MAX_CASE_FORMS or len(cases) * condition_count * width > MAX_FORMS:
        raise TooLargeError(
            f"The property has {len(cases):,} boxes with up to {condition_count:,} conditions of "
            f"up to {width:,} comparisons. The limits are {MAX_CASE_FORMS:,} comparisons per box "
            f"and {MAX_FORMS:,} in all. Split the property."
        )
    signed = {
        direction: _split_sign(direction)
        for case in cases
        for c in case.conditions
        for direction in c
    }
    directions = list(dict.fromkeys(direction for _, direction in signed.values()))
    if all(not direction.inputs and len(direction.outputs) == 1 for direction in directions):
        outputs = {direction: direction.outputs[0][0] for direction in directions}  # no rounding
    else:
        graph = _append_directions(graph, directions)
        outputs = {direction: index for index, direction in enumerate(directions)}
    forms = np.zeros((len(cases), condition_count, width), FORM_DTYPE)
    forms["output"], is_implied = -1, np.ones(forms.shape, np.bool_)
    for i, case in enumerate(cases):
        for j, condition in enumerate(case.conditions):
            for k, (direction, offset) in enumerate(condition.items()):
                sign, positive = signed[direction]
                constant = round_upward(offset.constant)
                forms[i, j, k] = outputs[positive], sign, constant, not offset.is_closed
                is_implied[i, j, k] = direction in implied
    return Margins(graph, forms, is_implied)


def _split_sign(direction: Direction) -> tuple[int, Direction]:
    _, first_weight = (direction.inputs or direction.outputs)[0]
    return (1, direction) if first_weight > 0 else (-1, direction.negate())


def _append_directions(graph: Graph, directions: list[Direction]) -> Graph:
    terms = list[tuple[int, Dense | Sparse]]()
    for part, source in enumerate((0, len(graph.nodes) - 1)):
        entries = [
            (row, *term) for row, direction in enumerate(directions) for term in direction[part]
        ]
        if not entries:
            continue
        rows, columns, weights = (np.array(x) for x in zip(*entries, strict=True))
        shape = graph.nodes[source].size, len(directions)
        if shape[0] * shape[1] > MAX_DENSE_WEIGHTS:
            terms.append((source, Sparse(rows, columns, weights.astype(float))))
        else:
            matrix = np.zeros(shape)
            matrix[columns, rows] = weights
            terms.append((source, Dense(matrix)))
    return Graph((*graph.nodes, Linear(len(directions), tuple(terms))))
