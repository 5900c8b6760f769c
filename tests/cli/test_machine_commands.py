"""polycast interactions, train and predict."""

import csv
import io
from itertools import product
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
import pytest
from command import get_error_message, run_command

import polycast as pc

CONTROLLER = Path(__file__).parents[2] / "examples/pendulum_controller.onnx"


def write_table(path, rows, delimiter=","):
    path.write_text("".join(delimiter.join(map(str, row)) + "\n" for row in rows))
    return path


def test_interactions_analyzes_model_file(tmp_path):
    saved = tmp_path / "b.npz"
    summary = run_command("interactions", CONTROLLER, "--at", "0.5,-1", "-o", saved, "--json").json
    f = pc.load_model(CONTROLLER)([[0, 0], [0.5, 0], [0, -1], [0.5, -1]])[:, 0]
    assert pc.load(saved)[0, 1][0] == pytest.approx(f @ [1, -1, -1, 1])
    assert np.sum(summary["shapley"]) == pytest.approx(f[3] - f[0])
    assert "Shapley values\n" in run_command("interactions", saved).out
    assert (
        run_command("interactions", CONTROLLER, "--max-order", 1, "--json").json["shapley"] is None
    )
    assert run_command("interactions", CONTROLLER, "--max-order", 0, "--json").json["largest"] == []


def test_interactions_analyzes_truth_table(tmp_path):
    rows = [("y", "a", "b", "c")] + [
        (2 * (a ^ c), a, b, c) for a, b, c in product((0, 1), repeat=3)
    ]
    table = write_table(tmp_path / "t.csv", rows, ";")
    assert "100.0% (-4)  a * c" in run_command("interactions", table, "--target", "Y").out
    assert "7 of the 8" in get_error_message(
        "interactions", write_table(table, rows[:-1]), "--target", "y"
    )
    assert "0 or 1" in get_error_message(
        "interactions", write_table(table, [*rows, (0, 2, 0, 0)]), "--target", "y"
    )
    listed = write_table(table, [("v",), (0,), (1,), (1,), (5,)])
    assert run_command("interactions", listed, "--json").json["largest"][0]["value"] == [3]


def test_train_and_predict_read_house_votes(shared, tmp_path):
    votes, saved = shared / "data/house_votes_84.csv", tmp_path / "votes.npz"
    summary = run_command("train", votes, "--cv", 3, "--iterations", 60, "-o", saved, "--json").json
    assert summary["classes"] == ["democrat", "republican"] and summary["held_out_score"] > 0.93
    rows = list(csv.reader(votes.read_text().splitlines()))
    predicted = list(csv.DictReader(io.StringIO(run_command("predict", saved, votes).out)))
    hits = [actual["party"] == row[-1] for actual, row in zip(predicted, rows[1:], strict=True)]
    assert np.mean(hits) == pytest.approx(summary["training_score"])
    reordered = write_table(tmp_path / "r.csv", [row[-2::-1] for row in rows], "\t")
    assert run_command("predict", saved, reordered).out == run_command("predict", saved, votes).out
    actual = run_command("interactions", saved, "--at", "y", "--baseline", "n", "--json").json
    assert actual["drivers"][0]["names"] == ["physician-fee-freeze"]
    odd = write_table(reordered, [rows[0], ["maybe", *rows[1][1:]]])
    assert "--allow-unknown" in get_error_message("predict", saved, odd)
    run_command("predict", saved, odd, "--allow-unknown")


def test_train_reads_table_without_header(tmp_path):
    X = np.random.default_rng(0).standard_normal((40, 2))
    table, saved = write_table(tmp_path / "t.csv", np.c_[X.prod(axis=1), X]), tmp_path / "m.npz"
    assert (
        "regressor"
        in run_command("train", table, "--target", 0, "--kind", "polynomial", "-o", saved).out
    )
    for source in (table, write_table(tmp_path / "x.csv", X)):
        actual = run_command("predict", saved, source, "--json").json["predictions"]
        np.testing.assert_allclose(actual, X.prod(axis=1), atol=1e-5)


def test_predict_keeps_libsvm_indices_across_files(tmp_path):
    rows = [(2 * (a == b) - 1, f"{a}:1", f"{2 + b}:1") for a, b in product((0, 1), repeat=2)] * 20
    data, saved = write_table(tmp_path / "d.libsvm", rows, " "), tmp_path / "m.npz"
    assert run_command("train", data, "-o", saved, "--json").json["classes"] == [-1, 1]
    test = write_table(
        tmp_path / "t.svm", [(0, "1:1", "2:1")], " "
    )  # no index 0, and none as high as 3
    assert run_command("predict", saved, test, "--json").json["predictions"] == [-1]
    assert "--allow-unknown" in get_error_message(
        "predict", saved, write_table(test, [(0, "9:1")], " ")
    )
    assert "--format libsvm" in get_error_message(
        "train", write_table(tmp_path / "plain", rows, " ")
    )
    assert "not a libsvm file" in get_error_message("train", write_table(data, [(1, "a:b")], " "))
    assert "finite" in get_error_message("train", write_table(data, [(1, "1:nan")], " "))
    run_command(
        "train", write_table(data, [(1, "2000000000:1"), (5, "1:1")] * 20, " "), "-o", saved
    )
    assert saved.stat().st_size < 100_000
    assert run_command("predict", saved, data, "--json").json["predictions"][:2] == pytest.approx(
        [1, 5], abs=0.1
    )


def test_train_rejects_invalid_tables(tmp_path):
    table = write_table(tmp_path / "t.csv", [("a", "y"), (1, 2), ("1..2", 3), (4, 5)])
    assert "line 3" in get_error_message("train", table)
    write_table(table, [("a", "y"), (1, 2), (2, 3), (4, 5)])
    assert "Choose one of" in get_error_message("train", table, "--kind", "tree")
    assert "no column beside the target" in get_error_message("train", table, "--ignore", "a")
    assert "--cv" in get_error_message("train", table, "--cv", 1)
    pc.multilinear([0, 1]).save(tmp_path / "b.npz")
    assert "not a machine" in get_error_message("predict", tmp_path / "b.npz", table)


@pytest.mark.parametrize(
    "levels", [("1", "2", "3+"), ("1.1", "1.10", "01.1"), (2**60, 2**60 + 1, 2**60 + 2)]
)
def test_train_keeps_numeric_like_labels_distinct(tmp_path, levels):
    rows = [("group", "y"), *zip(levels * 10, (2, 7, 3) * 10, strict=True)]
    table, saved = write_table(tmp_path / "t.csv", rows), tmp_path / "m.npz"
    run_command("train", table, "--categorical", "group", "--kind", "linear", "-o", saved)
    predicted = run_command("predict", saved, table, "--json").json["predictions"]
    assert predicted[:3] == pytest.approx([2, 7, 3], abs=1e-3)
    at = write_table(tmp_path / "at.csv", [("group",), (levels[1],)])
    summary = run_command("interactions", saved, "--at", at, "--baseline", levels[0], "--json").json
    assert np.sum(summary["shapley"]) == pytest.approx(5, abs=1e-3)


@pytest.mark.parametrize("levels", [("False", "True"), (-1, 1), ("FALSE", "TRUE")])
def test_interactions_reads_two_level_columns(tmp_path, levels):
    rows = [(levels[a], levels[b], 3 * a * b + b) for a, b in product((0, 1), repeat=2)]
    table = write_table(tmp_path / "t.csv", [("a", "b", "y"), *rows])
    assert run_command("interactions", table, "--json").json["shapley"] == [[1.5], [2.5]]


def test_interactions_explains_rows_of_booster_file(tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {"net pay": rng.normal(size=90), "town": pd.Categorical(rng.choice(["a", "b", None], 90))}
    )
    X.iloc[::7, 0] = np.nan
    y = (X.town == "b") ^ (X["net pay"] > 0)
    model = lightgbm.LGBMClassifier(
        n_estimators=5, verbose=-1, min_child_samples=3, min_data_per_group=3
    ).fit(X, y)
    model.booster_.save_model(tmp_path / "m.txt")
    X.assign(y=y).to_csv(rows := tmp_path / "rows.csv", index=False)
    page, values = tmp_path / "page.html", tmp_path / "values.csv"
    text = run_command(
        "interactions",
        tmp_path / "m.txt",
        "--at",
        rows,
        "--baseline",
        rows,
        "-o",
        values,
        "--report",
        page,
    ).out
    assert "margin against 90 baseline" in text and "* town" in text
    np.testing.assert_allclose(
        pd.read_csv(values).sum(axis=1), model.predict(X, raw_score=True), atol=1e-12
    )
    assert "× town" in page.read_text(encoding="utf-8")


def test_interactions_labels_sampled_result(tmp_path):
    saved = tmp_path / "b.npz"
    text = run_command("interactions", CONTROLLER, "--at", "0.5,1", "--budget", 20, "-o", saved).out
    assert "fitted to samples" in text and "exact" not in text and "= 0.5" in text
    assert "Sampled" in run_command("show", saved).out


def test_fit_takes_last_column_that_is_not_ignored(tmp_path):
    rows = [("a", "y", "id"), *((a, a * a, 100 + (7 * a) % 12) for a in range(12))]
    summary = run_command(
        "fit", write_table(tmp_path / "t.csv", rows), "--ignore", "id", "--order", "auto", "--json"
    ).json
    assert (summary["input_names"], summary["output_names"], summary["order"]) == (["a"], ["y"], 2)
    np.save(tmp_path / "t.npy", np.array(rows[1:])[:, :2])
    assert (
        run_command("fit", tmp_path / "t.npy", "--order", 2, "--json").json["observed"]["training"][
            "worst"
        ][0]
        < 1e-9
    )


def test_train_takes_missing_cells_but_no_missing_target(tmp_path):
    rows = [("a", "y"), *[(1, 2), ("NA", 9), (3, 4), ("", 9), (2, 3)] * 9]
    table, saved = write_table(tmp_path / "t.csv", rows), tmp_path / "m.npz"
    run_command("train", table, "-o", saved)
    summary = run_command("predict", saved, table, "--interval", 0.9, "--json").json
    assert summary["predictions"][:3] == pytest.approx([2, 9, 4], abs=0.05)
    assert summary["intervals"][1][0] < summary["predictions"][1] < summary["intervals"][1][1]
    assert "missing" in get_error_message(
        "train", write_table(table, [("a", "y"), (1, "u"), (2, "NA"), (3, "v")])
    )
    write_table(table, [("a", "y"), *[(1, "1.1"), (2, "1.10")] * 5])
    assert run_command("train", table, "--classify", "--json").json["classes"] == ["1.1", "1.10"]
