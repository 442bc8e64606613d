"""Synthetic recordings, encoded with the codecs in PyAV's wheel."""

import io
import struct
from types import SimpleNamespace

import av
import numpy as np

from earsift.audio.decode.supervisor import get_decoder

SAMPLE_RATE = 16_000


def make_sine(frequency_hz, duration_s, rate=SAMPLE_RATE, amplitude=0.3):
    phases = 2 * np.pi * frequency_hz * np.arange(round(duration_s * rate)) / rate
    return (amplitude * np.sin(phases)).astype(np.float32)


def make_noise(duration_s, rate=SAMPLE_RATE, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, round(duration_s * rate)).astype(np.float32)


def encode_audio(
    samples, container, codec, rate=SAMPLE_RATE, *, piped=False, options=None, tags=(), **settings
):
    """Encode mono `samples`. With `piped`, the muxer cannot seek back to write the length fields."""
    file = io.BytesIO()
    destination = SimpleNamespace(write=file.write) if piped else file
    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate = rate
    frame.pts = 0
    with av.open(destination, "w", format=container, options=options) as output:
        output.metadata.update(tags)
        stream = output.add_stream(codec, rate, layout="mono", **{"bit_rate": 48_000, **settings})
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def encode_wav(channels, rate=SAMPLE_RATE, length=None):
    """Encode (channels, samples) in their own dtype. `length` overrides the length fields of the header."""
    channels = np.atleast_2d(channels)
    body = channels.T.tobytes()
    block_align = len(channels) * channels.itemsize
    format_tag = 3 if channels.dtype.kind == "f" else 1
    format_chunk = struct.pack(
        "<IHHIIHH",
        16,
        format_tag,
        len(channels),
        rate,
        rate * block_align,
        block_align,
        8 * channels.itemsize,
    )
    riff_length = struct.pack("<I", 36 + len(body) if length is None else length)
    data_length = struct.pack("<I", len(body) if length is None else length)
    return b"RIFF" + riff_length + b"WAVEfmt " + format_chunk + b"data" + data_length + body


def decode_frames(data):
    """Return the concatenated frames and the outcome."""
    *frame_blocks, outcome = get_decoder().decode(data)
    return np.concatenate(frame_blocks or [np.zeros((0, 40), np.uint8)]), outcome


def decode_outcome(data):
    return decode_frames(data)[1]


class CountingFile(io.BytesIO):
    """A file that counts the bytes read from it."""

    bytes_read = 0

    def read(self, size=-1):
        data = super().read(size)
        self.bytes_read += len(data)
        return data
