"""A partition as a representation, with the rounding of its stages added to the bounds.

A proof trusts this module.
"""

from dataclasses import replace

import numpy as np

from polycast.base.arrays import Floats
from polycast.base.rounding import compute_gamma
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Graph
from polycast.polynomial import magnitudes
from polycast.polynomial.box import BoxUnion, Region, get_box_bounds, get_hull
from polycast.polynomial.evaluation import evaluate_representation
from polycast.polynomial.representation import Representation
from polycast.polynomial.term_set import DenseTermSet
from polycast.polynomial.tree import Tree
from polycast.regions.approximation.frame import Frame
from polycast.regions.approximation.partition import Partition
from polycast.regions.approximation.request import Request

SAMPLE_COUNT = 4096
MAX_WITNESSES = 1024


def build_representation(request: Request, partition: Partition, floor: Floats) -> Representation:
    """`floor` is the (outputs,) rounding of the model itself."""
    frame, pieces, region = partition.frame, partition.pieces, request.region
    terms = DenseTermSet(tuple(partition.problem.variables.tolist()), partition.order)
    if request.order is None:
        is_used = np.r_[True, pieces.coefficients[:, 1:].any(axis=(0, 2))]
        terms = terms.with_order(terms.get_degree(int(np.flatnonzero(is_used)[-1])))
    has_overlap = partition.overlap.any()
    p = Representation(
        terms.with_order(terms.order),  # order 0 if no input varies
        pieces.coefficients[:, : terms.count_terms()].copy(),
        pieces.centers.copy(),
        request.model.input_names,
        request.model.output_names,
        get_hull(region),
        Tree._make(array.copy() for array in partition.tree),
        union=region if isinstance(region, BoxUnion) else None,
        rotation=frame.rotation,
        cells=np.stack([pieces.lower, pieces.upper]) if has_overlap else None,
        overlap=partition.overlap.copy() if has_overlap else None,
        blend=partition.blend and len(partition) > 1,
        noise=4 * floor,
        clip=None if frame.clip is None else frame.clip.limits,
    )
    observed = pieces.errors.max(axis=0)
    if frame.clip is not None or frame.rotation is not None or p.blend:
        # The pieces' own errors may lie outside the region, or be clipped or blended away.
        observed, _ = observe_errors(request.model.graph, p, region, list_witnesses(partition))
    bounds = add_stage_rounding(p, frame, pieces.bounds)
    if not np.isfinite(bounds).all():
        return replace(p, observed_error=observed)
    return replace(p, observed_error=observed, error_bounds=bounds, proof=request.build_proof())


def add_stage_rounding(p: Representation, frame: Frame, bounds: Floats) -> Floats:
    """Return (pieces, outputs) bounds that also cover evaluating the stages of `p` in float64."""
    if frame.clip is None and frame.rounding is None and not p.blend:
        return bounds.copy()
    radii = magnitudes.bound_radii(p.centers, *p.get_piece_bounds())
    growth = np.zeros((p.n_pieces, 1))
    if frame.rounding is not None:
        # An error δ_i in z_i changes a term by at most its size times Σ α_i δ_i / radius_i.
        variables, radii = list(p.terms.variables), magnitudes.upward(radii + frame.rounding)
        ratios = (frame.rounding / radii)[:, variables].max(axis=1, keepdims=True, initial=0)
        growth += p.order * ratios  # allowance: stage_rotation
    if p.blend:  # two roundings per split on the path, a product, and a sum over the pieces
        growth += compute_gamma(3 * p.n_pieces + 1)  # allowance: stage_blend
    sizes = magnitudes.bound_sum(magnitudes.bound_terms(p.terms, p.coefficients, radii))
    total = bounds + growth * (sizes + np.where(np.isfinite(bounds), bounds, 0))
    if frame.clip is not None:
        total += frame.clip.error  # allowance: stage_clip
    return magnitudes.upward(total, 8)


def list_witnesses(partition: Partition) -> Floats:
    """Return the x at which the proof saw each piece's largest error, the worst piece first."""
    pieces = partition.pieces
    scale = np.maximum(pieces.errors.max(axis=0), np.finfo(float).tiny)
    z = pieces.witnesses[np.argsort(-(pieces.errors / scale).max(axis=1), kind="stable"), 0]
    return partition.frame.to_inputs(z[np.isfinite(z).all(axis=1)])


def observe_errors(
    graph: Graph, p: Representation, region: Region, witnesses: Floats
) -> tuple[Floats, Floats]:
    """Return each output's largest error near the first `witnesses` or at samples, and where."""
    points = np.vstack(
        [move_into_region(witnesses[:MAX_WITNESSES], region), region.sample(SAMPLE_COUNT)]
    )
    errors = np.abs(evaluate_graph(graph, points) - evaluate_representation(p, points))
    return errors.max(axis=0), points[errors.argmax(axis=0)]


def move_into_region(points: Floats, region: Region) -> Floats:
    """Return the nearest point of `region` to each of the (n, inputs) `points`."""
    nearest, min_distances = points.copy(), np.full(len(points), np.inf)
    for lower, upper in zip(*get_box_bounds(region), strict=True):
        clipped = np.clip(points, lower, upper)
        distances = np.abs(clipped - points).sum(axis=1)
        nearest[distances < min_distances] = clipped[distances < min_distances]
        min_distances = np.minimum(min_distances, distances)
    return nearest
