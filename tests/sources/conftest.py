"""Fixtures for the tests of `earsift.sources`."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from earsift.storage import retries


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_DELAYS_S", (0, 0, 0))


@pytest.fixture(scope="session")
def mp3(data_directory):
    """Return the bytes of a short speech recording."""
    return (data_directory / "clips/speech/allison-1.mp3").read_bytes()


@pytest.fixture
def write_input(tmp_path):
    """Return a function that writes text or bytes to a file below `tmp_path`, and returns its path."""

    def write_file(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return write_file


class PageHandler(BaseHTTPRequestHandler):
    """A handler for `server.pages`, which maps a path to bytes or to a function that takes the handler."""

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.request_counts[path] += 1
        page = self.server.pages.get(path)
        range_header = self.headers["Range"]
        if callable(page):
            page(self)
        elif page is None:
            self.send_page(404)
        elif self.server.supports_ranges and range_header:
            start, end = map(int, range_header.removeprefix("bytes=").split("-"))
            self.send_page(206, page[start : end + 1], {"Content-Range": f"bytes {start}-{end}/{len(page)}"})
        else:
            self.send_page(200, page)

    def send_page(self, status, body=b"", headers=None):
        """Send a complete response. A value of None in `headers` removes that default header."""
        self.send_response(status)
        default_headers = {"Content-Length": len(body), "ETag": '"one"'}
        for name, value in (default_headers | (headers or {})).items():
            if value is not None:
                self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
        self.server.bytes_sent += len(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def http_server():
    """Yield a loopback HTTP server that serves its `pages`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), PageHandler)
    server.socket.listen(64)
    server.pages = {}
    server.request_counts = Counter()  # by path
    server.supports_ranges = True  # whether Range requests are supported
    server.bytes_sent = 0  # body bytes
    server.handle_error = lambda *_: None  # clients may close a connection deliberately
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()
