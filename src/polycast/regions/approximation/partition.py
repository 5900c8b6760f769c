"""A region divided into pieces, each with a fitted polynomial and what is known of its error.

A proof trusts the invariant kept here: each point of the region whose z is within `overlap` of the
splits of a piece lies in one of that piece's parts, and `bounds` holds on all those parts.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import compute_midpoint, round_down, round_up
from polycast.polynomial.tree import Tree
from polycast.regions.approximation import fitting
from polycast.regions.approximation.designs import count_points
from polycast.regions.approximation.fitting import Anchor, FitJob, Fits
from polycast.regions.approximation.frame import Frame
from polycast.regions.approximation.proving import GoalFunction, Parts, Polynomials, prove_pieces
from polycast.regions.budget import Batching, Deadline, map_batches
from polycast.regions.problem import BATCH_SECONDS, BoundingProblem
from polycast.regions.splitting import choose_axes

BLEND_OVERLAP = 1 / 16  # of the narrowest piece that was split along an axis
MAX_BATCH_PIECES = 64


class Pieces(NamedTuple):
    """The fields of `Fits`, and then the state of each piece's search."""

    coefficients: Floats
    centers: Floats
    errors: Floats  # observed
    is_saturated: NDArray[np.bool_]
    scores: Floats
    targets: Floats  # (pieces, outputs): the sampled error to reach
    witnesses: Floats  # (pieces, WITNESS_COUNT, inputs), the latest first
    limits: Floats  # (pieces, 2, inputs): the thresholds around the piece, or infinities
    slots: Indices  # the index of the piece in tree.children.flat; -1 at the root
    lower: Floats  # around the piece's parts
    upper: Floats
    bounds: Floats  # proved


class Partition:
    """Pieces of order `order` in one frame. A piece that is split keeps its index for child 0."""

    def __init__(
        self,
        frame: Frame,
        problem: BoundingProblem,
        order: int,
        target: Floats,
        anchor: Anchor | None = None,
        blend: bool = False,
    ) -> None:
        self.frame, self.problem, self.order, self.target = frame, problem, order, target
        self.anchor, self.blend, self.tree = anchor, blend, Tree.single_piece()
        self.linear = tuple(
            np.flatnonzero(np.isin(problem.variables, frame.linear_inputs)).tolist()
        )
        self.term_count = fitting.get_dictionary(
            problem.n_variables, order, self.linear
        ).count_terms()
        self.overlap = frame.overlap.copy()
        if blend:
            self.overlap = np.maximum(self.overlap, 2 * BLEND_OVERLAP * problem.half_widths)
        count, n_inputs = frame.lowers.shape
        self.parts = Parts(frame.lowers, frame.uppers, np.arange(count), np.zeros(count, np.int64))
        witnesses = np.full((1, fitting.WITNESS_COUNT, n_inputs), np.nan)
        limits = np.outer([-np.inf, np.inf], np.ones(n_inputs))[None]
        self.pieces = self._fit(self.parts, target[None], witnesses, limits, np.array([-1]), None)

    def __len__(self) -> int:
        return len(self.pieces.errors)

    def _fit(
        self, parts: Parts, targets: Floats, witnesses: Floats, limits: Floats, slots: Indices,
        deadline: Deadline | None,
    ) -> Pieces:  # fmt: skip
        """Fit the pieces that `parts` numbers from 0; only the first ones if `deadline` expires."""
        counts = np.bincount(parts.pieces)
        offsets = np.arange(counts.max()) % counts[:, None]
        rows = np.argsort(parts.pieces, kind="stable")[
            (counts.cumsum() - counts)[:, None] + offsets
        ]
        lowers, uppers = parts.lower[rows], parts.upper[rows]
        lower, upper = lowers.min(axis=1), uppers.max(axis=1)
        is_inside = (lowers[:, None] <= witnesses[:, :, None]) & (
            witnesses[:, :, None] <= uppers[:, None]
        )
        witnesses = np.where(is_inside.all(axis=3).any(axis=2)[..., None], witnesses, np.nan)

        size, problem = self.term_count, self.problem
        count = count_points(size, int(counts.max()))
        job = FitJob(
            problem.graph,
            problem.variables,
            self.linear,
            self.order,
            count,
            self.anchor,
            problem.has_kinks,
        )
        seconds = 2e-4 + count * (problem.point_seconds + 1e-10 * size * (size + 100))
        batch = int(np.clip(BATCH_SECONDS / seconds, 1, MAX_BATCH_PIECES))
        arguments = lowers, uppers, counts, targets, witnesses
        batching = Batching(batch, batch * seconds)
        fits = Fits(
            *map_batches(problem.workers, fitting.fit_pieces, job, arguments, batching, deadline)
        )
        state = targets, witnesses, limits, slots, lower, upper, np.full(targets.shape, np.inf)
        return Pieces._make([*fits, *(field[: len(fits.errors)].copy() for field in state)])

    def _store(self, indices: Indices, pieces: Pieces) -> None:
        """Write `pieces` at `indices`, which may continue past the last piece."""
        count, fields = max(len(self), int(indices.max(initial=0)) + 1), []
        for old, new in zip(self.pieces, pieces, strict=True):
            field = np.concatenate([old, np.empty((count - len(old), *old.shape[1:]), old.dtype)])
            field[indices] = new
            fields.append(field)
        self.pieces = Pieces._make(fields)

    def _get_parts(self, indices: Indices) -> Parts:
        """Return the parts of these pieces, with piece indices[k] renumbered as k."""
        numbers = np.full(len(self), -1)
        numbers[indices] = np.arange(len(indices))
        parts = self.parts._replace(pieces=numbers[self.parts.pieces])
        return parts.select(parts.pieces >= 0)

    def refit(self, indices: Indices, targets: Floats) -> None:
        """Fit these pieces again, with their witnesses among the samples."""
        old = self.pieces
        state = old.witnesses[indices], old.limits[indices], old.slots[indices]
        self._store(indices, self._fit(self._get_parts(indices), targets, *state, None))

    def choose_splits(self, indices: Indices) -> tuple[Indices, Floats]:
        """Return an axis for each of these pieces, or -1 if it is too narrow, and a threshold."""
        pieces, rows = self.pieces, np.arange(len(indices))
        lower = np.maximum(pieces.lower[indices], pieces.limits[indices, 0])
        upper = np.minimum(pieces.upper[indices], pieces.limits[indices, 1])
        half_widths = np.zeros(lower.shape[1])
        half_widths[self.problem.variables] = self.problem.half_widths[self.problem.variables]
        wide = np.where(upper - lower > 2 * self.frame.overlap, upper, lower)
        axes = choose_axes(lower, wide, np.nan_to_num(pieces.scores[indices]), half_widths)
        low, high = lower[rows, axes], upper[rows, axes]
        thresholds = compute_midpoint(low, high)
        if self.anchor is not None:  # keep the seams away from the equilibrium
            point, quarter = self.anchor.point, high / 4 - low / 4
            at = point[axes]
            holds_anchor = ((lower <= point) & (point <= upper)).all(axis=1)
            moved = at + np.where(high - at > at - low, quarter, -quarter)
            is_near = holds_anchor & (np.abs(thresholds - at) < quarter / 2)
            thresholds = np.where(is_near & (low < moved) & (moved < high), moved, thresholds)
        if self.blend:
            np.minimum.at(self.overlap, axes[axes >= 0], BLEND_OVERLAP * (high - low)[axes >= 0])
            self.overlap = np.maximum(self.overlap, self.frame.overlap)
        return axes, thresholds

    def split(
        self, indices: Indices, axes: Indices, thresholds: Floats, deadline: Deadline
    ) -> None:
        """Split and refit these pieces, or as many of them as there is time for."""
        old, rows = self.pieces, np.arange(len(indices))
        limits = np.repeat(old.limits[indices], 2, axis=0)
        limits[2 * rows, 1, axes] = limits[2 * rows + 1, 0, axes] = thresholds
        parts = self._restrict_parts(self._get_parts(indices), limits)
        # A child without a point of the region is left out, and its sibling replaces the piece.
        is_filled = np.bincount(parts.pieces, minlength=len(limits)).reshape(-1, 2) > 0
        is_empty = ~is_filled.any(axis=1)
        old.errors[indices[is_empty]] = old.bounds[indices[is_empty]] = 0.0
        if not (children := np.flatnonzero(is_filled)).size:
            return
        parts = parts._replace(pieces=np.searchsorted(children, parts.pieces))
        parents, targets = indices[children // 2], np.tile(self.target, (len(children), 1))
        state = old.witnesses[parents], limits[children], old.slots[parents]
        pieces = self._fit(parts, targets, *state, deadline)

        finished = np.append(children // 2, len(indices))[len(pieces.errors)]
        children = children[children < 2 * finished]
        pieces = Pieces._make(field[: len(children)] for field in pieces)
        is_pair = is_filled[:finished].all(axis=1)
        pairs, in_pair = np.flatnonzero(is_pair), is_pair[children // 2]
        numbers = len(self.tree.axes) + np.arange(len(pairs))
        new_indices = np.stack([indices[pairs], len(self) + np.arange(len(pairs))], axis=1)
        added = axes[pairs], thresholds[pairs], -1 - new_indices
        self.tree = Tree._make(map(np.concatenate, zip(self.tree, added, strict=True)))
        slots = old.slots[indices[pairs]]
        self.tree.children.flat[slots[slots >= 0]] = numbers[slots >= 0]
        destinations = parents[: len(children)].copy()
        destinations[in_pair] = new_indices.ravel()
        pieces.slots[in_pair] = (2 * numbers[:, None] + [0, 1]).ravel()
        parts = parts.select(parts.pieces < len(children))
        others = self.parts.select(~np.isin(self.parts.pieces, destinations))
        parts = parts._replace(pieces=destinations[parts.pieces])
        self.parts = Parts._make(map(np.concatenate, zip(others, parts, strict=True)))
        self._store(destinations, pieces)

    def _restrict_parts(self, parts: Parts, limits: Floats) -> Parts:
        """Return the parts of children 2k and 2k + 1 of each piece k, without the empty ones."""
        lower, upper, boxes, pieces = parts.select(np.repeat(np.arange(len(parts.pieces)), 2))
        pieces = 2 * pieces + np.arange(len(pieces)) % 2
        low, high = limits[pieces, 0], limits[pieces, 1]
        has_overlap = self.overlap > 0
        # Without an overlap, a point on a threshold belongs to child 1 alone.
        is_past = ((lower >= high) & ~has_overlap).any(axis=1)
        lower = np.maximum(lower, np.where(has_overlap, round_down(low - self.overlap), low))
        upper = np.minimum(upper, np.where(has_overlap, round_up(high + self.overlap), high))
        return Parts(lower, upper, boxes, pieces).select(~is_past).contract(self.frame)

    def prove(self, indices: Indices, get_goals: GoalFunction, deadline: Deadline) -> None:
        """Tighten the `bounds` of these pieces, and update their `errors` and `witnesses`."""
        pieces, variables = self.pieces, self.problem.variables
        arrays = pieces.coefficients[indices], pieces.centers[indices][:, variables]
        polynomials = Polynomials(*arrays, self.order, variables, pieces.is_saturated[indices])

        def get_own_goals(errors: Floats) -> Floats:
            pieces.errors[indices] = np.maximum(pieces.errors[indices], errors)
            return np.broadcast_to(get_goals(pieces.errors), pieces.errors.shape)[indices]

        parts = self._get_parts(indices)
        result = prove_pieces(self.frame, self.problem, polynomials, parts, get_own_goals, deadline)
        worst = (result.errors / np.where(self.target > 0, self.target, 1.0)).argmax(axis=1)
        points = result.witnesses[np.arange(len(indices)), worst]
        pieces.witnesses[indices] = np.hstack([points[:, None], pieces.witnesses[indices, :-1]])
        pieces.errors[indices] = np.maximum(pieces.errors[indices], result.errors)
        pieces.bounds[indices] = np.minimum(pieces.bounds[indices], result.bounds)
