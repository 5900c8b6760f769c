"""A float64 program as straight-line operations on rows of numbers, one row per point.

Every array or symbolic target implements the few operators below, and nothing else.

add, subtract, multiply, minimum, maximum: elementwise; a width of 1 broadcasts.
greater, greater_equal: the same, giving 0.0 or 1.0.
matmul(value, matrix); columns(value, indices); concatenate(*values).
select_side: `greater_equal`, giving the integer 0 or 1.
rows(table, value): the row of a constant matrix at the integer that each point holds.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, Indices
from polycast.ir.instructions import (
    BeginBlend,
    CheckRegion,
    Clip,
    ComputeOffsets,
    FindPiece,
    Program,
    Rotate,
)
from polycast.ir.polynomial_instructions import Horner
from polycast.polynomial.term_set import TermSet

type Constant = Floats | Indices


class Operation(NamedTuple):
    """target = operator(*operands). Each operand names a constant, "x" or an earlier target."""

    target: str
    operator: str
    operands: tuple[str, ...]


class VectorCode:
    """The operations that compute `output` from "x". If the region is checked, `outside` is 1.0 at
    the points outside it, and else 0.0.

    A target that `can_index` has the last two operators, and gives NaN for a point that holds NaN.
    The others select a piece by weights of 0 and 1, at a cost that grows with the number of pieces.
    """

    def __init__(self, program: Program, can_index: bool, slack: float | None = 0.0) -> None:
        """`slack` widens each side of the region by slack · max(1, |side|). If it is None, the
        region is not checked."""
        self.constants: dict[str, Constant] = {}
        self.operations: list[Operation] = []
        self.widths = {"x": program.source.n_inputs}
        self.outside: str | None = None
        self._index: str | None = None
        self._weights: str | None = None
        z, blend = "x", program.find_instruction(BeginBlend)
        for step in program.instructions:
            match step:
                case CheckRegion() if slack is not None:
                    self.outside = self._check_region(step, slack)
                case Rotate():
                    z = self._emit("matmul", self._emit("subtract", z, step.origin), step.matrix.T)
                case FindPiece() if can_index and blend is None:
                    self._index = self._walk_tree(step, z)
                case FindPiece():
                    self._weights = self._weigh_pieces(step, z)
                case ComputeOffsets():
                    centers = np.zeros((len(step.centers), self.widths[z]))
                    centers[:, step.inputs] = step.centers
                case Horner() if blend is not None:
                    y = self._sum_pieces(step, z, centers)
                case Horner():
                    y = self._sum_terms(step, z, centers)
                case Clip():
                    is_active = step.find_active_limits()
                    y = self._limit("maximum", y, step.lower, np.flatnonzero(is_active[0]))
                    y = self._limit("minimum", y, step.upper, np.flatnonzero(is_active[1]))
        self.output = self._emit("add", y, self._emit_zero("x")) if can_index else y

    def run[V](
        self, operators: Mapping[str, Callable[..., V]], x: V, constants: Mapping[str, object]
    ) -> tuple[V, V | None]:
        """Return (output, outside), given a target's operators and its copy of `constants`."""
        values = {"x": x}
        for target, key, operands in self.operations:
            arguments = (values[name] if name in values else constants[name] for name in operands)
            values[target] = operators[key](*arguments)
        return values[self.output], None if self.outside is None else values[self.outside]

    def _emit(self, key: str, *operands: str | ArrayLike) -> str:
        names = [x if isinstance(x, str) else self._add_constant(x) for x in operands]
        widths = [self.widths[name] for name in names]
        target = f"v{len(self.operations)}"
        self.widths[target] = {
            "concatenate": sum(widths), "matmul": widths[-1], "columns": widths[-1],
        }.get(key, max(widths))  # fmt: skip
        self.operations.append(Operation(target, key, tuple(names)))
        return target

    def _add_constant(self, values: ArrayLike) -> str:
        name = f"C{len(self.constants)}"
        self.constants[name] = np.ascontiguousarray(values)
        self.widths[name] = self.constants[name].shape[-1]
        return name

    def _emit_zero(self, value: str) -> str:
        """0, or NaN if the point holds NaN."""
        return self._emit("matmul", value, np.zeros((self.widths[value], 1)))

    def _sum_columns(self, value: str) -> str:
        return self._emit("matmul", value, np.ones((self.widths[value], 1)))

    def _check_region(self, step: CheckRegion, slack: float) -> str:
        margins = slack * np.maximum(1, np.maximum(np.abs(step.lowers), np.abs(step.uppers)))
        count = None
        for i in range(self.widths["x"]) if len(margins) > 1 else [slice(None)]:
            x = "x" if isinstance(i, slice) else self._emit("columns", "x", [i])
            below = self._emit("greater", (step.lowers - margins)[:, i].ravel(), x)
            above = self._emit("greater", x, (step.uppers + margins)[:, i].ravel())
            violations = self._emit("add", below, above)
            count = violations if count is None else self._emit("add", count, violations)
        assert count is not None
        if len(margins) == 1:  # a column per input, and else one per box
            return self._emit("greater", self._sum_columns(count), 0.5)
        return self._emit("greater", 0.5, self._sum_columns(self._emit("greater", 0.5, count)))

    def _walk_tree(self, step: FindPiece, z: str) -> str:
        """Return the index of the piece. A leaf is its own child, so the walk has no branch."""
        split_count = len(step.axes)
        leaves = np.arange(split_count, 2 * split_count + 1)
        selectors = np.zeros((2 * split_count + 1, self.widths[z]))
        selectors[np.arange(split_count), step.axes] = 1
        columns = (
            np.r_[step.thresholds.astype(np.float64), 0 * leaves],
            np.r_[step.children[:, 0], leaves],
            np.r_[step.children[:, 1] - step.children[:, 0], 0 * leaves],
        )
        selector_table = self._add_constant(selectors)
        tables = [self._add_constant(column[:, None]) for column in columns]
        ones = self._add_constant(np.ones((self.widths[z], 1)))
        node = self._emit("select_side", self._emit_zero(z), 1.0)
        for _ in range(step.depth):
            threshold, left, jump = (self._emit("rows", table, node) for table in tables)
            selected = self._emit("multiply", z, self._emit("rows", selector_table, node))
            is_right = self._emit("select_side", self._emit("matmul", selected, ones), threshold)
            node = self._emit("add", left, self._emit("multiply", is_right, jump))
        return self._emit("subtract", node, split_count)

    def _weigh_pieces(self, step: FindPiece, z: str) -> str:
        """Return the weight of each piece: the product of the fractions on its path."""
        split_count, values = len(step.axes), self._emit("columns", z, step.axes)
        if isinstance(step, BeginBlend):
            offsets = self._emit("subtract", values, step.thresholds)
            right = self._emit("add", self._emit("multiply", offsets, step.gains[step.axes]), 0.5)
            right = self._emit("minimum", self._emit("maximum", right, 0.0), 1.0)
        else:
            right = self._emit("greater_equal", values, step.thresholds)
        fractions = self._emit("concatenate", self._emit("subtract", 1.0, right), right)
        splits, weights, leaves, parts = np.zeros(1, np.int64), None, [], []
        while len(splits):
            children = step.children[splits].T.ravel()
            level = self._emit("columns", fractions, np.r_[splits, splits + split_count])
            if weights is not None:
                level = self._emit("multiply", level, self._emit("concatenate", weights, weights))
            if (is_leaf := children >= split_count).any():
                leaves.append(children[is_leaf])
                parts.append(self._emit("columns", level, np.flatnonzero(is_leaf)))
            if len(splits := children[~is_leaf]):
                weights = self._emit("columns", level, np.flatnonzero(~is_leaf))
        joined = self._emit("concatenate", *parts)
        return self._emit("columns", joined, np.argsort(np.concatenate(leaves)))

    def _select_row(self, table: Floats) -> str | Floats:
        """Return the row of a (pieces, k) table for each point's piece."""
        if self._index is not None:
            return self._emit("rows", table, self._index)
        return table[0] if self._weights is None else self._emit("matmul", self._weights, table)

    def _emit_monomials(self, terms: TermSet, offsets: str, weights: str | None) -> str:
        """Return the terms of degree 1 and up. With `weights`, each offset and each term has a
        column per piece, and each term is multiplied by its piece's weight."""
        parents, inputs = terms.get_parents()
        count = 1 if weights is None else self.widths[weights]

        def select(value: str, indices: Indices) -> str:
            return self._emit("columns", value, (indices[:, None] * count + range(count)).ravel())

        levels: list[str] = []
        for degree in range(1, terms.order + 1):
            rows, previous = terms.get_degree_slice(degree), levels[-1] if levels else weights
            level = select(offsets, inputs[rows])
            if previous is not None:
                indices = parents[rows] - terms.get_degree_slice(degree - 1).start
                level = self._emit("multiply", select(previous, indices), level)
            levels.append(level)
        return self._emit("concatenate", *levels) if len(levels) > 1 else levels[0]

    def _sum_terms(self, step: Horner, z: str, centers: Floats) -> str:
        coefficients = step.coefficients.astype(np.float64, copy=False)
        if step.terms.order == 0:
            y = self._emit_zero(z)
        else:
            offsets = self._emit("subtract", z, self._select_row(centers)) if centers.any() else z
            monomials = self._emit_monomials(step.terms, offsets, None)
            if len(coefficients) == 1:
                y = self._emit("matmul", monomials, coefficients[0, 1:])
            else:
                tables = np.moveaxis(coefficients[:, 1:], 2, 0)
                products = (self._emit("multiply", monomials, self._select_row(t)) for t in tables)
                y = self._emit("concatenate", *map(self._sum_columns, products))
        return self._emit("add", y, self._select_row(coefficients[:, 0]))

    def _sum_pieces(self, step: Horner, z: str, centers: Floats) -> str:
        """Evaluate every piece, since any number of them may have a non-zero weight."""
        assert self._weights is not None
        piece_count, input_count = centers.shape
        values = self._weights
        if step.terms.order > 0:
            repeated = self._emit("columns", z, np.repeat(np.arange(input_count), piece_count))
            offsets = self._emit("subtract", repeated, centers.T.ravel())
            monomials = self._emit_monomials(step.terms, offsets, self._weights)
            values = self._emit("concatenate", values, monomials)
        coefficients = step.coefficients.swapaxes(0, 1)
        return self._emit("matmul", values, coefficients.reshape(-1, coefficients.shape[2]))

    def _limit(self, key: str, y: str, limits: ArrayLike, outputs: Indices) -> str:
        """Apply the limits of `outputs` only: an infinite constant has no enclosure."""
        count, finite_limits = self.widths[y], np.take(limits, outputs)
        if len(outputs) in (0, count):
            return self._emit(key, y, finite_limits) if len(outputs) else y
        limited = self._emit(key, self._emit("columns", y, outputs), finite_limits)
        indices = np.arange(count)
        indices[outputs] = count + np.arange(len(outputs))
        return self._emit("columns", self._emit("concatenate", y, limited), indices)


# For NumPy arrays, and for the symbolic arrays that follow NumPy's interface.
NUMPY_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "greater": lambda a, b: 1.0 * (a > b),
    "greater_equal": lambda a, b: 1.0 * (a >= b),
    "matmul": operator.matmul,
    "columns": lambda value, indices: value[..., indices],
    "concatenate": lambda *values: np.concatenate(values, axis=-1),
    "select_side": lambda a, b: 1 * (a >= b),
    "rows": lambda table, index: table[index[..., 0]],
}
