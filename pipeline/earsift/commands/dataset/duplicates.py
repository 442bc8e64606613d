"""Preventing leakage: identical recordings are never in different folds or in different splits."""

import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.commands.dataset.extract import describe_skipped_row, extract_examples
from earsift.commands.dataset.partitions import stat_recordings
from earsift.errors import UsageError
from earsift.redaction import redact
from earsift.sources.labels import LabelTable, read_labels

log = logging.getLogger(__name__)

_MAX_WARNINGS = 5


def merge_duplicate_groups(examples: Examples, table: LabelTable) -> Examples:
    """Merge the groups that hold duplicates of one recording, and warn if their labels differ."""
    examples_by_hash = defaultdict(list)
    for example in np.flatnonzero(examples.is_usable).tolist():
        examples_by_hash[examples.frame_hash[example]].append(example)
    duplicate_sets = [indices for indices in examples_by_hash.values() if len(indices) > 1]
    if not duplicate_sets:
        return examples
    _warn_of_label_conflicts(duplicate_sets, examples, table)

    pairs = np.array([(indices[0], other) for indices in duplicate_sets for other in indices[1:]])
    first_groups, other_groups = examples.group[pairs.T]
    cross_group_count = int((first_groups != other_groups).sum())
    if cross_group_count:
        log.warning("%d recordings duplicate one in another group; the groups are merged", cross_group_count)
    group_count = examples.group.max() + 1
    graph = coo_array((np.ones(len(pairs)), (first_groups, other_groups)), shape=(group_count, group_count))
    _, merged_groups = connected_components(graph, directed=False)
    return replace(examples, group=merged_groups[examples.group].astype(np.int64))


def _warn_of_label_conflicts(duplicate_sets: list[list[int]], examples: Examples, table: LabelTable) -> None:
    conflicts = [indices for indices in duplicate_sets if len(set(examples.label[indices])) > 1]
    for indices in conflicts[:_MAX_WARNINGS]:
        rows = table.rows.take(examples.row[indices]).to_pylist()
        first_lines = {row["label"]: row["line"] for row in reversed(rows)}
        labels = " and ".join(f"{label!r} on line {line}" for label, line in sorted(first_lines.items()))
        log.warning("duplicates of %r have different labels: %s", redact(rows[0]["path"]), labels)
    if len(conflicts) > _MAX_WARNINGS:
        log.warning("%d recordings in total have duplicates with different labels", len(conflicts))


def read_other_splits(
    labels: str | os.PathLike[str], table: LabelTable, where: Sequence[str], task: str | None
) -> LabelTable | None:
    """Return the rows of `labels` whose `split` value does not occur in the filtered `table`, if any."""
    if "split" not in table.rows.column_names or not where:
        return None
    conditions = [f"split!={value}" for value in table.rows["split"].unique().to_pylist()]
    try:
        return read_labels(labels, conditions, task=task)
    except UsageError:  # no row matches
        return None


def exclude_leaked_examples(
    examples: Examples, table: LabelTable, other_splits: LabelTable | None, context: TaskContext
) -> tuple[Examples, list[dict[str, Any]]]:
    """Exclude the examples that have a duplicate in `other_splits`, and describe each as a skipped row."""
    if other_splits is None:
        return examples, []
    candidate_rows = _find_duplicate_candidates(table, other_splits, context)
    if not candidate_rows:
        return examples, []
    candidate_table = replace(other_splits, rows=other_splits.rows.take(candidate_rows))
    candidates, _ = extract_examples(candidate_table, context, relative_cost=0)
    candidate_lines = candidate_table.rows["line"].to_numpy()[candidates.is_usable]
    lines_by_hash = dict(zip(candidates.frame_hash[candidates.is_usable], candidate_lines, strict=True))

    is_leaked = examples.is_usable & np.isin(examples.frame_hash, list(lines_by_hash))
    skipped_rows = []
    for row_index in np.flatnonzero(is_leaked).tolist():
        error = f"it is a copy of line {lines_by_hash[examples.frame_hash[row_index]]}, in another split"
        skipped_rows.append(describe_skipped_row(table, row_index, "copy", error))
    return examples.select(~is_leaked), skipped_rows


def _find_duplicate_candidates(
    table: LabelTable, other_splits: LabelTable, context: TaskContext
) -> list[int]:
    """Return the indices of the rows of `other_splits` that may have the same bytes as a row of `table`."""
    # Equal bytes imply an equal size, but the size of an archive member is unknown.
    recordings = stat_recordings(table, context.runner)
    sizes = {recording.size for recording in recordings}
    has_members = any(recording.member for recording in recordings)
    return sorted(
        other.example_index
        for other in stat_recordings(other_splits, context.runner)
        if has_members or other.member or other.size in sizes
    )
