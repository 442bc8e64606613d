"""Replacing the large values of a Parquet row group with references to a temporary file."""

import io
import os
import struct
import tempfile
from collections.abc import Iterator
from typing import Any, BinaryIO, cast

import pyarrow as pa
from thrift.Thrift import TException

from earsift.sources.archives.entries import raise_if_io_error
from earsift.sources.archives.parquet_pages.headers import ThriftStruct, read_header, serialize_header
from earsift.sources.archives.parquet_pages.snappy import decompress_snappy
from earsift.sources.compression import BlockReader
from earsift.storage.ranged import RangedFile
from earsift.storage.streams import BLOCK_BYTES, FIRST_BLOCK_BYTES

_MAX_INLINE_VALUE_BYTES = 256  # a larger value is moved to the temporary file
_MAX_REWRITTEN_PAGE_BYTES = 64 << 20
_REFERENCE = struct.Struct("<16sQQ")  # a random marker, and the offset and length in the temporary file
_LENGTH_PREFIX = struct.Struct("<I")
_TRUNCATED_PAGE_ERROR = "the page is truncated"

# Field IDs of PageHeader in parquet.thrift.
_PAGE_TYPE = 1
_UNCOMPRESSED_PAGE_SIZE = 2
_COMPRESSED_PAGE_SIZE = 3
_DATA_PAGE_HEADER = 5
_DICTIONARY_PAGE_HEADER = 7
_DATA_PAGE_HEADER_V2 = 8
# Field ID of DataPageHeader.
_V1_ENCODING = 2
# Field IDs of DataPageHeaderV2.
_V2_ENCODING = 4
_V2_DEFINITION_LEVELS_BYTES = 5
_V2_REPETITION_LEVELS_BYTES = 6
_V2_IS_COMPRESSED = 7
# Values of Encoding.
_PLAIN_ENCODING = 0
_DICTIONARY_INDEX_ENCODINGS = (2, 8)  # PLAIN_DICTIONARY and RLE_DICTIONARY

# Raised for a corrupt page, or for an encoding or codec that cannot be streamed.
_PAGE_ERRORS = (
    LookupError,
    ValueError,
    TypeError,
    AttributeError,
    OverflowError,
    OSError,
    EOFError,
    RecursionError,
    pa.ArrowException,
    TException,
)


class ValueSpool:
    """A temporary file for the large values of one row group of `file`, which has `size` bytes.

    A column chunk that cannot be rewritten stays unchanged, and Arrow reads its pages whole.
    """

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._size = size
        self._marker = os.urandom(16)
        self._spool_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._rewritten_chunks: dict[range, bytes] = {}  # by the byte range of `file` that each replaces

    def close(self) -> None:
        """Delete the temporary file."""
        self._spool_file.close()

    def add_column_chunk(self, chunk: Any, column: Any) -> None:
        """Spool the large values of a BYTE_ARRAY column.

        `chunk` is its `ColumnChunkMetaData` in the row group, and `column` is its `ColumnSchema`.
        """
        start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)), default=0)
        chunk_range = range(start, min(start + chunk.total_compressed_size, self._size))
        level_section_count = sum(
            1 for max_level in (column.max_repetition_level, column.max_definition_level) if max_level
        )
        source = _open_range(self._file, chunk_range)
        pages = io.BytesIO()
        try:
            while source.tell() < len(chunk_range):
                header = read_header(source)
                body_range = range(source.tell(), source.tell() + header[_COMPRESSED_PAGE_SIZE])
                body = _open_range(source, body_range)
                pages.write(self._rewrite_page(header, body, chunk.compression.lower(), level_section_count))
                source.seek(body_range.stop)
        except _PAGE_ERRORS as error:
            raise_if_io_error(error)
            return
        if pages.tell() <= len(chunk_range):
            self._rewritten_chunks[chunk_range] = pages.getvalue()

    def open_rewritten_file(self) -> BinaryIO:
        """Return a view of the Parquet file in which the rewritten column chunks replace the originals."""
        return cast(BinaryIO, RangedFile(self._read_rewritten_range, self._size, BLOCK_BYTES))

    def resolve_value(self, value: bytes) -> Iterator[bytes]:
        """Yield the blocks of the spooled data if `value` is a reference, and `value` itself otherwise."""
        if not value.startswith(self._marker):
            yield value
            return
        _, offset, length = _REFERENCE.unpack(value)
        self._spool_file.seek(offset)
        yield from _iter_blocks(self._spool_file, length)

    def _read_rewritten_range(self, start: int, end: int) -> bytes:
        """Return the bytes from `start` to `end`, or to the next boundary of a rewritten chunk."""
        for chunk_range, pages in self._rewritten_chunks.items():
            if start in chunk_range:
                end = min(end, chunk_range.stop)
                data = pages[start - chunk_range.start : end - chunk_range.start]
                # Padding keeps the footer's offsets valid. Arrow stops at the last value, before the padding.
                return data.ljust(end - start, b"\0")
            if start < chunk_range.start:
                end = min(end, chunk_range.start)
        self._file.seek(start)
        return self._file.read(end - start)

    def _rewrite_page(
        self, header: ThriftStruct, body: BinaryIO, codec: str, level_section_count: int
    ) -> bytes:
        """Return the page with references instead of large values, and without checksum or statistics."""
        [subheader_id] = header.keys() & {_DATA_PAGE_HEADER, _DICTIONARY_PAGE_HEADER, _DATA_PAGE_HEADER_V2}
        # The statistics are the only nested struct.
        subheader = {key: value for key, value in header[subheader_id].items() if not isinstance(value, dict)}
        encoding = _get_encoding(subheader_id, subheader)
        if encoding in _DICTIONARY_INDEX_ENCODINGS:
            data = _read_exactly(body, header[_COMPRESSED_PAGE_SIZE])
            uncompressed_size = header[_UNCOMPRESSED_PAGE_SIZE]
        elif encoding == _PLAIN_ENCODING:
            # A version 2 page stores its levels uncompressed, and a version 1 page with the values.
            levels = b""
            if subheader_id == _DATA_PAGE_HEADER_V2:
                levels_size = subheader[_V2_DEFINITION_LEVELS_BYTES] + subheader[_V2_REPETITION_LEVELS_BYTES]
                levels = _read_exactly(body, levels_size)
            if not subheader.get(_V2_IS_COMPRESSED, True):
                codec = "uncompressed"
            values = self._rewrite_values(
                _open_decompressed(body, codec),
                header[_UNCOMPRESSED_PAGE_SIZE] - len(levels),
                level_section_count if subheader_id == _DATA_PAGE_HEADER else 0,
            )
            data = levels + (values if codec == "uncompressed" else pa.compress(values, codec, asbytes=True))
            uncompressed_size = len(levels) + len(values)
        else:
            raise ValueError(f"encoding {encoding} cannot be streamed")
        new_header = {
            _PAGE_TYPE: header[_PAGE_TYPE],
            _UNCOMPRESSED_PAGE_SIZE: uncompressed_size,
            _COMPRESSED_PAGE_SIZE: len(data),
            subheader_id: subheader,
        }
        return serialize_header(new_header) + data

    def _rewrite_values(self, source: BinaryIO, size: int, level_section_count: int) -> bytes:
        """Return the next `size` bytes of `source`, with references instead of large values.

        The data is `level_section_count` sections of repetition or definition levels, followed by the values.
        Each section and each value has a length prefix.
        """
        page = bytearray()
        remaining_bytes = size
        item_index = 0
        while remaining_bytes > 0:
            [length] = _LENGTH_PREFIX.unpack(_read_exactly(source, _LENGTH_PREFIX.size))
            if item_index < level_section_count or length <= _MAX_INLINE_VALUE_BYTES:
                value = _read_exactly(source, length)
            else:
                value = _REFERENCE.pack(self._marker, self._spool_file.tell(), length)
                self._spool_file.writelines(_iter_blocks(source, length))
            page += _LENGTH_PREFIX.pack(len(value)) + value
            remaining_bytes -= _LENGTH_PREFIX.size + length
            item_index += 1
            if len(page) > _MAX_REWRITTEN_PAGE_BYTES:
                raise ValueError(f"the rewritten page exceeds {_MAX_REWRITTEN_PAGE_BYTES} bytes")
        return bytes(page)


def _get_encoding(subheader_id: int, subheader: ThriftStruct) -> int:
    if subheader_id == _DICTIONARY_PAGE_HEADER:
        return _PLAIN_ENCODING
    return subheader[_V1_ENCODING if subheader_id == _DATA_PAGE_HEADER else _V2_ENCODING]


def _open_range(file: BinaryIO, byte_range: range) -> BinaryIO:
    def read_range(start: int, end: int) -> bytes:
        file.seek(byte_range.start + start)
        data = file.read(end - start)
        if not data:
            raise ValueError(_TRUNCATED_PAGE_ERROR)
        return data

    return cast(BinaryIO, RangedFile(read_range, len(byte_range), BLOCK_BYTES))


def _open_decompressed(body: BinaryIO, codec: str) -> BinaryIO:
    if codec == "uncompressed":
        return body
    if codec == "snappy":
        return cast(BinaryIO, BlockReader(decompress_snappy(body)))
    return pa.CompressedInputStream(pa.PythonFile(body, "r"), codec)


def _iter_blocks(source: BinaryIO, length: int) -> Iterator[bytes]:
    """Yield exactly `length` bytes of `source`, or raise `ValueError`."""
    remaining_bytes = length
    block_size = FIRST_BLOCK_BYTES
    while remaining_bytes:
        block = source.read(min(remaining_bytes, block_size))
        if not block:
            raise ValueError(_TRUNCATED_PAGE_ERROR)
        remaining_bytes -= len(block)
        block_size = BLOCK_BYTES
        yield block


def _read_exactly(source: BinaryIO, length: int) -> bytes:
    if length > _MAX_REWRITTEN_PAGE_BYTES:
        raise ValueError(f"a read of {length} bytes exceeds the limit of {_MAX_REWRITTEN_PAGE_BYTES}")
    return b"".join(_iter_blocks(source, length))
