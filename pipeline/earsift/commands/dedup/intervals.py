"""Set operations on sorted lists of disjoint time intervals."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from operator import itemgetter

import numpy as np
import pyarrow as pa

from earsift.arrays import BoolArray

Interval = Sequence[float]  # (start_s, end_s)
Intervals = Sequence[Interval]
INTERVALS_TYPE = pa.list_(pa.list_(pa.float64()))


def find_true_runs(mask: BoolArray) -> list[list[int]]:
    """Return the start index and the exclusive end index of each run of True in `mask`."""
    boundaries = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    return boundaries.reshape(-1, 2).tolist()


def sum_durations(intervals: Intervals) -> float:
    """Return the total duration of `intervals`."""
    return sum(end - start for start, end in intervals)


def shift_intervals(intervals: Intervals, offset: float) -> Intervals:
    """Return `intervals` with `offset` added to every time."""
    return [(start + offset, end + offset) for start, end in intervals]


def merge_intervals(intervals: Iterable[Interval]) -> Intervals:
    """Return the union of `intervals`, which may be unsorted and may overlap."""
    merged: list[list[float]] = []
    for start, end in sorted(intervals, key=itemgetter(0)):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([start, end])
    return merged


def intersect_intervals(first: Intervals, second: Intervals) -> Intervals:
    """Return the intersection. `second` is searched by bisection, so pass the longer list there."""
    intersection = []
    for start, end in first:
        index = bisect_right(second, start, key=itemgetter(1))
        while index < len(second) and second[index][0] < end:
            intersection.append((max(start, second[index][0]), min(end, second[index][1])))
            index += 1
    return intersection


def subtract_intervals(intervals: Intervals, removed: Intervals) -> Intervals:
    """Return the parts of `intervals` that are outside `removed`."""
    difference = []
    for start, end in intervals:
        position = start
        for removed_start, removed_end in intersect_intervals([(start, end)], removed):
            if removed_start > position:
                difference.append((position, removed_start))
            position = removed_end
        if position < end:
            difference.append((position, end))
    return difference
