"""`Runner` raises when lost or paused workers or canceled tasks prevent progress."""

import threading
import time

import dask.config
import pytest
from distributed import Client, LocalCluster

from earsift.cluster.runner import Runner
from earsift.errors import TransientError


@pytest.fixture
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with (
        dask.config.set({"earsift.worker-timeout": 0.5}),
        LocalCluster(
            n_workers=1, threads_per_worker=1, processes=False, memory_limit="1TB", **options
        ) as cluster,
    ):
        yield cluster


@pytest.fixture
def runner(cluster):
    with Client(cluster, set_as_default=False) as client:
        yield Runner(client=client)


def test_loss_of_all_workers_raises(cluster, runner):
    threading.Timer(0.3, cluster.scale, [0]).start()
    with pytest.raises(TransientError, match="no workers"):
        list(runner.map("sleep", time.sleep, [0.1] * 100))


def test_paused_worker_raises(cluster, runner):
    worker = cluster.workers[0]
    worker.memory_manager.memory_pause_fraction = 1e-9
    while worker.status.name != "paused":
        time.sleep(0.05)
    with pytest.raises(TransientError, match=f"{worker.address}.*--memory-limit"):
        runner.submit("sum", sum, (1, 2)).result()


def test_long_task_is_not_stall(runner):
    assert runner.submit("sleep", time.sleep, 2.5).result() is None


def test_canceled_task_raises(runner):
    future = runner.submit("sleep", time.sleep, 2)
    threading.Timer(0.2, future.remote.cancel).start()  # as the client does when it loses the scheduler
    with pytest.raises(TransientError, match="scheduler"):
        future.result()


def test_task_error_propagates(runner):
    with pytest.raises(ZeroDivisionError):
        list(runner.map("divide", divmod, [1, 2], 0))
