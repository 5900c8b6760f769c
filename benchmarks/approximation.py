"""`approximate` on the ARCH-COMP controllers, to 1% of each output's range within 10 s.

python benchmarks/approximation.py [box instants] [CONTROLLER ...]

`box` is the operating box; `instants` is the boxes of simulated states at the control instants.
"""

import importlib.util
import resource
import sys
import time

import numpy as np
from timing import SHARED, print_table

import polycast as pc

LOOPS = SHARED / "loops"
TIME_LIMIT = 10.0
COLUMNS = "tol", "proved", "proved / observed", "pieces", "order", "stages", "bytes", "network", "s"
SUBSTEPS = 20  # of the simulation, per control period


def load_cases():
    spec = importlib.util.spec_from_file_location("loop_cases", LOOPS / "cases.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build_regions(cases, name, model):
    """Return the operating box, and a box of the simulated states at each control instant."""
    case = cases.CASES[name]
    _, path = cases.simulate(case, model, cases.sample_starts(case), SUBSTEPS)
    lower, upper = path.min(axis=(0, 2)), path.max(axis=(0, 2))
    margin = (upper - lower) / 20
    instants = [pc.Box(states.min(axis=1), states.max(axis=1)) for states in path[::SUBSTEPS]]
    return {"box": pc.Box(lower - margin, upper + margin), "instants": instants}


def measure(cases, name, kind):
    model = pc.load_model(LOOPS / f"{name}.onnx")
    regions = build_regions(cases, name, model)
    region, ranges = regions[kind], np.ptp(model(regions["box"].sample(20_000)), axis=0)
    start = time.perf_counter()
    try:
        q, outcome = pc.approximate(model, region, tol=ranges / 100, time_limit=TIME_LIMIT), "met"
    except pc.BudgetError as error:
        q, outcome = error.result, "timeout"
    seconds = time.perf_counter() - start
    points = q.representation.region.sample(20_000, seed=1)
    assert (np.abs(model(points) - q(points)) <= q.error_bound).all()
    cost, own = q.estimate_cost("float"), model.estimate_cost("float")
    return (
        name, outcome, f"{(q.error_bound / ranges).max():.2%}",
        (q.error_bound / q.observed_error).max(), q.n_pieces, q.order,
        ", ".join(stage for stage in q.stages if stage != "union"),
        f"{cost.byte_count:,}", f"{own.byte_count:,}", seconds,
    )  # fmt: skip


def main(arguments):
    if not LOOPS.is_dir():
        sys.exit(f"This benchmark needs the controllers in {LOOPS}.")
    cases = load_cases()
    names = [name for name in cases.CASES if name in arguments] or list(cases.CASES)
    pc.approximate(lambda x: np.tanh(9 * np.abs(x[0] * x[1])), pc.Box([-1, -1], 1), tol=0.1)
    for kind in [kind for kind in ("box", "instants") if kind in arguments] or ["box", "instants"]:
        print_table([kind, *COLUMNS], (measure(cases, name, kind) for name in names))
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB")


if __name__ == "__main__":
    main(sys.argv[1:])
