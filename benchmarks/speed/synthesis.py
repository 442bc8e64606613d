"""Web-like recordings, concatenated from corpus clips: 44.1 kHz stereo MP3 and AAC at 128 kbit/s."""

import random
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from scipy.signal import resample_poly

from benchmarks.audio_files import SAMPLE_RATE, load_samples, write_wav


class Section(NamedTuple):
    """An interval of a recording that is filled with random clips."""

    clip_paths: Sequence[Path]
    duration_s: float


OUTPUT_SAMPLE_RATE = 44_100
_CODECS = {".mp3": ("libmp3lame", 1152), ".m4a": ("aac", 1024)}  # the encoder, and the samples per packet
_ENCODER_OPTIONS: dict[str, Any] = {"layout": "stereo", "format": "fltp", "bit_rate": 128_000}
_ECHO_DELAY_SAMPLES = 300  # an echo makes the right channel differ from the left
_SECTION_PAIR_S = 300  # the mean duration of two adjacent sections of a podcast


@cache
def _encode_clip(clip_path: Path, suffix: str) -> list[bytes]:
    """Return the packets of a clip. They are cached because encoding costs more than what is measured."""
    left = resample_poly(load_samples(clip_path), OUTPUT_SAMPLE_RATE, SAMPLE_RATE)
    stereo = np.stack([left, 0.8 * left + 0.2 * np.roll(left, _ECHO_DELAY_SAMPLES)])
    # Trailing silence forces out the last packets.
    # In PyAV 19.2, flushing the MP3 encoder fails at this bitrate.
    padded = np.pad(stereo, ((0, 0), (0, 2 * OUTPUT_SAMPLE_RATE)))
    frame = av.AudioFrame.from_ndarray(padded, "fltp", "stereo")
    frame.sample_rate = OUTPUT_SAMPLE_RATE
    codec, packet_samples = _CODECS[suffix]
    encoder: Any = av.CodecContext.create(codec, "w")
    encoder.sample_rate = OUTPUT_SAMPLE_RATE
    for name, value in _ENCODER_OPTIONS.items():
        setattr(encoder, name, value)
    return [bytes(packet) for packet in encoder.encode(frame)[: len(left) // packet_samples + 1]]


def write_recording(path: Path, sections: Iterable[Section], rng: random.Random) -> None:
    """Write `sections` to `path`, whose suffix selects the codec."""
    codec, packet_samples = _CODECS[path.suffix]
    payloads: list[bytes] = []
    for section in sections:
        end_index = len(payloads) + round(section.duration_s * OUTPUT_SAMPLE_RATE / packet_samples)
        while len(payloads) < end_index:
            payloads += _encode_clip(rng.choice(section.clip_paths), path.suffix)[: end_index - len(payloads)]
    time_base = Fraction(1, OUTPUT_SAMPLE_RATE)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, OUTPUT_SAMPLE_RATE, **_ENCODER_OPTIONS)
        for index, payload in enumerate(payloads):
            packet: av.Packet = av.Packet(payload)
            packet.stream = stream
            packet.time_base = time_base
            packet.duration = packet_samples
            packet.pts = packet.dts = index * packet_samples
            container.mux_one(packet)


def write_looped_wav(path: Path, clip_path: Path, duration_s: float, sample_rate: int = SAMPLE_RATE) -> None:
    """Write a clip, looped from its peak sample. `sample_rate` is declared without resampling."""
    audio = load_samples(clip_path)
    rotated = np.roll(audio, -np.abs(audio).argmax()).clip(-1, 1)
    write_wav(path, np.resize(rotated, round(duration_s * sample_rate)), sample_rate)


def plan_podcast(
    main_clips: Sequence[Path],
    other_clips: Sequence[Path],
    duration_s: float,
    main_fraction: float,
    rng: random.Random,
) -> list[Section]:
    """Return alternating sections of random lengths. `main_clips` fill `main_fraction` of the time."""
    pair_count = max(2, round(duration_s / _SECTION_PAIR_S))
    sequences = []
    for clip_paths, fraction in ((main_clips, main_fraction), (other_clips, 1 - main_fraction)):
        weights = [rng.uniform(0.2, 1) for _ in range(pair_count)]
        sequences.append(
            [Section(clip_paths, fraction * duration_s * weight / sum(weights)) for weight in weights]
        )
    if rng.random() >= 0.5:
        sequences.reverse()
    return [section for pair in zip(*sequences, strict=True) for section in pair]
