"""Candidate Lyapunov functions: their estimates on samples, and their proofs."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.dynamics.attraction.level import (
    Level,
    build_condition_graph,
    find_obstacles,
    search_level,
)
from polycast.dynamics.attraction.neighborhood import Neighborhood, prove_neighborhood
from polycast.dynamics.attraction.system import StableSystem, format_point
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Graph
from polycast.regions.budget import BudgetError, Deadline
from polycast.regions.problem import evaluate_finite

SAMPLE_COUNT = 40_000
MAX_ATTEMPTS = 4  # of a proof, each with a smaller neighbourhood


class Proof(NamedTuple):
    level: Level
    neighborhood: Neighborhood
    volume: float  # observed, as a fraction of the box


class Candidate(NamedTuple):
    """`level` is the least V on the sampled obstacles, and `volume` the box's fraction below it."""

    graph: Graph
    level: float
    volume: float
    obstacles: Floats  # the sampled ones, lowest first


class Samples:
    """Points at every scale around the equilibrium, and on the faces of the box."""

    def __init__(self, system: StableSystem) -> None:
        rng, box, center = np.random.default_rng(0), system.box, system.equilibrium
        self.system, self._uniform = system, box.sample(SAMPLE_COUNT)
        scales = np.minimum(1.0, 2.0 ** (0.5 - rng.exponential(1.5, SAMPLE_COUNT)))
        self.points = center + (self._uniform - center) * scales[:, None]
        rows = np.flatnonzero(scales == 1)[::8]
        axes = rng.integers(len(box), size=len(rows))
        self.points[rows, axes] = np.where(
            rng.random(len(rows)) < 0.5, box.lower[axes], box.upper[axes]
        )

    def assess(self, graph: Graph) -> Candidate:
        """Estimate how far the Lyapunov function `graph` holds."""
        conditions = build_condition_graph(self.system, graph)
        values, is_obstacle = find_obstacles(self.system, conditions, self.points, 1e-9)
        level = np.nanmin(values[is_obstacle], initial=np.nanmax(values, initial=-np.inf))
        order = np.argsort(values[is_obstacle])
        return Candidate(
            graph, float(level), self.estimate_volume(graph, level), self.points[is_obstacle][order]
        )

    def estimate_volume(self, graph: Graph, level: float) -> float:
        """Return the fraction of the box on which `graph` is at most `level`."""
        points, fraction = self._sample_around(graph, level, 1.5)
        return float(np.mean(evaluate_graph(graph, points) <= level) * fraction)

    def focus(self, graph: Graph, level: float) -> None:
        """Move half of the points near a level set, which may be a small part of the box."""
        self.points[1::2] = self._sample_around(graph, level, 2.5)[0][1::2]

    def _sample_around(self, graph: Graph, level: float, factor: float) -> tuple[Floats, float]:
        """Return uniform points up to `factor` times as far out as a level set, and the fraction
        of the box that they cover."""
        box, center = self.system.box, self.system.equilibrium
        inside = self.points[evaluate_graph(graph, self.points)[:, 0] <= level]
        reach = factor * np.abs(inside - center).max(axis=0, initial=0.0)
        lower, upper = np.maximum(box.lower, center - reach), np.minimum(box.upper, center + reach)
        fractions = (upper - lower) / box.width
        return lower + (self._uniform - box.lower) * fractions, float(fractions.prod())


def prove_candidate(
    samples: Samples, candidate: Candidate, rtol: float, deadline: Deadline
) -> Proof:
    """Prove a level whose set holds the whole neighbourhood, which makes that set invariant."""
    system = samples.system
    conditions = build_condition_graph(system, candidate.graph)
    floor = float(evaluate_finite(candidate.graph, system.equilibrium[None])[0, 0])
    estimate = candidate.level
    obstacle = candidate.obstacles[0] if len(candidate.obstacles) else system.equilibrium
    for _ in range(MAX_ATTEMPTS):
        if not estimate > floor:
            break
        neighborhood = prove_neighborhood(system, candidate.graph, floor + (estimate - floor) / 4)
        level = search_level(system, conditions, neighborhood.radius, rtol, deadline)
        if level.proved >= neighborhood.level:
            return Proof(
                level, neighborhood, samples.estimate_volume(candidate.graph, level.proved)
            )
        if deadline.is_expired():
            raise BudgetError(
                "No level was proved in time. Raise time_limit (--time-limit), "
                "or give a smaller box."
            )
        estimate, obstacle = min(level.observed, neighborhood.level), level.obstacle
    raise InputError(
        f"lyapunov proves no region: it does not decrease strictly at ({format_point(obstacle)}), "
        f"where it is hardly above its value at the equilibrium, {floor:.6g}. Give a function "
        "with its minimum there, or leave lyapunov out so that one is found."
    )
