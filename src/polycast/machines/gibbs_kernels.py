"""One Gibbs step for each feature of a factorization or multi-view machine.

The prediction is linear in all of one feature's parameters θ together: it is the prediction
without that feature, plus h·θ. So θ has a normal conditional law and is drawn as one block, which
mixes far faster than one number at a time and visits each non-zero twice per sweep, whatever the
rank. Each row keeps its residual in `state[row, 0]`, and after it k sums for each of:

- factorization machine: e_1 ... e_(t-1) for each order t, the elementary symmetric sums of x_i V_i.
  θ is the linear weight, then V_i for each order, and h is x_i · (1, e_(t-1) without i, ...).
- multi-view machine: Σ x_i V_i over each view. θ is V_i, and h is x_i times the other views' sums.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from polycast.base.arrays import Floats, Indices
from polycast.native.jit import kernel, subroutine

TILE = 136  # rows gathered at once; a power of two would put all of h in one cache set
PREFETCH_DISTANCE = 24  # entries between asking for a row and using it
U: Any = np.uint64  # an unsigned index needs no test for a negative value
ONE = U(1)


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(typing: Any, address: Any) -> Any:
    """Start loading the cache line at this address, to be written."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointer, word = builder.inttoptr(args[0], cgutils.voidptr_t), cgutils.int32_t
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, word, word, word])
        callee = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(callee, [pointer, word(1), word(3), word(1)])

    return types.void(types.uint64), emit


@subroutine(_nrt=False, fastmath=True)
def _update_rows(
    state: Floats,
    rows: Any,
    values: Floats,
    start: int,
    stop: int,
    theta: Floats,
    view: int,
    rank: int,
    add: bool,
    design: Floats,
) -> None:
    """Add or remove one feature, in the rows of these entries. `design` gets h and the residual."""
    size, k, row_bytes = U(len(theta)), U(rank), U(state.strides[0])
    for p in range(U(stop - start)):
        entry = U(start) + p
        if not add:  # the rows are scattered over memory, but known in advance
            ahead = (
                state.ctypes.data
                + U(rows[min(entry + U(PREFETCH_DISTANCE), U(len(rows) - 1))]) * row_bytes
            )
            _prefetch(ahead)
            _prefetch(ahead + row_bytes - U(1))
        row, x, part = state[U(rows[entry])], values[entry], 0.0
        if view >= 0:
            for f in range(k):
                own, h = ONE + U(view) * k + f, x
                row[own] += (x if add else -x) * theta[f]
                for other in range(ONE + f, U(len(row)), k):
                    h *= row[other] if other != own else 1.0
                design[f, p] = h
                part += h * theta[f]
        else:
            design[0, p], part = x, x * theta[0]
            for b in range(ONE, k + ONE):  # order 2, the usual case, in a loop of its own
                without = row[b] if add else row[b] - x * theta[b]
                row[b] = without + x * theta[b] if add else without
                design[b, p] = x * without
                part += x * without * theta[b]
            column, sums, b = k + ONE, U(2), k + ONE
            while b < size:  # order t keeps t - 1 sums for each factor
                for _ in range(k):
                    h = x
                    for _ in range(sums):  # e_s = e'_s + x v e'_(s-1), e' being without the feature
                        without = row[column] if add else row[column] - h * theta[b]
                        row[column] = without + h * theta[b] if add else without
                        h, column = x * without, column + ONE
                    design[b, p] = h
                    part += h * theta[b]
                    b += ONE
                sums += ONE
        row[0] += -part if add else part
        design[size, p] = row[0]


@subroutine(_nrt=False, fastmath=True)
def _add_products(gram: Floats, design: Floats, count: int) -> None:
    for a in range(len(gram)):
        left = design[a]
        for b in range(a + 1):
            right, total = design[b], 0.0
            for p in range(count):
                total += left[p] * right[p]
            gram[a, b] += total


@subroutine(_nrt=False)
def _draw_block(
    theta: Floats, gram: Floats, noise_precision: float, prior: Floats, normals: Floats
) -> None:
    """θ ~ N(P⁻¹ r, P⁻¹), with P = α HᵀH + Λ and r = α Hᵀe + Λ μ; `prior` holds μ and Λ.

    The Cholesky factor of [P; rᵀ] has L⁻¹r as its last row, and θ = L⁻ᵀ(L⁻¹r + normals).
    """
    size = len(theta)
    for b in range(size):
        for a in range(b, size + 1):
            total = noise_precision * gram[a, b]
            for c in range(b):
                total -= gram[a, c] * gram[b, c]
            if a == b:  # no pivot is below the prior's part, but for rounding
                gram[b, b] = math.sqrt(max(total, 0.0) + prior[1, b])
            else:
                gram[a, b] = (total + (a == size) * prior[0, b] * prior[1, b]) / gram[b, b]
    for b in range(size - 1, -1, -1):
        total = gram[size, b] + normals[b]
        for a in range(b + 1, size):
            total -= gram[a, b] * theta[a]
        theta[b] = total / gram[b, b]


@kernel(_nrt=False)
def draw_features(
    state: Floats,
    starts: Indices,
    rows: Any,
    values: Floats,
    views: Indices,
    thetas: Floats,
    rank: int,
    noise_precision: float,
    prior: Floats,
    normals: Floats,
    first: int,
    stop: int,
    design: Floats,
    gram: Floats,
) -> None:
    """Redraw features `first` to `stop` of a matrix stored by columns.

    With a `noise_precision` of 0, only add them to the state as they are. `design` (θ + 1, TILE)
    and `gram` (θ + 1, θ + 1) are scratch.
    """
    for j in range(first, stop):
        theta = thetas[j]
        for step in range(0 if noise_precision > 0 else 1, 2):  # take out, draw, put back
            for a in range(len(gram)):
                for b in range(a + 1):
                    gram[a, b] = 0.0
            for start in range(starts[j], starts[j + 1], TILE):
                end = min(start + TILE, starts[j + 1])
                _update_rows(
                    state, rows, values, start, end, theta, views[j], rank, step == 1, design
                )
                if step == 0:
                    _add_products(gram, design, end - start)
            if step == 0:
                _draw_block(theta, gram, noise_precision, prior, normals[j])


@kernel(_nrt=False)
def mark_runs(starts: Indices, rows: Any, last_column: Indices, begins: Any) -> None:
    """Mark where each run of columns with no row in common begins. `last_column` starts at -1."""
    run = 0
    for j in range(len(starts) - 1):
        for p in range(starts[j], starts[j + 1]):
            if last_column[rows[p]] >= run:
                run = j
            last_column[rows[p]] = j
        begins[j] = run == j
