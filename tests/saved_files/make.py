"""Save the files of this folder that do not exist yet, with their values in values.json.

A file that exists is never written again: every later version must open it as it is.
Run, after adding a kind or a form: python tests/saved_files/make.py
"""

import json
from pathlib import Path

import numpy as np

import polycast as pc

FOLDER = Path(__file__).parent
CORNERS = [[0.0, 0.0, 0.0], [1.0, 0.0, 1.0], [0.0, 1.0, 1.0], [1.0, 1.0, 1.0]]


def function(x):
    return np.stack([np.tanh(x[0] - 2 * x[1] * x[2]), np.maximum(x[0], 0) * x[2]])


def results():
    """(name, result, inputs at which to record its values)."""
    model = pc.load_model(function, example=np.zeros(3), names=["angle", "rate", "höhe"])
    yield "polynomial", pc.taylor(model, [0, 0.5, 1], 3, wrt=[0, 1]), [[0.1, 0.4], [-1.0, 2.0]]
    box = pc.Box([0, 0, 1], [1, 1, 1])
    yield "piecewise", pc.approximate(model, box, 2, tol=0.03), box.sample(8).tolist()
    yield "multilinear", pc.multilinear(model, at=[1, 2, 3], baseline=-0.5), CORNERS
    X = np.random.default_rng(0).random((40, 3))
    y = model(X)[:, 0]
    for form in ("linear", "polynomial", "fm", "mvm", "perceptron", "network"):
        machine = pc.PolynomialMachineRegressor(form, rank=2, units=2, n_iter=6)
        yield f"regressor-{form}", machine.fit(X, y), CORNERS
    table = {"size": X[:, 0], "colour": np.array(["red", "green", "blue", "red"] * 10)}
    machine = pc.PolynomialMachineClassifier(rank=2, n_iter=6)
    rows = {"size": [0.2, 0.9], "colour": ["blue", "red"]}
    yield "classifier", machine.fit(table, np.where(y > 0, "up", "down")), rows


def values_of(result, inputs):
    return getattr(result, "predict_proba", getattr(result, "predict", result))(inputs)


if __name__ == "__main__":
    path = FOLDER / "values.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    for name, result, inputs in results():
        if name not in stored:
            result.save(FOLDER / f"{name}.npz")
            stored[name] = {"inputs": inputs, "values": values_of(result, inputs).tolist()}
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in stored.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
