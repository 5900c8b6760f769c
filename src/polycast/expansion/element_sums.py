"""The CPU's layout of the backward pass's matrices of sums, and their instructions.

A matrix is stored a panel of 16 columns at a time, without the rows that have no weight in that
panel. At the end each entry is added to the coefficient of its row's term times its column's.
"""

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.expansion.assembler import Assembler
from polycast.expansion.backward import map_sums_to_terms
from polycast.expansion.cost import count_blocks
from polycast.expansion.kernels import program as code
from polycast.expansion.operations import AddSums, Buffer, SumShape
from polycast.native.simd import LANES


class ElementSums:
    """The matrices that the `AddSums` of a schedule use, in one buffer with a block per part."""

    def __init__(self, assembler: Assembler) -> None:
        self._assembler, self._outputs = assembler, assembler.schedule.output_count
        self._row_count = 0
        self._entries: list[tuple[Indices, Indices, Floats]] = []  # buffer offsets, terms, weights
        shapes = (op.shape for op in assembler.schedule.operations if isinstance(op, AddSums))
        self._fields = {shape: self._lay_out_matrix(shape) for shape in dict.fromkeys(shapes)}
        self.buffer = Buffer(assembler.part_count * LANES, self._row_count)

    def emit_contraction(self, op: AddSums) -> None:
        operands = self.buffer, op.columns, op.multiplier, op.argument
        self._assembler.emit(code.CONTRACT, op.columns.size, operands, self._fields[op.shape])

    def emit_totals(self) -> None:
        """Add the sums to the result."""
        if not self._entries:
            return
        assembler = self._assembler
        size = assembler.ends[assembler.schedule.strategy.order] * self._outputs
        offsets, terms, weights = map(np.concatenate, zip(*self._entries, strict=True))
        arrays = offsets.astype(np.int32), (terms * self._outputs).astype(np.int32), weights
        table = 0, *map(assembler.retain_array, arrays)
        totals = Buffer(self.buffer.size, count_blocks(size))
        if assembler.part_count > 1:
            assembler.emit(code.ADD_PARTS, totals.size, (self.buffer, self.buffer))
        assembler.clear_if_new(totals)
        fields: code.Fields = {"table": table, "stop": len(offsets), "copies": self._outputs}
        assembler.emit(code.SCATTER, totals.size, (totals, self.buffer), fields)
        assembler.emit(code.MERGE, 1, (None, totals), {"stop": size})

    def _lay_out_matrix(self, shape: SumShape) -> code.Fields:
        assembler, outputs = self._assembler, self._outputs
        terms, weights = map_sums_to_terms(shape, assembler.schedule.variable_count)
        first_rows = (weights[:, ::LANES] > 0).argmax(axis=0) * outputs
        heights = len(terms) * outputs - first_rows
        panel_offsets = (self._row_count + np.cumsum(heights) - heights) * LANES
        self._row_count += int(heights.sum())

        row, column = np.nonzero(weights)
        panel, lane = np.divmod(column, LANES)
        offsets = panel_offsets[panel] + (row * outputs - first_rows[panel]) * LANES + lane
        by_offset = np.argsort(offsets)
        row, column = row[by_offset], column[by_offset]
        self._entries.append((offsets[by_offset], terms[row, column], weights[row, column]))
        assembler.reserve_scratch(LANES * (LANES + len(terms) * outputs))
        starts = [0, *assembler.ends]  # the first term of each degree
        return {
            "data": assembler.retain_array(np.column_stack([first_rows, panel_offsets])),
            "copies": outputs,
            "panels": len(panel_offsets),
            "panel_term": starts[shape.column_degree],
            "first": starts[shape.row_degrees.start],
            "stop": starts[shape.row_degrees.stop],
        }
