"""A graph's expansion for one order, built once and run on any centres."""

from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.expansion import kinks
from polycast.expansion.backward import schedule_backward
from polycast.expansion.forward import schedule_forward
from polycast.expansion.limits import select_strategy
from polycast.expansion.lowering import PackedWeights
from polycast.expansion.operations import Schedule
from polycast.expansion.repair import Repair
from polycast.expansion.runner import CORE_COUNT, Runner
from polycast.expansion.strategies import Strategy, list_strategies
from polycast.graph.nodes import Graph

MAX_PLANS = 16  # kept for each graph

_plans: WeakKeyDictionary[Graph, dict[tuple[object, ...], Plan]] = WeakKeyDictionary()
_packed_weights: WeakKeyDictionary[Graph, PackedWeights] = WeakKeyDictionary()


def get_expansion_plan(
    graph: Graph, order: int, wrt: tuple[int, ...] | None = None, core_count: int = CORE_COUNT
) -> Plan:
    """Return the plan whose `expand` gives Taylor coefficients in the inputs `wrt` (default: all).

    It sums in the order of a machine with `core_count` cores.
    """
    try:
        return _plans[graph][order, wrt, core_count]
    except KeyError:
        variables = tuple(range(graph.n_inputs)) if wrt is None else wrt
        strategy = select_strategy(graph, len(variables), order)
        plan = Plan(graph, strategy, len(variables), variables, core_count)
        return _cache_plan(graph, (order, wrt, core_count), plan)


def get_composition_plan(graph: Graph, variable_count: int, order: int) -> Plan:
    """Return the plan whose `compose` substitutes series in `variable_count` variables."""
    key = "compose", variable_count, order
    try:
        return _plans[graph][key]
    except KeyError:
        strategy = select_strategy(graph, variable_count, order, input_degree=order + 1)
        return _cache_plan(graph, key, Plan(graph, strategy, variable_count))


def _cache_plan(graph: Graph, key: tuple[object, ...], plan: Plan) -> Plan:
    recent = list(_plans.get(graph, {}).items())[1 - MAX_PLANS :]
    _plans[graph] = dict([*recent, (key, plan)])
    return plan


class Plan:
    """One strategy for a graph. With `wrt` it takes centres; without, whole input series."""

    def __init__(
        self,
        graph: Graph,
        strategy: Strategy,
        variable_count: int,
        wrt: tuple[int, ...] | None = None,
        core_count: int = CORE_COUNT,
    ) -> None:
        self.nodes = graph.nodes  # not the graph, which would then never be freed
        self.strategy, self.wrt, self._core_count = strategy, wrt, core_count
        self._packed = _packed_weights.setdefault(graph, {})
        self.schedule = self._build_schedule(strategy, variable_count, wrt)
        self.shape = self.schedule.result_shape

    def expand(self, centers: Floats, numbers: Indices | None = None) -> tuple[Floats, Indices]:
        """From (k, inputs) centres, return (k, terms, outputs) coefficients and the kinks.

        If the centres belong to a longer list, errors and kinks refer to them by their `numbers`.
        """
        result, diagnostics = self._runner.run(centers)
        if len(diagnostics):
            if numbers is None and len(centers) > 1:
                numbers = np.arange(len(centers))
            diagnostics = self.repair.repair_centers(centers, result, diagnostics, numbers)
        return result, diagnostics

    def compose(self, series: Floats) -> Floats:
        """From (k, terms, inputs) series, return (k, terms, outputs) series."""
        return self.expand(np.ascontiguousarray(series, np.float64).reshape(len(series), -1))[0]

    @cached_property
    def repair(self) -> Repair:
        """The treatment of the centres that the kernels report."""
        order = max(self.strategy.requested_order, kinks.MIN_RAY_ORDER)
        input_degree = order + 1 if self.wrt is None else 1
        strategy = list_strategies(self.nodes, 1, order, input_degree)[-1]
        forward_only = strategy._replace(order=order, forward_degree=order)
        ray_runner = self._build_runner(self._build_schedule(forward_only, 1, None))
        return Repair(self.nodes, self.schedule, self.wrt, self._runner, ray_runner)

    @cached_property
    def _runner(self) -> Runner:
        return self._build_runner(self.schedule)

    def _build_runner(self, schedule: Schedule) -> Runner:
        side_offsets = kinks.compute_side_offsets(self.nodes)
        return Runner(schedule, self._core_count, self._packed, side_offsets)

    def _build_schedule(
        self, strategy: Strategy, variable_count: int, wrt: tuple[int, ...] | None
    ) -> Schedule:
        schedule = Schedule(strategy, variable_count, 1, self.nodes[0].size, self.nodes[-1].size)
        if wrt is None:
            schedule.input_term_count = schedule.result_shape[0]
            schedule_forward(schedule, self.nodes, None)
            return schedule
        input_terms = np.full(schedule.input_count, -1)
        input_terms[list(wrt)] = 1 + np.arange(variable_count)
        buffers = schedule_forward(schedule, self.nodes, input_terms)
        if strategy.forward_degree < strategy.order:
            schedule_backward(schedule, self.nodes, buffers, input_terms)
        return schedule
