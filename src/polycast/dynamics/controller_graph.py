"""A polynomial controller as a graph whose Taylor models are tight.

A product's remainder grows with the variation of its factors. In Horner's form, terms cancel before
they are multiplied, whereas a sum of monomials adds up the remainder of each.
"""

import numpy as np

from polycast.graph.model import Model
from polycast.polynomial.representation import Representation
from polycast.tracing.tensor import create_input_tensors, finish_graph


def build_horner_model(p: Representation) -> Model:
    """The same real function as `p`, which must be one piece with no stage but a clip.

    The partial sum of term t is its coefficient, plus z[input] times that of each child of t.
    """
    assert p.n_pieces == 1 and set(p.stages) <= {"clip"}
    p = p.compact()
    (x,) = create_input_tensors([(p.n_inputs,)])
    z, (parents, inputs) = x - p.centers[0], p.terms.get_parents()
    outputs = []
    for output, coefficients in enumerate(p.coefficients[0].T):
        children, sums = np.arange(0), np.zeros(0)
        for degree in reversed(range(p.order + 1)):
            level = np.arange(len(coefficients))[p.terms.get_degree_slice(degree)]
            is_used = (coefficients[level] != 0) | np.isin(level, parents[children]) | (degree == 0)
            level = level[is_used]
            if len(children):
                incidence = 1.0 * (parents[children, None] == level)
                sums = (z[inputs[children]] * sums) @ incidence + coefficients[level]
            else:
                sums = coefficients[level]
            children = level
        y = x.lift(sums)
        if p.clip is not None:
            lower, upper = p.clip[:, output]
            y = np.maximum(y, lower) if np.isfinite(lower) else y
            y = np.minimum(y, upper) if np.isfinite(upper) else y
        outputs.append(y)
    graph = finish_graph(x.builder, outputs)
    return Model(graph, input_names=p.input_names, output_names=p.output_names)
