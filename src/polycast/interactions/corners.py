"""Evaluate a game on corners of the cube: all those up to an order, or a list of them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, format_list
from polycast.base.errors import SingularityError, TooLargeError
from polycast.files.access import PathLike
from polycast.graph.model import Model
from polycast.interactions.games import Game
from polycast.parallel.batches import BatchRunner
from polycast.parallel.protocols import Executor
from polycast.polynomial import subsets
from polycast.polynomial.terms import MAX_COEFFICIENTS

BATCH_VALUES = 2**21  # points × inputs in one call of the model
MAX_CORNER_VALUES = 10**11  # points × inputs in all
BATCH_COUNT, MIN_BATCH_POINTS = 128, 4096  # at least this many batches, if each has this many


class Execution(NamedTuple):
    executor: Executor | None = None
    checkpoint: PathLike | None = None


class CornerJob(NamedTuple):
    """The corners with at most `order` features in the order of subsets, or else `masks`."""

    game: Game
    order: int = 0
    masks: NDArray[np.bool_] | None = None

    def build_masks(self, start: int, stop: int) -> NDArray[np.bool_]:
        if self.masks is not None:
            return self.masks[start:stop]
        width = len(self.game.mixtures.varied)
        return subsets.build_corners(np.ones(width), np.zeros(width), self.order, start, stop) > 0


def count_corners(game: Game, order: int) -> int:
    """Count the corners up to `order`, and refuse more than can be stored or evaluated."""
    mixtures = game.mixtures
    (row_count, input_count), width = mixtures.at.shape, len(mixtures.varied)
    max_count = min(
        MAX_COEFFICIENTS // (row_count * len(game.outputs)),
        MAX_CORNER_VALUES // (row_count * len(mixtures.background) * input_count),
    )
    for size in range(order + 1):
        if (count := subsets.count_subsets(width, size)) > max_count:
            raise TooLargeError(
                f"Order {order} of {width:,} features needs more corners than the limit of "
                f"{max_count:,} for {row_count:,} row(s) and a background of "
                f"{len(mixtures.background):,}. Sample the model with budget= (--budget), ask for "
                f"the low orders with max_order={max(size - 1, 0)} or less (--max-order), or vary "
                "fewer features with wrt (--wrt)."
            )
    return count


def evaluate_corners(job: CornerJob, count: int, execution: Execution) -> Floats:
    """Compute the (explained rows, `count` corners, selected outputs) means over the background."""
    game, mixtures = job.game, job.game.mixtures
    (row_count, input_count), background_count = mixtures.at.shape, len(mixtures.background)
    min_points = 1 if getattr(game.function, "pointwise", False) else MIN_BATCH_POINTS
    points = max(min_points, row_count * count * background_count // BATCH_COUNT)
    step = max(
        1, min(points, BATCH_VALUES // max(input_count, game.output_count)) // background_count
    )
    row_step = max(1, step // count)
    batches = [
        (row, min(row_count, row + row_step), start, min(count, start + step))
        for row in range(0, row_count, row_step)
        for start in range(0, count, step)
    ]
    values = np.empty((row_count, count, len(game.outputs)))

    def store_batch(index: int, result: tuple[Floats, ...]) -> None:
        first_row, stop_row, start, stop = batches[index]
        values[first_row:stop_row, start:stop] = result[0]

    BatchRunner(*execution, lambda: _describe_job(job)).run_batches(
        evaluate_batch, job, batches, store_batch, activity="Evaluating the model on the corners",
        side_by_side=isinstance(game.function, Model),  # a black box may not be safe on threads
    )  # fmt: skip
    return values


def evaluate_batch(
    job: CornerJob, first_row: int, stop_row: int, start: int, stop: int
) -> tuple[Floats]:
    game, mixtures = job.game, job.game.mixtures
    at, background = mixtures.at[first_row:stop_row], mixtures.background
    is_plain = job.masks is None and mixtures.varied == list(range(at.shape[1]))
    if is_plain and len(at) == len(background) == 1:
        points = subsets.build_corners(at[0], background[0], job.order, start, stop)
    else:
        present = np.zeros((stop - start, 1, at.shape[1]), np.bool_)
        present[:, 0, mixtures.varied] = job.build_masks(start, stop)
        points = np.where(present, at[:, None, None], background).reshape(-1, at.shape[1])
    values = game.function(points)[:, game.outputs]
    values = values.reshape(len(at), stop - start, len(background), -1)
    if not np.isfinite(values).all():
        index = tuple(np.argwhere(~np.isfinite(values))[0])
        (mask,) = job.build_masks(start + index[1], start + index[1] + 1)
        names = format_list([mixtures.feature_names[i] for i in np.flatnonzero(mask)])
        raise SingularityError(
            f"The model gives {values[index]} with {names or 'no feature'} present. Choose at and "
            "baseline so that it is finite on every mixture of the two."
        )
    return (values.mean(axis=2) if len(background) > 1 else values[:, :, 0],)


def _describe_job(job: CornerJob) -> dict[str, Any]:
    """List what a checkpoint must have been made with."""
    game, mixtures = job.game, job.game.mixtures
    model: object = game.function
    if not isinstance(model, Model):  # it may read files or call code that cannot be seen here
        present = np.random.default_rng(0).random((8, mixtures.at.shape[1])) < 0.5
        present &= (present.cumsum(axis=1) <= job.order) | (job.masks is not None)
        with np.errstate(all="ignore"):  # single precision hides the order of a threaded sum
            probes = np.where(present, mixtures.at[0], mixtures.background[0])
            model = model, game.function(probes).astype(np.float32)
    return {
        "task": "multilinear",
        "at or baseline": (mixtures.at, mixtures.background),
        "model": model,
        "order or choice of outputs": (job.order, game.outputs),
        "wrt": mixtures.varied,
        "budget or seed": job.masks,
    }
