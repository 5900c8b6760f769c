"""Expanding at many centres in batches, for an executor or a checkpoint."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.expansion.plan import get_expansion_plan
from polycast.expansion.runner import CORE_COUNT
from polycast.files.access import PathLike
from polycast.graph.nodes import Graph
from polycast.parallel.batches import BatchRunner
from polycast.parallel.protocols import Executor

BATCH_CYCLES, BATCH_VALUES = 10**8, 2**20
MIN_BATCHES = 16


class ExpansionRequest(NamedTuple):
    """What every batch shares. Workers sum as the caller's `core_count` does, so round alike."""

    graph: Graph
    order: int
    wrt: tuple[int, ...] | None
    core_count: int = CORE_COUNT


def expand_in_batches(
    request: ExpansionRequest,
    centers: Floats,
    executor: Executor | None,
    checkpoint: PathLike | None,
) -> tuple[Floats, Indices]:
    """Return what `Plan.expand` does."""
    plan, count = get_expansion_plan(*request), len(centers)
    max_step = min(BATCH_CYCLES / plan.strategy.cost.cycles, BATCH_VALUES / np.prod(plan.shape))
    step = max(1, int(min(max_step, count / MIN_BATCHES)))
    batches = [(centers[first : first + step], first) for first in range(0, count, step)]
    coefficients, kinks = np.empty((count, *plan.shape)), {-1: np.zeros((0, 4), np.int64)}

    def store_batch(index: int, result: tuple[NDArray[np.generic], ...]) -> None:
        coefficients[index * step : (index + 1) * step] = result[0]
        kinks[index] = np.asarray(result[1], np.int64)

    job = {
        "task": "taylor",
        "model": request.graph,
        "set of centres": centers,
        "order or wrt": (request.order, request.wrt),
    }
    BatchRunner(executor, checkpoint, job.copy).run_batches(
        expand_batch, request, batches, store_batch, side_by_side=False, activity="Expanding"
    )
    return coefficients, np.concatenate([kinks[index] for index in sorted(kinks)])


def expand_batch(request: ExpansionRequest, centers: Floats, first: int) -> tuple[Floats, Indices]:
    """Expand at the centres numbered from `first`."""
    return get_expansion_plan(*request).expand(centers, first + np.arange(len(centers)))
