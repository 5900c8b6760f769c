"""Two one-thread workers against one, the cost of checkpoints, and of sending a large model.

python benchmarks/cluster.py [SECTION ...] [JOB ...]

The sections are processes, dask and checkpoint. The jobs are guidance, trajectory and large (all
`taylor`), multilinear, approximate, certify and bounds.
"""

import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from cases import STANDARD, Case
from timing import print_table, time_once

import polycast as pc
from polycast.native.threads import limit_threads


def create_jobs():
    """By name, calls that return an array. With `small`, they only warm the workers up."""
    features = Case("", (21, 128, 128, 128, 1), 0).model()
    plant, box = Case("", (4, 64, 64, 64, 2), 0).model(), pc.Box([-1.5] * 4, [1.5] * 4)
    fit = pc.approximate(plant, box, 5, 0.3)

    def taylor(case, count):
        model, centers = case.model(), case.centers(count)
        return lambda small=False, **options: (
            pc.taylor(model, centers[: 64 if small else None], case.order, **options).coefficients
        )

    def multilinear(small=False, **options):
        return pc.multilinear(features, max_order=5 if small else None, **options).coefficients

    def approximate(small=False, **options):
        return pc.approximate(plant, box, 5, 1 if small else 0.02, **options).error_bounds

    def certify(small=False, **options):
        return pc.certify(plant, fit, rtol=9 if small else 1e-7, time_limit=None, **options)

    def bounds(small=False, **options):
        return pc.bounds(
            plant, pc.Box([-3.2] * 4, [3.2] * 4), 9 if small else 0.01, **options
        ).upper

    calls = {"guidance": taylor(STANDARD[1], 3000), "trajectory": taylor(STANDARD[3], 15_000)}
    calls["large"] = taylor(Case("", (8, 1000, 1000, 1), 3), 1000)
    calls |= {job.__name__: job for job in (multilinear, approximate, certify, bounds)}
    return {name: calls[name] for name in calls if name in sys.argv} or calls


def start_process_pool(count):
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


@contextmanager
def start_dask_cluster(count):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=count, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def measure_scaling(start_executor):
    """Each job on one warm worker and on two. The answers must be equal."""
    rows = []
    with start_executor(1) as one, start_executor(2) as two:
        for name, job in create_jobs().items():
            for executor in (one, two):
                job(small=True, executor=executor)
            slow, expected = time_once(lambda job=job: job(executor=one))
            fast, actual = time_once(lambda job=job: job(executor=two))
            assert np.array_equal(actual, expected)
            rows.append((name, slow, fast, slow / fast))
    print_table(["job", "one worker, s", "two workers, s", "gain"], rows)


def measure_processes():
    measure_scaling(start_process_pool)


def measure_dask():
    measure_scaling(start_dask_cluster)


def measure_checkpoint():
    """In one process and on one thread: without a checkpoint, writing one, and reading it."""

    def measure_job(name, job, directory):
        path = Path(directory) / name
        job(small=True)
        runs = [time_once(lambda p=p: job(checkpoint=p)) for p in (None, path, path)]
        assert all(np.array_equal(result, runs[0][1]) for _, result in runs)
        return name, *(seconds for seconds, _ in runs), path.stat().st_size / 1e6

    calls = create_jobs()
    with tempfile.TemporaryDirectory() as directory, limit_threads(1):
        rows = (measure_job(name, job, directory) for name, job in calls.items())
        print_table(["job", "without, s", "writing, s", "resuming at the end, s", "MB"], rows)


if __name__ == "__main__":
    sections = measure_processes, measure_dask, measure_checkpoint
    for section in [
        each for each in sections if each.__name__.removeprefix("measure_") in sys.argv
    ] or sections:
        section()
