"""Texture features: a fixed-size vector of spectral, modulation and rhythm statistics of log-mel frames."""

import numpy as np
import pytest
import scipy.fft
import scipy.stats

from earsift.audio.features.texture import (
    compute_modulation_spectrum,
    compute_peak_stability,
    compute_rhythm_features,
    compute_texture,
)


@pytest.mark.parametrize("length", [1, 2, 3, 11, 64, 257, 1000])
@pytest.mark.parametrize("levels", [(0, 1), (255, 256), (0, 256)])
def test_texture_is_finite_with_fixed_size(length, levels):
    vector = compute_texture(np.random.default_rng(length).integers(*levels, (length, 40), dtype=np.uint8))
    assert vector.dtype == np.float32
    assert vector.shape == compute_texture(np.zeros((500, 40), np.uint8)).shape
    assert np.isfinite(vector).all()


def test_texture_is_gain_invariant():
    frames = np.random.default_rng(0).integers(20, 200, (300, 40), dtype=np.uint8)
    np.testing.assert_array_equal(compute_texture(frames), compute_texture(frames + 40))


def test_texture_depends_on_frame_order():
    """A steady beat and a random permutation of its frames have different textures."""
    beat = np.tile(np.where(np.arange(500) % 50 < 5, 200, 120).astype(np.uint8)[:, None], 40)
    assert (
        np.abs(compute_texture(beat) - compute_texture(np.random.default_rng(0).permutation(beat))).max() > 1
    )


def test_rhythm_of_periodic_onsets():
    """Every group of bands is a 20 dB square wave with a period of 40 frames."""
    groups = np.tile(np.where(np.arange(4000) % 40 // 20, 20, 0).astype(np.float32), (8, 1))
    strength, variance, maxima, minima = np.split(compute_rhythm_features(groups), [4, 8, 38])
    # Two groups are added, and a rise is measured over three frames: 40 dB in 3 frames of every 40.
    duty_cycle = 3 / 40
    np.testing.assert_allclose(np.exp(strength), 40 * duty_cycle, rtol=0.01)
    np.testing.assert_allclose(np.exp(variance), 40**2 * duty_cycle * (1 - duty_cycle), rtol=0.01)
    # The autocorrelation of such pulses is 1 - lag / 4000 at each period, and constant between them.
    between = -duty_cycle / (1 - duty_cycle)
    periods = [between, between, *(1 - lag / 4000 for lag in (40, 80, 120, 200))]
    np.testing.assert_allclose(maxima.reshape(5, 6), np.tile(periods, (5, 1)), atol=0.01)
    np.testing.assert_allclose(minima, between, atol=0.01)


def test_stability_of_constant_peak():
    db = np.zeros((200, 40), np.float32)
    db[:, 15] = 12
    # Pairs of frames are summed: the band is +24 dB relative to its neighbors, which are -12 dB.
    expected = np.zeros((8, 4))
    expected[0, 1] = np.log(24**2 + 2 * 12**2 + 1)
    np.testing.assert_allclose(compute_peak_stability(db), expected, atol=1e-4)


def test_stability_of_modulated_peak():
    pairs, period, lags = 6400, 64, np.array([1, 2, 4, 8, 16, 32])
    db = np.zeros((2 * pairs, 40), np.float32)
    db[:, 35] = 12 * np.sin(2 * np.pi * np.arange(pairs) / period).repeat(2)
    expected = np.zeros((8, 4))
    expected[1:, 3] = np.log((24**2 + 2 * 12**2) / 2 + 1), *np.cos(2 * np.pi * lags / period)
    np.testing.assert_allclose(compute_peak_stability(db), expected, atol=0.01)


def test_modulation_spectrum_of_sine():
    """By Parseval's theorem, a sine of amplitude 10 has a power of 10**2 / 4 at positive frequencies."""
    wave = 10 * np.sin(2 * np.pi * 4.296875 * np.arange(1024) / 100)  # 44 cycles in 1024 frames at 100 Hz
    expected = np.tile([0, 0, 0, 25, 0, 0, 0, 0, 0], (8, 1))
    actual = np.exp(compute_modulation_spectrum(np.tile(wave, (8, 1)).astype(np.float32)))
    np.testing.assert_allclose(actual, expected, atol=0.02)


def test_texture_feature_order():
    frames = np.random.default_rng(0).integers(100, 200, (300, 40), dtype=np.uint8)
    db = (frames.astype(np.float32) - frames.max()) / 2
    cepstra, groups = scipy.fft.dct(db, norm="ortho").T[:20], db.reshape(300, 8, 5).mean(axis=2).T
    trajectories, centered = np.vstack([cepstra, groups]), groups - groups.mean(axis=1, keepdims=True)
    changes = [np.sqrt(np.mean((cepstra[:, lag:] - cepstra[:, :-lag]) ** 2, axis=1)) for lag in (2, 10)]
    expected = [
        trajectories.mean(axis=1),
        *map(np.log, (trajectories.std(axis=1), *changes)),
        np.corrcoef(groups)[np.triu_indices(8, 1)],
        np.arcsinh(scipy.stats.skew(groups, axis=1)),
        compute_modulation_spectrum(centered),
        compute_peak_stability(db),
        compute_rhythm_features(centered),
    ]
    np.testing.assert_allclose(compute_texture(frames), np.concatenate(expected, axis=None), atol=2e-3)
