"""A seekable file that is backed by byte-range reads."""

import errno
import io
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, override

from earsift.storage.streams import FIRST_BLOCK_BYTES

_BLOCK_GROWTH_FACTOR = 4


class RangedFile(io.RawIOBase):
    """A read-only file of `size` bytes that calls `read_range(start, stop)` for one block at a time.

    Blocks are small after a seek, and grow to `max_block_bytes` during sequential reads. With `prefetch`,
    a thread then fetches the next block while the caller processes the current one.
    """

    def __init__(
        self,
        read_range: Callable[[int, int], bytes],
        size: int,
        max_block_bytes: int,
        *,
        prefetch: bool = False,
    ) -> None:
        self._read_range = read_range
        self._size = size
        self._max_block_bytes = max_block_bytes
        self._position = 0
        self._block_offset = 0
        self._block = b""
        self._executor = ThreadPoolExecutor(1, "earsift-read") if prefetch else None
        self._next_block: Future[bytes] | None = None

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def tell(self) -> int:
        return self._position

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = (0, self._position, self._size)  # for SEEK_SET, SEEK_CUR and SEEK_END
        position = origins[whence] + offset
        if position < 0:
            raise OSError(f"negative seek position {position}")
        self._position = position
        return position

    @override
    def read(self, size: int | None = -1) -> bytes:
        stop = self._size if size is None or size < 0 else min(self._position + size, self._size)
        chunks = []
        while self._position < stop:
            offset_in_block = self._position - self._block_offset
            if not 0 <= offset_in_block < len(self._block):
                self._load_block(stop - self._position)
                continue
            chunk = self._block[offset_in_block : stop - self._block_offset]
            chunks.append(chunk)
            self._position += len(chunk)
        return b"".join(chunks)

    @override
    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    @override
    def close(self) -> None:
        if self._executor:
            self._executor.shutdown(wait=False, cancel_futures=True)
        self._block = b""
        self._next_block = None
        super().close()

    def _load_block(self, requested_bytes: int) -> None:
        """Replace the current block with the prefetched one, or with one at the current position."""
        block_end = self._block_offset + len(self._block)
        is_sequential = block_end <= self._position <= block_end + len(self._block)
        length = max(requested_bytes, FIRST_BLOCK_BYTES)
        if is_sequential:
            length = max(length, _BLOCK_GROWTH_FACTOR * len(self._block))
        length = min(length, self._max_block_bytes)

        prefetched_block = self._next_block
        self._next_block = None
        if is_sequential and prefetched_block:
            self._block = prefetched_block.result()
            self._block_offset = block_end
        else:
            self._block = self._fetch_block(self._position, length)
            self._block_offset = self._position

        next_offset = self._block_offset + len(self._block)
        if self._executor and is_sequential and self._block_offset > 0 and next_offset < self._size:
            self._next_block = self._executor.submit(self._fetch_block, next_offset, length)

    def _fetch_block(self, offset: int, length: int) -> bytes:
        block = self._read_range(offset, min(offset + length, self._size))
        if not block:
            raise OSError(errno.ESTALE, "The file was truncated while it was being read")
        return block
