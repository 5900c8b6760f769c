"""Linear upper bounds in a cell's scaled inputs t: mixing them, and clipping cells by them.

A *line* is (a_0, ..., a_{n-1}, bound). It stands for bound - Σ|a_i| + Σ a_i · t_i, whose maximum
over [-1, 1]^n is `bound`. An infinite bound marks a line that says nothing.
"""

import math

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import (
    INFLATION,
    ROUNDING_ERROR,
    UNDERFLOW_ERROR,
    compute_center_radius,
    inflate_bound,
)
from polycast.native.jit import kernel, subroutine
from polycast.native.simd import offset_pointer

WEIGHT_GRID = 2.0**50  # weights are multiples of its reciprocal, so that their sum is exactly 1


@subroutine(_nrt=False)
def round_weight(weight):
    """Return a multiple of 1 / WEIGHT_GRID in [0, 1]."""
    return min(np.floor(weight * WEIGHT_GRID) / WEIGHT_GRID, 1.0) if weight > 0 else 0.0


@subroutine(_nrt=False)
def choose_weights(lines, count, n, weights, mixed):
    """Set convex `weights` whose mix of `count` lines has a low maximum, by exact line searches."""
    best = 0
    for k in range(count):
        weights[k] = 0.0
        best = k if lines[k * (n + 1) + n] < lines[best * (n + 1) + n] else best
    weights[best] = 1.0
    for i in range(n + 1):
        mixed[i] = lines[best * (n + 1) + i]
    for _ in range(1 if count == 2 else 3):
        for k in range(count):
            line = offset_pointer(lines, k * (n + 1))
            if weights[k] > 1 - 1e-9 or not line[n] < math.inf:
                continue
            rise = line[n] - mixed[n]  # of the constant, from the mix to this line
            for i in range(n):
                rise += abs(mixed[i]) - abs(line[i])
            min_step, step, change = -weights[k] / (1 - weights[k]), 0.0, 0.0
            for corner in range(n + 1):  # the maximum is convex, and bends where a slope is 0
                trial = mixed[corner] / (mixed[corner] - line[corner]) if corner < n else min_step
                if min_step <= trial < 1:
                    value = trial * rise
                    for i in range(n):
                        value += abs(mixed[i] + trial * (line[i] - mixed[i])) - abs(mixed[i])
                    if value < change:
                        step, change = trial, value
            for i in range(n):
                mixed[i] += step * (line[i] - mixed[i])
            mixed[n] += change
            for other in range(count):
                weights[other] *= 1 - step
            weights[k] += step
    rest = 1.0
    for k in range(count):
        weights[k] = min(round_weight(weights[k]), rest)
        rest -= weights[k]
        best = k if weights[k] > weights[best] else best
    weights[best] += rest


def build_constraint_lines(
    lower: Floats, upper: Floats, variables: Indices, matrix: Floats, constants: Floats
) -> Floats:
    """Return (cells, constraints, variables + 1) lines above matrix @ x + constants."""
    center, radius = compute_center_radius(lower, upper)
    magnitudes = (np.abs(center) + radius) @ np.abs(matrix).T + np.abs(constants)
    error = (2 * matrix.shape[1] + 8) * ROUNDING_ERROR * magnitudes  # allowance: constraint_line
    bounds = center @ matrix.T + radius @ np.abs(matrix).T + constants + inflate_bound(error)
    slopes = radius[:, None, variables] * matrix[:, variables]
    return np.concatenate([slopes, bounds[..., None]], axis=2)


def clip_cells(
    lower: Floats, upper: Floats, variables: Indices, lines: Floats, goals: Floats, bounds: Floats
) -> tuple[Floats, Floats]:
    """Return for each cell a smaller box, outside which every objective is at most its goal.

    `lines` is (cells, objectives, lines, variables + 1), and each lies above its objective.
    An objective that its lines keep under its goal gets that goal as its entry in `bounds`.
    A cell in which no objective is left above its goal is returned whole.
    """
    hulls = np.empty((len(lower), 2, len(variables)))
    _clip_scaled_cells(lines, np.array(goals), bounds, hulls, np.empty((2, len(variables))))
    lower, upper = lower.copy(), upper.copy()
    center, radius = compute_center_radius(lower[:, variables], upper[:, variables])
    error = 4 * ROUNDING_ERROR * (np.abs(center) + radius)  # allowance: clipped_box
    lower[:, variables] = np.maximum(lower[:, variables], center + radius * hulls[:, 0] - error)
    upper[:, variables] = np.minimum(upper[:, variables], center + radius * hulls[:, 1] + error)
    return np.minimum(lower, upper), np.maximum(lower, upper)


@kernel(_nrt=False)
def _clip_scaled_cells(lines, goals, bounds, hulls, box):
    n = lines.shape[3] - 1
    for cell in range(len(lines)):
        is_first = True
        for i in range(n):
            hulls[cell, 0, i], hulls[cell, 1, i] = -1.0, 1.0
        for objective in range(lines.shape[1]):
            goal = goals[cell, objective]
            if bounds[cell, objective] <= goal:
                continue
            if not _clip_box(lines[cell, objective], goal, box):
                bounds[cell, objective] = goal
                continue
            for i in range(n):
                hulls[cell, 0, i] = box[0, i] if is_first else min(hulls[cell, 0, i], box[0, i])
                hulls[cell, 1, i] = box[1, i] if is_first else max(hulls[cell, 1, i], box[1, i])
            is_first = False


@subroutine(_nrt=False)
def _clip_box(lines, goal, box):
    """Shrink [-1, 1]^n to a `box` that holds every t at which all lines reach `goal`.

    Return False if there is no such t.
    """
    n = lines.shape[1] - 1
    for i in range(n):
        box[0, i], box[1, i] = -1.0, 1.0
    for visit in range(2 * len(lines) - 1):
        line, fall = lines[visit % len(lines)], 0.0  # from its maximum to that over `box`
        if not line[n] < math.inf:
            continue
        for i in range(n):
            fall += abs(line[i]) * (1 - box[1, i] if line[i] > 0 else 1 + box[0, i])
        error = (INFLATION - 1) * (abs(line[n] - goal) + fall)  # allowance: clipping_slack
        slack = (line[n] - goal) - fall + (error + UNDERFLOW_ERROR * (fall > 0))
        if slack < 0:
            return False
        for i in range(n):
            reach = slack / abs(line[i]) + 4 * ROUNDING_ERROR
            if reach < 2 and line[i] > 0:
                box[0, i] = max(box[0, i], box[1, i] - reach)
            elif reach < 2:
                box[1, i] = min(box[1, i], box[0, i] + reach)
    return True
