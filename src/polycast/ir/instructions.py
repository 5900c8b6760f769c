"""The instructions that select a piece and form its offsets, and the program that lists them.

They act on a fixed set of registers: the inputs x, the coordinates z (at first x), the index of the
piece, the offsets d and the outputs y. Arrays have the type in which the target stores them.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Indices
from polycast.polynomial.proof import FixedPointFormat
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import TermSet

type Numbers = NDArray[np.float64 | np.float32 | np.int32 | np.int64]
type Table = NDArray[np.number]


def narrow_integers(values: NDArray[np.integer]) -> Table:
    """Return `values`, flattened, in the smallest integer type that holds them."""
    smallest, largest = int(values.min(initial=0)), int(values.max(initial=0))
    types: list[type[np.integer]] = [np.uint8, np.int8, np.uint16, np.int16, np.int32]
    dtype = next(t for t in types if np.iinfo(t).min <= smallest and largest <= np.iinfo(t).max)
    narrowed: Table = values.astype(dtype).ravel()
    return narrowed


def number_nodes(children: Indices) -> Indices:
    """Convert the children of a `Tree` to those of `FindPiece`."""
    return np.where(children < 0, len(children) - 1 - children, children)


def find_used_inputs(terms: TermSet) -> Indices:
    """Return the inputs that occur in some term."""
    return np.unique(terms.get_parents()[1][1:])


def sum_exponents[T: np.number](terms: TermSet, values: NDArray[T]) -> NDArray[T]:
    """Return the (pieces, terms) sums Σ_i α_i · values[piece, i], where α is a term's exponents."""
    parents, inputs = terms.get_parents()
    sums = np.zeros((len(values), terms.count_terms()), values.dtype)
    for degree in range(1, terms.order + 1):
        rows = terms.get_degree_slice(degree)
        sums[:, rows] = sums[:, parents[rows]] + values[:, inputs[rows]]
    return sums


class Instruction:
    """One step of a program."""

    def build_tables(self) -> dict[str, Table]:
        """Return the constant data that C code reads, by name."""
        return {}

    def count_bytes(self) -> int:
        """Return the size of the constant data."""
        return sum(table.nbytes for table in self.build_tables().values())

    def count_operations(self) -> int:
        """Return the number of arithmetic operations and comparisons, in the worst case."""
        return 0


@dataclass(frozen=True, eq=False)
class CheckRegion(Instruction):
    """status = x is in none of the boxes. With `clamp`, z = x moved into the only box."""

    lowers: Numbers  # (boxes, inputs)
    uppers: Numbers
    clamp: bool = False

    def build_tables(self) -> dict[str, Table]:
        return {"lower": self.lowers.ravel(), "upper": self.uppers.ravel()}

    def count_operations(self) -> int:
        return 2 * self.lowers.size


@dataclass(frozen=True, eq=False)
class Rotate(Instruction):
    """z = matrix @ (z - origin), over the non-zero entries."""

    origin: Numbers  # (inputs,)
    matrix: Numbers  # (inputs, inputs)

    def build_tables(self) -> dict[str, Table]:
        return {"origin": self.origin[self.origin != 0], "rotation": self.matrix[self.matrix != 0]}

    def count_operations(self) -> int:
        return int(np.count_nonzero(self.origin) + 2 * np.count_nonzero(self.matrix))


@dataclass(frozen=True, eq=False)
class FindPiece(Instruction):
    """From node 0, go to children[node, z[axes[node]] >= thresholds[node]] until the node is a
    leaf. Piece k is node k + the number of splits."""

    axes: Indices  # (splits,)
    thresholds: Numbers
    children: Indices  # (splits, 2)

    @cached_property
    def depth(self) -> int:
        depth, level = 0, np.zeros(1, np.int64)
        while len(level):
            children = self.children[level]
            depth, level = depth + 1, children[children < len(self.axes)]
        return depth

    def build_tables(self) -> dict[str, Table]:
        return {
            "axis": narrow_integers(self.axes),
            "threshold": self.thresholds,
            "child": narrow_integers(self.children),
        }

    def count_operations(self) -> int:
        return 2 * self.depth


@dataclass(frozen=True, eq=False)
class BeginBlend(FindPiece):
    """Run the instructions up to `EndBlend` for each piece of non-zero weight. At a split, child 1
    takes the fraction clip(1/2 + (z[axis] - threshold) · gains[axis], 0, 1) of the weight."""

    gains: Numbers  # (inputs,)

    def build_tables(self) -> dict[str, Table]:
        return super().build_tables() | {"gain": self.gains}

    def count_operations(self) -> int:
        return 6 * self.depth


@dataclass(frozen=True, eq=False)
class EndBlend(Instruction):
    """y = the weighted sum of the pieces' y."""

    output_count: int

    def count_operations(self) -> int:
        return 2 * self.output_count


@dataclass(frozen=True, eq=False)
class FindCell(Instruction):
    """On a grid: z = z - origin, and piece = Σ strides · (z >> shifts). If `is_local`, z then
    keeps only the bits that were shifted out."""

    origin: Indices  # (inputs,), as are the others
    shifts: Indices
    counts: Indices  # of cells
    strides: Indices
    is_local: bool = True

    def list_cells(self) -> Indices:
        """Return the (cells, inputs) grid coordinates, in ascending order of their index."""
        cells = np.argwhere(np.ones(self.counts, np.bool_)[None])[:, 1:]
        return cells[np.argsort(cells @ self.strides)]

    def count_operations(self) -> int:
        index_count = (3 + self.is_local) * int((self.counts > 1).sum()) - 2
        return int(np.count_nonzero(self.origin)) + max(index_count, 0)


@dataclass(frozen=True, eq=False)
class ComputeOffsets(Instruction):
    """d = ((z - centers[piece]) - corrections[piece]) · scales[piece], for the listed `inputs`.
    For the others d = z. Each array is (pieces, len(inputs)), and each scale is a power of two."""

    inputs: Indices
    centers: Numbers
    corrections: Numbers | None = None
    scales: Numbers | None = None

    def build_tables(self) -> dict[str, Table]:
        arrays = {"center": self.centers, "correction": self.corrections, "scale": self.scales}
        return {name: values.ravel() for name, values in arrays.items() if values is not None}

    def count_operations(self) -> int:
        return len(self.inputs) * len(self.build_tables())


@dataclass(frozen=True, eq=False)
class ComputeIntegerOffsets(Instruction):
    """d = ((z - centers[piece]) << left_shifts[piece]) >> right_shifts, for the listed `inputs`.
    `centers` has a single row if the pieces share it."""

    inputs: Indices
    centers: Indices  # (pieces or 1, len(inputs))
    left_shifts: Indices | None  # (pieces, len(inputs))
    right_shifts: Indices  # (len(inputs),)

    def build_tables(self) -> dict[str, Table]:
        centers = self.centers if len(self.centers) > 1 else self.centers[self.centers != 0]
        tables = {"center": narrow_integers(centers)}
        if self.left_shifts is not None:
            tables["left_shift"] = narrow_integers(self.left_shifts)
        return tables

    def count_operations(self) -> int:
        count = self.centers.any(axis=0).sum() + np.count_nonzero(self.right_shifts)
        return int(count) + (0 if self.left_shifts is None else len(self.inputs))


@dataclass(frozen=True, eq=False)
class Clip(Instruction):
    """y = clip(y, lower, upper). A limit that is infinite, or the end of int32, is skipped."""

    lower: Numbers  # (outputs,)
    upper: Numbers

    def find_active_limits(self) -> NDArray[np.bool_]:
        """Return the (2, outputs) mask of the limits that can change y."""
        limits = np.stack([self.lower, self.upper]).astype(np.float64)
        return np.abs(limits) < (np.inf if self.lower.dtype.kind == "f" else 2**31 - 1)

    def build_tables(self) -> dict[str, Table]:
        return {"limit": np.stack([self.lower, self.upper])[self.find_active_limits()]}

    def count_operations(self) -> int:
        return int(self.find_active_limits().sum())


@dataclass(frozen=True, eq=False)
class Program:
    """The instructions that compute `source` in `precision`.

    `source` has the terms of the instructions. If `convert_inputs`, x stands for any real point
    of the region that converts to it. For int32, `fixed_point` holds the scales, and
    `source_pieces` is the piece of `source` that each piece or cell of the program computes.
    """

    source: Representation
    precision: str
    instructions: tuple[Instruction, ...]
    convert_inputs: bool
    fixed_point: FixedPointFormat | None = None
    source_pieces: Indices | None = None

    def find_instruction[T: Instruction](self, kind: type[T]) -> T | None:
        """Return the instruction of class `kind`. A program has at most one of each class."""
        return next((step for step in self.instructions if isinstance(step, kind)), None)

    def get_instruction[T: Instruction](self, kind: type[T]) -> T:
        """Return the instruction of class `kind`, which must be present."""
        instruction = self.find_instruction(kind)
        assert instruction is not None
        return instruction
