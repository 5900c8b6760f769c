"""The experiment of Zhu, Jing, Leve and Ferrari's NN-Poly: learn a system's step with a network,
turn it into a polynomial, and predict under constraints. The paper's own results were not at hand,
so nothing here is compared with them.

Run: python benchmarks/paper_experiment.py [pendulum] ["rigid body"] [orbit] [buck] [cost]
With no argument it runs all, and draws paper_experiment.png. It needs PyTorch and
matplotlib. Times are processor time on one thread.
"""

import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from dynamical_systems import SYSTEMS
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits
from timing import SHARED, print_table

import polycast as pc
from polycast.dynamics import RolloutError, rollout
from polycast.native.threads import limit_threads

PICTURE = Path("paper_experiment.png")
ORDER, HORIZON, WINDOW, HIDDEN = 3, 50, 8, 3
KINDS = ("dense", "convolutional", "recurrent")


class Data(NamedTuple):
    """Paths of shape (paths, steps + 1, states + controls)."""

    train: np.ndarray
    test: np.ndarray
    n_states: int
    constraint: str | None


def load_data(name):
    if name != "buck":
        system = SYSTEMS[name]
        train, test = system.paths(250, WINDOW, seed=0), system.paths(20, HORIZON, seed=1)
        # A further 250 windows come from later on, where the held-out paths also go.
        later = system.paths(250, HORIZON, seed=2)[:, -WINDOW - 1 :]
        return Data(np.concatenate([train, later]), test, train.shape[2], system.constraint)
    _, control, voltage = np.loadtxt(
        SHARED / "data/buck_converter.csv", delimiter=",", skiprows=1
    ).T
    # The state is the voltage now and five samples ago, and a step is five samples.
    rows, split = np.column_stack([voltage[5:], voltage[:-5], control[5:]]), 700

    def windows(part, steps):
        return np.array([part[k : k + 5 * steps + 1 : 5] for k in range(len(part) - 5 * steps)])

    return Data(windows(rows[:split], WINDOW), windows(rows[split:], HORIZON)[::2], 2, None)


class Step(torch.nn.Module):
    """[hidden; state; controls] -> [hidden; state]: a network learns the scaled change of state."""

    def __init__(self, kind, data):
        super().__init__()
        nn, width, self.n_states = torch.nn, data.train.shape[2], data.n_states
        self.n_hidden = HIDDEN if kind == "recurrent" else 0
        self.mean, self.scale = (torch.tensor(f(data.train, (0, 1))) for f in (np.mean, np.std))
        self.change = torch.tensor(np.diff(data.train, axis=1).std((0, 1))[: self.n_states])
        self.cell = nn.RNNCell(width, HIDDEN) if self.n_hidden else None
        if kind == "convolutional":  # along the entries of the state
            first = nn.Unflatten(1, (1, width)), nn.Conv1d(1, 4, 2), nn.Tanh(), nn.Flatten()
            layers = *first, nn.Linear(4 * (width - 1), 32)
        else:
            layers = (nn.Linear(self.n_hidden + width, 32),)
        self.body = nn.Sequential(*layers, nn.Tanh(), nn.Linear(32, self.n_states))

    def forward(self, z):
        hidden, x = z[:, : self.n_hidden], z[:, self.n_hidden :]
        features = (x - self.mean) / self.scale
        if self.cell is not None:
            hidden = self.cell(features, hidden)
            features = torch.cat([hidden, features], 1)
        state = x[:, : self.n_states] + self.change * self.body(features)
        return torch.cat([hidden, state], 1) if self.n_hidden else state


def along(step, n_hidden, paths, join=np.concatenate):
    """(inputs, predicted states) at every step of true paths; only hidden state is carried on."""
    if not n_hidden:
        inputs = paths[:, :-1].reshape(-1, paths.shape[2])
        return inputs, step(inputs).reshape(len(paths), paths.shape[1] - 1, -1)
    hidden, inputs, states = 0 * paths[:, 0, :n_hidden], [], []
    for k in range(paths.shape[1] - 1):
        inputs.append(join([hidden, paths[:, k]], 1))
        outputs = step(inputs[-1])
        hidden = outputs[:, :n_hidden]
        states.append(outputs[:, None, n_hidden:])
    return join(inputs, 0), join(states, 1)


def train(kind, data):
    torch.manual_seed(0)
    step, paths = Step(kind, data).double(), torch.tensor(data.train)
    decay = 1e-7 if data.constraint else 1e-4  # the measured data are noisy

    def loss():
        step.zero_grad()
        errors = along(step, step.n_hidden, paths, torch.cat)[1] - paths[:, 1:, : data.n_states]
        value = (errors / step.change).square().mean()
        value = value + decay * sum(p.square().sum() for p in step.parameters())
        value.backward()
        return value

    adam = torch.optim.Adam(step.parameters(), lr=0.02)
    for _ in range(300):  # L-BFGS alone can settle on a linear map
        adam.step(loss)
    polish = torch.optim.LBFGS(
        step.parameters(), max_iter=600, history_size=30, line_search_fn="strong_wolfe"
    )
    polish.step(loss)
    return step.eval()


def cpu_time(call, repeats=1):
    """(the shortest processor time in seconds, the result)."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        result = call()
        times.append(time.process_time() - start)
    return min(times), result


def candidates(data):
    """(network, method, step, hidden size, seconds to build)."""
    for kind in KINDS:
        seconds, module = cpu_time(lambda kind=kind: train(kind, data))
        n_hidden = module.n_hidden
        names = [f"h{i}" for i in range(n_hidden)] + [f"x{i}" for i in range(data.train.shape[2])]
        model = pc.load_model(module, example=np.zeros((1, len(names))), names=names)
        inputs = along(model, n_hidden, data.train)[0]
        margin = 0.05 * np.ptp(inputs, axis=0)
        box = pc.Box(inputs.min(axis=0) - margin, inputs.max(axis=0) + margin)
        yield kind, "network", model, n_hidden, seconds
        builders = {
            "taylor": lambda m=model, x=inputs: pc.taylor(m, at=x.mean(axis=0), order=ORDER),
            "approximate": lambda m=model, b=box: pc.approximate(m, b, order=ORDER, time_limit=0.1),
        }
        for method, build in builders.items():
            seconds, step = cpu_time(build, 2)
            yield kind, method, step, n_hidden, seconds
    X, Y = (
        data.train[:, part].reshape(-1, data.train.shape[2]) for part in (np.s_[:-1], np.s_[1:])
    )
    # The data lie on the constraint, so some terms are redundant and need a little ridge.
    seconds, step = cpu_time(
        lambda: pc.fit(X, Y[:, : data.n_states], ORDER, ridge=1e-9, holdout=0), 2
    )
    yield "none", "fit", step, 0, seconds


def predict(step, n_hidden, data, constraint):
    """(paths, steps + 1, states) from the first state of each held-out path; inf once it fails."""
    n, paths = data.n_states, np.full(data.test[..., : data.n_states].shape, np.inf)
    for path, true in zip(paths, data.test, strict=True):
        try:
            states = rollout(
                step, true[0, :n], HORIZON, controls=true[:, n:] if true[:, n:].size else None,
                equalities=constraint, hidden=np.zeros(n_hidden), extrapolate=True,
            ).states  # fmt: skip
        except RolloutError as error:
            states = error.states
        path[: len(states)] = states
    return paths


def drift(paths, constraint):
    """The median, over the paths, of the largest residual of the constraint."""
    if constraint is None:
        return "-"
    same = pc.stack(pc.variables(paths.shape[2]))
    finite = paths.reshape(-1, paths.shape[2]).clip(-1e100, 1e100)
    residuals = rollout(same, finite, 0, equalities=constraint).residuals
    return figure(np.median(residuals.reshape(len(paths), -1).max(axis=1)))


def figure(value):
    return f"{value:.2g}" if value < 1e3 else "diverges"


def compare(name, curves):
    """Table rows. Errors are root mean squares, in standard deviations of each state."""
    data = load_data(name)
    truth, scale = data.test[..., : data.n_states], data.train.std((0, 1))[: data.n_states]
    for kind, method, step, n_hidden, seconds in candidates(data):

        def call(X, step=step):
            return step(X, extrapolate=True) if isinstance(step, pc.Piecewise) else step(X)

        inputs, predicted = along(call, n_hidden, data.test)
        one_step = np.sqrt(np.mean(((predicted - truth[:, 1:]) / scale) ** 2))
        runs = [predict(step, n_hidden, data, c) for c in dict.fromkeys([None, data.constraint])]
        squares = [np.mean(((paths - truth) / scale) ** 2, axis=2) for paths in runs]
        errors = [figure(np.median(np.sqrt(s[:, 1:].mean(axis=1)))) for s in squares]
        if kind in ("dense", "none"):
            curves.setdefault(name, {})[method] = [np.median(np.sqrt(s), axis=0) for s in squares]
        points = np.resize(inputs, (10_000, inputs.shape[1]))
        each = cpu_time(lambda points=points: call(points), 3)[0] / len(points)
        yield (
            name, kind, method, figure(one_step), *[*errors, "-"][:2],
            drift(runs[0], data.constraint), drift(runs[-1], data.constraint),
            f"{float(f'{1e3 * seconds:.2g}'):g}", round(1e9 * each),
        )  # fmt: skip


def draw(curves):
    picture = Figure(figsize=(9, 2.6), layout="constrained")
    panels = picture.subplots(1, len(curves), sharey=True)
    for panel, (name, methods) in zip(panels, curves.items(), strict=True):
        for colour, (method, runs) in enumerate(methods.items()):
            for errors, style in zip(runs, ("-", "--"), strict=False):
                label = method if style == "-" else None
                steps = np.arange(1, HORIZON + 1)
                panel.semilogy(steps, errors[1:].clip(0, 1e3), style, c=f"C{colour}", label=label)
        panel.set(title=name, xlabel="step", ylim=(1e-6, 10))
    panels[0].set_ylabel("median error (dashed: constrained)", fontsize=8)
    panels[-1].legend(loc="lower right", fontsize=8)
    PICTURE.parent.mkdir(exist_ok=True)
    picture.savefig(PICTURE, dpi=90)


def cost():
    """A count is right if the time per counted operation stays level as the sizes change."""
    rng, n, k, t = np.random.default_rng(0), 4, 256, 4000

    def row(m, d):
        first, last, terms = rng.normal(size=(m, k)), rng.normal(size=(k, n)), math.comb(m + d, d)
        model = pc.load_model(lambda x: np.tanh(x @ first + 0.1) @ last, example=np.zeros(m))
        expand = 1e9 * cpu_time(lambda: pc.taylor(model, at=0.0, order=d), 5)[0]
        X, Y = rng.uniform(-1, 1, (t, m)), rng.normal(size=(t, n))
        fit = 1e9 * cpu_time(lambda: pc.fit(X, Y, d, holdout=0), 2)[0]
        printed_fit = (t * m**d + m ** (3 * d)) / math.factorial(d)
        return (
            m, d, terms, expand / 1e6, expand / (n * k * sum(m**j for j in range(d + 1))),
            expand / (n * k * terms), fit / 1e6, fit / printed_fit, fit / (t * terms**2 + terms**3),
        )  # fmt: skip

    header = "m", "d", "N", "taylor, ms", "ns per (142)", "ns per nkN"
    sizes = (20, 2), (10, 3), (16, 3), (8, 4), (6, 6), (4, 10)
    print_table((*header, "fit, ms", "ns per (135)", "ns per tN² + N³"), (row(*s) for s in sizes))


def main(chosen):
    everything, curves = [*SYSTEMS, "buck", "cost"], {}
    if not (SHARED / "data").is_dir():
        print("Leaving out the buck converter: its data are not in ../shared.")
        everything.remove("buck")
    if names := [name for name in chosen or everything if name != "cost"]:
        header = "system", "network", "method", "1 step", f"{HORIZON} steps", "constrained", "drift"
        rows = (row for name in names for row in compare(name, curves))
        print_table((*header, "constrained", "build, ms", "ns per point"), rows)
    if "cost" in (chosen or everything):
        cost()
    if not chosen:
        draw(curves)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with threadpool_limits(1), limit_threads(1), np.errstate(all="ignore"):
        main(sys.argv[1:])
