"""Every feature at a usual size and at ten times that: python benchmarks/scaling.py [NAME...]

A name is a section (models, data, algebra, files, dynamics, cold) or a job, such as `fit`
or `cold:fit`.
"""

import json
import os
import sys
import tempfile
import tracemalloc
from contextlib import chdir
from pathlib import Path

from timing import measure_best_time, print_table, run_process, time_once

POLYCAST = str(Path(sys.executable).with_name("polycast"))
COMMANDS = "taylor certify approximate bounds multilinear fit evaluate train rollout report export"

# (job in scaling_jobs.py, what grows, its usual arguments, those that change)
SECTIONS = {
    "models": [
        ("load_model", "weights: 140,000 to 1.3 million", {}, {"width": 810}),
        ("load_model", "layers: 30 to 300", {"width": 32, "depth": 30}, {"depth": 300}),
        ("certify", "width: 32 to 320", {}, {"width": 320}),
        ("certify", "layers: 2 to 20", {}, {"depth": 20}),
        ("certify", "inputs: 3 to 9 (20 to 220 terms)", {}, {"inputs": 9}),
        ("approximate", "outputs: 2 to 20", {}, {"outputs": 20}),
        ("approximate", "order: 4 to 10 (35 to 286 terms)", {}, {"order": 10}),
        ("approximate", "inputs: 3 to 6 (35 to 210 terms)", {}, {"inputs": 6}),
        ("approximate_to", "tol: 1e-3 to 5e-5 (100 to 1,000 pieces)", {}, {"tol": 5e-5}),
        ("bounds", "layers: 2 to 20", {}, {"depth": 20}),
        ("bounds", "outputs: 2 to 20", {}, {"outputs": 20}),
        ("multilinear", "features: 17 to 20 (8 times the terms)", {"inputs": 17}, {"inputs": 20}),
        (
            "multilinear",
            "pairs only, features: 100 to 316",
            {"inputs": 100, "max_order": 2},
            {"inputs": 316},
        ),
    ],
    "data": [
        ("fit", "rows: 20,000 to 200,000", {}, {"rows": 200_000}),
        ("fit", "inputs: 6 to 15 (84 to 816 terms)", {}, {"inputs": 15}),
        ("evaluate", "rows: 100,000 to a million", {}, {"rows": 1_000_000}),
        ("evaluate", "pieces: 128 to 1,280", {"pieces": 128}, {"pieces": 1280}),
        ("train", "features: 10 to 100", {}, {"inputs": 100}),
        ("train", "rank: 8 to 80", {}, {"rank": 80}),
        ("train", "a network's rows: 2,000 to 20,000", {"kind": "network"}, {"rows": 20_000}),
        ("train_on_text", "rows: 50,000 to 500,000", {}, {"rows": 500_000}),
        ("predict", "rows: 50,000 to 500,000", {}, {"rows": 500_000}),
    ],
    "algebra": [
        ("product", "order: 4 to 6 (1,820 to 18,564 terms)", {}, {"order": 6}),
        ("product", "pieces: 128 to 1,280", {"pieces": 128}, {"pieces": 1280}),
        ("compose", "inputs and outputs: 4 to 8 (126 to 1,287 terms)", {}, {"inputs": 8}),
        ("invert", "order: 5 to 10 (126 to 1,001 terms)", {}, {"order": 10}),
        ("recenter", "order: 4 to 6", {}, {"order": 6}),
        ("jacobian", "rows: 1,000 to 10,000", {"rows": 1000}, {"rows": 10_000}),
        ("jacobian", "pieces: 128 to 1,280", {"pieces": 128}, {"pieces": 1280}),
        ("hessian", "order: 4 to 6", {}, {"order": 6}),
        ("sobol", "order: 4 to 6", {}, {"order": 6}),
        ("sobol", "pieces: 128 to 1,280", {"pieces": 128}, {"pieces": 1280}),
    ],
    "files": [
        ("export", "C, order: 4 to 6", {}, {"order": 6}),
        ("export", "C, pieces: 128 to 1,280", {"pieces": 128}, {"pieces": 1280}),
        ("export", "ONNX, outputs: 3 to 30", {"to": "onnx"}, {"outputs": 30}),
        ("export", "LaTeX, order: 4 to 6", {"to": "latex"}, {"order": 6}),
        ("report", "width: 32 to 320", {}, {"width": 320}),
        ("save_and_load", "pieces: 1,280 to 12,800", {"pieces": 1280}, {"pieces": 12_800}),
    ],
    "dynamics": [
        ("rollout", "steps: 20,000 to 200,000", {}, {"steps": 200_000}),
        (
            "rollout",
            "initial states: 200 to 2,000",
            {"initial_state_count": 200, "steps": 100},
            {"initial_state_count": 2000},
        ),
        ("rollout", "states: 4 to 40", {"steps": 2000}, {"states": 40}),
        ("flow_map", "time: 1 to 10", {}, {"time": 10.0}),
        ("flow_map", "order: 4 to 10 (35 to 286 terms)", {}, {"order": 10}),
        ("reach", "steps: 10 to 100", {}, {"steps": 100}),
    ],
}
HEADER = ["job", "what grows", "first, ms", "warm, ms", "peak MB", "command, s", "its peak MB"]


def measure_job(job, directories):
    """In a process of its own, and for each directory's sizes: the library's figures, as JSON."""
    import scaling_jobs

    for directory, sizes in directories.items():
        with chdir(directory):
            call, command = getattr(scaling_jobs, job)(**sizes)
            first = time_once(call)[0]
            tracemalloc.start()
            call()
            peak = tracemalloc.get_traced_memory()[1] / 2**20
            tracemalloc.stop()
            warm = measure_best_time(call, 0.1, 1) if first < 0.25 else time_once(call)[0]
        print(json.dumps([1e3 * first, 1e3 * warm, peak, command]))


def run_in_new_process(job, directories):
    """This process stays small, because a child's peak memory starts from its parent's."""
    output = run_process([sys.executable, __file__, "--measure", json.dumps([job, directories])])[2]
    return [json.loads(line) for line in output.splitlines()]


def measure_row(job, description, usual, changes):
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        measurements = run_in_new_process(job, {small: usual, large: usual | changes})
        first, warm, peak, commands = zip(*measurements, strict=True)
        runs = [
            run_process([POLYCAST, *command.split()], cwd=directory)[:2]
            for command, directory in zip(commands, (small, large), strict=True)
            if command
        ]
    columns = [first[:1], warm, peak, [run[0] for run in runs], [run[1] for run in runs]]
    return f"`{job}`", description, *(" → ".join(map(format_rounded, column)) for column in columns)


def format_rounded(value):
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def measure_cold_start(job):
    """A command's very first call, with no kernel in the cache."""
    with tempfile.TemporaryDirectory() as directory:
        ((*_, command),) = run_in_new_process(job, {directory: {}})
        empty = os.environ | {"NUMBA_CACHE_DIR": f"{directory}/cache"}
        seconds = run_process([POLYCAST, *command.split()], cwd=directory, env=empty)[0]
    return f"`{command.split()[0]}`", format_rounded(seconds)


def main(names):
    rows = [r for key, rows in SECTIONS.items() for r in rows if {key, r[0]} & set(names)]
    jobs = [job for job in COMMANDS.split() if {"cold", f"cold:{job}"} & set(names)]
    if not rows and not jobs:
        sys.exit(__doc__)
    if rows:
        print_table(HEADER, (measure_row(*arguments) for arguments in rows))
    if jobs:
        print_table(["command", "first call ever, s"], map(measure_cold_start, jobs))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure_job(*json.loads(sys.argv[2]))
    else:
        main(sys.argv[1:] or [*SECTIONS, "cold"])
