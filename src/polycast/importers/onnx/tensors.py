"""ONNX's element types, and its stored tensors as arrays."""

import math
import os
from functools import cache
from pathlib import Path

import numpy as np

from polycast.base.errors import ModelError, UnsupportedError
from polycast.importers.onnx.schema import Message, parse_message
from polycast.tracing.builder import check_size

FLOAT, INT64, BOOL, FLOAT16, DOUBLE, BFLOAT16 = 1, 7, 9, 10, 11, 16

# The element types that NumPy has, by their ONNX codes.
NUMPY_TYPES = {
    code: np.dtype(name)
    for code, name in {
        1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8",
        12: "u4", 13: "u8",
    }.items()
}  # fmt: skip
TYPE_CODES = {dtype: code for code, dtype in NUMPY_TYPES.items()}
_NOT_REAL = (0, 8, 14, 15)  # undefined, string and complex
_NARROW_INTEGERS = (21, 22, 25, 26)  # of four and two bits
_FIELDS = {FLOAT: "float_data", DOUBLE: "double_data", INT64: "int64_data", 6: "int32_data"}
_EXTERNAL = 1


def get_storage_type(code: int) -> np.dtype:
    """The NumPy type that holds every value of an element type exactly."""
    if code in _NOT_REAL:
        raise UnsupportedError("a tensor that holds no real numbers")
    return NUMPY_TYPES.get(code, np.dtype("i1" if code in _NARROW_INTEGERS else "f4"))


@cache
def get_type_name(code: int) -> str:
    if code in NUMPY_TYPES:
        return str(NUMPY_TYPES[code].name)
    return "bfloat16" if code == BFLOAT16 else f"the ONNX type {code}"


def read_tensor(tensor: Message, directory: Path | None) -> np.ndarray:
    """External data may come only from inside `directory`."""
    code, dtype, shape = tensor.data_type, get_storage_type(tensor.data_type), tuple(tensor.dims)
    if min(shape, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has a negative length")
    if tensor.data_location == _EXTERNAL:
        raw = _read_external_bytes(tensor, directory, max_bytes=math.prod(shape) * dtype.itemsize)
    else:
        raw = tensor.raw_data
    if raw and code in NUMPY_TYPES:
        return np.frombuffer(raw, dtype.newbyteorder("<")).reshape(shape)
    if code in _FIELDS:
        return np.array(getattr(tensor, _FIELDS[code]), dtype).reshape(shape)
    return _read_packed(tensor, raw).astype(dtype)


def _read_packed(tensor: Message, raw: bytes) -> np.ndarray:
    import onnx

    if math.prod(tensor.dims) > 8 * (tensor.ByteSize() + len(raw)):
        raise ValueError(f"the tensor {tensor.name!r} declares more data than it holds")
    inline = parse_message("TensorProto", tensor.SerializeToString())
    inline.data_location = 0
    if raw:
        inline.raw_data = raw
    return onnx.numpy_helper.to_array(onnx.TensorProto.FromString(inline.SerializeToString()))


def read_sparse_tensor(sparse: Message, directory: Path | None) -> np.ndarray:
    values, indices = read_tensor(sparse.values, directory), read_tensor(sparse.indices, directory)
    check_size(math.prod(sparse.dims))
    array = np.zeros(tuple(sparse.dims), values.dtype)
    array.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, array.shape)] = (
        values
    )
    return array


def _read_external_bytes(tensor: Message, directory: Path | None, max_bytes: int) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries["location"]
    if directory is None:
        raise ModelError("The model's weights are in another file. Give the model's path instead.")
    path = Path(os.path.realpath(directory / location))  # follows links, so none can lead outside
    if not path.is_relative_to(os.path.realpath(directory)):
        raise ModelError(
            f"The model asks for weights in {location!r}, outside its own directory. Save it again "
            "with its weights in the file or beside it, and not behind a link."
        )
    if not path.is_file():
        raise ModelError(
            f"The model's weights file {location!r} is missing. Put it in {directory}."
        )
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", max_bytes))
    available = path.stat().st_size - offset
    if min(offset, length, available) < 0 or ("length" in entries and length > available):
        raise ModelError(f"The weights file {location!r} is cut short. Copy or export it again.")
    with open(path, "rb") as stream:
        stream.seek(offset)
        return stream.read(min(length, max_bytes, available))
