"""Runs during which a process of a Dask cluster is killed."""

import pytest

from tests.faults.cluster_trials import open_cluster, run_trial
from tests.s3 import create_bucket


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, s3_endpoint):
    with open_cluster(tmp_path_factory.mktemp("cluster"), create_bucket()) as cluster:
        yield cluster


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(4, id="client_then_new_model"),
        pytest.param(1, id="worker", marks=pytest.mark.slow),
        pytest.param(5, id="training", marks=pytest.mark.slow),
        pytest.param(2, id="scheduler", marks=pytest.mark.slow),
    ],
)
def test_rerun_after_kill_equals_baseline(cluster, seed):
    run_trial(cluster, seed)
