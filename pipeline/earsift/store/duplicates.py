"""The table `copies` that `dedup` writes to a store, and whether it is current.

Each row has the `id` of a duplicate, the preferred recording (`copy_of`), and the fraction of the duplicate's
non-silent audio that also occurs in that recording (`overlap`).
"""

import hashlib
from typing import Any, Literal

import pyarrow as pa

from earsift import storage
from earsift.errors import CorruptFileError, EarsiftError
from earsift.store.layout import Store
from earsift.store.results import read_rows

DUPLICATES_TABLE_SCHEMA = pa.schema({"id": pa.string(), "copy_of": pa.string(), "overlap": pa.float64()})
DEDUP_DIRECTORIES = ("copies", "fingerprints")
_SIGNATURE_COLUMNS = ("id", "digest", "status")


def get_duplicates_url(store: Store, shard: str) -> str:
    """Return the URL of a shard's table of duplicates."""
    return store.get_url("copies", f"{shard}.parquet")


def get_record_url(store: Store) -> str:
    """Return the URL of the file that `dedup` writes last, with each shard's revision and row hash."""
    return store.get_url("fingerprints", "dedup.json")


def compute_recordings_hash(rows: pa.Table) -> str:
    """Return a hash that depends on the recordings in `rows`, and not on their labels."""
    if not len(rows):
        return ""
    columns = (rows[name].to_pylist() for name in _SIGNATURE_COLUMNS)
    recordings = sorted(map(repr, zip(*columns, strict=True)))
    return hashlib.sha256("".join(recordings).encode()).hexdigest()[:16]


def read_duplicates_table(store: Store, shard: str) -> pa.Table:
    """Return the duplicates in `shard`, except those whose bytes have changed since `dedup`."""
    try:
        duplicates = storage.read_table(get_duplicates_url(store, shard))
    except FileNotFoundError:
        return DUPLICATES_TABLE_SCHEMA.empty_table()
    except CorruptFileError as error:
        raise EarsiftError(f"{error}; run dedup again to remake it") from None
    current_files = set(zip(*read_rows(store, [shard], ["id", "digest"]).to_pydict().values(), strict=True))
    stored_files = zip(
        duplicates["id"].to_pylist(), storage.get_table_metadata(duplicates)["digests"], strict=True
    )
    is_unchanged = pa.array([file in current_files for file in stored_files], pa.bool_())
    return duplicates.filter(is_unchanged).replace_schema_metadata()


def get_dedup_state(store: Store) -> Literal["none", "current", "stale"]:
    """Return "stale" if a recording was added, removed or changed since the last complete `dedup`."""
    record = _read_record(store)
    if record is None:
        return "stale" if storage.list_names(store.get_url("copies")) else "none"
    for shard in {*store.list_shards(), *record["shards"]}:
        revision, signature = record["shards"].get(shard, ("", ""))
        is_rewritten = storage.get_revision(store.get_results_url(shard)) != revision
        if (
            is_rewritten
            and compute_recordings_hash(read_rows(store, [shard], _SIGNATURE_COLUMNS)) != signature
        ):
            return "stale"
    return "current"


def _read_record(store: Store) -> dict[str, Any] | None:
    try:
        return storage.read_json(get_record_url(store))
    except FileNotFoundError, CorruptFileError:
        return None
