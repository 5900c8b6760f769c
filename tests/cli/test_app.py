"""What all commands share: help, failures, progress and output."""

import csv
import io
import shlex
import subprocess
import sys
import time
from importlib import import_module

import numpy as np
import pytest
from command import get_error_message, run_command, try_command
from typer.main import get_command

import polycast as pc
from polycast.base import progress
from polycast.base.progress import COMPILING_MESSAGE
from polycast.cli import app, terminal
from polycast.cli.output import write_csv, write_json


@pytest.mark.parametrize("name", app.list_commands())
def test_help_examples_parse(name):
    assert f"\n  {name} " in run_command("--help").out
    assert "Examples:" in run_command(name, "--help").out
    command = get_command(app.build_app([name])).commands[name]
    module = import_module(f"polycast.cli.commands.{name.replace('-', '_')}")
    examples = module.EXAMPLES.replace("\\\n", " ")
    lines = [line for line in examples.splitlines() if f"polycast {name} " in line]
    assert lines
    for line in lines:
        words = shlex.split(line.partition(f"polycast {name} ")[2].split(" >")[0], comments=True)
        command.make_context(name, words)


def test_main_rejects_unknown_command():
    assert "taylr" in get_error_message("taylr")


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
        (MemoryError(), 1, "Error: Out of memory."),
        (OSError(28, "No space left on device"), 1, "Error: Cannot use the output: No space"),
        (pc.InputError("name \x1b[2J"), 1, "Error: name \\x1b[2J\n"),
    ],
)
def test_main_reports_failure_in_one_line(monkeypatch, error, status, message):
    def fail(path):
        raise error

    monkeypatch.setattr("polycast.api.load.load", fail)
    outcome = try_command("show", "p.npz")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (status, "", 1)
    assert outcome.err.startswith(message)


def test_main_exits_quietly_on_closed_pipe(tmp_path):
    pc.Polynomial(np.arange(1891.0), [1, 2], ["a" * 100, "b"]).save(tmp_path / "p.npz")
    command = [sys.executable, "-m", "polycast", "show", tmp_path / "p.npz", "--all"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"Polynomial of order 60")
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


@pytest.mark.parametrize(("is_terminal", "delay"), [(True, -1), (True, 60), (False, -1)])
def test_show_progress_requires_terminal_and_delay(monkeypatch, is_terminal, delay):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(terminal, "PROGRESS_DELAY_SECONDS", delay)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "REFRESH_SECONDS", 0.001)
    expected = is_terminal and delay < 0
    with terminal.show_progress():
        progress.report_progress(COMPILING_MESSAGE)
        progress.report_progress(COMPILING_MESSAGE)
        progress.report_progress("Reading [red]x", 0.5)
        deadline = time.monotonic() + (30 if expected else 0.1)
        while "50%" not in stream.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
    assert stream.getvalue().count(COMPILING_MESSAGE) == 1
    assert ("Reading [red]x" in stream.getvalue()) == expected


def test_write_csv_round_trips_floats(tmp_path, monkeypatch):
    monkeypatch.setattr("polycast.cli.output.CELLS_PER_BLOCK", 1000)
    values = np.frombuffer(np.random.default_rng(0).bytes(8 * 6000)).reshape(-1, 3).copy()
    values[:2] = [[np.nan, np.inf, -np.inf], [5e-324, -0.0, 0.1]]
    write_csv("abc", values[:, 0], values[:, 1:], path=tmp_path / "out.csv")
    read = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)
    np.testing.assert_array_equal(read, values)


def test_write_csv_escapes_formulas(tmp_path):
    cells = ["=1+1", "@a", " -x", "+1+b", "-1", 'say "a,b"', "a;=b", "two\nlines", ""]
    write_csv(["=name", "n"], cells, np.arange(9), path=tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["'=name", "n"]
    safe = ["'=1+1", "'@a", "' -x", "'+1+b", "-1", 'say "a,b"', "a;=b", "two\\nlines", ""]
    assert rows == [[text, str(i)] for i, text in enumerate(safe)]


def test_write_json_replaces_nan_with_null(tmp_path):
    document = {"a": np.array([[1, np.nan], [np.inf, 2]]).T, "b": np.float64("-inf")}
    write_json(
        document | {"c": np.array(["x"]), "d": tmp_path.relative_to(tmp_path)}, tmp_path / "j"
    )
    assert (tmp_path / "j").read_text() == (
        '{"a":[[1.0,null],[null,2.0]],"b":null,"c":["x"],"d":"."}\n'
    )
