"""One consistent side for all the kinks at a centre.

The sides are those of the points just off the centre along one ray. There every unit is on a
smooth piece, so a smooth function that is written with kinks gets its true series.
"""

from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.expansion.flags import RECORD_SIDES
from polycast.expansion.runner import Runner, Sides
from polycast.graph.nodes import Elementwise, Node, Select

MIN_RAY_ORDER = 6  # the first non-zero term along the ray, up to this degree, gives a unit's side
CONTINUITY_TOLERANCE = 1e-12  # relative to the value and the slope along the ray


def compute_side_offsets(nodes: tuple[Node, ...]) -> list[int]:
    """Return where each node's elements start in a row of `Sides`, and then the row's length."""
    sizes = (
        node.size
        if isinstance(node, Select) or (isinstance(node, Elementwise) and node.function.kinks)
        else 0
        for node in nodes
    )
    return [0, *accumulate(sizes)]


@lru_cache(maxsize=16)
def get_directions(variable_count: int) -> Floats:
    """Return (4, variables) directions in general position: all positive, alternating, negated."""
    first, second = np.random.default_rng(0).uniform(0.5, 1, (2, variable_count))
    second[1::2] *= -1
    return np.stack([first, -first, second, -second])


def select_sides(ray_runner: Runner, rays: Floats) -> tuple[Sides, Indices, NDArray[np.bool_]]:
    """From (centres, directions, terms, inputs) rays, choose one ray for each centre.

    The model must be continuous along it. Among such rays, the one with the most units at or above
    their kinks wins. Return its sides, its index, and whether there is no such ray.
    """
    count = len(rays)
    at_center = np.zeros_like(rays[:, :1])  # a ray of no length gives the model's own value
    at_center[:, :, 0] = rays[:, :1, 0]
    rays = np.concatenate([rays, at_center], axis=1)
    sides = np.zeros((count, rays.shape[1], ray_runner.side_count), np.int32)
    flat_count = count * rays.shape[1]
    series, _ = ray_runner.run(
        rays.reshape(flat_count, -1), RECORD_SIDES, sides.reshape(flat_count, -1)
    )
    series = np.nan_to_num(series, posinf=0, neginf=0).reshape(count, -1, *ray_runner.shape)
    jumps = np.abs(series[:, :-1, 0] - series[:, -1:, 0])
    scales = np.abs(series[:, :-1, :2]).max(axis=2)
    is_continuous = (jumps <= CONTINUITY_TOLERANCE * scales).all(axis=2)
    changed_counts = np.count_nonzero(sides[:, :-1], axis=2)
    best = np.where(is_continuous, changed_counts, np.inf).argmin(axis=1)
    return sides[np.arange(count), best], best, ~is_continuous.any(axis=1)
