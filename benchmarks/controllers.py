"""replace_controller on the ten ARCH-COMP loops that hold, checked with the exported C.

python benchmarks/controllers.py [default | inf] [float | int32] [CASE ...]

Needs a C compiler, `cc`.
"""

import ctypes
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from loops import VIOLATED, load_cases
from network_c import emit_network_c
from timing import SHARED, measure_best_time, print_table, time_once

import polycast as pc
from polycast.dynamics import Always, ClosedLoop, ReplacementError, replace_controller

# In its own translation unit, so that the call is neither inlined nor vectorised.
DRIVER = """
int f_eval(const void *x, void *y);
int run(const char *x, char *y, long count, long x_size, long y_size) {
    int outside = 0;
    for (long i = 0; i < count; ++i) outside |= f_eval(x + i * x_size, y + i * y_size);
    return outside;
}
"""


def compile_function(source, dtype, output_count):
    """Return the C function on (count, inputs) arrays, and the bytes of its code and data."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "f.c").write_text(source)
        Path(directory, "driver.c").write_text(DRIVER)
        commands = "cc -O2 -fPIC -c f.c && cc -O2 -fPIC -shared driver.c f.o -o f.so -lm"
        subprocess.run(commands, shell=True, cwd=directory, check=True)
        sections = subprocess.check_output(["size", "-A", "f.o"], cwd=directory, text=True)
        run = ctypes.CDLL(Path(directory, "f.so")).run
    run.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_long] * 3

    def evaluate(x):
        x, y = np.ascontiguousarray(x, dtype), np.empty((len(x), output_count), dtype)
        assert not run(x.ctypes.data, y.ctypes.data, len(x), x[0].nbytes, y[0].nbytes)
        return y

    lines = [
        line.split() for line in sections.splitlines() if line.startswith((".text", ".rodata"))
    ]
    return evaluate, sum(int(line[1]) for line in lines)


def replace_case(cases, name, tol, precision):
    case, network = cases.CASES[name], pc.load_model(SHARED / "loops" / f"{name}.onnx")
    requirements = [Always(margin, during=span) for margin, *span in case.requirements]
    loop, box = ClosedLoop(case.plant, network, case.period), pc.Box(case.lower, case.upper)
    return network, replace_controller(
        loop, box, case.time, requirements, tol=tol, precision=precision
    )


def measure_case(cases, name, tol, precision):
    """Replace the controller, then run its C code in the cases' own simulator."""
    seconds, (network, q) = time_once(lambda: replace_case(cases, name, tol, precision))
    is_integer, case = precision == "int32", cases.CASES[name]
    dtype = np.int32 if is_integer else np.float32
    evaluate, compiled_size = compile_function(q.export("c", name="f"), dtype, q.n_outputs)
    visited = []

    def compute_controls(states):
        visited.append(np.round(states / q.input_scale) if is_integer else states)
        controls = evaluate(visited[-1]) * (q.output_scale if is_integer else 1.0)
        errors.append(np.abs(controls - (expected := network(states))).max(axis=0))
        extremes.extend([expected.min(axis=0), expected.max(axis=0)])
        return controls

    errors, extremes = [], []
    paths = cases.simulate(case, compute_controls, cases.sample_starts(case, 200), substeps=5)
    assert cases.least_margin(case, *paths).min() > 0
    inputs = np.vstack(visited)[::11].astype(dtype, order="C")
    states = (inputs * q.input_scale if is_integer else inputs).astype(np.float32)
    peer = compile_function(emit_network_c(network), np.float32, q.n_outputs)[0]
    batch = np.tile(inputs, (40, 1))
    ours = measure_best_time(lambda: evaluate(batch), 0.02) / len(batch)
    speedup = measure_best_time(lambda: peer(states), 0.02) / len(states) / ours
    size = q.estimate_cost(precision).byte_count
    shape = f"order {q.order}" + f", {q.n_pieces} pieces" * (q.n_pieces > 1)
    deviation = (np.max(errors, axis=0) / np.ptp(extremes, axis=0)).max()
    ratio = network.estimate_cost("float").byte_count / size
    return name, shape, size, compiled_size, ratio, 1e9 * ours, speedup, f"{deviation:.1%}", seconds


def main(arguments):
    cases, ratios = load_cases(), []
    names = [name for name in cases.CASES if name in arguments or name not in VIOLATED]
    names = [name for name in names if name in arguments] or names
    tol, precision = (
        np.inf if "inf" in arguments else None,
        "int32" if "int32" in arguments else "float",
    )
    replace_case(cases, "tora_tanh", tol, precision)  # loads the kernels

    def list_rows():
        for name in names:
            try:
                row = measure_case(cases, name, tol, precision)
            except ReplacementError as error:
                print(f"{name}: {error}")
                continue
            ratios.append((row[4], row[6]))
            yield [round(x) if isinstance(x, float) and x > 100 else x for x in row]

    header = "case", "result", "bytes", "compiled", "times smaller", "ns per call", "times faster"
    print_table((*header, "deviation", "seconds"), list_rows())
    smaller, faster = np.exp(np.log(ratios).mean(axis=0))
    print(f"Geometric means: {smaller:.0f} times smaller, {faster:.0f} times faster.")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MB.")


if __name__ == "__main__":
    main(sys.argv[1:])
