"""Controls as users give them, and the number of steps that they last."""

import os
from typing import Any, TypeGuard

import numpy as np

from polycast.base.arrays import Floats, as_count, as_floats, as_points, require_finite
from polycast.base.errors import InputError, TooLargeError
from polycast.dynamics.systems import SYSTEM_TYPES, System
from polycast.importers import ModelSource

MAX_VALUES = 500_000_000  # stored over all the steps: 4 GB


def is_controller(controls: object) -> TypeGuard[ModelSource]:
    """Whether these are a model from the state to the controls, and not numbers."""
    return (
        callable(controls)
        or hasattr(controls, "predict")
        or isinstance(controls, str | os.PathLike)
    )


def read_schedule(controls: Any, system: System | None = None, n_hidden: int = 0) -> Floats:
    """(starts or 1, steps or 1, controls). Without the system, a flat list is one control."""
    if controls is None:
        return np.empty((1, 1, 0))
    if not hasattr(controls, "axes"):
        controls = as_floats(controls, "controls")
    names = () if system is None else system.input_names[system.n_outputs :]
    if system is not None and n_hidden and (controls.ndim > 1 or len(names) != 1):
        driving = system.input_names[n_hidden:]  # if no state is fed back
        names = driving if controls.shape[-1:] == (len(driving),) else names
    is_row = controls.ndim < 2 and controls.size == len(names) > 0
    if names and hasattr(controls, "axes") and (is_row or controls.ndim == 2):
        controls = as_points(controls, names, "controls")[0]
    array = as_floats(controls, "controls")
    require_finite(array, "controls")
    if array.ndim > 3:
        raise InputError(f"The controls must be (steps, controls), not of shape {array.shape}.")
    if array.ndim < 2:
        array = array.reshape((1, -1) if is_row else (array.size, 1))
    return np.require(array if array.ndim == 3 else array[None], requirements=["C", "W"])


def sample_controls(controls: Any, step: object) -> Floats:
    """The controls at which to trace a step that is not loaded yet."""
    if isinstance(step, SYSTEM_TYPES):
        return np.empty(0)
    schedule = read_schedule(controls)
    return schedule[0, 0] if schedule.size else np.zeros(schedule.shape[2])


def count_steps(
    steps: int | None, schedule: Floats | None, n_starts: int, values_per_step: int
) -> int:
    """The number of steps, if the controls cover them and their values fit in memory."""
    rows, length = (1, 1) if schedule is None else schedule.shape[:2]
    if steps is None and length == 1:
        raise InputError("steps is missing. Give the number of steps with steps= (--steps).")
    count = length if steps is None else as_count(steps, "steps")
    if rows not in (1, n_starts) or (length != 1 and length < count):
        raise InputError(
            f"There are controls for {rows:,} starts and {length:,} steps, but {n_starts:,} and "
            f"{count:,} are needed. Give a row for every step, or one row to hold, as in "
            "[[1, 2]]."
        )
    if (count + 1) * values_per_step > MAX_VALUES:
        raise TooLargeError(
            f"{count:,} steps of {values_per_step:,} values each exceed the limit of "
            f"{MAX_VALUES:,} values. Take at most {max(0, MAX_VALUES // values_per_step - 1):,}, "
            "then continue from the last states."
        )
    return count
