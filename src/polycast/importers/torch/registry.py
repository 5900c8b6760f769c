"""The table of ATen operators, and what may be done with each when its operands are constant."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from polycast.importers.torch.opaque import NAMESPACE
from polycast.tracing.folding import Kind

type Function = Callable[..., Any]


class Rule(NamedTuple):
    """`function` takes the schema's positional arguments, defaults included, then its keywords.

    Before them it may take the "operator" itself, or the "dtype" of the result.
    """

    kind: Kind
    function: Any
    first: str | None = None


RULES: dict[str, Rule] = {}  # by "name.overload", or by "name" for all its overloads


def register_rules(kind: Kind, functions: dict[str, Any], first: str | None = None) -> None:
    """Each key lists operators, separated by spaces."""
    for names, function in functions.items():
        RULES.update(dict.fromkeys(names.split(), Rule(kind, function, first)))


def register_rule(
    names: str, kind: Kind = Kind.GENERAL, first: str | None = None
) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        register_rules(kind, {names: function}, first)
        return function

    return add


def find_rule(target: Any) -> Rule | None:
    """The rule for the target of a graph node. Operators that write in place have none."""
    if target is operator.getitem:
        return Rule(Kind.EXACT, target)
    if getattr(target, "namespace", None) not in ("aten", NAMESPACE) or target._schema.is_mutable:
        return None
    return RULES.get(target.__name__) or RULES.get(target.overloadpacket.__name__)


def get_numpy_type(dtype: Any) -> np.dtype:
    """Return the type of a symbolic tensor for a torch type: every float type is float64."""
    return np.dtype(float if dtype.is_floating_point else str(dtype).removeprefix("torch."))
