"""The one splitter: which input of a cell to bisect, and the bisection."""

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import compute_midpoint

MIN_RELATIVE_WIDTH = 2.0**-100  # of the region's width; a narrower interval is not bisected
NEURON_ADVANTAGE = 3.0  # a split on a neuron leaves the box whole, so it must gain this much more


def compute_relative_widths(lower: Floats, upper: Floats, half_widths: Floats) -> Floats:
    """Return each width as a fraction of 2 · `half_widths`, or 0 if it cannot be bisected."""
    middle = compute_midpoint(lower, upper)
    widths = (upper / 2 - lower / 2) / np.where(half_widths > 0, half_widths, np.inf)
    is_splittable = (lower < middle) & (middle < upper) & (widths > MIN_RELATIVE_WIDTH)
    return np.where(is_splittable, widths, 0.0)


def choose_axes(lower: Floats, upper: Floats, scores: Floats, half_widths: Floats) -> Indices:
    """Return for each cell the input with the highest score, or the widest if no score is positive.

    `lower`, `upper` and `scores` are (cells, inputs). `half_widths` are the region's; an input
    for which it is 0 is never chosen. The axis is -1 if no input can be bisected.
    """
    widths = compute_relative_widths(lower, upper, half_widths)
    scores = np.where((scores > 0) & (widths > 0), scores, 0.0)
    scores = np.where(scores.any(axis=1, keepdims=True), scores, widths)
    return np.where(scores.any(axis=1), scores.argmax(axis=1), -1)


def choose_neurons(neurons: Indices, neuron_scores: Floats, scores: Floats) -> Indices:
    """Return each cell's neuron if it is a better split than any input, and otherwise -1."""
    return np.where(neuron_scores > NEURON_ADVANTAGE * scores.max(axis=1, initial=0.0), neurons, -1)


def bisect_cells(lower: Floats, upper: Floats, axes: Indices) -> tuple[Floats, Floats, Floats]:
    """Return the halves' `lower` and `upper`, and the thresholds. Cell k gives rows 2k and 2k + 1.

    A cell whose axis is negative gives two copies of itself.
    """
    thresholds = np.full(len(axes), np.nan)
    rows = np.flatnonzero(axes >= 0)
    columns = axes[rows]
    thresholds[rows] = compute_midpoint(lower[rows, columns], upper[rows, columns])
    lower, upper = np.repeat(lower, 2, axis=0), np.repeat(upper, 2, axis=0)
    upper[2 * rows, columns] = lower[2 * rows + 1, columns] = thresholds[rows]
    return lower, upper, thresholds
