"""Taylor models of a vector in many cells, as arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.base.rounding import compute_center_radius, inflate_bound, round_down, round_up
from polycast.enclosure.term_table import TermTable, build_term_table


@dataclass(frozen=True, eq=False)
class TaylorModels:
    """The claim that, in each cell and at each point t of [-1, 1]^n_variables, an element is

        Σ_α coefficients[α] · t^α  +  Σ_k symbols[k] · ξ_k  +  radius · η,    within [lower, upper],

    for some ξ_k in [-1, 1] that all elements share, and some η in [-1, 1] of its own. An element
    that may be undefined or may overflow has an infinite radius and an infinite interval.
    """

    n_variables: int
    order: int
    coefficients: Floats  # (cells, elements, terms), complete up to some degree <= order
    symbols: Floats  # (cells, elements, symbols)
    radius: Floats  # (cells, elements), like `lower` and `upper`
    lower: Floats
    upper: Floats

    @classmethod
    def from_cells(cls, lower: Floats, upper: Floats, variables: Indices, order: int) -> Self:
        """Return the inputs on (cells, inputs) boxes: center + radius · t_i for the inputs in
        `variables`, with the numbers of `compute_center_radius`, and plain intervals for the rest.
        """
        center, radius = compute_center_radius(lower, upper)
        coefficients = np.zeros((*center.shape, 1 + len(variables)))
        coefficients[..., 0] = center
        coefficients[:, variables, 1 + np.arange(len(variables))] = radius[:, variables]
        radius[:, variables] = 0.0
        return cls(len(variables), order, coefficients, coefficients[..., :0], radius, lower, upper)

    @property
    def table(self) -> TermTable:
        return build_term_table((1,) * self.n_variables, self.order)

    @property
    def shape(self) -> tuple[int, ...]:
        """(cells, elements)."""
        return self.radius.shape

    @property
    def degree(self) -> int:
        return int(np.searchsorted(self.table.degree_ends, self.coefficients.shape[2]))

    @property
    def terms(self) -> Floats:
        """The coefficients as (terms, cells, elements)."""
        return np.moveaxis(self.coefficients, 2, 0)

    @property
    def remainder(self) -> Floats:
        """How far each element can be from its polynomial."""
        noise: Floats = np.abs(self.symbols).sum(axis=2)
        return inflate_bound(noise + self.radius)

    @property
    def arrays(self) -> tuple[Floats, ...]:
        return self.coefficients, self.symbols, self.radius, self.lower, self.upper

    def select(self, index: slice | np.ndarray | tuple[slice, slice]) -> Self:
        """Return the models at `index`, which applies to (cells, elements)."""
        return type(self)(self.n_variables, self.order, *(array[index] for array in self.arrays))


def pad_last_axis(array: Floats, size: int) -> Floats:
    """Return a copy of `array`, with zeros appended along its last axis up to `size`."""
    padded = np.zeros((*array.shape[:-1], size))
    padded[..., : array.shape[-1]] = array
    return padded


def join_models(parts: Sequence[TaylorModels]) -> TaylorModels:
    """Return the elements of all `parts`, whose symbols with equal indices are the same symbols."""
    arrays = []
    for group in zip(*(part.arrays for part in parts), strict=True):
        size = max(array.shape[-1] for array in group)
        padded = [pad_last_axis(array, size) if array.ndim == 3 else array for array in group]
        arrays.append(np.concatenate(padded, axis=1))
    return TaylorModels(parts[0].n_variables, parts[0].order, *arrays)


def add_interval(models: TaylorModels, center: Floats, radius: Floats | float) -> TaylorModels:
    """Return models + center ± radius."""
    coefficients = models.coefficients.copy()
    coefficients[..., 0] += center
    rounding = np.abs(np.spacing(coefficients[..., 0]))  # allowance: control_offset
    return replace(
        models,
        coefficients=coefficients,
        radius=inflate_bound(models.radius + radius + rounding),
        lower=round_down(models.lower + round_down(center - radius)),
        upper=round_up(models.upper + round_up(center + radius)),
    )
