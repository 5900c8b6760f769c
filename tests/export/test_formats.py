import csv
import io
import json
import pickle
import re
import runpy
import subprocess
import sys

import casadi
import numpy as np
import onnx
import onnxruntime
import pytest
import sympy
from command import get_error_message, run_command
from compiled_c import STAGES, build_staged_result, require_tool
from numpy.testing import assert_allclose
from results import (
    KINDS,
    ODD_NAMES,
    make_random_piecewise,
    make_random_polynomial,
    make_random_result,
    sample_result_points,
)

import polycast as pc

NAMES = {"input_names": ODD_NAMES[1:], "output_names": ODD_NAMES[:2]}
CASES = {kind: make_random_result(kind, **NAMES) for kind in KINDS} | {
    "constant": make_random_polynomial(order=0),
    "sparse": pc.Polynomial.from_terms([[0, 3, 1], [2, 0, 0]], [2, -1], center=5),
    "one input": make_random_piecewise(box=pc.Box(4, 6), pieces=2, outputs=1),
    "one piece": make_random_piecewise(pieces=1),
}
STAGED = {stage: build_staged_result(stage) for stage in STAGES} | {
    "all": build_staged_result(*STAGES)
}
OUTSIDE = np.array([[0.0, 0.3, 0.0]])


@pytest.fixture(params=CASES)
def result(request):
    return CASES[request.param]


def sample_points(result):
    p = result.representation
    return p.region.sample(60) if p.cells is not None else sample_result_points(result)


def check_values(result, function):
    points = sample_points(result)
    assert_allclose(function(points), result(points), rtol=1e-12, atol=1e-12)


def load_python_export(result, directory):
    result.export("python", directory / "p.py")
    return runpy.run_path(directory / "p.py")


def test_to_python_matches_the_result(result, tmp_path):
    module = load_python_export(result, tmp_path)
    check_values(result, module["evaluate"])
    assert module["evaluate"](sample_points(result)[0]).shape == (result.n_outputs,)
    assert module["INPUT_NAMES"] == result.input_names


def load_onnx_export(result, **options):
    model = result.export("onnx", **options)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model)
    return lambda points: session.run(None, {"x": points})[0]


def test_to_onnx_matches_the_result(result):
    check_values(result, load_onnx_export(result))


def test_to_casadi_matches_the_result(result):
    function = result.to_casadi()
    assert not function.has_free()
    check_values(result, lambda points: np.array(function(points.T)).T)


@pytest.mark.parametrize("kind", ["polynomial", "piecewise"])
def test_to_casadi_lets_ipopt_reach_a_face_of_the_box(kind):
    x, y = pc.variables(2, center=5)
    p = (x - 7) ** 2 + (y - 4) ** 2
    if kind == "piecewise":
        p = 0 * make_random_piecewise(box=pc.Box([3, 3], [6, 6]), outputs=1) + p
    v = casadi.MX.sym("v", 2)
    problem = {"x": v, "f": p.to_casadi()(v), "g": (x * y - 27).to_casadi()(v)}
    solver = casadi.nlpsol("s", "ipopt", problem, {"ipopt.print_level": 0, "print_time": False})
    best = solver(x0=[4, 4], lbx=3, ubx=6, lbg=0, ubg=0)
    assert solver.stats()["success"]
    assert_allclose(best["x"].full().ravel(), [6, 4.5], atol=1e-6)


def test_to_sympy_matches_the_result(result):
    x = sympy.symbols(f"s:{result.n_inputs}")
    function = sympy.lambdify([x], list(result.to_sympy(x)), "math")
    check_values(result, lambda points: [function(point) for point in points])


def test_to_sympy_keeps_names_and_integers():
    (x, y), (a, b) = pc.variables(["a", "b"]), sympy.symbols("a b")
    assert (x**2 * y - 3).to_sympy()[0] == a**2 * b - 3


def test_to_torch_matches_values_and_jacobians(result):
    import torch

    module = pickle.loads(pickle.dumps(result.to_torch()))
    check_values(result, lambda points: module(torch.tensor(points)))
    point = sample_points(result)[0]
    jacobian = torch.autograd.functional.jacobian(module, torch.tensor(point))
    assert_allclose(jacobian, result.jacobian(point), atol=1e-12)
    assert module(torch.tensor(point, dtype=torch.float32)).dtype == torch.float32


def test_to_numpy_matches_the_result():
    for center in (0, -1e6, 5):
        p = make_random_polynomial(inputs=1, order=6, center=[center])
        check_values(p, lambda x, p=p: np.hstack([series(x) for series in p.to_numpy()]))
    polyval = np.polynomial.polynomial.polyval3d
    for p in (make_random_polynomial(center=[1, -2, 0]), CASES["multilinear"]):
        check_values(p, lambda x, p=p: np.transpose([polyval(*x.T, c) for c in p.to_numpy()]))
    with pytest.raises(pc.InputError, match="lose most digits"):
        make_random_polynomial(center=[1e6, 0, 0]).to_numpy()


def test_exports_extrapolate_only_on_request(tmp_path):
    import torch

    q = CASES["piecewise"]
    evaluate, extrapolated = (
        load_python_export(q, tmp_path)["evaluate"],
        q(OUTSIDE, extrapolate=True),
    )
    for call in (evaluate, lambda x: q.to_torch()(torch.tensor(x))):
        with pytest.raises(ValueError, match="outside the box"):
            call(OUTSIDE)
    assert np.isnan([load_onnx_export(q)(OUTSIDE), np.array(q.to_casadi()(OUTSIDE)).T]).all()
    x = sympy.symbols("s:3")
    assert q.to_sympy(x)[0].subs(zip(x, OUTSIDE[0], strict=True)) is sympy.nan
    assert_allclose(evaluate(OUTSIDE, extrapolate=True), extrapolated)
    assert_allclose(load_onnx_export(q, extrapolate=True)(OUTSIDE), extrapolated)
    assert_allclose(q.to_torch(extrapolate=True)(torch.tensor(OUTSIDE)), extrapolated)
    assert_allclose(np.array(q.to_casadi(extrapolate=True)(OUTSIDE)).T, extrapolated)


@require_tool("octave")
def test_to_matlab_matches_the_result_in_octave(tmp_path):
    script = []
    for k, result in enumerate([*CASES.values(), STAGED["all"], STAGED["rotation"]]):
        result.export("matlab", tmp_path / f"f{k}.m")
        np.savetxt(tmp_path / f"x{k}", sample_points(result))
        script.append(f"x = load('x{k}'); y = [f{k}(x); f{k}(x(1, :)); f{k}(x(1, :).').'];")
        script.append(f"save -ascii -double y{k} y")
    script.append("f1([0 0 0], true); try; f1([0 0 0]); catch e; disp(e.identifier); end")
    command = ["octave", "--no-gui", "--norc", "--no-history", "--eval", "\n".join(script)]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == "polycast:outside\n"
    for k, result in enumerate([*CASES.values(), STAGED["all"], STAGED["rotation"]]):
        expected = result(sample_points(result))
        y = np.loadtxt(tmp_path / f"y{k}", ndmin=2)
        assert_allclose(y, np.vstack([expected, expected[[0, 0]]]), rtol=1e-12, atol=1e-12)


def test_to_json_lists_the_terms(result):
    document = json.loads(result.export("json"))
    assert tuple(document["inputs"]) == result.input_names
    x = sample_points(result)[0]
    piece = next(
        piece
        for piece in document["pieces"]
        if document["box"] is None or pc.Box(piece["lower"], piece["upper"]).contains(x)
    )
    monomials = np.prod((x - piece["center"]) ** document["exponents"], axis=1)
    assert_allclose(monomials @ piece["coefficients"], result(x), atol=1e-12)


def test_to_csv_lists_the_terms(result):
    header, *rows = csv.reader(io.StringIO(result.export("csv")))
    assert all(re.fullmatch(r"[a-z][^;\t\"=@]*", cell) and cell.isprintable() for cell in header)
    table, words = np.array(rows, float), np.array([cell.split()[0] for cell in header])
    x = sample_points(result)[0]
    if "lower" in words:
        table = table[
            ((table[:, words == "lower"] <= x) & (x <= table[:, words == "upper"])).all(1)
        ]
    monomials = np.prod((x - table[:, words == "center"]) ** table[:, words == "power"], axis=1)
    assert_allclose(monomials @ table[:, words == "coefficient"], result(x), atol=1e-12)


def test_to_latex_parses_as_the_same_function():
    p = make_random_polynomial(outputs=1, input_names=list("abc")) * 1e-5
    text = p.export("latex").split("&=")[1].split(r"\end")[0]
    for old, new in [
        ("\\\\\n&\\quad", ""),
        (r"\,", "*"),
        (r"\times", "*"),
        ("^{", "**("),
        ("}", ")"),
    ]:
        text = text.replace(old, new)
    check_values(p, lambda x: eval(text.strip(), dict(zip("abc", x.T, strict=True)))[:, None])


def test_to_latex_escapes_names(result):
    body = result.export("latex").split("\n", 1)[1]
    known = {"begin", "end", "mathrm", "quad", "text", "times", "theta"}
    assert set(re.findall(r"\\([a-zA-Z]+)", body)) <= known and body.isascii()
    bare = re.sub(r"\\.", "", body)
    assert not set(bare) & set("$%#~") and "^^" not in bare and bare.count("{") == bare.count("}")


@pytest.mark.parametrize("to", pc.export.FORMATS)
def test_export_command_matches_the_method(tmp_path, to):
    (q := CASES["piecewise"]).save(tmp_path / "q.npz")
    run_command("export", tmp_path / "q.npz", "--to", to, "-o", tmp_path / "polynomial.out")
    written = (tmp_path / "polynomial.out").read_bytes()
    assert q.export(to) == (written if to == "onnx" else written.decode())


def test_export_command_validates_its_options(tmp_path):
    (q := CASES["piecewise"]).save(saved := tmp_path / "q.npz")
    options = "--to", "c", "--precision", "float", "--jacobian", "--name", "law"
    assert "int law_jacobian(const float x[3]" in run_command("export", saved, *options).out
    facts = run_command("export", saved, *options, "-o", tmp_path / "law.c", "--json").json
    assert facts["error_bound"] == pc.export.c_error_bound(q, "float").tolist()
    out = "-o", tmp_path / "size.m"
    for arguments, words in [
        (["--to", "rust", *out], "c, python, matlab, onnx, latex, json, csv"),
        (["--to", "csv", "--jacobian", *out], "no option 'jacobian'"),
        (["--to", "c", "--precision", "half", *out], "double or float"),
        (["--to", "c", "--name", "a(){}", *out], "cannot be a function's name"),
        (["--to", "matlab", *out], "already uses the name size"),
        (["--to", "onnx"], "-o"),
        (["--to", "c", "-o", saved], "also an input"),
    ]:
        assert words in get_error_message("export", saved, *arguments)
    assert not out[1].exists()


@pytest.mark.parametrize("extra", ["sympy", "casadi", "torch"])
def test_conversion_names_the_missing_extra(monkeypatch, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(pc.MissingExtraError, match=rf"pip install .*\[{extra}\]"):
        getattr(CASES["polynomial"], f"to_{extra}")()


@pytest.mark.parametrize("name", STAGED)
def test_float64_exports_compute_each_stage(tmp_path, name):
    import torch

    q = STAGED[name]
    points = q.box.sample(200)
    inside = q.contains(points)
    expected = np.where(inside[:, None], q(points, extrapolate=True), np.nan)
    with np.errstate(all="ignore"):
        model_values = q.to_model()(points)
    for values in (load_onnx_export(q)(points), np.array(q.to_casadi()(points.T)).T, model_values):
        assert_allclose(values, expected, atol=1e-12)
    check_values(q, load_python_export(q, tmp_path)["evaluate"])
    check_values(q, lambda x: q.to_torch()(torch.tensor(x)))


def test_listings_describe_or_reject_each_stage():
    q, x = build_staged_result("rotation", "union", "clip"), sympy.symbols("s:3")
    function = sympy.lambdify([x], list(q.to_sympy(x)), "math")
    check_values(q, lambda points: [function(point) for point in points])
    document = json.loads(q.export("json"))
    assert document["version"] == 2 and document["clip"] == [[-0.7, None], [0.3, 0.1]]
    assert document["rotation"]["origin"] == [7.1, 0, -3.3] and len(document["boxes"]["lower"]) == 2
    for convert in (lambda: q.export("csv"), q.to_numpy, STAGED["blend"].to_sympy):
        with pytest.raises(pc.InputError, match="not supported for a result with"):
            convert()


@pytest.mark.parametrize("piece_count", [1, 2, 3, 7])
def test_to_onnx_confines_nan_to_its_row_and_loads_again(tmp_path, piece_count):
    q = make_random_piecewise(
        pieces=piece_count, input_names=["a", "b", "c"], output_names=["u", "v"]
    )
    points = np.vstack([q.box.sample(20), [np.nan, 0.3, 0], [np.inf, 0.3, 0]])
    values = load_onnx_export(q)(points)
    assert_allclose(values[:-2], q(points[:-2]), atol=1e-12)
    assert np.isnan(values[-2:]).all()
    q.export("onnx", tmp_path / "q.onnx")
    model = pc.load_model(tmp_path / "q.onnx")
    assert (model.input_names, model.output_names) == (q.input_names, q.output_names)
    assert_allclose(model(points[:-2]), values[:-2], atol=1e-12)


def test_export_of_a_fit_rejects_points_far_from_its_data(tmp_path):
    x = np.linspace(100, 101, 20)[:, None]
    fit = pc.fit(x, x**2, 2)
    evaluate = load_python_export(fit, tmp_path)["evaluate"]
    assert_allclose(evaluate([101.1]), 101.1**2)
    with pytest.raises(ValueError, match="outside"):
        evaluate([1])


def test_to_jax_supports_jit_and_differentiation():
    jax = pytest.importorskip("jax")
    q = build_staged_result("rotation")
    function, point = q.to_jax(), q.box.center
    with jax.enable_x64(False), pytest.raises(pc.InputError, match="jax_enable_x64"):
        function(point)
    with jax.enable_x64(True):
        check_values(q, jax.jit(function))
        assert_allclose(jax.jit(jax.jacfwd(function))(point), q.jacobian(point), atol=1e-12)
        assert np.isnan(jax.jit(function)(point + 9)).all()


def build_pyomo_problem():
    """Minimise (x - 7)² + (y - 4)² on [3, 6]², with x·y = 27."""
    pyomo = pytest.importorskip("pyomo.environ")
    x, y = pc.variables(2, center=5)
    cost = (
        0 * make_random_piecewise(box=pc.Box([3, 3], 6), pieces=1, outputs=1)
        + (x - 7) ** 2
        + (y - 4) ** 2
    )
    problem = pyomo.ConcreteModel()
    problem.v = pyomo.Var([0, 1], initialize=4, bounds=(3.5, None))
    problem.cost = pyomo.Objective(expr=cost.to_pyomo(problem.v)[0])
    problem.product = pyomo.Constraint(expr=(x * y).to_pyomo(problem.v)[0] == 27)
    return pyomo, problem


def test_to_pyomo_builds_expressions_and_narrows_bounds():
    pyomo, problem = build_pyomo_problem()
    assert problem.v[0].bounds == (3.5, 6)
    assert_allclose([pyomo.value(problem.cost), pyomo.value(problem.product.body)], [9, 16])
    with pytest.raises(pc.InputError, match="7 pieces"):
        CASES["piecewise"].to_pyomo(problem.v)
    with pytest.raises(pc.InputError, match="3 Pyomo variables"):
        CASES["polynomial"].to_pyomo(problem.v)


def test_to_pyomo_is_solved_by_ipopt(tmp_path):
    _, problem = build_pyomo_problem()
    problem.write(str(tmp_path / "problem.nl"), format="nl")
    nlp = casadi.NlpBuilder()  # CasADi brings IPOPT, and reads the file that Pyomo gives solvers
    nlp.import_nl(str(tmp_path / "problem.nl"))
    solver = casadi.nlpsol("s", "ipopt", nlp, {"ipopt.print_level": 0, "print_time": False})
    best = solver(x0=nlp.x_init, lbx=nlp.x_lb, ubx=nlp.x_ub, lbg=nlp.g_lb, ubg=nlp.g_ub)
    assert_allclose(best["x"].full().ravel(), [6, 4.5], atol=1e-6)
