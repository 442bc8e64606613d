"""The rows of a run's inputs, written to the `--out` file or returned in memory."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from earsift import storage
from earsift.commands.classify.plan import ClassifyPlan
from earsift.commands.classify.scan.selection import InputSelection
from earsift.commands.outputs import check_output
from earsift.redaction import redact
from earsift.sources.metadata import redact_metadata_column
from earsift.storage.overwrite import is_table
from earsift.storage.tables import write_rows
from earsift.store.arrow_compute import conform_to_schema, is_in
from earsift.store.catalog import Shard, read_entries
from earsift.store.output_tables import RUN_HASH_KEY, get_interval_table_url
from earsift.store.recording_status import TRANSIENT_STATUSES
from earsift.store.schemas import INTERVAL_KINDS
from earsift.version import __version__

log = logging.getLogger(__name__)

# With the model names, these columns determine a recording's segments and utterances.
_RUN_HASH_COLUMNS = ("id", "digest", "status", "bytes", "duration_s")


def check_outputs(
    out: str,
    selection: InputSelection,
    store: str | os.PathLike[str] | None,
    interval_kinds: Iterable[str] = (),
) -> None:
    """Raise UsageError unless `out` and its tables of `interval_kinds` may be written.

    The output of an earlier run may be replaced even if it is in an input directory.
    """
    list_names = [source.name for source in selection.inputs if source.kind == "list"]
    for url in (out, *(get_interval_table_url(out, kind) for kind in interval_kinds)):
        check_output(url, is_table, inputs=list_names, store=store)


def write_tables(plan: ClassifyPlan, shards: list[Shard], out: str, summary: dict[str, Any]) -> None:
    """Write the rows to `out` and their intervals next to it, unless all rows failed and `out` exists."""
    if not summary["status"].keys() - set(TRANSIENT_STATUSES) and storage.exists(out):
        summary["shortfall"].append(f"no recording was read, so {redact(out)} stays as it was")
        return
    run_hash = hashlib.sha256(
        repr([__version__, plan.contents.model_names, *plan.contents.interval_schemas]).encode()
    )

    def update_run_hash(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            columns = [batch[name].cast(pa.string()) for name in _RUN_HASH_COLUMNS]
            lines = pc.binary_join_element_wise(*columns, "\n", ",", null_handling="replace")
            run_hash.update("".join(lines.to_pylist()).encode())
            yield batch

    def get_footer() -> dict[bytes, str]:
        return {RUN_HASH_KEY: run_hash.hexdigest()}

    (results_schema, results), *interval_tables = _read_tables(plan, shards)
    write_rows(update_run_hash(results), results_schema, out, get_footer)
    for kind, (schema, batches) in zip(plan.contents.interval_schemas, interval_tables, strict=True):
        write_rows(batches, schema, get_interval_table_url(out, kind), get_footer)
    for kind in INTERVAL_KINDS:
        url = get_interval_table_url(out, kind)
        if kind not in plan.contents.interval_schemas and storage.exists(url):
            log.warning("%s is from an earlier run; this one made no %s", redact(url), kind)


def collect_tables(plan: ClassifyPlan, shards: list[Shard]) -> list[pa.Table]:
    """Return the results, followed by the segments and utterances if the store has them."""
    return [pa.Table.from_batches(batches, schema) for schema, batches in _read_tables(plan, shards)]


def _read_tables(
    plan: ClassifyPlan, shards: list[Shard]
) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    """Yield the schema and the lazily read batches of the results, and then of each table of intervals."""
    store = plan.writer.store

    def read_batches(get_shard_url: Callable[[str], str], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        for shard in shards:
            entries = read_entries(store, shard)
            selected_uris = entries["uri"].filter(plan.selection.match_entries(entries))
            if len(selected_uris):
                rows = storage.read_table(get_shard_url(shard.name))
                selected_rows = conform_to_schema(rows.filter(is_in(rows["uri"], selected_uris)), schema)
                yield from redact_metadata_column(selected_rows).to_batches()

    # A file version is meaningful only to the store that recorded it.
    results_schema = plan.contents.schema.remove(plan.contents.schema.get_field_index("version"))
    yield results_schema, read_batches(store.get_results_url, results_schema)
    for kind, schema in plan.contents.interval_schemas.items():
        yield schema, read_batches(partial(store.get_table_url, kind), schema)
