"""The direction in which each output is to be monotone, from samples of the model."""

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.graph.model import Model
from polycast.polynomial.box import Box
from polycast.regions.problem import evaluate_finite

LINE_COUNT, LINE_SAMPLES = 64, 129


def find_directions(
    model: Model, box: Box, monotone: tuple[tuple[int, int], ...], tolerance: Floats
) -> Floats:
    """Return the (inputs, outputs) signs; 0 for an input that is free.

    If the model moves against a sign by more than twice `tolerance`, no monotone function is within
    `tolerance` of it, and an InputError says so.
    """
    signs = np.zeros((model.n_inputs, model.n_outputs))
    for i, requested_sign in monotone:
        points = np.repeat(box.sample(LINE_COUNT)[:, None], LINE_SAMPLES, axis=1)
        points[..., i] = np.linspace(box.lower[i], box.upper[i], LINE_SAMPLES)
        values = evaluate_finite(model.graph, points.reshape(-1, model.n_inputs))
        values = values.reshape(LINE_COUNT, LINE_SAMPLES, -1)
        falls, rises = (
            (np.maximum.accumulate(v, axis=1) - v).max(axis=(0, 1)) for v in (values, -values)
        )
        signs[i] = requested_sign or np.where(falls <= rises, 1, -1)
        reversals = np.where(signs[i] > 0, falls, rises)
        if (reversals > 2 * tolerance).any():
            j = int(np.argmax(reversals / tolerance))
            raise InputError(
                f"monotone cannot be met: {model.output_names[j]!r} "
                f"{'falls' if signs[i, j] > 0 else 'rises'} by {reversals[j]:.3g} as "
                f"{model.input_names[i]!r} grows, so the best possible tol is about "
                f"{reversals[j] / 2:.3g}. Raise tol, or give a box on which the model is monotone."
            )
    return signs
