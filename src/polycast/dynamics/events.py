"""Finds what an integrator's stages can step over: kinks, jumps and narrow smooth features.

Each step is sampled on its cubic interpolant. Between two samples, a function's argument may pass
them by about its second difference. The interval is unresolved if that range holds a kink, or if
the function changes on it by a large fraction of its size.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.graph.evaluate import evaluate_graph, evaluate_node
from polycast.graph.functions import Function
from polycast.graph.nodes import Elementwise, Graph, Select

INTERVAL_COUNT = 8  # per step
NEGLIGIBLE_TAIL = 1e-20  # of a function that decays to zero, such as exp


class Event(NamedTuple):
    """An unresolved interval of a step."""

    step: int
    interval: int
    title: str  # of the node
    is_quantized: bool  # the argument moves by single ulps, so a shorter step would not move it
    is_crossing: bool  # the path does meet a kink or a singularity, and does not just approach it


def interpolate_steps(times: Floats, states: Floats, rates: Floats, fractions: Floats) -> Floats:
    """(steps, fractions, ...): the cubic Hermite interpolant of each step, at these fractions."""
    s = fractions[:, None]
    basis = np.hstack([s * s * (3 - 2 * s), s * (1 - s) ** 2, s * s * (s - 1)])
    flat_states, flat_rates = states.reshape(len(times), -1), rates.reshape(len(times), -1)
    h = np.diff(times)[:, None]
    data = np.stack([np.diff(flat_states, axis=0), h * flat_rates[:-1], h * flat_rates[1:]], axis=1)
    points: Floats = flat_states[:-1, None] + basis @ data
    return points.reshape(len(h), len(s), *states.shape[1:])


def find_events(graph: Graph, times: Floats, states: Floats, rates: Floats) -> list[Event]:
    """The first unresolved interval of each step and node, in order of time."""
    monitored = [
        node
        for node in graph.nodes
        if isinstance(node, Elementwise) or (isinstance(node, Select) and not node.free)
    ]
    if not monitored or len(times) < 2:
        return []
    points = interpolate_steps(times, states, rates, np.linspace(0, 1, INTERVAL_COUNT + 1))
    points[:, -1] = states[1:]
    values = [points.reshape(-1, points.shape[2])]
    for node in graph.nodes[1 : max(node.sources[0] for node in monitored) + 1]:
        values.append(evaluate_node(node, values, len(values[0])))
    events: list[Event] = []
    for node in monitored:
        events += _find_node_events(node, values[node.sources[0]].reshape(*points.shape[:2], -1))
    return sorted(events)


def has_jump(graph: Graph, start: Floats, end: Floats) -> bool:
    """Whether the graph changes far more between two close points than just outside them."""
    values = evaluate_graph(graph, np.stack([2 * start - end, start, end, 2 * end - start]))
    before, across, after = np.abs(np.diff(values, axis=0))
    return not (across <= 100 * (before + after) + 1e-9 * np.abs(values).max(axis=0)).all()


def _find_node_events(node: Elementwise | Select, arguments: Floats) -> Iterator[Event]:
    """`arguments` is (steps, samples, elements)."""
    if isinstance(node, Select):  # each key's lead over the key that is largest at the start
        keys = arguments.reshape(*arguments.shape[:2], -1, node.group)
        winners = keys[:, :1].argmax(axis=3, keepdims=True)
        arguments = (np.take_along_axis(keys, winners, axis=3) - keys).reshape(arguments.shape)
    changes = np.diff(arguments, axis=1)
    curvature = np.abs(np.diff(changes, axis=1))
    curvature = np.concatenate([curvature[:, :1], curvature, curvature[:, -1:]], axis=1)
    # A parabola turns inside an interval only if its change is below half its second difference.
    overshoot = np.maximum(np.maximum(curvature[:, :-1], curvature[:, 1:]) - np.abs(changes), 0) / 2
    lower = np.minimum(arguments[:, :-1], arguments[:, 1:]) - overshoot
    upper = np.maximum(arguments[:, :-1], arguments[:, 1:]) + overshoot
    kinks = (0.0,) if isinstance(node, Select) else node.function.kinks
    if isinstance(node, Elementwise) and not kinks:
        is_unresolved = is_crossing = _changes_sharply(node.function, arguments, lower, upper)
    else:
        sides = [np.searchsorted(kinks, x, "right") for x in (lower, upper, arguments)]
        is_unresolved, is_crossing = sides[0] != sides[1], np.diff(sides[2], axis=1) != 0
    for step in np.flatnonzero(is_unresolved.any(axis=(1, 2))).tolist():
        interval, element = np.argwhere(is_unresolved[step])[0].tolist()
        is_quantized = (changes[step, :, element] == 0).sum() > 1
        yield Event(step, interval, node.title, bool(is_quantized), bool(is_crossing[step].any()))


def _changes_sharply(
    function: Function, arguments: Floats, lower: Floats, upper: Floats
) -> NDArray[np.bool_]:
    min_size = NEGLIGIBLE_TAIL if function.limits[0] == 0 or function.poles else 1.0
    size = np.abs(function.value(arguments)).max(axis=1, keepdims=True, initial=min_size)
    return ~(np.abs(function.value(upper) - function.value(lower)) <= size / 2)
