"""The values that flow along an ONNX graph's edges."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from polycast.importers.onnx.tensors import FLOAT, TYPE_CODES, get_storage_type
from polycast.tracing.folding import Value
from polycast.tracing.tensor import Operand


@dataclass(frozen=True, eq=False)
class TypedValue(Value):
    type: int = FLOAT  # ONNX's code for the element type


def make_value(exact: Operand, known: Operand, code: int, roundings: int = 0) -> TypedValue:
    return TypedValue(exact, known, get_storage_type(code).kind == "f", roundings, code)


def make_constant(array: NDArray[np.generic], code: int | None = None) -> TypedValue:
    return make_value(array, array, code or TYPE_CODES[array.dtype])
