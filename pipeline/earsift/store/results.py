"""Reading and publishing a shard's results, segments and utterances."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from earsift import storage
from earsift.errors import CorruptFileError
from earsift.storage.tables import detect_corruption
from earsift.store.arrow_compute import conform_to_schema, is_in
from earsift.store.layout import Store, StoreContents
from earsift.store.lease import StoreWriter
from earsift.store.schemas import RECORDING_SCHEMA, IntervalTables
from earsift.store.shard_metadata import ShardMetadata
from earsift.store.transactions import write_atomically


@dataclass(frozen=True)
class ShardResults:
    """A snapshot of a shard's results. A task can replace them only while `revision` is current."""

    shard: str
    rows: pa.Table
    metadata: ShardMetadata
    revision: str | None  # None if the shard has no results file
    corruption_messages: list[str] = field(default_factory=list)  # one for each corrupt file that was read

    @property
    def next_blob_name(self) -> str:
        """The file name of the shard's next frames and vectors."""
        return f"{self.shard}-{self.metadata.generation}.parquet"

    @classmethod
    def read(cls, store: Store, shard: str) -> ShardResults:
        """Read the results of `shard`. A missing or corrupt file gives no rows."""
        url = store.get_results_url(shard)
        revision = storage.get_revision(url)
        if revision is None:
            return cls(shard, RECORDING_SCHEMA.empty_table(), ShardMetadata(), None)
        try:
            with detect_corruption(url):
                rows = storage.read_table(url)
                return cls(shard, rows, ShardMetadata.from_table(rows), revision)
        except CorruptFileError as error:
            return cls(shard, RECORDING_SCHEMA.empty_table(), ShardMetadata(), revision, [str(error)])

    def read_intervals(self, store: Store, kinds: Iterable[str]) -> IntervalTables:
        """Read the interval tables of these `kinds`.

        A table is omitted if it is missing or corrupt, or if its fingerprint (content hash) differs from
        the one in `metadata`, as when a run was killed between writing the table and writing the results.
        """
        intervals = {}
        for kind in kinds:
            expected_fingerprint = getattr(self.metadata, kind)
            if not expected_fingerprint:
                continue
            try:
                with suppress(FileNotFoundError):
                    table = storage.read_table(store.get_table_url(kind, self.shard))
                    if storage.get_table_metadata(table).get("fingerprint") == expected_fingerprint:
                        intervals[kind] = table
            except CorruptFileError as error:
                self.corruption_messages.append(str(error))
        return intervals

    def replace(
        self,
        writer: StoreWriter,
        rows: pa.Table,
        metadata: ShardMetadata,
        intervals: IntervalTables | None = None,
    ) -> None:
        """Publish `intervals`, if given, and then `rows`. Raise `WriteConflictError` if `revision` is old."""
        contents_by_url = serialize_shard(writer.store, self.shard, rows, metadata, intervals or {})
        results_url = writer.store.get_results_url(self.shard)
        results_content = contents_by_url.pop(results_url)
        for url, content in contents_by_url.items():
            writer.write(url, content)
        writer.replace(results_url, results_content, self.revision)

    def replace_atomically(
        self, writer: StoreWriter, rows: pa.Table, metadata: ShardMetadata, intervals: IntervalTables
    ) -> None:
        """Publish `rows` and `intervals` in one transaction, for callers that cannot recompute intervals."""
        results_url = writer.store.get_results_url(self.shard)
        if storage.get_revision(results_url) != self.revision:
            raise storage.WriteConflictError(f"another writer has changed {results_url}")
        contents_by_url = serialize_shard(writer.store, self.shard, rows, metadata, intervals)
        write_atomically(writer, self.shard, contents_by_url)


def serialize_shard(
    store: Store, shard: str, rows: pa.Table, metadata: ShardMetadata, intervals: IntervalTables
) -> dict[str, bytes]:
    """Return the contents of a shard's files by URL, in the order of publication: intervals, then results."""
    contents_by_url = {}
    fingerprints: dict[str, Any] = {}
    for kind, table in intervals.items():
        fingerprint = hashlib.sha256(storage.serialize_table(table)).hexdigest()[:16]
        fingerprints[kind] = fingerprint
        contents_by_url[store.get_table_url(kind, shard)] = storage.serialize_table(
            table, {"fingerprint": fingerprint}
        )
    metadata = replace(metadata, **fingerprints)
    contents_by_url[store.get_results_url(shard)] = storage.serialize_table(rows, metadata.to_dict())
    return contents_by_url


def concatenate_rows(shard_results: Sequence[ShardResults]) -> pa.Table:
    """Return the rows of `shard_results` as one table, with the union of their columns."""
    tables = [results.rows for results in shard_results] or [RECORDING_SCHEMA.empty_table()]
    return pa.concat_tables(tables, promote_options="default")


def read_rows(store: Store, shards: Sequence[str], columns: Sequence[str] | None = None) -> pa.Table:
    """Read the rows of `shards` as one table, skipping missing and corrupt results."""
    tables = [RECORDING_SCHEMA.empty_table().select(columns or RECORDING_SCHEMA.names)]
    for shard in shards:
        with suppress(FileNotFoundError, CorruptFileError):
            tables.append(storage.read_table(store.get_results_url(shard), columns))
    return pa.concat_tables(tables, promote_options="default")


def concatenate_intervals(tables: list[pa.Table]) -> pa.Table:
    """Concatenate the interval `tables`, and sort them by recording, task and start time."""
    table = pa.concat_tables(tables)
    sort_columns = [name for name in ("uri", "member", "id", "task", "start_s") if name in table.column_names]
    return table.sort_by([(name, "ascending") for name in sort_columns]).combine_chunks()


def select_intervals(
    intervals: IntervalTables, ids: pa.ChunkedArray, contents: StoreContents
) -> IntervalTables:
    """Return the `intervals` of the recordings in `ids`, with only the tasks and columns of `contents`."""
    selected = {}
    for kind, table in intervals.items():
        table = conform_to_schema(table.filter(is_in(table["id"], ids)), contents.interval_schemas[kind])
        if kind == "segments":
            table = table.filter(is_in(table["task"], contents.tasks))
        selected[kind] = table
    return selected
