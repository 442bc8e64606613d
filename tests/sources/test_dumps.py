"""The sample archives in tests/data/dumps, compared with their expected.csv."""

import csv

import fsspec
import pytest

from earsift.audio.decode.supervisor import get_decoder
from earsift.sources.archives.splits import plan_splits
from tests.sources.archive_builders import read_archive

ARCHIVE_NAMES = [
    "crawl.warc.gz",
    "cut.tar",
    "cut.warc.gz",
    "from-mac.tar.gz",
    "shard-000000.tar",
    "train-00000-of-00001.parquet",
    "upload.zip",
]
TRUNCATED_ARCHIVE_NAMES = {"cut.tar", "cut.warc.gz"}


@pytest.mark.parametrize("backend", ["local", "s3"])
@pytest.mark.parametrize("name", ARCHIVE_NAMES)
def test_member_status_and_duration(name, backend, data_directory, request):
    path = data_directory / "dumps" / name
    uri = str(path)
    if backend == "s3":
        uri = f"{request.getfixturevalue('bucket_url')}/{name}"
        fsspec.filesystem("s3").pipe_file(uri, path.read_bytes())
    with (data_directory / "dumps/expected.csv").open(encoding="utf-8") as file:
        expected_rows = [row for row in csv.DictReader(file) if row["dump"] == name]

    members, errors = read_archive(uri, plan_splits(uri, path.stat().st_size, 80_000))

    assert len(errors) == (1 if name in TRUNCATED_ARCHIVE_NAMES else 0)
    for (member, content), expected in zip(members, expected_rows, strict=True):
        status = member.status
        duration_s = 0
        if status is None:
            *_, outcome = get_decoder().decode(content)
            status = "partial" if member.truncation_reason and outcome.status == "ok" else outcome.status
            duration_s = outcome.duration_s or 0
        assert (member.member, status) == (expected["member"], expected["expected_status"])
        assert duration_s == pytest.approx(float(expected["expected_seconds"]), abs=0.25)
