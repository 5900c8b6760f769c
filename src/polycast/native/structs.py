"""Structs of numbers and typed pointers, and stack arrays, for kernels.

A struct travels between compiled functions as one address. A tuple of arrays travels as seven
words per array, which makes calls slow to compile and to run.
"""

from collections.abc import Mapping

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

FLOAT, INTEGER = types.float64, types.int64
FLOATS, INTEGERS = types.CPointer(types.float64), types.CPointer(types.int64)
SHORT_INTEGERS = types.CPointer(types.int32)


class _PointerRecord(types.Record):
    """A record that may have pointer fields, for which NumPy has no dtype."""

    @property
    def dtype(self):
        return np.dtype((np.void, self.size))


register_model(_PointerRecord)(models.RecordModel)


class StructType:
    """A struct with 8-byte fields. In kernels, `from_address(address)` gives the struct."""

    def __init__(self, **fields):
        self.dtype = np.dtype([(k, "f8" if kind == FLOAT else "i8") for k, kind in fields.items()])
        layout = [
            (k, {"type": kind, "offset": 8 * i}) for i, (k, kind) in enumerate(fields.items())
        ]
        record = _PointerRecord(layout, self.dtype.itemsize, True)

        @intrinsic
        def from_address(typing_context, address):
            def emit(context, builder, signature, arguments):
                return builder.inttoptr(arguments[0], context.get_value_type(record))

            return record(types.int64), emit

        self.from_address = from_address


class Struct:
    """An instance of a `StructType`. It keeps the arrays alive whose addresses it holds."""

    def __init__(self, struct_type: StructType) -> None:
        self.fields = np.zeros((), struct_type.dtype)
        self.address: int = self.fields.ctypes.data
        self._arrays: dict[str, np.ndarray] = {}

    def assign(self, values: Mapping[str, np.ndarray | float]) -> None:
        """Set fields. An array must be C-contiguous, and its field receives its address."""
        for name, value in values.items():
            if isinstance(value, np.ndarray):
                if not value.flags.c_contiguous:
                    raise ValueError(f"the array for field {name!r} is not C-contiguous")
                self._arrays[name], value = value, value.ctypes.data
            self.fields[name] = value


@intrinsic(prefer_literal=True)
def allocate_floats(typing_context, count):
    """Return a pointer to `count` (a constant) uninitialised floats on the caller's stack."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context, builder, signature, arguments):
        return cgutils.alloca_once(builder, context.get_value_type(FLOAT), count.literal_value)

    return FLOATS(count), emit
