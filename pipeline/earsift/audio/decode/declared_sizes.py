"""File sizes declared in headers, which distinguish a truncated download from a short recording."""

import re
import struct
from collections.abc import Callable

from earsift.audio.decode import mpeg, sniff
from earsift.audio.decode.byte_range import ByteRange

# Muxers that cannot seek back write one of these, or a slightly smaller number, in a length field.
_PLACEHOLDER_LENGTHS = (2**31, 2**32, 2_000_000_000, 0x7F000000)
_TOLERANCE_BYTES = 16  # muxers disagree on whether a length includes its own header and padding
_UNKNOWN_LARGER_SIZE = 2**64  # the file is truncated, but its full size is unknown
_MAX_CHUNKS = 256
_MP3_TAIL_BYTES = 6000  # four frames at the highest bit rate
_MPEG_PACKET_HEADER = re.compile(rb"\0\0\x01[\xbd-\xef](..)", re.S)
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MATROSKA_SEGMENT_ID = bytes.fromhex("18538067")


def read_declared_size(demuxer: str, byte_range: ByteRange) -> int:
    """Return the minimum size that the headers imply, or 0 if unknown, as for a file written to a pipe."""
    if demuxer not in _MIN_SIZE_READERS:
        return 0
    try:
        return _MIN_SIZE_READERS[demuxer](byte_range)
    except struct.error:  # the file ends inside a header
        return _UNKNOWN_LARGER_SIZE


def describe_missing_bytes(demuxer: str, byte_range: ByteRange) -> str | None:
    """Return an error message if the file is smaller than its headers declare, or None."""
    declared_size = read_declared_size(demuxer, byte_range)
    if declared_size <= byte_range.size + _TOLERANCE_BYTES:
        return None
    if declared_size == _UNKNOWN_LARGER_SIZE:
        return "cut short: the file ends inside a packet"
    return f"cut short: {byte_range.size:,} bytes where the headers need {declared_size:,}"


def find_concatenated_file(demuxer: str | None, byte_range: ByteRange) -> int | None:
    """Return the offset of a second file appended to the first, or None. FFmpeg would ignore that file."""
    if demuxer not in _FILE_SIZE_READERS:
        return None
    try:
        end = _FILE_SIZE_READERS[demuxer](byte_range)
    except struct.error:
        return None
    return end if end > 0 and sniff.detect_demuxer(byte_range.read(end, sniff.HEAD_BYTES)) else None


def _read_struct(layout: str, byte_range: ByteRange, offset: int) -> tuple:
    return struct.unpack(layout, byte_range.read(offset, struct.calcsize(layout)))


def _compute_end(start: int, length: int) -> int:
    """Return `start + length`, or 0 if `length` is a placeholder."""
    is_placeholder = any(-(1 << 16) <= length - placeholder <= 64 for placeholder in _PLACEHOLDER_LENGTHS)
    return 0 if is_placeholder else start + length


def _find_chunk_end(byte_range: ByteRange, chunk_id: bytes, header_layout: str, offset: int = 12) -> int:
    for _ in range(_MAX_CHUNKS):
        if offset >= byte_range.size:
            break
        current_id, length = _read_struct(header_layout, byte_range, offset)
        offset += struct.calcsize(header_layout)
        if current_id == chunk_id:
            return _compute_end(offset, length)
        offset += length + length % 2
    return 0


def _read_wav_size(byte_range: ByteRange) -> int:
    magic = byte_range.read(0, 4)
    if magic in (b"RF64", b"BW64"):
        return _read_struct("<q", byte_range, 20)[0] + 8
    return _find_chunk_end(byte_range, b"data", ">4sI" if magic == b"RIFX" else "<4sI")


def _read_mp3_size(byte_range: ByteRange) -> int:
    declared = mpeg.parse_vbr_header(byte_range.read(0, sniff.HEAD_BYTES))
    # Some encoders count the tags in the size. `describe_corruption` detects a smaller loss by duration.
    if declared and declared.size > 1.05 * byte_range.size + byte_range.start:
        return declared.size
    tail = byte_range.read_tail(_MP3_TAIL_BYTES)
    return byte_range.size - len(tail) + mpeg.find_end_of_frames(tail)


def _read_riff_size(byte_range: ByteRange) -> int:
    is_big_endian = byte_range.read(0, 4) in (b"RIFX", b"FORM")
    (length,) = _read_struct(">I" if is_big_endian else "<I", byte_range, 4)
    return _compute_end(8, length)


def _read_w64_size(byte_range: ByteRange) -> int:
    (length,) = _read_struct("<Q", byte_range, 16)
    return length if length < 2**62 else 0


def _read_flv_size(byte_range: ByteRange) -> int:
    # Each FLV tag is followed by its size, so the last four bytes must point back to a tag of that size.
    tag_size = int.from_bytes(byte_range.read_tail(4))
    payload_size = int.from_bytes(byte_range.read(byte_range.size - 3 - tag_size, 3))
    return 0 if payload_size + 11 == tag_size else _UNKNOWN_LARGER_SIZE


def _read_program_stream_size(byte_range: ByteRange) -> int:
    tail = byte_range.read_tail(1 << 16)
    packet_ends = [header.end() + int.from_bytes(header[1]) for header in _MPEG_PACKET_HEADER.finditer(tail)]
    # Audio data can resemble a packet header, so the file is complete if any match ends at end of file.
    if not packet_ends or any(0 <= len(tail) - end <= _TOLERANCE_BYTES for end in packet_ends):
        return 0
    return byte_range.size - len(tail) + packet_ends[-1]


def _read_transport_stream_size(byte_range: ByteRange) -> int:
    has_whole_packets = any(byte_range.size % packet_size == 0 for packet_size in (188, 192, 204))
    return 0 if has_whole_packets else _UNKNOWN_LARGER_SIZE


def _read_mov_size(byte_range: ByteRange) -> int:
    offset = 0
    for _ in range(_MAX_CHUNKS):
        if offset + 8 > byte_range.size:
            break
        length, box_type = _read_struct(">I4s", byte_range, offset)
        if box_type == b"ftyp" and offset:  # the start of a concatenated file
            break
        if length == 1:  # a 64-bit length follows
            (length,) = _read_struct(">Q", byte_range, offset + 8)
        is_essential = box_type in (b"mdat", b"moof", b"moov")
        if length < 8 or (offset + length > byte_range.size and not is_essential):
            return 0
        offset += length
    return offset


def _read_asf_size(byte_range: ByteRange) -> int:
    offset = 30
    for _ in range(_MAX_CHUNKS):
        guid, length = _read_struct("<16sQ", byte_range, offset)
        if guid == _ASF_FILE_PROPERTIES_GUID:
            size, flags = _read_struct("<Q40xI", byte_range, offset + 40)
            is_broadcast = flags & 1
            return 0 if is_broadcast else size
        offset += length
    return 0


def _read_matroska_size(byte_range: ByteRange) -> int:
    # The segment ID is followed by its length as an EBML variable-width integer.
    offset = byte_range.read(0, 256).find(_MATROSKA_SEGMENT_ID) + 4
    width = 9 - _read_struct("B", byte_range, offset)[0].bit_length()
    value_mask = (1 << 7 * width) - 1  # a length with all of these bits set is unknown
    length = int.from_bytes(byte_range.read(offset, width)) & value_mask
    return 0 if offset < 4 or length == value_mask else offset + width + length


def _read_realmedia_size(byte_range: ByteRange) -> int:
    if byte_range.read(0, 4) != b".RMF":
        version, header_size, data_size = _read_struct(">4xHH10xI", byte_range, 0)
        return 8 + header_size + data_size if version == 3 else 0
    offset = 0
    for _ in range(_MAX_CHUNKS):
        chunk_id, length = _read_struct(">4sI", byte_range, offset)
        offset += length
        if chunk_id == b"DATA":
            return offset - 18  # some muxers count the chunk header twice
    return 0


# By demuxer: the offset at which the audio data must end.
_MIN_SIZE_READERS: dict[str, Callable[[ByteRange], int]] = {
    "wav": _read_wav_size,
    "mov": _read_mov_size,
    "asf": _read_asf_size,
    "matroska": _read_matroska_size,
    "rm": _read_realmedia_size,
    "aiff": lambda byte_range: _find_chunk_end(byte_range, b"SSND", ">4sI"),
    "caf": lambda byte_range: _find_chunk_end(byte_range, b"data", ">4sq", offset=8),
    "avi": _read_riff_size,
    "au": lambda byte_range: _compute_end(*_read_struct(">II", byte_range, 4)),
    "w64": _read_w64_size,
    "mp3": _read_mp3_size,
    "flv": _read_flv_size,
    "mpeg": _read_program_stream_size,
    "mpegts": _read_transport_stream_size,
}
# By demuxer: the offset at which the whole file ends, including chunks after the audio data.
_FILE_SIZE_READERS: dict[str, Callable[[ByteRange], int]] = {
    "wav": _read_riff_size,
    "aiff": _read_riff_size,
    **{demuxer: _MIN_SIZE_READERS[demuxer] for demuxer in ("mov", "asf", "matroska", "au", "w64")},
}
