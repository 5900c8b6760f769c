"""Matrix products."""

import math

import numpy as np

from polycast.importers.onnx.registry import Operation, define_family
from polycast.tracing.builder import check_size
from polycast.tracing.folding import Kind
from polycast.tracing.tensor import Operand, Tensor

operator = define_family("Matrix products")


@operator("MatMul", kind=Kind.MATMUL)
def matmul(op: Operation, a: Operand, b: Operand) -> Operand:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    check_size(math.prod(batch + a.shape[-2:-1] + b.shape[1:][-1:]))
    return a @ b


@operator("Gemm", kind=Kind.MATMUL)
def _gemm(
    op: Operation,
    a: Operand,
    b: Operand,
    c: Operand = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Operand:
    a = np.swapaxes(a, -1, -2) if transA and a.ndim > 1 else a
    y = matmul(op, a, b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    if c is None or beta == 0:
        return y
    return y + np.broadcast_to(c * beta, y.shape)


@operator("Einsum")
def _einsum(op: Operation, *operands: Operand, equation: str) -> Operand:
    if not any(isinstance(x, Tensor) for x in operands):
        check_size(math.prod(x.size for x in operands))
    return np.einsum(equation.replace(" ", ""), *operands)
