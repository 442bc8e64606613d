"""Per-host limits, Retry-After, the circuit breaker and redirects."""

import gzip
import random
import socket
import threading
import time
from email.utils import formatdate

import fsspec
import pytest

from earsift.sources.archives.splits import plan_splits
from earsift.sources.loose import read_files
from earsift.storage import hosts, retries
from tests.sources.archive_builders import build_tar, build_warc, read_archive


class FakeClock:
    """Replaces the `time` module. Its monotonic clock advances only in `sleep`."""

    time = staticmethod(time.time)

    def __init__(self):
        self.sleep_durations_s = []

    def sleep(self, duration_s):
        self.sleep_durations_s.append(duration_s)

    def monotonic(self):
        return 1000 + sum(self.sleep_durations_s)


@pytest.fixture(autouse=True)
def reset_hosts():
    hosts.get_cached_host.cache_clear()
    yield
    hosts.get_cached_host.cache_clear()


@pytest.fixture
def clock(monkeypatch):
    fake_clock = FakeClock()
    monkeypatch.setattr(hosts, "time", fake_clock)
    return fake_clock


def download_members(*urls):
    return list(read_files([(url, 1, "listed") for url in urls]))


def test_requests_respect_connection_limit_and_send_user_agent(http_server):
    connection_slots = threading.Semaphore(hosts.MAX_CONNECTIONS_PER_HOST)
    barrier = threading.Barrier(hosts.MAX_CONNECTIONS_PER_HOST, timeout=20)
    observations = []

    def handle_request(request):
        is_within_limit = connection_slots.acquire(blocking=False)
        observations.append((is_within_limit, request.headers["User-Agent"].partition("/")[0]))
        barrier.wait()
        connection_slots.release()
        request.send_page(200, b"\0")

    http_server.pages = {
        f"/{index}.mp3": handle_request for index in range(6 * hosts.MAX_CONNECTIONS_PER_HOST)
    }
    download_members(*(http_server.url + path for path in http_server.pages))
    assert observations == [(True, "earsift")] * len(http_server.pages)


def test_hosts_are_interleaved():
    urls = ["http://a/1", "http://a/2", "http://a/3", "http://b/1", "http://b/2", "/local"]
    expected = ["/local", "http://a/1", "http://b/1", "http://a/2", "http://b/2", "http://a/3"]
    assert [urls[index] for index in hosts.interleave_hosts(urls)] == expected


@pytest.mark.parametrize("is_date", [False, True])
def test_retry_after_delays_next_request(is_date, http_server, clock):
    retry_after = formatdate(time.time() + 100, usegmt=True) if is_date else "100"

    def handle_request(request):
        if clock.sleep_durations_s:
            request.send_page(200, b"\0")
        else:
            request.send_page(429, b"", {"Retry-After": retry_after})

    http_server.pages["/a.mp3"] = handle_request
    assert download_members(http_server.url + "/a.mp3")[0].data == b"\0"
    assert sum(clock.sleep_durations_s) == pytest.approx(100, abs=20)


def test_long_retry_after_fails_without_waiting(http_server, clock):
    http_server.pages["/a.mp3"] = lambda request: request.send_page(503, b"", {"Retry-After": "86400"})
    errors = [download_members(f"{http_server.url}/{name}.mp3")[0].error for name in "ab"]
    assert all("Retry-After" in error for error in errors)
    assert http_server.request_counts.total() == 1
    assert clock.sleep_durations_s == []


def test_refused_connection_is_not_retried_once_host_is_down(monkeypatch):
    retry_clock = FakeClock()
    monkeypatch.setattr(retries, "time", retry_clock)
    monkeypatch.setattr(hosts, "MIN_FAILURE_DURATION_S", 0)
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        [member] = download_members(f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}/a.mp3")
    assert member.status == "unreadable"
    assert "connect" in member.error.lower()
    assert retry_clock.sleep_durations_s == []


def test_host_is_down_only_after_several_urls_disconnect(http_server, monkeypatch):
    monkeypatch.setattr(hosts, "MIN_FAILURE_DURATION_S", 0)
    monkeypatch.setattr(hosts, "COOLDOWN_FACTOR", 10**6)
    http_server.pages = {f"/{index}.mp3": lambda request: None for index in range(20)} | {"/valid.mp3": b"\0"}
    statuses = [download_members(http_server.url + path)[0].status for path in ("/0.mp3", "/valid.mp3")]
    assert statuses == ["unreadable", None]

    assert {download_members(http_server.url + path)[0].status for path in http_server.pages} == {
        "unreadable"
    }
    assert len(http_server.request_counts) == hosts.MAX_CONNECTIONS_PER_HOST + 1


def test_signed_url_and_redirect_are_sent_verbatim(http_server):
    initial_path, redirect_path = (f"/{name}%2C~.mp3?Signature=a%2Fb%3d%7E+&name=%27x%27" for name in "ab")
    requested_paths = []

    def handle_request(request):
        requested_paths.append(request.path)
        if request.path == initial_path:
            request.send_page(302, b"", {"Location": redirect_path})
        else:
            request.send_page(200, b"\0")

    http_server.pages = {path.partition("?")[0]: handle_request for path in (initial_path, redirect_path)}
    assert download_members(http_server.url + initial_path)[0].data == b"\0"
    assert requested_paths == [initial_path, redirect_path]


def test_cross_origin_redirect_drops_authorization(http_server, monkeypatch):
    headers = {"authorization": "Bearer hunter2"}
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"headers": headers}})
    other_origin = http_server.url.replace("127.0.0.1", "localhost")
    redirects = {"/a.mp3": "/b.mp3", "/b.mp3": f"{other_origin}/c.mp3"}
    authorization_headers = []

    def handle_request(request):
        authorization_headers.append(request.headers["Authorization"])
        if request.path in redirects:
            request.send_page(302, b"", {"Location": redirects[request.path]})
        else:
            request.send_page(200, b"\0")

    http_server.pages = dict.fromkeys(["/a.mp3", "/b.mp3", "/c.mp3"], handle_request)
    assert download_members(http_server.url + "/a.mp3")[0].data == b"\0"
    assert authorization_headers == ["Bearer hunter2", "Bearer hunter2", None]


def test_archive_with_content_encoding_is_read(http_server):
    encoded_archive = gzip.compress(build_tar([("a.mp3", b"sound")]))

    def handle_request(request):
        headers = {"Content-Encoding": "gzip"}
        if request.headers["Range"]:
            headers["Content-Range"] = f"bytes 0-0/{len(encoded_archive)}"
            request.send_page(206, encoded_archive[:1], headers)
        else:
            request.send_page(200, encoded_archive, headers)

    http_server.pages["/a.tar"] = handle_request
    assert [data for _, data in read_archive(http_server.url + "/a.tar")[0]] == [b"sound"]


def test_compressed_warc_is_downloaded_about_once(http_server):
    records = [(f"http://a/{index}.mp3", random.Random(index).randbytes(100_000)) for index in range(40)]
    archive = build_warc(records, gzip=True)
    http_server.pages["/a.warc.gz"] = archive
    uri = http_server.url + "/a.warc.gz"
    assert len(read_archive(uri, plan_splits(uri, len(archive), 500_000))[0]) == len(records)
    assert http_server.bytes_sent < 1.2 * len(archive)
