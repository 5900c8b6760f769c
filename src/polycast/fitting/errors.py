"""The error of a fit, observed on some rows."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats


class Errors(NamedTuple):
    """Observed on `rows` rows; the other fields have one entry per output.

    `r2` is 1 minus the mean squared error over the variance, or NaN for a constant output.
    """

    rows: int
    rms: Floats
    worst: Floats
    r2: Floats


def measure_errors(predicted: Floats, expected: Floats) -> Errors:
    """Compare two (rows, outputs) arrays."""
    residuals = np.abs(predicted - expected)
    rms = _compute_rms(residuals)
    deviation = _compute_rms(np.abs(expected - (expected / len(expected)).sum(axis=0)))
    r2 = 1 - (rms / np.where(np.ptp(expected, axis=0) > 0, deviation, np.nan)) ** 2
    return Errors(len(expected), rms, residuals.max(axis=0), r2)


def _compute_rms(magnitudes: Floats) -> Floats:
    """Scale by the largest value first, so that the squares do not overflow."""
    largest = magnitudes.max(axis=0)
    scaled = magnitudes / np.where(largest > 0, largest, 1.0)
    return np.asarray(largest * np.sqrt((scaled * scaled).mean(axis=0)))
