"""The word sizes of int32 code: which are accurate enough, and which of those is cheapest."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.enclosure.code_rounding import bound_program_rounding
from polycast.ir.instructions import Program
from polycast.ir.lowering import lower_representation
from polycast.ir.scales import choose_format
from polycast.ir.thumb_cost import ThumbCost, estimate_thumb_cost
from polycast.polynomial.proof import FixedPointFormat
from polycast.polynomial.representation import Representation

WORD_SIZES = (32, 16), (32, 32), (64, 32)  # (product bits, coefficient bits)


class Variant(NamedTuple):
    """One program for a representation, with its proved (outputs,) rounding."""

    program: Program
    rounding: Floats
    cost: ThumbCost

    @classmethod
    def from_program(cls, program: Program) -> Variant:
        return cls(program, bound_program_rounding(program), estimate_thumb_cost(program))


def list_integer_variants(
    p: Representation,
    tolerance: Floats,
    input_scale: Floats | None,
    output_scale: Floats | None,
    *,
    interpolate: bool = False,
    convert_inputs: bool = False,
) -> Iterator[Variant]:
    """Yield a variant for each pair of word sizes. Only the widest may raise an InputError."""
    for product_bits, coefficient_bits in WORD_SIZES:
        with suppress(*[InputError] * (product_bits < 64)):
            fixed_point = replace(
                choose_format(p, tolerance, input_scale, output_scale, product_bits),
                coefficient_bits=coefficient_bits,
                interpolate=interpolate,
            )
            yield Variant.from_program(
                lower_representation(
                    p, "int32", fixed_point=fixed_point, convert_inputs=convert_inputs
                )
            )


def select_fixed_point_format(
    p: Representation,
    max_rounding: Floats,
    input_scale: Floats | None = None,
    output_scale: Floats | None = None,
) -> FixedPointFormat:
    """Return the cheapest format whose rounding, with the conversion of real inputs, is at most
    `max_rounding`; if there is none, the most accurate."""
    variants = list_integer_variants(
        p, max_rounding, input_scale, output_scale, convert_inputs=True
    )
    best = min(
        variants, key=lambda v: (np.max(v.rounding / max_rounding, initial=1), v.cost.product)
    )
    assert best.program.fixed_point is not None
    return best.program.fixed_point
