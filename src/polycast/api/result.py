"""What every kind of result can do. Each method checks its arguments and calls a lower package.

The exports and the report are imported on use, because they are slow to import.
"""

from __future__ import annotations  # so that inspect.signature works without the extras

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.immutable import Immutable
from polycast.base.arrays import (
    Floats,
    as_count,
    as_floats,
    as_indices,
    as_list,
    as_names,
    as_points,
    require_finite,
)
from polycast.base.errors import InputError, SingularityError
from polycast.files.access import PathLike
from polycast.files.archive import Saveable
from polycast.polynomial import arithmetic, calculus, composition, reduction, subsets
from polycast.polynomial.box import Box, BoxLike, as_box
from polycast.polynomial.distributions import InputDistribution
from polycast.polynomial.evaluation import Evaluator, build_evaluator
from polycast.polynomial.representation import Representation, as_representation
from polycast.polynomial.statistics import Statistics
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.text import format_latex, format_text
from polycast.polynomial.tree import Tree
from polycast.polynomial.vectors import as_named_vector, as_vector

if TYPE_CHECKING:
    import casadi
    import jax
    import sympy
    import torch
    from pyomo.core.base.var import VarData
    from pyomo.core.expr.numvalue import NumericValue

    from polycast.graph.cost import Cost
    from polycast.graph.model import Model
    from polycast.importers import ModelSource
    from polycast.report.verdict import Verdict

MAX_CACHED_COEFFICIENTS = 2**22  # of the derivatives that a result keeps
_NO_QUOTIENT = (
    "A polynomial can be divided only by numbers other than 0. For the series of a quotient, give "
    "taylor a function that divides."
)

type Operand = Result | ArrayLike
type Selector = int | str  # an input or an output, by index or by name


class Result(Immutable, Saveable):
    """A dense, piecewise or multilinear polynomial map with named inputs and outputs.

    A result is immutable, and every operation returns a new one. Only `output`, `rename`,
    `truncate`, `drop_small` and `fix` keep an error bound. The operators ``+ - * **``, ``/`` by
    numbers and ``@`` with a matrix act on the outputs.

    Attributes
    ----------
    box : Box or None
        The domain of a piecewise result, or the box around the data of a fit.
    dropped : ndarray of shape (outputs,) or None
        Set by `drop_small`.
    """

    dropped: Floats | None = None
    _classes: ClassVar[dict[str, type[Result]]] = {}

    __array_ufunc__ = None  # so that array * polynomial comes to __rmul__

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Result._classes.setdefault(cls.kind, cls)

    def __call__(self, points: ArrayLike) -> Floats:
        raise NotImplementedError

    @property
    def box(self) -> Box | None:
        return self.representation.data_box

    @cached_property
    def _evaluate(self) -> Evaluator:
        return build_evaluator(self.representation)

    def _get_editable(self, partial: bool = False) -> Representation:
        """Return the representation, unless a change to it would void the proof of a loop."""
        p = as_representation(self, partial)
        if p.proof is not None and p.proof.loop is not None:
            raise InputError(
                "This controller is proved to run its loop, and the change would void that proof. "
                "Call drop_proof() first for a copy that claims nothing."
            )
        return p

    def _wrap(self, p: Representation) -> Self:
        return cast(Self, wrap_result(p))

    def with_coefficients(self, coefficients: ArrayLike) -> Self:
        """Return a copy with other coefficients, and so with no error bound.

        Parameters
        ----------
        coefficients : array_like
            Finite numbers, in the shape of `coefficients`.

        Examples
        --------
        >>> import polycast as pc
        >>> p = pc.Polynomial([1, 2], center=[0])
        >>> print(p.with_coefficients(3 * p.coefficients))
        y0 = 3 + 6*x0
        """
        p, array = self._get_editable(partial=True), as_floats(coefficients, "coefficients")
        shape = p.coefficients.shape
        if array.shape != shape and (1, *array.shape) != shape:
            expected = shape if p.tree is not None else shape[1:]
            raise InputError(f"coefficients must have shape {expected}; got {array.shape}.")
        require_finite(array, "coefficients")
        return self._wrap(p.with_coefficients(array.reshape(shape).copy()))

    def drop_proof(self) -> Self:
        """Return the same function with no error bound and no claim about a closed loop."""
        return self._wrap(self.representation.with_coefficients(self.representation.coefficients))

    # Arithmetic

    def _as_operand(self, other: Operand) -> Representation:
        if isinstance(other, Result):
            return other._get_editable()
        return arithmetic.build_constant(self._get_editable(), other)

    def __add__(self, other: Operand) -> Self:
        return self._wrap(arithmetic.add(self._get_editable(), self._as_operand(other)))

    def __sub__(self, other: Operand) -> Self:
        return self._wrap(arithmetic.add(self._get_editable(), self._as_operand(other), -1.0))

    def __rsub__(self, other: Operand) -> Self:
        return -self + other

    def multiply(self, other: Operand, order: int | None = None) -> Self:
        """Return the product, output by output.

        Parameters
        ----------
        other : result or array_like
            A result with the same inputs, a number, or one number per output.
        order : int, optional
            Omit the terms above this order.
        """
        order = None if order is None else as_count(order, "order")
        return self._wrap(arithmetic.multiply(self._get_editable(), self._as_operand(other), order))

    __radd__, __mul__, __rmul__ = __add__, multiply, multiply

    def __neg__(self) -> Self:
        return self * -1.0

    def __truediv__(self, other: ArrayLike) -> Self:
        divisor = self._as_operand(other)
        if isinstance(other, Result) or not divisor.coefficients.all():
            raise InputError(_NO_QUOTIENT)
        return self._wrap(arithmetic.divide(self._get_editable(), divisor))

    def __rtruediv__(self, other: Operand) -> Self:
        raise InputError(_NO_QUOTIENT)

    def __pow__(self, exponent: int) -> Self:
        exponent = as_count(exponent, "The exponent")
        return self._wrap(arithmetic.raise_to_power(self._get_editable(), exponent))

    def __matmul__(self, matrix: ArrayLike) -> Self:
        return self._wrap(arithmetic.transform_outputs(self._get_editable(), matrix))

    def __rmatmul__(self, matrix: ArrayLike) -> Self:
        return self @ as_floats(matrix, "The matrix").T

    def compose(self, inner: Result | Sequence[Operand], order: int | None = None) -> Result:
        """Return this map applied to `inner`.

        Parameters
        ----------
        inner : result or list
            A result with one output per input of this one, or a list with one entry per input.
        order : int, optional
            Omit the terms above this order.
        """
        order = None if order is None else as_count(order, "order")
        inner = stack(inner) if isinstance(inner, Sequence) else inner
        outer = as_representation(self)
        return wrap_result(composition.compose(outer, as_representation(inner), order))

    def invert(self, order: int | None = None) -> Result:
        """Return the Taylor `Polynomial` of a square map's inverse, about the image of the centre.

        Parameters
        ----------
        order : int, optional
            By default, this result's order.

        Raises
        ------
        SingularityError
            If the Jacobian at the centre is singular.
        """
        p = as_representation(self)
        order = max(p.order, 1) if order is None else as_count(order, "order", 1)
        return wrap_result(composition.invert(p, order))

    # Calculus

    def _find_input(self, selector: Selector) -> int:
        return as_indices([selector], self.input_names, "The input")[0]

    def derivative(self, *inputs: Selector) -> Self:
        """Return the partial derivative in each of `inputs` in turn: (0, 0) is ∂²/∂x0².

        Parameters
        ----------
        *inputs : int or str
            May be omitted if there is only one input.
        """
        if not inputs and self.n_inputs > 1:
            raise InputError("Say which input to differentiate in, or use `gradient`.")
        p = as_representation(self)
        for selector in inputs or (0,):
            p = calculus.differentiate(p, self._find_input(selector))
        return self._wrap(p)

    def gradient(self) -> Self:
        """Return every first derivative as one map: ∂y_j/∂x_i is output j · inputs + i."""
        return self._wrap(calculus.build_gradient(as_representation(self)))

    def jacobian(self, points: ArrayLike, **options: Any) -> Floats:
        """Evaluate the first derivatives.

        Parameters
        ----------
        points : array_like of shape (n, inputs) or (inputs,)
        **options
            As for a call of the result, such as `extrapolate`.

        Returns
        -------
        ndarray of shape (n, outputs, inputs), or (outputs, inputs) at one point
        """
        p = as_representation(self)
        if isinstance(p.terms, DenseTermSet) and p.terms.multilinear and not options:
            array, single = as_points(points, p.input_names)
            require_finite(array, "points")
            slopes = subsets.evaluate_jacobian(p.coefficients[0], p.order, array)
            return slopes[0] if single else slopes
        (gradient,) = self._get_derivatives(1, lambda p: [calculus.build_gradient(p)])
        return self._evaluate_gradient(gradient, points, options)

    def hessian(self, points: ArrayLike, **options: Any) -> Floats:
        """Evaluate the second derivatives.

        Parameters
        ----------
        points : array_like of shape (n, inputs) or (inputs,)
        **options
            As for a call of the result, such as `extrapolate`.

        Returns
        -------
        ndarray of shape (n, outputs, inputs, inputs), or without the first axis at one point
        """

        def build_rows(p: Representation) -> Iterator[Representation]:
            for i in range(p.n_inputs):  # the matrix is symmetric, so row i starts at column i
                yield calculus.build_gradient(calculus.differentiate(p, i), i)

        for i, gradient in enumerate(self._get_derivatives(2, build_rows)):
            row = self._evaluate_gradient(gradient, points, options)
            if i == 0:
                out = np.empty((*row.shape, self.n_inputs))
            out[..., i, i:] = out[..., i:, i] = row
        return out

    @cached_property
    def _derivative_cache(self) -> dict[int, list[Result]]:
        return {}

    def _get_derivatives(
        self, degree: int, build: Callable[[Representation], Iterable[Representation]]
    ) -> Iterable[Result]:
        """Return what `build` yields; cached if small, since a solver asks at every point."""
        if degree in self._derivative_cache:
            return self._derivative_cache[degree]
        p = replace(as_representation(self), clip=None)
        results = map(wrap_result, build(p))
        size = p.n_pieces * p.terms.count_terms(p.order - degree) * p.n_outputs
        if size * p.n_inputs**degree > MAX_CACHED_COEFFICIENTS:
            return results
        return self._derivative_cache.setdefault(degree, list(results))

    def _evaluate_gradient(
        self, gradient: Result, points: ArrayLike, options: Mapping[str, Any]
    ) -> Floats:
        """Return (..., outputs, columns). A multilinear's derivatives exist between corners too."""
        values: Floats = getattr(gradient, "extension", gradient)(points, **options)
        values = values.reshape(
            *values.shape[:-1], self.n_outputs, gradient.n_outputs // self.n_outputs
        )
        if (clip := self.representation.clip) is not None:
            y = self(points, **options)
            values[(y <= clip[0]) | (y >= clip[1])] = 0.0
        return values

    def integral(self, along: Selector) -> Result:
        """Return the indefinite integral that is zero where input `along` is at the centre."""
        p = as_representation(self)
        return wrap_result(calculus.build_antiderivative(p, self._find_input(along)))

    def integrate(self, box: BoxLike | None = None) -> Floats:
        """Integrate over a box. An input whose side has zero width is fixed.

        Parameters
        ----------
        box : Box, optional
            By default, the result's own.

        Returns
        -------
        ndarray of shape (outputs,)
        """
        if box is None:
            self.representation.reject_stages("An integral over the whole region")
        box = self.checked_box(box)
        return self.statistics(box).mean * np.prod(box.width[box.width > 0])

    def recenter(self, center: ArrayLike) -> Result:
        """Return the same function as a `Polynomial` in powers of x - `center`."""
        point = as_named_vector(center, self.input_names, "center")
        p = as_representation(self)
        return wrap_result(
            calculus.recenter(p.to_dense() if p.corners is not None else p, point[None])
        )

    # Smaller polynomials

    def output(self, chosen: Selector | Sequence[Selector]) -> Self:
        """Return one output, or a list of them, with their error bounds."""
        if not (indices := as_indices(chosen, self.output_names, "The output")):
            raise InputError("Choose at least one output.")
        return self._wrap(reduction.select_outputs(self._get_editable(partial=True), indices))

    def rename(
        self, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None
    ) -> Self:
        """Return the same result with other names for the inputs, the outputs or both."""
        p = self.representation
        inputs = as_names(p.input_names if inputs is None else inputs, p.n_inputs, "x")
        outputs = as_names(p.output_names if outputs is None else outputs, p.n_outputs, "y")
        renamed = replace(p, input_names=inputs, output_names=outputs)
        return self.from_representation(renamed, **self._get_attributes())

    def truncate(self, order: int) -> Self:
        """Return the terms up to `order`. The proved size of the others joins the error bound."""
        p, order = self._get_editable(partial=True), as_count(order, "order")
        p = as_representation(self) if order > p.order else replace(p, complete=True)
        return self._wrap(reduction.truncate(p, order))

    def drop_small(self, tolerance: ArrayLike, box: BoxLike | None = None) -> Self:
        """Return a copy without its smallest terms.

        Parameters
        ----------
        tolerance : float or array_like of shape (outputs,)
            The most that the omitted terms may add up to, anywhere on the box.
        box : Box, optional
            By default, the result's own.

        Returns
        -------
        result
            Its `dropped` is the proved size of the omitted terms, which joins the error bound.
        """
        p, box = self._get_editable(), self.checked_box(box)
        limit = as_named_vector(tolerance, p.output_names, "tolerance")
        if (limit < 0).any():
            raise InputError(f"tolerance must be 0 or more; got {limit.min()}.")
        if p.tree is not None and box != p.box:
            raise InputError("A piecewise polynomial has its own box. Leave `box` out.")
        smaller, dropped = reduction.drop_small(p, limit, None if p.tree is not None else box)
        result = self._wrap(smaller)
        return result.from_representation(result.representation, dropped=dropped)

    def fix(self, values: Mapping[Any, float]) -> Self:
        """Return the polynomial of the other inputs.

        Parameters
        ----------
        values : mapping
            The value of each input to fix, by name or index: ``{"mass": 2.0}``.
        """
        if not isinstance(values, Mapping):
            raise InputError('Give the inputs to fix as a dictionary, such as {"x0": 1.5}.')
        indices = as_indices(list(values), self.input_names, "The input")
        numbers = as_vector(list(values.values()), len(indices), "values").tolist()
        fixed = dict(zip(indices, numbers, strict=True))
        return self._wrap(reduction.fix_inputs(self._get_editable(), fixed))

    def checked_box(self, box: BoxLike | None) -> Box:
        """Return `box` with one side per input, in their order; for None, the result's own."""
        box = (self.representation.box or self.box) if box is None else box
        if box is None:
            raise InputError(f"Give a Box(lower, upper) with {self.n_inputs} sides.")
        return as_box(box, self.input_names)

    def statistics(self, inputs: InputDistribution | None = None) -> Statistics:
        """Compute the mean, covariance and Sobol indices in closed form.

        Parameters
        ----------
        inputs : Box, Uniform, Normal, Bernoulli or list, optional
            The independent distribution of all inputs, or of each. By default it is uniform on
            the result's own box, or on a multilinear's corners.

        Returns
        -------
        Statistics

        Examples
        --------
        >>> import polycast as pc
        >>> x, y = pc.variables(["x", "y"])
        >>> (x + 2 * y).statistics(pc.Normal(0, 1)).first_order.ravel().round(3)
        array([0.2, 0.8])
        """
        return Statistics(as_representation(self), inputs)

    # Other tools

    def estimate_cost(self, precision: str = "float") -> Cost:
        """Count the constant data and the operations of the exported C code.

        Parameters
        ----------
        precision : {"float", "double", "int32"}

        Returns
        -------
        Cost
            With `byte_count` and `operation_count`. `Model.estimate_cost` counts in the same way.

        Examples
        --------
        >>> import polycast as pc
        >>> x, y = pc.variables(2)
        >>> (3 * x * y + 1).estimate_cost("float")
        Cost(byte_count=8, operation_count=3)
        """
        from polycast.ir.cost import estimate_cost

        return estimate_cost(as_representation(self), precision)

    def export(self, to: str, path: PathLike | None = None, **options: object) -> str | bytes:
        """Write this result as code or data; `polycast.export.export` lists the options.

        Parameters
        ----------
        to : {"c", "python", "matlab", "onnx", "latex", "json", "csv"}
        path : path, optional
            The file to write.

        Returns
        -------
        str or bytes
            The content of the file; bytes for "onnx".
        """
        from polycast.export import export

        return export(self, to, path, **options)

    def to_model(self, extrapolate: bool = False) -> Model:
        """Convert to a `Model`, which is singular outside the region unless `extrapolate`."""
        from polycast.export.symbolic import to_model

        return to_model(as_representation(self), extrapolate)

    def to_casadi(self, name: str = "polynomial", extrapolate: bool = False) -> casadi.Function:
        """Convert to a closed CasADi function, NaN outside the region unless `extrapolate`."""
        from polycast.export.symbolic import to_casadi

        return to_casadi(as_representation(self), name, extrapolate)

    def to_pyomo(
        self, variables: Iterable[VarData], extrapolate: bool = False
    ) -> list[NumericValue]:
        """Convert one polynomial to a Pyomo expression per output.

        Parameters
        ----------
        variables : indexed Var, or sequence of variables
            One per input. Their bounds are narrowed to the result's box, unless `extrapolate`.
        extrapolate : bool

        Raises
        ------
        InputError
            If the result has several pieces, a clip or a union of boxes.
        """
        from polycast.export.symbolic import to_pyomo

        return to_pyomo(as_representation(self), variables, extrapolate)

    def to_sympy(self, symbols: Sequence[sympy.Expr] | None = None) -> sympy.Matrix:
        """Convert to a SymPy column of expressions, in `symbols` or in the inputs' names."""
        from polycast.export.objects import to_sympy

        return to_sympy(as_representation(self), symbols)

    def to_torch(self, extrapolate: bool = False) -> torch.nn.Module:
        """Convert to a differentiable torch module, (..., inputs) -> (..., outputs)."""
        from polycast.export.objects import to_torch

        return to_torch(as_representation(self), extrapolate)

    def to_jax(self, extrapolate: bool = False) -> Callable[[ArrayLike], jax.Array]:
        """Convert to a JAX function, (..., inputs) -> (..., outputs), for jit, grad and vmap.

        It returns NaN outside the region unless `extrapolate`, and needs JAX's 64-bit mode.
        """
        from polycast.export.objects import to_jax

        return to_jax(as_representation(self), extrapolate)

    def to_numpy(self) -> list[np.polynomial.Polynomial | Floats]:
        """Return per output a NumPy polynomial or, for several inputs, an array for polyval2d."""
        from polycast.export.objects import to_numpy

        return to_numpy(as_representation(self))

    def report(
        self,
        path: PathLike,
        model: ModelSource | None = None,
        box: BoxLike | None = None,
        outputs: Selector | Sequence[Selector] | None = None,
    ) -> Verdict:
        """Write an HTML page on how well this result matches `model`; see `report.write_report`."""
        from polycast.report import write_report

        return write_report(self, path, model, box, outputs)

    # Display

    def to_text(self, max_terms: int | None = 12, digits: int = 6) -> str:
        """Return one line per output.

        Parameters
        ----------
        max_terms : int or None
            How many non-zero terms to show; None shows every term of every piece.
        digits : int
            Significant digits per coefficient.
        """
        return format_text(self.representation, max_terms, digits)

    def to_latex(self, max_terms: int | None = 12, digits: int = 6) -> str:
        """Return `to_text` as a LaTeX `aligned` environment."""
        return format_latex(self.representation, max_terms, digits)

    def __str__(self) -> str:
        return self.to_text()

    def _repr_latex_(self) -> str:
        return f"$${self.to_latex(digits=4)}$$"


def wrap_result(p: Representation) -> Result:
    """Return the Multilinear, Piecewise or Polynomial that `p` describes."""
    if not np.isfinite(p.coefficients).all():
        raise SingularityError("A coefficient overflows float64. Rescale the inputs or outputs.")
    if not (p.coefficients.flags.c_contiguous and p.centers.flags.c_contiguous):
        p = replace(p, coefficients=p.coefficients.copy(), centers=p.centers.copy())
    is_dense = isinstance(p.terms, DenseTermSet)
    if p.corners is not None:
        kind = "sampled_multilinear" if p.is_sampled else "multilinear"
    elif p.box is not None:
        kind = "piecewise"
        p = p if p.tree is not None else replace(p, tree=Tree.single_piece())
        p = p.with_terms(DenseTermSet(p.terms.variables, p.order))
    else:
        kind, p = "polynomial", p.to_dense() if is_dense else p
    return Result._classes[kind].from_representation(p)


def stack(parts: Sequence[Operand]) -> Result:
    """Join results into one map that has all their outputs.

    Parameters
    ----------
    parts : list
        Results with the same inputs, and perhaps numbers.

    Returns
    -------
    result
        It has no error bound.

    Raises
    ------
    InputError
        If no part is a result, or their inputs, centres or pieces differ.

    Examples
    --------
    >>> import polycast as pc
    >>> x, y = pc.variables(["x", "y"])
    >>> pc.stack([x + y, x * y, 1])([2, 3])
    array([5., 6., 1.])
    """
    entries = as_list(parts, "parts")
    first = next((part for part in entries if isinstance(part, Result)), None)
    if first is None:
        raise InputError("parts must hold at least one polynomial.")
    return wrap_result(arithmetic.stack([first._as_operand(part) for part in entries]))
