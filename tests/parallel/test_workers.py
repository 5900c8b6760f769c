"""What is sent, how many threads run, and what happens when things stop."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from executors import RecordingExecutor
from threadpoolctl import threadpool_info, threadpool_limits

import polycast as pc
from polycast.base import progress
from polycast.native.threads import get_thread_count
from polycast.parallel import libraries, worker


def make_slow_product(seconds, crash_flag=None):
    """z0·z1 + z2, one point at a time. A worker that finds `crash_flag` removes it and exits."""
    parent = os.getpid()

    def function(z):
        first, second, third = map(int, z[:3])
        time.sleep(seconds)
        if (
            crash_flag is not None
            and os.getpid() != parent
            and z.sum() == 4
            and crash_flag.exists()
        ):
            crash_flag.unlink()
            os._exit(1)
        return first * second + third

    return function


def assert_is_product(b):
    assert (b[(0, 1)], b[(2,)], np.count_nonzero(b.coefficients)) == (1, 1, 2)


def test_executor_has_two_tasks_per_worker_in_flight(spawn, net):
    pool = RecordingExecutor(spawn)
    pc.taylor(net, np.zeros((64, 2)), 1, executor=pool)
    assert pool.most_in_flight <= 4 < len(pool.futures)


def test_run_task_limits_and_restores_threads(executor):
    def count_threads(points):
        pools = [library["num_threads"] for library in threadpool_info()]
        return np.full(len(points), max(get_thread_count(), *pools))

    with threadpool_limits(2):
        before = threadpool_info()
        assert pc.multilinear(count_threads, n_inputs=2, executor=executor)[()] == 1
        assert threadpool_info() == before


def test_limit_blas_threads_restores_on_last_exit():
    def get_thread_counts():
        return {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}

    first, second = libraries.limit_blas_threads(), libraries.limit_blas_threads()
    with threadpool_limits(2), ThreadPoolExecutor(1) as other:
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        other.submit(second.__exit__, None, None, None).result()
        assert get_thread_counts() == {2}


def test_suspend_malloc_trimming_restores_thresholds(monkeypatch):
    calls = []
    library = SimpleNamespace(mallopt=lambda *arguments: calls.append(arguments))
    monkeypatch.setattr("ctypes.CDLL", lambda _: library)
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", ""))
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    with libraries.suspend_malloc_trimming():
        with libraries.suspend_malloc_trimming():
            pass
        assert dict(calls) == {-1: 2**26, -3: 2**25}
    assert dict(calls) == {-1: 65536, -3: 2**17}


def test_dask_recovers_from_killed_worker(dask, wide):
    centers = np.random.default_rng(0).normal(size=(400, 15))
    killed_pid, fractions = next(iter(dask.run(os.getpid).values())), []

    def kill_once(activity, fraction):
        if fraction is not None and not fractions:
            os.kill(killed_pid, 9)
        fractions.extend([] if fraction is None else [fraction])

    with progress.use_listener(kill_once):
        actual = pc.taylor(wide, centers, 4, executor=dask)
    assert fractions[0] < 0.5
    np.testing.assert_array_equal(actual.coefficients, pc.taylor(wide, centers, 4).coefficients)
    dask.wait_for_workers(2, timeout=60)
    assert killed_pid not in dask.run(os.getpid).values()


def test_dask_recovers_from_crash_in_task(dask, tmp_path):
    (crash_flag := tmp_path / "trap").touch()
    assert_is_product(
        pc.multilinear(make_slow_product(0.001, crash_flag), n_inputs=8, executor=dask)
    )
    assert not crash_flag.exists()
    dask.wait_for_workers(2, timeout=60)


def test_broken_process_pool_raises_and_resumes(fork, tmp_path):
    (crash_flag := tmp_path / "trap").touch()
    function, options = (
        make_slow_product(0.001, crash_flag),
        {"n_inputs": 8, "checkpoint": tmp_path / "work"},
    )
    with pytest.raises(pc.WorkerError, match="BrokenProcessPool"):
        pc.multilinear(function, executor=fork, **options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as inner:
        pool = RecordingExecutor(inner)
        assert_is_product(pc.multilinear(function, executor=pool, **options))
    assert 0 < pool.n_batches < 128


def test_interrupt_cancels_queued_tasks():
    def interrupt(activity, fraction):
        raise KeyboardInterrupt

    with ThreadPoolExecutor(1) as inner:
        pool = RecordingExecutor(inner)
        pool._max_workers = 4
        with pytest.raises(KeyboardInterrupt), progress.use_listener(interrupt):
            pc.multilinear(make_slow_product(0.02), n_inputs=7, executor=pool)
    assert pool.n_batches < 8  # of 128
    assert sum(future.cancelled() for future in pool.futures) >= 3


@pytest.mark.parametrize("executor", [4, "tcp://127.0.0.1", ThreadPoolExecutor])
def test_taylor_rejects_non_executor(net, executor):
    with pytest.raises(pc.InputError, match="executor must be"):
        pc.taylor(net, np.zeros((3, 2)), 1, executor=executor)


def test_multilinear_reports_shut_down_executor(net):
    (pool := ThreadPoolExecutor(1)).shutdown()
    with pytest.raises(pc.WorkerError, match="shutdown"):
        pc.multilinear(net, executor=pool)


def test_multilinear_reports_unpicklable_model(spawn, threads):
    class Locked:
        n_features_in_, lock = 2, threading.Lock()

        def predict(self, X):
            return X[:, 0]

    with pytest.raises(pc.ModelError, match="cannot be sent"):
        pc.multilinear(Locked(), executor=spawn)
    assert pc.multilinear(Locked(), executor=threads)[(0,)] == 1
    with pytest.raises(pc.ModelError, match="cannot rebuild"):
        pc.multilinear(Local(), executor=spawn)


class Local:
    n_features_in_ = 2

    def predict(self, X):
        return X[:, 0]

    def __reduce__(self):
        return __import__, ("a_module_that_only_the_caller_has",)


def test_serve_request_rejects_other_version():
    with pytest.raises(pc.WorkerError, match="Install the same"):
        worker.serve_request(worker.Request("0.0.0", b"", []))
