"""The jobs of scaling.py. Each takes its sizes, with the usual ones as defaults, writes its files
into the current directory, and returns the library call and the command's arguments, if any."""

from pathlib import Path

import numpy as np
import orjson
from cases import Case
from machines import generate_ratings
from use import build_piece_grid, build_random_polynomial

import polycast as pc


def write_network(inputs=3, width=32, depth=2, outputs=2):
    """Write a random tanh network as net.onnx, and load it."""
    from onnx import TensorProto, helper, numpy_helper

    layers = Case("", (inputs, *[width] * depth, outputs), 0).layers()
    nodes, weights = [], []
    for k, (matrix, bias) in enumerate(layers):
        weights += [numpy_helper.from_array(matrix, f"w{k}")]
        weights += [numpy_helper.from_array(bias, f"b{k}")]
        nodes += [helper.make_node("Gemm", [f"x{k}", f"w{k}", f"b{k}"], [f"z{k}"])]
        nodes += [helper.make_node("Tanh", [f"z{k}"], [f"x{k + 1}"])] * (k < depth)
    ends = (("x0", inputs), (f"z{depth}", outputs))
    first, last = (helper.make_tensor_value_info(n, TensorProto.DOUBLE, [1, k]) for n, k in ends)
    graph = helper.make_graph(nodes, "net", [first], [last], weights)
    Path("net.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    return pc.load_model("net.onnx")


def write_table(rows, columns, low=-1.0, target=False):
    """Write random points as table.csv, with a smooth function of them last if `target`."""
    x = np.random.default_rng(0).uniform(low, 1, (rows, columns))
    y = np.sin(x[:, 0] + x[:, 1]) + x[:, -1] * x[:, 0]
    cells = np.column_stack([x, y]) if target else x
    header = ",".join([f"x{i}" for i in range(columns)] + ["y"] * target).encode()
    body = orjson.dumps(cells, option=orjson.OPT_SERIALIZE_NUMPY)[2:-2].replace(b"],[", b"\n")
    Path("table.csv").write_bytes(header + b"\n" + body)
    return (x, y) if target else x


def write_result(inputs=12, order=4, outputs=3, pieces=None, features=None):
    """Save a dense, piecewise or multilinear polynomial as p.npz."""
    if pieces:
        p = build_piece_grid(pieces)
    elif features:
        values = np.random.default_rng(0).normal(size=2**features)
        p = pc.Multilinear(values, [f"x{i}" for i in range(features)])
    else:
        p = build_random_polynomial(inputs, order, outputs)
    p.save("p.npz")
    return p


def build_cube(p, radius=1.0):
    return pc.Box([-radius] * p.n_inputs, radius)


def format_box_options(radius):
    return f"--lower {-radius} --upper {radius}"


# Models and proofs


def load_model(width=256, depth=3):
    write_network(20, width, depth)
    return lambda: pc.load_model("net.onnx"), "inspect net.onnx"


def taylor():
    model = write_network()
    return lambda: pc.taylor(model, at=np.zeros(3), order=4), "taylor net.onnx --at 0 --order 4"


def certify(order=3, **shape):
    model = write_network(**shape)
    box, p = build_cube(model, 0.2), pc.taylor(model, at=np.zeros(model.n_inputs), order=order)
    p.save("p.npz")
    return lambda: pc.certify(model, p, box), f"certify net.onnx p.npz {format_box_options(0.2)}"


def approximate(order=4, **shape):
    model = write_network(**shape)
    command = f"approximate net.onnx {format_box_options(0.2)} --order {order} -o q.npz"
    return lambda: pc.approximate(model, build_cube(model, 0.2), order), command


def approximate_to(tol=1e-3, **shape):
    model = write_network(**shape)
    command = f"approximate net.onnx {format_box_options(1)} --order 3 --tol {tol} -o q.npz"
    return lambda: pc.approximate(model, build_cube(model), 3, tol), command


def bounds(**shape):
    model = write_network(**shape)
    return lambda: pc.bounds(
        model, build_cube(model, 0.5)
    ), f"bounds net.onnx {format_box_options(0.5)}"


def multilinear(inputs=14, max_order=None, **shape):
    model = write_network(inputs, **shape)
    command = "interactions net.onnx -o b.npz" + f" --max-order {max_order}" * bool(max_order)
    return lambda: pc.multilinear(model, max_order=max_order), command


# Data


def fit(rows=20_000, inputs=6, order=3):
    x, y = write_table(rows, inputs, target=True)
    return lambda: pc.fit(x, y, order), f"fit table.csv --order {order} -o q.npz"


def evaluate(rows=100_000, **size):
    p = write_result(**size)
    x = write_table(rows, p.n_inputs)
    return lambda: p(x), "eval p.npz table.csv -o values.csv"


def train(rows=2_000, inputs=10, kind="fm", rank=8):
    x, y = write_table(rows, inputs, target=True)
    machine = pc.PolynomialMachineRegressor(kind, rank=rank, n_iter=30)
    command = f"train table.csv --kind {kind} --rank {rank} --iterations 30 -o m.npz"
    return lambda: machine.fit(x, y), command


def write_ratings(rows):
    """Write ratings.csv, with the users and items as text."""
    pairs, y, *_ = generate_ratings(rows)
    users, items = np.strings.add("id", pairs.indices.reshape(-1, 2).T.astype(str))
    lines = map("{},{},{:.3f}\n".format, users.tolist(), items.tolist(), y.tolist(), strict=False)
    Path("ratings.csv").write_text("user,item,y\n" + "".join(lines))
    return {"user": users, "item": items}, y


def train_on_text(rows=50_000):
    columns, y = write_ratings(rows)
    machine = pc.PolynomialMachineRegressor(n_iter=30)
    return lambda: machine.fit(columns, y), "train ratings.csv --iterations 30 -o m.npz"


def predict(rows=50_000):
    columns, y = write_ratings(rows)
    machine = pc.PolynomialMachineRegressor(n_iter=6).fit(columns, y)
    machine.save("m.npz")
    return lambda: machine.predict(columns), "predict m.npz ratings.csv -o values.csv"


# Using a result


def product(**size):
    p = write_result(**size)
    return lambda: p.multiply(p, p.order), None


def compose(inputs=4, order=5):
    p = write_result(inputs, order, inputs)
    return lambda: p.compose(p, order), None


def invert(inputs=4, order=5):
    return write_result(inputs, order, inputs).invert, None


def recenter(**size):
    p = write_result(**size)
    return lambda: p.recenter(0.5), None


def jacobian(rows=100, **size):
    p = write_result(**size)
    x = build_cube(p).sample(rows)
    return lambda: p.jacobian(x), None


def hessian(rows=10, **size):
    p = write_result(**size)
    x = build_cube(p).sample(rows)
    return lambda: p.hessian(x), None


def sobol(**size):
    p = write_result(**size)

    def compute_indices():
        statistics = p.statistics(build_cube(p))
        return statistics.first_order, statistics.total, statistics.second_order

    return compute_indices, None


def export(to="c", **size):
    p = write_result(**size)
    return lambda: p.export(to), f"export p.npz --to {to} -o exported"


def report(order=3, **shape):
    model = write_network(**shape)
    p = pc.taylor(model, at=np.zeros(model.n_inputs), order=order)
    p.save("p.npz")
    command = f"report p.npz --model net.onnx {format_box_options(0.2)} -o report.html"
    return lambda: p.report("report.html", model, build_cube(model, 0.2)), command


def save_and_load(**size):
    p = write_result(**size)

    def run_round_trip():
        p.save("p.npz")
        return pc.load("p.npz")

    return run_round_trip, "show p.npz"


# Dynamics


def rollout(steps=20_000, initial_state_count=1, states=4):
    """A nearly linear step of order 2, kept on the unit sphere."""
    step = pc.stack(pc.variables(states)) + 0.001 * build_random_polynomial(states, 2, states)
    step.save("p.npz")
    x0 = write_table(initial_state_count, states, low=0.1)
    sphere = "+".join(f"x{i}^2" for i in range(states)) + "=1"
    command = f"simulate p.npz --from table.csv --steps {steps} -c {sphere} -o states.csv"
    return lambda: pc.dynamics.rollout(step, x0, steps, equalities=sphere), command


def flow_map(time=1.0, order=4, states=3, **shape):
    model = write_network(states, outputs=states, **shape)
    return lambda: pc.dynamics.flow_map(model, np.zeros(states), time, order), None


def reach(steps=10, **shape):
    model = write_network(2, outputs=2, **shape)
    return lambda: pc.dynamics.reach(model, build_cube(model, 0.05), steps), None
