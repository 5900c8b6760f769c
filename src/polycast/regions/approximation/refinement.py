"""Fitting, splitting and proving by turns, until the proved error meets the tolerance."""

from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.enclosure.code_rounding import bound_code_error
from polycast.files.access import PathLike
from polycast.importers import check_source
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import get_box_bounds, get_hull
from polycast.polynomial.representation import Representation
from polycast.regions.approximation import fitting, planning
from polycast.regions.approximation.assembly import (
    build_representation,
    list_witnesses,
    move_into_region,
)
from polycast.regions.approximation.frame import estimate_floor
from polycast.regions.approximation.partition import Partition
from polycast.regions.approximation.request import Request
from polycast.regions.budget import BudgetError, Deadline, limit_blas_and_ignore_overflow
from polycast.regions.problem import BoundingProblem

# Fractions of the goal: the sampled error to reach, and the error past which no proof is tried.
FIT_FRACTION, MAX_PROVABLE_FRACTION = 0.75, 0.94
# Fractions of the tolerance: the first goal if C code must meet it, and the least goal.
CODE_FRACTION, MIN_FRACTION = 0.95, 0.05
# Fractions of the time limit: for the first fits, and for changing pieces after a proof.
FIT_TIME, REFIT_TIME = 0.5, 0.85
LOOSE_RATIO = 1.4  # of proved to observed error, where the tolerance is out of reach or slack
SINGLE_RATIO = 1.25  # the same, with no tolerance

# For each limit: what happened, and the remedy.
_SHORTAGES = {
    "time": ("Time ran out (the limit is {seconds:g} s)", "Raise time_limit (--time-limit)"),
    "pieces": ("Pieces ran out (the limit is {pieces:,})", "Raise max_pieces (--max-pieces)"),
    "coefficients": (
        f"The pieces reached {planning.MAX_COEFFICIENTS:,} coefficients",
        "Keep fewer outputs",
    ),
    "width": ("A piece is too narrow to split, as at a jump", "Keep jumps out of the box"),
}


def approximate_model(
    request: Request,
    deadline: Deadline,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> Representation:
    """Run `polycast.approximate`. The `result` of a BudgetError is a Representation too."""
    model, (lowers, uppers) = request.model, get_box_bounds(request.region)
    with limit_blas_and_ignore_overflow():
        problem = BoundingProblem(model.graph, get_hull(request.region))
        planning.check_order(problem.n_variables, request.order or 0)
        floor = estimate_floor(model.graph, request.region)
        if request.tolerance is not None:
            _require_above_floor(request, request.tolerance, floor)
        arguments = {k: v for k, v in vars(request).items() if k not in ("model", "max_pieces")}
        arguments |= {"region": (lowers, uppers)}
        problem.set_executor(executor, checkpoint, "approximate", arguments)
        problem.compile_kernels(problem.has_kinks)
        fitting.compile_kernels()
        deadline.restart()
        if request.tolerance is None:
            partition, p, error = _fit_single(request, problem, floor, deadline)
        else:
            partition, p, error = _meet_tolerance(request, problem, floor, deadline)
        worst_points = move_into_region(list_witnesses(partition)[:16], request.region)
    check_source(model, lowers, uppers, worst_points)
    if error is not None:
        raise BudgetError(error, p)
    return p


def _fit_single(
    request: Request, problem: BoundingProblem, floor: Floats, deadline: Deadline
) -> tuple[Partition, Representation, str | None]:
    frame = planning.build_frame(request)
    partition = planning.start_partition(request, frame, problem, np.zeros(len(floor)))
    deadline.restart()
    _prove_near_observed(partition, SINGLE_RATIO, 0 * floor, floor, deadline)
    p = build_representation(request, partition, floor)
    error = (
        "No finite bound was proved. Raise time_limit (--time-limit), or give a smaller box. The "
        "error's `result` holds the polynomial, without a bound."
    )
    return partition, p, error if p.error_bounds is None else None


def _meet_tolerance(
    request: Request, problem: BoundingProblem, floor: Floats, deadline: Deadline
) -> tuple[Partition, Representation, str | None]:
    """Refine until the proved error, with the rounding of C code if asked, is within tolerance."""
    tolerance = request.tolerance
    assert tolerance is not None
    goal = tolerance if request.precision is None else CODE_FRACTION * tolerance
    partition = planning.plan_partition(request, problem, FIT_FRACTION * goal, deadline)
    if partition.overlap.any() or partition.frame.clip is not None:
        goal = goal * (1 - 2.0**-10)  # for the rounding of the stages
    while True:
        shortage = _refine(partition, goal, floor, request.max_pieces, deadline)
        if shortage is not None:  # prove what there is, which may yet be enough
            is_provable = (partition.pieces.errors < goal).all()
            _prove_near_observed(
                partition, 1.0 if is_provable else LOOSE_RATIO, goal, floor, deadline
            )
        p = build_representation(request, partition, floor)
        total = _bound_total_error(request, p)
        if total is not None and (total <= tolerance).all():
            return partition, p, None
        if shortage is not None or total is None:
            return partition, p, _describe_shortage(request, p, total, shortage or "time", deadline)
        rounding = total - partition.pieces.bounds.max(axis=0)
        if request.precision is not None:  # that of the same pieces, had they no error
            exact = replace(p, error_bounds=np.zeros(partition.pieces.bounds.shape))
            rounding = np.maximum(rounding, np.asarray(_bound_total_error(request, exact)))
        lowered = np.minimum(CODE_FRACTION * goal, tolerance - rounding)
        goal = np.where(total > tolerance, lowered, goal)
        if (is_too_small := goal < MIN_FRACTION * tolerance).any():
            j = int(is_too_small.argmax())
            raise InputError(
                f"tol={tolerance[j]:g} leaves no room for the rounding of {p.output_names[j]!r} in "
                f"a C {request.precision or 'double'}, which is {rounding[j]:.1e} here. Raise tol, "
                "lower the order, or use a wider precision."
            )
        partition.target = FIT_FRACTION * goal


def _bound_total_error(request: Request, p: Representation) -> Floats | None:
    if request.precision is None:
        return p.error_bound
    return bound_code_error(p, request.precision, request.convert_inputs)


def _refine(
    partition: Partition, goal: Floats, floor: Floats, max_pieces: int, deadline: Deadline
) -> str | None:
    """Fit and prove until every bound meets `goal`. Otherwise return a key of `_SHORTAGES`."""

    def get_goals(errors: Floats) -> Floats:
        largest = errors.max(axis=0)
        # A piece that misses the goal is still proved, loosely, in case time runs out.
        is_provable = (errors <= MAX_PROVABLE_FRACTION * goal).all(axis=1, keepdims=True)
        tight = np.clip(LOOSE_RATIO * largest, goal / 2, goal)
        return np.where(is_provable, tight, np.maximum(goal, LOOSE_RATIO * largest))

    time_limit = FIT_TIME
    while len(unproved := np.flatnonzero((partition.pieces.bounds > goal).any(axis=1))):
        failing = planning.find_failing_pieces(partition)
        if not len(failing):
            partition.prove(unproved, get_goals, deadline)
            pieces, time_limit = partition.pieces, REFIT_TIME
            failing = unproved[(pieces.bounds[unproved] > goal).any(axis=1)]
            is_missed = (pieces.errors[failing] > MAX_PROVABLE_FRACTION * goal).any(axis=1)
            if is_missed.any() and deadline.elapsed_fraction < time_limit:
                # The samples missed a peak. Fit again with it among them, and a lower target.
                missed = failing[is_missed]
                factors = np.clip(0.85 * goal / pieces.errors[missed], 0.5, 1.0)
                partition.refit(
                    missed, np.minimum(pieces.targets[missed], partition.target) * factors
                )
                failing = failing[~is_missed]
        if len(failing) and deadline.elapsed_fraction >= time_limit:
            return "time"
        if len(failing) and (
            limit := planning.split_worst(partition, failing, max_pieces, deadline)
        ):
            return limit
    return None


def _prove_near_observed(
    partition: Partition, ratio: float, goal: Floats, floor: Floats, deadline: Deadline
) -> None:
    """Prove `goal` or, if that is larger, `ratio` times the largest observed error."""

    def get_goals(errors: Floats) -> Floats:
        largest = errors.max(axis=0)
        return np.maximum(goal, np.maximum(ratio * largest, largest + 3 * floor))

    pieces = partition.pieces
    goals = get_goals(pieces.errors)
    if len(indices := np.flatnonzero((pieces.bounds > goals).any(axis=1))):
        partition.prove(indices, get_goals, deadline)


def _describe_shortage(
    request: Request, p: Representation, total: Floats | None, shortage: str, deadline: Deadline
) -> str:
    assert p.observed_error is not None and request.tolerance is not None
    cause, remedy = _SHORTAGES[shortage]
    j = int(np.argmax((p.observed_error if total is None else total) / request.tolerance))
    proved = "nothing is proved" if total is None else f"the proved error is {total[j]}"
    return (
        f"{cause.format(seconds=deadline.limit, pieces=request.max_pieces)}, and "
        f"tol={request.tolerance[j]:g} is not met: for {p.output_names[j]!r}, with "
        f"{p.n_pieces:,} pieces of order {p.order}, {proved} and the observed error is "
        f"{p.observed_error[j]:.3g}. {remedy}, raise tol, or give a smaller box. What was "
        "reached is in the error's `result` (or use --partial)."
    )


def _require_above_floor(request: Request, tolerance: Floats, floor: Floats) -> None:
    model, minimum = request.model, 8 * floor
    if (tolerance > minimum).all():
        return
    j = int(np.argmax(minimum / tolerance))
    if floor[j] > 1e-3 * np.abs(model(request.region.sample(8))[:, j]).max() > 0:  # not rounding
        raise InputError(
            f"tol={tolerance[j]:g} cannot be proved: even at single points of this box, "
            f"{model.output_names[j]!r} is uncertain by {floor[j]:.1e}. A side of zero width "
            "lies on a jump, or the model's terms cancel. Move that side, or raise tol."
        )
    raise InputError(
        f"tol={tolerance[j]:g} is at or below rounding: float64 proofs of "
        f"{model.output_names[j]!r} on this box cannot go below about {minimum[j]:.1e}. "
        "Give a larger tol."
    )
