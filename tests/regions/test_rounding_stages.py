"""Each rounding allowance of the rotation, blend and clip stages, against rational arithmetic."""

from copy import replace
from fractions import Fraction

import numpy as np

import polycast as pc
from polycast.polynomial.evaluation import evaluate_representation
from polycast.polynomial.representation import Rotation
from polycast.polynomial.tree import Tree
from polycast.regions.approximation.assembly import add_stage_rounding
from polycast.regions.approximation.clipping import find_final_clip
from polycast.regions.approximation.frame import Frame

to_exact = np.vectorize(Fraction, otypes=[object])

BOX = pc.Box([0.1, 0.3], [0.7, 1.1])
CORNERS = np.array([[0.1, 0.3], [0.1, 1.1], [0.7, 0.3], [0.7, 1.1]])
GRAPH = pc.load_model(lambda x: x[0] + x[1], example=np.zeros(2)).graph


def list_rotated_frames():
    """Yield frames, each with the exact z of the corners of BOX."""
    for seed in range(10):
        rng = np.random.default_rng(seed)
        rotation = Rotation(rng.normal(size=2), rng.normal(size=(2, 2)))
        z = (to_exact(CORNERS) - to_exact(rotation.origin)) @ to_exact(rotation.matrix).T
        yield Frame.from_region(GRAPH, BOX).add_rotation(rotation), z


def test_rotated_image_contains_exact_corners():
    for frame, z in list_rotated_frames():
        assert (to_exact(frame.lowers) <= z).all() and (z <= to_exact(frame.uppers)).all()


def test_rotated_point_error_is_within_rounding():
    for frame, z in list_rotated_frames():
        errors = np.abs(to_exact(frame.rotation.transform_points(CORNERS)) - z)
        assert (errors <= to_exact(frame.rounding)).all()


def test_contraction_keeps_point_on_constraint():
    for frame, _ in list_rotated_frames():
        z = np.random.default_rng(0).normal(size=(20, 2))
        values = to_exact(z) @ to_exact(frame.constraints.matrix).T
        nearest = values.astype(float)
        sides = [
            np.where(
                sign * to_exact(nearest) >= sign * values,
                nearest,
                np.nextafter(nearest, sign * np.inf),
            )
            for sign in (-1, 1)
        ]
        tight = replace(frame, constraints=frame.constraints._make([frame.constraints[0], *sides]))
        lower, upper = tight.contract_cells(z, z + np.array([1e3, 0]), np.arange(20))
        assert (lower <= z).all() and (z <= upper).all()


def test_stage_rotation_covers_error_of_rounded_point():
    for frame, z in list_rotated_frames():
        # p = z0, on a narrow cell around each corner, where evaluating p itself is exact.
        for point, exact in zip(CORNERS, z[:, 0], strict=True):
            center = frame.rotation.transform_points(point[None])
            p = pc.Piecewise(BOX, Tree.single_piece(), [[[0], [1], [0]]]).representation
            cells = np.stack([center - 1e-9, center + 1e-9])
            p = replace(p, rotation=frame.rotation, centers=center, cells=cells)
            bound = add_stage_rounding(p, frame, np.zeros((1, 1)))
            assert abs(exact - Fraction(center[0, 0])) <= Fraction(bound[0, 0])


def test_stage_blend_covers_rounding_of_weights():
    tree = Tree(np.array([0]), np.array([0.4]), np.array([[-1, -2]]))
    p = pc.Piecewise(BOX, tree, np.full((2, 1, 1), 0.7)).representation
    p = replace(p, blend=True, overlap=np.array([0.6, 0.0]))
    errors = np.abs(evaluate_representation(p, BOX.sample(200)) - 0.7)
    bounds = add_stage_rounding(p, Frame.from_region(GRAPH, BOX), np.zeros((2, 1)))
    assert 0 < errors.max() <= bounds.min()


def test_stage_clip_and_clip_limits_cover_rounded_limits():
    graph = pc.load_model(lambda x: 0.1 * np.clip(x[0], -0.3, 0.7) + 0.2, example=[0, 0.0]).graph
    frame = Frame.from_region(graph, BOX).add_clip(find_final_clip(graph))
    p = pc.Piecewise(BOX, Tree.single_piece(), [[[0.0]]]).representation
    exact = Fraction(0.1) * to_exact([-0.3, 0.7]) + Fraction(0.2)
    error = np.abs(to_exact(frame.clip.limits[:, 0]) - exact).max()
    assert 0 < error <= Fraction(add_stage_rounding(p, frame, np.zeros((1, 1)))[0, 0])
