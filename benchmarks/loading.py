"""Loading model files, long sequences and convolutions.

python benchmarks/loading.py [files] [sources] [gru] [mnist] [large] [cases]
"""

import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from timing import SHARED, measure_best_time, print_table, run_process, time_once

import polycast as pc
from polycast.importers import check_source

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

MODELS = SHARED / "models"
TESTS = Path(__file__).resolve().parents[1] / "tests"
OPTIONS = {
    "pose_gru_torch.onnx": "example=numpy.zeros((1, 30, 34))",
    "unity_3dball_swish.onnx": "outputs='deterministic_continuous_actions'",
}
PIXELS = [28 * row + column for row in (13, 14) for column in range(12, 16)]


def measure_files():
    """Each public file in a new process, and then again with everything imported."""

    def measure_row(path):
        call = f"polycast.load_model({str(path)!r}, {OPTIONS.get(path.name, '')})"
        seconds, _, _ = run_process([sys.executable, "-c", f"import numpy, polycast; {call}"])
        warm = measure_best_time(lambda: eval(call, {"polycast": pc, "numpy": np}), budget=0.02)
        return path.name, seconds, 1e3 * warm

    paths = sorted([*MODELS.glob("*.onnx"), *MODELS.glob("*.nnet"), *MODELS.glob("*.keras")])
    print_table(["file", "new process, s", "warm, ms"], map(measure_row, paths))


def measure_sources():
    """The comparison with its source that each proof makes, on a box around zero."""

    def measure_row(name):
        model = pc.load_model(MODELS / name)
        bound, points = np.ones(model.n_inputs), np.zeros((16, model.n_inputs))
        return name, 1e3 * measure_best_time(
            lambda: check_source(model, -bound, bound, points), 0.1
        )

    names = ("acasxu_1_1.onnx", "go1_swish_tf2onnx.onnx", "mnist_cnn_cntk.onnx")
    print_table(["file", "ms"], map(measure_row, names))


def measure_gru():
    """The public two-layer GRU, to order 3 in four features of its first step."""
    import onnxruntime

    path = MODELS / "pose_gru_torch.onnx"
    runtime = onnxruntime.InferenceSession(path)

    def measure_row(steps):
        x = np.random.default_rng(0).normal(size=(1, steps, 34)).astype("f4")
        load, model = time_once(lambda: pc.load_model(path, example=x))

        def expand():
            return pc.taylor(model, x.ravel(), 3, wrt=range(4))

        first, p = time_once(expand)
        assert np.allclose(p.coefficients[0], runtime.run(None, {"input": x})[0], atol=1e-4)
        return (
            steps,
            load,
            first,
            1e3 * measure_best_time(expand, 0.1),
            1e3 * (load + first) / steps,
        )

    measure_row(2)
    header = ["steps", "load, s", "first taylor, s", "warm taylor, ms", "load and first, ms a step"]
    print_table(header, map(measure_row, (100, 300, 1000)))


def measure_mnist():
    """Order 3 in 8 pixels of the public CNN, as it is and with tanh for ReLU."""
    import onnx
    import torch
    from torch.func import jacfwd
    from torch.nn.functional import conv2d, max_pool2d

    def measure_row(activation, directory):
        proto, path = onnx.load(MODELS / "mnist_cnn_cntk.onnx"), Path(directory) / "cnn.onnx"
        for node in proto.graph.node:
            node.op_type = activation if node.op_type == "Relu" else node.op_type
        onnx.save(proto, path)
        w = {
            t.name.removeprefix("Parameter"): torch.tensor(onnx.numpy_helper.to_array(t)).double()
            for t in proto.graph.initializer
        }
        image, f = np.random.default_rng(0).random(784), getattr(torch, activation.lower())

        def network(pixels):
            x = torch.tensor(image).index_put((torch.tensor(PIXELS),), pixels).view(1, 1, 28, 28)
            x = max_pool2d(f(conv2d(x, w["5"], padding=2) + w["6"]), 2)
            x = max_pool2d(f(conv2d(x, w["87"], padding=2) + w["88"]), 3)
            return x.flatten() @ w["193"].view(256, 10) + w["194"][0]

        def run_torch():
            return jacfwd(jacfwd(jacfwd(network)))(torch.tensor(image[PIXELS]))

        def run_polycast():
            return pc.taylor(model, image, 3, wrt=PIXELS)

        model = pc.load_model(path)
        for order, derivative in (
            (1, jacfwd(network)(torch.tensor(image[PIXELS]))),
            (3, run_torch()),
        ):
            assert np.allclose(
                run_polycast().derivative_tensor(order), derivative, rtol=1e-9, atol=1e-11
            )
        code = f"import polycast; polycast.taylor({str(path)!r}, {image.tolist()}, 3, wrt={PIXELS})"
        seconds, megabytes = measure_process(code)
        fast, slow = measure_best_time(run_polycast, 0.2), measure_best_time(run_torch, 0.2)
        return activation, 1e3 * fast, 1e3 * slow, slow / fast, seconds, round(megabytes)

    header = ["activation", "polycast, ms", "torch.func, ms", "ratio", "new process, s", "peak MB"]
    with tempfile.TemporaryDirectory() as directory:
        print_table(header, (measure_row(activation, directory) for activation in ("Relu", "Tanh")))


def measure_process(code):
    """Seconds and peak MB. The child reads its own peak: the system's count includes its parent."""
    peak = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    seconds, _, output = run_process([sys.executable, "-c", f"{code}; {peak}"])
    return seconds, int(output) / 1024


def measure_large():
    """Eight 3 × 3 convolutions of 32 channels, each with a ReLU, on growing images."""
    sys.path.append(str(TESTS))
    from onnx_models import make_model, node

    def measure_row(side, directory):
        nodes, path = [], Path(directory) / "large.onnx"
        for i in range(8):
            nodes.append(node("Conv", [f"x{i}", "w"], [f"c{i}"], pads=[1] * 4))
            nodes.append(node("Relu", [f"c{i}"], [f"x{i + 1}"]))
        weights = {"w": np.random.default_rng(0).normal(size=(32, 32, 3, 3)) / 12}
        proto = make_model(nodes, {"x0": [1, 32, side, side]}, ["x8"], weights)
        path.write_bytes(proto.SerializeToString())
        seconds, megabytes = measure_process(f"import polycast; polycast.load_model({str(path)!r})")
        return f"{side} × {side}", seconds, round(megabytes)

    with tempfile.TemporaryDirectory() as directory:
        rows = (measure_row(side, directory) for side in (16, 32, 64))
        print_table(["image", "new process, s", "peak MB"], rows)


def measure_cases():
    """How the onnx package's node cases end."""
    sys.path.append(str(TESTS))
    from onnx_models import collect_node_cases, run_node_case

    print_table(
        ["outcome", "cases"], Counter(map(run_node_case, collect_node_cases())).most_common()
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("files", "sources", "gru", "mnist", "large", "cases"):
        globals()[f"measure_{name}"]()
