import numpy as np
import pandas as pd
import pytest
from command import run_command

import polycast as pc
from polycast.base.arrays import as_indices
from polycast.base.names import match_names

NAMES = ["angle", "rate"]


@pytest.fixture
def difference():
    a, b = pc.variables(["a", "b"])
    return a - b


@pytest.mark.parametrize(
    ("provided", "expected", "indices"),
    [
        (["rate", "angle"], NAMES, [1, 0]),
        ([" RATE ", "Angle"], NAMES, [1, 0]),
        (["rate (rad/s)", "angle[rad]"], NAMES, [1, 0]),
        (NAMES, ["rate [m/(s s)]", "angle (°)"], [1, 0]),
        (["t", "T"], ["T", "t"], [1, 0]),
        (["v (m/s)", "v (km/h)"], ["V (km/h)", "V (m/s)"], [1, 0]),
        (["obs[1]", "obs[0]"], ["obs[0]", "obs[1]"], [1, 0]),
        (["y", "'-x"], ["-x", "y"], [1, 0]),
        (["b", "gru\u0308n"], ["gr\u00fcn", "b"], [1, 0]),
        (None, NAMES, [0, 1]),
        (["0", "1"], NAMES, [0, 1]),
        (["X_0", "X_1"], NAMES, [0, 1]),
        (["x1", "x0"], NAMES, [1, 0]),
        (["rate", "angle"], ["x0", "x1"], [0, 1]),
        (["x2", "x1"], ["x0", "x1"], [1, 0]),
    ],
)
def test_match_names_returns_indices(provided, expected, indices):
    assert match_names(provided, expected, "points") == indices


@pytest.mark.parametrize(
    ("provided", "expected", "message"),
    [
        (["u", "v"], NAMES, "do not match"),
        (["b", "c"], ["a", "b"], "missing: a"),
        (["x0", "y"], ["x0", "x1"], "missing: x1"),
        (["x0", "x1"], ["x0", "x2"], "missing: x2"),
        (["angle", "rate", "time"], NAMES, "do not match"),
        (["Rate", "RATE"], NAMES, "2 names match 'rate'"),
        (["angle (deg)"], ["angle (rad)"], "different units"),
        (["a", "b"], ["a", "A"], "do not match"),
    ],
)
def test_match_names_rejects_disagreement(provided, expected, message):
    with pytest.raises(pc.InputError, match=message):
        match_names(provided, expected, "points")


def test_as_indices_uses_the_matcher():
    assert as_indices(["RATE", 0], ["angle", "rate (rad/s)"], "wrt") == (1, 0)


def test_call_matches_labelled_points_by_name(difference):
    frame = pd.DataFrame({"note": ["first"], "B (m)": [1.0], "A": [5.0]})
    for points in frame, frame.to_records(), {"b": [1.0], "a": 5}:
        assert difference(points).tolist() == [[4.0]]
    assert difference(frame.iloc[0]).tolist() == difference({"b": 1, "a": 5}).tolist() == [4.0]
    assert pc.taylor(difference, frame.iloc[0], 1).center.tolist() == [5.0, 1.0]
    assert difference(pd.DataFrame([[1.0, 5.0]])).tolist() == [[-4.0]]


@pytest.mark.parametrize("columns", [["u", "v"], ["b", "c"], ["a", "a", "b"]])
def test_call_rejects_frame_with_other_names(difference, columns):
    with pytest.raises(pc.InputError, match="match"):
        difference(pd.DataFrame([range(len(columns))], columns=columns))


def test_call_checks_name_of_single_column():
    (speed,) = pc.variables(["speed"])
    frame = pd.DataFrame({"Speed": [1.0, 2.0], "mass": [3.0, 4.0]})
    np.testing.assert_array_equal(speed(frame["Speed"]), [[1], [2]])
    with pytest.raises(pc.InputError, match="mass"):
        speed(frame["mass"])


@pytest.fixture
def controller():
    return pc.load_model(lambda x: 10 * x[0] + x[1], example=np.zeros(2), names=NAMES)


def test_bounds_matches_box_of_series_by_name(controller):
    frame = pd.DataFrame({"rate": [0.0, 1.0], "angle": [0.0, 2.0]})
    assert pc.bounds(controller, pc.Box(frame.min(), frame.max())).upper == pytest.approx([21])


def test_certify_rejects_polynomial_with_other_names(controller):
    p = pc.taylor(controller, [0, 0], 1).rename(["rate", "mass"])
    with pytest.raises(pc.InputError, match="mass"):
        pc.certify(controller, p, pc.Box([0, 0], [1, 1]))


def test_call_rejects_frame_that_moves_fixed_input(controller):
    p = pc.taylor(controller, [0, 0.5], 1, wrt=["angle"])
    with pytest.raises(pc.InputError, match="rate = -2"):
        p(pd.DataFrame({"angle": [1.0], "rate": [-2.0]}))


def test_exports_keep_names_when_read_again(tmp_path):
    p = pc.Polynomial([1, 2, 3], [0, 0], ["-x", "b"])
    p.export("onnx", tmp_path / "p.onnx")
    assert pc.load_model(tmp_path / "p.onnx").input_names == ("-x", "b")
    p.save(tmp_path / "p.npz")
    assert (
        run_command("eval", tmp_path / "p.npz", "-", stdin=b"b,'-x\n1,10\n").out.split()[1]
        == "24.0"
    )


def test_fit_command_skips_ignored_last_column():
    table = b"a,y,id\n" + b"".join(b"%d,%d,%d\n" % (i, 2 * i, i % 3) for i in range(9))
    document = run_command("fit", "-", "--order", 1, "--ignore", "id", "--json", stdin=table).json
    assert (document["input_names"], document["output_names"]) == (["a"], ["y"])
