"""A model with the rows to mix: a game whose players are the features."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polycast.base.arrays import Floats, as_count, as_indices, as_names, format_list, require_finite
from polycast.base.errors import InputError, PolycastError, TooLargeError
from polycast.base.names import get_labels, normalize_name
from polycast.graph.model import Model
from polycast.importers import load_model, load_model_at
from polycast.importers.rows import RowCodec
from polycast.interactions import black_box
from polycast.interactions.black_box import METHODS, BlackBox
from polycast.interactions.converters import Cell
from polycast.interactions.default_corners import require_binary_training
from polycast.polynomial.domain import require_near_data

MAX_INPUTS = 1_000_000
SCALES = {"probability": "predict_proba", "margin": "decision_function", "prediction": "predict"}


class Request(NamedTuple):
    """The arguments of `polycast.multilinear` that define the game."""

    at: Any = None
    baseline: Any = None
    wrt: Any = None
    names: Sequence[str] | None = None
    n_inputs: int | None = None
    outputs: Any = None
    scale: str | None = None
    max_order: int | None = None
    budget: int | None = None

    @property
    def has_default_corners(self) -> bool:
        return self.at is None and self.baseline is None


@dataclass(frozen=True)
class Mixtures:
    """The explained rows and the background, as `codec` encodes them."""

    codec: RowCodec
    at: Floats
    background: Floats
    varied: list[int]  # the inputs that are features; the others keep the background's values
    is_batch: bool

    @property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(self.codec.names[i] for i in self.varied)

    def list_cells(self, rows: Floats) -> list[tuple[Cell, ...]]:
        """List the features of these rows for display: numbers, labels, and None if missing."""
        cells = np.where(np.isnan(rows), None, rows)  # type: ignore[call-overload]
        for column, labels in self.codec.labels.items():
            codes = np.nan_to_num(rows[:, column], nan=-1).astype(np.int64)
            cells[:, column] = np.array([*map(str, labels), None], object)[codes]
        return list(map(tuple, cells[:, self.varied].tolist()))


@dataclass(frozen=True)
class Game:
    """`function` maps (n, inputs) encoded rows to (n, `output_count`) values."""

    function: Callable[[Floats], Floats]
    mixtures: Mixtures
    output_count: int
    outputs: list[int]  # the selected ones
    output_names: tuple[str, ...]  # of those
    scale: str = "prediction"
    degree: int = MAX_INPUTS  # no term has more features
    probe_count: int = 0  # the most rows that were evaluated to set up the game


def build_game(source: Any, request: Request) -> Game:
    """Set up anything but a tree ensemble."""
    estimator = getattr(source, "__self__", source)
    if request.has_default_corners:
        require_binary_training(estimator)
    scale, probe_count = "probability" if hasattr(source, "predict_proba") else "prediction", 0
    function: Callable[[Floats], Floats]
    if _is_graph_source(source, request):
        function = model = _load_graph(source, request)
        mixtures = read_mixtures(RowCodec(model.input_names), request)
        _check_graph_rows(source, mixtures)
        output_names = model.output_names
    else:
        predict = _select_method(source, request.scale)
        method, fitted = getattr(predict, "__name__", ""), _get_fitted_names(estimator)
        names = infer_input_names(fitted, getattr(estimator, "n_features_in_", None), request)
        mixtures = read_mixtures(RowCodec(names, fitted), request)
        at, baseline = mixtures.at[0], mixtures.background[0]
        function, probe_count = BlackBox(predict, mixtures.codec), black_box.MAX_PROBE_CALLS
        if method not in METHODS and not mixtures.codec.labels:
            function = black_box.detect_calling_convention(function, at, baseline)
            if function.pointwise and request.budget is None:
                with suppress(PolycastError):  # a NumPy function runs far faster as a graph
                    function = load_model(predict, example=at)
        output_count = function(np.stack([baseline, at])).shape[1]
        output_names = black_box.get_output_names(predict, output_count)
        scale = next((scale for scale, name in SCALES.items() if name == method), "prediction")
    outputs = select_outputs(request.outputs, output_names)
    return Game(
        function, mixtures, len(output_names), outputs, tuple(output_names[j] for j in outputs),
        scale, getattr(source, "interaction_order", MAX_INPUTS), probe_count,
    )  # fmt: skip


def read_mixtures(codec: RowCodec, request: Request) -> Mixtures:
    if request.n_inputs not in (None, len(codec.names)):
        raise InputError(f"The model has {len(codec.names)} inputs. Leave out n_inputs.")
    at, background = codec.encode_tables(
        {
            "at": 1.0 if request.at is None else request.at,
            "baseline": 0.0 if request.baseline is None else request.baseline,
        }
    )
    if codec.labels and (request.at is None or request.baseline is None):
        raise InputError("Text features have no default value. Give both at and baseline.")
    is_table = _get_shapes(request.at)[:1] == [at.shape] or hasattr(request.at, "columns")
    is_batch = len(at) > 1 or (is_table and len(background) > 1)
    return Mixtures(codec, at, background, _select(request.wrt, codec.names, "wrt"), is_batch)


def infer_input_names(
    fitted: Sequence[str] | None, count: int | None, request: Request
) -> tuple[str, ...]:
    """Name the inputs after `names`, else the model's `fitted` columns, else the rows' labels."""
    names = fitted if request.names is None else request.names
    if fitted is not None and names is not None:
        provided, expected = ([*map(normalize_name, map(str, side))] for side in (names, fitted))
        if provided != expected and set(provided) == set(expected):
            raise InputError(f"The model's columns go {format_list(fitted)}. Leave out names.")
    for labels in map(get_labels, (request.at, request.baseline)):
        if names is None and labels and not all(map(str.isdigit, labels)):
            names = labels
    shapes = _get_shapes(names, request.at, request.baseline)
    counts = [count, request.n_inputs, *(s[1] if len(s) == 2 else math.prod(s) for s in shapes)]
    if (count := next((count for count in counts if count is not None), None)) is None:
        raise InputError(
            "The model does not tell how many features it has. Fit it first, or give n_inputs=, "
            "names= or at=."
        )
    if as_count(count, "The number of features", 1) > MAX_INPUTS:
        raise TooLargeError(f"{count:,} features are past the limit of {MAX_INPUTS:,}. Use fewer.")
    return as_names(names, count, "x")


def select_outputs(selection: Any, names: Sequence[str]) -> list[int]:
    """Find the outputs. Of the classes 1, 2 and 3, the number 1 is a label and another's index."""
    if selection is None or isinstance(selection, str):
        return _select(selection, names, "outputs")
    items = list(selection) if np.iterable(selection) else [selection]
    for k, item in enumerate(items):
        if isinstance(item, int | np.integer) and str(item) in names:
            if -len(names) <= item < len(names) and names[int(item)] != str(item):
                raise InputError(
                    f"The output {item} may be the class '{item}' or, by position, the class "
                    f"'{names[int(item)]}'. Give the label as text."
                )
            items[k] = str(item)
    return _select(items, names, "outputs")


def _select(selection: Any, names: Sequence[str], parameter: str) -> list[int]:
    indices = range(len(names)) if selection is None else as_indices(selection, names, parameter)
    if not indices:
        raise InputError(f"{parameter} is empty. Choose at least one.")
    return list(indices)


def _is_graph_source(source: Any, request: Request) -> bool:
    if request.scale is not None:
        return False
    if getattr(source, "encoding_", None) is not None:  # a machine's graph takes encoded columns
        return request.has_default_corners
    if hasattr(request.at, "detach") and not hasattr(source, "predict"):  # a function of tensors
        return True
    packages = {base.__module__.partition(".")[0] for base in type(source).__mro__}
    return (
        isinstance(source, Model | str | os.PathLike)
        or hasattr(source, "to_model")
        or bool(packages & {"torch", "keras", "onnx"})
    )


def _load_graph(source: Any, request: Request) -> Model:
    shapes = _get_shapes(request.at, request.baseline, request.names)  # to settle open shapes
    if hasattr(request.at, "detach"):
        sample = request.at
    else:
        count = (
            ()
            if request.n_inputs is None
            else as_count(request.n_inputs, "n_inputs", 1, MAX_INPUTS)
        )
        sample = np.zeros(shapes[0] if shapes else count)
    return load_model(load_model_at(source, sample), names=request.names)


def _check_graph_rows(source: object, mixtures: Mixtures) -> None:
    if columns := [mixtures.codec.names[i] for i in mixtures.codec.labels]:
        raise InputError(f"The model takes real numbers, but {format_list(columns)} has labels.")
    p = getattr(source, "representation", None)
    for parameter, rows in (("at", mixtures.at), ("baseline", mixtures.background)):
        require_finite(rows, parameter)
        if p is not None and p.data_box is not None:
            try:
                require_near_data(p, rows)
            except InputError as error:
                raise InputError(
                    f"{parameter} is far outside the data of this fit, which lie in {p.data_box}. "
                    "Give at and baseline (--at, --baseline) within them."
                ) from error


def _select_method(source: Any, scale: str | None) -> Callable[[Any], Any]:
    if scale is not None and not hasattr(source, SCALES[scale]):
        raise InputError(
            f"scale={scale!r} needs a tree ensemble or an estimator with {SCALES[scale]}, and a "
            f"{type(source).__name__} is neither. Leave out scale."
        )
    methods = METHODS if scale is None else [SCALES[scale]]
    predict = next((getattr(source, name) for name in methods if hasattr(source, name)), source)
    if not callable(predict):
        raise InputError(
            f"A {type(source).__name__} is not a model. Give what load_model takes, an object "
            "with a predict method, a function, or a table of values."
        )
    return predict  # type: ignore[no-any-return]


def _get_fitted_names(estimator: object) -> list[str] | None:
    names = getattr(estimator, "feature_names_in_", None)
    return None if names is None else list(names)


def _get_shapes(*arguments: Any) -> list[tuple[int, ...]]:
    """Get the shapes of the arguments that are arrays or lists."""
    arrays = (x if hasattr(x, "shape") else np.asarray(x, dtype=object) for x in arguments)
    return [tuple(array.shape) for array in arrays if len(array.shape)]
