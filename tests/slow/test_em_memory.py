"""Distributed EM on more frames than fit in the workers' memory."""

import math
import os
from dataclasses import replace

import dask.config
import pytest
from distributed import Client, LocalCluster

from earsift.audio.features.frames import FRAME_SETTINGS, FRAMES_PER_SECOND
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.commands.dataset.extract import extract_examples
from earsift.commands.session import open_session
from earsift.commands.train.distributed_em import MixtureSettings, create_class_specs, fit_mixtures
from earsift.models.fisher.em import EMSettings
from earsift.process_settings import WORKER_ENVIRONMENT
from earsift.sources.labels import read_labels

pytestmark = pytest.mark.slow

WORKER_COUNT = 2
WORKER_MEMORY_BYTES = 700 * 10**6
TOTAL_FRAME_BYTES = 3 * WORKER_COUNT * WORKER_MEMORY_BYTES
BYTES_PER_FRAME = FRAME_SETTINGS.band_count
MIXTURE_SETTINGS = MixtureSettings(components=16, em=EMSettings(passes=2, tolerance=0, frames=0))


@pytest.fixture
def large_examples(data_directory, tmp_path) -> Examples:
    """Return the test clips with repeated partitions. EM reads and caches each repeat separately."""
    with open_session(tmp_path / "frames", 1) as (runner, store_url):
        table = read_labels(data_directory / "clips" / "labels.csv")
        examples, _ = extract_examples(table, TaskContext(runner, store_url), relative_cost=0)
    frame_bytes = examples.duration_s[examples.is_usable].sum() * FRAMES_PER_SECOND * BYTES_PER_FRAME
    repeat_count = math.ceil(TOTAL_FRAME_BYTES / frame_bytes)
    return replace(
        examples, partitions=examples.partitions * repeat_count, duration_s=examples.duration_s * repeat_count
    )


@pytest.fixture
def memory_limited_client():
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": WORKER_ENVIRONMENT}),
        LocalCluster(
            n_workers=WORKER_COUNT,
            threads_per_worker=1,
            memory_limit=WORKER_MEMORY_BYTES,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_em_stays_within_worker_memory_limit(large_examples: Examples, memory_limited_client, tmp_path):
    initial_pids = memory_limited_client.run(os.getpid)
    specs = create_class_specs(large_examples, large_examples.is_usable, MIXTURE_SETTINGS.components)
    with open_session(tmp_path / "training", client=memory_limited_client) as (runner, store_url):
        states = fit_mixtures(large_examples, specs, MIXTURE_SETTINGS, TaskContext(runner, store_url))
    assert memory_limited_client.run(os.getpid) == initial_pids  # the nanny restarts a worker at its limit
    frame_count = sum(state.frame_count for state in states)
    assert frame_count * BYTES_PER_FRAME == pytest.approx(TOTAL_FRAME_BYTES, rel=0.1)
