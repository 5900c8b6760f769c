"""Roll-outs, flow maps and reachable sets, beside SciPy and daceypy.

Run: python benchmarks/dynamics.py [steps] [flow] [reach] [sizes] [command] [control]
"""

import sys
import tempfile
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
from dynamical_systems import SYSTEMS, orbit, pendulum, rigid_body
from scipy.integrate import DOP853, solve_ivp
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from timing import measure_best_time, print_table, run_process, time_once

import polycast as pc
from polycast.dynamics import closed_loop, control_problem, equilibria, flow_map, reach, rollout
from polycast.dynamics.flow import iterate_flow_steps

CONTROLLER = Path(__file__).resolve().parents[1] / "examples" / "pendulum_controller.onnx"
SPIN = np.array([1, 0, 0, 0, 0.3, 0.5, -0.4])


def build_network(sizes, seed=0):
    """A tanh network as a function of arrays of numbers, of symbols or of daceypy's series."""
    rng = np.random.default_rng(seed)
    layers = [
        (rng.normal(size=(m, n)) / m**0.5, 0.3 * rng.normal(size=n)) for m, n in pairwise(sizes)
    ]

    def forward(x):
        for weights, bias in layers[:-1]:
            x = np.tanh(x @ weights + bias)
        return x @ layers[-1][0] + layers[-1][1]

    return forward


def build_sphere(count, n):
    """The first `count` of n states have unit length: as text, and for SLSQP with its Jacobian."""
    mask = np.arange(n) < count
    text = " + ".join(f"x{i}^2" for i in range(count)) + " = 1"
    return text, {"type": "eq", "fun": lambda x: x @ (mask * x) - 1, "jac": lambda x: 2 * mask * x}


def list_constrained_cases():
    """(name, step, start, texts, SLSQP's constraints, SLSQP's bounds)."""
    text, peer = build_sphere(2, 3)
    start = np.array([np.sin(1), np.cos(1), 0])
    yield "pendulum, circle", flow_map(pendulum, start, 0.05, 2), start, [text], [peer], None
    text, peer = build_sphere(4, 7)
    body = flow_map(rigid_body, SPIN, 0.1, 3)
    yield "rigid body, unit quaternion", body, SPIN, [text], [peer], None
    bounds = [(None, None)] * 4 + [(-0.45, 0.55)] * 3
    texts = [text, *(f"-0.45 <= x{i} <= 0.55" for i in (4, 5, 6))]
    yield "the same, with 6 bounds", body, SPIN, texts, [peer], bounds
    drift = build_network([7, 32, 7])
    learnt = pc.load_model(lambda x: x + 0.1 * drift(x) - 0.01 * x, example=SPIN)
    yield "7-32-7 network, unit quaternion", learnt, SPIN, [text], [peer], None
    text, peer = build_sphere(30, 30)
    turn = np.random.default_rng(0).normal(size=(30, 30))
    step = pc.Polynomial(
        np.vstack([np.zeros(30), np.eye(30) + 0.02 * (turn - turn.T)]), np.zeros(30)
    )
    texts = [text, *(f"-0.3 <= x{i} <= 0.3" for i in range(30))]
    yield (
        "30 states, sphere, 60 bounds",
        step,
        np.full(30, 30**-0.5),
        texts,
        [peer],
        [(-0.3, 0.3)] * 30,
    )


def benchmark_steps():
    def row(name, step, start, texts, constraints, bounds):
        def slsqp(state):
            y = step(state)
            return minimize(
                lambda x: ((x - y) @ (x - y) / 2, x - y), y, jac=True, method="SLSQP",
                constraints=constraints, bounds=bounds, options={"ftol": 1e-10},
            ).x  # fmt: skip

        states = rollout(step, start, 10_000, equalities=texts).states
        missed = max(abs(c["fun"](x)) for c in constraints for x in states[1:])
        if bounds is not None:
            lower, upper = np.array(bounds, float).T
            missed = max(missed, np.nanmax(lower - states[1:]), np.nanmax(states[1:] - upper))
        gap = np.abs([slsqp(x) for x in states[:-1:100]] - states[1::100]).max()
        assert missed < 1e-10 and gap < 1e-5, (missed, gap)
        ours = (
            measure_best_time(lambda: rollout(step, start, 10_000, equalities=texts), 0.1, 2)
            / 10_000
        )
        peer = measure_best_time(lambda: [slsqp(x) for x in states[:-1:100]], 0.1, 2) / 100
        single = measure_best_time(lambda: rollout(step, start, 1, equalities=texts), 0.02)
        return (
            name,
            1e6 * ours,
            round(1e6 * peer),
            round(peer / ours),
            missed,
            gap,
            round(1e6 * single),
        )

    header = "case", "step, µs", "SLSQP, µs", "ratio", "worst residual", "gap", "one-step call, µs"
    with threadpool_limits(1):  # more threads only slow SLSQP down at these sizes
        print_table(header, (row(*case) for case in list_constrained_cases()))


def integrate_with_dace(f, center, times, order):
    """DOP853 on daceypy's series, over given steps: it is spared all the step-size control."""
    from daceypy import DA, array

    DA.init(order, len(center))
    state = array.identity(len(center)) + center
    for h in np.diff(times):
        rates = []
        for weights in (*DOP853.A, DOP853.B):
            point = state
            for weight, rate in zip(weights, rates, strict=False):
                if weight:
                    point = point + rate * (h * weight)
            if len(rates) < DOP853.n_stages:
                rates.append(array(f(point)))
        state = point
    return state


def benchmark_flow():
    def swing(x):
        return np.array([x[1], -9.81 * np.sin(x[0]) - 0.1 * x[1]])

    control = build_network([2, 16, 16, 1])
    cases = [
        ("pendulum", swing, [1.0, 0], 1.0),
        ("orbit", orbit, [1.0, 0, 0, 1.1], 3.0),
        ("rigid body", rigid_body, SPIN, 3.0),
        ("pendulum, 2-16-16-1 controller", lambda x: swing(x) + control(x) * [0, 1], [1.0, 0], 1.0),
        ("4-32-32-4 network", build_network([4, 32, 32, 4]), [0.1, 0.2, 0.3, 0.4], 1.0),
    ]

    def row(name, f, center, time):
        center = np.array(center)
        model = pc.load_model(f, example=center)
        p = flow_map(model, center, time, 5)
        times = [
            step.time for step in iterate_flow_steps(model.graph, center, time, 5, 1e-10, 1e-12)
        ]
        peer, series = time_once(lambda: integrate_with_dace(f, center, times, 5))
        if peer < 0.3:
            peer = measure_best_time(lambda: integrate_with_dace(f, center, times, 5), 0.1, 2)
        directions, error = np.random.default_rng(0).normal(size=(8, len(center))), 0.0
        for offset in 0.01 * directions / np.linalg.norm(directions, axis=1)[:, None]:
            x0 = center + offset
            exact = solve_ivp(lambda t, x: f(x), (0, time), x0, "DOP853", rtol=1e-13, atol=1e-13)
            error = max(error, np.abs(p(x0) - exact.y[:, -1]).max())
            assert np.abs(p(x0) - series.eval(offset)).max() < 1e-12
        warm = measure_best_time(lambda: flow_map(model, center, time, 5), 0.1)
        fresh = measure_best_time(lambda: flow_map(f, center, time, 5), 0.1)
        return (
            name,
            len(times) - 1,
            error,
            1e3 * warm,
            1e3 * fresh,
            f"{1e3 * peer:.0f}",
            f"{peer / warm:.1f}",
            f"{peer / fresh:.1f}",
        )

    header = "case", "steps", "error at 0.01", "loaded, ms", "from the function, ms", "daceypy, ms"
    print_table((*header, "ratio, loaded", "ratio"), (row(*case) for case in cases))


def upright_step(x, u):
    rate = x[1] + 0.05 * (9.81 * np.sin(x[0]) - 0.1 * x[1] + u[0])
    return np.stack([x[0] + 0.05 * rate, rate])


def benchmark_reach():
    loop = closed_loop(upright_step, CONTROLLER)

    def row(lower, upper, count):
        box = pc.Box(lower, upper)
        reach(loop, box, 1)
        seconds, tube = time_once(lambda: reach(loop, box, count))
        grid = np.stack(np.meshgrid(*np.linspace(lower, upper, 61).T), -1).reshape(-1, 2)
        states = rollout(loop, grid, count).states
        assert ((tube.lower <= states) & (states <= tube.upper)).all()
        ratio = ((tube.upper - tube.lower) / np.ptp(states, axis=0)).max()
        return f"{lower} to {upper}", count, tube.cells, f"{ratio:.3f}", seconds

    cases = ([0.4, -0.2], [0.6, 0.2], 50), ([-0.5, -1], [0.5, 1], 50), ([-1, -2], [1, 2], 50)
    header = "starts (angle, rate)", "steps", "cells", "worst width / sampled width", "seconds"
    print_table(header, (row(*case) for case in cases))


def benchmark_sizes():
    body, constraint = flow_map(rigid_body, SPIN, 0.1, 3), SYSTEMS["rigid body"].constraint
    loop, box = closed_loop(upright_step, CONTROLLER), pc.Box([0.4, -0.2], [0.6, 0.2])
    model = pc.load_model(orbit, example=np.ones(4))
    jobs = {
        "roll-out, steps": (20_000, lambda n: rollout(body, SPIN, n, equalities=constraint)),
        "roll-out, starts": (
            1000, lambda n: rollout(body, np.tile(SPIN, (n, 1)), 20, equalities=constraint),
        ),
        "roll-out of a model, steps": (1000, lambda n: rollout(loop, [0.5, 0], n)),
        "flow map, time": (3, lambda n: flow_map(model, [1, 0, 0, 1.1], n, 5)),
        "equilibria, starts": (256, lambda n: equilibria(loop, box, continuous=False, starts=n)),
        "reach, steps": (20, lambda n: reach(loop, box, n)),
    }  # fmt: skip

    def measure(job, size):
        seconds = measure_best_time(lambda: job(size), 0, 1)
        tracemalloc.start()
        job(size)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return 1e3 * seconds, peak / 1e6

    rows = ((name, n, *measure(job, n), *measure(job, 10 * n)) for name, (n, job) in jobs.items())
    print_table(("job", "size", "ms", "peak MB", "ms at 10 times", "peak MB at 10 times"), rows)


def benchmark_command():
    with tempfile.TemporaryDirectory() as folder:
        flow_map(rigid_body, SPIN, 0.1, 3).save(f"{folder}/step.npz")
        call = [sys.executable, "-m", "polycast", "simulate", "step.npz", "-o", "states.csv"]
        call += ["--from", ",".join(map(str, SPIN)), "-c", SYSTEMS["rigid body"].constraint]
        rows = [(n, *run_process([*call, "--steps", str(n)], cwd=folder)[:2]) for n in (100, 10**6)]
    print_table(("polycast simulate, steps", "seconds", "peak MB"), rows)


def benchmark_control():
    """Plans for a 16-64-64-12 tanh model, beside the same network written out in CasADi."""
    import casadi

    rng = np.random.default_rng(0)
    shapes = pairwise([16, 64, 64, 12])
    layers = [(rng.normal(size=(m, n)) / m**0.5, 0.3 * rng.normal(size=n)) for m, n in shapes]
    network = build_network([16, 64, 64, 12])  # the same layers
    model = pc.load_model(lambda z: z[:12] + 0.1 * network(z), example=np.zeros(16))
    problem = control_problem(model, 20)
    problem.add_cost(casadi.sumsqr(problem.states) + 0.1 * casadi.sumsqr(problem.controls))
    opti = casadi.Opti()
    start, states, controls = opti.parameter(12), opti.variable(12, 21), opti.variable(4, 20)
    values = casadi.vertcat(states[:, :-1], controls)
    for index, (weights, bias) in enumerate(layers):
        values = weights.T @ (casadi.tanh(values) if index else values) + bias
    opti.subject_to([states[:, 0] == start, states[:, 1:] == states[:, :-1] + 0.1 * values])
    opti.minimize(casadi.sumsqr(states) + 0.1 * casadi.sumsqr(controls))
    opti.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes", "tol": 1e-10})

    def solve_with_casadi(state):
        opti.set_value(start, state)
        solution = opti.solve()
        opti.set_initial(solution.value_variables())
        return solution.value(opti.f)

    rows = []
    for state in 0.5 + 0.02 * rng.normal(size=(12, 12)):
        ours, plan = time_once(lambda state=state: problem.solve(state))
        peer, cost = time_once(lambda state=state: solve_with_casadi(state))
        residual = model(np.hstack([plan.states[:-1], plan.controls])) - plan.states[1:]
        rows.append((1e3 * ours, 1e3 * peer, abs(plan.cost / cost - 1), np.abs(residual).max()))
    times, errors = np.median(rows[1:], axis=0)[:2], np.max(rows, axis=0)[2:]
    print_table(("ms", "CasADi, ms", "cost difference", "residual"), [(*times, *errors)])


SECTIONS = {
    "steps": benchmark_steps,
    "flow": benchmark_flow,
    "reach": benchmark_reach,
    "sizes": benchmark_sizes,
    "command": benchmark_command,
    "control": benchmark_control,
}

if __name__ == "__main__":
    for section in sys.argv[1:] or SECTIONS:
        SECTIONS[section]()
