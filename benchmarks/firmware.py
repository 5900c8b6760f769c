"""Exported code on a Cortex-M0.

python benchmarks/firmware.py [calibration | controllers | generation]...

Needs arm-none-eabi-gcc and the unicorn package. Instruction counts do not depend on the host.
"""

import sys
from functools import cache

import numpy as np
from cortex import CortexProgram
from loops import VIOLATED, load_cases
from network_c import emit_network_c
from timing import measure_best_time, print_table, time_once
from use import build_piece_grid

import polycast as pc
from polycast.ir.lowering import lower_representation
from polycast.ir.thumb_cost import estimate_thumb_cost

ADC_BOX = pc.Box([0, 0], [4095, 4095])

# What an engineer would write by hand: no check of the inputs, and no bound.
BILINEAR_TABLE = """
#include <stdint.h>
static const uint16_t table[] = {{{values}}};
int f_eval(const int32_t *x, int32_t *y) {{
    const uint16_t *c = table + (x[0] >> {shift}) * {size} + (x[1] >> {shift});
    const int32_t u = x[0] & {mask}, v = x[1] & {mask};
    const int32_t a = c[0] + (((c[1] - c[0]) * v) >> {shift});
    const int32_t b = c[{size}] + (((c[{size} + 1] - c[{size}]) * v) >> {shift});
    y[0] = a + (((b - a) * u) >> {shift});
    return 0;
}}
"""


def train_calibration():
    """Return a 2-16-16-1 tanh network for a pressure sensor, on 12-bit counts."""
    from sklearn.neural_network import MLPRegressor

    a, b = np.random.default_rng(0).integers(0, 4096, (2, 2000)) / 4095
    target = a * (1 + 0.2 * (b - 0.5)) + 0.15 * a**2 + 0.05 * np.exp(-3 * b)
    network = MLPRegressor(
        hidden_layer_sizes=(16, 16),
        activation="tanh",
        solver="lbfgs",
        tol=1e-7,
        max_iter=2000,
        random_state=0,
    ).fit(np.c_[a, b] - 0.5, target)
    return build_network(network.coefs_, network.intercepts_, 2047.5, 4095)


def build_random_network(seed):
    rng, shapes = np.random.default_rng(seed), [(2, 16), (16, 16), (16, 1)]
    weights = [rng.normal(size=shape) / np.sqrt(shape[0]) for shape in shapes]
    return build_network(weights, [0.3 * rng.normal(size=n) for _, n in shapes], 2048, 4096)


def build_network(weights, biases, offset, divisor):
    def evaluate(x):
        h = (x - offset) / divisor
        for matrix, bias in zip(weights[:-1], biases, strict=False):
            h = np.tanh(h @ matrix + bias)
        return h @ weights[-1] + biases[-1]

    return pc.load_model(evaluate, example=ADC_BOX.center)


@cache
def load_calibrations():
    return {"trained": train_calibration()} | {
        f"random {k}": build_random_network(k) for k in (0, 1, 2)
    }


def sample_counts(q, count=200):
    return np.rint(q.representation.region.sample(count) / q.input_scale).astype(np.int32)


def measure_export(q, counts):
    """Return the most instructions and the flash of the int32 export, checked bit for bit."""
    program = CortexProgram(q.export("c", name="f"))
    y, instruction_counts = program.run(counts, q.n_outputs)
    assert (y == pc.export.evaluate_int32(q, counts)).all()
    return int(instruction_counts.max()), program.flash_bytes


def measure_network(model, points):
    program = CortexProgram(emit_network_c(model))
    y, instruction_counts = program.run(points.astype(np.float32), model.n_outputs)
    np.testing.assert_allclose(y, model(points), rtol=1e-3, atol=1e-3)
    return int(instruction_counts.mean()), program.flash_bytes


def measure_bilinear_table(model, tolerance):
    """Return the same for the coarsest square table whose observed error is within `tolerance`."""
    counts = np.rint(ADC_BOX.sample(2000)).astype(np.int32)
    for shift in range(11, 4, -1):
        size = (4096 >> shift) + 1
        nodes = model(np.indices((size, size)).reshape(2, -1).T << shift)
        offset, scale = nodes.min(), np.ptp(nodes) / 65535
        values = ", ".join(map(str, np.rint((nodes.ravel() - offset) / scale).astype(int)))
        source = BILINEAR_TABLE.format(size=size, values=values, shift=shift, mask=2**shift - 1)
        program = CortexProgram(source)
        y, instruction_counts = program.run(counts, 1)
        if np.abs(y * scale + offset - model(counts)).max() <= tolerance:
            return int(instruction_counts.max()), program.flash_bytes
    raise AssertionError("no table meets the tolerance")


def benchmark_calibration():
    """Each network at 0.1% of its range, beside the network, the float export and a table."""

    def list_rows(name, model):
        tolerance = 1e-3 * np.ptp(model(ADC_BOX.sample(10_000)))
        points = np.rint(ADC_BOX.sample(20))
        yield name, "network, float", *measure_network(model, points), ""
        q = pc.approximate(model, ADC_BOX, tol=tolerance, precision="float")
        program = CortexProgram(q.export("c", name="f"))
        count = int(program.run(points.astype(np.float32), 1)[1].mean())
        yield name, "polycast, float", count, program.flash_bytes, ""
        yield name, "bilinear table by hand", *measure_bilinear_table(model, tolerance), ""
        for max_bytes in (None, 600, 2048):
            options = {"precision": "int32", "input_scale": 1, "max_bytes": max_bytes}
            q = pc.approximate(model, ADC_BOX, tol=tolerance, **options)
            assert pc.export.c_error_bound(q) <= tolerance
            cost = estimate_thumb_cost(lower_representation(q.representation, "int32"))
            form = "table" if q.proof.fixed_point.interpolate else f"order {q.order}"
            label = f"int32, max_bytes={max_bytes}: {q.n_pieces} × {form}"
            yield name, label, *measure_export(q, sample_counts(q)), "{}, {}".format(*cost)

    header = ["network", "code", "instructions", "flash", "estimates"]
    print_table(header, (row for case in load_calibrations().items() for row in list_rows(*case)))


def benchmark_controllers():
    """The ten loops that hold: the int32 replacement at the default tol, beside its network."""
    from controllers import replace_case

    cases, ratios = load_cases(), []

    def measure_case(name):
        seconds, (network, q) = time_once(lambda: replace_case(cases, name, None, "int32"))
        states = cases.sample_starts(cases.CASES[name], 10)
        count, flash = measure_export(q, np.rint(states / q.input_scale).astype(np.int32))
        network_count, network_flash = measure_network(network, states[:2])
        ratios.append(network_count / count)
        return name, seconds, count, flash, network_count, network_flash, round(ratios[-1])

    header = ["case", "proof, s", "instructions", "flash", "network", "flash", "ratio"]
    print_table(header, (measure_case(name) for name in cases.CASES if name not in VIOLATED))
    print(f"Geometric mean of the ratios: {np.exp(np.log(ratios).mean()):.0f}")


def benchmark_generation():
    """The time to write the code and its bound, for 1,024 pieces of order 4 in four inputs."""
    q = build_piece_grid(1024)
    precisions = "double", "float", "int32"
    rows = (
        (p, 1e3 * measure_best_time(lambda p=p: q.export("c", precision=p))) for p in precisions
    )
    print_table(["precision", "ms"], rows)


SECTIONS = {
    "calibration": benchmark_calibration,
    "controllers": benchmark_controllers,
    "generation": benchmark_generation,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
