"""Moments and Sobol indices from samples, for results whose stages allow no closed form."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.polynomial.box import Box, Region
from polycast.polynomial.magnitudes import estimate_rounding_noise

SAMPLE_COUNT = 2**13


class SampledStatistics:
    """The attributes of `Statistics` that the report reads, for inputs uniform on `region`.

    Replacing some inputs of a point by those of an independent point changes y, in the mean square,
    by twice the variance that involves them (Jansen, 1999). On a union of boxes the inputs are not
    independent, so `defined` is False.
    """

    def __init__(self, evaluate: Callable[[Floats], Floats], region: Region) -> None:
        self._evaluate = evaluate
        self._points, self._others = np.split(region.sample(2 * SAMPLE_COUNT), 2)
        self._values = evaluate(self._points)
        self.mean, self.std = self._values.mean(axis=0), self._values.std(axis=0)
        self.defined = (self.std > estimate_rounding_noise(self.mean)) & isinstance(region, Box)
        inputs = np.arange(self._points.shape[1])
        self.total = np.array([self._estimate_total(inputs == i) for i in inputs])
        first_order = 1 - np.array([self._estimate_total(inputs != i) for i in inputs])
        self.first_order = np.clip(first_order, 0, self.total)

    def _estimate_total(self, is_replaced: NDArray[np.bool_]) -> Floats:
        values = self._evaluate(np.where(is_replaced, self._others, self._points))
        variances = np.maximum(self.std**2, np.finfo(np.float64).tiny)
        fractions: Floats = np.square(values - self._values).mean(axis=0) / (2 * variances)
        return fractions
