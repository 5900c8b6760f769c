"""The checked arguments of an approximation."""

from dataclasses import dataclass

from polycast.base.arrays import Floats
from polycast.graph.model import Model
from polycast.polynomial.box import Region
from polycast.polynomial.proof import Proof

# What every bound assumes, as the header of exported code states it. See docs/theory/proof.md.
ASSUMPTIONS = (
    "The model is the real-valued function of its loaded graph, with weights within 16 ulps.",
    "The proof ran in IEEE 754 float64, rounding to nearest, with library functions within 4 ulps.",
)


@dataclass(frozen=True, eq=False)
class Request:
    """The arguments of `polycast.approximate`, with the region in the order of the model's inputs.

    With `convert_inputs`, `tolerance` also covers rounding a real input to the C code's type.
    """

    model: Model
    region: Region
    order: int | None = None
    tolerance: Floats | None = None  # (outputs,)
    precision: str | None = None
    max_pieces: int = 10_000
    blend: bool = False
    through: Floats | None = None  # (inputs,)
    rotate: bool = True
    clip: bool = True
    convert_inputs: bool = False

    def build_proof(self) -> Proof:
        model = self.model
        return Proof(
            model.digest,
            ASSUMPTIONS,
            self.precision,
            model_name=model.name,
            model_epsilon=model.epsilon,
        )
