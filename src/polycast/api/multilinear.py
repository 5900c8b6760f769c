"""Polynomials on the corners of the unit cube, where z² = z: exact ones and sampled ones."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.polynomial import Polynomial
from polycast.api.result import Result
from polycast.api.set_function import Selection, SetFunction, build_set_function
from polycast.base.arrays import Floats, as_count, as_floats, as_points, require_finite
from polycast.base.errors import InputError
from polycast.fitting.errors import Errors
from polycast.interactions import converters, indices, walsh
from polycast.interactions.converters import Cell
from polycast.interactions.indices import compute_banzhaf_weight, compute_shapley_weight
from polycast.interactions.polynomials import as_binary, compute_subset_values
from polycast.parallel.device import require_cpu
from polycast.polynomial import magnitudes, reduction, subsets
from polycast.polynomial.box import Box
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import SparseTermSet
from polycast.polynomial.storage import pack_terms
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.vectors import as_named_vector

_ORIGIN_FIELDS = "scale", "background_count", "at_cells", "baseline_cells"


class Approximation[T](NamedTuple):
    """A polynomial and, per output, its mean squared distance from the original on the corners."""

    polynomial: T
    mean_squared_error: Floats


class Driver(NamedTuple):
    """A subset's (outputs,) share of the variance, and its mean `effect` over all the corners.

    The effect is the Banzhaf interaction index. A constant output's shares are undefined: NaN.
    """

    subset: tuple[int, ...]
    names: tuple[str, ...]
    share: Floats
    effect: Floats


class MultilinearBase(SetFunction, Result):
    """y = Σ_S coefficients[S] · Π_{i in S} z_i, for z in {0, 1}^inputs.

    z_i = 1 stands for the model's input `at[i]`, and z_i = 0 for `baseline[i]`. Unless `complete`,
    the orders above `order` were left out, and whatever depends on them is refused.

    Attributes
    ----------
    at, baseline : ndarray of shape (inputs,)
        A feature that is a label or is missing is recorded as 1 and 0; a background, as its mean.
    at_cells, baseline_cells : tuple or None
        The same as the model took them: numbers, labels, or None for a missing cell.
        `baseline_cells` is None for a background.
    background_count : int
        The number of baseline rows over which the model is averaged.
    scale : {"prediction", "probability", "margin"} or None
        Which output of the model is explained.
    """

    scale: str | None = None
    background_count: int = 1
    at_cells: tuple[Cell, ...] | None = None
    baseline_cells: tuple[Cell, ...] | None = None

    @property
    def at(self) -> Floats:
        assert self.representation.corners is not None
        return np.asarray(self.representation.corners[1])

    @property
    def baseline(self) -> Floats:
        assert self.representation.corners is not None
        return np.asarray(self.representation.corners[0])

    def __call__(self, points: ArrayLike, *, device: str = "cpu") -> Floats:
        """Evaluate at rows of zeros and ones: (n, inputs) -> (n, outputs), or one such row."""
        require_cpu(device)
        array, is_single = as_points(points, self.input_names)
        present = as_binary(
            array, self.input_names, "Use 1 for present and 0 for absent, or call `extension`."
        )
        counts = present.sum(axis=1)
        if not self.complete and counts.max(initial=0) > self.order:
            raise InputError(
                f"A point with {counts.max()} features present needs the orders above "
                f"{self.order}, which were not computed. Raise max_order, or call truncate(order) "
                "for the polynomial of the low orders alone."
            )
        is_tabulated = isinstance(self.representation.terms, DenseTermSet) and (
            counts.max(initial=0) <= self.order
        )
        if is_tabulated and np.exp2(counts).sum() > 4 * self.n_terms:
            values = self.values()[subsets.rank_masks(present)]  # cheaper to tabulate
        else:
            values = self._evaluate(array)
        return values[0] if is_single else values

    def extension(self, points: ArrayLike) -> Floats:
        """Compute the mean value if feature i is present with the probability `points[i]`."""
        self.require_complete("The value between the corners")
        array, is_single = as_points(points, self.input_names)
        require_finite(array, "points")
        values = self._evaluate(array)
        return values[0] if is_single else values

    def values(self) -> Floats:
        """Compute the (terms, outputs) value with exactly each term's features present."""
        return compute_subset_values(self.representation)

    def to_polynomial(self) -> Polynomial:
        """Return the same terms as a `Polynomial` in z."""
        self.require_complete("A Polynomial")
        p = self.representation
        if isinstance(p.terms, DenseTermSet):
            return Polynomial.from_representation(p.to_dense())
        terms = SparseTermSet(p.terms.variables, p.terms.list_factors())
        return Polynomial.from_representation(replace(p, terms=terms, box=None, corners=None))

    def shapley(self) -> Floats:
        """Compute the (inputs, outputs) Shapley values, which add up to b(1, ...) - b(0, ...)."""
        self.require_complete("A Shapley value")
        return indices.compute_feature_values(self.representation, compute_shapley_weight)

    def banzhaf(self) -> Floats:
        """Compute each feature's mean effect over all settings of the others: (inputs, outputs)."""
        self.require_complete("A Banzhaf value")
        return indices.compute_feature_values(self.representation, compute_banzhaf_weight)

    def shapley_interactions(self, order: int = 2) -> SetFunction:
        """Compute the Shapley interaction index (Grabisch and Roubens) of subsets up to `order`."""
        return self._compute_indices(compute_shapley_weight, order)

    def banzhaf_interactions(self, order: int = 2) -> SetFunction:
        """Compute the Banzhaf interaction index of each subset up to `order`."""
        return self._compute_indices(compute_banzhaf_weight, order)

    def _compute_indices(self, weight: indices.IndexWeight, order: int) -> SetFunction:
        self.require_complete("An interaction index")
        p = indices.compute_interaction_indices(
            self.representation, weight, as_count(order, "order")
        )
        return SetFunction.from_representation(p)

    def walsh(self) -> SetFunction:
        """Compute the coefficient of Π_{i in S} (1 - 2 z_i) for each subset S."""
        self.require_complete("The Walsh spectrum")
        return SetFunction.from_representation(walsh.to_walsh(self.representation))

    def drivers(
        self, count: int = 10, min_order: int = 1, output: Selection | None = None
    ) -> list[Driver]:
        """List the subsets that explain most of the variance over the corners.

        `largest` ranks coefficients, which are effects next to the baseline and grow with their
        order where a model is rough. This ranks what matters on the whole cube.

        Parameters
        ----------
        count : int
        min_order : int
            The size of the smallest subset to list.
        output : int or str, optional
            The output to rank by; by default, whichever gives a subset its largest share.
        """
        spectrum = self.walsh().representation
        values = spectrum.coefficients[0]
        deviation = np.sqrt(np.einsum("ij,ij->j", values[1:], values[1:]))
        varies = deviation > magnitudes.estimate_rounding_noise(values[0])
        scaled = spectrum.with_coefficients(
            values[None] * (varies / np.where(varies, deviation, 1))
        )
        ranked = SetFunction.from_representation(scaled).largest(
            count, as_count(min_order, "min_order", 1), output
        )
        return [
            Driver(
                subset, names, np.where(varies, x**2, np.nan), x * deviation * (-2.0) ** len(subset)
            )
            for subset, names, x in ranked
        ]

    def variance_by_order(self) -> Floats:
        """Compute each order's part of the variance on the corners: (order + 1, outputs)."""
        energy = walsh.sum_energy_by_order(self.walsh().representation)
        noise, energy[0] = magnitudes.estimate_rounding_noise(np.sqrt(energy[0])), 0
        return np.asarray(energy * (np.sqrt(energy.sum(axis=0)) > noise))

    def best_approximation(self, order: int) -> Approximation[Self]:
        """Compute the polynomial of this order with the least mean squared error on the corners."""
        spectrum, order = self.walsh().representation, as_count(order, "order")
        error = walsh.sum_energy_by_order(spectrum)[order + 1 :].sum(axis=0)
        return Approximation(
            self._wrap(walsh.from_walsh(reduction.truncate(spectrum, order))), error
        )

    def to_shap(self, output: int | str | None = None) -> Any:
        """Convert the Shapley values to a `shap.Explanation`, for shap's plots.

        Parameters
        ----------
        output : int or str, optional
            The output to convert. By default all, along a last axis if there are several.

        Raises
        ------
        MissingExtraError
            If shap is not installed.
        """
        return converters.build_shap_explanation(
            self.shapley()[None], self[()][None], [self.at_cells or tuple(self.at)],
            self.input_names, self.output_names, output,
        )[0]  # fmt: skip

    def to_shapiq(
        self, order: int = 2, index: str = "k-SII", output: int | str | None = None
    ) -> Any:
        """Convert to shapiq's `InteractionValues`, for its plots.

        Parameters
        ----------
        order : int
            The size of the largest subsets.
        index : {"k-SII", "SII", "BII", "Moebius"}
            At order 1, the first two are Shapley values and the third Banzhaf values.
        output : int or str, optional
            Required if there are several outputs.

        Raises
        ------
        MissingExtraError
            If shapiq is not installed.
        """
        self.require_complete("A conversion to shapiq")
        order = as_count(order, "order", 1)
        return converters.build_interaction_values(self.representation, order, index, output)

    def to_fields(self) -> dict[str, Any]:
        names = "coefficients", "complete", "at", "baseline", *_ORIGIN_FIELDS
        return pack_terms(self.representation) | {name: getattr(self, name) for name in names}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        names = "coefficients", "input_names", "output_names", "complete"
        p = build_set_function(
            **{name: fields[name] for name in names}, factors=fields.get("factors")
        )
        origin = {name: fields[name] for name in _ORIGIN_FIELDS if fields.get(name) is not None}
        for name in origin.keys() & {"at_cells", "baseline_cells"}:
            origin[name] = tuple(cell for cell, _ in zip(origin[name], p.input_names, strict=True))
        return cls.from_representation(_add_corners(p, fields["at"], fields["baseline"]), **origin)


class Multilinear(MultilinearBase):
    """A multilinear polynomial that equals its model on the corners, apart from rounding.

    `multilinear` computes one from a model. It has the methods of `MultilinearBase`.

    Parameters
    ----------
    coefficients : array_like of shape (subsets, outputs)
        One row for each subset up to some size: by size, and then in colexicographic order.
    input_names, output_names : sequence of str
    complete : bool
        Whether the larger subsets have the coefficient 0, or an unknown one.
    at, baseline : array_like of shape (inputs,), or float
        What 1 and 0 stand for.

    Raises
    ------
    InputError
        If the number of rows is not that of the subsets up to some size.

    Examples
    --------
    >>> import polycast as pc
    >>> b = pc.Multilinear([1, 2, 0, 4], ["a", "b"])
    >>> b([1, 1]), b.shapley().ravel()
    (array([7.]), array([4., 2.]))
    """

    kind = "multilinear"

    def __init__(
        self,
        coefficients: ArrayLike,
        input_names: Sequence[str],
        output_names: Sequence[str] | None = None,
        complete: bool = True,
        at: ArrayLike = 1.0,
        baseline: ArrayLike = 0.0,
    ) -> None:
        p = build_set_function(coefficients, input_names, output_names, complete)
        vars(self)["representation"] = _add_corners(p, at, baseline)


class SampledMultilinear(MultilinearBase):
    """A sparse multilinear polynomial fitted to samples of a model. It is not exact.

    `multilinear` returns one for a `budget`. It has the methods of `MultilinearBase`, whose values
    are those of this polynomial and so only estimates of the model's.

    Attributes
    ----------
    held_out : Errors or None
        The `r2`, `rms` and `worst` error on a tenth of the samples, of a fit to the others.
        None once the polynomial is changed.

    Examples
    --------
    >>> import polycast as pc
    >>> b = pc.multilinear(lambda Z: Z[:, 3] * Z[:, 20], n_inputs=40, budget=200)
    >>> b.held_out.r2.round(6), b.largest(1)[0].subset
    (array([1.]), (3, 20))
    """

    kind = "sampled_multilinear"
    held_out: Errors | None = None

    def __init__(self) -> None:
        raise InputError("A SampledMultilinear comes from multilinear(model, budget=...).")

    def to_fields(self) -> dict[str, Any]:
        fields = super().to_fields()
        if self.held_out is not None:
            fields |= {"held_out_rows": self.held_out.rows, "held_out": np.stack(self.held_out[1:])}
        return fields

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        self = super().from_fields(fields)
        attributes = self._get_attributes()
        if "held_out" in fields:
            errors = as_floats(fields["held_out"], "held_out").reshape(3, self.n_outputs)
            attributes["held_out"] = Errors(as_count(fields["held_out_rows"], "rows"), *errors)
        return cls.from_representation(replace(self.representation, is_sampled=True), **attributes)


def _add_corners(p: Representation, at: ArrayLike, baseline: ArrayLike) -> Representation:
    require_finite(p.coefficients[0], "coefficients")
    sides = {"baseline": baseline, "at": at}
    corners = [as_named_vector(values, p.input_names, name) for name, values in sides.items()]
    return replace(p, box=Box(np.zeros(p.n_inputs), 1.0), corners=np.stack(corners))
