"""Assignment of new loose files (files outside archives) to shards.

A bucket is one of the partitions by URI that the scan processes in parallel.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import pyarrow as pa

from earsift.storage.hosts import interleave_hosts
from earsift.store.catalog import Shard, get_loose_catalog_name

# The maximum size of a shard.
SHARD_FILES = 1000
SHARD_BYTES = 256 << 20
# Smaller tasks cost more in overhead than they gain in load balance.
_MIN_TASK_FILES = 32
_MIN_TASK_BYTES = 4 << 20
_TASKS_PER_WORKER = 8


@dataclass(frozen=True)
class TaskLimits:
    """Limits on what one run adds to one shard, so that a small input still occupies every worker."""

    max_files: int
    max_bytes: int

    @classmethod
    def from_workload(cls, file_count: int, total_bytes: int, worker_count: int) -> TaskLimits:
        """Divide `file_count` new files of `total_bytes` among `worker_count` workers."""
        task_count = _TASKS_PER_WORKER * worker_count
        padded_bytes = 5 * total_bytes // 4  # 25% margin, so that `max_files` is usually reached first
        return cls(
            max_files=min(SHARD_FILES, max(_MIN_TASK_FILES, math.ceil(file_count / task_count))),
            max_bytes=min(SHARD_BYTES, max(_MIN_TASK_BYTES, padded_bytes // task_count)),
        )


@dataclass(frozen=True)
class ShardCapacity:
    """The shards that one bucket may fill: `unfilled_shards`, and then new ones.

    New shards are numbered from `first_number` in steps of `number_step`, so that buckets never share one.
    """

    unfilled_shards: list[Shard]
    first_number: int
    number_step: int
    limits: TaskLimits

    def __iter__(self) -> Iterator[tuple[str, int, int]]:
        """Yield the catalog name, the free file count and the free bytes of each shard, without end."""
        for shard in self.unfilled_shards:
            free_files = min(SHARD_FILES - shard.entry_count, self.limits.max_files)
            free_bytes = min(SHARD_BYTES - shard.input_bytes, self.limits.max_bytes)
            yield shard.catalog, free_files, free_bytes
        for number in count(self.first_number, self.number_step):
            yield get_loose_catalog_name(number), self.limits.max_files, self.limits.max_bytes


def partition_capacity(shards: list[Shard], bucket_count: int, limits: TaskLimits) -> list[ShardCapacity]:
    """Divide the unfilled `shards` and the unused shard numbers among `bucket_count` buckets."""
    loose_shards = [shard for shard in shards if shard.split_index is None]
    unfilled_shards = [
        shard
        for shard in reversed(loose_shards)
        if shard.entry_count < SHARD_FILES and shard.input_bytes < SHARD_BYTES
    ]
    next_number = max((int(shard.catalog) + 1 for shard in loose_shards), default=0)
    return [
        ShardCapacity(unfilled_shards[bucket::bucket_count], next_number + bucket, bucket_count, limits)
        for bucket in range(bucket_count)
    ]


def assign_catalogs(edits: pa.Table, capacity: ShardCapacity) -> pa.Table:
    """Return `edits` with a `catalog` for each new file.

    Files with adjacent names share a shard, except that different hosts are interleaved.
    """
    edits = edits.sort_by("uri")
    edits = edits.take(pa.array(interleave_hosts(edits["uri"].to_pylist()), pa.int64()))
    catalogs = edits["catalog"].to_pylist()
    available_shards = iter(capacity)
    catalog = ""
    free_files = 0
    free_bytes = 0
    for row_index, file_bytes in enumerate(edits["size"].to_pylist()):
        if catalogs[row_index] is not None:
            continue
        if free_files <= 0 or free_bytes <= 0:
            catalog, free_files, free_bytes = next(available_shards)
        catalogs[row_index] = catalog
        free_files -= 1
        free_bytes -= file_bytes or 0
    column_index = edits.schema.get_field_index("catalog")
    return edits.set_column(column_index, "catalog", pa.array(catalogs, pa.string()))
