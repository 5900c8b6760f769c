"""Compare a graph with the source that it was traced from.

Tracing refuses what it knows that it cannot model. This comparison is the second line of defence:
it runs near the example when a live source is loaded, and on the box of every proof.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from types import NoneType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Floats, Indices, as_floats, format_list
from polycast.base.errors import ModelError, PolycastError, UnsupportedError
from polycast.graph.digest import compute_digest
from polycast.graph.evaluate import evaluate_graph, evaluate_node
from polycast.graph.model import Model
from polycast.graph.nodes import Elementwise, Graph
from polycast.importers.spec import Reference
from polycast.tracing.tensor import create_input_tensors, finish_graph

# Distances of the trial points from the example, relative to its size. Some may leave the domain.
EXAMPLE_OFFSETS = (0.0, 0.01, -0.01, 0.1, -0.5, 0.5)
POINTS_PER_KIND = 16  # on a box: of corners, of seeded points, and of the caller's points
# Rounding is measured by perturbing every node by NOISE_ULPS, NOISE_SAMPLES times. A mismatch
# exceeds NOISE_MARGIN times the largest change. Each side of a jump that close to a point is met.
NOISE_ULPS, NOISE_SAMPLES, NOISE_MARGIN = 32, 16, 4


class MismatchError(UnsupportedError):
    """A loaded model and its source give different values."""


@dataclass(frozen=True, eq=False)
class Source:
    """A model's source as a function of the model's flat inputs.

    A source can hold anything that a user's code does, so it pickles as None.
    """

    graph: Graph  # as traced
    reference: Reference | None
    template: Sequence[NDArray[np.generic]]  # the input tensors, with the fixed entries filled in
    input_indices: Sequence[Indices | None]  # per tensor: the model input at each entry, or -1
    output_sizes: dict[str, int]  # of the traced output tensors
    output_indices: Indices  # of the model's outputs in those tensors, flattened and joined
    inner_calls: Sequence[tuple[Model, Graph]]  # each inlined model, and the graph of its arguments
    retrace: Callable[[], Graph] | None = None  # for a source that its owner can still change

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return NoneType, ()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def is_live(self) -> bool:
        return self.reference is not None and self.reference.samples is not None

    @np.errstate(all="ignore")
    def evaluate_batch(self, points: Floats) -> Floats:
        """Run the source once, with several points joined along each input's first axis. Outputs
        that it does not expose are NaN."""
        assert self.reference is not None
        arguments = []
        for values, indices in zip(self.template, self.input_indices, strict=True):
            if indices is not None:
                parts = np.where(indices < 0, values, points[:, indices])
                values = parts.reshape(
                    indices.shape if len(points) == 1 else (-1, *indices.shape[1:])
                )
            arguments.append(values)
        outputs, columns = self.reference.evaluate(*arguments), []
        for name, size in self.output_sizes.items():
            y = outputs[name] if name in outputs else np.full(len(points) * size, np.nan)
            if (y := as_floats(y, "The model's output")).size != len(points) * size:
                raise MismatchError(
                    f"The traced output {name!r} has {size} values, but the original has "
                    f"{y.size}. Make its shape independent of the input's type and values."
                )
            columns.append(y.reshape(len(points), size))
        return np.hstack(columns)[:, self.output_indices]

    def evaluate_points(self, points: Floats) -> tuple[Floats, dict[int, Exception]]:
        """Return the source's values, NaN where it raises, and its exceptions by row."""
        values, errors = np.full((len(points), len(self.output_indices)), np.nan), {}
        for row, point in enumerate(points):
            try:
                values[row] = self.evaluate_batch(point[None])
            except MismatchError:
                raise
            except Exception as error:  # such as math.sqrt of a negative number
                errors[row] = error
        return values, errors

    def has_changed(self) -> bool:
        """Whether the source was modified after loading, for instance by further training."""
        try:
            current = self.graph if self.retrace is None else self.retrace()
        except PolycastError:
            return False
        return compute_digest(current) != compute_digest(self.graph)


def check_source(
    model: Model,
    lower: ArrayLike | None,
    upper: ArrayLike | None,
    points: ArrayLike | None = None,
) -> None:
    """Compare a model with its source on a box, and raise if they differ.

    The comparison covers the centre, up to 16 corners, 16 seeded points and the first 16 of
    `points`, and likewise each model that the source calls. Nothing is compared if the model has no
    source, if the source was modified after loading, or at a point where either is not finite.

    Parameters
    ----------
    model : Model
        The model that a proof is about.
    lower, upper : array_like or None
        The box, as (inputs,), or several boxes, as (boxes, inputs). None compares `points` alone.
    points : array_like, optional
        (n, inputs) further points, the most important first.

    Raises
    ------
    MismatchError
        If the values differ by more than the rounding of the source explains.
    """
    if not isinstance(source := model.source, Source):
        return
    parts = [] if lower is None or upper is None else [_sample_boxes(lower, upper, model.n_inputs)]
    if points is not None:
        parts.append(np.reshape(points, (-1, model.n_inputs))[:POINTS_PER_KIND])
    if parts:
        _check_points(model, source, np.concatenate(parts))


def inherit_source(derived: Model, model: Model) -> None:
    """Make `check_source` check `model` whenever it checks `derived`, which has the same inputs."""
    derived.input_dtype, derived.epsilon = model.input_dtype, model.epsilon
    if model.source is not None:
        (x,) = create_input_tensors([(model.n_inputs,)])
        calls = [(model, finish_graph(x.builder, [x]))]
        derived.source = Source(derived.graph, None, [], [], {}, np.empty(0, np.int64), calls)


def _sample_boxes(lower: ArrayLike, upper: ArrayLike, n_inputs: int) -> Floats:
    lowers, uppers = np.reshape(lower, (-1, n_inputs)), np.reshape(upper, (-1, n_inputs))
    rng = np.random.default_rng(0)
    varying = np.flatnonzero((lowers < uppers).any(axis=0))
    if 2 ** len(varying) <= POINTS_PER_KIND:
        corners = np.zeros((2 ** len(varying), n_inputs))
        corners[:, varying] = list(product((0, 1), repeat=len(varying)))
    else:  # in opposite pairs, so that every input takes both of its bounds
        corners = rng.integers(2, size=(POINTS_PER_KIND // 2, n_inputs)).astype(np.float64)
        corners[0] = 0
        corners = np.concatenate([corners, 1 - corners])
    # A Latin hypercube leaves no gap wider than 2/16 of the range along any input.
    strata = rng.random((POINTS_PER_KIND, n_inputs)).argsort(axis=0)
    interior = (strata + rng.random(strata.shape)) / POINTS_PER_KIND
    fractions = np.concatenate([corners, np.full((1, n_inputs), 0.5), interior])
    boxes = np.resize(rng.permutation(len(lowers)), len(fractions))
    with np.errstate(invalid="ignore"):
        return np.asarray(lowers[boxes] * (1 - fractions) + uppers[boxes] * fractions)


@np.errstate(all="ignore")
def _check_points(model: Model, source: Source, points: Floats) -> None:
    points = points.astype(model.input_dtype).astype(np.float64)  # both sides see the same numbers
    if not len(points := points[np.isfinite(points).all(axis=1)]):
        return
    actual = evaluate_graph(model.graph, points)
    if source.reference is not None and not _agrees_as_batch(source, points, actual, model.epsilon):
        expected, _ = source.evaluate_points(points)
        expected[~np.isfinite(actual)] = np.nan  # a proof reports that as a singularity
        mismatch = _find_mismatch(model.graph, points, actual, expected, model.epsilon)
        if mismatch is not None and not source.has_changed():
            row, column = mismatch
            raise MismatchError(
                f"The loaded model gives {actual[mismatch]:.9g} for {model.output_names[column]} "
                f"at ({format_list([f'{x:.9g}' for x in points[row]])}), but its source gives "
                f"{expected[mismatch]:.9g}, so a proof would not be about the source. {_CAUSES}"
            )
    for inner, arguments in source.inner_calls:
        if isinstance(inner.source, Source):
            rows = evaluate_graph(arguments, points).reshape(-1, inner.n_inputs)
            selected = np.random.default_rng(0).permutation(len(rows))[: len(points)]
            _check_points(inner, inner.source, rows[selected])


def _agrees_as_batch(source: Source, points: Floats, actual: Floats, epsilon: float) -> bool:
    """Most files take a batch whatever they declare, and one run is then enough. If that run fails
    or differs, the first axis may be no batch axis, so nothing follows."""
    if not source.is_live:
        with suppress(Exception):
            error = np.abs(source.evaluate_batch(points) - actual)
            return bool((error <= np.sqrt(epsilon) * _get_output_scale(actual)).all())
    return False


_CAUSES = (
    "The source may depend on hidden state, on the type of its input, or on an option that "
    "polycast does not model. Rewrite that part as arithmetic on the input."
)


@np.errstate(all="ignore")
def check_near_example(source: Source, example: Floats, epsilon: float) -> None:
    """Raise unless the source is deterministic and equals the graph at and near `example`."""
    directions = np.random.default_rng(0).uniform(-1, 1, (len(EXAMPLE_OFFSETS), len(example)))
    directions[1:3] = np.abs(directions[1:3])  # every entry up, then every entry down
    offsets = np.array(EXAMPLE_OFFSETS)[:, None] * directions
    points = example + offsets * np.where(example == 0, 1.0, example)
    actual, (expected, errors) = (
        evaluate_graph(source.graph, points),
        source.evaluate_points(points),
    )
    if len(errors) == len(points):
        raise ModelError(
            f"The model fails at and near its example ({type(errors[0]).__name__}: {errors[0]}). "
            "Give an example that it runs on."
        ) from errors[0]
    last = max(set(range(len(points))) - set(errors))
    drift = np.abs(source.evaluate_batch(points[[last]]) - expected[last])
    if (drift > 64 * epsilon * _get_output_scale(expected)).any():
        raise UnsupportedError(
            "The model gives different values when it is called twice on one input: it is "
            "random, or it keeps state. Make the random numbers or the state an input."
        )
    expected[0, ~np.isfinite(actual[0])] = np.nan  # the example may be singular, as atan2(0, 0) is
    if (mismatch := _find_mismatch(source.graph, points, actual, expected, epsilon)) is not None:
        raise MismatchError(
            f"The traced model gives {actual[mismatch]:.9g} for output {mismatch[1]} near the "
            f"example, but the original gives {expected[mismatch]:.9g}. {_CAUSES}"
        )


def _get_output_scale(values: Floats) -> Floats:
    return np.asarray(np.where(np.isfinite(values), np.abs(values), 0.0).max(axis=0))


def _find_mismatch(
    graph: Graph, points: Floats, actual: Floats, expected: Floats, epsilon: float
) -> tuple[int, int] | None:
    """Return the first (row, output) where `expected` is finite and rounding does not explain the
    difference. The tolerance is √epsilon of the output's scale, plus the measured noise."""
    underflow = np.finfo(np.float32 if epsilon > 2**-52 else np.float64).smallest_normal
    excess = np.abs(actual - expected) - np.sqrt(epsilon) * _get_output_scale(expected) - underflow
    is_suspect = np.isfinite(expected) & ~(excess <= 0)
    for row in np.flatnonzero(is_suspect.any(axis=1)):
        noisy = _evaluate_with_noise(graph, points[row], NOISE_ULPS * epsilon)
        noise = np.fmax.reduce(np.abs(noisy - actual[row]), axis=0)
        for column in np.flatnonzero(is_suspect[row] & ~(excess[row] <= NOISE_MARGIN * noise)):
            return int(row), int(column)
    return None


def _evaluate_with_noise(graph: Graph, point: Floats, amplitude: float) -> Floats:
    """Return (NOISE_SAMPLES, outputs) values with a random relative error in every node. Runtimes
    approximate smooth functions to an absolute accuracy, so those get an absolute error too."""
    rng = np.random.default_rng(0)
    values = {0: point * (1 + amplitude * rng.normal(size=(NOISE_SAMPLES, len(point))))}
    for index, node in enumerate(graph.nodes[1:], start=1):
        value = evaluate_node(node, values, NOISE_SAMPLES)
        is_smooth = isinstance(node, Elementwise) and node.function.piecewise_degree is None
        scale = np.nan_to_num(np.abs(value), posinf=0.0) + is_smooth
        values[index] = value + amplitude * scale * rng.normal(size=value.shape)
        for source in graph.last_uses[index]:
            del values[source]
    return values[len(graph.nodes) - 1]
