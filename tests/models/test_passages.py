"""The weights of passages in a recording's prediction.

A passage is a bounded-length interval of frames that a model scores as one input.
"""

import numpy as np

from earsift.models import passages


def test_weighted_average_by_recording():
    values = np.array([[1, 0], [5, 5], [0, 1]], np.float32)
    means = passages.average_by_recording(values, np.array([3, 2, 1]), np.array([2, 0, 2]), 4)
    np.testing.assert_allclose(means, [[5, 5], [np.nan] * 2, [0.75, 0.25], [np.nan] * 2])


def make_passage(level, loud_frames=0):
    frames = np.full((1000, 40), level, np.uint8)
    frames[:loud_frames] = 180
    return frames


def test_quiet_room_tone_is_downweighted():
    room_tone = make_passage(110)
    sentence = make_passage(110, loud_frames=300)
    np.testing.assert_allclose(
        passages.compute_weights([room_tone, sentence, room_tone]), [10, 1000, 10], rtol=1e-5
    )


def test_transients_and_small_level_changes_keep_weights():
    assert passages.compute_weights([make_passage(110), make_passage(110, loud_frames=50)]).tolist() == [
        1000,
        1000,
    ]
    assert passages.compute_weights([make_passage(155), make_passage(180)]).tolist() == [1000, 1000]
