"""From a schedule's operations to the CPU interpreter's instructions."""

import math

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.expansion import operations as ops
from polycast.expansion.assembler import Assembler, Program
from polycast.expansion.cost import count_blocks
from polycast.expansion.element_sums import ElementSums
from polycast.expansion.kernels import program as code
from polycast.expansion.kernels.seeds import compile_seed
from polycast.expansion.operations import Buffer, Schedule
from polycast.expansion.systems import ARGUMENT, System
from polycast.graph.maps import Dense, Diagonal, Sparse
from polycast.native.simd import LANES
from polycast.polynomial.products import INTEGRAL

# Dense maps laid out for the kernels, by the identity of their weights. A graph's plans share it.
type PackedWeights = dict[tuple[object, ...], tuple[Indices, Floats]]


def lower_schedule(
    schedule: Schedule, part_count: int, packed: PackedWeights, side_offsets: list[int]
) -> Program:
    """Return the schedule's program. Node i keeps the sides of its kinks from `side_offsets[i]`."""
    lowering = _Lowering(schedule, part_count, packed, side_offsets)
    for operation in schedule.operations:
        lowering.emit_operation(operation)
    lowering.sums.emit_totals()
    lowering.emit(code.CHECK, 1, fields={"stop": math.prod(schedule.result_shape)})
    return lowering.build_program(side_offsets[-1])


class _Lowering(Assembler):
    def __init__(
        self, schedule: Schedule, part_count: int, packed: PackedWeights, side_offsets: list[int]
    ) -> None:
        super().__init__(schedule, part_count)
        self.sums = ElementSums(self)
        self._packed, self._side_offsets = packed, side_offsets
        self._system_fields: dict[tuple[System, bool, bool], code.Fields] = {}

    def emit_operation(self, op: ops.Operation) -> None:
        fields: code.Fields
        match op:
            case ops.Clear(out):
                self.clear_if_new(out)
            case ops.LoadInput(out, input_terms):
                self.clear_if_new(out)
                count = self.schedule.input_term_count
                fields = {"stop": min(count, out.terms), "first": count}
                self.emit(code.LOAD, out.size, (out,), fields)
                if input_terms is not None:
                    self.emit(code.UNIT, out.size, (out,), {"data": self.retain_array(input_terms)})
            case ops.AddMap():
                self._emit_map(op)
            case ops.AddInputSlopes(out, dense, input_terms):
                table = 0, self.retain_array(input_terms), 0, 0
                fields = {"data": self._retain_panels(dense), "table": table}
                self.emit(code.SLOPES, out.size, (out,), fields)
            case ops.AddBias(out, bias):
                self.emit(code.BIAS, out.size, (out,), {"data": self.retain_padded(bias)})
            case ops.ComputeSeeds():
                self._emit_seeds(op)
            case ops.ApplyTangent(out, argument, seeds, slope, row, factor):
                fields = {"slope": row, "factor": factor}
                self.emit(code.TANGENT, out.size, (out, argument, seeds, slope), fields)
            case ops.ApplyFunction(out, argument, seeds, slope, system, is_affine):
                key = system, is_affine, slope is not None
                if key not in self._system_fields:
                    self._system_fields[key] = self._encode_system(*key)
                fields = self._system_fields[key]
                self.emit(code.FUNCTION, out.size, (out, argument, seeds, slope), fields)
            case ops.AddProduct(out, left, right, terms, table_key):
                fields = {"table": self.retain_table(table_key), "stop": terms}
                fields |= self._prepare_output(out, is_filled=terms == out.terms)
                self.emit(code.PRODUCT, out.size, (out, left, right), fields)
            case ops.SelectMaximum(out, keys, values, winners):
                self.clear_if_new(out)
                fields = {"group": op.group, "first": op.reports_ties} | self._describe_node(op)
                self.emit(code.SELECT, out.size, (out, keys, values, winners), fields)
            case ops.StoreOutputs(source):
                fields = {"stop": self.schedule.result_shape[0]}
                self.emit(code.STORE, source.size, (None, source), fields)
            case ops.SetIdentity(out):
                self.clear_if_new(self.sums.buffer)
                self.clear_if_new(out)
                fields = {"data": self.retain_array(np.arange(out.size))}
                self.emit(code.UNIT, out.size, (out,), fields)
            case ops.AddSelected(out, multiplier, winners, group):
                self.clear_if_new(out)
                fields = {"group": group, "copies": out.copies}
                self.emit(code.UNSELECT, out.size, (out, multiplier, winners), fields)
            case ops.StoreGradient(multiplier, input_terms):
                terms, outputs = self.schedule.result_shape
                fields = {"copies": outputs, "stop": terms, "data": self.retain_array(input_terms)}
                self.emit(code.GRADIENT, multiplier.size, (None, multiplier), fields)
            case ops.AddSums():
                self.sums.emit_contraction(op)

    def _prepare_output(self, out: Buffer, is_filled: bool) -> code.Fields:
        """Clear a new `out`, unless the next instruction fills it. Return that one's fields."""
        if not is_filled:
            self.clear_if_new(out)
        return {"add": self.is_written(out), "copies": out.copies}

    def _describe_node(self, op: ops.ComputeSeeds | ops.SelectMaximum) -> code.Fields:
        offset = self._side_offsets[op.node]
        return {"node": op.node, "completeness": op.completeness, "side_offset": offset}

    def _emit_map(self, op: ops.AddMap) -> None:
        out, linear_map, source = op
        is_filled = source.terms == out.terms and not isinstance(linear_map, Sparse)
        fields = self._prepare_output(out, is_filled)
        match linear_map:
            case Diagonal():
                fields["data"] = self.retain_padded(linear_map.weights)
                self.emit(code.DIAGONAL, out.size, (out, source), fields)
            case Dense():
                fields["data"] = self._retain_panels(linear_map)
                self.emit(code.DENSE, out.size, (out, source), fields)
            case Sparse():
                by_row = np.argsort(linear_map.rows, kind="stable")
                rows = linear_map.rows[by_row]
                blocks = range(rows[0] // LANES, rows[-1] // LANES + 1)
                starts = np.searchsorted(rows, np.arange(blocks.start, blocks.stop + 1) * LANES)
                columns, weights = linear_map.columns[by_row], linear_map.weights[by_row]
                table = tuple(map(self.retain_array, (starts, rows % LANES, columns, weights)))
                fields |= {"table": table, "first": blocks.start}
                self.emit(code.SPARSE, out.size, (out, source), fields, blocks)

    def _retain_panels(self, dense: Dense) -> int:
        key = dense.weights.ctypes.data, dense.weights.shape, dense.weights.strides, dense.repeat
        if key not in self._packed:
            self._packed[key] = _pack_weights(dense)
        entries, panels = self._packed[key]
        self.retain_array(panels)
        return self.retain_array(entries)

    def _emit_seeds(self, op: ops.ComputeSeeds) -> None:
        parameters = *op.function.parameters, 0.0, 0.0
        kinks = *op.function.kinks, math.nan, math.nan
        fields = self._describe_node(op) | {
            "data": compile_seed(op.function.name).address,
            "first": op.used_rows,
            "stop": self.schedule.count_terms(min(1, op.argument.degree)),
            "parameter": parameters[0],
            "second_parameter": parameters[1],
            "kink": kinks[0],
            "second_kink": kinks[1],
            "pole_radius": op.pole_radius,
        }
        self.emit(code.SEED, op.out.size, (op.out, op.argument), fields)

    def _encode_system(self, system: System, is_affine: bool, has_slope: bool) -> code.Fields:
        """Append the system's steps. Return the fields of the instruction that runs them."""
        locations, scratch_size = {ARGUMENT: code.ARGUMENT, system.result: code.RESULT}, 0
        if has_slope and not is_affine and system.slope_factor == 1:
            locations.setdefault(system.slope, code.SLOPE)  # solved in place, so it needs no copy
        for step in system.steps:
            if step.out not in locations:
                locations[step.out] = scratch_size
                scratch_size += LANES * (step.degree + 1 if is_affine else self.ends[step.degree])
        first, degree = len(self.steps), system.degree
        for step in system.steps:
            series = locations[step.out], locations[step.left], locations[step.right]
            table = self.retain_table(step.table)
            self.steps.append((*series, step.seed_row, step.degree, step.factor, table))
        fields: code.Fields = {"first": first, "stop": len(self.steps), "degree": degree}
        fields["slope"] = locations[system.slope] if has_slope else code.RESULT
        fields["factor"] = system.slope_factor
        if is_affine:
            table = self.retain_table((self.schedule.variable_count, degree, 1, degree, INTEGRAL))
            fields |= {"data": scratch_size, "table": table}
            scratch_size += LANES * (degree + 3 + self.ends[degree - 1])
        self.reserve_scratch(scratch_size)
        return fields


def _pack_weights(dense: Dense) -> tuple[Indices, Floats]:
    """Return (first source element, stop, panel address) for each block of outputs, and the panels.

    A block may straddle several slices. The pattern repeats, so blocks share panels.
    """
    input_count, output_count = dense.weights.shape
    starts = np.arange(count_blocks(output_count * dense.repeat)) * LANES
    first = starts // output_count
    stop = np.minimum((starts + LANES - 1) // output_count + 1, dense.repeat)
    period = min(len(starts), output_count // math.gcd(output_count, LANES))
    height = int((stop - first).max()) * input_count
    storage = np.zeros(period * height * LANES + 8)
    aligned = storage[-storage.ctypes.data % 64 // 8 :]  # starts on a cache line
    panels = aligned[: period * height * LANES].reshape(period, height, LANES)
    for block, panel in enumerate(panels):
        for index in range(stop[block] - first[block]):
            shift = (first[block] + index) * output_count - starts[block]  # its first output's lane
            part = dense.weights[:, max(0, -shift) : LANES - shift]
            rows, lane = slice(index * input_count, (index + 1) * input_count), max(0, shift)
            panel[rows, lane : lane + part.shape[1]] = part
    addresses = panels.ctypes.data + np.arange(len(starts)) % period * panels.strides[0]
    return np.column_stack([first * input_count, stop * input_count, addresses]), panels
