"""A Sequential or Functional model as a graph of calls to layers."""

from collections import defaultdict
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any, NamedTuple

import numpy as np

from polycast.base.arrays import format_list
from polycast.base.errors import TooLargeError, UnsupportedError
from polycast.importers.keras.archive import EXPORT_REMEDY
from polycast.importers.keras.layer import Layer, decode_value, flatten_structure, register_rule
from polycast.importers.spec import InputSpec

MAX_CALLS = 100_000


class TensorSource(NamedTuple):
    """Where a tensor comes from: which call of which layer, and which of its outputs."""

    layer: str
    call: int
    output: int


class Network:
    def __init__(self, model: Layer) -> None:
        if not model.is_builtin or model.kind not in ("Sequential", "Functional"):
            raise UnsupportedError(
                f"{model.title} is a subclassed model, whose code polycast does not run. "
                f"{EXPORT_REMEDY}"
            )
        self.model = model
        self.layers = {layer.name: layer for layer in model.get_parts("layers")}
        if len(self.layers) != len(model.config["layers"]):
            raise ValueError("two layers have the same name")
        self.calls: dict[tuple[str, int], Any] = {}  # each one's serialised args and kwargs
        self.structure: Any = None  # of the inputs, if they are a dictionary
        if model.kind == "Sequential":
            self._connect_sequential()
        else:
            self._connect_functional()
        self.inner = {
            name: TensorSource(name, 0, 0)
            for name, call in self.calls
            if call == 0 and name not in self.outputs
        }

    def _connect_sequential(self) -> None:
        first = [name for name, layer in self.layers.items() if layer.kind == "InputLayer"]
        self.inputs = first[:1] or ["x"]
        last = TensorSource(self.inputs[0], 0, 0)
        for name in self.layers:
            if name not in first:
                tensor = {"class_name": "__keras_tensor__", "config": {"keras_history": last}}
                self.calls[name, 0], last = (
                    {"args": [tensor], "kwargs": {}},
                    TensorSource(name, 0, 0),
                )
        self.outputs = {last.layer: last}

    def _connect_functional(self) -> None:
        for name, layer in self.layers.items():
            self.calls |= {(name, i): call for i, call in enumerate(layer.spec["inbound_nodes"])}
        inputs, outputs = self.model["input_layers"], self.model["output_layers"]
        self.structure = inputs if isinstance(inputs, dict) else None
        self.inputs = [source.layer for source in self._parse_sources(inputs)]
        sources = self._parse_sources(outputs)
        names = [source.layer for source in sources]
        if isinstance(outputs, dict) and len(outputs) == len(sources):
            names = sorted(outputs)
        self.outputs = {
            name if names.count(name) == 1 else f"{name}.{i}": source
            for i, (name, source) in enumerate(zip(names, sources, strict=True))
        }

    def _parse_sources(self, structure: Any) -> list[TensorSource]:
        flat = flatten_structure(structure)
        triples = zip(flat[::3], flat[1::3], flat[2::3], strict=True)
        return [  # here alone, Keras counts a nested Functional model's calls from 1
            TensorSource(name, max(call - (self.layers[name].kind == "Functional"), 0), output)
            for name, call, output in triples
        ]

    def get_input_types(self) -> list[str]:
        return [self.layers[n]["dtype"] if n in self.layers else "float32" for n in self.inputs]

    def get_input_specs(self) -> list[InputSpec]:
        input_specs = []
        for name, dtype in zip(self.inputs, self.get_input_types(), strict=True):
            layer = self.layers.get(name)
            shape = layer["batch_shape"] if layer else self.model.get("build_input_shape")
            if shape is not None:
                if any(length is not None and length < 0 for length in shape):
                    raise ValueError(f"an input has the shape {shape}")
                # A model built by a call records that batch's size, but works on any.
                shape = (None, *(None if length is None else int(length) for length in shape[1:]))
            input_specs.append(
                InputSpec(name, shape, np.dtype("float32" if dtype == "bfloat16" else dtype))
            )
        return input_specs

    def pack_inputs(self, inputs: Sequence[Any]) -> Any:
        """The inputs as the live model takes them."""
        if self.structure is not None:
            return dict(zip(sorted(self.structure), inputs, strict=True))
        return inputs[0] if len(inputs) == 1 else list(inputs)

    def run(self, inputs: Sequence[Any], requested: Sequence[str]) -> dict[str, Any]:
        """The requested tensors, by name. Layers that they do not need are never looked at."""
        sources = {name: (self.outputs | self.inner)[name] for name in requested}
        values = {(name, 0): [x] for name, x in zip(self.inputs, inputs, strict=True)}
        order = [
            key
            for key in self._sort_needed_calls([s[:2] for s in sources.values()])
            if key not in values
        ]
        _require_rules([self.layers[name] for name, _ in order])

        def get_tensor(source: Any) -> Any:
            return values[source[0], source[1]][source[2]]

        for key in order:
            call = decode_value(self.calls[key], get_tensor)
            values[key] = flatten_structure(self.layers[key[0]](*call["args"], **call["kwargs"]))
        return {name: get_tensor(source) for name, source in sources.items()}

    def _sort_needed_calls(self, pending: list[Any]) -> list[Any]:
        """The calls that `pending` depend on, each after those that it reads."""
        reads: dict[Any, list[Any]] = {}
        while pending:
            if (key := pending.pop()) not in reads:
                sources: list[Any] = []
                decode_value(self.calls.get(key), sources.append)
                reads[key] = [(source[0], source[1]) for source in sources]
                pending += reads[key]
        return list(TopologicalSorter(reads).static_order())


def _require_rules(layers: list[Layer]) -> None:
    missing = dict.fromkeys(
        part.title for layer in layers for part in layer.walk() if part.rule is None
    )
    if missing:
        stored_code = any(title.startswith("Lambda ") for title in missing)
        raise UnsupportedError(
            f"These Keras layers are not supported: {format_list(list(missing), 40)}. "
            + "A Lambda is stored code, which polycast never runs; apply keras.ops directly. "
            * stored_code
            + EXPORT_REMEDY
        )


@register_rule("Sequential", "Functional")
def _run_nested_model(model: Layer, inputs: Any) -> list[Any]:
    network = Network(model)
    return list(network.run(flatten_structure(inputs), list(network.outputs)).values())


def check_call_count(model: Layer) -> int:
    """Models that each call the one inside them twice make a short file endless to run."""
    count = 1 + sum(
        check_call_count(layer) * len(layer.spec.get("inbound_nodes") or [None])
        for layer in model.get_children()
    )
    if count > MAX_CALLS:
        raise TooLargeError(
            f"The model calls its layers more than {MAX_CALLS:,} times. Use a smaller model."
        )
    return count


def share_weights(model: Layer) -> None:
    """A layer that two nested models share is stored once, where Keras met it first."""
    contents: dict[str, list[str]] = defaultdict(list)  # the arrays under each directory
    for key in model.arrays:
        for end in (i + 1 for i, letter in enumerate(key) if letter == "/"):
            contents[key[:end]].append(key)
    storage_paths: dict[str, list[str]] = defaultdict(list)
    for layer in model.walk():
        if layer.path in contents:
            storage_paths[layer.title].append(layer.path)

    def share_layer(layer: Layer, path: str) -> None:
        """`path` is where this layer would be stored, given where those around it are."""
        if path not in contents and layer.title in storage_paths:
            path, *others = storage_paths[layer.title]
            if others:  # a file tells shared layers apart by their names alone
                raise UnsupportedError(
                    f"{layer.title} is shared between nested models, and another layer has its "
                    "name, so their weights cannot be told apart. Give each layer its own name."
                )
            for key in contents[path]:
                model.arrays[layer.path + key.removeprefix(path)] = model.arrays[key]
        for part in layer.get_children():
            share_layer(part, path + part.path.removeprefix(layer.path) if part.path else "")

    share_layer(model, "")
