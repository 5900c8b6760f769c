"""polycast verify, for one property and for a list of instances."""

import csv
import re
import shutil
from pathlib import Path

import pytest
from command import get_error_message, run_command, try_command

import polycast as pc

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL, BOX = EXAMPLES / "pendulum_controller.onnx", ("--lower", "0.2,0", "--upper", "1,2")


@pytest.fixture
def directory(tmp_path):
    """A model, a property that holds, and one that is violated."""
    shutil.copy(MODEL, tmp_path / "m.onnx")
    text = (EXAMPLES / "pendulum.vnnlib").read_text()
    (tmp_path / "holds.vnnlib").write_text(text)
    (tmp_path / "fails.vnnlib").write_text(text.replace("-2.5", "-4.0"))
    return tmp_path


def test_verify_prints_verdict_and_sets_exit_status(directory):
    assert "holds (unsat)" in run_command("verify", MODEL, directory / "holds.vnnlib").out
    violated = try_command("verify", MODEL, directory / "fails.vnnlib", "--json")
    assert violated.status == 3 and not violated.json["holds"]
    assert pc.load_model(MODEL)(violated.json["counterexample"])[0] >= -4


def test_verify_takes_requirements_and_assumptions(tmp_path):
    assert "holds" in run_command("verify", MODEL, *BOX, "--require", "-20 <= y0 <= -2.5").out
    assert (
        try_command("verify", MODEL, *BOX, "--require", "y0 <= -4", "-o", tmp_path / "r").status
        == 3
    )
    assert (tmp_path / "r").read_text().startswith("sat\n((X_0 ")
    run_command("verify", MODEL, *BOX, "--require", "y0 <= -4", "--assume", "x0 + x1 >= 1")


def test_verify_writes_timeout(shared, tmp_path):
    files = shared / "verification/acasxu/4_2.onnx", shared / "verification/acasxu/prop_2.vnnlib"
    outcome = try_command("verify", *files, "--time-limit", 1e-9, "-o", tmp_path / "r", "--json")
    assert outcome.status == 1 and (tmp_path / "r").read_text() == "timeout\n"
    assert outcome.json["holds"] is None and outcome.json["undecided_fraction"] > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either a PROPERTY"),
        (BOX, "either a PROPERTY"),
        (("--require", "y0 <= 1"), "--lower"),
        ((EXAMPLES / "pendulum.vnnlib", "--require", "y0 <= 1"), "either a PROPERTY"),
        ((EXAMPLES / "pendulum.vnnlib", "--results", "r"), "instances.csv"),
    ],
)
def test_verify_rejects_incomplete_arguments(arguments, message):
    assert message in get_error_message("verify", MODEL, *arguments)


def test_verify_runs_competition_instances(directory):
    (directory / "instances.csv").write_text("m.onnx,holds.vnnlib,60\nm.onnx,fails.vnnlib,60\n")
    assert "\nunsat\n" in run_command("verify", directory / "instances.csv").out
    run_command("verify", directory / "instances.csv", "--results", directory / "out")
    assert (directory / "out/1.txt").read_text() == "unsat\n"
    verdict, assignments = (directory / "out/2.txt").read_text().split("\n", 1)
    values = {name: float(value) for name, value in re.findall(r"\((\w+) (\S+?)\)", assignments)}
    assert (
        verdict == "sat" and pc.load_model(MODEL)([values["X_0"], values["X_1"]]) == values["Y_0"]
    )
    rows = csv.DictReader((directory / "out/results.csv").read_text().splitlines())
    assert [row["result"] for row in rows] == ["unsat", "sat"]


def test_verify_continues_after_failed_instance(directory):
    rows = "model,property,expected", "x.onnx,holds.vnnlib,", "m.onnx,holds.vnnlib,sat"
    (directory / "instances.csv").write_text("\n".join(rows))
    outcome = try_command("verify", directory / "instances.csv", "--json")
    assert [row["result"] for row in outcome.json["instances"]] == ["error", "unsat"]
    assert outcome.status == 1 and "sat was expected" in outcome.err and "2 of 2" in outcome.err


def test_bounds_selects_disjunct(tmp_path):
    text = "(declare-const X_0 Real) (declare-const X_1 Real) (assert (= X_1 0))"
    (path := tmp_path / "p.vnnlib").write_text(text + "(assert (or (= X_0 0) (= X_0 0.5)))")
    assert "--disjunct" in get_error_message("bounds", MODEL, "--box", path)
    result = run_command("bounds", MODEL, "--box", path, "--disjunct", 1, "--json").json
    assert result["observed"]["argmin"] == [[0.5, 0]]
