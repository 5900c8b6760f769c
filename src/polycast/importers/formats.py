"""Recognise a model file by its content, and name the sound files that are not models here."""

import zipfile
from contextlib import suppress
from pathlib import Path

from polycast.base.errors import ModelError
from polycast.importers.containers import HDF5_MAGIC
from polycast.importers.errors import READ_ERRORS
from polycast.importers.pickles import Record, TorchArchive

_BY_SUFFIX = {
    ".nnet": "nnet",
    ".keras": "keras",
    ".h5": "keras",
    ".tflite": "tflite",
    ".npz": "npz",
}

_LOAD = "model = polycast.load_model(module.eval(), example=example)"
_EXPORT = 'torch.onnx.export(module, (example,), "model.onnx"{})  # for the command line'
_APPLY = "model = polycast.load_model(lambda x: network(weights, x), example=example)"
_PICKLE = (
    "is a pickle, and opening one can run any code, so polycast does not. If you trust the file, "
    "open it in Python"
)
_WEIGHTS = "holds weights alone, and not the model that uses them."
_BUILD_MODULE = f"{_WEIGHTS} Build the PyTorch module, then run"
_WRITE_FUNCTION = f"{_WEIGHTS} Write network(weights, x) with NumPy, then run"

# By kind of file: what it is, then lines of Python, in which {} is the path.
_REMEDIES = {
    "pickle": [_PICKLE, "estimator = joblib.load({})", "model = polycast.load_model(estimator)"],
    "torch": [_PICKLE, "module = torch.load({}, weights_only=False)", _LOAD, _EXPORT.format("")],
    "pt2": [
        _PICKLE,
        "program = torch.export.load({})",
        "model = polycast.load_model(program)",
        'torch.onnx.export(program, f="model.onnx")  # for the command line',
    ],
    "torchscript": [
        "is TorchScript, which holds code, and which only a private function of PyTorch still "
        "opens. If you trust the file, run",
        "module = torch.jit._serialization.load({})",
        f"{_LOAD}  # refuses a module that keeps state",
        _EXPORT.format(", dynamo=False"),
    ],
    "state_dict": [
        f"is a state dict or a checkpoint: it {_BUILD_MODULE}",
        "module.load_state_dict(torch.load({}))  # or the entry that is the state dict",
        _LOAD,
        _EXPORT.format(""),
    ],
    "safetensors": [
        f"is a safetensors file: it {_BUILD_MODULE}",
        "module.load_state_dict(safetensors.torch.load_file({}))",
        _LOAD,
        _EXPORT.format(""),
    ],
    "keras_weights": [
        f"is an HDF5 file without a model's configuration: it {_WEIGHTS} Build the Keras model, "
        "then run",
        "network.load_weights({})",
        "model = polycast.load_model(network)",
    ],
    "mat": [
        "is a MATLAB file of variables. Export a network object from MATLAB with "
        "exportONNXNetwork. For matrices of weights, write network(weights, x), then run",
        "weights = scipy.io.loadmat({})  # for version 7.3, save it again with -v7 first",
        _APPLY,
    ],
    "arrays": [f"is a NumPy file: it {_WRITE_FUNCTION}", "weights = numpy.load({})", _APPLY],
}


def detect_format(path: Path) -> str:
    """Return the importer for a file, or raise an error that says what the file is."""
    if not path.is_file():
        state = "is not a file" if path.exists() else "does not exist"
        raise ModelError(f"The model {path} {state}. Check the path.")
    try:
        with open(path, "rb") as stream:
            header = stream.read(16)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    if not header:
        raise ModelError(f"The model {path} is empty. Export or download it again.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    kind = _detect_zip(path) if header.startswith(b"PK") else _detect_header(header)
    if suffix in (".pt", ".pth", ".ckpt", ".pt2") and kind in (None, "pickle"):
        kind = "pt2" if suffix == ".pt2" else "torch"
    elif suffix in (".pkl", ".pickle", ".joblib", ".sav"):
        kind = kind or "pickle"
    if kind in _REMEDIES:
        raise make_remedy_error(path, kind)
    return kind or _BY_SUFFIX.get(suffix, "onnx")


def _detect_header(header: bytes) -> str | None:
    if header[4:8] == b"TFL3":
        return "tflite"
    if header[4:9] == b"\0\0\0\0{":  # the length of a JSON header, then that header
        return "safetensors"
    # Every binary pickle starts with 0x80, and no ONNX file does.
    magics = {HDF5_MAGIC: "keras", b"MATLAB": "mat", b"\x93NUMPY": "arrays", b"\x80": "pickle"}
    return next((kind for magic, kind in magics.items() if header.startswith(magic)), None)


def _detect_zip(path: Path) -> str | None:
    with suppress(*READ_ERRORS), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        if "policy.pth" in names:
            return "sb3"
        if "config.json" in names:
            return "keras"
        if any(name.endswith("/constants.pkl") for name in names):
            return "torchscript"
        if any(name.endswith("/archive_format") for name in names):
            return "pt2"
        if any(name.endswith("/data.pkl") for name in names):
            content = TorchArchive(str(path)).content
            is_module = isinstance(content, Record) and content.name != "collections.OrderedDict"
            return "torch" if is_module else "state_dict"
        if names and all(name.endswith(".npy") for name in names):
            return "npz" if "header.npy" in names else "arrays"
    return None


def make_remedy_error(path: Path, kind: str) -> ModelError:
    description, *lines = _REMEDIES[kind]
    code = "".join(f"\n    {line.replace('{}', repr(str(path)))}" for line in lines)
    return ModelError(f"{path} {description}:{code}")


def make_unknown_format_error(path: Path) -> ModelError:
    return ModelError(
        f"{path} is not in a format that polycast reads: ONNX, NNet, Keras, TFLite or "
        "Stable-Baselines3. Export the model as ONNX, or give load_model the live model."
    )
