"""Quality ranking, grouping of duplicates, content maps and interval operations.

A link is the result of aligning two recordings. A group's representative is the recording that its duplicates
name in `copy_of`. A content map gives the time offsets of a recording's intervals relative to reference
recordings with the same audio.
"""

from itertools import combinations

import numpy as np
import pyarrow as pa
import pytest

from earsift.commands.dedup.content_maps import build_content_maps
from earsift.commands.dedup.groups import group_duplicates
from earsift.commands.dedup.intervals import (
    find_true_runs,
    intersect_intervals,
    merge_intervals,
    subtract_intervals,
)
from earsift.commands.dedup.links import LINK_SCHEMA
from earsift.commands.dedup.ranking import Quality, rank_by_quality

N_EXCERPTS = 25


def make_row(index=0, duration_s=10.0, **overrides):
    """Return one recording's row. `sounding` is its non-silent intervals, `grade` its completeness rank."""
    identifiers = {
        "id": str(index),
        "digest": f"{index:064x}",
        "content_id": index,
        "row_key": index,
        "round": 1,
    }
    durations = {"duration_s": duration_s, "sounding_s": duration_s, "sounding": [[0.0, duration_s]]}
    return (
        identifiers | durations | {"grade": 2, "codec": "mp3", "bandwidth_hz": 8000, "bytes": 1} | overrides
    )


class Excerpts:
    """Random excerpts of one long recording."""

    def __init__(self, rng):
        self.starts = rng.uniform(0, 40, N_EXCERPTS)
        self.durations = rng.uniform(8, 14, N_EXCERPTS)
        self.members = pa.Table.from_pylist([make_row(*item) for item in enumerate(self.durations.tolist())])
        pairs = [pair for pair in combinations(range(N_EXCERPTS), 2) if rng.random() < 0.4]
        self.sampled_links = self.build_links(pairs)

    def get_intersection(self, first, second):
        start_s = max(self.starts[[first, second]])
        return start_s, max(start_s, min((self.starts + self.durations)[[first, second]]))

    def build_links(self, pairs):
        rows = []
        for first, second in pairs:
            start_s, end_s = self.get_intersection(first, second) - self.starts[first]
            match = {"offset_s": self.starts[first] - self.starts[second], "intervals": [[start_s, end_s]]}
            overlaps = (end_s - start_s) / self.durations[[first, second]]
            matches = [match] if end_s > start_s else []
            rows.append(dict(zip(LINK_SCHEMA.names, (first, second, *overlaps, matches), strict=True)))
        return pa.Table.from_pylist(rows, LINK_SCHEMA)


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        ({"duration_s": 5}, {"duration_s": 10, "grade": 1}),
        ({"duration_s": 10}, {"duration_s": 12, "bandwidth_hz": 3400}),
        ({"codec": "flac"}, {"duration_s": 14, "bytes": 9}),
        ({"codec": "flac"}, {"codec": "pcm_mulaw", "bytes": 9}),
        ({"duration_s": 12}, {"duration_s": 10, "bytes": 9}),
        ({"bytes": 100}, {"duration_s": 20, "sounding_s": 10.5, "bytes": 150}),
        ({"codec": "flac"}, {"codec": "pcm_s16le", "duration_s": 9.2, "bytes": 9}),
        ({"codec": "flac"}, {"codec": "pcm_s16le", "duration_s": 12, "sounding_s": 10.3, "bytes": 9}),
        ({"bandwidth_hz": 7800, "bytes": 9}, {"bandwidth_hz": 8000}),
    ],
)
def test_quality_ranking(better, worse):
    rows = [make_row(**better), make_row(**worse)]
    for order in (rows, rows[::-1]):
        assert rank_by_quality(order, lambda row: Quality.from_row(row, row["sounding_s"])) == rows


@pytest.mark.parametrize("seed", range(30))
def test_duplicates_overlap_their_representative(seed):
    excerpts = Excerpts(np.random.default_rng(seed))
    links = [excerpts.sampled_links]
    for _ in range(seed % 3):
        pending_pairs = group_duplicates(excerpts.members, links, is_final=False).pending_pairs
        links.append(excerpts.build_links(zip(*pending_pairs.to_pydict().values(), strict=True)))
    duplicates = group_duplicates(excerpts.members, links, is_final=True).duplicates.to_pylist()
    assert duplicates
    assert not {row["id"] for row in duplicates} & {row["copy_of"] for row in duplicates}
    for row in duplicates:
        pair = [int(row["id"]), int(row["copy_of"])]
        start_s, end_s = excerpts.get_intersection(*pair)
        overlaps = (end_s - start_s) / excerpts.durations[pair]
        assert row["overlap"] == pytest.approx(overlaps[0], abs=1e-3)
        assert overlaps.max() >= 0.7
        assert overlaps.min() >= 0.5


@pytest.mark.parametrize("seed", range(5))
def test_content_maps_preserve_time(seed):
    excerpts = Excerpts(np.random.default_rng(seed))
    content_maps = build_content_maps(excerpts.members, excerpts.sampled_links).to_pylist()
    mappings = [(row["content_id"], mapping) for row in content_maps for mapping in row["mappings"]]
    assert sum(index != mapping["reference"] for index, mapping in mappings) >= N_EXCERPTS // 2
    for index, mapping in mappings:
        expected_offset_s = excerpts.starts[index] - excerpts.starts[mapping["reference"]]
        assert mapping["offset_s"] == pytest.approx(expected_offset_s)


@pytest.mark.parametrize("seed", range(5))
def test_interval_operations_match_masks(seed):
    first_mask, second_mask = np.random.default_rng(seed).random((2, 200)) < 0.6
    first, second = find_true_runs(first_mask), find_true_runs(second_mask)
    np.testing.assert_array_equal(
        intersect_intervals(first, second), find_true_runs(first_mask & second_mask)
    )
    np.testing.assert_array_equal(
        subtract_intervals(first, second), find_true_runs(first_mask & ~second_mask)
    )
    np.testing.assert_array_equal(merge_intervals(first + second), find_true_runs(first_mask | second_mask))
