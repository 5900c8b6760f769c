"""The physical systems of the dynamics benchmarks: dx/dt, where paths start, and what they keep."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.integrate import solve_ivp

INERTIA = np.array([1.0, 2.0, 3.0])


class System(NamedTuple):
    rate: Callable
    starts: Callable  # (rng, count) -> (count, states)
    period: float
    constraint: str

    def paths(self, count, steps, seed):
        """(count, steps + 1, states), a period apart."""
        starts = self.starts(np.random.default_rng(seed), count).T
        times = self.period * np.arange(steps + 1)
        solution = solve_ivp(
            lambda t, x: self.rate(x.reshape(starts.shape)).ravel(),
            (0, times[-1]), starts.ravel(), "DOP853", times, rtol=1e-11, atol=1e-11,
        )  # fmt: skip
        return solution.y.reshape(*starts.shape, -1).transpose(1, 2, 0)


def pendulum(x):
    """The sine and cosine of the angle from straight down, and its rate."""
    sine, cosine, rate = x
    return np.array([cosine * rate, -sine * rate, -9.81 * sine - 0.1 * rate])


def sample_pendulum_states(rng, count):
    angle = rng.uniform(-1.5, 1.5, count)
    return np.column_stack([np.sin(angle), np.cos(angle), rng.uniform(-1, 1, count)])


def rigid_body(x):
    """A unit quaternion and the body's angular velocity, free of torque."""
    q0, q1, q2, q3, a, b, c = x
    i, j, k = INERTIA.tolist()
    return np.array([
        -0.5 * (q1 * a + q2 * b + q3 * c), 0.5 * (q0 * a + q2 * c - q3 * b),
        0.5 * (q0 * b + q3 * a - q1 * c), 0.5 * (q0 * c + q1 * b - q2 * a),
        (j - k) / i * b * c, (k - i) / j * c * a, (i - j) / k * a * b,
    ])  # fmt: skip


def sample_rigid_body_states(rng, count):
    q = rng.normal(size=(count, 4))
    return np.hstack([q / np.linalg.norm(q, axis=1)[:, None], rng.uniform(-0.7, 0.7, (count, 3))])


def orbit(x):
    """Position and velocity in the plane, about a unit mass."""
    pull = (x[0] * x[0] + x[1] * x[1]) ** -1.5
    return np.array([x[2], x[3], -x[0] * pull, -x[1] * pull])


def sample_orbit_states(rng, count):
    """Eccentricities up to 0.2, all with angular momentum 1."""
    e, (angle, anomaly) = rng.uniform(0, 0.2, count), rng.uniform(0, 2 * np.pi, (2, count))
    outward, speed = np.exp(1j * angle), 1 + e * np.cos(anomaly)
    position, velocity = outward / speed, outward * (e * np.sin(anomaly) + 1j * speed)
    return np.column_stack([position.real, position.imag, velocity.real, velocity.imag])


SYSTEMS = {
    "pendulum": System(pendulum, sample_pendulum_states, 0.05, "x0^2 + x1^2 = 1"),
    "rigid body": System(
        rigid_body, sample_rigid_body_states, 0.1, "x0^2 + x1^2 + x2^2 + x3^2 = 1"
    ),
    "orbit": System(orbit, sample_orbit_states, 0.1, "x0*x3 - x1*x2 = 1"),
}
