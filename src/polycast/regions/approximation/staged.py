"""`certify` for a result with a rotation, a blend or a clip. A proof trusts this module."""

from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.errors import InputError
from polycast.base.rounding import compute_midpoint, inflate_bound
from polycast.files.access import PathLike
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Graph
from polycast.parallel.protocols import Executor
from polycast.polynomial.box import Region
from polycast.polynomial.evaluation import evaluate_representation
from polycast.polynomial.representation import Representation
from polycast.regions.approximation.assembly import add_stage_rounding, observe_errors
from polycast.regions.approximation.clipping import FinalClip, find_final_clip
from polycast.regions.approximation.frame import Frame, estimate_floor
from polycast.regions.approximation.proving import Parts, Polynomials, prove_pieces
from polycast.regions.budget import Deadline
from polycast.regions.problem import BoundingProblem


def bound_staged_error(
    graph: Graph,
    p: Representation,
    region: Region,
    rtol: float,
    deadline: Deadline,
    executor: Executor | None,
    checkpoint: PathLike | None,
) -> tuple[Floats, Floats, Floats]:
    """Return the (outputs,) proved and observed errors of `p` on `region`, and the worst inputs.

    `p` has dense terms, and the inputs and outputs of `graph`. A blend is a convex combination, so
    it is bounded by its pieces.
    """
    frame = Frame.from_region(graph, region)
    if p.clip is not None:
        frame = frame.add_clip(_match_clip(graph, p.clip))
    if p.rotation is not None:
        frame = frame.add_rotation(p.rotation)
    lower, upper = p.get_piece_bounds()
    pieces, boxes = np.nonzero(
        [
            ((low <= frame.uppers) & (frame.lowers <= high)).all(axis=1)
            for low, high in zip(lower, upper, strict=True)
        ]
    )
    sides = (
        np.maximum(lower[pieces], frame.lowers[boxes]),
        np.minimum(upper[pieces], frame.uppers[boxes]),
    )
    parts = Parts(*sides, boxes, pieces).contract(frame)
    used, first, numbers = np.unique(parts.pieces, return_index=True, return_inverse=True)
    variables = np.array(p.terms.variables, np.int64)
    is_saturated = np.zeros((len(used), p.n_outputs), np.bool_)
    if frame.clip is not None:  # compare a piece with whichever output it is nearer to
        z = compute_midpoint(parts.lower[first], parts.upper[first])
        own = evaluate_representation(replace(p, rotation=None, clip=None, blend=False), z)
        inner, clipped = np.split(evaluate_graph(frame.graph, z), 2, axis=1)
        is_saturated = np.abs(own - clipped) < np.abs(own - inner)
    polynomials = Polynomials(
        p.coefficients[used], p.centers[used][:, variables], p.order, variables, is_saturated
    )
    problem = BoundingProblem(frame.graph, frame.hull)
    problem.set_executor(executor, checkpoint, "certify", {"pieces": polynomials, "rtol": rtol})
    floor = estimate_floor(graph, region)
    problem.compile_kernels(problem.has_kinks)
    deadline.restart()

    def get_goals(errors: Floats) -> Floats:
        largest: Floats = errors.max(axis=0)
        return largest + np.maximum(rtol * largest, 3 * floor)

    parts = parts._replace(pieces=numbers)
    result = prove_pieces(frame, problem, polynomials, parts, get_goals, deadline, True)
    bounds = np.zeros((p.n_pieces, p.n_outputs))
    bounds[used] = result.bounds
    z = result.witnesses[np.argsort(-result.errors, axis=0), np.arange(p.n_outputs)]
    observed = observe_errors(graph, p, region, frame.to_inputs(z.reshape(-1, p.n_inputs)))
    return add_stage_rounding(p, frame, bounds).max(axis=0), *observed


def _match_clip(graph: Graph, limits: Floats) -> FinalClip:
    """Return the model's own clip, with its distance from `limits` added to the error."""
    clip = find_final_clip(graph)
    if clip is None or (np.isinf(limits) != np.isinf(clip.limits)).any():
        raise InputError(
            "p ends in a clip that the model does not end in. Give the model that p was made "
            "from, or bound the difference with pc.bounds and p.to_model()."
        )
    distance = np.where(np.isinf(limits), 0.0, np.abs(limits - clip.limits)).max(axis=0)
    return clip._replace(error=inflate_bound(clip.error + distance))
