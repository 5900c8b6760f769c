"""What a program needs on its target."""

from polycast.graph.cost import Cost
from polycast.ir.instructions import Program
from polycast.ir.lowering import lower_representation, select_precision
from polycast.polynomial.representation import Representation


def compute_cost(program: Program) -> Cost:
    """Sum over the instructions. A blend is counted where one piece has all the weight."""
    steps = program.instructions
    return Cost(
        sum(step.count_bytes() for step in steps), sum(step.count_operations() for step in steps)
    )


def estimate_cost(p: Representation, precision: str | None = "float") -> Cost:
    """Return the cost of the C code for `p`; with `precision` None, in the one that was proved."""
    return compute_cost(lower_representation(p, select_precision(p, precision)))
