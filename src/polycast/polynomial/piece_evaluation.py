"""Kernels that find the pieces of points in a `Tree`, and evaluate each piece's points together."""

from typing import Any

import numpy as np

from polycast.native.jit import kernel, subroutine
from polycast.polynomial.dense_evaluation import evaluate_into, get_workspace_size

U = np.uint64  # an index that needs no test for a negative value


@kernel(_nrt=False)
def find_first_outside(lower: Any, upper: Any, points: Any) -> int:
    """The first point outside the box, or -1 if there is none."""
    for n in range(len(points)):
        for i in range(len(lower)):
            if not lower[i] <= points[n, i] <= upper[i]:
                return n
    return -1


@subroutine(_nrt=False)
def _group_by_piece(axes: Any, thresholds: Any, children: Any, points: Any, runs: Any) -> None:
    """Sort the points by piece, as quicksort would with the cuts as its pivots.

    `runs` is (3, points): their new order; and, where a run starts, its piece and its end. Until
    a run is reached, the place for its piece holds the cut that it waits at.
    """
    order, nodes, ends = runs[0], runs[1], runs[2]
    for n in range(len(points)):
        order[n], nodes[n], ends[n] = n, 0 if len(axes) else -1, len(points)
    start = 0
    while start < len(points):
        node, stop = nodes[start], ends[start]
        while node >= 0:
            axis, threshold, middle = U(axes[node]), thresholds[node], U(start)
            for k in range(U(start), U(stop)):  # no branch to guess
                point = order[k]
                order[k] = order[middle]
                order[middle] = point
                middle += U(not points[U(point), axis] >= threshold)
            split = np.int64(middle)
            if start < split < stop:
                nodes[split], ends[split], stop = children[node, 1], stop, split
            node = children[node, np.int64(split == start)]
        nodes[start], ends[start], start = -1 - node, stop, stop


@kernel
def locate_pieces(axes: Any, thresholds: Any, children: Any, points: Any, pieces: Any) -> None:
    """Write each point's piece."""
    runs, start = np.empty((3, len(points)), np.int64), 0
    _group_by_piece(axes, thresholds, children, points, runs)
    while start < len(points):
        for k in range(start, runs[2, start]):
            pieces[runs[0, k]] = runs[1, start]
        start = runs[2, start]


@kernel
def evaluate_pieces(
    axes: Any, thresholds: Any, children: Any, variables: Any,
    centers: Any, coefficients: Any, steps: Any, points: Any, out: Any,
) -> None:  # fmt: skip
    """Write each point's values. `centers` has the `variables` only."""
    count = len(points)
    runs, start = np.empty((3, count), np.int64), 0
    _group_by_piece(axes, thresholds, children, points, runs)
    inputs, values = np.empty((count, len(variables))), np.empty(out.shape)
    work = np.empty(get_workspace_size(steps))
    for k in range(count):
        for i in range(len(variables)):
            inputs[k, i] = points[U(runs[0, k]), U(variables[i])]
    while start < count:
        piece, run = runs[1, start], slice(start, runs[2, start])
        evaluate_into(values[run], coefficients[piece], centers[piece], steps, inputs[run], work)
        start = runs[2, start]
    for k in range(count):
        for j in range(out.shape[1]):
            out[U(runs[0, k]), j] = values[k, j]
