"""How a rule is registered."""

from collections.abc import Callable
from typing import Any

import numpy as np

from polycast.base.symbolic import stack_symbolic
from polycast.tracing.tensor import RULES, Operand

type Rule = Callable[..., Operand]


def register_rule(*functions: Any) -> Callable[[Rule], Rule]:
    """Register a rule. Lists and object arrays that hold tensors reach it as tensors, and a
    ufunc's lists of numbers as arrays."""

    def register(implementation: Rule) -> Rule:
        def dispatch(*args: Any, **kwargs: Any) -> Operand:
            return implementation(*map(stack_symbolic, args), **kwargs)

        def dispatch_ufunc(*args: Any) -> Operand:
            return implementation(*map(as_operand, args))

        for function in functions:
            RULES[function] = dispatch_ufunc if isinstance(function, np.ufunc | str) else dispatch
        return implementation

    return register


def as_operand(value: Operand) -> Operand:
    """`value` as something with arithmetic: a tensor, an array or a number."""
    value = stack_symbolic(value)
    return np.asarray(value) if isinstance(value, list | tuple | np.ndarray) else value
