"""Alignment of two sketches, to find the intervals that two recordings share.

A sketch has one row of cepstral changes for each step of 40 ms. A patch is `_PROBE_STEPS` consecutive rows,
and a probe is a patch of the first sketch that is searched for in the second, to find candidate offsets.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earsift.arrays import BoolArray, FloatArray, IntArray
from earsift.commands.dedup.fingerprint import (
    MIN_NON_SILENT_S,
    N_CEPSTRA,
    STEPS_PER_SECOND,
    Sketch,
    convert_to_intervals,
    interpolate_rows,
)
from earsift.commands.dedup.intervals import Intervals, find_true_runs

_PROBE_STEPS = 32
_DENSE_PROBES = 64  # maximum number of probes at a hop of half a patch
_SPARSE_PROBE_HOP = 3 * STEPS_PER_SECOND  # the hop in long recordings, short enough to find an advert
_MAX_PROBES = 512
_MAX_OFFSETS = 24
_BLOCK_STEPS = 8192
_WINDOW = np.hanning(43)[1:-1] / 21  # sums to 1, over 1.6 s
# Extends each match by 5 steps at both ends, because a window that spans an edit does not match.
_EDGE_KERNEL = np.ones(11)
_MIN_CORRELATION = 0.5  # unrelated windows correlate by 0 +- 0.1
_CODEC_ERROR_RATIO = 0.15  # a codec changes this fraction of a window's power
_CODEC_ERROR_DB = 1.2  # RMS error that a codec adds, whatever the window's power
_NOISE_FLOOR_DB = 0.1
_MAX_STATIONARY_STEPS = 3 * STEPS_PER_SECOND  # a longer stationary gap may hold two different steady sounds

# A replaced word barely changes the error over _WINDOW, so it is detected over a shorter one.
_WORD_WINDOW = np.ones(7) / 7  # 0.28 s
_MIN_WORD_ERROR_OUTLIER = 12  # times the median error of the match, which measures the codecs' noise
_WORD_MARGIN_KERNEL = np.ones(25)  # excludes 0.5 s on each side, more than `export --unique` tolerates

_MAX_LOOP_STEPS = 64
_MAX_LOOP_CORRELATION = 0.9
_LOOP_TEST_STEPS = 1500
_MAX_SWEEP_CORRELATION = 0.5  # at a lag of 120 ms, where the changes of speech and music are uncorrelated

# Music repeats its themes, so an overlap below _FULL_OVERLAP_FRACTION is a match only if its error is small,
# and makes the recordings duplicates only if it also lasts _MIN_PARTIAL_OVERLAP_S.
_FULL_OVERLAP_FRACTION = 0.9
_MAX_PARTIAL_ERROR_DB = 1.3
_MIN_PARTIAL_OVERLAP_S = 6.0
_MIN_NON_SILENT_STEPS = round(MIN_NON_SILENT_S * STEPS_PER_SECOND)


class Match(NamedTuple):
    """Intervals of the first recording that occur `offset_s` later in the second."""

    offset_s: float
    intervals: Intervals


class Alignment(NamedTuple):
    """The sound that two recordings share."""

    # For each recording, the fraction of its non-silent steps that are matched one-to-one in the other.
    # Both are 0 if the recordings cannot be duplicates, even if they have matches.
    overlaps: tuple[float, float]
    matches: list[Match]  # longest first


class _Comparison(NamedTuple):
    """The steps of two sketches that coincide at one offset."""

    first_steps: slice
    second_steps: slice
    offset_s: float
    is_match: BoolArray
    errors: FloatArray  # the mean squared difference around each step whose own window matches
    is_edited: BoolArray  # near a short difference inside the match, such as another word


def align_sketches(first: Sketch, second: Sketch) -> Alignment:
    """Find the sound that `first` and `second` share. Less than MIN_NON_SILENT_S of it is ignored."""
    no_alignment = Alignment((0.0, 0.0), [])
    if min(len(first.changes), len(second.changes)) < _PROBE_STEPS:
        return no_alignment
    comparisons = [_compare_at_offset(first, second, offset) for offset in _find_offsets(first, second)]
    comparisons.sort(key=lambda comparison: -len(comparison.errors))

    first_matched = np.zeros(len(first.changes), bool)
    second_matched = np.zeros(len(second.changes), bool)
    assignments = []
    for first_steps, second_steps, _, is_match, *_ in comparisons:
        is_assigned = is_match & ~first_matched[first_steps] & ~second_matched[second_steps]
        first_matched[first_steps] |= is_assigned
        second_matched[second_steps] |= is_assigned
        assignments.append(is_assigned)

    first_count = np.count_nonzero(first_matched & first.is_non_silent)
    second_count = np.count_nonzero(second_matched & second.is_non_silent)
    shared_s = min(first_count, second_count) / STEPS_PER_SECOND
    if shared_s < MIN_NON_SILENT_S or _is_sweep_or_loop(first.changes[first_matched]):
        return no_alignment
    overlaps = (
        float(first_count / np.count_nonzero(first.is_non_silent)),
        float(second_count / np.count_nonzero(second.is_non_silent)),
    )
    is_partial = max(overlaps) < _FULL_OVERLAP_FRACTION
    if is_partial and np.median(comparisons[0].errors) > _MAX_PARTIAL_ERROR_DB**2:
        return no_alignment

    first_gaps = _measure_gaps(first_matched, first.is_non_silent)
    second_gaps = _measure_gaps(second_matched, second.is_non_silent)
    is_too_short = is_partial and shared_s < _MIN_PARTIAL_OVERLAP_S
    if is_too_short or _has_divergence(comparisons[0], first_gaps, second_gaps):
        overlaps = (0.0, 0.0)
    first_unmatched = first.is_non_silent & ~first_matched
    second_unmatched = second.is_non_silent & ~second_matched
    return Alignment(overlaps, _collect_matches(comparisons, assignments, first_unmatched, second_unmatched))


def _collect_matches(
    comparisons: list[_Comparison],
    assignments: list[BoolArray],
    first_unmatched: BoolArray,
    second_unmatched: BoolArray,
) -> list[Match]:
    """Return the one-to-one `assignments`, plus the sound that only one of the recordings repeats."""
    matches = []
    for comparison, is_assigned in zip(comparisons, assignments, strict=True):
        is_unmatched = first_unmatched[comparison.first_steps] | second_unmatched[comparison.second_steps]
        is_repetition = comparison.is_match & is_unmatched
        step_mask = np.zeros(len(first_unmatched), bool)
        step_mask[comparison.first_steps] = is_assigned
        if np.count_nonzero(is_repetition) >= _MIN_NON_SILENT_STEPS:
            step_mask[comparison.first_steps] |= is_repetition
        step_mask[comparison.first_steps] &= ~comparison.is_edited
        if step_mask.any():
            matches.append(Match(comparison.offset_s, convert_to_intervals(step_mask)))
    return matches


def _has_divergence(comparison: _Comparison, first_gaps: IntArray, second_gaps: IntArray) -> bool:
    """Return whether both recordings have unmatched sound at the same boundary of a match.

    Two episodes with a common theme tune do. Trimming or inserting leaves unmatched sound in only one.
    """
    shorter_gaps = np.minimum(first_gaps[comparison.first_steps], second_gaps[comparison.second_steps])
    is_beside_match = _convolve_centered(comparison.is_match, np.ones(3)) > 0
    return bool((shorter_gaps[is_beside_match] >= _MIN_NON_SILENT_STEPS).any())


def _measure_gaps(is_matched: BoolArray, is_non_silent: BoolArray) -> IntArray:
    """Return, for each step, the number of non-silent steps in the unmatched run that contains it."""
    gap_lengths = np.zeros(len(is_matched), int)
    for start, end in find_true_runs(~is_matched):
        gap_lengths[start:end] = np.count_nonzero(is_non_silent[start:end])
    return gap_lengths


def _get_patches(changes: FloatArray) -> FloatArray:
    """Return a view of the patch that begins at each step."""
    return sliding_window_view(changes, (_PROBE_STEPS, N_CEPSTRA))[:, 0, ::2]


def _normalize_patches(patches: FloatArray) -> FloatArray:
    rows = patches.reshape(len(patches), -1)
    return rows / np.sqrt(np.einsum("ij,ij->i", rows, rows) + rows.shape[1] * _NOISE_FLOOR_DB**2)[:, None]


def _find_offsets(first: Sketch, second: Sketch) -> list[int]:
    """Return the offsets at which patches of `first` correlate best with `second`, most frequent first."""
    first_patches = _get_patches(first.changes)
    second_patches = _get_patches(second.changes)
    dense_count = min(_DENSE_PROBES, 2 + len(first_patches) // (_PROBE_STEPS // 2))
    sparse_count = min(_MAX_PROBES, len(first_patches) // _SPARSE_PROBE_HOP)
    probe_starts = np.linspace(0, len(first_patches) - 1, max(dense_count, sparse_count)).astype(int)
    probes = _normalize_patches(first_patches[probe_starts])

    best_correlations = np.full(len(probes), _MIN_CORRELATION)
    best_starts = np.full(len(probes), -1)
    for block_start in range(0, len(second_patches), _BLOCK_STEPS):
        correlations = probes @ _normalize_patches(second_patches[block_start : block_start + _BLOCK_STEPS]).T
        block_best = correlations.max(1)
        best_starts = np.where(
            block_best > best_correlations, block_start + correlations.argmax(1), best_starts
        )
        best_correlations = np.maximum(best_correlations, block_best)

    offsets: list[int] = []
    for offset, _ in Counter((best_starts - probe_starts)[best_starts >= 0].tolist()).most_common():
        if offset - 1 not in offsets and offset + 1 not in offsets:
            offsets.append(offset)
    return offsets[:_MAX_OFFSETS]


def _compare_at_offset(first: Sketch, second: Sketch, offset: int) -> _Comparison:
    start = max(0, -offset)
    end = min(len(first.changes), len(second.changes) - offset)
    first_steps = slice(start, end)
    second_steps = slice(start + offset, end + offset)
    first_rows = first.changes[first_steps]
    fraction = _estimate_fractional_offset(first_rows, second.changes[second_steps])
    second_rows = interpolate_rows(
        second.changes, (np.arange(start + offset, end + offset) + fraction).clip(0)
    )

    power = _compute_local_product(first_rows, first_rows) + _compute_local_product(second_rows, second_rows)
    cross_product = _compute_local_product(first_rows, second_rows)
    errors = power - 2 * cross_product
    is_correlated = 2 * cross_product > _MIN_CORRELATION * power + 2 * _NOISE_FLOOR_DB**2
    is_close = errors < _CODEC_ERROR_RATIO * power + _CODEC_ERROR_DB**2
    is_window_match = is_correlated & is_close
    is_match = _convolve_centered(is_window_match, _EDGE_KERNEL) > 0
    if is_match.any():
        is_non_silent = first.is_non_silent[first_steps] | second.is_non_silent[second_steps]
        _fill_stationary_gaps(is_match, is_close, is_non_silent)
    offset_s = (offset + fraction) / STEPS_PER_SECOND
    match_errors = errors[is_window_match]
    is_edited = _find_short_edits(first_rows, second_rows, is_window_match, match_errors)
    return _Comparison(first_steps, second_steps, offset_s, is_match, match_errors, is_edited)


def _find_short_edits(
    first_rows: FloatArray, second_rows: FloatArray, is_window_match: BoolArray, match_errors: FloatArray
) -> BoolArray:
    """Return a mask of the steps near a brief difference that is too large to be codec noise."""
    is_edit = np.zeros(len(first_rows), bool)
    if not len(match_errors):
        return is_edit
    errors = _convolve_centered(np.square(first_rows - second_rows).mean(axis=1), _WORD_WINDOW)
    power = _convolve_centered((np.square(first_rows) + np.square(second_rows)).mean(axis=1), _WORD_WINDOW)
    noise_limit = _MIN_WORD_ERROR_OUTLIER * np.median(match_errors) + _CODEC_ERROR_DB**2
    # Trims and insertions cause errors at the two ends of a match.
    first_step, last_step = np.flatnonzero(is_window_match)[[0, -1]]
    interior = slice(first_step + len(_WORD_WINDOW), max(0, last_step - len(_WORD_WINDOW)))
    is_edit[interior] = (errors > np.maximum(noise_limit, _CODEC_ERROR_RATIO * power))[interior]
    return _convolve_centered(is_edit, _WORD_MARGIN_KERNEL) > 0


def _fill_stationary_gaps(is_match: BoolArray, is_close: BoolArray, is_non_silent: BoolArray) -> None:
    """Extend `is_match` over pauses and held notes, which are equal but too steady to correlate."""
    for start, end in find_true_runs(~is_match):
        if is_close[start:end].all() and np.count_nonzero(is_non_silent[start:end]) <= _MAX_STATIONARY_STEPS:
            is_match[start:end] = True


def _estimate_fractional_offset(first_rows: FloatArray, second_rows: FloatArray) -> float:
    """Return the peak of the parabola through the correlations at lags of -1, 0 and 1 steps."""
    early, middle, late = (
        np.vdot(first_rows[1:-1], second_rows[lag : len(second_rows) - 2 + lag]) for lag in range(3)
    )
    return float(np.clip((late - early) / max(2 * (2 * middle - early - late), 1e-6), -0.9, 0.9))


def _compute_local_product(first_rows: FloatArray, second_rows: FloatArray) -> FloatArray:
    return _convolve_centered(np.einsum("ij,ij->i", first_rows, second_rows) / N_CEPSTRA, _WINDOW)


def _convolve_centered(values: FloatArray | BoolArray, kernel: FloatArray) -> FloatArray:
    return np.convolve(values, kernel)[len(kernel) // 2 :][: len(values)]


def _is_sweep_or_loop(changes: FloatArray) -> bool:
    """Return whether the sound is a sweep, or a loop of up to 2.5 s. Unrelated ones match each other."""
    rows = changes[:_LOOP_TEST_STEPS]
    lags = np.arange(3, min(_MAX_LOOP_STEPS, len(rows) // 2))
    products = np.array([np.vdot(rows[lag:], rows[:-lag]) for lag in lags])
    cumulative_power = np.cumsum(np.einsum("ij,ij->i", rows, rows))
    power = cumulative_power[-1] - cumulative_power[lags - 1] + cumulative_power[-1 - lags]
    autocorrelation = 2 * products / (power + _NOISE_FLOOR_DB**2)
    return bool(autocorrelation[0] > _MAX_SWEEP_CORRELATION or autocorrelation.max() > _MAX_LOOP_CORRELATION)
