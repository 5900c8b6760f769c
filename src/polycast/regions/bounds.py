"""`bounds`: proved ranges of a model's outputs over a box."""

import numpy as np
from numpy.typing import ArrayLike

from polycast.base.arrays import Floats
from polycast.enclosure.reference import build_zero_reference
from polycast.files.access import PathLike
from polycast.importers import ModelSource, check_source
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import Box, BoxLike
from polycast.regions.budget import (
    BudgetError,
    Deadline,
    limit_blas_and_ignore_overflow,
    require_positive,
)
from polycast.regions.error_search import ErrorSearch
from polycast.regions.problem import BoundingProblem, load_model_for_box, resolve_box


class Bounds(Box):
    """A box that is proved to contain every output.

    Attributes
    ----------
    lower, upper : ndarray of shape (outputs,)
    observed : Box
        Around the outputs that the search evaluated.
    argmin, argmax : ndarray of shape (outputs, inputs)
        Row j is the input at which output j is `observed.lower[j]`, or `observed.upper[j]`.
    undecided_fraction : float
        The fraction of the input box on which the bounds did not come within `rtol`.
    """

    observed: Box
    argmin: Floats
    argmax: Floats
    undecided_fraction: float

    def __init__(
        self, lower: ArrayLike, upper: ArrayLike, observed: Box, argmin: Floats, argmax: Floats,
        undecided_fraction: float = 0.0,
    ) -> None:  # fmt: skip
        vars(self).update(
            observed=observed, argmin=argmin, argmax=argmax, undecided_fraction=undecided_fraction
        )
        super().__init__(lower, upper)

    def __repr__(self) -> str:
        return f"Bounds(proved: {super().__repr__()}, observed: {self.observed!r})"


def bounds(
    model: ModelSource,
    box: BoxLike,
    rtol: float = 0.01,
    *,
    time_limit: float | None = 60.0,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> Bounds:
    """Prove a range for each output of a model over a box of inputs.

    Parameters
    ----------
    model : Model, or anything that `load_model` takes
    box : Box
    rtol : float
        Each proved range is at most 1 + `rtol` times as wide as the true one, apart from rounding.
    time_limit : float or None
        In seconds.
    executor : Executor, optional
        A `concurrent.futures` executor or a Dask client, on which the cells are bounded.
    checkpoint : path-like, optional
        A file in which the search saves its work, and from which the same call resumes.

    Returns
    -------
    Bounds
        A `Box` that contains every output, with the `observed` range, `argmin` and `argmax`.

    Raises
    ------
    BudgetError
        If `rtol` is not met in time. Its `result` holds the wider `Bounds` that were proved.
    SingularityError
        If the model is undefined somewhere in the box.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> ranges = pc.bounds(lambda x: np.sin(x[0]) * x[1], pc.Box([0, 1], [3, 2]), rtol=1e-4)
    >>> ranges.upper.round(2), ranges.argmax.round(1)
    (array([2.]), array([[1.6, 2. ]]))
    """
    rtol, deadline = require_positive(rtol, "rtol"), Deadline(time_limit)
    model = load_model_for_box(model, box)
    box = resolve_box(model, box)
    with limit_blas_and_ignore_overflow():
        problem = BoundingProblem(model.graph, box)
        problem.set_executor(executor, checkpoint, "bounds", {"rtol": rtol})
        floor = problem.estimate_rounding_floor()
        reference = build_zero_reference(problem.n_variables, model.n_outputs)
        search = ErrorSearch(problem, reference, box.lower[None], box.upper[None])

        def get_goals(observed: Floats) -> Floats:
            margin = np.maximum(np.nan_to_num(rtol * observed.mean(axis=1)), 4 * floor)
            goals: Floats = observed + margin + 4 * np.spacing(np.abs(observed))
            return goals

        problem.compile_kernels(problem.has_kinks)
        deadline.restart()
        search.run(get_goals, deadline, "Bounding")
    (witnesses,) = search.witnesses
    check_source(model, box.lower, box.upper, witnesses.swapaxes(0, 1))
    (proved,), (attained,) = search.get_finite_bounds(), search.observed
    observed = Box(0.0 - attained[0], attained[1])
    argmin, argmax = witnesses
    result = Bounds(0.0 - proved[0], proved[1], observed, argmin, argmax, search.undecided_fraction)
    if not search.is_complete:
        j = int(np.argmax((search.bounds - get_goals(search.observed)).max(axis=(0, 1))))
        raise BudgetError(
            f"The bounds did not come within rtol={rtol:g} in {search.cell_count:,} cells, on "
            f"{100 * search.undecided_fraction:.3g}% of the box: {model.output_names[j]!r} is "
            f"proved to lie in [{float(result.lower[j])}, {float(result.upper[j])}], and was "
            f"observed in [{observed.lower[j]:.6g}, {observed.upper[j]:.6g}]. Raise time_limit "
            "(--time-limit) or rtol, or give a smaller box. The error's `result` has the bounds.",
            result,
        )
    return result
