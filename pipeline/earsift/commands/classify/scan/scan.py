"""The scan: lists the inputs and updates the catalog. The client holds shards, never per-file rows."""

import logging
import math
import operator
import shlex
from collections import Counter
from dataclasses import dataclass
from itertools import batched
from typing import Any

import pyarrow as pa

from earsift import storage
from earsift.cluster.runner import Future, Runner
from earsift.cluster.shuffle import shuffle_by_key
from earsift.commands.classify.scan.assign_shards import TaskLimits, assign_catalogs, partition_capacity
from earsift.commands.classify.scan.diff import BucketSummary, compare_bucket, read_cataloged_files
from earsift.commands.classify.scan.removal_guard import RemovalGuard
from earsift.commands.classify.scan.selection import InputSelection
from earsift.commands.classify.scan.write_catalog import (
    ArchiveEdit,
    update_archive_catalog,
    update_loose_catalogs,
)
from earsift.errors import CorruptFileError, EarsiftError, UsageError
from earsift.sources.listing.listing import Scope, create_root_scope, list_scopes
from earsift.sources.listing.spool import spool_lists
from earsift.store.catalog import Shard
from earsift.store.layout import FORMAT_VERSION, Store
from earsift.store.lease import StoreWriter
from earsift.store.migrations import migrate_catalog
from earsift.store.repair import rebuild_catalogs
from earsift.store.transactions import replay_transactions

log = logging.getLogger(__name__)

LISTING_ENTRIES = 120_000  # maximum number of entries that one task lists
# The first task lists fewer entries, because it may run in the client, which then has to upload its table.
_FIRST_LISTING_DIVISOR = 4
BUCKET_ENTRIES = 250_000  # target size of a bucket, the partition by URI that one task compares
_MAX_BUCKETS = 128  # bounds the number of pieces in a shuffle
_CATALOGS_PER_TASK = 150
_CATALOG_TASK_CPU_S = 4.0  # estimate for reading the catalogs of one task, and processing their shards
_MAX_MISSING_INPUTS = 20
_MIN_BYTES_PER_WORKER = 16 << 20


@dataclass(frozen=True)
class CatalogComparison:
    """The differences between a listing and the catalog, before any of them is written."""

    store: Store
    selection: InputSelection
    shards: list[Shard]
    loose_edits: list[Future[pa.Table]]  # for each bucket
    summaries: list[BucketSummary]  # for each bucket

    @property
    def has_edits(self) -> bool:
        """Whether the catalog has to change."""
        return any(summary.loose_edit_count or summary.archive_edits for summary in self.summaries)

    @property
    def row_counts(self) -> Counter[str]:
        """The number of successfully decoded rows of each input."""
        return sum((summary.row_counts for summary in self.summaries), Counter())

    @property
    def removed_counts(self) -> Counter[str]:
        """The number of successfully decoded rows, by input, whose files are removed from the catalog."""
        return sum((summary.removed_counts for summary in self.summaries), Counter())

    @property
    def missing_inputs(self) -> list[dict[str, Any]]:
        """The missing directories and files with the most rows, each with the command that removes them."""
        row_counts = sum((summary.missing_counts for summary in self.summaries), Counter[str]())
        forget_command = ["earsift", "prune", self.store.url, "--forget"]
        return [
            {"input": path, "rows": row_count, "forget": shlex.join([*forget_command, path])}
            for path, row_count in row_counts.most_common(_MAX_MISSING_INPUTS)
        ]


@dataclass(frozen=True)
class ScanResult:
    """The state of a store after its catalog has been updated."""

    shards: list[Shard]  # of every input of the store
    archive_edits: list[ArchiveEdit]
    guard: RemovalGuard
    missing_inputs: list[dict[str, Any]]  # see `CatalogComparison.missing_inputs`


def scan_inputs(
    runner: Runner, writer: StoreWriter, selection: InputSelection, *, allow_removals: bool
) -> ScanResult:
    """List the inputs of `selection` and update the catalog, unless the removal guard refuses."""
    with spool_lists(list(selection.inputs), writer.store.get_url("staged", "lists")) as inputs:
        listings, listed_count = _list_inputs(runner, [create_root_scope(source) for source in inputs])
    upgrade_store(runner, writer)
    comparison = compare_with_catalog(runner, writer.store, selection, listings, listed_count, writer)
    if not listed_count and not comparison.has_edits:
        raise UsageError(f"no files in {', '.join(source.name for source in selection.inputs)}")
    _check_removals(comparison, allow_removals=allow_removals)
    for missing_input in comparison.missing_inputs:
        log.warning(
            "%(input)s no longer exists, but has %(rows)d rows; to remove them, run: %(forget)s",
            missing_input,
        )
    return apply_catalog_edits(runner, writer, comparison, allow_removals=allow_removals)


def _check_removals(comparison: CatalogComparison, *, allow_removals: bool) -> None:
    """Raise if removed files and truncated archives hold too many of an input's rows."""
    truncated_counts = sum((summary.truncated_counts for summary in comparison.summaries), Counter[str]())
    guard = RemovalGuard(comparison.row_counts, Counter(), allow_removals=allow_removals)
    if violation := guard.find_violation(comparison.removed_counts + truncated_counts):
        example_uri = next(uri for summary in comparison.summaries for uri in summary.example_lost_uris)
        raise EarsiftError(
            f"{violation} ({example_uri} is gone or has shrunk), so the store was not changed; "
            "pass --allow-removals if this is intended"
        )


def upgrade_store(runner: Runner, writer: StoreWriter) -> None:
    """Complete interrupted transactions, and migrate a store of an earlier format."""
    store = writer.store
    replay_transactions(writer)
    settings = store.read_settings()
    if settings["format"] < FORMAT_VERSION:
        _read_catalogs(runner, store, writer)  # repairs corrupt catalogs, which cannot be migrated
        list(runner.map("migrate", migrate_catalog, store.list_catalogs(), writer))
        writer.write(store.settings_url, storage.serialize_json(settings | {"format": FORMAT_VERSION}))


def _split_pair(runner: Runner, pair: Future[tuple[pa.Table, Any]]) -> tuple[Future[pa.Table], Future[Any]]:
    """Split a task's result, so that the client can fetch the small value and leave the table on a worker."""
    return runner.submit("pick", operator.getitem, pair, 0), runner.submit("pick", operator.getitem, pair, 1)


def _run_listing_task(
    scopes: tuple[Scope, ...], max_entries: int
) -> tuple[pa.Table, tuple[int, list[Scope]]]:
    listing, remaining_scopes = list_scopes(scopes, max_entries)
    return listing, (len(listing), remaining_scopes)


def _list_inputs(runner: Runner, scopes: list[Scope]) -> tuple[list[Future[pa.Table]], int]:
    """List `scopes` in rounds of parallel tasks, and return the listings and their total length."""
    listings: list[Future[pa.Table]] = []
    listed_count = 0
    scope_groups = [tuple(scopes)]
    max_entries = math.ceil(LISTING_ENTRIES / _FIRST_LISTING_DIVISOR)
    while True:
        tasks = [
            _split_pair(runner, runner.submit("list", _run_listing_task, group, max_entries))
            for group in scope_groups
        ]
        pending_scopes = []
        for listing, outcome in tasks:
            entry_count, remaining_scopes = outcome.result()
            listings.append(listing)
            listed_count += entry_count
            pending_scopes += remaining_scopes
        if not pending_scopes:
            return listings, listed_count
        runner.expect_work(math.inf)
        group_size = math.ceil(len(pending_scopes) / runner.worker_count)
        scope_groups = list(batched(pending_scopes, group_size, strict=False))
        max_entries = LISTING_ENTRIES


def _read_catalogs(
    runner: Runner, store: Store, writer: StoreWriter | None
) -> tuple[list[Future[pa.Table]], list[Shard]]:
    """Return the tables of cataloged files and the shards. With a `writer`, first repair the catalog."""
    catalog_groups = [
        list(group) for group in batched(store.list_catalogs(), _CATALOGS_PER_TASK, strict=False)
    ]
    runner.expect_work(len(catalog_groups) * _CATALOG_TASK_CPU_S)
    tasks = [
        _split_pair(runner, runner.submit("read-catalog", read_cataloged_files, group, store))
        for group in catalog_groups
    ]
    summaries = [summary.result() for _, summary in tasks]
    shards = [shard for summary in summaries for shard in summary.shards]
    corrupt_catalogs = [name for summary in summaries for name in summary.corrupt_catalogs]
    orphan_shards = sorted(set(store.list_shards()) - {shard.name for shard in shards})
    if writer and (corrupt_catalogs or orphan_shards):
        rebuild_catalogs(corrupt_catalogs, orphan_shards, writer)
        return _read_catalogs(runner, store, None)
    if corrupt_catalogs:
        raise CorruptFileError(store.get_catalog_url(corrupt_catalogs[0]))
    return [table for table, _ in tasks], shards


def compare_with_catalog(
    runner: Runner,
    store: Store,
    selection: InputSelection,
    listings: list[Future[pa.Table]],
    listed_count: int,
    writer: StoreWriter | None,
) -> CatalogComparison:
    """Join `listings` with the catalog on the workers, in buckets by URI. A `writer` enables repairs."""
    cataloged_tables, shards = _read_catalogs(runner, store, writer)
    entry_count = max(listed_count, sum(shard.entry_count for shard in shards))
    bucket_count = min(_MAX_BUCKETS, 1 + entry_count // BUCKET_ENTRIES)
    shared_selection = runner.broadcast(selection)
    buckets = zip(
        shuffle_by_key(runner, listings, "uri", bucket_count),
        shuffle_by_key(runner, cataloged_tables, "uri", bucket_count),
        strict=True,
    )
    tasks = [
        _split_pair(runner, runner.submit("compare", compare_bucket, listed, cataloged, shared_selection))
        for listed, cataloged in buckets
    ]
    summaries = [summary.result() for _, summary in tasks]
    return CatalogComparison(store, selection, shards, [edits for edits, _ in tasks], summaries)


def apply_catalog_edits(
    runner: Runner, writer: StoreWriter, comparison: CatalogComparison, *, allow_removals: bool = True
) -> ScanResult:
    """Write the edits of `comparison` to the catalog."""
    summaries = comparison.summaries
    pending_archives = [edit for summary in summaries for edit in summary.archive_edits]
    archive_bytes = sum(edit["size"] or 0 for edit in pending_archives if not edit["is_removed"])
    new_bytes = archive_bytes + sum(summary.new_bytes for summary in summaries)
    new_file_count = sum(summary.new_file_count for summary in summaries)
    limits = TaskLimits.from_workload(new_file_count, new_bytes, runner.worker_count)

    shards_by_name = {shard.name: shard for shard in comparison.shards}
    if any(summary.loose_edit_count for summary in summaries):
        shards_by_name |= {
            shard.name: shard for shard in _apply_loose_edits(runner, writer, comparison, limits)
        }

    bytes_per_worker = max(new_bytes / runner.worker_count, _MIN_BYTES_PER_WORKER)
    archive_edits = list(
        runner.map(
            "plan-archive",
            update_archive_catalog,
            pending_archives,
            writer,
            limits.max_bytes,
            bytes_per_worker,
        )
    )
    edited_catalogs = {edit.catalog for edit in archive_edits}
    shards = [shard for shard in shards_by_name.values() if shard.catalog not in edited_catalogs]
    shards += [shard for edit in archive_edits for shard in edit.shards]
    guard = RemovalGuard(comparison.row_counts, comparison.removed_counts, allow_removals=allow_removals)
    return ScanResult(sorted(shards), archive_edits, guard, comparison.missing_inputs)


def _apply_loose_edits(
    runner: Runner, writer: StoreWriter, comparison: CatalogComparison, limits: TaskLimits
) -> list[Shard]:
    """Assign new files outside archives to shards, write the changed catalogs, and return their shards."""
    bucket_count = len(comparison.loose_edits)
    capacities = partition_capacity(comparison.shards, bucket_count, limits)
    assigned_edits = [
        runner.submit("assign-shards", assign_catalogs, edits, capacity)
        for edits, capacity in zip(comparison.loose_edits, capacities, strict=True)
    ]
    tasks = [
        runner.submit("write-catalog", update_loose_catalogs, edit_tables, writer)
        for edit_tables in shuffle_by_key(runner, assigned_edits, "catalog", bucket_count)
    ]
    return [shard for task in tasks for shard in task.result()]
