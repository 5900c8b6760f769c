"""`verify`: prove a property of a model, or find an input that violates it."""

import os
from dataclasses import dataclass

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.files.access import PathLike
from polycast.files.properties import Property
from polycast.files.vnnlib import read_property
from polycast.graph.model import Model
from polycast.graph.nodes import Graph
from polycast.importers import ModelSource, check_source
from polycast.parallel.batches import BatchRunner
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import Box, RegionLike, as_region, get_box_bounds, get_hull
from polycast.regions.budget import BudgetError, Deadline, limit_blas_and_ignore_overflow
from polycast.regions.problem import load_model_for_box, resolve_box
from polycast.regions.property_search import PropertySearch
from polycast.regions.requirements import Texts, build_property


@dataclass(frozen=True)
class Verification:
    """The verdict of `verify`. It is true if the property holds. Either verdict is proved.

    Attributes
    ----------
    holds : bool
    counterexample : ndarray of shape (inputs,), or None
        An input that violates the property. It has values of the model's own input type, such as
        float32, wherever the property allows one.
    outputs : ndarray of shape (outputs,), or None
        The model's outputs there.
    """

    holds: bool
    counterexample: Floats | None = None
    outputs: Floats | None = None

    def __bool__(self) -> bool:
        return self.holds


def verify(
    model: ModelSource,
    path: PathLike | RegionLike | None = None,
    requirements: Texts | Box | None = None,
    *,
    box: RegionLike | None = None,
    assumptions: Texts = (),
    time_limit: float | None = 60.0,
    executor: Executor | None = None,
    checkpoint: PathLike | None = None,
) -> Verification:
    """Prove that a model meets requirements on a box, or find a counterexample.

    Call it as ``verify(model, box, requirements="y0 <= 3.99")``, or with a VNN-LIB file as
    ``verify(model, path)``. Both verdicts are proved, rounding included.

    Parameters
    ----------
    model : Model, or anything that `load_model` takes
    path : path-like, Box or list of Box
        A VNN-LIB 1 file, whose assertions describe what must *not* happen. Or the box of inputs.
    requirements : str, list of str, or Box
        What must hold at every input: relations such as ``"-1 <= y0 - y1 <= 1"``, in the names of
        the model's inputs and outputs or in x0, x1, ... and y0, y1, ...; or a box of outputs.
    box : Box or list of Box
        The box of inputs, if it is not the second argument.
    assumptions : str or list of str
        Relations such as ``"x0 <= x1"``. The requirements need hold only where all of these do.
    time_limit : float or None
        In seconds.
    executor : Executor, optional
        A `concurrent.futures` executor or a Dask client, on which the cells are bounded.
    checkpoint : path-like, optional
        A file in which the search saves its work, and from which the same call resumes.

    Returns
    -------
    Verification
        With `holds`, and otherwise a `counterexample` and its `outputs`.

    Raises
    ------
    BudgetError
        If the property is undecided: time ran out, or the margin is within rounding of 0. Its
        `result` has `bound` (proved) and `observed` for the margin, which is unsafe from 0 up, and
        the `undecided_fraction` of the box.
    InputError
        If the property is malformed, or does not fit the model.
    SingularityError
        If the model is undefined somewhere in the box.

    Examples
    --------
    >>> import numpy as np, polycast as pc
    >>> def model(x):
    ...     return np.maximum(x[0] - x[1], 0)
    >>> box = pc.Box([0, 0], [1, 1])
    >>> pc.verify(model, box, requirements="0 <= y0 <= 1.01").holds
    True
    >>> result = pc.verify(model, box, requirements="y0 <= 0.5")
    >>> result.holds, bool(result.outputs[0] > 0.5)
    (False, True)
    >>> pc.verify(model, box, requirements="y0 <= 0.5", assumptions="x0 <= x1 + 0.4").holds
    True
    """
    deadline = Deadline(time_limit)
    if (path is None) == (box is None):
        raise InputError("Give verify either a VNN-LIB file, or one box and requirements.")
    target = box if path is None else path
    if isinstance(target, str | os.PathLike):
        if requirements is not None or not (
            isinstance(assumptions, tuple | list) and not assumptions
        ):
            raise InputError(
                "requirements (--require) and assumptions (--assume) go with a box, not with a "
                "VNN-LIB file. For that file's box, give pc.Box.from_vnnlib(path) (--box)."
            )
        model, specification = _load_vnnlib(model, target)
        graph = model.graph
    elif target is None or requirements is None:
        raise InputError(
            f"verify got {target!r:.60} in place of a VNN-LIB file. A box needs requirements "
            '(--require), such as "y0 <= 1".'
        )
    else:
        model, graph, specification = _load_requirements(model, target, requirements, assumptions)
    if not specification.cases:  # the box and the assumptions alone imply the requirements
        return Verification(True)

    def describe_job() -> dict[str, object]:
        cases = [case[:2] for case in specification.cases], sorted(specification.integer_inputs)
        return {"task": "verify", "model": graph, "property": repr(cases)}

    with limit_blas_and_ignore_overflow():
        runner = BatchRunner(executor, checkpoint, describe_job)
        search = PropertySearch(graph, specification, model.input_dtype, runner)
        search.problem.compile_kernels(is_linear=True)
        deadline.restart()
        search.run(deadline)
    point = search.counterexample
    points = search.get_worst_points(8) if point is None else point
    check_source(model, search.lower, search.upper, points)
    if point is not None:
        return Verification(False, point, model(point))
    if search.holds:
        return Verification(True)
    progress = search.get_progress(deadline)
    raise BudgetError(
        f"The property was neither proved nor broken in {progress.cell_count:,} cells; "
        f"{100 * progress.undecided_fraction:.3g}% of the box is undecided. Its margin, which is "
        f"unsafe from 0 up, reached {progress.observed:.6g} and is proved to stay under "
        f"{progress.bound:.6g}. Raise time_limit (--time-limit); if the margin peaks at 0, loosen "
        "the property by more than rounding.",
        progress,
    )


def _load_requirements(
    source: ModelSource, region: RegionLike, requirements: Texts | Box, assumptions: Texts
) -> tuple[Model, Graph, Property]:
    model = load_model_for_box(source, get_hull(as_region(region)))
    lowers, uppers = get_box_bounds(as_region(region, model.input_names))
    boxes = [resolve_box(model, Box(*ends)) for ends in zip(lowers, uppers, strict=True)]
    return model, *build_property(model, boxes, requirements, assumptions)


def _load_vnnlib(source: ModelSource, path: PathLike) -> tuple[Model, Property]:
    specification = read_property(path)
    boxes = [Box(case.lower, case.upper) for case in specification.cases]
    model = load_model_for_box(source, boxes[0])
    conditions = [condition for case in specification.cases for condition in case.conditions]
    used = {j for condition in conditions for direction in condition for j, _ in direction.outputs}
    if not used:
        raise InputError(f"{path} sets no condition on the outputs. For their ranges, use bounds.")
    output_count = specification.output_count or max(model.n_outputs, max(used) + 1)
    if (len(boxes[0]), output_count) != (model.n_inputs, model.n_outputs):
        raise InputError(
            f"{path} is for {len(boxes[0])} inputs and {output_count} outputs, but the model has "
            f"{model.n_inputs} inputs and has {model.n_outputs} outputs. Give the file that "
            "belongs to this model."
        )
    for box in boxes:
        resolve_box(model, box)
    return model, specification
