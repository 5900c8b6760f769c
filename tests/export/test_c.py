import ctypes
import subprocess
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from compiled_c import (
    DTYPES,
    STAGES,
    STRICT_GCC,
    CompiledExport,
    build_staged_result,
    require_tool,
)
from numpy.testing import assert_allclose
from results import (
    KINDS,
    ODD_NAMES,
    compute_exact_value,
    make_random_piecewise,
    make_random_polynomial,
    make_random_result,
    sample_result_points,
)

import polycast as pc
from polycast.enclosure.code_rounding import bound_code_rounding
from polycast.ir import lowering
from polycast.polynomial.proof import LoopClaim, Proof
from polycast.polynomial.tree import Tree

pytestmark = require_tool("gcc")
PENDULUM = Path(__file__).parents[2] / "examples" / "pendulum_controller.onnx"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_unrolled", [True, False])
def test_to_c_computes_values_and_jacobians(tmp_path, monkeypatch, kind, is_unrolled):
    monkeypatch.setattr(lowering, "MAX_UNROLLED_TERMS", 1500 * is_unrolled)
    result = make_random_result(kind, input_names=ODD_NAMES[:3], output_names=ODD_NAMES[2:])
    code, points = CompiledExport(tmp_path, result, jacobian=True), sample_result_points(result)
    statuses, y = code(points)
    assert code.source.isascii() and not statuses.any()
    assert_allclose(y, result(points), atol=1e-13)
    assert_allclose(list(map(code.compute_jacobian, points)), result.jacobian(points), atol=1e-13)


@pytest.mark.parametrize("flags", [["-O1"], ["-U__SSE2__", "-U__ARM_NEON"]])
def test_to_c_pads_outputs_only_with_vector_instructions(tmp_path, flags):
    q = make_random_piecewise(outputs=3)
    code = CompiledExport(tmp_path, q, flags=flags)
    assert_allclose(code(sample_result_points(q))[1], q(sample_result_points(q)), atol=1e-13)


@pytest.mark.parametrize(
    "p",
    [
        make_random_polynomial(inputs=1, order=0, outputs=1),
        make_random_polynomial(inputs=1, order=1, outputs=1),
        pc.Polynomial.from_terms([[3], [1]], [[2, 0, 0], [0, 0, -1]]),
    ],
    ids=["constant", "linear", "zero output"],
)
def test_to_c_compiles_degenerate_polynomials(tmp_path, p):
    code = CompiledExport(tmp_path, p, "float", jacobian=True)
    assert_allclose(code([[2]])[1], p([[2]]), rtol=1e-6)


@pytest.mark.parametrize("precision", ["double", "float"])
def test_to_c_status_marks_points_outside(tmp_path, precision):
    q, dtype = make_random_piecewise(), DTYPES[precision]
    code = CompiledExport(tmp_path, q, precision)
    for side, direction in [(q.box.lower, -np.inf), (q.box.upper, np.inf)]:
        points = [side]
        for i in range(3):
            for value in (np.nextafter(dtype(side[i]), dtype(direction)), direction, np.nan):
                points.append(np.where(np.arange(3) == i, value, side))
        assert code(points)[0].tolist() == [0] + [1] * 9


def test_to_c_clamp_evaluates_the_nearest_point(tmp_path):
    q = make_random_piecewise()
    points = np.array([[9, 0.3, 0], [np.nan, -np.inf, np.inf], q.box.center])
    statuses, y = CompiledExport(tmp_path, q, clamp=True)(points)
    assert statuses.tolist() == [1, 1, 0]
    assert_allclose(y, q(np.fmin(np.fmax(points, q.box.lower), q.box.upper)), atol=1e-13)
    with pytest.raises(pc.InputError, match="one box"):
        make_random_polynomial().export("c", clamp=True)


BOXES = [
    pc.Box([-1, -2], [1, 3]),
    pc.Box([1000.1, 0.3, -7.77], [1000.3, 0.3, -7.7]),  # the centres and sides are not floats
    pc.Box([1e12, 0], [3e12, 1e-11]),  # unscaled, the powers would leave a float's range
]


@pytest.mark.parametrize("precision", ["double", "float"])
@pytest.mark.parametrize("case", range(3))
def test_to_c_bound_covers_the_rounding(tmp_path, precision, case):
    box, dtype = BOXES[case], DTYPES[precision]
    q = make_random_piecewise(case, box, pieces=5, order=5)
    powers = pc.Polynomial(q.coefficients[0], q.variables).exponents
    coefficients = q.coefficients / np.prod((box.width[q.variables] / 4) ** powers, axis=1)[:, None]
    q = pc.Piecewise(box, q.tree, coefficients, q.variables, q.error_bounds)
    code = CompiledExport(tmp_path, q, precision, flags=["-O2", "-ffp-contract=fast"][:case])
    assert (pc.export.c_error_bound(q, precision) <= code.bound).all()
    assert code.run_self_test() == 0
    points = sample_result_points(q, 20).astype(dtype)
    points = np.vstack([points, *(np.nextafter(points[20:], dtype(s)) for s in (-np.inf, np.inf))])
    statuses, values = code(points)
    largest_ratio = 0
    for x, y in zip(points[statuses == 0], values[statuses == 0], strict=True):
        expected = compute_exact_value(q, np.clip(x.astype(float), box.lower, box.upper))
        errors = abs([Fraction(float(value)) for value in y] - expected)
        largest_ratio = max(largest_ratio, *(errors / code.bound))
    assert 0.003 < largest_ratio <= 1


@pytest.mark.parametrize("stages", [*zip(STAGES), STAGES], ids="+".join)
def test_to_c_computes_each_stage(tmp_path, stages):
    q = build_staged_result(*stages)
    points = q.box.sample(2000).astype(np.float32)
    inside = q.contains(points)
    for precision in ("double", "float"):
        code = CompiledExport(tmp_path, q, precision)
        statuses, y = code(points)
        assert ((statuses == 0) == inside).all() and code.run_self_test() == 0
        # These pieces do not meet, so rounded weights move a blend by more than the bound.
        bound = float(max(code.bound)) * (100 if "blend" in stages else 2)
        assert_allclose(y[inside], q(points[inside]), rtol=0, atol=bound)
        assert bound < 1e3 * np.finfo(DTYPES[precision]).eps * (1e3 if "blend" in stages else 10)


def test_to_c_rejects_rounding_past_the_overlap():
    p = build_staged_result("rotation").representation
    q = pc.Piecewise.from_representation(replace(p, overlap=np.full(3, 1e-9)))
    assert pc.export.c_error_bound(q, "double").max() < 1e-11
    with pytest.raises(pc.InputError, match="can miss a split"):
        q.export("c", precision="float")


@pytest.mark.parametrize("stages", [(), ("sparse",), STAGES], ids="+".join)
@require_tool("objdump")
def test_estimate_cost_equals_the_size_of_the_compiled_tables(tmp_path, stages):
    q = build_staged_result(*stages)
    q.export("c", tmp_path / "p.c", precision="float")
    subprocess.run([*STRICT_GCC, "-c", "p.c"], cwd=tmp_path, check=True)
    symbols = subprocess.check_output(["objdump", "-t", "p.o"], cwd=tmp_path, text=True)
    sizes = [int(line.split()[4], 16) for line in symbols.splitlines() if "O .rodata" in line]
    assert q.estimate_cost("float").byte_count == sum(sizes)


@pytest.mark.parametrize("has_box", [False, True])
@pytest.mark.parametrize("power", [1, 3])
def test_to_c_corrects_a_center_that_is_not_a_float(tmp_path, has_box, power):
    p = pc.Polynomial.from_terms([[power]], [1], center=1e9 + 32)
    if has_box:
        p = pc.Piecewise(pc.Box(1e9, 1e9 + 64), Tree.single_piece(), p.coefficients[None])
    y = CompiledExport(tmp_path, p, "float")([[1e9], [1e9 + 64]])[1]
    assert y.ravel().tolist() == [(-32) ** power, 32**power]


def test_c_error_bound_adds_the_proved_error_to_the_rounding():
    q = pc.Piecewise(pc.Box(0, 1), Tree.single_piece(), [[[100], [2]]], error_bounds=[[1e-4]])
    assert 1e-4 < pc.export.c_error_bound(q) < 1e-4 + 1e-12
    assert 1e-4 + 2.0**-18 < pc.export.c_error_bound(q, "float") < 1.1e-4  # half an ulp of 100
    assert pc.export.c_error_bound(2 * q) is None
    assert "model(x)" not in (2 * q).export("c")


def test_to_c_stays_within_its_bound_of_a_network(tmp_path):
    model = pc.load_model(PENDULUM)
    q = pc.approximate(model, pc.Box([-1, -2], [1, 2]), tol=1e-3, order=4, precision="float")
    code, points = CompiledExport(tmp_path, q, "float"), q.box.sample(5000).astype(np.float32)
    largest_error = np.abs(code(points)[1] - model(points)).max()
    assert q.n_pieces > 1 and code.bound[0] / 10 < largest_error <= code.bound[0] < 1.01e-3


@pytest.mark.parametrize(
    "flag", ["-ffast-math", "-Ofast", "-ffinite-math-only", "-fsingle-precision-constant"]
)
def test_to_c_does_not_compile_under_a_flag_that_voids_the_bound(tmp_path, flag):
    make_random_piecewise().export("c", tmp_path / "p.c")
    command = ["gcc", flag, "-fsyntax-only", tmp_path / "p.c"]
    message = subprocess.run(command, capture_output=True, text=True).stderr
    assert "voids its bound" in message or "needs_double_literals" in message


@pytest.mark.parametrize("size", [1e60, 1e-60])
def test_to_c_rejects_numbers_outside_the_range_of_float(size):
    with pytest.raises(pc.InputError, match="export in double"):
        (make_random_polynomial() * size).export("c", precision="float")


def test_self_test_detects_a_changed_coefficient(tmp_path):
    source = make_random_piecewise(pieces=1).export("c", precision="float")
    head, table = source.split("coefficient[", 1)
    (tmp_path / "p.c").write_text(head + "coefficient[" + table.replace("e-01f", "e+00f", 1))
    command = ["gcc", "-DPOLYNOMIAL_SELF_TEST", "-shared", "-fPIC", "p.c", "-o", "p.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert ctypes.CDLL(tmp_path / "p.so").polynomial_self_test() > 0


def attach_loop_claim(result, precision, requirement="x0 <= 3 */ boom"):
    p = replace(result.representation, error_bounds=None, observed_error=np.array([0.25, 0.5]))
    allowed = bound_code_rounding(p, precision, convert_inputs=True)
    loop = LoopClaim("ab" * 32, 0.1, pc.Box([0, 1], [2, 3]), 5.0, (requirement,), allowed)
    proof = Proof("cd" * 32, ("No delay.",), precision, loop=loop, model_name="net.onnx")
    return pc.Piecewise.from_representation(replace(p, proof=proof))


def test_to_c_states_the_loop_claim_in_the_proved_precision(tmp_path):
    q = attach_loop_claim(make_random_piecewise(pieces=1), "float")
    source = q.export("c")
    assert source == CompiledExport(tmp_path, q, "float").source
    for text in ["ab" * 32, "cd" * 32, "net.onnx", "period:        0.1", "horizon:       5.0"]:
        assert text in source
    for text in ["[0.0, 2.0] x [1.0, 3.0]", "x0 <= 3", "No delay.", "Observed, not proved"]:
        assert text in source


def test_export_rejects_code_that_would_void_the_loop_claim():
    q = attach_loop_claim(make_random_piecewise(pieces=1), "double")
    for to, options in [("c", {"precision": "float"}), ("c", {"precision": "int32"}), ("onnx", {})]:
        with pytest.raises(pc.InputError, match="void the proof"):
            q.export(to, **options)
    q = attach_loop_claim(make_random_piecewise(pieces=1), "float")
    assert "const double x" in q.export("c", precision="double") and "ab" * 32 in q.export("python")
