"""Run a jaxpr on symbolic tensors. Calls are inlined, and loops are unrolled."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from polycast.base.errors import ModelError, TooLargeError, UnsupportedError
from polycast.importers.jax.library import find_library_function
from polycast.importers.jax.primitives import (
    IGNORED_PARAMETERS,
    INDEXING,
    RULES,
    Function,
    apply_indexing,
    apply_scatter_add,
)
from polycast.tracing.builder import Builder, check_size
from polycast.tracing.element_types import ObstacleError
from polycast.tracing.folding import (
    Blocked,
    Kind,
    Value,
    apply_typed_rule,
    collect_obstacles,
    wrap_constant,
)
from polycast.tracing.numpy_rules.choices import select_by_index
from polycast.tracing.tensor import Operand

type Result = Value | Blocked

MAX_ITERATIONS = 20_000

# A primitive that calls a function, and the parameter that holds it. A custom derivative is not
# used: polycast differentiates the function itself.
_CALLS = {
    "jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr", "core_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr", "custom_vmap_call": "call",
}  # fmt: skip
_RANDOM = Blocked(("random numbers (use the deterministic or inference mode)",))


def _wrap_stored(array: Any) -> Result:
    if jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
        return _RANDOM
    if np.iscomplexobj(array):
        return Blocked(("complex numbers",))
    return wrap_constant(array)


class Interpreter:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.constants: dict[Any, list[Result]] = {}  # by jaxpr, so that loops share their weights
        self.functions: dict[Any, Function | None] = {}  # by jaxpr, for JAX's own functions
        self.control_flow = {
            "scan": self._run_scan,
            "while": self._run_while,
            "cond": self._run_cond,
        }

    def run(self, jaxpr: Jaxpr, inputs: Sequence[Result]) -> list[Result]:
        if jaxpr not in self.constants:
            self.constants[jaxpr] = list(map(_wrap_stored, jaxpr.consts))
            stored = (v.known for v in self.constants[jaxpr] if isinstance(v, Value))
            if any(array.size > 1 and np.isnan(array).any() for array in stored):
                raise ModelError("The model's weights hold NaN. Train the model again.")
        variables = (*jaxpr.constvars, *jaxpr.invars)
        values = dict(zip(variables, (*self.constants[jaxpr], *inputs), strict=True))

        def get_value(variable: Var | Literal) -> Result:
            if isinstance(variable, Literal):
                return _wrap_stored(np.asarray(variable.val, variable.aval.dtype))
            return values[variable]

        for equation in jaxpr.eqns:
            results = self._run_equation(equation, list(map(get_value, equation.invars)))
            values |= dict(zip(equation.outvars, results, strict=True))
        return list(map(get_value, jaxpr.outvars))

    def _run_equation(self, equation: JaxprEqn, inputs: list[Result]) -> Sequence[Result]:
        name = equation.primitive.name
        operands = [value for value in inputs if isinstance(value, Value)]
        obstacles, is_varying = collect_obstacles(inputs), any(v.known is None for v in operands)
        try:
            if name in _CALLS:
                body = equation.params[_CALLS[name]]
                if is_varying and body not in self.functions:
                    self.functions[body] = find_library_function(body, partial(_evaluate, body))
                if not is_varying or (function := self.functions[body]) is None:
                    return self.run(body, inputs)
                if not obstacles:
                    return self._apply(equation, Kind.GENERAL, function, operands)
            elif name in self.control_flow:
                return self.control_flow[name](equation, inputs)
            elif name.startswith(("random_", "threefry", "rng_")):
                obstacles += _RANDOM.obstacles
            elif (rule := _find_rule(equation)) is not None:
                if not obstacles:
                    return self._apply(equation, *rule, operands)
            elif not (obstacles or is_varying or equation.effects or "callback" in name):
                return _run_in_jax(equation, operands)
            else:
                obstacles += (
                    type(equation.params["_prim"]).__name__ if "_prim" in equation.params else name,
                )
        except ObstacleError as error:
            obstacles += (f"{name} with {error.reason}",)
        except UnsupportedError as error:
            obstacles += (f"{name}: {error}",)
        return [Blocked(obstacles)] * len(equation.outvars)

    def _apply(
        self, equation: JaxprEqn, kind: Kind, function: Function, operands: Sequence[Value]
    ) -> Sequence[Value]:
        dtypes = [variable.aval.dtype for variable in equation.outvars]
        for variable in equation.outvars:
            check_size(variable.aval.size)
        is_cast = equation.primitive.name == "convert_element_type"
        with self.builder.use_label(equation.params.get("name") or equation.primitive.name):
            values = apply_typed_rule(kind, function, operands, dtypes, self.builder, is_cast)
        for value, variable in zip(values, equation.outvars, strict=True):
            if value.exact.shape != variable.aval.shape:
                raise ObstacleError(f"the shape {value.exact.shape} for {variable.aval.shape}")
        return values

    def _move(self, function: Function, values: Sequence[Result], dtype: Any) -> Result:
        """Apply a function that only moves the values."""
        if obstacles := collect_obstacles(values):
            return Blocked(obstacles)
        operands = [value for value in values if isinstance(value, Value)]
        return apply_typed_rule(Kind.EXACT, function, operands, [dtype], self.builder)[0]

    def _run_scan(self, equation: JaxprEqn, inputs: list[Result]) -> list[Result]:
        """The inputs are constants, a carry and sequences; the outputs a carry and sequences. A
        sequence has one more axis than the body sees."""
        body, length = equation.params["jaxpr"], equation.params["length"]
        _check_iterations(length)
        n_shared, n_carried = (
            sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))
            for outer, inner in ((equation.invars, body.invars), (equation.outvars, body.outvars))
        )
        constants, carry = inputs[: n_shared - n_carried], inputs[n_shared - n_carried : n_shared]
        sequences = list(zip(inputs, equation.invars, strict=True))[n_shared:]
        rows: list[list[Result]] = []
        direction = -1 if equation.params["reverse"] else 1
        for t in range(length)[::direction]:
            slices = [self._move(lambda x, t=t: x[t], [x], v.aval.dtype) for x, v in sequences]
            with self.builder.check_repetition(length - 2 if len(rows) == 1 else 0):
                results = self.run(body, [*constants, *carry, *slices])
            carry = results[:n_carried]
            rows.append(results[n_carried:])
        return carry + [
            self._move(
                lambda *parts: np.stack(parts), [row[i] for row in rows[::direction]], aval.dtype
            )
            if rows
            else wrap_constant(np.zeros(aval.shape, aval.dtype))
            for i, aval in enumerate(variable.aval for variable in equation.outvars[n_carried:])
        ]

    def _run_while(self, equation: JaxprEqn, inputs: list[Result]) -> list[Result]:
        first = equation.params["cond_nconsts"]
        second = first + equation.params["body_nconsts"]
        carry, iteration = inputs[second:], 0
        while True:
            (condition,) = self.run(equation.params["cond_jaxpr"], inputs[:first] + carry)
            if isinstance(condition, Blocked):
                return [condition] * len(carry)
            if condition.known is None:
                raise ObstacleError("a condition that depends on the input (use lax.scan)")
            if not condition.known:
                return carry
            _check_iterations(iteration := iteration + 1)
            carry = self.run(equation.params["body_jaxpr"], inputs[first:second] + carry)

    def _run_cond(self, equation: JaxprEqn, inputs: list[Result]) -> list[Result]:
        """If the index depends on the input, every branch is traced and the result is a choice."""
        (index, *arguments), branches = inputs, equation.params["branches"]
        if isinstance(index, Value) and index.known is not None:
            return self.run(branches[int(index.known)], arguments)

        def select(index: Operand, *cases: Operand) -> Operand:
            return select_by_index(np.stack(cases, axis=-1), index)

        columns = zip(*(self.run(branch, arguments) for branch in branches), strict=True)
        pairs = zip(columns, equation.outvars, strict=True)
        return [self._move(select, [index, *cases], v.aval.dtype) for cases, v in pairs]


def _evaluate(jaxpr: Jaxpr, *inputs: Operand) -> Operand:
    """Return the one output of a jaxpr on numbers, or NaN if it is blocked."""
    (result,) = Interpreter(Builder(1)).run(jaxpr, list(map(wrap_constant, inputs)))
    return result.known if isinstance(result, Value) else np.array(np.nan)


def _find_rule(equation: JaxprEqn) -> tuple[Kind, Function] | None:
    name = equation.primitive.name
    if name in INDEXING:
        return Kind.EXACT, partial(apply_indexing, equation)
    if name == "scatter-add":
        return Kind.GENERAL, partial(apply_scatter_add, equation)
    if name not in RULES:
        return None
    parameters = {k: v for k, v in equation.params.items() if k not in IGNORED_PARAMETERS}
    return RULES[name].kind, partial(RULES[name].function, **parameters)


def _run_in_jax(equation: JaxprEqn, operands: Sequence[Value]) -> list[Result]:
    """A primitive without a rule, such as iota or floor, gives constants as JAX computes them."""
    pairs = zip(operands, equation.invars, strict=True)
    arguments = [np.asarray(value.known, variable.aval.dtype) for value, variable in pairs]
    results = equation.primitive.bind(*arguments, **equation.params)
    return list(map(_wrap_stored, results if equation.primitive.multiple_results else [results]))


def _check_iterations(count: int) -> None:
    if count > MAX_ITERATIONS:
        raise TooLargeError(
            f"A loop in the model runs more than {MAX_ITERATIONS:,} times. Use a shorter sequence."
        )
