"""Using a polynomial: python benchmarks/use.py [statistics | c | sizes]..."""

import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from network_c import emit_network_c
from timing import SHARED, measure_best_time, print_table, time_once

import polycast as pc
from polycast.polynomial.tree import Tree

CONTROLLERS = {
    "attitude": pc.Box(
        [-0.45, -0.55, 0.65, -0.75, 0.85, -0.65], [-0.44, -0.54, 0.66, -0.74, 0.86, -0.64]
    ),
    "quad": pc.Box([-0.4] * 6 + [0] * 6, [0.4] * 6 + [0] * 6),
}
COMPILERS = {"-O2": ["-O2"], "-O3 native": ["-O3", "-march=native", "-ffp-contract=fast"]}

# Calls one point at a time, from another file so that nothing is inlined or hoisted.
DRIVER = """
#define _POSIX_C_SOURCE 199309L
#include <stdio.h>
#include <time.h>
int f_eval(const REAL *x, REAL *y);
static REAL x[1000][INPUTS], y[1000][3];
int main(void) {
    double best = 1e9;
    if (fread(x, sizeof x, 1, stdin) != 1) return 1;
    for (int repeat = 0; repeat < 30; ++repeat) {
        struct timespec a, b;
        clock_gettime(CLOCK_MONOTONIC, &a);
        for (int i = 0; i < 1000; ++i) if (f_eval(x[i], y[i])) return 1;
        clock_gettime(CLOCK_MONOTONIC, &b);
        double seconds = (b.tv_sec - a.tv_sec) + 1e-9 * (b.tv_nsec - a.tv_nsec);
        if (seconds < best) best = seconds;
    }
    printf("%g", best / 1000);
    for (int i = 0; i < 3000; ++i) printf(" %.17g", (double)y[i / 3][i % 3]);
    return 0;
}
"""


def build_random_polynomial(inputs, order, outputs=1):
    shape = math.comb(inputs + order, order), outputs
    return pc.Polynomial(np.random.default_rng(0).normal(size=shape), np.zeros(inputs))


def benchmark_statistics():
    """Mean, variance, and first-order and total indices, beside chaospy's two routes."""
    import chaospy

    def ours(p, inputs):
        s = p.statistics(inputs)
        return s.mean, s.variance, s.first_order, s.total

    def direct(polynomial, joint):
        functions = chaospy.E, chaospy.Var, chaospy.Sens_m, chaospy.Sens_t
        return [function(polynomial, joint) for function in functions]

    def spectral(p, joint):
        basis = chaospy.generate_expansion(p.order, joint, normed=True)
        nodes, weights = chaospy.generate_quadrature(p.order, joint, rule="gaussian")
        c = basis(*nodes) @ (weights * p(nodes.T)[:, 0])
        indices = chaospy.FirstOrderSobol(basis, c), chaospy.TotalOrderSobol(basis, c)
        return c[0], c[1:] @ c[1:], *indices

    def ishigami(x):
        return np.sin(x[0]) + 7 * np.sin(x[1]) ** 2 + 0.1 * x[2] ** 4 * np.sin(x[0])

    def row(name, p, kind, *parameters):
        present = p.coefficients[:, 0] != 0
        terms = zip(map(tuple, p.exponents[present]), p.coefficients[present, 0], strict=True)
        polynomial, inputs = chaospy.polynomial(dict(terms)), getattr(pc, kind)(*parameters)
        joint = chaospy.J(*(getattr(chaospy, kind)(*parameters) for _ in p.center))
        first, found = time_once(lambda: ours(p, inputs))
        warm, peers = measure_best_time(lambda: ours(p, inputs), 0.1), []
        for route in (lambda: direct(polynomial, joint), lambda: spectral(p, joint)):
            seconds, expected = time_once(route)
            peers.append(min(seconds, time_once(route)[0]))
            for a, b in zip(found, expected, strict=True):
                np.testing.assert_allclose(a[..., 0], b, rtol=1e-6, atol=1e-6)
        peer_ms = [round(1e3 * seconds) for seconds in peers]
        return name, kind, 1e3 * first, 1e3 * warm, *peer_ms, round(min(peers) / warm)

    model = pc.load_model(ishigami, example=np.zeros(3))
    cases = [
        ("Ishigami, order 10", pc.taylor(model, [0, 0, 0], 10), "Uniform", -np.pi, np.pi),
        ("3 inputs, order 3", build_random_polynomial(3, 3), "Uniform", -1, 2),
        ("5 inputs, order 2", build_random_polynomial(5, 2), "Normal", 1, 0.5),
    ]
    header = [
        "polynomial",
        "inputs",
        "first, ms",
        "warm, ms",
        "direct, ms",
        "spectral, ms",
        "ratio",
    ]
    print_table(header, (row(*case) for case in cases))


def run_c(source, real, flags, points):
    """(seconds per call, bytes of code and data, values)."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "f.c").write_text(source)
        Path(directory, "main.c").write_text(DRIVER)
        sizes = [f"-DREAL={real}", f"-DINPUTS={points.shape[1]}"]
        subprocess.run(["gcc", "-std=c99", *flags, "-c", "f.c"], cwd=directory, check=True)
        subprocess.run(["gcc", "-O2", *sizes, "main.c", "f.o", "-lm"], cwd=directory, check=True)
        size = subprocess.check_output(["size", "f.o"], cwd=directory).split()[-3]
        content = points.astype(np.float32 if real == "float" else np.float64).tobytes()
        seconds, *values = map(
            float, subprocess.check_output(f"{directory}/a.out", input=content).split()
        )
    return seconds, int(size), np.reshape(values, (len(points), -1))


def benchmark_c():
    """The exported C at a proved 1e-4, beside the network in plain C and in onnxruntime."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    def rows(name, box):
        path = SHARED / "models" / f"{name}_sigmoid_torch.onnx"
        q, points = pc.approximate(path, box, tol=8e-5), box.sample(1000).astype(np.float32)
        truth = pc.load_model(path)(points)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        feed = {session.get_inputs()[0].name: points[:1]}
        np.testing.assert_allclose(session.run(None, feed)[0], truth[:1], atol=1e-4)
        runtime = measure_best_time(lambda: session.run(None, feed), 0.2)
        print(f"{name}: {q!r}; onnxruntime takes {1e9 * runtime:.0f} ns from Python\n")
        for real in ("double", "float"):
            bound, network = (
                pc.export.c_error_bound(q, real).max(),
                emit_network_c(pc.load_model(path), real),
            )
            assert bound <= 1e-4, bound
            source = q.export("c", name="f", precision=real)
            fast_math = run_c(network, real, ["-Ofast", "-march=native"], points)[0]
            for label, flags in COMPILERS.items():
                seconds, size, values = run_c(source, real, flags, points)
                peer, peer_size, peer_values = run_c(network, real, flags, points)
                assert np.abs(values - truth).max() <= bound
                np.testing.assert_allclose(peer_values, truth, atol=1e-4)
                yield (
                    real, label, float(bound), round(1e9 * seconds), size, round(1e9 * peer),
                    peer_size, min(peer, runtime) / seconds, fast_math / seconds,
                )  # fmt: skip

    header = ["type", "gcc", "proved", "ns", "bytes", "network, ns", "bytes", "ratio", "vs -Ofast"]
    for name, box in CONTROLLERS.items():
        print_table(header, list(rows(name, box)))


def build_piece_grid(count):
    """Pieces of order 4 in four inputs, by halving each input in turn."""
    cuts = np.arange(count - 1)
    axes, children = np.log2(cuts + 1).astype(int) % 4, 2 * cuts[:, None] + [1, 2]
    middles = np.zeros((2 * len(cuts) + 1, 4))
    for cut in cuts:
        step = 0.5 ** (int(np.log2(cut + 1)) // 4 + 1) * np.eye(4)[axes[cut]]
        middles[children[cut]] = middles[cut] - step, middles[cut] + step
    children = np.where(children < len(cuts), children, len(cuts) - 1 - children)
    coefficients = np.random.default_rng(0).normal(size=(count, 70, 2))
    tree, bounds = Tree(axes, middles[cuts, axes], children), np.zeros((count, 2))
    return pc.Piecewise(pc.Box([-1] * 4, 1), tree, coefficients, error_bounds=bounds)


def benchmark_sizes():
    """Each operation at a usual size and at about ten times that, in ms."""
    cube = np.random.default_rng(0).normal(size=2**16)
    results = {
        "1,820 terms": build_random_polynomial(12, 4, 3),
        "18,564 terms": build_random_polynomial(12, 6, 3),
        "128 pieces": build_piece_grid(128),
        "1,024 pieces": build_piece_grid(1024),
        "13 features": pc.Multilinear(cube[: 2**13], [f"z{i}" for i in range(13)]),
        "16 features": pc.Multilinear(cube, [f"z{i}" for i in range(16)]),
    }

    def unit(p):
        return pc.Box([-1] * p.n_inputs, 1)

    def indices(p):
        s = p.statistics(unit(p))
        return s.first_order, s.total, s.second_order

    with tempfile.TemporaryDirectory() as directory:
        operations = {
            "sum": lambda p: p + p,
            "product, cut at the order": lambda p: p.multiply(p, p.order),
            "Jacobian at 100 points": lambda p: p.jacobian(unit(p).sample(100)),
            "Hessian at 10 points": lambda p: p.hessian(unit(p).sample(10)),
            "fix one input": lambda p: p.fix({0: 0.3}),
            "drop_small": lambda p: p.drop_small(0.1, unit(p)),
            "all Sobol indices": indices,
            "export c": lambda p: p.export("c"),
            "export onnx": lambda p: p.export("onnx"),
            "export csv": lambda p: p.export("csv"),
            "report on one output": lambda p: p.report(f"{directory}/r.html", outputs=0),
        }
        rows = (
            [name, *(1e3 * measure_best_time(lambda: use(p), 0.02, 1) for p in results.values())]  # noqa: B023
            for name, use in operations.items()
        )
        print_table(["ms", *results], rows)


SECTIONS = {"statistics": benchmark_statistics, "c": benchmark_c, "sizes": benchmark_sizes}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
