"""Lipschitz constants."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, as_number
from polycast.base.errors import InputError
from polycast.files.access import PathLike
from polycast.importers import ModelSource, check_source, load_model_at
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import BoxLike, as_box
from polycast.regions.budget import Deadline, require_positive
from polycast.regions.lipschitz import LipschitzSearch
from polycast.regions.problem import resolve_box


class LipschitzBounds(NamedTuple):
    """Bounds on the least L with |f(a) - f(b)| <= L |a - b| for all a and b in a box.

    Attributes
    ----------
    lower : float
        Attained: the norm of the Jacobian at `point`.
    upper : float
        Proved.
    point : ndarray of shape (inputs,)
    tight : bool
        Whether `upper` is within `rtol` of `lower`.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> result = pc.bound_lipschitz_constant(np.tanh, pc.Box([-2], [2]))
    >>> 0.99 < result.lower <= 1 <= result.upper < 1.01, result.tight
    (True, True)
    """

    lower: float
    upper: float
    point: Floats
    tight: bool


def bound_lipschitz_constant(
    model: ModelSource,
    box: BoxLike,
    norm: float = np.inf,
    rtol: float = 0.01,
    *,
    time_limit: float | None = 10.0,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> LipschitzBounds:
    """Prove how fast a model's outputs can change with its inputs, over a box.

    Parameters
    ----------
    model : ModelSource
        Anything that `load_model` takes. It may have kinks.
    box : BoxLike
        Inputs whose interval has no width are constants.
    norm : {1, 2, np.inf}
        The vector norm in which both the inputs and the outputs are measured.
    rtol : float
        The search stops when `upper` is at most 1 + `rtol` times `lower`.
    time_limit : float or None
        In seconds. When it expires, the bounds reached are returned, with `tight` False.
    executor : Executor, optional
        A `concurrent.futures` executor or a Dask client, on which the cells are bounded.
    checkpoint : path-like, optional
        A file in which the search saves its work, and from which the same call resumes.

    Returns
    -------
    LipschitzBounds

    Raises
    ------
    UnsupportedError
        If the model may jump inside the box.
    SingularityError
        If the model or its slope is unbounded in the box, as that of a square root is at 0.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> matrix, box = np.array([[1.0, 2], [3, 4]]), pc.Box([0, 0], [1, 1])
    >>> round(pc.bound_lipschitz_constant(lambda x: matrix @ x, box, norm=2).upper, 3)
    5.465
    """
    if (norm := as_number(norm, "norm")) not in (1, 2, np.inf):
        raise InputError(f"norm must be 1, 2 or inf; got {norm:g}.")
    rtol, deadline = require_positive(rtol, "rtol"), Deadline(time_limit)
    model = load_model_at(model, as_box(box).center)
    box = resolve_box(model, box)
    search = LipschitzSearch(model.graph, box, norm)
    search.problem.set_executor(executor, checkpoint, "lipschitz", {"norm": norm, "rtol": rtol})
    floor = search.estimate_rounding_floor()
    deadline.restart()
    search.run(lambda attained: np.maximum(attained, 0.0) * (1 + rtol) + floor, deadline)
    search.raise_if_singular()
    check_source(model, box.lower, box.upper, search.point)
    return LipschitzBounds(
        min(search.lower, search.upper), search.upper, search.point, search.is_complete
    )
