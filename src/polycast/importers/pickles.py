"""Read the data in a pickle without unpickling it.

The opcodes are parsed by `pickletools`, and objects are described, never built: nothing is imported
and nothing is called. Only NumPy arrays and PyTorch tensors are then decoded, from their bytes.
"""

import io
import math
import pickletools
import zipfile
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polycast.importers.containers import read_member

type Item = Any  # a number, text, bytes, a container of items, or a Record


@dataclass(eq=False)
class Record:
    """A reference to a class or function, or a call of one, as a pickle describes it."""

    name: str  # with its module
    arguments: tuple[Item, ...] = ()
    state: Item = None
    items: dict[Item, Item] = field(default_factory=dict)  # if it is a mapping

    def __setitem__(self, key: Item, value: Item) -> None:
        self.items[key] = value


_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = ("INT", "LONG", "FLOAT", "STRING", "UNICODE", "BYTES", "BYTEARRAY")


def parse_pickle(data: bytes) -> Item:
    """Return the description of a pickle of protocol 2 or later."""
    stack: list[Item] = []
    marks: list[int] = []
    memo: dict[int, Item] = {}

    def pop_items(start: int) -> list[Item]:
        items, stack[start:] = stack[start:], []
        return items

    for opcode, argument, _ in pickletools.genops(data):
        match name := opcode.name:
            case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                pass
            case "MARK":
                marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                memo[len(memo) if argument is None else int(argument)] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[int(argument or 0)])
            case "POP" | "POP_MARK":
                pop_items(-1 if name == "POP" else marks.pop())
            case "EMPTY_LIST" | "EMPTY_SET" | "EMPTY_DICT":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "TUPLE1" | "TUPLE2" | "TUPLE3" | "TUPLE" | "FROZENSET":
                stack.append(
                    tuple(pop_items(-int(name[-1]) if name[-1].isdigit() else marks.pop()))
                )
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = pop_items(-1 if name == "APPEND" else marks.pop())
                if isinstance(stack[-1], list):
                    stack[-1] += items
            case "SETITEM" | "SETITEMS":
                items = pop_items(-2 if name == "SETITEM" else marks.pop())
                for key, value in zip(items[::2], items[1::2], strict=True):
                    stack[-1][key if isinstance(key, str) else id(key)] = value
            case "GLOBAL":
                stack.append(Record(str(argument).replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Record(".".join(pop_items(-2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = pop_items(-3 if name == "NEWOBJ_EX" else -2)
                stack.append(Record(function.name, arguments))
            case "BUILD":
                state = stack.pop()
                stack[-1].state = state
            case "BINPERSID":
                stack.append(Record("persistent_id", stack.pop()))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if any(literal in name for literal in _LITERALS):
                stack.append(argument)
            case _:
                raise ValueError(f"the pickle opcode {name} is not supported")
    return stack.pop()


def get_mapping(item: Item) -> dict[str, Item]:
    """Return the entries of a dict or an OrderedDict."""
    return dict(item.items if isinstance(item, Record) else item)


def decode_array(item: Item) -> NDArray[np.generic]:
    """Return a pickled NumPy array, NumPy scalar or Python number as an array."""
    if not isinstance(item, Record):
        return np.asarray(item if isinstance(item, int | float) else None, np.float64)
    match item.name.rpartition(".")[2]:
        case "_reconstruct":
            _, shape, dtype, is_fortran, data = item.state
            order = "F" if is_fortran else "C"
        case "_frombuffer":
            data, dtype, shape, order = item.arguments
        case "scalar":
            (dtype, data), shape, order = item.arguments, (), "C"
        case _:
            raise ValueError(f"{item.name} is not an array")
    flat = np.frombuffer(data, decode_dtype(dtype))
    return flat.reshape(shape[::-1]).T if order == "F" else flat.reshape(shape)


def decode_dtype(item: Item) -> np.dtype[np.generic]:
    dtype: np.dtype[np.generic] = np.dtype(str(item.arguments[0])).newbyteorder(item.state[1])
    if dtype.kind not in "biuf":
        raise ValueError(f"an array has the type {dtype}")
    return dtype


_STORAGE_TYPES = {"torch.FloatStorage": "<f4", "torch.DoubleStorage": "<f8"}


class TorchArchive:
    """What torch.save writes: a zip of data.pkl, and one file of raw bytes per storage."""

    def __init__(self, file: str | io.BytesIO) -> None:
        self.archive = zipfile.ZipFile(file)
        (name,) = (name for name in self.archive.namelist() if name.endswith("/data.pkl"))
        self.directory = name.removesuffix("data.pkl")
        self.content = parse_pickle(read_member(self.archive, name))

    def read_tensor(self, item: Item) -> NDArray[np.floating]:
        """Return a float32 or float64 tensor of `content` as an array."""
        storage, offset, shape, strides = item.arguments[:4]
        _, storage_type, key, *_ = storage.arguments
        if storage_type.name not in _STORAGE_TYPES:
            raise ValueError(f"a tensor is a {storage_type.name}; expected float32 or float64")
        data = read_member(self.archive, f"{self.directory}data/{key}")
        size = np.dtype(dtype := _STORAGE_TYPES[storage_type.name]).itemsize
        if math.prod(shape) * size > len(data):
            raise ValueError(f"a tensor of shape {shape} has only {len(data)} bytes")
        return np.ndarray(shape, dtype, data, offset * size, [step * size for step in strides])
