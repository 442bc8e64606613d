"""Parsing of MP3 and MP2 frame headers, to find the start and the expected length of a stream."""

import re
import struct
from functools import lru_cache
from typing import NamedTuple

_FRAME_HEADER = re.compile(rb"\xff(?=[\xe2-\xe5\xf2-\xf5\xfa-\xfd][\x10-\xef])")
_VBR_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f](.{8})|VBRI\0\x01....(.{8})", re.S)

# In kbit/s, by the bit rate index of the frame header.
_MPEG1_LAYER2_BIT_RATES = (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)
_MPEG1_LAYER3_BIT_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG2_BIT_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MPEG1_SAMPLE_RATES = (44_100, 48_000, 32_000)
_SAMPLE_RATE_DIVISORS = (4, 1, 2, 1)  # by version: MPEG-2.5, reserved, MPEG-2, MPEG-1


class Length(NamedTuple):
    """The length of a frame or a stream."""

    size: int  # bytes
    duration_s: float


def has_frames_at(data: bytes, offset: int = 0) -> bool:
    """Return whether three consecutive MPEG frames start at `offset`, which is unlikely in other data."""
    for _ in range(3):
        frame = _read_frame_length(data, offset)
        if frame is None:
            return False
        offset += frame.size
    return True


def find_first_frame(data: bytes) -> int | None:
    """Return the offset of the first run of frames, or None."""
    offsets = (match.start() for match in _FRAME_HEADER.finditer(data))
    return next((offset for offset in offsets if has_frames_at(data, offset)), None)


def find_end_of_frames(data: bytes) -> int:
    """Return the end offset of the first run of frames. It exceeds `len(data)` if a frame is truncated."""
    offset = find_first_frame(data) or 0
    while frame := _read_frame_length(data, offset):
        offset += frame.size
    return offset


def parse_vbr_header(head: bytes) -> Length | None:
    """Return the stream length from the Xing or VBRI header in the first frame, or None."""
    offset = find_first_frame(head) or 0
    frame = _read_frame_length(head, offset)
    match = _VBR_HEADER.search(head, offset, offset + 60)
    if not frame or not match:
        return None
    xing_fields, vbri_fields = match.groups()
    if xing_fields:
        frame_count, size = struct.unpack(">II", xing_fields)
    else:
        size, frame_count = struct.unpack(">II", vbri_fields)
    return Length(size, frame_count * frame.duration_s) if frame_count else None


def _read_frame_length(data: bytes, offset: int) -> Length | None:
    return _parse_frame_header(data[offset : offset + 3])


@lru_cache(1024)
def _parse_frame_header(header: bytes) -> Length | None:
    if not _FRAME_HEADER.match(header):
        return None
    version = header[1] >> 3 & 3
    is_layer3 = header[1] & 6 == 2
    bit_rate_index = header[2] >> 4
    sample_rate_index = header[2] >> 2 & 3
    padding_bytes = header[2] >> 1 & 1
    if sample_rate_index == 3:  # reserved
        return None

    if version == 3:  # MPEG-1
        bit_rates = _MPEG1_LAYER3_BIT_RATES if is_layer3 else _MPEG1_LAYER2_BIT_RATES
        sample_count = 1152
    else:
        bit_rates = _MPEG2_BIT_RATES
        sample_count = 576 if is_layer3 else 1152
    sample_rate = _MPEG1_SAMPLE_RATES[sample_rate_index] // _SAMPLE_RATE_DIVISORS[version]
    bytes_per_second = bit_rates[bit_rate_index] * 125
    return Length(sample_count * bytes_per_second // sample_rate + padding_bytes, sample_count / sample_rate)
