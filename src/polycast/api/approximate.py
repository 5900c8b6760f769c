"""Polynomials for a whole region with a proved error, or for points with an observed error."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Literal, cast

import numpy as np
from numpy.typing import ArrayLike

from polycast.api.piecewise import Piecewise
from polycast.base.arrays import Floats, as_count, as_floats, as_points, require_finite
from polycast.base.errors import InputError
from polycast.base.names import get_labels
from polycast.files.access import PathLike
from polycast.graph.cost import validate_precision
from polycast.graph.model import Model
from polycast.importers import ModelSource, load_model, load_model_at
from polycast.importers.spec import OpenShapeError
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import Box, Region, RegionLike, as_region, get_box_bounds, get_hull
from polycast.polynomial.vectors import as_named_vector
from polycast.regions.approximation.refinement import approximate_model
from polycast.regions.approximation.request import Request
from polycast.regions.budget import BudgetError, Deadline
from polycast.regions.firmware.options import FirmwareOptions, MonotoneLike
from polycast.regions.problem import resolve_box


def approximate(
    model: ModelSource,
    box: RegionLike | ArrayLike,
    order: int | None = None,
    tol: ArrayLike | None = None,
    *,
    precision: str | None = None,
    input_scale: ArrayLike | None = None,
    output_scale: ArrayLike | None = None,
    max_bytes: int | None = None,
    monotone: MonotoneLike | None = None,
    blend: bool = False,
    through: ArrayLike | None = None,
    rotate: bool = True,
    clip: bool = True,
    max_pieces: int = 10_000,
    time_limit: float | Literal["auto"] | None = "auto",
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> Piecewise:
    """Fit polynomials to a model on a region, and prove their error.

    With `tol`, the region is split until the proved error is at most that. The order, the terms of
    each piece, rotated axes and an exact final clip are chosen to make the result small. With
    `order` alone there is one polynomial, near the best of that order, and its bound is tightened
    to 1.25 times the observed error.

    With sample points in place of a box, for states on a thin set such as an orbit, nothing is
    proved. One polynomial is fitted to 80% of the distinct points, at `order` or at the lowest
    order that meets `tol`. `observed_error` is its largest error at the held-out points and the
    others, and says nothing away from them. Only `order`, `tol` and `time_limit` apply.

    Parameters
    ----------
    model : Model, or what `load_model` takes
    box : Box, list of Box, or array_like of shape (n, inputs)
        The region. A list of boxes stands for their union. An array holds at least 10 sample
        points; a data frame is matched by name.
    order : int, optional
        The highest degree.
    tol : float or array_like of shape (outputs,), optional
        The absolute error to prove, or to observe on sample points.
    precision : {"int32", "float", "double"}, optional
        Let `tol` also cover the rounding of the C code that `export` writes in this precision.
        For "int32", the search also tries grids and tables, and takes the cheapest on a Cortex-M0.
    input_scale, output_scale : float or array_like, optional
        For "int32": value = integer * scale. By default, powers of two.
    max_bytes : int, optional
        A flash budget for the C code and its data. The fastest form that fits is chosen.
    monotone : int, str, list or dict, optional
        Inputs in which every output is proved monotone. The direction is the model's, or is given
        as in ``{"load": "increasing"}``.
    blend : bool
        Mix neighbouring pieces over a thin overlap, so that the result is continuous.
    through : array_like of shape (inputs,), optional
        A point of the region, such as an equilibrium, at which the result equals the model.
    rotate, clip : bool
        Whether the result may have rotated axes, and a final clip. Some algebra and the
        statistics refuse a result that has one.
    max_pieces : int
    time_limit : float, None or "auto"
        In seconds: by default 120 with `tol` and 10 without. None sets no limit.
    executor : Executor, optional
        From `concurrent.futures`, or a Dask client.
    checkpoint : path-like, optional
        A file that saves the work, from which the same call resumes.

    Returns
    -------
    Piecewise
        With a proved `error_bound` and an `observed_error`. For sample points, `error_bound` is
        None, and `box` is their bounding box, widened by a quarter on each side.

    Raises
    ------
    BudgetError
        If `tol` is not met within `max_pieces`, `max_bytes` and `time_limit`. Its `result` is what
        was reached, with its own error.
    SingularityError
        If the model has a pole, or leaves a function's domain, in the region.
    InputError
        If `tol` is below the rounding of the proof or of the C code, or if sample points come
        with an option that needs a box.

    Examples
    --------
    >>> import numpy as np
    >>> import polycast as pc
    >>> q = pc.approximate(np.exp, pc.Box([0], [1]), tol=1e-6)
    >>> q.n_pieces, q.order, bool(q.error_bound <= 1e-6)
    (1, 6, True)
    >>> angles = np.linspace(0, 2 * np.pi, 200)
    >>> circle = np.column_stack([np.cos(angles), np.sin(angles)])
    >>> q = pc.approximate(lambda x: x[0] / np.sqrt(x @ x), circle, tol=1e-9)
    >>> q.order, q.error_bound, bool(q.observed_error <= 1e-9)
    (1, None, True)
    """
    if order is None and tol is None:
        raise InputError(
            "Give order (--order) for one polynomial, tol (--tol) for an error, or both."
        )
    order = None if order is None else as_count(order, "order")
    max_pieces = as_count(max_pieces, "max_pieces", 1)
    if isinstance(time_limit, str) and time_limit == "auto":
        time_limit = 10.0 if tol is None else 120.0
    deadline = Deadline(time_limit)
    if _is_point_set(box):
        _reject_options(
            "it needs a proof on a region, and the error on sample points is only observed",
            precision=precision, input_scale=input_scale, output_scale=output_scale,
            max_bytes=max_bytes, monotone=monotone,
        )  # fmt: skip
        _reject_options(
            "they get one least-squares fit, with no pieces, constraints or proof search",
            blend=_as_flag(blend, "blend") or None, through=through, executor=executor,
            checkpoint=checkpoint,
        )  # fmt: skip
        return _approximate_points(model, box, order, tol, deadline)
    if precision is not None and validate_precision(precision) and tol is None:
        raise InputError(f"precision (--precision) is {precision!r}, which needs tol (--tol).")
    box = cast(RegionLike, box)
    lowers, uppers = get_box_bounds(as_region(box))
    model = load_model_at(model, Box(lowers[0], uppers[0]).center)
    region = as_region(box, model.input_names)
    resolve_box(model, get_hull(region))
    request = Request(
        model,
        region,
        order,
        None if tol is None else _as_tolerance(tol, model),
        precision,
        max_pieces,
        _as_flag(blend, "blend"),
        None if through is None else _as_region_point(through, region, model),
        _as_flag(rotate, "rotate"),
        _as_flag(clip, "clip"),
    )
    options = FirmwareOptions.from_arguments(
        request, input_scale, output_scale, max_bytes, monotone
    )
    with _wrap_partial_result():
        if options is None:
            p = approximate_model(request, deadline, executor, checkpoint)
        else:
            from polycast.regions.firmware.search import approximate_for_firmware  # imports SciPy

            p = approximate_for_firmware(request, options, deadline, executor, checkpoint)
    return Piecewise.from_representation(p)


def _is_point_set(region: object) -> bool:
    """A tuple is (lower, upper), and a list of boxes is a union."""
    if isinstance(region, list):
        return bool(region) and not isinstance(region[0], Box)
    return hasattr(region, "shape") or isinstance(region, Mapping)


def _reject_options(reason: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            flag = "--workers, --scheduler" if name == "executor" else f"--{name.replace('_', '-')}"
            raise InputError(
                f"{name} ({flag}) is not supported with sample points: {reason}. Omit it, or give "
                "a box or a list of boxes."
            )


def _approximate_points(
    source: ModelSource, table: object, order: int | None, tol: ArrayLike | None, deadline: Deadline
) -> Piecewise:
    from polycast.fitting.point_sets import approximate_on_points

    parameter = "The sample points"
    try:
        model = load_model(source)
    except OpenShapeError:  # the first point gives the shape of the input
        labels = get_labels(table)
        rows = as_points(table, labels, parameter)[0] if labels else as_floats(table, parameter)
        if not rows.ndim or not rows.size:
            raise InputError(f"{parameter} have shape {rows.shape}; give (n, inputs).") from None
        require_finite(rows, parameter)
        model = load_model_at(source, np.atleast_1d(rows[0]))
    points = as_points(table, model.input_names, parameter)[0]
    require_finite(points, parameter)
    tolerance = None if tol is None else _as_tolerance(tol, model)
    with _wrap_partial_result():
        p = approximate_on_points(model, points, order, tolerance, deadline)
    return Piecewise.from_representation(p)


@contextmanager
def _wrap_partial_result() -> Iterator[None]:
    """Convert the `result` of a BudgetError to a Piecewise."""
    try:
        yield
    except BudgetError as error:
        if error.result is not None:
            error.result = Piecewise.from_representation(error.result)
        raise


def _as_tolerance(tol: ArrayLike, model: Model) -> Floats:
    values = tol if get_labels(tol) is None else as_points(tol, model.output_names, "tol")[0]
    values = as_floats(values, "tol").ravel()
    if len(values) not in (1, model.n_outputs) or not (np.isfinite(values) & (values > 0)).all():
        raise InputError(
            f"tol must be a finite number above 0, or one per output; got {tol!r:.60}."
        )
    return np.broadcast_to(values, model.n_outputs).copy()


def _as_region_point(through: ArrayLike, region: Region, model: Model) -> Floats:
    point = as_named_vector(through, model.input_names, "through")
    if not region.contains(point):
        raise InputError(f"through={point.tolist()} is outside the region. Give a point inside it.")
    return point


def _as_flag(value: bool, parameter: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{parameter} must be True or False; got {value!r:.60}.")
    return bool(value)
