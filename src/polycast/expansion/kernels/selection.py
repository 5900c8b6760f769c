"""Instructions for select nodes. The choice made at the centre holds for the whole series."""

import math

from polycast.expansion.flags import KINK, OVERFLOW, PARTLY_KNOWN, RECORD_SIDES, REPLAY_SIDES
from polycast.expansion.kernels.program import Call, locate_side, record_diagnostic
from polycast.native.jit import subroutine
from polycast.native.kernel_types import Pointer, Record
from polycast.native.simd import LANES, offset_pointer


@subroutine(_nrt=False)
def _locate_element(
    buffer: Pointer, operand: Record, count: int, center: int, lane: int
) -> Pointer:
    """Return one element's series, whose terms are 16 floats apart."""
    return offset_pointer(
        buffer, (lane // LANES * count + center) * operand.block_size + lane % LANES
    )


@subroutine(_nrt=False)
def select_maximum(
    op: Record,
    count: int,
    block: int,
    lanes: int,
    out: Pointer,
    keys: Pointer,
    values: Pointer,
    winners: Pointer,
    call: Call,
) -> None:
    """out = the value with the largest key in each `group`; `winners` gets its index.

    If `first` is set, a tie between keys that move differently is a kink.
    """
    mode = call[0].mode
    for center in range(count):
        for lane in range(lanes):
            element = block * LANES + lane
            start = winner = ray_winner = element * op.group
            best, is_tied = _locate_element(keys, op.a, count, center, start), False
            for candidate in range(start, start + op.group):
                key = _locate_element(keys, op.a, count, center, candidate)
                if math.isnan(key[0]):
                    record_diagnostic(call, OVERFLOW, center, op.node, 0)
                elif key[0] > best[0]:
                    winner, ray_winner, best, is_tied = candidate, candidate, key, False
                elif key[0] == best[0] and candidate > start and op.first:
                    lead = 0.0  # the first non-zero term of the keys' difference
                    for term in range(1, op.a.terms):
                        lead = key[term * LANES] - best[term * LANES] if lead == 0 else lead
                    is_tied |= lead != 0 or op.completeness == PARTLY_KNOWN
                    if lead > 0:
                        ray_winner, best = candidate, key
            if is_tied:
                record_diagnostic(call, KINK, center, op.node, element)
            side = locate_side(call, op, center, element)
            if mode & RECORD_SIDES and ray_winner != winner:
                side[0] = ray_winner - start
            if mode & (RECORD_SIDES | REPLAY_SIDES) and side[0]:
                winner = start + side[0]
            winners[center * LANES + lane] = winner
            selected = _locate_element(values, op.b, count, center, winner)
            for term in range(op.out.terms):
                out[center * op.out.block_size + term * LANES + lane] = selected[term * LANES]


@subroutine(_nrt=False)
def propagate_selection(
    op: Record, count: int, block: int, lanes: int, out: Pointer, a: Pointer, winners: Pointer
) -> None:
    """Add each group's multiplier `a` to the element that won it."""
    for center in range(count):
        for lane in range(lanes):
            group = (block * LANES + lane) // op.group
            if _locate_element(winners, op.b, count, center, group)[0] == block * LANES + lane:
                source = _locate_element(a, op.a, count, center, group)
                for copy in range(op.copies):
                    target = center * op.out.block_size + copy * op.out.terms * LANES + lane
                    for term in range(op.a.terms):
                        out[target + term * LANES] += source[(copy * op.a.terms + term) * LANES]
