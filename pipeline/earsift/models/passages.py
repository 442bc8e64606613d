"""Passages: the bounded-length intervals of a recording that a model classifies independently."""

import numpy as np

from earsift.arrays import BoolArray, FloatArray, Frames, IntArray
from earsift.audio.features.frames import FRAME_SETTINGS, FRAMES_PER_SECOND, convert_db_to_levels

_SILENCE_LEVEL = int(convert_db_to_levels(np.array(-70.0)))  # no band of a silent frame exceeds this
_SCREENING_BAND = 4  # near 370 Hz; testing this band first rules out most frames
_SILENT_FRAME_WEIGHT = 1e-3  # nonzero, so that an entirely quiet recording still gets a label
# A passage whose peak is more than this below the loudest second of frames is weighted by its power.
_FULL_WEIGHT_RANGE_DB = 15


def compute_boundaries(frame_count: int, max_frames: int) -> IntArray:
    """Return the n + 1 boundaries of the fewest equal passages of at most `max_frames`."""
    passage_count = max(1, -(-frame_count // max_frames))
    return np.arange(passage_count + 1) * frame_count // passage_count


def split_frames(frames: Frames, max_frames: int) -> list[Frames]:
    """Split `frames` into the fewest equal passages of at most `max_frames`."""
    if len(frames) <= max_frames:
        return [frames]
    return np.split(frames, compute_boundaries(len(frames), max_frames)[1:-1])


def find_silent_frames(frames: Frames, min_threshold: int = 0) -> BoolArray:
    """Return a mask of the `frames` in which no band exceeds the silence level or `min_threshold`."""
    threshold = max(_SILENCE_LEVEL, min_threshold)
    is_silent = frames[:, _SCREENING_BAND] <= threshold
    if is_silent.any():
        is_silent[is_silent] = np.all(frames[is_silent] <= threshold, axis=1)
    return is_silent


def compute_weights(passages: list[Frames]) -> FloatArray:
    """Return the weights with which the `passages` of one frame block are averaged into a prediction.

    The weight is the number of non-silent frames. It is reduced for a passage that is much quieter than
    the others, so that room tone does not outweigh a sentence.
    """
    frame_counts = np.array(
        [
            len(passage) - (1 - _SILENT_FRAME_WEIGHT) * find_silent_frames(passage).sum()
            for passage in passages
        ],
        np.float32,
    )
    if len(passages) < 2:
        return frame_counts
    passage_peaks = np.array([passage.max() for passage in passages])
    if np.ptp(passage_peaks) * FRAME_SETTINGS.step_db <= _FULL_WEIGHT_RANGE_DB:
        return frame_counts

    frame_peaks = np.concatenate([np.ascontiguousarray(passage.T).max(axis=0) for passage in passages])
    # The lowest peak among the loudest second of frames. Unlike the maximum, it ignores short transients.
    reference_level = np.sort(frame_peaks, kind="stable")[-FRAMES_PER_SECOND:][0]
    attenuation_db = (float(reference_level) - passage_peaks) * FRAME_SETTINGS.step_db
    gains = np.clip(10 ** ((_FULL_WEIGHT_RANGE_DB - attenuation_db) / 10), _SILENT_FRAME_WEIGHT, 1)
    return frame_counts * gains.astype(np.float32)


def average_by_recording(
    values: FloatArray, passage_weights: FloatArray, recording_indices: IntArray, recording_count: int
) -> FloatArray:
    """Return the weighted mean of the rows of `values` for each recording.

    `values` has shape (n_passages, n_columns), and `passage_weights` and `recording_indices` have shape
    (n_passages,). The result is float64, and NaN for a recording with no passage.
    """
    passage_weights = np.asarray(passage_weights, np.float64)
    sums = np.zeros((recording_count, values.shape[1]))
    np.add.at(sums, recording_indices, values * passage_weights[:, None])
    with np.errstate(invalid="ignore"):
        return sums / np.bincount(recording_indices, passage_weights, recording_count)[:, None]
