"""Building the examples of a label table, and describing the rows that are skipped."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earsift import storage
from earsift.arrays import IntArray
from earsift.audio.features.frames import FRAME_SETTINGS
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.commands.dataset.partitions import (
    Partition,
    PartitionContents,
    attach_cached_frames,
    extract_partition,
    read_partition,
    split_partitions,
    stat_recordings,
)
from earsift.progress import Progress
from earsift.sources.labels import LabelTable
from earsift.store.layout import Store
from earsift.store.recording_status import LABELED_STATUSES


def extract_examples(
    table: LabelTable, context: TaskContext, *, relative_cost: float, labels: Sequence[str] | None = None
) -> tuple[Examples, list[dict[str, Any]]]:
    """Return one example per row of `table`, and a description of each row that is unusable.

    `relative_cost` is the CPU time of the caller's later steps divided by that of decoding the audio.
    `labels` sets the order of the classes, which is alphabetical by default.
    """
    directory = context.get_cache_url("frames", FRAME_SETTINGS.name)
    partitions = list(split_partitions(stat_recordings(table, context.runner), directory))
    contents = _extract_partitions(partitions, context, relative_cost)

    results = sorted(result for manifest, _ in contents for result in manifest.results)
    frame_hashes = {example: value for _, hashes in contents for example, value in hashes.items()}
    label_names = labels or sorted(table.rows["label"].unique().to_pylist())
    row_count = len(results)
    examples = Examples(
        labels=tuple(label_names),
        label=np.asarray(pc.index_in(table.rows["label"], pa.array(label_names)), np.int64),
        group=_encode_column(table, "group"),
        source=_encode_column(table, "source"),
        fold=np.zeros(row_count, np.int64),
        row=np.arange(row_count),
        duration_s=np.array([result.duration_s for result in results], float),
        is_augmented=np.zeros(row_count, bool),
        is_usable=np.array([result.status in LABELED_STATUSES for result in results], bool),
        frame_hash=np.array([frame_hashes.get(example, 0) for example in range(row_count)], np.int64),
        partitions=tuple(
            storage.join(directory, manifest.file_name) for manifest, _ in contents if manifest.file_name
        ),
    )
    skipped_rows = [
        describe_skipped_row(table, result.example_index, result.status, result.error)
        for result in results
        if result.status not in LABELED_STATUSES
    ]
    return examples, skipped_rows


def _extract_partitions(
    partitions: list[Partition], context: TaskContext, relative_cost: float
) -> list[PartitionContents]:
    """Return the contents of each of `partitions`, extracting those that no earlier run has completed."""
    runner = context.runner
    contents_by_url = context.read_cached_files(
        [partition.manifest_url for partition in partitions], read_partition
    )
    pending = [partition for partition in partitions if partition.manifest_url not in contents_by_url]
    pending_cost_s = sum(partition.decode_cost_s for partition in pending)
    runner.expect_work(
        pending_cost_s + relative_cost * sum(partition.decode_cost_s for partition in partitions)
    )

    pending = attach_cached_frames(pending, Store(context.store_url), runner)
    progress = Progress("decoding", pending_cost_s)
    for partition, contents in runner.map("extract", extract_partition, pending):
        contents_by_url[partition.manifest_url] = contents
        results = contents.manifest.results
        progress.advance(partition.decode_cost_s, len(results), sum(result.duration_s for result in results))
    return [contents_by_url[partition.manifest_url] for partition in partitions]


def _encode_column(table: LabelTable, column: str) -> IntArray:
    """Return an integer code for each value of `column`, or zeros if `table` has no such column."""
    if column not in table.rows.column_names:
        return np.zeros(len(table.rows), np.int64)
    return np.asarray(table.rows[column].fill_null("").combine_chunks().dictionary_encode().indices, np.int64)


def describe_skipped_row(table: LabelTable, row_index: int, status: str, error: str | None) -> dict[str, Any]:
    """Return one entry of `left_out`, the list of skipped rows in a model card or an evaluation."""
    (row,) = table.rows.slice(row_index, 1).to_pylist()
    return {"row": row["line"], "path": row["uri"], "member": row["member"], "status": status, "error": error}


def format_skipped_row(entry: Mapping[str, Any]) -> str:
    """Return the line number, path and error of a `left_out` entry as one line."""
    location = entry["path"]
    if entry["member"]:
        location += f" [{entry['member']}]"
    return f"line {entry['row']}, {location!r}: {entry['error'] or entry['status']}"
