"""A model as a polynomial over features that are present or absent."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, overload

from polycast.api.load import load
from polycast.api.multilinear import Multilinear, SampledMultilinear
from polycast.api.multilinear_batch import MultilinearBatch, wrap_explanation
from polycast.api.set_function import Selection
from polycast.base.arrays import as_count, as_generator
from polycast.base.errors import InputError
from polycast.files.access import PathLike
from polycast.interactions.corners import Execution
from polycast.interactions.explanations import explain_model
from polycast.interactions.games import Request
from polycast.interactions.truth_table import is_table, transform_truth_table
from polycast.parallel.device import require_cpu
from polycast.parallel.protocols import Executor

type Scale = Literal["prediction", "probability", "margin"]


@overload
def multilinear(
    model: object,
    *,
    max_order: int | None = None,
    wrt: Selection | None = None,
    names: Sequence[str] | None = None,
    n_inputs: int | None = None,
    outputs: Selection | None = None,
    scale: Scale | None = None,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    device: str = "cpu",
) -> Multilinear: ...


@overload
def multilinear(
    model: object,
    *,
    max_order: int | None = None,
    at: object = None,
    baseline: object = None,
    wrt: Selection | None = None,
    names: Sequence[str] | None = None,
    n_inputs: int | None = None,
    outputs: Selection | None = None,
    scale: Scale | None = None,
    budget: int | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    device: str = "cpu",
) -> Multilinear | Any: ...  # or a sampled or batched result, by `budget` and the shape of `at`


def multilinear(
    model: object,
    *,
    max_order: int | None = None,
    at: object = None,
    baseline: object = None,
    wrt: Selection | None = None,
    names: Sequence[str] | None = None,
    n_inputs: int | None = None,
    outputs: Selection | None = None,
    scale: Scale | None = None,
    budget: int | None = None,
    seed: int = 0,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
    device: str = "cpu",
) -> Multilinear | SampledMultilinear | MultilinearBatch:
    """Compute the polynomial that a model is, when each feature is present or absent.

    A tree ensemble is read, and gives an exact sparse polynomial at any width. Any other model is
    evaluated on every combination of the features, or on `budget` random ones.

    Parameters
    ----------
    model
        A tree ensemble of XGBoost, LightGBM, scikit-learn or ONNX, as an object or a file; what
        `load_model` takes; an object with `predict_proba`, `decision_function` or `predict`; a
        function of one point or of a batch; or a table of values: 2^d in truth-table order, a
        pair (X, y), or a data frame.
    max_order : int, optional
        Compute only the subsets up to this size. Their coefficients are still exact.
    at : scalar, row or table, default 1
        Each input's value when present. A table gives one polynomial for each row.
    baseline : scalar, row or table, default 0
        Each input's value when absent. The model is averaged over the rows of a table.
    wrt : sequence of int or str, optional
        The inputs to vary; the others stay at the baseline.
    names : sequence of str, optional
        The features, if the model does not name them; for a data frame, its feature columns.
    n_inputs : int, optional
        The number of features, if nothing else gives it.
    outputs : sequence of int or str, optional
        The outputs or classes to keep; for a data frame, its value columns.
    scale : {"prediction", "probability", "margin"}, optional
        What to explain. Only a booster's margin (its log-odds, for a classifier) is a sum of
        trees. It is the default for a file, a background, many rows or more than 27 features.
    budget : int, optional
        Evaluate the model at most this many times, for each pair of a row and a baseline row,
        and fit a sparse polynomial to those values.
    seed : int
        Chooses those combinations.
    executor : Executor, optional
        A `concurrent.futures` executor or a Dask client, on which to evaluate the model.
    checkpoint : path, optional
        A file in which finished work is saved, and from which the same call resumes.
    device : {"cpu"}

    Returns
    -------
    Multilinear, SampledMultilinear or MultilinearBatch
        The second for a `budget`. The third if `at` has several rows, or if both `at` and
        `baseline` are tables.

    Raises
    ------
    InputError
        If `at` and `baseline` are left out for an estimator that does not show that it was
        trained on zeros and ones.
    ModelError
        If a model file is damaged, or its trees disagree with its library's predictions.
    SingularityError
        If the model is not finite on some combination.
    TooLargeError
        If there are too many combinations or terms. The message names the alternatives.

    Examples
    --------
    >>> import polycast as pc
    >>> b = pc.multilinear(lambda x: x[0] * x[1] + x[2], at=[2, 3, 5], baseline=0)
    >>> print(b)
    y0 = 5*x2 + 6*x0*x1
    >>> b.shapley().ravel()
    array([3., 3., 5.])
    """
    require_cpu(device)
    max_order = None if max_order is None else as_count(max_order, "max_order")
    if is_table(model):
        if any(value is not None for value in (at, baseline, wrt, scale, budget)):
            raise InputError(
                "A table already holds its corners. Leave out at, baseline, wrt, scale and budget."
            )
        return Multilinear.from_representation(
            transform_truth_table(model, max_order, names, outputs)
        )
    if isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == ".npz":
        model = load(model)
    budget = None if budget is None else as_count(budget, "budget", 1)
    n_inputs = None if n_inputs is None else as_count(n_inputs, "n_inputs")
    request = Request(at, baseline, wrt, names, n_inputs, outputs, scale, max_order, budget)
    rng = as_generator(as_count(seed, "seed"))
    explanations = explain_model(model, request, rng, Execution(executor, checkpoint))
    if explanations.game.mixtures.is_batch:
        return MultilinearBatch(explanations)
    return wrap_explanation(explanations, 0)
