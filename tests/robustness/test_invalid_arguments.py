"""Every public call, with each argument in turn replaced by an odd value: a result or our error."""

import inspect
import itertools
import os
import warnings
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import polycast as pc
from polycast import dynamics, machines

STRIDE = 1 if os.environ.get("POLYCAST_THOROUGH") else 5
NAN, INF = float("nan"), float("inf")
ODD = [
    None, NAN, INF, -1, 0, 0.5, 10**30, 10**400, 1e308, True, 1j, "", "text", "a\0b", b"\xff", [],
    [[]], [NAN, 1], [1e308, -1e308], [[1, 2], [3]], ["a", "b"], [None, None], {}, {"a": 1},
    np.zeros((2, 2, 2)), np.zeros((0, 2)), object(), len,
]  # fmt: skip
LOOP_FILE = Path(__file__).parents[2] / "examples" / "pendulum_loop.toml"
PROPERTY = """(declare-const X_0 Real) (declare-const X_1 Real)
(assert (and (<= -1 X_0) (<= X_0 1) (<= -1 X_1) (<= X_1 1) (>= Y_0 9)))"""


def damped(x):
    return np.stack([0.5 * x[0] + 0.1 * np.tanh(x[1]), 0.5 * x[1]])


@cache
def calls():
    """name -> (function, arguments that work). The other parameters keep their defaults."""
    model, box, x = pc.load_model(damped, example=np.zeros(2)), pc.Box([-1, -1], [1, 1]), [0.0, 1.0]
    p, q, b = pc.taylor(model, x, 2), pc.approximate(model, box, 2), pc.multilinear(model)
    X, (u, v) = box.sample(12), pc.variables(2)
    regressor = pc.PolynomialMachineRegressor("linear").fit(X, X[:, 0])
    classifier = pc.PolynomialMachineClassifier("linear", n_iter=2).fit(X, X[:, 0] > 0)
    form, table = machines.LinearModel(x), [0.0, 1, 1, 0]

    loop = dynamics.ClosedLoop(lambda x, u: x + u, lambda x: -3 * x, period=0.5)
    start, goal = pc.Box([0], [1]), dynamics.AtEnd("x0 <= 2")
    tube, batch = dynamics.reach(loop, start, time=1), pc.multilinear(model, at=X[:2], baseline=0)
    region = dynamics.prove_region_of_attraction(model, [0, 0], box, continuous=False)

    def verify_built_loop(plant=loop.plant, controller=loop.controller, period=0.5,
                          disturbance=None, control_error=None, continuous=True,
                          names=None):  # fmt: skip
        options = {"disturbance": disturbance, "control_error": control_error, "names": names}
        built = dynamics.ClosedLoop(plant, controller, period, continuous=continuous, **options)
        return dynamics.verify_loop(built, start, 1, goal, time_limit=5)

    def verify_requirement(kind, condition, during=None):
        return dynamics.verify_loop(loop, start, 1, kind(condition, during))

    def trained(reconciliation="mvm", n_iter=2, degree=2, rank=2, units=2, views=None,
                categorical=None, handle_unknown="error", random_state=0):  # fmt: skip
        return pc.PolynomialMachineRegressor(**{k: v for k, v in locals().items() if k != "X"}).fit(
            X, X[:, 0]
        )

    actual = {
        "load_model": (pc.load_model, model),
        "load": (pc.load, "saved.npz"),
        "Box": (pc.Box, x, 2),
        "Box.from_vnnlib": (pc.Box.from_vnnlib, "p.vnnlib"),
        "Box.contains": (box.contains, x),
        "Box.sample": (box.sample, 3),
        "Model": (model, x),
        "Polynomial": (pc.Polynomial, [1, 2, 3], x),
        "Polynomial.from_terms": (pc.Polynomial.from_terms, [[1, 1]], [2.0]),
        "Multilinear": (pc.Multilinear, table, ["a", "b"]),
        "Piecewise": (pc.Piecewise, box, q.tree, q.coefficients),
        "Uniform": (lambda lower, upper: p.statistics(pc.Uniform(lower, upper)).mean, 0, 1),
        "Normal": (lambda mean, std: p.statistics(pc.Normal(mean, std)).mean, 0, 1),
        "Bernoulli": (lambda chance: p.statistics(pc.Bernoulli(chance)).mean, 0.5),
        "Statistics.interaction": (p.statistics(box).interaction, [0, 1]),
        "variables": (pc.variables, 2),
        "stack": (pc.stack, [u, v]),
        "taylor": (pc.taylor, model, x, 2),
        "build_derivative": (pc.build_derivative, model, 0),
        "bound_lipschitz_constant": (pc.bound_lipschitz_constant, model, box),
        "dynamics.prove_region_of_attraction": (
            partial(dynamics.prove_region_of_attraction, continuous=False),
            model,
            [0, 0],
            box,
        ),
        "build_jacobian": (pc.build_jacobian, model),
        "build_laplacian": (pc.build_laplacian, model),
        "observed_validity": (pc.observed_validity, model, p),
        "approximate": (pc.approximate, model, box, 2, 0.1),
        "certify": (pc.certify, model, p, box),
        "certificate": (pc.certificate, model, q),
        "bounds": (pc.bounds, model, box),
        "verify": (pc.verify, model, "p.vnnlib"),
        "fit": (pc.fit, X, X, 1),
        "multilinear": (pc.multilinear, model),
        "multilinear.estimator": (partial(pc.multilinear, at=1, baseline=0), regressor.predict),
        "multilinear.table": (pc.multilinear, table),
        "PolynomialMachineRegressor": (trained,),
        "regressor.fit": (pc.PolynomialMachineRegressor("linear").fit, X, X[:, 0]),
        "regressor.predict": (regressor.predict, X),
        "PolynomialMachineClassifier": (classifier.predict_proba, X),
        "export": (pc.export.export, q, "c"),
        "export.c_error_bound": (pc.export.c_error_bound, q),
        "export.c": (
            lambda name, precision: q.export("c", name=name, precision=precision),
            "f",
            "float",
        ),
        "export.latex": (
            lambda digits, max_terms: q.export("latex", digits=digits, max_terms=max_terms),
            3,
            3,
        ),
        "dynamics.rollout": (dynamics.rollout, p, x, 2),
        "dynamics.flow_map": (dynamics.flow_map, model, x, 0.1, 2),
        "dynamics.equilibria": (
            partial(dynamics.equilibria, continuous=True, starts=2),
            model,
            box,
        ),
        "dynamics.linearize": (dynamics.linearize, model, x),
        "dynamics.reach": (dynamics.reach, model, box, 1),
        "dynamics.reach.loop": (partial(dynamics.reach, time=1), loop, start),
        "dynamics.verify_loop": (dynamics.verify_loop, loop, start, 1, goal),
        "dynamics.replace_controller": (dynamics.replace_controller, loop, start, 1, goal),
        "dynamics.read_loop_file": (dynamics.read_loop_file, LOOP_FILE),
        "dynamics.ClosedLoop": (verify_built_loop,),
        "dynamics.Always": (partial(verify_requirement, dynamics.Always), "x0 <= 2"),
        "dynamics.Avoid": (partial(verify_requirement, dynamics.Avoid), "x0 >= 2"),
        "dynamics.Tube.get_bounds": (tube.get_bounds,),
        "dynamics.Tube.plot": (tube.plot,),
        "dynamics.RegionOfAttraction.contains": (region.contains, x),
        "dynamics.RegionOfAttraction.plot": (region.plot,),
        "MultilinearBatch.shapley_interactions": (batch.shapley_interactions,),
        "MultilinearBatch.rank_pairs": (batch.rank_pairs,),
        "regressor.predict_interval": (trained().predict_interval, X, 0.5),
        "dynamics.closed_loop": (dynamics.closed_loop, p.output(0), pc.variables(1)[0]),
        "dynamics.prediction_problem": (dynamics.prediction_problem, p),
        "dynamics.control_problem": (dynamics.control_problem, p.output(0), 2),
        "machines.LinearModel": (machines.LinearModel, x),
        "machines.FullPolynomial": (machines.FullPolynomial, [[0, 1]], [1.0], x),
        "machines.FactorizationMachine": (machines.FactorizationMachine, np.eye(2)),
        "machines.MultiViewMachine": (machines.MultiViewMachine, [0, 1], np.eye(2), np.eye(2)),
        "machines.Perceptron": (machines.Perceptron, x),
        "machines.HiddenLayerNetwork": (machines.HiddenLayerNetwork, np.eye(2), x, x),
        "machines.DeepNetwork": (machines.DeepNetwork, model),
        "form": (form, x),
        "dynamics.Problem.solve": (dynamics.prediction_problem(p.output(0)).solve, [0], [1]),
        "dynamics.Problem.add_cost": (dynamics.prediction_problem(p).add_cost, 1),
        "dynamics.Trajectory.plot": (dynamics.rollout(p, x, 1).plot, "states.svg"),
        "report.Comparison": (pc.report.Comparison, q, model),
        "report.plot_terms": (pc.report.plot_terms, q),
        "form.kappa": (form.kappa, x),
        "machines.cube_losses": (machines.cube_losses, form, table, [x]),
        "machines.error_by_order": (machines.error_by_order, form, table),
        "machines.hoeffding_probability": (machines.hoeffding_probability, 0.1, 10, 1),
        "machines.hoeffding_radius": (machines.hoeffding_radius, 0.1, 10, 1),
        "machines.hoeffding_coverage": (machines.hoeffding_coverage, [form], table, 5),
        "machines.sigmoid_terms": (machines.sigmoid_terms, 2),
        "machines.sigmoid_derivative": (machines.sigmoid_derivative, x, 2),
        "machines.perceptron_derivative": (
            machines.perceptron_derivative,
            machines.Perceptron(x),
            x,
            [0],
        ),
        "machines.shallow_copy": (machines.shallow_copy, table, 1, 2),
        "machines.xor_fits": (machines.xor_fits, 1),
        "machines.product_network": (machines.product_network, 2),
    }
    shared = {
        "__call__": [x], "__add__": [1], "__rsub__": [1], "__truediv__": [2], "__pow__": [2],
        "__matmul__": [np.eye(2)], "multiply": [2], "derivative": [0], "jacobian": [x],
        "hessian": [x], "integral": [0], "integrate": [box], "recenter": [x], "output": [0],
        "rename": [], "truncate": [1], "drop_small": [0.1, box], "fix": [{0: 1}], "save": ["s.npz"],
        "statistics": [box], "to_model": [], "to_text": [], "to_latex": [],
        "estimate_cost": [],
    }  # fmt: skip
    own = [
        (p, {"compose": [[u, v]], "invert": [], "coefficient": [[1, 1]], "derivative_matrix": [1],
             "derivative_tensor": [1], "multinomial_vector": [], "monomials": [x], "to_casadi": [],
             "to_sympy": []}),
        (q, {"piece_of": [x], "contains": [x], "with_coefficients": [q.coefficients]}),
        (b, {"__getitem__": [0], "extension": [x], "drivers": [], "largest": [], "terms": [],
             "shapley_interactions": [], "best_approximation": [1]}),
    ]  # fmt: skip
    for result, methods in own:
        for name, arguments in (shared | methods).items():
            actual[f"{result.kind}.{name}"] = getattr(result, name), *arguments
    return actual


def variations(function, *good):
    """(label, a call with one odd argument)."""
    signature = inspect.signature(function)
    for name, odd in itertools.product(signature.parameters, ODD):
        bound, kind = signature.bind(*good), signature.parameters[name].kind
        bound.apply_defaults()
        if isinstance(odd, np.ndarray) and isinstance(bound.arguments[name], bool | str):
            continue  # NumPy itself says that an array is no flag
        if kind != inspect.Parameter.VAR_KEYWORD:
            bound.arguments[name] = (odd,) if kind == inspect.Parameter.VAR_POSITIONAL else odd
            yield f"{name}={odd!r:.24}", lambda bound=bound: function(*bound.args, **bound.kwargs)


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.vnnlib").write_text(PROPERTY)
    pc.variables(1)[0].save("saved.npz")


def test_invalid_arguments_raise_polycast_error(directory):
    """Every fifth case; `POLYCAST_THOROUGH=1` runs them all."""
    cases = [
        (f"{name}({label})", call)
        for name, (function, *good) in calls().items()
        for label, call in variations(function, *good)
    ]
    for function, *good in calls().values():
        function(*good)
    failures = {}
    for label, call in cases[::STRIDE]:
        try:
            with warnings.catch_warnings(action="ignore"), suppress(pc.PolycastError):
                call()
        except Exception as error:
            failures[label] = repr(error)
    assert not failures, "\n".join(f"{label}: {error}" for label, error in failures.items())


def test_invalid_argument_cases_cover_public_functions(directory):
    public = {name for name in pc.__all__ if inspect.isfunction(getattr(pc, name))}
    for package in ("dynamics", "machines"):
        module = getattr(pc, package)
        names = (name for name in module.__all__ if inspect.isfunction(getattr(module, name)))
        public |= {f"{package}.{name}" for name in names}
    assert not public - set(calls())


def test_as_path_rejects_file_descriptor(tmp_path):
    with open(tmp_path / "log", "wb") as stream:
        for call in (pc.load, pc.Box.from_vnnlib, pc.variables(1)[0].save):
            with pytest.raises(pc.InputError, match="name of a file"):
                call(stream.fileno())
        os.fstat(stream.fileno())  # it is still open
