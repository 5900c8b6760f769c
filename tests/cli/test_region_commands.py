from pathlib import Path

import numpy as np
import pytest
from command import get_error_message, run_command, try_command

import polycast as pc

MODEL = Path(__file__).parents[2] / "examples" / "pendulum_controller.onnx"
BOX_OPTIONS = "--lower", "-1,-2", "--upper", "1,2"
BOX = pc.Box([-1, -2], [1, 2])


def test_approximate_saves_result_that_certify_confirms(tmp_path):
    path, model = tmp_path / "q.npz", pc.load_model(MODEL)
    text = run_command("approximate", MODEL, *BOX_OPTIONS, "--tol", "1e-3", "-o", path).out
    q, points = pc.load(path), BOX.sample(2000)
    assert np.abs(q(points) - model(points)).max() <= q.error_bound[0] <= 1e-3
    assert (
        "proved error" in text and "observed error" in text and repr(q.error_bound.item()) in text
    )
    result = run_command("certify", MODEL, path, "--json").json
    assert result["tight"] and q.observed_error[0] <= result["error_bound"][0] < 1.1e-3


def test_approximate_keeps_old_file_when_tolerance_is_missed(tmp_path):
    old, partial = tmp_path / "q.npz", tmp_path / "partial.npz"
    old.write_text("old")
    options = "--tol", "1e-8", "--max-pieces", 2, "-o", old, "--partial", partial
    assert "is not met" in get_error_message("approximate", MODEL, *BOX_OPTIONS, *options)
    assert old.read_text() == "old" and pc.load(partial).error_bound > 1e-8


def test_certify_takes_box_over_expanded_inputs(tmp_path):
    model, path = pc.load_model(MODEL), tmp_path / "p.npz"
    p = pc.taylor(model, at=[0.1, 0.2], order=3, wrt=[1])
    p.save(path)
    text = run_command("certify", MODEL, path, "--lower", "0", "--upper", "0.4").out
    assert repr(pc.certify(model, p, pc.Box(0, 0.4)).item()) in text
    assert "--lower" in get_error_message("certify", MODEL, path)


def test_bounds_prints_proved_ranges_on_timeout(shared):
    model, box = shared / "models" / "acasxu_1_1.onnx", shared / "models" / "acasxu_prop1.vnnlib"
    outcome = try_command("bounds", model, "--box", box, "--time-limit", "1e-9", "--json")
    assert outcome.status == 1 and not outcome.json["tight"] and "rtol" in outcome.err
    values = pc.load_model(model)(pc.Box.from_vnnlib(box).sample(100))
    assert pc.Box(**outcome.json["proved"]).contains(values).all()


def test_bounds_separates_proved_from_observed():
    ranges, text = pc.bounds(MODEL, BOX), run_command("bounds", MODEL, *BOX_OPTIONS).out
    proved, observed = text.split("\n\n")
    assert "proved upper" in proved and repr(ranges.upper.item()) in proved
    assert "observed maximum" in observed and "proved" not in observed


def test_fit_saves_named_polynomial(tmp_path):
    rows = [f"{a * b + 1},{a},{b}" for a, b in BOX.sample(30).tolist()]
    (tmp_path / "t.csv").write_text("\n".join(["y,a,b", *rows]))
    arguments = "fit", tmp_path / "t.csv", "--order", 2, "--target", "y"
    assert "not proved" in run_command(*arguments, "-o", tmp_path / "p.npz").out
    p = pc.load(tmp_path / "p.npz")
    assert p.input_names == ("a", "b") and p([2, 3], extrapolate=True) == pytest.approx(7)
    assert run_command(*arguments, "--json").json["observed"]["held_out"]["rows"] == 6


def test_approximate_observes_error_on_points(tmp_path):
    table, path, model = tmp_path / "states.csv", tmp_path / "q.npz", pc.load_model(MODEL)
    angles = np.linspace(0, 6, 200)
    points = np.column_stack([np.cos(angles), np.sin(angles)])
    header = ",".join(model.input_names[::-1])
    np.savetxt(table, points[:, ::-1], delimiter=",", header=header, comments="")
    options = "approximate", MODEL, "--points", table, "--tol", "1e-2"
    assert "nothing is proved" in run_command(*options, "-o", path).out
    assert np.abs(pc.load(path)(points) - model(points)).max() <= 1e-2
    result = run_command(*options, "--json").json
    assert result["error_bound"] is None and 0 < result["observed_error"][0] <= 1e-2
    assert "not both" in get_error_message(*options, *BOX_OPTIONS)
    assert "needs a proof" in get_error_message(*options, "--precision", "int32")
    assert "also an input" in get_error_message(*options, "--partial", table)
