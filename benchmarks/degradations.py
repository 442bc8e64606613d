"""Degradations of 16 kHz audio. They share no code with the augmentations that the models are trained on."""

from collections.abc import Callable

import librosa
import numpy as np
from numpy.random import Generator
from scipy import signal

from benchmarks.audio_files import SAMPLE_RATE
from earsift.arrays import FloatArray


def scale_to_level(audio: FloatArray, level_db: float) -> FloatArray:
    """Scale `audio` to an RMS level of `level_db` dBFS."""
    return audio * 10 ** (level_db / 20) / audio.std()


def add_background(audio: FloatArray, background: FloatArray, snr_db: float) -> FloatArray:
    """Add `background`, looped to the length of `audio` and `snr_db` below its level."""
    return audio + scale_to_level(np.resize(background, len(audio)), -snr_db) * audio.std()


def apply_filter(
    audio: FloatArray, order: int, cutoff_hz: float | tuple[float, float], filter_type: str
) -> FloatArray:
    """Apply a Butterworth filter."""
    return signal.sosfilt(signal.butter(order, cutoff_hz, filter_type, fs=SAMPLE_RATE, output="sos"), audio)


def generate_hum(sample_count: int, rng: Generator) -> FloatArray:
    """Generate mains hum at 50 or 60 Hz, with harmonics at random phases."""
    phase = 2 * np.pi * rng.choice((50, 60)) * np.arange(sample_count) / SAMPLE_RATE
    harmonics = np.arange(1, rng.integers(4, 16))[:, None]
    return (np.sin(harmonics * phase + rng.uniform(0, 7, harmonics.shape)) / harmonics).sum(axis=0)


def generate_room_tone(sample_count: int, rng: Generator) -> FloatArray:
    """Generate noise with a first-order low-pass at 100 to 1,500 Hz."""
    return apply_filter(rng.normal(size=sample_count), 1, rng.uniform(100, 1500), "lowpass")


def generate_rumble(sample_count: int, rng: Generator) -> FloatArray:
    """Generate noise with a second-order low-pass at 30 to 120 Hz."""
    return apply_filter(rng.normal(size=sample_count), 2, rng.uniform(30, 120), "lowpass")


def add_reverb(audio: FloatArray, rt60_s: float, wet_db: float, rng: Generator) -> FloatArray:
    """Add reverberation at a level of `wet_db`, which decays by 60 dB in `rt60_s`."""
    response_length = int(rt60_s * SAMPLE_RATE)
    impulse_response = rng.normal(size=response_length) * np.logspace(0, -3, response_length)
    reverb = signal.fftconvolve(audio, impulse_response / np.linalg.norm(impulse_response))[: len(audio)]
    return audio + reverb * 10 ** (wet_db / 20)


def simulate_whispering(audio: FloatArray, rng: Generator) -> FloatArray:
    """Return noise that is shaped by the cepstrally smoothed spectrum of each frame."""
    cepstra = np.fft.irfft(np.log(np.abs(librosa.stft(audio, n_fft=512)) + 1e-6), axis=0)
    cepstra[24:-23] = 0
    envelope = np.exp(np.fft.rfft(cepstra, axis=0).real)
    noise_spectrum = librosa.stft(rng.normal(size=len(audio)), n_fft=512)
    return scale_to_level(librosa.istft(noise_spectrum * envelope), -25)


def insert_into_room_tone(audio: FloatArray, rng: Generator) -> FloatArray:
    """Insert the loudest 3 s of `audio` at a random offset in 30 s of room tone that is 36 dB lower."""
    excerpt_length = 3 * SAMPLE_RATE
    total_length = 30 * SAMPLE_RATE
    energies = signal.fftconvolve(audio**2, np.ones(min(excerpt_length, len(audio))), "valid")
    start = np.argmax(energies)
    excerpt = scale_to_level(audio[start : start + excerpt_length], -24)
    offset = rng.integers(total_length - excerpt_length)
    padded = np.pad(excerpt, (offset, total_length - offset - len(excerpt)))
    return padded + scale_to_level(generate_room_tone(total_length, rng), -60)


# The expected label after each of these is still `speech`.
SPEECH_DEGRADATIONS: dict[str, Callable[[FloatArray, Generator], FloatArray]] = {
    "unmodified": lambda audio, rng: audio,
    "DC offset of 0.03, speech at -40 dBFS": lambda audio, rng: scale_to_level(audio, -40) + 0.03,
    "DC offset of 0.2": lambda audio, rng: scale_to_level(audio, -30) + 0.2,
    "3 s in 30 s of room tone": insert_into_room_tone,
    "rumble at -10 dB SNR": lambda audio, rng: add_background(audio, generate_rumble(len(audio), rng), -10),
    "hum at 0 dB SNR": lambda audio, rng: add_background(audio, generate_hum(len(audio), rng), 0),
    "clipped by 32 dB": lambda audio, rng: np.clip(audio / np.abs(audio).max() * 40, -1, 1),
    "whispered": simulate_whispering,
    "hall reverberation": lambda audio, rng: add_reverb(audio, 2.5, 10, rng),
}
# Each takes a number of samples. The expected label is neither `speech` nor `music`.
NOISE_GENERATORS: dict[str, Callable[[int, Generator], FloatArray]] = {
    "1-bit noise": lambda length, rng: -rng.integers(2, size=length) / 2**15,
    "low-level hiss with a DC offset": lambda length, rng: (
        rng.normal(4, rng.uniform(1, 6), length).round() / 2**15
    ),
    "mains hum": lambda length, rng: scale_to_level(generate_hum(length, rng), rng.uniform(-45, -20)),
}
