"""Where a schedule's buffers lie in device memory, and its tables in the kernels' form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.expansion import operations as ops
from polycast.expansion.backward import map_sums_to_terms
from polycast.expansion.cuda.kernels import PAIR_SHIFT, STEP_LENGTH
from polycast.expansion.operations import Buffer, Schedule, SumShape
from polycast.expansion.systems import ARGUMENT, TableKey
from polycast.polynomial.products import INTEGRAL, get_product_table
from polycast.polynomial.terms import count_terms, get_factors

ALIGNMENT = 16  # floats


class Rows(NamedTuple):
    """A sparse table: row r has the entries from starts[r] to starts[r + 1]."""

    starts: Indices
    offsets: Indices
    weights: Floats


class Layout:
    """The offset of every buffer, in floats per centre, with memory reused after its last use."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        term_count, output_count = schedule.result_shape
        self.result, self.flags = Buffer(output_count, term_count), Buffer(2, 1)
        self.matrices: dict[SumShape, tuple[int, Indices, Floats]] = {}  # start, terms, weights
        sum_count = 0
        for op in schedule.operations:
            if isinstance(op, ops.AddSums) and op.shape not in self.matrices:
                terms, weights = map_sums_to_terms(op.shape, schedule.variable_count)
                self.matrices[op.shape] = sum_count, terms, weights
                sum_count += -(-terms.size * output_count // ALIGNMENT) * ALIGNMENT
        self.sums = Buffer(sum_count, 1)
        self.series = {
            index: self._name_series(op)
            for index, op in enumerate(schedule.operations)
            if isinstance(op, ops.ApplyFunction)
        }
        uses = [
            [*(b for b in op if isinstance(b, Buffer)), *self.series.get(index, {}).values()]
            for index, op in enumerate(schedule.operations)
        ]
        permanent = [self.result, self.flags, self.sums]
        self.offsets, self.size = _allocate_buffers([permanent, *uses, permanent])

    def locate_buffers(self, *buffers: Buffer | None) -> list[int]:
        """Return the offset and the stride of each buffer, or two zeros for None."""
        return [x for b in buffers for x in ((self.offsets[b], count_floats(b)) if b else (0, 0))]

    def encode_system(self, index: int, op: ops.ApplyFunction) -> tuple[Indices, Floats]:
        """Return the tables of `solve_system` for operation `index`."""
        series, system, size = self.series[index], op.system, op.out.size
        variable_count = 1 if op.is_affine else self.schedule.variable_count
        ends = [count_terms(variable_count, degree) for degree in range(system.degree + 1)]
        header = [system.degree, len(system.steps), *self.locate_buffers(op.seeds)]
        tables, start = [], len(header) + STEP_LENGTH * len(system.steps) + len(ends)
        for step in system.steps:
            header += self.locate_buffers(series[step.out], series[step.left], series[step.right])
            header += [step.seed_row, step.degree, start]
            if step.table:
                tables.append(_build_pairs(step.table, size, size, step.factor))
                start += len(tables[-1].starts) + len(tables[-1].offsets)
        return join_tables([*header, *ends], tables)

    def encode_product(self, op: ops.AddProduct, accumulates: bool) -> tuple[Indices, Floats]:
        """Return the tables of `multiply_series`."""
        out, left, right, term_count, key = op
        header = [*self.locate_buffers(out, left, right), out.copies, term_count, accumulates]
        return join_tables(header, [_build_pairs(key, out.copies * out.size, out.size, 1.0)])

    def encode_affine(self, index: int, op: ops.ApplyFunction) -> tuple[Indices, Floats]:
        """Return the tables of `expand_affine` for operation `index`."""
        series, system, count = self.series[index], op.system, self.schedule.variable_count
        table = get_product_table(count, system.degree, 1, system.degree, INTEGRAL)
        multinomials, offsets, weights = np.ones(op.out.terms), [], []
        degrees = np.zeros(op.out.terms, np.int64)
        for degree in range(1, system.degree + 1):
            terms = np.arange(count_terms(count, degree - 1), count_terms(count, degree))
            ratios = degree * table.weights[terms - 1]  # the table has one pair for each term
            multinomials[terms] = multinomials[table.right[terms - 1]] * ratios
            degrees[terms] = degree
            offsets.append(get_factors(count, degree).ravel().astype(np.int64) * op.out.size)
            weights.append(np.repeat(multinomials[terms], degree))
        rows = Rows(
            np.append(0, degrees.cumsum()), np.concatenate(offsets), np.concatenate(weights)
        )
        inputs = series[system.result], series.get("line slope"), series["direction"]
        return join_tables([*self.locate_buffers(op.out, op.slope, *inputs), op.out.terms], [rows])

    def encode_sums(self) -> tuple[Indices, Floats]:
        """Return the tables of `add_sums`."""
        outputs, entries = np.arange(self.result.size), []
        for start, terms, weights in self.matrices.values():
            row, column = (x[:, None] for x in np.nonzero(weights))
            offsets = start + (row * len(outputs) + outputs) * terms.shape[1] + column
            targets = terms[row, column] * len(outputs) + outputs
            entries.append(
                (targets.ravel(), offsets.ravel(), weights[row, column].repeat(len(outputs)))
            )
        targets, offsets, weights = map(np.concatenate, zip(*entries, strict=True))
        by_target = np.argsort(targets, kind="stable")
        starts = np.searchsorted(targets[by_target], np.arange(count_floats(self.result) + 1))
        rows = Rows(starts, offsets[by_target], weights[by_target])
        return join_tables(self.locate_buffers(self.result, self.sums), [rows])

    def _name_series(self, op: ops.ApplyFunction) -> dict[str, Buffer]:
        """Return a buffer for each series of a function's system."""
        size, system = op.out.size, op.system
        if op.is_affine:
            series = {step.out: Buffer(size, step.degree + 1) for step in system.steps}
            series |= {ARGUMENT: Buffer(size, 2), "direction": Buffer(size, op.argument.terms - 1)}
            return series | ({"line slope": Buffer(size, system.degree + 1)} if op.slope else {})
        series = {step.out: self.schedule.create_buffer(size, step.degree) for step in system.steps}
        if op.slope and system.slope_factor == 1:
            series[system.slope] = op.slope  # solved in place, so it needs no copy
        return series | {ARGUMENT: op.argument, system.result: op.out}


def count_floats(buffer: Buffer) -> int:
    return buffer.terms * buffer.copies * buffer.size


def join_tables(header: Sequence[int], tables: Sequence[Rows]) -> tuple[Indices, Floats]:
    """Return a kernel's `indices` and `weights`: the header, then each table's rows."""
    indices, weights = [np.array(header, np.int64)], [np.zeros(len(header))]
    for table in tables:
        first_entry = sum(map(len, indices)) + len(table.starts)
        indices += [table.starts + first_entry, table.offsets]
        weights += [np.zeros(len(table.starts)), table.weights]
    return np.concatenate(indices), np.concatenate(weights)


def _build_pairs(key: TableKey, left_stride: int, right_stride: int, factor: float) -> Rows:
    table = get_product_table(*key)
    left, right = table.left.astype(np.int64), table.right.astype(np.int64)
    pairs = left * left_stride | right * right_stride << PAIR_SHIFT
    return Rows(table.starts, pairs, table.weights * factor)


def _allocate_buffers(uses: list[list[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """From the buffers of each operation, return first-fit offsets and the total size."""
    last_uses = {buffer: index for index, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    live: dict[Buffer, tuple[int, int]] = {}
    total = 0
    for index, buffers in enumerate(uses):
        for buffer in buffers:
            if buffer in offsets:
                continue
            offset, size = 0, -(-count_floats(buffer) // ALIGNMENT) * ALIGNMENT
            for start, stop in sorted(live.values()):
                if start - offset >= size:
                    break
                offset = stop
            offsets[buffer], live[buffer] = offset, (offset, offset + size)
            total = max(total, offset + size)
        for buffer in buffers:
            if last_uses[buffer] == index:
                live.pop(buffer, None)
    return offsets, total
