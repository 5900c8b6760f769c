"""Each importer on a random 20-1000-1000-1 tanh network, of a million float32 parameters.

python benchmarks/importers.py [NAME ...]

Every importer runs in a new process. After the framework's import, a network of width 8 is loaded
first, so the time of the two loads includes all of polycast's start-up, and the peak memory of the
second includes none of it.
"""

import ctypes
import json
import os
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
from timing import print_table, run_process, time_once

POINTS = np.random.default_rng(1).normal(size=(16, 20)).astype("f4")


def make_weights(width):
    rng = np.random.default_rng(0)
    return [
        ((rng.normal(size=(m, n)) / m**0.5).astype("f4"), rng.normal(size=n).astype("f4") / 10)
        for m, n in pairwise([20, width, width, 1])
    ]


def build_jax(width, directory):
    import jax.numpy as jnp

    layers = [(jnp.asarray(w), jnp.asarray(b)) for w, b in make_weights(width)]

    def network(x):
        for w, b in layers[:-1]:
            x = jnp.tanh(x @ w + b)
        return x @ layers[-1][0] + layers[-1][1]

    return network, {"example": POINTS[0]}, network(POINTS)


def build_equinox(width, directory):
    import equinox
    import jax

    network = equinox.nn.MLP(20, 1, width, 2, jax.nn.tanh, key=jax.random.key(0))
    return network, {"example": POINTS[0]}, jax.vmap(network)(POINTS)


def build_sb3_object(width, directory):
    import gymnasium
    from stable_baselines3 import PPO

    env = gymnasium.Env()
    env.observation_space = gymnasium.spaces.Box(-9, 9, (20,))
    env.action_space = gymnasium.spaces.Box(-1, 1, (1,))
    options = {"net_arch": {"pi": [width, width], "vf": []}, "ortho_init": False}
    algorithm = PPO("MlpPolicy", env, policy_kwargs=options, seed=0)
    return algorithm, {}, algorithm.predict(POINTS, deterministic=True)[0]


def build_sb3_zip(width, directory):
    algorithm, _, expected = build_sb3_object(width, directory)
    algorithm.save(path := directory / f"{width}.zip")
    return path, {}, expected


def build_keras_h5(width, directory):
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    hidden = [keras.layers.Dense(width, "tanh") for _ in range(2)]
    network = keras.Sequential([keras.Input((20,)), *hidden, keras.layers.Dense(1)])
    network.save(path := directory / f"{width}.h5")
    return path, {}, network(POINTS)


def build_tflite(width, directory):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter

    graph, buffers = schema.SubGraphT([], [0], [], []), [schema.BufferT()]

    def add_tensor(shape, values=None):
        if values is not None:
            buffers.append(schema.BufferT(np.frombuffer(values.tobytes(), np.uint8)))
        index = 0 if values is None else len(buffers) - 1
        graph.tensors.append(schema.TensorT(shape, 0, index, f"t{len(graph.tensors)}"))
        return len(graph.tensors) - 1

    def add_operator(code, inputs, shape):
        graph.operators.append(schema.OperatorT(code, inputs, [add_tensor(shape)]))
        return len(graph.tensors) - 1

    x = add_tensor([1, 20])
    for w, b in make_weights(width):
        x = add_operator(0, [x, add_tensor(w.T.shape, w.T), add_tensor(b.shape, b)], [1, b.size])
        x = add_operator(1, [x], [1, b.size]) if b.size > 1 else x
    graph.outputs = [x]
    numbers = (schema.BuiltinOperator.FULLY_CONNECTED, schema.BuiltinOperator.TANH)
    codes = [schema.OperatorCodeT(number, None, 1, number) for number in numbers]
    builder = flatbuffers.Builder()
    builder.Finish(schema.ModelT(3, codes, [graph], None, buffers).Pack(builder), b"TFL3")
    (path := directory / f"{width}.tflite").write_bytes(builder.Output())

    interpreter, expected = Interpreter(str(path)), []
    interpreter.allocate_tensors()
    for point in POINTS:
        interpreter.set_tensor(0, point[None])
        interpreter.invoke()
        expected.append(interpreter.get_tensor(x)[0])
    return path, {}, expected


def build_torch(width, directory):
    import torch
    from torch import nn

    hidden = [nn.Linear(20, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    network = nn.Sequential(*hidden, nn.Linear(width, 1))
    return network, {}, network(torch.tensor(POINTS)).detach().numpy()


BUILDERS = {name.removeprefix("build_"): f for name, f in globals().items() if "build_" in name}


def read_memory(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def measure_importer(name):
    """Return the seconds, the peak memory over that of the weights, and the relative error."""
    with tempfile.TemporaryDirectory() as directory:
        small, large = (BUILDERS[name](width, Path(directory)) for width in (8, 1000))

        def load(case):
            import polycast as pc

            return pc.load_model(case[0], **case[1])

        start_up, _ = time_once(lambda: load(small))
        ctypes.CDLL(None).malloc_trim(0)  # so that no freed memory is reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = read_memory("VmRSS")
        seconds, model = time_once(lambda: load(large))
        memory = (read_memory("VmHWM") - before) / sum(w.nbytes for w, _ in make_weights(1000))
    error = np.abs(model(POINTS) - np.asarray(large[2])).max() / np.abs(np.asarray(large[2])).max()
    return start_up + seconds, seconds, memory, float(error)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure_importer(sys.argv[2])))
    else:
        outputs = (
            (name, run_process([sys.executable, __file__, "--measure", name])[2])
            for name in sys.argv[1:] or BUILDERS
        )
        header = ["source", "with start-up, s", "load alone, s", "memory / weights", "error"]
        print_table(header, ((name, *json.loads(text.splitlines()[-1])) for name, text in outputs))
