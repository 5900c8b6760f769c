"""Linear bounds against exact arithmetic, with no slack."""

from fractions import Fraction

import mpmath as mp
import numpy as np
import pytest
from networks import make_dense_model, make_random_layers, make_random_model
from proof_oracle import BITS, EVERY_FUNCTION, evaluate_graph_exactly, sample_probe_points

import polycast as pc
from polycast.base.rounding import compute_center_radius
from polycast.enclosure.linear_bounds.lines import clip_cells
from polycast.enclosure.linear_bounds.program import compile_program
from polycast.enclosure.linear_bounds.propagation import (
    Objectives,
    bound_linearly,
    build_range_forms,
)
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Elementwise, Graph, Input
from polycast.tracing.activations import softmax
from polycast.tracing.tensor import create_input_tensors, finish_graph


def bound_ranges(graph, lower, upper, signs=None, forms=None):
    lower, upper = np.atleast_2d(lower).astype(float), np.atleast_2d(upper).astype(float)
    forms = build_range_forms(len(lower), graph.n_outputs) if forms is None else forms
    if signs is None:
        signs = np.zeros((len(lower), compile_program(graph).neuron_count), np.int8)
    variables, rows = np.arange(lower.shape[1]), np.arange(len(lower))[:, None, None]
    with np.errstate(all="ignore"):  # goals that no valid bound can meet, so that all passes run
        outputs = evaluate_graph(graph, lower / 2 + upper / 2)[rows, forms["output"]]
        goals = np.nan_to_num(outputs * forms["factor"] + forms["constant"]).min(axis=2) - 1e-14
        unknown = np.full(goals.shape, np.inf)
        return bound_linearly(
            graph, lower, upper, variables, Objectives(forms), goals, unknown, signs
        )


@mp.workprec(BITS)
def assert_sound(graph, lower, upper, point_count=5, forms=None, **options):
    """Check each bound, and each line, at points of each cell. Sums and products are exact."""
    forms = build_range_forms(len(lower), graph.n_outputs) if forms is None else forms
    result = bound_ranges(graph, lower, upper, forms=forms, **options)
    center, radius = compute_center_radius(lower, upper)
    for cell in np.flatnonzero(np.isfinite(result.bounds).any(axis=1)):
        for x in sample_probe_points(lower[cell], upper[cell], point_count, seed=cell):
            y = evaluate_graph_exactly(graph, x)
            t = [(mp.mpf(v) - c) / r for v, c, r in zip(x, center[cell], radius[cell], strict=True)]
            for k, conjunction in enumerate(forms[cell].tolist()):
                value = min(
                    y[output] * factor + constant for output, factor, constant, _ in conjunction
                )
                assert value <= result.bounds[cell, k]
                for *slopes, bound in result.lines[cell, k].tolist():
                    if bound < np.inf:
                        assert value <= bound - mp.fsum(map(abs, slopes)) + mp.fdot(slopes, t)
    return result


def build_cells(seed, input_count, scales=(2, 0.1, 1e-7, 0)):
    rng = np.random.default_rng(seed)
    centers = rng.normal(size=(len(scales), input_count))
    radii = np.array(scales)[:, None] * rng.uniform(0.2, 1, centers.shape)
    return centers - radii, centers + radii


def build_piecewise_quadratic(seed):
    """A random graph whose values are rational: kinks, jumps, choices and products."""
    rng = np.random.default_rng(seed)

    def model(x):
        values = [x]
        for _ in range(4):
            u, v = (
                z @ rng.normal(size=(z.size, 4)) / 2 + rng.normal(size=4)
                for z in (values[-1], values[rng.integers(len(values))])
            )
            values.append([
                lambda u, v: np.maximum(u, 0) + v,
                lambda u, v: np.abs(u),
                lambda u, v: np.clip(u, -0.5, 1) - v,
                lambda u, v: np.where(u > v, u, -v),
                lambda u, v: np.stack([u, v, -u]).max(axis=0),
                lambda u, v: u * v / 2,
                lambda u, v: np.maximum(u, 0) - v * v / 2,
            ][rng.integers(7)](u, v))  # fmt: skip
        return values[-1] @ rng.normal(size=(4, 2))

    (x,) = create_input_tensors([(3,)])
    return finish_graph(x.builder, [model(x)])


@pytest.mark.parametrize("seed", range(30))
def test_bound_linearly_contains_rational_graphs(seed):
    graph = build_piecewise_quadratic(seed)
    assert np.isfinite(assert_sound(graph, *build_cells(seed, 3)).bounds).all()
    conjunctions = build_range_forms(4, 2).reshape(4, 2, 2)
    conjunctions["constant"] = np.random.default_rng(seed).normal(size=conjunctions.shape)
    assert_sound(graph, *build_cells(seed, 3), forms=conjunctions)


@pytest.mark.parametrize("seed", range(10))
def test_bound_linearly_contains_smooth_graphs(seed):
    graph = make_random_model(seed, widths=(2, 3, 5)).graph
    result = assert_sound(graph, *build_cells(seed, graph.n_inputs), point_count=3)
    assert np.isfinite(result.bounds[1:]).all()


@pytest.mark.parametrize("function", EVERY_FUNCTION, ids=repr)
def test_bound_linearly_contains_every_function(function):
    graph = Graph((Input(1), Elementwise(1, 0, function)))
    ends = np.array([[-3, 5], [-0.9, 0.2], [0.3, 0.4], [0.5, 0.5], [1e-3, 2], [-40, 0], [0, 1]])
    assert np.isfinite(assert_sound(graph, ends[:, :1], ends[:, 1:], 8).bounds[2:4]).all()


def test_bound_linearly_beats_forward_relaxation_on_relu():
    graph = pc.load_model(lambda x: np.maximum(x[0], 0) - x[0] + 0 * x[1], example=[1, 1]).graph
    assert bound_ranges(graph, [-1, 0], [2, 1]).bounds[0] == pytest.approx([0, 1], abs=1e-8)


def test_bound_linearly_uses_convexity_of_quadratic_form():
    matrix = np.array([[2.0, 1.9], [1.9, 2.0]])
    graph = pc.load_model(lambda x: x @ (matrix @ x), example=[1, 1]).graph
    assert 0 <= bound_ranges(graph, [-1, -1], [1, 1]).bounds[0, 0] < 1e-8


@pytest.mark.parametrize("seed", range(4))
def test_bound_linearly_holds_under_inherited_and_assumed_signs(seed):
    layers = make_random_layers([3, 6, 6, 1], seed)
    graph, rng = make_dense_model(layers, "relu").graph, np.random.default_rng(seed)
    parent = bound_ranges(graph, [-0.5] * 3, [0.5] * 3)
    for x in rng.uniform(-0.5, 0.5, (10, 3)):
        first = x @ layers[0][0] + layers[0][1]
        true_signs = np.sign(np.r_[first, np.maximum(first, 0) @ layers[1][0] + layers[1][1]])
        assert (parent.signs[0] * true_signs >= 0).all()
        signs = np.where((parent.signs == 0) & (rng.random(12) < 0.6), 2 * true_signs, parent.signs)
        bounds = bound_ranges(graph, [-0.5] * 3, [0.5] * 3, signs.astype(np.int8)).bounds[0]
        assert -bounds[0] <= evaluate_graph_exactly(graph, x)[0] <= bounds[1]


def test_bound_linearly_finds_contradictory_signs():
    graph = pc.load_model(lambda x: np.maximum(x, 0), example=[1]).graph
    assert (bound_ranges(graph, [1], [2], np.array([[-2]], np.int8)).bounds == -np.inf).all()


def test_bound_linearly_is_finite_for_softmax_and_normalisation():
    def model(x):
        centred = x - x.mean()
        return np.concatenate(
            [softmax(1e4 * x), centred / np.sqrt((centred * centred).mean() + 1e-9)]
        )

    graph = pc.load_model(model, example=np.arange(3.0)).graph
    bounds = assert_sound(graph, np.full((1, 3), -5.0), np.full((1, 3), 5.0)).bounds.reshape(2, 6)
    assert np.isfinite(bounds).all() and (bounds[:, :3] <= [[1e-9], [1 + 1e-9]]).all()


def test_clip_cells_keeps_every_point_above_the_goal():
    rng = np.random.default_rng(0)
    lines = rng.normal(size=(200, 1, 2, 3))
    lines[..., 2] = rng.uniform(0, 1.5, (200, 1, 2))
    bounds, ones = np.ones((200, 1)), np.ones((200, 2))
    lower, upper = clip_cells(-ones, ones, np.arange(2), lines, 0 * bounds, bounds)
    assert 0 < (bounds == 0).sum() < 200 and (upper - lower < 2).any()
    for cell in range(200):
        points = rng.uniform(-1, 1, (300, 2))
        slopes, tops = lines[cell, 0, :, :2], lines[cell, 0, :, 2]
        points = points[(points @ slopes.T + tops - np.abs(slopes).sum(axis=1) > 0).all(axis=1)]
        assert ((lower[cell] <= points) & (points <= upper[cell])).all()
        assert bounds[cell] > 0 or not len(points)


def test_bound_linearly_mixes_forms_with_weights_that_sum_to_one():
    forms = build_range_forms(1, 1).reshape(1, 1, 2)  # min(-y, y), whose maximum is 0
    graph = pc.load_model(lambda x: 3 * x[0] + x[1], example=[1, 1]).graph
    result = bound_ranges(graph, [-1, -1], [2, 1], forms=forms)
    assert 0 <= result.bounds[0, 0] < 1e-8 and sum(map(Fraction, result.weights[0, 0])) == 1
