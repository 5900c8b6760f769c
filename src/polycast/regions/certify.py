"""`certify`: a proved bound on the distance between a model and a polynomial."""

from typing import NamedTuple

import numpy as np

from polycast.base.arrays import Floats, Indices, format_list
from polycast.base.errors import InputError
from polycast.base.names import NameIndex, has_default_names, match_names
from polycast.enclosure.reference import build_reference
from polycast.files.access import PathLike
from polycast.graph.model import Model
from polycast.importers import ModelSource, check_source
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import Box, BoxLike, Region, as_box, get_box_bounds, get_hull
from polycast.polynomial.reduction import select_outputs
from polycast.polynomial.representation import Representation, ResultLike, as_representation
from polycast.polynomial.term_set import DenseTermSet
from polycast.regions.approximation.staged import bound_staged_error
from polycast.regions.budget import (
    BudgetError,
    Deadline,
    limit_blas_and_ignore_overflow,
    require_positive,
)
from polycast.regions.error_search import ErrorSearch, build_relative_goals
from polycast.regions.problem import BoundingProblem, load_model_for_box


class Certificate(NamedTuple):
    """What `certificate` found, in the order of the model's outputs and inputs.

    Attributes
    ----------
    error_bound : ndarray of shape (outputs,)
        Proved.
    observed_error : ndarray of shape (outputs,)
        The largest error that was observed.
    worst_inputs : ndarray of shape (outputs, inputs)
        Where each was observed.
    tight : bool
        Whether the bounds came within `rtol` of the observed errors, or within rounding.
    """

    error_bound: Floats
    observed_error: Floats
    worst_inputs: Floats
    tight: bool


def certify(
    model: ModelSource,
    p: ResultLike,
    box: BoxLike | None = None,
    rtol: float = 0.1,
    *,
    time_limit: float | None = 10.0,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> Floats:
    """Prove a bound on |model - p| over a box.

    Parameters
    ----------
    model : Model, or anything that `load_model` takes
    p : Polynomial or Piecewise
        Its inputs and outputs are matched to the model's by name.
    box : Box, optional
        A `Piecewise` has its own region by default. For an expansion in some inputs (`wrt=`), a
        box over those inputs leaves the others fixed; a box over all the model's lets them vary.
    rtol : float
        The search stops when the bound is within this fraction of an observed error.
    time_limit : float or None
        The search also stops after this many seconds. The bound is proved in either case.
    executor : Executor, optional
        A `concurrent.futures` executor or a Dask client, on which the cells are bounded.
    checkpoint : path-like, optional
        A file in which the search saves its work, and from which the same call resumes.

    Returns
    -------
    ndarray of shape (outputs,)

    Raises
    ------
    InputError
        If the names or sizes of `model`, `p` and `box` disagree.
    SingularityError
        If the model is undefined somewhere in the box.
    BudgetError
        If no finite bound is proved in time.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> p = pc.taylor(np.exp, at=[0], order=2)
    >>> pc.certify(np.exp, p, pc.Box(-0.5, 0.5), rtol=0.001).round(3)
    array([0.024])
    """
    return certificate(
        model, p, box, rtol, time_limit=time_limit, executor=executor, checkpoint=checkpoint
    ).error_bound


def certificate(
    model: ModelSource,
    p: ResultLike,
    box: BoxLike | None = None,
    rtol: float = 0.1,
    *,
    time_limit: float | None = 10.0,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> Certificate:
    """Prove a bound on |model - p| as `certify` does, and also return the worst inputs found.

    Parameters
    ----------
    model, p, box, rtol, time_limit, executor, checkpoint
        As for `certify`.

    Returns
    -------
    Certificate
        With `error_bound`, `observed_error`, `worst_inputs` and `tight`.

    Raises
    ------
    InputError, SingularityError, BudgetError
        As for `certify`.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> result = pc.certificate(np.exp, pc.taylor(np.exp, at=[0], order=2), pc.Box(-0.5, 0.5))
    >>> result.tight, result.worst_inputs.round(2)
    (True, array([[0.5]]))
    """
    rtol, deadline = require_positive(rtol, "rtol"), Deadline(time_limit)
    p = as_representation(p)
    if p.corners is not None:
        raise InputError("p is a Multilinear, but certify takes a Polynomial or a Piecewise.")
    origin = np.zeros(p.n_inputs + len(p.fixed_inputs))
    model = load_model_for_box(model, Box(origin, origin))
    inputs, outputs = _match_inputs(model, p), _match_outputs(model, p)
    if set(p.stages) - {"union"}:
        return _certify_staged(model, p, inputs, outputs, box, rtol, deadline, executor, checkpoint)
    lower, upper, pieces = _list_cells(model, p, inputs, box)
    used, pieces = np.unique(pieces, return_inverse=True)
    p = p.with_terms(DenseTermSet(p.terms.variables, p.order))
    variables = np.array(p.terms.variables, np.int64)
    polynomials = (
        p.coefficients[used][..., outputs],
        p.centers[used][:, variables],
        p.order,
        inputs[variables],
    )
    piece_lower, piece_upper = np.full((2, len(used), model.n_inputs), [[[np.inf]], [[-np.inf]]])
    np.minimum.at(piece_lower, pieces, lower)
    np.maximum.at(piece_upper, pieces, upper)
    with limit_blas_and_ignore_overflow():
        problem = BoundingProblem(model.graph, Box(lower.min(axis=0), upper.max(axis=0)))
        problem.set_executor(
            executor, checkpoint, "certify", {"polynomial": polynomials, "rtol": rtol}
        )
        reference = build_reference(*polynomials, piece_lower, piece_upper, problem.variables)
        get_goals = build_relative_goals(rtol, problem.estimate_rounding_floor(), reference)
        search = ErrorSearch(problem, reference, lower, upper, pieces)
        problem.compile_kernels(problem.has_kinks)
        deadline.restart()
        search.run(get_goals, deadline, "Proving")
    observed = search.observed.reshape(-1, model.n_outputs)
    witnesses = search.witnesses.reshape(len(observed), model.n_outputs, -1)
    worst_inputs = witnesses[observed.argmax(axis=0), np.arange(model.n_outputs)]
    check_source(model, lower, upper, worst_inputs)
    bound = search.get_finite_bounds().max(axis=(0, 1))
    return Certificate(bound, np.abs(observed.max(axis=0)), worst_inputs, search.is_complete)


def _certify_staged(
    model: Model, p: Representation, inputs: Indices, outputs: list[int], box: BoxLike | None,
    rtol: float, deadline: Deadline, executor: Executor | None, checkpoint: PathLike | None,
) -> Certificate:  # fmt: skip
    if not np.array_equal(inputs, np.arange(model.n_inputs)):
        p.reject_stages("certify with fixed or reordered inputs", allowed=("union",))
    assert p.region is not None
    region = p.region if box is None else _resolve_box(model, p, inputs, box)
    if box is not None:
        _require_inside(p.region, get_hull(region).lower, get_hull(region).upper)
    p = select_outputs(p.with_terms(DenseTermSet(p.terms.variables, p.order)), outputs)
    with limit_blas_and_ignore_overflow():
        bound, observed, worst_inputs = bound_staged_error(
            model.graph, p, region, rtol, deadline, executor, checkpoint
        )
    check_source(model, *get_box_bounds(region), worst_inputs)
    if not np.isfinite(bound).all():
        raise BudgetError("No finite bound was proved. Raise time_limit (--time-limit).")
    return Certificate(bound, observed, worst_inputs, bool((bound <= (1 + rtol) * observed).all()))


def _match_inputs(model: Model, p: Representation) -> Indices:
    """Return the index among the model's inputs of each of the polynomial's."""
    names = [*p.input_names, *p.fixed_inputs]
    if len(names) == model.n_inputs and not p.fixed_inputs:
        return np.argsort(match_names(names, model.input_names, "p's inputs"))
    indices = list(map(NameIndex(model.input_names).find, names))  # an order would be a guess
    if len(names) != model.n_inputs or len(set(indices) - {None}) != len(names):
        raise InputError(
            f"p's inputs ({format_list(names)}) are not the model's "
            f"({format_list(model.input_names)}). Load the model as it was when p was made."
        )
    return np.array(indices[: p.n_inputs], np.int64)


def _match_outputs(model: Model, p: Representation) -> list[int]:
    if p.n_outputs != model.n_outputs:
        raise InputError(
            f"p has {p.n_outputs} outputs and the model has {model.n_outputs}. "
            "Give the model that p was made from, with the same outputs."
        )
    return match_names(p.output_names, model.output_names, "p's outputs")


def _list_cells(
    model: Model, p: Representation, inputs: Indices, box: BoxLike | None
) -> tuple[Floats, Floats, Indices]:
    """Return boxes over the model's inputs that cover the region, and the piece of each."""
    if box is not None:
        box = _resolve_box(model, p, inputs, box)
    if p.region is None:
        if box is None:
            raise InputError(
                "A Polynomial has no box of its own. Give one: certify(model, p, box)."
            )
        return box.lower[None], box.upper[None], np.zeros(1, np.int64)
    lowers, uppers = get_box_bounds(p.region)
    if box is not None:
        low, high = box.lower[inputs], box.upper[inputs]
        _require_inside(p.region, low, high)
        lowers, uppers = low[None], high[None]
    piece_lower, piece_upper = p.get_piece_bounds()
    parts = []
    for low, high in zip(lowers, uppers, strict=True):
        (pieces,) = np.nonzero(((piece_lower <= high) & (low <= piece_upper)).all(axis=1))
        parts.append(
            (np.maximum(piece_lower[pieces], low), np.minimum(piece_upper[pieces], high), pieces)
        )
    lower, upper, pieces = map(np.concatenate, zip(*parts, strict=True))
    outer = box or _embed_box(model, p, inputs, Box(lower[0], upper[0]))
    ends = np.tile(np.stack([outer.lower, outer.upper])[:, None], (1, len(pieces), 1))
    ends[:, :, inputs] = lower, upper
    return ends[0], ends[1], pieces


def _require_inside(region: Region, lower: Floats, upper: Floats) -> None:
    lowers, uppers = get_box_bounds(region)
    if not ((lowers <= lower) & (upper <= uppers)).all(axis=1).any():
        raise InputError(
            f"box={Box(lower, upper)!r:.80} reaches outside the pieces. Give a box inside their "
            "region."
        )


def _resolve_box(model: Model, p: Representation, inputs: Indices, box: BoxLike) -> Box:
    """Return the box over all the model's inputs."""
    box = as_box(box)
    if p.fixed_inputs and len(box) == p.n_inputs:
        return _embed_box(model, p, inputs, as_box(box, p.input_names))
    resolved = as_box(box, model.input_names)
    is_labelled = box.names is not None and not has_default_names(box.names)
    if is_labelled and has_default_names(model.input_names) and not p.fixed_inputs:
        return _embed_box(model, p, inputs, as_box(box, p.input_names))
    if not (is_labelled or p.fixed_inputs) and _embed_box(model, p, inputs, resolved) != resolved:
        raise InputError(
            f"box could be in the polynomial's order ({format_list(p.input_names)}) or in the "
            f"model's ({format_list(model.input_names)}). Label it, as in pc.Box({{'a': 0, ...}}, "
            "{'a': 1, ...})."
        )
    return resolved


def _embed_box(model: Model, p: Representation, inputs: Indices, box: Box) -> Box:
    """Extend a box over the polynomial's inputs by the values of its fixed inputs."""
    ends, index = np.zeros((2, model.n_inputs)), NameIndex(model.input_names)
    for name, value in p.fixed_inputs.items():
        ends[:, index.find(name)] = value
    ends[:, inputs] = box.lower, box.upper
    return Box(*ends)
