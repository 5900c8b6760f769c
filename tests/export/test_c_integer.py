import itertools
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from compiled_c import CompiledExport, build_staged_result, require_tool, with_fixed_point
from results import compute_exact_value, make_random_piecewise, make_random_polynomial

import polycast as pc
from polycast.polynomial.tree import Tree

pytestmark = require_tool("gcc")
INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


def list_edge_counts(q, scale):
    """Return the counts on and beside each corner of each piece."""
    corners = [
        corner
        for lower, upper in zip(*q.tree.get_piece_bounds(q.box), strict=True)
        for corner in itertools.product(*zip(lower, upper, strict=True))
    ]
    counts = np.unique(np.floor(np.array(corners) / scale), axis=0)
    return np.vstack([counts - 1, counts, counts + 1]).clip(INT32_MIN, INT32_MAX)


def check_integer_export(directory, q, **options):
    """Compare the C code with the Python evaluator and with exact rationals. Return the largest
    error as a fraction of the bound."""
    code = CompiledExport(directory, q, "int32", **options)
    extremes = list(itertools.product([INT32_MIN, 0, INT32_MAX], repeat=q.n_inputs))
    samples = np.rint(q.box.sample(100) / q.input_scale)
    counts = np.vstack([list_edge_counts(q, q.input_scale), samples, extremes]).astype(np.int32)
    statuses, values = code(counts)
    assert code.run_self_test() == 0 and (statuses == 0).sum() > 20
    accepted = counts[statuses == 0]
    assert (pc.export.evaluate_int32(q, accepted) == values[statuses == 0]).all()
    assert not values[statuses == 1].any()
    largest_ratio = 0
    unclipped = pc.Piecewise.from_representation(replace(q.representation, clip=None))
    for x, y in zip(accepted, values[statuses == 0], strict=True):
        expected = compute_exact_value(
            unclipped, np.clip(x * q.input_scale, q.box.lower, q.box.upper)
        )
        if (clip := q.representation.clip) is not None:
            expected = np.clip(expected, *clip)
        actual = [int(v) * Fraction(s) for v, s in zip(y, q.output_scale, strict=True)]
        largest_ratio = max(largest_ratio, *(abs(actual - expected) / code.bound))
    return largest_ratio


@pytest.mark.parametrize(
    ("box", "input_scale", "output_scale"),
    [
        (pc.Box([-1, 0], [1, 3]), [2**-11, 2**-10], 2**-12),
        (pc.Box([1000.25, 0.5, -7.75], [1001, 0.5, -7]), 2**-21, 1e-5),
        (pc.Box(-1, 1), 2**-31, 2**-24),  # Q31: every int32 is accepted
    ],
    ids=["12 bits", "far from zero", "Q31"],
)
@pytest.mark.parametrize(("product_bits", "coefficient_bits"), [(32, 32), (32, 16), (64, 32)])
def test_int32_bound_holds_at_the_edges_of_every_piece(
    tmp_path, box, input_scale, output_scale, product_bits, coefficient_bits
):
    q = make_random_piecewise(1, box, pieces=6, order=4)
    q = with_fixed_point(q, input_scale, output_scale, product_bits, coefficient_bits)
    assert 0.1 < check_integer_export(tmp_path, q) <= 1
    assert pc.export.c_error_bound(q).max() < (1e-3 if product_bits == 64 else 3e-2)


@pytest.mark.parametrize("stage", ["union", "clip", "sparse"])
def test_int32_computes_each_stage(tmp_path, stage):
    q = with_fixed_point(build_staged_result(stage), 2**-14, 2**-14)
    assert 0.05 < check_integer_export(tmp_path, q) <= 1


@pytest.mark.parametrize("order", [0, 1])
def test_int32_computes_a_single_piece_of_low_order(tmp_path, order):
    q = with_fixed_point(make_random_piecewise(order=order, pieces=1), 2**-12, 2**-10)
    assert 0.05 < check_integer_export(tmp_path, q) <= 1


def test_int32_accepts_a_count_that_rounds_just_outside_the_box(tmp_path):
    q = pc.Piecewise(pc.Box(0, 3.3), Tree.single_piece(), [[[0.0], [1.0]]], error_bounds=[[0]])
    for scale in (3.3 / 4095, np.nextafter(3.3 / 4095, 1)):
        code = CompiledExport(tmp_path, q, "int32", input_scale=scale, output_scale=1e-3)
        statuses, y = code([[-1], [0], [4095], [4096]])
        assert statuses.tolist() == [1, 0, 0, 1] and y.ravel().tolist() == [0, -1650, 1650, 0]


def test_int32_clamp_evaluates_the_nearest_count(tmp_path):
    q = with_fixed_point(make_random_piecewise(box=pc.Box([-1, 0], [1, 3])), 2**-10, 2**-12)
    counts = [[INT32_MIN, INT32_MAX], [5, -1], [5, 7]]
    statuses, y = CompiledExport(tmp_path, q, "int32", clamp=True)(counts)
    assert statuses.tolist() == [1, 1, 0]
    assert (y == pc.export.evaluate_int32(q, [[-1024, 3072], [5, 0], [5, 7]])).all()
    assert (y == pc.export.evaluate_int32(q, counts, clamp=True)).all()


def test_int32_keeps_a_sparse_polynomial_sparse():
    p = pc.Polynomial.from_terms([[1, 0, 0], [0, 3, 0], [1, 1, 1]], [1, 2, 3]).representation
    q = pc.Piecewise.from_representation(replace(p, box=pc.Box([-1] * 3, 2)))
    assert q.estimate_cost("int32").byte_count == 4 * (4 + 2 * 3)


@pytest.mark.parametrize(
    ("result", "options", "message"),
    [
        (make_random_polynomial(), {}, "needs a box"),
        (build_staged_result("rotation"), {}, "rotated axes"),
        (make_random_piecewise(), {"input_scale": 1e-12}, r"input_scale\[0\].*overflow int32"),
        (make_random_piecewise(), {"output_scale": 1e-12}, "larger output_scale"),
        (make_random_piecewise(), {"input_scale": [1, 2]}, "or 3 of them"),
        (make_random_piecewise(), {"output_scale": -1}, "above 0"),
        (make_random_piecewise(), {"jacobian": True}, "jacobian"),
        (make_random_piecewise(), {"precision": "float", "input_scale": 1}, "int32"),
    ],
)
def test_int32_export_rejects_invalid_arguments(result, options, message):
    with pytest.raises(pc.InputError, match=message):
        result.export("c", **{"precision": "int32"} | options)


@pytest.mark.parametrize(
    ("counts", "message"), [([0.5], "expected an int32"), ([2**31], "int32"), ([-1], "outside")]
)
def test_evaluate_int32_rejects_invalid_counts(counts, message):
    with pytest.raises(pc.InputError, match=message):
        pc.export.evaluate_int32(make_random_piecewise(box=pc.Box(0, 1)), counts)


@pytest.mark.parametrize("seed", range(40))
def test_int32_bound_holds_for_random_formats(seed):
    rng = np.random.default_rng(seed)
    input_count, order = rng.integers(1, 4), int(rng.integers(0, 6))
    widths = 10 ** rng.uniform(-1, 0.5, input_count)
    lower = widths * rng.choice([-0.5, 0, -3, 40], input_count)
    q = make_random_piecewise(seed, pc.Box(lower, lower + widths), int(rng.integers(1, 12)), order)
    input_scale = widths / 2 ** rng.uniform(3, 24, input_count)
    word_sizes = [(32, 16), (32, 32), (64, 32)][seed % 3]
    q = with_fixed_point(q, input_scale, 2 ** -rng.uniform(2, 22), *word_sizes)
    counts = np.vstack([np.rint(q.box.sample(300) / input_scale), list_edge_counts(q, input_scale)])
    counts = counts[q.contains(counts * input_scale)]
    errors = pc.export.evaluate_int32(q, counts) * q.output_scale - q(counts * input_scale)
    assert (np.abs(errors) <= pc.export.c_error_bound(q)).all()
