"""Comparisons, logic, and choices between values. A truth value is 0 or 1."""

import math
from functools import partial
from typing import Any

import numpy as np

from polycast.base.symbolic import find_symbolic
from polycast.tracing.builder import check_size
from polycast.tracing.element_types import ObstacleError, check_always_finite
from polycast.tracing.numpy_rules.moving import broadcast_arrays
from polycast.tracing.numpy_rules.registry import Rule, register_rule
from polycast.tracing.ranges import compute_range
from polycast.tracing.tensor import (
    BOOL,
    RULES,
    Operand,
    Tensor,
    apply_function,
    as_constant,
    is_boolean,
    select_by_key,
)


def to_indicator(x: Operand) -> Operand:
    """1.0 where x is not zero, and 0.0 elsewhere."""
    return (x if isinstance(x, Tensor) else np.asarray(x)).astype(bool).astype(float)


def _compare_greater_equal(a: Operand, b: Operand) -> Operand:
    return apply_function(a - b, "step")


def _is_finite(x: Operand) -> Operand:
    if not isinstance(x, Tensor):
        return np.isfinite(x)
    check_always_finite(x.builder, x.indices)
    return x.lift(np.ones(x.shape, bool))


def _equal(a: Operand, b: Operand) -> Operand:
    if isinstance(a, Tensor) and isinstance(b, Tensor) and np.array_equal(a.indices, b.indices):
        return _is_finite(a)  # x != x is a NaN test
    if is_boolean(a) and is_boolean(b):  # a polynomial, where steps would sit on their kinks
        return 1 - (to_indicator(a) - to_indicator(b)) ** 2
    return _compare_greater_equal(a, b) * _compare_greater_equal(b, a)


def _mark_boolean(formula: Rule) -> Rule:
    def call_formula(*operands: Operand) -> Tensor:
        result = formula(*operands)
        return Tensor(result.builder, result.indices, BOOL)

    return call_formula


_LOGIC: dict[Any, Rule] = {
    (np.greater_equal,): _compare_greater_equal,
    (np.less_equal,): lambda a, b: _compare_greater_equal(b, a),
    (np.greater,): lambda a, b: 1 - _compare_greater_equal(b, a),
    (np.less,): lambda a, b: 1 - _compare_greater_equal(a, b),
    (np.equal,): _equal,
    (np.not_equal,): lambda a, b: 1 - _equal(a, b),
    (np.logical_not,): lambda a: 1 - to_indicator(a),
    (np.logical_and,): lambda a, b: to_indicator(a) * to_indicator(b),
    (np.logical_or,): lambda a, b: 1 - (1 - to_indicator(a)) * (1 - to_indicator(b)),
    (np.logical_xor,): lambda a, b: (to_indicator(a) - to_indicator(b)) ** 2,
}
for _functions, _formula in _LOGIC.items():
    register_rule(*_functions)(_mark_boolean(_formula))


def _apply_bitwise(logical: Rule, *operands: Operand) -> Operand:
    if not all(map(is_boolean, operands)):
        raise ObstacleError("a bitwise operation on numbers (compare them first)")
    return logical(*operands)


def _apply_ignoring_nan(extremum: Rule, a: Operand, b: Operand) -> Operand:
    """fmax and fmin return the other operand in place of NaN, so they are NaN tests."""
    for operand in (a, b):
        _is_finite(operand)
    return extremum(a, b)


for _bitwise, _logical in {
    np.invert: np.logical_not, np.bitwise_and: np.logical_and, np.bitwise_or: np.logical_or,
    np.bitwise_xor: np.logical_xor,
}.items():  # fmt: skip
    register_rule(_bitwise)(partial(_apply_bitwise, _logical))
register_rule(np.fmax)(partial(_apply_ignoring_nan, np.maximum))
register_rule(np.fmin)(partial(_apply_ignoring_nan, np.minimum))
register_rule(np.isfinite)(_is_finite)
register_rule(np.isnan, np.isinf)(lambda x: x.lift(np.zeros(_is_finite(x).shape, bool)))


@register_rule(np.nan_to_num)
def _nan_to_num(x: Tensor, *args: object, **replacements: object) -> Operand:
    _is_finite(x)
    return x.copy()


register_rule(np.sign)(lambda x: apply_function(x, "step") - apply_function(-x, "step"))
register_rule(np.heaviside)(
    lambda x, at_zero: (x >= 0) * (1.0 * at_zero) + (x > 0) * (1.0 - at_zero)
)
register_rule(np.copysign)(lambda a, b: np.abs(a) * ((b >= 0) * 2.0 - 1.0))


def _stack_pairs(a: Operand, b: Operand) -> Operand:
    return np.stack(broadcast_arrays(a, b), axis=-1)


@register_rule(np.maximum)
def _maximum(a: Operand, b: Operand) -> Operand:
    if not isinstance(a, Tensor):
        a, b = b, a
    if not isinstance(b, Tensor) and np.ndim(b) == 0:
        return (
            apply_function(a, "relu") if b == 0 else apply_function(a, "clip", float(b), math.inf)
        )
    return select_by_key(_stack_pairs(a, b))


@register_rule(np.minimum)
def _minimum(a: Operand, b: Operand) -> Operand:
    if not isinstance(a, Tensor):
        a, b = b, a
    if not isinstance(b, Tensor) and np.ndim(b) == 0:
        return apply_function(a, "clip", -math.inf, float(b))
    return -select_by_key(-_stack_pairs(a, b))


@register_rule(np.clip)
def _clip(
    x: Operand,
    a_min: Operand = None,
    a_max: Operand = None,
    min: Operand = None,
    max: Operand = None,
) -> Operand:
    lower = next(side for side in (a_min, min, -math.inf) if side is not None)
    upper = next(side for side in (a_max, max, math.inf) if side is not None)
    if find_symbolic([lower, upper]) is not None:
        return np.minimum(np.maximum(x, lower), upper)
    lower, upper = np.minimum(as_constant(lower), upper), as_constant(upper)
    if lower.ndim == 0:
        return apply_function(x, "clip", float(lower), float(upper))
    # An infinite side is left out: as a element it would spoil every enclosure.
    x, lower, upper = broadcast_arrays(x, lower, upper)
    result = x.astype(float)
    for side, bound in ((np.maximum, lower), (np.minimum, upper)):
        finite = np.isfinite(bound)
        result[finite] = side(result[finite], bound[finite])
    return result


@register_rule(np.where)
def _where(condition: Operand, a: Operand, b: Operand) -> Operand:
    first = find_symbolic([condition, a, b])
    condition, a, b = broadcast_arrays(condition, first.lift(a), first.lift(b))
    if isinstance(condition, Tensor):
        return select_by_key(_stack_pairs(to_indicator(condition), 0.5), _stack_pairs(a, b))
    return Tensor(
        first.builder, np.where(condition, a.indices, b.indices), np.result_type(a.dtype, b.dtype)
    )


def _select_first_true(condlist: Any, choicelist: Any, default: Operand = 0.0) -> Operand:
    result = find_symbolic([condlist, choicelist, default]).lift(default)
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        result = np.where(condition, choice, result)
    return result


RULES[np.select] = _select_first_true


def select_by_index(table: Operand, index: Operand) -> Operand:
    """Return table[..., index] for an integer `index` that may depend on the input.

    The leading axes are broadcast against `index`. The key k·index - k²/2 is linear in the index
    and largest at k = index, so the lookup is one choice and has no kink at an integer.
    """
    count = table.shape[-1]
    if not isinstance(index, Tensor) or (compute_range(index.builder, index.indices) < 0).any():
        index = np.where(index < -0.5, index + count, index)
    check_size(math.prod(np.broadcast_shapes(table.shape, (*index.shape, count))))
    keys = index[..., None] * np.arange(count, dtype=float) - np.arange(count) ** 2 / 2
    if (tensor := find_symbolic([keys, table])) is None:
        keys, table = np.broadcast_arrays(keys, table)
        return np.take_along_axis(table, keys.argmax(-1)[..., None], -1)[..., 0]
    return select_by_key(*broadcast_arrays(tensor.lift(keys), tensor.lift(table)))
