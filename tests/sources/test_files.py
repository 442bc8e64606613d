"""Reading loose files (files outside any archive) from disks, S3 and HTTP servers."""

import hashlib
import io
import os
import random
import threading

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earsift.errors import UsageError, describe_error
from earsift.sources.fetch import get_sizes_and_versions
from earsift.sources.listing.inputs import resolve_inputs
from earsift.sources.loose import read_files
from earsift.storage import hosts, web
from earsift.storage.ranged import RangedFile
from earsift.storage.uris import escape_name, to_system_path


def read_members(*uris):
    return list(read_files([(str(uri), None, "") for uri in uris]))


def test_each_path_yields_one_member_without_blocking(write_input, tmp_path, mp3):
    os.mkfifo(tmp_path / "pipe.mp3")
    (tmp_path / "loop.mp3").symlink_to("loop.mp3")
    readable_uris = [
        write_input("no-extension", mp3),
        write_input("page.html", "<html>"),
        write_input("empty.mp3", ""),
    ]
    unreadable_uris = [tmp_path / name for name in ("pipe.mp3", "loop.mp3", "missing.mp3", "")]
    unreadable_uris += [os.devnull, "unknown://a/b.mp3"]

    members = read_members(*readable_uris, *unreadable_uris)

    expected_statuses = [None, "skipped", None] + ["unreadable"] * len(unreadable_uris)
    assert [member.status for member in members] == expected_statuses
    assert all(member.error for member in members[3:])
    assert members[0].compute_digest() == hashlib.sha256(mp3).hexdigest()


@settings(derandomize=True)
@given(st.lists(st.sampled_from([b"\\", b"x", b"5c", b"e9", b"\xe9", b"\xc3", b"\xa9", b"a"])).map(b"".join))
def test_escaped_name_round_trip(raw_name):
    escaped_name = escape_name(os.fsdecode(raw_name)).encode().decode()
    assert os.fsencode(to_system_path(escaped_name)) == raw_name


def test_s3_keys_are_literal(bucket_url, mp3):
    keys = ["a[1].mp3", "a1.mp3", "a*.mp3", "a::b.mp3", "a b+c%20#?.mp3", "é//x.mp3"]
    for key in keys:
        fsspec.filesystem("s3").pipe_file(f"{bucket_url}/{key}", key.encode())
    members = read_members(*(f"{bucket_url}/{key}" for key in [*keys, "missing.mp3"]))
    assert [member.data for member in members] == [key.encode() for key in keys] + [None]
    assert members[-1].status == "unreadable"


def test_remote_files_are_fetched_concurrently_in_order(http_server):
    barrier = threading.Barrier(hosts.MAX_CONNECTIONS_PER_HOST, timeout=20)

    def handle_request(request):
        barrier.wait()
        request.send_page(200, b"\0" + request.path[1:].encode())

    http_server.pages = {f"/{index}.mp3": handle_request for index in range(8)}
    members = read_files([(http_server.url + path, 6, "listed") for path in http_server.pages])
    assert [f"/{member.data[1:].decode()}" for member in members] == list(http_server.pages)


def test_only_transient_errors_are_retried(http_server, mp3):
    def fail_twice(request):
        match http_server.request_counts["/flaky.mp3"]:
            case 1:
                request.send_page(503)
            case 2:
                request.send_page(200, mp3[:100], {"Content-Length": len(mp3)})
            case _:
                request.send_page(200, mp3)

    http_server.pages = {"/flaky.mp3": fail_twice, "/down.mp3": lambda request: request.send_page(500)}
    paths = ["/flaky.mp3", "/down.mp3", "/missing.mp3"]
    members = list(read_files([(http_server.url + path, len(mp3), "listed") for path in paths]))

    assert members[0].data == mp3
    assert [member.error[:8] for member in members[1:]] == ["HTTP 500", "HTTP 404"]
    assert [http_server.request_counts[path] for path in paths] == [3, 4, 1]


def test_download_without_content_length_is_complete(http_server, mp3):
    http_server.pages["/a"] = lambda request: request.send_page(200, mp3, {"Content-Length": None})
    assert read_members(http_server.url + "/a")[0].data == mp3


@pytest.mark.parametrize(("headers", "expected"), [({"icy-name": "radio"}, "too_large"), ({}, "unreadable")])
def test_status_of_unending_response(headers, expected, http_server, mp3, monkeypatch):
    monkeypatch.setattr(web, "DOWNLOAD_TIMEOUT_S", 0)
    stop_event = threading.Event()

    def stream_until_stopped(request):
        request.send_page(200, b"", {"Content-Length": None, **headers})
        while not stop_event.wait(0.02):
            request.wfile.write(mp3[:100])

    http_server.pages["/live.mp3"] = stream_until_stopped
    [member] = read_members(http_server.url + "/live.mp3")
    stop_event.set()
    assert member.status == expected


def test_lazy_read_fetches_only_nearby_bytes(http_server):
    content = random.Random(0).randbytes(8 << 20)
    http_server.pages["/a.mp3"] = content
    for member in read_files([(http_server.url + "/a.mp3", None, "")], lazy=True):
        member.data.seek(5_000_000)
        assert member.data.read(1000) == content[5_000_000:5_001_000]
    assert 0 < http_server.bytes_sent < 300_000


@pytest.mark.parametrize("prefetch", [False, True])
def test_ranged_file_matches_bytes_io(prefetch):
    rng = random.Random(0)
    data = rng.randbytes(1_000_000)
    reference_file = io.BytesIO(data)
    ranged_file = RangedFile(lambda start, stop: data[start:stop], len(data), 200_000, prefetch=prefetch)
    for _ in range(500):
        offset, whence = rng.choice(
            [
                (0, io.SEEK_CUR),
                (0, io.SEEK_CUR),
                (rng.randrange(99_000), io.SEEK_CUR),
                (rng.randrange(len(data)), io.SEEK_SET),
                (-9, io.SEEK_END),
            ]
        )
        size = rng.choice([1, 512, 70_000, 300_000])
        assert ranged_file.seek(offset, whence) == reference_file.seek(offset, whence)
        assert ranged_file.read(size) == reference_file.read(size)


def test_version_changes_with_content(write_input, bucket_url):
    uris = [write_input("a.mp3", "one"), f"{bucket_url}/a.mp3"]
    version_history = []
    for mtime_ns, content in enumerate([b"one", b"two"]):
        os.utime(write_input("a.mp3", content), ns=(0, mtime_ns))
        fsspec.filesystem("s3").pipe_file(uris[1], content)
        versions = [version for _, version in get_sizes_and_versions(uris)]
        assert [member.version for member in read_members(*uris)] == versions
        version_history.append(set(versions))
    assert version_history[0].isdisjoint(version_history[1])


def test_errors_omit_credentials(http_server):
    http_server.pages["/a.mp3"] = lambda request: request.send_page(
        302, b"", {"Location": "/a.mp3?Signature=hunter2"}
    )
    messages = [
        read_members(f"{http_server.url}/a.mp3?Signature=hunter2")[0].error,
        describe_error(
            ValueError("at 'https://me:hunter2@host/a?X-Amz-Signature=hunter2' and ftp://me:p@hunter2@host/")
        ),
    ]
    for url in (
        http_server.url.replace("//", "//me:hunter2@"),
        f"{http_server.url}/missing.mp3?token=hunter2",
    ):
        with pytest.raises(UsageError) as error_info:
            resolve_inputs([url])
        messages.append(str(error_info.value))
    assert all(message and "hunter2" not in message for message in messages)
