"""Files on HTTP servers, which may ignore range requests, omit Content-Length or stream indefinitely."""

import errno
import re
import string
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import quote, urljoin

import fsspec

from earsift.errors import TransientError
from earsift.storage.hosts import get_host, get_origin
from earsift.storage.robots import find_disallowed_directive
from earsift.storage.streams import (
    BLOCK_BYTES,
    FileStat,
    SizeLimitError,
    add_robots_directive,
    check_compression_ratio,
)
from earsift.version import __version__

CONNECT_TIMEOUT_S = 10
READ_TIMEOUT_S = 30  # the maximum wait for the next bytes of a response
DOWNLOAD_TIMEOUT_S = 600  # extended by one second for every MIN_BYTES_PER_S bytes received
MIN_BYTES_PER_S = 100_000  # higher than the bitrate of any radio stream
USER_AGENT = f"earsift/{__version__} (sorts audio into speech, music and other)"
SUCCESS_STATUSES = (200, 203, 206)  # the body is the file, or a range of it
MAX_HEADER_BYTES = 1 << 20
_MAX_HEADER_COUNT = 1000
_KEEPALIVE_TIMEOUT_S = 2
_MAX_REDIRECTS = 10
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_CREDENTIAL_HEADERS = ("Authorization", "Cookie", "Proxy-Authorization")
_CONTENT_ENCODINGS = ("gzip", "deflate", "br", "zstd")
_FIRST_BYTE = range(1)
_URL_PATTERN = re.compile(r"(?s)(?P<origin>[^/]*//[^/?#]*)(?P<target>[^#]*)")


def stat_file(uri: str) -> FileStat:
    """Return the size and version of `uri` by requesting its first byte.

    Many servers reject HEAD, and a signed URL is valid only for GET.
    """
    with open_stream(uri, _FIRST_BYTE) as (stat, _):
        return stat


@contextmanager
def open_stream(uri: str, byte_range: range | None = None) -> Iterator[tuple[FileStat, Iterator[bytes]]]:
    """Request `uri` or its `byte_range`, and yield the whole file's stat and an iterator over blocks.

    The request uses fsspec's session, so that its configured headers apply. Redirects are followed here,
    because aiohttp would re-encode a signed URL and invalidate its signature.
    """
    from fsspec.asyn import sync

    filesystem, options = _load_configuration()
    loop = filesystem.loop
    url = uri
    for _ in range(_MAX_REDIRECTS + 1):
        host = get_host(url)
        with ExitStack() as stack:
            stack.enter_context(host.acquire_connection())
            with host.record_failures(url):
                response, first_block = sync(
                    loop, _send_request, filesystem, url, byte_range, options, timeout=4 * READ_TIMEOUT_S
                )
            stack.callback(loop.call_soon_threadsafe, response.release)
            if response.status in (429, 503):
                host.pause_requests(response.headers.get("Retry-After", ""))
            if response.status in _REDIRECT_STATUSES and "Location" in response.headers:
                url = urljoin(url, response.headers["Location"])
                if get_origin(url) != get_origin(uri):
                    options = _remove_credentials(options)
                options.pop("params", None)
                continue
            _check_status(response.status, response.reason)
            yield _parse_stat(response), _read_body(loop, response, first_block, uri)
            return
    raise OSError(errno.ELOOP, f"over {_MAX_REDIRECTS} redirects")


def _read_body(loop: Any, response: Any, first_block: bytes, uri: str) -> Iterator[bytes]:
    """Return the blocks of `response`, with limits on the download time and the compression ratio."""
    from fsspec.asyn import sync

    content_length = response.content_length

    def read_block() -> bytes:
        return b"" if response.content.at_eof() else sync(loop, response.content.read, BLOCK_BYTES)

    def read_blocks() -> Iterator[bytes]:
        # Icecast and SHOUTcast servers send icy-* headers.
        if content_length is None and any(name.lower().startswith("icy-") for name in response.headers):
            raise SizeLimitError("the response is a live stream, which has no end")
        deadline = time.monotonic() + DOWNLOAD_TIMEOUT_S
        block = first_block or read_block()
        while block:
            deadline += len(block) / MIN_BYTES_PER_S
            if time.monotonic() > deadline:
                message = (
                    f"the download timed out: under {MIN_BYTES_PER_S:,} bytes/s after {DOWNLOAD_TIMEOUT_S} s"
                )
                raise TransientError(message, uri)
            yield block
            block = read_block()

    return check_compression_ratio(read_blocks(), lambda: content_length) if content_length else read_blocks()


def _load_configuration() -> tuple[Any, dict[str, Any]]:
    """Return the HTTP file system and the request options from fsspec's configuration.

    Credentials are moved from the session to the request options, so that a redirect can drop them.
    """
    client_options = {"trust_env": True, **fsspec.config.conf.get("http", {}).get("client_kwargs", {})}
    client_headers = client_options.pop("headers", {})
    auth = client_options.pop("auth", None)
    filesystem = fsspec.filesystem("http", get_client=_create_session, client_kwargs=client_options)
    default_headers = {"User-Agent": USER_AGENT, "Accept-Encoding": "identity"}
    headers = default_headers | client_headers | filesystem.kwargs.get("headers", {})
    normalized_headers = {name.title(): value for name, value in headers.items()}
    return filesystem, {"auth": auth, **filesystem.kwargs, "headers": normalized_headers}


def _remove_credentials(options: dict[str, Any]) -> dict[str, Any]:
    headers = {name: value for name, value in options["headers"].items() if name not in _CREDENTIAL_HEADERS}
    return options | {"headers": headers, "auth": None, "cookies": None}


async def _create_session(loop: Any, **client_options: Any) -> Any:
    import aiohttp

    connector = client_options.pop("connector", None)
    if not connector:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_TIMEOUT_S)
    header_limits: dict[str, Any] = {
        "max_line_size": MAX_HEADER_BYTES,
        "max_field_size": MAX_HEADER_BYTES,
        "max_headers": _MAX_HEADER_COUNT,
    }
    return aiohttp.ClientSession(connector=connector, **header_limits | client_options)


async def _send_request(
    filesystem: Any, url: str, byte_range: range | None, options: dict[str, Any]
) -> tuple[Any, bytes]:
    """Send one GET request, and return the response with the body bytes that are already buffered.

    Only characters that are invalid in any URL are percent-encoded, which preserves signatures.
    """
    import aiohttp
    from yarl import URL

    match = _URL_PATTERN.match(url)
    if not match:
        raise ValueError("the Location header of a redirect is not an HTTP URL")
    target = quote(match["target"], string.punctuation, errors="surrogateescape")
    range_header = {"Range": f"bytes={byte_range.start}-{byte_range.stop - 1}"} if byte_range else {}
    request_options = options | {
        "headers": options["headers"] | range_header,
        "timeout": aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S, sock_read=READ_TIMEOUT_S),
        "allow_redirects": False,
        "auto_decompress": not byte_range,
    }
    session = await filesystem.set_session()
    encoded_url = URL(str(URL(match["origin"])) + target, encoded=True)
    response = await session.get(encoded_url, **request_options)
    if byte_range == _FIRST_BYTE and response.content_length == 1:
        return response, await response.read()  # a connection with an unread body cannot be reused
    return response, response.content.read_nowait()


def _parse_stat(response: Any) -> FileStat:
    """Return the stat of the whole file from the headers of `response`."""
    headers = response.headers
    size = response.content_length
    if response.status in (206, 416):
        total_match = re.search(r"/(\d+)$", headers.get("Content-Range", ""))
        size = int(total_match[1]) if total_match else None
    validator = headers.get("ETag") or headers.get("Last-Modified", "")
    ascii_validator = ascii(validator.strip('"'))[1:-1]
    version = add_robots_directive(f"{size}-{ascii_validator}", find_disallowed_directive(headers.items()))
    # With a Content-Encoding, ranges refer to the encoded bytes, so the file must be downloaded whole.
    is_encoded = headers.get("Content-Encoding", "").lower() in _CONTENT_ENCODINGS
    is_seekable = response.status == 206 and not is_encoded
    return FileStat(size, version, is_seekable, headers.get("Content-Type"))


def _check_status(status: int, reason: str | None) -> None:
    """Raise OSError for an HTTP error `status`, with an errno that determines whether it is retried."""
    if status in SUCCESS_STATUSES or status == 416:  # 416 is the response to a range of an empty file
        return
    is_retryable = status >= 500 or status in (408, 429)
    if status in (404, 410):
        error_code = errno.ENOENT
    elif is_retryable:
        error_code = errno.EIO
    else:
        error_code = errno.EINVAL
    raise OSError(error_code, f"HTTP {status} {reason or ''}")
