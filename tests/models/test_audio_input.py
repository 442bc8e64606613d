"""Distinguishing a multichannel recording from a batch of recordings."""

import numpy as np
import pytest

from earsift import UsageError, load_model
from earsift.estimators import frames_of
from tests.models.signals import SAMPLE_RATE, load_samples


@pytest.fixture(scope="module")
def model():
    return load_model("content")


@pytest.fixture(scope="module")
def batch(clips):
    paths = [path for label in ("speech", "music", "other") for path in clips[label][:3]]
    return np.stack([np.resize(load_samples(path), 3 * SAMPLE_RATE) for path in paths])


@pytest.mark.parametrize("channel_count", [1, 2, 6, 8])
def test_channels_on_either_axis(model, batch, channel_count):
    expected = model.predict(batch[0], rate=SAMPLE_RATE).probabilities
    channels = np.tile(batch[0], (channel_count, 1))
    for array in (channels, channels.T):
        assert model.predict(array, rate=SAMPLE_RATE).probabilities == pytest.approx(expected, abs=1e-3)


def test_delayed_noisy_and_silent_channels_are_accepted(model, batch):
    speech = batch[0]
    noise = np.random.default_rng(0).normal(0, speech.std() / 20, len(speech))
    channels = np.stack([speech, np.roll(speech, 150) / 2 + noise, np.zeros_like(speech)])
    assert model.predict(channels, rate=SAMPLE_RATE).label == "speech"


@pytest.mark.parametrize("method", ["predict", "embed", "segments", "utterances", "speech_activity"])
def test_model_methods_reject_batch(model, batch, method):
    with pytest.raises(UsageError, match="channel_axis=0"):
        getattr(model, method)(batch[::2], rate=SAMPLE_RATE)


@pytest.mark.parametrize("rows", [[0, 1], [3, 4], [6, 7], [0, 0, 3, 3], range(8)])
def test_small_batch_is_rejected(batch, rows):
    with pytest.raises(UsageError, match="channel_axis=0"):
        frames_of(batch[rows], rate=SAMPLE_RATE)


def test_other_batch_layouts_are_rejected(model, batch, clips):
    mono = batch[0]
    arrays = [batch, batch.T, batch[:4].T, batch[:2, None]]
    sequences = [[mono, mono], (mono, mono[:999]), [mono.tolist()], clips["music"][:2], ["a.mp3"]]
    for audio in arrays + sequences:
        for function in (model.predict, frames_of):
            with pytest.raises(UsageError, match="batch"):
                function(audio, rate=SAMPLE_RATE)


def test_channel_axis_accepts_unrelated_channels(batch):
    channels = batch[:2]
    expected = frames_of(channels.T, rate=SAMPLE_RATE)
    np.testing.assert_array_equal(frames_of(channels, rate=SAMPLE_RATE, channel_axis=0), expected)
    with pytest.raises(UsageError, match="channel_axis"):
        frames_of(channels, rate=SAMPLE_RATE, channel_axis=1)
