"""Keras's HDF5 format and Keras 2's configurations, rewritten as Keras 3 would store them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from polycast.base.errors import UnsupportedError
from polycast.importers.formats import make_remedy_error
from polycast.importers.keras.archive import open_hdf5, read_arrays
from polycast.importers.keras.layer import Json, Layer
from polycast.tracing.tensor import Operand

type Version = tuple[int, ...]
type NamedWeights = list[tuple[str, Operand]]

# The release that first had each activation. In an earlier file the name is a user's own function.
_KERAS2_ACTIVATIONS = {
    **dict.fromkeys(["linear", "relu", "elu", "selu", "tanh", "sigmoid", "softmax"], (2, 0)),
    **dict.fromkeys(["softplus", "softsign", "hard_sigmoid", "exponential"], (2, 0)),
    **dict.fromkeys(["gelu", "relu6", "leaky_relu", "log_softmax", "silu"], (2, 4)),
    "swish": (2, 3),
    "mish": (2, 12),
}
# Options that some releases of Keras 2 do not store.
_KERAS2_DEFAULTS: dict[str, dict[str, Json]] = {
    "Flatten": {"data_format": "channels_last"},
    "GRU(Cell)?": {"reset_after": False},
    "ReLU": {"negative_slope": 0.0, "threshold": 0.0},
    "Global.*": {"keepdims": False},
    "Conv.DTranspose": {"dilation_rate": 1},
    "Normalization": {"mean": None, "variance": None},
    "Dot|UnitNormalization": {"norm_floor": 1e-6},  # tf.linalg.l2_normalize's, squared there
}


def parse_version(text: str) -> Version:
    version = tuple(map(int, re.findall(r"\d+", text)[:2]))
    if not (2,) <= version < (4,):
        raise UnsupportedError(
            f"The model was saved by Keras {text!r:.20}, and polycast reads Keras 2 and 3. Load it "
            "in one of those, and save it again."
        )
    return version


def read_hdf5_model(path: Path) -> Layer:
    """Return the model of an .h5 file, with its weights where the .keras format has them."""
    with open_hdf5(path) as store:
        if "model_config" not in store.attrs:
            raise make_remedy_error(path, "keras_weights")
        version = parse_version(_as_text(store.attrs["keras_version"]))
        config = json.loads(_as_text(store.attrs["model_config"]))
        if _as_text(store.attrs.get("backend", "")) == "theano" and '"Conv' in json.dumps(config):
            raise UnsupportedError(
                f"{path} was saved with Theano, whose convolutions flip their kernels. Load it in "
                "Keras 2 with TensorFlow, and save it again."
            )
        stored, groups = read_arrays(store, "model_weights/", path.stat().st_size)
    model = Layer(convert_layer(config, version), {})
    for layer in model.get_children():
        names = map(_as_text, groups.get(layer.name, {}).get("weight_names", ()))
        _place_weights(layer, [(name, stored[f"{layer.name}/{name}"]) for name in names])
    return model


def _as_text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _place_weights(layer: Layer, weights: NamedWeights) -> None:
    """A layer's list holds the trainable weights of all that it wraps, and then the others."""
    children = layer.get_children()
    if layer.kind == "Bidirectional":
        half = len(weights) // 2
        _place_weights(children[0], weights[:half])
        _place_weights(children[1], weights[half:])
    elif len(children) == 1 and layer.kind not in ("Sequential", "Functional"):
        _place_weights(children[0], weights)
    elif children:  # a weight's name includes that of its layer
        remaining = dict(enumerate(weights))
        for child in children:
            names = {part.name for part in child.walk()}
            owned = [i for i, (name, _) in remaining.items() if names & set(name.split("/")[:-1])]
            _place_weights(child, [remaining.pop(i) for i in owned])
        for name, _ in remaining.values():
            raise ValueError(f"the weights {name!r} belong to no layer of {layer.title}")
    else:
        counts: dict[str, int] = defaultdict(int)
        for name, array in weights:
            directory = "cell/" if layer.kind in ("SimpleRNN", "GRU", "LSTM") else ""
            if layer.kind == "MultiHeadAttention":
                directory = name.split("/")[-2].removeprefix("attention_") + "_dense/"
            layer.arrays[f"{layer.path}{directory}vars/{counts[directory]}"] = array
            counts[directory] += 1


def convert_layer(spec: Json, version: Version) -> Json:
    """Return a serialised layer or model in the form of Keras 3's config.json."""
    kind, config = spec["class_name"], _convert_tuples(spec["config"])
    kind = "Functional" if kind == "Model" else kind
    config = {"layers": config} if isinstance(config, list) else config
    is_operation = version >= (3,) and "trainable" not in config and kind not in _PLAIN_LAYERS
    module = spec.get("module") or ("keras.ops" if is_operation else "keras.layers")
    for option in ("layer", "backward_layer", "cell"):
        if config.get(option):
            config[option] = convert_layer(config[option], version)
    for option in config.keys() & {"layers", "cells"}:
        config[option] = [convert_layer(layer, version) for layer in config[option]]
    if version < (3,):
        _convert_keras2_options(kind, config, version)
    return {**spec, "class_name": kind, "module": module, "config": config}


_PLAIN_LAYERS = ("InputLayer", "Sequential", "Functional")


def _convert_tuples(value: Json) -> Json:
    if isinstance(value, dict) and value.get("class_name") == "__tuple__" and "items" in value:
        value = value["items"]
    if isinstance(value, dict):
        return {key: _convert_tuples(item) for key, item in value.items()}
    return list(map(_convert_tuples, value)) if isinstance(value, list) else value


def _convert_keras2_options(kind: str, config: Json, version: Version) -> None:
    for pattern, defaults in _KERAS2_DEFAULTS.items():
        if re.fullmatch(pattern, kind):
            config |= defaults | config
    for option in ("activation", "recurrent_activation"):
        if isinstance(name := config.get(option), str):
            if version < _KERAS2_ACTIVATIONS.get(name, (3,)):
                config[option] = f"{name} (a custom function)"
            elif name == "hard_sigmoid":
                config[option] = "keras2_hard_sigmoid"
    config.pop("input_length", None)
    if isinstance(config.get("dtype"), dict):
        config["dtype"]["class_name"] = "DTypePolicy"
    if "batch_input_shape" in config:
        config["batch_shape" if kind == "InputLayer" else "build_input_shape"] = config.pop(
            "batch_input_shape"
        )
    if kind == "LeakyReLU":
        config["negative_slope"] = config.pop("alpha")
    elif kind == "BatchNormalization":
        (config["axis"],) = np.ravel(config["axis"]).tolist()
    elif kind.startswith(("Depthwise", "Separable")) or kind.endswith("Transpose"):
        config.pop("groups", None)  # stored, but never applied
    elif kind == "MultiHeadAttention":
        config |= dict.fromkeys(["query_shape", "key_shape", "value_shape"])
    elif kind == "Bidirectional" and not config.get("backward_layer"):
        options = config["layer"]["config"]
        reverse = {"go_backwards": not options["go_backwards"], "name": f"{options['name']}_back"}
        config["backward_layer"] = config["layer"] | {"config": options | reverse}
    elif kind == "Sequential" and "build_input_shape" not in config:
        config["build_input_shape"] = config["layers"][0]["config"].get("build_input_shape")
    elif kind == "Functional":
        _convert_keras2_calls(config)


def _convert_keras2_calls(config: Json) -> None:
    """Keras 2 stores a tensor as [layer, call, output], and may count a nested model's calls from
    1. Every stored call is read by something, so the least reference is to the first."""
    layers = {layer["name"]: layer for layer in config["layers"]}
    nodes = [layer["inbound_nodes"] for layer in layers.values()]
    first_call: dict[str, int] = {}
    for name, call, *_ in _find_references([nodes, config["output_layers"]]):
        first_call[name] = min(call, first_call.get(name, call))

    def convert(value: Json) -> Json:
        if _is_reference(value):
            if value[0] == "_CONSTANT_VALUE":
                return value[2]
            history = [value[0], value[1] - first_call[value[0]], value[2]]
            return {"class_name": "__keras_tensor__", "config": {"keras_history": history}}
        if isinstance(value, dict):
            return {key: convert(item) for key, item in value.items()}
        return list(map(convert, value)) if isinstance(value, list) else value

    for layer in layers.values():
        for index, node in enumerate(layer["inbound_nodes"]):
            first = next(_find_references(node))
            argument = convert(node[0] if len(node) == 1 and isinstance(node, list) else node)
            keywords = convert(first[3] or {}) if len(first) > 3 else {}
            layer["inbound_nodes"][index] = {"args": [argument], "kwargs": keywords}
    for reference in _find_references(config["output_layers"]):
        is_nested = layers[reference[0]]["class_name"] == "Functional"  # as Keras 3 counts it
        reference[1] += is_nested - first_call[reference[0]]


def _is_reference(value: Json) -> bool:
    return isinstance(value, list) and len(value) in (3, 4) and isinstance(value[0], str)


def _find_references(value: Json) -> Iterator[Json]:
    if _is_reference(value):
        yield value
        value = value[3:]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_references(item)
