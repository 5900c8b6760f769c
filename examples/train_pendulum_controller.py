"""Train pendulum_controller.onnx: a 2-16-16-1 tanh network that holds a pendulum upright.

The plant, with the angle in radians from upright, its rate in rad/s and the torque in N·m:

    d(angle)/dt = rate
    d(rate)/dt  = 9.81 sin(angle) - 0.1 rate + torque      (1 kg on a rod of 1 m)

The network imitates a law that cancels gravity and adds a spring and a damper, softly limited to
20 N·m, on |angle| <= 1 and |rate| <= 2. Run: python examples/train_pendulum_controller.py
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from sklearn.neural_network import MLPRegressor

GRAVITY, FRICTION, TORQUE_LIMIT = 9.81, 0.1, 20.0
REACH = np.array([1.0, 2.0])


def teacher(states):
    angle, rate = states.T
    return TORQUE_LIMIT * np.tanh(-(GRAVITY * np.sin(angle) + 6 * angle + 4 * rate) / TORQUE_LIMIT)


def train():
    """The layers, as (weights, bias) in the plant's units."""
    states = np.random.default_rng(0).uniform(-1.2 * REACH, 1.2 * REACH, (1000, 2))
    network = MLPRegressor(
        hidden_layer_sizes=(16, 16), activation="tanh", solver="lbfgs", alpha=1e-3, tol=1e-6,
        max_iter=3000, random_state=0,
    )  # fmt: skip
    network.fit(states / REACH, teacher(states) / TORQUE_LIMIT)
    weights, biases = network.coefs_, network.intercepts_
    biases[-1] -= network.predict([[0, 0]])  # no torque at rest, so that upright is an equilibrium
    weights[0] /= REACH[:, None]
    weights[-1] *= TORQUE_LIMIT
    biases[-1] *= TORQUE_LIMIT
    return list(zip(weights, biases, strict=True))


def to_onnx(layers):
    nodes, constants, value = (
        [helper.make_node("Concat", ["angle", "rate"], ["h"], axis=1)],
        [],
        "h",
    )
    for i, (weights, bias) in enumerate(layers):
        constants.append(numpy_helper.from_array(weights.astype(np.float32), f"w{i}"))
        constants.append(numpy_helper.from_array(bias.astype(np.float32), f"b{i}"))
        is_last = i == len(layers) - 1
        total = "torque" if is_last else f"z{i}"
        nodes.append(helper.make_node("Gemm", [value, f"w{i}", f"b{i}"], [total]))
        if not is_last:
            nodes.append(helper.make_node("Tanh", [total], [value := f"h{i}"]))
    angle, rate, torque = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", 1])
        for name in ("angle", "rate", "torque")
    )
    graph = helper.make_graph(nodes, "pendulum_controller", [angle, rate], [torque], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    model = to_onnx(train())
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_name("pendulum_controller.onnx"))
