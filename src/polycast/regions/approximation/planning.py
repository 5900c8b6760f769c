"""Choosing the stages and the order, by fitting each candidate until the smallest is evident.

Nothing here is proved, and no choice depends on the clock, unless the time limit expires.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from polycast.base import progress
from polycast.base.arrays import Floats, Indices
from polycast.base.errors import SingularityError, TooLargeError
from polycast.enclosure.term_table import MAX_ORDER
from polycast.graph.evaluate import evaluate_graph
from polycast.polynomial.terms import count_terms, format_count
from polycast.regions.approximation.clipping import FinalClip, find_final_clip
from polycast.regions.approximation.directions import choose_rotation
from polycast.regions.approximation.fitting import MAX_TERMS, Anchor
from polycast.regions.approximation.frame import Frame
from polycast.regions.approximation.partition import Partition
from polycast.regions.approximation.request import Request
from polycast.regions.budget import Deadline
from polycast.regions.problem import BoundingProblem, evaluate_finite

MAX_COEFFICIENTS = 2**24  # in all pieces
RACE_TERMS = 2500  # the candidates are compared once the leader has fitted this many, in all pieces
# A stage adds code and limits the algebra and statistics, so it must save this much.
STAGE_FACTOR, STAGE_BYTES = 1.25, 64
FORECAST_EXPONENT = 1.5  # a piece with e times the target error becomes about e^this pieces
# The highest order, and the most terms, of several pieces. At a kink the error falls only as
# 1 / order, so a higher order saves little and takes longer to fit.
SMOOTH_LIMITS, KINK_LIMITS = (8, 220), (4, 130)
FLOAT32_OVERLAP = 2.0**-20  # of max |z|: covers rounding z, or a side of a box, to float32
INT32_OVERLAP = 2.0**-13  # of an axis: covers rounding z to an integer scale


def plan_partition(
    request: Request, problem: BoundingProblem, target: Floats, deadline: Deadline
) -> Partition:
    """Return the partition that looks smallest at the sampled error `target`, partly refined."""
    plain = build_frame(request)
    candidates = [start_partition(request, plain, problem, target)]
    if _estimate_bytes(candidates[0], 0.0) > 16 * (problem.n_variables + 1) * len(target):
        for frame in _list_staged_frames(request, plain, problem, target):
            with suppress(SingularityError, TooLargeError):  # a frame may reach past the region
                staged = BoundingProblem(frame.graph, frame.hull)
                staged.workers = problem.workers
                candidates.append(start_partition(request, frame, staged, target))
    while len(candidates) > 1:
        leader = min(candidates, key=lambda partition: _estimate_bytes(partition, 0.0))
        if not len(failing := find_failing_pieces(leader)):
            return leader
        is_large = len(leader) * leader.term_count >= RACE_TERMS
        if is_large or len(leader) >= request.max_pieces or deadline.elapsed_fraction > 0.3:
            break
        try:
            shortage = split_worst(leader, failing, request.max_pieces, deadline)
        except SingularityError:
            if leader.frame is plain:
                raise
            shortage = "singular"
        if shortage is not None:
            candidates.remove(leader)
    return min(candidates, key=lambda partition: _estimate_bytes(partition, FORECAST_EXPONENT))


def build_frame(request: Request) -> Frame:
    """Return the frame with no optional stage."""
    frame = Frame.from_region(request.model.graph, request.region)
    if len(frame.lowers) == 1 and not request.convert_inputs:
        return frame
    hull = frame.hull
    overlap = FLOAT32_OVERLAP * np.maximum(np.abs(hull.lower), np.abs(hull.upper))
    if request.precision == "int32":
        overlap = np.maximum(overlap, INT32_OVERLAP * hull.width)
    return replace(frame, overlap=np.minimum(overlap, hull.width / 1024))


def _list_staged_frames(
    request: Request, plain: Frame, problem: BoundingProblem, target: Floats
) -> Iterator[Frame]:
    frame = plain
    if request.clip and (clip := find_final_clip(plain.graph)) and _is_active(request, clip):
        yield (frame := plain.add_clip(clip))
    arguments = frame.graph, request.region, problem.variables, target, request.through
    if request.rotate and (choice := choose_rotation(*arguments)):
        frame = frame.add_rotation(*choice)
        widths = frame.hull.width
        if (frame.overlap <= widths / 256)[problem.variables].all():
            if request.precision == "int32":
                frame = replace(frame, overlap=np.maximum(frame.overlap, INT32_OVERLAP * widths))
            yield frame


def _is_active(request: Request, clip: FinalClip) -> bool:
    values = evaluate_graph(clip.graph, request.region.sample(1024))[:, : len(clip.error)]
    return bool(((values < clip.limits[0]) | (values > clip.limits[1])).any())


def start_partition(
    request: Request, frame: Frame, problem: BoundingProblem, target: Floats
) -> Partition:
    """Fit one piece: at the requested order, or at the lowest that looks enough, or else at a good
    order for several pieces."""
    anchor = None
    if request.through is not None:
        point = request.through if frame.rotation is None else np.zeros(len(request.through))
        anchor = Anchor(point, evaluate_finite(frame.graph, point[None])[0, : len(target)])
        if frame.clip is None:
            anchor = anchor._replace(values=request.model(request.through))

    def fit_order(order: int) -> Partition:
        check_order(problem.n_variables, order)
        return Partition(frame, problem, order, target, anchor, request.blend)

    def find_highest(max_order: int, max_terms: int) -> int:
        strong = problem.n_variables - len(frame.linear_inputs)
        return max(
            order
            for order in range(1, max_order + 1)
            if order == 1
            or (
                count_terms(strong, order) <= max_terms
                and count_terms(problem.n_variables, order) <= MAX_TERMS
            )
        )

    if request.order is not None:
        return fit_order(request.order)
    is_smooth, may_split = bool(problem.curved_element_count), request.max_pieces > 1
    usual, last = (
        find_highest(*(SMOOTH_LIMITS if is_smooth else KINK_LIMITS)),
        find_highest(12 if may_split else 16, 500),
    )
    for order in range(1, last + 1):
        partition = fit_order(order)
        excess = (partition.pieces.errors / target).max()
        if excess <= 1:
            return partition
        if order == usual:
            fallback = partition
        # Past the usual order, go on only while the remaining orders could close the gap.
        if order >= usual and may_split and excess > (6.0 if is_smooth else 1.15) ** (last - order):
            break
    return fallback if may_split else partition


def check_order(n_variables: int, order: int) -> None:
    if order > MAX_ORDER or count_terms(n_variables, order) > MAX_TERMS:
        raise TooLargeError(
            f"Order {order:,} in {n_variables:,} varying inputs is past the limits of order "
            f"{MAX_ORDER} and {format_count(MAX_TERMS)} terms. Lower the order and give tol to "
            "split the box, or give more sides zero width."
        )


def _compute_excess(partition: Partition) -> Floats:
    excess: Floats = (partition.pieces.errors / partition.pieces.targets).max(axis=1)
    return excess


def find_failing_pieces(partition: Partition) -> Indices:
    """Return the pieces, not yet given to a proof, whose sampled error misses its target."""
    is_new = (partition.pieces.bounds == np.inf).any(axis=1)
    return np.flatnonzero(is_new & (_compute_excess(partition) > 1))


def split_worst(
    partition: Partition, failing: Indices, max_pieces: int, deadline: Deadline
) -> str | None:
    """Split the worse half of the `failing` pieces. If none can be, return the limit that is
    reached: "pieces", "coefficients" or "width"."""
    if len(partition) >= max_pieces:
        return "pieces"
    capacity = min(max_pieces, MAX_COEFFICIENTS // partition.pieces.coefficients[0].size)
    if capacity <= len(partition):
        return "coefficients"
    progress.report_progress(
        f"Fitting: {len(partition):,} pieces", 1 - len(failing) / len(partition)
    )
    ranking = failing[np.argsort(-_compute_excess(partition)[failing], kind="stable")]
    worst = ranking[: min(capacity - len(partition), max(16, len(ranking) // 2))]
    axes, thresholds = partition.choose_splits(worst)
    if (axes < 0).any():
        return "width"
    partition.split(worst, axes, thresholds, deadline)
    return None


def _estimate_bytes(partition: Partition, exponent: float) -> float:
    """Estimate the size in float C, with each failing piece split into excess^exponent, or 2."""
    frame, n_variables = partition.frame, partition.problem.n_variables
    sizes = 4.5 * np.count_nonzero(partition.pieces.coefficients, axis=(1, 2))
    sizes += (8 + 4 * n_variables) * (len(partition) > 1)
    excess = _compute_excess(partition)
    total = (sizes * np.where(excess > 1, np.maximum(1.5, excess**exponent), 1)).sum()
    if frame.rotation is not None:
        total += 4 * np.count_nonzero(frame.rotation.matrix)
    for stage in frame.rotation, frame.clip:
        total = total if stage is None else STAGE_FACTOR * total + STAGE_BYTES
    return float(total)
