"""Replaces a loop's controller by the smallest polynomial that is proved to run the loop."""

from collections.abc import Iterator, Sequence

from numpy.typing import ArrayLike

from polycast.api.piecewise import Piecewise
from polycast.base.errors import InputError
from polycast.dynamics.controller_proof import ControllerProver, Replacement
from polycast.dynamics.controller_search import ControllerSearch, Proposal
from polycast.dynamics.loop import ClosedLoop, read_control_limits
from polycast.dynamics.loop_problem import check_sources, load_problem
from polycast.dynamics.loop_result import LoopVerification
from polycast.dynamics.requirements import Requirement
from polycast.dynamics.verification import find_violation
from polycast.ir.scales import validate_scale
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import BoxLike
from polycast.regions.budget import BudgetError, Deadline, limit_blas_and_ignore_overflow

PRECISIONS = ("float", "double", "int32")
MAX_CONSTANT_COUNT = 200  # of one polynomial; past it, pieces are smaller and easier to prove
MAX_UNDECIDED_PROOFS = 2  # of polynomials, before pieces are tried


class ProvedController(Piecewise):
    """A `Piecewise` that is proved to run a loop, as `replace_controller` returns it.

    Its `proof.loop` states the claim, and is saved with it. An edit that would void the claim is
    refused, and so is an export whose rounding is more than the proof allowed.

    Attributes
    ----------
    verification : LoopVerification
        The verdict on the loop with this controller, with its `tube`. It is not saved.

    Examples
    --------
    >>> import polycast as pc
    >>> loop = pc.dynamics.ClosedLoop(lambda x, u: x + u, lambda x: -3 * x, period=0.1)
    >>> goal = pc.dynamics.AtEnd("abs(x0) <= 0.5")
    >>> pc.dynamics.replace_controller(loop, pc.Box([-1], [1]), 1, goal).verification.holds
    True
    """

    verification: LoopVerification


class ReplacementError(BudgetError):
    """No controller could be proved to run the loop.

    Attributes
    ----------
    result : LoopVerification or None
        The proved violation, if the original controller itself fails a requirement.
    counterexample : ndarray or None
        The initial state of that violation.

    Examples
    --------
    >>> import polycast as pc
    >>> loop = pc.dynamics.ClosedLoop(lambda x, u: x + u, lambda x: x / 2, period=0.1)
    >>> try:
    ...     pc.dynamics.replace_controller(loop, pc.Box([1], [2]), 1, pc.dynamics.AtEnd("x0 <= 3"))
    ... except pc.dynamics.ReplacementError as error:
    ...     print(error.counterexample)
    [2.]
    """

    def __init__(self, message: str, result: LoopVerification | None = None) -> None:
        super().__init__(message, result)
        self.counterexample = None if result is None else result.counterexample


def replace_controller(
    loop: ClosedLoop,
    initial_box: BoxLike,
    time: float,
    requirements: Requirement | Sequence[Requirement],
    *,
    tol: ArrayLike | None = None,
    precision: str = "float",
    input_scale: ArrayLike | None = None,
    output_scale: ArrayLike | None = None,
    time_limit: float | None = 120.0,
    executor: Executor | None = None,
) -> ProvedController:
    """Find a small polynomial controller, and prove that its C code meets the requirements.

    Polynomials of growing size are fitted to the controller on the states that the loop visits.
    The first that passes in simulation and is then proved in the loop, with the code's rounding
    as a control error, is returned. If none is, the result has pieces that are proved to be within
    ε of the controller, for an ε that the loop is proved to tolerate.

    Parameters
    ----------
    loop, initial_box, time, requirements
        As for `verify_loop`.
    tol
        The largest distance from the original controller on the visited states: one number, or
        one per control. It is observed for one polynomial, and proved for pieces. The default is
        5% of each control's range on those states. With `np.inf`, only the requirements count.
    precision : {"float", "double", "int32"}
        The arithmetic of the C code. The proof includes converting the state to this type.
    input_scale, output_scale
        For "int32", the value of one count of each input and output. By default, powers of two.
    time_limit
        In seconds, for the whole search; or None for no limit. A fit or a simulation that has
        started is finished first.
    executor
        Where the cells of the proofs are computed.

    Returns
    -------
    ProvedController
        It has the inputs and outputs of the original. `export("c", path)` writes its code, and
        `observed_error` is its distance from the original.

    Raises
    ------
    ReplacementError
        A `BudgetError`, if nothing could be proved. It says whether a violation was found.
    InputError
        If the loop has no controller, or sizes or names disagree.

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> from polycast.dynamics import AtEnd, ClosedLoop, replace_controller
    >>> loop = ClosedLoop(lambda x, u: x + u, lambda x: -6 * np.tanh(x / 2), period=0.1)
    >>> q = replace_controller(loop, pc.Box([-1], [1]), 3, [AtEnd("abs(x0) <= 0.01")])
    >>> print(q.order, q.estimate_cost("float").byte_count)
    1 12
    """
    deadline = Deadline(time_limit)
    problem = load_problem(loop, initial_box, time, [] if requirements is None else requirements)
    if (controller := problem.loop.controller) is None:
        raise InputError("The loop has no controller to replace. Give ClosedLoop one.")
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}; got {precision!r}.")
    if precision != "int32" and not (input_scale is None and output_scale is None):
        raise InputError(f'input_scale and output_scale need precision="int32"; got {precision!r}.')
    scales = (
        validate_scale(input_scale, controller.input_names, "input_scale"),
        validate_scale(output_scale, controller.output_names, "output_scale"),
    )
    tolerance = None if tol is None else read_control_limits(tol, controller, "tol")
    if tolerance is not None and not tolerance.all():
        raise InputError(f"tol must be above 0; got {tol!r:.60}.")
    with limit_blas_and_ignore_overflow():
        search = ControllerSearch(problem, controller, tolerance)
        prover = ControllerProver(search, precision, scales, deadline, executor)
        simulation = search.falsifier.simulation
        if ((simulation.margins < 0) & (simulation.margin_times == 0)).any():
            raise _explain_failure(prover)  # no controller can change the initial state
        proposals = _iterate_proposals(prover)
        replacement = _prove_first(prover, proposals, MAX_UNDECIDED_PROOFS)
        if replacement is None or _is_larger_than_original(replacement, prover):
            options = [replacement, prover.prove_pieces()]
            replacement = min(filter(None, options), key=prover.count_bytes, default=None)
        replacement = replacement or _prove_first(prover, proposals, MAX_CONSTANT_COUNT)
        if replacement is None:
            raise _explain_failure(prover)
    check_sources(problem, replacement.verification.tube)
    return ProvedController.from_representation(
        replacement.representation, verification=replacement.verification
    )


def _iterate_proposals(prover: ControllerProver) -> Iterator[Proposal]:
    """Proposals by size. After an undecided proof, the next must be larger or have more margin."""
    search, min_margin, min_size = prover.search, 0.0, 0.0
    for polynomial in search.iterate_polynomials():
        size = polynomial.constant_count
        if size > MAX_CONSTANT_COUNT or prover.deadline.is_expired():
            return
        proposal = search.propose_controller(polynomial)
        if proposal is not None and (proposal.margin >= min_margin or size >= min_size):
            yield proposal
            if prover.attempts[-1].is_undecided:
                min_margin, min_size = 1.5 * proposal.margin, 1.3 * size


def _prove_first(
    prover: ControllerProver, proposals: Iterator[Proposal], max_undecided: int
) -> Replacement | None:
    """The first proposal that is proved, unless `max_undecided` large ones run out of time."""
    for proposal in proposals:
        if (replacement := prover.prove_polynomial(proposal)) is not None:
            return replacement
        is_large = not prover.search.is_small(proposal.polynomial)
        max_undecided -= is_large and prover.attempts[-1].is_undecided
        if not max_undecided:
            break
    return None


def _is_larger_than_original(replacement: Replacement, prover: ControllerProver) -> bool:
    """Whether pieces are worth trying too: the polynomial has many terms, and saves nothing."""
    original = prover.search.controller.estimate_cost(prover.precision).byte_count
    return prover.count_bytes(replacement) > max(original, 1000)


def _explain_failure(prover: ControllerProver) -> ReplacementError:
    search, deadline = prover.search, prover.deadline
    violation = find_violation(search.problem, search.falsifier, is_thorough=False)
    if violation is not None:
        return ReplacementError(
            "No controller could be proved, and simulation found that the original fails too. "
            f"{violation.describe_verdict()} Relax that requirement, shrink the initial box, or "
            "retrain the controller.",
            violation,
        )
    outcomes = " ".join(f"{attempt.description}." for attempt in prover.attempts[-3:])
    return ReplacementError(
        f"No controller could be proved in {deadline.elapsed_seconds:.3g} s, though "
        f"simulation found no violation with the original. {outcomes} Raise time_limit or tol, "
        "shrink the initial box, or relax the requirements."
    )
