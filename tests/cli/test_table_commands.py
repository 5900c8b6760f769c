"""Every command that reads a table gives the same result for each way of saving it."""

from datetime import date, timedelta
from itertools import product
from pathlib import Path

import pytest
from command import run_command

import polycast as pc

ROWS = [(a, b, c, 1.5 + a - 2.25 * b * c) for a, b, c in product([0, 1], repeat=3)]
HEADER = ["a", "größe", "c", "y"]
COMMANDS = [
    ("eval", "p.npz", "t.csv"),
    ("fit", "t.csv", "--order", 1, "--holdout", 0),
    ("train", "t.csv", "--kind", "linear", "-o", "machine.npz"),
    ("predict", "machine.npz", "t.csv"),
    ("interactions", "t.csv"),
    ("taylor", "p.npz", "--at", "t.csv", "--order", 1, "--no-radii"),
    ("simulate", "step.npz", "--from", "t.csv", "--steps", 1),
]


def write_table(rows, header, delimiter=",", decimal=".", encoding="utf-8", title="", units=()):
    lines = [delimiter.join(map(str, row)).replace(".", decimal) for row in rows]
    text = "\n".join([title + delimiter.join(header), delimiter.join(units), *lines])
    Path("t.csv").write_text(text, encoding, newline="\n" if encoding == "utf-8" else "\r\n")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"delimiter": ";", "decimal": ",", "encoding": "cp1252"},
        {"delimiter": "\t", "encoding": "utf-16", "title": "Run 3, March\n\n"},
        {"delimiter": " ", "title": "# "},
        {"delimiter": "|", "encoding": "utf-8-sig", "units": ["m", "kg", "-", "m/s"]},
    ],
)
def test_commands_ignore_table_format(options):
    c, a = pc.variables(["C", "A"])
    (c - 3 * a).save("p.npz")
    pc.stack([c + a, a]).save("step.npz")
    write_table(ROWS, HEADER)
    expected = [run_command(*command).out for command in COMMANDS]
    write_table(ROWS, HEADER, **options)
    assert [run_command(*command).out for command in COMMANDS] == expected


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%Y", "%d-%b-%y", "%Y-%m-%d 00:00:00"])
def test_fit_and_eval_ignore_date_format(date_format):
    days = [(date(2024, 1, 1) + timedelta(n), 10 + 2 * n) for n in range(0, 40, 3)]
    write_table(days, ["day", "y"])
    run_command("fit", "t.csv", "--order", 1, "-o", "p.npz")
    write_table([(day.strftime(date_format), y) for day, y in days], ["day", "y"], ";")
    values = run_command("eval", "p.npz", "t.csv", "--json").json["values"]
    assert [y for (y,) in values] == pytest.approx([y for _, y in days])
