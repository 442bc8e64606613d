"""Checks of a cluster's workers before a run, and the addresses that a local cluster listens on."""

import dask.config
import psutil
import pytest
from distributed import Client, LocalCluster

import earsift
from earsift.cluster import preflight
from earsift.errors import TransientError
from earsift.sources.listing.inputs import Input, check_inputs_accessible


def test_version_mismatch_raises(client, crawl, monkeypatch):
    monkeypatch.setattr(preflight, "__version__", "99.0")
    with pytest.raises(earsift.UsageError, match=f"{earsift.__version__}.*99.0"):
        earsift.classify(crawl, client=client)


def test_unshared_store_raises(client, crawl):
    with pytest.raises(earsift.UsageError, match=r"worker .*memory://only-here"):
        earsift.classify(crawl, store="memory://only-here", client=client)


def test_unreachable_input_raises(client, tmp_path):
    with pytest.raises(earsift.UsageError, match=r"worker .* cannot reach an input: .*not-mounted"):
        preflight.check_workers(
            client,
            "cannot reach an input",
            check_inputs_accessible,
            [Input(str(tmp_path / "not-mounted"), "folder")],
        )


def test_cluster_without_workers_times_out(crawl):
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0") as cluster,
        Client(cluster, set_as_default=False) as client,
        dask.config.set({"earsift.worker-timeout": 0.2}),
        pytest.raises(TransientError, match="no workers"),
    ):
        earsift.classify(crawl, client=client)


def test_local_cluster_listens_on_loopback_only(client):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    connections = [connection for process in processes for connection in process.net_connections()]
    hosts = {connection.laddr.ip for connection in connections if connection.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}
