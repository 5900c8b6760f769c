"""The .keras container: a zip of metadata.json, config.json and model.weights.h5."""

import io
import json
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from polycast.base.errors import ModelError, import_extra
from polycast.importers.containers import read_member
from polycast.importers.errors import wrap_model_errors

MAX_CONFIG_BYTES = 64 * 2**20
MAX_WEIGHT_BYTES = 2 * 2**30

EXPORT_REMEDY = (
    "Rebuild it from the layers that the manual lists, or convert it with "
    'model.export("model.onnx", format="onnx").'
)
wrap_keras_errors = partial(
    wrap_model_errors,
    remedy='Check that it runs in Keras 3, and save it again with model.save("model.keras").',
)


def read_archive(path: Path) -> tuple[str, Any, dict[str, Any]]:
    """Return the Keras version, the model's configuration, and each stored array by its path, as
    in layers/dense/vars/0."""
    with zipfile.ZipFile(path) as archive:
        metadata = json.loads(read_member(archive, "metadata.json", MAX_CONFIG_BYTES))
        config = json.loads(read_member(archive, "config.json", MAX_CONFIG_BYTES))
        content = read_member(archive, "model.weights.h5", MAX_WEIGHT_BYTES)
    with open_hdf5(io.BytesIO(content)) as store:
        arrays, _ = read_arrays(store, "layers/", len(content))
    return metadata["keras_version"], config, {f"layers/{k}": v for k, v in arrays.items()}


def open_hdf5(file: Path | io.BytesIO) -> Any:
    return import_extra("h5py", "keras").File(file, "r")


def read_arrays(store: Any, prefix: str, file_size: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the arrays whose paths start with `prefix`, and the attributes of the groups."""
    arrays, groups, free_size = {}, {}, file_size

    def read_item(path: str, item: Any) -> None:
        nonlocal free_size
        # Early versions used backslashes on Windows, and Keras 2.13 another name for the root.
        path = path.replace("\\", "/").replace("_layer_checkpoint_dependencies/", "layers/")
        if not path.startswith(prefix):
            return
        name = path.removeprefix(prefix)
        if not hasattr(item, "dtype"):
            groups[name] = dict(item.attrs)
            return
        # Keras stores plain arrays. HDF5 could also name other files, or expand without bound.
        free_size -= item.nbytes
        if item.external or item.is_virtual or item.chunks or free_size < 0:
            raise ValueError(f"{path!r} is not stored as a plain array")
        if item.dtype.kind in "fiub":
            array = item[...]
        elif item.dtype.kind == "V" and item.dtype.itemsize == 2:  # bfloat16: half of a float32
            array = (item[...].view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            return
        if not np.isfinite(array).all():
            raise ModelError(f"The weights {path!r} are not all finite. Train the model again.")
        arrays[name] = array

    store.visititems(read_item)  # which follows no link to another file
    return arrays, groups
