"""`approximate` on sample points, whose error is observed and never proved."""

import numpy as np
import pandas as pd
import pytest

import polycast as pc


def sample_circle(count, seed=0):
    angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, count)
    return np.column_stack([np.cos(angles), np.sin(angles)])


def compute_field(x):
    """Has a pole at the centre of the circle, so no box around the circle can be approximated."""
    return np.exp(x[0]) * x[1] / (x[0] ** 2 + x[1] ** 2)


def measure_error(q, points):
    return np.abs(q(points)[:, 0] - compute_field(points.T)).max()


CIRCLE = sample_circle(400)


@pytest.mark.parametrize("tol", [1e-2, 1e-6, 1e-10])
def test_approximate_meets_tolerance_on_circle_at_lowest_order(tol):
    q = pc.approximate(compute_field, CIRCLE, tol=tol)
    assert q.error_bound is None and q.proof is None
    assert q.observed_error[0] == pytest.approx(measure_error(q, CIRCLE), abs=1e-14)
    assert q.observed_error[0] <= tol and measure_error(q, sample_circle(5000, 1)) < 1.5 * tol
    assert pc.approximate(compute_field, CIRCLE, order=q.order - 1).observed_error[0] > tol


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_approximate_stays_accurate_near_thin_set(dtype):
    def compute_outputs(x):
        return np.stack([compute_field(x), 1e6 * x[0]])

    q = pc.approximate(compute_outputs, CIRCLE.astype(dtype), order=5)
    assert measure_error(q, 1.001 * CIRCLE) < 0.01
    assert q.observed_error[1] < 1e-3


def test_approximate_observes_overfitting_on_held_out_points():
    points = np.tile(np.linspace(-1, 1, 15), 20)  # repeated rows must not hide the error
    assert pc.approximate(np.abs, points, order=20).observed_error[0] > 1e-2


def test_approximate_matches_frame_by_name():
    model = pc.load_model(compute_field, example=np.ones(2), names=["a", "b"])
    frame = pd.DataFrame({"label": "orbit", "b": CIRCLE[:, 1], "a": CIRCLE[:, 0]})
    assert measure_error(pc.approximate(model, frame, tol=1e-6), CIRCLE) <= 1e-6
    assert measure_error(pc.approximate(compute_field, frame[["a", "b"]], tol=1e-6), CIRCLE) <= 1e-6
    with pytest.raises(pc.InputError, match="missing: a"):
        pc.approximate(model, frame[["label", "b"]], order=2)


def test_approximate_accepts_constant_column_and_large_offset():
    points = np.column_stack([1e6 + 1e3 * CIRCLE, np.full(len(CIRCLE), 2.0)])
    q = pc.approximate(lambda x: x[2] * np.sin(x[0] / 1e3), points.tolist(), tol=1e-7)
    assert np.abs(q(points)[:, 0] - 2 * np.sin(points[:, 0] / 1e3)).max() <= 1e-7


def test_approximate_keeps_error_observed_in_files(tmp_path):
    pc.approximate(compute_field, CIRCLE, tol=1e-4).save(tmp_path / "q.npz")
    q = pc.load(tmp_path / "q.npz")
    assert q.error_bound is None and "no proved error" in repr(q)
    assert measure_error(q, CIRCLE) <= 1e-4
    q.export("c", tmp_path / "q.c")
    q.export("python", tmp_path / "q.py")
    for name in "q.h", "q.py":
        text = " ".join((tmp_path / name).read_text().replace("*", " ").replace("#", " ").split())
        assert "Observed, not proved" in text and "at the sample points" in text
        assert "Proved bound on |y - model(x)|" not in text


def test_approximate_returns_best_fit_when_tolerance_is_missed():
    with pytest.raises(pc.BudgetError, match="up to order 3, the observed error") as caught:
        pc.approximate(compute_field, CIRCLE, order=3, tol=1e-9)
    assert caught.value.result.order == 3 and caught.value.result.error_bound is None
    with pytest.raises(pc.BudgetError, match="time_limit"):
        pc.approximate(compute_field, CIRCLE, tol=1e-9, time_limit=1e-9)


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (CIRCLE, {"precision": "float"}, "precision .* needs a proof"),
        (CIRCLE, {"monotone": 0}, "monotone .* needs a proof"),
        (CIRCLE, {"max_bytes": 100}, "--max-bytes.* needs a proof"),
        (CIRCLE, {"blend": True}, "blend .* one least-squares fit"),
        (CIRCLE, {"through": [1, 0]}, "through .* one least-squares fit"),
        (CIRCLE, {"order": 25}, "at most 24"),
        (np.array([[1.0, 1.0], [2.0, 2.0]]), {}, r"pc.Box\(lower, upper\)"),
        (np.empty((0, 2)), {}, "shape"),
        (np.vstack([CIRCLE, [np.nan, 0]]), {}, "sample points"),
        (np.vstack([CIRCLE, [0, 0]]), {}, r"not finite at the sample point \[0.0, 0.0\]"),
    ],
)
def test_approximate_rejects_invalid_points_and_options(points, options, message):
    with pytest.raises(pc.PolycastError, match=message):
        pc.approximate(compute_field, points, **{"order": 2} | options)
