"""The polynomials that a model is compared with, in the variables of a proof."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import TooLargeError
from polycast.base.rounding import ROUNDING_ERROR, compute_center_radius, inflate_bound
from polycast.polynomial import terms
from polycast.polynomial.basis import get_chains, substitute_affine
from polycast.polynomial.magnitudes import bound_evaluation_error, bound_radii, bound_rounding_error
from polycast.polynomial.term_set import DenseTermSet

MAX_TABLE_SIZE = 50_000_000


class Reference(NamedTuple):
    """On piece k, the user's polynomial is within slack[k] of these coefficients (terms, outputs)
    of offsets from centers[k], whether it is taken exactly or evaluated in float64."""

    coefficients: Floats
    centers: Floats
    order: int
    slack: Floats

    def rescale_to_cells(
        self, pieces: Indices, center: Floats, radius: Floats
    ) -> tuple[Floats, Floats]:
        """Return (cells, outputs, terms) in t = (x - center) / radius, and their errors."""
        coefficients, shifts = self.coefficients[pieces], center - self.centers[pieces]
        n_variables, reach = center.shape[1], inflate_bound(np.abs(shifts) + radius)
        count = n_variables * (self.order + 2) + 3 * self.order  # the shifts are rounded too
        term_set = DenseTermSet(tuple(range(n_variables)), self.order)
        error = bound_rounding_error(term_set, coefficients, reach, count)  # allowance: rescale
        error = inflate_bound(error + self.slack[pieces])
        return substitute_affine(coefficients, shifts, radius, self.order), error

    def evaluate_points(self, pieces: Indices, points: Floats) -> Floats:
        """(cells, n, variables) -> (cells, n, outputs), without the slack."""
        offsets = points - self.centers[pieces, None]
        count = offsets.shape[0] * offsets.shape[1]
        monomials = terms.evaluate_monomials(offsets.reshape(count, -1), self.order)
        return monomials.reshape(*offsets.shape[:2], -1) @ self.coefficients[pieces]


def build_zero_reference(n_variables: int, n_outputs: int) -> Reference:
    zeros = np.zeros((1, n_outputs))
    return Reference(zeros[None], np.zeros((1, n_variables)), 0, zeros)


def build_reference(
    coefficients: Floats,
    centers: Floats,
    order: int,
    inputs: Indices,
    lower: Floats,
    upper: Floats,
    variables: Indices,
) -> Reference:
    """Convert (pieces, terms, outputs) polynomials in the model's `inputs`, on (pieces, model
    inputs) boxes. An input that is not among `variables` is fixed at its interval's midpoint."""
    term_set, v = DenseTermSet(tuple(range(len(inputs))), order), len(variables)
    if terms.count_terms(v, order) * (v + 64) > MAX_TABLE_SIZE:
        raise TooLargeError(
            f"Order {order} in {v:,} varying inputs is past the limit for a proof, where terms × "
            f"(inputs + 64) is at most {MAX_TABLE_SIZE:,}. Lower the order, or fix more inputs."
        )
    lower, upper = lower[:, inputs], upper[:, inputs]
    reach = bound_radii(centers, lower, upper)
    slack = bound_evaluation_error(term_set, coefficients, reach)  # allowance: evaluation
    if np.array_equal(inputs, variables):
        return Reference(coefficients, centers, order, slack)

    free = np.isin(inputs, variables)
    indices = np.where(free, np.searchsorted(variables, inputs), 0)
    count = terms.check_term_count(v, order, coefficients[:, 0].size)
    parent, variable = terms.get_parents(len(inputs), order)
    targets = np.zeros(len(parent), np.int64)  # each term without its fixed inputs
    for degree in range(1, order + 1 if v else 0):
        rows = terms.get_degree_slice(len(inputs), degree)
        last, parent_targets = variable[rows], targets[parent[rows]]
        targets[rows] = np.where(
            free[last], get_chains(v, order).raised[indices[last], parent_targets], parent_targets
        )
    midpoints, half_widths = compute_center_radius(lower, upper)
    offsets = midpoints - centers
    reduced = np.zeros((len(centers), count, coefficients.shape[2]))
    factors = terms.evaluate_monomials(np.where(free, 1.0, offsets), order)
    np.add.at(reduced.swapaxes(0, 1), targets, (coefficients * factors[..., None]).swapaxes(0, 1))

    # Moving the fixed inputs changes the polynomial by no more than it changes its majorant.
    inner = np.where(free, reach, np.abs(offsets))
    outer = np.where(free, reach, (inner + half_widths) * (1 + 4 * ROUNDING_ERROR))
    inner_majorant, outer_majorant = (
        np.einsum("pt,pto->po", terms.evaluate_monomials(x, order), np.abs(coefficients))
        for x in (inner, outer)
    )
    count = 3 * (len(parent) + 2 * order + 2)  # for `reduced`, and for each majorant
    slack += bound_rounding_error(term_set, coefficients, outer, count)  # allowance: fixed_inputs
    new_centers = np.zeros((len(centers), v))
    new_centers[:, indices[free]] = centers[:, free]
    return Reference(
        reduced, new_centers, order, inflate_bound(slack + np.abs(outer_majorant - inner_majorant))
    )
