import base64
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from command import get_error_message, run_command
from compiled_c import build_staged_result
from numpy.testing import assert_allclose
from results import ODD_NAMES, make_random_piecewise, make_random_result

import polycast as pc
from polycast.report.sampled_statistics import SampledStatistics
from polycast.report.verdict import compute_verdict

pytestmark = pytest.mark.filterwarnings("error")
EXAMPLE = Path(__file__).parents[2] / "examples" / "pendulum_controller.onnx"


def get_verdict(result, model=None, box=None):
    return compute_verdict(pc.report.Comparison(result, model, box))


def test_compute_verdict_claims_only_what_is_known():
    q = make_random_piecewise()
    cut = q.truncate(2)
    assert get_verdict(cut, q).status == get_verdict(cut).status == "Proved"
    assert (get_verdict(cut, q).observed <= cut.error_bound).all()
    assert get_verdict(1 * cut, q).status == "Observed" and get_verdict(1 * cut, q).proved is None
    assert get_verdict(1 * cut).status == "Unchecked"
    wrong = get_verdict(cut, q + 5)
    assert wrong.status == "Mismatch" and wrong.proved is None


def test_comparison_chooses_an_accurate_box_for_a_taylor_polynomial():
    p = pc.taylor(EXAMPLE, at=[0.2, 0], order=3, wrt=[1])
    c = pc.report.Comparison(p, EXAMPLE)
    assert c.box.center == 0 and "chose one" in compute_verdict(c).details[0]
    assert 0 < c.errors.max() < 0.011 * np.ptp(c.truth)
    assert get_verdict(p, EXAMPLE, pc.Box(-9, 9)).observed > 100 * c.errors.max()


def test_comparison_maps_corners_to_baseline_and_at():
    b = pc.Multilinear([10, 5, 2, 1], ["a", "b"], at=[3, 6], baseline=[2, 5])
    verdict = get_verdict(b, lambda x: x[0] * x[1])
    assert verdict.observed == 0 and "all 4 corners" in verdict.claim


def test_comparison_accepts_a_black_box_for_a_multilinear():
    def model(points):
        return [float(max(row.tolist())) for row in points]

    assert get_verdict(pc.multilinear(model, n_inputs=3), model).observed == 0


def test_plots_draw_the_expected_values():
    def model(x):
        return np.exp(x[0]) + 2 * x[0] * x[1]

    p = pc.taylor(pc.load_model(model, example=np.zeros(2)), at=[0, 0], order=3)
    c = pc.report.Comparison(p, model, pc.Box([-1, -1], [1, 1]))
    truth, ours = pc.report.plot_slices(c).axes[0].lines
    x = truth.get_xdata()
    assert_allclose([truth.get_ydata(), ours.get_ydata()], [np.exp(x), 1 + x + x**2 / 2 + x**3 / 6])
    errors = pc.report.plot_error_by_order(c).axes[0].lines[0].get_ydata()
    assert_allclose(errors, np.e - np.array([-1, 0, 2.5, 8 / 3]))
    image = pc.report.plot_error_map(c).axes[0].images[0].get_array()
    assert_allclose(image[:, [0, -1]], np.tile([1 / np.e - 1 / 3, np.e - 8 / 3], (len(image), 1)))
    axes = pc.report.plot_terms(c).axes[0]
    assert axes.get_yticklabels()[0].get_text() == "x0·x1"
    assert_allclose([bar.get_width() for bar in axes.patches], [2, 1, 1, 1 / 2, 1 / 6])
    share = 4 / 9 / c.statistics.variance[0]
    assert_allclose(pc.report.plot_interactions(c).axes[0].patches[0].get_width(), share)
    widths = [bar.get_width() for bar in pc.report.plot_sensitivities(c).axes[0].patches]
    assert_allclose(widths, [1, share, 1 - share, 0], atol=1e-15)


def test_errors_by_order_projects_pieces_by_least_squares():
    q = pc.variables(1)[0] ** 2 + 0 * make_random_piecewise(box=pc.Box(-1, 1), pieces=1, outputs=1)
    assert_allclose(pc.report.Comparison(q, q).errors_by_order[:2, 0], 2 / 3)


@pytest.mark.parametrize(
    "result",
    [
        0 * make_random_result("polynomial"),
        make_random_piecewise(box=pc.Box(0, 1), pieces=3),
        make_random_piecewise(box=pc.Box(1, 1), pieces=1),
        pc.Multilinear(np.ones((4, 1)), list("abc"), complete=False),
    ],
    ids=["zero", "one input", "one point", "low orders"],
)
def test_write_report_handles_degenerate_results(tmp_path, result):
    result.output(0).report(tmp_path / "r.html", model=lambda x: 0 * x[0])
    assert (tmp_path / "r.html").read_text().count("<img") == 6


@pytest.fixture(scope="module")
def escaped_page(tmp_path_factory):
    q = make_random_piecewise(input_names=ODD_NAMES[1:], outputs=1, output_names=ODD_NAMES[2:3])
    q.truncate(2).report(path := tmp_path_factory.mktemp("report") / "r.html", model=q)
    return path


def test_write_report_embeds_images_and_escapes_names(escaped_page):
    page = escaped_page.read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="(.*?)"', page))
    pictures = [base64.b64decode(data) for data in re.findall(r'base64,(.*?)"', page)]
    assert len(pictures) == 6
    assert "=SUM(A1)" in "".join(ElementTree.fromstring(pictures[0]).itertext())


PROBE = """<iframe src="r.html" width="1100"></iframe><script>onload = () => {
  const page = frames[0].document, drawn = [...page.images].filter(i => i.naturalWidth > 0);
  document.title = [drawn.length, page.scripts.length, page.querySelector("#verdict b").innerText,
    page.documentElement.scrollWidth <= 1100].join(" ");
}</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_write_report_renders_in_chromium(escaped_page):
    (probe := escaped_page.with_name("probe.html")).write_text(PROBE)
    command = [
        "chromium", "--headless", "--no-sandbox", "--disable-gpu", "--allow-file-access-from-files",
        "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={escaped_page.parent / 'profile'}", "--dump-dom", probe.as_uri(),
    ]  # fmt: skip
    dom = subprocess.run(command, capture_output=True, text=True, timeout=90, check=True).stdout
    assert "<title>6 0 Proved. true</title>" in dom


def test_report_command_writes_the_page_and_rejects_mismatches(tmp_path):
    pc.taylor(EXAMPLE, at=[0, 0], order=3).save(saved := tmp_path / "p.npz")
    page = tmp_path / "report.html"
    box = "--lower", "-0.1", "--upper", "0.1"
    facts = run_command("report", saved, "--model", EXAMPLE, *box, "-o", page, "--json").json
    assert facts["status"] == "Observed" and facts["claim"] in page.read_text()
    make_random_piecewise().save(saved)
    assert "Give the model that" in get_error_message(
        "report", saved, "--model", EXAMPLE, "-o", page
    )
    assert "its own box" in get_error_message("report", saved, *box, "-o", page)


def test_write_report_names_the_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(pc.MissingExtraError, match=r"pip install .*\[plot\]"):
        make_random_piecewise().report(tmp_path / "r.html")


def test_comparison_matches_the_model_by_name():
    model = pc.load_model(lambda x: np.stack([x[0] * x[1] ** 2, x[2] - x[0]]), example=np.zeros(3))
    box = pc.Box([0, 1, 2], 3)
    swapped = pc.approximate(model, box, tol=1e-6, order=3).output([1, 0])
    assert get_verdict(swapped, model).status == "Proved"
    p = pc.taylor(model, at=[1, 2, 3], order=3, wrt=[2, 0, 1])
    b = pc.multilinear(model, at=[1, 2, 3], wrt=[2, 0, 1], outputs=[1, 0])
    assert get_verdict(p, model, box).observed.max() < 1e-12
    assert get_verdict(b, model).observed.max() < 1e-12
    other, x = pc.load_model(model, outputs=[1, 0]), box.sample(50)
    assert get_verdict(pc.fit(x, other(x), 3), other).observed.max() < 1e-9  # default names
    with pytest.raises(pc.InputError, match="hold any other inputs"):
        get_verdict(pc.multilinear(model, wrt=[0, 2]), model)


def test_comparison_uses_the_encoded_features_of_a_machine():
    columns = {"colour": ["red", "blue", "green"] * 4, "wet": ["n", "y"] * 6}
    machine = pc.PolynomialMachineRegressor("linear").fit(columns, np.arange(12.0) % 6)
    assert get_verdict(pc.multilinear(machine.to_model()), machine).observed.max() < 1e-12


def test_comparison_uses_the_data_box_of_a_fit(tmp_path):
    x = np.array([[1000, 0, 7], [3000, 0, 7], [1000, 1e-3, 7], [3000, 1e-3, 7]])
    pc.fit(x, x @ [1e-3, 1e3, 0], 1).save(tmp_path / "fit.npz")
    loaded = pc.load(tmp_path / "fit.npz")
    for statistics in (loaded.statistics(), pc.report.Comparison(loaded).statistics):
        assert_allclose(statistics.total[:, 0], [0.8, 0.2, 0])
    assert_allclose(loaded.integrate(), 5)


@pytest.mark.parametrize("stages", [("union", "blend"), ("rotation", "clip")], ids="+".join)
def test_write_report_handles_each_stage(tmp_path, stages):
    q = build_staged_result(*stages).output(0)
    assert q.report(tmp_path / "r.html", model=q).status == "Proved"
    page = (tmp_path / "r.html").read_text()
    assert page.count("<img") == 6 and "sampled mean" in page
    assert q.contains(pc.report.Comparison(q).points).all()


def test_sampled_statistics_match_the_closed_form():
    q = make_random_piecewise()
    expected, sampled = q.statistics(), SampledStatistics(q, q.box)
    assert_allclose(sampled.std, expected.std, rtol=0.05)
    assert_allclose(sampled.total, expected.total, atol=0.06)
    assert_allclose(sampled.first_order, expected.first_order, atol=0.06)


def test_comparison_rejects_names_that_disagree():
    a, b = pc.variables(["a", "b"])
    model = (a + 10 * b).to_model()
    assert get_verdict((b + 10 * a).rename(inputs=[" B", "A (m)"]), model).observed < 1e-12
    with pytest.raises(pc.InputError, match="do not match"):
        get_verdict((a + 10 * b).rename(inputs=["b", "c"]), model)
