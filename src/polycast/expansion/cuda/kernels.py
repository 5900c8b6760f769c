"""The CUDA kernels. None depends on a model, an order or a batch size.

All buffers lie in one array, `memory`, each as [centre][term][copy][element]. An operand is given
by its offset and its stride, both in floats per centre. A thread's x index runs over centres and
elements together, so that narrow layers fill whole warps, and its y index over terms.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from unittest.mock import patch

import numpy as np
from numba import cuda
from numba.cuda.core import config

from polycast.base.arrays import Floats, Indices
from polycast.expansion.flags import SEED_PERTURBATION
from polycast.graph.functions import get_function

# A table is `indices`, which holds the start of each row and then its pairs, and `weights`, which
# is aligned with it. A pair is two offsets in one integer. Masking an index also tells the
# compiler that it is not negative.
PAIR_SHIFT, PAIR_MASK = 32, 2**31 - 1
STEP_LENGTH = 9  # out, left and right operands; seed row; degree; start of the table
MAX_BLOCK_THREADS = 1024

if config.ENABLE_CUDASIM:
    _compile_kernel = cuda.jit
else:
    # numba-cuda 0.30 registers np.row_stack, which NumPy 2.5 has removed, as it loads its compiler.
    with patch.object(np, "row_stack", np.vstack, create=True):
        import_module("numba.cuda.compiler")
        import_module("numba.cuda.np.arrayobj")
    _compile_kernel = cuda.jit(launch_bounds=MAX_BLOCK_THREADS)


@cuda.jit(device=True, inline="always")
def _sum_pairs(indices: Indices, weights: Floats, row: int, left: Floats, right: Floats) -> float:
    total, entry, stop = 0.0, indices[row] & PAIR_MASK, indices[row + 1] & PAIR_MASK
    while entry < stop:  # a `range` compiles to twice the instructions
        pair = indices[entry]
        total += weights[entry] * left[pair & PAIR_MASK] * right[pair >> PAIR_SHIFT & PAIR_MASK]
        entry += 1
    return total


@_compile_kernel
def solve_system(memory: Floats, indices: Indices, weights: Floats, count: int, size: int) -> None:
    """Solve a function's differential system, one degree at a time.

    `indices` starts with the degree, the number of steps and the seeds' operand. Then come the
    steps, and the number of terms up to each degree.
    """
    max_degree, step_count = indices[0], indices[1]
    ends = 4 + step_count * STEP_LENGTH
    for first in range(cuda.blockIdx.x * cuda.blockDim.x, count * size, cuda.gridsize(1)):
        center, element = divmod(first + cuda.threadIdx.x, size)
        for degree in range(max_degree + 1):
            for step in range(4, ends, STEP_LENGTH):
                if degree > indices[step + 7]:
                    continue
                out = count * indices[step] + center * indices[step + 1] + element
                if center < count and degree == 0:
                    seeds = count * indices[2] + center * indices[3] + element
                    memory[out] = memory[seeds + indices[step + 6] * size]
                elif center < count:
                    left = memory[
                        count * indices[step + 2] + center * indices[step + 3] + element :
                    ]
                    right = memory[
                        count * indices[step + 4] + center * indices[step + 5] + element :
                    ]
                    start = indices[ends + degree - 1] + cuda.threadIdx.y
                    for term in range(start, indices[ends + degree], cuda.blockDim.y):
                        row = indices[step + 8] + term
                        memory[out + term * size] = _sum_pairs(indices, weights, row, left, right)
                cuda.syncthreads()


@_compile_kernel
def multiply_series(
    memory: Floats, indices: Indices, weights: Floats, count: int, size: int
) -> None:
    """out (+)= left · right.

    `indices` starts with the three operands, the numbers of copies and terms, and whether to add.
    """
    width, term_count, accumulates = indices[6] * size, indices[7], indices[8]
    for index in range(cuda.grid(1), count * width, cuda.gridsize(1)):
        center, column = divmod(index, width)
        out = count * indices[0] + center * indices[1] + column
        left = memory[count * indices[2] + center * indices[3] + column :]
        right = memory[count * indices[4] + center * indices[5] + column % size :]
        for term in range(cuda.threadIdx.y, term_count, cuda.blockDim.y):
            total = _sum_pairs(indices, weights, 9 + term, left, right)
            memory[out + term * width] = total + (
                memory[out + term * width] if accumulates else 0.0
            )


@_compile_kernel
def expand_affine(memory: Floats, indices: Indices, weights: Floats, count: int, size: int) -> None:
    """out = Σ_k c_k (w·x)^k and slope = Σ_k g_k (w·x)^k.

    `indices` starts with the operands out, slope (of stride 0 if absent), c, g and w, and the
    number of terms. A term's row lists its factors, the first with the multinomial coefficient.
    """
    for index in range(cuda.grid(1), count * size, cuda.gridsize(1)):
        center, element = divmod(index, size)
        out = count * indices[0] + center * indices[1] + element
        slope = count * indices[2] + center * indices[3] + element
        c = memory[count * indices[4] + center * indices[5] + element :]
        g = memory[count * indices[6] + center * indices[7] + element :]
        w = memory[count * indices[8] + center * indices[9] + element :]
        for term in range(cuda.threadIdx.y, indices[10], cuda.blockDim.y):
            start, stop = indices[11 + term] & PAIR_MASK, indices[12 + term] & PAIR_MASK
            power = weights[start] if term > 0 else 1.0
            for entry in range(start, stop):
                power *= w[indices[entry] & PAIR_MASK]
            memory[out + term * size] = c[(stop - start) * size] * power
            if indices[3]:
                memory[slope + term * size] = g[(stop - start) * size] * power


@_compile_kernel
def add_sums(memory: Floats, indices: Indices, weights: Floats, count: int, size: int) -> None:
    """Add weighted entries of the sums to each of the result's `size` coefficients.

    `indices` starts with the operands of the result and of the sums.
    """
    for index in range(cuda.grid(1), count * size, cuda.gridsize(1)):
        center, row = divmod(index, size)
        sums, total = memory[count * indices[2] + center * indices[3] :], 0.0
        for entry in range(indices[4 + row] & PAIR_MASK, indices[5 + row] & PAIR_MASK):
            total += weights[entry] * sums[indices[entry] & PAIR_MASK]
        memory[count * indices[0] + center * indices[1] + row] += total


@cache
def compile_seed(name: str) -> Callable[..., None]:
    """Return the kernel of a record's `seed`, which also flags the centres that need repair."""
    record = get_function(name)
    seed, row_count = cuda.jit(record.seed, device=True, inline="always"), 1 + len(record.system)

    def compute_seeds(
        memory: Floats, indices: Indices, constants: Floats, count: int, size: int
    ) -> None:
        """`indices` has the operands seeds, argument and flags; then the argument's number of
        terms, and of terms up to degree 1; `used_rows`; and whether unknown terms may vary.

        `constants` has the two parameters, the two kinks, the pole radius and whether to perturb.
        """
        for index in range(cuda.grid(1), count * size, cuda.gridsize(1)):
            center, element = divmod(index, size)
            out = count * indices[0] + center * indices[1] + element
            u = memory[count * indices[2] + center * indices[3] + element :]
            flags = count * indices[4] + center * indices[5]
            seeds, needs_repair = seed(u[0], constants[0], constants[1]), math.isnan(u[0])
            for row in range(row_count):
                value = seeds[row]
                if not math.isfinite(value):
                    needs_repair, value = needs_repair or indices[8] >> row & 1 == 1, 0.0
                factor = 1 + (1 + row * row) * SEED_PERTURBATION * constants[5]
                memory[out + row * size] = value * factor
            if u[0] == constants[2] or u[0] == constants[3]:
                needs_repair |= indices[9] != 0
                for term in range(1, indices[6]):
                    needs_repair |= u[term * size] != 0
            if needs_repair:
                memory[flags] = 1.0
            if constants[4] > 0:
                scale = 1.0
                for term in range(1, indices[7]):
                    scale = max(scale, abs(u[term * size]))
                if abs(u[0]) < scale * constants[4]:
                    memory[flags + 1] = 1.0

    return _compile_kernel(compute_seeds)
