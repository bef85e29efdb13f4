"""Serial, parallel and Dask runs give the same numbers, with a lambda as the penalty."""

import os
import threading

import cvxpy as cp
import pytest
from distributed import Client, LocalCluster
from joblib import parallel_config
from pandas.testing import assert_frame_equal

import pqr_cvx as pq
from pqr_cvx import parallel

HUBER = pq.Custom(lambda a: cp.sum(cp.huber(a, 0.5)), 0.4)


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": True}
    with (
        LocalCluster(host="127.0.0.1", dashboard_address="127.0.0.1:0", **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def simulate(n_jobs):
    """The penalty's draws, and the processes that made them."""
    estimators = {"Huber": HUBER, "process": lambda _: {"pid": os.getpid()}}
    draws = pq.simulate.run(pq.simulate.Design(n=10), estimators, reps=45, n_jobs=n_jobs).draws
    return draws[draws.term != "pid"], set(draws.estimate[draws.term == "pid"])


def test_worker_processes_repeat_the_serial_simulation():
    draws, pids = simulate(2)
    assert os.getpid() not in pids
    assert_frame_equal(draws, simulate(None)[0], check_exact=True)


def test_dask_repeats_the_serial_simulation(client):
    with parallel_config("dask"):
        draws, pids = simulate(-1)
    assert pids <= set(client.run(os.getpid).values())
    assert_frame_equal(draws, simulate(None)[0], check_exact=True)


def test_dask_repeats_the_serial_bootstrap(client, panel):
    def tasks_run():
        return sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values())

    fit, before = pq.PanelQR("y ~ x + kind", panel, "id").fit(HUBER), tasks_run()
    with parallel_config("dask"):
        draws = fit.bootstrap(24, seed=1, n_jobs=-1).draws
    assert tasks_run() > before
    assert_frame_equal(draws, fit.bootstrap(24, seed=1).draws, check_exact=True)


def test_the_multiprocessing_backend_repeats_the_serial_results(panel):
    model = pq.PanelQR("y ~ x", panel, "id")
    with parallel_config("multiprocessing", n_jobs=2):
        draws, pids = simulate(None)
        path = model.path(HUBER, lams=[1, 2])
    assert os.getpid() not in pids
    assert_frame_equal(draws, simulate(None)[0], check_exact=True)
    assert_frame_equal(path.tidy(), model.path(HUBER, lams=[1, 2]).tidy())


@pytest.mark.parametrize(("n_jobs", "elsewhere"), [(None, True), (1, False)])
def test_a_configured_n_jobs_holds_unless_the_call_gives_one(n_jobs, elsewhere):
    with parallel_config(n_jobs=2):
        threads = set(parallel.run(lambda _: threading.get_ident(), range(4), n_jobs, None))
    assert (threading.get_ident() not in threads) == elsewhere
