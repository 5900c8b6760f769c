"""The one form of every machine: f(x) = ψ(w)·κ(x)."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.interactions import multilinear
from polycast.api.multilinear import Multilinear
from polycast.api.polynomial import Polynomial
from polycast.base.arrays import Floats, Indices, as_floats, as_names, as_points, require_finite
from polycast.base.errors import InputError, TooLargeError
from polycast.graph.model import Model
from polycast.polynomial import terms
from polycast.polynomial.representation import Representation
from polycast.polynomial.sparse_terms import SparseTermSet
from polycast.polynomial.term_set import DenseTermSet
from polycast.tracing.tensor import create_input_tensors, finish_graph

type Matrix = Any  # a NumPy array or a SciPy sparse array, which has no type stubs

BATCH_VALUES = 2**18  # rows × units held at once while predicting
MAX_DENSE_TERMS = 1_000_000  # a larger explicit polynomial lists its terms


class Factors(NamedTuple):
    """The four factors that distinguish one machine from another.

    Examples
    --------
    >>> import polycast as pc
    >>> pc.machines.LinearModel([1.0, 2.0]).factors()[:2]
    (3, 3)
    """

    n_parameters: int
    dimension: int
    psi: Callable[[], Floats]
    kappa: Callable[[Any], Floats]


class Form:
    """A model whose value is `kappa(x) @ psi()`.

    κ holds the monomials of x - `center` that `members` lists, and ψ reconciles the parameters
    into one coefficient for each. Calling the form never builds either.

    Examples
    --------
    >>> import polycast as pc
    >>> form = pc.machines.LinearModel([1.0, 2.0], bias=3.0)
    >>> form.kappa([1, 1]) @ form.psi(), form([1, 1])
    (array([6.]), array([6.]))
    """

    name: ClassVar[str]
    fields: ClassVar[tuple[str, ...]]  # the constructor's arguments, kept as attributes
    center: Floats
    bias: Floats
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    posterior: dict[str, Floats] | None = None  # by draw: the noise, and the averaged fields

    @property
    def n_parameters(self) -> int:
        raise NotImplementedError

    @property
    def dimension(self) -> int:
        """The length of ψ and of κ."""
        raise NotImplementedError

    @property
    def interaction_order(self) -> int:
        """The most features that one term can hold."""
        raise NotImplementedError

    @property
    def _width(self) -> int:
        """How many values `scores` holds for each row."""
        raise NotImplementedError

    def scores(self, offsets: Any) -> Any:
        """Compute (n, outputs) from x - center: an array, a sparse array or a symbolic tensor."""
        raise NotImplementedError

    def _members(self) -> Indices:
        raise NotImplementedError

    def _psi(self) -> Floats:
        raise NotImplementedError

    @property
    def n_inputs(self) -> int:
        return len(self.center)

    @property
    def n_outputs(self) -> int:
        return len(self.bias)

    def named(self, inputs: Sequence[str] | None, outputs: Sequence[str] | None = None) -> Self:
        """Give the inputs and outputs these names."""
        self.input_names = as_names(inputs, self.n_inputs, "x")
        self.output_names = as_names(outputs, self.n_outputs, "y")
        return self

    def factors(self) -> Factors:
        """Return the parameter count, the dimension, ψ and κ."""
        return Factors(self.n_parameters, self.dimension, self.psi, self.kappa)

    def members(self) -> Indices:
        """List the (dimension, order) ascending inputs of each monomial of κ, padded with -1."""
        self._check_size(self.interaction_order)
        return self._members()

    def psi(self) -> Floats:
        """Compute the (dimension, outputs) reconciled parameters."""
        self._check_size(max(self.n_outputs, self.interaction_order))
        return self._psi()

    def kappa(self, points: ArrayLike | Matrix) -> Floats:
        """Compute the (n, dimension) feature kernel; (dimension,) at one point."""
        rows, is_single = self._as_rows(points)
        self._check_size(rows.shape[0])
        values = evaluate_monomials(center_rows(rows, self.center), self.members())
        values = values.toarray() if is_sparse(values) else values
        return np.asarray(values[0] if is_single else values)

    def __call__(self, points: ArrayLike | Matrix) -> Floats:
        """(n, inputs), dense or sparse -> (n, outputs); or one point -> (outputs,)."""
        rows, is_single = self._as_rows(points)
        values = np.empty((rows.shape[0], self.n_outputs))
        step = max(256 if is_sparse(rows) else 4, BATCH_VALUES // max(self._width, 1))
        for start in range(0, len(values), step):
            batch = center_rows(rows[start : start + step], self.center)
            values[start : start + step] = self.scores(batch)
        return values[0] if is_single else values

    def to_model(
        self, link: Callable[[Any], Any] | None = None, output_names: Sequence[str] | None = None
    ) -> Model:
        """Return the form as a graph, with `link` applied to its outputs."""
        (x,) = create_input_tensors([(1, self.n_inputs)])
        scores = self.scores(x - self.center if self.center.any() else x)
        graph = finish_graph(x.builder, [scores if link is None else link(scores)])
        return Model(graph, None, None, self.input_names, output_names or self.output_names)

    def to_polynomial(self) -> Polynomial | Multilinear:
        """Return ψ·κ as an explicit polynomial, equal to the form at every real point."""
        members, inputs = self.members(), tuple(range(self.n_inputs))
        term_set, indices = SparseTermSet.from_factors(members, inputs)
        coefficients = np.zeros((1, term_set.count_terms(), self.n_outputs))
        np.add.at(coefficients[0], indices, self.psi())
        center, names = self.center[None].copy(), (self.input_names, self.output_names)
        p = Representation(term_set, coefficients, center, *names)
        if terms.count_terms(self.n_inputs, p.order) <= max(MAX_DENSE_TERMS, 2 * len(members)):
            p = p.with_terms(DenseTermSet(inputs, p.order))
        return Polynomial.from_representation(p)

    def to_multilinear(self) -> Multilinear:
        """Compute the explicit polynomial on the corners of the unit cube."""
        return multilinear(self)

    def to_fields(self) -> dict[str, Any]:
        fields = {f"form_{key}": getattr(self, key) for key in self.fields}
        fields |= {f"posterior_{key}": value for key, value in (self.posterior or {}).items()}
        return {"form": self.name} | {
            key: value for key, value in fields.items() if value is not None
        }

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> Self:
        fields = {"form_powers": None} | dict(fields)  # absent where there are none
        self = cls(**{key: fields[f"form_{key}"] for key in cls.fields})
        keys = [key for key in ("noise", *cls.fields) if f"posterior_{key}" in fields]
        if "noise" in keys:
            self.posterior = {key: as_floats(fields[f"posterior_{key}"], key) for key in keys}
        return self

    def separate_draws(self) -> Self:
        """Return a trained regressor's form with one output for each posterior draw."""
        if self.posterior is None:
            raise InputError("This form holds no posterior draws. Train an fm or mvm regressor.")
        fields = {key: self.posterior.get(key, getattr(self, key)) for key in self.fields}
        count = int(fields["draws"])
        draw_of_column = np.arange(len(fields["mixing"])) * count // len(fields["mixing"])
        mixing = fields["mixing"] * count * (draw_of_column[:, None] == np.arange(count))
        return type(self)(**fields | {"mixing": mixing})

    def _as_rows(self, points: Matrix) -> tuple[Any, bool]:
        if not is_sparse(points):
            rows, is_single = as_points(points, self.input_names)
            require_finite(rows, "The points")
            return rows, is_single
        if points.shape[1:] != (self.n_inputs,):
            raise InputError(f"Give points of shape (n, {self.n_inputs}), not {points.shape}.")
        rows = as_csr(points)
        require_finite(rows.data, "The points' stored values")
        return rows, False

    def _check_size(self, columns: int) -> None:
        if self.dimension * columns > terms.MAX_COEFFICIENTS:
            raise TooLargeError(
                f"ψ and κ have {terms.format_count(self.dimension)} entries here, and {columns:,} "
                f"such vectors are past the limit of {terms.MAX_COEFFICIENTS:,} values. Call the "
                "form itself, or take its low orders with multilinear(form, max_order=...)."
            )

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.n_inputs} inputs, {self.n_outputs} outputs, "
            f"{self.n_parameters} parameters, dimension {terms.format_count(self.dimension)})"
        )


def as_parameter(values: ArrayLike, name: str, shape: Sequence[int | None]) -> Floats:
    """Return a finite copy of this shape, where None is any length. A last 1 may be omitted."""
    array = as_floats(values, name).copy()
    if array.ndim == 0 and None not in shape:
        array = np.full(shape, array)  # type: ignore[arg-type]
    elif array.ndim == len(shape) - 1:
        array = array[..., None]
    if array.ndim != len(shape) or any(
        size == 0 or expected not in (None, size)
        for expected, size in zip(shape, array.shape, strict=True)
    ):
        sides = ", ".join("any" if side is None else str(side) for side in shape)
        raise InputError(f"{name} must have shape ({sides}), not {np.shape(values)}.")
    require_finite(array, name)
    return array


def is_sparse(rows: Matrix) -> bool:
    return hasattr(rows, "tocsr")


def as_csr(rows: Matrix) -> Matrix:
    """Return a float64 sparse array, with each entry stored once."""
    from scipy.sparse import csr_array

    matrix = csr_array(rows, dtype=np.float64)
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix


def center_rows(rows: Matrix, center: Floats) -> Matrix:
    """Compute rows - center. Sparse rows stay sparse in the columns whose centre is 0."""
    if not center.any():
        return rows
    if not is_sparse(rows):
        return rows - center
    return rows - as_csr(np.ones((rows.shape[0], 1))) @ as_csr(center[None])


def evaluate_monomials(rows: Matrix, members: Indices) -> Matrix:
    """Compute the (n, terms) products over each term's members, where -1 stands for 1."""
    ones = np.ones((rows.shape[0], 1))
    if is_sparse(rows):
        from scipy.sparse import csc_array, hstack

        padded = csc_array(hstack([rows, csc_array(ones)]))
    else:
        padded = np.concatenate([rows, ones], axis=1)
    product = padded[:, members[:, 0]]
    for column in members.T[1:]:
        product = product * padded[:, column]
    return product
