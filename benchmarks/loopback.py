"""HTTP servers with a fixed latency, on the loopback interface. They also implement S3's listing and reads.

The servers run in a subprocess that imports only the standard library.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit


class Servers(NamedTuple):
    """The servers that `serve_directory` started."""

    urls: list[str]
    peak_connections: list[int]  # per server; empty until the servers have stopped


@contextmanager
def serve_directory(directory: Path, server_count: int, latency_s: float) -> Iterator[Servers]:
    """Serve each file under `directory` at every URL path that ends in its name."""
    command = [sys.executable, "-P", __file__, str(directory), str(server_count), str(latency_s)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        servers = Servers(json.loads(process.stdout.readline()), [])
        yield servers
        stdout, _ = process.communicate()  # closing standard input stops the servers
        servers.peak_connections.extend(json.loads(stdout))


def patch_s3_environment(endpoint: str) -> AbstractContextManager[object]:
    """Return a context in which every S3 client uses `endpoint`, with dummy credentials."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment |= {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    return mock.patch.dict(os.environ, environment, clear=True)


@contextmanager
def serve_bucket(directory: Path, latency_s: float) -> Iterator[str]:
    """Serve the files under `directory` as an S3 bucket, and yield its URL."""
    with serve_directory(directory, 1, latency_s) as servers, patch_s3_environment(servers.urls[0]):
        yield "s3://bucket"


def _build_listing(files: dict[str, bytes], query: dict[str, str]) -> bytes:
    """Return the body of a ListObjectsV2 response."""
    start_after = query.get("continuation-token") or query.get("start-after", "")
    max_keys = int(query.get("max-keys", 1000))
    keys = [key for key in files if key > start_after and key.startswith(query.get("prefix", ""))]
    elements = [
        f"<Contents><Key>{key}</Key><Size>{len(files[key])}</Size><ETag>1</ETag></Contents>"
        for key in keys[:max_keys]
    ]
    is_truncated = len(keys) > max_keys
    elements.append(f"<IsTruncated>{json.dumps(is_truncated)}</IsTruncated>")
    if is_truncated:
        elements.append(f"<NextContinuationToken>{keys[max_keys - 1]}</NextContinuationToken>")
    return f"<ListBucketResult>{''.join(elements)}</ListBucketResult>".encode()


def _build_response(files: dict[str, bytes], request: str) -> bytes:
    method, target = request.split()[:2]
    url = urlsplit(target)
    file_name = unquote(url.path).rpartition("/")[2]
    status = "200 OK"
    headers = 'ETag: "1"\r\n'
    if "list-type" in url.query:
        body = _build_listing(files, dict(parse_qsl(url.query)))
    elif file_name not in files:
        status = "404 Not Found"
        body = b""
    else:
        body = files[file_name]
        if byte_range := re.search(r"(?i)\nrange: bytes=(\d+)-(\d+)", request):
            first_byte, last_byte = map(int, byte_range.groups())
            status = "206 Partial Content"
            headers += f"Content-Range: bytes {first_byte}-{last_byte}/{len(body)}\r\n"
            body = body[first_byte : last_byte + 1]
    head = f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n".encode()
    return head + body if method == "GET" else head


async def _run_servers(directory: Path, server_count: int, latency_s: float) -> None:
    """Print the URLs, serve until standard input closes, and print the peak connection counts."""
    files = {path.name: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
    files = dict(sorted(files.items()))  # S3 lists keys in order
    open_connections = [0] * server_count
    peak_connections = [0] * server_count

    async def handle_connection(
        index: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        open_connections[index] += 1
        peak_connections[index] = max(peak_connections[index], open_connections[index])
        with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(latency_s)
                writer.write(_build_response(files, request.decode()))
        open_connections[index] -= 1
        writer.close()

    servers = [
        await asyncio.start_server(partial(handle_connection, index), "127.0.0.1", 0)
        for index in range(server_count)
    ]
    ports = [server.sockets[0].getsockname()[1] for server in servers]
    print(json.dumps([f"http://127.0.0.1:{port}" for port in ports]), flush=True)
    await asyncio.to_thread(sys.stdin.read)
    print(json.dumps(peak_connections))


if __name__ == "__main__":
    asyncio.run(_run_servers(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])))
