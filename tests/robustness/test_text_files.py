"""VNN-LIB and libsvm files as people save them, and mutated; tables' lookalike values."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from command import get_error_message, run_command, try_command

import polycast as pc
from polycast.machines.datasets import read_libsvm

PROPERTY = (Path(__file__).parents[2] / "examples" / "pendulum.vnnlib").read_text() + "; 5° é\n"
LIBSVM = "# 5° é\n1 0:0.5 2:-1e-3\n-1 1:2\n\n1 qid:3 0:1 1:1 # a remark\n"
WORDS = [*"():#;\n-", "or", "and", "=", "*", "+", "X_0", "X_7", "Y_0", "Y_9", "0", "1e999",
         "1e-999", "nan", "9" * 25, "\0", "٣", ""]  # fmt: skip


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_read_text_accepts_encodings_and_line_ends(tmp_path, encoding, line_end):
    path = tmp_path / "file"
    path.write_text(PROPERTY, encoding, newline=line_end)
    assert pc.Box.from_vnnlib(path) == pc.Box([np.nextafter(0.2, 0), 0], [1, 2])
    path.write_text(LIBSVM, encoding, newline=line_end)
    rows, labels = read_libsvm(path)
    assert rows.toarray().tolist() == [[0.5, 0, -1e-3], [0, 2, 0], [1, 1, 0]]
    assert labels.tolist() == [1, -1, 1]


def mutate_text(text, rng):
    tokens = re.findall(r"[\w.]+|\W", text)
    for _ in range(rng.integers(1, 4)):
        i, j = rng.integers(len(tokens), size=2)
        tokens[i : i + rng.integers(2)] = rng.choice([*WORDS, *[tokens[j]] * 9], 1).tolist()
    return "".join(tokens)


def test_verify_handles_mutated_property(tmp_path, count=150):
    model = pc.load_model(lambda x: -5 - x[:1] * x[1], example=np.zeros(2))
    rng, answers = np.random.default_rng(0), 0
    for _ in range(count):
        (tmp_path / "p").write_text(mutate_text(re.sub(";.*", "", PROPERTY), rng))
        with suppress(pc.PolycastError):
            pc.Box.from_vnnlib(tmp_path / "p")
        with suppress(pc.PolycastError):
            pc.verify(model, tmp_path / "p", time_limit=0.05)
            answers += 1
    assert 0 < answers < count


def test_train_handles_mutated_libsvm(tmp_path, count=60):
    rng, path, statuses = np.random.default_rng(0), tmp_path / "d.libsvm", set()
    for _ in range(count):
        path.write_text(mutate_text(LIBSVM * 2, rng))
        statuses.add(try_command("train", path, "--kind", "linear", "--regress").status)
    assert statuses == {0, 1}


def test_fit_ignores_columns(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("remark,x,y\n" + "".join(f"checked,{x},{2 * x + 1}\n" for x in range(9)))
    assert "'remark'" in get_error_message("fit", path, "--order", 1)
    run_command("fit", path, "--order", 1, "--ignore", "Remark", "-o", tmp_path / "f.npz")
    assert pc.load(tmp_path / "f.npz")([10]) == pytest.approx([21])


def test_train_reports_similar_labels(tmp_path):
    path = tmp_path / "t.csv"
    path.write_text("vote,y\nyes,1.5\nno,0.5\nYes,2.5\nno,0\n")
    assert "'Yes' and 'yes' count as two" in run_command("train", path, "--kind", "linear").err


def test_eval_rejects_missing_value_in_single_column(tmp_path):
    pc.variables(["torque"])[0].save(tmp_path / "p.npz")
    assert "line 2" in get_error_message(
        "eval", tmp_path / "p.npz", "-", stdin=b'torque\n""\n1\n2\n'
    )
    blank = run_command("eval", tmp_path / "p.npz", "-", stdin=b'torque\n\n1\n \n2\n""\n')
    assert blank.out.split() == ["y0", "1.0", "2.0"]
