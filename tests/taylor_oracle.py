"""Taylor coefficients by a slow road that shares nothing with the product's: dictionaries of
mpmath numbers, and functions composed with mpmath's own numerical derivatives."""

from collections import defaultdict

import mpmath as mp
import numpy as np

from polycast.graph.maps import Dense, Diagonal
from polycast.graph.nodes import Elementwise, Linear, Product

DIGITS = 50


def _select_branch(u0, kink, left, right):
    return right if u0 >= kink else left


# name -> (centre, parameters) -> the smooth function that holds there
FUNCTIONS = {
    "step": lambda u0: lambda u: mp.mpf(u0 >= 0),
    "relu": lambda u0: _select_branch(u0, 0, lambda u: 0 * u, lambda u: u),
    "leaky_relu": lambda u0, a: _select_branch(u0, 0, lambda u: a * u, lambda u: u),
    "abs": lambda u0: _select_branch(u0, 0, lambda u: -u, lambda u: u),
    "clip": lambda u0, a, b: lambda u: mp.mpf(a) if u0 < a else u if u0 < b else mp.mpf(b),
    "elu": lambda u0, a: _select_branch(u0, 0, lambda u: a * mp.expm1(u), lambda u: u),
    "sech2": lambda u0: lambda u: mp.sech(u) ** 2,
    "sigmoid": lambda u0: lambda u: 1 / (1 + mp.exp(-u)),
    "silu": lambda u0: lambda u: u / (1 + mp.exp(-u)),
    "softplus": lambda u0: lambda u: mp.log1p(mp.exp(u)),
    "cut_softplus": lambda u0, a: _select_branch(u0, a, lambda u: mp.log1p(mp.exp(u)), lambda u: u),
    "reciprocal": lambda u0: lambda u: 1 / u,
    "power": lambda u0, a: lambda u: u**a,
}


def expand_univariate(function, u0, order):
    name = function.name
    f = FUNCTIONS[name](u0, *function.parameters) if name in FUNCTIONS else getattr(mp, name)
    return mp.taylor(f, mp.mpf(u0), order, chop=False)


def _multiply_series(a, b, order):
    out = defaultdict(mp.mpf)
    for alpha, x in a.items():
        for beta, y in b.items():
            if sum(alpha) + sum(beta) <= order:
                out[tuple(map(sum, zip(alpha, beta, strict=True)))] += x * y
    return out


def _list_entries(linear_map):
    if isinstance(linear_map, Diagonal):
        return [(i, i, w) for i, w in enumerate(linear_map.weights)]
    if isinstance(linear_map, Dense):
        full = np.kron(np.eye(linear_map.repeat), linear_map.weights)
        return [(i, j, full[j, i]) for j, i in zip(*np.nonzero(full), strict=True)]
    return zip(linear_map.rows, linear_map.columns, linear_map.weights, strict=True)


def expand_exactly(graph, center, exponents):
    """(terms, outputs) coefficients for these exponents."""
    order, n = int(exponents.sum(axis=1).max()), len(center)
    one = (0,) * n
    with mp.workdps(DIGITS):
        units = np.eye(n, dtype=int).tolist()
        series = [
            [{one: mp.mpf(c), tuple(e): mp.mpf(1)} for c, e in zip(center, units, strict=True)]
        ]
        for node in graph.nodes[1:]:
            lanes = [defaultdict(mp.mpf, {one: mp.mpf(0)}) for _ in range(node.size)]
            if isinstance(node, Linear):
                for i, b in enumerate(() if node.bias is None else node.bias):
                    lanes[i][one] += b
                for source, linear_map in node.terms:
                    for i, j, w in _list_entries(linear_map):
                        for alpha, value in series[source][j].items():
                            lanes[i][alpha] += value * w
            elif isinstance(node, Elementwise):
                for i, u in enumerate(series[node.source]):
                    offset = {alpha: v for alpha, v in u.items() if alpha != one}
                    for c in reversed(expand_univariate(node.function, u[one], order)):
                        lanes[i] = _multiply_series(lanes[i], offset, order)
                        lanes[i][one] += c
            elif isinstance(node, Product):
                pairs = zip(series[node.left], series[node.right], strict=True)
                lanes = [_multiply_series(a, b, order) for a, b in pairs]
            else:
                for i in range(node.size):
                    group = range(i * node.group, (i + 1) * node.group)
                    lanes[i] = series[node.values][
                        max(group, key=lambda j: series[node.keys][j][one])
                    ]
            series.append(lanes)
        return np.array(
            [[float(y.get(tuple(e), 0)) for y in series[-1]] for e in exponents.tolist()]
        )


def compute_worst_error(found, expected, exponents):
    """The largest error, relative to the largest coefficient of its degree."""
    degrees = exponents.sum(axis=1)
    return max(
        np.abs(found - expected)[degrees == d].max()
        / max(np.abs(expected[degrees == d]).max(), 1e-25)
        for d in np.unique(degrees)
    )
