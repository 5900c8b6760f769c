"""Turning private radii into shared symbols, and giving up symbols when there are too many.

A symbol lets an error cancel in later sums. Which errors get one affects only tightness.
"""

import math

import numpy as np

from polycast.base.rounding import UNDERFLOW_ERROR
from polycast.enclosure.compiled_functions import inflate
from polycast.enclosure.kernels.workspace import (
    extend_row,
    get_element,
    get_node,
    get_symbols,
    get_terms,
    pad,
    sum_magnitudes,
)
from polycast.native.jit import subroutine


@subroutine(_nrt=False)
def _count_above(sizes, count, threshold):
    total = 0
    for k in range(count):
        total += sizes[k] > threshold
    return total


@subroutine(_nrt=False)
def find_threshold(sizes, count, max_count):
    """Return about the least threshold, from 0 up, that at most `max_count` sizes exceed."""
    if _count_above(sizes, count, 0.0) <= max_count:
        return 0.0
    low, high = UNDERFLOW_ERROR, 0.0
    for k in range(count):
        high = max(high, sizes[k])
    for _ in range(16):
        middle = math.sqrt(low) * math.sqrt(high)
        if _count_above(sizes, count, middle) > max_count:
            low = middle
        else:
            high = middle
    return high


@subroutine(_nrt=False)
def compact_symbols(symbols, start, stop, sizes, threshold):
    """Among symbols[start:stop], move to the front those whose size exceeds `threshold`, and set
    the rest to zero. Return where the former end, and the sum of the magnitudes of the latter."""
    end, dropped = start, 0.0
    for k in range(start, stop):
        value, symbols[k] = symbols[k], 0.0
        if sizes[k - start] > threshold:
            symbols[end] = value
            end += 1
        else:
            dropped += abs(value)
    return end, dropped


@subroutine(_nrt=False)
def promote_radii(work, index):
    """Give the larger radii of node `index` symbols of their own."""
    first, size = work.slots[index], get_node(work, index).size
    total, largest = 0.0, 0.0
    for slot in range(first, first + size):
        radius = get_element(work, slot).radius
        if radius < math.inf:
            total, largest = total + radius, max(largest, radius)
    radii = work.floats
    for is_final in (False, True):  # condensing changes the radii and overwrites `radii`
        for i in range(size):
            radius = get_element(work, first + i).radius
            rounding = min(1e-11 * abs(get_terms(work, first + i)[0]), 1e-4 * largest)
            negligible = max(rounding, 0.02 * total / size) + 1e3 * UNDERFLOW_ERROR
            radii[i] = radius if negligible < radius < math.inf else 0.0
        free_count = work.input_symbol_count + work.new_symbol_limit - work.symbol_count
        if is_final or _count_above(radii, size, 0.0) <= free_count:
            break
        _condense_symbols(work, index, work.new_symbol_limit // 3)
    threshold = find_threshold(radii, size, free_count)
    for i in range(size):
        if radii[i] > threshold:
            element = get_element(work, first + i)
            extend_row(work, first + i, element.degree, work.symbol_count + 1)
            get_symbols(work, first + i)[work.symbol_count] = element.radius
            element.noise, element.radius = inflate(element.noise + element.radius), 0.0
            work.symbol_count += 1


@subroutine(_nrt=False)
def _condense_symbols(work, index, max_count):
    """Keep the inputs' symbols and the `max_count` largest others, in the elements that are live
    after node `index`. The rest join the radii."""
    start, sizes = work.input_symbol_count, work.floats
    count = work.symbol_count - start
    for k in range(count):
        sizes[k] = 0.0
    threshold = 0.0
    for is_second_pass in (False, True):
        for node_index in range(index + 1):
            node, first = get_node(work, node_index), work.slots[node_index]
            for slot in range(first, first + node.size if node.last_use > index else first):
                element, symbols = get_element(work, slot), get_symbols(work, slot)
                stop = min(element.symbol_stop, work.symbol_count)
                if not is_second_pass:
                    for k in range(start, stop):
                        sizes[k - start] += abs(symbols[k])
                elif stop > start:
                    end, dropped = compact_symbols(symbols, start, stop, sizes, threshold)
                    element.radius, element.symbol_stop = (
                        inflate(element.radius + dropped),
                        pad(end),
                    )
                    element.noise = inflate(sum_magnitudes(symbols, np.int64(0), end))
        threshold = find_threshold(sizes, count, max_count)
    work.symbol_count = start + _count_above(sizes, count, threshold)
