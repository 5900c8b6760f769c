"""Over random graphs: what is saved or exported gives the same values, under the same names."""

import json

import numpy as np
import onnxruntime
import pytest
from command import run_command
from networks import make_random_model
from results import ODD_NAMES, sample_result_points

import polycast as pc


@pytest.mark.parametrize("seed", range(6))
def test_save_and_export_round_trip_random_graphs(seed, tmp_path):
    model = make_random_model(seed, steps=3)
    n = model.n_inputs
    model = pc.load_model(model, names=ODD_NAMES[-n:])
    center = np.random.default_rng(seed).normal(size=n)
    box = pc.Box(center - 0.1, center + 0.2)
    try:
        pieces = pc.approximate(model, box, 2, tol=1e-4, max_pieces=6, time_limit=0.2)
    except pc.BudgetError as error:
        pieces = error.result
    for result in (pc.taylor(model, center, 4), pieces, pc.multilinear(model, at=center)):
        X, path = sample_result_points(result, 10), tmp_path / "result.npz"
        result.save(path)
        loaded = pc.load(path)
        np.testing.assert_equal(loaded.to_fields(), result.to_fields())
        assert np.array_equal(loaded(X), result(X))

        script = {}
        exec(loaded.export("python"), script)
        loaded.export("onnx", tmp_path / "result.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "result.onnx")
        for values in (
            script["evaluate"](X),
            session.run(None, {"x": X})[0],
            np.array(loaded.to_casadi()(X.T)).T,
            pc.load_model(path)(X),
        ):
            np.testing.assert_allclose(values, result(X), 1e-11, 1e-11)
        assert tuple(json.loads(loaded.export("json"))["inputs"]) == model.input_names


@pytest.mark.parametrize("as_json", [[], ["--json"]])
def test_commands_escape_special_names(tmp_path, monkeypatch, as_json):
    monkeypatch.chdir(tmp_path)
    a, b = pc.variables(list(ODD_NAMES[:2]))
    pc.stack([a * b, b]).rename(ODD_NAMES[2:], ODD_NAMES[:2]).save("p.npz")
    np.save("points.npy", np.zeros((1, 2)))
    box = "--lower", 0, "--upper", 1
    for line in (
        ("show", "p.npz"),
        ("inspect", "p.npz"),
        ("taylor", "p.npz", "--at", 1, "--order", 1),
        ("approximate", "p.npz", *box, "--order", 2),
        ("bounds", "p.npz", *box),
        ("certify", "p.npz", "p.npz", *box),
        ("interactions", "p.npz"),
        ("eval", "p.npz", "points.npy"),
        ("simulate", "p.npz", "--from", 1, "--steps", 1),
    ):
        outcome = run_command(*line, *as_json)
        assert (outcome.out + outcome.err).replace("\n", "").isprintable() or as_json, line
        assert not as_json or outcome.json
