"""Proofs on the published networks, and the speed of what they give.

python benchmarks/regions.py [SECTION ...]

The sections are command, order, tolerance, bounds, relu, calcite, evaluation and fit.
"""

import json
import resource
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from timing import SHARED, measure_best_time, print_table, run_process, time_once

import polycast as pc
from polycast.regions.certify import certificate

MODELS = SHARED / "models"
FILES = {
    "attitude": "attitude_sigmoid_torch.onnx",
    "quad": "quad_sigmoid_torch.onnx",
    "docking": "docking_tanh_tf2onnx.onnx",
    "Burgers": "pinn_burgers_tanh.onnx",
    "calcite": "calcite_tanh_idaes.onnx",
    "ACAS Xu": "acasxu_1_1.onnx",
}


def load_case(name):
    manifest = json.loads((MODELS / "manifest.json").read_text())
    (entry,) = (entry for entry in manifest if entry["file"] == FILES[name])
    return pc.load_model(MODELS / FILES[name]), pc.Box(entry["box_lo"], entry["box_hi"])


def format_values(values, digits=3):
    return ", ".join(f"{value:.{digits}g}" for value in values)


def measure_call(call):
    """(seconds, result, whether the request was met)."""

    def call_within_budget():
        try:
            return call(), "yes"
        except pc.BudgetError as error:
            return error.result, "no"

    seconds, (result, is_met) = time_once(call_within_budget)
    return seconds, result, is_met


def check_error(model, p, box, bound):
    points = box.sample(20_000, seed=1)
    assert (np.abs(model(points) - p(points)) <= bound).all()


def run_order():
    def iterate_rows():
        for name in "attitude", "quad":
            model, box = load_case(name)
            for n in 3, 5:
                p = pc.taylor(model, at=box.center, order=n)
                for call, label in (
                    (partial(certificate, model, p, box), "certify, Taylor"),
                    (partial(pc.approximate, model, box, n), "approximate"),
                ):
                    seconds, result = time_once(call)
                    check_error(model, result if callable(result) else p, box, result.error_bound)
                    ratios = result.error_bound / result.observed_error
                    yield (
                        name,
                        n,
                        label,
                        format_values(result.error_bound, 2),
                        format_values(ratios),
                        seconds,
                    )

    print_table(
        ["model", "order", "call", "proved error", "proved / observed", "s"], iterate_rows()
    )


def measure_tolerances(cases):
    def iterate_rows():
        for name, tol, limit in cases:
            model, box = load_case(name)
            seconds, q, is_met = measure_call(
                partial(pc.approximate, model, box, tol=tol, time_limit=limit)
            )
            check_error(model, q, box, q.error_bound)
            errors = q.error_bound.max(), q.observed_error.max()
            yield name, f"{tol:g}", is_met, q.n_pieces, q.order, *errors, seconds

    print_table(
        ["model", "tol", "met", "pieces", "order", "proved", "observed", "s"], iterate_rows()
    )


def measure_ranges(cases):
    def iterate_rows():
        for name, limit in cases:
            model, box = load_case(name)
            seconds, result, is_met = measure_call(partial(pc.bounds, model, box, time_limit=limit))
            assert result.contains(model(box.sample(20_000, seed=1))).all()
            first = f"[{result.lower[0]:.5g}, {result.upper[0]:.5g}]"
            yield (
                name,
                is_met,
                format_values(result.width / result.observed.width, 4),
                first,
                seconds,
            )

    print_table(
        ["model", "rtol met", "proved / observed width", "first output", "s"], iterate_rows()
    )


def run_tolerance():
    measure_tolerances([("Burgers", 1e-3, 30), ("Burgers", 1e-6, 30), ("docking", 1e-2, 30)])


def run_bounds():
    measure_ranges([(name, 30) for name in ("attitude", "quad", "docking", "Burgers")])


def run_relu():
    measure_ranges([("ACAS Xu", 20)])
    measure_tolerances([("ACAS Xu", 1e-3, 15)])


def run_calcite():
    measure_ranges([("calcite", 10)])
    model, box = load_case("calcite")
    seconds, q = time_once(partial(pc.approximate, model, box, order=3))
    check_error(model, q, box, q.error_bound)
    row = "calcite", 3, q.error_bound[0], q.observed_error[0], seconds
    print_table(["model", "order", "proved error", "observed error", "s"], [row])


def run_evaluation():
    import onnxruntime

    model, box = load_case("Burgers")
    session = onnxruntime.InferenceSession(MODELS / FILES["Burgers"])

    def iterate_rows():
        for options in {"tol": 1e-3}, {"tol": 1e-4, "order": 3}:
            q = pc.approximate(model, box, **options)
            for count in 1, 102_400, 1_024_000:
                points = box.sample(count)
                peer = partial(session.run, None, {"input": points.astype(np.float32)})
                assert np.abs(peer()[0] - q(points)).max() < options["tol"] + 1e-4
                own_seconds, peer_seconds = (
                    measure_best_time(partial(q, points), 0.2),
                    measure_best_time(peer, 0.1, least=1),
                )
                yield q.n_pieces, q.order, f"{count:,}", 1e3 * own_seconds, 1e3 * peer_seconds

    print_table(
        ["pieces", "order", "points", "ms", "the network in onnxruntime (float32), ms"],
        iterate_rows(),
    )


def run_fit():
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import PolynomialFeatures

    def iterate_rows():
        for count, inputs, n in (10_000, 4, 4), (100_000, 4, 4), (1_000_000, 4, 4), (20_000, 12, 3):
            x = np.random.default_rng(0).uniform(-1, 1, (count, inputs))
            y, peer = (
                np.tanh(x.sum(axis=1)),
                make_pipeline(PolynomialFeatures(n), LinearRegression()),
            )
            own_seconds = measure_best_time(partial(pc.fit, x, y, n), 0.2, least=1)
            peer_seconds = measure_best_time(partial(peer.fit, x, y), 0.2, least=1)
            assert np.allclose(pc.fit(x, y, n)(x[:99])[:, 0], peer.predict(x[:99]))
            yield f"{count:,}", inputs, n, 1e3 * own_seconds, 1e3 * peer_seconds

    print_table(
        ["rows", "inputs", "order", "ms, with held-out error", "scikit-learn, ms"], iterate_rows()
    )


def run_command():
    def iterate_rows(directory):
        for name, *arguments in (
            ("quad", "bounds"),
            ("docking", "bounds"),
            ("Burgers", "approximate", "--tol", "1e-3", "-o", Path(directory, "q.npz")),
            ("quad", "approximate", "--order", "5", "-o", Path(directory, "q.npz")),
        ):
            box = load_case(name)[1]
            ends = [",".join(map(repr, side.tolist())) for side in (box.lower, box.upper)]
            line = [Path(sys.executable).with_name("polycast"), arguments[0], MODELS / FILES[name]]
            line += ["--lower", ends[0], "--upper", ends[1], *arguments[1:]]
            yield name, " ".join(arguments[:3]), *run_process(line)[:2]

    with tempfile.TemporaryDirectory() as directory:
        print_table(["model", "command, in a new process", "s", "peak MB"], iterate_rows(directory))


if __name__ == "__main__":
    # Load the compiled kernels, so that the first row is not charged for it.
    small = pc.load_model(
        lambda x: np.abs(np.tanh(9 * x @ np.ones((2, 3)))) ** 2, example=np.zeros(2)
    )
    pc.approximate(small, pc.Box([0, 0], [1, 1]), tol=1e-2)
    sections = [
        run_command,
        run_order,
        run_tolerance,
        run_bounds,
        run_relu,
        run_calcite,
        run_evaluation,
        run_fit,
    ]
    for section in sections:
        if section.__name__.removeprefix("run_") in sys.argv[1:] or len(sys.argv) == 1:
            section()
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")
