"""Taylor models through maxima and `where`.

The leader of a group meets each later element in turn. If the intervals decide the comparison, the
winner is copied. Otherwise the key is b + relu(a - b), and the value is b + step(·) · (a - b).
"""

import math
from functools import cache

from polycast.base.rounding import ROUNDING_ERROR
from polycast.enclosure.compiled_functions import inflate
from polycast.enclosure.kernels.workspace import (
    RULE,
    add_scaled_row,
    bound_variation,
    call_rule,
    copy_element,
    get_element,
    get_node,
    get_terms,
    get_workspace,
    reset_element,
    restrict_element,
    set_interval,
    summarize_element,
    widen_interval,
)
from polycast.graph.nodes import MAX_PIVOT_DEFICIT
from polycast.native.jit import callback, subroutine

SPARE_SLOT_COUNT = 5


@cache
def compile_select_rule():
    return callback(_apply_select, RULE)


def _apply_select(address, index, unused_first, unused_second, unused_third):
    work = get_workspace(address)
    node = get_node(work, index)
    for i in range(node.size):
        target = work.slots[index] + i
        keys = work.slots[node.left] + i * node.group
        values = work.slots[node.right] + i * node.group
        pivot, floor, ceiling = 0, -math.inf, -math.inf  # the maximum lies in [floor, ceiling]
        for k in range(node.group):
            key = get_element(work, keys + k)
            if key.lower > floor:
                pivot, floor = k, key.lower
            ceiling = max(ceiling, key.upper)
        if ceiling == math.inf:
            set_interval(work, target, -math.inf, math.inf)
        elif node.is_free and ceiling - floor < MAX_PIVOT_DEFICIT / 2:
            copy_element(work, target, values + pivot)
        else:
            _select_winner(address, node, target, keys, values, floor)


@subroutine(_nrt=False)
def _select_winner(address, node, target, keys, values, floor):
    work, has_leader = get_workspace(address), False
    lead, switch, difference = work.spare_slot, work.spare_slot + 1, work.spare_slot + 2
    gain, leader = work.spare_slot + 3, (target if keys == values else work.spare_slot + 4)
    for k in range(node.group):
        first, second = get_element(work, leader), get_element(work, keys + k)
        if second.upper < floor:
            continue
        if has_leader:  # the earlier element wins a tie
            _add_elements(work, lead, leader, keys + k, -1.0)
            if get_element(work, lead).lower >= 0 or first.lower >= second.upper:
                continue
        if not has_leader or get_element(work, lead).upper < 0 or first.upper < second.lower:
            copy_element(work, leader, keys + k)
            copy_element(work, target, values + k)
            has_leader = True
            continue
        if keys != values:
            old, new = get_element(work, target), get_element(work, values + k)
            lower, upper = min(old.lower, new.lower), max(old.upper, new.upper)
            call_rule(work.apply_function, (address, switch, lead, node.function + 1, 1))
            _add_elements(work, difference, target, values + k, -1.0)
            call_rule(work.apply_product, (address, gain, switch, difference, 1))
            _add_elements(work, target, values + k, gain, 1.0)
            restrict_element(work, target, lower, upper)
        lower, upper = max(first.lower, second.lower), max(first.upper, second.upper)
        call_rule(work.apply_function, (address, gain, lead, node.function, 1))
        _add_elements(work, leader, keys + k, gain, 1.0)
        restrict_element(work, leader, lower, upper)


@subroutine(_nrt=False)
def _add_elements(work, target, left, right, sign):
    """Set target = left + sign · right, where `sign` is 1 or -1."""
    a, b = get_element(work, left), get_element(work, right)
    low, high = (b.lower, b.upper) if sign > 0 else (-b.upper, -b.lower)
    lower, upper = widen_interval(a.lower + low, a.upper + high)
    magnitude = abs(get_terms(work, left)[0]) + abs(get_terms(work, right)[0])
    magnitude += bound_variation(a) + bound_variation(b)
    rounding = ROUNDING_ERROR * magnitude  # allowance: select_sum
    reset_element(work, target, 0.0, inflate(a.radius + b.radius + rounding), lower, upper)
    add_scaled_row(work, target, left, 1.0)
    add_scaled_row(work, target, right, sign)
    summarize_element(work, target)
