"""What a result's proof is about. The error bounds themselves are in its `Representation`."""

from dataclasses import dataclass

from polycast.base.arrays import Floats
from polycast.polynomial.box import Box
from polycast.polynomial.frozen import FrozenRecord


@dataclass(frozen=True, eq=False)
class LoopClaim(FrozenRecord):
    """The closed loop that is proved to meet `requirements` with this result as its controller.

    Attributes
    ----------
    plant_digest : str
        Identifies the plant's graph.
    period : float or None
        The sampling period; None if the controller acts continuously.
    initial_box : Box
        The initial states.
    time : float
        The horizon.
    requirements : tuple of str
        One line of text per requirement.
    control_error : ndarray of shape (outputs,)
        How far the exported code may be from the exact polynomial.
    continuous : bool
        False if the plant is a step map.
    disturbance : Box or None
        The range of the plant's disturbance.
    assumptions : tuple of str
        What the loop proof assumes, beyond `Proof.assumptions`.
    """

    plant_digest: str
    period: float | None
    initial_box: Box
    time: float
    requirements: tuple[str, ...]
    control_error: Floats
    continuous: bool = True
    disturbance: Box | None = None
    assumptions: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class FixedPointFormat(FrozenRecord):
    """The integer arithmetic of ``precision="int32"``, in which value = integer * scale."""

    input_scale: Floats  # (inputs,)
    output_scale: Floats  # (outputs,)
    product_bits: int = 32
    coefficient_bits: int = 32
    interpolate: bool = False


@dataclass(frozen=True, eq=False)
class Proof(FrozenRecord):
    """The model, assumptions and arithmetic that a result's bounds refer to.

    Attributes
    ----------
    model_digest : str
        Identifies the model's graph.
    assumptions : tuple of str
        One sentence per assumption.
    precision : {"double", "float", "int32"} or None
        The arithmetic of the C code for which the tolerance was proved.
    fixed_point : FixedPointFormat or None
        Set for "int32".
    monotone : tuple of (int, int, int)
        (input, output, sign) for each pair that is proved monotone.
    loop : LoopClaim or None
        Set by `replace_controller`.
    model_name : str
        The model's file, function or class. It is the user's text.
    model_epsilon : float or None
        The machine epsilon of the source's own arithmetic, which the bound does not cover.
    """

    model_digest: str
    assumptions: tuple[str, ...] = ()
    precision: str | None = None
    fixed_point: FixedPointFormat | None = None
    monotone: tuple[tuple[int, int, int], ...] = ()
    loop: LoopClaim | None = None
    model_name: str = ""
    model_epsilon: float | None = None
