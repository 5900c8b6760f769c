import importlib
import pickle
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from executors import RecordingExecutor
from networks import make_dense_model, make_random_layers

import polycast as pc
from polycast.parallel import batches
from polycast.parallel.fingerprint import compute_fingerprint

BOX = pc.Box([-3, -3], [3, 3])
CENTERS = np.random.default_rng(0).normal(size=(64, 2))


def expand_centers(net, **options):
    return pc.taylor(net, CENTERS, 3, **options).coefficients


JOBS = {
    "taylor": expand_centers,
    "multilinear": lambda net, **options: (
        pc.multilinear(make_dense_model(make_random_layers([16, 4, 1])), **options).coefficients
    ),
    "approximate": lambda net, **options: (
        pc.approximate(net, BOX, tol=1e-3, **options).error_bounds
    ),
    "bounds": lambda net, **options: pc.bounds(net, BOX, 1e-9, **options).upper,
    "certify": lambda net, **options: pc.certify(
        net, pc.approximate(net, BOX, 3, 0.01), BOX, 1e-4, **options
    ),
}


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_checkpoint_repeats_only_tasks_in_flight(job, net, threads, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "TASK_SECONDS", 0)  # one batch to a task
    path, whole = tmp_path / "work", RecordingExecutor(threads)
    expected = job(net, executor=whole)
    first, second, third = (
        RecordingExecutor(threads, limit=14),
        RecordingExecutor(threads),
        RecordingExecutor(threads),
    )
    with pytest.raises(KeyboardInterrupt):
        job(net, executor=first, checkpoint=path)
    np.testing.assert_array_equal(job(net, executor=second, checkpoint=path), expected)
    assert second.n_batches < whole.n_batches
    assert first.n_batches + second.n_batches <= whole.n_batches + 6  # two a worker are in flight
    np.testing.assert_array_equal(job(net, executor=third, checkpoint=path), expected)
    assert third.n_batches == 0

    alone, fourth = tmp_path / "alone", RecordingExecutor(threads)
    np.testing.assert_array_equal(job(net, checkpoint=alone), expected)
    np.testing.assert_array_equal(job(net, executor=fourth, checkpoint=alone), expected)
    assert fourth.n_batches == 0


def test_checkpoint_resumes_with_higher_limits(net, threads, tmp_path):
    path, whole, rest = tmp_path / "work", RecordingExecutor(threads), RecordingExecutor(threads)
    with pytest.raises(pc.BudgetError):
        pc.approximate(net, BOX, 4, 1e-3, max_pieces=20, checkpoint=path)
    actual = pc.approximate(net, BOX, 4, 1e-3, checkpoint=path, executor=rest)
    expected = pc.approximate(net, BOX, 4, 1e-3, executor=whole)
    np.testing.assert_array_equal(actual.coefficients, expected.coefficients)
    assert rest.n_batches < whole.n_batches


def test_checkpoint_rejects_other_job(net, tmp_path):
    path, layers = tmp_path / "work", make_random_layers([2, 16, 16, 2])
    pc.bounds(net, BOX, checkpoint=path)
    saved = path.read_bytes()
    layers[1][0][3, 3] = np.nextafter(layers[1][0][3, 3], 9)
    for part, call in {
        "model": lambda: pc.bounds(make_dense_model(layers), BOX, checkpoint=path),
        "box": lambda: pc.bounds(net, pc.Box([-3, -3], [3, 2]), checkpoint=path),
        "rtol": lambda: pc.bounds(net, BOX, 0.5, checkpoint=path),
        "task": lambda: expand_centers(net, checkpoint=path),
    }.items():
        with pytest.raises(pc.InputError, match=f"another {part}"):
            call()
        assert path.read_bytes() == saved
    pc.bounds(
        make_dense_model(make_random_layers([2, 16, 16, 2])), BOX, checkpoint=path
    )  # built again


def test_checkpoint_detects_changed_closure(tmp_path):
    def make_spike(height):
        return lambda Z: height * (Z.sum(axis=1) == 12)

    options = {"n_inputs": 12, "checkpoint": tmp_path / "work"}
    for _ in range(2):
        assert pc.multilinear(make_spike(1.0), **options)[tuple(range(12))] == 1
    with pytest.raises(pc.InputError, match="another model"):
        pc.multilinear(make_spike(2.0), **options)


def test_checkpoint_detects_changed_external_state(tmp_path):
    (weight := tmp_path / "weight").write_text("2")
    options = {"n_inputs": 3, "checkpoint": tmp_path / "work"}

    def model(Z):
        return float(weight.read_text()) * Z.sum(axis=1)

    pc.multilinear(model, **options)
    weight.write_text("3")
    with pytest.raises(pc.InputError, match="another model"):
        pc.multilinear(model, **options)


def test_compute_fingerprint_is_stable_across_processes():
    from sklearn.ensemble import RandomForestClassifier

    X = np.random.default_rng(0).random((30, 3))
    forests = [RandomForestClassifier(3, random_state=s).fit(X, X[:, 0] > 0.5) for s in (0, 0, 1)]
    forests.append(pickle.loads(pickle.dumps(forests[0])))
    same, again, other, copy = (compute_fingerprint(forest.predict_proba) for forest in forests)
    assert same == again == copy != other

    value = "{'a': {'x', 'y', 'z'}, 'f': lambda x: x in {'u', 'v'}}"
    code = f"from polycast.parallel.fingerprint import *; print(compute_fingerprint({value}).hex())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert printed.strip() == compute_fingerprint(eval(value)).hex()


def test_checkpoint_never_returns_corrupt_values(net, tmp_path):
    path, rng = tmp_path / "work", np.random.default_rng(0)
    expected, saved, resumed = expand_centers(net, checkpoint=path), path.read_bytes(), 0
    for trial in range(30):
        data = bytearray(saved[: rng.integers(len(saved))] if trial % 2 else saved)
        for place in rng.integers(len(data), size=trial % 5):
            data[place] = rng.integers(256)
        path.write_bytes(data + bytes(100 * (trial % 3)))
        try:
            np.testing.assert_array_equal(expand_centers(net, checkpoint=path), expected)
            resumed += 1
        except pc.InputError as error:
            assert "checkpoint" in str(error)
    assert resumed > 10


def test_checkpoint_recomputes_corrupt_batch(net, threads, tmp_path):
    path, pool = tmp_path / "work", RecordingExecutor(threads)
    expected = expand_centers(net, checkpoint=path)
    with closing(sqlite3.connect(path)) as database, database:
        key, data = database.execute("SELECT key, arrays FROM batches").fetchone()
        data = data.replace(expected[0].tobytes()[:8], bytes(8))
        database.execute("UPDATE batches SET arrays = ? WHERE key = ?", [data, key])
    np.testing.assert_array_equal(expand_centers(net, checkpoint=path, executor=pool), expected)
    assert pool.n_batches == 1


def test_checkpoint_keeps_work_when_disk_is_full(net, threads, tmp_path, monkeypatch):
    path, connect, pool = tmp_path / "work", sqlite3.connect, RecordingExecutor(threads)

    def connect_with_quota(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 7")
        return connection

    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", connect_with_quota)
        with pytest.raises(pc.InputError, match="disk is full"):
            expand_centers(net, checkpoint=path)
    np.testing.assert_array_equal(
        expand_centers(net, checkpoint=path, executor=pool), expand_centers(net)
    )
    assert 0 < pool.n_batches < 16


@pytest.mark.parametrize(
    "source",
    [
        "class Model:\n def predict(self): return {}\nmodel = Model()",
        "class Base:\n scale = property(lambda _: {})\nclass Model(Base): pass\nmodel = Model()",
        "class Model:\n scale = {}\n def predict(self): pass\nmodel = Model().predict",
        "import functools\nhelper = functools.cache(lambda: {})\nmodel = lambda: helper()",
        "import user_code as other\nhelper = lambda: {}\nmodel = lambda: other.helper()",
        "helper = lambda: {}\ndef model():\n import user_code\n return user_code.helper()",
    ],
)
def test_compute_fingerprint_follows_user_code(source, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    fingerprints = []
    for constant in 1000, 1000, 2000:
        (tmp_path / "user_code.py").write_text(source.format(constant))
        importlib.invalidate_caches()
        model = importlib.import_module("user_code").model
        fingerprints.append(compute_fingerprint(model))
        pickle.dumps(getattr(model, "__self__", None))  # this caches __slotnames__ in the class
        assert compute_fingerprint(model) == fingerprints[-1]
        del sys.modules["user_code"]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_checkpoint_rejects_other_files(net, tmp_path):
    pc.taylor(net, 0, 1).save(path := tmp_path / "result.npz")
    saved = path.read_bytes()
    with pytest.raises(pc.InputError, match="not a polycast checkpoint"):
        expand_centers(net, checkpoint=path)
    assert path.read_bytes() == saved
    for bad, message in [(tmp_path, "plain file"), (True, "name of"), (path / "x", "Cannot use")]:
        with pytest.raises(pc.InputError, match=message):
            expand_centers(net, checkpoint=bad)


def test_checkpoint_is_not_created_by_rejected_call(net, tmp_path):
    with pytest.raises(pc.InputError, match="rounding"):
        pc.approximate(net, BOX, tol=1e-30, checkpoint=tmp_path / "work")
    assert not list(tmp_path.iterdir())
