"""Label-preserving augmentations, which operate on log-mel spectrograms rather than on samples."""

from dataclasses import dataclass
from functools import cache

import librosa
import numpy as np
from numpy.random import Generator

from earsift.arrays import FloatArray, Frames
from earsift.audio.features.frames import FRAME_SETTINGS, FRAMES_PER_SECOND, convert_levels_to_db
from earsift.settings import require_setting

_BAND_INDICES = np.arange(FRAME_SETTINGS.band_count, dtype=np.float32)
# Cosines of 1 to 6 half-periods across the bands, from which smooth equalizer curves are composed.
_EQ_BASIS = np.cos(
    np.pi * np.arange(1, 7)[:, None] * (_BAND_INDICES + 0.5) / FRAME_SETTINGS.band_count
).astype(np.float32)
_REVERB_TAIL_FRAMES = 256
_MAX_LEAD_IN_FRAMES = 14
_HUM_VARIANT_COUNT = 200


@dataclass(frozen=True)
class AugmentationSettings:
    """The magnitude or probability of each augmentation, set by `alterations.*`. Zero disables one."""

    stretch: float = 0.2  # maximum change of speed, as a natural logarithm
    warp: float = 0.02  # mean change of pitch and formants, as a natural logarithm; Laplace-distributed
    # Replaces `warp` if the labels include speech and music, because a pitch shift does not change those.
    kind_warp: float = 0.14
    eq_db: float = 5.0
    contrast: float = 0.15  # maximum change of dynamic range, as a natural logarithm
    gain_db: float = 10.0
    # The remaining fields are probabilities per example.
    reverberation: float = 0.25
    noise: float = 0.3
    hum: float = 0.2
    rumble: float = 0.06
    band_limit: float = 0.35
    background: float = 0.4  # mix in another clip at a random SNR
    babble: float = 0.0  # mix in 3 to 6 other voices
    song: float = 0.3  # mix slowed speech into music, to imitate singing
    pause: float = 0.25  # insert silence or low-level noise
    lead_in: float = 0.3  # attenuate the first frames, to imitate codec delay

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            max_value = 40 if name.endswith("_db") else 1
            require_setting(0 <= value <= max_value, f"alterations.{name} must be from 0 to {max_value}")


def stretch_time(frames: Frames, frame_count: int) -> Frames:
    """Resize `frames` to `frame_count` by dropping or repeating frames; interpolation would smooth noise."""
    return frames[np.arange(frame_count) * len(frames) // frame_count]


def warp_frequency(spectrogram_db: FloatArray, factor: float) -> FloatArray:
    """Multiply every frequency of `spectrogram_db` by `factor`."""
    centers_hz = _get_band_centers()
    source_bands = np.interp(centers_hz / factor, centers_hz, _BAND_INDICES).astype(np.float32)
    interpolation_matrix = np.maximum(0, 1 - np.abs(_BAND_INDICES[:, None] - source_bands))
    return spectrogram_db @ interpolation_matrix


def mix_powers(foreground: FloatArray, background: FloatArray, snr_db: float) -> FloatArray:
    """Add two power spectrograms, scaling `background` to be `snr_db` below `foreground`."""
    widths_hz = _get_band_widths()
    energy_ratio = (foreground.sum(axis=0) @ widths_hz) / (background.sum(axis=0) @ widths_hz + 1e-20)
    return foreground + background * np.float32(energy_ratio * 10 ** (-snr_db / 10))


def add_reverberation(powers: FloatArray, rt60_s: float, wet_db: float, rng: Generator) -> FloatArray:
    """Add a tail that decays by 60 dB in `rt60_s` and whose power is `wet_db` relative to `powers`."""
    decay = np.float32(10 ** (-6 / (rt60_s * FRAMES_PER_SECOND)))  # per frame
    tail = np.zeros_like(powers)
    tail[2:] = powers[:-2]
    for lag in 2 ** np.arange(int(np.log2(_REVERB_TAIL_FRAMES))):  # each iteration doubles the tail's length
        tail[lag:] += tail[:-lag] * decay ** np.float32(lag)
    wet_gain = np.float32((1 - decay) * 10 ** (wet_db / 10))
    return powers + tail * _sample_white_noise(len(powers), rng) * wet_gain


def compute_bandpass_gains(low_hz: float, high_hz: float, max_attenuation_db: float) -> FloatArray:
    """Return each band's gain in decibels for a filter that passes `low_hz` to `high_hz`."""
    # The slopes are in decibels per octave.
    highpass_db = np.maximum(0, np.log2(low_hz / _get_band_centers())) * 24
    lowpass_db = np.maximum(0, np.log2(_get_band_centers() / high_hz)) * 250
    return -np.minimum(highpass_db + lowpass_db, max_attenuation_db).astype(np.float32)


def augment_source(spectrogram_db: FloatArray, settings: AugmentationSettings, rng: Generator) -> FloatArray:
    """Randomly change the pitch, dynamic range and equalization of `spectrogram_db`."""
    if rng.random() < 0.7:  # warping also blurs, so some examples skip it
        spectrogram_db = warp_frequency(spectrogram_db, np.exp(rng.laplace() * settings.warp))
    peak_db = spectrogram_db.max()
    contrast = np.float32(np.exp(rng.uniform(-1, 1) * settings.contrast))
    spectrogram_db = (spectrogram_db - peak_db) * contrast + peak_db
    return spectrogram_db + _sample_eq_curve(settings.eq_db * rng.random(), rng)


def sample_colored_noise(frame_count: int, rng: Generator) -> FloatArray:
    """Return the power spectrogram of noise with a random spectral envelope."""
    white_noise = _sample_white_noise(frame_count, rng)
    envelope_db = _sample_eq_curve(4, rng) - _BAND_INDICES * np.float32(rng.uniform(0, 0.9))
    return white_noise * librosa.db_to_power(envelope_db)


def simulate_channel(
    powers: FloatArray, settings: AugmentationSettings, rng: Generator, min_snr_db: float = 0
) -> FloatArray:
    """Apply a random room and transmission channel to `powers`, and return decibels.

    Broadband noise is at least `min_snr_db` below the signal.
    """
    frame_count = len(powers)
    if rng.random() < settings.reverberation:
        rt60_s = 0.15 * 20 ** rng.random()
        powers = add_reverberation(powers, rt60_s, rng.uniform(-15, 12), rng)
    if rng.random() < settings.noise:
        noise = sample_colored_noise(frame_count, rng)
        powers = mix_powers(powers, noise, max(min_snr_db, rng.uniform(0, 42)))
    if rng.random() < settings.hum:
        hum = _loop_frames(_synthesize_hum(int(rng.integers(_HUM_VARIANT_COUNT))), frame_count, rng)
        powers = mix_powers(powers, hum, rng.uniform(-8, 32))
    if rng.random() < settings.rumble:
        cutoff_hz = rng.uniform(30, 150)
        lowpass_gains = (1 + (_get_band_centers() / cutoff_hz) ** 2) ** -rng.uniform(0.9, 3)
        rumble = _sample_white_noise(frame_count, rng) * lowpass_gains.astype(np.float32)
        powers = mix_powers(powers, rumble, rng.uniform(-15, 15))
    gain_db = rng.uniform(-1, 1) * settings.gain_db
    spectrogram_db = librosa.power_to_db(powers, amin=1e-14, top_db=None) + gain_db
    if rng.random() < settings.band_limit:
        is_telephone_band = rng.random() < 0.7
        high_hz = rng.uniform(3200, 4000) if is_telephone_band else rng.uniform(2500, 7500)
        low_hz = float(rng.choice([20, rng.uniform(100, 400)]))
        spectrogram_db += compute_bandpass_gains(low_hz, high_hz, rng.uniform(30, 90))
    if rng.random() < settings.lead_in:  # some codecs prepend silence, which creates a false onset
        lead_in_frame_count = rng.integers(min(_MAX_LEAD_IN_FRAMES, frame_count // 3) + 1)
        spectrogram_db[:lead_in_frame_count] -= np.float32(rng.uniform(30, 90))
    return spectrogram_db


def _sample_eq_curve(scale_db: float, rng: Generator) -> FloatArray:
    coefficients = rng.normal(size=len(_EQ_BASIS)) * scale_db / np.sqrt(1 + np.arange(len(_EQ_BASIS)))
    return coefficients.astype(np.float32) @ _EQ_BASIS


def _sample_white_noise(frame_count: int, rng: Generator) -> FloatArray:
    """Return a power spectrogram of white noise with a mean of one in each band."""
    return _loop_frames(_synthesize_white_noise(), frame_count, rng)


def _loop_frames(powers: FloatArray, frame_count: int, rng: Generator) -> FloatArray:
    """Return `frame_count` frames of `powers` from a random offset, wrapping around at the end."""
    return np.take(powers, np.arange(frame_count) + rng.integers(len(powers)), axis=0, mode="wrap")


@cache
def _synthesize_hum(variant: int) -> FloatArray:
    """Return the power spectrogram of one second of mains hum. Variant 0 is a DC offset."""
    rng = np.random.default_rng(variant)
    harmonics = np.arange(1, round(2 * 32 ** rng.random()) + 1)
    amplitudes = harmonics ** -rng.uniform(0.2, 2) * rng.lognormal(0, 0.6, len(harmonics))
    amplitudes[1::2] *= rng.choice((1, 1, 0.05))  # the even harmonics are sometimes suppressed
    fundamental_hz = int(rng.choice((50, 60, 50, 60, 100, 120)))
    if variant == 0:
        fundamental_hz = 0
    spectrum = np.zeros(FRAME_SETTINGS.sample_rate // 2 + 1, complex)  # one bin per hertz
    spectrum[fundamental_hz * harmonics] = amplitudes * np.exp(2j * np.pi * rng.random(len(harmonics)))
    samples = np.resize(np.fft.irfft(spectrum), FRAME_SETTINGS.sample_rate + FRAME_SETTINGS.window_length - 1)
    return _compute_powers(samples / np.abs(samples).max())


@cache
def _synthesize_white_noise() -> FloatArray:
    samples = np.random.default_rng(0).normal(0, 0.1, 60 * FRAME_SETTINGS.sample_rate).astype(np.float32)
    powers = _compute_powers(samples)
    return powers / powers.mean(axis=0)


def _compute_powers(samples: FloatArray) -> FloatArray:
    from earsift.audio.features.spectrum import compute_log_mel  # Numba is slow to import

    return librosa.db_to_power(convert_levels_to_db(compute_log_mel(samples)))


@cache
def _get_band_centers() -> FloatArray:
    return librosa.mel_frequencies(FRAME_SETTINGS.band_count + 2, fmax=FRAME_SETTINGS.sample_rate / 2)[1:-1]


@cache
def _get_band_widths() -> FloatArray:
    """Return the bandwidths in hertz. Bands hold power per hertz, so a total weights them by width."""
    return np.gradient(_get_band_centers()).astype(np.float32)
