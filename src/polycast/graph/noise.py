"""An estimate of how far rounding moves a graph's outputs. It is not a bound."""

import numpy as np

from polycast.base.arrays import Floats
from polycast.graph.evaluate import evaluate_node
from polycast.graph.nodes import Graph

TRIAL_COUNT = 12
PERTURBATION = 2.0**-30
NOISE_LEVEL = 1e-13  # of the intermediate values: several hundred roundings


@np.errstate(all="ignore")
def estimate_noise(graph: Graph, point: Floats) -> Floats:
    """Return the (outputs,) variation near `point` that rounding may explain.

    Every intermediate value gets random relative errors, so terms that cancel show their size.
    """
    rng, values = np.random.default_rng(0), [np.tile(point, (1 + TRIAL_COUNT, 1))]
    for node in graph.nodes[1:]:
        errors = rng.normal(scale=PERTURBATION, size=(1 + TRIAL_COUNT, node.size))
        errors[0] = 0
        values.append(evaluate_node(node, values, 1 + TRIAL_COUNT) * (1 + errors))
    # A low quantile ignores the trials that crossed a jump.
    deviations = np.sort(np.abs(values[-1][1:] - values[-1][0]), axis=0)[TRIAL_COUNT // 4]
    noise: Floats = np.nan_to_num(deviations, posinf=0.0) * (NOISE_LEVEL / PERTURBATION)
    return noise
