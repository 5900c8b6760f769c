"""Choosing the reconciliation by cross-validation."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from polycast.base.errors import InputError, TooLargeError
from polycast.machines.descent import split_folds
from polycast.machines.form import Matrix
from polycast.machines.problem import TrainingProblem
from polycast.machines.training import LEARNERS, TrainingSettings
from polycast.tracing.activations import log_softmax


def expand_class_scores(scores: Any) -> Any:
    """Return (n, classes) scores. Two classes share one score, the log-odds of the second."""
    return (
        np.concatenate([np.zeros((len(scores), 1)), scores], 1) if scores.shape[1] == 1 else scores
    )


def compute_held_out_losses(
    rows: Matrix,
    target: NDArray[Any],
    n_classes: int,
    settings: TrainingSettings,
    rng: np.random.Generator,
) -> dict[str, float]:
    """Compute the squared error or log loss of each reconciliation within its limits."""
    if len(target) < 2:
        raise InputError("Cross-validation needs more than one sample. Name a reconciliation.")
    splits = [
        (TrainingProblem(rows[training], target[training], n_classes), validation)
        for training, validation in split_folds(len(target), rng)
    ]
    losses = {}
    for name, learner in LEARNERS.items():
        if n_classes and name == "perceptron":  # the same as the linear classifier
            continue
        with suppress(TooLargeError):
            parts = []
            for problem, validation in splits:
                scores = learner(problem, settings, rng)(rows[validation])
                if n_classes:
                    logs = log_softmax(expand_class_scores(scores))
                    parts.append(-logs[np.arange(len(validation)), target[validation]])
                else:
                    parts.append((scores[:, 0] - target[validation]) ** 2)
            losses[name] = float(np.concatenate(parts).mean())
    if not losses:
        raise TooLargeError("Every reconciliation is past its size limit. Use fewer features.")
    return losses
