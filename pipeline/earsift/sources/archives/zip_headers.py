"""Parsing zip local file headers, which also recovers the members of a file without a central directory."""

import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from earsift.storage.streams import iterate_blocks
from earsift.storage.uris import escape_name

LOCAL_HEADER_SIGNATURE = b"PK\x03\x04"
DATA_DESCRIPTOR_SIGNATURE = b"PK\x07\x08"
# Signature, flags, method, CRC-32, compressed size, uncompressed size, name length and extra field length.
LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
ENCRYPTED_FLAG = 0x1
UTF8_FLAG = 0x800

_DATA_DESCRIPTOR_FLAG = 0x8  # the CRC-32 and the sizes follow the data
# A data descriptor is the signature, the CRC-32, the compressed size and the uncompressed size.
_DATA_DESCRIPTOR_BYTES = 16
_ZIP64_DATA_DESCRIPTOR_BYTES = 24
_DATA_DESCRIPTOR_CRC = slice(4, 8)
_UNICODE_PATH_FIELD_ID = b"up"
_ZIP64_FIELD_HEADER = b"\x01\x00\x10\x00"  # field ID 1, with 16 bytes of data
_ZIP64_SIZES = struct.Struct("<QQ")
_UINT32_MAX = 0xFFFFFFFF


class ZipRecord(NamedTuple):
    """The description of one member, from the central directory or from its local header."""

    header_offset: int
    name: str
    flags: int
    compression_method: int
    crc: int | None  # None if unknown
    compressed_size: int
    uncompressed_size: int | None  # None if unknown
    is_symlink: bool = False


def decode_name(raw_name: bytes, flags: int, extra_fields: bytes) -> str:
    """Decode the name of a member.

    Without the UTF-8 flag the format specifies code page 437, but macOS and Linux tools write UTF-8 and do
    not set the flag. Windows tools write the local code page and add a Unicode Path extra field.
    """
    is_utf8 = bool(flags & UTF8_FLAG)
    # That field is an ID (2 bytes), a data size (2), the version 1 (1), the CRC-32 of `raw_name` (4) and
    # the UTF-8 name. It is obsolete if the CRC-32 does not match.
    data_offset = extra_fields.find(struct.pack("<BI", 1, zlib.crc32(raw_name)))
    if data_offset >= 4 and extra_fields[data_offset - 4 : data_offset - 2] == _UNICODE_PATH_FIELD_ID:
        data_size = int.from_bytes(extra_fields[data_offset - 2 : data_offset], "little")
        raw_name = extra_fields[data_offset + 5 : data_offset + data_size] or raw_name
        is_utf8 = True
    try:
        return escape_name(raw_name.decode())
    except UnicodeDecodeError:
        return escape_name(raw_name.decode("utf-8" if is_utf8 else "cp437", "surrogateescape"))


def read_local_header(file: BinaryIO, offset: int) -> tuple[ZipRecord, int] | None:
    """Return the local header at `offset` and the offset of its data, or None if it is invalid."""
    file.seek(offset)
    header = file.read(LOCAL_HEADER.size)
    if len(header) < LOCAL_HEADER.size or not header.startswith(LOCAL_HEADER_SIGNATURE):
        return None
    _, flags, method, crc, compressed_size, size, name_length, extra_length = LOCAL_HEADER.unpack(header)
    raw_name = file.read(name_length)
    extra_fields = file.read(extra_length)
    if len(raw_name) < name_length:
        return None
    if compressed_size == _UINT32_MAX:
        _, _, zip64_data = extra_fields.partition(_ZIP64_FIELD_HEADER)
        if len(zip64_data) >= _ZIP64_SIZES.size:
            size, compressed_size = _ZIP64_SIZES.unpack_from(zip64_data)
    name = decode_name(raw_name, flags, extra_fields)
    data_offset = offset + LOCAL_HEADER.size + name_length + extra_length
    return ZipRecord(offset, name, flags, method, crc, compressed_size, size), data_offset


def recover_records(file: BinaryIO, file_size: int, offset: int) -> Iterator[ZipRecord]:
    """Yield the records of consecutive local headers, from `offset` to the first invalid one."""
    while offset < file_size:
        header = read_local_header(file, offset)
        if header is None:
            return
        record, data_offset = header
        if record.flags & _DATA_DESCRIPTOR_FLAG:
            record, offset = _apply_data_descriptor(file, file_size, record, data_offset)
        else:
            offset = data_offset + record.compressed_size
        yield record


def _apply_data_descriptor(
    file: BinaryIO, file_size: int, record: ZipRecord, data_offset: int
) -> tuple[ZipRecord, int]:
    """Return `record` with its CRC-32 and compressed size, and the offset of the next local header."""
    descriptor_offset = _find_data_descriptor(file, data_offset)
    if descriptor_offset is None:
        # A size beyond the end of the file makes the reader report this member as truncated.
        compressed_size = max(file_size - data_offset, 0) + 1
        return record._replace(crc=None, uncompressed_size=None, compressed_size=compressed_size), file_size
    file.seek(descriptor_offset)
    data = file.read(_DATA_DESCRIPTOR_BYTES + len(LOCAL_HEADER_SIGNATURE))
    crc = int.from_bytes(data[_DATA_DESCRIPTOR_CRC], "little")
    record = record._replace(crc=crc, uncompressed_size=None, compressed_size=descriptor_offset - data_offset)
    is_zip64 = not data[_DATA_DESCRIPTOR_BYTES:].startswith(b"PK")  # every zip signature starts with "PK"
    descriptor_size = _ZIP64_DATA_DESCRIPTOR_BYTES if is_zip64 else _DATA_DESCRIPTOR_BYTES
    return record, descriptor_offset + descriptor_size


def _find_data_descriptor(file: BinaryIO, data_offset: int) -> int | None:
    """Return the offset of the first descriptor whose compressed size is its distance from `data_offset`."""
    size_start = 8  # the low 32 bits of the compressed size, relative to the signature
    size_end = 12
    file.seek(data_offset)
    window = b""
    window_offset = data_offset
    for block in iterate_blocks(file.read):
        overlap = window[-(size_end - 1) :]  # a descriptor can cross a block boundary
        window_offset += len(window) - len(overlap)
        window = overlap + block
        index = window.find(DATA_DESCRIPTOR_SIGNATURE)
        while index >= 0:
            distance = window_offset + index - data_offset
            if window[index + size_start : index + size_end] == struct.pack("<I", distance & _UINT32_MAX):
                return window_offset + index
            index = window.find(DATA_DESCRIPTOR_SIGNATURE, index + 1)
    return None
