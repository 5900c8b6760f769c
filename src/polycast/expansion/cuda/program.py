"""Running a schedule's operations on a device, for one batch of centres."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from polycast.base.arrays import Floats, Indices
from polycast.expansion import operations as ops
from polycast.expansion.cuda import kernels
from polycast.expansion.cuda.device import Device
from polycast.expansion.cuda.layout import Layout, count_floats
from polycast.expansion.flags import PARTLY_KNOWN
from polycast.expansion.operations import Buffer, Schedule
from polycast.expansion.systems import ARGUMENT
from polycast.graph.maps import Dense, Diagonal, Sparse

MAX_BLOCK_HEIGHT = 32  # threads that share the terms of one element


class DeviceProgram:
    """A schedule, with the weights and tables that have been copied to a device for it."""

    def __init__(self, schedule: Schedule, device: Device) -> None:
        self.schedule, self.device, self.layout = schedule, device, Layout(schedule)
        self._tensors: dict[tuple[object, ...], Tensor] = {}
        self._tables: dict[tuple[object, ...], tuple[object, ...]] = {}
        temporary = max(map(_count_temporary_floats, schedule.operations))
        self.bytes_per_center = 8 * (self.layout.size + temporary)

    def run(self, centers: Tensor, perturbs: bool = False) -> tuple[Tensor, Tensor]:
        """Return (centres, terms, outputs) coefficients, and two flags for each centre.

        The flags say whether it is on a kink or singular, and whether it is near a pole. Both
        tensors are views of the batch's working memory.
        """
        batch = _Batch(self, centers, perturbs)
        for index, operation in enumerate(self.schedule.operations):
            batch.run_operation(index, operation)
        return batch.finish()

    def get_tensor(self, array: NDArray[np.generic]) -> Tensor:
        """Return a copy on the device of one of the schedule's arrays."""
        key = array.ctypes.data, array.shape, array.strides, array.dtype
        if key not in self._tensors:
            self._tensors[key] = self.device.upload_array(array)
        return self._tensors[key]

    def get_tables(
        self, key: tuple[object, ...], encode: Callable[[], tuple[Indices, Floats]]
    ) -> tuple[object, ...]:
        """Return a kernel's two tables on the device, which `encode` builds on first use."""
        if key not in self._tables:
            tensors = map(self.device.upload_array, encode())
            self._tables[key] = tuple(map(self.device.wrap_tensor, tensors))
        return self._tables[key]


def _count_temporary_floats(op: ops.Operation) -> int:
    """Return an upper bound on what PyTorch allocates per centre for one operation."""
    match op:
        case ops.AddMap(_, Sparse(rows=rows), source):
            return 2 * len(rows) * source.terms * source.copies
        case ops.AddSums(_, _, multiplier, argument) if argument:
            return count_floats(argument) * multiplier.copies
        case ops.AddMap(out) | ops.SelectMaximum(_, out) | ops.AddSelected(out):
            return 2 * count_floats(out)
    return 0


class _Batch:
    """The working memory of one batch of centres."""

    def __init__(self, program: DeviceProgram, centers: Tensor, perturbs: bool) -> None:
        self.program, self.layout = program, program.layout
        self.centers, self.count, self.perturbs = centers, len(centers), perturbs
        self.memory = centers.new_empty(self.count * self.layout.size)
        self.kernel_memory = program.device.wrap_tensor(self.memory)
        self.written: set[Buffer | ops.SumShape] = set()
        self.flags = self.prepare_output(self.layout.flags)[:, 0, 0]

    def get_view(self, buffer: Buffer) -> Tensor:
        """Return a buffer as (centres, terms, copies, elements)."""
        shape = self.count, buffer.terms, buffer.copies, buffer.size
        strides = count_floats(buffer), buffer.copies * buffer.size, buffer.size, 1
        return self.memory.as_strided(shape, strides, self.count * self.layout.offsets[buffer])

    def prepare_output(self, buffer: Buffer, is_filled: bool = False) -> Tensor:
        """Return a buffer for writing. A new one is cleared, unless it is about to be filled."""
        view = self.get_view(buffer)
        if buffer not in self.written and not is_filled:
            view.zero_()
        self.written.add(buffer)
        return view

    def launch(
        self,
        kernel: Callable[..., None],
        index: int,
        encode: Callable[[], tuple[Indices, Floats]],
        size: int,
        height: int = 1,
        copies: int = 1,
    ) -> None:
        """Launch `kernel` for operation `index`, with `height` threads for each element."""
        tables = self.program.get_tables((kernel, index, self.perturbs), encode)
        geometry = self.count * size * copies, min(height, MAX_BLOCK_HEIGHT)
        self.program.device.launch_kernel(
            kernel, *geometry, self.kernel_memory, *tables, self.count, size
        )

    def run_operation(self, index: int, op: ops.Operation) -> None:
        view, get_tensor = self.get_view, self.program.get_tensor
        match op:
            case ops.Clear(out):
                self.prepare_output(out)
            case ops.LoadInput(out, input_terms):
                series = self.prepare_output(out)[:, :, 0]
                series[:, 0] = self.centers
                if input_terms is not None:
                    terms = torch.arange(1, out.terms, device=series.device)
                    series[:, 1:] = terms[:, None] == get_tensor(input_terms)
            case ops.AddMap():
                self.add_map(op)
            case ops.AddInputSlopes(out, dense, input_terms):
                terms = torch.arange(
                    1, self.program.schedule.count_terms(1), device=self.memory.device
                )
                identity = (terms[:, None] == get_tensor(input_terms)).double()
                slopes = identity.view(-1, len(dense.weights)) @ get_tensor(dense.weights)
                view(out)[:, 1 : 1 + len(terms), 0] += slopes.view(len(terms), -1)
            case ops.AddBias(out, bias):
                view(out)[:, 0].add_(get_tensor(bias))
            case ops.ComputeSeeds(out):
                kernel = kernels.compile_seed(op.function.name)
                self.launch(kernel, index, lambda: self.encode_seeds(op), out.size)
            case ops.ApplyTangent(out, argument, seeds, slope, row, factor):
                derivative = view(seeds)[:, row : row + 1] * factor
                y = self.prepare_output(out, is_filled=True)
                torch.mul(view(argument)[:, : out.terms], derivative, out=y)
                y[:, 0] = view(seeds)[:, 0]
                if slope:
                    view(slope).copy_(derivative)
            case ops.ApplyFunction():
                self.apply_function(index, op)
            case ops.AddProduct(out, _, _, terms):
                accumulates = out in self.written
                self.prepare_output(out, is_filled=terms == out.terms)
                self.launch(
                    kernels.multiply_series,
                    index,
                    lambda: self.layout.encode_product(op, accumulates),
                    out.size,
                    -(-terms // 4),
                    out.copies,
                )
            case ops.SelectMaximum():
                self.select_maximum(op)
            case ops.StoreOutputs(source):
                self.prepare_output(self.layout.result)[:, : source.terms] = view(source)
            case ops.SetIdentity(out):
                self.prepare_output(out)[:, 0].diagonal(dim1=1, dim2=2).fill_(1)
            case ops.AddSelected(out, multiplier, winners):
                source, target = view(multiplier), self.prepare_output(out)[:, : multiplier.terms]
                target.scatter_add_(3, view(winners).long().expand_as(source), source)
            case ops.StoreGradient(multiplier, input_terms):
                terms = get_tensor(input_terms)
                gradient = view(multiplier)[:, 0].transpose(1, 2)[:, terms > 0]
                view(self.layout.result)[:, terms[terms > 0], 0] = gradient
            case ops.AddSums():
                self.add_sums(op)

    def finish(self) -> tuple[Tensor, Tensor]:
        result = self.layout.result
        if self.layout.matrices:
            self.launch(kernels.add_sums, -1, self.layout.encode_sums, count_floats(result))
        return self.get_view(result)[:, :, 0], self.flags

    def add_map(self, op: ops.AddMap) -> None:
        out, linear_map, source = op
        values, weights = self.get_view(source), self.program.get_tensor(linear_map.weights)
        if isinstance(linear_map, Dense) and source.terms == out.terms:
            beta = int(out in self.written)
            target = self.prepare_output(out, is_filled=True).view(-1, weights.shape[1])
            target.addmm_(values.view(-1, len(weights)), weights, beta=beta)
            return
        target = self.prepare_output(out)[:, : source.terms]
        match linear_map:
            case Dense():
                target += (values.view(-1, len(weights)) @ weights).view_as(target)
            case Diagonal():
                target.addcmul_(values, weights)
            case Sparse():
                rows, columns = map(self.program.get_tensor, (linear_map.rows, linear_map.columns))
                target.index_add_(3, rows, values.index_select(3, columns) * weights)

    def encode_seeds(self, op: ops.ComputeSeeds) -> tuple[Indices, Floats]:
        function, argument = op.function, op.argument
        indices = self.layout.locate_buffers(op.out, argument, self.layout.flags)
        indices += [argument.terms, self.program.schedule.count_terms(min(1, argument.degree))]
        indices += [op.used_rows, op.completeness == PARTLY_KNOWN]
        constants = [*(*function.parameters, 0, 0)[:2], *(*function.kinks, math.nan, math.nan)[:2]]
        constants += [op.pole_radius, self.perturbs and not function.kinks]
        return np.array(indices, np.int64), np.array(constants, float)

    def apply_function(self, index: int, op: ops.ApplyFunction) -> None:
        layout, view, system, size = self.layout, self.get_view, op.system, op.out.size
        series, slope, result = layout.series[index], op.slope, op.out
        if op.is_affine:
            argument, line = view(op.argument), view(series[ARGUMENT])
            scale = argument[:, 1:].abs().amax(1, keepdim=True).clamp_(min=1e-300)
            torch.cat([argument[:, :1], scale], 1, out=line)
            torch.div(argument[:, 1:], scale, out=view(series["direction"]))
            slope, result = series.get("line slope"), series[system.result]
        count_terms = self.program.schedule.count_terms
        height = 1 if op.is_affine else count_terms(system.degree) - count_terms(system.degree - 1)
        self.launch(
            kernels.solve_system,
            index,
            lambda: layout.encode_system(index, op),
            size,
            -(-height // 2),
        )
        if slope and series[system.slope] is not slope:
            torch.mul(
                view(series[system.slope])[:, : slope.terms], system.slope_factor, out=view(slope)
            )
        view(result)[:, 0] = view(op.seeds)[:, 0]
        if op.is_affine:
            height = -(-op.out.terms // 8)
            self.launch(
                kernels.expand_affine, index, lambda: layout.encode_affine(index, op), size, height
            )

    def select_maximum(self, op: ops.SelectMaximum) -> None:
        out, keys, values, winners, group, *_ = op
        groups = self.get_view(keys).view(self.count, keys.terms, 1, out.size, group)
        best = groups[:, :1].argmax(4, keepdim=True)  # the first maximum, or the first NaN
        needs_repair = groups[:, :1].isnan()
        if op.reports_ties:
            equal = groups == groups.take_along_dim(best, 4)
            is_other = torch.arange(group, device=best.device) != best
            varies = ~equal.all(1, keepdim=True) | (op.completeness == PARTLY_KNOWN)
            needs_repair |= equal[:, :1] & is_other & varies
        self.flags[:, 0] += needs_repair.flatten(1).any(1)
        indices = best[..., 0] + group * torch.arange(out.size, device=best.device)
        self.get_view(winners).copy_(indices)
        self.get_view(out).copy_(self.get_view(values).take_along_dim(indices, 3))

    def add_sums(self, op: ops.AddSums) -> None:
        shape, columns, multiplier, argument = op
        count_terms = self.program.schedule.count_terms
        terms = slice(count_terms(shape.row_degrees.start - 1), count_terms(shape.row_degrees[-1]))
        if argument:
            rows = self.get_view(argument)[:, terms] * self.get_view(multiplier)[:, :1]
        else:
            rows = self.get_view(multiplier)[:, terms]
        terms = slice(count_terms(shape.column_degree - 1), count_terms(shape.column_degree))
        left, right = rows.flatten(1, 2), self.get_view(columns)[:, terms, 0].mT
        start = self.count * self.layout.offsets[self.layout.sums] + self.layout.matrices[shape][0]
        sizes = self.count, left.shape[1], right.shape[2]
        matrix = self.memory.as_strided(sizes, (self.layout.sums.size, sizes[2], 1), start)
        matrix.baddbmm_(left, right, beta=int(shape in self.written))
        self.written.add(shape)
