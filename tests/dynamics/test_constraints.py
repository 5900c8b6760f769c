"""The parser, against Python's own arithmetic, and the projection, against brute force."""

import itertools

import numpy as np
import pytest
from scipy.optimize import nnls

import polycast as pc
from polycast.dynamics import RolloutError, Status, rollout
from polycast.dynamics.factored import expand_relation
from polycast.tracing.expressions import parse_relations

NAMES = {"x": 0, "y": 1, "z": 2}


def parse_polynomials(text, variables):
    return [(expand_relation(r), r.operator == "=") for r in parse_relations(text, variables)]


def evaluate_terms(terms, point):
    def factor(form, shift):
        return sum(a * point[i] for i, a in form) - shift

    return sum(c * np.prod([factor(*f) for f in factors]) for factors, c in terms.items())


def project_points(points, constraints, **options):
    """One step of the identity: the nearest points, and their status."""
    points = np.asarray(points, float)
    identity = pc.stack(pc.variables(points.shape[-1]))
    result = rollout(identity, points, 1, equalities=constraints, **options)
    return result.states[..., 1, :], result.status[..., 1]


@pytest.mark.parametrize(
    ("text", "function", "is_equality"),
    [
        ("x^2 + y**2 = 1", lambda x, y, z: x * x + y * y - 1, True),
        ("-x^2 >= --2*-y", lambda x, y, z: -(x * x) + 2 * y, False),
        ("x - y - z <= 1/4/2", lambda x, y, z: 0.125 - x + y + z, False),
        (
            "(2*x - 3)^3*(y + z)/.5e1 == z^0",
            lambda x, y, z: (2 * x - 3) ** 3 * (y + z) / 5 - 1,
            True,
        ),
        ("((x-1)*(x+2) + 1)^2≥0", lambda x, y, z: ((x - 1) * (x + 2) + 1) ** 2, False),
    ],
)
def test_parse_matches_python_arithmetic(text, function, is_equality):
    ((terms, found),) = parse_polynomials(text, NAMES)
    assert found == is_equality
    for point in np.random.default_rng(0).normal(size=(5, 3)):
        assert evaluate_terms(terms, point) == pytest.approx(function(*point), rel=1e-12)


def test_parse_accepts_names_with_any_characters():
    ((terms, _),) = parse_polynomials(
        "x[0]*pitch rate - x >= θ", {"x": 0, "x[0]": 1, "pitch rate": 2, "θ": 3}
    )
    assert evaluate_terms(terms, [2, 3, 5, 7]) == 3 * 5 - 2 - 7


def test_rollout_prefers_own_names_to_defaults():
    step = pc.stack(pc.variables(["x1", "x2"]))
    assert rollout(step, [5, 5], 1, equalities="x1 = 0").states[1].tolist() == [0, 5]
    with pytest.raises(pc.InputError, match="'x0'"):
        rollout(step, [5, 5], 1, equalities="x0 = 0")


@pytest.mark.parametrize(
    "text",
    ["", "x", "x = ", "2x = 1", "x^-1 = 1", "x^0.5 = 1", "1/x = 1", "x/0 = 1", "(x = 1", "x != 1",
     "sin(x) = 0", "x = 1e999", "x^2^3 = 1", "x.real = 1", "x = 1; y = 2", "x = \x1b[2J"],
)  # fmt: skip
def test_parse_reports_column_of_invalid_text(text):
    with pytest.raises(pc.InputError, match=r"at character \d+") as caught:
        parse_polynomials(text, NAMES)
    assert str(caught.value).isprintable()


def test_parse_never_executes_text(tmp_path):
    with pytest.raises(pc.InputError):
        parse_polynomials(f"open({str(tmp_path / 'made')!r}, 'w') = 1", NAMES)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    ["(" * 5000 + "x" + ")" * 5000 + "=1", "x^33 = 1", "x+" * 60000 + "x=1", "(x^0)^999999999 = x",
     "((x*x+y*y+z*z+x+y+z+1)^8)^2 = 1"],
    ids=["depth", "degree", "length", "power", "terms"],
)  # fmt: skip
def test_parse_rejects_text_past_limits(text):
    with pytest.raises(pc.TooLargeError):
        parse_polynomials(text, NAMES)


def test_parse_handles_fuzzed_text():
    rng, parsed = np.random.default_rng(1), 0
    pieces = [*"xxyyz01239++--**/^()=<>. e", "1e308", "1e-320", "\0", "٣", "²"]
    for _ in range(3000):
        text = list("(x-1)^2+3*y/2<=z")
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(len(text) + 1)
            text[at : at + rng.integers(2)] = rng.choice(pieces, rng.integers(3))
        try:
            parsed += len(parse_polynomials("".join(text), NAMES)) > 0
        except pc.PolycastError as error:
            assert "character" in str(error)
    assert 300 < parsed < 2700


@pytest.mark.parametrize("size", [1e-9, 1e-3, 1, 1e3, 1e12])
def test_projection_reaches_sphere_from_any_distance(size):
    points = size * np.random.default_rng(0).normal(size=(20, 3))
    found, status = project_points(points, "x0^2 + x1^2 + x2^2 = 1")
    expected = points / np.linalg.norm(points, axis=1)[:, None]
    # Near the centre, one rounding of the sphere's own numbers turns the answer by 1e-16 / size.
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12 + 1e-15 / size)
    assert (status == Status.PROJECTED).all()


def test_projection_keeps_digits_under_scale_and_shift():
    assert project_points([3, 4], "1e-14*(x0^2 + x1^2 - 1) = 0")[0] == pytest.approx(
        [0.6, 0.8], abs=1e-14
    )
    found, _ = project_points([1e8 + 3, 4], "(x0 - 1e8)^2 + x1^2 = 1")
    assert found - [1e8, 0] == pytest.approx([0.6, 0.8], abs=1e-7)


ANGLES = np.linspace(0, 2 * np.pi, 200_001)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
SQUIRCLE = (COS, SIN) / (COS**4 + SIN**4) ** 0.25


@pytest.mark.parametrize(
    ("text", "curve"),
    [
        ("x0^2/9 + x1^2 = 1", (3 * COS, SIN)),
        ("x0^4 + x1^4 = 1", SQUIRCLE),
        ("(x0 - 2*x1)^4 + (x1 - 1)^4 = 1", [[1, 2], [0, 1]] @ (SQUIRCLE + np.array([[0], [1]]))),
        ("x1 = x0^3 - 3*x0", (3 * COS, 27 * COS**3 - 9 * COS)),
        (
            "x0*x1 = 1",
            (np.sign(SIN + 1e-9) * np.exp(3 * COS), np.sign(SIN + 1e-9) / np.exp(3 * COS)),
        ),
    ],
)
def test_projection_finds_global_minimum(text, curve):
    points = np.vstack(
        [[[1, 0], [0, 0], [3, 3]], 1.5 * np.random.default_rng(2).normal(size=(30, 2))]
    )
    weights = np.array([1.0, 2.0])
    found, _ = project_points(points, text, weights=weights)
    for point, nearest in zip(points, found, strict=True):
        least = (weights @ (np.array(curve) - point[:, None]) ** 2).min()
        assert weights @ (nearest - point) ** 2 == pytest.approx(least, abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_projection_meets_kkt_conditions_on_polyhedra(seed):
    rng = np.random.default_rng(seed)
    normals, offsets = rng.normal(size=(12, 4)), rng.random(12)
    normals[-1], offsets[-1] = 2 * normals[0], 2 * offsets[0]  # a repeated face
    root = rng.normal(size=(4, 4))
    metric = root @ root.T + 0.1 * np.eye(4)
    faces = pc.Polynomial(np.vstack([offsets, normals.T]), np.zeros(4))
    points = 3 * rng.normal(size=(25, 4))
    found, status = project_points(points, None, inequalities=faces, weights=metric)
    assert (status <= Status.PROJECTED).all()
    for point, nearest in zip(points, found, strict=True):
        slack = normals @ nearest + offsets
        assert slack.min() > -1e-13
        touching = np.vstack([normals[slack < 1e-10], np.zeros(4)])
        assert nnls(touching.T, metric @ (nearest - point))[1] < 1e-9


def test_projection_handles_redundant_equalities():
    entries = np.array(pc.variables(9), dtype=object).reshape(3, 3)
    pairs = itertools.product(range(3), repeat=2)
    constraints = [sum(entries[:, i] * entries[:, j]) - (i == j) for i, j in pairs]
    matrix = np.eye(3) + 0.2 * np.random.default_rng(0).normal(size=(3, 3))
    u, _, vt = np.linalg.svd(matrix)
    found, status = project_points(matrix.ravel(), constraints)
    np.testing.assert_allclose(found.reshape(3, 3), u @ vt, atol=1e-12)
    assert status == Status.PROJECTED


def test_projection_meets_bounds_exactly():
    points = 10 * np.random.default_rng(0).normal(size=(5000, 2))  # enough to use threads
    found, _ = project_points(points, ["-0.1 <= x0 <= 1.3"])
    assert found[:, 0].min() == -0.1 and found[:, 0].max() == 1.3
    np.testing.assert_allclose(found, points.clip([-0.1, -np.inf], [1.3, np.inf]), atol=1e-14)


def test_projection_falls_back_on_slsqp():
    # Between two discs the nearest point is a corner, where the Lagrangian is not convex.
    outside = ["(x0 - 0.9)^2 + x1^2 >= 1", "(x0 + 0.9)^2 + x1^2 >= 1", "x1 <= 0.2"]
    found, status = project_points([0, 0.1], outside)
    assert found == pytest.approx([0, -np.sqrt(0.19)], abs=1e-10)
    assert status == Status.SEARCHED


@pytest.mark.parametrize("constraints", ["x0^2 + x1^2 = -1", ["x0 >= 1", "x0 <= 0"], "1 = 2"])
def test_projection_reports_infeasible_constraints(constraints):
    with pytest.raises(RolloutError, match="At step 1, no state was found") as caught:
        project_points([3, 4], constraints)
    assert caught.value.reason == "infeasible"


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, np.nan], [[1, 2], [2, 1]], "heavy"])
def test_rollout_rejects_invalid_weights(weights):
    with pytest.raises(pc.InputError, match="weights"):
        project_points([3, 4], "x0 = 0", weights=weights)


@pytest.mark.parametrize("seed", range(6))
def test_projection_beats_grid_on_random_curves(seed):
    rng = np.random.default_rng(seed)
    coefficients = rng.normal(size=(10 if seed % 2 else 6, 2))
    coefficients[0] = 0.3  # the origin is feasible
    curves = pc.Polynomial(coefficients, [0, 0])
    grid = np.mgrid[-4:4:0.02, -4:4:0.02].reshape(2, -1).T
    feasible = grid[(curves(grid) >= 0).all(axis=1)]
    points = rng.normal(size=(15, 2))
    found, _ = project_points(points, None, inequalities=curves)
    assert curves(found).min() > -1e-12
    for point, nearest in zip(points, found, strict=True):
        assert (
            np.linalg.norm(nearest - point) <= np.linalg.norm(feasible - point, axis=1).min() + 1e-9
        )


@pytest.mark.parametrize(
    "texts", [["x0^2 - x1^2 = 1", "x0 = x1"], "(x0 - x1)^2 = -1", "x0^2 - 2*x0*x1 + x1^2 <= -1e-3"]
)
def test_projection_rejects_rounding_artifact(texts):
    with pytest.raises(RolloutError) as caught:
        project_points([1, 2], texts)
    assert caught.value.reason == "infeasible"


def test_projection_keeps_distance_far_from_origin():
    origin = np.array([7e6, 3e6, 7e6, 3e6])
    found, status = project_points(
        origin + np.array([0, 0, 0.606, 0.808]), "(x0-x2)^2 + (x1-x3)^2 = 1"
    )
    np.testing.assert_allclose(found - origin, [0.003, 0.004, 0.603, 0.804], rtol=0, atol=1e-8)
    assert status == Status.PROJECTED


def test_projection_finds_distant_solution():
    assert project_points([0, 0], ["x0 = 1e4", "x1 = x0^3"])[0] == pytest.approx([1e4, 1e12])
    assert project_points([1, 1], ["x0*x1 = 2e14", "x0 = 2*x1"])[0] == pytest.approx([2e7, 1e7])
