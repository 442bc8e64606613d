"""Distributed expectation-maximization (EM) of Gaussian mixtures, on partitions of real frames.

A passage is a window of frames that a model scores independently.
"""

import logging
import math
from dataclasses import replace

import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

from earsift.audio.decode.recording import load_frame_blocks
from earsift.audio.features.cepstra import CepstraSettings, compute_cepstra
from earsift.cluster.runner import Runner
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.commands.train import cepstra_cache, distributed_em
from earsift.commands.train.cepstra_cache import CepstraChunk, PassageCepstra
from earsift.commands.train.distributed_em import MixtureSettings, MixtureSpec, fit_mixtures
from earsift.models.fisher.em import EMSettings
from earsift.models.schema import compute_hash
from earsift.sources.decode_member import FrameBlock
from earsift.store.blobs import write_frames

SETTINGS = EMSettings(passes=4, tolerance=0, variance_floor=0)
LABEL_INDICES = np.arange(12) % 2
SPECS = [MixtureSpec("speech", LABEL_INDICES == 0, 4), MixtureSpec("music", LABEL_INDICES == 1, 3)]


@pytest.fixture(scope="module")
def frames(clips):
    """Return the frames of twelve clips, alternately speech and music."""
    paths = [clips[label][index] for index, label in enumerate(["speech", "music"] * 6)]
    return [load_frame_blocks(path)[0] for path in paths]


@pytest.fixture(scope="module")
def examples_by_partition_count(frames, tmp_path_factory):
    directory = tmp_path_factory.mktemp("partitions")
    zeros = np.zeros(12, int)
    is_augmented = np.full(12, False)
    is_usable = np.full(12, True)
    durations_s = np.array([len(recording) / 100 for recording in frames])

    def write_examples(count):
        urls = tuple(
            str(directory / f"{partition_index}-of-{count}.parquet") for partition_index in range(count)
        )
        for url, example_indices in zip(urls, np.array_split(range(12), count), strict=True):
            write_frames(url, [FrameBlock(str(index), "", 0, frames[index]) for index in example_indices])
        return Examples(
            ("a", "b"), LABEL_INDICES, zeros, zeros, zeros, zeros, durations_s, is_augmented, is_usable, urls
        )

    return {count: write_examples(count) for count in (1, 12)}  # 12 gives a two-level reduction


@pytest.fixture
def fit_in_store(examples_by_partition_count, tmp_path):
    def run_em(store_name, partition_count=12, settings=SETTINGS, client=None):
        context = TaskContext(Runner(client=client), str(tmp_path / store_name))
        return fit_mixtures(
            examples_by_partition_count[partition_count], SPECS, MixtureSettings(4, 600, em=settings), context
        )

    return run_em


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_matches_scikit_learn(fit_in_store, frames, client):
    first_iteration_states = fit_in_store("first", settings=replace(SETTINGS, passes=1))
    final_states = fit_in_store("all", client=client)
    assert len(final_states) == len(SPECS)
    for label_index, actual in enumerate(final_states):
        class_cepstra = [
            compute_cepstra(recording, CepstraSettings()) for recording in frames[label_index::2]
        ]
        samples = np.concatenate(class_cepstra, dtype=float)
        initial = first_iteration_states[label_index].mixture
        reference = GaussianMixture(
            len(initial.weights),
            covariance_type="diag",
            tol=0,
            reg_covar=0,
            max_iter=3,
            weights_init=initial.weights,
            means_init=initial.means,
            precisions_init=1 / initial.variances,
        ).fit(samples)
        assert actual.frame_count == len(samples)
        assert np.allclose(actual.mixture.weights, reference.weights_, atol=1e-4)
        assert np.allclose(actual.mixture.means, reference.means_, atol=1e-2)
        assert np.allclose(actual.mixture.variances, reference.covariances_, rtol=1e-2)


def test_partition_count_invariance(fit_in_store, client):
    partitioned_states = fit_in_store("many", client=client)
    assert compute_hash(partitioned_states) == compute_hash(fit_in_store("serial"))
    for single, partitioned in zip(fit_in_store("one", partition_count=1), partitioned_states, strict=True):
        assert np.allclose(single.log_likelihoods, partitioned.log_likelihoods, rtol=1e-5)
        assert np.allclose(single.mixture.means, partitioned.mixture.means, atol=1e-2)


@pytest.mark.parametrize("max_frames", [0, 900])
@pytest.mark.parametrize("budget_bytes", [1, 250_000])
def test_uncached_partitions_give_identical_result(
    fit_in_store, client, monkeypatch, caplog, budget_bytes, max_frames
):
    settings = replace(SETTINGS, passes=2, frames=max_frames)
    expected = fit_in_store("cached", settings=settings)
    monkeypatch.setattr(
        cepstra_cache, "compute_memory_budget", lambda runner: budget_bytes / (3 if max_frames else 1)
    )
    with caplog.at_level(logging.INFO, "earsift"):
        assert compute_hash(fit_in_store("read", settings=settings, client=client)) == compute_hash(expected)
    assert " of 12 " in caplog.text  # the number of cached partitions
    assert ("0 of 12" in caplog.text) == (budget_bytes == 1)


def test_resume_from_checkpoint(fit_in_store, monkeypatch):
    expected = fit_in_store("uninterrupted")
    write_checkpoint = distributed_em.write_serialized
    saved_iterations = []

    def interrupt_second_checkpoint(url, state):
        write_checkpoint(url, state)
        saved_iterations.append(len(state[0].log_likelihoods))
        if len(saved_iterations) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(distributed_em, write_checkpoint.__name__, interrupt_second_checkpoint)
    with pytest.raises(KeyboardInterrupt):
        fit_in_store("store")
    assert (
        compute_hash(fit_in_store("store")) == compute_hash(fit_in_store("store")) == compute_hash(expected)
    )
    assert saved_iterations == [1, 2, 3, 4]


def test_checkpoint_depends_on_settings(fit_in_store):
    fit_in_store("store")
    assert len(fit_in_store("store", settings=replace(SETTINGS, passes=2))[0].log_likelihoods) == 2


@pytest.mark.parametrize("seed", range(10))
def test_chunk_selects_passage_prefixes(examples_by_partition_count, seed):
    rng = np.random.default_rng(seed)
    passages = [
        PassageCepstra(example, frame_count, rng.random((2, frame_count)))
        for example, frame_count in zip(rng.integers(12, size=20), rng.integers(1, 9, 20), strict=True)
    ]
    fractions = rng.choice([0, 0.3, 1, 1], 12)
    expected = np.hstack(
        [rows[:, : math.ceil(frame_count * fractions[example])] for example, frame_count, rows in passages]
    ).T
    chunk = CepstraChunk.from_passages(passages, examples_by_partition_count[1])
    assert sorted(chunk.select_frames(fractions).tolist()) == sorted(expected.tolist())
    assert chunk.select_frames(np.zeros(12)) is None


def test_memory_budget_excludes_worker_baseline(client, monkeypatch):
    worker_limit_bytes = min(client.run(lambda dask_worker: dask_worker.memory_manager.memory_limit).values())
    budget_bytes = cepstra_cache.compute_memory_budget(Runner(client=client))
    assert 0 < budget_bytes < 2 * cepstra_cache.CACHE_MEMORY_FRACTION * worker_limit_bytes
    monkeypatch.setattr(cepstra_cache, "WORKER_BASELINE_BYTES", worker_limit_bytes + 1)
    assert cepstra_cache.compute_memory_budget(Runner(client=client)) == 0
