"""A polynomial map that is defined at every point."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.result import Result
from polycast.base.arrays import Floats, Indices, as_count, as_floats, as_names, as_points
from polycast.base.errors import InputError, TooLargeError
from polycast.base.symbolic import find_symbolic, stack_symbolic
from polycast.parallel.device import require_cpu
from polycast.polynomial import storage, terms
from polycast.polynomial.box import Box
from polycast.polynomial.domain import require_near_data
from polycast.polynomial.evaluation import Evaluator, build_dense_evaluator, build_evaluator
from polycast.polynomial.frozen import freeze_array
from polycast.polynomial.representation import Kink, Representation
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.vectors import as_named_vector, as_vector


class Polynomial(Result):
    """y = Σ_t coefficients[t] · (x - center) ** exponents[t], for absolute inputs x.

    Terms go by degree, and within a degree by their last input: 1; x0, x1; x0², x0·x1, x1².

    Parameters
    ----------
    coefficients : array_like of shape (terms, outputs) or (terms,)
        Every term up to some order. `from_terms` takes a selection, in any order.
    center : array_like of shape (inputs,)
    input_names, output_names : list of str, optional
        By default x0, x1, ... and y0, y1, ...

    Attributes
    ----------
    coefficients : ndarray of shape (terms, outputs)
    center : ndarray of shape (inputs,)
    exponents : ndarray of shape (terms, inputs)
    held : dict
        The values at which the model's other inputs are fixed, by name.
    kinks : tuple of Kink
        The operations that were on a kink at the centre of a Taylor expansion.

    Raises
    ------
    InputError
        If a number is not finite, or no order has that many terms.

    Examples
    --------
    >>> import polycast as pc
    >>> p = pc.Polynomial([1, 0, 3], center=[2])
    >>> print(p)
    y0 = 1 + 3*(x0 - 2)^2
    >>> p([3.0])
    array([4.])
    """

    kind = "polynomial"

    def __init__(
        self,
        coefficients: ArrayLike,
        center: ArrayLike,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
    ) -> None:
        names = {"input_names": input_names, "output_names": output_names}
        fields = {"coefficients": coefficients, "center": center, **names}
        vars(self)["representation"] = storage.unpack_polynomial(fields)

    @classmethod
    def unchecked(
        cls,
        coefficients: Floats,
        center: Floats,
        order: int,
        input_names: tuple[str, ...],
        output_names: tuple[str, ...],
        **attributes: object,
    ) -> Self:
        """Take ownership of dense C-ordered arrays that are known to agree, in a microsecond.

        `attributes` may be `held`, `kinks`, and `_estimate_noise`, a function that gives `noise`.
        The representation is built on first use.
        """
        coefficients.setflags(write=False)
        center.setflags(write=False)
        self = cls.__new__(cls)
        fields = self.__dict__
        fields["coefficients"], fields["center"], fields["order"] = coefficients, center, order
        fields["input_names"], fields["output_names"] = input_names, output_names
        fields |= attributes
        return self

    @cached_property
    def representation(self) -> Representation:  # type: ignore[override]
        term_set = DenseTermSet(tuple(range(self.n_inputs)), self.order)
        arrays = self.coefficients[None], self.center[None]
        names, held, kinks = (self.input_names, self.output_names), dict(self.held), self.kinks
        noise = vars(self).pop("_estimate_noise", lambda: None)()
        return Representation(
            term_set, *arrays, *names, fixed_inputs=held, kinks=kinks, noise=noise
        )

    @cached_property
    def _evaluate(self) -> Evaluator:
        if "representation" in vars(self):
            return build_evaluator(self.representation)
        return build_dense_evaluator(self.coefficients, self.center, self.order)

    @classmethod
    def from_terms(
        cls, exponents: ArrayLike, coefficients: ArrayLike, center: ArrayLike = 0.0, **names: Any
    ) -> Self:
        """Build a polynomial from some terms, in any order.

        Parameters
        ----------
        exponents : array_like of shape (k, inputs)
        coefficients : array_like of shape (k, outputs) or (k,)
        center : float or array_like of shape (inputs,)
        **names
            `input_names` and `output_names`.

        Examples
        --------
        >>> import polycast as pc
        >>> print(pc.Polynomial.from_terms([[1, 1], [0, 0]], [2, 5]))
        y0 = 5 + 2*x0*x1
        """
        powers, values = _as_exponents(exponents), as_floats(coefficients, "coefficients")
        if powers.ndim != 2 or values.shape[:1] != powers.shape[:1]:
            raise InputError(
                "Give (k, inputs) exponents and (k, outputs) coefficients; got shapes "
                f"{powers.shape} and {values.shape}."
            )
        n_inputs, order = powers.shape[1], int(powers.sum(axis=1).max(initial=0))
        count = terms.check_term_count(n_inputs, order, int(np.prod(values.shape[1:])))
        dense = np.zeros((count, *values.shape[1:]))
        np.add.at(dense, terms.rank_exponents(powers), values)
        return cls(dense, as_vector(center, n_inputs, "center"), **names)

    @cached_property
    def coefficients(self) -> Floats:
        return np.asarray(self.representation.coefficients[0])

    @property
    def n_terms(self) -> int:
        return len(self.coefficients)

    @cached_property
    def center(self) -> Floats:
        return np.asarray(self.representation.centers[0])

    @cached_property
    def exponents(self) -> Indices:
        return freeze_array(self.representation.terms.build_exponents(self.n_inputs))

    @cached_property
    def held(self) -> dict[str, float]:
        return dict(self.representation.fixed_inputs) if "representation" in vars(self) else {}

    @property
    def box(self) -> Box | None:
        return self.representation.data_box if "representation" in vars(self) else None

    @cached_property
    def kinks(self) -> tuple[Kink, ...]:
        return self.representation.kinks if "representation" in vars(self) else ()

    @overload
    def __call__(self, points: Result | Sequence[Result]) -> Result: ...
    @overload
    def __call__(
        self, points: ArrayLike, extrapolate: bool = False, *, device: str = "cpu"
    ) -> Floats: ...

    def __call__(self, points: Any, extrapolate: bool = False, *, device: str = "cpu") -> Any:
        """Evaluate at points.

        Called on polynomials it composes, and inside a NumPy function that is being loaded it
        becomes part of that model.

        Parameters
        ----------
        points : array_like of shape (n, inputs) or (inputs,)
            A data frame is matched by name.
        extrapolate : bool
            Accept points far outside the data of a fit, and columns that move a `held` input.
        device : {"cpu"}

        Returns
        -------
        ndarray of shape (n, outputs), or (outputs,) at one point
        """
        if device != "cpu":
            require_cpu(device)
        if type(points) is not np.ndarray or points.dtype.hasobject:
            parts = points[: self.n_inputs] if isinstance(points, list | tuple) else [points]
            if any(isinstance(part, Result) for part in parts):
                return self.compose(points)
            if find_symbolic(parts) is not None:
                return self.to_model()(stack_symbolic(points))
        array, single = as_points(points, self.input_names, fixed={} if extrapolate else self.held)
        if self.box is not None and not extrapolate:
            require_near_data(self.representation, array)
        values = self._evaluate(array)
        return values[0] if single else values

    def coefficient(self, exponents: Sequence[int]) -> Floats:
        """Return the (outputs,) coefficient of (x - center) ** exponents; zero if it is absent."""
        powers = np.atleast_1d(_as_exponents(exponents))
        if powers.shape != (self.n_inputs,):
            raise InputError(f"Give {self.n_inputs} exponents, one per input; got {exponents!r}.")
        if powers.sum() <= self.order:
            factors = np.repeat(np.arange(self.n_inputs), powers)
            if (index := self.representation.terms.find_term(factors.tolist())) is not None:
                return np.array(self.coefficients[index])
        return np.zeros(self.n_outputs)

    def derivative_matrix(self, degree: int) -> Floats:
        """Return (outputs, monomials of this degree): the distinct derivatives at the centre."""
        rows = self._get_rows(degree)
        factorials = terms.compute_factorials(self.n_inputs, degree)[rows]
        if not np.isfinite(factorials).all():
            raise InputError(f"{degree}! overflows float64. Use `coefficients` at this degree.")
        return np.asarray(self.representation.to_dense().coefficients[0, rows].T * factorials)

    def derivative_matrices(self) -> list[Floats]:
        """Return [A0, ..., Ad], so that y = [A0 ... Ad] (multinomial_vector ⊙ monomials)."""
        return [self.derivative_matrix(degree) for degree in range(self.order + 1)]

    def multinomial_vector(self, degree: int | None = None) -> Floats:
        """Return 1/α! for every monomial α up to the order, or for those of one degree."""
        terms.check_term_count(self.n_inputs, self.order)
        vector = 1 / terms.compute_factorials(self.n_inputs, self.order)
        return vector if degree is None else vector[self._get_rows(degree)]

    def monomials(self, points: ArrayLike) -> Floats:
        """Return (x - center) ** α for every α up to the order: (n, terms), or (terms,)."""
        array, single = as_points(points, self.input_names)
        terms.check_term_count(self.n_inputs, self.order, len(array))
        values = terms.evaluate_monomials(array - self.center, self.order)
        return values[0] if single else values

    def derivative_tensor(self, degree: int) -> Floats:
        """Return (outputs, inputs, ..., inputs): all derivatives of this degree at the centre."""
        matrix, m = self.derivative_matrix(degree), self.n_inputs
        if m**degree * self.n_outputs > terms.MAX_COEFFICIENTS or degree > 32:
            raise TooLargeError(
                f"The full tensor has {terms.format_count(m**degree * self.n_outputs)} entries on "
                f"{degree + 1} axes. Use derivative_matrix({degree}), which has the distinct ones."
            )
        indices = np.zeros((), np.int64)
        for lower in range(degree):  # each step multiplies every term by every variable
            indices = terms.rank_products(m, lower, 1)[indices] - self._get_rows(lower + 1).start
        return matrix[:, indices]

    def _get_rows(self, degree: int) -> slice:
        if as_count(degree, "degree") > self.order:
            raise InputError(
                f"This polynomial has order {self.order}, so it holds no derivative of degree "
                f"{degree}. Expand to a higher order."
            )
        terms.check_term_count(self.n_inputs, degree)
        return terms.get_degree_slice(self.n_inputs, degree)

    def __repr__(self) -> str:
        return (
            f"Polynomial(order {self.order}, {self.n_inputs} inputs, {self.n_outputs} outputs, "
            f"{self.n_terms} terms)"
        )

    def to_fields(self) -> dict[str, Any]:
        return storage.pack_polynomial(self.representation)

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        return cls.from_representation(storage.unpack_polynomial(fields))


def variables(inputs: int | Sequence[str], center: ArrayLike = 0.0) -> tuple[Polynomial, ...]:
    """Return one polynomial per input, equal to that input.

    Parameters
    ----------
    inputs : int or list of str
        The number of inputs, or their names.
    center : float or array_like of shape (inputs,)
        Polynomials combine only if they have the same centre.

    Returns
    -------
    tuple of Polynomial

    Raises
    ------
    InputError
        If there is no input, or a name repeats.

    Examples
    --------
    >>> import polycast as pc
    >>> x, y = pc.variables(["x", "y"])
    >>> print((x + y) ** 2)
    y0 = x^2 + 2*x*y + y^2
    """
    provided = inputs if isinstance(inputs, list | tuple) else None
    count = as_count(inputs if provided is None else len(provided), "The number of variables", 1)
    terms.check_term_count(count, 1, count)
    names = as_names(provided, count, "x")
    point = as_named_vector(center, names, "center")
    columns = np.column_stack([point, np.eye(count)])[..., None]
    return tuple(Polynomial.unchecked(c, point, 1, names, ("y0",)) for c in columns)


def _as_exponents(exponents: ArrayLike) -> Indices:
    powers = as_floats(exponents, "exponents")
    if not (valid := (powers >= 0) & (powers < 2**31) & (powers == np.floor(powers))).all():
        raise InputError(f"exponents must be whole numbers, 0 or more; got {powers[~valid][0]}.")
    return powers.astype(np.int64)
