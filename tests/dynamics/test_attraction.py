from pathlib import Path

import numpy as np
import pytest
from command import get_error_message, run_command
from scipy.integrate import solve_ivp

import polycast as pc
from polycast.dynamics import ClosedLoop

EXAMPLES = Path(__file__).parents[2] / "examples"
INTERVAL, SQUARE = pc.Box([-3], [3]), pc.Box([-3, -3], [3, 3])


def prove(f, box, continuous=True, at=0, **options):
    return pc.dynamics.prove_region_of_attraction(
        f, at, box, continuous=continuous, time_limit=None, **options
    )


def van_der_pol(x):
    return np.stack([-x[1], x[0] + (x[0] ** 2 - 1) * x[1]])


def sum_squares(x):
    return np.sum(x * x)


def find_boundary(region, count=60):
    """The outermost states of a planar region, along rays from its equilibrium."""
    angles = np.linspace(0, 2 * np.pi, count, endpoint=False)
    radii = np.linspace(0, 0.75 * region.box.width.max(), 4000)[:, None]
    rays = [region.equilibrium + radii * [np.cos(a), np.sin(a)] for a in angles]
    return np.array([ray[region.contains(ray)][-1] for ray in rays])


def assert_flow_converges(region, f, time):
    starts = find_boundary(region).T
    solution = solve_ivp(
        lambda _, x: f(x.reshape(2, -1)).ravel(), (0, time), starts.ravel(), rtol=1e-9, atol=1e-12
    )
    states = solution.y.reshape(2, -1).T
    assert region.contains(states).all()
    assert np.abs(solution.y[:, -1].reshape(2, -1).T - region.equilibrium).max() < 1e-3


def test_region_of_cubic_lies_between_unstable_points():
    region = prove(lambda x: x**3 - x, INTERVAL)
    x = np.linspace(-3, 3, 6001)
    assert 0.99 < np.abs(x[region.contains(x)]).max() < 1


def test_region_of_van_der_pol_covers_most_of_basin():
    region = prove(van_der_pol, SQUARE)
    assert region.contains(SQUARE.sample(50_000, 1)).mean() * 36 > 0.8 * 13.72
    assert_flow_converges(region, van_der_pol, 40)


def test_region_crosses_only_inflow_faces():
    assert prove(lambda x: -x, SQUARE, lyapunov=sum_squares).contains([3, -3])

    def spiral(x):
        return np.stack([-0.1 * x[0] + x[1], -x[0] - 0.1 * x[1]])

    region = prove(spiral, pc.Box([-1, -3], [3, 3]), lyapunov=sum_squares)
    assert 1 < region.level <= 1.01  # the flow leaves at x0 = -1 for x1 <= -0.1
    assert_flow_converges(region, spiral, 100)


def test_region_keeps_next_state_in_box():
    region = prove(lambda x: -0.5 * x, pc.Box([-1], [3]), False, lyapunov=np.abs)
    assert 1.98 < region.level <= 2


def test_region_excludes_second_component_of_level_set():
    def lyapunov(x):  # wells at 0 and at 2, where it is 0.1
        return np.minimum(x * x, (x - 2) ** 2 + 0.1)

    assert 0.099 < prove(lambda x: -x, INTERVAL, lyapunov=lyapunov).level < 0.1


def test_region_has_no_hole_around_equilibrium():
    """An unstable band next to the equilibrium is too narrow for any sample to meet."""

    def f(x):
        return -x + 3e-5 * np.exp(-(((x - 1e-5) / 1e-7) ** 2))

    assert prove(f, INTERVAL, lyapunov=np.abs).level < 1e-5


def test_region_of_loop_with_network_controller():
    def plant(x, u):
        return np.stack([x[1], 9.81 * np.sin(x[0]) - 0.1 * x[1] + u[0]])

    controller = pc.load_model(EXAMPLES / "pendulum_controller.onnx")
    region = prove(ClosedLoop(plant, controller), pc.Box([-1, -2], [1, 2]), at=[0.005, 0])
    assert region.names == ("angle", "rate") and region.volume_fraction > 0.5
    assert "only near an equilibrium" in region.assumptions[-1]
    assert_flow_converges(region, lambda x: plant(x, controller(x.T).T), 15)


def test_region_of_published_pendulum(shared):
    model = pc.load_model(shared / "verification/lyapunov/pendulum_state_feedback.onnx")
    box = pc.Box([-12, -12], [12, 12])
    region = prove(lambda x: model(x)[2:], box, False, lyapunov=lambda x: model(x)[1])
    assert region.level >= 672
    states = find_boundary(region)
    for _ in range(3000):
        states = model(states)[:, 2:]
        assert region.contains(states).all()
    assert np.abs(states).max() < 1e-3


@pytest.mark.parametrize(
    ("f", "options", "message"),
    [
        (lambda x: x**3 - x, {"at": 1}, "eigenvalue 2;"),
        (lambda x: -(x**3), {}, "not exponentially stable"),
        (lambda x: -1.5 * x, {"continuous": False}, "eigenvalue -1.5;"),
        (lambda x: x**3 - x, {"at": 0.5}, r"no equilibrium: the residual f\(x\) is \(-0.375\)"),
        (lambda x: -x, {"at": 3}, "strictly inside"),
        (lambda x: -x, {"lyapunov": lambda x: -x * x}, "does not decrease"),
        (ClosedLoop(lambda x, u: u, lambda x: -x, period=0.1), {}, "period=0.1"),
        (ClosedLoop(lambda x, u: u, lambda x: -x, control_error=0.1), {}, "control_error"),
        (lambda x: np.where(x >= 0, -x, -0.1), {}, "proved to contract"),
    ],
)
def test_prove_region_of_attraction_names_cause_of_refusal(f, options, message):
    with pytest.raises(pc.PolycastError, match=message):
        prove(f, INTERVAL, **options)


@pytest.mark.parametrize("lyapunov", [None, lambda x: np.abs(x).max() + np.tanh(x @ x)])
def test_region_saves_and_plots(lyapunov, tmp_path):
    region = prove(lambda x: 0.5 * x * (1 + np.sum(x * x)), SQUARE, False, lyapunov=lyapunov)
    region.save(tmp_path / "region.npz")
    loaded, points = pc.load(tmp_path / "region.npz"), SQUARE.sample(500)
    assert loaded.level == region.level and region.contains(points).any()
    assert np.array_equal(loaded.lyapunov(points), region.lyapunov(points))
    loaded.plot(tmp_path / "region.svg")
    assert "Proved region" in (tmp_path / "region.svg").read_text()
    assert repr(region.level) in run_command("show", tmp_path / "region.npz").out


def test_region_of_attraction_command_reads_loop_file(tmp_path):
    text = 'states = ["x"]\ntime = 1\n[equations]\nx = "x^3 - x"\n[initial]\nx = [-3, 3]\n'
    (path := tmp_path / "loop.toml").write_text(text)
    arguments = "region-of-attraction", path, "--time-limit", 600
    document = run_command(*arguments, "--plot", tmp_path / "region.png", "--json").json
    assert document["volume_fraction"] == pytest.approx(1 / 3, abs=0.01)
    assert "eigenvalue 2" in get_error_message(*arguments, "--at", 1)
