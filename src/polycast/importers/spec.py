"""What an importer hands over: the model's input tensors, and a way to run it on symbols."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from polycast.base.arrays import Floats, format_list
from polycast.base.errors import InputError, ModelError
from polycast.files.access import PathLike
from polycast.tracing.builder import Builder, check_size
from polycast.tracing.tensor import Operand

# One array, or for several inputs a tuple or a dictionary by name. A framework's tensors count.
type Example = Any


class SupportsNormalizeObs(Protocol):
    """A VecNormalize wrapper of Stable-Baselines3."""

    norm_obs: bool


type ObservationStatistics = (
    PathLike | SupportsNormalizeObs | Mapping[str, ArrayLike] | Literal[False]
)


class OpenShapeError(ModelError):
    """The model leaves an input's shape open, and no sample settles it."""


class InputSpec(NamedTuple):
    """An input tensor as the model declares it.

    A length is a number, or else a name or None where it is open; `shape` is None if even the
    rank is open. An input whose `dtype` is not floating can only be fixed.
    """

    name: str
    shape: tuple[int | str | None, ...] | None = None
    dtype: DTypeLike = np.float64

    @property
    def is_real(self) -> bool:
        return np.dtype(self.dtype).kind == "f"

    @property
    def is_open(self) -> bool:
        return self.shape is None or not all(isinstance(axis, int) for axis in self.shape)


class TraceCall(NamedTuple):
    """The arguments of one symbolic run of a model."""

    inputs: list[Operand]  # per input: a tensor if it is real (even if fixed), else an array
    requested: tuple[str, ...]  # the output tensors that are needed; others may be left out
    builder: Builder
    fixed: Mapping[str, NDArray[np.generic]]  # the values of the inputs that are fixed whole


class Reference(NamedTuple):
    """The source on numbers: `evaluate` maps one array per input to output tensors by name."""

    evaluate: Callable[..., Mapping[str, ArrayLike]]
    # For a live object, a sample or None per input. It is compared with its graph near these.
    samples: Sequence[ArrayLike | None] | None = None


class Trace(NamedTuple):
    """The result of one symbolic run: the output tensors or constants by name, in order."""

    outputs: Mapping[str, Operand]
    reference: Reference | None = None


@dataclass(frozen=True)
class ModelSpec:
    """What an importer reads from a source, before any shape or output is selected."""

    inputs: Sequence[InputSpec]
    forward: Callable[[TraceCall], Trace]
    outputs: Sequence[str] = ()  # the output tensors' names, if they are known before a run
    inner: Sequence[str] = ()  # other tensors that `forward` returns if they are requested
    input_names: Sequence[str] | None = None  # one per entry of the real inputs
    output_names: Sequence[str] | None = None  # one per entry of the outputs
    layers: Mapping[str, int] | None = None  # the count of each of its own operations, to show
    limits: Floats | None = None  # (2, entries of the real inputs): what the source clips them to


def split_example(example: Example, names: Sequence[str] | None = None) -> dict[str, Any]:
    """The sample of each input, by name: from a dictionary, a tuple of arrays, or one array.

    Without `names`, one input is called x, and several are called input0, input1 and so on.
    """
    if example is None:
        return {}
    if isinstance(example, Mapping):
        if names is not None and (unknown := [key for key in example if key not in names]):
            raise InputError(
                f"The model has no input {unknown[0]!r}. Use one of: {format_list(names)}."
            )
        return dict(example)
    several = isinstance(example, tuple) and (
        1 < len(example) == len(names or ()) or not all(map(np.isscalar, example))
    )
    parts = example if several else (example,)
    if names is None:
        names = ["x"] if len(parts) == 1 else [f"input{i}" for i in range(len(parts))]
    if len(parts) > len(names):
        raise InputError(
            f"The example has {len(parts)} arrays, but the model's inputs are: "
            f"{format_list(names)}. Give one array for each, in a tuple or a dictionary."
        )
    return dict(zip(names, parts, strict=False))


def resolve_shapes(
    specs: Sequence[InputSpec], samples: Mapping[str, Any], step: bool
) -> list[tuple[int, ...]]:
    """Each input's shape. An open first axis is a batch of one; others need a sample."""
    shapes = {
        s.name: _match_sample_shape(s, samples[s.name], step) for s in specs if s.name in samples
    }
    lengths: dict[Any, int] = {}
    for spec in specs:
        if spec.shape is not None and spec.name in shapes:
            pairs = zip(spec.shape, shapes[spec.name], strict=True)
            lengths |= {axis: length for axis, length in pairs if isinstance(axis, str)}
    for spec in specs:
        for axis in (spec.shape or ())[:1]:
            if isinstance(axis, str):
                lengths.setdefault(axis, 1)
    settled = [
        shapes[s.name] if s.name in shapes else _fill_open_axes(s, lengths, step) for s in specs
    ]
    check_size(sum(map(math.prod, settled)))
    return settled


def _fill_open_axes(spec: InputSpec, lengths: Mapping[Any, int], step: bool) -> tuple[int, ...]:
    shape = [
        axis if isinstance(axis, int) else lengths.get(axis, 1 if step or i == 0 else -1)
        for i, axis in enumerate(spec.shape or ())
    ]
    if spec.shape is None or -1 in shape:
        guess = [10 if length < 0 else length for length in shape] or [1, 10]
        raise OpenShapeError(
            f"The input {spec.name!r} has the open shape {format_shape(spec.shape)}. Give a "
            f"sample input, such as example=numpy.zeros({tuple(guess)}), or on the command "
            f"line --shape {','.join(map(str, guess))}."
        )
    return tuple(shape)


def _match_sample_shape(spec: InputSpec, sample: Example, step: bool) -> tuple[int, ...]:
    """The declared shape, completed by a sample that may lack the batch axis or be flat."""
    try:
        provided, declared = tuple(map(int, np.shape(sample))), spec.shape
    except ValueError as error:
        raise InputError(f"The sample for {spec.name!r} is ragged. Give an array.") from error
    if declared is None:
        return provided
    closed = [axis if isinstance(axis, int) else None for axis in declared]
    for shape in (provided, (1, *provided)):
        # In one-step mode, a sample may cut a sequence of declared length down to one step.
        if len(shape) == len(closed) and all(
            axis in (None, length) or (step and length == 1)
            for axis, length in zip(closed, shape, strict=True)
        ):
            return shape
    if closed and closed[0] is None and (closed.count(None) > 1 or len(provided) > 1):
        closed[0] = 1
    known = math.prod(axis for axis in closed if axis is not None)
    count, left = divmod(math.prod(provided), known or 1)
    flat = sum(length != 1 for length in provided) <= 1
    if flat and not left and closed.count(None) <= 1 and (count == 1 or None in closed):
        return tuple(count if axis is None else axis for axis in closed)
    raise InputError(
        f"The input {spec.name!r} has shape {format_shape(declared)}, but its sample has shape "
        f"{provided}. Give a sample of the model's shape."
    )


def format_shape(shape: Sequence[Any] | None) -> str:
    if shape is None:
        return "(...)"
    return "(" + ", ".join("?" if axis is None else str(axis) for axis in shape) + ")"
