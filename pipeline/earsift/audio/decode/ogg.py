"""Parsing of Ogg pages, to detect truncation and the boundaries of a chained file.

A chained Ogg file is a concatenation of complete Ogg files, which the specification calls links.
"""

from typing import override

from earsift.audio.decode.byte_range import ByteRange, ByteRangeFile

_PAGE_MAGIC = b"OggS\0"
_FIRST_PAGE_PREFIX = _PAGE_MAGIC + b"\x02" + bytes(8)  # the beginning-of-stream flag, and granule position 0
_END_OF_STREAM_FLAG = 4
_PAGE_HEADER_BYTES = 27  # without the segment table
_GRANULE_FIELD = slice(6, 14)
_SERIAL_FIELD = slice(14, 18)
_PROBE_BYTES = 8192
_MAX_PAGE_BYTES = _PAGE_HEADER_BYTES + 255 + 255 * 255


class LinkFile(ByteRangeFile):
    """A file that ends with the first link. `byte_range` shrinks when a read reaches the next link."""

    def __init__(self, byte_range: ByteRange) -> None:
        super().__init__(byte_range)
        # A link starts with one beginning-of-stream page for each of its streams.
        self._body_offset = 0
        while True:
            header = byte_range.read(self._body_offset, _PAGE_HEADER_BYTES + 255)
            if not header.startswith(_FIRST_PAGE_PREFIX):
                break
            self._body_offset += _compute_page_size(header)

    def seekable(self) -> bool:
        """Return False, so that FFmpeg does not read the duration from the last page of another link."""
        return False

    @override
    def read(self, length: int) -> bytes:
        data = self.byte_range.read(self.position, length + len(_FIRST_PAGE_PREFIX))
        next_link_offset = data.find(_FIRST_PAGE_PREFIX, max(0, self._body_offset - self.position))
        if next_link_offset >= 0:
            self.byte_range = self.byte_range.slice_to(self.position + next_link_offset)
            length = min(length, next_link_offset)
        self.position += min(length, len(data))
        return data[:length]


def is_truncated(link: ByteRange) -> bool:
    """Return whether the last page is incomplete or lacks the end-of-stream flag."""
    page = _read_last_page(link)
    return _compute_page_size(page) > len(page) or not page[5] & _END_OF_STREAM_FLAG


def is_chained(byte_range: ByteRange) -> bool:
    """Return whether the last page belongs to a stream that is not in the first link."""
    serial_number = _read_last_page(byte_range)[_SERIAL_FIELD]
    return _FIRST_PAGE_PREFIX + serial_number not in byte_range.read(0, _PROBE_BYTES)


def read_last_granule(link: ByteRange) -> int | None:
    """Return the end time of `link` in its stream's time base, or None unless it has exactly one stream."""
    head = link.read(0, _PROBE_BYTES)
    page = _read_last_page(link)
    if head.count(_FIRST_PAGE_PREFIX) != 1 or head[_SERIAL_FIELD] != page[_SERIAL_FIELD]:
        return None
    return int.from_bytes(page[_GRANULE_FIELD], "little", signed=True)


def _read_last_page(byte_range: ByteRange) -> bytes:
    for length in (_PROBE_BYTES, 2 * _MAX_PAGE_BYTES):
        tail = byte_range.read_tail(length)
        offset = tail.rfind(_PAGE_MAGIC)
        if offset >= 0:
            return tail[offset:]
    return b""


def _compute_page_size(page: bytes) -> int:
    segment_count = page[_PAGE_HEADER_BYTES - 1] if len(page) >= _PAGE_HEADER_BYTES else 0
    segment_sizes = page[_PAGE_HEADER_BYTES : _PAGE_HEADER_BYTES + segment_count]
    return _PAGE_HEADER_BYTES + segment_count + sum(segment_sizes)
