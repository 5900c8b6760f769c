"""`approximate` with int32, max_bytes and monotone."""

import numpy as np
import pytest
from command import get_error_message, run_command
from compiled_c import CompiledExport, require_tool

import polycast as pc
from polycast.ir.lowering import lower_representation
from polycast.ir.thumb_cost import estimate_thumb_cost

ADC, ADC_PAIR = pc.Box(0, 4095), pc.Box([0, 0], 4095)
INT32 = {"precision": "int32", "input_scale": 1}


def compute_pressure(x):
    a, b = x[0] / 4095, x[1] / 4095
    return a * (1 + 0.2 * (b - 0.5)) + 0.15 * a**2 + 0.05 * np.exp(-3 * b)


def compute_saturation(x):
    """Flat at both ends, where an unconstrained fit overshoots."""
    return np.tanh((x - 1500) / 200)


def estimate_cost(q):
    return estimate_thumb_cost(lower_representation(q.representation, q.proof.precision))


@require_tool("gcc")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"order": 0, "tol": 0.02},
        {"order": 2},
        {"blend": True},
        {"tol": 1e-7},
        {"output_scale": 1e-3},
    ],
    ids=str,
)
def test_int32_bound_holds_for_every_12_bit_input(tmp_path, options):
    options = {"tol": 1e-3} | options
    q = pc.approximate(compute_saturation, ADC, **INT32, **options)
    code, counts = CompiledExport(tmp_path, q, "int32"), np.arange(4096)[:, None]
    statuses, y = code(counts)
    assert not statuses.any() and (y == pc.export.evaluate_int32(q, counts)).all()
    error = np.abs(y * q.output_scale - compute_saturation(counts)).max()
    assert options["tol"] / 20 < error <= pc.export.c_error_bound(q)[0] <= options["tol"]


@require_tool("gcc")
@pytest.mark.parametrize("options", [{"max_bytes": 2048}, {"monotone": 0}], ids=str)
def test_int32_bound_holds_for_every_pair_of_12_bit_inputs(tmp_path, options):
    q = pc.approximate(compute_pressure, ADC_PAIR, tol=1.2e-3, **INT32, **options)
    code, bound = CompiledExport(tmp_path, q, "int32", ["-O1"]), pc.export.c_error_bound(q)[0]
    counts = np.indices((256, 4096), np.int32).reshape(2, -1).T[:, ::-1].copy()
    for first in range(0, 4096, 256):
        y = code(counts)[1].reshape(256, 4096)
        expected = compute_pressure([np.arange(4096), np.arange(first, first + 256)[:, None]])
        assert np.abs(y * q.output_scale - expected).max() <= bound <= 1.2e-3
        assert "monotone" not in options or (np.diff(y) >= 0).all()
        counts[:, 1] += 256


def test_int32_chooses_power_of_two_scales_and_survives_saving(tmp_path):
    def model(x):
        return np.stack([np.sin(x[0]) * x[2], 1000 + x[0] * x[1]])

    box, tolerance = pc.Box([-1, 5, 0.1], [1, 5, 0.3]), np.array([1e-3, 0.1])
    q = pc.approximate(model, box, tol=tolerance, precision="int32")
    assert (np.frexp(np.r_[q.input_scale, q.output_scale])[0] == 0.5).all()
    counts = np.floor(box.sample(500) / q.input_scale)
    values = pc.export.evaluate_int32(q, counts, clamp=True) * q.output_scale
    assert (np.abs(values - model((counts * q.input_scale).T).T) <= tolerance).all()
    q.save(tmp_path / "q.npz")
    assert pc.load(tmp_path / "q.npz").export("c") == q.export("c")


def test_int32_uses_the_ordinary_search_for_many_inputs_and_for_unions():
    def model(x):
        return np.exp(x.sum() / 8)

    for region in (pc.Box([0] * 6, 1), [pc.Box([0, 0], 1), pc.Box([3, 3], 4)]):
        q = pc.approximate(model, region, tol=2e-3, precision="int32")
        counts = np.floor(q.representation.region.sample(200) / q.input_scale)
        values = pc.export.evaluate_int32(q, counts) * q.output_scale
        expected = np.exp((counts * q.input_scale).sum(axis=1, keepdims=True) / 8)
        assert np.abs(values - expected).max() <= pc.export.c_error_bound(q)[0] <= 2e-3


def test_max_bytes_trades_flash_for_instructions():
    small, large = (
        estimate_cost(pc.approximate(compute_saturation, ADC, tol=1e-3, max_bytes=size, **INT32))
        for size in (400, 9000)
    )
    assert small.flash_bytes <= 400 < large.flash_bytes <= 9000
    assert large.instruction_count < small.instruction_count


@pytest.mark.parametrize("precision", ["int32", "float"])
def test_max_bytes_that_cannot_be_met_reports_the_smallest_form(precision):
    arguments = {"tol": 1e-3, "precision": precision}
    with pytest.raises(pc.BudgetError, match="max_bytes=40 cannot be met") as caught:
        pc.approximate(compute_saturation, ADC, max_bytes=40, **arguments)
    size = estimate_cost(caught.value.result).flash_bytes
    assert f"about {size:,} bytes" in str(caught.value)
    q = pc.approximate(compute_saturation, ADC, max_bytes=size, **arguments)
    assert estimate_cost(q).flash_bytes <= size


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("input_scale", [1, 2**-10])
def test_monotone_int32_never_reverses(sign, input_scale):
    options = {"tol": 0.01, "precision": "int32", "input_scale": input_scale}
    q = pc.approximate(lambda x: sign * compute_saturation(x), ADC, monotone=0, **options)
    counts = np.linspace(0, 4095 / input_scale, 4095 * 16 + 1).round()[:, None]
    assert (sign * np.diff(pc.export.evaluate_int32(q, counts), axis=0) >= 0).all()
    assert q.proof.monotone == ((0, 0, sign),) and "never" in q.export("c")
    with pytest.raises(pc.InputError, match="not be proved monotone"):
        q.export("c", output_scale=q.output_scale * 2)


def test_monotone_spline_never_reverses_across_seams():
    model = pc.load_model(
        lambda x: np.maximum(x[0], 0) * np.cos(x[1]), example=np.zeros(2), names=["load", "angle"]
    )
    box = pc.Box([-1, -1], [0.9, 1])
    q = pc.approximate(model, box, tol=0.02, monotone={"load": "increasing"})
    loads = np.unique(
        np.r_[np.linspace(-1, 0.9, 500), np.nextafter(q.uppers[:, 0], -1), q.uppers[:, 0]]
    )
    points = np.stack(np.meshgrid(loads, np.linspace(-1, 1, 41)), axis=-1).reshape(-1, 2)
    assert q.n_pieces > 1 and np.abs(q(points) - model(points)).max() <= q.error_bound[0] <= 0.02
    assert (np.diff(q(points).reshape(41, -1)) >= -1e-15).all()


def test_monotone_keeps_one_polynomial_in_many_inputs():
    q = pc.approximate(lambda x: np.exp(x.sum() / 8), pc.Box([0] * 6, 1), tol=1e-3, monotone=[1, 4])
    assert q.n_pieces == 1 and q.proof.monotone == ((1, 0, 1), (4, 0, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int32", "output_scale": 0.1}, "rounding to a count alone errs by 0.05"),
        ({"precision": "int32", "tol": 1e-11}, "rounding"),
        ({"precision": "int32", "input_scale": 1e-12}, "overflow int32"),
        ({"precision": "int32", "output_scale": 1e-12}, "larger output_scale"),
        ({"precision": "float", "input_scale": 1}, "need precision="),
        ({"max_bytes": 500}, "needs precision"),
        ({"precision": "int32", "max_bytes": 0}, "max_bytes"),
        ({"monotone": 0, "tol": None, "order": 2}, "need tol"),
        ({"monotone": 0}, r"best possible tol is about 0\.429"),
        ({"monotone": "speed"}, "speed"),
        ({"monotone": {0: "up"}}, "increasing"),
    ],
    ids=str,
)
def test_approximate_rejects_invalid_firmware_options(options, message):
    with pytest.raises(pc.InputError, match=message):
        pc.approximate(np.sin, pc.Box(0, 3), **{"tol": 1e-3} | options)


def test_approximate_command_passes_the_firmware_options(tmp_path):
    (x,) = pc.variables(["bridge"])
    (x + 1e-4 * x**2).export("onnx", model := tmp_path / "model.onnx")
    arguments = (
        "approximate",
        model,
        "--lower",
        0,
        "--upper",
        4095,
        "--tol",
        2,
        "--precision",
        "int32",
    )
    scales = "--input-scale", 1, "--output-scale", 0.5
    run_command(
        *arguments, *scales, "--monotone", "bridge", "--max-bytes", 300, "-o", tmp_path / "q.npz"
    )
    q = pc.load(tmp_path / "q.npz")
    assert (q.input_scale, q.output_scale, q.proof.monotone) == (1, 0.5, ((0, 0, 1),))
    assert "max_bytes=20 cannot be met" in get_error_message(*arguments, "--max-bytes", 20)


def test_export_limits_monotone_claim_to_int32_code():
    q = pc.approximate(np.exp, pc.Box([0], [3.3]), tol=1e-3, precision="int32", monotone=0)
    for text in q.export("c", precision="double"), q.export("python"):
        assert "Proved for the int32 code only: output 0 never decreases" in text
        assert "Monotonicity is proved for the exact polynomial" not in text
