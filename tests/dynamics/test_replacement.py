"""replace_controller, against its compiled C code running in a simulated loop."""

import ctypes
import shutil
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from command import run_command, try_command

import polycast as pc
from polycast.dynamics import (
    Always,
    AtEnd,
    ClosedLoop,
    ReplacementError,
    read_loop_file,
    replace_controller,
    verify_loop,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "pendulum_loop.toml"
UNIT_BOX, NO_LIMIT = pc.Box([-1], [1]), {"time_limit": 3600}
C_TYPES = {"float": np.float32, "double": np.float64, "int32": np.int32}


def compile_controller(q, directory):
    """The exported C as a function of one real state. It fails outside its region."""
    if shutil.which("gcc") is None:
        pytest.skip("gcc is not installed")
    q.export("c", directory / "law.c", name="law")
    subprocess.run(
        ["gcc", "-O2", "-shared", "-fPIC", "law.c", "-o", "law.so"], cwd=directory, check=True
    )
    library, dtype = ctypes.CDLL(directory / "law.so"), C_TYPES[q.proof.precision]

    def compute_controls(state):
        x = (np.round(state / q.input_scale) if dtype is np.int32 else state).astype(dtype)
        y = np.zeros(q.n_outputs, dtype)
        assert library.law_eval(*(ctypes.c_void_p(a.ctypes.data) for a in (x, y))) == 0
        return y * q.output_scale if dtype is np.int32 else y.astype(float)

    return compute_controls


def compute_pendulum_rates(x, torque):
    return np.stack([x[1], 9.81 * np.sin(x[0]) - 0.1 * x[1] + torque])


def simulate_pendulum(controller, states):
    """Yield the time and (2, count) states after each Runge-Kutta step, and the controls."""
    x, h = states.T, 0.01
    for step in range(400):
        if step % 5 == 0:
            torque = np.array([controller(state)[0] for state in x.T])
        yield step * h, x, torque if step % 5 == 0 else None
        a = compute_pendulum_rates(x, torque)
        b = compute_pendulum_rates(x + h / 2 * a, torque)
        c = compute_pendulum_rates(x + h / 2 * b, torque)
        x = x + h / 6 * (a + 2 * b + 2 * c + compute_pendulum_rates(x + h * c, torque))


@pytest.mark.parametrize(("precision", "tol"), [("float", None), ("int32", None), ("double", 0.05)])
def test_replace_controller_gives_c_code_that_runs_loop(precision, tol, tmp_path):
    problem = read_loop_file(EXAMPLE)
    q = replace_controller(*problem.arguments, precision=precision, tol=tol, **NO_LIMIT)
    network, box = problem.loop.controller, problem.initial_box
    assert q.estimate_cost(precision).byte_count * 8 < network.estimate_cost("float").byte_count
    states = np.vstack([list(product(*np.transpose([box.lower, box.upper]))), box.sample(12, 7)])
    deviations, torques = [], []
    for time, x, torque in simulate_pendulum(compile_controller(q, tmp_path), states):
        assert (x[0] >= -0.1).all() and (np.abs(x.T) <= [1, 1.2]).all()
        assert time < 3 or (np.abs(x.T) <= [0.05, 0.1]).all()
        assert (
            q.contains(x.T).all() and q.verification.tube.get_bounds(time, time).contains(x.T).all()
        )
        if torque is not None:
            assert np.abs(torque - q(x.T)[:, 0]).max() <= q.proof.loop.control_error
            deviations.append(np.abs(torque - network(x.T)[:, 0]).max())
            torques.append(torque)
    assert max(deviations) <= (tol or 0.05 * np.ptp(torques))


@pytest.fixture(scope="module")
def proved():
    loop = ClosedLoop(lambda x, u: x + u, lambda x: -6 * np.tanh(x / 2), 0.1, names=["level*/"])
    return replace_controller(loop, UNIT_BOX, 3, [AtEnd("abs(level*/) <= 0.01")], **NO_LIMIT)


def test_proved_controller_keeps_claim_through_save_and_load(proved, tmp_path):
    proved.save(tmp_path / "q.npz")
    loaded = pc.load(tmp_path / "q.npz")
    claim, code = loaded.proof.loop, loaded.export("c")
    assert (claim.period, claim.time, claim.initial_box) == (0.1, 3, UNIT_BOX)
    assert code == proved.export("c") and claim.plant_digest in code
    assert "at t = 3" in code and "Observed, not proved" in code and "level*/" not in code
    assert loaded.error_bound is None and loaded.observed_error < 0.3


def test_proved_controller_refuses_what_voids_proof(proved):
    for change in (
        lambda q: q.export("c", precision="int32"),
        lambda q: q.truncate(0),
        lambda q: 2 * q,
    ):
        with pytest.raises(pc.InputError):
            change(proved)


def test_replace_controller_clips_saturated_controller():
    loop = ClosedLoop(lambda x, u: u, lambda x: -np.clip(5 * x, -1, 1), 0.1)
    q = replace_controller(loop, UNIT_BOX, 2, AtEnd("abs(x0) <= 0.05"), tol=0.01, **NO_LIMIT)
    assert q.order == 1 and q([[0.1], [0.9]]).ravel() == pytest.approx([-0.5, -1], abs=0.01)


@pytest.mark.parametrize("period", [0.1, None])
def test_replace_controller_falls_back_on_pieces(period, tmp_path):
    def zigzag(x):
        return np.abs(np.abs(x) - 0.5) - 0.5 - 3 * x

    loop, requirement = ClosedLoop(lambda x, u: u, zigzag, period), AtEnd("abs(x0) <= 0.3")
    q = replace_controller(loop, UNIT_BOX, 1, requirement, tol=2e-3, **NO_LIMIT)
    assert q.n_pieces > 1 and q.error_bound <= q.proof.loop.control_error <= 2e-3
    controller = compile_controller(q, tmp_path)
    for x in np.linspace(-1, 1, 41)[:, None]:
        assert abs(controller(x) - zigzag(x)) <= 2e-3


def test_replace_controller_handles_disturbance_and_step_map():
    loop = ClosedLoop(
        lambda x, u, w: 1.2 * x + u + w,
        lambda x: -2 * np.tanh(x / 2),
        continuous=False,
        disturbance=pc.Box([-0.1], [0.1]),
        control_error=0.02,
    )
    q = replace_controller(loop, UNIT_BOX, 10, Always("abs(x0) <= 0.2", (3, 10)), **NO_LIMIT)
    for sign in (-1, 1):
        x = np.array([float(sign)])
        for step in range(1, 11):
            x = 1.2 * x + q(x) + sign * 0.12
            assert step < 3 or abs(x) <= 0.2
    assert q.proof.loop.disturbance == pc.Box([-0.1], [0.1])


def test_replace_controller_need_not_copy_failure_of_original():
    loop, goal = ClosedLoop(lambda x, u: u, lambda x: -np.tanh(x), 0.1), AtEnd("abs(x0) <= 0.1")
    assert not verify_loop(loop, UNIT_BOX, 2, goal)
    q = replace_controller(loop, UNIT_BOX, 2, goal, tol=np.inf, **NO_LIMIT)
    x = np.linspace(-1, 1, 9)[:, None]
    for _ in range(20):
        x = x + 0.1 * q(x)
    assert np.abs(x).max() <= 0.1


def test_replace_controller_reports_violation_with_initial_state():
    loop = ClosedLoop(lambda x, u: u, lambda x: -x, 0.1)
    with pytest.raises(ReplacementError, match=r"violated at t = 0, .* x0 = 1\.0") as caught:
        replace_controller(loop, UNIT_BOX, 0.5, Always("x0 <= 0.9"), **NO_LIMIT)
    assert caught.value.counterexample.tolist() == [1]


def test_replace_controller_reports_expired_time_limit():
    with pytest.raises(ReplacementError, match=r"no violation.*Raise time_limit") as caught:
        replace_controller(*read_loop_file(EXAMPLE).arguments, time_limit=1e-9)
    assert caught.value.counterexample is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tol": 0}, "tol must be above 0"),
        ({"tol": np.nan}, "tol must be"),
        ({"tol": [1, 2]}, "tol"),
        ({"precision": "half"}, "precision must be"),
        ({"input_scale": 1}, "need precision"),
        ({"precision": "int32", "output_scale": -1}, "output_scale"),
    ],
)
def test_replace_controller_rejects_invalid_arguments(options, message):
    with pytest.raises(pc.InputError, match=message):
        replace_controller(*read_loop_file(EXAMPLE).arguments, **options)


def test_replace_controller_command_writes_c_and_costs(tmp_path):
    path = tmp_path / "controller.c"
    summary = run_command("replace-controller", EXAMPLE, "-o", path, "--tol", "inf", "--json").json
    costs = {role: cost["byte_count"] for role, cost in summary["cost"].items()}
    assert costs["replacement"] * 20 < costs["original"] and "abs(rate) <= 1.2" in path.read_text()
    text = (
        EXAMPLE.read_text().replace("angle <= 1", "angle <= 0.8").replace("time = 4", "time = 0.1")
    )
    text = text.replace("[3, 4]", "[0, 0]").replace('"pendulum_c', f'"{EXAMPLE.parent}/pendulum_c')
    (tmp_path / "false.toml").write_text(text)
    before = path.read_text()
    outcome = try_command("replace-controller", tmp_path / "false.toml", "-o", path)
    assert outcome.status == 3 and "initial state" in outcome.err and path.read_text() == before


@pytest.mark.parametrize("names", [["x2", "x1"], ["x1", "v1"]])
def test_replace_controller_proves_region_with_any_state_names(names):
    plant = pc.load_model(lambda z: z[2:] * [1, 0], example=np.zeros(3), names=[*names, "u"])
    controller = pc.load_model(lambda x: -x[:1], example=np.zeros(2), names=names)
    loop = ClosedLoop(plant, controller, 0.1)
    box = pc.Box([-1, 100], [1, 101])
    q = replace_controller(loop, box, 1, AtEnd(f"abs({names[0]}) <= 0.5"), **NO_LIMIT)
    tube, region = q.verification.tube, q.representation.box
    assert (region.lower <= tube.lower).all() and (tube.upper <= region.upper).all()


def test_replace_controller_states_wiring_in_claim():
    plant = pc.load_model(lambda z: z[2:], example=np.zeros(4), names=["p", "v", "a", "b"])
    graph = pc.load_model(lambda x: -x, example=np.zeros(2)).graph
    controller = pc.Model(graph, input_names=["v", "p"], output_names=["b", "a"])
    loop = ClosedLoop(plant, controller, 0.1, control_error=[0.01, 0.02])
    q = replace_controller(loop, pc.Box([-1, -1], [1, 1]), 1, AtEnd("p + v <= 1"), **NO_LIMIT)
    text = " ".join(q.proof.loop.assumptions)
    assert "in order, the states v, p." in text and "controls at indices [1, 0]." in text
    assert "within [0.01, 0.02] of" in text
