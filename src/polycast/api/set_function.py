"""One value per subset of the features, and per output."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.immutable import Immutable
from polycast.base.arrays import (
    Floats,
    Indices,
    as_count,
    as_floats,
    as_indices,
    as_list,
    as_names,
    as_number,
)
from polycast.base.errors import InputError
from polycast.polynomial import storage
from polycast.polynomial.representation import Representation
from polycast.polynomial.terms import check_value_count

type Selection = int | str | Sequence[int | str]


class Interaction(NamedTuple):
    """A subset, by number and by name, with its (outputs,) value."""

    subset: tuple[int, ...]
    names: tuple[str, ...]
    value: Floats


class SetFunction(Immutable):
    """`coefficients` is (subsets, outputs), for the subsets of at most `order` features.

    The rows go as in `polycast.polynomial.terms`. If `complete`, every other subset has the value
    0; if not, the value of a larger one is unknown.
    """

    __iter__ = None  # indexing is by subset, so do not let Python iterate with 0, 1, 2, ...

    def __init__(
        self,
        coefficients: ArrayLike,
        input_names: Sequence[str],
        output_names: Sequence[str] | None = None,
        complete: bool = True,
    ) -> None:
        vars(self)["representation"] = build_set_function(
            coefficients, input_names, output_names, complete
        )

    @cached_property
    def coefficients(self) -> Floats:
        return np.asarray(self.representation.coefficients[0])

    @property
    def complete(self) -> bool:
        return self.representation.complete

    def __getitem__(self, subset: Selection) -> Floats:
        """Return the (outputs,) value of a subset of indices or names; () is the empty one."""
        members = sorted(as_indices(subset, self.input_names, "The subset"))
        if (index := self.representation.terms.find_term(members)) is not None:
            return np.array(self.coefficients[index])
        if len(members) > self.order:
            self.require_complete(f"A subset of {len(members)} features")
        return np.zeros(self.n_outputs)

    def terms(self, threshold: float = 0.0) -> tuple[Indices, Floats]:
        """List the subsets with some |value| above `threshold`, by size.

        Returns (k, order) ascending members, padded with -1, and their (k, outputs) values.
        """
        threshold = as_number(threshold, "threshold")
        rows = np.flatnonzero((np.abs(self.coefficients) > threshold).any(axis=1))
        check_value_count(len(rows) * self.order, "The list of subsets above this threshold")
        return self.representation.terms.list_factors(rows), self.coefficients[rows]

    def largest(
        self, count: int = 10, min_order: int = 1, output: Selection | None = None
    ) -> list[Interaction]:
        """List the `count` subsets of largest non-zero |value|, in one output or in any."""
        term_set = self.representation.terms
        if (min_order := as_count(min_order, "min_order")) > self.order:
            self.require_complete(f"A subset of {min_order} features")
        first = term_set.count_terms(min(min_order - 1, self.order))
        values = self.coefficients[first:]
        if output is not None:
            values = values[:, list(as_indices(output, self.output_names, "output"))]
        sizes = np.abs(values).max(axis=1, initial=0)
        count = min(as_count(count, "count"), int(np.count_nonzero(sizes)))
        if count == 0:
            return []
        rows = np.flatnonzero(sizes >= np.partition(sizes, -count)[-count])
        rows = first + rows[np.argsort(-sizes[rows], kind="stable")[:count]]
        interactions = []
        for row, padded in zip(rows, term_set.list_factors(rows), strict=True):
            subset = tuple(padded[padded >= 0].tolist())
            names = tuple(self.input_names[i] for i in subset)
            interactions.append(Interaction(subset, names, self.coefficients[row].copy()))
        return interactions

    def require_complete(self, what: str) -> None:
        """Refuse a value that depends on the orders left out."""
        self.representation.require_complete(what)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({'order' if self.complete else 'cut at order'} {self.order}, "
            f"{self.n_inputs} inputs, {self.n_outputs} outputs, {self.n_terms} terms)"
        )


def build_set_function(
    coefficients: ArrayLike,
    input_names: Sequence[str],
    output_names: Sequence[str] | None,
    complete: bool,
    factors: Indices | None = None,
) -> Representation:
    """Check and copy (subsets, outputs) values: of all subsets up to some size, or of `factors`."""
    array, names = as_floats(coefficients, "coefficients"), as_list(input_names, "input_names")
    values = array[:, None] if array.ndim == 1 else array
    if values.ndim != 2 or array.size == 0 or len(names) == 0:
        raise InputError(
            f"Give (subsets, outputs) coefficients, not {array.shape}, and a name per feature."
        )
    terms = storage.unpack_terms({"factors": factors}, range(len(names)), len(values), True)
    return Representation(
        terms,
        values[None].copy(),
        np.zeros((1, len(names))),
        as_names(names, len(names), "x"),
        as_names(output_names, values.shape[1], "y"),
        complete=bool(complete) or (factors is None and terms.order == len(names)),
    )
