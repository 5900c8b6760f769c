"""The loop file, and the commands that read it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from command import get_error_message, run_command, try_command

import polycast as pc

EXAMPLES = Path(__file__).parents[2] / "examples"
DECAY = """
states = ["x", "y"]
time = 1
[parameters]
k = -2
limit = 2.5
[disturbances]
w = [0, 1]
[equations]
Y = "w"
x = "k*x"
[initial]
y = 0
x = [1, 2]
[[requirements]]
always = "x <= limit"
"""


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("decay.toml").write_text(DECAY)


def test_reach_command_matches_closed_form():
    tube = run_command("reach", "decay.toml", "--json", "-o", "tube.npz").json
    np.testing.assert_allclose(tube["lower"][-1], [np.exp(-2), 0], atol=1e-3)
    np.testing.assert_allclose(tube["upper"][-1], [2 * np.exp(-2), 1], atol=1e-3)
    assert pc.load("tube.npz").upper.tolist() == tube["upper"]
    assert "proved at t = 1" in run_command("show", "tube.npz").out
    for arguments in (
        ["eval", "decay.toml"],
        ["export", "--to", "c"],
        ["simulate", "--from", "0"],
        ["inspect"],
    ):
        get_error_message(arguments[0], "tube.npz", *arguments[1:])


def test_verify_loop_command_exits_with_3_on_violation():
    assert "x <= 2.5" in run_command("verify-loop", "decay.toml").out
    Path("decay.toml").write_text(DECAY.replace("2.5", "1.5"))
    outcome = try_command("verify-loop", "decay.toml", "--json")
    assert outcome.status == 3 and outcome.json["counterexample"][0] > 1.5


def test_verify_loop_command_proves_example_and_draws_it():
    pytest.importorskip("matplotlib")
    arguments = "--plot", "tube.svg", "--phase", "angle,rate"
    assert run_command("verify-loop", EXAMPLES / "pendulum_loop.toml", *arguments).out.startswith(
        "Proved"
    )
    assert "<svg" in Path("tube.svg").read_text()


def test_read_loop_file_accepts_bom_and_model_as_plant():
    x, u = pc.variables(["x", "u"])
    (x + u).save("plant.npz")
    (-0.5 * pc.variables(["x"])[0]).save("law.npz")
    text = 'states = ["x"]\ncontrols = ["u"]\nplant = "plant.npz"\ncontroller = "law.npz"\n'
    text += "continuous = false\ntime = 3\ninitial = {x = [0, 8]}"
    Path("loop.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert run_command("reach", "loop.toml", "--json").json["upper"][-1] == pytest.approx([1])


def test_loop_commands_never_overwrite_their_inputs():
    for name in ("pendulum_loop.toml", "pendulum_controller.onnx"):
        shutil.copy(EXAMPLES / name, name)
    for name in ("pendulum_loop.toml", "pendulum_controller.onnx"):
        assert "also an input" in get_error_message("verify-loop", "pendulum_loop.toml", "-o", name)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("time = 1", "time = ", "line 3"),
        ("time = 1", "", "time is missing"),
        ("time = 1", "time = true", "time must be a number"),
        ("time = 1", "time = inf", "time must be a finite"),
        ("time = 1", "horizon = 1", "'horizon' is unknown"),
        ("time = 1", 'time = 1\ncontroller = "absent.onnx"', "does not exist"),
        ("time = 1", 'time = 1\ncontrols = ["u"]', "needs a controller"),
        ("k = -2", "k = -2\nperiod = 0.1", "period is inside [parameters]"),
        ("k = -2", "k = -2\nx = 1", "x is used twice"),
        ('["x", "y"]', "[1, 2]", "list of names"),
        ('"k*x"', "\"__import__('os').mkdir('made')\"", "equations.x"),
        ('"k*x"', '"k*z"', "'z'"),
        ('Y = "w"', "", "missing: y"),
        ("[1, 2]", "[2, 1]", "initial.x must be [lower, upper]"),
        ("[1, 2]", '["1", 2]', "initial.x must be a finite number"),
        ("always", "eventually", "requirements[0] must have one of"),
        ('"x <= limit"', "3", "text or a list"),
        ('"x <= limit"', '"x <= 1"\nduring = [0, 5]', "during"),
        ('[[requirements]]\nalways = "x <= limit"', "", "no [[requirements]]"),
    ],
)
def test_verify_loop_command_rejects_invalid_file(old, new, message):
    Path("decay.toml").write_text(DECAY.replace(old, new))
    assert message in get_error_message("verify-loop", "decay.toml")
    assert not Path("made").exists()
