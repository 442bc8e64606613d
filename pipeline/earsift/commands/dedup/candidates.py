"""Candidate pairs for alignment: recordings that share hashes, found by two shuffles.

The work is linear however common a hash is. The recordings that share a hash are sorted by non-silent
duration, and each gets one vote for a pair with each of the next `_N_NEIGHBORS`. Each recording then retains
the `MAX_CANDIDATES` pairs whose votes have the highest weight, which favors rare hashes.

The `fingerprint_store` module defines generations, row keys and the stored columns.
"""

import math
from collections.abc import Sequence
from itertools import batched

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earsift.arrays import BoolArray, IntArray
from earsift.cluster.runner import Future, Runner
from earsift.cluster.shuffle import shuffle_by_key
from earsift.commands.dedup.fingerprint_store import FingerprintStore

PAIR_SCHEMA = pa.schema({"first": pa.int64(), "second": pa.int64()})  # row keys
MAX_CANDIDATES = 4  # for each recording
MAX_HASHES_PER_WORKER = 8_000_000  # in one pass, at 17 bytes for each hash

_N_NEIGHBORS = 4
# In a larger store, the 768 hashes of a recording are expected to collide with another's by chance.
_MAX_HASHES_FOR_SINGLE_VOTE = 2**32 // 768
_BLOOM_BITS_PER_HASH = 64
_MAX_BLOOM_BITS = 1 << 30
_VOTE_SCHEMA = pa.schema([*PAIR_SCHEMA, ("votes", pa.int32()), ("weight", pa.float32())])


def find_candidate_pairs(
    runner: Runner,
    fingerprints: Future[FingerprintStore],
    hash_counts: Sequence[int],
    new_hash_counts: Sequence[int],
    matched_generation: int,
) -> list[Future[pa.Table]]:
    """Return tables of PAIR_SCHEMA in which at least one fingerprint is newer than `matched_generation`.

    `hash_counts` counts each shard's hashes, and `new_hash_counts` those that are newer.
    """
    new_count = sum(new_hash_counts)
    if not new_count:
        return []
    bloom_filter = None
    shuffled_count = sum(hash_counts)
    if new_count < min(shuffled_count, _MAX_BLOOM_BITS) / 8:
        # Only hashes that a new recording may have are shuffled.
        new_shards = [index for index, count in enumerate(new_hash_counts) if count]
        bit_count = min(_MAX_BLOOM_BITS, 1 << (_BLOOM_BITS_PER_HASH * new_count).bit_length())
        bloom_filter = runner.submit(
            "bloom-filter", _build_bloom_filter, new_shards, fingerprints, matched_generation, bit_count
        )
        shuffled_count = 4 * new_count + shuffled_count * new_count // bit_count

    task_count = 1 if runner.client is None else 2 * runner.worker_count
    pass_count = math.ceil(shuffled_count / MAX_HASHES_PER_WORKER / math.ceil(task_count / 2))
    shards_per_task = math.ceil(len(hash_counts) / task_count)
    bucket_count = task_count * max(1, min(4, shuffled_count // pass_count // task_count // 1_000_000))
    votes: list[Future[pa.Table]] = []
    for pass_index in range(pass_count):  # each pass ends before the next, which bounds the workers' memory
        arguments = (fingerprints, matched_generation, bloom_filter, pass_index, pass_count)
        hash_tables = [
            runner.submit("hashes", _read_hashes, shard_indices, *arguments)
            for shard_indices in batched(range(len(hash_counts)), shards_per_task, strict=False)
        ]
        vote_tasks = (
            runner.submit("votes", _compute_votes, bucket)
            for bucket in shuffle_by_key(runner, hash_tables, "hash", bucket_count)
        )
        votes += runner.wait_with_progress("matching hashes", bucket_count, vote_tasks)
        del hash_tables, vote_tasks
    buckets = shuffle_by_key(runner, votes, "first", task_count * pass_count)
    min_votes = 1 if sum(hash_counts) <= _MAX_HASHES_FOR_SINGLE_VOTE else 2
    return [runner.submit("candidates", _select_candidates, bucket, min_votes) for bucket in buckets]


def _concatenate_hashes(table: pa.Table) -> tuple[IntArray, IntArray]:
    """Return all hashes of `table`, and the end index of each row's."""
    cells = table["hashes"].fill_null(b"").to_pylist()
    return np.frombuffer(b"".join(cells), np.uint32), np.cumsum([len(cell) // 4 for cell in cells], dtype=int)


def _is_new(table: pa.Table, matched_generation: int) -> BoolArray:
    return table["round"].fill_null(0).to_numpy() > matched_generation


def _build_bloom_filter(
    shard_indices: list[int], fingerprints: FingerprintStore, matched_generation: int, bit_count: int
) -> IntArray:
    """Return a Bloom filter with one bit set for each new hash."""
    bloom_filter = np.zeros(bit_count // 8, np.uint8)
    for shard_index in shard_indices:
        table = fingerprints.read_hash_table(shard_index, ["hashes", "round"])
        hashes, _ = _concatenate_hashes(table.filter(_is_new(table, matched_generation)))
        byte_indices = (hashes >> 3) & (len(bloom_filter) - 1)
        np.bitwise_or.at(bloom_filter, byte_indices, (1 << (hashes & 7)).astype(np.uint8))
    return bloom_filter


def _query_bloom_filter(bloom_filter: IntArray, hashes: IntArray) -> BoolArray:
    filter_bytes = bloom_filter.take((hashes >> 3) & (len(bloom_filter) - 1))
    return ((filter_bytes >> (hashes.astype(np.uint8) & 7)) & 1).view(bool)


def _read_hashes(
    shard_indices: Sequence[int],
    fingerprints: FingerprintStore,
    matched_generation: int,
    bloom_filter: IntArray | None,
    pass_index: int,
    pass_count: int,
) -> pa.Table:
    """Return one row for each hash that belongs to this pass and may be in `bloom_filter`."""
    tables = []
    for shard_index in shard_indices:
        table = fingerprints.read_hash_table(shard_index, ["hashes", "round", "sounding_s"])
        hashes, row_ends = _concatenate_hashes(table)
        if pass_count == 1:
            is_selected = np.ones(len(hashes), bool)
        else:
            is_selected = hashes // ((1 << 32) // pass_count + 1) == pass_index
        if bloom_filter is not None:
            is_selected &= _query_bloom_filter(bloom_filter, hashes)
        hash_indices = np.flatnonzero(is_selected)
        hashes_per_row = np.diff(np.searchsorted(hash_indices, row_ends), prepend=0)
        row_indices = np.repeat(np.arange(len(row_ends)), hashes_per_row)
        columns = {
            "hash": hashes[hash_indices],
            "row_key": table["row_key"].to_numpy()[row_indices],
            "sounding_s": table["sounding_s"].to_numpy()[row_indices],
            "is_new": _is_new(table, matched_generation)[row_indices],
        }
        tables.append(pa.table(columns))
    return pa.concat_tables(tables)


def _select_repeated_hashes(table: pa.Table) -> pa.Table:
    # Sorting with the row index in the low bits is many times faster than an argsort.
    packed = table["hash"].to_numpy().astype(np.uint64) << 32 | np.arange(len(table), dtype=np.uint64)
    packed.sort()
    equals_previous = np.r_[False, packed[1:] >> 32 == packed[:-1] >> 32, False]
    is_repeated = (equals_previous[1:] | equals_previous[:-1])[: len(packed)]
    return table.take(packed[is_repeated].astype(np.uint32))


def _compute_votes(bucket: list[pa.Table]) -> pa.Table:
    """Return votes for pairs, shorter recording first. A hash's weight is the inverse of its frequency."""
    table = _select_repeated_hashes(pa.concat_tables(bucket))
    table = table.sort_by([("hash", "ascending"), ("sounding_s", "ascending"), ("row_key", "ascending")])
    hashes, row_keys, is_new = (table[name].to_numpy() for name in ("hash", "row_key", "is_new"))
    _, inverse, frequencies = np.unique(hashes, return_inverse=True, return_counts=True)
    votes = []
    for distance in range(1, _N_NEIGHBORS + 1):
        indices = np.flatnonzero(hashes[distance:] == hashes[:-distance])
        indices = indices[is_new[indices] | is_new[indices + distance]]
        weights = 1 / frequencies[inverse[indices]].astype(np.float32)
        columns = [row_keys[indices], row_keys[indices + distance], np.ones(len(indices), np.int32), weights]
        votes.append(pa.table(columns, _VOTE_SCHEMA.names))
    return _sum_votes(votes)


def _sum_votes(votes: list[pa.Table]) -> pa.Table:
    pairs = pa.concat_tables(votes).group_by(PAIR_SCHEMA.names, use_threads=False)
    totals = pairs.aggregate([("votes", "sum"), ("weight", "sum")])
    return totals.rename_columns(_VOTE_SCHEMA.names).cast(_VOTE_SCHEMA)


def _select_candidates(bucket: list[pa.Table], min_votes: int) -> pa.Table:
    votes = _sum_votes(bucket).filter(pc.field("votes") >= min_votes)
    votes = votes.sort_by([("first", "ascending"), ("weight", "descending"), ("second", "ascending")])
    first_keys = votes["first"].to_numpy()
    ranks = np.arange(len(first_keys)) - np.searchsorted(first_keys, first_keys)
    return votes.filter(ranks < MAX_CANDIDATES).select(PAIR_SCHEMA.names)
