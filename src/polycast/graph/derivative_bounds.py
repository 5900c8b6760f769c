"""Bounds on |f⁽ᵏ⁾| / k! over an interval [lo, hi], for k >= 1, that function records share.

They are compiled, so they take scalars and use only `math` and each other. Their own rounding
does no harm, because callers apply `inflate_bound`. `a` and `b` are the record's parameters.
"""

import math


def compute_distance(lo: float, hi: float) -> float:
    """Return the smallest |u| on the interval."""
    return max(lo, -hi, 0.0)


def compute_factorial(k: int) -> float:
    product = 1.0
    for factor in range(2, k + 1):
        product *= factor
    return product


def bound_constant(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return 0.0


def bound_unit_slope(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return 1.0 if k == 1 else 0.0


def bound_exp(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return math.exp(hi) / compute_factorial(k)


def bound_sin(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return 1 / compute_factorial(k)


def bound_cosh(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return math.cosh(max(-lo, hi)) / compute_factorial(k)


def bound_log(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return (1 / lo) ** k / k


def bound_log1p(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return bound_log(k, 1 + lo, 1 + hi, a, b)


def bound_reciprocal(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return (1 / compute_distance(lo, hi)) ** (k + 1)


def bound_power(k: int, lo: float, hi: float, a: float, b: float) -> float:
    """For u to the power `a`."""
    binomial = 1.0
    for j in range(k):
        binomial *= abs(a - j) / (j + 1)
    return binomial * max(math.pow(hi if a > k else lo, a - k), 1e-300)


def bound_sqrt(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return bound_power(k, lo, hi, 0.5, b)


def bound_tanh(k: int, lo: float, hi: float, a: float, b: float) -> float:
    d = compute_distance(lo, hi)
    # tanh u = Σ 1 / (u - p) over the poles p = iπ(j + ½), and Σ 1 / |u - p|² = tanh(u) / u.
    by_poles = (1 / math.sqrt(d * d + math.pi**2 / 4)) ** (k - 1) / max(d, 1.0)
    if d < 0.34 * (k + 1):  # the ratio below is over 1/2
        return by_poles
    # tanh u = 1 + 2 Σ (-1)ʲ exp(-2ju); each term of the derivative is at most `ratio` of the last.
    ratio = 2.0**k * math.exp(-2 * d)
    return min(ratio * (4 / compute_factorial(k)), by_poles) if ratio < 0.5 else by_poles


def bound_sigmoid(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return bound_tanh(k, lo / 2, hi / 2, a, b) / 2.0 ** (k + 1)


def bound_softplus(k: int, lo: float, hi: float, a: float, b: float) -> float:
    return math.exp(min(hi, 0.0)) if k == 1 else bound_sigmoid(k - 1, lo, hi, a, b) / k


def bound_erf(k: int, lo: float, hi: float, a: float, b: float) -> float:
    # Cramér's inequality for Hermite polynomials: |H_n(u)| <= 1.09 √(2ⁿ n!) exp(u² / 2).
    hermite = 1.09 * math.sqrt(2.0 ** (k - 1) * compute_factorial(k - 1))
    d = compute_distance(lo, hi)
    return 2 / math.sqrt(math.pi) * hermite / compute_factorial(k) * math.exp(-d * d / 2)


def bound_atan(k: int, lo: float, hi: float, a: float, b: float) -> float:
    """For atan and asinh, whose derivatives are singular at ±i, no worse than a simple pole."""
    return (1 / math.hypot(1.0, compute_distance(lo, hi))) ** k / k


def bound_asin(k: int, lo: float, hi: float, a: float, b: float) -> float:
    """For asin and acos: (1 - u)^-½ (1 + u)^-½ is majorised by a simple pole at the nearer end."""
    return bound_log(k, 1 - max(-lo, hi), 2.0, a, b)
