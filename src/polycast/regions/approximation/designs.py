"""Seeded sample points and search steps, which all pieces share."""

from functools import lru_cache

import numpy as np

from polycast.base.arrays import Floats

MAX_BASIS_VALUES = 30_000_000
MIN_POINTS, POINTS_PER_TERM, POINTS_PER_PART, MAX_PART_POINTS = 192, 10, 24, 8192
TRIALS_PER_CLIMB = 5
# By `has_kinks`, since a kink makes narrow peaks: samples per climb, and the steps of a climb.
CLIMBS = {False: (20, (1.0, 0.4)), True: (8, (1.5, 0.6, 0.25))}


def count_points(term_count: int, part_count: int) -> int:
    """Return how many samples a piece with this many terms, and boxes of the region, needs."""
    count = max(MIN_POINTS, POINTS_PER_TERM * term_count)
    count = max(count, min(POINTS_PER_PART * part_count, MAX_PART_POINTS))
    return min(-(-count // 32) * 32, MAX_BASIS_VALUES // term_count)


@lru_cache(maxsize=32)
def get_design(n_variables: int, order: int, count: int) -> Floats:
    """Return (variables, about `count`) points of [-1, 1]^v, shuffled, denser near the faces."""
    rng = np.random.default_rng(0)
    if n_variables == 0:
        return np.empty((0, 1))
    if (per_axis := round(count ** (1 / n_variables))) >= 2 * order + 3:
        axis = np.cos(np.linspace(0, np.pi, per_axis))
        grid = axis[np.indices((per_axis,) * n_variables).reshape(n_variables, -1)]
        return rng.permutation(grid, axis=1)
    # Errors peak on faces and corners, so each point has some coordinates moved there.
    points = np.cos(np.pi * rng.random((n_variables, count)))
    on_face = rng.random(points.shape) < rng.random(count) ** 2 * 0.8
    return np.where(on_face, np.sign(points), points)


@lru_cache(maxsize=32)
def get_climb_steps(n_variables: int, count: int, has_kinks: bool, seed: int) -> Floats:
    """Return (rounds, variables, trials) random steps, from about the spacing of `count` points."""
    rng, spacing = np.random.default_rng(seed), 2 * count ** (-1 / n_variables)
    points_per_climb, lengths = CLIMBS[has_kinks]
    shape = len(lengths), n_variables, TRIALS_PER_CLIMB * max(1, count // points_per_climb)
    steps: Floats = spacing * np.array(lengths)[:, None, None] * rng.normal(size=shape)
    return steps * (rng.random(steps.shape) < 0.7)  # a point may stay on its face
