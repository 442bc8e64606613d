"""Grouping linked recordings into duplicates, and choosing the representative of each group.

The representative is the recording to keep. A recording is assigned only to a representative with which it
was aligned directly, so a chain of overlapping recordings does not collapse into one group.
"""

from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

import pyarrow as pa

from earsift.commands.dedup.candidates import PAIR_SCHEMA
from earsift.commands.dedup.graph import find_components
from earsift.commands.dedup.ranking import FULLY_DECODED_RANK, MIN_KEPT_FRACTION, Quality, rank_by_quality

MIN_OVERLAP_FRACTION = 0.7  # at least one of two duplicates has this fraction of its sound in the other

DUPLICATE_SCHEMA = pa.schema(
    {
        "row_key": pa.int64(),
        "id": pa.string(),
        "copy_of": pa.string(),
        "overlap": pa.float64(),
        "digest": pa.string(),
    }
)


class _Recording(NamedTuple):
    row_key: int
    id: str
    digest: str
    content_id: int
    quality: Quality


class _Assignment(NamedTuple):
    representative: _Recording
    overlap: float


class Grouping(NamedTuple):
    """The result of `group_duplicates`."""

    duplicates: pa.Table  # DUPLICATE_SCHEMA, sorted by row_key
    counts: dict[str, float]
    pending_pairs: pa.Table  # PAIR_SCHEMA: must be aligned before `duplicates` is valid


class _DuplicateGraph:
    """Links between content IDs. The IDs of removed recordings still connect the remaining ones."""

    def __init__(self, links: list[pa.Table], best_recordings: dict[int, _Recording]) -> None:
        self._overlaps: dict[tuple[int, int], float] = {}
        for table in links:
            columns = table.select(["first", "second", "first_overlap", "second_overlap"]).to_pydict()
            for first, second, first_overlap, second_overlap in zip(*columns.values(), strict=True):
                self._overlaps[first, second] = first_overlap
                self._overlaps[second, first] = second_overlap
        self.neighbors: dict[int, set[int]] = defaultdict(set)
        for first, second in self._overlaps:
            completeness_rank = best_recordings[first].quality.grade if first in best_recordings else 0
            if self._is_duplicate(first, second, completeness_rank):
                self.neighbors[first].add(second)
                self.neighbors[second].add(first)

    def list_components(self) -> list[list[int]]:
        """Return the content IDs of each connected component."""
        edges = [(node, neighbor) for node, neighbors in self.neighbors.items() for neighbor in neighbors]
        return find_components([first for first, _ in edges], [second for _, second in edges])

    def get_overlap(self, recording: _Recording, representative: _Recording) -> float | None:
        """Return the overlap of a duplicate, 0 for any other recording, and None if it needs alignment."""
        pair = (recording.content_id, representative.content_id)
        if not representative.quality.can_replace(recording.quality):
            return 0.0
        if pair not in self._overlaps:
            return None
        return self._overlaps[pair] if self._is_duplicate(*pair, recording.quality.grade) else 0.0

    def _is_duplicate(self, content_id: int, representative_id: int, completeness_rank: int) -> bool:
        """Apply the overlap thresholds. A truncated download may be any fraction of its representative."""
        overlap = self._overlaps[content_id, representative_id]
        if completeness_rank < FULLY_DECODED_RANK and overlap >= MIN_OVERLAP_FRACTION:
            return True
        smaller, larger = sorted([overlap, self._overlaps[representative_id, content_id]])
        return larger >= MIN_OVERLAP_FRACTION and smaller >= MIN_KEPT_FRACTION


def group_duplicates(members: pa.Table, links: list[pa.Table], *, is_final: bool) -> Grouping:
    """Assign each duplicate to a representative.

    `members` has the hash table row of every recording that is linked or identical to another, sorted by
    `row_key`. If `is_final`, pairs that were not aligned count as different, and none are pending.
    """
    identical_recordings, sketch_keys = _group_by_content(members)
    best_recordings = {content_id: group[0] for content_id, group in identical_recordings.items()}
    assignments = {content_id: _Assignment(best, 1.0) for content_id, best in best_recordings.items()}
    graph = _DuplicateGraph(links, best_recordings)
    pending_pairs = []
    for component in graph.list_components():
        recordings = [best_recordings[content_id] for content_id in component if content_id in sketch_keys]
        ranking = rank_by_quality(recordings, attrgetter("quality"))
        visited: set[int] = set()
        for recording in ranking:
            # The candidates are the best recording, and the representatives of better neighbors.
            better_neighbors = graph.neighbors[recording.content_id] & visited
            candidates = {
                ranking[0],
                *(assignments[neighbor].representative for neighbor in better_neighbors),
            }
            overlaps = {
                other: graph.get_overlap(recording, other) for other in sorted(candidates - {recording})
            }
            matches = [_Assignment(other, overlap) for other, overlap in overlaps.items() if overlap]
            unaligned = [other for other, overlap in overlaps.items() if overlap is None]
            if matches:
                assignments[recording.content_id] = max(matches, key=attrgetter("overlap"))
            elif unaligned and not is_final:
                sketch_key = sketch_keys[recording.content_id]
                pending_pairs += [(sketch_key, sketch_keys[other.content_id]) for other in unaligned]
                # Provisional, so that later neighbors are aligned with this representative in this iteration.
                assignments[recording.content_id] = _Assignment(unaligned[0], 0.0)
            visited.add(recording.content_id)

    duplicates = sorted(
        (recording, assignments[content_id])
        for content_id, group in identical_recordings.items()
        for recording in group
        if recording != assignments[content_id].representative
    )
    rows = [
        (recording.row_key, recording.id, representative.id, round(overlap, 3), recording.digest)
        for recording, (representative, overlap) in duplicates
    ]
    return Grouping(
        _build_table(rows, DUPLICATE_SCHEMA),
        _count_duplicates(duplicates),
        _build_table(sorted(pending_pairs), PAIR_SCHEMA),
    )


def _group_by_content(members: pa.Table) -> tuple[dict[int, list[_Recording]], dict[int, int]]:
    """Return the ranked recordings of each content ID, and the row key of its sketch if it has one."""
    columns = ["digest", "content_id", "sounding_s", "row_key"]
    fingerprinted = members.filter(members["round"].is_valid()).select(columns).to_pylist()
    sketch_keys = {row["content_id"]: row["row_key"] for row in fingerprinted}
    fingerprints_by_digest = {row["digest"]: row for row in fingerprinted}
    groups: dict[int, list[_Recording]] = defaultdict(list)
    for batch in members.drop_columns("sounding").to_batches(4096):
        for row in batch.to_pylist():
            # A recording without stored frames uses the fingerprint of a file with the same bytes.
            fingerprint = fingerprints_by_digest.get(row["digest"], row)
            quality = Quality.from_row(row, fingerprint["sounding_s"] or 0.0)
            content_id = fingerprint["content_id"]
            groups[content_id].append(
                _Recording(row["row_key"], row["id"], row["digest"], content_id, quality)
            )
    ranked_groups = {key: rank_by_quality(group, attrgetter("quality")) for key, group in groups.items()}
    return ranked_groups, sketch_keys


def _count_duplicates(duplicates: list[tuple[_Recording, _Assignment]]) -> dict[str, float]:
    exact_count = sum(
        recording.digest == representative.digest for recording, (representative, _) in duplicates
    )
    return {
        "copies": len(duplicates),
        "exact": exact_count,
        "near": len(duplicates) - exact_count,
        "groups": len({assignment.representative.id for _, assignment in duplicates}),
        "copies_s": round(sum(recording.quality.duration_s for recording, _ in duplicates), 3),
    }


def _build_table(rows: list[tuple], schema: pa.Schema) -> pa.Table:
    return pa.table(list(zip(*rows, strict=True)), schema=schema) if rows else schema.empty_table()
