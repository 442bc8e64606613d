"""Hash partitioning of Arrow tables on the workers, so that rows with equal keys reach the same task."""

import operator
import zlib

import numpy as np
import pyarrow as pa

from earsift.cluster.runner import Future, Runner

_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # distributes patterned integers evenly


def shuffle_by_key(
    runner: Runner, tables: list[Future[pa.Table]], key: str, bucket_count: int
) -> list[list[Future[pa.Table]]]:
    """Partition `tables` by the hash of column `key`. The result is indexed by bucket, then by table."""
    if bucket_count == 1:
        return [tables]
    partitioned = [
        runner.submit(f"split-by-{key}", _partition_table, table, key, bucket_count) for table in tables
    ]
    return [
        [runner.submit("select-bucket", operator.getitem, partitions, bucket) for partitions in partitioned]
        for bucket in range(bucket_count)
    ]


def _partition_table(table: pa.Table, key: str, bucket_count: int) -> list[pa.Table]:
    column = table[key]
    if pa.types.is_integer(column.type):
        hashes = column.to_numpy().astype(np.uint64) * _FIBONACCI_HASH_MULTIPLIER >> 32
    else:
        hashes = np.fromiter(map(zlib.crc32, column.cast(pa.binary()).to_pylist()), np.int64, len(table))
    # NumPy's stable sort is a linear-time radix sort for narrow integer types.
    buckets = (hashes % bucket_count).astype(np.min_scalar_type(bucket_count))
    order = np.argsort(buckets, kind="stable")
    boundaries = np.searchsorted(buckets[order], range(1, bucket_count))
    return [table.take(row_indices) for row_indices in np.split(order, boundaries)]
