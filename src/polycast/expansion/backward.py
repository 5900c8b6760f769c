"""The backward pass, which finds the terms above the forward degree k (Wigner's 2k + 1 rule).

Truncating every series at degree k leaves each nonlinear node a residual r = φ(truncated
arguments) - truncated result, with terms above k only. To first order in the residuals, so exactly
up to degree 2k + 1,
    output = truncated output + Σ_nodes Σ_elements λ · r,
where the multiplier λ = ∂output/∂node is a series of degree j = order - k - 1 <= k.

The residual's top degree is never formed. It is that of ∫ f'(u) du for a function, and of
∫ b da + ∫ a db for a product, so it follows from the series of lower degree. The sums over
elements are matrix products, which all nodes add to the same few matrices.
"""

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.expansion import operations as ops
from polycast.expansion.forward import ForwardBuffers
from polycast.expansion.operations import Buffer, Schedule, SumShape
from polycast.graph.nodes import Elementwise, Linear, Node, Product, Select
from polycast.polynomial.terms import get_factors, rank_products


def schedule_backward(
    schedule: Schedule, nodes: tuple[Node, ...], forward: ForwardBuffers, input_terms: Indices
) -> None:
    """Append the backward pass."""
    append = schedule.operations.append
    order, forward_degree = schedule.strategy.order, schedule.strategy.forward_degree
    multipliers = _create_multipliers(schedule, nodes, forward)
    append(ops.SetIdentity(multipliers[len(nodes) - 1]))
    for index in sorted(multipliers, reverse=True):
        node, multiplier = nodes[index], multipliers[index]
        match node:
            case Linear():
                for source, linear_map in node.terms:
                    if source in multipliers:
                        append(ops.AddMap(multipliers[source], linear_map.transpose(), multiplier))
            case Elementwise():
                is_smooth = node.function.piecewise_degree is None
                u = forward.series[node.source]
                degree = order - 1 if is_smooth else 0
                y, slope = (schedule.create_buffer(node.size, degree) for _ in range(2))
                schedule.apply_function(node.function, y, u, forward.seeds[index], slope)
                if is_smooth and u.degree == 1 and multiplier.degree == 0:  # faster than forming r
                    for degree in range(forward_degree + 1, order + 1):
                        _add_integral_sums(schedule, multiplier, slope, u, degree)
                elif is_smooth:
                    _add_product_sums(schedule, multiplier, y)
                    _add_integral_sums(schedule, multiplier, slope, u, order)
                if node.source in multipliers:
                    schedule.add_product(multipliers[node.source], multiplier, slope)
            case Product():
                a, b = forward.series[node.left], forward.series[node.right]
                if (degree := min(a.degree + b.degree, order - 1)) > forward_degree:
                    schedule.add_product(y := schedule.create_buffer(node.size, degree), a, b)
                    _add_product_sums(schedule, multiplier, y)
                _add_integral_sums(schedule, multiplier, b, a, order)
                _add_integral_sums(schedule, multiplier, a, b, order)
                for source, other in (node.left, b), (node.right, a):
                    if source in multipliers:
                        schedule.add_product(multipliers[source], multiplier, other)
            case Select():
                winners = forward.winners[index]
                append(ops.AddSelected(multipliers[node.values], multiplier, winners, node.group))
            case _:  # k = 0, so the input's own residual is x - centre
                append(ops.StoreGradient(multiplier, input_terms))


def map_sums_to_terms(shape: SumShape, variable_count: int) -> tuple[Indices, Floats]:
    """Return the result's term and a weight for each (row term, column term) of a matrix.

    Along a term's last variable i, y = ∫ slope du has c_i · y[c] = Σ a_i · u[a] · slope[b]. So an
    integral needs only the triangle of pairs where a's last variable is at least b's.
    """
    column_degree, row_degrees, is_integral = shape
    terms = np.concatenate([rank_products(variable_count, d, column_degree) for d in row_degrees])
    if not is_integral:
        return terms, np.ones(terms.shape)
    last_a, power_a = (x[:, None] for x in _find_last_variables(variable_count, row_degrees[0]))
    last_b, power_b = _find_last_variables(variable_count, column_degree)
    return terms, (last_a >= last_b) * power_a / (power_a + (last_a == last_b) * power_b)


def _find_last_variables(variable_count: int, degree: int) -> tuple[Indices, Indices]:
    """Return, for each term of this degree, its last variable and that variable's exponent."""
    factors = get_factors(variable_count, degree)
    return factors[:, -1], (factors == factors[:, -1:]).sum(axis=1)


def _add_product_sums(schedule: Schedule, multiplier: Buffer, series: Buffer) -> None:
    """Append Σ multiplier · (the terms of `series` above the forward degree)."""
    strategy = schedule.strategy
    for degree in range(strategy.forward_degree + 1, series.degree + 1):
        shape = SumShape(degree, range(min(multiplier.degree, strategy.order - degree) + 1), False)
        schedule.operations.append(ops.AddSums(shape, series, multiplier, None))


def _add_integral_sums(
    schedule: Schedule, multiplier: Buffer, slope: Buffer, u: Buffer, degree: int
) -> None:
    """Append Σ the multiplier's constant · (the terms of this degree in ∫ slope du)."""
    for u_degree in range(max(1, degree - slope.degree), u.degree + 1):
        shape = SumShape(degree - u_degree, range(u_degree, u_degree + 1), True)
        schedule.operations.append(ops.AddSums(shape, slope, multiplier, u))


def _create_multipliers(
    schedule: Schedule, nodes: tuple[Node, ...], forward: ForwardBuffers
) -> dict[int, Buffer]:
    """Return a buffer for each node whose truncation reaches the output."""
    strategy = schedule.strategy
    max_degree = strategy.order - strategy.forward_degree - 1
    degrees = {len(nodes) - 1: 0}
    for index in reversed(range(len(nodes))):
        if index not in degrees:
            continue
        match node := nodes[index]:
            case Elementwise():
                gains = [(node.source, 0 if node.function.piecewise_degree else max_degree)]
            case Product():
                left, right = forward.series[node.left], forward.series[node.right]
                gains = [(node.left, right.degree), (node.right, left.degree)]
            case Select():
                gains = [(node.values, 0)]
            case _:
                gains = [(source, 0) for source in node.sources]
        for source, gain in gains:
            if strategy.degrees[source] > strategy.forward_degree:
                required = min(max_degree, degrees[index] + gain)
                degrees[source] = max(degrees.get(source, 0), required)
    return {
        index: schedule.create_buffer(nodes[index].size, degree, schedule.output_count)
        for index, degree in degrees.items()
    }
