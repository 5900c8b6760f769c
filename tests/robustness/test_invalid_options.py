"""Every command, with each option in turn given an odd value: a result, or one clean message."""

import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import typer
from command import run_command, try_command

import polycast as pc
from polycast.cli.app import build_app, list_commands
from polycast.cli.commands.verify import VIOLATED_EXIT_STATUS

STRIDE = 1 if os.environ.get("POLYCAST_THOROUGH") else 11
EXAMPLES = Path(__file__).parents[2] / "examples"
ODD = [
    "", " ", "nan", "inf", "-1", "0", "0.5", "1e308", "1e999", "9" * 30, "1,,2", "a=", "=1",
    "angle=nan", "text", "é\n\x1b[2J", "\udcff", "n" * 300, ".", "-", "empty", "empty.npz",
    "noise.onnx", "noise.npy", "table.csv", "pieces.npz", "cube.npz", "machine.npz",
    "absent/file.npz",
]  # fmt: skip
BOX = "--lower 0 --upper 0.1"
LOOP = """
states = ["angle", "rate"]
controller = "m.onnx"
period = 0.1
time = 0.2
equations = {angle = "rate", rate = "torque"}
initial = {angle = [0, 0.1], rate = 0}
requirements = [{always = "angle <= 1"}]
"""
DECAY = """
states = ["x"]
time = 1
equations = {x = "-x"}
initial = {x = [-1, 1]}
"""
COMMANDS = {
    "approximate": f"m.onnx {BOX} --tol 0.1",
    "bounds": f"m.onnx {BOX} --time-limit 0.2",
    "certify": f"m.onnx taylor.npz {BOX}",
    "eval": "taylor.npz table.csv",
    "export": "pieces.npz --to c",
    "fit": "table.csv --order 1",
    "inspect": "m.onnx",
    "interactions": "m.onnx",
    "lipschitz": f"m.onnx {BOX}",
    "predict": "machine.npz table.csv",
    "reach": "loop.toml --time-limit 30",
    "region-of-attraction": "decay.toml",
    "replace-controller": "loop.toml --time-limit 30",
    "report": "cube.npz -o page.html",
    "show": "taylor.npz",
    "simulate": "taylor.npz --from 0 --controls 0 --steps 2",
    "taylor": "m.onnx --at 0 --order 2 --no-radii",
    "train": "table.csv --iterations 2",
    "verify": "m.onnx pendulum.vnnlib",
    "verify-loop": "loop.toml --time-limit 30",
}
ELSEWHERE = {"--scheduler"}  # an odd address would still be looked up on the network


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("originals"))


def prepare(directory):
    model = pc.load_model(shutil.copy(EXAMPLES / "pendulum_controller.onnx", directory / "m.onnx"))
    shutil.copy(EXAMPLES / "pendulum.vnnlib", directory)
    (directory / "decay.toml").write_text(DECAY)
    (directory / "loop.toml").write_text(LOOP)
    pc.taylor(model, [0, 0], 2).save(directory / "taylor.npz")
    pc.approximate(model, pc.Box([0, 0], 0.1), 1).save(directory / "pieces.npz")
    pc.multilinear(model).save(directory / "cube.npz")
    rows = np.random.default_rng(0).random((12, 3))
    np.savetxt(directory / "table.csv", rows, delimiter=",", header="angle,rate,y", comments="")
    run_command(
        "train", directory / "table.csv", "--kind", "linear", "-o", directory / "machine.npz"
    )
    for name in ("empty", "empty.npz", "noise.onnx", "noise.npy"):
        (directory / name).write_bytes(rows.tobytes() * name.startswith("noise"))
    return directory


def variations(name):
    """The command line with one odd argument, or one odd option added."""
    good = COMMANDS[name].split()
    for place, parameter in enumerate(
        typer.main.get_command(build_app([name])).commands[name].params
    ):
        flag = parameter.opts[0]
        if not flag.startswith("-"):
            yield from ([name, *good[:place], odd, *good[place + 1 :]] for odd in ODD)
        elif parameter.is_flag:
            yield [name, *good, flag]
        elif flag not in ELSEWHERE:
            yield from ([name, *good, f"{flag}={odd}"] for odd in ODD)


def is_clean(outcome):
    failed = outcome.status in (1, 2) and outcome.err.count("Error: ") >= 1
    return (
        outcome.status in (0, VIOLATED_EXIT_STATUS) or failed
    ) and "\x1b" not in outcome.out + outcome.err


def test_invalid_option_cases_cover_commands():
    assert sorted(COMMANDS) == list_commands()


@pytest.mark.parametrize("name", COMMANDS)
def test_invalid_options_give_no_traceback(name, originals, tmp_path, monkeypatch):
    """One case in `STRIDE`; `POLYCAST_THOROUGH=1` runs them all."""
    monkeypatch.chdir(tmp_path)
    if name == "report":  # drawing is slow, and has its own tests
        monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    for line in [[name, *COMMANDS[name].split()], *variations(name)][::STRIDE]:
        shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            assert is_clean(outcome := try_command(*line)), (line, outcome)
