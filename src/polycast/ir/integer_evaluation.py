"""Run an int32 program in NumPy, bit for bit as its C code does."""

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Indices
from polycast.ir.instructions import (
    CheckRegion,
    Clip,
    ComputeIntegerOffsets,
    FindCell,
    FindPiece,
    Program,
)
from polycast.ir.integer_region import find_pieces
from polycast.ir.polynomial_instructions import IntegerHorner, Interpolate, list_corners

BLOCK_VALUES = 2**18  # intermediate values held at once


def run_integer_program(program: Program, x: Indices) -> tuple[NDArray[np.int32], Indices]:
    """Return the (n, outputs) results and the (n,) statuses for (n, inputs) counts."""
    p = program.source
    y, statuses = np.zeros((len(x), p.n_outputs), np.int32), np.zeros(len(x), np.int64)
    step = max(1, BLOCK_VALUES // p.coefficients[0].size)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        y[rows], statuses[rows] = _run_block(program, x[rows].astype(np.int64))
    return y, statuses


def _run_block(program: Program, z: Indices) -> tuple[Indices, NDArray[np.bool_]]:
    """Compute in int64, which equals int32 because no step overflows."""
    pieces = np.zeros(len(z), np.int64)
    for step in program.instructions:
        match step:
            case CheckRegion():
                is_outside, nearest = np.ones(len(z), np.bool_), z
                for lower, upper in zip(step.lowers, step.uppers, strict=True):
                    clamped = np.clip(z, lower, upper)
                    nearest = np.where(is_outside[:, None], clamped, nearest)
                    is_outside &= (clamped != z).any(axis=1)
                z, is_evaluated = nearest, ~is_outside | step.clamp
            case FindPiece():
                pieces = find_pieces(step, z)
            case FindCell():
                pieces = (z - step.origin >> step.shifts) @ step.strides
                z = (z - step.origin) & ((1 << step.shifts) - 1 if step.is_local else -1)
            case ComputeIntegerOffsets():
                offsets = z[:, step.inputs] - step.centers[pieces if len(step.centers) > 1 else 0]
                if step.left_shifts is not None:
                    offsets <<= step.left_shifts[pieces]
                d = np.zeros_like(z)
                d[:, step.inputs] = offsets >> step.right_shifts
            case IntegerHorner():
                y = _run_horner(step, pieces, d)
            case Interpolate():
                values = step.nodes[list_corners(len(step.inputs)) @ step.strides + pieces[:, None]]
                for i, bits in zip(step.inputs, step.fraction_bits, strict=True):
                    a, b = values[:, 0::2], values[:, 1::2]
                    values = a + ((b - a) * d[:, i, None, None] >> bits)
                y = values[:, 0] + step.biases >> step.right_shifts
            case Clip():
                y = np.clip(y, step.lower, step.upper)
    return y * is_evaluated[:, None], is_outside


def _run_horner(step: IntegerHorner, pieces: Indices, d: Indices) -> Indices:
    parents, inputs = step.terms.get_parents()
    sums = (step.coefficients.astype(np.int64) << step.left_shifts).swapaxes(0, 1)[:, pieces]
    for term in range(len(parents) - 1, 0, -1):
        offset, shifts = d[:, inputs[term], None], step.right_shifts[term]
        sums[parents[term]] += (
            offset * sums[term] >> shifts if step.wide else offset * (sums[term] >> shifts)
        )
    y: Indices = sums[0] >> step.right_shifts[0]
    return y
