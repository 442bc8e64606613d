"""Augmentations of spectrograms, compared with the same operations on samples."""

import librosa
import numpy as np
import pytest
import scipy.signal

from earsift.audio.features.frames import convert_levels_to_db
from earsift.audio.features.spectrum import compute_log_mel
from earsift.commands.train import augmentations
from earsift.commands.train.augmentations import AugmentationSettings
from earsift.errors import UsageError

SAMPLE_RATE = 16_000


def generate_noise(seed, duration_s=4):
    return np.random.default_rng(seed).normal(0, 0.05, duration_s * SAMPLE_RATE)


def compute_powers(samples):
    return librosa.db_to_power(convert_levels_to_db(compute_log_mel(samples.astype(np.float32))))


def compute_spectrum_db(powers):
    return 10 * np.log10(powers.mean(axis=0))


def generate_bandpass_noise(seed, low_hz, high_hz):
    numerator, denominator = scipy.signal.butter(2, [low_hz, high_hz], "band", fs=SAMPLE_RATE)
    return scipy.signal.lfilter(numerator, denominator, generate_noise(seed))


def generate_tone(frequency_hz):
    times_s = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    return np.sin(2 * np.pi * frequency_hz * times_s).astype(np.float32)


def find_peak_band(spectrogram):
    return spectrogram.mean(axis=0).argmax()


@pytest.mark.parametrize("snr_db", [0, 10, 20])
def test_mix_powers_matches_sample_mix(snr_db):
    signal = generate_bandpass_noise(1, 200, 800)
    noise = generate_bandpass_noise(2, 3000, 5000)
    noise_gain = signal.std() / noise.std() * 10 ** (-snr_db / 20)
    expected = compute_powers(signal + noise_gain * noise)
    actual = augmentations.mix_powers(compute_powers(signal), compute_powers(noise), snr_db)
    np.testing.assert_allclose(compute_spectrum_db(actual), compute_spectrum_db(expected), atol=0.7)


def test_reverberation_decay_time():
    impulse = np.zeros((60, 40), np.float32)
    impulse[0] = 1
    response = augmentations.add_reverberation(impulse, 0.5, -6, np.random.default_rng(0))
    tail = response.mean(axis=1)[2:]
    slope_db_per_s = np.polyfit(np.arange(len(tail)) / 100, 10 * np.log10(tail), 1)[0]
    assert slope_db_per_s == pytest.approx(-60 / 0.5, rel=0.03)
    assert 10 * np.log10(tail.sum()) == pytest.approx(-6, abs=0.7)


@pytest.mark.parametrize(("start_hz", "factor"), [(590, 1.25), (2100, 1.5), (5000, 0.7)])
def test_warp_matches_pitch_shift(start_hz, factor):
    actual = augmentations.warp_frequency(
        convert_levels_to_db(compute_log_mel(generate_tone(start_hz))), factor
    )
    expected = convert_levels_to_db(compute_log_mel(generate_tone(start_hz * factor)))
    assert find_peak_band(actual) == find_peak_band(expected)


def test_telephone_band_gains():
    passband_index = find_peak_band(compute_powers(generate_tone(1000)))
    stopband_index = find_peak_band(compute_powers(generate_tone(5000)))
    gains_db = augmentations.compute_bandpass_gains(300, 3400, 50)
    assert (gains_db[passband_index], gains_db[stopband_index]) == (0, -50)


def test_probability_above_one_raises():
    with pytest.raises(UsageError, match=r"alterations\.noise"):
        AugmentationSettings(noise=30)
