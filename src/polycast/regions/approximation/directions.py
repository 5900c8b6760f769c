"""Choosing rotated axes from where a model's gradient varies. Nothing here is proved.

The eigenvectors of the covariance of the scaled gradients are the directions in which the model
bends. Each strong one replaces an input, and the other inputs stay as they are, which keeps the
matrix sparse: moving along one of those then leaves the strong coordinates unchanged.
"""

import numpy as np

from polycast.base.arrays import Floats, Indices
from polycast.graph.evaluate import evaluate_graph
from polycast.graph.nodes import Graph
from polycast.polynomial.box import Region, get_hull
from polycast.polynomial.representation import Rotation

SAMPLE_COUNT = 192
STEP = 2.0**-16  # of an input's half-width, for finite differences
MIN_BEND = 0.15  # of the tolerance, per half-width: the slope's deviation in a strong direction
MIN_GAIN = 2.0  # the estimated ratio of piece counts at which a rotation is worth a trial
MAX_VARIABLES, MAX_DIRECTIONS = 64, 8


def choose_rotation(
    graph: Graph, region: Region, variables: Indices, tolerance: Floats, origin: Floats | None
) -> tuple[Rotation, tuple[int, ...]] | None:
    """Return a rotation and the axes along which the first outputs are then nearly linear, or None
    if no direction stands out."""
    if not 2 <= len(variables) <= MAX_VARIABLES:
        return None
    hull = get_hull(region)
    radii = (hull.upper / 2 - hull.lower / 2)[variables]
    points = np.repeat(region.sample(SAMPLE_COUNT)[None], 1 + len(variables), axis=0)
    steps = np.where(points[0] > hull.center, -STEP, STEP)[:, variables].T
    points[1 + np.arange(len(variables)), :, variables] += steps * radii[:, None]
    values = evaluate_graph(graph, points.reshape(-1, len(hull)))[:, : len(tolerance)] / tolerance
    values = values.reshape(*points.shape[:2], -1)
    slopes = (values[1:] - values[0]) / steps[..., None]
    slopes = (slopes - slopes.mean(axis=1, keepdims=True)).reshape(len(variables), -1)
    covariance = slopes @ slopes.T / SAMPLE_COUNT
    if not np.isfinite(covariance).all():
        return None
    variances, vectors = np.linalg.eigh(covariance)
    bends = np.sqrt(np.abs(variances[::-1]))
    count = int((bends > max(MIN_BEND, 1e-6 * bends[0])).sum())
    gain = np.log1p(np.sqrt(np.diag(covariance))).sum() - np.log1p(bends[:count]).sum()
    if not 0 < count <= MAX_DIRECTIONS or gain < np.log(MIN_GAIN):
        return None

    directions = vectors[:, ::-1][:, :count].T
    directions = np.where(np.abs(directions) > 1e-7, directions, 0.0)
    replaced = variables[_choose_pivots(directions)]
    matrix = np.eye(len(hull))
    matrix[np.ix_(replaced, variables)] = _round_to_float32(directions / radii)
    if origin is None:
        origin = np.zeros(len(hull))
        origin[variables] = _round_to_float32(hull.center[variables])
    return Rotation(origin.copy(), matrix), tuple(np.setdiff1d(variables, replaced).tolist())


def _choose_pivots(directions: Floats) -> list[int]:
    """Return a column for each row, by elimination, so that those columns are well conditioned."""
    rows, pivots = directions.copy(), []
    for k, row in enumerate(rows):
        pivots.append(pivot := int(np.abs(row).argmax()))
        rows[k + 1 :] -= np.outer(rows[k + 1 :, pivot] / row[pivot], row)
    return pivots


def _round_to_float32(values: Floats) -> Floats:
    """Keep 24 bits, at any exponent."""
    mantissas, exponents = np.frexp(values)
    rounded: Floats = np.ldexp(mantissas.astype(np.float32).astype(np.float64), exponents)
    return rounded
