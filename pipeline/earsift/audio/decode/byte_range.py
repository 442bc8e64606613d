"""Random access to a range of a recording's bytes, in memory, in a file or in another process."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import BinaryIO

_MIN_READ_AHEAD_BYTES = 1 << 16
_MAX_READ_AHEAD_BYTES = 1 << 20


@dataclass(frozen=True)
class ByteRange:
    """The bytes [start, end) of a source that `read_source(offset, length)` reads."""

    read_source: Callable[[int, int], bytes]
    start: int
    end: int
    name: str = ""  # the file name, whose extension identifies headerless formats

    @staticmethod
    def from_data(data: bytes | BinaryIO | ByteRange, name: str = "") -> ByteRange:
        """Return the range that covers all of `data`."""
        if isinstance(data, ByteRange):
            return data
        if isinstance(data, bytes):
            return ByteRange(lambda offset, length: data[offset : offset + length], 0, len(data), name)

        def read_file(offset: int, length: int) -> bytes:
            data.seek(offset)
            return data.read(length)

        return ByteRange(read_file, 0, data.seek(0, os.SEEK_END), name)

    @property
    def size(self) -> int:
        """The number of bytes in the range."""
        return self.end - self.start

    def read(self, offset: int, length: int) -> bytes:
        """Return up to `length` bytes at `offset`, which is relative to the start of the range."""
        length = min(length, self.size - offset)
        if length <= 0 or offset < 0:
            return b""
        return self.read_source(self.start + offset, length)

    def read_tail(self, length: int) -> bytes:
        """Return up to `length` bytes from the end of the range."""
        return self.read(max(0, self.size - length), length)

    def slice_from(self, offset: int) -> ByteRange:
        """Return the range without its first `offset` bytes."""
        return replace(self, start=min(self.start + offset, self.end))

    def slice_to(self, offset: int) -> ByteRange:
        """Return the first `offset` bytes of the range."""
        return replace(self, end=min(self.start + offset, self.end))


class ByteRangeFile:
    """A byte range as a file object. It has no name, so FFmpeg detects the format from the content alone."""

    def __init__(self, byte_range: ByteRange) -> None:
        self.byte_range = byte_range
        self.position = 0

    def read(self, length: int) -> bytes:
        """Read up to `length` bytes at the current position."""
        data = self.byte_range.read(self.position, length)
        self.position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """Set the position and return it, or return -1 if it would be negative."""
        origin = (0, self.position, self.byte_range.size)[whence]
        if origin + offset < 0:
            return -1
        self.position = origin + offset
        return self.position

    def tell(self) -> int:
        """Return the current position."""
        return self.position


class ReadAheadBuffer:
    """Coalesce small reads into larger ones, which grow while access is sequential."""

    def __init__(self, read_source: Callable[[int, int], bytes]) -> None:
        self._read_source = read_source
        self._head = b""  # cached, since headers are read again after the audio
        self._buffer = b""
        self._buffer_offset = 0
        self._sequential_start = 0

    def read(self, offset: int, length: int) -> bytes:
        """Return `length` bytes at `offset`."""
        if offset + length <= len(self._head):
            return self._head[offset : offset + length]
        if offset < self._buffer_offset or offset + length > self._buffer_offset + len(self._buffer):
            self._refill_buffer(offset, length)
        start = offset - self._buffer_offset
        return self._buffer[start : start + length]

    def _refill_buffer(self, offset: int, length: int) -> None:
        start = offset - self._buffer_offset
        if 0 <= start <= len(self._buffer):
            overlap = self._buffer[start:]  # reused, so that sequential reads never seek backward
        else:
            overlap = b""
            self._sequential_start = offset
        sequential_bytes = offset - self._sequential_start
        read_ahead = min(max(_MIN_READ_AHEAD_BYTES, sequential_bytes // 4), _MAX_READ_AHEAD_BYTES)
        missing_bytes = length - len(overlap)
        self._buffer = overlap + self._read_source(offset + len(overlap), max(missing_bytes, read_ahead))
        self._buffer_offset = offset
        if offset == 0 and not self._head:
            self._head = self._buffer
