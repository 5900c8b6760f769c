"""The layout of a model's inputs: their shapes and names, and which entries are fixed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Indices, as_floats, as_indices, as_names, require_finite
from polycast.base.errors import InputError, TooLargeError, UnsupportedError, format_list
from polycast.base.names import NameIndex
from polycast.graph.model import Port
from polycast.importers.spec import Example, InputSpec, ModelSpec, resolve_shapes, split_example
from polycast.tracing.builder import Builder
from polycast.tracing.tensor import Operand, Tensor, lift_value

type FixedInputs = Mapping[str, ArrayLike] | Mapping[int, ArrayLike] | Mapping[str | int, ArrayLike]

MAX_ENTRIES = 2**22  # inputs, and outputs


class InputLayout:
    """The tensors that are not fixed whole are concatenated, and their values are the entries."""

    def __init__(
        self,
        spec: ModelSpec,
        example: Example,
        fixed: FixedInputs | None,
        names: Iterable[str] | None,
        step: bool,
    ) -> None:
        if fixed is not None and not isinstance(fixed, Mapping):
            raise InputError(
                f"fixed must be a dictionary, such as {{'mass': 2.0}}; got {fixed!r:.60}."
            )
        self.specs = spec.inputs
        remaining: dict[str | int, ArrayLike] = {k: v for k, v in (fixed or {}).items()}  # noqa: C416
        whole = {
            s.name: _parse_fixed_value(s, remaining.pop(s.name))
            for s in self.specs
            if s.name in remaining
        }
        for name in (s.name for s in self.specs if not s.is_real and s.name not in whole):
            raise UnsupportedError(
                f"The input {name!r} is not real-valued, so a polynomial cannot vary it. Hold "
                f"it constant, with fixed={{{name!r}: values}} or --fix {name}=values."
            )
        samples = {  # a fixed value is its own sample, but one number fills a declared shape
            s.name: whole[s.name]
            for s in self.specs
            if s.name in whole and s.is_open and (s.shape is None or whole[s.name].size != 1)
        }
        self.samples = split_example(example, [s.name for s in self.specs])
        shapes = resolve_shapes(self.specs, samples | self.samples, step)
        self.shapes = {s.name: shape for s, shape in zip(self.specs, shapes, strict=True)}
        self.whole = {k: _reshape_fixed_value(k, v, self.shapes[k]) for k, v in whole.items()}

        self.entries: dict[str, slice] = {}
        count = 0
        for name, shape in self.shapes.items():
            if name not in whole:
                self.entries[name] = slice(count, count := count + math.prod(shape))
        check_entry_count(count, "inputs")
        self.names = self._get_declared_names(spec, count)
        self.deferred_names = None if names is None else list(map(str, as_item_list(names)))
        if self.deferred_names is not None and len(self.deferred_names) == count:
            self.names, self.deferred_names = as_names(self.deferred_names, count, "x"), None

        self.fixed_indices = self._find_fixed_entries(list(remaining))
        self.fixed_values = np.array([_parse_fixed_number(*item) for item in remaining.items()])
        self.is_free = np.ones(count, bool)
        self.is_free[self.fixed_indices] = False
        # In one-step mode: the entries that were a layer's initial state, and their state indices.
        self.state_entries = self.state_indices = np.empty(0, np.int64)

    def _get_declared_names(self, spec: ModelSpec, count: int) -> tuple[str, ...]:
        real = [s.name for s in self.specs if s.is_real]
        sizes = [math.prod(self.shapes[name]) for name in real]
        if spec.input_names is None or len(spec.input_names) != sum(sizes):
            return as_names(None, count, "x")
        is_entry = np.repeat([name in self.entries for name in real], sizes)
        names = as_names(spec.input_names, len(is_entry), "x")
        return tuple(names[index] for index in np.flatnonzero(is_entry))

    def _find_fixed_entries(self, keys: Sequence[str | int]) -> Indices:
        texts = [key for key in keys if isinstance(key, str)]
        index = NameIndex(self.names if texts else (), "fixed")
        for name in (key for key in texts if index.find(key) is None):
            raise InputError(
                f"The model has no input {name!r}. In fixed= or --fix, use a tensor "
                f"({format_list(list(self.shapes))}) or one entry ({format_list(self.names)})."
            )
        return np.array(as_indices(keys, self.names, "fixed"), np.int64)

    @property
    def n_free(self) -> int:
        return int(self.is_free.sum())

    def convert_to_state(self, initial_indices: Indices) -> None:
        """Make the inputs that were a layer's initial state part of the state."""
        self.state_indices = np.flatnonzero(initial_indices < self.n_free)
        self.state_entries = np.flatnonzero(self.is_free)[initial_indices[self.state_indices]]
        self.is_free[self.state_entries] = False

    def build_tensors(self, builder: Builder, n_states: int) -> list[Operand]:
        """Return `TraceCall.inputs`, for a graph whose first `n_states` inputs are a state."""
        indices = np.empty(len(self.is_free), np.int64)
        indices[self.is_free] = n_states + np.arange(self.n_free)
        indices[self.fixed_indices] = builder.add_constant(self.fixed_values)
        indices[self.state_entries] = self.state_indices
        tensors: list[Operand] = []
        for spec in self.specs:
            if spec.name in self.entries:
                part = indices[self.entries[spec.name]]
                tensors.append(Tensor(builder, part.reshape(self.shapes[spec.name])))
            else:
                value = self.whole[spec.name]
                tensors.append(lift_value(value, builder) if spec.is_real else value)
        return tensors

    def get_ports(self) -> list[Port]:
        return [
            Port(name, self.shapes[name] if is_free.all() else (int(is_free.sum()),))
            for name, part in self.entries.items()
            if (is_free := self.is_free[part]).any()
        ]

    def get_narrowest_dtype(self) -> np.dtype[np.floating]:
        dtypes: list[np.dtype] = [
            np.dtype(spec.dtype) for spec in self.specs if spec.name in self.entries
        ]
        return min(dtypes, key=lambda dtype: dtype.itemsize)

    def get_final_names(self, n_states: int) -> tuple[str, ...]:
        """`names` may cover every entry, the free ones, or the state and the free ones."""
        states, names = as_names(None, n_states, "h"), self.deferred_names
        if names is None:
            return states + tuple(self.names[i] for i in np.flatnonzero(self.is_free))
        if n_states and len(names) == n_states + self.n_free:
            return as_names(names, n_states + self.n_free, "x")
        return states + as_names(names, self.n_free, "x")


def check_entry_count(count: int, description: str) -> None:
    if count > MAX_ENTRIES:
        raise TooLargeError(
            f"The model has {count:,} {description}, past the limit of {MAX_ENTRIES:,}. "
            "Use a smaller input, or one sample instead of a batch."
        )


def as_item_list(items: Any) -> list[str | int]:
    """Return a collection as a list, and a single name or index as a list of one."""
    is_single = isinstance(items, str) or not np.iterable(items)
    return [items] if is_single else list(items)


def _parse_fixed_value(spec: InputSpec, value: ArrayLike) -> NDArray[np.generic]:
    parameter = f"The fixed input {spec.name!r}"
    real = as_floats(value, parameter)
    require_finite(real, parameter)
    if spec.is_real:
        return real.copy()
    with np.errstate(invalid="ignore"):
        cast = real.astype(spec.dtype)
    if (cast != real).any():
        raise InputError(f"{parameter} has type {cast.dtype}. Give it whole numbers in that range.")
    return cast


def _parse_fixed_number(key: str | int, value: ArrayLike) -> float:
    return float(_reshape_fixed_value(key, _parse_fixed_value(InputSpec(str(key)), value), ()))


def _reshape_fixed_value(
    name: str | int, value: NDArray[np.generic], shape: tuple[int, ...]
) -> NDArray[np.generic]:
    if value.size == math.prod(shape):
        return value.reshape(shape)
    if value.size == 1:
        return np.full(shape, value.item(), value.dtype)
    raise InputError(
        f"The fixed input {name!r} takes {math.prod(shape)} values, but got {value.size}. "
        "Give that many, or one for all."
    )
