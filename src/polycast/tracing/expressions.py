"""Evaluation of parsed expressions: at numbers, as a graph, or as an exact affine form."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from polycast.graph.nodes import Graph
from polycast.tracing.parser import (
    FUNCTIONS,
    OPERATORS,
    Expression,
    Operation,
    Relation,
    parse_expression,
    parse_relations,
)
from polycast.tracing.tensor import create_input_tensors, finish_graph

__all__ = [
    "Expression",
    "Relation",
    "build_graph",
    "evaluate_expression",
    "get_affine_form",
    "index_variables",
    "parse_expression",
    "parse_relations",
    "reduce_expression",
]


def index_variables(*namings: Sequence[str], prefix: str = "x") -> dict[str, int]:
    """Map each name to its index. Each of `namings` names every variable, as do prefix0, prefix1...

    A naming that contradicts an earlier one is omitted: beside variables called x1 and x2, the
    names x0 and x1 must not mean the first and the second.
    """
    variables: dict[str, int] = {}
    for names in (*namings, [f"{prefix}{i}" for i in range(len(namings[0]))]):
        if all(variables.get(name, i) == i for i, name in enumerate(names)):
            variables |= {name: i for i, name in enumerate(names)}
    return variables


def reduce_expression[T](expression: Expression, apply: Callable[[Operation, list[T]], T]) -> T:
    """Run the stack machine, with `apply(operation, operands)` as the meaning of each step."""
    stack: list[T] = []
    for operation in expression:
        start = len(stack) - operation.operand_count
        stack[start:] = [apply(operation, stack[start:])]
    return stack[0]


def evaluate_expression(expression: Expression, values: Any) -> Any:
    """The value where variable i is `values[i]`: a float, an array or a symbolic tensor."""

    def apply(operation: Operation, operands: list[Any]) -> Any:
        if operation.name == "number":
            return np.float64(operation.value)
        if operation.name == "variable":
            return values[operation.value]
        return (OPERATORS.get(operation.name) or FUNCTIONS[operation.name])(*operands)

    return reduce_expression(expression, apply)


def build_graph(expressions: Sequence[Expression], input_count: int) -> Graph:
    """The graph that has one output for each expression."""
    (inputs,) = create_input_tensors([(input_count,)])
    return finish_graph(inputs.builder, [evaluate_expression(e, inputs) for e in expressions])


def get_affine_form(
    expression: Expression, input_count: int
) -> tuple[list[Fraction], Fraction] | None:
    """Exact (weights, bias) such that the expression is weights·x + bias; None if not affine."""
    type Form = dict[int | None, Fraction] | None  # variable index -> weight; None -> the bias

    def apply(operation: Operation, operands: list[Form]) -> Form:
        match operation.name, operands:
            case "number", _:
                return {None: Fraction(operation.value)}
            case "variable", _:
                return {int(operation.value): Fraction(1)}
            case "negate", [dict(form)]:
                return scale_form(form, Fraction(-1))
            case "+" | "-", [dict(left), dict(right)]:
                for key, weight in right.items():
                    left[key] = OPERATORS[operation.name](left.get(key, 0), weight)
                return left
            case "*", [dict(form), dict(factor)] if list(factor) == [None]:
                return scale_form(form, factor[None])
            case "*", [dict(factor), dict(form)] if list(factor) == [None]:
                return scale_form(form, factor[None])
            case "/", [dict(form), dict(divisor)] if list(divisor) == [None]:
                return scale_form(form, 1 / divisor[None])
        return None

    def scale_form(form: dict[int | None, Fraction], factor: Fraction) -> Form:
        return {key: weight * factor for key, weight in form.items()}

    form = reduce_expression(expression, apply)
    if form is None:
        return None
    return [form.get(i, Fraction(0)) for i in range(input_count)], form.get(None, Fraction(0))
