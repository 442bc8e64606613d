"""Nested archives, compressed recordings and unsupported archive formats."""

import gzip
import struct
import zipfile

import pytest

from earsift.sources.archives.members import MAX_NESTING_DEPTH
from earsift.sources.archives.splits import WHOLE_ARCHIVE, read_split
from earsift.sources.fetch import fetch_members
from earsift.sources.loose import read_files
from earsift.storage import streams
from tests.sources.archive_builders import (
    ARCHIVE_BUILDERS,
    build_parquet,
    build_tar,
    build_zip,
    compress_zstd,
    read_archive,
    read_content,
)

FILES = [("http://a/one.mp3", b"one"), ("http://a/two.mp3", b"two")]


@pytest.mark.parametrize("outer_name", ["a.tar.gz", "deflated.zip", "records.warc.gz"])
@pytest.mark.parametrize("inner_name", ["a.tar", "a.tar.gz", "a.tar.zst", "stored.zip", "records.warc.gz"])
def test_nested_member_names(outer_name, inner_name, write_input):
    archive = ARCHIVE_BUILDERS[outer_name]([(f"http://b/{inner_name}", ARCHIVE_BUILDERS[inner_name](FILES))])
    members, errors = read_archive(write_input(outer_name, archive))
    expected = [(f"http://b/{inner_name}!/{name}", data) for name, data in FILES]
    assert [(member.member, data) for member, data in members] == expected
    assert not errors


def test_fetch_nested_members_with_repeated_archive_name(write_input):
    files = [
        ("in.zip", build_zip([("a.mp3", b"first")])),
        ("in.zip", build_zip([("a.mp3", b"second")])),
        ("t.parquet", build_parquet({"audio": [b"row"]})),
        ("b.mp3.gz", gzip.compress(b"compressed")),
    ]
    uri = write_input("a.tar", build_tar(files))
    expected = {
        "in.zip!/a.mp3": b"first",
        "in.zip!1/a.mp3": b"second",
        "t.parquet!/0": b"row",
        "b.mp3.gz": b"compressed",
    }

    assert {member.member: data for member, data in read_archive(uri)[0]} == expected
    for name, data in expected.items():
        assert [read_content(member) for _, member in fetch_members([(uri, name, 0)], {})] == [data]


def test_nesting_depth_limit(write_input):
    archive = build_zip([("a.mp3", b"x")])
    for _ in range(MAX_NESTING_DEPTH):
        archive = build_zip([("in.zip", archive)])
    assert [data for _, data in read_archive(write_input("a.zip", archive))[0]] == [b"x"]

    [failure] = read_split(write_input("b.zip", build_zip([("in.zip", archive)])), WHOLE_ARCHIVE, "")
    assert failure.is_unsupported
    assert failure.reason.startswith("in.zip!/in.zip")


@pytest.mark.parametrize(
    "leaf",
    [("a.wav", bytes(200_000)), ("a.txt", b""), ("a.wav.gz", gzip.compress(bytes(3 << 20)))],
    ids=["large", "empty", "compressed"],
)
@pytest.mark.parametrize("inner_name", ["deflated.zip", "a.tar.gz"])
def test_nested_expansion_limit(leaf, inner_name, write_input, monkeypatch):
    monkeypatch.setattr(streams, "RATIO_EXEMPT_BYTES", 1 << 20)
    build = ARCHIVE_BUILDERS[inner_name]
    zip_bomb = build([leaf] * 20)
    for _ in range(2):
        zip_bomb = build([("in.bin", zip_bomb)] * 20)
    archive = build_zip([("bomb.bin", zip_bomb), ("last.mp3", b"x")], zipfile.ZIP_DEFLATED)

    members, errors = read_archive(write_input("a.zip", archive))

    assert len(members) < 20**3 / 10
    assert members[-1][1] == b"x"
    assert f"{streams.MAX_COMPRESSION_RATIO} times" in errors[-1]


@pytest.mark.parametrize(
    ("name", "magic", "format_name"),
    [
        ("a.7z", b"7z\xbc\xaf\x27\x1c", "7z"),
        ("a.rar", b"Rar!\x1a\x07\x01\0", "RAR"),
        ("a.z01", b"PK\x07\x08", "split"),
        ("a.z02", b"", "split"),
        ("a.7z.002", b"", "split"),
        ("a.tar.gz.ab", b"", "split"),
    ],
)
def test_unsupported_archive_is_reported_not_decoded(name, magic, format_name, write_input, mp3):
    for uri in (write_input(name, magic + mp3), write_input("outer.tar", build_tar([(name, magic + mp3)]))):
        [failure] = read_split(uri, WHOLE_ARCHIVE, "")
        assert failure.is_unsupported
        assert format_name in failure.reason


def test_last_zip_volume_is_reported(write_input, mp3):
    end_of_directory = struct.pack("<4sHH14x", b"PK\x05\x06", 1, 1)
    [failure] = read_split(write_input("a.zip", mp3 + end_of_directory), WHOLE_ARCHIVE, "")
    assert failure.is_unsupported
    assert "split" in failure.reason


def test_archive_without_suffix_is_skipped(write_input, mp3):
    [member] = read_files([(write_input("dump", build_tar([("a.mp3", mp3)])), None, "")])
    assert member.status == "skipped"
    assert "tar" in member.error


@pytest.mark.parametrize("compress", [gzip.compress, compress_zstd])
def test_compressed_recording(compress, write_input, mp3):
    assert [member.data for member in read_files([(write_input("a.mp3.gz", compress(mp3)), None, "")])] == [
        mp3
    ]


def test_zstd_skippable_frames(write_input):
    archive = build_tar(FILES)
    frames = [compress_zstd(chunk) for chunk in (archive[:700], archive[700:])]
    # pzstd precedes each frame with a skippable frame that contains its size.
    # The skippable frame's fields are its magic number, its payload length (4 bytes) and the payload.
    content = b"".join(struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame for frame in frames)
    members, errors = read_archive(write_input("a.tar.zst", content))
    assert [(member.member, data) for member, data in members] == FILES
    assert not errors


def test_zip_unicode_path_requires_matching_checksum(write_input):
    unicode_name = "песня.mp3".encode()
    field_header = struct.pack("<2sHBI", b"up", 5 + len(unicode_name), 1, zipfile.crc32(b"a.mp3"))
    headers = [zipfile.ZipInfo("a.mp3"), zipfile.ZipInfo("renamed.mp3")]
    for header in headers:
        header.extra = field_header + unicode_name

    members, _ = read_archive(write_input("a.zip", build_zip([(header, b"x") for header in headers])))

    assert [member.member for member, _ in members] == ["песня.mp3", "renamed.mp3"]
