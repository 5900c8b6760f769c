"""Refusing an expansion that is too large, before any of it is built."""

from bisect import bisect_left

from polycast.base.errors import TooLargeError
from polycast.expansion.strategies import Strategy, list_strategies
from polycast.graph.nodes import Graph
from polycast.polynomial.products import MAX_PAIRS
from polycast.polynomial.terms import MAX_COEFFICIENTS, check_order, count_terms, format_count

MAX_WORKING_FLOATS = 2**30  # 8 GB
MAX_CYCLES = 1e12  # some minutes of one core

# A strategy whose memory exceeds MEMORY_FACTOR × terms × widest layer must be much faster to win.
MEMORY_FACTOR, SMALL_FLOATS = 3.5, 2**19


def select_strategy(
    graph: Graph, variable_count: int, order: int, input_degree: int = 1
) -> Strategy:
    """Return the fastest strategy within the limits, or raise an error that says what would fit."""
    check_order(order)

    def find_strategy(variable_count: int, order: int) -> Strategy | None:
        term_count = count_terms(variable_count, order)
        if term_count * graph.n_outputs > MAX_COEFFICIENTS:
            return None
        expected_floats = MEMORY_FACTOR * term_count * graph.max_width + SMALL_FLOATS

        def score_strategy(strategy: Strategy) -> float:
            cost = strategy.cost
            return cost.cycles * max(1, (cost.floats + cost.pairs) / expected_floats) ** 3

        candidates = list_strategies(graph.nodes, variable_count, order, input_degree)
        return min(filter(_is_within_limits, candidates), key=score_strategy, default=None)

    if strategy := find_strategy(variable_count, order):
        return strategy
    max_order = bisect_left(range(order), True, key=lambda d: not find_strategy(variable_count, d))
    max_count = bisect_left(
        range(1, variable_count), True, key=lambda m: not find_strategy(m, order)
    )
    fewer = f", or order {order} in {max_count} of the inputs (wrt=, --wrt)" if max_count else ""
    terms = format_count(count_terms(variable_count, order))
    raise TooLargeError(
        f"Order {order} in {variable_count:,} inputs has {terms} terms, which for this model is "
        f"past the limits on memory and time. Order {max(max_order - 1, 0)} would fit{fewer}."
    )


def _is_within_limits(strategy: Strategy) -> bool:
    cost = strategy.cost
    return (
        cost.floats <= MAX_WORKING_FLOATS and cost.cycles <= MAX_CYCLES and cost.pairs <= MAX_PAIRS
    )
