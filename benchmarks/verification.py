"""Properties of the published networks, and of generated ones.

python benchmarks/verification.py [acasxu command lyapunov boxes families memory]
"""

import resource
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
from timing import SHARED, measure_best_time, print_table, run_process, time_once

import polycast as pc
from polycast.files.instances import read_instances


def list_instances(name):
    return read_instances(SHARED / "verification" / name / "instances.csv")


def decide_property(*arguments, time_limit):
    try:
        return "unsat" if pc.verify(*arguments, time_limit=time_limit) else "sat"
    except pc.BudgetError:
        return "undecided"


def measure_instances(label, instances, time_limit):
    """Return a table row. Each instance loads its model and property again."""
    durations, decided_count = [], 0
    for instance in instances:
        seconds, verdict = time_once(partial(decide_property, *instance[:2], time_limit=time_limit))
        assert verdict in (instance.expected, "undecided"), instance
        durations.append(seconds)
        decided_count += verdict == instance.expected
    return label, f"{decided_count} of {len(instances)}", sum(durations), max(durations)


def build_network(sizes, activation, seed=0):
    """Weights are N(0, 1 / fan-in) and biases N(0, 0.09)."""
    rng = np.random.default_rng(seed)
    layers = [
        (rng.normal(size=(a, b)) / a**0.5, 0.3 * rng.normal(size=b)) for a, b in pairwise(sizes)
    ]

    def forward(x):
        for weights, bias in layers[:-1]:
            x = activation(x @ weights + bias)
        return x @ layers[-1][0] + layers[-1][1]

    return pc.load_model(forward, example=np.zeros(sizes[0]))


def apply_relu(x):
    return np.maximum(x, 0)


def run_acasxu():
    row = measure_instances("ACAS Xu", list_instances("acasxu"), 20)
    print_table(["set", "decided", "s", "slowest, s"], [row])


def run_lyapunov():
    groups = groupby(list_instances("lyapunov"), lambda instance: instance.model.stem)
    rows = (measure_instances(name, list(group), 300) for name, group in groups)
    print_table(["model", "decided", "s", "slowest, s"], rows)


def run_command():
    program, total = Path(sys.executable).with_name("polycast"), 0.0
    instances = list_instances("acasxu")[::15]
    with tempfile.TemporaryDirectory() as directory:
        for instance in instances:
            start, result = time.perf_counter(), Path(directory, "result.txt")
            with suppress(RuntimeError):  # a violation has the exit status 3
                run_process([program, "verify", *instance[:2], "-o", result])
            total += time.perf_counter() - start
            assert result.read_text().split()[0] == instance.expected
            result.unlink()
    print_table(["commands", "s in all"], [(len(instances), total)])


def run_boxes():
    network, edges = build_network([1, 100, 100, 1], apply_relu), np.linspace(-2, 2, 201).tolist()
    values = [network(np.linspace(a, b, 200)[:, None]) for a, b in pairwise(edges)]
    margin = 0.01 * np.ptp(values)
    alternatives = "\n".join(
        f"(and (>= X_0 {a}) (<= X_0 {b}) (>= Y_0 {y.max() + margin}))"
        for (a, b), y in zip(pairwise(edges), values, strict=True)
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "boxes.vnnlib")
        path.write_text(
            f"(declare-const X_0 Real) (declare-const Y_0 Real) (assert (or {alternatives}))"
        )
        assert pc.verify(network, path)
        print_table(["boxes", "s"], [(200, measure_best_time(partial(pc.verify, network, path)))])


def run_families():
    """The threshold lies 2% of the output's range above, and then below, the observed maximum."""

    def measure(label, sizes, activation, radius):
        network, box = build_network(sizes, activation), pc.Box([-radius] * sizes[0], radius)
        try:
            observed = pc.bounds(network, box, time_limit=2).observed
        except pc.BudgetError as error:
            observed = error.result.observed
        texts = (f"y0 <= {observed.upper[0] + k * observed.width[0]}" for k in (0.02, -0.02))
        results = (
            time_once(partial(decide_property, network, box, x, time_limit=10)) for x in texts
        )
        return label, "-".join(map(str, sizes)), *(cell for pair in results for cell in pair[::-1])

    cases = (
        ("ReLU", [6, 64, 64, 64, 1], apply_relu, 1),
        ("tanh", [6, 64, 64, 64, 1], np.tanh, 1),
        ("sigmoid", [8, 100, 100, 1], lambda x: 1 / (1 + np.exp(-3 * x)), 1),
        ("ReLU", [100, 30, 30, 1], apply_relu, 0.05),
    )
    header = ["activation", "layers", "above", "s", "below", "s"]
    print_table(header, (measure(*case) for case in cases))


def run_memory():
    network = build_network([12, 50, 50, 50, 1], apply_relu)
    with suppress(pc.BudgetError):
        pc.bounds(network, pc.Box([-1] * 12, 1), rtol=1e-6, time_limit=60)


if __name__ == "__main__":
    # Load the compiled kernels, so that the first row is not charged for it.
    pc.verify(
        build_network([2, 3, 1], lambda x: np.tanh(apply_relu(x))), pc.Box([0, 0], 1), "y0 < 9"
    )
    for section in run_acasxu, run_command, run_lyapunov, run_boxes, run_families, run_memory:
        if section.__name__.removeprefix("run_") in sys.argv[1:] or len(sys.argv) == 1:
            section()
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
