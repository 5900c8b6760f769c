"""Keras 2 and TFLite files against the outputs of TensorFlow 2.15, which wrote them."""

import gzip
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import polycast as pc
from polycast.importers import check_source

DIRECTORY = Path(__file__).with_name("tensorflow_files")
FILES = sorted(p.name for p in DIRECTORY.iterdir() if p.suffix in (".h5", ".keras", ".tflite"))


@pytest.mark.parametrize("name", FILES)
def test_load_model_matches_tensorflow(name):
    stem, expected = name.partition(".")[0], np.load(DIRECTORY / "expected.npz")
    model = pc.load_model(DIRECTORY / name)
    tolerance = 3e-3 if name == "image.tflite" else 1e-5  # its weights were rounded to float16
    scale = np.abs(expected[f"{stem}_y"]).max()
    np.testing.assert_allclose(
        model(expected[f"{stem}_x"]), expected[f"{stem}_y"], atol=tolerance * scale
    )
    check_source(model, -np.ones(model.n_inputs), np.ones(model.n_inputs))


@pytest.mark.parametrize("name", [name for name in FILES if name.endswith(".tflite")])
def test_load_model_matches_litert(name):
    litert = pytest.importorskip("ai_edge_litert.interpreter")
    runner = litert.Interpreter(str(DIRECTORY / name)).get_signature_runner()
    model, rng = pc.load_model(DIRECTORY / name), np.random.default_rng(1)
    inputs = {port.name: rng.normal(size=port.shape).astype("f4") for port in model.inputs}
    outputs = runner(**inputs)
    expected = np.concatenate([outputs[port.name] for port in model.outputs], axis=None)
    actual = model(np.concatenate(list(inputs.values()), axis=None))
    np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def test_load_model_reads_gzipped_tflite(tmp_path):
    (path := tmp_path / "m.tflite.gz").write_bytes(
        gzip.compress((DIRECTORY / "dense.tflite").read_bytes())
    )
    assert pc.load_model(path).digest == pc.load_model(DIRECTORY / "dense.tflite").digest


def edit_tflite(path, edit):
    schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
    flatbuffers = pytest.importorskip("flatbuffers")
    model = schema.ModelT.InitFromPackedBuf((DIRECTORY / "dense.tflite").read_bytes(), 0)
    edit(model, schema)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def test_load_model_lists_unsupported_tflite_operators(tmp_path):
    def edit(model, schema):
        codes = schema.BuiltinOperator
        for code in model.operatorCodes:
            replacement = {codes.GELU: codes.FLOOR, codes.ELU: codes.ROUND}.get(code.builtinCode)
            code.builtinCode = replacement or code.builtinCode
            code.deprecatedBuiltinCode = min(code.builtinCode, 127)

    with pytest.raises(pc.UnsupportedError, match="FLOOR, ROUND"):
        pc.load_model(edit_tflite(tmp_path / "m.tflite", edit))


def test_load_model_rejects_quantized_tflite(tmp_path):
    def edit(model, schema):
        graph = model.subgraphs[0]
        weights = graph.tensors[graph.operators[0].inputs[1]]
        weights.type, weights.quantization.scale = schema.TensorType.INT8, [0.1]

    with pytest.raises(pc.UnsupportedError, match="quantised"):
        pc.load_model(edit_tflite(tmp_path / "m.tflite", edit))


@pytest.mark.parametrize("name", ["dense.tflite", "branches.h5"])
def test_load_model_reports_truncated_file(tmp_path, name):
    data = (DIRECTORY / name).read_bytes()
    for length in (9, 100, len(data) // 2):
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(pc.ModelError, match="Cannot read"):
            pc.load_model(tmp_path / name)


def test_load_model_survives_corrupted_tflite(tmp_path):
    data, rng = np.fromfile(DIRECTORY / "branches.tflite", np.uint8), np.random.default_rng(0)
    rejected = 0
    for _ in range(100):
        corrupted = data.copy()
        corrupted[rng.integers(8, len(data), 8)] = rng.integers(256, size=8)
        corrupted.tofile(tmp_path / "m.tflite")
        try:
            pc.load_model(tmp_path / "m.tflite")
        except pc.PolycastError:
            rejected += 1
    assert rejected > 20


def edit_hdf5(path, version, edit=lambda config: config):
    shutil.copy(DIRECTORY / "dense.h5", path)
    with h5py.File(path, "r+") as store:
        store.attrs["keras_version"] = version
        store.attrs["model_config"] = json.dumps(edit(json.loads(store.attrs["model_config"])))
    return path


def test_load_model_rejects_activation_that_keras_version_lacks(tmp_path):
    with pytest.raises(pc.UnsupportedError, match=r"gelu \(a custom function\)"):
        pc.load_model(edit_hdf5(tmp_path / "m.h5", "2.2.4"))
    with pytest.raises(pc.UnsupportedError, match=r"Keras '1\.2\.2'"):
        pc.load_model(edit_hdf5(tmp_path / "m.h5", "1.2.2"))


def test_load_model_reads_sequential_stored_as_list(tmp_path):
    def edit(config):
        return config | {"config": config["config"]["layers"][1:]}

    model = pc.load_model(edit_hdf5(tmp_path / "m.h5", "2.15.0", edit))
    assert model.digest == pc.load_model(DIRECTORY / "dense.h5").digest
