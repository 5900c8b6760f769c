"""Keeping a loop's remainders as a bounded number of symbols, from one step to the next.

The symbols of a state form a zonotope. Later steps transform it linearly, so it is not wrapped in
a box. When there are too many symbols, the small ones and those near an axis are boxed (as in
Girard's order reduction), after merging what they can into a nearly parallel symbol.
"""

import math
from dataclasses import replace

import numpy as np

from polycast.base.rounding import ROUNDING_ERROR
from polycast.enclosure.compiled_functions import inflate
from polycast.enclosure.kernels.symbols import compact_symbols, find_threshold
from polycast.enclosure.kernels.workspace import sum_magnitudes
from polycast.enclosure.taylor_models import TaylorModels, pad_last_axis
from polycast.native.jit import kernel, subroutine
from polycast.native.simd import offset_pointer

MIN_MERGED_LOSS = 1e-7  # of the zonotope's width; a column that loses less is simply boxed


def get_scratch_size(row_count: int, count: int) -> int:
    """Return how many floats `absorb_rows` needs."""
    return (row_count + 4) * (count + 1)


def absorb_radii(models: TaylorModels, symbol_count: int) -> TaylorModels:
    """Return bounded `models` with no radius and `symbol_count` symbols, which must be more than
    their number of elements."""
    symbols = pad_last_axis(models.symbols, max(symbol_count, models.symbols.shape[2]))
    scratch = np.empty(get_scratch_size(*symbols.shape[1:]))
    _absorb_cells(symbols, np.array(models.radius, order="C"), symbol_count, scratch)
    symbols = np.ascontiguousarray(symbols[..., :symbol_count])
    return replace(models, symbols=symbols, radius=np.zeros(models.shape))


@kernel(_nrt=False)
def _absorb_cells(symbols, radii, max_count, scratch):
    cell_count, row_count, count = symbols.shape
    for cell in range(cell_count):
        rows = offset_pointer(symbols, cell * row_count * count)
        cell_radii = offset_pointer(radii, cell * row_count)
        absorb_rows(rows, row_count, count, cell_radii, max_count, offset_pointer(scratch, 0))


@subroutine(_nrt=False)
def absorb_rows(symbols, row_count, count, radii, max_count, scratch):
    """Move each row's radius into a new symbol of the (row_count, count) matrix, and leave only the
    first `max_count` columns in use."""
    losses, priorities = scratch, offset_pointer(scratch, count)
    scales = offset_pointer(scratch, 2 * count)
    for k in range(count):
        losses[k] = priorities[k] = 0.0
    for i in range(row_count):
        row = offset_pointer(symbols, i * count)
        scales[i] = 1 / inflate(sum_magnitudes(row, np.int64(0), count) + radii[i])
        for k in range(count):  # the 1-norm less the ∞-norm, which is 0 along an axis
            size = abs(row[k]) * scales[i]
            losses[k] += min(size, priorities[k])
            priorities[k] = max(size, priorities[k])
    # Size counts too: a large column near an axis would lose a little at every step.
    for k in range(count):
        is_on_axis = losses[k] <= 1e-9 * priorities[k]
        priorities[k] = 0.0 if is_on_axis else losses[k] + priorities[k] / 4
    threshold = find_threshold(priorities, count, max_count - row_count)
    if threshold > MIN_MERGED_LOSS:
        _merge_columns(symbols, row_count, count, radii, max_count, threshold, scratch)
    for i in range(row_count):
        row = offset_pointer(symbols, i * count)
        end, dropped = compact_symbols(row, np.int64(0), count, priorities, threshold)
        row[end + i] = inflate(radii[i] + dropped)


@subroutine(_nrt=False)
def _merge_columns(symbols, row_count, count, radii, max_count, threshold, scratch):
    """Write each column d that will be boxed as c·g + residual, for the retained column g that is
    most nearly parallel. Then g·ξ + d·ξ' is (1 + |c|)·g·ξ'' + residual·ξ', for any number c."""
    losses, priorities = scratch, offset_pointer(scratch, count)
    scales = offset_pointer(scratch, 2 * count)
    columns = offset_pointer(scales, row_count)
    cosines, units = offset_pointer(columns, max_count), offset_pointer(columns, 2 * max_count)
    retained_count = 0
    for k in range(count):
        if priorities[k] > threshold:
            norm = 0.0
            for i in range(row_count):
                norm += (symbols[i * count + k] * scales[i]) ** 2
            for i in range(row_count):
                entry = symbols[i * count + k] * scales[i]
                units[i * max_count + retained_count] = entry / math.sqrt(norm)
            columns[retained_count] = k
            retained_count += 1
    for d in range(count if retained_count else 0):
        if priorities[d] > threshold or losses[d] < MIN_MERGED_LOSS:
            continue
        for j in range(retained_count):
            cosines[j] = 0.0
        for i in range(row_count):
            entry, row = symbols[i * count + d] * scales[i], offset_pointer(units, i * max_count)
            for j in range(retained_count):
                cosines[j] += entry * row[j]
        best = 0
        for j in range(retained_count):
            best = j if abs(cosines[j]) > abs(cosines[best]) else best
        g, length, residual = int(columns[best]), 0.0, 0.0
        for i in range(row_count):
            unit = units[i * max_count + best]
            length += symbols[i * count + g] * scales[i] * unit
            residual += abs(symbols[i * count + d] * scales[i] - cosines[best] * unit)
        if residual < losses[d]:
            factor = cosines[best] / length
            for i in range(row_count):
                old, other = symbols[i * count + g], symbols[i * count + d]
                new = old * (1 + abs(factor))
                symbols[i * count + g], symbols[i * count + d] = new, other - factor * old
                radii[i] += 4 * ROUNDING_ERROR * (abs(new) + abs(other))  # allowance: merge
