"""VNN-LIB files are read as written, or refused with the line at fault."""

import gzip
from fractions import Fraction

import numpy as np
import pytest

import polycast as pc
from polycast.files.instances import format_result, read_instances
from polycast.files.vnnlib import read_property

HEADER = "(declare-const X_0 Real) ; a comment (\n(declare-const Y_0 Real)\n"
UNIT = "(assert (<= 0 X_0 1))\n"


@pytest.fixture
def write(tmp_path):
    def write_property(text, header=HEADER):
        (tmp_path / "p.vnnlib").write_text(header + text)
        return tmp_path / "p.vnnlib"

    return write_property


def test_from_vnnlib_rounds_decimals_outward(write):
    text = (
        "(assert (and (<= (- 0.3) X_0) (<= X_0 3e-1) (< X_0 1))) (assert (or (<= Y_0 1) (> Y_0 2)))"
    )
    box = pc.Box.from_vnnlib(write(text))
    assert box.lower[0] == -box.upper[0]
    assert Fraction(np.nextafter(box.upper[0], 0)) < Fraction(3, 10) < Fraction(box.upper[0])
    assert pc.Box.from_vnnlib(write("(assert (= X_0 0.5))")) == pc.Box(0.5, 0.5)
    assert pc.Box.from_vnnlib(write("(assert (<= (/ 1 2) (* X_0 2) 3))")) == pc.Box(0.25, 1.5)


def test_from_vnnlib_selects_disjunct(write):
    path = write("(assert (>= X_0 0)) (assert (or (<= X_0 1) (and (<= X_0 2))))")
    with pytest.raises(pc.InputError, match="disjunction"):
        pc.Box.from_vnnlib(path)
    assert pc.Box.from_vnnlib(path, disjunct=1) == pc.Box(0, 2)


def test_from_vnnlib_tightens_integer_bounds(write):
    path = write("(assert (< -1 X_0 2.5))", "(declare-const X_0 Int)")
    assert pc.Box.from_vnnlib(path) == pc.Box(0, 2)


def test_from_vnnlib_reads_gzip(write, tmp_path):
    (path := tmp_path / "p.vnnlib.gz").write_bytes(gzip.compress(write(UNIT).read_bytes()))
    assert pc.Box.from_vnnlib(path) == pc.Box(0, 1)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(pc.InputError, match="Cannot read"):
        pc.Box.from_vnnlib(path)


def test_from_vnnlib_rejects_constraint_between_variables(write):
    with pytest.raises(pc.InputError, match=r"line 4.*not a bound on one input"):
        pc.Box.from_vnnlib(write(UNIT + "(assert (<= X_0 Y_0))"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(assert (>= X_0 0))", "no upper bound"),
        (UNIT + "(assert (<= X_1 1))", "line 4.*X_1 is not declared"),
        (UNIT + "\n(assert (<= Y_1 1))", "line 5.*Y_1 is not declared"),
        (UNIT + "(assert (<= X_0 1)", "line 4.*never closed"),
        (UNIT + ")", "line 4.*outside any command"),
        ("(" * 100, "line 3.*deep"),
        ("(assert (<= X_0 1e999)) (assert (>= X_0 0))", "line 3.*limit"),
        ("(assert (<= X_0 0)) (assert (>= X_0 1))", "allows no input"),
        ("(assert (< 1 X_0)) (assert (<= X_0 1))", "allows no input"),
        (UNIT + "(assert (or (>= Y_0 1)\n (>= (* Y_0 Y_0) 0)))", "line 5.*weighted sum"),
        (UNIT + "(assert (>= (/ Y_0 0) 0))", "line 4.*weighted sum"),
        (UNIT + "(assert (xor true false))", "line 4.*not a comparison"),
        ("(declare-const Y_1 Int)", "line 3.*sort 'Int'"),
        ("(declare-const X_1 Bool)", "line 3.*sort 'Bool'"),
        ("(declare-const X_0 Real)", "line 3.*declared twice"),
        ("(declare-const X_2 Real)", "without gaps"),
        ("(declare-network n)", "line 3.*not a VNN-LIB 1 command"),
        (
            UNIT
            + "".join(
                f"(assert (or (>= (+ X_0 (* {k} Y_0)) 0) (<= (+ X_0 (* {k} Y_0)) 1)))"
                for k in range(2, 40)
            ),
            "too many",
        ),
    ],
    ids=lambda value: value[-24:],
)
def test_read_property_rejects_malformed_file(write, text, message):
    with pytest.raises(pc.InputError, match=message):
        read_property(write(text))


def test_read_property_survives_mutations(write, tmp_path):
    source = write(UNIT + "(assert (or (and (>= Y_0 (* 2 X_0)) (< Y_0 1e1)) (not (= Y_0 (- 3)))))")
    original, rng, refusal_count = source.read_bytes(), np.random.default_rng(0), 0
    for _ in range(200):
        data = np.frombuffer(original, np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.choice(list(b"()X_0-e. /\xff"), 2)
        source.write_bytes(data.tobytes())
        try:
            assert read_property(source).cases
        except pc.PolycastError:
            refusal_count += 1
    assert 0 < refusal_count < 200


@pytest.mark.parametrize(
    "text",
    [
        "a.onnx,v/p.vnnlib,30\n",
        "a.onnx,v/p.vnnlib,30\r\nb.onnx,v/q.vnnlib,2.5\r\n",
        "Timeout;Property;Model\n30;v/p.vnnlib;a.onnx\n",
        "model,property,expected,timeout\na.onnx,v/p.vnnlib,unsat,30\n",
    ],
)
def test_read_instances_accepts_both_layouts(tmp_path, text):
    (tmp_path / "instances.csv").write_text(text, newline="")
    (tmp_path / "a.onnx.gz").touch()
    instances = read_instances(tmp_path / "instances.csv")
    assert len(instances) == text.count(".onnx")
    assert instances[0][:3] == (tmp_path / "a.onnx.gz", tmp_path / "v" / "p.vnnlib", 30)


@pytest.mark.parametrize(
    ("text", "message"), [("x,y\n1,2\n", "not a list"), ("a.onnx,p.vnnlib,0\n", "timeout")]
)
def test_read_instances_rejects_other_table(tmp_path, text, message):
    (tmp_path / "instances.csv").write_text(text)
    with pytest.raises(pc.InputError, match=message):
        read_instances(tmp_path / "instances.csv")


def test_format_result_lists_assignments():
    assert format_result("sat", [0.5, -1.0], [2.0]) == "sat\n((X_0 0.5)\n (X_1 -1.0)\n (Y_0 2.0))\n"
