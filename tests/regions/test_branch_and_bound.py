"""The search's bookkeeping, with a bounder whose answers are known."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from polycast.parallel.batches import BatchRunner
from polycast.regions import branch_and_bound
from polycast.regions.branch_and_bound import BranchAndBound
from polycast.regions.budget import Batching, Deadline
from polycast.regions.cells import CellBounds
from polycast.regions.splitting import bisect_cells, choose_axes


class ConeBounder(NamedTuple):
    """The objectives are -|x - apex|₁, and 0. Each bound is loose by the cell's summed widths."""

    apex: np.ndarray
    batching: Batching = Batching(8, 1e-3)

    def bound_cells(self, cells, goals, tolerances):
        centers, widths = (cells.lower + cells.upper) / 2, cells.upper - cells.lower
        values = -np.abs(centers - self.apex).sum(axis=1, keepdims=True) * [1, 0]
        bounds = values + widths.sum(axis=1, keepdims=True)
        return CellBounds(bounds, widths, centers[:, None], values[:, None])


def run_search(tolerances, runner=None, **options):
    lower = np.array([[0.0, 0.0], [1.0, 0.0]])
    search = BranchAndBound(lower, lower + 1, 2, runner or BatchRunner())
    with np.errstate(all="ignore"):
        bounder = ConeBounder(np.array([0.3, 0.8]))
        search.run(bounder, lambda seen: seen + tolerances, Deadline(None), "Testing", **options)
    return search


def test_run_brackets_the_maximum_of_each_root():
    search = run_search([1e-6, np.inf])
    assert search.is_complete and search.undecided_fraction == 0
    assert (search.observed[:, 0] <= [0, -0.7]).all() and (search.bounds[:, 0] >= [0, -0.7]).all()
    assert (search.bounds - search.observed)[:, 0].max() <= 1e-6
    assert np.allclose(search.witnesses[:, 0], [[0.3, 0.8], [1, 0.8]], atol=1e-5)


def test_run_gives_the_same_result_on_an_executor():
    with ThreadPoolExecutor(2) as pool:
        pooled = run_search([1e-3, np.inf], BatchRunner(pool))
    local = run_search([1e-3, np.inf])
    assert pooled.cell_count == local.cell_count and np.array_equal(pooled.bounds, local.bounds)


def test_run_stops_at_max_cells_with_valid_bounds():
    search = run_search([1e-6, 1e-6], max_cells=20)
    assert not search.is_complete and len(search.open.roots) == 20
    assert search.undecided_fraction == 1 and (search.bounds >= [[0, 0], [-0.7, 0]]).all()


def test_run_defers_cells_to_bound_memory(monkeypatch):
    monkeypatch.setattr(branch_and_bound, "MAX_OPEN_BYTES", 20_000)
    lower, counts = np.zeros((1, 2)), []
    search = BranchAndBound(lower, lower + 1, 2, BatchRunner())

    def count_open_cells():
        counts.append(sum(len(cells.roots) for cells in (search.open, *search._deferred)))

    with np.errstate(all="ignore"):
        goals = lambda seen: [np.inf, 2 / 64]  # noqa: E731
        search.run(ConeBounder(lower[0]), goals, Deadline(None), "", after_round=count_open_cells)
    assert search.is_complete and search.cell_count == 2 * 64**2 - 1 and max(counts) < 500


def test_choose_axes_skips_inputs_that_cannot_be_bisected():
    lower = np.array([[0.0, 1.0, 0.0], [0.0, 1.0, 0.0], [0.0, 1.0, 2.0]])
    upper = np.array([[1.0, np.nextafter(1, 2), 2], [1.0, 1.0, 3.0], [0.0, 1.0, 2.0]])
    scores = np.array([[1.0, 9.0, 0.5], [0.0, 0.0, np.nan], [1.0, 1.0, 1.0]])
    axes = choose_axes(lower, upper, scores, np.ones(3))
    assert axes.tolist() == [0, 2, -1]
    lower, upper, thresholds = bisect_cells(lower[:2], upper[:2], axes[:2])
    assert thresholds.tolist() == [0.5, 1.5] == [upper[0, 0], lower[3, 2]]
