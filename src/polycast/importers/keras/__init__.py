"""Keras models, read from the configuration and weights of a .keras or .h5 file.

Reading a file imports neither Keras nor a backend, so no code stored in it can run. A live model
is saved to a temporary file and read the same way.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from polycast.base.errors import ModelError
from polycast.importers.containers import HDF5_MAGIC
from polycast.importers.keras import core, images, operations, recurrent, tensorflow  # noqa: F401
from polycast.importers.keras.archive import EXPORT_REMEDY, read_archive, wrap_keras_errors
from polycast.importers.keras.layer import Layer, flatten_structure
from polycast.importers.keras.legacy import convert_layer, parse_version, read_hdf5_model
from polycast.importers.keras.network import Network, check_call_count, share_weights
from polycast.importers.spec import Example, ModelSpec, Reference, Trace, TraceCall, split_example
from polycast.tracing.element_types import declare_float_type
from polycast.tracing.guards import reject_overrides
from polycast.tracing.tensor import lift_value


def read_spec(source: Any, example: Example) -> ModelSpec:
    is_file = isinstance(source, str | os.PathLike)
    description = str(source) if is_file else "the Keras model"
    with wrap_keras_errors(description):
        model = _read_file(Path(source)) if is_file else _serialize_model(source)
        check_call_count(model)
        share_weights(model)
        network = Network(model)
        input_specs = network.get_input_specs()

    def evaluate(*inputs: Any) -> dict[str, Any]:
        import keras

        outputs = flatten_structure(source(network.pack_inputs(inputs), training=False))
        return dict(zip(network.outputs, map(keras.ops.convert_to_numpy, outputs), strict=True))

    def forward(call: TraceCall) -> Trace:
        declare_float_type(call.builder, "float32")  # a backend may compute float64 layers in it
        for name in network.get_input_types():
            declare_float_type(call.builder, name)
        with wrap_keras_errors(description):
            results = network.run(
                [lift_value(x, call.builder) for x in call.inputs], call.requested
            )
        if is_file:
            return Trace(results)
        samples = split_example(example, [spec.name for spec in input_specs])
        return Trace(results, Reference(evaluate, [samples.get(s.name) for s in input_specs]))

    return ModelSpec(input_specs, forward, list(network.outputs), list(network.inner))


def _read_file(path: Path) -> Layer:
    with open(path, "rb") as stream:
        if stream.read(len(HDF5_MAGIC)) == HDF5_MAGIC or path.suffix.lower() == ".h5":
            return read_hdf5_model(path)
    text, config, arrays = read_archive(path)
    version = parse_version(text)
    return Layer(convert_layer(config, version) if version < (3,) else config, arrays)


def _serialize_model(model: Any) -> Layer:
    if not hasattr(model, "save") or not model.built:
        raise ModelError(
            "Give a Keras model that is built: wrap a layer in keras.Sequential, and start it "
            "with keras.Input(shape)."
        )
    for layer in model._flatten_layers():  # other custom classes are saved as such, and refused
        if type(layer).__module__.startswith("keras.") or hasattr(layer, "_operations_by_depth"):
            reject_overrides(layer, "keras", ["call", "__call__"])
    with tempfile.TemporaryDirectory() as directory:
        try:
            model.save(path := Path(directory, "model.keras"))
        except Exception as error:
            raise ModelError(f"Keras cannot save this model ({error}). {EXPORT_REMEDY}") from error
        layer = _read_file(path)
    layer.arrays["image_data_format"] = sys.modules["keras"].config.image_data_format()
    return layer
