"""The state of a store: the progress of its last run, its archive errors, and its label drift."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from earsift.commands.classify.summary import Summary
from earsift.errors import CorruptFileError
from earsift.sources.member import Row
from earsift.store.catalog import get_catalog_shards, read_catalog
from earsift.store.concurrent_reads import read_concurrently
from earsift.store.drift import DriftAccumulator, ModelChange
from earsift.store.layout import Store
from earsift.store.results import ShardMetadata
from earsift.store.shard_metadata import read_footer
from earsift.store.status import MAX_RUNS_SEARCHED, read_latest_runs


@dataclass(frozen=True)
class StoreState:
    """The facts about a store that its result rows do not hold."""

    last_run: dict[str, Any] | None  # the record of the last `classify` run
    file_count: int  # in the catalogs; an archive counts as one file
    pending_file_count: int  # files that are not completely read
    archive_errors: list[Row]  # the `kind`, `uri` and `error` of archives and tables
    drift: list[Row]  # the label changes of `last_run`
    model_changes: list[ModelChange]


def read_store_state(store: Store) -> StoreState:
    """Read the run records, catalogs and shard metadata of `store`."""
    last_run = _find_last_classify_run(store)
    summary = Summary()
    drift_accumulator = DriftAccumulator(store.read_settings()["tasks"])
    for catalog_summary, shard_metadata in read_concurrently(
        partial(_summarize_catalog, store), store.list_catalogs()
    ):
        summary += catalog_summary
        for metadata in shard_metadata:
            drift_accumulator.add_shard(metadata)
            writer_run_id = metadata.task.get("name", [None])[0]
            if last_run and writer_run_id == last_run["run"]:
                # `did` is the serialized Summary of the task that wrote the shard.
                summary.counts.update(Summary.deserialize(metadata.task["did"]).counts)

    errors_by_kind = {
        "corrupt": summary.lists["damaged"],
        "not opened": summary.list_unopened_files(),
        "not read": last_run.get("counts", {}).get("unread_archives", []) if last_run else [],
    }
    if last_run and last_run["state"] in ("finished", "incomplete"):
        drift = last_run["drift"]
    else:
        # The record of an interrupted run is partial or empty, so its drift is summed from the shards.
        drift = summary.to_dict()["drift"]
    return StoreState(
        last_run=last_run,
        file_count=summary.counts["files",],
        pending_file_count=summary.counts["pending_files",],
        archive_errors=[
            error | {"kind": kind} for kind, errors in errors_by_kind.items() for error in errors
        ],
        drift=drift,
        model_changes=drift_accumulator.summarize_changes(),
    )


def _find_last_classify_run(store: Store) -> dict[str, Any] | None:
    active_run, ended_runs = read_latest_runs(store, MAX_RUNS_SEARCHED)
    return next((run for run in (active_run, *ended_runs) if run and run["command"] == "classify"), None)


def _summarize_catalog(store: Store, catalog: str) -> tuple[Summary, list[ShardMetadata]]:
    """Return the file counts and errors of `catalog`, and the metadata of its shards."""
    summary = Summary()
    shard_metadata = []
    with suppress(CorruptFileError):  # the next run rebuilds a corrupt file
        entries, _ = read_catalog(store, catalog)
        uris = entries["uri"].to_pylist()
        shards = get_catalog_shards(catalog, entries) if uris else []
        pending_file_count = 0
        for shard in shards:
            row_count, metadata = read_footer(store, shard.name)
            shard_metadata.append(metadata)
            summary.add_file_errors(uris, row_count, metadata)
            if shard.split_index is None:
                pending_file_count = max(0, len(uris) - row_count - len(metadata.skipped_versions))
            elif not metadata.is_complete:
                pending_file_count = 1  # the catalog of an archive has one file
        summary.add_totals(files=len(set(uris)), pending_files=pending_file_count)
    return summary, shard_metadata
