"""Incremental decompression of one large raw Snappy block.

A block is its decompressed size as a varint, followed by elements: literals, and copies of earlier output.
Compressors encode fragments of at most 64 KiB independently, so the elements that produce a multiple of that
size are a valid block by themselves. This module only finds the boundaries; Arrow decompresses the data.
"""

from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa
from thrift.protocol.TCompactProtocol import readVarint, writeVarint
from thrift.transport.TTransport import TFileObjectTransport, TMemoryBuffer

_STEP_BYTES = 1 << 20  # a step is the part of the block that one call to Arrow decompresses
_MAX_COMPRESSED_STEP_BYTES = _STEP_BYTES * 7 // 6 + 32  # Snappy's worst case


def _get_element_sizes(tag: int) -> tuple[int, int]:
    """Return the compressed and decompressed size of an element whose first byte is `tag`."""
    length_bits = tag >> 2
    match tag & 0b11:
        case 0:  # literal
            return 2 + length_bits, 1 + length_bits
        case 1:  # copy with a 1-byte offset
            return 2, 4 + (length_bits & 0b111)
        case 2:  # copy with a 2-byte offset
            return 3, 1 + length_bits
        case _:  # copy with a 4-byte offset
            return 5, 1 + length_bits


_ELEMENT_SIZES = [_get_element_sizes(tag) for tag in range(256)]
# A literal of more than 60 bytes stores its length in the 1 to 4 bytes after the tag.
_LENGTH_WIDTHS_BY_TAG = {(59 + width) << 2: width for width in (1, 2, 3, 4)}


def decompress_snappy(file: BinaryIO) -> Iterator[bytes]:
    """Yield the content of the Snappy block in `file`, 1 MiB at a time.

    Arrow raises `OSError` if the data is corrupt or a step is not self-contained.
    """
    remaining_bytes = readVarint(TFileObjectTransport(file))
    buffer = b""
    while remaining_bytes > 0:
        buffer += file.read(_MAX_COMPRESSED_STEP_BYTES - len(buffer))
        step_size = min(remaining_bytes, _STEP_BYTES)
        step_end = _find_step_end(buffer, step_size)
        size_prefix = TMemoryBuffer()
        writeVarint(size_prefix, step_size)
        yield pa.decompress(size_prefix.getvalue() + buffer[:step_end], step_size, "snappy", asbytes=True)
        remaining_bytes -= step_size
        buffer = buffer[step_end:]


def _find_step_end(buffer: bytes, step_size: int) -> int:
    """Return the offset in `buffer` after the elements that produce the first `step_size` bytes."""
    offset = 0
    output_size = 0
    while output_size < step_size:
        tag = buffer[offset]
        if length_width := _LENGTH_WIDTHS_BY_TAG.get(tag):
            decompressed_size = 1 + int.from_bytes(buffer[offset + 1 : offset + 1 + length_width], "little")
            compressed_size = 1 + length_width + decompressed_size
        else:
            compressed_size, decompressed_size = _ELEMENT_SIZES[tag]
        offset += compressed_size
        output_size += decompressed_size
    return offset
