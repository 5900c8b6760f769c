"""What the pictures and the report of a loop read."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from typing import NamedTuple, Protocol

from polycast.base.arrays import Floats


class RequirementSummary(NamedTuple):
    """A requirement as text, and as a box if it is one."""

    kind: str  # "Always", "AtEnd" or "Avoid"
    condition: str
    start: float
    stop: float
    bounds: Floats | None  # (2, states), infinite where a state is free

    def __str__(self) -> str:
        if self.kind == "AtEnd":
            return f"at t = {self.stop:.15g}: {self.condition}"
        adverb = "never" if self.kind == "Avoid" else "always"
        return f"{adverb} for {self.start:.15g} <= t <= {self.stop:.15g}: {self.condition}"


class TubeData(Protocol):
    """The arrays of `polycast.dynamics.Tube`."""

    @property
    def names(self) -> tuple[str, ...]: ...
    @property
    def times(self) -> Floats: ...
    @property
    def lower(self) -> Floats: ...
    @property
    def upper(self) -> Floats: ...
    @property
    def span_lower(self) -> Floats: ...
    @property
    def span_upper(self) -> Floats: ...
    @property
    def simulations(self) -> Floats: ...
    @property
    def requirements(self) -> tuple[RequirementSummary, ...]: ...


def format_interval(lower: float, upper: float) -> str:
    """Return six digits of each bound, rounded outward, so that the printed interval holds too."""
    ends = (
        float(Context(6, rounding).create_decimal(Decimal(float(bound))))
        for bound, rounding in ((lower, ROUND_FLOOR), (upper, ROUND_CEILING))
    )
    return "[{:.6g}, {:.6g}]".format(*ends)
