"""The instructions that compute the outputs y from the offsets d."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Indices
from polycast.ir.instructions import FindCell, Instruction, Numbers, Table, narrow_integers
from polycast.polynomial.term_set import TermSet

type Mask = NDArray[np.bool_]
type Layout = Literal["unrolled", "looped", "tabulated"]

SIMD_WIDTH = 4
MAX_PADDED_OUTPUTS = 64


def list_corners(dimension: int) -> Indices:
    """Return the (2^dimension, dimension) corners of the unit cube, the first axis fastest."""
    return np.arange(2**dimension)[:, None] >> np.arange(dimension) & 1


def index_corners(grid: FindCell, inputs: Indices) -> Indices:
    """Return the (cells, corners) indices of the nodes of each cell, along `inputs`."""
    first_nodes = grid.list_cells() @ grid.strides
    return first_nodes[:, None] + list_corners(len(inputs)) @ grid.strides[inputs]


@dataclass(frozen=True, eq=False)
class Horner(Instruction):
    """y = h[0], where h[t] = coefficients[piece, t] + Σ d[input of u] · h[u] over the children u of
    term t. The terms are visited in post-order, with one running sum per degree.

    `layout` says how C code stores and visits them, which does not change the arithmetic.
    unrolled: each output has its own statements, and stores the terms that some piece uses.
    looped: the outputs share the statements, and store all terms.
    tabulated: each piece and output has its own list of terms, which a loop interprets.
    """

    terms: TermSet
    coefficients: Numbers  # (pieces, terms, outputs)
    layout: Layout

    @cached_property
    def post_order(self) -> Indices:
        """The terms, each after its children. Sorting by factors gives the reverse order."""
        factors = self.terms.list_factors()
        return np.lexsort((np.zeros(len(factors)), *factors.T[::-1]))[::-1]

    @cached_property
    def degrees(self) -> Indices:
        degree_ends = [self.terms.count_terms(degree) for degree in range(self.terms.order + 1)]
        return np.searchsorted(degree_ends, np.arange(degree_ends[-1]), side="right")

    @cached_property
    def stored(self) -> Mask:
        """(terms, outputs): the coefficients that the unrolled or looped layout holds."""
        stored: Mask = self.coefficients.any(axis=0) | (self.layout == "looped")
        stored[0] |= ~stored.any(axis=0)
        return stored

    @cached_property
    def visited(self) -> Mask:
        """(terms, outputs): the terms that the unrolled or looped layout computes."""
        return self.terms.add_ancestors(self.stored)

    @property
    def padding(self) -> int:
        """Unused iterations that let a compiler vectorise the loop over outputs."""
        output_count = self.coefficients.shape[2]
        is_padded = self.layout == "looped" and 2 < output_count < MAX_PADDED_OUTPUTS
        return -output_count % SIMD_WIDTH if is_padded else 0

    @property
    def degree_bits(self) -> int:
        """A step of the tabulated layout is (input << degree_bits) | degree."""
        return self.terms.order.bit_length()

    def build_tables(self) -> dict[str, Table]:
        values = self.coefficients[:, self.post_order]
        if self.layout == "looped":
            return {"coefficient": np.r_[values.ravel(), np.zeros(self.padding, values.dtype)]}
        values = values.swapaxes(1, 2)
        if self.layout == "unrolled":
            return {"coefficient": values[:, self.stored[self.post_order].T].ravel()}
        steps = (self.terms.get_parents()[1] << self.degree_bits) | self.degrees
        return {
            "coefficient": values[self._listed],
            "step": narrow_integers(steps[self.post_order][np.nonzero(self._listed)[2]]),
            "start": narrow_integers(np.r_[0, np.cumsum(self._listed.sum(axis=2))]),
        }

    def count_operations(self) -> int:
        output_count: int = self.coefficients.shape[2]
        if self.layout == "tabulated":
            return 3 * int(self._listed.sum(axis=(1, 2)).max()) - 2 * output_count
        return int(self.visited.sum() + self.stored.sum()) - 2 * output_count

    @cached_property
    def _listed(self) -> Mask:
        """(pieces, outputs, terms in post-order): the lists of the tabulated layout."""
        closure = self.terms.add_ancestors(self.coefficients.swapaxes(0, 1) != 0)
        closure[0] = True
        return np.moveaxis(closure[self.post_order], 0, 2)


@dataclass(frozen=True, eq=False)
class IntegerHorner(Horner):
    """`Horner` in int32, unrolled. Term t starts from coefficients[piece, t] << left_shifts[t].

    Child u adds d · (h[u] >> right_shifts[u]), or (d · h[u]) >> right_shifts[u] with a 64-bit
    product if `wide`. Last, y = h[0] >> right_shifts[0].
    """

    left_shifts: Indices  # (terms, outputs)
    right_shifts: Indices
    wide: bool

    def build_tables(self) -> dict[str, Table]:
        values = super().build_tables()["coefficient"]
        return {"coefficient": narrow_integers(values.astype(np.int64))}

    def count_operations(self) -> int:
        shifts = self.left_shifts[self.stored], self.right_shifts[self.visited]
        return super().count_operations() + int(sum(map(np.count_nonzero, shifts)))


@dataclass(frozen=True, eq=False)
class Interpolate(Instruction):
    """Multilinear interpolation between the nodes of a grid, whose cell starts at node `piece`.

    Along each of `inputs` in turn, a and b become a + (((b - a) · d) >> fraction_bits), with a
    64-bit product if `wide`. Last, y = (value + biases) >> right_shifts.
    """

    nodes: Indices  # (nodes, outputs)
    inputs: Indices
    strides: Indices  # (len(inputs),)
    fraction_bits: Indices
    biases: Indices  # (outputs,)
    right_shifts: Indices
    wide: bool

    def build_tables(self) -> dict[str, Table]:
        return {"node": narrow_integers(self.nodes)}

    def count_operations(self) -> int:
        final_count = np.count_nonzero(self.biases) + np.count_nonzero(self.right_shifts)
        return 4 * ((1 << len(self.inputs)) - 1) * len(self.biases) + int(final_count)
