"""Drum machine loops, and the alignment of syllables to a loop's rhythmic grid."""

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import signal

from recipe.audio import SAMPLE_RATE, Samples, compute_rms, generate_noise
from recipe.signals import Synthesizer, draw_log_uniform, synthesize_harmonics

_MINOR_SCALE_SEMITONES = np.array((0, 2, 3, 5, 7, 8, 10, 12))
_LOOP_STEPS = 32  # sixteenth notes in two bars


def draw_step_duration(rng: Generator) -> float:
    """Return the duration of a sixteenth note in seconds, at a tempo of 70 to 130 beats per minute."""
    return 15 / rng.uniform(70, 130)  # 60 s per minute / 4 sixteenth notes per beat


def _create_decay_envelope(duration_s: float) -> Samples:
    return np.logspace(0, -2.5, int(duration_s * SAMPLE_RATE))


def _synthesize_noise_drum(cutoff_hz: float, duration_s: float, rng: Generator) -> Samples:
    noise = generate_noise(int(duration_s * SAMPLE_RATE), rng.uniform(0, 1), rng)
    high_pass = signal.butter(2, cutoff_hz, "highpass", fs=SAMPLE_RATE, output="sos")
    return signal.sosfilt(high_pass, noise) * _create_decay_envelope(duration_s)


def _synthesize_kick_drum(rng: Generator) -> Samples:
    envelope = _create_decay_envelope(rng.uniform(0.15, 0.7))
    pitch_hz = rng.uniform(40, 65) * (1 + rng.uniform(1, 4) * envelope ** rng.uniform(4, 12))
    drive = rng.uniform(1, 4)
    return np.tanh(drive * np.sin(2 * np.pi * np.cumsum(pitch_hz) / SAMPLE_RATE) * envelope)


def _synthesize_chord(root_hz: float, note_count: int, duration_s: float, rng: Generator) -> Samples:
    envelope = _create_decay_envelope(duration_s) ** rng.uniform(0.2, 1)
    pitches_hz = root_hz * 2 ** (rng.choice(_MINOR_SCALE_SEMITONES, note_count, replace=False) / 12)
    notes = [synthesize_harmonics(np.full(len(envelope), pitch_hz), 12, rng) for pitch_hz in pitches_hz]
    return sum(notes) * envelope / note_count


def synthesize_loop(length: int, step_s: float, rng: Generator) -> Samples:
    """Return two bars of kick, snare, hi-hat, bass and chords, repeated to `length` samples at unit power."""
    loop = np.zeros(int(_LOOP_STEPS * step_s * SAMPLE_RATE))

    def add_at_steps(samples: Samples, steps: NDArray[np.integer], gain: float) -> None:
        for step in steps:
            offset = int(step * step_s * SAMPLE_RATE)
            loop[(offset + np.arange(len(samples))) % len(loop)] += gain * samples

    kick = _synthesize_kick_drum(rng)
    add_at_steps(kick, np.r_[0, 16, rng.choice(_LOOP_STEPS, rng.integers(2, 8))], 1)
    snare = _synthesize_noise_drum(draw_log_uniform(200, 1500, rng), rng.uniform(0.1, 0.35), rng)
    add_at_steps(snare, np.arange(4, _LOOP_STEPS, 8), draw_log_uniform(0.2, 0.7, rng))
    hi_hat = _synthesize_noise_drum(rng.uniform(4000, 6500), rng.uniform(0.03, 0.15), rng)
    hi_hat_steps = np.arange(0, _LOOP_STEPS, rng.choice((1, 2, 2, 4)))
    add_at_steps(hi_hat, hi_hat_steps, draw_log_uniform(0.05, 0.5, rng))

    root_hz = draw_log_uniform(40, 70, rng)
    for octave, note_count in ((0, 1), (2, 3), (3, 1)):  # bass, chords and melody
        gain = draw_log_uniform(0.03, 0.3, rng)
        if rng.random() >= 0.7:  # a muted track
            gain = 0
        steps_per_note = rng.choice((2, 4, 8))
        for step in range(0, _LOOP_STEPS, steps_per_note):
            chord = _synthesize_chord(root_hz * 2**octave, note_count, steps_per_note * step_s, rng)
            add_at_steps(chord, np.array([step]), gain)
    return np.resize(loop, length) / compute_rms(loop)


def synthesize_beat(length: int, rng: Generator) -> Samples:
    """Return `length` samples of a loop at a random tempo."""
    return synthesize_loop(length, draw_step_duration(rng), rng)


BEAT_SYNTHESIZER = Synthesizer("made beat", "beat", synthesize_beat)


def find_syllable_frames(power: Samples) -> NDArray[np.integer]:
    """Return the indices of the peaks of the frame `power`, and of the first and last frames."""
    amplitude = signal.convolve(np.sqrt(power), np.hanning(7), "same")
    peak_frames, _ = signal.find_peaks(amplitude, distance=9, prominence=0.08 * amplitude.max())
    return np.r_[0, peak_frames, len(power) - 1]


def align_syllables_to_grid(power: Samples, step_frames: float, rng: Generator) -> Samples:
    """Return the source position of each output frame, so that syllables fall on multiples of `step_frames`.

    Pauses are compressed to fit, and the speech repeats if it ends before the output does.
    """
    syllable_frames = find_syllable_frames(power)
    step_counts = rng.choice((1, 2, 4), len(syllable_frames) - 1, p=(0.75, 0.21, 0.04))
    target_frames = np.r_[0, np.cumsum(step_counts)] * step_frames
    return np.interp(np.arange(len(power)) % target_frames[-1], target_frames, syllable_frames)
