"""The dedup command: fingerprints, candidate pairs, alignment, grouping and the output tables."""

import logging
import math
import operator
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from earsift import storage
from earsift.arrays import IntArray
from earsift.cluster.runner import Future, Runner
from earsift.cluster.shuffle import shuffle_by_key
from earsift.commands.dedup.candidates import find_candidate_pairs
from earsift.commands.dedup.content_maps import write_content_maps
from earsift.commands.dedup.fingerprint_store import (
    HASHES_DIRECTORY,
    SKETCHES_DIRECTORY,
    CorruptFingerprintsError,
    FingerprintStore,
    ShardSummary,
    get_shard_index,
    read_shard_summary,
    update_shard,
)
from earsift.commands.dedup.groups import Grouping, group_duplicates
from earsift.commands.dedup.links import (
    LINK_SCHEMA,
    get_matched_generation,
    read_links,
    submit_alignments,
    write_links,
)
from earsift.commands.session import open_session
from earsift.errors import CorruptFileError, EarsiftError, UsageError
from earsift.progress import Progress
from earsift.store.duplicates import DUPLICATES_TABLE_SCHEMA, get_duplicates_url, get_record_url
from earsift.store.layout import FRAMES_DIRECTORY, Store, is_shard_file
from earsift.store.lease import StoreWriter
from earsift.store.runs import Run, record_startup_errors, start_run
from earsift.text import format_quantity

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)

_MAX_SHARDS_PER_TASK = 64
_SHARDS_PER_BUCKET = 1024
_FRAME_BYTES_PER_CPU_SECOND = 30e6  # the rate of fingerprinting
_CPU_SECONDS_PER_UNCHANGED_SHARD = 0.02
_MAX_GROUPING_ITERATIONS = 3
_MAX_ATTEMPTS = 5
# A member is a recording that is linked or identical to another. `fingerprint_store` defines the columns.
_MEMBER_COLUMNS = (
    *("id", "digest", "sound", "content_id", "round"),
    *("grade", "duration_s", "sounding_s", "sounding", "codec", "bandwidth_hz", "bytes"),
)


def dedup(
    store: str | os.PathLike[str],
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    client: "Client | None" = None,
) -> dict[str, Any]:
    """Find a store's duplicate recordings, and the intervals that its recordings share.

    The store's table `copies` gets a row for each duplicate: its `id`, the preferred recording `copy_of`, and
    `overlap`, the fraction of its sound that is in that recording. Duplicates are ranked by completeness,
    bandwidth, lossless encoding and duration without silence. `export(unique=True)` uses the shared
    intervals. No audio is deleted, and a later run fingerprints and matches only new recordings.

    Parameters
    ----------
    store : str or path-like
        Path or URL of a store that `classify` wrote, with frames.
    workers : int, optional
        Number of local worker processes. The default depends on the machine.
    scheduler : str, optional
        Address of a Dask scheduler to use instead of local workers.
    client : distributed.Client, optional
        Connected Dask client to use instead of local workers.

    Returns
    -------
    dict
        `store`, and counts of recordings: `recordings`, `compared`, `fingerprinted` (by this run),
        `without_frames`, `sampled` (by `--listen`), and `copies`, which is the sum of `exact` and `near`.
        `groups` counts the preferred recordings, and `copies_s` is the total duration of the duplicates.

    Raises
    ------
    UsageError
        If `store` has no recordings, or none with stored frames.
    EarsiftError
        If the store's results are corrupt, or another command is writing to it.

    Examples
    --------
    >>> import earsift
    >>> summary = earsift.dedup("store", workers=1)
    >>> summary["recordings"], summary["copies"]
    (6, 0)
    """
    opened_store = Store.open(store)
    with (
        record_startup_errors(store, "dedup"),
        open_session(store, workers, scheduler, client) as (runner, _),
        start_run(opened_store, "dedup", {}) as run,
    ):
        for _ in range(_MAX_ATTEMPTS):
            try:
                run.record["counts"] = _run_stages(runner, run)
                return {"store": opened_store.url, **run.record["counts"]}
            except CorruptFingerprintsError as error:
                log.warning("%s; recomputing it", CorruptFileError(error.args[0]))
                run.writer.remove(error.args[0])
        directory = opened_store.get_url("fingerprints")
        raise EarsiftError(f"many fingerprint files are corrupt; delete {directory} and run dedup again")


def _run_stages(runner: Runner, run: Run) -> dict[str, Any]:
    writer = run.writer
    store = writer.store
    shards = store.list_shards()
    if not shards:
        raise UsageError(f"{store.url} has no recordings; classify with --store first")
    runner.expect_work(len(shards) * _CPU_SECONDS_PER_UNCHANGED_SHARD)
    stored_links = runner.submit("links", read_links, store)
    matched_generation = runner.submit("generation", get_matched_generation, stored_links).result()

    with run.time_stage("fingerprints"):
        summaries = _update_fingerprints(runner, writer, shards, matched_generation + 1)
    counts = Counter[str]()
    for summary in summaries:
        counts.update(summary.counts)
    skip_reasons = list(describe_skipped_recordings(counts))
    if skip_reasons and not counts["compared"]:
        raise UsageError(f"{store.url} has nothing to compare: {'. '.join(skip_reasons)}")

    fingerprints = runner.broadcast(FingerprintStore(store, shards))
    with run.time_stage("matching"):
        hash_counts = [sum(summary.hash_counts.values()) for summary in summaries]
        new_hash_counts = [
            sum(count for key, count in summary.hash_counts.items() if int(key) > matched_generation)
            for summary in summaries
        ]
        pairs = find_candidate_pairs(runner, fingerprints, hash_counts, new_hash_counts, matched_generation)

    with run.time_stage("aligning"):
        link_tables = [stored_links, *submit_alignments(runner, pairs, fingerprints, include_unmatched=False)]
        members = _find_members(runner, fingerprints, len(shards), link_tables)
        grouping, link_tables = _group_and_align(runner, fingerprints, members, link_tables)

    with run.time_stage("writing"):
        generations = [int(generation) for summary in summaries for generation in summary.hash_counts]
        links = runner.submit("merge-links", _merge_links, link_tables, members)
        runner.submit("content-maps", write_content_maps, members, links, writer).result()
        runner.submit("links", write_links, links, writer, max([matched_generation, *generations])).result()
        writer.remove(get_record_url(store))  # marks the table as stale while it is partly rewritten
        duplicates = _get_field(runner, grouping, "duplicates")
        shard_batches = _batch_shards(runner, len(shards))
        list(runner.map("copies", _write_duplicates, shard_batches, fingerprints, duplicates, writer))
        _remove_stale_files(writer, shards)
        shard_states = {
            shard: (summary.revision, summary.signature)
            for shard, summary in zip(shards, summaries, strict=True)
        }
        writer.write(
            get_record_url(store), storage.serialize_json({"run": writer.run_id, "shards": shard_states})
        )
    return {**counts, **_get_field(runner, grouping, "counts").result()}


def _batch_shards(runner: Runner, shard_count: int) -> list[tuple[int, ...]]:
    batch_size = min(_MAX_SHARDS_PER_TASK, math.ceil(shard_count / runner.worker_count))
    return list(batched(range(shard_count), batch_size, strict=False))


def _get_field(runner: Runner, grouping: Future[Grouping], name: str) -> Future[Any]:
    return runner.submit(name, operator.attrgetter(name), grouping)


def _read_summaries(shards: list[str], store: Store) -> dict[str, ShardSummary | None]:
    return {shard: read_shard_summary(shard, store) for shard in shards}


def _update_fingerprints(
    runner: Runner, writer: StoreWriter, shards: list[str], generation: int
) -> list[ShardSummary]:
    shard_batches = ([shards[index] for index in batch] for batch in _batch_shards(runner, len(shards)))
    summaries = {
        shard: summary._replace(counts=summary.counts | {"fingerprinted": 0})
        for batch_summaries in runner.map("summaries", _read_summaries, shard_batches, writer.store)
        for shard, summary in batch_summaries.items()
        if summary
    }
    outdated_shards = [shard for shard in shards if shard not in summaries]
    if outdated_shards:
        frame_bytes = sum(storage.list_file_sizes(writer.store.get_url(FRAMES_DIRECTORY)).values())
        runner.expect_work(frame_bytes / _FRAME_BYTES_PER_CPU_SECOND * len(outdated_shards) / len(shards))
        progress = Progress("fingerprinting", len(outdated_shards))
        updates = runner.map("fingerprint", update_shard, outdated_shards, writer, generation)
        for shard, summary, warnings in updates:
            summaries[shard] = summary
            progress.advance(1)
            for warning in warnings:
                log.warning("%s", warning)
    return [summaries[shard] for shard in shards]


def _find_members(
    runner: Runner,
    fingerprints: Future[FingerprintStore],
    shard_count: int,
    link_tables: list[Future[pa.Table]],
) -> Future[pa.Table]:
    """Return the rows of the recordings that are linked, or have the same bytes or samples as another."""
    tables = [
        runner.submit("read-members", _read_member_columns, batch, fingerprints)
        for batch in _batch_shards(runner, shard_count)
    ]
    linked_ids = runner.submit("linked", _list_linked_ids, link_tables)
    selections = [
        runner.submit("members", _select_members, bucket, key_column, linked_ids)
        for key_column in ("sound", "content_id")
        for bucket in shuffle_by_key(runner, tables, key_column, math.ceil(shard_count / _SHARDS_PER_BUCKET))
    ]
    return runner.submit("merge-members", _merge_members, selections)


def _read_member_columns(shard_indices: Sequence[int], fingerprints: FingerprintStore) -> pa.Table:
    return pa.concat_tables(fingerprints.read_hash_table(index, _MEMBER_COLUMNS) for index in shard_indices)


def _list_linked_ids(link_tables: list[pa.Table]) -> IntArray:
    columns = [table[name].to_numpy() for table in link_tables for name in ("first", "second")]
    return np.unique(np.concatenate(columns))


def _select_members(bucket: list[pa.Table], key_column: str, linked_ids: IntArray) -> pa.Table:
    table = pa.concat_tables(bucket)
    _, inverse, counts = np.unique(table[key_column].to_numpy(), return_inverse=True, return_counts=True)
    return table.filter((counts[inverse] > 1) | np.isin(table["content_id"].to_numpy(), linked_ids))


def _merge_members(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    _, first_indices = np.unique(table["row_key"].to_numpy(), return_index=True)
    return table.take(first_indices)


def _group_and_align(
    runner: Runner,
    fingerprints: Future[FingerprintStore],
    members: Future[pa.Table],
    link_tables: list[Future[pa.Table]],
) -> tuple[Future[Grouping], list[Future[pa.Table]]]:
    """Group, align each recording with its provisional representative, and repeat. Also return all links."""
    for _ in range(_MAX_GROUPING_ITERATIONS):
        grouping = runner.submit("group", partial(group_duplicates, is_final=False), members, link_tables)
        pending_pairs = _get_field(runner, grouping, "pending_pairs")
        new_links = submit_alignments(runner, [pending_pairs], fingerprints, include_unmatched=True)
        if not new_links:
            return grouping, link_tables
        link_tables = [*link_tables, *new_links]
    return runner.submit("group", partial(group_duplicates, is_final=True), members, link_tables), link_tables


def _merge_links(link_tables: list[pa.Table], members: pa.Table) -> pa.Table:
    """Return the distinct links between recordings that are still in the store, sorted."""
    links = pa.concat_tables(table.cast(LINK_SCHEMA) for table in link_tables)
    pairs = np.column_stack([links["first"].to_numpy(), links["second"].to_numpy()])
    pairs, first_indices = np.unique(pairs, axis=0, return_index=True)
    is_live = np.isin(pairs, members["content_id"].to_numpy()).all(axis=1)
    return links.take(first_indices[is_live])


def _write_duplicates(
    shard_indices: Sequence[int], fingerprints: FingerprintStore, duplicates: pa.Table, writer: StoreWriter
) -> None:
    row_shards = get_shard_index(duplicates["row_key"].to_numpy())
    for shard_index in shard_indices:
        start, end = np.searchsorted(row_shards, [shard_index, shard_index + 1])
        rows = duplicates[start:end].combine_chunks()
        url = get_duplicates_url(fingerprints.store, fingerprints.shards[shard_index])
        data = storage.serialize_table(
            rows.select(DUPLICATES_TABLE_SCHEMA.names), {"digests": rows["digest"].to_pylist()}
        )
        with suppress(FileNotFoundError):
            if storage.read_bytes(url) == data:
                continue
        writer.write(url, data)


def _remove_stale_files(writer: StoreWriter, shards: list[str]) -> None:
    """Remove the files of deleted shards, and temporary files of killed runs."""
    store = writer.store
    expected_names = {f"{shard}.parquet" for shard in shards}
    for directory in ("copies", HASHES_DIRECTORY, SKETCHES_DIRECTORY):
        stale_names = storage.list_file_sizes(store.get_url(directory)).keys() - expected_names
        writer.remove(*(store.get_url(directory, name) for name in stale_names if is_shard_file(name)))


def describe_skipped_recordings(counts: Mapping[str, Any]) -> Iterator[str]:
    """Yield each reason why recordings were not compared by sound, with its remedy."""
    if counts["without_frames"]:
        subject = format_quantity(counts["without_frames"], "recording has", "recordings have")
        yield f"{subject} no stored frames; to get them, classify into a new store with --keep frames"
    if counts["sampled"]:
        subject = format_quantity(counts["sampled"], "recording was", "recordings were")
        yield f"{subject} only sampled with --listen; classify again without it"
