"""JAX functions, and so Flax and Equinox modules, through their jaxpr."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from polycast.base.arrays import as_floats
from polycast.base.errors import ModelError, PolycastError, UnsupportedError, format_list
from polycast.importers.errors import wrap_model_errors
from polycast.importers.jax.interpreter import Interpreter
from polycast.importers.signature import Arguments, format_user_line
from polycast.importers.spec import (
    Example,
    InputSpec,
    ModelSpec,
    OpenShapeError,
    Reference,
    Trace,
    TraceCall,
)
from polycast.tracing.element_types import declare_float_type
from polycast.tracing.folding import Value, collect_obstacles, wrap_constant
from polycast.tracing.guards import reject_swallowed_errors

_NEEDS_VALUE = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def read_spec(source: Callable[..., object], example: Example) -> ModelSpec:
    arguments = Arguments(source, example)
    samples = {
        name: _convert_sample(name, sample, len(arguments.samples) == 1)
        for name, sample in arguments.samples.items()
    }

    def call_source(*inputs: Any) -> list[Any]:
        outputs = arguments.call(source, inputs)
        names[:] = outputs  # JAX would sort a dictionary
        return list(map(jax.numpy.asarray, outputs.values()))

    names: list[str] = []
    try:
        with reject_swallowed_errors(lambda error: isinstance(error, _NEEDS_VALUE)):
            jaxpr = jax.make_jaxpr(partial(call_source))(*samples.values())
    except PolycastError:
        raise
    except Exception as error:
        raise _translate_error(error) from error
    # Run eagerly, a loop would be compiled again in every call.
    has_loop = any(e.primitive.name in ("scan", "while", "cond") for e in jaxpr.eqns)
    function = jax.jit(call_source) if has_loop else call_source

    def evaluate(*inputs: Any) -> dict[str, Any]:
        arrays = [np.asarray(x, s.dtype) for x, s in zip(inputs, samples.values(), strict=True)]
        # An accelerator multiplies matrices in less than float32 by default.
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            outputs = function(*map(jax.device_put, arrays))
        return {name: np.asarray(y, np.float64) for name, y in zip(names, outputs, strict=True)}

    def forward(call: TraceCall) -> Trace:
        for sample in samples.values():
            declare_float_type(call.builder, sample.dtype.name)
        inputs = [
            wrap_constant(call.fixed[name]) if name in call.fixed else Value(x)
            for name, x in zip(samples, call.inputs, strict=True)
        ]
        remedy = "Check that it runs on the example, or rewrite that operation."
        with wrap_model_errors("the JAX function", remedy), np.errstate(all="ignore"):
            results = dict(zip(names, Interpreter(call.builder).run(jaxpr, inputs), strict=True))
        if obstacles := collect_obstacles(results[name] for name in call.requested):
            raise UnsupportedError(
                f"The model's output depends on what polycast cannot expand: "
                f"{format_list(obstacles, 40)}. Rewrite those parts, or choose other outputs."
            )
        outputs = {n: y.operand for n in call.requested if isinstance(y := results[n], Value)}
        return Trace(outputs, Reference(evaluate, [x.astype(float) for x in samples.values()]))

    input_specs = [
        InputSpec(name, x.shape, np.float32 if x.dtype.kind == "V" else x.dtype)
        for name, x in samples.items()
    ]
    return ModelSpec(input_specs, forward, list(names))


def _convert_sample(name: str, sample: Example, is_only: bool) -> Any:
    """Return a sample in the type that JAX computes in: float32 unless jax_enable_x64 is set."""
    if sample is None:
        raise OpenShapeError(
            f"JAX needs a sample of the input {name!r}. Give example=numpy.zeros(n), or for "
            "several inputs a tuple or a dictionary with an array for each."
        )
    kind = sample.dtype.kind if isinstance(sample, np.ndarray | jax.Array) else None
    if kind is None or kind == "c" or (is_only and kind in "iub"):
        sample = as_floats(sample, "The example")
    return np.asarray(sample, jax.dtypes.canonicalize_dtype(sample.dtype))


def _translate_error(error: Exception) -> ModelError:
    summary, location = str(error).strip().partition("\n")[0][:300], format_user_line(error, jax)
    if isinstance(error, _NEEDS_VALUE):
        return UnsupportedError(
            "The model uses the value of an input as a condition, a size, a Python number or a "
            f"NumPy array ({summary}). Use jax.numpy, and jnp.where for choices.{location}"
        )
    return ModelError(
        f"JAX cannot trace the model ({type(error).__name__}: {summary}). Check that jax.jit runs "
        f"it on the example, and that a module is in inference mode.{location}"
    )
