"""Files that earlier versions saved still open, and damaged ones give a result or our error."""

import copy
import json
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from command import try_command
from saved_files.make import values_of
from saved_files.version2.make import compute_values

import polycast as pc
from polycast.api.load import _READERS
from polycast.files.archive import read_archive, write_archive
from polycast.machines.training import FORMS

DIRECTORY = Path(__file__).parents[1] / "saved_files"
STORED = json.loads((DIRECTORY / "values.json").read_text())
DIRECTORY_2 = DIRECTORY / "version2"
STORED_2 = json.loads((DIRECTORY_2 / "values.json").read_text())
ODD_ENTRIES = [None, True, -1, 0, 3, 10**400, float("nan"), "", "x", [], [[]], [1], ["a"] * 2, {}]


def fields_of(path):
    with read_archive(path) as fields:
        return fields


@pytest.mark.parametrize("name", STORED)
def test_load_opens_version_1_file(name, tmp_path):
    result = pc.load(DIRECTORY / f"{name}.npz")
    np.testing.assert_allclose(
        values_of(result, STORED[name]["inputs"]), STORED[name]["values"], 1e-12, 1e-14
    )
    result.save(tmp_path / "again.npz")
    old, new = fields_of(DIRECTORY / f"{name}.npz"), fields_of(tmp_path / "again.npz")
    for key in old.keys() - {"version"}:
        np.testing.assert_equal(new[key], old[key], key)


@pytest.mark.parametrize("name", STORED_2)
def test_load_opens_version_2_file(name, tmp_path):
    path, stored = DIRECTORY_2 / f"{name}.npz", STORED_2[name]
    result = pc.load(path)
    values = compute_values(result, stored["inputs"])
    np.testing.assert_allclose(values, stored["values"], 1e-12, 1e-14)
    result.save(tmp_path / "again.npz")
    old, new = fields_of(path), fields_of(tmp_path / "again.npz")
    for key in old.keys() - {"version"}:
        np.testing.assert_equal(new[key], old[key], key)


@pytest.mark.parametrize("stage", ["rotation", "union", "blend", "clip"])
def test_load_keeps_stage(stage):
    assert stage in pc.load(DIRECTORY_2 / f"piecewise-{stage}.npz").stages


def test_saved_files_cover_all_kinds():
    headers = [fields_of(path) for path in DIRECTORY.rglob("*.npz")]
    assert {header["kind"] for header in headers} == set(_READERS)
    assert {header["form"] for header in headers if "form" in header} == set(FORMS)


def damaged(value, rng):
    """A field with another shape, type or entry."""
    if isinstance(value, np.ndarray):
        axis, spoiled = rng.integers(value.ndim), value.copy()
        numbers = [-1, 0, 1, 2, 2**40] + [np.nan, np.inf, 1e308] * (value.dtype.kind == "f")
        spoiled.flat[rng.integers(value.size)] = numbers[rng.integers(len(numbers))]
        choices = [
            spoiled, spoiled, np.delete(value, 0, axis), np.repeat(value, 2, axis), value.T,
            value.take([], axis), value.take([0], axis), value.ravel(), value[None],
            np.array(value.flat[0]), value.astype(str), value.astype(bool), value + 0.5,
            value.astype(value.dtype.newbyteorder()), np.asfortranarray(value), value.tolist(),
        ]  # fmt: skip
    elif isinstance(value, list | dict) and value and rng.random() < 0.7:
        changed, keys = (
            copy.copy(value),
            list(value if isinstance(value, dict) else range(len(value))),
        )
        key = keys[rng.integers(len(keys))]
        changed[key] = damaged(value[key], rng)
        choices = [changed] * 2 + ([value[1:], value * 2] if isinstance(value, list) else [])
    else:
        choices = [*_READERS, *FORMS] if value in [*_READERS, *FORMS] else ODD_ENTRIES
    return choices[rng.integers(len(choices))] if rng.random() < 0.9 else None


def use(path, inputs):
    """Open a file and put it to work. Returns whether it opened."""
    try:
        result = pc.load(path)
    except pc.PolycastError:
        return False
    if result.kind in ("regressor", "classifier"):
        check_machine(result)
        uses = [lambda: result.predict(inputs), lambda: pc.multilinear(result)]
    else:
        check_sizes(result)
        uses = [lambda: result.export("c"), lambda: result.jacobian(inputs)]
    uses += [lambda: values_of(result, inputs), lambda: pc.load_model(result)]
    for call in [
        *uses,
        lambda: try_command("show", path),
        lambda: try_command("show", path, "--json"),
    ]:
        with suppress(pc.PolycastError):
            call()
    return True


def check_sizes(p):
    """What the compiled kernels, which check no index, rely on."""
    from math import comb

    assert (len(p.input_names), len(p.output_names)) == (p.n_inputs, p.n_outputs)
    shape = comb(p.n_inputs + p.order, p.order), p.n_outputs
    if p.kind in ("multilinear", "sampled_multilinear"):
        shape = sum(comb(p.n_inputs, k) for k in range(p.order + 1)), p.n_outputs
    elif p.kind == "piecewise":
        shape = len(p.tree.axes) + 1, comb(len(p.variables) + p.order, p.order), p.n_outputs
        assert p.centers.shape == (p.n_pieces, p.n_inputs) and p.variables.ndim == 1
        assert {*p.variables, *p.tree.axes} <= set(range(p.n_inputs))
        assert (p.tree.children >= -p.n_pieces).all() and (p.tree.children < p.n_pieces - 1).all()
    assert p.coefficients.shape == shape and p.coefficients.dtype == np.float64


def check_machine(machine):
    width = machine.n_features_in_ if machine.encoding_ is None else sum(machine.encoding_.widths)
    assert machine.form_.n_inputs == width


@pytest.mark.parametrize("name", STORED)
def test_load_handles_corrupt_fields(name, tmp_path, count=40, seed=0):
    rng, whole = np.random.default_rng(seed), fields_of(DIRECTORY / f"{name}.npz")
    opened = []
    for _ in range(count):
        fields = dict(whole)
        for key in rng.choice(list(whole), rng.integers(1, 3), replace=False):
            fields[key] = damaged(whole[key], rng)
        write_archive(tmp_path / "m.npz", whole["kind"], fields)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # overflow
            opened.append(use(tmp_path / "m.npz", STORED[name]["inputs"]))
    assert not all(opened)


@pytest.mark.parametrize("name", ["piecewise", "classifier"])
def test_load_detects_corrupt_bytes(name, tmp_path, count=200, seed=0):
    rng, whole = np.random.default_rng(seed), (DIRECTORY / f"{name}.npz").read_bytes()
    for trial in range(count):
        data = bytearray(whole[: rng.integers(len(whole))] if trial % 10 == 0 else whole)
        for place in rng.integers(len(data), size=2) if data else ():
            data[place] = rng.integers(256)
        (tmp_path / "m.npz").write_bytes(data)
        with suppress(pc.PolycastError):
            values = values_of(pc.load(tmp_path / "m.npz"), STORED[name]["inputs"])
            np.testing.assert_allclose(values, STORED[name]["values"], 1e-12, 1e-14)
