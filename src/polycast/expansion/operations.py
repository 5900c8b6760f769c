"""The operations of an expansion, which every device runs.

A buffer is zero until an operation writes it. `Add...` operations add to their `out`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from polycast.base.arrays import Floats, Indices
from polycast.expansion.strategies import Strategy
from polycast.expansion.systems import (
    System,
    TableKey,
    build_system,
    get_seed_row,
    get_slope_series,
)
from polycast.graph.functions import Function
from polycast.graph.maps import Dense, Map
from polycast.polynomial.products import PRODUCT, SQUARE
from polycast.polynomial.terms import count_terms


@dataclass(frozen=True, eq=False)
class Buffer:
    """For each centre and each of `size` elements, `copies` series of `terms` coefficients."""

    size: int
    terms: int
    degree: int = 0
    copies: int = 1


class Clear(NamedTuple):
    """Create `out` as zeros."""

    out: Buffer


class LoadInput(NamedTuple):
    """out = the caller's series. Input i is also the variable `input_terms[i]`, unless it is -1."""

    out: Buffer
    input_terms: Indices | None


class AddMap(NamedTuple):
    """out += linear_map(source)."""

    out: Buffer
    linear_map: Map
    source: Buffer


class AddInputSlopes(NamedTuple):
    """out += dense(the input's terms of degree 1), which are rows of the weights."""

    out: Buffer
    dense: Dense
    input_terms: Indices


class AddBias(NamedTuple):
    """Add `bias` to the constants of `out`."""

    out: Buffer
    bias: Floats


class ComputeSeeds(NamedTuple):
    """out = the function's value and its system's constants, at the constant of `argument`.

    The bits of `used_rows` mark the seeds that must be finite. An argument within `pole_radius`
    of 0 is reported, since a quotient may cancel there.
    """

    out: Buffer
    argument: Buffer
    function: Function
    node: int
    used_rows: int
    completeness: int
    pole_radius: float


class ApplyTangent(NamedTuple):
    """out = the function's tangent at `argument`, whose slope is `factor` times seed `row`."""

    out: Buffer
    argument: Buffer
    seeds: Buffer
    slope: Buffer | None
    row: int
    factor: float


class ApplyFunction(NamedTuple):
    """out = f(argument) and, if there is a buffer for it, slope = f'(argument).

    If `is_affine`, f(u0 + w·x) = Σ_k c_k (w·x / s)^k. Then `system` is in one variable, and gives
    the series c of f(u0 + s·t), where s = max |w| keeps both factors in range.
    """

    out: Buffer
    argument: Buffer
    seeds: Buffer
    slope: Buffer | None
    system: System
    is_affine: bool


class AddProduct(NamedTuple):
    """out += left · right, in the first `terms` terms. Every copy of `left` meets `right`."""

    out: Buffer
    left: Buffer
    right: Buffer
    terms: int
    table: TableKey


class SelectMaximum(NamedTuple):
    """out = the value with the largest key in each `group`; `winners` gets its index."""

    out: Buffer
    keys: Buffer
    values: Buffer
    winners: Buffer
    group: int
    node: int
    completeness: int
    reports_ties: bool


class StoreOutputs(NamedTuple):
    """Write the result: these series, and zeros in the higher terms."""

    source: Buffer


class SetIdentity(NamedTuple):
    """Copy i of `out` is 1 in element i: the multiplier of the output node."""

    out: Buffer


class AddSelected(NamedTuple):
    """Add each group's multiplier to the element of `out` that won the group."""

    out: Buffer
    multiplier: Buffer
    winners: Buffer
    group: int


class StoreGradient(NamedTuple):
    """Write the input's multipliers to the result, as the terms `input_terms`."""

    multiplier: Buffer
    input_terms: Indices


class SumShape(NamedTuple):
    """A matrix of sums over elements, whose entries are added to the result at the end.

    It has a column for each term of `column_degree`, and a row for each output and each term of
    `row_degrees`. `is_integral` says whether it belongs to ∫ column d(row) or to row · column.
    """

    column_degree: int
    row_degrees: range
    is_integral: bool


class AddSums(NamedTuple):
    """Add Σ_elements row · column to the matrix `shape`.

    The rows are terms of `multiplier`; for an integral, its constant times terms of `argument`.
    """

    shape: SumShape
    columns: Buffer
    multiplier: Buffer
    argument: Buffer | None


type Operation = (
    Clear | LoadInput | AddMap | AddInputSlopes | AddBias | ComputeSeeds | ApplyTangent
    | ApplyFunction | AddProduct | SelectMaximum | StoreOutputs | SetIdentity | AddSelected
    | StoreGradient | AddSums
)  # fmt: skip


@dataclass
class Schedule:
    """The operations that take (input_term_count, inputs) series to (terms, outputs) series."""

    strategy: Strategy
    variable_count: int
    input_term_count: int
    input_count: int
    output_count: int
    operations: list[Operation] = field(default_factory=list)

    @property
    def result_shape(self) -> tuple[int, int]:
        return self.count_terms(self.strategy.requested_order), self.output_count

    def count_terms(self, degree: int) -> int:
        return count_terms(self.variable_count, degree)

    def create_buffer(self, size: int, degree: int, copies: int = 1) -> Buffer:
        return Buffer(size, self.count_terms(degree), degree, copies)

    def add_product(self, out: Buffer, left: Buffer, right: Buffer) -> None:
        """Append out += left · right. Only `left` may have copies."""
        if left.copies == 1 and left.degree > right.degree:
            left, right = right, left  # tables build fastest with the low degree first
        order = min(out.degree, left.degree + right.degree)
        kind = SQUARE if left is right else PRODUCT
        table = self.variable_count, order, left.degree, right.degree, kind
        self.operations.append(AddProduct(out, left, right, self.count_terms(order), table))

    def apply_function(
        self,
        function: Function,
        out: Buffer,
        argument: Buffer,
        seeds: Buffer,
        slope: Buffer | None = None,
    ) -> None:
        """Append out = function(argument), and slope = function'(argument) if it is not None."""
        if (out.degree <= 1 or function.piecewise_degree) and not (slope and slope.degree):
            name, factor = get_slope_series(function)
            row = get_seed_row(function, name)
            self.operations.append(ApplyTangent(out, argument, seeds, slope, row, factor))
            return
        is_affine = argument.degree == 1 and out.degree > 1 and self.variable_count > 1
        system = build_system(
            function,
            1 if is_affine else self.variable_count,
            argument.degree,
            out.degree,
            slope.degree if slope else -1,
        )
        self.operations.append(ApplyFunction(out, argument, seeds, slope, system, is_affine))
