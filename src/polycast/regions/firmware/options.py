"""The arguments of `approximate` that concern the target chip."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats, as_count, as_indices
from polycast.base.errors import InputError
from polycast.ir.scales import validate_scale
from polycast.regions.approximation.request import Request

type MonotoneLike = int | str | Sequence[int | str] | Mapping[int | str, int | str]

_SIGNS: dict[object, int] = {1: 1, -1: -1, "increasing": 1, "decreasing": -1}


@dataclass(frozen=True, eq=False)
class FirmwareOptions:
    """`monotone` pairs an input with 1 for increasing, -1 for decreasing, or 0 for as the model."""

    input_scale: Floats | None = None
    output_scale: Floats | None = None
    max_bytes: int | None = None
    monotone: tuple[tuple[int, int], ...] = ()

    @classmethod
    def from_arguments(
        cls,
        request: Request,
        input_scale: ArrayLike | None,
        output_scale: ArrayLike | None,
        max_bytes: int | None,
        monotone: MonotoneLike | None,
    ) -> Self | None:
        """Check the arguments. Return None if `request` needs no search for a chip."""
        model, is_integer = request.model, request.precision == "int32"
        if not is_integer and not (input_scale is None and output_scale is None):
            raise InputError('input_scale and output_scale need precision="int32" (--precision).')
        directions = () if monotone is None else _parse_monotone(monotone, model.input_names)
        if not is_integer and max_bytes is None and not directions:
            return None
        if request.tolerance is None:
            raise InputError("max_bytes (--max-bytes) and monotone (--monotone) need tol (--tol).")
        if max_bytes is not None and request.precision is None:
            raise InputError(
                'max_bytes (--max-bytes) needs precision (--precision), such as "int32".'
            )
        return cls(
            validate_scale(input_scale, model.input_names, "input_scale"),
            validate_scale(output_scale, model.output_names, "output_scale"),
            None if max_bytes is None else as_count(max_bytes, "max_bytes", 1),
            directions,
        )


def _parse_monotone(monotone: MonotoneLike, names: Sequence[str]) -> tuple[tuple[int, int], ...]:
    if isinstance(monotone, bool | np.bool_):
        return tuple((i, 0) for i in range(len(names))) if monotone else ()
    if not isinstance(monotone, Mapping):
        return tuple((i, 0) for i in as_indices(monotone, names, "monotone"))
    for key, direction in monotone.items():
        if not isinstance(direction, str | int | float) or direction not in _SIGNS:
            raise InputError(
                f'monotone[{key!r}] is {direction!r:.40}; expected "increasing" or "decreasing".'
            )
    indices = as_indices(list(monotone), names, "monotone")
    return tuple(zip(indices, map(_SIGNS.__getitem__, monotone.values()), strict=True))
