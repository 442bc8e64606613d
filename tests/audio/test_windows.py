"""Sliding windows over log-mel frames, and the mean and variance of each band in a window."""

import numpy as np
import pytest

from earsift.audio.features.frames import convert_levels_to_db
from earsift.audio.features.windows import compute_gaussian_features, compute_window_starts


@pytest.mark.parametrize(
    ("frame_count", "hop", "starts"),
    [(1, 100, [0]), (100, 100, [0]), (199, 100, [0]), (200, 100, [0, 100]), (200, 50, [0, 50, 100])],
)
def test_window_starts(frame_count, hop, starts):
    assert compute_window_starts(frame_count, 100, hop).tolist() == starts


@pytest.mark.parametrize("seed", range(20))
def test_gaussians_match_numpy(seed):
    rng = np.random.default_rng(seed)
    frames = rng.integers(256, size=(rng.integers(1, 400), 40), dtype=np.uint8)
    length = rng.integers(1, 150)
    starts = rng.integers(max(len(frames) - length, 0) + 1, size=5)
    windows = [convert_levels_to_db(frames[start : start + length]).astype(float) for start in starts]
    expected = [np.r_[window.mean(axis=0), window.var(axis=0)] for window in windows]
    np.testing.assert_allclose(
        compute_gaussian_features(frames, starts, length), expected, rtol=1e-6, atol=1e-6
    )
