"""Data that is read only for the previewed recordings: titles, timelines and signed URLs."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial

import pyarrow as pa

from earsift.commands.report.excerpts import Interval
from earsift.commands.report.previews import Preview
from earsift.sources import metadata
from earsift.sources.member import Row
from earsift.store.arrow_compute import conform_to_schema, is_in
from earsift.store.catalog import read_signed_urls
from earsift.store.concurrent_reads import read_concurrently
from earsift.store.layout import Store
from earsift.store.rows import Kind, Rows, open_rows, read_table_with_schema
from earsift.store.schemas import SEGMENTS_SCHEMA

_METADATA_SCHEMA = pa.schema({"id": pa.string(), "metadata": pa.string()})


def load_titles_and_timelines(previews: Sequence[Preview], rows: Rows) -> None:
    """Set the `title` and `timeline` of `previews` from the metadata and segments stored with `rows`."""
    previews_by_id = defaultdict(list)
    for preview in previews:
        previews_by_id[preview.row["id"]].append(preview)
    recording_ids = list(previews_by_id)
    shards = {preview.row["shard"] for preview in previews}

    for row in _read_rows_by_id(rows, "results", _METADATA_SCHEMA, shards, recording_ids):
        for preview in previews_by_id[row["id"]]:
            preview.title = _parse_title(row["metadata"])
    if not rows.has_table("segments"):
        return
    for segment in _read_rows_by_id(rows, "segments", SEGMENTS_SCHEMA, shards, recording_ids):
        for preview in previews_by_id[segment["id"]]:
            if preview.task and preview.task.name == segment["task"]:
                preview.timeline.append(Interval.from_segment(segment))


def read_preview_urls(previews: Sequence[Preview], store: Store) -> dict[str, str]:
    """Return the signed URLs that `store` holds for `previews`, by URI."""
    uris_by_shard = defaultdict(list)
    for preview in previews:
        uris_by_shard[preview.row["shard"]].append(preview.row["uri"])
    urls_by_uri: dict[str, str] = {}
    for shard, uris in uris_by_shard.items():
        urls_by_uri.update(read_signed_urls(store, shard, uris))
    return urls_by_uri


def _read_rows_by_id(
    rows: Rows, kind: Kind, schema: pa.Schema, shards: Collection[str], recording_ids: list[str]
) -> Iterator[Row]:
    """Yield the rows of `kind` for `recording_ids`. In a store, only `shards` are read."""
    tables: Iterator[pa.Table]
    if rows.store is None:
        tables = (conform_to_schema(table, schema) for table in open_rows(rows.url, kind).read_tables())
    else:
        get_shard_url = rows.store.get_segments_url if kind == "segments" else rows.store.get_results_url
        tables = read_concurrently(partial(read_table_with_schema, schema=schema), map(get_shard_url, shards))
    for table in tables:
        yield from table.filter(is_in(table["id"], recording_ids)).to_pylist()


def _parse_title(serialized_metadata: str | None) -> str | None:
    fields = {key.lower(): value for key, value in metadata.parse_metadata(serialized_metadata).items()}
    title = fields.get("title")
    return title.strip() if isinstance(title, str) else None
