"""HTTP encodings, truncation and record parsing in WARC files."""

import gzip
import zlib

import brotlicffi
import pytest

from earsift.sources.fetch import fetch_members
from earsift.storage import streams
from tests.sources.archive_builders import build_warc, compress_zstd, read_archive

URL = "https://example.org/a.mp3"


def encode_chunked(data, chunk_size=5000):
    chunks = [data[start : start + chunk_size] for start in range(0, len(data), chunk_size)]
    return b"".join(b"%X;note=1\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks) + b"0\r\n\r\n"


# For each HTTP encoding, the response headers and the function that encodes the body.
ENCODINGS = {
    "chunked": ([("transfer-encoding", "CHUNKED")], encode_chunked),
    "gzip": ([("Content-Encoding", "X-GZip")], gzip.compress),
    "deflate": ([("Content-Encoding", "deflate")], zlib.compress),
    "raw-deflate": ([("Content-Encoding", "deflate")], lambda data: zlib.compress(data, wbits=-15)),
    "brotli": ([("Content-Encoding", "br")], lambda data: brotlicffi.compress(data, quality=1)),
    "zstd": ([("Content-Encoding", "zstd")], compress_zstd),
    "gzip-chunked": (
        [("Transfer-Encoding", "gzip, chunked")],
        lambda data: encode_chunked(gzip.compress(data), 7),
    ),
}


@pytest.fixture
def read_response(write_input):
    """Return a function that stores one response in a WARC file, and reads its member and bytes."""

    def write_and_read(body, headers=(), status="200 OK"):
        [(member, data)], errors = read_archive(
            write_input("a.warc", build_warc([(URL, body)], headers=headers, status=status))
        )
        assert not errors
        return member, data

    return write_and_read


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("repeat_count", [1, 8])
def test_encoded_body_round_trip(encoding, repeat_count, read_response, mp3):
    headers, encode_body = ENCODINGS[encoding]
    expected = mp3 * repeat_count
    member, data = read_response(encode_body(expected), headers)
    assert (data, member.size, member.truncation_reason) == (expected, len(expected), None)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_already_decoded_body_is_unchanged(encoding, read_response, clips):
    headers, _ = ENCODINGS[encoding]
    for path in clips["music"][:4]:
        audio = path.read_bytes()
        member, data = read_response(audio, [*headers, ("Content-Length", str(len(audio) + 20))])
        assert (data, member.truncation_reason) == (audio, None)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_truncated_body_keeps_prefix(encoding, read_response, mp3):
    headers, encode_body = ENCODINGS[encoding]
    body = encode_body(mp3)
    if encoding == "zstd":  # only complete blocks can be decompressed, so the body needs two
        body = encode_body(mp3[:20_000]) + encode_body(mp3[20_000:])
    member, data = read_response(body[:-9000], headers)
    assert member.truncation_reason
    assert len(data) > 10_000
    assert mp3.startswith(data)


@pytest.mark.parametrize("encoding", ["gzip", "deflate", "brotli", "zstd"])
def test_body_expansion_limit(encoding, read_response, monkeypatch):
    monkeypatch.setattr(streams, "RATIO_EXEMPT_BYTES", 1 << 20)
    headers, encode_body = ENCODINGS[encoding]
    member, _ = read_response(encode_body(bytes(8 << 20)), headers)
    assert member.status == "too_large"


@pytest.mark.parametrize(
    ("status", "header", "is_truncated"),
    [
        ("200 OK", ("Content-Length", "100"), False),
        ("200 OK", ("Content-Length", "101"), True),
        ("200 OK", ("Content-Length", "many"), False),
        ("206 Partial Content", ("Content-Range", "bytes 0-99/100"), False),
        ("206 Partial Content", ("Content-Range", "bytes 0-99/101"), True),
        ("206 Partial Content", ("Content-Range", "bytes 1-100/101"), True),
    ],
)
def test_truncation_from_http_headers(status, header, is_truncated, read_response):
    member, _ = read_response(b"x" * 100, [header], status)
    assert bool(member.truncation_reason) == is_truncated


def test_interim_response_is_skipped(read_response):
    final_response = b"HTTP/1.1 200 OK\r\nContent-Type: audio/mpeg\r\n\r\naudio"
    member, data = read_response(final_response, status="103 Early Hints")
    assert data == b"audio"
    assert (member.metadata["warc_type"], member.metadata["content_type"]) == ("response", "audio/mpeg")
    assert member.metadata["warc_date"].endswith("Z")


def test_redirect_is_not_an_occurrence(write_input, mp3):
    uri = write_input("a.warc", build_warc([(URL, b"")], status="302 Found") + build_warc([(URL, mp3)]))
    assert [member.data for _, member in fetch_members([(uri, URL, 0)], {})] == [mp3]


def test_target_uri_omits_brackets_and_credentials(write_input):
    [(member, _)], _ = read_archive(
        write_input("a.warc", build_warc([("<https://me:secret@example.org/a.mp3>", b"x")]))
    )
    assert member.member == URL


def test_reading_resumes_after_corrupt_record(write_input):
    archive = build_warc([(URL, b"first")]) + b"invalid\r\nlines\r\n" + build_warc([(URL, b"second")])
    members, errors = read_archive(write_input("a.warc", archive))
    assert [data for _, data in members] == [b"first", b"second"]
    assert len(errors) == 1
