"""No result can change under its proof."""

import copy
import pickle

import numpy as np
import pytest

import polycast as pc
from polycast.polynomial.proof import LoopClaim, Proof
from polycast.polynomial.tree import Tree

TREE = Tree(np.array([0]), np.array([0.5]), np.array([[-1, -2]]))


def build_piecewise():
    coefficients = [[[1.0], [2.0]], [[3.0], [0.01]]]
    return pc.Piecewise(pc.Box([0], [1]), TREE, coefficients, None, [[0.1], [0.2]], [0.05])


def build_controller():
    claim = LoopClaim("plant", 0.1, pc.Box([0], [0.5]), 2.0, ("x <= 1",), np.array([1e-6]))
    proof = Proof("model", ("An assumption.",), "float", loop=claim)
    return pc.Piecewise.from_representation(
        copy.replace(build_piecewise().representation, proof=proof)
    )


RESULTS = {
    "taylor": lambda: pc.taylor(np.tanh, at=[0.5], order=2),
    "expansion": lambda: pc.taylor(np.tanh, at=[[0.5], [1.0]], order=2)[1],
    "fit": lambda: pc.fit(np.arange(9.0)[:, None], np.arange(9.0), order=1),
    "piecewise": build_piecewise,
    "piece": lambda: build_piecewise().pieces[0].polynomial,
    "multilinear": lambda: pc.Multilinear([1, 2], ["a"]),
}
COPIES = [lambda r: r, copy.copy, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))]


@pytest.mark.parametrize("kind", RESULTS)
@pytest.mark.parametrize("duplicate", COPIES, ids=["same", "copy", "deepcopy", "pickle"])
def test_result_arrays_and_attributes_are_read_only(kind, duplicate):
    original = RESULTS[kind]()
    expected = original([1.0])
    result = duplicate(original)
    with pytest.raises(ValueError, match="read-only"):
        result.coefficients[...] = 0
    with pytest.raises(pc.PolycastError, match="immutable"):
        result.coefficients = result.coefficients.astype(np.float32)
    with pytest.raises(AttributeError, match="immutable"):
        del result.input_names
    assert type(result) is type(original) and result([1.0]) == expected


@pytest.mark.parametrize("duplicate", COPIES, ids=["same", "copy", "deepcopy", "pickle"])
def test_piecewise_bounds_and_geometry_are_read_only(duplicate):
    q = duplicate(build_controller())
    arrays = q.error_bound, q.error_bounds, q.observed_error, q.centers, q.lowers, q.variables
    for array in (*arrays, *q.tree, q.box.upper, q.proof.loop.control_error):
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.setflags(write=True)
    with pytest.raises(AttributeError):
        q.box.upper = np.array([9.0])


def test_constructors_copy_their_arguments():
    coefficients, upper = np.array([[[1.0], [2.0]]]), np.array([1.0])
    q = pc.Piecewise(pc.Box([0], upper), Tree.single_piece(), coefficients)
    p, b = pc.Polynomial(coefficients[0], upper), pc.Multilinear(coefficients[0], ["a"])
    coefficients[:], upper[:] = 0, 9
    assert (q([1.0]), p([1.0]), b([1.0]), q.box.upper) == (2, 1, 3, 1)


def test_with_coefficients_drops_the_bound():
    q = build_piecewise()
    changed = q.with_coefficients(np.where(np.abs(q.coefficients) < 0.1, 0, q.coefficients))
    assert changed.error_bound is None and changed.observed_error is None
    assert (changed([1.0]), q([1.0])) == (3, 3.0025)
    with pytest.raises(pc.InputError, match=r"shape \(2, 2, 1\)"):
        q.with_coefficients([1, 2])


@pytest.mark.parametrize(
    "edit",
    [
        lambda q: q.truncate(0),
        lambda q: q.drop_small(0.1),
        lambda q: q.output(0),
        lambda q: 2 * q,
        lambda q: pc.variables(1)[0] + q,
        lambda q: q.with_coefficients(q.coefficients),
    ],
)
def test_edit_of_a_proved_controller_is_refused(edit):
    q = build_controller()
    with pytest.raises(pc.InputError, match="void that proof"):
        edit(q)
    assert edit(q.drop_proof()).proof is None


def test_rename_keeps_the_proof_and_the_box():
    assert build_controller().rename(["x"]).proof.loop.requirements == ("x <= 1",)
    fit = RESULTS["fit"]()
    renamed = fit.rename(["t"], ["v"])
    assert renamed.box == pc.Box([0], [8]) and renamed.training.rows == 9
    for derived in renamed, 2 * fit + 1, fit.recenter([0]), fit.derivative(), fit.truncate(0):
        with pytest.raises(pc.InputError, match="far outside the data"):
            derived([100.0])
    assert fit([100.0], extrapolate=True) == pytest.approx(100)


def test_call_refuses_a_column_that_moves_a_fixed_input():
    model = pc.load_model(lambda x: x[0] * x[1], example=[0.0, 0.0], names=["angle", "rate"])
    expansion = pc.taylor(model, at=[0, 0.5], order=1, wrt=["angle"])
    section = pc.approximate(model, pc.Box([-2, -2], [2, 2]), order=2).fix({"rate": 0.5})
    for p in expansion, 1 * expansion, section:
        assert p({"angle": [2.0], "rate": [0.5]}) == pytest.approx(1)
        with pytest.raises(pc.InputError, match=r"holds rate at 0\.5"):
            p({"Rate (rad/s)": [-2.0], "angle": [2.0]})
    with pytest.raises(pc.InputError, match=r"holds rate at 0\.5"):
        expansion.jacobian({"rate": [-2.0], "angle": [2.0]})
