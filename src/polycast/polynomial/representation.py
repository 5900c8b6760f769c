"""The plain representation that every result holds, and that every analysis and export reads."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.polynomial.box import Box, BoxUnion, Region
from polycast.polynomial.frozen import FrozenRecord, freeze_array
from polycast.polynomial.proof import Proof
from polycast.polynomial.sparse_terms import SparseTermSet
from polycast.polynomial.term_set import DenseTermSet, TermSet
from polycast.polynomial.tree import Tree

# Each optional stage: its description in a message, and how to get a result without it.
_STAGES = {
    "rotation": ("rotated axes", "with rotate=False (--no-rotate)"),
    "union": ("a union of boxes as its region", "on one box"),
    "blend": ("blended pieces", "without blend=True (--blend)"),
    "clip": ("a final clip", "with clip=False (--no-clip)"),
}


class Kink(NamedTuple):
    """An operation whose `units` sit exactly on a kink at the centre of an expansion."""

    operation: str
    units: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Rotation(FrozenRecord):
    """The change of coordinates z = matrix @ (x - origin). The matrix need not be orthogonal."""

    origin: Floats  # (inputs,)
    matrix: Floats  # (inputs, inputs)

    def transform_points(self, points: Floats) -> Floats:
        return (points - self.origin) @ self.matrix.T


@dataclass(frozen=True, eq=False)
class Representation(FrozenRecord):
    """On piece k, y = Σ_t coefficients[k, t] · (term t of z - centers[k]).

    z is x, or its `rotation`. `tree` selects the piece from z. If `blend`, each split mixes its
    children instead, and child 1 has the weight clip(1/2 + (z[axis] - threshold) / overlap[axis],
    0, 1). Last, y is limited to `clip`. A piece omits a term by a coefficient of exactly 0.

    `error_bounds[k]` holds at each point of the region whose exact z is in piece k, or up to
    `overlap` past its splits, so that a rounded z may select the neighbouring piece.

    A `Polynomial` is one piece with no box. A `Piecewise` has a box and a tree. A `Multilinear` has
    multilinear terms, the unit cube as its box, and `corners`: what z = 0 and z = 1 stand for.

    The constructor takes ownership of its arrays, and makes them read-only.
    """

    terms: TermSet
    coefficients: Floats  # (pieces, terms, outputs)
    centers: Floats  # (pieces, inputs)
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    box: Box | None = None  # the region, or the bounding box of `union`
    tree: Tree | None = None
    error_bounds: Floats | None = None  # (pieces, outputs), proved
    observed_error: Floats | None = None  # (outputs,)
    corners: Floats | None = None  # (2, inputs)
    complete: bool = True  # if False, a multilinear's higher orders are unknown
    is_sampled: bool = False  # if True, a multilinear or a piecewise is a fit to sample points
    fixed_inputs: Mapping[str, float] = field(default_factory=dict)  # the model's other inputs
    kinks: tuple[Kink, ...] = ()
    data_box: Box | None = None  # around the data of a fit
    noise: Floats | None = None  # (outputs,): variation up to this may be the model's rounding
    union: BoxUnion | None = None
    rotation: Rotation | None = None
    cells: Floats | None = None  # (2, pieces, inputs); see `get_piece_bounds`
    overlap: Floats | None = None  # (inputs,)
    blend: bool = False
    clip: Floats | None = None  # (2, outputs), lower and upper; may be infinite
    proof: Proof | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tree is not None:
            vars(self)["tree"] = Tree._make(map(freeze_array, self.tree))

    @property
    def n_pieces(self) -> int:
        return len(self.coefficients)

    @property
    def n_inputs(self) -> int:
        return len(self.input_names)

    @property
    def n_outputs(self) -> int:
        return int(self.coefficients.shape[2])

    @property
    def order(self) -> int:
        return self.terms.order

    @property
    def error_bound(self) -> Floats | None:
        """(outputs,): the largest bound of any piece."""
        return None if self.error_bounds is None else self.error_bounds.max(axis=0)

    @property
    def region(self) -> Region | None:
        """Where the result holds, in x; None for everywhere."""
        return self.box if self.union is None else self.union

    @property
    def stages(self) -> tuple[str, ...]:
        """The names of the optional stages that are present."""
        return tuple(name for name in _STAGES if _is_present(getattr(self, name)))

    def describe_stages(self) -> list[str]:
        return [_STAGES[stage][0] for stage in self.stages]

    def reject_stages(self, operation: str, allowed: Collection[str] = ()) -> None:
        """Raise an InputError if a stage is present that `operation` does not model."""
        for stage in self.stages:
            if stage not in allowed:
                description, remedy = _STAGES[stage]
                raise InputError(
                    f"{operation} is not supported for a result with {description}. "
                    f"Approximate the model {remedy}."
                )

    def require_complete(self, operation: str) -> None:
        """Raise an InputError if this is a multilinear whose higher orders are unknown."""
        if not self.complete:
            raise InputError(
                f"{operation} needs the orders above {self.order}, which were not computed. "
                "Compute again with a higher max_order, or with none."
            )

    def find_nonzero_terms(self) -> NDArray[np.bool_]:
        """Return the (terms,) mask of the constant and each term that some piece uses."""
        mask: NDArray[np.bool_] = np.r_[True, self.coefficients[:, 1:].any(axis=(0, 2))]
        return mask

    def get_piece_bounds(self) -> tuple[Floats, Floats]:
        """Return (lower, upper) in z, each (pieces, inputs): a box around the points of the region
        that can reach each piece, `overlap` included."""
        if self.cells is not None:
            return self.cells[0], self.cells[1]
        assert self.box is not None
        if self.tree is None:
            return self.box.lower[None], self.box.upper[None]
        return self.tree.get_piece_bounds(self.box)

    def with_coefficients(self, coefficients: Floats, **fields: Any) -> Self:
        """Return another function on the same pieces, with no bound and no proof."""
        for name in "error_bounds", "observed_error", "proof", "noise":
            fields.setdefault(name, None)
        return replace(self, coefficients=coefficients, **fields)

    def with_terms(self, terms: TermSet) -> Self:
        """Return the same function, written in a superset of its terms."""
        if terms == self.terms:
            return self
        terms.with_order(terms.order, self.n_pieces * self.n_outputs)
        coefficients = np.zeros((self.n_pieces, terms.count_terms(), self.n_outputs))
        coefficients[:, self.terms.find_indices_in(terms)] = self.coefficients
        if terms.multilinear or self.corners is None:
            return replace(self, terms=terms, coefficients=coefficients)
        return replace(self, terms=terms, coefficients=coefficients, box=None, corners=None)

    def to_dense(self) -> Self:
        """Return the same function, with every monomial of every input."""
        return self.with_terms(DenseTermSet(tuple(range(self.n_inputs)), self.order))

    def add_divisors(self) -> Self:
        """Return the same function, in terms that have links: calculus needs them."""
        return self.with_terms(self.terms.add_divisors())

    def compact(self) -> Self:
        """Return the same function, with only the non-zero terms and their ancestors."""
        old, rows = self.terms, np.flatnonzero(self.find_nonzero_terms())
        factors = old.list_factors(rows)
        terms, indices = SparseTermSet.from_factors(factors, old.variables, old.multilinear)
        coefficients = np.zeros((self.n_pieces, terms.count_terms(), self.n_outputs))
        coefficients[:, indices] = self.coefficients[:, rows]
        return replace(self, terms=terms, coefficients=coefficients)


class HasRepresentation(Protocol):
    """A public result."""

    @property
    def representation(self) -> Representation: ...


class HasPolynomial(Protocol):
    """A trained form that can be written as a polynomial."""

    def to_polynomial(self) -> HasRepresentation: ...


type ResultLike = Representation | HasRepresentation | HasPolynomial


def as_representation(result: ResultLike, partial: bool = False) -> Representation:
    """Return what `result` holds. Unless `partial`, refuse a multilinear with unknown orders."""
    p = getattr(result, "representation", result)
    if not isinstance(p, Representation):
        if not hasattr(result, "to_polynomial"):
            raise InputError(
                f"A {type(result).__name__} is not a polynomial result. Give what taylor, "
                "approximate, fit or multilinear returns; a trained machine goes through one first."
            )
        p = result.to_polynomial().representation
    if not partial:
        p.require_complete("This operation")
    return p


def _is_present(stage: object) -> bool:
    return stage is not None and stage is not False
