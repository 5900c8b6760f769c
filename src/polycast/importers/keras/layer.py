"""One stored layer or operation: its options, its weights, and the table of rules."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count, takewhile
from typing import Any, NoReturn

import numpy as np

from polycast.base.errors import UnsupportedError
from polycast.importers.keras.archive import EXPORT_REMEDY, wrap_keras_errors
from polycast.tracing.builder import Builder
from polycast.tracing.element_types import ObstacleError, check_float_type
from polycast.tracing.tensor import Tensor, find_builder
from polycast.tracing.verbatim import mark_verbatim

type Json = Any  # what json.loads returns
type Rule = Callable[..., Any]

# Each rule takes the layer, then the arguments of its call. `x + y` is an operation, not a layer.
LAYERS: dict[str, Rule] = {}
OPERATIONS: dict[str, Rule] = {}

# Options that matter only in training, or that the weights' shapes already tell.
_IGNORED_OPTIONS = re.compile(
    r".*_(initializer|regularizer|constraint)|(renorm|lora_).*|name|trainable|seed|rate|noise_shape"
    r"|stddev|(recurrent_)?dropout|momentum|synchronized|unroll|implementation|use_cudnn|use_bias"
    r"|unit_forget_bias|zero_output_for_mask|units|filters|kernel_size|depth_multiplier|num_heads"
    r"|(input|output|key|value)_dim|output_shape|shared_axes|build_input_shape|autocast"
)


def register_rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        LAYERS.update(dict.fromkeys(kinds, function))
        return function

    return register


class Layer:
    """`spec` is the serialised layer, and `path` is where its weights lie among `arrays`."""

    def __init__(self, spec: Json, arrays: dict[str, Any], path: str = "") -> None:
        self.spec, self.arrays, self.path = spec, arrays, path
        self.kind, self.config = str(spec["class_name"]), dict(spec["config"])
        self.name = str(spec.get("name") or self.config.get("name") or self.kind)
        module = str(spec.get("module")).split(".")
        self.is_builtin, self.is_operation = module[0] == "keras", "ops" in module
        self._read = {"dtype"}

    @property
    def image_format(self) -> str | None:
        """Keras's global image_data_format, which only a live model reveals."""
        return self.arrays.get("image_data_format")

    @property
    def title(self) -> str:
        return f"{self.kind} {self.name!r}"

    def __getitem__(self, option: str) -> Any:
        self._read.add(option)
        return decode_value(self.config[option])

    def get(self, option: str, default: Any = None) -> Any:
        return self[option] if option in self.config else default

    def get_weights(self, part: str = "") -> list[Any]:
        """The layer's own arrays in their stored order, or those of its attribute `part`."""
        directory = f"{self.path}{part}/" if part else self.path
        if part and f"{directory}vars/0" not in self.arrays:
            directory = f"{self.path}_{part}/"
        names = takewhile(self.arrays.__contains__, (f"{directory}vars/{i}" for i in count()))
        return [mark_verbatim(self.arrays[name]) for name in names]

    def get_part(self, option: str, attribute: str | None = None) -> Layer:
        """The layer that this one wraps."""
        self._read.add(option)
        return Layer(self.config[option], self.arrays, f"{self.path}{attribute or option}/")

    def get_parts(self, option: str) -> list[Layer]:
        """A list of layers. Their weights are stored by class: dense, dense_1 and so on."""
        self._read.add(option)
        layers, seen = [Layer(spec, self.arrays) for spec in self.config[option]], Counter[str]()
        for layer in layers:
            if not layer.is_operation:
                stem = to_snake_case(layer.kind)
                layer.path = f"{self.path}{option}/{stem}{f'_{seen[stem]}' * bool(seen[stem])}/"
                seen[stem] += 1
        return layers

    def get_children(self) -> list[Layer]:
        """The layers directly inside this one."""
        if self.is_operation or not self.is_builtin:
            return []
        if self.kind == "Bidirectional":
            return [self.get_part("layer", "forward_layer"), self.get_part("backward_layer")]
        single = [self.get_part(option) for option in ("layer", "cell") if option in self.config]
        lists = [self.get_parts(option) for option in ("layers", "cells") if option in self.config]
        return single + [layer for layers in lists for layer in layers]

    def walk(self) -> Iterator[Layer]:
        """This layer, and all that it holds."""
        yield self
        for layer in self.get_children():
            yield from layer.walk()

    @property
    def rule(self) -> Rule | None:
        rules = OPERATIONS if self.is_operation else LAYERS
        return rules.get(self.kind) if self.is_builtin else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = {key: value for key, value in kwargs.items() if flatten_structure(value)}
        if kwargs.pop("training", False):
            raise UnsupportedError(
                f"{self.title} is called with training=True, which can make the output random or "
                "dependent on the batch. Build the model without that argument."
            )
        if masks := [key for key in kwargs if key.endswith("mask") and "causal" not in key]:
            self.reject(", ".join(masks))
        policy = self.config.get("dtype")
        if isinstance(policy, dict) and policy["class_name"] not in _REAL_POLICIES:
            self.reject("quantised weights")
        compute_type = policy["config"]["name"] if isinstance(policy, dict) else policy or "float32"
        builder, function = find_builder(flatten_structure([args, kwargs])), self.rule
        if builder is None or function is None:  # the network has listed those without a rule
            raise ValueError(f"{self.title} has no input")
        with wrap_keras_errors(self.title), builder.use_label(self.title):
            try:
                if not self.is_operation and self.kind not in _UNCAST_LAYERS:
                    self._check_compute_type(builder, compute_type.removeprefix("mixed_"))
                result = function(self, *args, **kwargs)
            except ObstacleError as error:
                self.reject(error.reason)
        self.require_options_read()
        return result

    def _check_compute_type(self, builder: Builder, name: str) -> None:
        """A layer casts its float inputs to the type that it computes in."""
        if "float" not in name:
            self.reject(f"dtype={name!r}, which truncates its input")
        try:
            check_float_type(builder, name)
        except ObstacleError as error:
            raise UnsupportedError(
                f"{self.title} computes in {name}, whose rounding no bound covers. Set "
                'layer.dtype_policy = "float32" on every layer, and load the model again.'
            ) from error

    def require_options_read(self) -> None:
        """An option that is set, and that the rule never looked at, may change the function."""
        for option, value in self.config.items():
            if value and option not in self._read and not _IGNORED_OPTIONS.fullmatch(option):
                self.reject(f"{option}={value!r:.60}")

    def reject(self, description: str) -> NoReturn:
        raise UnsupportedError(f"{self.title} is not supported with {description}. {EXPORT_REMEDY}")


_UNCAST_LAYERS = ("InputLayer", "Embedding", "Sequential", "Functional")
_REAL_POLICIES = ("DTypePolicy", "FloatDTypePolicy")


def cast_tensor(x: Tensor, name: str) -> Tensor:
    if "float" in name:
        check_float_type(x.builder, name)
    return x.astype(float if "float" in name else name)


def to_snake_case(name: str) -> str:
    """As Keras names things: Conv2DTranspose is conv2d_transpose, and PReLU is p_re_lu."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])", "_", name).lower()


def decode_value(value: Any, tensor: Callable[[Any], Any] | None = None) -> Any:
    """A serialised value. `tensor` looks up a Keras tensor from its (layer, call, output)."""
    if isinstance(value, list):
        return [decode_value(item, tensor) for item in value]
    if not isinstance(value, dict):
        return value
    content: Any = value.get("config")
    match value.get("class_name"):
        case None:
            return {key: decode_value(item, tensor) for key, item in value.items()}
        case "__keras_tensor__" if tensor is not None:
            return tensor(content["keras_history"])
        case "__tensor__" | "__numpy__":
            is_real = "float" in content["dtype"]
            return np.array(content["value"], dtype=np.float64 if is_real else content["dtype"])
        case "__tuple__":
            return tuple(decode_value(content, tensor))
        case "__slice__":
            return slice(content["start"], content["stop"], content["step"])
        case "__ellipsis__":
            return ...
    return value


def flatten_structure(value: Any) -> list[Any]:
    """The leaves of nested lists and dictionaries, in Keras's order. None is left out."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flatten_structure(item)]
    return [] if value is None else [value]
