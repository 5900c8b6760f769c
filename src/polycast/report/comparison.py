"""The numbers behind the pictures: a result and its model, on a box."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.errors import InputError
from polycast.importers import ModelSource
from polycast.ir.polynomial_instructions import list_corners
from polycast.polynomial.box import Box, BoxLike, Region, as_box, get_box_bounds
from polycast.polynomial.calculus import change_basis
from polycast.polynomial.distributions import Uniform, expand_powers
from polycast.polynomial.evaluation import build_evaluator, evaluate_representation
from polycast.polynomial.reduction import truncate
from polycast.polynomial.representation import Representation, ResultLike, as_representation
from polycast.polynomial.statistics import Statistics
from polycast.report.model_matching import match_model
from polycast.report.sampled_statistics import SampledStatistics

SAMPLE_COUNT = 4096
RELATIVE_ERROR_LIMIT = 0.01  # of the model's range: the error allowed in a box that is chosen


class Comparison:
    """A result and its model, sampled once. Pass it to several plots in place of the result.

    Parameters
    ----------
    result : result or trained machine
    model : anything that `load_model` takes, optional
        For a multilinear polynomial, any black box: it is compared on the corners.
    box : Box, optional
        By default the result's region, or the box around the data of a fit. A Taylor polynomial
        has none, so the widest centre ± 2^k is chosen in which the error stays under 1% of the
        model's range.

    Attributes
    ----------
    points : ndarray of shape (n, inputs)
        Seeded samples, a quarter of them corners.
    truth, errors : ndarray of shape (n, outputs)
        The model at those points, and its distance from the result.

    Raises
    ------
    InputError
        If the model's inputs and outputs do not match the result's, or `box` leaves its region.

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> p = pc.taylor(np.exp, at=[0], order=2)
    >>> comparison = pc.report.Comparison(p, np.exp, pc.Box(0, 1))
    >>> comparison.errors.max().round(3)
    np.float64(0.218)
    """

    def __init__(
        self, result: ResultLike, model: ModelSource | None = None, box: BoxLike | None = None
    ) -> None:
        self.representation = p = as_representation(result, partial=True)
        self._complete = replace(p, complete=True)  # the known orders, as a polynomial of their own
        self.evaluate_result = build_evaluator(self._complete)
        if model is not None and getattr(result, "background_count", 1) > 1:
            raise InputError("This result is a mean over a background. Report it without a model.")
        self.model = None if model is None else match_model(model, p)
        known_box = p.box or p.data_box if box is None else as_box(box, p.input_names)
        self.is_box_chosen = known_box is None
        accurate_box = self._find_accurate_box() if self.is_box_chosen and self.model else None
        self.is_box_accurate = accurate_box is not None
        self.box = known_box or accurate_box or Box(p.centers[0] - 1, p.centers[0] + 1)
        self.region: Region = self.box
        if p.region is not None and p.box == self.box:
            self.region = p.region
        elif p.region is not None:
            lowers, uppers = get_box_bounds(p.region)
            is_inside = ((lowers <= self.box.lower) & (self.box.upper <= uppers)).all(axis=1)
            if p.corners is not None or not is_inside.any():
                raise InputError("This result holds only on its own box. Omit box.")

    def evaluate_model(self, points: Floats) -> Floats:
        """Map (n, inputs) to (n, outputs), in the result's order."""
        if self.model is None:
            raise InputError("This plot compares with the model. Give it as `model`.")
        return self.model(points)

    def compute_errors(self, points: Floats) -> Floats:
        """Return the (n, outputs) |model - result|; infinite where either is undefined."""
        return _compute_distance(self.evaluate_model(points), self.evaluate_result(points))

    @cached_property
    def points(self) -> Floats:
        return _sample_region(self.region, SAMPLE_COUNT, self.representation.terms.multilinear)

    @cached_property
    def truth(self) -> Floats:
        return self.evaluate_model(self.points)

    @cached_property
    def errors(self) -> Floats:
        return _compute_distance(self.truth, self.evaluate_result(self.points))

    @cached_property
    def errors_by_order(self) -> Floats:
        """(order + 1, outputs): the largest sampled error of the result, cut at each order."""
        p = self._complete.with_coefficients(self._complete.coefficients)
        errors = []
        for order in range(p.order):
            if p.box is not None and p.corners is None:
                reduced = _project_to_order(p.add_divisors(), order)
            elif p.terms.multilinear:  # with every order present, it is quicker to tabulate
                reduced = truncate(p, order).with_terms(p.terms)
            else:
                reduced = truncate(p, order)
            values = evaluate_representation(reduced, self.points)
            errors.append(_compute_distance(self.truth, values).max(axis=0))
        return np.array([*errors, self.errors.max(axis=0)])

    @property
    def has_sampled_statistics(self) -> bool:
        return bool(self.representation.stages)

    @cached_property
    def statistics(self) -> Statistics | SampledStatistics:
        """Of the result, for uniform inputs."""
        if self.has_sampled_statistics:
            return SampledStatistics(self.evaluate_result, self.region)
        return Statistics(self._complete, None if self._complete.terms.multilinear else self.box)

    @cached_property
    def center(self) -> Floats:
        """The centre of the box; of a union, that of its middle box."""
        lowers, uppers = get_box_bounds(self.region)
        return Box(lowers[len(lowers) // 2], uppers[len(lowers) // 2]).center

    def rank_inputs(self, output: int, max_count: int) -> Indices:
        """Return the inputs that vary in the box, by descending total Sobol index."""
        fractions = np.nan_to_num(self.statistics.total[:, output])
        ranked = np.argsort(-fractions.round(12), kind="stable")
        varying = ranked[self.box.width[ranked] > 0]
        return varying[:max_count] if len(varying) else ranked[:1]

    def _find_accurate_box(self) -> Box | None:
        center = self.representation.centers[0]
        for radius in 2.0 ** np.arange(4, -21, -1):
            box = Box(center - radius, center + radius)
            points = _sample_region(box, SAMPLE_COUNT // 16, corners_only=False)
            with np.errstate(all="ignore"):
                values = self.evaluate_model(points)
                limits = RELATIVE_ERROR_LIMIT * np.ptp(values, axis=0)
                limits += 1e-12 * np.abs(values).max(axis=0)
                if (_compute_distance(values, self.evaluate_result(points)) <= limits).all():
                    return box
        return None


def _sample_region(region: Region, count: int, corners_only: bool) -> Floats:
    """A quarter of the points are corners, where errors tend to peak; the rest are uniform."""
    lowers, uppers = get_box_bounds(region)
    if corners_only and 2 ** lowers.shape[1] <= 2 * count:
        return list_corners(lowers.shape[1]).astype(np.float64)
    points, corner_count = region.sample(count), count if corners_only else count // 4
    boxes = np.arange(corner_count) % len(lowers)  # the order in which a union is sampled
    lower, upper = lowers[boxes], uppers[boxes]
    points[:corner_count] = np.where(points[:corner_count] < lower / 2 + upper / 2, lower, upper)
    return points


def _compute_distance(a: Floats, b: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf)


def _project_to_order(p: Representation, order: int) -> Representation:
    """Return each piece's least-squares polynomial of `order`: cut in the Legendre basis."""
    lower, upper = p.get_piece_bounds()
    radii, midpoints = np.where(upper > lower, upper / 2 - lower / 2, 1), lower / 2 + upper / 2

    def expand(i: int, size: int) -> Floats:
        return expand_powers(
            Uniform(-radii[:, i], radii[:, i]), (p.centers - midpoints)[:, i], size
        )

    terms, inputs = p.terms.with_order(order), p.terms.variables
    legendre = change_basis(p.terms, p.coefficients, inputs, lambda i: expand(i, p.order))
    retained = legendre[:, : terms.count_terms()]
    powers = change_basis(terms, retained, inputs, lambda i: np.linalg.inv(expand(i, order)))
    return p.with_coefficients(powers, terms=terms)
