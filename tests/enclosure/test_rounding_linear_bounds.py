"""Each rounding allowance of the linear bounds, checked on the one claim that it supports.

Later steps have allowances of their own, which would hide a missing one from a final bound.
"""

from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from polycast.base.rounding import ROUNDING_ERROR, compute_center_radius
from polycast.enclosure.compiled_functions import MAX_KNOT_COUNT
from polycast.enclosure.linear_bounds import propagation, relaxation
from polycast.enclosure.linear_bounds.lines import _clip_box, build_constraint_lines, clip_cells
from polycast.enclosure.linear_bounds.program import compile_program
from polycast.enclosure.linear_bounds.workspace import allocate_workspace
from polycast.graph.functions import get_function
from polycast.graph.maps import Diagonal
from polycast.graph.nodes import Elementwise, Graph, Input, Linear, Product

exact = np.vectorize(Fraction, otypes=[object])
WEIGHT_FACTOR = 1 + Fraction(1, 2**48)  # a true weight may be this far from the stored one
NUMBERS = np.random.default_rng(0).uniform(1, 2, (40, 3))


@pytest.fixture
def run_cell(monkeypatch):
    """Bound factor · y_0 + constant on one cell. Return the workspace, and the last element."""

    def run(nodes, lower, upper, factor=1.0, constant=0.0, constraints=None, goal=-1e9):
        graph, n = Graph((Input(len(lower)), *nodes)), len(lower)
        program = compile_program(graph)
        workspace = allocate_workspace(program, n)
        monkeypatch.setattr(propagation, "allocate_workspace", lambda *_: workspace)
        forms = propagation.build_range_forms(1, 1)[:, :1]
        forms["factor"], forms["constant"] = factor, constant
        result = propagation.bound_linearly(
            graph, np.array([lower], float), np.array([upper], float), np.arange(n),
            propagation.Objectives(forms), np.full((1, 1), goal), np.full((1, 1), np.inf),
            np.zeros((1, program.neuron_count), np.int8), constraints,
        )  # fmt: skip
        w = SimpleNamespace(**workspace._arrays, result=result)
        w.center, w.radius, w.lower, w.upper, w.magnitude = exact(w.summaries[-1])
        w.row = exact(w.rows[0, program.slots[-1], : n + workspace.fields["symbol_count"]])
        w.box_center, w.box_radius = map(
            exact, compute_center_radius(np.array(lower), np.array(upper))
        )
        return w

    return run


def is_in_form(w, x, value):
    """Whether the last element's affine form allows `value` at the point x."""
    t = (exact(x) - w.box_center) / w.box_radius
    return abs(value - w.center - w.row[: len(x)] @ t) <= sum(abs(w.row[len(x) :])) + w.radius


def scale(weight, bias=None):
    return Linear(
        1, ((0, Diagonal(np.array([weight]))),), None if bias is None else np.array([bias])
    )


def apply(name, *parameters):
    return Elementwise(1, 0, get_function(name, *parameters))


def test_affine_form_covers_weight_error(run_cell):
    assert is_in_form(run_cell([scale(3.0)], [1], [2]), [2], 6 * WEIGHT_FACTOR)


def test_affine_interval_covers_weight_error(run_cell):
    assert run_cell([scale(3.0)], [1], [2]).upper >= 6 * WEIGHT_FACTOR


def test_affine_bias_covers_weight_error(run_cell):
    assert run_cell([scale(1.0, 3.0)], [0], [0]).upper >= 3 * WEIGHT_FACTOR


def test_form_range_rounds_outward(run_cell):
    difference = Linear(1, ((0, Diagonal(np.ones(1))), (0, Diagonal(-np.ones(1)))), np.ones(1))
    for a, b, _ in NUMBERS:
        w = run_cell([difference], [a], [a + b])
        assert w.upper >= w.center + w.radius + sum(abs(w.row))


def test_stable_rectifier_covers_scaling(run_cell):
    for a, _, _ in NUMBERS:
        w = run_cell([apply("leaky_relu", 0.1)], [-a], [-a])
        assert is_in_form(w, [-a], Fraction(0.1) * Fraction(-a))


def test_product_interval_rounds_outward(run_cell):
    for a, b, _ in NUMBERS:
        w = run_cell([Product(1, 0, 0)], [a], [a + b])
        assert w.lower <= Fraction(a) ** 2 and Fraction(a + b) ** 2 <= w.upper


def test_product_form_covers_its_center(run_cell):
    for a, _, _ in NUMBERS:
        assert is_in_form(run_cell([Product(1, 0, 0)], [a], [a]), [a], Fraction(a) ** 2)


def test_unstable_rectifier_covers_its_center(run_cell):
    for a, b, _ in NUMBERS:
        assert is_in_form(run_cell([apply("relu")], [-1e-12 * a], [b]), [0], 0)


def test_function_slope_covers_its_row(run_cell):
    for a, b, _ in NUMBERS:
        w = run_cell([apply("tanh")], [-a], [b])
        slope = Fraction(w.sums[relaxation.SLOPE, 0])
        assert abs(w.row[0] - slope * w.box_radius[0]) <= w.radius


def test_knot_line_covers_its_values(monkeypatch):
    monkeypatch.setattr(relaxation, "offset_pointer", lambda array, start: array[start:])
    monkeypatch.setattr(relaxation, "bound_residual", lambda *arguments: arguments[4:])
    for slope, center, knot in NUMBERS:
        w = SimpleNamespace(knots=np.full(4 * MAX_KNOT_COUNT, 3 * knot))
        line, _, error = relaxation._bound_deviation.py_func(w, None, 2, slope, center)
        assert (
            abs(Fraction(line[0]) - Fraction(slope) * (Fraction(3 * knot) - Fraction(center)))
            <= error
        )


def test_objective_sum_covers_its_constant(run_cell):
    for a, b, _ in NUMBERS:
        w = run_cell([apply("relu")], [a], [a], constant=b / 3)
        error = abs(Fraction(w.target_constants[0, 0]) - Fraction(a) - Fraction(b / 3))
        assert error <= w.target_errors[0, 0]


def test_backward_pass_covers_its_sums(run_cell):
    for a, b, _ in NUMBERS:
        w = run_cell([scale(b / 3)], [a], [a + b])
        terms = w.target_constants[0, 0], abs(w.targets[0, 0]), w.target_errors[0, 0]
        assert sum(map(Fraction, terms)) <= w.result.lines[0, 0, 0, -1]


def test_quadratic_covers_its_tangent(run_cell):
    for a, b, _ in NUMBERS:  # -x², whose tangent touches it
        w = run_cell([Product(1, 0, 0)], [-a / 3], [b], factor=-1.0, goal=-1.0)
        t, symbol = Fraction(w.tangents[0, 0]), w.symbols[0]
        argument = Fraction(w.arguments[0, 0, 0]) * t + Fraction(symbol["constants"][0])
        value = -w.center - w.row[0] * t - argument**2 + w.row[1]
        earlier_error = (w.radius + 6 * Fraction(ROUNDING_ERROR) * w.magnitude) * (
            1 + Fraction(1, 10**9)
        )
        tangent = Fraction(w.target_constants[0, 0]) + Fraction(w.targets[0, 0]) * t
        assert value <= tangent + Fraction(w.target_errors[0, 0]) - earlier_error


def test_loaded_constraint_rounds_upward(run_cell):
    for a, b, c in NUMBERS:
        w = run_cell([scale(1.0)], [0], [1], constraints=np.array([[[a, b * c / 77]]]))
        assert Fraction(b * c / 77) - Fraction(a) <= w.constraints[0, -2]


def test_constraint_line_lies_above_its_constraint():
    for a, b, c in NUMBERS:
        x, variables = np.array([[a]]), np.arange(1)
        lines = build_constraint_lines(x, x, variables, np.array([[b]]), np.array([[c]]))
        assert Fraction(a) * Fraction(b) + Fraction(c) <= lines[0, 0, -1]


def test_clipped_box_rounds_outward():
    for a, b, _ in NUMBERS:
        lower, upper = np.array([[1e9 * a]]), np.array([[1e9 * a + b]])
        center, radius = (Fraction(x.item()) for x in compute_center_radius(lower, upper))
        lines, goals = np.array([[[[1.0, 0.7]]]]), np.zeros((1, 1))
        lower, _ = clip_cells(lower, upper, np.arange(1), lines, goals, goals + 1)
        assert lower.item() <= center + radius * (1 - Fraction(0.7))


def test_clipping_slack_covers_cancellation():
    """The first line limits t_0. The second line's large terms then cancel, and it limits t_1."""
    for a, b, c in NUMBERS:
        slope, box = 1e12 * b, np.empty((2, 2))
        with np.errstate(divide="ignore"):
            _clip_box.py_func(np.array([[-1.0, 0, a / 3]]), 0.0, box)
            fall = Fraction(slope) * (1 - Fraction(box[1, 0]))
            top = float(fall) + c / 3
            _clip_box.py_func(np.array([[-1.0, 0, a / 3], [slope, 1.0, top]]), 0.0, box)
        assert box[0, 1] <= 1 - (Fraction(top) - fall)
