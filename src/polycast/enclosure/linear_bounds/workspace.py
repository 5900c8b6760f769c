"""What the kernels know about one cell, and where they keep it.

Every element of the graph is held as an affine form and an interval:

    center + Σ_i row[i] · s_i + radius · η,   inside [lower, upper],   with all s_i, η in [-1, 1].

The first s_i are the cell's scaled inputs. Each further one is a *symbol*: the scaled residual of
one nonlinear element, after a linear part is taken out. η is private to the element.
"""

import numpy as np
from numba import types

from polycast.base.rounding import INFLATION, OVERFLOW_THRESHOLD, ROUNDING_ERROR, UNDERFLOW_ERROR
from polycast.enclosure.compiled_functions import FUNCTION_DTYPE, MAX_KNOT_COUNT
from polycast.enclosure.flat_graph import DENSE_DTYPE, NODE_DTYPE
from polycast.enclosure.linear_bounds.program import Program
from polycast.native.jit import subroutine
from polycast.native.simd import (
    LANES,
    load,
    make_record_getter,
    offset_pointer,
    splat,
    store,
    sum_lanes,
)
from polycast.native.structs import FLOATS, INTEGER, INTEGERS, Struct, StructType

# An element's summary. MAGNITUDE is at least |center| + Σ|row| + radius, and 0 for an exact zero.
CENTER, RADIUS, LOWER, UPPER, MAGNITUDE, SUMMARY_SIZE = range(6)
UNKNOWN, PROVED, ASSUMED = range(3)  # |sign| of a neuron's argument; a split makes it ASSUMED
BOUNDED, EMPTY, UNBOUNDED = range(3)  # the outcome of a node
MAX_CONSTRAINTS = 64
MAX_QUADRATIC_VARIABLES, MAX_QUADRATIC_COLUMNS = 24, 256
SUM_ROW_COUNT = 8

# A symbol s has four lines, as functions of w = Σ_i argument[i] · s_i: two above s, and then two
# above -s. Each is `1 + offset + slope · w`; the first of a pair suits low w, the second high w.
# `size` is at least 2 + |offset| + |slope · w| for each, before the cancellation in `offset`.
# For a product, s = (w + constants[0]) · (w' + constants[1]) · scale - shift, up to the private
# errors `radii` of the two factors, where w' comes from the second argument row.
SYMBOL_DTYPE = np.dtype([
    ("slopes", "f8", 4), ("offsets", "f8", 4), ("size", "f8"), ("initial_mix", "f8"),
    ("length", "i8"), ("neuron", "i8"), ("is_curved", "i8"), ("is_product", "i8"),
    ("norms", "f8", 2), ("constants", "f8", 2), ("radii", "f8", 2), ("scale", "f8"),
    ("shift", "f8"),
])  # fmt: skip

WORKSPACE = StructType(
    # The graph; see FlatGraph and Program.
    nodes=INTEGER,
    dense=INTEGER,
    functions=INTEGER,
    weights=FLOATS,
    row_starts=INTEGERS,
    columns=INTEGERS,
    sparse_weights=FLOATS,
    bias=FLOATS,
    slots=INTEGERS,
    left_slopes=FLOATS,
    first_neurons=INTEGERS,
    node_count=INTEGER,
    max_symbols=INTEGER,
    # The cell.
    variable_count=INTEGER,
    symbol_count=INTEGER,
    constraint_count=INTEGER,
    signs=types.CPointer(types.int8),
    rows=FLOATS,  # (blocks, slots, LANES): each row is cut into blocks of LANES coefficients
    block_stride=INTEGER,
    block_counts=INTEGERS,  # per element; the later blocks of its row are zero, and not stored
    summaries=FLOATS,
    symbols=INTEGER,
    arguments=FLOATS,  # (symbols, 2, row_size)
    row_size=INTEGER,
    constraints=FLOATS,  # (constraints, row_size + 2): the row, constant and norm of a form >= 0
    # The backward pass bounds LANES forms at once. Each of these is (rows, LANES).
    targets=FLOATS,  # the forms' rows
    target_constants=FLOATS,
    target_errors=FLOATS,  # the forms' private errors
    goals=FLOATS,
    coefficients=FLOATS,  # in the latest bound; a symbol keeps the one it had when replaced
    bounds=FLOATS,
    best=FLOATS,  # the inputs' coefficients in the lowest bound so far, and then that bound
    maximiser=FLOATS,  # the s_i at which the latest bound is attained
    mixes=FLOATS,  # per symbol, in [-1, 1]: -1 and 1 are its two lines, and 0 is |s| <= 1
    multipliers=FLOATS,  # per constraint
    gradients=FLOATS,
    # Second-order bounds; see quadratic.py. The first six have LANES columns.
    shares=FLOATS,
    untilted=FLOATS,  # the targets before the tangents are added
    remainders=FLOATS,
    factors=FLOATS,
    tangents=FLOATS,
    offsets=FLOATS,
    scratch_row=FLOATS,
    products=INTEGERS,
    product_scales=FLOATS,
    # Scratch space.
    knots=FLOATS,  # (4, MAX_KNOT_COUNT)
    sums=FLOATS,  # (SUM_ROW_COUNT, sum_stride), for the elements of one node
    sum_stride=INTEGER,
    selected=INTEGERS,
    nonzero=INTEGERS,
)

get_node, get_dense_term = make_record_getter(NODE_DTYPE), make_record_getter(DENSE_DTYPE)
get_function_entry, get_symbol = (
    make_record_getter(FUNCTION_DTYPE),
    make_record_getter(SYMBOL_DTYPE),
)
routine = subroutine(_nrt=False)
inline = subroutine(_nrt=False, forceinline=True)


def allocate_workspace(program: Program, variable_count: int) -> Struct:
    """Return a WORKSPACE for one thread."""
    flat, symbol_count = program.flat, program.max_symbols
    block_count = (variable_count + symbol_count) // LANES + 1
    row_size, sum_stride = block_count * LANES, int(flat.nodes["size"].max()) + 2 * LANES
    lane_rows = {
        **dict.fromkeys(("targets", "coefficients", "maximiser", "best", "mixes"), row_size + 1),
        **dict.fromkeys(("target_constants", "target_errors", "goals", "bounds"), 1),
        **dict.fromkeys(("multipliers", "gradients"), MAX_CONSTRAINTS),
    }
    lane_rows |= dict.fromkeys(
        ("shares", "untilted", "remainders", "tangents", "offsets"), row_size
    )
    lane_rows["factors"] = row_size * variable_count * (variable_count <= MAX_QUADRATIC_VARIABLES)
    workspace = Struct(WORKSPACE)
    workspace.assign({name: np.empty((count, LANES)) for name, count in lane_rows.items()})
    workspace.assign({
        "nodes": flat.nodes, "dense": flat.dense, "functions": flat.functions,
        "weights": flat.weights, "row_starts": flat.row_starts, "columns": flat.columns,
        "sparse_weights": flat.sparse_weights, "bias": flat.bias, "slots": program.slots,
        "left_slopes": program.left_slopes, "first_neurons": program.first_neurons,
        "node_count": len(flat.nodes), "max_symbols": symbol_count,
        "variable_count": variable_count, "row_size": row_size, "sum_stride": sum_stride,
        "block_stride": program.slot_count * LANES,
        "rows": np.empty((block_count, program.slot_count, LANES)),
        "block_counts": np.empty(len(program.slots), np.int64),
        "summaries": np.empty((len(program.slots), SUMMARY_SIZE)),
        "symbols": np.empty(symbol_count + 1, SYMBOL_DTYPE),
        "arguments": np.empty((symbol_count, 2, row_size)),
        "constraints": np.empty((MAX_CONSTRAINTS, row_size + 2)),
        "scratch_row": np.empty(row_size), "product_scales": np.empty(row_size),
        "products": np.empty(row_size, np.int64),
        "knots": np.empty((4, MAX_KNOT_COUNT)),
        "sums": np.zeros((SUM_ROW_COUNT, sum_stride)),
        "selected": np.empty(sum_stride, np.int64),
        "nonzero": np.empty(sum_stride, np.int64),
    })  # fmt: skip
    return workspace


@inline
def get_summary(w, element):
    return offset_pointer(w.summaries, element * SUMMARY_SIZE)


@inline
def get_block(w, element, block):
    """Return a pointer to one block of an element's row. A node's elements follow each other."""
    return offset_pointer(w.rows, block * w.block_stride + w.slots[element] * LANES)


@inline
def get_argument(w, symbol, factor):
    return offset_pointer(w.arguments, (2 * symbol + factor) * w.row_size)


@inline
def get_sums(w, row):
    return offset_pointer(w.sums, row * w.sum_stride)


@inline
def set_zero(w, element):
    for k in range(SUMMARY_SIZE):
        w.summaries[element * SUMMARY_SIZE + k] = 0.0
    w.block_counts[element] = 0


@routine
def summarise_element(w, node, index, block_count):
    """Finish element `index` of a node, from its stored row and from rows 0 to 3 of `sums`.

    Return whether it is finite. The comparisons are written so that a NaN end is ignored.
    """
    element, magnitudes = node.start + index, splat(0.0)
    for block in range(block_count):
        magnitudes += abs(load(get_block(w, element, block), 0))
    center = get_sums(w, CENTER)[index]
    radius = get_sums(w, RADIUS)[index] * INFLATION + UNDERFLOW_ERROR
    spread = 2 * ROUNDING_ERROR * abs(center)  # allowance: form_range
    spread = (spread + sum_lanes(magnitudes) + radius) * INFLATION
    lower, upper = get_sums(w, LOWER)[index], get_sums(w, UPPER)[index]
    summary = get_summary(w, element)
    summary[CENTER], summary[RADIUS], summary[MAGNITUDE] = center, radius, abs(center) + spread
    summary[LOWER] = max(lower if lower > center - spread else center - spread, node.lower)
    summary[UPPER] = min(upper if upper < center + spread else center + spread, node.upper)
    w.block_counts[element] = block_count
    return abs(center) + spread < OVERFLOW_THRESHOLD


@routine
def copy_row(w, element, sign, target):
    """Copy sign · (an element's row) to `target`, padded with zeros. Return its 1-norm."""
    count, norm = w.variable_count + w.symbol_count, 0.0
    for block in range(-(-count // LANES)):
        values = splat(0.0)
        if block < w.block_counts[element]:
            values = load(get_block(w, element, block), 0)
        store(target, block * LANES, values * sign)
        norm += sum_lanes(abs(values))
    return norm * INFLATION + UNDERFLOW_ERROR
