"""Estimates of time and memory, which choose between strategies and refuse huge jobs."""

from collections import Counter
from dataclasses import dataclass

from polycast.graph.maps import Dense, Diagonal, Map
from polycast.graph.nodes import Elementwise, Linear, Node, Product, Select
from polycast.native.simd import LANES
from polycast.polynomial.products import count_pairs
from polycast.polynomial.terms import count_terms

# Processor cycles, fitted on one machine. A multiply-add on a block, in a matrix product, is 1.
_PER_PAIR = 3.0  # one entry of a product table on a block
_PER_SPARSE_ENTRY = 1.5
_PER_INSTRUCTION = 25.0
_PER_PANEL = 70.0


def count_blocks(element_count: int) -> int:
    return -(-element_count // LANES)


@dataclass
class Cost:
    """The estimated cost of one centre."""

    cycles: float = 0
    multiply_adds: float = 0
    floats: float = 0  # of memory
    pairs: float = 0  # in the largest product table


class Workload:
    """How much of each kind of work a graph has, by the true degrees of the operands."""

    def __init__(self, nodes: tuple[Node, ...], degrees: tuple[int, ...]) -> None:
        self.outputs = nodes[-1].size
        self.max_width = max(count_blocks(node.size) for node in nodes) * LANES
        self.single_layer = sum(isinstance(node, Elementwise | Product) for node in nodes) == 1
        # For one row of a series: cycles forward, cycles backward, and multiply-adds.
        self.forward: Counter[int] = Counter()
        self.backward: Counter[int] = Counter()
        self.weights: Counter[int] = Counter()
        self.blocks: Counter[tuple[str, tuple[int, ...]]] = Counter()
        for node in nodes:
            blocks = count_blocks(node.size)
            match node:
                case Linear():
                    for source, linear_map in node.terms:
                        self._add_map(linear_map, nodes[source].size, blocks, degrees[source])
                case Elementwise(function=function) if function.piecewise_degree is None:
                    self.blocks["function", (degrees[node.source],)] += blocks
                case Product():
                    self.blocks["product", (degrees[node.left], degrees[node.right])] += blocks
                case Elementwise() | Select():
                    self.blocks["copy", (degrees[node.sources[-1]],)] += blocks

    def _add_map(self, linear_map: Map, source_size: int, blocks: int, degree: int) -> None:
        weights = linear_map.weights.size
        if isinstance(linear_map, Dense):
            input_count, output_count = linear_map.weights.shape
            # One block of outputs is one task, which leaves the other threads idle.
            forward = int(max(blocks, 1.5) * max(input_count, source_size // blocks))
            backward, weights = (
                count_blocks(source_size) * output_count,
                weights * linear_map.repeat,
            )
        elif isinstance(linear_map, Diagonal):
            forward = backward = 2 * blocks
        else:
            forward = backward = int(_PER_SPARSE_ENTRY * weights) + 2
        self.forward[degree] += forward
        self.backward[degree] += backward
        self.weights[degree] += weights


def estimate_cost(
    workload: Workload, variable_count: int, requested_order: int, order: int, forward_degree: int
) -> Cost:
    sizes = _Sizes(workload, variable_count, order, forward_degree)
    cost = Cost(cycles=200 + workload.outputs * sizes.count_terms(requested_order))
    backward_rows = workload.outputs * sizes.count_terms(sizes.multiplier_degree)
    for degree, cycles in workload.forward.items():
        rows, has_backward = (
            sizes.count_terms(min(degree, forward_degree)),
            forward_degree < min(degree, order),
        )
        # A single row still waits for the weights.
        cost.cycles += cycles * max(rows, 2) + has_backward * workload.backward[degree] * max(
            backward_rows, 2
        )
        cost.multiply_adds += workload.weights[degree] * (rows + has_backward * backward_rows)
    for (kind, degrees), blocks in workload.blocks.items():
        truncated = [min(degree, forward_degree) for degree in degrees]
        has_backward = forward_degree < order and sum(degrees) > (
            0 if kind == "function" else forward_degree
        )
        pairs, entries = sizes.count_pairs(kind, truncated, forward_degree), 0.0
        if has_backward and kind == "copy":
            pairs += backward_rows
        elif has_backward:
            j = sizes.multiplier_degree
            pairs += sizes.count_pairs(kind, truncated, order - 1)
            pairs += len(truncated) * workload.outputs * count_pairs(variable_count, j, j, j)
            entries = sizes.count_sum_entries(affine=kind == "function" and truncated[0] == 1)
        overhead = _PER_INSTRUCTION * (2 + 3 * has_backward) + _PER_PANEL * sizes.count_panels() * (
            entries > 0
        )
        cost.cycles += blocks * (_PER_PAIR * pairs + entries + overhead)
        cost.multiply_adds += blocks * LANES * (pairs + entries)
        cost.floats += (
            has_backward * blocks * LANES * sum(map(sizes.count_terms, truncated))
        )  # retained
        cost.pairs = max(cost.pairs, 2 * pairs)
    cost.floats += 2 * workload.max_width * max(sizes.count_terms(forward_degree), backward_rows)
    if forward_degree < order:
        sums = sizes.count_sum_entries(affine=workload.single_layer)
        cost.cycles += 3 * sums
        cost.floats += 2 * sums + 6 * LANES * sizes.count_terms(order - 1)
    return cost


class _Sizes:
    """Counts of terms, pairs and matrix entries on one strategy."""

    def __init__(
        self, workload: Workload, variable_count: int, order: int, forward_degree: int
    ) -> None:
        self.workload, self.m, self.order, self.forward_degree = (
            workload,
            variable_count,
            order,
            forward_degree,
        )
        self.multiplier_degree = min(
            order - forward_degree - 1, 0 if workload.single_layer else order
        )

    def count_terms(self, degree: int) -> float:
        return float(count_terms(self.m, degree))

    def count_pairs(self, kind: str, truncated: list[int], order: int) -> float:
        """The table entries that one block needs to reach this order."""
        if kind == "product":
            return count_pairs(self.m, order, *truncated)
        if kind == "copy":
            return self.count_terms(truncated[0])
        if truncated[0] <= 1:
            return self.count_terms(order * truncated[0])
        integral = count_pairs(self.m, order, truncated[0], order) / 2
        return integral + count_pairs(self.m, order - 1, order, order) / 2 + self.count_terms(order)

    def count_sum_entries(self, affine: bool) -> float:
        """The matrix entries that one block adds to."""
        d, k, j = self.order, self.forward_degree, self.multiplier_degree
        if affine and j == 0:
            return sum(self._count_triangle_entries(1, degree) for degree in range(k + 1, d + 1))
        rows = [
            (n, self.workload.outputs * self.count_terms(min(j, d - n))) for n in range(k + 1, d)
        ]
        triangles = sum(
            self._count_triangle_entries(low, d) for low in range(1, (1 if affine else k) + 1)
        )
        return triangles + sum(self._count_degree_panels(n) * LANES * count for n, count in rows)

    def count_panels(self) -> int:
        d, k = self.order, self.forward_degree
        degrees = [*range(k + 1, d), *range(d - k, d)]
        return sum(
            map(self._count_degree_panels, set(degrees) if self.workload.single_layer else degrees)
        )

    def _count_triangle_entries(self, low: int, degree: int) -> float:
        rows = self.workload.outputs * (self.count_terms(low) - self.count_terms(low - 1))
        panels = self._count_degree_panels(degree - low)
        return panels * LANES * rows * min(1, low / degree + 0.5 / self.m + 0.5 / panels)

    def _count_degree_panels(self, degree: int) -> int:
        return count_blocks(int(self.count_terms(degree) - self.count_terms(degree - 1)))
