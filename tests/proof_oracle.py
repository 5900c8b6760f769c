"""A graph's values in 640-bit arithmetic, and checks of proofs against them with no slack."""

import mpmath as mp
import numpy as np
from taylor_oracle import FUNCTIONS, _list_entries

from polycast.base.rounding import compute_center_radius
from polycast.enclosure.propagation import enclose_graph
from polycast.enclosure.taylor_models import TaylorModels
from polycast.graph.functions import RECORDS, get_function
from polycast.graph.nodes import Elementwise, Linear, Product
from polycast.polynomial.terms import build_exponents

BITS = 640
EVERY_FUNCTION = [
    *map(get_function, RECORDS),
    get_function("power", -2.5),
    get_function("power", 30.5),
    get_function("elu", -2.0),
    get_function("leaky_relu", -3.0),
    get_function("clip", 0.25, np.inf),
]


def get_exact_function(f, u):
    return (FUNCTIONS[f.name](u, *f.parameters) if f.name in FUNCTIONS else getattr(mp, f.name))(u)


@mp.workprec(BITS)
def evaluate_graph_exactly(graph, point, weight=mp.mpf):
    """The outputs at one point. `weight` turns each stored weight into the true one."""
    values = [[mp.mpf(x) for x in point]]
    for node in graph.nodes[1:]:
        if isinstance(node, Linear):
            lanes = [weight(b) for b in (np.zeros(node.size) if node.bias is None else node.bias)]
            for source, linear_map in node.terms:
                for i, j, w in _list_entries(linear_map):
                    lanes[i] += values[source][j] * weight(w)
        elif isinstance(node, Elementwise):
            lanes = [get_exact_function(node.function, u) for u in values[node.source]]
        elif isinstance(node, Product):
            lanes = [a * b for a, b in zip(values[node.left], values[node.right], strict=True)]
        else:
            groups = np.arange(node.size * node.group).reshape(node.size, -1)
            lanes = [values[node.values][max(g, key=values[node.keys].__getitem__)] for g in groups]
        values.append(lanes)
    return values[-1]


@mp.workprec(BITS)
def evaluate_polynomial_exactly(coefficients, order, offsets):
    """(terms, outputs) coefficients at exact offsets."""
    powers = build_exponents(len(offsets), order).tolist()
    terms = [mp.fprod(x**k for x, k in zip(offsets, row, strict=True)) for row in powers]
    return [mp.fdot(terms, column.tolist()) for column in coefficients.T]


@mp.workprec(BITS)
def compute_exact_errors(model, p, point):
    """|model - p| per output, for a Polynomial taken exactly."""
    offsets = [mp.mpf(x) - mp.mpf(c) for x, c in zip(point, p.center, strict=True)]
    values = evaluate_polynomial_exactly(p.coefficients, p.order, offsets)
    return [
        abs(y - q) for y, q in zip(evaluate_graph_exactly(model.graph, point), values, strict=True)
    ]


def sample_probe_points(lower, upper, count, seed=0):
    """The two extreme corners, other corners, and points inside."""
    rng = np.random.default_rng(seed)
    shares = rng.random((count, len(lower)))
    shares[::3] = shares[::3].round()
    return np.vstack([lower, upper, np.clip(lower * (1 - shares) + upper * shares, lower, upper)])


@mp.workprec(BITS)
def count_escapes(graph, lower, upper, order, point_count=4, weight=mp.mpf, is_finite=True):
    """Count the exact values outside their Taylor model or interval, on (cells, inputs) boxes."""
    lower, upper = np.atleast_2d(lower).astype(float), np.atleast_2d(upper).astype(float)
    variables = np.flatnonzero((upper > lower).any(axis=0))
    models = enclose_graph(graph, TaylorModels.from_cells(lower, upper, variables, order)).outputs
    assert np.isfinite(models.radius).all() or not is_finite
    center, radius = compute_center_radius(lower, upper)
    escape_count = 0
    for cell in np.flatnonzero(np.isfinite(models.radius).all(axis=1)):
        for x in sample_probe_points(lower[cell], upper[cell], point_count, seed=cell):
            t = [(mp.mpf(x[i]) - center[cell, i]) / radius[cell, i] for i in variables]
            polynomial = evaluate_polynomial_exactly(models.terms[:, cell], models.degree, t)
            for j, y in enumerate(evaluate_graph_exactly(graph, x, weight)):
                escape_count += not abs(y - polynomial[j]) <= models.radius[cell, j]
                escape_count += not models.lower[cell, j] <= y <= models.upper[cell, j]
    return escape_count
