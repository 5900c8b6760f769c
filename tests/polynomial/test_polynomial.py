import copy
import io
import json
import math
import subprocess
import sys
import zipfile
from itertools import combinations_with_replacement, product

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal
from results import (
    KINDS,
    ODD_NAMES,
    compute_exact_values,
    make_random_polynomial,
    make_random_result,
    sample_result_points,
)

import polycast as pc
from polycast.api.polynomial import Kink


def test_exponents_sort_by_degree_and_last_input():
    expected = ["000", "100", "010", "001", "200", "110", "020", "101", "011", "002"]
    assert ["".join(map(str, row)) for row in make_random_polynomial(order=2).exponents] == expected


@pytest.mark.parametrize(("m", "order"), [(1, 5), (2, 4), (4, 4), (7, 2)])
def test_derivative_matrices_match_published_tables(m, order):
    p = make_random_polynomial(inputs=m, order=order)
    assert p.n_terms == math.comb(m + order, order)
    for degree, matrix in enumerate(p.derivative_matrices()):
        assert matrix.shape == (2, math.comb(m + degree - 1, degree))
        tensor, start = p.derivative_tensor(degree), math.comb(m + degree - 1, m)
        for indices in combinations_with_replacement(range(1, m + 1), degree):
            i1, i2, i3, i4, i5 = (*indices, 1, 1, 1, 1, 1)[:5]  # counted from 1, as in the paper
            j = i1 + i2 * (i2 - 1) // 2 + (i3 + 1) * i3 * (i3 - 1) // 6
            j += (i4 + 2) * (i4 + 1) * i4 * (i4 - 1) // 24 + math.comb(i5 + 3, 5)
            assert p.exponents[start + j - 1].tolist() == [indices.count(i + 1) for i in range(m)]
            assert_array_equal(matrix[:, j - 1], tensor[:, *(i - 1 for i in indices)])


def test_derivative_tensors_match_sympy():
    x = sympy.symbols("x:3")
    formula = sympy.expand((1 + x[0] - 2 * x[1]) ** 2 * (3 + x[2] + x[0]) ** 2)
    terms = sympy.Poly(formula, x).terms()
    p = pc.Polynomial.from_terms([e for e, _ in terms], [float(c) for _, c in terms])
    for indices in (i for degree in range(1, 5) for i in product(range(3), repeat=degree)):
        expected = sympy.diff(formula, *(x[i] for i in indices)).subs(dict.fromkeys(x, 0))
        assert p.derivative_tensor(len(indices))[0, *indices] == int(expected)


def test_multinomial_vector_matches_corrected_table():
    p = make_random_polynomial(order=4)
    assert p.multinomial_vector(2).tolist() == [0.5, 1, 0.5, 1, 1, 0.5]
    points = sample_result_points(p, 5)
    y = np.hstack(p.derivative_matrices()) @ (p.multinomial_vector() * p.monomials(points)).T
    assert_allclose(y.T, compute_exact_values(p, points), atol=1e-13)


def test_coefficient_returns_term():
    p = make_random_polynomial()
    for powers, row in zip(p.exponents, p.coefficients, strict=True):
        assert_array_equal(p.coefficient(powers), row)
    assert_array_equal(p.coefficient((2, 2, 0)), [0, 0])
    for bad in [(1, 1), (1, -1, 0), (0.5, 0, 0), "abc"]:
        with pytest.raises(pc.InputError):
            p.coefficient(bad)
    with pytest.raises(pc.InputError, match="higher order"):
        p.derivative_tensor(4)


def test_derivative_matrix_handles_order_200():
    p = pc.Polynomial([1 / math.factorial(k) for k in range(201)], [0])
    assert p.coefficient([3]) == 1 / 6 and p.derivative_tensor(3).item() == 1
    assert p(1.0) == pytest.approx(math.e, rel=1e-15)
    with pytest.raises(pc.InputError, match="overflows"):
        p.derivative_matrix(200)


def test_call_takes_absolute_inputs_of_each_shape():
    p = make_random_polynomial(center=[5, 5, 5])
    assert_array_equal(p([5, 5, 5]), p.coefficients[0])
    assert p(np.empty((0, 3))).shape == (0, 2)
    with pytest.raises(pc.InputError, match="3 values each"):
        p([1, 2])


def test_to_text_formats_terms():
    p = pc.Polynomial([[0, 1.5], [-1, 0], [2, 0], [0, 0], [1e-7, 0], [1, 0]], [0, -2], ["a", "b"])
    assert str(p) == "y0 = -a + 2*(b + 2) + 1e-07*a*(b + 2) + (b + 2)^2\ny1 = 1.5"
    assert p.to_text(max_terms=1).splitlines()[0] == "y0 = -a + ... (3 more terms)"
    assert r"y_{0} &= -a + 2\,(b + 2) + 1 \times 10^{-7}\,a\,(b + 2) \\" in p._repr_latex_()
    assert str(0 * p.output(0)) == "y0 = 0"
    assert repr(p) == "Polynomial(order 2, 2 inputs, 2 outputs, 6 terms)"


@pytest.mark.parametrize("kind", KINDS)
def test_to_text_escapes_names(kind):
    result = make_random_result(kind, input_names=ODD_NAMES[1:], output_names=ODD_NAMES[:2])
    assert all(line.isprintable() for line in str(result).split("\n"))
    display = result._repr_latex_()
    assert display.startswith("$$") and not set(display[2:-2]) & set("$<>`")


def test_save_keeps_every_field(tmp_path):
    p = make_random_polynomial(input_names=ODD_NAMES[1:])
    extras = {"kinks": (Kink("relu", (1, 4)),), "fixed_inputs": {"mass": 2.5}}
    p = p.from_representation(copy.replace(p.representation, **extras))
    p.save(tmp_path / "p.npz")
    back = pc.load(tmp_path / "p.npz")
    for field in ("coefficients", "center", "order", "input_names", "output_names", "held"):
        assert_array_equal(getattr(back, field), getattr(p, field))
    assert back.kinks == p.kinks
    with np.load(tmp_path / "p.npz", allow_pickle=False) as plain:
        assert json.loads(plain["header"].tobytes())["version"] == 2
        assert_array_equal(plain["coefficients"], p.coefficients)


def test_load_rejects_corrupted_files(tmp_path):
    p, path, rng = make_random_polynomial(), tmp_path / "p.npz", np.random.default_rng(0)
    p.save(path)
    whole = path.read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(pc.PolycastError):
            pc.load(path)
    refusals = 0
    for place in rng.integers(len(whole), size=300):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :])
        try:
            assert_array_equal(pc.load(path).coefficients, p.coefficients)
        except pc.PolycastError:
            refusals += 1
    assert refusals > 200


@pytest.mark.parametrize(
    "change",
    [
        {"order": 7},
        {"version": 99},
        {"kind": "os.system"},
        {"input_names": ["a"]},
        {"kinks": [["relu"]]},
        {"held": {"mass": "heavy"}},
        {"held": {"mass": math.nan}},
        {"coefficients": np.ones((19, 2))},
        {"coefficients": np.full((20, 2), np.nan)},
        {"center": np.array([print], object)},
    ],
    ids=str,
)
def test_load_rejects_invalid_fields(tmp_path, change):
    fields = {"format": "polycast", "version": 1, "kind": "polynomial"}
    fields |= make_random_polynomial().to_fields() | change
    arrays = {k: fields.pop(k) for k in ("coefficients", "center")}
    arrays["header"] = np.frombuffer(json.dumps(fields).encode(), np.uint8)
    with zipfile.ZipFile(tmp_path / "p.npz", "w") as archive:
        for name, array in arrays.items():
            np.save(stream := io.BytesIO(), array)
            archive.writestr(f"{name}.npy", stream.getvalue())
    with pytest.raises(pc.PolycastError):
        pc.load(tmp_path / "p.npz")


def test_polynomial_avoids_slow_imports():
    code = "import sys, polycast; polycast.Polynomial; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"scipy.special", "scipy.linalg", "matplotlib", "sympy", "polycast.graph"}
