"""Closed loops in continuous time: the twelve ARCH-COMP cases, and how the time grows.

python benchmarks/loops.py [SECTION or CASE ...]

The sections are cases, process, horizon and cells.
"""

import json
import math
import os
import sys
import tempfile
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location

import numpy as np
from timing import SHARED, measure_best_time, print_table, run_process, time_once

import polycast as pc
from polycast.dynamics import Always, AtEnd, ClosedLoop, verify_loop
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.taylor_models import TaylorModels

# The best of ARCH-COMP 2026 and of CORA.cpp, in seconds, from CORA.cpp's benchmark notes.
PUBLISHED_SECONDS = {
    "acc": 0.24, "airplane": 0.53, "attitude": 0.42, "pendulum": 0.041, "quad": 1.7,
    "tora_remain": 1.2, "tora_sigmoid": 0.15, "tora_tanh": 0.12, "two_link_less": 44.0,
    "two_link_more": 0.11, "unicycle": 0.41,
}  # fmt: skip
VIOLATED = {"airplane", "two_link_more"}


def load_cases():
    specification = spec_from_file_location("loop_cases", SHARED / "loops" / "cases.py")
    module = module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


def verify_case(case, name):
    """The whole job of a user, from the controller's file and the plant's function."""
    loop = ClosedLoop(case.plant, SHARED / "loops" / f"{name}.onnx", period=case.period)
    requirements = [
        AtEnd(margin) if start == case.time else Always(margin, during=(start, stop))
        for margin, start, stop in case.requirements
    ]
    return verify_loop(loop, pc.Box(case.lower, case.upper), case.time, requirements)


def check_result(cases, name, result):
    """Compare the verdict and the tube with the cases' own simulator."""
    case, controller = cases.CASES[name], pc.load_model(SHARED / "loops" / f"{name}.onnx")
    assert result.holds == (name not in VIOLATED)
    starts = cases.sample_starts(case, 200) if result.holds else result.counterexample[None]
    times, paths = cases.simulate(case, controller, starts)
    assert (cases.least_margin(case, times, paths).min() >= 0) == result.holds
    for k in range(10, len(times) if result.holds else 0, 20):
        assert result.tube.get_bounds(times[k], times[k]).contains(paths[k].T).all()


def measure_cases(names=()):
    cases, speedups = load_cases(), []
    verify_case(cases.CASES["attitude"], "attitude")  # loads the kernels

    def measure_rows():
        for name in names or cases.CASES:
            call = partial(verify_case, cases.CASES[name], name)
            seconds, result = time_once(call)
            seconds = measure_best_time(call) if seconds < 1 else seconds
            check_result(cases, name, result)
            published = PUBLISHED_SECONDS.get(name)
            speedups.extend([published / seconds] if published else [])
            verdict = "holds" if result.holds else "violated"
            yield name, verdict, result.tube.cells, seconds, published or "undecided"

    print_table(["case", "verdict", "cells", "s", "best published, s"], measure_rows())
    if speedups:
        print(f"Geometric mean of the speedups: {math.exp(np.log(speedups).mean()):.3g}\n")


def measure_processes():
    def measure_rows():
        with tempfile.TemporaryDirectory() as cache:
            for name, kernels, environment in (
                ("pendulum", "compiled now", {"NUMBA_CACHE_DIR": cache}),
                ("pendulum", "cached", {}),
                ("docking", "cached", {}),
            ):
                command = [sys.executable, __file__, "--once", name]
                yield name, kernels, *run_process(command, env=os.environ | environment)[:2]

    print_table(["case", "kernels", "s, with start-up", "peak MB"], measure_rows())


def measure_horizons():
    case = load_cases().CASES["pendulum"]
    loop = ClosedLoop(case.plant, SHARED / "loops" / "pendulum.onnx", period=case.period)
    box, requirement = pc.Box(case.lower, case.upper), Always(pc.Box([-2, -2], [2, 2]))
    assert verify_loop(loop, box, 1, requirement).holds
    rows = (
        (time, time_once(partial(verify_loop, loop, box, time, requirement))[0])
        for time in (2, 20, 200)
    )
    print_table(["time", "s"], rows)


def measure_cells():
    """The time for Taylor models of one cell, in batches of 64."""
    manifest = json.loads((SHARED / "models" / "manifest.json").read_text())
    entries = {entry["file"]: entry for entry in manifest}

    def measure_rows():
        for name, order in (
            ("acasxu_1_1.onnx", 1),
            ("pinn_burgers_tanh.onnx", 5),
            ("quad_sigmoid_torch.onnx", 5),
            ("docking_tanh_tf2onnx.onnx", 5),
        ):
            graph = pc.load_model(SHARED / "models" / name).graph
            lower, upper = (np.array(entries[name][key], float) for key in ("box_lo", "box_hi"))
            width = (upper - lower) / 16
            corners = lower + width * np.random.default_rng(0).integers(0, 16, (64, len(lower)))
            cells = TaylorModels.from_cells(corners, corners + width, np.flatnonzero(width), order)
            yield name, order, measure_best_time(partial(enclose_graph, graph, cells)) / 64 * 1e6

    print_table(["model", "order", "µs per cell"], measure_rows())


SECTIONS = {
    "cases": measure_cases,
    "process": measure_processes,
    "horizon": measure_horizons,
    "cells": measure_cells,
}

if __name__ == "__main__":
    arguments = sys.argv[1:] or list(SECTIONS)
    if arguments[0] == "--once":
        verify_case(load_cases().CASES[arguments[1]], arguments[1])
    else:
        if case_names := [argument for argument in arguments if argument not in SECTIONS]:
            measure_cases(case_names)
        for section in filter(SECTIONS.__contains__, arguments):
            SECTIONS[section]()
