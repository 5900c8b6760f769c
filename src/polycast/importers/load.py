"""Choose the importer for a source. No framework is imported until its model is met."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from polycast.base.arrays import as_floats
from polycast.base.errors import InputError, ModelError
from polycast.graph.model import Model
from polycast.importers.assemble import OutputSelection, assemble_model
from polycast.importers.formats import detect_format
from polycast.importers.inputs import FixedInputs
from polycast.importers.spec import (
    Example,
    InputSpec,
    ModelSpec,
    ObservationStatistics,
    OpenShapeError,
    Trace,
    TraceCall,
)
from polycast.tracing.guards import reject_overrides

# By the package that defines a source's class: the importer, which is a module
# here with a function `read_spec(source, example) -> ModelSpec`.
_IMPORTERS = {
    "stable_baselines3": "sb3", "keras": "keras", "torch": "torch", "sklearn": "sklearn",
    "onnx": "onnx", "jax": "jax", "jaxlib": "jax", "flax": "jax", "equinox": "jax",
}  # fmt: skip


@runtime_checkable
class SupportsToModel(Protocol):
    """A polycast result or machine."""

    def to_model(self) -> Model: ...


class SupportsGetParams(Protocol):
    """A scikit-learn estimator."""

    def get_params(self) -> object: ...


class SupportsSerialize(Protocol):
    """An onnx.ModelProto."""

    def SerializeToString(self) -> bytes: ...


class SupportsModule(Protocol):
    """A torch.export.ExportedProgram."""

    def module(self) -> object: ...


class SupportsPredict(Protocol):
    """A Stable-Baselines3 algorithm."""

    def predict(self, observation: Any, /) -> object: ...


# Functions, torch and JAX modules, Keras models and Model itself are callable.
type ModelSource = (
    str
    | os.PathLike[str]
    | Callable[..., object]
    | SupportsToModel
    | SupportsGetParams
    | SupportsSerialize
    | SupportsModule
    | SupportsPredict
)


def load_model(
    source: ModelSource,
    *,
    example: Example = None,
    outputs: OutputSelection | None = None,
    fixed: FixedInputs | None = None,
    names: Iterable[str] | None = None,
    step: bool = False,
    activation: str | None = None,
    observation_statistics: ObservationStatistics | None = None,
) -> Model:
    """Load a model as a function from flat float64 vectors to flat float64 vectors.

    Every function that takes a model calls this, so call it yourself to pass options or to load
    once. The result is the real-valued function that the stored weights define.

    Parameters
    ----------
    source : ModelSource
        The path of an ONNX, NNet, Keras (.keras or .h5), TFLite, Stable-Baselines3 (.zip) or
        polycast (.npz) file; a NumPy, PyTorch or JAX function or module; a Keras model, a fitted
        scikit-learn estimator or a Stable-Baselines3 algorithm; a polycast result; or a Model.
    example : array_like, tuple or dict, optional
        A sample input, which settles open shapes. For several inputs, a tuple or a dictionary.
    outputs : str, int or list, optional
        The outputs to keep, in order: whole tensors by name, or single entries by name or index.
    fixed : dict, optional
        Inputs to hold constant: whole tensors by name, or single entries by name or index.
    names : list of str, optional
        A name for each input entry: for all of them, or for those that are not fixed.
    step : bool, default False
        Load one step of a recurrent model, [state; x] -> [next state; y].
    activation : str, optional
        For a Stable-Baselines3 file whose activation is custom code: its name in torch.nn.
    observation_statistics : path, VecNormalize, dict or False, optional
        For a Stable-Baselines3 policy trained under VecNormalize: the wrapper, its .pkl file, or a
        dictionary with `mean` and `var`. False loads the policy on normalised observations.

    Returns
    -------
    Model
        The input tensors are flattened in C order and joined, and so are the outputs.

    Raises
    ------
    UnsupportedError
        If the selected outputs need an operation that is not modelled, or if the traced graph
        differs from a live source near the example.
    ModelError
        If the source cannot be read, or leaves a shape open.
    InputError
        If an option does not fit the model.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> def spring(x, stiffness):
    ...     return [x[1], -stiffness * x[0]]
    >>> model = pc.load_model(spring, example=(np.zeros(2), 1.0), fixed={"stiffness": 4.0})
    >>> model([0.5, 1.0])
    array([ 1., -2.])
    """
    options = {"activation": activation, "observation_statistics": observation_statistics}
    reject_overrides(source, "polycast", ["__call__", "predict", "predict_proba"])
    if not isinstance(source, Model):
        if not isinstance(source, SupportsToModel):
            model = assemble_model(
                partial(read_spec, source, **options), example, outputs, fixed, names, step
            )
            model.name = _get_source_name(source)
            return model
        source = source.to_model()
    _reject_policy_options(options)
    step = step and not source.n_states
    if outputs is None and fixed is None and names is None and not step:
        return source
    model = assemble_model(lambda _: _build_model_spec(source), None, outputs, fixed, names, step)
    if (model.inputs[0], model.outputs[0]) == (source.inputs[0], source.outputs[0]):
        model.initial_state = source.initial_state
    model.name, model.input_dtype, model.epsilon = source.name, source.input_dtype, source.epsilon
    return model


def _get_source_name(source: object) -> str:
    if isinstance(source, str | os.PathLike):
        return Path(source).name
    return str(getattr(source, "__name__", type(source).__name__))


def load_model_at(source: ModelSource, *points: Any) -> Model:
    """Load a model for an analysis. If it does not state the size of its input, as a function or
    a PyTorch module may not, a point of that analysis shows it: one for each of its arguments."""
    try:
        return load_model(source)
    except OpenShapeError:
        samples = tuple(map(_as_sample, points))
        is_number = all(sample.ndim == 0 for sample in samples)  # which stands for all the inputs
        if is_number and (not callable(source) or "keras" in _get_defining_packages(source)):
            raise
    try:
        return load_model(source, example=tuple(x if x.ndim else x[None] for x in samples))
    except (InputError, ModelError) as error:
        if type(error) not in (InputError, ModelError):
            raise
        sizes = " and ".join(str(math.prod(sample.shape)) for sample in samples)
        raise type(error)(
            f"{error}\nIt was given a flat input of {sizes} values. If it takes another shape, "
            "load it first, with load_model(model, example=...)."
        ) from error


def _as_sample(points: Any) -> Any:
    """The first of several points. A torch tensor stays one, since it marks a torch function."""
    points = (
        points * 1.0
        if "torch" in _get_defining_packages(points)
        else as_floats(points, "The point")
    )
    return points[0] if points.ndim == 2 and len(points) else points


def read_spec(source: Any, example: Example = None, **options: object) -> ModelSpec:
    """Return the spec of a file, a framework's model or a function. `options` are for policies."""
    is_file = isinstance(source, str | os.PathLike)
    importer = detect_format(Path(source)) if is_file else _select_importer(source, example)
    if importer != "sb3":
        _reject_policy_options(options)
        options = {}
    if importer == "npz":  # the classes of saved results are registered by name, in higher layers
        return _build_model_spec(import_module("polycast").load(source).to_model())
    module = import_module(f"polycast.importers.{importer}")
    spec: ModelSpec = module.read_spec(source, example, **options)
    return spec


def _reject_policy_options(options: Mapping[str, object]) -> None:
    for name in (name for name, value in options.items() if value is not None):
        raise InputError(f"{name} applies only to a Stable-Baselines3 policy. Leave it out.")


def _select_importer(source: object, example: Example) -> str:
    packages = _get_defining_packages(source)
    for package in filter(packages.__contains__, _IMPORTERS):
        return _IMPORTERS[package]
    if isinstance(source, Mapping):
        raise ModelError(
            f"A {type(source).__name__} holds weights alone, and not the model that uses them. "
            "Give the module, after load_state_dict(weights), or a function that applies them."
        )
    if not callable(source):
        raise InputError(
            f"A {type(source).__name__} is not a model. Give a path, a model of PyTorch, JAX, "
            "Keras, scikit-learn or Stable-Baselines3, or a NumPy function with example=."
        )
    samples = example.values() if isinstance(example, dict) else example
    samples = samples if isinstance(example, dict | tuple) else [example]
    return "torch" if any("torch" in _get_defining_packages(x) for x in samples) else "function"


def _get_defining_packages(value: object) -> set[str]:
    """Return the packages that define the value's class and its bases."""
    return {base.__module__.partition(".")[0] for base in type(value).__mro__}


def _build_model_spec(model: Model) -> ModelSpec:
    def forward(call: TraceCall) -> Trace:
        flat = model(np.concatenate([x.ravel() for x in call.inputs]))
        ends = np.cumsum([np.prod(port.shape, dtype=int) for port in model.outputs])
        parts = zip(model.outputs, np.split(flat, ends[:-1]), strict=True)
        return Trace({port.name: part.reshape(port.shape) for port, part in parts})

    return ModelSpec(
        [InputSpec(*port) for port in model.inputs],
        forward,
        input_names=model.input_names,
        output_names=model.output_names,
    )
