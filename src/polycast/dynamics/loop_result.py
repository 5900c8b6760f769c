"""What `verify_loop` returns, and what it raises."""

from __future__ import annotations  # so that inspect.signature works without matplotlib

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from polycast.base.arrays import Floats
from polycast.dynamics.tube import LoopRecord, Tube
from polycast.files.access import PathLike
from polycast.regions.budget import BudgetError
from polycast.report.loop_page import write_loop_report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class LoopVerification(LoopRecord):
    """The proved verdict on a loop's requirements. It is true if they hold.

    Attributes
    ----------
    holds
        Whether every trajectory meets every requirement.
    tube
        If they hold, bounds on every trajectory, only as tight as the verdict needed. Otherwise,
        bounds on the trajectory from the counterexample.
    margin
        If they hold, a proved lower bound on every margin, such as b - a for "a <= b". Otherwise,
        the least margin observed on the counterexample's trajectory.
    counterexample
        An initial state from which a requirement is proved to be violated, or None.
    violated_requirement, violation_time
        The index of the requirement with that least margin, and the time at which it is observed.
    disturbances, control_errors
        The counterexample's signals if the loop has any: one row for each span of `tube.times`,
        with the controls in the plant's order.

    Examples
    --------
    >>> import polycast as pc
    >>> from polycast.dynamics import Always, ClosedLoop, verify_loop
    >>> result = verify_loop(ClosedLoop(lambda x: x), pc.Box([1], [2]), 1, Always("x0 <= 5"))
    >>> result.holds, result.counterexample.tolist(), result.violation_time
    (False, [2.0], 1.0)
    """

    kind = "loop_verification"

    holds: bool
    tube: Tube
    margin: float
    counterexample: Floats | None = None
    violated_requirement: int | None = None
    violation_time: float | None = None
    disturbances: Floats | None = None
    control_errors: Floats | None = None

    def __bool__(self) -> bool:
        return self.holds

    def __repr__(self) -> str:
        return f"LoopVerification({self.describe_verdict()})"

    def describe_verdict(self) -> str:
        """Return the verdict in one sentence."""
        if self.counterexample is None or self.violated_requirement is None:
            return (
                f"The requirements hold from every initial state until t = {self.tube.times[-1]:g}."
            )
        state = zip(self.tube.names, self.counterexample.tolist(), strict=True)
        return (
            f'The requirement "{self.tube.requirements[self.violated_requirement]}" is violated at '
            f"t = {self.violation_time:.6g}, from the initial state "
            f"{', '.join(f'{name} = {value!r}' for name, value in state)}."
        )

    def plot(
        self, path: PathLike | None = None, *, phase: tuple[int | str, int | str] | None = None
    ) -> Figure:
        """Draw the tube and the requirements, as `Tube.plot` does."""
        return self.tube.plot(path, phase=phase)

    def report(self, path: PathLike) -> None:
        """Write one HTML page with the verdict, the requirements and the tube."""
        status = "Proved" if self.holds else "Violated"
        write_loop_report(self.tube, path, status, self.describe_verdict())

    def to_fields(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "tube"} | self.tube.to_fields()

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        values = {name: fields[name] for name in cls.__dataclass_fields__ if name != "tube"}
        result = cls(**values, tube=Tube.from_fields(fields))
        if result.holds is not (result.counterexample is None):
            raise ValueError("the verdict contradicts the counterexample")
        result.describe_verdict()  # fails on a wrong index or size
        return result


class LoopBudgetError(BudgetError):
    """The time limit passed before a loop was decided.

    Attributes
    ----------
    tube
        The proved bounds so far, which may end before the horizon. It is also `result`.
    time_reached
        The requirements, or for `reach` the bounds, are proved up to this time.
    margin
        The bound on a requirement's margin at which the proof stopped; a proof needs it above 0.
        It does not bound the margin at later times.

    Examples
    --------
    >>> import polycast as pc
    >>> loop = pc.dynamics.ClosedLoop(lambda x: -x)
    >>> goal = pc.dynamics.AtEnd("x0 <= 1")
    >>> try:
    ...     pc.dynamics.verify_loop(loop, pc.Box([1], [2]), 1, goal, time_limit=1e-9)
    ... except pc.dynamics.LoopBudgetError as error:
    ...     print(error.time_reached < 1)
    True
    """

    def __init__(self, message: str, tube: Tube, time_reached: float, margin: float) -> None:
        super().__init__(message, tube)
        self.tube, self.time_reached, self.margin = tube, time_reached, margin

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.tube, self.time_reached, self.margin)
