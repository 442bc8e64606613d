"""Synthetic recordings in easily separable classes, and label tables for them."""

import csv
import wave

import numpy as np

SAMPLE_RATE = 16_000


def synthesize_signal(signal_type, duration_s, rng):
    """Return samples of "hiss", "hum" or "beeps", or silence for any other `signal_type`."""
    times = np.arange(round(duration_s * SAMPLE_RATE)) / SAMPLE_RATE
    noise = rng.normal(0, 0.1, len(times))
    pitch_factor = rng.uniform(0.9, 1.1)
    if signal_type == "hiss":
        return noise
    if signal_type == "hum":
        return 0.3 * np.sin(2 * np.pi * 200 * pitch_factor * times) * (1.1 + np.sin(7 * times)) + noise / 30
    if signal_type == "beeps":
        return 0.3 * np.sin(2 * np.pi * 2000 * pitch_factor * times) * (times % 0.25 < 0.1) + noise / 30
    return np.zeros(len(times))


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())


def write_label_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_recordings(directory, signal_types, *, group_count=6, duration_s=2.1, seed=0):
    """Write two WAV files per group and label, and return their rows. `signal_types` is keyed by label."""
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    rows = []
    for label, signal_type in signal_types.items():
        for index in range(2 * group_count):
            path = directory / f"{label}-{seed}-{index}.wav"
            write_wav(path, synthesize_signal(signal_type, duration_s, rng))
            rows.append({"path": str(path), "label": label, "group": f"{label}-{seed}-{index // 2}"})
    return rows
