"""Parsed text, against Python's own arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

import polycast as pc
from polycast.tracing.expressions import (
    build_graph,
    evaluate_expression,
    get_affine_form,
    index_variables,
    parse_expression,
    parse_relations,
)
from polycast.tracing.parser import FUNCTIONS

NAMES = {"x": 0, "y": 1}


@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("-x^2 - -y", lambda x, y: -(x**2) + y),
        ("x - y - 1/4/2", lambda x, y: x - y - 0.125),
        ("x/y*2 + x^-2 + y**(1/3) + 2^x", lambda x, y: x / y * 2 + x**-2 + y ** (1 / 3) + 2**x),
        ("9.81*sin(x) - sqrt(2)*pi*y", lambda x, y: 9.81 * math.sin(x) - 2**0.5 * math.pi * y),
        (
            "max(min(x, 0.5), y^2) + atan2(y, x)",
            lambda x, y: max(min(x, 0.5), y * y) + math.atan2(y, x),
        ),
        ("(1e16 + 1 - 1e16)*x", lambda x, y: x),
        ("3", lambda x, y: 3),
    ],
)
def test_build_graph_matches_python(text, function):
    expression = parse_expression(text, NAMES)
    model = pc.Model(build_graph([expression], 2))
    for point in np.random.default_rng(0).uniform(0.1, 1, (5, 2)):
        assert model(point)[0] == pytest.approx(function(*point), rel=1e-13)
        assert evaluate_expression(expression, point) == pytest.approx(function(*point), rel=1e-13)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_build_graph_supports_every_function(name):
    arguments = ["x", "y"][: FUNCTIONS[name].nin]
    graph = build_graph([parse_expression(f"{name}({', '.join(arguments)})", NAMES)], 2)
    expected = FUNCTIONS[name](*[0.3, 0.7][: len(arguments)])
    assert pc.Model(graph)([0.3, 0.7])[0] == pytest.approx(expected, rel=1e-13)


def test_parse_relations_splits_chain_and_keeps_strictness():
    first, second = parse_relations("-1 <= x < 3.99", NAMES)
    assert (first.operator, second.operator) == (">=", ">")
    assert get_affine_form(first.margin, 2) == ([1, 0], 1)
    assert get_affine_form(second.margin, 2) == ([-1, 0], Fraction(399, 100))


def test_get_affine_form_is_exact_or_none():
    form = get_affine_form(parse_expression("-(x - 0.1*y)/3 + y*2", NAMES), 2)
    assert form == ([Fraction(-1, 3), Fraction(61, 30)], 0)
    for text in ("x*y", "1/x", "abs(x)", "x^2 + 1"):
        assert get_affine_form(parse_expression(text, NAMES), 2) is None


def test_parse_expression_prefers_variables_to_constants():
    expression = parse_expression("pi + g*sin", {"pi": 0, "sin": 1}, {"g": 10})
    assert evaluate_expression(expression, [1, 2]) == 21


def test_index_variables_omits_contradicting_defaults():
    assert index_variables(["a", "b"], prefix="y") == {"a": 0, "b": 1, "y0": 0, "y1": 1}
    assert index_variables(["x1", "x2"]) == {"x1": 0, "x2": 1}


@pytest.mark.parametrize(
    "text",
    ["", "x +", "2x", "sin x", "sin(x", "sin(x, y)", "max(x)", "eval(x)", "x/(1 - 1)", "sqrt(-1)",
     "0^-1", "10^400", "x^2^3", "x <= 1", "__import__('os')", "z"],
)  # fmt: skip
def test_parse_expression_rejects_invalid_text(text):
    with pytest.raises(pc.InputError, match=r"at character \d+"):
        parse_expression(text, NAMES)


def test_parse_expression_handles_long_sums_and_tiny_numbers():
    expression = parse_expression("x+" * 20_000 + "1e-999999999", NAMES)
    assert evaluate_expression(expression, [1, 0]) == 20_000
