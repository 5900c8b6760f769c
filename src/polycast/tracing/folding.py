"""Constant folding, for every importer that interprets a list of operations.

A proof takes each weight as known to 16 ulps. An operation on constants is therefore folded only
while that stays true. Otherwise it stays in the graph, where the proof bounds its rounding.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from polycast.base.symbolic import find_symbolic
from polycast.graph.evaluate import evaluate_graph
from polycast.tracing.builder import Builder
from polycast.tracing.element_types import ObstacleError, check_float_type, check_integer_range
from polycast.tracing.tensor import Operand, Tensor, finish_graph, lift_value
from polycast.tracing.verbatim import mark_verbatim


class Kind(Enum):
    """What an operation does to numbers, which decides how it is folded."""

    SHAPE = auto()  # reads only shapes and types
    CONSTANT = auto()  # has no rule for tensors, as floor has none
    EXACT = auto()  # moves, selects or compares numbers
    PRODUCT = auto()  # rounds once, and keeps relative errors small
    SUM = auto()  # rounds once, but can cancel the digits of operands that were rounded
    POWER = auto()  # its exponent becomes a function's parameter, which must be exact
    MATMUL = auto()  # only multiplies its first two operands, which need no float64 copy first
    GENERAL = auto()


# The roundings that a folded result may hold; the layers' own products take some of the 16 ulps.
MAX_ROUNDINGS = {Kind.PRODUCT: 4, Kind.SUM: 1}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, or a list of tensors, that flows along an edge of the source's graph.

    A constant has two forms. `known` is what the source computes in its own precision, for shapes
    and indices. `exact` is for arithmetic: an array within `roundings` ulps of the real number, or
    else a symbolic tensor, so that the graph holds the work.
    """

    exact: Operand
    known: Operand = None  # None if the value depends on a free input
    is_real: bool = True  # whether its element type is a floating one
    roundings: int = 0

    @cached_property
    def operand(self) -> Operand:
        """`exact` as rules take it: real arrays in float64, and stored matrices marked verbatim."""
        if not (self.is_real and isinstance(self.exact, np.ndarray)):
            return self.exact
        if self.exact.ndim > 1 and self.roundings == 0:
            return mark_verbatim(self.exact)
        return self.exact.astype(np.float64, copy=False)


@dataclass(frozen=True)
class Blocked:
    """A value that cannot be computed. It flows on, so that one pass finds every obstacle."""

    obstacles: tuple[str, ...]
    varies: bool = True  # whether it would depend on a free input


def collect_obstacles(values: Iterable[object]) -> tuple[str, ...]:
    """Return the distinct obstacles of the blocked values, in order."""
    blocked = [value for value in values if isinstance(value, Blocked)]
    return tuple(dict.fromkeys(obstacle for value in blocked for obstacle in value.obstacles))


type Run = Callable[[list[Operand]], Sequence[Operand]]


def fold_operation(
    kind: Kind,
    operands: Sequence[Value],
    run: Run,
    native: Sequence[Value] | None,
    builder: Builder,
    rounding_count: int = 1,
) -> tuple[Sequence[Operand], int] | None:
    """Apply an operation, and return its results' `exact` forms and their roundings.

    `run` is the operation's rule, with one argument per operand. `native` holds the results in the
    source's own precision if every operand is constant; None is returned if they stand as they are.
    """
    reals = [value for value in operands if value.is_real]
    roundings = max((value.roundings for value in reals), default=0)
    lifted: Sequence[Value] = ()
    if native is not None:
        if kind is Kind.CONSTANT or not any(value.is_real for value in native):
            if roundings:
                _check_unambiguous(operands, run, native)
            return None
        if kind is Kind.EXACT:
            if all(value.exact is value.known for value in reals):
                return None
        else:
            roundings = sum(value.roundings for value in reals) + rounding_count
            if roundings > MAX_ROUNDINGS.get(kind, 0):
                lifted = reals[:1] or operands[:1]
    elif (
        kind in (Kind.MATMUL, Kind.GENERAL) and find_symbolic([v.exact for v in reals[:2]]) is None
    ):
        lifted = reals[:1]  # as in A B + x, where A B must not be folded
    if kind is Kind.POWER or (kind is Kind.EXACT and native is None):
        lifted = [*lifted, *filter(_is_rounded, reals)]  # such as an exponent or a clip's limit
    arguments: list[Operand] = []
    for position, value in enumerate(operands):
        is_stored = value.is_real and value.roundings == 0 and isinstance(value.exact, np.ndarray)
        if value in lifted:
            arguments.append(lift_value(value.operand, builder))
        elif kind is Kind.MATMUL and position < 2 and is_stored and value.exact.dtype.kind == "f":
            arguments.append(mark_verbatim(value.exact, copy=False))
        else:
            arguments.append(value.operand)
    return run(arguments), roundings


def _is_rounded(value: Value) -> bool:
    """A folded result that fits in 24 of float64's 53 bits, as 1/2 does, was not rounded."""
    if not (value.roundings and isinstance(value.exact, np.ndarray)):
        return False
    return bool((value.exact.astype(np.float32) != value.exact).any())


def _check_unambiguous(operands: Sequence[Value], run: Run, native: Sequence[Value]) -> None:
    """Raise if a discontinuous operation on constants depends on the source's rounding.

    Whole numbers, which exporters compute for shapes and indices, are taken from the source.
    """
    known = [np.asarray(value.known) for value in native]
    if all(array.dtype != bool and (array == np.rint(array)).all() for array in known):
        return
    results = run([_evaluate_constant(value.operand) for value in operands])
    if not all(map(np.array_equal, results, known, strict=False)):
        raise ObstacleError(
            "constants for which the model's precision and real arithmetic give different "
            "results (store the intended result instead)"
        )


def _evaluate_constant(value: Operand) -> Operand:
    if not isinstance(value, Tensor) or value.size == 0:
        return np.zeros(value.shape) if isinstance(value, Tensor) else value
    graph = finish_graph(value.builder, [value])
    return evaluate_graph(graph, np.zeros((1, graph.n_inputs))).reshape(value.shape)


def wrap_constant(array: Operand, dtype: DTypeLike | None = None) -> Value:
    """Return a stored array as a value, converted to `dtype` if that is given."""
    array = np.asarray(array) if dtype is None else np.asarray(array).astype(dtype, copy=False)
    return Value(array, array, array.dtype.kind not in "biu")


def apply_typed_rule(
    kind: Kind,
    rule: Callable[..., Operand],
    operands: Sequence[Value],
    dtypes: Sequence[np.dtype],
    builder: Builder,
    is_cast: bool = False,
) -> Sequence[Value]:
    """Apply a NumPy rule whose results have declared types, and fold it if it can be folded.

    The rule returns one result or a list. `is_cast` marks a conversion, which may truncate.
    """

    def run(arguments: Sequence[Operand]) -> list[Operand]:
        results = rule(*arguments)
        return results if isinstance(results, list) else [results]

    native = None
    if kind is Kind.SHAPE or all(value.known is not None for value in operands):
        known = [value.exact if value.known is None else value.known for value in operands]
        native = list(map(wrap_constant, run(known), dtypes, strict=True))
    if (
        kind is Kind.SHAPE
        or (folded := fold_operation(kind, operands, run, native, builder)) is None
    ):
        return native or []
    values = []
    for index, (y, dtype) in enumerate(zip(folded[0], dtypes, strict=True)):
        is_real = dtype.kind not in "biu"
        if dtype.kind == "c":
            raise ObstacleError("complex numbers")
        if native is not None and not is_real:
            values.append(native[index])
        elif not isinstance(y, Tensor):
            stored = native[index] if native else wrap_constant(y, dtype)
            exact = np.asarray(y, np.float64 if is_real else dtype)
            values.append(Value(exact, stored.known, is_real, folded[1]))
        elif is_real:
            if native is None:
                check_float_type(builder, dtype.name)
            values.append(
                Value(y.astype(float, copy=False), native and native[index].known, True, folded[1])
            )
        elif is_cast or dtype.kind == "b":
            values.append(Value(y.astype(dtype, copy=False), None, False))
        else:
            check_integer_range(builder, y.indices, dtype)
            values.append(Value(Tensor(builder, y.indices, dtype), None, False))
    return values
