"""Statuses, headers and redirects of live responses."""

import pytest

from earsift.sources.loose import read_file
from tests.sources.archive_builders import build_warc, read_archive


def serve_and_read(site, status, body, headers=None):
    site.pages["/file"] = lambda request: request.send_page(status, body, headers)
    return read_file((f"{site.url}/file", None, ""))


@pytest.mark.parametrize(
    ("status", "missing_bytes", "is_read"),
    [(200, 0, True), (203, 0, True), (206, 0, True), (206, 500, True), (202, 0, False), (403, 0, False)],
)
def test_status_has_same_result_live_and_in_warc(
    status, missing_bytes, is_read, http_server, write_input, mp3
):
    headers = {"Content-Range": f"bytes 0-{len(mp3) - 1}/{len(mp3) + missing_bytes}"} if status == 206 else {}
    live = serve_and_read(http_server, status, mp3, headers)
    archive = build_warc([(live.uri, mp3)], headers=headers.items(), status=f"{status} Reason")
    [(recorded, _)], _ = read_archive(write_input("a.warc", archive))
    expected = (mp3 if is_read else None, missing_bytes > 0)
    assert [(member.data, bool(member.truncation_reason)) for member in (live, recorded)] == [expected] * 2


@pytest.mark.parametrize(("content_type", "expected"), [("Audio/MPEG; a=b", None), ("font/woff", "skipped")])
def test_content_type_identifies_audio(content_type, expected, http_server, mp3):
    assert (
        serve_and_read(http_server, 200, bytes(5000) + mp3, {"Content-Type": content_type}).status == expected
    )


@pytest.mark.parametrize("headers", [{"Link": "a" * 100_000}, {f"X-{index}": "a" for index in range(300)}])
def test_large_headers_are_accepted(headers, http_server, mp3):
    assert serve_and_read(http_server, 200, mp3, headers).data == mp3


def test_redirect_limit_is_ten(http_server, mp3):
    http_server.pages["/0"] = mp3
    for index in range(11):
        http_server.pages[f"/{index + 1}"] = lambda request, index=index: request.send_page(
            302, b"", {"Location": index}
        )
    assert [read_file((f"{http_server.url}/{count}", None, "")).status for count in (10, 11)] == [
        None,
        "unreadable",
    ]
