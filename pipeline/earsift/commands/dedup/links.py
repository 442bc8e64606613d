"""Links: the stored alignments of pairs of recordings, which later runs reuse."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from earsift import storage
from earsift.cluster.runner import Future, Runner
from earsift.commands.dedup.align import align_sketches
from earsift.commands.dedup.fingerprint import FINGERPRINT_VERSION, Sketch
from earsift.commands.dedup.fingerprint_store import FingerprintStore
from earsift.commands.dedup.intervals import INTERVALS_TYPE
from earsift.errors import CorruptFileError
from earsift.store.layout import Store
from earsift.store.lease import StoreWriter

LINK_SCHEMA = pa.schema(  # two content IDs, first < second, and their Alignment
    {
        "first": pa.int64(),
        "second": pa.int64(),
        "first_overlap": pa.float64(),
        "second_overlap": pa.float64(),
        "matches": pa.list_(pa.struct({"offset_s": pa.float64(), "intervals": INTERVALS_TYPE})),
    }
)

_LINK_FORMAT = 2  # increment when alignment changes; format 1 has no matches
_PAIRS_PER_BATCH = 256  # a batch's sketches take 600 MB of memory if every recording is an hour long
_MAX_PAIRS_PER_TASK = 2048
_CPU_SECONDS_PER_PAIR = 2e-3


def get_links_url(store: Store) -> str:
    """Return the URL of the store's links."""
    return store.get_url("fingerprints", "links.parquet")


def read_links(store: Store) -> pa.Table:
    """Read the stored links. Without a usable file the table is empty, so everything is matched again."""
    try:
        links = storage.read_table(get_links_url(store))
    except FileNotFoundError, CorruptFileError:
        return LINK_SCHEMA.empty_table()
    metadata = storage.get_table_metadata(links)
    if metadata["algorithm"] != FINGERPRINT_VERSION or metadata.get("format") != _LINK_FORMAT:
        return LINK_SCHEMA.empty_table()
    return links


def get_matched_generation(links: pa.Table) -> int:
    """Return the generation up to which all fingerprints have been matched with each other."""
    return storage.get_table_metadata(links).get("round", 0)


def write_links(links: pa.Table, writer: StoreWriter, matched_generation: int) -> None:
    """Replace the stored links."""
    metadata = {"algorithm": FINGERPRINT_VERSION, "format": _LINK_FORMAT, "round": matched_generation}
    writer.write(get_links_url(writer.store), storage.serialize_table(links, metadata))


def submit_alignments(
    runner: Runner,
    pair_tables: list[Future[pa.Table]],
    fingerprints: Future[FingerprintStore],
    *,
    include_unmatched: bool,
) -> list[Future[pa.Table]]:
    """Align the pairs on the workers, and return tables of LINK_SCHEMA."""
    size_futures = [runner.submit("count", len, table) for table in pair_tables]
    sizes = [future.result() for future in size_futures]
    runner.expect_work(sum(sizes) * _CPU_SECONDS_PER_PAIR)
    pairs_per_task = min(_MAX_PAIRS_PER_TASK, sum(sizes) // (4 * runner.worker_count) + _PAIRS_PER_BATCH // 8)
    task_inputs = [
        (table, slice(start, start + pairs_per_task))
        for table, size in zip(pair_tables, sizes, strict=True)
        for start in range(0, size, pairs_per_task)
    ]
    if not task_inputs:
        return []
    task = _align_all_pairs if include_unmatched else _align_matching_pairs
    futures = (runner.submit("align", task, table, rows, fingerprints) for table, rows in task_inputs)
    return runner.wait_with_progress("aligning", len(task_inputs), futures)


def align_pairs(pairs: pa.Table, fingerprints: FingerprintStore, id_column: str) -> Iterator[dict[str, Any]]:
    """Yield a row of LINK_SCHEMA for each pair of row keys. `id_column` names the sketches' content ID."""
    for batch in pairs.to_batches(_PAIRS_PER_BATCH):
        row_keys = np.column_stack([column.to_numpy() for column in batch.columns])
        sketches = fingerprints.read_sketches(row_keys.ravel())
        for pair in row_keys.tolist():
            first, second = sorted((sketches[key] for key in pair), key=lambda row: row[id_column])
            if first[id_column] == second[id_column]:
                continue
            alignment = align_sketches(
                Sketch.from_bytes(first["sketch"]), Sketch.from_bytes(second["sketch"])
            )
            yield {
                "first": first[id_column],
                "second": second[id_column],
                "first_overlap": alignment.overlaps[0],
                "second_overlap": alignment.overlaps[1],
                "matches": [
                    {"offset_s": match.offset_s, "intervals": match.intervals} for match in alignment.matches
                ],
            }


def _align_all_pairs(pairs: pa.Table, rows: slice, fingerprints: FingerprintStore) -> pa.Table:
    return pa.Table.from_pylist(list(align_pairs(pairs[rows], fingerprints, "content_id")), LINK_SCHEMA)


def _align_matching_pairs(pairs: pa.Table, rows: slice, fingerprints: FingerprintStore) -> pa.Table:
    links = [link for link in align_pairs(pairs[rows], fingerprints, "content_id") if link["matches"]]
    return pa.Table.from_pylist(links, LINK_SCHEMA)
