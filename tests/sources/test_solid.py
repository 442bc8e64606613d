"""Splits of archives that are compressed as one stream.

A split is a part of an archive that one task reads.
"""

import random

import pytest

from earsift.sources import compression
from earsift.sources.archives import solid
from earsift.sources.archives.splits import plan_splits
from tests.sources.archive_builders import SOLID_BUILDERS, read_archive


def generate_files(count):
    """Return random (name, bytes) pairs whose names repeat every 50 files."""
    return [(f"http://a/{index % 50}.mp3", random.Random(index).randbytes(2000)) for index in range(count)]


def to_sorted_rows(members):
    return sorted((member.member, member.occurrence, data) for member, data in members)


@pytest.mark.parametrize("name", SOLID_BUILDERS)
def test_splits_partition_members_in_any_order(name, write_input):
    files = generate_files(80)
    uri = write_input(name, SOLID_BUILDERS[name](files))
    archive_splits = plan_splits(uri, None, 10**9, workers=2)
    shuffled_splits = random.Random(0).sample(archive_splits, len(archive_splits))
    expected = sorted((url, index // 50, data) for index, (url, data) in enumerate(files))

    assert max(len(read_archive(uri, [split])[0]) for split in archive_splits) <= len(files) / 8
    for split_order in (archive_splits, shuffled_splits):
        members, errors = read_archive(uri, split_order)
        assert to_sorted_rows(members) == expected
        assert not errors


def test_ordered_splits_decompress_once(write_input, monkeypatch):
    uri = write_input("a.tar.gz", SOLID_BUILDERS["a.tar.gz"](generate_files(80)))
    archive_splits = plan_splits(uri, None, 10**9, workers=2)
    block_sizes = []
    decompress_stream = compression.decompress_stream

    def record_block_sizes(source, decompressor):
        for block in decompress_stream(source, decompressor):
            block_sizes.append(len(block))
            yield block

    monkeypatch.setattr(compression, "decompress_stream", record_block_sizes)
    read_archive(uri)
    decompressed_size = sum(block_sizes)
    block_sizes.clear()

    read_archive(uri, archive_splits[::2])

    assert sum(block_sizes) == decompressed_size


def test_member_limit_applies_with_one_worker(write_input, monkeypatch):
    monkeypatch.setattr(solid, "MEMBERS_PER_SPLIT", 20)
    monkeypatch.setattr(solid, "PROBE_BYTES", 100_000)
    uri = write_input("a.tar.gz", SOLID_BUILDERS["a.tar.gz"](generate_files(200)))
    member_counts = [len(read_archive(uri, [split])[0]) for split in plan_splits(uri, None, 10**9)]
    assert sum(member_counts) == 200
    assert max(member_counts) <= 30


def test_truncation_is_reported_once(write_input):
    archive = SOLID_BUILDERS["a.tar.gz"](generate_files(80))
    uri = write_input("a.tar.gz", archive[: len(archive) // 2])
    members, errors = read_archive(uri, plan_splits(uri, None, 10**9, workers=2))
    assert to_sorted_rows(members) == to_sorted_rows(read_archive(uri)[0])
    assert len(errors) == 1
