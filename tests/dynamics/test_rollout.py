import math
import pickle
import tracemalloc

import numpy as np
import pytest
from command import get_error_message, run_command
from networks import make_dense_model, make_random_layers

import polycast as pc
from polycast.dynamics import RolloutError, Status, rollout
from polycast.graph.model import Model
from polycast.polynomial.tree import Tree

x, y = pc.variables(2)
SPIRAL = pc.stack([x - 0.1 * y + 0.01 * x * y, y + 0.1 * x + 0.01 * x**3])
CIRCLE = x**2 + y**2 - 1
a, b, u = pc.variables(["angle", "rate", "torque"])
DRIVEN = pc.stack([a + 0.1 * b, 0.9 * b - 0.1 * a + 0.1 * u + 0.01 * a * u])


def spiral(s):
    return np.stack([s[0] - 0.1 * s[1] + 0.01 * s[0] * s[1], s[1] + 0.1 * s[0] + 0.01 * s[0] ** 3])


def driven(s, c):
    return np.stack([s[0] + 0.1 * s[1], 0.9 * s[1] - 0.1 * s[0] + 0.1 * c[0] + 0.01 * s[0] * c[0]])


def by_hand(step, start, steps):
    states = [np.array(start, float)]
    for k in range(steps):
        states.append(step(states[-1], k))
    return np.array(states)


def two_pieces():
    """x + 0.3 on [0, 1), and 1.5 x on [1, 3]."""
    tree = Tree(np.array([0]), np.array([1.0]), np.array([[-1, -2]]))
    return pc.Piecewise(pc.Box([0], [3]), tree, [[[0.8], [1.0]], [[3.0], [1.5]]])


@pytest.mark.parametrize("step", [SPIRAL, spiral, SPIRAL.recenter([1, 2])])
def test_rollout_projects_each_prediction(step):
    result = rollout(step, [1, 0], steps=60, equalities=[CIRCLE])
    expected = by_hand(lambda s, k: spiral(s) / np.linalg.norm(spiral(s)), [1, 0], 60)
    np.testing.assert_allclose(result.states, expected, atol=1e-12)
    assert result.status.tolist() == [Status.FREE] + 60 * [Status.PROJECTED]
    assert result.residuals.shape == (61,)


def test_rollout_keeps_constraints_over_long_horizon():
    result = rollout(SPIRAL, [2, 0], steps=10_000, equalities=CIRCLE)
    assert np.abs((result.states[1:] ** 2).sum(axis=1) - 1).max() < 1e-14
    assert result.residuals[0] == 3 and result.residuals[1:].max() < 1e-14


@pytest.mark.parametrize("count", [1, 3, 2100])
def test_rollout_applies_controls_per_initial_state(count):
    rng = np.random.default_rng(0)
    starts, controls = rng.normal(size=(count, 2)), rng.normal(size=(count, 7, 1))
    result = rollout(DRIVEN, starts, controls=controls, inequalities="rate <= 0.3")
    assert result.states.shape == (count, 8, 2)
    expected = by_hand(
        lambda s, k: driven(s, controls[:, k].T).clip(None, [[9], [0.3]]), starts.T, 7
    )
    np.testing.assert_allclose(result.states, expected.transpose(2, 0, 1), atol=1e-14)


@pytest.mark.parametrize("step", [DRIVEN, driven, lambda z: driven(z[:2], z[2:])])
@pytest.mark.parametrize(
    ("controls", "law"),
    [
        (0.5, lambda s, k: [0.5]),
        (np.arange(9.0), lambda s, k: [k]),
        (np.arange(5.0)[:, None], lambda s, k: [k]),
        (lambda s: -np.tanh(s[:1] + s[1:]), lambda s, k: [-np.tanh(s.sum())]),
    ],
)
def test_rollout_accepts_each_form_of_controls(step, controls, law):
    expected = by_hand(lambda s, k: driven(s, law(s, k)), [1, 0], 5)
    np.testing.assert_allclose(rollout(step, [1, 0], 5, controls=controls).states, expected)


def test_rollout_carries_hidden_state_unconstrained():
    dense = make_dense_model(make_random_layers([5, 8, 5]))
    cell = Model(dense.graph, initial_state=np.array([0.1, 0, 0]))

    def step(z, k):
        z = dense(z)
        return np.r_[z[:3], z[3:] / np.linalg.norm(z[3:])]

    expected = by_hand(step, [0.1, 0, 0, 1, 0], 10)
    result = rollout(cell, [1, 0], 6, equalities=CIRCLE)
    np.testing.assert_allclose(result.states, expected[:7, 3:], atol=1e-12)
    rest = rollout(cell, result.states[-1], 4, hidden=result.hidden, equalities=CIRCLE)
    np.testing.assert_allclose(rest.states, expected[6:, 3:], atol=1e-12)


def test_rollout_drives_recurrent_polynomial():
    step = pc.stack([0.5 * x + y, x**2])  # [h; u] -> [h'; output]
    result = rollout(step, [0], controls=[1, 2, 3], hidden=[4])
    assert result.states.ravel().tolist() == [0, 16, 9, 12.25]
    assert result.hidden.tolist() == [4.75]


@pytest.mark.parametrize("start", [[0.5, 0.0], [[0.5, 0.0], [0.0, 2.0]]])
def test_rollout_reexpansion_matches_model(start):
    def swing(s):
        return np.stack([s[0] + 0.05 * s[1], s[1] - 0.5 * np.sin(s[0] + 0.05 * s[1])])

    exact = rollout(swing, start, 100).states
    once, often = (rollout(swing, start, 100, order=4, reexpand=r) for r in (None, 0.2))
    assert np.abs(often.states - exact).max() < 1e-4 < 1e-3 < np.abs(once.states - exact).max()
    assert once.expansions == np.size(start) // 2 < often.expansions < 100 * once.expansions
    np.testing.assert_allclose(rollout(swing, start, 100, reexpand=0).states, exact, atol=1e-12)


def test_rollout_stops_outside_box():
    path = [0.5, 0.8, 1.1, 1.65, 2.475, 3.7125]
    assert rollout(two_pieces(), [0.5], 5).states.ravel() == pytest.approx(path)
    with pytest.raises(
        RolloutError, match=r"At step 6 from start 1, x0 is 3.71.*\[0.0, 3"
    ) as caught:
        rollout(two_pieces(), [[0.0], [0.5]], 9)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.step, error.start, error.reason) == (6, 1, "outside")
    assert error.states[1].ravel() == pytest.approx(path)
    beyond = rollout(two_pieces(), [0.5], 6, extrapolate=True)
    assert beyond.states[-1] == pytest.approx(1.5 * path[-1])
    assert rollout(two_pieces(), [0.5], 99, inequalities="x0 <= 3").states[-1] == 3


@pytest.mark.parametrize("step", [pc.variables(1)[0] ** 2, lambda s: s * s])
def test_rollout_reports_step_of_overflow(step):
    with pytest.raises(RolloutError, match="At step 10, the prediction overflows") as caught:
        rollout(step, [2.0], 50)
    assert caught.value.states.ravel().tolist() == [2.0 ** (2**k) for k in range(10)]


def test_rollout_reports_step_of_singularity():
    with pytest.raises(RolloutError, match=r"At step 3, .*sqrt"):
        rollout(lambda s: np.sqrt(s) - 1, [4.0], 5, reexpand=0)


def test_rollout_allocates_only_its_result():
    rollout(SPIRAL, [1, 0], 2, equalities=CIRCLE)
    tracemalloc.start()
    result = rollout(SPIRAL, [1, 0], 100_000, equalities=CIRCLE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.states.nbytes + result.residuals.nbytes + result.status.nbytes + 100_000


@pytest.mark.parametrize(
    ("step", "start", "options", "message"),
    [
        (SPIRAL, [1, 0, 0], {}, "2 values"),
        (SPIRAL, [1, np.nan], {}, "finite"),
        (SPIRAL, np.empty((0, 2)), {}, "empty"),
        (SPIRAL, [1, 0], {"steps": None}, "steps is missing"),
        (SPIRAL, [1, 0], {"steps": -1}, "whole number"),
        (SPIRAL, [1, 0], {"steps": 10**12}, "limit"),
        (SPIRAL, [1, 0], {"controls": 1.0}, "1 controls"),
        (SPIRAL, [1, 0], {"order": 2}, "expand a model"),
        (SPIRAL, [1, 0], {"equalities": [5]}, "not a model"),
        (SPIRAL, [1, 0], {"equalities": pc.variables(3)[2]}, "missing: x2"),
        (spiral, [1, 0], {"reexpand": True}, "distance"),
        (DRIVEN, [1, 0], {}, "0 controls"),
        (driven, [1, 0], {}, "no controls"),
        (DRIVEN, [1, 0], {"controls": [1, 2]}, "a row for every step"),
    ],
)
def test_rollout_rejects_invalid_arguments(step, start, options, message):
    with pytest.raises(pc.PolycastError, match=message):
        rollout(step, start, **{"steps": 3} | options)


def test_simulate_command_writes_states_and_plot(tmp_path):
    SPIRAL.save(tmp_path / "step.npz")
    arguments = "simulate", tmp_path / "step.npz", "--from", "1,0", "--steps", 20
    out = run_command(*arguments, "-c", "x0^2 + x1^2 = 1", "--plot", tmp_path / "path.png").out
    header, *rows = (line.split(",") for line in out.splitlines())
    assert header == ["step", "x0", "x1", "residual", "status"] and rows[1][4] == "projected"
    expected = rollout(SPIRAL, [1, 0], 20, equalities=CIRCLE).states
    np.testing.assert_allclose(np.array(rows)[:, 1:3].astype(float), expected, atol=1e-14)
    assert (tmp_path / "path.png").read_bytes().startswith(b"\x89PNG")
    assert (
        run_command(*arguments, "--json").json["states"]
        == rollout(SPIRAL, [1, 0], 20).states.tolist()
    )


def test_simulate_command_matches_columns_by_name(tmp_path):
    DRIVEN.save(step := tmp_path / "step.npz")
    (starts := tmp_path / "starts.csv").write_text("rate,angle\n0,1\n2,3\n")
    (controls := tmp_path / "controls.csv").write_text("time,torque\n0,5\n1,6\n2,7\n")
    run_command(
        "simulate", step, "--from", starts, "--controls", controls, "-o", tmp_path / "out.csv"
    )
    table = np.loadtxt(tmp_path / "out.csv", delimiter=",", skiprows=1)
    assert table[:, :2].tolist() == [[start, k] for start in range(2) for k in range(4)]
    np.testing.assert_allclose(table[4:, 2:], by_hand(lambda s, k: driven(s, [5 + k]), [3, 2], 3))


def test_simulate_command_keeps_files_on_error(tmp_path):
    two_pieces().save(step := tmp_path / "step.npz")
    (out := tmp_path / "out.csv").write_text("old")
    arguments = "simulate", step, "--from", 0.5, "--steps", 9, "-o", out
    assert "At step 6" in get_error_message(*arguments)
    assert "character 4" in get_error_message(*arguments, "-c", "x0 $ 1")
    assert "png" in get_error_message(*arguments, "--plot", tmp_path / "plot.txt")
    assert "0 controls" in get_error_message(*arguments, "--controls", 1)
    assert out.read_text() == "old"


def test_rollout_feeds_back_pytorch_recurrent_model():
    torch = pytest.importorskip("torch")

    class Forecaster(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = torch.nn.GRU(2, 3, batch_first=True), torch.nn.Linear(3, 2)

        def forward(self, sequence):
            return self.head(self.gru(sequence)[0][:, -1])

    torch.manual_seed(0)
    module, sequence = Forecaster().double().eval(), torch.ones(1, 1, 2, dtype=torch.float64)
    cell = pc.load_model(module, example=sequence, step=True)
    for _ in range(5):
        sequence = torch.cat([sequence, module(sequence)[:, None]], 1)
    np.testing.assert_allclose(rollout(cell, [1, 1], 5).states, sequence[0].detach(), atol=1e-12)


def test_simulate_command_drives_recurrent_model(shared):
    path, frames = shared / "models" / "pose_gru_torch.onnx", np.full((1, 4, 34), 0.1)
    options = "--step", "--driven", "--from", 0, "--controls", 0.1, "--steps", 4, "--json"
    states = run_command("simulate", path, *options).json["states"]
    np.testing.assert_allclose(states[-1], pc.load_model(path, example=frames)(frames)[0])


def test_rollout_traces_function_at_initial_state():
    assert rollout(lambda s: [math.log(s[0])], [20.0], 1).states[1] == pytest.approx(math.log(20))


def test_rollout_rereads_mutated_arguments():
    circle, weights = x**2 + y**2 - 1, np.eye(2)

    def step(weights):
        return rollout(SPIRAL, [1.0, 0.5], 1, equalities=[circle], weights=weights).states[1]

    first = step(weights)
    assert np.linalg.norm(first) == pytest.approx(1)
    weights[0, 0] = 100.0
    assert np.abs(step(weights) - first).max() > 0.05
    assert step(np.eye(2)).tolist() == first.tolist()
    circle = circle - 3
    assert np.linalg.norm(step(np.eye(2))) == pytest.approx(2)


def named(outputs, names):
    p = pc.stack(outputs)
    return pc.Polynomial(p.coefficients, p.center, p.input_names, names)


def two_controls():
    a, r, u, v = pc.variables(["angle", "rate", "u", "v"])
    return pc.stack([a + u, r + v])


def test_rollout_matches_controller_by_name():
    rate, angle = pc.variables(["rate", "angle"])
    step, law = two_controls(), named([10 * rate, 100 * angle], ["v", "u"])
    assert rollout(step, [1, 2], 1, controls=law).states[1].tolist() == [101, 22]
    assert pc.dynamics.closed_loop(step, law)([1, 2]).tolist() == [101, 22]


def test_rollout_rejects_mismatched_names():
    crossed = pc.stack(pc.variables(["rate", "theta"]))
    for options in {"controls": crossed}, {"controls": [0, 0], "inequalities": crossed}:
        with pytest.raises(pc.InputError, match="do not match"):
            rollout(two_controls(), [1, 2], 1, **options)
    with pytest.raises(pc.InputError, match="order of its inputs"):
        rollout(named(pc.variables(["a", "b"])[::-1], ["b", "a"]), [1, 2], 1)


def test_rollout_matches_labelled_arguments_by_name(tmp_path):
    pd = pytest.importorskip("pandas")
    step, held = two_controls(), pd.Series({"v": 2, "u": 1})
    step.save(path := tmp_path / "step.npz")
    for source, controls in (step, held), (path, held.to_frame().T), (path, [1, 2]):
        assert rollout(source, [0, 0], 2, controls=controls).states[2].tolist() == [2, 4]
    assert pc.dynamics.linearize(step, [0, 0], controls=held).value.tolist() == [1, 2]
    diagonal = pd.Series({"rate": 1, "angle": 3})
    for weights in diagonal, pd.DataFrame(np.diag(diagonal), diagonal.index, diagonal.index):
        result = rollout(step, [4, 0], 1, controls=[0, 0], equalities="x0 = x1", weights=weights)
        assert result.states[1] == pytest.approx([3, 3])


def test_simulate_command_keeps_conflicting_state_name(tmp_path):
    (pc.stack(pc.variables(["Step", "b"])) * 0.5).save(tmp_path / "half.npz")
    lines = run_command(
        "simulate", tmp_path / "half.npz", "--from", "2,4", "--steps", 1
    ).out.splitlines()
    assert lines[0] == "step_,Step,b"
