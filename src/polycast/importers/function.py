"""Plain NumPy functions, traced by calling them on symbolic tensors."""

import copy
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np

from polycast.base.errors import ModelError, PolycastError, UnsupportedError
from polycast.importers.namespace import copy_for_tracing
from polycast.importers.signature import Arguments, format_user_line
from polycast.importers.spec import Example, InputSpec, ModelSpec, Reference, Trace, TraceCall
from polycast.tracing.element_types import ObstacleError
from polycast.tracing.guards import SwallowedError, guard_numpy_trace
from polycast.tracing.tensor import NeedsValueError, lift_value


def read_spec(source: Callable[..., object], example: Example) -> ModelSpec:
    arguments = Arguments(source, example)
    samples = arguments.samples

    def evaluate(*inputs: Any) -> dict[str, Any]:
        return arguments.call(source, [x[()] for x in inputs])

    def trace(call: TraceCall, writable: bool) -> Trace:
        function = copy_for_tracing(source, call.builder if writable else None)
        inputs = [
            call.fixed[name][()] if writable and name in call.fixed else x
            for name, x in zip(samples, call.inputs, strict=True)
        ]
        try:
            with guard_numpy_trace(call.builder):
                outputs = arguments.call(function, list(map(copy.copy, inputs)))  # it may write
                results = {
                    name: lift_value(outputs[name], call.builder)
                    for name in call.requested or outputs
                }
        except Exception as error:
            raise _translate_error(error) from error
        return Trace(results, Reference(evaluate, list(samples.values())))

    def forward(call: TraceCall) -> Trace:
        try:
            return trace(call, writable=False)
        except NeedsValueError, SwallowedError:  # it may write into an array that it made
            return trace(call, writable=True)

    names: list[str] = []  # if they are known now, only the selected outputs need to be sound
    if all(sample is not None for sample in samples.values()):
        outputs = {}
        is_out_of_bounds = False  # JAX would clamp the index, and so compute another function
        try:
            with np.errstate(all="ignore"):
                outputs = evaluate(*(np.array(x, dtype=np.float64) for x in samples.values()))
        except Exception as error:  # tracing reports a failure better
            is_out_of_bounds = isinstance(error, IndexError)
        if not is_out_of_bounds and _is_jax_function(source, arguments, outputs):
            from polycast.importers import jax

            return jax.read_spec(source, example)
        if not any(hasattr(y, "detach") for y in outputs.values()):
            names += outputs
        if not names and (tensors := _convert_example_to_torch(source, arguments)):
            from polycast.importers import torch

            return torch.read_spec(source, tensors)
    return ModelSpec([InputSpec(name) for name in samples], forward, names)


def _is_jax_function(function: Any, arguments: Arguments, outputs: dict[str, Any]) -> bool:
    """Whether a function returned JAX arrays as `outputs`, or runs only on them, as x.at[] does."""
    if (jax := sys.modules.get("jax")) is None:
        return False
    if not outputs:
        with suppress(Exception):
            samples = [jax.numpy.asarray(x, float) for x in arguments.samples.values()]
            outputs = arguments.call(function, samples)
    return any(isinstance(y, jax.Array) for y in jax.tree.leaves(list(outputs.values())))


def _convert_example_to_torch(function: Any, arguments: Arguments) -> Any:
    """The example as torch tensors, for a function that computes with PyTorch."""
    if (torch := sys.modules.get("torch")) is None:
        return None
    for dtype, batch in product((torch.float64, torch.float32), ((), (None,))):
        with suppress(Exception), torch.no_grad():
            tensors = [
                torch.tensor(np.asarray(x), dtype=dtype)[batch] for x in arguments.samples.values()
            ]
            arguments.call(function, [x.clone() for x in tensors])
            return arguments.as_example(tensors)
    return None


def _translate_error(error: Exception) -> PolycastError:
    """The error that tracing met, with the line of the user's code where it arose."""
    location = format_user_line(error, np)
    # NumPy reports a failed float(tensor) as a ValueError, with ours as its cause.
    cause: BaseException = error
    while cause.__cause__ is not None and not isinstance(cause, UnsupportedError):
        cause = cause.__cause__
    cause = cause if isinstance(cause, UnsupportedError) else error
    if isinstance(cause, ObstacleError):
        return ObstacleError(cause.reason, location)
    if isinstance(cause, PolycastError):
        return type(cause)(f"{cause}{location}")
    return ModelError(
        f"The function fails on a symbolic input ({type(error).__name__}: {error}). Check that it "
        f"runs on the example, and computes with just one of NumPy, PyTorch and JAX.{location}"
    )
