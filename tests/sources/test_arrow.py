"""Arrow IPC layouts that PyArrow does not write."""

import struct

import numpy as np
import pyarrow as pa
import pytest

from earsift.audio.decode.sniff import detect_archive_format
from tests.sources.archive_builders import build_arrow, read_archive


def move_root_table(stream, root_offset):
    """Rewrite the schema message so that its root table is at `root_offset`, and its vtable at the end."""
    # A message is a 4-byte marker, a 4-byte length and a FlatBuffer, padded to a multiple of 8 bytes.
    length, old_offset = struct.unpack_from("<II", stream, 4)
    flatbuffer = stream[8 : 8 + length]
    [vtable_distance] = struct.unpack_from("<i", flatbuffer, old_offset)
    vtable = flatbuffer[old_offset - vtable_distance : old_offset]
    fields = flatbuffer[old_offset + 4 :]
    rewritten = struct.pack("<I", root_offset).ljust(root_offset, b"\0")
    rewritten += struct.pack("<i", -4 - len(fields)) + fields + vtable
    rewritten += bytes(-len(rewritten) % 8)
    return stream[:4] + struct.pack("<I", len(rewritten)) + rewritten + stream[8 + length :]


@pytest.mark.parametrize("root_offset", [4, 8, 40])  # Polars writes 4, and nanoarrow 8
def test_stream_is_read_at_any_root_offset(root_offset, write_input, mp3):
    stream = move_root_table(build_arrow({"audio": [mp3, mp3[:9000]]}), root_offset)
    members, errors = read_archive(write_input("a.arrows", stream))
    assert [data for _, data in members] == [mp3, mp3[:9000]]
    assert not errors


@pytest.mark.parametrize("is_remote", [False, True])
def test_file_is_read_by_its_footer(is_remote, write_input, http_server, mp3):
    content = build_arrow({"audio": pa.array([mp3, mp3[:9000]], pa.binary_view())}, pa.ipc.new_file)
    # As in files from Polars, no marker and no length precede the embedded schema.
    content = content[:8] + content[16:24] + content[16:]
    http_server.pages["/a.arrow"] = content
    members, errors = read_archive(
        f"{http_server.url}/a.arrow" if is_remote else write_input("a.arrow", content)
    )
    assert [data for _, data in members] == [mp3, mp3[:9000]]
    assert not errors


def test_truncated_file_keeps_complete_batches(write_input, mp3):
    members, errors = read_archive(
        write_input("a.arrow", build_arrow({"audio": [mp3, mp3]}, pa.ipc.new_file)[:-5000])
    )
    assert [data for _, data in members] == [mp3]
    assert len(errors) == 1


def test_low_amplitude_pcm_is_not_detected_as_arrow():
    assert detect_archive_format(np.array([-1, -1, 8, 0, 4, 0, *[0] * 500], "<i2").tobytes()) is None
