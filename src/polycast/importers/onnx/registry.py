"""The table of operators. Each family in `operators` registers its rules here.

A rule takes the `Operation`, then the node's inputs, then its attributes as keywords. So its
signature lists the attributes that are understood, and a node with any other is refused.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from polycast.base.errors import UnsupportedError
from polycast.importers.onnx.values import TypedValue
from polycast.tracing.folding import Kind

type Rule = Callable[..., Any]


@dataclass(frozen=True)
class Operator:
    rule: Rule
    family: str
    kind: Kind
    note: str  # what is not supported, for the manual

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Each attribute's default."""
        parameters = inspect.signature(self.rule).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def real_defaults(self) -> dict[str, float]:
        """Every real attribute is a float32, even one left out: 0.01 means 0.00999999977..."""
        return {k: float(np.float32(v)) for k, v in self.attributes.items() if type(v) is float}


OPERATORS: dict[str, Operator] = {}


def define_family(
    title: str, default_kind: Kind = Kind.GENERAL
) -> Callable[..., Callable[[Rule], Rule]]:
    """A decorator that registers the rules of one family."""

    def operator(*names: str, kind: Kind = default_kind, note: str = "") -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            OPERATORS.update(dict.fromkeys(names, Operator(rule, title, kind, note)))
            return rule

        return register

    return operator


@dataclass
class Operation:
    """One node, as its rule sees it."""

    name: str
    opset: int
    inputs: Sequence[TypedValue | None]
    requested: Sequence[bool]  # for each output, whether anything reads it
    type: int  # of the results: that of the first input, unless the rule sets another
    steps: list[Step]  # the graph's operations so far that depend on the input

    def copy(self) -> Operation:
        return Operation(self.name, self.opset, self.inputs, self.requested, self.type, self.steps)

    def is_constant(self, position: int) -> bool:
        value = self.inputs[position]
        return value is None or value.known is not None

    def make_error(self, description: str) -> UnsupportedError:
        return UnsupportedError(f"{self.name} {description}")

    def get_constant(self, position: int, default: Any = None) -> Any:
        """An input that must not vary, such as a shape or an index; `default` if it is absent."""
        value = self.inputs[position] if position < len(self.inputs) else None
        if value is not None and value.known is None:
            raise self.make_error("with a shape, index or setting that depends on the data")
        return default if value is None else value.known

    def get_integers(self, position: int, default: Any = None) -> Any:
        """A constant input as a list. Older opsets gave many as an attribute, the `default`."""
        values = self.get_constant(position, default)
        return None if values is None else np.ravel(values).astype(np.int64).tolist()

    def take_type(self, position: int) -> None:
        value = self.inputs[position]
        assert value is not None
        self.type = value.type


class Step(NamedTuple):
    """An operation that was applied to tensors, recorded for `Replay`."""

    operator: Operator
    op: Operation
    input_type: int
    attributes: Mapping[str, Any]
    results: Sequence[TypedValue]
