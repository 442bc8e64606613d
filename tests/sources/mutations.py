"""Seeded mutation fuzzing of every file format that earsift parses itself."""

import gzip
import random
import re
import zipfile
import zlib
from functools import cache
from pathlib import Path
from unittest import mock

import brotlicffi
from warcio.recordbuilder import RecordBuilder

from earsift.audio.decode.supervisor import get_decoder
from earsift.sources.archives import parquet
from earsift.sources.archives.splits import plan_splits, read_split
from earsift.sources.member import ArchiveFailure
from tests.audio.synthetic import encode_audio, make_noise
from tests.sources.archive_builders import (
    ARCHIVE_BUILDERS,
    build_arrow,
    build_parquet,
    build_tar,
    build_warc,
    build_zip,
    compress_zstd,
)

# Outcomes of a mutation.
ROWS = "rows"
REPORTED_ERROR = "a named error"
NO_OUTPUT = "nothing"
CRASHED = "crashed"

_DATA_DIRECTORY = Path(__file__).parents[1] / "data"
_BOUNDARY_VALUES = [
    bytes(4),
    b"\xff" * 4,
    b"\xff" * 8,
    b"\x7f\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"9" * 12,
    b"-1",
    b"\r\n",
]
# The decoder process reports any exception as an error message. These exception types indicate a bug.
_INTERNAL_ERROR = re.compile(
    r"(?:Index|Key|Type|Attribute|ZeroDivision|Overflow|Assertion|Recursion|Value)Error|error:"
)
_CONTENT_ENCODERS = {
    "gzip": gzip.compress,
    "deflate": zlib.compress,
    "br": brotlicffi.compress,
    "zstd": compress_zstd,
}
_CODECS_BY_CONTAINER = {
    "mpegts": "mp2",
    "mpeg": "mp2",
    "flv": "aac",
    "flac": "flac",
    "matroska": "flac",
    "aiff": "pcm_s16be",
    "caf": "pcm_s16be",
    "w64": "pcm_s16le",
}


def _encode_chunked(data):
    return b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in (data[:90], data[90:], b""))


# Timestamps and record IDs are fixed, so that a seed always produces the same bytes.
@cache
@mock.patch("time.time", mock.Mock(return_value=0))
@mock.patch.object(RecordBuilder, "_make_warc_id", mock.Mock(return_value="<urn:a>"))
@mock.patch.object(RecordBuilder, "_make_warc_date", mock.Mock(return_value="2000-01-01T00:00:00Z"))
def build_archive_corpus():
    """Return small archives and tables of every format, by file name."""
    payload = random.Random(0).randbytes(200) + bytes(200)
    members = [
        ("http://a/1.mp3", payload),
        ("http://a/1.json", b'{"a": 1}'),
        (f"http://a/{'é' * 60}.wav", payload),
    ]
    corpus = {name: build(members).removesuffix(bytes(4096)) for name, build in ARCHIVE_BUILDERS.items()}
    for encoding, compress in _CONTENT_ENCODERS.items():
        headers = [("Content-Encoding", encoding), ("Transfer-Encoding", "chunked")]
        body = _encode_chunked(compress(payload))
        corpus[f"{encoding}.warc"] = build_warc([("http://a/1.mp3", body)], headers=headers)
    corpus["nested.zip"] = build_zip(
        [
            ("in.zip", build_zip(members, zipfile.ZIP_DEFLATED)),
            ("in.tgz", gzip.compress(build_tar(members))),
            ("a.mp3.gz", gzip.compress(payload)),
        ]
    )
    audio_column = [[{"bytes": payload + suffix, "path": "a.mp3"}] for suffix in (b"1", b"2")]
    table = {"audio": audio_column, "text": ["a", "b"]}
    corpus["a.parquet"] = build_parquet(table)
    corpus["a.arrow"] = build_arrow(table)
    corpus["samples.arrow"] = build_arrow({"array": [[0.5] * 9], "sr": [8000]})
    corpus["large-pages.parquet"] = build_parquet(table, store_schema=False)
    corpus["large-pages-2.parquet"] = build_parquet(
        table, store_schema=False, data_page_version="2.0", use_dictionary=False
    )
    return corpus


@cache
def build_recording_corpus():
    """Return short recordings in many container formats, by name."""
    paths = sorted((_DATA_DIRECTORY / "awkward" / "formats").iterdir())
    corpus = {path.name: path.read_bytes() for path in paths}
    for container, codec in _CODECS_BY_CONTAINER.items():
        corpus[container] = encode_audio(make_noise(1), container, codec, options={"fflags": "+bitexact"})
    return corpus


def mutate_bytes(data, rng):
    """Return `data` with one to four edits, mostly near the ends where headers are, and maybe truncated."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        distance = min(len(data) - 1, int(rng.expovariate(1 / 100)))
        offset = rng.choice([distance, len(data) - 1 - distance, rng.randrange(len(data))])
        boundary_value = rng.choice(_BOUNDARY_VALUES)
        flipped_byte = bytes([data[offset] ^ (1 << rng.randrange(8))])
        replacement = rng.choice([boundary_value, flipped_byte])
        replaced_length = rng.choice([len(replacement)] * 6 + [0, 50])  # overwrite, insert or delete
        data[offset : offset + replaced_length] = replacement
    if rng.random() < 0.15:
        del data[rng.randrange(len(data)) :]
    return bytes(data)


def run_mutation(seed, directory):
    """Mutate and read the file that `seed` selects, and return its name and the outcome.

    An unhandled exception in earsift propagates. Archives are written to `directory`.
    """
    rng = random.Random(seed)
    is_archive = seed % 4 > 0
    corpus = build_archive_corpus() if is_archive else build_recording_corpus()
    name, data = rng.choice(list(corpus.items()))
    data = mutate_bytes(data, rng)
    if is_archive:
        return name, _read_mutated_archive(Path(directory, name), data)
    return name, _decode_mutated_recording(name, data)


def _read_mutated_archive(path, data):
    path.write_bytes(data)
    with mock.patch.object(parquet, "MAX_IN_MEMORY_PAGE_BYTES", 0 if "large" in path.name else 1 << 20):
        items = [
            item for split in plan_splits(str(path), None, 500) for item in read_split(str(path), split, "")
        ]
    rows = [item.to_row() for item in items if not isinstance(item, ArchiveFailure)]
    errors = [item.reason for item in items if isinstance(item, ArchiveFailure)]
    assert all(row["error"] for row in rows if row["status"] not in (None, "skipped"))
    assert all(errors)
    if errors:
        return REPORTED_ERROR
    # A WARC file that is truncated just after its warcinfo record is valid and empty.
    is_empty_warc = data.rstrip().endswith(b"Content-Length: 0")
    return ROWS if rows or is_empty_warc else NO_OUTPUT


def _decode_mutated_recording(name, data):
    *_, outcome = get_decoder().decode(data, name)
    if outcome.status != "ok":
        assert outcome.error
        assert not _INTERNAL_ERROR.match(outcome.error), outcome.error
    if outcome.status in ("ok", "partial"):
        return ROWS
    return CRASHED if outcome.status == "crashed" else REPORTED_ERROR
