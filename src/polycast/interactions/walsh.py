"""The Walsh basis χ_S(z) = Π_{i in S} (1 - 2 z_i), orthonormal under uniform corners."""

import numpy as np

from polycast.base.arrays import Floats
from polycast.interactions.polynomials import shift_origin
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import TermSet


def to_walsh(p: Representation) -> Representation:
    """Compute Walsh coefficients from Möbius ones: centre on 1/2, then use z - 1/2 = -χ / 2."""
    p = p.add_divisors()
    spectrum = p.coefficients[0].copy()
    shift_origin(p.terms, spectrum, 0.5)
    _scale_by_size(p.terms, spectrum, -0.5)
    return p.with_coefficients(spectrum[None])


def from_walsh(spectrum: Representation) -> Representation:
    spectrum = spectrum.add_divisors()
    coefficients = spectrum.coefficients[0].copy()
    _scale_by_size(spectrum.terms, coefficients, -2.0)
    shift_origin(spectrum.terms, coefficients, -0.5)
    return spectrum.with_coefficients(coefficients[None])


def sum_energy_by_order(spectrum: Representation) -> Floats:
    """Sum the squares of each order: (order + 1, outputs). By Parseval, they add up to E f²."""
    rows = map(spectrum.terms.get_degree_slice, range(spectrum.order + 1))
    return np.array([np.einsum("ij,ij->j", *[spectrum.coefficients[0, part]] * 2) for part in rows])


def _scale_by_size(terms: TermSet, values: Floats, factor: float) -> None:
    for size in range(1, terms.order + 1):
        values[terms.get_degree_slice(size)] *= factor**size
