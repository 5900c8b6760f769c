"""Values at points, beside heyoka and onnxruntime: python benchmarks/evaluation.py [section ...]

Sections: polynomials, networks.
"""

import sys

import numpy as np
from cases import STANDARD
from timing import measure_best_time, print_table

import polycast as pc
from polycast.polynomial.terms import count_terms, get_parents

POINTS = 102_400


def heyoka_function(p, nested):
    """The polynomial as a sum of its terms, or `nested` in Horner form, compiled for batches."""
    import heyoka

    names = [heyoka.expression(name) for name in p.input_names]

    def horner(exponents, coefficients, axis):
        if axis < 0:
            return heyoka.expression(float(coefficients[0]))
        total = None
        for power in range(exponents[:, axis].max(), -1, -1):
            rows = exponents[:, axis] == power
            part = horner(exponents[rows], coefficients[rows], axis - 1)
            total = part if total is None else total * names[axis] + part
        return total

    if nested:
        outputs = [horner(p.exponents, column, p.n_inputs - 1) for column in p.coefficients.T]
    else:
        monomials = [heyoka.expression(1.0)]
        for parent, variable in list(zip(*get_parents(p.n_inputs, p.order), strict=True))[1:]:
            monomials.append(monomials[parent] * names[variable])
        outputs = [heyoka.sum(list(monomials * column)) for column in p.coefficients.T]
    return heyoka.cfunc(outputs, names, compact_mode=p.coefficients.size > 2000, fast_math=True)


def polynomial_row(shape):
    inputs, order, outputs = shape
    rng = np.random.default_rng(0)
    p = pc.Polynomial(rng.normal(size=(count_terms(inputs, order), outputs)), np.zeros(inputs))
    points = rng.uniform(-1, 1, (POINTS, inputs))
    one, columns, ours = points[0], points.T.copy(), measure_best_time(lambda: p(points))
    row = [shape, ours * 1e3, measure_best_time(lambda: p(one), 0.1) * 1e6]
    for nested in False, True:
        compiled = heyoka_function(p, nested)
        np.testing.assert_allclose(p(points), compiled(columns).T, atol=1e-11)
        theirs = measure_best_time(lambda compiled=compiled: compiled(columns))
        row += [theirs * 1e3, theirs / ours]
    return row


def onnxruntime_function(case):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    nodes, weights, value = [], [], "x"
    for i, (matrix, bias) in enumerate(case.layers()):
        weights += [
            numpy_helper.from_array(matrix, f"w{i}"),
            numpy_helper.from_array(bias, f"b{i}"),
        ]
        nodes.append(helper.make_node("Gemm", [value, f"w{i}", f"b{i}"], [f"u{i}"]))
        nodes.append(helper.make_node("Tanh", [f"u{i}"], [value := f"h{i}"]))
    x, y = (
        helper.make_tensor_value_info(name, TensorProto.DOUBLE, ["n", size])
        for name, size in [("x", case.sizes[0]), (nodes[-2].output[0], case.sizes[-1])]
    )
    graph = helper.make_graph(nodes[:-1], "network", [x], [y], weights)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda points: session.run(None, {"x": points})[0]


def network_rows():
    for case in (STANDARD[i] for i in (0, 2, 7)):
        model = case.model()
        for count in 1, 100, 20_000:
            points = case.centers(count)
            ours = measure_best_time(lambda m=model, x=points: m(x), 0.2)
            peer = onnxruntime_function(case)  # its threads spin for as long as it lives
            np.testing.assert_allclose(model(points), peer(points), atol=1e-12)
            theirs = measure_best_time(lambda f=peer, x=points: f(x), 0.2)
            del peer
            yield "-".join(map(str, case.sizes)), count, theirs * 1e3, ours * 1e3, theirs / ours


if __name__ == "__main__":
    sections = sys.argv[1:] or ["polynomials", "networks"]
    if "polynomials" in sections:
        header = ["inputs, order, outputs", "polycast, ms", "one point, µs"]
        for form in "terms", "Horner":
            header += [f"heyoka {form}, ms", "ratio"]
        print_table(header, map(polynomial_row, [(4, 5, 1), (7, 4, 3), (12, 4, 3)]))
    if "networks" in sections:
        print_table(
            ["network", "points", "onnxruntime, ms", "polycast, ms", "ratio"], network_rows()
        )
