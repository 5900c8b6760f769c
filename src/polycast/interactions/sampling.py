"""A sparse multilinear polynomial fitted to a game's values on random corners."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from polycast.base.arrays import Floats
from polycast.base.errors import InputError, TooLargeError
from polycast.fitting.errors import Errors, measure_errors
from polycast.fitting.product_basis import ProductBasis
from polycast.fitting.selection import select_series, stack_series
from polycast.interactions.corners import CornerJob, Execution, evaluate_corners
from polycast.interactions.games import Game
from polycast.interactions.polynomials import (
    build_multilinear,
    merge_terms,
    transform_corner_values,
)
from polycast.interactions.walsh import from_walsh
from polycast.polynomial.evaluation import evaluate_representation
from polycast.polynomial.representation import Representation
from polycast.polynomial.subsets import rank_masks

HOLDOUT_FRACTION = 0.1
MIN_SAMPLES = 10
MAX_MASK_VALUES = 50_000_000  # samples × features
ROUNDING_NOISE = 1e-12  # of the largest value; a smaller coefficient is what cancellation left


class SampledPolynomial(NamedTuple):
    """`held_out` is the error of a fit to the other samples; `polynomial` is fitted to them all."""

    polynomial: Representation
    held_out: Errors


def fit_sampled_polynomials(
    game: Game, budget: int, rng: np.random.Generator, execution: Execution
) -> list[SampledPolynomial]:
    """Fit each explained row, on the same corners."""
    width, count = len(game.mixtures.varied), budget - game.probe_count
    if count < MIN_SAMPLES:
        raise InputError(f"budget must be at least {MIN_SAMPLES + game.probe_count}; got {budget}.")
    if min(count, 2**width) * width > MAX_MASK_VALUES:
        raise TooLargeError(
            f"budget={budget:,} times {width:,} features is past the limit of "
            f"{MAX_MASK_VALUES:,}. Lower budget, or vary fewer features with wrt."
        )
    masks = _draw_masks(count, width, rng)
    training_count = len(masks) - max(1, int(HOLDOUT_FRACTION * len(masks)))
    polynomials = []
    for values in evaluate_corners(CornerJob(game, masks=masks), len(masks), execution):
        trial = _fit_polynomial(game, masks[:training_count], values[:training_count])
        predicted = evaluate_representation(trial, masks[training_count:].astype(np.float64))
        held_out = measure_errors(predicted, values[training_count:])
        polynomials.append(SampledPolynomial(_fit_polynomial(game, masks, values), held_out))
    return polynomials


def _draw_masks(count: int, width: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """Draw distinct uniform corners, after the one with no feature and the one with all."""
    if width < 63:
        codes = 1 + rng.choice(2**width - 2, min(count, 2**width) - 2, replace=False)
        masks = codes[:, None] >> np.arange(width) & 1 > 0
    else:
        masks = rng.random((count - 2, width)) < 0.5
    return np.concatenate([np.repeat([[False], [True]], width, axis=1), masks])


def _fit_polynomial(game: Game, masks: NDArray[np.bool_], values: Floats) -> Representation:
    names = game.mixtures.feature_names
    if len(masks) == 2 ** len(names):  # every corner is known, so nothing is left to estimate
        ordered = values[np.argsort(rank_masks(masks))]
        terms, coefficients = transform_corner_values(ordered, len(names), len(names))
        p = build_multilinear(terms, coefficients, names, game.output_names)
    else:
        basis = ProductBasis.from_signs(1.0 - 2.0 * masks)
        series = stack_series([select_series(basis, column) for column in values.T])
        p = from_walsh(
            build_multilinear(*merge_terms(*series, len(names)), names, game.output_names)
        )
    is_noise = np.abs(p.coefficients) <= ROUNDING_NOISE * np.abs(values).max(axis=0)
    return replace(
        p, coefficients=np.where(is_noise, 0.0, p.coefficients), is_sampled=True
    ).compact()
