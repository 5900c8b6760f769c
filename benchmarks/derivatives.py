"""Derivatives, Lipschitz constants and regions of attraction.

python benchmarks/derivatives.py [residual laplacian attraction lipschitz] [CONTROLLER ...]
"""

import resource
import runpy
import sys

import numpy as np
from cases import Case
from timing import SHARED, measure_best_time, print_table, time_once

import polycast as pc
from polycast.dynamics import prove_region_of_attraction


def measure_residual():
    u = pc.load_model(SHARED / "models" / "pinn_burgers_tanh.onnx", names=["t", "x"])

    def bound_residual():
        u_t, u_x, u_xx = (pc.build_derivative(u, *inputs) for inputs in ("t", "x", "xx"))
        box = pc.Box([0, -1], [1, 1])
        return pc.bounds(lambda v: u_t(v) + u(v) * u_x(v) - 0.01 / np.pi * u_xx(v), box)

    bound_residual()
    seconds, ranges = time_once(bound_residual)
    print_table(["lower", "upper", "seconds"], [(*ranges.lower, *ranges.upper, seconds)])


def measure_laplacian():
    import jax

    jax.config.update("jax_enable_x64", True)
    case = Case("", (50, 64, 64, 64, 1), 0)
    *hidden, (last, _) = case.layers()

    def propagate_laplacian(x):
        gradient, laplacian = jax.numpy.eye(len(x)), jax.numpy.zeros(len(x))
        for weights, bias in hidden:
            x, gradient = jax.numpy.tanh(x @ weights + bias), gradient @ weights
            slope = 1 - x * x
            laplacian = slope * (laplacian @ weights - 2 * x * (gradient * gradient).sum(axis=0))
            gradient = gradient * slope
        return laplacian @ last

    ours, peer = pc.build_laplacian(case.model()), jax.jit(jax.vmap(propagate_laplacian))
    rows = []
    for count in 100, 1000, 10_000:
        points = case.centers(count)
        np.testing.assert_allclose(ours(points), peer(points), atol=1e-12)
        calls = (lambda f=f, x=points: np.asarray(f(x)) for f in (ours, peer))
        rows.append((count, *(1e6 * measure_best_time(call, 0.3, 2) / count for call in calls)))
    print_table(["points", "polycast, µs a point", "JAX, µs a point"], rows)


def measure_attraction():
    def van_der_pol(x):
        return np.stack([-x[1], x[0] + (x[0] ** 2 - 1) * x[1]])

    from scipy.integrate import solve_ivp

    times = np.linspace(100, 106.6633, 4000)  # one period of the limit cycle
    cycle = solve_ivp(lambda _, x: -van_der_pol(x), (0, 107), [2, 0], t_eval=times, rtol=1e-9).y
    area = abs(np.trapezoid(cycle[1], cycle[0]))
    model = pc.load_model(SHARED / "verification" / "lyapunov" / "pendulum_state_feedback.onnx")
    square, box = pc.Box([-3, -3], [3, 3]), pc.Box([-12, -12], [12, 12])
    prove_region_of_attraction(lambda x: x**3 - x, 0, pc.Box([-3], [3]), continuous=True)
    seconds, region = time_once(
        lambda: prove_region_of_attraction(van_der_pol, 0, square, continuous=True)
    )
    fraction = region.contains(square.sample(10**6)).mean() * 36 / area
    rows = [("Van der Pol, fraction of the true area", fraction, seconds)]
    seconds, region = time_once(
        lambda: prove_region_of_attraction(
            lambda x: model(x)[2:], 0, box, continuous=False, lyapunov=lambda x: model(x)[1]
        )
    )
    print_table(
        ["system", "result", "seconds"], [*rows, ("pendulum, level", region.level, seconds)]
    )


def measure_lipschitz():
    loops = runpy.run_path(str(SHARED / "loops" / "cases.py"))
    names = [name for name, case in loops["CASES"].items() if len(case.lower) <= 6]

    def measure_controller(name):
        model = pc.load_model(SHARED / "loops" / f"{name}.onnx")
        box = pc.Box(*loops["operating_box"](loops["CASES"][name], model))
        pc.bound_lipschitz_constant(model, box, time_limit=0.01)
        seconds, result = time_once(lambda: pc.bound_lipschitz_constant(model, box, rtol=0.05))
        return name, result.lower, result.upper, result.upper / result.lower, seconds

    rows = map(measure_controller, [name for name in names if name in sys.argv] or names)
    print_table(["controller", "attained", "proved", "ratio", "seconds"], rows)


if __name__ == "__main__":
    sections = measure_residual, measure_attraction, measure_lipschitz, measure_laplacian
    requested = [f for f in sections if f.__name__.removeprefix("measure_") in sys.argv]
    for section in requested or sections:
        section()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"Peak memory so far: {peak:.0f} MB\n", flush=True)
