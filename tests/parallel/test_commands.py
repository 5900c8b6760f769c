import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from command import get_error_message, run_command

from polycast.parallel import launch

MODEL = Path(__file__).resolve().parents[2] / "examples" / "pendulum_controller.onnx"
BOX = "--lower", "-1,-2", "--upper", "1,2"
LONG = "approximate", MODEL, "--lower", "-3", "--upper", "3", "--order", "3", "--tol", "1e-3"


@pytest.fixture
def commands(tmp_path):
    (centers := tmp_path / "centres.csv").write_text("angle,rate\n0,0\n0.5,1\n1,-1\n")
    run_command(
        "taylor", MODEL, "--at", "0", "--order", "3", "--no-radii", "-o", tmp_path / "p.npz"
    )
    return [
        ("taylor", MODEL, "--at", centers, "--order", "3", "--no-radii"),
        ("approximate", MODEL, *BOX, "--tol", "0.01"),
        ("certify", MODEL, tmp_path / "p.npz", *BOX),
        ("bounds", MODEL, *BOX),
        ("interactions", MODEL),
    ]


def test_commands_accept_scheduler_and_checkpoint(commands, dask, tmp_path):
    for command in commands:
        path = tmp_path / command[0]
        before = dask.cluster.scheduler.n_tasks
        actual = run_command(
            *command, "--json", "--scheduler", dask.scheduler.address, "--checkpoint", path
        )
        assert actual.json == run_command(*command, "--json").json
        assert dask.cluster.scheduler.n_tasks > before and path.exists()


def start_command(checkpoint):
    """A long command in a process group of its own, once it has saved some work."""
    words = [sys.executable, "-m", "polycast", *LONG, "--workers", "2", "--checkpoint", checkpoint]
    process = subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    while not (checkpoint.exists() and checkpoint.stat().st_size > 30_000):
        assert process.poll() is None, process.communicate()
        time.sleep(0.005)
    return process


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_killed_command_stops_workers_and_resumes(tmp_path):
    expected, process = run_command(*LONG, "--json").json, start_command(path := tmp_path / "work")
    process.kill()
    process.communicate(timeout=30)  # the workers hold these pipes for as long as they live
    assert process.returncode == -signal.SIGKILL
    assert run_command(*LONG, "--json", "--checkpoint", path).json == expected


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigint_stops_workers_without_traceback(tmp_path):
    process = start_command(tmp_path / "work")
    os.killpg(process.pid, signal.SIGINT)
    _, message = process.communicate(timeout=30)
    assert process.returncode == 130
    assert message.strip().endswith("Interrupted.") and "Traceback" not in message


def test_connect_dask_client_reports_unreachable_scheduler(monkeypatch):
    pytest.importorskip("distributed", reason="Dask is not installed")
    monkeypatch.setattr(launch, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
    assert f"Cannot reach a Dask scheduler at {address}" in get_error_message(
        *LONG, "--scheduler", address
    )


def test_start_executor_rejects_invalid_options(tmp_path, monkeypatch):
    path = tmp_path / "result.npz"
    monkeypatch.setitem(sys.modules, "distributed", None)
    for options, message in [
        (["--workers", "0"], "1 or more"),
        (["--workers", "1000000"], "limit"),
        (["--workers", "2", "--scheduler", "unused"], "not both"),
        (["--scheduler", " "], "empty"),
        (["--scheduler", "unused"], "[dask]"),
        (["--checkpoint", path, "-o", path], "also an output"),
        (["--checkpoint", MODEL], "not a polycast checkpoint"),
    ]:
        assert message in get_error_message(*LONG, *options)


def test_only_the_cpu_is_a_device(commands, tmp_path):
    evaluation = "eval", tmp_path / "p.npz", tmp_path / "centres.csv"
    for command in commands[-1], evaluation:
        assert run_command(*command, "--device", "cpu").out == run_command(*command).out
        assert "no GPU backend" in get_error_message(*command, "--device", "cuda")
