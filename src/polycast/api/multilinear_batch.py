"""The multilinear polynomials of many rows, and the results that `multilinear` wraps."""

import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from polycast.api.multilinear import Multilinear, SampledMultilinear
from polycast.api.set_function import Interaction, SetFunction
from polycast.base.arrays import Floats, as_count
from polycast.files.access import PathLike
from polycast.fitting.errors import Errors
from polycast.interactions import converters
from polycast.interactions.explanations import Explanations, compute_interactions, rank_pairs
from polycast.interactions.indices import compute_banzhaf_weight, compute_shapley_weight


class MultilinearBatch:
    """One multilinear polynomial for each explained row, against one baseline or background.

    `batch[i]` is row i's `Multilinear`, or its `SampledMultilinear` if a `budget` was given. For a
    tree ensemble, the methods here take time in rows plus background, and build no polynomial.

    Attributes
    ----------
    input_names, output_names : tuple of str
    scale : {"prediction", "probability", "margin"}
        Which output of the model is explained.
    background_count : int
    held_out : list of Errors or None
        Each row's held-out error if the polynomials are sampled; None if they are exact.

    Examples
    --------
    >>> import polycast as pc
    >>> batch = pc.multilinear(lambda X: X[:, 0] * X[:, 1], at=[[1, 2], [3, 4]], baseline=0)
    >>> batch.shapley()[..., 0]
    array([[1., 1.],
           [6., 6.]])
    """

    def __init__(self, explanations: Explanations) -> None:
        self._explanations, game = explanations, explanations.game
        self.input_names, self.output_names = game.mixtures.feature_names, game.output_names
        self.scale, self.background_count = game.scale, len(game.mixtures.background)
        self.held_out: list[Errors] | None = explanations.held_out

    def __len__(self) -> int:
        return len(self._explanations.game.mixtures.at)

    def __getitem__(self, row: int) -> Multilinear | SampledMultilinear:
        return wrap_explanation(self._explanations, range(len(self))[operator.index(row)])

    def __iter__(self) -> Iterator[Multilinear | SampledMultilinear]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return (
            f"MultilinearBatch({len(self)} rows, {len(self.input_names)} inputs, "
            f"{'exact' if self.held_out is None else 'sampled'} {self.scale} against "
            f"{self.background_count} baseline rows)"
        )

    @property
    def base_values(self) -> Floats:
        """The (rows, outputs) value with no feature present: the mean over the background."""
        return self._explanations.compute_base_values()

    def shapley(self) -> Floats:
        """Compute the (rows, inputs, outputs) Shapley values."""
        return self._explanations.compute_indices(compute_shapley_weight, 1)

    def banzhaf(self) -> Floats:
        """Compute the (rows, inputs, outputs) Banzhaf values."""
        return self._explanations.compute_indices(compute_banzhaf_weight, 1)

    def shapley_interactions(self, order: int = 2) -> list[SetFunction]:
        """Compute each row's Shapley interaction index of every subset up to `order`."""
        rows = compute_interactions(
            self._explanations, compute_shapley_weight, as_count(order, "order")
        )
        return [SetFunction.from_representation(p) for p in rows]

    def banzhaf_interactions(self, order: int = 2) -> list[SetFunction]:
        """Compute each row's Banzhaf interaction index of every subset up to `order`."""
        rows = compute_interactions(
            self._explanations, compute_banzhaf_weight, as_count(order, "order")
        )
        return [SetFunction.from_representation(p) for p in rows]

    def rank_pairs(self, count: int = 10) -> list[Interaction]:
        """List the pairs with the largest mean |Shapley interaction index| over the rows."""
        pairs, means = (
            array[: as_count(count, "count")] for array in rank_pairs(self._explanations)
        )
        return [
            Interaction((i, j), (self.input_names[i], self.input_names[j]), value)
            for (i, j), value in zip(pairs.tolist(), means, strict=True)
        ]

    def to_shap(self, output: int | str | None = None, interactions: bool = False) -> Any:
        """Convert to a `shap.Explanation`, for shap's plots.

        Parameters
        ----------
        output : int or str, optional
            The output to convert. By default all, along a last axis if there are several.
        interactions : bool
            Give shap's (rows, inputs, inputs) interaction values: half of each pair's index on
            either side of the diagonal, and the rest of each Shapley value on it.

        Raises
        ------
        MissingExtraError
            If shap is not installed.
        """
        values = self.shapley()
        if interactions:
            pairs = self._explanations.compute_indices(compute_shapley_weight, 2)
            values = converters.build_interaction_matrices(values, pairs)
        mixtures = self._explanations.game.mixtures
        return converters.build_shap_explanation(
            values, self.base_values, mixtures.list_cells(mixtures.at),
            self.input_names, self.output_names, output,
        )  # fmt: skip

    def to_shapiq(
        self, order: int = 2, index: str = "k-SII", output: int | str | None = None
    ) -> list[Any]:
        """Convert each row to shapiq's `InteractionValues`; see `MultilinearBase.to_shapiq`."""
        return [b.to_shapiq(order, index, output) for b in self]

    def report(self, path: PathLike) -> None:
        """Write an HTML page on the features and pairs that matter most across the rows.

        Raises
        ------
        MissingExtraError
            If matplotlib is not installed.
        """
        from polycast.report.attributions import write_attribution_report

        write_attribution_report(self._explanations, path)


def wrap_explanation(explanations: Explanations, row: int) -> Multilinear | SampledMultilinear:
    """Build one row's result, with a record of what its 1 and 0 stand for."""
    game, mixtures = explanations.game, explanations.game.mixtures
    at, background = mixtures.at[row : row + 1], mixtures.background
    corners = np.stack([background.mean(axis=0), at[0]])
    is_symbolic = ~np.isfinite(corners).all(axis=0)
    is_symbolic[list(mixtures.codec.labels)] = True
    corners = np.where(is_symbolic, [[0.0], [1.0]], corners)[:, mixtures.varied]
    p = replace(explanations.get_polynomial(row), corners=corners)
    origin = {
        "scale": game.scale,
        "background_count": len(background),
        "at_cells": mixtures.list_cells(at)[0],
        "baseline_cells": mixtures.list_cells(background)[0] if len(background) == 1 else None,
    }
    if explanations.held_out is None:
        return Multilinear.from_representation(p, **origin)
    return SampledMultilinear.from_representation(p, held_out=explanations.held_out[row], **origin)
