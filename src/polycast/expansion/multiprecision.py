"""The forward pass in mpmath's arithmetic, for the rare centres where float64 cancels.

Series are (terms, elements) arrays of mpmath numbers. The tables and the function records are
those of the compiled kernels.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache
from types import FunctionType, SimpleNamespace

import mpmath
import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.expansion.systems import ARGUMENT, TableKey, build_system
from polycast.graph.functions import Function
from polycast.graph.maps import Sparse
from polycast.graph.nodes import Elementwise, Linear, Node, Product, Select
from polycast.polynomial.products import PRODUCT, get_product_table
from polycast.polynomial.terms import MAX_ORDER, count_terms

type Series = NDArray[np.object_]

STEP_BITS = 70, 110  # the two distances from the centre are 2^-70 and 2^-110 of its scale
NOISE_BITS = 300  # a coefficient under 2^-300 is the rounding noise of an exact 0
MAX_POLE_ORDER = 6  # the precision allows for a denominator that vanishes to this order


def compute_limit(
    nodes: tuple[Node, ...], inputs: Floats, variable_count: int, order: int, steps: Floats
) -> Floats | None:
    """Return the limit of the output's series as the centre is approached, or None if it has none.

    `inputs` is the (terms, inputs) input series. Its constant is moved a tiny distance along
    `steps[0]`, and then a far smaller one along `steps[1]`. The two results must agree.
    """
    magnitudes = np.abs(inputs[0])
    scale_bits = -math.frexp(np.min(magnitudes, where=magnitudes > 0, initial=1))[1]
    results = []
    for step, step_bits in zip(steps, STEP_BITS, strict=True):
        bits = step_bits + max(0, scale_bits)
        expansion = MultiprecisionExpansion(variable_count, order, bits * (order + MAX_POLE_ORDER))
        series = expansion.convert_floats(inputs)
        series[0] += expansion.convert_floats(step) * expansion.context.ldexp(1, -bits)
        results.append(expansion.expand_graph(nodes, series))
    far, near = results
    # A coefficient either converges, or shrinks with the distance, and then its limit is 0.
    vanishes = (abs(near) * 2**20 <= abs(far)) | (abs(near) * 2**NOISE_BITS <= 1)
    converges = abs(near - far) * 2**43 <= abs(near)
    limit = np.where(vanishes, 0, near).astype(float)
    return limit if (vanishes | converges).all() and np.isfinite(limit).all() else None


class MultiprecisionExpansion:
    """Arithmetic on series in `variable_count` variables up to `order`, with `precision` bits."""

    def __init__(self, variable_count: int, order: int, precision: int) -> None:
        self.context = mpmath.MPContext()
        self.context.prec, self.context.trap_complex = precision, True
        self._variable_count, self._order = variable_count, order
        self._ends = [count_terms(variable_count, degree) for degree in range(order + 1)]
        names = {name: getattr(self.context, name, None) for name in dir(math) if name[0] != "_"}
        self._math = SimpleNamespace(**names | {"pow": self.context.power})

    def convert_floats(self, values: Floats) -> Series:
        return np.asarray(np.frompyfunc(self.context.mpf, 1, 1)(values), object)

    def expand_graph(self, nodes: tuple[Node, ...], inputs: Series) -> Series:
        """Return the output's series. `inputs` may leave out its highest terms if they are 0."""
        series = [self._create_zeros(nodes[0].size)]
        series[0][: len(inputs)] = inputs
        for node in nodes[1:]:
            match node:
                case Linear():
                    out = self._apply_linear(node, series)
                case Elementwise():
                    out = self._apply_function(node.function, series[node.source])
                case Product():
                    key = self._variable_count, self._order, self._order, self._order, PRODUCT
                    factors = series[node.left], series[node.right]
                    out = self._sum_pairs(key, *factors, range(self._ends[-1]))
                case Select():
                    keys = series[node.keys][0].reshape(node.size, node.group)
                    winners = keys.argmax(axis=1) + node.group * np.arange(node.size)
                    out = series[node.values][:, winners] + 0 * keys.sum(axis=1)  # keeps a NaN key
            series.append(out)
        return series[-1]

    def _create_zeros(self, size: int) -> Series:
        return np.full((self._ends[-1], size), self.context.zero, object)

    def _apply_linear(self, node: Linear, series: list[Series]) -> Series:
        out = self._create_zeros(node.size)
        for source, linear_map in node.terms:
            if isinstance(linear_map, Sparse):
                products = series[source][:, linear_map.columns] * linear_map.weights
                np.add.at(out.T, linear_map.rows, products.T)
            else:
                out += linear_map.apply(series[source])  # type: ignore[arg-type]
        if node.bias is not None:
            out[0] += node.bias
        return out

    def _apply_function(self, function: Function, u: Series) -> Series:
        system = build_system(function, self._variable_count, self._order, self._order, -1)
        seeds = np.array(list(map(self._build_seed(function), u[0])), object).T
        series = {step.out: self._create_zeros(u.shape[1]) for step in system.steps} | {ARGUMENT: u}
        for step in system.steps:
            series[step.out][0] = seeds[step.seed_row]
        for degree in range(1, self._order + 1):
            terms = range(self._ends[degree - 1], self._ends[degree])
            for step in system.steps:
                if step.table and degree <= step.degree:
                    sums = self._sum_pairs(step.table, series[step.left], series[step.right], terms)
                    series[step.out][terms] = sums * step.factor
        series[system.result][0] = seeds[0]
        return series[system.result]

    def _build_seed(self, function: Function) -> Callable[[object], list[object]]:
        """Return the record's `seed` on mpmath numbers. Outside its domain it gives NaN."""
        scalar, convert = function.seed, self.context.mpf
        assert isinstance(scalar, FunctionType)
        names = scalar.__globals__ | {"math": self._math}
        seed = FunctionType(scalar.__code__, names, closure=scalar.__closure__)
        a, b = map(convert, (*function.parameters, 0, 0)[:2])

        def compute_seeds(u: object) -> list[object]:
            try:
                return [convert(value) + 0 * convert(u) for value in seed(u, a, b)]
            except ArithmeticError, ValueError:
                return [self.context.nan] * (1 + len(function.system))

        return compute_seeds

    def _sum_pairs(self, key: TableKey, left: Series, right: Series, terms: range) -> Series:
        table = get_product_table(*key)
        rows = []
        for term in terms:
            pairs = slice(table.starts[term], table.starts[term + 1])
            products = left[table.left[pairs]] * right[table.right[pairs]]
            # A weight is a ratio of two exponents. Its rounding would not cancel, so undo it.
            ratios = [_recover_ratio(weight) for weight in table.weights[pairs].tolist()]
            weights = [self.context.mpf(r.numerator) / r.denominator for r in ratios]
            rows.append(np.array(weights, object).dot(products))
        return np.array(rows, object)


@cache
def _recover_ratio(weight: float) -> Fraction:
    return Fraction(weight).limit_denominator(MAX_ORDER)
