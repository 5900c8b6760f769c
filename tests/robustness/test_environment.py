"""A full disk, a kill, threads, and sizes past the limits."""

import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from networks import make_dense_model, make_random_layers

import polycast as pc

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")


def run_python(code, directory):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)


@on_linux
def test_atomic_write_survives_full_disk_and_kill(tmp_path):
    old = pc.variables(1)[0]
    old.save(tmp_path / "p.npz")
    (tmp_path / "p.c").write_text("old")
    done = run_python(
        """
        import os, resource, signal, numpy as np, polycast as pc

        p = pc.Polynomial(np.ones((3, 5000)), [0, 0])
        p.export("c")
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        for write in (lambda: p.save("p.npz"), lambda: p.export("c", "p.c")):
            try:
                write()
            except pc.InputError as error:
                print(sorted(os.listdir()), "has free space" in str(error), flush=True)
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        p.save("p.npz")
        """,
        tmp_path,
    )
    assert done.stdout.splitlines() == ["['p.c', 'p.npz'] True"] * 2, done.stderr
    assert done.returncode == -9
    assert pc.load(tmp_path / "p.npz")([3]) == 3 and (tmp_path / "p.c").read_text() == "old"


def test_concurrent_calls_match_serial_results(tmp_path):
    box = pc.Box([-1, -1], [1, 1])
    X = box.sample(3000)

    def create_jobs():
        """Each call of this shares one new model, so the threads race to build its plans."""
        net = make_dense_model(make_random_layers([2, 8, 2]))
        p = pc.taylor(net, [0, 0], 3)

        def saved():
            p.save(tmp_path / "p.npz")
            return pc.load(tmp_path / "p.npz")(X)

        return [
            lambda: net(X),
            lambda: pc.taylor(net, X[:200], 4).coefficients,
            lambda: pc.taylor(net, X[0], 4).coefficients,
            lambda: (p * p).jacobian(X),
            lambda: pc.approximate(net, box, tol=1e-2, time_limit=None)(X),
            lambda: pc.bounds(net, box, time_limit=None).upper,
            lambda: pc.multilinear(net).shapley(),
            lambda: pc.dynamics.rollout(p, X[:5] / 9, 9, inequalities="x0 <= 0").states,
            lambda: pc.fit(X, net(X), 3).coefficients.round(9),
            lambda: pc.load_model(lambda x: np.sin(net(x)), example=X[0])(X),
            saved,
        ]

    expected = [job() for job in create_jobs()]
    with ThreadPoolExecutor(4) as pool:
        futures = [[pool.submit(job) for _ in range(4)] for job in create_jobs()]
    for values, repeats in zip(expected, futures, strict=True):
        for future in repeats:
            np.testing.assert_array_equal(future.result(), values)


@on_linux
def test_size_limits_apply_before_allocation(tmp_path):
    done = run_python(
        """
        import io, resource, zipfile, numpy as np, polycast as pc
        from polycast import dynamics

        def wide(n):
            return pc.load_model(lambda x: np.tanh(x.sum()), example=np.zeros(n))

        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": "<f8", "fortran_order": False, "shape": (2**40,)}
        )
        with zipfile.ZipFile("declared.npz", "w") as archive:
            archive.writestr("header.npy", header.getvalue())
        with open("long.vnnlib", "wb") as stream:
            stream.truncate(2**33)
        x = pc.variables(40)
        p, square, box = sum(x), pc.stack(x[:1]).fix(dict.fromkeys(range(1, 40), 0)), pc.Box(0, 1)
        small, large, cube = wide(40), wide(5000), pc.Box(np.zeros(40), 1)
        calls = [
            "pc.taylor(small, np.zeros(40), 30)",
            "pc.taylor(small, np.zeros((10**4, 40)), 4)",
            "pc.load_model(np.tanh, example=np.broadcast_to(0.0, 10**9))",
            "pc.load_model(lambda x: np.outer(x, x), example=np.zeros(10**5))",
            "pc.approximate(small, cube, 9)",
            "pc.bounds(large, pc.Box(np.zeros(5000), 1))",
            "pc.fit(np.eye(40), np.ones(40), 9)",
            "pc.multilinear(small)",
            "pc.multilinear(np.sum, n_inputs=10**9)",
            "pc.variables(10**6)",
            "p**40",
            "square**10**6",
            "pc.Polynomial.from_terms([[10**9] * 40], [1])",
            "cube.sample(10**9)",
            "dynamics.rollout(square, [0], 10**12)",
            "dynamics.reach(square, box, 10**12)",
            "dynamics.control_problem(square, 10**9)",
            "dynamics.rollout(square, [0], 1, equalities='(' * 10**4)",
            "pc.PolynomialMachineRegressor(rank=10**9).fit(np.eye(4), np.ones(4))",
            "pc.PolynomialMachineRegressor('network', units=10**9).fit(np.eye(4), np.ones(4))",
            "pc.Box.from_vnnlib('long.vnnlib')",
            "pc.load('declared.npz')",
        ]
        pc.PolynomialMachineRegressor, pc.approximate, pc.bounds, pc.fit, pc.multilinear
        held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (held + 2**30,) * 2)
        for call in calls:
            try:
                eval(call)
                print(call, "was not refused")
            except Exception as error:
                if not isinstance(error, pc.InputError if "npz" in call else pc.TooLargeError):
                    print(call, repr(error))
        """,
        tmp_path,
    )
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_save_rejects_read_only_file(tmp_path, monkeypatch):
    (path := tmp_path / "p.npz").write_text("old")
    path.chmod(0o444)
    monkeypatch.setattr(
        "os.access", lambda name, _: Path(name).stat().st_mode & 0o200
    )  # as root too
    with pytest.raises(pc.InputError, match="read-only"):
        pc.variables(1)[0].save(path)
    assert path.read_text() == "old"
