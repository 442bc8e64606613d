"""Idempotent tasks that write edits to the catalog."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from earsift import storage
from earsift.errors import describe_error
from earsift.sources.archives.splits import plan_splits
from earsift.storage.streams import get_validator
from earsift.store.arrow_compute import conform_to_schema, is_in
from earsift.store.catalog import (
    CATALOG_SCHEMA,
    Shard,
    get_archive_catalog_name,
    get_catalog_shards,
    read_catalog,
    remove_shards,
    write_archive_catalog,
)
from earsift.store.layout import STAGED_PREFIX
from earsift.store.lease import StoreWriter
from earsift.store.recording_status import rank_statuses
from earsift.store.results import read_rows


class ArchiveEdit(NamedTuple):
    """The outcome of updating the catalog of one archive."""

    uri: str
    catalog: str
    shards: Sequence[Shard]
    # The shards of a new version, which replace `shards` once they are read and accepted.
    staged_shards: Sequence[Shard] = ()
    removed_row_count: int = 0  # rows that were removed with the archive
    error: str | None = None  # why the archive could not be read; it keeps its rows


def update_loose_catalogs(edit_tables: list[pa.Table], writer: StoreWriter) -> list[Shard]:
    """Apply `edit_tables`, which hold every edit of their catalog files, and return the updated shards."""
    edits = pa.concat_tables(edit_tables).sort_by("catalog")
    catalog_runs = pc.run_end_encode(edits["catalog"].combine_chunks())
    shards = []
    start = 0
    for catalog, stop in zip(catalog_runs.values.to_pylist(), catalog_runs.run_ends.to_pylist(), strict=True):
        catalog_edits = edits.slice(start, stop - start)
        start = stop
        old_entries, revision = read_catalog(writer.store, catalog)
        unchanged_entries = old_entries.filter(~is_in(old_entries["uri"], catalog_edits["uri"]))
        updated_entries = conform_to_schema(
            catalog_edits.filter(pc.invert(catalog_edits["is_removed"])), CATALOG_SCHEMA
        )
        entries = pa.concat_tables([unchanged_entries, updated_entries]).sort_by("uri")
        writer.replace(writer.store.get_catalog_url(catalog), storage.serialize_table(entries), revision)
        shards += get_catalog_shards(catalog, entries)
    return shards


def update_archive_catalog(
    edit: dict[str, Any], writer: StoreWriter, target_split_bytes: int, bytes_per_worker: float
) -> ArchiveEdit:
    """Catalog a new archive, stage a changed one, or remove one that no longer exists.

    `edit` is a row of `EDIT_SCHEMA`. `bytes_per_worker` is each worker's share of the run's new input.
    """
    store = writer.store
    uri = edit["uri"]
    catalog = get_archive_catalog_name(uri)
    entries, _ = read_catalog(store, catalog)
    old_shards = get_catalog_shards(catalog, entries)
    old_rows = read_rows(store, [shard.name for shard in old_shards])
    if edit["is_removed"]:
        remove_shards(writer, [shard.name for shard in old_shards])
        writer.remove(store.get_catalog_url(catalog))
        return ArchiveEdit(uri, catalog, [], removed_row_count=len(old_rows))

    has_decoded_rows = rank_statuses(old_rows["status"]).any()
    url = edit["url"] or uri
    target_catalog = catalog
    try:
        if not get_validator(edit["version"]):
            # The listing gave no modification time or ETag. Opening the file gets one, or hashes the file.
            file, stat = storage.open_file(url)
            file.close()
            edit = edit | {"size": stat.size, "version": stat.version}
        if has_decoded_rows and entries["version"][0].as_py() != edit["version"]:
            target_catalog = STAGED_PREFIX + catalog
            entries, _ = read_catalog(store, target_catalog)
        splits = entries["span"].filter(pc.equal(entries["version"], edit["version"])).to_pylist()
        if not splits:
            worker_count = round((edit["size"] or 0) / bytes_per_worker)
            splits = plan_splits(url, edit["size"], target_split_bytes, worker_count)
    except storage.READ_ERRORS as error:
        if has_decoded_rows:
            return ArchiveEdit(uri, catalog, old_shards, error=describe_error(error))
        # Reading this split gives an `unreadable` row, and the empty version makes the next run retry.
        splits = [None]
        edit = edit | {"version": ""}

    new_entries = pa.Table.from_pylist([edit | {"span": split} for split in splits], CATALOG_SCHEMA)
    new_shards = write_archive_catalog(writer, target_catalog, new_entries)
    if target_catalog == catalog:
        return ArchiveEdit(uri, catalog, new_shards)
    return ArchiveEdit(uri, catalog, old_shards, staged_shards=new_shards)
