"""The matrix product on blocks of 16 lanes.

Series are stored as [block][row][16 lanes], and the weights are packed once, so this needs none
of the copying, threads or call overhead of BLAS, and can run inside a kernel.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from polycast.native.jit import subroutine
from polycast.native.simd import LANES, emit_splat

_INT = ir.IntType(64)

# (rows, lanes) of the tiles, tried in turn. The sums fill at most three quarters of the vector
# registers, and leave the rest to the weights. A spill costs four fifths of the speed.
_WIDE_TILES = (12, 16), (8, 16), (5, 16), (4, 16), (3, 16), (2, 16), (1, 16)  # AVX-512
_NARROW_TILES = (6, 8), (5, 8), (4, 8), (3, 8), (2, 16), (1, 16)  # AVX2 and NEON


@subroutine(_nrt=False)
def multiply_block(
    out: Any, rows: int, source: Any, stride: int, first: int, stop: int, panel: Any, add: bool
) -> None:
    """out[row, :] (+)= Σ source[row, lane] · panel[lane - first, :], for first <= lane < stop.

    `out` is one block, and the blocks of `source` are `stride` apart. Each sum runs in order of
    lane, so a row's result does not depend on the other rows.
    """
    _multiply_tiles(out, rows, source, stride, first, stop, panel, add)


@intrinsic
def _multiply_tiles(
    typing: Any, out: Any, rows: Any, source: Any, stride: Any, first: Any, stop: Any,
    panel: Any, add: Any,
) -> Any:  # fmt: skip
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        has_avx512 = "+avx512f" in context.codegen().magic_tuple()[2]
        done = _INT(0)
        for height, width in _WIDE_TILES if has_avx512 else _NARROW_TILES:
            end = builder.sub(args[1], builder.urem(builder.sub(args[1], done), _INT(height)))
            with (
                cgutils.for_range_slice(builder, done, end, _INT(height)) as (row, _),
                cgutils.for_range_slice(builder, _INT(0), _INT(LANES), _INT(width)) as (lane, _),
            ):
                _emit_tile(builder, height, width, builder.mul(row, _INT(LANES)), lane, args)
            done = end

    count = types.int64
    return types.void(out, count, source, count, count, count, panel, types.boolean), emit


def _emit_tile(
    builder: Any, height: int, width: int, offset: Any, first_lane: Any, args: Any
) -> None:
    """Emit the product for `height` rows from `offset`, and `width` lanes from `first_lane`."""
    out, _, source, stride, first, stop, panel, add = args
    kind = ir.VectorType(ir.DoubleType(), width)
    signature, name = ir.FunctionType(kind, [kind] * 3), f"llvm.fmuladd.v{width}f64"
    fmuladd = cgutils.get_or_insert_function(builder.module, signature, name)

    def locate_vector(base: Any, index: Any) -> Any:
        return builder.bitcast(
            builder.gep(base, [builder.add(index, first_lane)]), kind.as_pointer()
        )

    rows = [_INT(row * LANES) for row in range(height)]
    targets = [locate_vector(builder.gep(out, [offset]), row) for row in rows]
    sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in rows]
    with builder.if_then(add):
        for total, target in zip(sums, targets, strict=True):
            builder.store(builder.load(target, align=8), total)
    with cgutils.for_range_slice(builder, first, stop, _INT(1)) as (lane, count):
        weights = builder.load(locate_vector(panel, builder.mul(count, _INT(LANES))), align=8)
        block = builder.mul(builder.udiv(lane, _INT(LANES)), stride)
        within = builder.add(offset, builder.urem(lane, _INT(LANES)))
        column = builder.gep(source, [builder.add(block, within)])
        if height >= 6:  # the source's next block is far away, so request it a little at a time
            step = builder.mul(builder.urem(lane, _INT(LANES)), _INT(height - 1))
            ahead = builder.gep(column, [builder.add(stride, step)])
            for line in range(0, width, 8):
                _emit_prefetch(builder, builder.gep(ahead, [_INT(line)]))
        for total, row in zip(sums, rows, strict=True):
            value = emit_splat(builder, builder.load(builder.gep(column, [row])))
            value = builder.shuffle_vector(value, value, ir.VectorType(ir.IntType(32), width)(None))
            builder.store(builder.call(fmuladd, [value, weights, builder.load(total)]), total)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.load(total), target, align=8)


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [pointer, flag(0), flag(3), flag(1)])  # to read, keep close, as data


@intrinsic
def transpose_square(typing: Any, out: Any, out_stride: Any, source: Any, stride: Any) -> Any:
    """out[j · out_stride + i] = source[i · stride + j] for 8 × 8 floats, in registers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def get_row(base: Any, step: Any, row: int) -> Any:
            start = builder.gep(base, [builder.mul(step, _INT(row))])
            return builder.bitcast(start, ir.VectorType(ir.DoubleType(), 8).as_pointer())

        def shuffle(a: Any, b: Any, lanes: list[int]) -> Any:
            return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), 8)(lanes))

        rows = [builder.load(get_row(args[2], args[3], i), align=8) for i in range(8)]
        for bit in 1, 2, 4:  # swap this bit of the row number with that of the column number
            for i in (i for i in range(8) if not i & bit):
                a, b = rows[i], rows[i + bit]
                rows[i] = shuffle(a, b, [8 + j - bit if j & bit else j for j in range(8)])
                rows[i + bit] = shuffle(a, b, [8 + j if j & bit else j + bit for j in range(8)])
        for i, row in enumerate(rows):
            builder.store(row, get_row(args[0], args[1], i), align=8)

    return types.void(out, types.int64, source, types.int64), emit
