"""The CUDA back end against the CPU. See tests/conftest.py for where the kernels run."""

import os
import subprocess
import sys

import numpy as np
import pytest
from command import get_error_message, run_command
from networks import make_dense_model, make_random_layers, make_random_model
from taylor_oracle import compute_worst_error

import polycast as pc
from polycast.expansion.plan import Plan
from polycast.expansion.strategies import list_strategies
from polycast.graph.functions import RECORDS
from polycast.polynomial.terms import build_exponents
from polycast.tracing.tensor import apply_function

torch = pytest.importorskip("torch")
pytest.importorskip("numba_cuda")

from polycast.expansion.cuda import device, expand, interchange, kernels  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the simulator's floats


def assert_matches_cpu(model, centers, order, **options):
    actual = pc.taylor(model, centers, order, device="cuda", **options)
    for p, expected in zip(actual, pc.taylor(model, centers, order, **options), strict=True):
        assert compute_worst_error(p.coefficients, expected.coefficients, p.exponents) < 1e-12
        assert (p.kinks, p.input_names, p.held) == (
            expected.kinks,
            expected.input_names,
            expected.held,
        )


@pytest.mark.parametrize("seed", range(14))
def test_device_matches_cpu_on_random_graphs(seed):
    model, order = make_random_model(seed, steps=3, widths=(2, 3)), 1 + seed % 4
    centers, count = np.random.default_rng(seed).normal(size=(2, model.n_inputs)), model.n_inputs
    strategies = list_strategies(model.graph.nodes, count, order)
    for strategy in strategies[0], strategies[-1]:
        plan = Plan(model.graph, strategy, count, tuple(range(count)))
        program = expand.DeviceProgram(plan.schedule, gpu := device.get_device("cuda"))
        actual, _ = program.run(gpu.upload_array(centers))  # with no repair by the CPU
        for row, expected in zip(actual.cpu().numpy(), plan.expand(centers)[0], strict=True):
            assert compute_worst_error(row, expected, build_exponents(count, order)) < 1e-12


@pytest.mark.parametrize("name", RECORDS)
def test_device_matches_cpu_for_every_record(name):
    model = pc.load_model(lambda x: apply_function(x[:1] * x[1:] + 0.3, name), example=np.zeros(2))
    assert_matches_cpu(model, np.array([[0.1, 0.2]]), 3)


def test_device_expands_in_selected_inputs_of_wide_model():
    model, centers = (
        make_dense_model(make_random_layers([20, 2, 1])),
        np.linspace(-1, 1, 40).reshape(2, 20),
    )
    assert_matches_cpu(model, centers, 2, wrt=range(18, 0, -1))
    assert_matches_cpu(model, centers, 1, wrt=[3, 1])
    assert_matches_cpu(model, centers, 0)


def test_device_reports_kinks_and_singularities_as_cpu():
    centers = np.array([[1.0, 2.0], [0.0, 1.0], [1.0, 1.0], [2.0, 1e-9]])
    assert_matches_cpu(lambda x: abs(x[0]) + np.max(x) + np.sin(x[1]) / x[1], centers, 2)
    with pytest.raises(pc.SingularityError, match="centre 1: reciprocal"):
        pc.taylor(lambda x: 1 / x, centers, 2, device="cuda")


def test_device_batches_fit_free_memory(monkeypatch):
    model, centers = (
        make_dense_model(make_random_layers([2, 3, 1])),
        np.linspace(-1, 1, 14).reshape(7, 2),
    )
    gpu, batch_sizes, run_batch = device.get_device("cuda"), [], expand._expand_batch

    def record_batch(program, centers, result):
        batch_sizes.append(len(centers))
        return run_batch(program, centers, result)

    monkeypatch.setattr(expand, "_expand_batch", record_batch)
    monkeypatch.setattr(gpu, "get_free_bytes", lambda: 5000)
    assert_matches_cpu(model, centers, 2)
    assert len(batch_sizes) > 1 and sum(batch_sizes) == 7
    monkeypatch.setattr(gpu, "get_free_bytes", lambda: 100)
    with pytest.raises(pc.TooLargeError, match="One centre needs"):
        pc.taylor(model, centers, 2, device="cuda")


def test_taylor_returns_arrays_of_callers_library(monkeypatch):
    location = device.get_device("cuda").location
    monkeypatch.setattr("polycast.expansion.cuda.is_on_device", torch.is_tensor)
    model = make_dense_model(make_random_layers([2, 3, 1]))
    centers = torch.tensor([[0.5, 0.25], [1, 2]], device=location, requires_grad=True)
    result = pc.taylor(model, centers, 2, device="cuda")
    assert result.coefficients.device == result.centers.device == location
    np.testing.assert_allclose(result[1].coefficients, pc.taylor(model, [1, 2], 2).coefficients)
    single = pc.taylor(lambda x: x * x, centers[1].bfloat16(), 1, device="cuda")
    assert single.coefficients.tolist() == [[1, 4], [2, 0], [0, 4]]
    with pytest.raises(pc.InputError, match="nan"):
        interchange.import_centers(centers * np.nan, 2)
    with pytest.raises(pc.InputError, match=r"shape \(2, 2\)"):
        interchange.import_centers(centers, 3)


@pytest.mark.skipif(bool(device.config.ENABLE_CUDASIM), reason="needs arrays on a GPU")
@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_taylor_exchanges_arrays_through_dlpack(library):
    namespace = pytest.importorskip(library)
    if library == "jax.numpy":
        sys.modules["jax"].config.update("jax_enable_x64", True)
    model, centers = (
        make_dense_model(make_random_layers([2, 3, 1])),
        np.linspace(-1, 1, 6).reshape(3, 2),
    )
    result = pc.taylor(model, on_device := namespace.asarray(centers), 2, device="cuda")
    assert type(result.coefficients) is type(on_device)
    assert result.coefficients.__dlpack_device__() == on_device.__dlpack_device__()
    np.testing.assert_allclose(result[2].coefficients, pc.taylor(model, centers[2], 2).coefficients)


def test_kernels_compile_to_ptx():
    """The simulator checks no types, so compile for a real GPU, which needs no driver."""
    script = """
from numba import cuda, float64, int64
from polycast.expansion.cuda import kernels as k
for kernel in k.solve_system, k.multiply_series, k.expand_affine, k.add_sums, k.compile_seed("elu"):
    signature = float64[::1], int64[::1], float64[::1], int64, int64
    print("st.global" in cuda.compile_ptx(kernel.py_func, signature, cc=(9, 0))[0])
"""
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "0"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.split() == ["True"] * 5


def test_check_device_rejects_wrong_kernel(monkeypatch):
    def skip_sums(memory, indices, weights, count, size):
        pass

    monkeypatch.setattr(kernels, "add_sums", kernels.cuda.jit(skip_sums))
    with pytest.raises(pc.PolycastError, match="self-check"):
        expand.check_device.__wrapped__(device.get_device("cuda"))


def test_taylor_rejects_unavailable_device(monkeypatch, tmp_path):
    with pytest.raises(pc.InputError, match="'tpu'; expected"):
        pc.taylor(np.tanh, 0, 1, device="tpu")
    with pytest.raises(pc.InputError, match="checkpoint"):
        pc.taylor(np.tanh, 0, 1, device="cuda", checkpoint=tmp_path / "job")
    monkeypatch.setattr(device.config, "ENABLE_CUDASIM", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(pc.InputError, match="nvidia-smi"):
        pc.taylor(np.tanh, 0, 1, device="cuda:7")
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    with pytest.raises(pc.MissingExtraError, match=r"\[cuda\]"):
        pc.taylor(np.tanh, 0, 1, device="cuda")


def test_taylor_command_accepts_device(request):
    command = "taylor", request.config.rootpath / "examples/pendulum_controller.onnx", "--at", "0.1"
    options = "--order", 1, "--no-radii", "--device"
    assert run_command(*command, *options, "cuda").out == run_command(*command, *options, "cpu").out
    assert "expected" in get_error_message(*command, *options, "gpu")
