"""The encoded passages of a data set, cached as one Parquet shard per partition, and their PCA.

A passage is an interval of a recording, of bounded length, that a model scores as one input.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from earsift import storage
from earsift.arrays import FloatArray
from earsift.cluster.runner import sum_values
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import ExampleRows, Examples
from earsift.commands.train.sampling import SystematicSampler
from earsift.models.base import Encoder
from earsift.models.fisher import pca
from earsift.models.fisher.vectors import FisherScores
from earsift.models.schema import compute_hash
from earsift.progress import Progress

_ALGORITHM_VERSION = 2  # part of the cache key of a shard
_SHARDS_PER_TASK = 4  # batching shrinks the results: one `Moments` is the size of hundreds of vectors
_FLOAT32_BYTES = 4


def write_vector_shards(examples: Examples, encoder: Encoder, context: TaskContext) -> list[str]:
    """Encode the partitions that have no cached shard, and return every shard's URL in partition order."""
    cache_key = compute_hash((_ALGORITHM_VERSION, encoder, examples.is_usable))
    shard_urls = [
        context.get_cache_url("vectors", cache_key, f"{compute_hash(url)}.parquet")
        for url in examples.partitions
    ]
    cached_urls = context.read_cached_files(shard_urls, _count_vectors)
    pending = [
        (partition, shard_url)
        for partition, shard_url in zip(examples.partitions, shard_urls, strict=True)
        if shard_url not in cached_urls
    ]
    context.map_tasks("encoding", _write_shard, pending, examples, encoder)
    return shard_urls


def _write_shard(urls: tuple[str, str], examples: Examples, encoder: Encoder) -> None:
    partition, shard_url = urls
    rows = examples.read_passages(partition, encoder.passage_frames).encode_passages(encoder.encode)
    # Vectors are stored as raw float32 bytes, because Parquet decodes a list column value by value.
    vector_type = pa.binary(_FLOAT32_BYTES * rows.values.shape[1])
    buffer = pa.py_buffer(np.ascontiguousarray(rows.values))
    vectors = pa.Array.from_buffers(vector_type, len(rows), [None, buffer])
    table = pa.table({"example": rows.example_indices, "weight": rows.weight, "vector": vectors})
    with storage.open_writer(shard_url) as file:
        pq.write_table(table, file, compression="none", use_dictionary=False, write_statistics=False)


def _read_shard(url: str) -> ExampleRows:
    example_indices, weights, vectors = (
        column.combine_chunks() for column in storage.read_table(url).columns
    )
    feature_count = vectors.type.byte_width // _FLOAT32_BYTES
    values = np.frombuffer(vectors.buffers()[1] or b"", np.float32).reshape(-1, feature_count)
    return ExampleRows(example_indices.to_numpy(), weights.to_numpy(), values)


def _count_vectors(url: str) -> int:
    return len(_read_shard(url))


def fit_projection(
    shard_urls: Sequence[str], scores: FisherScores, n_components: int, context: TaskContext
) -> pca.Projection:
    """Fit a PCA to the vectors in `shard_urls`. The client receives only their moments."""
    runner = context.runner
    progress = Progress("reducing", pca.ITERATION_COUNT)
    subspace = pca.SubspaceIteration(scores.n_dimensions, n_components, context.seed)
    for _ in range(pca.ITERATION_COUNT):
        basis = runner.broadcast(subspace.basis)
        partial_sums = [
            runner.submit("moments", _compute_moments, urls, basis)
            for urls in batched(shard_urls, _SHARDS_PER_TASK, strict=False)
        ]
        subspace.update(runner.reduce("sum", partial_sums).result())
        progress.advance(1)
    return subspace.to_projection(unit_length=scores.scaling == "normalised")


def _compute_moments(shard_urls: Sequence[str], basis: FloatArray) -> pca.Moments:
    return sum_values(
        [pca.compute_moments(_read_shard(url).values.reshape(-1, len(basis)), basis) for url in shard_urls]
    )


def read_projected_sample(
    url: str, sampler: SystematicSampler, projection: pca.Projection | None
) -> ExampleRows:
    """Return the vectors of the shard at `url` that `sampler` keeps, after any `projection`."""
    rows = sampler.sample_rows(_read_shard(url))
    if projection is None or not len(rows):
        return rows
    return replace(rows, values=projection.apply(rows.values))
