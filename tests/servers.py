"""Loopback HTTP servers with fault injection: a file server, and a proxy in front of the S3 server."""

import hashlib
import http.client
import os
import re
import socket
import struct
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import urlsplit

import fsspec

ERROR_PAGE_HTML = b"<html><body><h1>Down for maintenance</h1></body></html>"
S3_ERROR_CODES = {409: "ConditionalRequestConflict", 429: "TooManyRequests", 500: "InternalError"}
STALL_DURATION_S = 1.5


class Handler(BaseHTTPRequestHandler):
    """Sends the server's response, or injects the fault that `server.fault(request)` returns.

    - None: no fault.
    - An integer: an S3 error response with that status.
    - "reset": the connection is reset.
    - "stall": the connection is reset after STALL_DURATION_S.
    - "cut": only the first half of the body is sent.
    - "page": an HTML error page is sent with status 200.
    - "lost": the request is executed, but the response has status 500.
    """

    protocol_version = "HTTP/1.1"

    def handle_request(self):
        request_body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        fault = self.server.fault(self)
        self.close_connection = True
        if fault in ("reset", "stall"):
            if fault == "stall":
                time.sleep(STALL_DURATION_S)
            # With a linger time of zero, closing the socket sends RST.
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return
        status, headers, content = self._build_response(request_body, fault)
        self.send_response_only(status)
        for name, value in (headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def log_message(self, *_):
        pass

    @property
    def byte_range(self):
        """The (start, stop) offsets of the Range header, with `stop` exclusive, or None."""
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        return (int(match[1]), int(match[2]) + 1) if match else None

    def _build_response(self, request_body, fault):
        if fault == "page":
            return 200, {"Content-Type": "text/html", "Content-Length": len(ERROR_PAGE_HTML)}, ERROR_PAGE_HTML
        if isinstance(fault, int):
            return _build_s3_error(fault)
        response = self.server.build_response(self, request_body)
        return _build_s3_error(500) if fault == "lost" else response


def _build_s3_error(status):
    content = f"<Error><Code>{S3_ERROR_CODES.get(status, 'ServiceUnavailable')}</Code></Error>".encode()
    return status, {"Content-Length": len(content)}, content


class Server(ThreadingHTTPServer):
    """A running server. Subclasses define `build_response(request, body) -> (status, headers, content)`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.fault = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, *_):
        pass  # a client may close its connection early

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class FileServer(Server):
    """Serves `files`, keyed by path or by path and query.

    With `is_minimal`, it ignores Range and sends no Content-Length or ETag. A request whose URL lacks
    `required_token` gets status 403.
    """

    def __init__(self):
        super().__init__()
        self.files = {}
        self.is_minimal = False
        self.required_token = ""

    def build_response(self, request, _):
        content = self.files.get(request.path, self.files.get(request.path.partition("?")[0]))
        if content is None:
            return 404, {"Content-Length": 0}, b""
        if self.required_token not in request.path:
            return 403, {"Content-Length": 0}, b""
        if self.is_minimal:
            return 200, {}, content
        status = 200
        headers = {"ETag": f'"{hashlib.sha256(content).hexdigest()[:12]}"'}
        if request.byte_range:
            start, stop = request.byte_range
            status = 206
            headers["Content-Range"] = f"bytes {start}-{min(stop, len(content)) - 1}/{len(content)}"
            content = content[start:stop]
        return status, headers | {"Content-Length": len(content)}, content


class _ProxyServer(Server):
    def __init__(self, upstream_url):
        super().__init__()
        self._upstream_address = urlsplit(upstream_url).netloc

    def build_response(self, request, body):
        connection = http.client.HTTPConnection(self._upstream_address)
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        connection.request(request.command, request.path, body, headers)
        with connection.getresponse() as response:
            return response.status, dict(response.headers), response.read()


@contextmanager
def start_s3_proxy(endpoint):
    """Yield a proxy to `endpoint` that every S3 client of this process and its children uses."""
    clear_clients = fsspec.get_filesystem_class("s3").clear_instance_cache
    with _ProxyServer(endpoint) as proxy, mock.patch.dict(os.environ, AWS_ENDPOINT_URL=proxy.url):
        clear_clients()
        try:
            yield proxy
        finally:
            clear_clients()
