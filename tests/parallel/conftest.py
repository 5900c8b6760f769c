import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from networks import make_dense_model, make_random_layers

import polycast as pc


@pytest.fixture(scope="package")
def net():
    return make_dense_model(make_random_layers([2, 16, 16, 2]))


@pytest.fixture(scope="package")
def wide():
    return make_dense_model(make_random_layers([15, 24, 2], seed=1))


@pytest.fixture(scope="package")
def dask():
    distributed = pytest.importorskip("distributed", reason="Dask is not installed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    options["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(scope="package")
def threads():
    with ThreadPoolExecutor(3) as pool:
        yield pool


@pytest.fixture(scope="package")
def spawn():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.fixture
def fork(net):
    """A pool that forks after this process has run its thread pool and its compiled team."""
    if "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system cannot fork")
    pc.taylor(net, np.zeros((4000, 2)), 6)[0](np.zeros((200_000, 2)))
    with ProcessPoolExecutor(3, multiprocessing.get_context("fork")) as pool:
        yield pool


@pytest.fixture(params=["threads", "fork", "spawn", "dask"])
def executor(request):
    return request.getfixturevalue(request.param)
