import numpy as np
import pytest

import polycast as pc
from polycast.polynomial.tree import Tree

BOX = pc.Box([0, 5, -1], [4, 5, 1])
TREE = Tree(np.array([0, 2]), np.array([1.0, 0.5]), np.array([[-1, 1], [-3, -2]]))


@pytest.fixture
def q():
    coefficients = np.random.default_rng(0).normal(size=(3, 6, 2))
    errors = [[1, 2], [3, 1], [0, 0]]
    return pc.Piecewise(BOX, TREE, coefficients, [0, 2], errors, [0.5, 1], ["a", "b", "c"])


def test_call_uses_containing_piece(q):
    assert q.pieces[1].box == pc.Box([1, 5, 0.5], [4, 5, 1])
    points = BOX.sample(200)
    for point, value in zip(points, q(points), strict=True):
        (piece,) = (piece for piece in q.pieces if piece.box.contains(point))
        assert value == pytest.approx(piece.polynomial(point))
        assert value == pytest.approx(q(point))
    assert q.error_bound.tolist() == [3, 2]
    assert q(np.empty((0, 3))).shape == (0, 2)


@pytest.mark.parametrize("point", [[4.1, 5, 0], [1, 5.1, 0], [np.nan, 5, 0]])
def test_call_rejects_outside_point_unless_extrapolating(q, point):
    with pytest.raises(pc.InputError, match="extrapolate=True"):
        q(point)
    assert q(point, extrapolate=True).shape == (2,)


def test_call_reports_first_outside_point(q):
    points = BOX.sample(30_000)
    values, pieces = q(points), q.piece_of(points)
    for k, piece in enumerate(q.pieces):
        assert piece.box.contains(points[pieces == k]).all()
        assert np.allclose(values[pieces == k], piece.polynomial(points[pieces == k]))
    points[[20_000, 29_000], 0] = 9
    with pytest.raises(pc.InputError, match="Point 20000 is outside"):
        q(points)


def test_save_round_trips(q, tmp_path):
    q.save(tmp_path / "q.npz")
    again, points = pc.load(tmp_path / "q.npz"), BOX.sample(50)
    assert np.array_equal(again(points), q(points))
    assert np.array_equal(again.error_bounds, q.error_bounds)
    assert again.observed_error.tolist() == [0.5, 1] and again.input_names == ("a", "b", "c")


@pytest.mark.parametrize(
    "damage",
    [
        {"children": np.array([[-1, 0], [-3, -2]])},
        {"children": np.array([[-1, -2], [-3, 1]])},
        {"children": np.array([[-1, 1], [-3, -3]])},
        {"axes": np.array([0, 3])},
        {"axes": np.array([0.0, 2.0])},
        {"thresholds": np.array([1.0, np.nan])},
        {"thresholds": np.array([7.0, 0.5])},
        {"variables": np.array([2, 0])},
        {"coefficients": np.ones((3, 5, 2))},
        {"coefficients": np.ones((2, 6, 2))},
        {"error_bounds": -np.ones((3, 2))},
    ],
)
def test_from_fields_rejects_invalid_fields(q, damage):
    with pytest.raises(pc.InputError):
        pc.Piecewise.from_fields(q.to_fields() | damage)


def vnnlib(tmp_path, text):
    path = tmp_path / "p.vnnlib"
    path.write_text("(declare-const X_0 Real) ; a note (\n(declare-const Y_0 Real)\n" + text)
    return path
