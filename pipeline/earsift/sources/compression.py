"""Streaming decompression in bounded memory that preserves the data before a truncation or corruption."""

import bz2
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from compression import zstd
from dataclasses import replace
from itertools import chain
from typing import Any, BinaryIO, cast, override

from earsift.audio.decode.sniff import COMPRESSION_FORMATS, detect_archive_format
from earsift.sources.member import Member, load_member_from_blocks
from earsift.storage.streams import BLOCK_BYTES, CorruptDataError, check_compression_ratio, iterate_blocks

GZIP_MAGIC = b"\x1f\x8b\x08"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# Values of zlib's `wbits`, which selects the wrapper around the DEFLATE data.
GZIP_WBITS = 16 + zlib.MAX_WBITS
RAW_DEFLATE_WBITS = -zlib.MAX_WBITS
ARCHIVE_EXPANSION_ALLOWANCE_BYTES = 4 << 30  # an archive may reach this size at any compression ratio
MAX_LZMA_MEMORY_BYTES = 256 << 20
TRUNCATED_STREAM_ERROR = "the compressed data is truncated"
CORRUPT_STREAM_ERROR = "the compressed data is corrupt"

_READ_BYTES = 1 << 16
_MAGIC_BYTES = 8  # sufficient to identify every supported compression format
_MAX_TRACKED_STREAMS = 64
_COMPRESSION_SUFFIX = re.compile(r"(?i)\.(gz|bz2|xz|zst)$")
_DECOMPRESSORS_BY_MAGIC: dict[bytes, Callable[[], Any]] = {
    GZIP_MAGIC: lambda: zlib.decompressobj(GZIP_WBITS),
    b"BZh": bz2.BZ2Decompressor,
    b"\xfd7zXZ\0": lambda: lzma.LZMADecompressor(memlimit=MAX_LZMA_MEMORY_BYTES),
}


def is_compressed(head: bytes) -> bool:
    """Return whether `head` starts a gzip, bzip2, xz or Zstandard stream."""
    return detect_archive_format(head) in COMPRESSION_FORMATS


def decompress_stream(source: Iterator[bytes], decompressor: Any) -> Iterator[bytes]:
    """Yield the blocks of one compressed stream, using a zlib, bz2 or lzma `decompressor`.

    Input that was read beyond the end of the stream remains in `decompressor.unused_data`.
    """
    may_have_buffered_output = False
    while not decompressor.eof:
        # zlib returns unprocessed input in `unconsumed_tail`; bz2 and lzma buffer it and set `needs_input`.
        data = getattr(decompressor, "unconsumed_tail", b"")
        if not data and not may_have_buffered_output and getattr(decompressor, "needs_input", True):
            data = next(source, b"")
            if not data:
                raise CorruptDataError(TRUNCATED_STREAM_ERROR)
        try:
            block = decompressor.decompress(data, BLOCK_BYTES)
        except zlib.error, lzma.LZMAError, OSError:
            raise CorruptDataError(CORRUPT_STREAM_ERROR) from None
        may_have_buffered_output = len(block) == BLOCK_BYTES
        if block:
            yield block


def decompress_zstd(source: Iterator[bytes]) -> Iterator[bytes]:
    """Yield the decompressed blocks of all Zstandard frames in `source`."""
    try:
        with zstd.ZstdFile(cast(BinaryIO, BlockReader(source))) as file:
            # Unlike `read`, `read1` does not discard decompressed data when the input is truncated.
            yield from iterate_blocks(file.read1)
    except EOFError:
        raise CorruptDataError(TRUNCATED_STREAM_ERROR) from None
    except zstd.ZstdError:
        raise CorruptDataError(CORRUPT_STREAM_ERROR) from None


def decompress_member(member: Member) -> Member:
    """Return the content of a compressed `member`, such as the MP3 file in `a.mp3.gz`."""
    assert member.data is not None
    file = io.BytesIO(member.data) if isinstance(member.data, bytes) else member.data
    file.seek(0)
    reader = DecompressingReader(file)

    def iter_blocks() -> Iterator[bytes]:
        yield from iterate_blocks(io.BufferedReader(reader).read)
        if reader.error:
            raise CorruptDataError(reader.error)

    inner_member = replace(member, name=_COMPRESSION_SUFFIX.sub("", member.name), data=None, size=None)
    return load_member_from_blocks(
        inner_member, check_compression_ratio(iter_blocks(), lambda: member.size or 0)
    )


class BlockReader:
    """A non-seekable file over an iterator of blocks."""

    def __init__(self, source: Iterator[bytes]) -> None:
        self._source = source
        self._block = io.BytesIO()

    def read(self, size: int) -> bytes:
        """Return at most `size` bytes. A short read occurs at the end of each block."""
        if data := self._block.read(size):
            return data
        self._block = io.BytesIO(next(self._source, b""))
        return self._block.read(size)


class DecompressingReader(io.RawIOBase):
    """The decompressed content of concatenated streams, as a file that can only seek forward.

    Truncated or corrupt input raises nothing: the file ends early, and `error` holds the reason.

    Parameters
    ----------
    file : BinaryIO
        The compressed file, which is read from its current position.
    on_block : callable, optional
        Called with the size of each decompressed block. It may raise `SizeLimitError` to end the file.
    """

    def __init__(self, file: BinaryIO, on_block: Callable[[int], None] | None = None) -> None:
        self.error: str | None = None
        self._file = file
        self._on_block = on_block
        self._offset = 0
        self._block = memoryview(b"")
        self._stream_offsets: dict[
            int, int
        ] = {}  # compressed offset by decompressed offset, of recent streams
        start_offset = file.tell()
        self._blocks = check_compression_ratio(
            self._decompress_streams(), lambda: file.tell() - start_offset, ARCHIVE_EXPANSION_ALLOWANCE_BYTES
        )

    def get_stream_offset(self, decompressed_offset: int) -> int | None:
        """Return the compressed offset of the stream that starts at `decompressed_offset`, if any."""
        return self._stream_offsets.get(decompressed_offset)

    @override
    def readable(self) -> bool:
        return True

    @override
    def seekable(self) -> bool:
        return True

    @override
    def tell(self) -> int:
        return self._offset

    @override
    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence != io.SEEK_SET or offset < self._offset:
            raise CorruptDataError("a header refers to an earlier offset in the compressed archive")
        while self._offset < offset:
            if not self._read_chunk(offset - self._offset):
                break
        return self._offset

    @override
    def readinto(self, buffer: Any) -> int:
        data = self._read_chunk(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _read_chunk(self, max_size: int) -> memoryview:
        if not self._block:
            try:
                self._block = memoryview(next(self._blocks, b""))
                if self._on_block:
                    self._on_block(len(self._block))
            except CorruptDataError as error:
                self.error = str(error)
                self._blocks = iter(())
        chunk = self._block[:max_size]
        self._block = self._block[max_size:]
        self._offset += len(chunk)
        return chunk

    def _decompress_streams(self) -> Iterator[bytes]:
        source = iter(lambda: self._file.read(_READ_BYTES), b"")
        data = b""
        while data := _skip_zero_padding(data, source):
            if len(data) < _MAGIC_BYTES:
                data += next(source, b"")
            if detect_archive_format(data[:_MAGIC_BYTES]) == "zstd":
                yield from decompress_zstd(chain([data], source))
                return
            decompressor = _create_decompressor(data)
            self._record_stream_offset(self._file.tell() - len(data))
            yield from decompress_stream(chain([data], source), decompressor)
            data = decompressor.unused_data

    def _record_stream_offset(self, compressed_offset: int) -> None:
        self._stream_offsets[self._offset] = compressed_offset
        if len(self._stream_offsets) > _MAX_TRACKED_STREAMS:
            oldest_offset = next(iter(self._stream_offsets))
            del self._stream_offsets[oldest_offset]


def _skip_zero_padding(data: bytes, source: Iterator[bytes]) -> bytes:
    """Return the first block of `data` and `source` that is not all zeros, without its leading zeros."""
    for block in chain([data], source):
        if stripped_block := block.lstrip(b"\0"):
            return stripped_block
    return b""


def _create_decompressor(head: bytes) -> Any:
    for magic, factory in _DECOMPRESSORS_BY_MAGIC.items():
        if head.startswith(magic):
            return factory()
    raise CorruptDataError("the compressed data is followed by bytes of an unknown format")
