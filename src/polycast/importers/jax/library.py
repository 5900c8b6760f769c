"""Functions of JAX's library that are traced whole, not through their primitives.

Their bodies guard against overflow and NaN with maxima and choices, or pivot on the input. As one
function each has no false kink, and much tighter bounds.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import jax
import numpy as np
from jax.extend.core import Jaxpr

from polycast.tracing import activations
from polycast.tracing.tensor import RULES, Operand, Tensor, apply_function

type Function = Callable[..., Operand]

_FUNCTIONS: dict[str, list[Function]] = {
    "softplus": [partial(apply_function, name="softplus")],
    "logaddexp": [np.logaddexp],
    "sinc": [np.sinc],
    "xlogy": [RULES["xlogy"]],
    "xlog1py": [RULES["xlog1py"]],
    "inv": [np.linalg.inv],
    "det": [np.linalg.det],
    "solve": [np.linalg.solve, lambda a, b: np.linalg.solve(a, b[..., None])[..., 0]],
}
_REDUCTIONS: dict[str, Function] = {
    "softmax": activations.softmax,
    "log_softmax": activations.log_softmax,
    "logsumexp_impl": activations.logsumexp,
}


def find_library_function(jaxpr: Jaxpr, evaluate: Function) -> Function | None:
    """Return the function that a called jaxpr computes, if it is a known one of JAX's own.

    The name alone does not settle that: options and vmap change the body and keep the name. So a
    candidate must also match `evaluate`, which runs the body, on random numbers.
    """
    name, _, path = str(jaxpr.debug_info.func_src_info).replace("\\", "/").partition(" at ")
    is_real = all(jax.dtypes.issubdtype(aval.dtype, np.floating) for aval in jaxpr.in_avals)
    if "/jax/_src/" not in path or len(jaxpr.outvars) != 1 or not is_real:
        return None
    for function in _iterate_candidates(name.lstrip("_"), jaxpr):
        rng = np.random.default_rng(0)
        samples = [rng.uniform(-2, 2, aval.shape).astype(aval.dtype) for aval in jaxpr.in_avals]
        with suppress(ValueError, TypeError, LookupError):
            expected, actual = evaluate(*samples), function(*samples)
            if actual.shape == expected.shape and np.allclose(actual, expected, 1e-3, 1e-5, True):
                return function
    return None


def _iterate_candidates(name: str, jaxpr: Jaxpr) -> Iterator[Function]:
    yield from _FUNCTIONS.get(name, ())
    for equation in jaxpr.eqns:
        if equation.primitive.name == "reduce_sum" and name in _REDUCTIONS:
            axes = tuple(equation.params["axes"])
            yield partial(_REDUCTIONS[name], axis=axes)
            yield partial(_REDUCTIONS[name], axis=axes, keepdims=True)
        elif equation.primitive.name == "mul" and name in ("elu", "leaky_relu"):
            # The parameter is a literal factor if it was left out, and else the second argument.
            literals = [variable.val for variable in equation.invars if hasattr(variable, "val")]
            options = {"parameter": literals[0]} if literals else {}
            yield partial(_apply_parametric, name, **options)


def _apply_parametric(name: str, x: Operand, parameter: Operand) -> Operand:
    if not isinstance(parameter, Tensor) and np.ndim(parameter) == 0:
        return apply_function(x, name, float(parameter))
    negative = np.minimum(x, 0.0)
    return x - negative + parameter * (np.expm1(negative) if name == "elu" else negative)
