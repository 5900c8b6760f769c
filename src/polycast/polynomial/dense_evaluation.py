"""A dense polynomial's values at points.

Each monomial above degree h = ⌈order / 2⌉ is its h lowest variables times a rest. For a given rest,
the low parts are a prefix of the terms of degree h, and their coefficients are consecutive. So
    p = Σ_rest rest · Σ_low coefficient · low,
which needs only the monomials up to degree h, and one multiply-add per coefficient, in registers.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba import carray

from polycast.base.arrays import Floats, Indices
from polycast.native import spin_pool, threads
from polycast.native.atomics import atomic_add
from polycast.native.jit import callback, kernel, subroutine
from polycast.native.simd import (
    LANES,
    as_float64_pointer,
    as_int64_pointer,
    fma,
    load,
    make_record_getter,
    offset_pointer,
    splat,
    store,
)
from polycast.native.spin_pool import run_parallel
from polycast.native.tile import transpose_square
from polycast.polynomial import terms

BLOCK = 2 * LANES  # points evaluated together
SHARED_WORK = 2_000_000  # multiply-adds that are worth a second thread
TASK_WORK = 1_000_000_000  # for each thread, between two looks at the keyboard

_JOB_FIELDS = "claimed share count n_steps inputs outputs coefficients center steps points out"
_job_at = make_record_getter(np.dtype([(name, np.int64) for name in _JOB_FIELDS.split()]))
_JOB_WORDS = 16


def evaluate_dense(coefficients: Floats, center: Floats, order: int, points: Floats) -> Floats:
    """(n, inputs) -> (n, outputs). All arrays are C-ordered float64."""
    count, steps = len(points), get_schedule(len(center), order)
    out, work = np.empty((count, coefficients.shape[1])), coefficients.size + 64
    if count * work < SHARED_WORK:
        _evaluate(
            coefficients, center, steps, points, out, _get_worker().address, spin_pool.MAILBOX, 0
        )
        return out
    helpers = threads.get_thread_count() - 1
    step = BLOCK * (1 + helpers) * (1 + TASK_WORK // (BLOCK * work))
    for start in range(0, count, step):
        part, address = slice(start, start + step), _get_worker().address
        spin_pool.wake_workers(helpers)
        _evaluate(
            coefficients,
            center,
            steps,
            points[part],
            out[part],
            address,
            spin_pool.MAILBOX,
            helpers,
        )
    return out


@lru_cache(maxsize=64)
def get_schedule(n_inputs: int, order: int) -> Indices:
    """A row for each monomial up to degree h: (parent, variable, first coefficient, first low
    monomial, number of low monomials). The last three give the sum that it multiplies."""
    half = (order + 1) // 2
    rows = np.zeros((terms.count_terms(n_inputs, half), 5), np.int64)
    rows[:, 0], rows[:, 1] = terms.get_parents(n_inputs, half)
    rows[0, 4] = len(rows)  # the constant multiplies all terms up to degree h
    ranks = terms.get_rank_table(n_inputs, order)
    for degree in range(1, order - half + 1):
        rest, these = terms.get_factors(n_inputs, degree), terms.get_degree_slice(n_inputs, degree)
        within = ranks[half + 1 + np.arange(degree), rest].sum(axis=1)
        rows[these, 2] = terms.count_terms(n_inputs, half + degree - 1) + within
        rows[these, 3] = terms.count_terms(n_inputs, half - 1)
        rows[these, 4] = ranks[half, rest[:, 0] + 1]
    return rows


@kernel
def _evaluate(
    coefficients: Any, center: Any, steps: Any, points: Any, out: Any,
    worker: int, mailbox: int, helpers: int,
) -> int:  # fmt: skip
    memory = np.empty(_JOB_WORDS + (1 + helpers) * get_workspace_size(steps), np.int64)
    job = _job_at(memory.ctypes.data, 0)
    job.coefficients, job.center = coefficients.ctypes.data, center.ctypes.data
    job.steps, job.points, job.out = steps.ctypes.data, points.ctypes.data, out.ctypes.data
    job.n_steps, job.inputs, job.outputs = len(steps), len(center), out.shape[1]
    job.count, job.claimed = len(points), 0
    job.share = BLOCK * (1 + len(points) // (BLOCK * 16 * helpers)) if helpers else len(points)
    run_parallel(mailbox, worker, memory.ctypes.data, helpers)
    return int(memory[0])  # keeps the memory alive until here


@cache
def _get_worker() -> Any:
    return callback(_evaluate_chunks, spin_pool.JOB_SIGNATURE)


def _evaluate_chunks(address: int, thread: int) -> None:
    job = _job_at(address, 0)
    steps = carray(as_int64_pointer(job.steps), (job.n_steps, 5))
    work = carray(
        as_float64_pointer(address + 8 * (_JOB_WORDS + thread * get_workspace_size(steps))), 1
    )
    first = atomic_add(as_int64_pointer(address), job.share)
    while first < job.count:
        count = min(job.share, job.count - first)
        out = carray(as_float64_pointer(job.out + 8 * first * job.outputs), (count, job.outputs))
        points = carray(
            as_float64_pointer(job.points + 8 * first * job.inputs), (count, job.inputs)
        )
        center = carray(as_float64_pointer(job.center), job.inputs)
        evaluate_into(out, as_float64_pointer(job.coefficients), center, steps, points, work)
        first = atomic_add(as_int64_pointer(address), job.share)


@subroutine(_nrt=False)
def get_workspace_size(steps: Any) -> int:
    return (len(steps) + 3 + 8) * BLOCK + 8


@subroutine(_nrt=False)
def evaluate_into(
    out: Any, coefficients: Any, center: Any, steps: Any, points: Any, work: Any
) -> None:
    """`evaluate_dense` for kernels, with `get_schedule` and `get_workspace_size` floats of work."""
    sums = as_float64_pointer((work.ctypes.data + 63) // 64 * 64)
    monomials = offset_pointer(sums, 3 * BLOCK)
    inputs, outputs = min(len(center), len(steps) - 1), out.shape[1]
    for half in 0, LANES:
        store(monomials, half, splat(1.0))
    for first in range(0, len(points), BLOCK):
        count = min(BLOCK, len(points) - first)
        _transpose_points(offset_pointer(monomials, BLOCK), points, first, center, inputs)
        for term in range(1 + inputs, len(steps)):
            parent, variable = steps[term, 0] * BLOCK, (1 + steps[term, 1]) * BLOCK
            for half in 0, LANES:
                product = load(monomials, parent + half) * load(monomials, variable + half)
                store(monomials, term * BLOCK + half, product)
        for output in range(0, outputs, 3):
            column, width = offset_pointer(coefficients, output), min(3, outputs - output)
            # Constant arguments, so that each call compiles to its own loop.
            if count <= LANES:
                _sum_terms(sums, column, outputs, steps, monomials, width, False)
            elif width == 1:
                _sum_terms(sums, column, outputs, steps, monomials, 1, True)
            elif width == 2:
                _sum_terms(sums, column, outputs, steps, monomials, 2, True)
            else:
                _sum_terms(sums, column, outputs, steps, monomials, 3, True)
            for k in range(width):
                target = offset_pointer(out, first * outputs + output + k)
                if outputs == 1 and count == BLOCK:
                    store(target, 0, load(sums, 0))
                    store(target, LANES, load(sums, LANES))
                else:
                    for point in range(count):
                        target[point * outputs] = sums[k * BLOCK + point]


@subroutine(_nrt=False, forceinline=True)
def _transpose_points(offsets: Any, points: Any, first: int, center: Any, inputs: int) -> None:
    """offsets[i, k] = points[first + k, i] - center[i], for a block of points."""
    given, left = offset_pointer(points, first * inputs), len(points) - first
    if (left - BLOCK) * inputs >= 8:  # eight inputs at a time, reading into the next point
        for i in range(0, inputs, 8):
            for k in range(0, BLOCK, 8):
                square = offset_pointer(given, k * inputs + i)
                transpose_square(offset_pointer(offsets, i * BLOCK + k), BLOCK, square, inputs)
    else:
        for at in range(0, inputs * BLOCK, LANES):
            store(offsets, at, splat(0.0))
        for k in range(min(BLOCK, left)):
            for i in range(inputs):
                offsets[i * BLOCK + k] = given[k * inputs + i]
    for at in range(0, inputs * BLOCK, LANES):
        store(offsets, at, load(offsets, at) - center[at // BLOCK])


@subroutine(_nrt=False, forceinline=True)
def _sum_terms(
    sums: Any, column: Any, stride: int, steps: Any, monomials: Any, width: int, both: bool
) -> None:
    """`width` outputs (a, b, c) on the first half of a block, or on `both` halves."""
    for at in range(0, width * BLOCK, LANES):
        store(sums, at, splat(0.0))
    for rest in range(len(steps) - 1, -1, -1):  # small terms first
        if steps[rest, 4] == 0:
            continue
        weights = offset_pointer(column, steps[rest, 2] * stride)
        lows = offset_pointer(monomials, steps[rest, 3] * BLOCK)
        a0 = a1 = b0 = b1 = c0 = c1 = splat(0.0)
        low = steps[rest, 4] - 1
        while width == 1 and low > 0:  # two sums, or each step would wait for the one before
            x, w = offset_pointer(lows, low * BLOCK), offset_pointer(weights, low * stride)
            a0, a1 = fma(load(x, 0), w[0], a0), fma(load(x, LANES), w[0], a1)
            x, w = offset_pointer(x, -BLOCK), offset_pointer(w, -stride)
            b0, b1 = fma(load(x, 0), w[0], b0), fma(load(x, LANES), w[0], b1)
            low -= 2
        if width == 1:
            a0, a1 = a0 + b0, a1 + b1
        remaining = low
        for low in range(remaining, -1, -1):
            x0, x1 = load(lows, low * BLOCK), load(lows, low * BLOCK + LANES)
            w = offset_pointer(weights, low * stride)
            a0, a1 = fma(x0, w[0], a0), fma(x1, w[0], a1)
            if width > 1:
                b0, b1 = fma(x0, w[1], b0), fma(x1, w[1], b1)
            if width > 2:
                c0, c1 = fma(x0, w[2], c0), fma(x1, w[2], c1)
        factor = offset_pointer(monomials, rest * BLOCK)
        _add_scaled(sums, a0, a1, factor, both)
        if width > 1:
            _add_scaled(offset_pointer(sums, BLOCK), b0, b1, factor, both)
        if width > 2:
            _add_scaled(offset_pointer(sums, 2 * BLOCK), c0, c1, factor, both)


@subroutine(_nrt=False, forceinline=True)
def _add_scaled(total: Any, first: Any, second: Any, factor: Any, both: bool) -> None:
    store(total, 0, fma(first, load(factor, 0), load(total, 0)))
    if both:
        store(total, LANES, fma(second, load(factor, LANES), load(total, LANES)))
