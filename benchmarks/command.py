"""The command, from a new process to its last line: python benchmarks/command.py [SECTION...]"""

import io
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import orjson
from timing import SHARED, measure_best_time, print_table, run_process, time_once

import polycast as pc

POLYCAST = str(Path(sys.executable).with_name("polycast"))
QUAD = str(SHARED / "models" / "quad_sigmoid_torch.onnx")
MAIN_JOB = [POLYCAST, "taylor", QUAD, "--at", "0", "--order", "4", "-o", "quad.npz"]
# The same job as `polycast eval`, as a user of pandas and scikit-learn would write it.
PEER = """
import sys, numpy, pandas, sklearn.preprocessing
features = sklearn.preprocessing.PolynomialFeatures(4).fit(numpy.zeros((1, 12)))
weights = numpy.load("weights.npy")
for i, part in enumerate(pandas.read_csv(sys.argv[1], chunksize=10_000)):
    values = pandas.DataFrame(features.transform(part.to_numpy()) @ weights)
    values.to_csv(sys.stdout, index=False, header=i == 0)
"""


def time_command(command, repeats=3):
    return min(run_process(command) for _ in range(repeats))


def measure_start():
    run_process(MAIN_JOB)
    jobs = [
        ("`--help`", [POLYCAST, "--help"], 0.3),
        ("`taylor`, quad at order 4", MAIN_JOB, 1.5),
        ("`show`", [POLYCAST, "show", "quad.npz"], "-"),
    ]
    rows = ((name, time_command(command)[0], target) for name, command, target in jobs)
    print_table(["command", "seconds", "target, s"], rows)


def measure_first_call():
    with tempfile.TemporaryDirectory() as cache:
        seconds, _, _ = run_process(MAIN_JOB, env=os.environ | {"NUMBA_CACHE_DIR": cache})
    print_table(["command", "seconds", "target, s"], [("`taylor`, nothing cached", seconds, 15)])


def measure_refusals():
    Path("cut.onnx").write_bytes(Path(QUAD).read_bytes()[:1000])
    cases = {
        "missing file": ["absent.onnx", "--at", "0", "--order", "4"],
        "cut file": ["cut.onnx", "--at", "0", "--order", "4"],
        "centre with NaN": [QUAD, "--at", "nan", "--order", "4"],
        "negative order": [QUAD, "--at", "0", "--order", "-1"],
        "past the size limit": [QUAD, "--at", "0", "--order", "40"],
    }

    def measure_row(name):
        command = [POLYCAST, "taylor", *cases[name]]
        seconds, done = time_once(partial(subprocess.run, command, capture_output=True))
        assert done.returncode == 1 and done.stderr.startswith(b"Error: "), done
        return name, seconds, 3

    print_table(["bad input", "seconds", "target, s"], map(measure_row, cases))


def write_points(rows):
    points = np.random.default_rng(0).uniform(-0.4, 0.4, (rows, 12))
    body = orjson.dumps(points, option=orjson.OPT_SERIALIZE_NUMPY)[2:-2].replace(b"],[", b"\n")
    Path("points.csv").write_bytes(",".join(f"x{i}" for i in range(12)).encode() + b"\n" + body)
    return points


def measure_evaluation(sizes=(10, 100_000), with_peer=True):
    from sklearn.preprocessing import PolynomialFeatures

    p = pc.taylor(QUAD, at=np.zeros(12), order=4)
    p.save("quad.npz")
    powers = PolynomialFeatures(4).fit(np.zeros((1, 12))).powers_
    np.save("weights.npy", [p.coefficient(exponents) for exponents in powers])

    def measure_row(count):
        expected = p(write_points(count))
        commands = [[POLYCAST, "eval", "quad.npz"], [sys.executable, "-c", PEER]][: 1 + with_peer]
        runs = [time_command([*command, "points.csv"], 1 + with_peer) for command in commands]
        for _, _, text in runs:
            actual = np.loadtxt(io.StringIO(text), delimiter=",", skiprows=1)
            np.testing.assert_allclose(actual, expected, atol=1e-10)
        return f"{count:,}", runs[0][0], runs[1][0] if with_peer else "not run"

    print_table(["rows", "`eval`, s", "pandas and scikit-learn, s"], map(measure_row, sizes))


def measure_tables():
    import pandas

    from polycast.files.table import read_table

    points = write_points(100_000)
    text = Path("points.csv").read_text()
    forms = {
        "commas": (text, {}),
        "decimal commas": (text.replace(",", ";").replace(".", ","), {"sep": ";", "decimal": ","}),
        "a text column": ("id," + text.replace("\n", "\nrun,"), {}),
    }

    def measure_row(name):
        content, options = forms[name]
        Path("form.csv").write_text(content)
        names = [f"x{i}" for i in range(12)]
        assert np.array_equal(read_table("form.csv").read_points(names), points)
        ours = measure_best_time(lambda: read_table("form.csv").read_points(names), least=2)
        return (
            name,
            ours,
            measure_best_time(lambda: pandas.read_csv("form.csv", **options), least=2),
        )

    print_table(
        ["100,000 × 12", "polycast, s", "pandas, told the format, s"], map(measure_row, forms)
    )


SECTIONS = {
    "start": measure_start,
    "first": measure_first_call,
    "refusals": measure_refusals,
    "eval": measure_evaluation,
    "million": partial(measure_evaluation, [1_000_000], with_peer=False),
    "tables": measure_tables,
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for section in sys.argv[1:] or SECTIONS:
            SECTIONS[section]()
