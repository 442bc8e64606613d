"""The cepstra that EM iterates over, cached in worker memory if they fit and recomputed otherwise."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import psutil
from numpy.typing import ArrayLike

from earsift.arrays import BoolArray, FloatArray, IntArray
from earsift.audio.features.cepstra import CepstraSettings, compute_cepstra
from earsift.audio.features.frames import FRAMES_PER_SECOND
from earsift.cluster.runner import Future, Runner
from earsift.commands.dataset.examples import Examples
from earsift.commands.train.sampling import compute_sampling_fractions
from earsift.models import passages

log = logging.getLogger(__name__)

WORKER_BASELINE_BYTES = 500e6  # a worker's memory with its libraries loaded and one task running
# Of a worker's memory above the baseline. Dask starts to spill at 0.6, and loads workers unevenly.
CACHE_MEMORY_FRACTION = 0.3
_CHUNK_FRAMES = 32_768  # read at a time, so that a partition need not fit in memory


class PassageCepstra(NamedTuple):
    """A random subset of the cepstra of one passage."""

    example_index: int
    frame_count: int  # before subsampling
    columns: FloatArray  # (n_features, n_kept_frames)


@dataclass(frozen=True, eq=False)
class CepstraChunk:
    """Concatenated passages. Each one's frames are shuffled, so any prefix of them is a random sample."""

    example_indices: IntArray  # (n_passages,)
    frame_counts: IntArray  # (n_passages,), before subsampling
    offsets: IntArray  # (n_passages,): the first column of each passage
    columns: FloatArray  # (n_features, n_kept_frames)

    @classmethod
    def from_passages(cls, items: list[PassageCepstra], examples: Examples) -> CepstraChunk:
        """Concatenate `items` by label and fold, so that a mixture's frames form few contiguous slices."""
        items = sorted(
            items, key=lambda item: (examples.label[item.example_index], examples.fold[item.example_index])
        )
        example_indices, frame_counts, matrices = zip(*items, strict=True)
        offsets = np.cumsum([0, *(matrix.shape[1] for matrix in matrices[:-1])])
        return cls(
            np.array(example_indices), np.array(frame_counts), offsets, np.concatenate(matrices, axis=1)
        )

    def __sizeof__(self) -> int:
        return self.columns.nbytes  # Dask schedules and spills by size

    def select_frames(self, fractions: FloatArray) -> FloatArray | None:
        """Return `fractions` of each example's frames as (n_frames, n_features), or None if that is empty.

        The fractions must not exceed those that the chunk was read with.
        """
        counts = _count_kept_frames(self.frame_counts, fractions[self.example_indices])
        starts = self.offsets[counts > 0]
        ends = (self.offsets + counts)[counts > 0]
        if not len(starts):
            return None
        has_gap = starts[1:] != ends[:-1]  # adjacent ranges are merged into one slice
        ranges = zip(starts[np.r_[True, has_gap]], ends[np.r_[has_gap, True]], strict=True)
        return np.concatenate([self.columns[:, start:end] for start, end in ranges], axis=1).T


type CepstraPartition = list[CepstraChunk] | str  # the chunks if a worker caches them, else the URL


@dataclass(frozen=True, eq=False)
class CepstraReader:
    """The parameters with which a worker computes cepstra from a partition."""

    examples: Examples
    settings: CepstraSettings
    passage_frames: int
    seed: int

    def estimate_frame_counts(self) -> FloatArray:
        """Estimate the number of cepstral frames of each example."""
        return np.maximum(1, self.examples.duration_s * FRAMES_PER_SECOND / self.settings.stride)

    def compute_fractions(self, mask: BoolArray, max_frames: int) -> FloatArray:
        """Return the fraction of each example in `mask` that gives about `max_frames`; 0 means no limit."""
        frame_counts = self.estimate_frame_counts() * (mask & self.examples.is_usable)
        return compute_sampling_fractions(frame_counts, max_frames or np.inf)


def read_chunks(
    partition: CepstraPartition, reader: CepstraReader, fractions: FloatArray
) -> Iterator[CepstraChunk]:
    """Yield chunks that hold `fractions` of each example's cepstral frames.

    Cached and recomputed chunks have the same boundaries, so floating-point sums over them are identical.
    """
    if not isinstance(partition, str):
        yield from partition
        return
    items = []
    kept_frame_count = 0
    for example, frames in reader.examples.read_blocks(partition):
        if fractions[example]:
            rng = np.random.default_rng([reader.seed, example, len(frames)])
            for passage in passages.split_frames(frames, reader.passage_frames):
                columns = compute_cepstra(passage, reader.settings).T
                frame_count = columns.shape[1]
                kept_indices = rng.permutation(frame_count)[
                    : _count_kept_frames(frame_count, fractions[example])
                ]
                items.append(PassageCepstra(example, frame_count, columns.take(kept_indices, axis=1)))
                kept_frame_count += len(kept_indices)
        if kept_frame_count >= _CHUNK_FRAMES:
            yield CepstraChunk.from_passages(items, reader.examples)
            items = []
            kept_frame_count = 0
    if items:
        yield CepstraChunk.from_passages(items, reader.examples)


def _load_chunks(partition: str, reader: CepstraReader, fractions: FloatArray) -> list[CepstraChunk]:
    return list(read_chunks(partition, reader, fractions))


def _count_kept_frames(frame_counts: ArrayLike, fractions: ArrayLike) -> Any:
    return np.ceil(np.multiply(frame_counts, fractions, dtype=np.float64)).astype(np.int64)


def cache_partitions(
    runner: Runner, reader: CepstraReader, shared_reader: Future[CepstraReader], fractions: FloatArray
) -> list[Future[list[CepstraChunk]] | str]:
    """Return for each partition its cepstra on a worker, or its URL if the memory budget is used up."""
    partitions = reader.examples.partitions
    bytes_per_frame = reader.settings.feature_count * np.float32().itemsize
    required_bytes = float(reader.estimate_frame_counts() @ fractions) * bytes_per_frame
    cached_count = int(len(partitions) * min(1, compute_memory_budget(runner) / required_bytes))
    cached_indices = set(np.linspace(0, len(partitions) - 1, cached_count).astype(int).tolist())
    if len(cached_indices) < len(partitions):
        log.info(
            "%d of %d partitions fit in memory; each EM iteration rereads the rest",
            len(cached_indices),
            len(partitions),
        )
    shared_fractions = runner.broadcast(fractions)
    return [
        runner.submit("load", _load_chunks, partition, shared_reader, shared_fractions)
        if index in cached_indices
        else partition
        for index, partition in enumerate(partitions)
    ]


def compute_memory_budget(runner: Runner) -> float:
    """Return the bytes of cepstra that all workers together may cache.

    A worker without a memory limit is assumed to have this machine's available memory.
    """
    limits = [None] if runner.client is None else runner.client.run(_get_memory_limit).values()
    available_bytes = psutil.virtual_memory().available
    spare_bytes = sum(max(0, (limit or available_bytes) - WORKER_BASELINE_BYTES) for limit in limits)
    return CACHE_MEMORY_FRACTION * spare_bytes


def _get_memory_limit(dask_worker: Any) -> int | None:
    return dask_worker.memory_manager.memory_limit
