"""Splits, error recovery and resource limits for tar, zip and WARC files.

A split is a part of an archive that one task reads.
"""

import gzip
import hashlib
import random
import tarfile
import tracemalloc
import zipfile
from collections import Counter

import pyarrow as pa
import pytest

from earsift.errors import TransientError
from earsift.sources import compression
from earsift.sources import member as member_module
from earsift.sources.archives import entries as entries_module
from earsift.sources.archives import splits
from earsift.sources.archives import zip as zip_module
from earsift.sources.archives.formats import is_archive
from earsift.sources.archives.splits import WHOLE_ARCHIVE, plan_splits, read_split
from earsift.sources.fetch import fetch_members
from earsift.storage import streams
from tests.sources.archive_builders import (
    ARCHIVE_BUILDERS,
    SEEKABLE_BUILDERS,
    SOLID_BUILDERS,
    build_parquet,
    build_tar,
    build_zip,
    read_archive,
    read_content,
)

all_formats = pytest.mark.parametrize("name", ARCHIVE_BUILDERS)


def generate_files(count, max_size=3000):
    """Return random (name, bytes) pairs. Names repeat, and some are too long for a ustar header."""
    rng = random.Random(0)
    names = [f"https://example.org/{'é' * 60 * (index % 2)}{index}.mp3" for index in range(count // 2)]
    return [(rng.choice(names), rng.randbytes(rng.randrange(max_size // 2, max_size))) for _ in range(count)]


def add_occurrences(files):
    name_counts = Counter()
    rows = []
    for name, data in files:
        rows.append((name, name_counts[name], data))
        name_counts[name] += 1
    return rows


def to_rows(members):
    return [(member.member, member.occurrence, data) for member, data in members]


def get_names(members):
    return [member.member for member, _ in members]


def get_unskipped_keys(members):
    return [(member.member, member.occurrence) for member, _ in members if member.status != "skipped"]


@all_formats
@pytest.mark.parametrize("target_bytes", [1, 10_000, 10**9])
def test_splits_partition_members(name, target_bytes, write_input):
    files = generate_files(24)
    uri = write_input(name, ARCHIVE_BUILDERS[name](files))
    archive_splits = plan_splits(uri, None, target_bytes)

    members, errors = read_archive(uri, archive_splits)

    assert to_rows(members) == add_occurrences(files)
    assert not errors
    assert not any(member.truncation_reason for member, _ in members)
    if target_bytes == 1:
        assert len(archive_splits) == (1 if name in SOLID_BUILDERS else 24)


def test_split_serialization_is_stable(write_input):
    uri = write_input("a.tar", build_tar([(name, b"x") for name in ("a.mp3", "b.mp3", "a.mp3")]))
    assert plan_splits(uri, None, 10**9) == ["{}"]
    assert plan_splits(uri, None, 1) == [
        '{"stop": 1024}',
        '{"start": 1024, "stop": 2048}',
        '{"start": 2048, "seen": {"a.mp3": 1}}',
    ]


def test_split_member_limit(write_input, monkeypatch):
    monkeypatch.setattr(splits, "MEMBERS_PER_SPLIT", 10)
    uri = write_input("a.tar", build_tar(generate_files(24)))
    assert [len(read_archive(uri, [split])[0]) for split in plan_splits(uri, None, 10**9)] == [10, 10, 4]


@all_formats
def test_truncated_archive_keeps_earlier_members(name, write_input):
    # bzip2 and Zstandard decompress only complete blocks, so their archives need several blocks.
    files = generate_files(12, 120_000 if name.endswith(("bz2", "zst")) else 20_000)
    archive = ARCHIVE_BUILDERS[name](files)
    for fraction in (0.5, 0.77):
        uri = write_input(name, archive[: int(len(archive) * fraction)])

        members, errors = read_archive(uri, plan_splits(uri, None, 30_000))

        assert len(errors) == 1
        assert len(members) >= 3
        *complete_members, (last_member, last_data) = members
        assert to_rows(complete_members) == add_occurrences(files)[: len(complete_members)]
        _, expected_data = files[len(complete_members)]
        if last_data != expected_data and last_member.status != "undecodable":
            assert last_member.truncation_reason
            assert expected_data.startswith(last_data)


@all_formats
def test_corruption_never_raises_or_duplicates_members(name, write_input):
    archive = ARCHIVE_BUILDERS[name](generate_files(6, 300))
    rng = random.Random(name)
    for _ in range(25):
        corrupted = bytearray(archive.rstrip(b"\0"))
        for _ in range(rng.randrange(1, 4)):
            offset = rng.randrange(len(corrupted))
            replacement = rng.choice([b"\xff" * 4, rng.randbytes(1)])
            corrupted[offset : offset + rng.choice([0, 1, 1, 4, 300])] = replacement
        length = rng.choice([None, rng.randrange(len(corrupted))])
        uri = write_input(name, bytes(corrupted[:length]))

        unsplit_keys = get_unskipped_keys(read_archive(uri)[0])
        split_keys = get_unskipped_keys(read_archive(uri, plan_splits(uri, None, 1))[0])

        assert unsplit_keys == split_keys
        assert len(set(unsplit_keys)) == len(unsplit_keys)


def test_corrupt_tar_header_loses_one_member(write_input):
    archive = bytearray(build_tar([(f"{letter}.mp3", b"x" * 512) for letter in "abc"]))
    archive[1024] ^= 1
    members, [error] = read_archive(write_input("a.tar", bytes(archive)))
    assert get_names(members) == ["a.mp3", "c.mp3"]
    assert "byte 1024" in error


def test_concatenated_tars(write_input):
    archive = b"".join(gzip.compress(build_tar([(name, b"x")])) for name in ("a.au", "b.au"))
    members, errors = read_archive(write_input("a.tgz", archive))
    assert get_names(members) == ["a.au", "b.au"]
    assert not errors


def test_tar_header_size_limit(write_input):
    header = tarfile.TarInfo("long")
    header.type = tarfile.GNUTYPE_LONGNAME
    header.size = 1 << 40
    members, [error] = read_archive(
        write_input("a.tar", header.tobuf(tarfile.GNU_FORMAT) + build_tar([("a.mp3", b"x")]))
    )
    assert get_names(members) == ["a.mp3"]
    assert "byte 0" in error


def test_truncated_zip_ignores_nested_directory(write_input):
    archive = build_zip([("outer.mp3", b"x"), ("inner.zip", build_zip([("inner.mp3", b"y")]))])
    inner_zip_end = archive.index(b"PK\x05\x06") + 22
    members, errors = read_archive(write_input("a.zip", archive[:inner_zip_end]))
    assert get_names(members) == ["outer.mp3", "inner.zip!/inner.mp3"]
    assert errors


@pytest.mark.parametrize(
    ("raw_stem", "expected_name"), [("é".encode(), "é.mp3"), (b"\x82\x82", "éé.mp3")], ids=["utf-8", "cp437"]
)
def test_zip_name_without_utf8_flag(raw_stem, expected_name, write_input):
    archive = build_zip([("@@.mp3", b"x")]).replace(b"@@.", raw_stem + b".")
    members, _ = read_archive(write_input("a.zip", archive))
    assert get_names(members) == [expected_name]


def test_zip_encryption_and_checksum_errors(write_input):
    archive = build_zip([("encrypted.mp3", b"secret"), ("corrupt.mp3", b"before")])
    archive = bytearray(archive.replace(b"before", b"after!"))
    first_flags_offset = archive.index(b"PK\x01\x02") + 8  # in the central directory
    archive[first_flags_offset] |= 1  # bit 0 marks the member as encrypted
    [(encrypted_member, _), (corrupt_member, corrupt_data)], _ = read_archive(
        write_input("a.zip", bytes(archive))
    )
    assert encrypted_member.status == "undecodable"
    assert "encrypted" in encrypted_member.error
    assert "checksum" in corrupt_member.truncation_reason
    assert corrupt_data == b"after!"


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "stored.zip", "deflated.zip", "records.warc.gz"])
def test_large_member_memory(name, write_input, monkeypatch):
    for module in (member_module, entries_module, zip_module):
        monkeypatch.setattr(module, "MAX_MEMORY_BYTES", 1 << 20)
    large_data = (random.Random(0).randbytes(100) + bytes(900)) * 16_000
    uri = write_input(
        name, ARCHIVE_BUILDERS[name]([("http://a/large.wav", large_data), ("http://a/next.wav", b"next")])
    )

    tracemalloc.start()
    digests = [member.compute_digest() for member in read_split(uri, WHOLE_ARCHIVE, "")]
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert digests == [hashlib.sha256(data).hexdigest() for data in (large_data, b"next")]
    assert peak_bytes < len(large_data) / 2


@pytest.mark.parametrize("name", ["a.tar.gz", "deflated.zip", "bzip2.zip", "records.warc.gz"])
def test_member_expansion_limit(name, write_input, monkeypatch):
    monkeypatch.setattr(streams, "RATIO_EXEMPT_BYTES", 1 << 20)
    archive = ARCHIVE_BUILDERS[name]([("http://a/a.wav", bytes(12 << 20)), ("http://a/b.wav", b"b")])
    members, errors = read_archive(write_input(name, archive))
    assert [(member.status, data) for member, data in members] == [("too_large", None), (None, b"b")]
    assert not errors


def test_archive_expansion_limit(write_input, monkeypatch):
    monkeypatch.setattr(compression, "ARCHIVE_EXPANSION_ALLOWANCE_BYTES", 1 << 20)
    archive = SOLID_BUILDERS["a.tar.gz"]([("a.wav", b"a"), ("zeros", bytes(12 << 20))])
    members, errors = read_archive(write_input("a.tgz", archive))
    assert members[0][1] == b"a"
    assert str(streams.MAX_COMPRESSION_RATIO) in errors[0]


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "deflated.zip", "a.warc"])
def test_member_size_limit(name, write_input, monkeypatch):
    monkeypatch.setattr(member_module, "MAX_MEMBER_BYTES", 1000)
    archive = ARCHIVE_BUILDERS[name]([("http://a/a.wav", bytes(1001)), ("http://a/b.wav", bytes(1000))])
    members, _ = read_archive(write_input(name, archive))
    assert [member.status for member, _ in members] == ["too_large", None]


@pytest.mark.parametrize("name", ["a.tar", "a.zip", "a.warc.gz", "a.parquet"])
def test_content_overrides_suffix(name, write_input, mp3):
    uri = write_input(name, mp3)
    [(member, data)], errors = read_archive(uri, plan_splits(uri, None, 1))
    assert (member.member, data, errors) == (None, mp3, [])

    [(member, _)], [error] = read_archive(write_input(name, "<html>Not found</html>"))
    assert member.status == "skipped"
    assert "suffix" in error

    [(member, data)], errors = read_archive(
        write_input(name, build_zip([("a.mp3", mp3)], zipfile.ZIP_DEFLATED))
    )
    assert (member.member, data, errors) == ("a.mp3", mp3, [])


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "stored.zip", "a.warc"])
def test_empty_archive_is_valid(name, write_input):
    assert read_archive(write_input(name, ARCHIVE_BUILDERS[name]([]))) == ([], [])


def test_changed_archive_invalidates_splits(write_input):
    uri = write_input("a.tar", build_tar(generate_files(4)))
    [(first_member, _), *_], _ = read_archive(uri)
    archive_splits = plan_splits(uri, None, 1)
    write_input("a.tar", build_tar(generate_files(20)))
    with pytest.raises(TransientError, match="changed"):
        list(read_split(uri, archive_splits[1], first_member.version))


def test_is_archive():
    archive_uris = ["/a.TAR", "/a.tar.gz", "s3://b/a.warc.gz", "https://h/a.zip?download=1", "/a.parquet"]
    other_uris = ["/a.tar/b.mp3", "/guitar", "/a.gz", "/a.zip?.mp3"]
    expected = [True] * len(archive_uris) + [False] * len(other_uris)
    assert is_archive(pa.array(archive_uris + other_uris)).tolist() == expected


@pytest.mark.parametrize("supports_ranges", [True, False])
@pytest.mark.parametrize("name", ["a.tar", "deflated.zip", "records.warc.gz"])
def test_http_archive(name, supports_ranges, http_server):
    files = generate_files(6, 100_000)
    archive = SEEKABLE_BUILDERS[name](files)
    http_server.pages[f"/{name}"] = archive
    http_server.supports_ranges = supports_ranges
    uri = f"{http_server.url}/{name}"

    archive_splits = plan_splits(uri, len(archive), 150_000)
    members, _ = read_archive(uri, archive_splits)

    assert [data for _, data in members] == [data for _, data in files]
    # Splitting a compressed archive at its records would require downloading all of it.
    assert (len(archive_splits) > 1) == (supports_ranges and not name.endswith(".gz"))


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz", "a.tar.zst", "stored.zip", "a.warc", "a.parquet"])
def test_server_error_during_read_is_transient(name, http_server):
    files = generate_files(6, 100_000)
    archive = (
        ARCHIVE_BUILDERS[name](files)
        if name in ARCHIVE_BUILDERS
        else build_parquet({"audio": [data for _, data in files]})
    )

    def serve_initial_ranges(request):
        start, end = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if end > 200_000:
            request.send_page(503)
        else:
            headers = {"Content-Range": f"bytes {start}-{end}/{len(archive)}"}
            request.send_page(206, archive[start : end + 1], headers)

    http_server.pages[f"/{name}"] = serve_initial_ranges
    with pytest.raises(TransientError, match="503"):
        read_archive(f"{http_server.url}/{name}")


def test_fetch_returns_one_member_per_key(write_input, mp3):
    tar_path = write_input("a.tar", build_tar([("a.mp3", b"1"), ("b.txt", b"t"), ("a.mp3", b"2")]))
    mp3_path = write_input("b.mp3", mp3)
    expected = {
        (tar_path, "a.mp3", 1): (None, b"2"),
        (mp3_path, None, 0): (None, mp3),
        (tar_path, "a.mp3", 0): (None, b"1"),
        (tar_path, "b.txt", 0): ("skipped", None),
        (tar_path, "a.mp3", 2): ("unreadable", None),
        (tar_path + "x", "a.mp3", 0): ("unreadable", None),
        (mp3_path, "a.mp3", 0): ("unreadable", None),
    }
    repeated_keys = [*expected] * 2
    actual = [
        (index, (member.status, read_content(member))) for index, member in fetch_members(repeated_keys, {})
    ]
    assert sorted(actual) == list(enumerate([*expected.values()] * 2))


def test_path_traversal_names_write_no_files(write_input, tmp_path):
    names = ["../../escaped.mp3", "/absolute.mp3"]
    members, _ = read_archive(write_input("parent/child/a.tar", build_tar([(name, b"x") for name in names])))
    assert get_names(members) == names
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["a.tar"]
