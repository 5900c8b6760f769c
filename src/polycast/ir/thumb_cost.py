"""An estimate of a program's instructions and flash on a Cortex-M, to choose between programs.

int32 is estimated for the M0, and floating point for a processor that has that type in hardware.
`python benchmarks/firmware.py calibration` compares the estimates with gcc -O2.
"""

from typing import NamedTuple

import numpy as np

from polycast.ir.instructions import (
    BeginBlend,
    CheckRegion,
    ComputeIntegerOffsets,
    FindPiece,
    Instruction,
    Program,
)
from polycast.ir.polynomial_instructions import Horner, IntegerHorner, Interpolate

CALL_INSTRUCTIONS, CALL_BYTES = 6, 32  # entry, exit and the status
INSTRUCTION_BYTES = {"int32": 2.6, "float": 4.4, "double": 4.4}  # with constants in the code
WIDE_PRODUCT_INSTRUCTIONS, WIDE_PRODUCT_BYTES = 50, 96  # in libgcc: the M0 has no long multiply
WIDE_CALL_INSTRUCTIONS = 10


class ThumbCost(NamedTuple):
    instruction_count: int  # per call
    flash_bytes: int  # code and data

    @property
    def product(self) -> int:
        """What is minimised if there is no flash budget."""
        return self.instruction_count * self.flash_bytes


def estimate_thumb_cost(program: Program) -> ThumbCost:
    instruction_count, flash_bytes = float(CALL_INSTRUCTIONS), float(CALL_BYTES)
    for step in program.instructions:
        executed_count, stored_count = _count_instructions(step, program)
        instruction_count += executed_count
        flash_bytes += step.count_bytes() + stored_count * INSTRUCTION_BYTES[program.precision]
    if program.fixed_point is not None and program.fixed_point.product_bits == 64:
        flash_bytes += WIDE_PRODUCT_BYTES
    return ThumbCost(round(instruction_count), round(flash_bytes))


def _count_instructions(step: Instruction, program: Program) -> tuple[float, float]:
    """Return how many instructions are executed per call, and how many are stored."""
    operation_count, p = step.count_operations(), program.source
    match step:
        case CheckRegion() if program.precision == "int32" and len(step.lowers) == 1:
            count = 4.0 * p.n_inputs + 2 * int(np.count_nonzero(step.lowers))
            return count, count + p.n_outputs
        case CheckRegion():
            return 6 * operation_count, 24 + 12 * (len(step.lowers) > 1)
        case BeginBlend():
            return 5 * operation_count, 64
        case FindPiece():
            return 8 * operation_count, 26
        case ComputeIntegerOffsets() if len(step.centers) > 1:
            return 3.5 * operation_count + 4, 3.5 * operation_count + 4
        case IntegerHorner() | Interpolate():
            if isinstance(step, Interpolate):
                load_count = p.n_outputs << len(step.inputs)
                product_count = load_count - p.n_outputs
            else:
                load_count, product_count = int(step.stored.sum()), int(step.visited[1:].sum())
            is_signed_half = p.n_pieces > 1 and any(
                table.dtype in (np.int8, np.int16) for table in step.build_tables().values()
            )  # which needs its offset in a register
            count = operation_count + load_count * (1 + is_signed_half) + product_count / 2 + 4
            count += step.wide * product_count * WIDE_CALL_INSTRUCTIONS
            return count + step.wide * product_count * WIDE_PRODUCT_INSTRUCTIONS, count
        case Horner(layout="tabulated"):
            return 5 * operation_count, 48
        case Horner():
            copies = p.n_outputs if step.layout == "looped" else 1
            return 1.2 * operation_count + 4, 1.2 * operation_count / copies + 12
        case _:
            return 1.5 * operation_count, 2 * operation_count
