"""Which monomials a result holds: the interface, and its dense implementation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from polycast.base.arrays import Indices
from polycast.base.errors import TooLargeError
from polycast.polynomial import terms
from polycast.polynomial.frozen import freeze_array

MAX_LINKS = 120_000_000  # (term, input of that term) pairs


class Links(NamedTuple):
    """One row per input of each term, sorted by input: `term` holds `input` to this `power`, and
    is `input` times the term `lower`."""

    input: Indices
    term: Indices
    power: Indices
    lower: Indices

    def select_inputs(self, first: int, count: int = 1) -> Links:
        """Return the rows of `count` consecutive inputs."""
        start, stop = np.searchsorted(self.input, np.array([first, first + count], np.int32))
        return Links(*(column[start:stop] for column in self))


class TermSet(ABC):
    """Monomials of degree at most `order` in the inputs `variables`, in the order of `terms`.

    A monomial is given by its factors: its inputs in ascending order, repeated by their exponents.
    Term 0 is the constant, a lower order is a prefix, and a set holds the parent of each of its
    terms: the term without its last factor. If `multilinear`, no factor repeats.
    """

    variables: tuple[int, ...]
    order: int
    multilinear: bool

    @abstractmethod
    def count_terms(self, order: int | None = None) -> int:
        """Count the terms of degree `order` or less; by default, all terms."""

    @abstractmethod
    def with_order(self, order: int, columns: int = 1) -> Self:
        """Return the same family up to `order`, if a (terms, columns) array is within the limit."""

    @abstractmethod
    def select_variables(self, variables: Sequence[int]) -> Self:
        """Return the terms that have no input but `variables`."""

    @abstractmethod
    def renumber_variables(self, inputs: Sequence[int]) -> Self:
        """Return the same terms, with input `inputs[i]` renumbered as i."""

    @abstractmethod
    def get_factors(self, degree: int, within: ArrayLike | None = None) -> Indices:
        """Return the (k, degree) factors of this degree's terms, or of those numbered `within`."""

    @abstractmethod
    def find_indices(self, factors: Indices) -> Indices:
        """Return the indices of terms of this set, given as (k, degree) factors."""

    @abstractmethod
    def find_term(self, factors: Sequence[int]) -> int | None:
        """Return the index of one monomial, or None if it is not in this set."""

    @abstractmethod
    def get_parents(self) -> tuple[Indices, Indices]:
        """Return (parent, input): term t is term parent[t] times input[t], for t >= 1."""

    @abstractmethod
    def _build_links(self, degree: int) -> tuple[Indices, Indices]:
        """Return the (k, degree) factors, and the index of each term without each factor."""

    def add_divisors(self) -> Self:
        """Return the smallest superset that holds every divisor of its terms."""
        return self

    def get_degree_slice(self, degree: int) -> slice:
        return slice(self.count_terms(degree - 1), self.count_terms(degree))

    def get_degree(self, term: int) -> int:
        return next(d for d in range(self.order + 1) if term < self.count_terms(d))

    def list_factors(self, indices: ArrayLike | None = None) -> Indices:
        """Return the (k, order) factors of these terms, or of all, padded with -1."""
        rows = np.arange(self.count_terms()) if indices is None else np.asarray(indices, np.int64)
        starts = [self.count_terms(degree) for degree in range(-1, self.order + 1)]
        degrees = np.searchsorted(starts, rows, side="right") - 1
        table = np.full((len(rows), self.order), -1)
        for degree in np.unique(degrees).tolist():
            selected = degrees == degree
            table[selected, :degree] = self.get_factors(degree, rows[selected] - starts[degree])
        return table

    def get_powers(self, indices: ArrayLike) -> list[dict[int, int]]:
        """Return {input: exponent} for each of these terms."""
        powers: list[dict[int, int]] = []
        for factors in self.list_factors(indices).tolist():
            term: dict[int, int] = {}
            powers.append(term)
            for i in factors:
                if i < 0:
                    break
                term[i] = term.get(i, 0) + 1
        return powers

    def build_exponents(self, n_inputs: int) -> Indices:
        """Return the (terms, n_inputs) exponents."""
        terms.check_value_count(self.count_terms() * n_inputs, "The table of exponents")
        return terms.count_factors(*self.get_parents(), n_inputs)

    def find_indices_in(self, superset: TermSet) -> Indices:
        """Return the index of each of these terms in `superset`."""
        if superset.with_order(self.order) == self:
            return np.arange(self.count_terms())
        degrees = range(self.order + 1)
        return np.concatenate([superset.find_indices(self.get_factors(d)) for d in degrees])

    def add_ancestors(self, selected: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Return the (terms, ...) mask `selected` with the parent of each term set too."""
        mask, (parent, _) = selected.copy(), self.get_parents()
        for degree in range(self.order, 0, -1):
            rows = self.get_degree_slice(degree)
            np.logical_or.at(mask, parent[rows], mask[rows].copy())
        return mask

    def get_links(self) -> Links:
        """Return the links of a set that holds every divisor of its terms (`add_divisors`)."""
        return _get_links(self)

    def _count_links(self) -> int:
        return self.count_terms() * min(self.order, len(self.variables))


@dataclass(frozen=True)
class DenseTermSet(TermSet):
    """Every monomial up to `order`. An index is a sum of one rank table entry per factor."""

    variables: tuple[int, ...]
    order: int
    multilinear: bool = False

    def count_terms(self, order: int | None = None) -> int:
        order = self.order if order is None else order
        return terms.count_terms(len(self.variables), order, self.multilinear)

    def with_order(self, order: int, columns: int = 1) -> Self:
        if self.multilinear:
            order = min(order, len(self.variables))
            terms.check_subset_count(len(self.variables), order, columns)
        else:
            terms.check_term_count(len(self.variables), order, columns)
        return type(self)(self.variables, order if self.variables else 0, self.multilinear)

    def select_variables(self, variables: Sequence[int]) -> Self:
        return replace(self, variables=tuple(variables)).with_order(self.order)

    def renumber_variables(self, inputs: Sequence[int]) -> Self:
        return replace(self, variables=tuple(np.searchsorted(inputs, self.variables).tolist()))

    def get_factors(self, degree: int, within: ArrayLike | None = None) -> Indices:
        return np.array(self.variables, np.int64)[self._unrank(degree, within)]

    def find_indices(self, factors: Indices) -> Indices:
        local = np.searchsorted(self.variables, factors)
        return terms.rank_factors(local, len(self.variables), self.multilinear)

    def find_term(self, factors: Sequence[int]) -> int | None:
        is_valid = len(factors) <= self.order and set(factors) <= set(self.variables)
        if not is_valid or (self.multilinear and len(set(factors)) < len(factors)):
            return None
        return int(self.find_indices(np.array([factors], np.int64))[0])

    def get_parents(self) -> tuple[Indices, Indices]:
        parent, local = terms.get_parents(len(self.variables), self.order, self.multilinear)
        if not self.variables or self.variables[-1] == len(self.variables) - 1:
            return parent, local
        return parent, freeze_array(np.array(self.variables)[local])

    def _build_links(self, degree: int) -> tuple[Indices, Indices]:
        ranks, local, r = self._get_ranks(), self._unrank(degree), np.arange(degree)
        # Without its r-th factor, a term's earlier factors keep their rank and later ones move up.
        before, after = ranks[r + 1, local], ranks[r, local]
        lower = before.cumsum(axis=1) - before + after[:, ::-1].cumsum(axis=1)[:, ::-1] - after
        return np.array(self.variables)[local], self.count_terms(degree - 2) + lower

    def _count_links(self) -> int:
        count = len(self.variables) * self.count_terms(self.order - 1)
        return count // 2 if self.multilinear and self.order == len(self.variables) else count

    def _get_ranks(self) -> Indices:
        return terms.get_rank_table(len(self.variables), self.order, self.multilinear)

    def _unrank(self, degree: int, within: ArrayLike | None = None) -> Indices:
        return terms.unrank_factors(self._get_ranks(), degree, within)


@lru_cache(maxsize=8)
def _get_links(term_set: TermSet) -> Links:
    if (count := term_set._count_links()) > MAX_LINKS:
        raise TooLargeError(
            f"This needs a table of about {count:,} links between terms, past the limit of "
            f"{MAX_LINKS:,}. Truncate the polynomial to a lower order first."
        )
    parts = [np.empty((4, 0), np.int32)]
    for degree in range(1, term_set.order + 1):
        factors, lower = term_set._build_links(degree)
        row, column = np.nonzero(np.diff(factors, axis=1, append=-1))  # each input's last factor
        power = np.diff(row * degree + column, prepend=-1)
        term = term_set.count_terms(degree - 1) + row
        parts.append(np.array([factors[row, column], term, power, lower[row, column]], np.int32))
    table = np.concatenate(parts, axis=1)
    keys = table[0].astype(np.min_scalar_type(max(term_set.variables, default=0)))
    return Links(*table.take(np.argsort(keys, kind="stable"), axis=1))
