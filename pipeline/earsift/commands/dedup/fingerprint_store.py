"""A shard's stored fingerprints: a hash table file and a sketch file, with the same rows.

Stored columns with nonstandard names:

- `sound`: the first 60 bits of the file's digest.
- `content_id`: a hash of the decoded audio, equal for identical samples in different containers.
- `round`: the generation, which numbers the run that computed the fingerprint.
- `grade`: the completeness rank that `rank_statuses` returns.
- `sounding` and `sounding_s`: the non-silent intervals and their total duration.

In the hash table's metadata, `surveyed` is the ShardSummary, `algorithm` is FINGERPRINT_VERSION, and `again`
is true if some frames were missing or corrupt, so that the next run retries the shard.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from earsift import storage
from earsift.arrays import Frames, IntArray
from earsift.commands.dedup.fingerprint import (
    FINGERPRINT_VERSION,
    Sketch,
    compute_fingerprint,
    convert_to_intervals,
)
from earsift.commands.dedup.intervals import INTERVALS_TYPE
from earsift.errors import CorruptFileError, EarsiftError
from earsift.sources.decode_member import FrameBlock
from earsift.storage.tables import detect_corruption
from earsift.store.arrow_compute import conform_to_schema, is_in
from earsift.store.blobs import read_latest_blobs
from earsift.store.duplicates import compute_recordings_hash
from earsift.store.layout import FRAMES_DIRECTORY, Store
from earsift.store.lease import StoreWriter
from earsift.store.recording_status import LABELED_STATUSES, rank_statuses
from earsift.store.results import ShardResults
from earsift.store.schemas import RECORDING_SCHEMA

HASHES_DIRECTORY = "fingerprints/hashes"
SKETCHES_DIRECTORY = "fingerprints/sketches"

_TABLE_FORMAT = 2  # format 1 lacks content_id, sounding, codec and duration_s; its fingerprints are reused
_RESULT_COLUMNS = ("id", "digest", "sound", "duration_s", "codec", "bandwidth_hz", "bytes")
_ROW_GROUP_BYTES = 128 << 10  # small, because sketches are read by random access
_ROW_BITS = 32
_FINGERPRINT_SCHEMA = pa.schema(  # of a shard's recordings with one digest, only the first has these
    {"round": pa.int32(), "sounding_s": pa.float32(), "hashes": pa.binary(), "sketch": pa.large_binary()}
)

_StoredFingerprints = dict[int, dict[str, Any]]  # by `sound`: _FINGERPRINT_SCHEMA and `content_id`


class ShardSummary(NamedTuple):
    """The state of a shard's fingerprints. It is stored as a JSON list, so the field order is a format."""

    revision: str | None  # of the shard's results
    signature: str  # a hash of the shard's recordings, without their labels
    counts: dict[str, int]
    hash_counts: dict[str, int]  # by generation


class CorruptFingerprintsError(Exception):
    """The argument is the URL of a corrupt file, which is recomputed once it is removed."""


@dataclass(frozen=True)
class FingerprintStore:
    """A store's fingerprints during one run. A `row_key` packs a shard index and a row index."""

    store: Store
    shards: Sequence[str]

    def read_hash_table(self, shard_index: int, columns: Sequence[str]) -> pa.Table:
        """Return `columns` of a shard's hash table, and `row_key`."""
        url = get_shard_url(self.store, HASHES_DIRECTORY, self.shards[shard_index])
        with _report_corruption(url):
            table = storage.read_table(url, columns).replace_schema_metadata()
        return table.append_column("row_key", pa.array((shard_index << _ROW_BITS) + np.arange(len(table))))

    def read_sketches(self, row_keys: IntArray) -> dict[int, dict[str, Any]]:
        """Return the `sound`, `content_id` and `sketch` for each of `row_keys`."""
        rows_by_key: dict[int, dict[str, Any]] = {}
        for shard_index, group in groupby(np.unique(row_keys).tolist(), get_shard_index):
            url = get_shard_url(self.store, SKETCHES_DIRECTORY, self.shards[shard_index])
            shard_keys = list(group)
            with _report_corruption(url):
                rows = _read_rows(url, np.array(shard_keys) - (shard_index << _ROW_BITS))
            rows_by_key.update(zip(shard_keys, rows, strict=True))
        return rows_by_key


def get_shard_index(row_key: Any) -> Any:
    """Return the shard index of a row key, or of an array of them."""
    return row_key >> _ROW_BITS


def get_shard_url(store: Store, directory: str, shard: str) -> str:
    """Return the URL of a shard's file in `directory`."""
    return store.get_url(directory, f"{shard}.parquet")


def truncate_digest(digest: str) -> int:
    """Return the first 60 bits of a hexadecimal `digest`, which fit a signed 64-bit column."""
    return int(digest[:15], 16)


def read_shard_summary(shard: str, store: Store) -> ShardSummary | None:
    """Return the stored summary, or None if the shard's fingerprints need an update."""
    with suppress(FileNotFoundError, CorruptFileError):
        metadata = storage.get_table_metadata(
            storage.read_table(get_shard_url(store, HASHES_DIRECTORY, shard), [])
        )
        summary = ShardSummary(*metadata["surveyed"])
        if (
            metadata["algorithm"] == FINGERPRINT_VERSION
            and metadata.get("format") == _TABLE_FORMAT
            and not metadata["again"]
            and summary.revision == storage.get_revision(store.get_results_url(shard))
            and storage.exists(get_shard_url(store, SKETCHES_DIRECTORY, shard))
        ):
            return summary
    return None


def update_shard(shard: str, writer: StoreWriter, generation: int) -> tuple[str, ShardSummary, list[str]]:
    """Fingerprint new recordings and discard removed ones. Return `shard`, its summary and any warnings."""
    store = writer.store
    results = ShardResults.read(store, shard)
    if results.corruption_messages:
        raise EarsiftError(f"{results.corruption_messages[0]}; classify again to remake it")
    all_rows = conform_to_schema(results.rows, RECORDING_SCHEMA)
    rows = all_rows.filter(all_rows["digest"].is_valid())
    rows = rows.append_column("sound", pa.array(map(truncate_digest, rows["digest"].to_pylist()), pa.int64()))
    labeled_rows = rows.filter(is_in(rows["status"], LABELED_STATUSES))

    fingerprints = _read_fingerprints(store, shard)
    reused_count = len(fingerprints)
    warnings = []
    frame_urls = [
        store.get_url(FRAMES_DIRECTORY, name) for name in results.metadata.blobs.get(FRAMES_DIRECTORY, [])
    ]
    try:
        _add_fingerprints(fingerprints, labeled_rows, frame_urls, generation)
    except CorruptFileError as error:
        warnings.append(str(error))

    available = [fingerprints[key] for key in labeled_rows["sound"].to_pylist() if key in fingerprints]
    counts = {
        "recordings": len(all_rows),
        "compared": sum(bool(fingerprint["hashes"]) for fingerprint in available),
        "fingerprinted": len(fingerprints) - reused_count,
        "without_frames": len(labeled_rows) - len(available),
        "sampled": int(is_in(all_rows["status"], LABELED_STATUSES).sum()) - len(labeled_rows),
    }
    table = _build_table(rows, fingerprints)
    hash_counts = Counter[str]()
    for row in table.select(["round", "hashes"]).drop_null().to_pylist():
        hash_counts[str(row["round"])] += len(row["hashes"]) // 4
    summary = ShardSummary(results.revision, compute_recordings_hash(all_rows), counts, dict(hash_counts))
    needs_retry = bool(frame_urls and counts["without_frames"])
    _write_shard(writer, shard, table, {"surveyed": summary, "again": needs_retry})
    return shard, summary, warnings


@contextmanager
def _report_corruption(url: str) -> Iterator[None]:
    try:
        yield
    except CorruptFileError:
        raise CorruptFingerprintsError(url) from None


def _read_rows(url: str, row_indices: IntArray) -> list[dict[str, Any]]:
    with detect_corruption(url), storage.open_reader(url) as file:
        parquet = pq.ParquetFile(file, page_checksum_verification=True)
        group_size = parquet.metadata.row_group(0).num_rows
        groups, inverse = np.unique(row_indices // group_size, return_inverse=True)
        table = parquet.read_row_groups(groups.tolist(), use_threads=False)
        return table.take(inverse * group_size + row_indices % group_size).to_pylist()


def _read_fingerprints(store: Store, shard: str) -> _StoredFingerprints:
    try:
        hashes = storage.read_table(get_shard_url(store, HASHES_DIRECTORY, shard))
        sketches = storage.read_table(get_shard_url(store, SKETCHES_DIRECTORY, shard))
    except FileNotFoundError, CorruptFileError:
        return {}
    is_current = storage.get_table_metadata(hashes)["algorithm"] == FINGERPRINT_VERSION
    if not is_current or not hashes["sound"].equals(sketches["sound"]):
        return {}
    table = hashes.append_column("sketch", sketches["sketch"]).filter(hashes["round"].is_valid())
    schema = pa.schema([*_FINGERPRINT_SCHEMA, ("content_id", pa.int64())])
    return dict(zip(table["sound"].to_pylist(), conform_to_schema(table, schema).to_pylist(), strict=True))


def _add_fingerprints(
    fingerprints: _StoredFingerprints, rows: pa.Table, frame_urls: list[str], generation: int
) -> None:
    """Compute the fingerprints and content IDs of `rows` that `fingerprints` lacks, from stored frames."""

    def is_complete(row: dict[str, Any]) -> bool:
        return fingerprints.get(row["sound"], {}).get("content_id") is not None

    columns = ["id", "version", "sound", "sample_rate", "channels", "duration_s"]
    pending_rows = {row["id"]: row for row in rows.select(columns).to_pylist() if not is_complete(row)}
    blobs = read_latest_blobs(frame_urls, {row["id"]: row["version"] for row in pending_rows.values()})
    for recording_id, blocks in groupby(map(FrameBlock.from_row, blobs), lambda block: block.id):
        row = pending_rows[recording_id]
        if is_complete(row):
            continue
        sample_count = round(row["duration_s"] * (row["sample_rate"] or 0))
        hasher = hashlib.sha256(repr((row["sample_rate"], row["channels"], sample_count)).encode())
        frame_blocks = _hash_frames((block.frames for block in blocks), hasher)
        if row["sound"] in fingerprints:
            for _ in frame_blocks:
                pass
        else:
            fingerprint = compute_fingerprint(frame_blocks)
            fingerprints[row["sound"]] = {
                "round": generation,
                "sounding_s": fingerprint.non_silent_s,
                "hashes": fingerprint.hashes.tobytes(),
                "sketch": fingerprint.sketch,
            }
        fingerprints[row["sound"]]["content_id"] = truncate_digest(hasher.hexdigest())


def _hash_frames(frame_blocks: Iterable[Frames], hasher: Any) -> Iterator[Frames]:
    """Yield `frame_blocks`, and add each to `hasher`."""
    for frames in frame_blocks:
        hasher.update(frames.data)
        yield frames


def _build_table(rows: pa.Table, fingerprints: _StoredFingerprints) -> pa.Table:
    digest_keys = rows["sound"].to_pylist()
    content_ids = [fingerprints.get(key, {}).get("content_id") or key for key in digest_keys]
    unassigned_fingerprints = dict(fingerprints)
    row_fingerprints = [unassigned_fingerprints.pop(key, {}) for key in digest_keys]
    non_silent_intervals = [
        convert_to_intervals(Sketch.from_bytes(fingerprint["sketch"]).is_non_silent) if fingerprint else None
        for fingerprint in row_fingerprints
    ]
    columns = {name: rows[name] for name in _RESULT_COLUMNS}
    columns["grade"] = rank_statuses(rows["status"]).astype(np.int8)
    columns["content_id"] = pa.array(content_ids, pa.int64())
    columns["sounding"] = pa.array(non_silent_intervals, INTERVALS_TYPE)
    for field in _FINGERPRINT_SCHEMA:
        values = [fingerprint.get(field.name) for fingerprint in row_fingerprints]
        columns[field.name] = pa.array(values, field.type)
    return pa.table(columns)


def _write_shard(writer: StoreWriter, shard: str, table: pa.Table, metadata: dict[str, Any]) -> None:
    """Write the hash table last. Its metadata is outdated until then, so a killed task is repeated."""
    sketches = table.select(["sound", "content_id", "sketch"])
    sink = pa.BufferOutputStream()
    pq.write_table(
        sketches,
        sink,
        row_group_size=max(1, _ROW_GROUP_BYTES * len(sketches) // max(1, sketches.nbytes)),
        compression="none",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    writer.write(get_shard_url(writer.store, SKETCHES_DIRECTORY, shard), sink.getvalue().to_pybytes())
    metadata = metadata | {"algorithm": FINGERPRINT_VERSION, "format": _TABLE_FORMAT}
    hash_table_bytes = storage.serialize_table(table.drop_columns("sketch"), metadata)
    writer.write(get_shard_url(writer.store, HASHES_DIRECTORY, shard), hash_table_bytes)
