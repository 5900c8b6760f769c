"""Each allowance in the bound on exported code, on a case that no other allowance covers."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from compiled_c import CompiledExport, require_tool, with_fixed_point

import polycast as pc
from polycast.enclosure.code_rounding import bound_code_rounding
from polycast.enclosure.monotonicity import prove_monotone
from polycast.polynomial.representation import Rotation
from polycast.polynomial.tree import Tree

HALVES = Tree(np.array([0]), np.array([0.5]), np.array([[-1, -2]]))


def build_piece(coefficients, lower, upper, center=0.0, **fields):
    """Return the polynomial in one input with these coefficients, on [lower, upper]."""
    p = pc.Polynomial(coefficients, [center]).representation
    return pc.Piecewise.from_representation(replace(p, box=pc.Box(lower, upper), **fields))


def build_rotated_sum():
    """Return z - 1, for z = x0 + x1."""
    p = pc.Polynomial([0, 1, 0], [1, 0]).representation
    cells = np.array([[[1, 0]], [[1 + 2**-20, 0]]])
    rotation = Rotation(np.zeros(2), np.array([[1.0, 1], [0, 0]]))
    box = pc.Box([1, 0], [1, 2**-20])
    return pc.Piecewise.from_representation(replace(p, box=box, cells=cells, rotation=rotation))


def build_blended_constant(value):
    p = pc.Piecewise(pc.Box(0, 1), HALVES, [[[value]], [[value]]]).representation
    return pc.Piecewise.from_representation(replace(p, overlap=np.array([0.7]), blend=True))


FLOAT_CASES = {
    "stored_coefficients": (build_piece([0.1], 0, 1), lambda x: Fraction(0.1)),
    "horner_steps": (build_piece([1, 1], 0, 2**-23), lambda x: 1 + x),
    "code_underflow": (build_piece([0, 2**-100], 0, 2**-46), lambda x: x / 2**100),
    "offset_subtraction": (build_piece([0, 0, 1], 0, 2**-8, -1), lambda x: (x + 1) ** 2),
    "rounded_sides": (
        build_piece([0, 1], 1000.1, 1000.5, 1000.25),
        lambda x: x - Fraction(1000.25),
    ),
    "rounded_centers": (
        build_piece([64, 1], 1000, 1001, 1000.1),
        lambda x: 64 + x - Fraction(1000.1),
    ),
    "float_conversion": (build_piece([0, 1], 1024, 1025, 1024), lambda x: x - 1024),
    "clip_limits": (build_piece([1], 0, 1, clip=np.array([[0], [0.1]])), lambda x: Fraction(0.1)),
    "rotation_steps": (build_rotated_sum(), lambda x0, x1: x0 + x1 - 1),
    "blend_weights": (build_blended_constant(1.75), lambda x: Fraction(1.75)),
}


@require_tool("gcc")
@pytest.mark.parametrize("allowance", FLOAT_CASES)
def test_float_bound_covers(tmp_path, allowance):
    q, compute_exact = FLOAT_CASES[allowance]
    convert_inputs = allowance == "float_conversion"
    points = np.vstack([q.box.lower, q.box.sample(300)])
    if not convert_inputs:
        points = np.clip(points.astype(np.float32), q.box.lower, q.box.upper)
    values = CompiledExport(tmp_path, q, "float")(points)[1].ravel().tolist()
    errors = [
        abs(Fraction(y) - compute_exact(*map(Fraction, x)))
        for x, y in zip(points.tolist(), values, strict=True)
    ]
    assert 0 < max(errors) <= bound_code_rounding(q.representation, "float", convert_inputs)[0]


INTEGER_CASES = {  # each with the scales 1, and its word sizes
    "integer_coefficients": (build_piece([1_000_013], 0, 1), (32, 16), lambda x: 1_000_013),
    "horner_shifts": (build_piece([0, 0.25], 0, 64), (), lambda x: x / 4),
    "offset_shift": (build_piece([0, 1], 0, 2**20), (), lambda x: x),
    "table_shifts": (build_piece([0, 20002 / 64], 0, 63), (32, 16, True), lambda x: x * 20002 / 64),
    "nearest_count": (build_piece([0, 64], 0.25, 0.25), (), lambda x: 64 * x),
    "count_conversion": (build_piece([0, 64], 0, 8), (), lambda x: 64 * x),
    "clip_counts": (
        build_piece([9], 0, 1, clip=np.array([[-1], [0.75]])),
        (),
        lambda x: Fraction(0.75),
    ),
}


@pytest.mark.parametrize("allowance", INTEGER_CASES)
def test_integer_bound_covers(allowance):
    q, word_sizes, compute_exact = INTEGER_CASES[allowance]
    q, convert_inputs = with_fixed_point(q, 1, 1, *word_sizes), allowance == "count_conversion"
    points = q.box.sample(100)
    counts = np.floor(points)
    points = points if convert_inputs else np.clip(counts, q.box.lower, q.box.upper)
    values = pc.export.evaluate_int32(q, counts).ravel().tolist()
    errors = [abs(y - compute_exact(Fraction(x))) for x, y in zip(points.flat, values, strict=True)]
    assert 0 < max(errors) <= bound_code_rounding(q.representation, "int32", convert_inputs)[0]


def test_prove_monotone_rejects_a_jump_hidden_by_monotone_shift():
    for slope in np.random.default_rng(0).uniform(0.1, 1, 60).tolist():
        constant = -0.19 * slope  # the value at the seam is near 0, so that rounding shows
        box, tree = pc.Box(0.1, 1.3), HALVES
        centers = pc.Piecewise(box, tree, np.ones((2, 2, 1))).centers.ravel()
        continuous = Fraction(constant) + Fraction(slope) * (
            Fraction(centers[1]) - Fraction(centers[0])
        )
        just_below = float(continuous)
        just_below = just_below if just_below < continuous else np.nextafter(just_below, 0)
        for upper_constant, expected in [(just_below, False), (just_below + 1e-9, True)]:
            q = pc.Piecewise(box, tree, [[[constant], [slope]], [[upper_constant], [slope]]])
            assert prove_monotone(q.representation, 0, 0, 1) == expected


def test_prove_monotone_finds_a_narrow_dip_of_the_slope():
    for offset, expected in [(1e-7, True), (-1e-7, False)]:  # the slope is 3 (x - 0.3)² + offset
        q = build_piece([0, offset, 0, 1], -1, 1, 0.3)
        assert prove_monotone(q.representation, 0, 0, 1) == expected
        assert not prove_monotone(q.representation, 0, 0, -1)
