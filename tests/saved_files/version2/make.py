"""Save the files of this directory that do not exist yet, with their values in values.json.

A file that exists is never written again: every later version must open it as it is.
Run, after adding a kind or a stage: python tests/saved_files/version2/make.py
"""

import json
from pathlib import Path

import numpy as np

import polycast as pc
from polycast import dynamics

DIRECTORY = Path(__file__).parent


def build_results():
    """Yield (name, result, points at which to record its values)."""
    box, points = pc.Box([-1, -1], [1, 1]), [[0.5, 0.25], [-0.75, -0.5], [0.9, 0.9]]
    layer = pc.load_model(lambda x: np.tanh(3 * x[0] - 2 * x[1]), example=np.zeros(2))
    yield "piecewise-blend", pc.approximate(layer, box, 2, 0.2, blend=True, rotate=False), points
    union = [pc.Box([0, 0], [1, 1]), pc.Box([-1, -1], [0, 0])]
    yield "piecewise-union", pc.approximate(layer, union, 2, tol=0.1, rotate=False), points
    cube, inside = pc.Box([0, 0, 0], [1, 1, 1]), [[0.5, 0.25, 0.75], [0.1, 0.9, 0.2], [1, 1, 1]]
    for stage, function in {
        "rotation": lambda x: np.tanh(6 * x[0] - 3 * x[1] + 2 * x[2] - 3) + 0.1 * x[1],
        "clip": lambda x: 3 - 2 * np.clip(2 * x[0] * x[1] + x[2] - 1, -1, 0.5),
    }.items():
        yield f"piecewise-{stage}", pc.approximate(function, cube, tol=0.03), inside
    sampled = pc.multilinear(lambda Z: Z[:, 3] * Z[:, 20] - Z[:, 1], n_inputs=24, budget=200)
    yield "sampled_multilinear", sampled, [[1] * 24, [0, 1] * 12, [1, 0, 1, 1] * 6]

    loop = dynamics.ClosedLoop(lambda x, u: x + u, lambda x: -3 * np.tanh(x), period=0.25)
    start, goal = pc.Box([0.5], [1]), dynamics.AtEnd("abs(x0) <= 0.5")
    yield "tube", dynamics.reach(loop, start, time=1), None
    yield "loop_verification-holds", dynamics.verify_loop(loop, start, 1, goal), None
    violated = dynamics.verify_loop(loop, start, 1, dynamics.Always("x0 >= 0.25"))
    yield "loop_verification-violated", violated, None
    controller = dynamics.replace_controller(loop, start, 1, goal, precision="int32")
    yield "piecewise-loop", controller, [[0.5], [0.75]]
    for name, lyapunov in ("polynomial", None), ("model", np.abs):
        region = dynamics.prove_region_of_attraction(
            lambda x: x**2, 0, pc.Box([-2], [2]), continuous=False, lyapunov=lyapunov
        )
        yield f"region_of_attraction-{name}", region, [[0.5], [-1.5]]


def compute_values(result, points):
    """Return the numbers that a user reads from `result`, as one vector."""
    if isinstance(result, dynamics.LoopVerification):
        return np.hstack([result.holds, result.margin, compute_values(result.tube, None)])
    if isinstance(result, dynamics.Tube):
        return np.hstack([result.times, result.lower.ravel(), result.upper.ravel()])
    if isinstance(result, dynamics.RegionOfAttraction):
        return np.hstack([result.level, result.contains(points), result.lyapunov(points).ravel()])
    return result(points).ravel()


if __name__ == "__main__":
    path = DIRECTORY / "values.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    for name, result, points in build_results():
        if name not in stored:
            result.save(DIRECTORY / f"{name}.npz")
            stored[name] = {"inputs": points, "values": compute_values(result, points).tolist()}
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in stored.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
