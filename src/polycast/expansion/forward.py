"""The forward pass: every node's series, up to the strategy's forward degree."""

from dataclasses import dataclass, field

from polycast.base.arrays import Indices
from polycast.expansion import operations as ops
from polycast.expansion.flags import KNOWN_EXACTLY, KNOWN_TO_ORDER, PARTLY_KNOWN
from polycast.expansion.operations import Buffer, Schedule
from polycast.expansion.strategies import Strategy
from polycast.expansion.systems import compute_series_degrees, get_seed_row
from polycast.graph.maps import Dense
from polycast.graph.nodes import Elementwise, Linear, Node, Product, Select

# With more terms than this, a dense map of the input skips the product by the identity matrix.
MAX_NARROW_TERMS = 16
# At distance δ from a pole, rounding in the terms of degree k grows by δ^-(k + 1). A larger growth
# than this is checked for cancellation.
MAX_UNCHECKED_GROWTH = 1e4


@dataclass
class ForwardBuffers:
    """The buffers of the forward pass, by node."""

    series: list[Buffer] = field(default_factory=list)
    seeds: dict[int, Buffer] = field(default_factory=dict)
    winners: dict[int, Buffer] = field(default_factory=dict)


def schedule_forward(
    schedule: Schedule, nodes: tuple[Node, ...], input_terms: Indices | None
) -> ForwardBuffers:
    """Append the forward pass. `input_terms` is as in `LoadInput`."""
    strategy, append = schedule.strategy, schedule.operations.append
    buffers = ForwardBuffers()
    series = buffers.series
    for node, degree in zip(nodes, strategy.degrees, strict=True):
        series.append(schedule.create_buffer(node.size, min(degree, strategy.forward_degree)))
    wide_terms = input_terms if series[0].terms > MAX_NARROW_TERMS else None
    center = schedule.create_buffer(nodes[0].size, 0)
    if wide_terms is not None:
        append(ops.LoadInput(center, None))
    if wide_terms is None or not all(map(_reads_input_densely, nodes)):
        append(ops.LoadInput(series[0], input_terms if series[0].degree else None))
    for index, (node, out) in enumerate(zip(nodes, series, strict=True)):
        match node:
            case Linear():
                # The term of highest degree goes first, since it can fill the buffer.
                for source, linear_map in sorted(node.terms, key=lambda t: -series[t[0]].degree):
                    if wide_terms is not None and source == 0 and isinstance(linear_map, Dense):
                        append(ops.AddMap(out, linear_map, center))
                        append(ops.AddInputSlopes(out, linear_map, wide_terms))
                    else:
                        append(ops.AddMap(out, linear_map, series[source]))
                if not node.terms:
                    append(ops.Clear(out))
                if node.bias is not None:
                    append(ops.AddBias(out, node.bias))
            case Elementwise():
                seeding = _plan_seeds(strategy, node, index, series[node.source])
                append(seeding)
                buffers.seeds[index] = seeding.out
                schedule.apply_function(node.function, out, series[node.source], seeding.out)
            case Product():
                schedule.add_product(out, series[node.left], series[node.right])
            case Select():
                winners = buffers.winners[index] = Buffer(node.size, 1)
                operands = out, series[node.keys], series[node.values], winners
                completeness = _get_completeness(strategy, node.keys)
                reports_ties = not node.free and strategy.requested_order > 0
                append(ops.SelectMaximum(*operands, node.group, index, completeness, reports_ties))
    append(ops.StoreOutputs(series[-1]))
    return buffers


def _reads_input_densely(node: Node) -> bool:
    if isinstance(node, Linear):
        return all(source > 0 or isinstance(linear_map, Dense) for source, linear_map in node.terms)
    return 0 not in node.sources


def _get_completeness(strategy: Strategy, index: int) -> int:
    if strategy.degrees[index] <= strategy.forward_degree:
        return KNOWN_EXACTLY
    is_full_order = strategy.forward_degree == strategy.requested_order
    return KNOWN_TO_ORDER if is_full_order else PARTLY_KNOWN


def _plan_seeds(
    strategy: Strategy, node: Elementwise, index: int, argument: Buffer
) -> ops.ComputeSeeds:
    function, order = node.function, strategy.requested_order
    degree = min(strategy.degrees[index], strategy.order)
    names = compute_series_degrees(function, degree)
    used_rows = 1 + sum(1 << get_seed_row(function, name) for name in names)
    completeness = _get_completeness(strategy, node.source)
    if function.piecewise_degree == 0 and completeness == KNOWN_TO_ORDER and order > 0:
        completeness = PARTLY_KNOWN  # a term of any degree can flip a step
    has_pole = degree > 0 and 0.0 in (*function.poles, function.domain[0])
    pole_radius = MAX_UNCHECKED_GROWTH ** (-1 / (order + 1)) if has_pole else 0.0
    seeds = Buffer(node.size, 1 + len(function.system))
    return ops.ComputeSeeds(seeds, argument, function, index, used_rows, completeness, pole_radius)
