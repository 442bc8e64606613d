"""Piecewise Gaussian features (Harb, Chen and Auloge, section 2): one Gaussian per window of frames."""

import numpy as np

from earsift.arrays import FloatArray, Frames, IntArray
from earsift.audio.features.frames import FRAME_SETTINGS

GAUSSIAN_FEATURE_COUNT = 2 * FRAME_SETTINGS.band_count


def compute_window_starts(frame_count: int, length: int, hop: int) -> IntArray:
    """Return the first frame of each complete window. A recording shorter than `length` has one window."""
    return np.arange(0, max(frame_count - length, 0) + 1, hop)


def compute_window_sums(values: IntArray, starts: IntArray, length: int) -> IntArray:
    """Return the exact sum of `values` over each window of the first axis, of shape (windows, ...)."""
    bounds = np.column_stack([starts, np.minimum(starts + length, len(values))])
    # Windows overlap, so the interval between two consecutive boundaries is summed only once.
    boundaries, boundary_indices = np.unique(bounds, return_inverse=True)
    interval_sums = np.add.reduceat(values[: boundaries[-1]], boundaries[:-1], dtype=np.int64)
    cumulative_sums = np.concatenate([np.zeros_like(interval_sums[:1]), interval_sums.cumsum(axis=0)])
    start_indices, end_indices = boundary_indices.reshape(bounds.shape).T
    return cumulative_sums[end_indices] - cumulative_sums[start_indices]


def compute_gaussian_features(frames: Frames, starts: IntArray, length: int) -> FloatArray:
    """Return each band's mean in dB, then its variance in dB², as float32 of shape (windows, 2 * bands)."""
    frame_count = min(length, len(frames))
    means = compute_window_sums(frames, starts, length) / frame_count
    variances = (
        compute_window_sums(np.square(frames, dtype=np.uint16), starts, length) / frame_count - means**2
    )
    means_db = means * FRAME_SETTINGS.step_db + FRAME_SETTINGS.floor_db
    variances_db = np.maximum(variances, 0) * FRAME_SETTINGS.step_db**2
    return np.hstack([means_db, variances_db], dtype=np.float32)
