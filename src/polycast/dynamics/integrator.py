"""Dormand and Prince's Runge-Kutta pair of order 8 (DOP853), on truncated series."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import SingularityError, TooLargeError
from polycast.native.jit import kernel

STAGES = 12
MAX_STEPS = 100_000


class Snapshot(NamedTuple):
    """The integrator's state at one time."""

    time: float
    series: Floats  # (terms, inputs)
    rates: Floats  # (terms, inputs): d(series)/dt


class SeriesIntegrator:
    """Solves d(series)/dt = rate(series). Columns past those of the rate stay constant.

    A step is accepted when the error of every coefficient is within atol + rtol × the largest
    coefficient of the same degree in the same column.
    """

    def __init__(
        self,
        rate: Callable[[Floats], Floats],
        series: Floats,
        degree_starts: Indices,
        rtol: float,
        atol: float,
    ) -> None:
        from scipy.integrate import DOP853 as tableau

        self.rate, self.degree_starts, self.rtol, self.atol = rate, degree_starts, rtol, atol
        # Row 0 is the series and the others are its rates, so each stage is one matrix product.
        self.rows = np.zeros((STAGES + 2, *series.shape))
        self.flat = self.rows.reshape(STAGES + 2, -1)
        self.rows[0], first_rate = series, rate(series)
        rates = self.rows[1:, :, : first_rate.shape[1]]
        rates[0] = first_rate
        self.combinations = np.vstack([tableau.A[1:], tableau.B])
        self.estimators = np.stack([tableau.E5, tableau.E3])
        self.weights, self.point = np.ones((STAGES, STAGES + 1)), np.empty(series.size)
        self.stages = [
            (self.weights[s, : s + 2], self.flat[: s + 2], rates[s + 1]) for s in range(STAGES)
        ]
        speed = np.abs(first_rate).max() / max(1.0, np.abs(series).max())
        self.time, self.step_size, self.attempt_count = 0.0, 0.02 / speed if speed else np.inf, 0

    def take_snapshot(self) -> Snapshot:
        return Snapshot(self.time, self.rows[0].copy(), self.rows[1].copy())

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        self.time, self.rows[0], self.rows[1] = snapshot

    def advance_toward(self, stop_time: float) -> None:
        """Take one accepted step, which ends at `stop_time` or before it."""
        remaining, max_growth, cause = stop_time - self.time, 10.0, ""
        while True:
            self.attempt_count += 1
            if self.attempt_count > MAX_STEPS:
                raise TooLargeError(
                    f"After {MAX_STEPS:,} steps the flow has reached only t = {self.time:.6g}. "
                    "The system may be stiff: use a shorter time, or larger rtol and atol."
                )
            is_last = self.step_size >= abs(remaining)
            h = remaining if is_last else float(np.copysign(self.step_size, remaining))
            if not is_last and self.time + h / 16 == self.time:
                raise SingularityError(
                    f"The flow cannot be followed past t = {self.time:.9g}: the state or its "
                    f"derivatives blow up there{cause}. Use a shorter time, or another centre."
                )
            try:
                error = self._attempt_step(h)
            except SingularityError:
                error, cause = np.inf, ", or the state leaves the model's domain"
            if not (is_last and error <= 1):  # a step that a stop shortened says little
                factor = min(max_growth, max(0.2, 0.9 * (error + 1e-300) ** -0.125))
                self.step_size = abs(h) * factor
            if error <= 1:
                self.time = stop_time if is_last else self.time + h
                self.flat[0], self.rows[1] = self.point, self.rows[-1]
                return
            max_growth = 1.0

    def _attempt_step(self, h: float) -> float:
        """The error of a step of length h, in units of the tolerance. Its end is in `point`."""
        np.multiply(self.combinations, h, out=self.weights[:, 1:])
        for weights, known, result in self.stages:
            result[...] = self.rate(weights.dot(known, self.point))
        start = self.rows[0]
        errors = (self.estimators @ self.flat[1:]).reshape(2, *start.shape)
        fifth, third = _compute_scaled_errors(
            errors, start, self.point.reshape(start.shape), self.degree_starts, self.rtol, self.atol
        )
        return float(abs(h) * fifth and abs(h) * fifth * (fifth / np.hypot(fifth, 0.1 * third)))


@kernel(_nrt=False)
def _compute_scaled_errors(
    errors: Floats, before: Floats, after: Floats, starts: Indices, rtol: float, atol: float
) -> tuple[float, float]:
    """The largest of each of the two error estimates, in units of the tolerance."""
    fifth = third = 0.0
    for degree in range(len(starts) - 1):
        for column in range(before.shape[1]):
            size = first = second = 0.0
            for term in range(starts[degree], starts[degree + 1]):
                size = max(size, max(abs(before[term, column]), abs(after[term, column])))
                first = max(first, abs(errors[0, term, column]))
                second = max(second, abs(errors[1, term, column]))
            fifth = max(fifth, first / (atol + rtol * size))
            third = max(third, second / (atol + rtol * size))
    return fifth, third
