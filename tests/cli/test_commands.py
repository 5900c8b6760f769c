"""taylor, show and eval, as a user runs them."""

import io
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from command import get_error_message, run_command

import polycast as pc
from polycast.polynomial.tree import Tree

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MODEL, POINTS = EXAMPLES / "pendulum_controller.onnx", EXAMPLES / "points.csv"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def compute_torque(states):
    session = onnxruntime.InferenceSession(MODEL)
    angle, rate = np.asarray(states, np.float32).T[..., None]
    return session.run(None, {"angle": angle, "rate": rate})[0][:, 0]


def values(outcome):
    return np.loadtxt(io.StringIO(outcome.out), delimiter=",", skiprows=1, ndmin=2)


def expand(*options, order=3):
    return run_command("taylor", MODEL, "--order", order, "--json", "--no-radii", *options).json


def test_example_controller_stabilizes_pendulum():
    trainer = runpy.run_path(str(EXAMPLES / "train_pendulum_controller.py"))
    model, states = pc.load_model(MODEL), pc.Box([-1, -2], [1, 2]).sample(50)
    assert np.abs(compute_torque(states) - trainer["teacher"](states)).max() < 0.2
    for _ in range(600):
        angle, rate = states.T
        pull = trainer["GRAVITY"] * np.sin(angle) - trainer["FRICTION"] * rate
        states = states + 0.01 * np.column_stack([rate, pull + model(states)[:, 0]])
    assert np.abs(states).max() < 1e-3


def test_taylor_and_eval_match_onnxruntime():
    printed = run_command("taylor", MODEL, "--at", 0, "--order", 7, "-o", "p.npz").out
    assert all(text in printed for text in ["1e-6", "1e-3", "1e-1", "not proved", "Saved p.npz"])
    assert "torque = " in run_command("show", "p.npz").out
    result = run_command("eval", "p.npz", POINTS)
    assert result.out.startswith("torque\n") and result.err == ""
    points = np.loadtxt(POINTS, delimiter=",", skiprows=1)
    np.testing.assert_allclose(values(result)[:, 0], compute_torque(points), atol=1e-3)
    assert np.array_equal(values(result), pc.load("p.npz")(points))


def test_taylor_reports_radii_for_quadrotor(shared):
    model = shared / "models" / "quad_sigmoid_torch.onnx"
    actual = run_command("taylor", model, "--at", 0, "--order", 4, "-o", "quad.npz", "--json").json
    assert actual["n_terms"] == 1820
    radii = actual["observed"]["radii"]
    assert 0 < radii[0] < radii[1] < radii[2] < actual["observed"]["searched"]
    points = pc.Box(-radii[1], np.full(12, radii[1])).sample(200)
    np.savetxt("points.txt", points)
    assert (
        np.abs(
            values(run_command("eval", "quad.npz", "points.txt")) - pc.load_model(model)(points)
        ).max()
        < 1e-3
    )


def test_taylor_accepts_all_center_formats():
    Path("row.csv").write_text("Rate;Angle\n2;-0,1\n")
    Path("column.txt").write_text("-0.1\n2\n")
    np.save("centre.npy", [-0.1, 2])
    Path("series.csv").write_text(",mean\nrate,2\nangle,-0.1\n")
    Path("pairs.csv").write_text("name,value\nRate (rad/s),2\nmass,9\nangle,-0.1\n")
    Path("bare.csv").write_text("rate,2\nangle,-0.1\n")
    for text in ["-0.1,2", "[-0.1, 2]", "-1e-1 2", *map(str, Path().iterdir())]:
        assert expand("--at", text)["center"] == [-0.1, 2], text
    assert expand("--at", "-0.5")["center"] == [-0.5, -0.5]


def test_taylor_json_contains_all_terms():
    actual, point = expand("--at", "0.1,0.2", order=6), np.array([0.12, 0.17])
    monomials = np.prod((point - actual["center"]) ** np.array(actual["exponents"]), axis=1)
    np.testing.assert_allclose(
        monomials @ actual["coefficients"], compute_torque([point]), atol=1e-5
    )


def test_taylor_saves_one_file_per_center():
    points = np.loadtxt(POINTS, delimiter=",", skiprows=1)
    actual = expand("--at", POINTS, "-o", "p{}.npz")["polynomials"]
    assert [pc.load(entry["file"]).center.tolist() for entry in actual] == points.tolist()
    assert run_command("taylor", MODEL, "--at", POINTS, "--order", 1).out.count("torque = ") == 5
    assert "{}" in get_error_message("taylor", MODEL, "--at", POINTS, "--order", 1, "-o", "one.npz")


def test_taylor_fixes_and_names_inputs():
    held = expand("--at", "0.1,0.5", "--wrt", "angle")
    assert (held["input_names"], held["held"]) == (["angle"], {"rate": 0.5})
    assert expand("--at", "0.1,0.5", "--wrt", "0") == held
    for fix in ["rate=0.5", "1=0.5"]:
        fixed = expand("--at", "0.1", "--fix", fix)
        np.testing.assert_allclose(fixed["coefficients"], held["coefficients"], rtol=1e-12)
    named = expand("--at", 0, "--names", "θ,ω", "--shape", "angle=1,1", "--output-name", "torque")
    assert named["input_names"] == ["θ", "ω"]


def test_eval_rejects_changed_fixed_input():
    expand("--at", 0, "--wrt", "angle", "-o", "p.npz")
    assert "holds rate at 0.0" in get_error_message("eval", "p.npz", POINTS)
    assert len(values(run_command("eval", "p.npz", POINTS, "--extrapolate"))) == 5
    assert len(values(run_command("eval", "p.npz", "-", stdin=b"angle,rate\n1,0\n"))) == 1


def test_eval_reads_stdin_and_arrays():
    pc.Polynomial([1, 2, 3], [0, 0], ["a", "b"], ["y"]).save("p.npz")
    assert run_command("eval", "p.npz", "-", stdin=b"B\tA\n1\t10\n").out == "y\n24.0\n"
    assert "do not match" in get_error_message("eval", "p.npz", "-", stdin=b"u,v\n10,1\n")
    np.save("points.npy", [[10, 1], [0, 0]])
    assert run_command("eval", "p.npz", "points.npy", "--json").json["values"] == [[24], [1]]
    assert run_command("eval", "p.npz", "points.npy", "-o", "y.csv").out == ""
    assert Path("y.csv").read_text() == "y\n24.0\n1.0\n"


def test_show_and_eval_handle_piecewise():
    errors = {"error_bounds": [[0.123456789]], "observed_error": [0.1]}
    pc.Piecewise(pc.Box([0], [2]), Tree.single_piece(), [[[1], [2]]], **errors).save("q.npz")
    assert "0.123456789" in run_command("show", "q.npz").out  # a proved bound is never rounded down
    assert run_command("show", "q.npz", "--json").json["pieces"][0]["coefficients"] == [[1], [2]]
    assert "--extrapolate" in get_error_message("eval", "q.npz", "-", stdin=b"1\n3\n")
    outside = run_command("eval", "q.npz", "-", "--extrapolate", stdin=b"1\n3\n")
    assert values(outside).tolist() == [[1], [5]]


def test_show_and_eval_handle_multilinear():
    pc.Multilinear([1, 2, 0, 4], ["a", "b"]).save("b.npz")
    assert "4*a*b" in run_command("show", "b.npz").out
    assert run_command("show", "b.npz", "--json").json["subsets"] == [[], [0], [0, 1]]
    assert values(run_command("eval", "b.npz", "-", stdin=b"b,a\n0,1\n1,1\n")).tolist() == [
        [3],
        [7],
    ]


def test_show_and_eval_handle_machines():
    points = np.random.default_rng(0).normal(size=(60, 2))
    regressor = pc.PolynomialMachineRegressor("polynomial").fit(points, points.prod(axis=1))
    regressor.save("r.npz")
    assert "y = " in run_command("show", "r.npz").out
    assert run_command("show", "r.npz", "--json").json["polynomial"]["order"] == 2
    predicted = values(run_command("eval", "r.npz", "-", stdin=b"0.5,-2\n"))
    np.testing.assert_allclose(predicted, [[-1]], atol=0.05)
    labels = np.where(points[:, 0] > 0, "up", "down")
    pc.PolynomialMachineClassifier("linear").fit(points, labels).save("c.npz")
    assert "down, up" in run_command("show", "c.npz").out
    assert run_command("eval", "c.npz", "-", stdin=b"3,0\n").out.splitlines()[1].startswith("up,")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--at", "1,2,3"], "3 values, but needs 2"),
        (["--at", "0,nan"], "must be finite"),
        (["--at", "0;1"], "neither numbers nor a file"),
        (["--at", ""], "neither numbers nor a file"),
        (["--order", "-1"], "0 or more"),
        (["--order", "two"], "--order"),
        (["--order", "100000"], "limit"),
        (["--wrt", "speed"], "angle, rate"),
        (["--fix", "rate"], "NAME=VECTOR"),
        (["--fix", "speed=1"], "speed"),
        (["--shape", "1,a"], "sizes"),
        (["--names", "a"], "2 distinct names"),
        (["--output-name", "force"], "force"),
        (["-o", "absent/p.npz"], "no directory"),
        (["-o", "."], "not a file name"),
        (["--unknown"], "--unknown"),
    ],
)
def test_taylor_rejects_invalid_options(options, message):
    assert message in get_error_message(
        "taylor", MODEL, "--at", 0, "--order", 2, "-o", "p.npz", *options
    )
    assert not list(Path().iterdir())


def test_taylor_suggests_order_within_limit(shared):
    model = shared / "models" / "quad_sigmoid_torch.onnx"
    message = get_error_message("taylor", model, "--at", 0, "--order", 40)
    assert "206,379,406,870 terms" in message and "would fit" in message


def test_taylor_lists_unsupported_operators():
    model = onnx.load(MODEL)
    first, second = (node for node in model.graph.node if node.op_type == "Tanh")
    first.op_type, second.op_type = "RandomNormalLike", "Hardmax2"
    onnx.save(model, "odd.onnx")
    message = get_error_message("taylor", "odd.onnx", "--at", 0, "--order", 2)
    assert "RandomNormalLike" in message and "Hardmax2" in message


@pytest.mark.parametrize("length", [None, 0, 100, -20])
def test_commands_name_missing_or_truncated_file(length):
    expand("--at", 0, "-o", "whole.npz")
    np.save("whole.npy", np.zeros((20, 2)))
    for whole in [MODEL, Path("whole.npz"), Path("whole.npy")] * (length is not None):
        Path("bad" + whole.suffix).write_bytes(whole.read_bytes()[:length])
    assert "bad.onnx" in get_error_message("taylor", "bad.onnx", "--at", 0, "--order", 1)
    assert "bad.npz" in get_error_message("show", "bad.npz")
    assert "bad.npz" in get_error_message("eval", "bad.npz", POINTS)
    assert "bad.npy" in get_error_message("eval", "whole.npz", "bad.npy")


def test_check_output_protects_input_files():
    for source in (MODEL, POINTS):
        Path(source.name).write_bytes(source.read_bytes())
    Path("link.onnx").symlink_to(MODEL.name)
    Path("p1.csv").write_text("0,0\n1,1\n")
    expand("--at", 0, "-o", "p.npz")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    taylor = ["taylor", MODEL.name, "--order", 1, "--at"]
    for arguments in [
        [*taylor, 0, "-o", "link.onnx"],
        [*taylor, "p1.csv", "-o", "p{}.csv"],
        [*taylor, 0, "--fix", "rate=points.csv", "-o", "./points.csv"],
        ["eval", "p.npz", "points.csv", "-o", "points.csv"],
    ]:
        assert "also an input" in get_error_message(*arguments)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_show_json_lists_factors_of_wide_polynomial():
    x = pc.variables(300)
    (x[7] * x[299] * 3).save("p.npz")
    document = run_command("show", "p.npz", "--json").json
    terms = zip(document["factors"], document["coefficients"], strict=True)
    assert [term for term in terms if term[1] != [0]] == [([7, 299], [3])]
