"""Synthetic tones, hum, engines, chirps, beeps and noise: pitched or rhythmic sounds that are not music."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import signal

from recipe.audio import SAMPLE_RATE, Samples, compute_rms, generate_noise
from recipe.clips import Clip, create_rng, draw_clip_length

_WAVETABLE_SIZE = 8192
_DTMF_ROWS_HZ = (697, 770, 852, 941)
_DTMF_COLUMNS_HZ = (1209, 1336, 1477)


class Synthesizer(NamedTuple):
    """A generator of one kind of synthetic clip."""

    kind: str  # the `kind` column, and the key of the random stream
    group_prefix: str
    synthesize: Callable[[int, Generator], Samples]  # takes the sample count


def draw_log_uniform(low: float, high: float, rng: Generator) -> float:
    """Return a value between `low` and `high` whose logarithm is uniformly distributed."""
    return low * (high / low) ** rng.random()


def generate_modulation(length: int, rate_hz: float, rng: Generator) -> Samples:
    """Return a piecewise linear signal through `rate_hz` random points per second, between -1 and 1."""
    positions = np.arange(length) * rate_hz / SAMPLE_RATE
    points = rng.uniform(-1, 1, int(positions[-1]) + 2)
    return np.interp(positions, np.arange(len(points)), points)


def synthesize_harmonics(pitch_hz: Samples, max_harmonics: int, rng: Generator) -> Samples:
    """Return a unit-power wave that follows `pitch_hz`, with random harmonics below the Nyquist frequency."""
    harmonic_count = max(1, min(max_harmonics, int(SAMPLE_RATE / 2 / pitch_hz.max())))
    rolloff = np.arange(1, harmonic_count + 1) ** -rng.uniform(0.3, 2)
    amplitudes = rolloff * rng.lognormal(0, 0.7, harmonic_count)
    amplitudes[1::2] *= rng.choice((1, 0.05))  # even harmonics
    spectrum = np.r_[0, amplitudes * np.exp(2j * np.pi * rng.random(harmonic_count))]
    wavetable = np.fft.irfft(spectrum, _WAVETABLE_SIZE)
    indices = (np.cumsum(pitch_hz) / SAMPLE_RATE * _WAVETABLE_SIZE).astype(int) % _WAVETABLE_SIZE
    return wavetable[indices] / compute_rms(wavetable)


def synthesize_tone(length: int, rng: Generator) -> Samples:
    """Return a dual tone, a sweep, a siren or a steady tone."""
    pitch_hz: Samples = np.full(length, draw_log_uniform(100, 3000, rng))
    variant = ("dual", "sweep", "siren", "steady")[rng.integers(4)]
    if variant == "dual":
        lower_tone = synthesize_harmonics(pitch_hz, 1, rng)
        return lower_tone + synthesize_harmonics(pitch_hz * rng.uniform(1.05, 1.8), 1, rng)
    if variant == "sweep":
        pitch_hz = np.geomspace(pitch_hz[0], draw_log_uniform(50, 7000, rng), length)
    elif variant == "siren":
        rate_hz = draw_log_uniform(0.15, 6, rng)
        triangle = signal.sawtooth(2 * np.pi * rate_hz * np.arange(length) / SAMPLE_RATE, 0.5)
        pitch_hz = rng.uniform(500, 1200) * 2 ** (rng.uniform(0.2, 0.7) * triangle)
    return synthesize_harmonics(pitch_hz, int(rng.choice((1, 9))), rng)


def synthesize_mains_hum(length: int, rng: Generator) -> Samples:
    """Return the harmonics of a power line frequency, with noise."""
    pitch_hz = rng.choice((50, 60, 100, 120)) * (1 + 0.001 * generate_modulation(length, 0.5, rng))
    noise = draw_log_uniform(0.003, 0.5, rng) * generate_noise(length, rng.uniform(0, 2), rng)
    return synthesize_harmonics(pitch_hz.astype(float), int(draw_log_uniform(2, 120, rng)), rng) + noise


def synthesize_engine(length: int, rng: Generator) -> Samples:
    """Return irregular cylinder firings at a varying rate, with pulsed exhaust noise and gear whine."""
    base_rate_hz = draw_log_uniform(12, 220, rng)
    drift_octaves = draw_log_uniform(0.01, 0.8, rng) * generate_modulation(length, rng.uniform(0.2, 1), rng)
    jitter_octaves = 0.02 * generate_modulation(length, 30, rng)
    rate_hz = base_rate_hz * 2 ** (drift_octaves + jitter_octaves)
    firings = synthesize_harmonics(rate_hz, 80, rng) * (1 + 0.4 * generate_modulation(length, 40, rng))
    pulses = 1 + rng.random() * np.sin(2 * np.pi * np.cumsum(rate_hz) / SAMPLE_RATE)
    exhaust = draw_log_uniform(0.15, 1.5, rng) * pulses * generate_noise(length, rng.uniform(0.5, 2), rng)
    gear_whine = draw_log_uniform(0.01, 0.5, rng) * synthesize_harmonics(rate_hz * rng.uniform(6, 18), 3, rng)
    return firings + exhaust + gear_whine


def synthesize_rotors(length: int, rng: Generator) -> Samples:
    """Return propellers, fans or insects: up to four waves of similar, independently modulated pitch."""
    base_pitch_hz = draw_log_uniform(70, 500, rng)
    drift_octaves = draw_log_uniform(0.003, 0.3, rng) * generate_modulation(length, 0.7, rng)
    pitch_hz = base_pitch_hz * 2**drift_octaves
    detuning_octaves = draw_log_uniform(0.003, 0.12, rng)
    rotors = []
    for _ in range(rng.choice((1, 2, 4, 4))):
        deviation = rng.normal() + generate_modulation(length, rng.uniform(1, 8), rng)
        rotors.append(synthesize_harmonics(pitch_hz * 2 ** (detuning_octaves * deviation), 60, rng))
    noise = draw_log_uniform(0.03, 1, rng) * generate_noise(length, rng.uniform(0, 1.5), rng)
    return np.mean(rotors, axis=0) + noise


def _synthesize_bird_phrase(center_hz: float, gain: float, rng: Generator) -> Samples:
    """Return up to eight repetitions of one call, with a pitch glide and optional vibrato."""
    call_length = int(draw_log_uniform(0.03, 0.5, rng) * SAMPLE_RATE)
    glide_octaves = rng.uniform(0.05, 0.5)
    glide = glide_octaves * generate_modulation(
        call_length, rng.uniform(1, 3) * SAMPLE_RATE / call_length, rng
    )
    vibrato_octaves = rng.choice((0, 0.1))
    vibrato = vibrato_octaves * np.sin(2 * np.pi * rng.uniform(15, 90) * np.arange(call_length) / SAMPLE_RATE)
    pitch_hz = np.minimum(center_hz * 2 ** (glide + vibrato), 7500)
    wave = synthesize_harmonics(pitch_hz, int(rng.choice((1, 1, 4))), rng)
    call = gain * wave * np.hanning(call_length) ** 0.5
    pause_length = int(call_length * rng.uniform(0.2, 1.5))
    return np.tile(np.pad(call, (0, pause_length)), rng.integers(1, 9))


def synthesize_chirps(length: int, rng: Generator) -> Samples:
    """Return the phrases of up to three birds, over low-level wind noise."""
    samples = draw_log_uniform(0.003, 0.3, rng) * generate_noise(length, rng.uniform(0.5, 2), rng)
    for _ in range(rng.integers(1, 4)):
        center_hz = draw_log_uniform(900, 5500, rng)
        gain = draw_log_uniform(0.2, 1, rng)
        offset = rng.integers(SAMPLE_RATE // 2)
        while offset < length:
            phrase = _synthesize_bird_phrase(center_hz, gain, rng)
            samples[offset : offset + len(phrase)] += phrase[: length - offset]
            offset += len(phrase) + int(draw_log_uniform(0.05, 2.5, rng) * SAMPLE_RATE)
    return samples


def synthesize_beeps(length: int, rng: Generator) -> Samples:
    """Return DTMF dialing, or an alarm or busy signal at one pitch."""
    period_samples = draw_log_uniform(0.12, 1.2, rng) * SAMPLE_RATE
    beep_indices, phase = np.divmod(np.arange(length) / period_samples + rng.random(), 1)
    duty_cycle = rng.uniform(0.25, 0.7)
    envelope = (phase < duty_cycle).astype(float)
    wave: Samples
    if rng.random() < 0.3:
        beep_count = int(beep_indices[-1]) + 1
        row_hz = rng.choice(_DTMF_ROWS_HZ, beep_count)[beep_indices.astype(int)]
        column_hz = rng.choice(_DTMF_COLUMNS_HZ, beep_count)[beep_indices.astype(int)]
        wave = synthesize_harmonics(row_hz, 1, rng) + synthesize_harmonics(column_hz, 1, rng)
    else:
        pitch_hz = np.full(length, draw_log_uniform(350, 4000, rng))
        wave = synthesize_harmonics(pitch_hz, int(rng.choice((1, 9))), rng)
        if period_samples < 0.3 * SAMPLE_RATE and rng.random() < 0.5:
            envelope[beep_indices % 6 >= 4] = 0  # bursts of four beeps
    return wave * signal.convolve(envelope, np.hanning(80) / 40, "same")


def synthesize_colored_noise(length: int, rng: Generator) -> Samples:
    """Return noise with a random spectral slope, either stationary or amplitude-modulated."""
    envelope = 2 ** (rng.choice((0, 1.5)) * generate_modulation(length, rng.uniform(0.3, 3), rng))
    return envelope * generate_noise(length, rng.uniform(-0.5, 2.5), rng)


SYNTHESIZERS = (
    Synthesizer("made tone", "tone", synthesize_tone),
    Synthesizer("made mains hum", "hum", synthesize_mains_hum),
    Synthesizer("made engine", "engine", synthesize_engine),
    Synthesizer("made rotors", "rotors", synthesize_rotors),
    Synthesizer("made chirps", "chirps", synthesize_chirps),
    Synthesizer("made beeps", "beeps", synthesize_beeps),
    Synthesizer("made noise", "static", synthesize_colored_noise),
)


def generate_clips(
    synthesizers: Iterable[Synthesizer], label: str, clip_count: int, seed: int
) -> Iterator[Clip]:
    """Yield `clip_count` clips per synthesizer. The clips are independent, so each is a separate group."""
    for synthesizer in synthesizers:
        rng = create_rng(seed, synthesizer.kind)
        for index in range(clip_count):
            samples = synthesizer.synthesize(draw_clip_length(rng), rng)
            group = f"signals/{synthesizer.group_prefix}-{index}"
            yield Clip(samples, label, synthesizer.kind, group, gender="", licence="CC0")
