"""What the tutorials' jobs need beyond their pages."""

from pathlib import Path

import casadi
import numpy as np
import pandas as pd
import pytest
from command import get_error_message, run_command
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import polycast as pc

CONTROLLER = Path(__file__).parents[2] / "examples" / "pendulum_controller.onnx"


def test_approximate_tolerance_covers_float_rounding():
    def shifted(x):  # a float near 600 is rounded by up to 3e-5
        return 600 + np.sin(x)

    box = pc.Box(-2, 2)
    plain = pc.approximate(shifted, box, 2, tol=1e-4)
    assert plain.error_bound <= 1e-4 < pc.export.c_error_bound(plain, "float")
    q = pc.approximate(shifted, box, 2, tol=1e-4, precision="float")
    assert pc.export.c_error_bound(q, "float") <= 1e-4
    with pytest.raises(pc.InputError, match="no room for the rounding"):
        pc.approximate(shifted, box, tol=1e-5, precision="float")
    with pytest.raises(pc.InputError, match="needs tol"):
        pc.approximate(shifted, box, 2, precision="float")


def test_export_infers_format_from_suffix(tmp_path):
    p = pc.variables(1)[0]
    p.save(tmp_path / "p.npz")
    for suffix, format in {"C": "c", "py": "python", "tex": "latex"}.items():
        run_command("export", tmp_path / "p.npz", "-o", tmp_path / f"p.{suffix}")
        assert (tmp_path / f"p.{suffix}").read_text() == p.export(format)
    assert "--to" in get_error_message("export", tmp_path / "p.npz", "-o", tmp_path / "p.txt")


def test_constraints_accept_control_names():
    level, flow = pc.variables(["level", "flow"])
    problem = pc.dynamics.control_problem(
        level + flow, 4, inequalities=["flow <= 3", "flow <= 2 * level", "level <= 11"]
    )
    problem.add_cost(casadi.sumsqr(problem.states - 20))
    np.testing.assert_allclose(problem.solve([1]).states.ravel(), [1, 3, 6, 9, 11], atol=1e-6)


def test_multilinear_wrt_selects_features():
    def function(X):
        return X[:, 7] * X[:, 31] * X[:, 2] + X[:, 31]

    b = pc.multilinear(function, at=np.full(40, 5.0), baseline=2, wrt=["x31", 7])
    assert b.complete and b.input_names == ("x31", "x7")
    assert b([[0, 0], [1, 0], [0, 1], [1, 1]]).ravel().tolist() == [10, 25, 22, 55]
    one = run_command(
        "interactions", CONTROLLER, "--wrt", "rate", "--baseline", "0.5,0", "--json"
    ).json
    assert one["inputs"] == ["rate"]
    assert one["constant"] == pytest.approx(pc.load_model(CONTROLLER)([0.5, 0]))


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestClassifier(3, random_state=0),
        GradientBoostingClassifier(n_estimators=2),
        pc.PolynomialMachineRegressor(n_iter=9),
        make_pipeline(StandardScaler(), LogisticRegression()),
        make_pipeline(OneHotEncoder(), LogisticRegression()),
    ],
)
def test_multilinear_requires_corners_for_non_binary_features(estimator):
    X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(40, 2)), columns=["a", "b"])
    assert pc.multilinear(estimator.fit(X, X.a)).drivers(1)[0].names == ("a",)
    estimator.fit(30.0 + 40 * X, X.a)
    with pytest.raises(pc.InputError, match="not trained on zeros and ones"):
        pc.multilinear(estimator)
    assert pc.multilinear(estimator, at=70, baseline=30).drivers(1)[0].names == ("a",)


def test_multilinear_distinguishes_class_label_from_index():
    def explain_class(labels, output):
        classifier = LogisticRegression().fit(np.eye(3), labels)
        return pc.multilinear(classifier, at=1, baseline=0, outputs=output)

    with pytest.raises(pc.InputError, match="as text"):
        explain_class([1, 2, 3], 1)
    assert explain_class([1, 2, 3], "1").output_names == ("1",)
    assert explain_class([5, 7, 9], 7).output_names == ("7",)


def test_approximate_reports_jump_as_cause():
    def switched(x):
        return np.where(x[0] >= 0.5, x[1], -x[1])

    with pytest.raises(pc.InputError, match="on a jump"):
        pc.approximate(switched, pc.Box([0.5, 0], [0.5, 1]), tol=1e-3)
    with pytest.raises(pc.BudgetError):  # the centre is on the jump, and the search is tried
        pc.approximate(switched, pc.Box([0, 0], [1, 1]), tol=1e-3, max_pieces=2, time_limit=0.1)
