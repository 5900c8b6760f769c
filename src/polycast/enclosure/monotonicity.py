"""Proofs that a piecewise polynomial never decreases, or never increases, along one input.

It does not if its derivative has that sign on each piece, and its jump has that sign on each face
between two pieces.
"""

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import ROUNDING_ERROR, compute_midpoint, inflate_bound
from polycast.polynomial.calculus import count_shift_roundings, differentiate, shift_center
from polycast.polynomial.magnitudes import bound_monomials, bound_radii
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import TermSet

MAX_VALUES = 2**24  # coefficients shifted in one proof


def prove_monotone(p: Representation, input_index: int, output_index: int, sign: int) -> bool:
    """Test that sign · y[output_index] never decreases as x[input_index] grows in the box.

    `p` has no optional stage, and pieces that touch along that input share a whole face.
    """
    assert not p.stages and p.cells is None
    p = p.add_divisors()
    p = p.with_coefficients(sign * p.coefficients[..., [output_index]], output_names=("y",))
    lower, upper = p.get_piece_bounds()
    slope = differentiate(p, input_index)
    if p.n_pieces == 1 and not slope.coefficients.any():
        return True
    if not _prove_positive(slope, np.arange(p.n_pieces)[:, None], np.ones(1), lower, upper):
        return False
    if p.n_pieces == 1:
        return True
    is_axis = np.arange(p.n_inputs) == input_index
    upper_faces = {
        face.tobytes(): k
        for k, face in enumerate(np.hstack([np.where(is_axis, upper, lower), upper]) + 0.0)
    }
    above = np.flatnonzero(lower[:, input_index] > lower[:, input_index].min())
    face_lower, face_upper = lower[above], np.where(is_axis, lower, upper)[above]
    below = np.array(
        [upper_faces.get(face.tobytes(), -1) for face in np.hstack([face_lower, face_upper]) + 0.0],
        np.int64,
    )
    return bool((below >= 0).all()) and _prove_positive(
        p, np.c_[above, below], np.array([1.0, -1.0]), face_lower, face_upper
    )


def _prove_positive(
    p: Representation, pieces: Indices, weights: Floats, lower: Floats, upper: Floats
) -> bool:
    """Test that Σ_r weights[r] · (piece pieces[k, r]) > 0 on each box k, by bisection. About the
    centre of a box, the sum is at least its constant term minus the sizes of the others."""
    rounding, value_count = (count_shift_roundings(p.terms) + 3) * ROUNDING_ERROR, 0
    while len(pieces):
        if (value_count := value_count + pieces.size * p.terms.count_terms()) > MAX_VALUES:
            return False
        centers = compute_midpoint(lower, upper)
        radii = bound_radii(centers, lower, upper)
        total, magnitudes = np.zeros((2, len(pieces), p.terms.count_terms()))
        for column, weight in zip(pieces.T, weights, strict=True):
            coefficients, shifts = p.coefficients[column], centers - p.centers[column]
            total += weight * shift_center(p.terms, coefficients, shifts)[..., 0]
            magnitudes += shift_center(p.terms, np.abs(coefficients), np.abs(shifts))[..., 0]
        monomials = bound_monomials(p.terms, radii)
        sizes = np.abs(total) * monomials
        errors = rounding * (magnitudes * monomials).sum(axis=1)  # allowance: monotone_shift
        if (total[:, 0] <= errors).any():
            return False
        is_open = total[:, 0] <= inflate_bound(sizes[:, 1:].sum(axis=1) + errors)
        axes = _weigh_inputs(p.terms, sizes[is_open], p.n_inputs).argmax(axis=1)
        is_split = np.arange(p.n_inputs) == axes[:, None]
        lower, upper, centers = lower[is_open], upper[is_open], centers[is_open]
        lower = np.vstack([lower, np.where(is_split, centers, lower)])
        upper = np.vstack([np.where(is_split, centers, upper), upper])
        pieces = np.tile(pieces[is_open], (2, 1))
    return True


def _weigh_inputs(terms: TermSet, sizes: Floats, input_count: int) -> Floats:
    """Return (boxes, inputs): how much of the terms' sizes each input's width accounts for."""
    return sizes @ terms.build_exponents(input_count)
