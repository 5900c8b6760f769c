"""A term set that lists its monomials, for polynomials with few terms in many inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Indices
from polycast.polynomial.frozen import FrozenRecord, freeze_array
from polycast.polynomial.term_set import TermSet
from polycast.polynomial.terms import check_value_count


@dataclass(frozen=True, eq=False)
class SparseTermSet(FrozenRecord, TermSet):
    """The monomials whose (terms, order) `factors`, padded with -1, are listed.

    They are in the same order as in a dense set. Build one with `from_factors`.
    """

    variables: tuple[int, ...]
    factors: Indices
    multilinear: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self)["order"] = self.factors.shape[1]

    @classmethod
    def from_factors(
        cls, factors: ArrayLike, variables: Sequence[int], multilinear: bool = False
    ) -> tuple[Self, Indices]:
        """Return the set of these monomials and their ancestors, and each monomial's index in it.

        `factors` is (k, any width), ascending and padded with -1. Rows may repeat.
        """
        table = np.asarray(factors, np.int64)
        table = table[:, : (table >= 0).sum(axis=1).max(initial=0)]
        terms = cls(tuple(variables), _add_lower_terms(table, all_divisors=False), multilinear)
        return terms, terms._search(table)

    def count_terms(self, order: int | None = None) -> int:
        order = self.order if order is None else min(max(order, -1), self.order)
        return self._starts[order + 1]

    def with_order(self, order: int, columns: int = 1) -> Self:
        check_value_count(self.count_terms(order) * columns, "The polynomial")
        if order >= self.order:
            return self
        factors = self.factors[: self.count_terms(order), :order]
        return type(self)(self.variables, factors, self.multilinear)

    def select_variables(self, variables: Sequence[int]) -> Self:
        rows = np.isin(self.factors, [-1, *variables]).all(axis=1)
        return self.from_factors(self.factors[rows], variables, self.multilinear)[0]

    def renumber_variables(self, inputs: Sequence[int]) -> Self:
        factors = np.where(self.factors < 0, -1, np.searchsorted(inputs, self.factors))
        variables = tuple(np.searchsorted(inputs, self.variables).tolist())
        return type(self)(variables, factors, self.multilinear)

    def get_factors(self, degree: int, within: ArrayLike | None = None) -> Indices:
        factors = self.factors[self.get_degree_slice(degree), :degree]
        return factors if within is None else factors[np.asarray(within, np.int64)]

    def find_indices(self, factors: Indices) -> Indices:
        indices = self.search_factors(factors)
        if (indices < 0).any():
            raise LookupError(f"the term {factors[indices.argmin()]} is not in this set")
        return indices

    def find_term(self, factors: Sequence[int]) -> int | None:
        index = int(self.search_factors(np.array([factors], np.int64))[0])
        return None if index < 0 else index

    def search_factors(self, factors: Indices) -> Indices:
        """Return the index of each row of padded `factors`, or -1 where it is not in this set."""
        width = max(self.order, factors.shape[1])
        table = pad_factors(factors, width)
        indices = np.minimum(self._search(table[:, : self.order]), len(self.factors) - 1)
        matches = (pad_factors(self.factors[indices], width) == table).all(axis=1)
        return np.where(matches, indices, -1)

    def get_parents(self) -> tuple[Indices, Indices]:
        return self._parents

    def add_divisors(self) -> Self:
        return self._closure

    def _build_links(self, degree: int) -> tuple[Indices, Indices]:
        factors = self.get_factors(degree)
        lower = [self.find_indices(np.delete(factors, r, axis=1)) for r in range(degree)]
        return factors, np.stack(lower, axis=1)

    def _search(self, table: Indices) -> Indices:
        return np.searchsorted(self._keys, _build_keys(table))

    @cached_property
    def _keys(self) -> NDArray[np.bytes_]:
        return _build_keys(self.factors)

    @cached_property
    def _starts(self) -> list[int]:
        degrees = (self.factors >= 0).sum(axis=1)
        starts: list[int] = np.searchsorted(degrees, np.arange(self.order + 2)).tolist()
        return starts

    @cached_property
    def _parents(self) -> tuple[Indices, Indices]:
        rows = np.arange(1, len(self.factors))
        last, shortened = (self.factors[1:] >= 0).sum(axis=1) - 1, self.factors.copy()
        shortened[rows, last] = -1
        return freeze_array(self._search(shortened)), freeze_array(
            np.r_[0, self.factors[rows, last]]
        )

    @cached_property
    def _closure(self) -> Self:
        factors = _add_lower_terms(self.factors, all_divisors=True)
        if len(factors) == len(self.factors):
            return self
        return type(self)(self.variables, factors, self.multilinear)


def pad_factors(factors: Indices, width: int) -> Indices:
    """Return (k, width) factors, with columns of -1 appended."""
    table = np.full((len(factors), width), -1)
    table[:, : factors.shape[1]] = factors
    return table


def sort_factors(factors: Indices) -> Indices:
    """Sort each row, with its -1s last."""
    return np.sort(factors.astype(np.int64).view(np.uint64), axis=1).view(np.int64)


def _build_keys(table: Indices) -> NDArray[np.bytes_]:
    """Return byte strings that sort as the terms do: by the last column first, so by degree."""
    digits = np.ones((len(table), table.shape[1] + 1), ">u4")
    digits[:, :-1] = table[:, ::-1] + 1
    return digits.view(f"S{4 * digits.shape[1]}").ravel()


def _add_lower_terms(table: Indices, all_divisors: bool) -> Indices:
    """Return the distinct rows of `table` in order, with their ancestors or all their divisors."""
    order, degrees = table.shape[1], (table >= 0).sum(axis=1)
    levels, inherited, count = [np.full((1, order), -1)], list[Indices](), 0
    for degree in range(order, 0, -1):
        level = np.concatenate([table[degrees == degree, :degree], *inherited])
        level = level[np.unique(_build_keys(level), return_index=True)[1]]
        removable = range(degree) if all_divisors else [degree - 1]
        count += len(level) * order
        check_value_count(count + level.size * len(removable), "The table of terms")
        inherited = [np.delete(level, r, axis=1) for r in removable]
        levels.insert(1, pad_factors(level, order))
    return np.concatenate(levels)
