"""Compare a list of URLs on slow and dead servers with the same files on the local disk, on one core."""

import argparse
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.loopback import serve_directory
from benchmarks.paths import CLIPS_DIRECTORY, EARSIFT_COMMAND, replicate_clips
from benchmarks.tables import Measurement, format_measurements
from benchmarks.timing import pin_to_one_core
from earsift.storage.hosts import MAX_CONNECTIONS_PER_HOST

HOST_COUNT = 50
DEAD_HOST_COUNT = 5
LATENCY_S = 0.1


@contextmanager
def reserve_dead_hosts(host_count: int) -> Iterator[list[str]]:
    """Yield the URLs of loopback ports that are bound but refuse connections."""
    with ExitStack() as stack:
        urls = []
        for _ in range(host_count):
            bound_socket = stack.enter_context(socket.socket())
            bound_socket.bind(("127.0.0.1", 0))
            urls.append(f"http://127.0.0.1:{bound_socket.getsockname()[1]}")
        yield urls


def time_classify(uris: list[str], list_path: Path) -> tuple[float, int]:
    """Classify `uris` through a list at `list_path`, and return the seconds and the number decoded."""
    list_path.write_text("\n".join(uris))
    arguments = ["classify", "--from-list", str(list_path), "--workers", "1", "--json", "--quiet"]
    with pin_to_one_core():
        start_time = time.perf_counter()
        # Dead hosts can cause a nonzero exit code.
        process = subprocess.run([EARSIFT_COMMAND, *arguments], capture_output=True, check=False)
    return time.perf_counter() - start_time, json.loads(process.stdout)["decoded"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("--urls", type=int, default=10_000)
    parser.add_argument(
        "--clips",
        type=Path,
        default=CLIPS_DIRECTORY,
        help="a directory with recordings in its subdirectories",
    )


def run_benchmark(args: argparse.Namespace) -> None:
    """Print the relative speed, and the peak number of connections to one server."""
    with tempfile.TemporaryDirectory() as directory:
        clips_directory = Path(directory, "clips")
        list_path = Path(directory, "list.txt")
        paths = replicate_clips(args.clips, clips_directory, args.urls)
        # The URLs of each host are adjacent, as in a crawler's output.
        host_indices = {path: index * HOST_COUNT // len(paths) for index, path in enumerate(paths)}
        with (
            reserve_dead_hosts(DEAD_HOST_COUNT) as dead_urls,
            serve_directory(clips_directory, HOST_COUNT - DEAD_HOST_COUNT, LATENCY_S) as servers,
        ):
            host_urls = dead_urls + servers.urls
            urls = [f"{host_urls[host_indices[path]]}/{path.name}" for path in paths]
            web_s, web_count = time_classify(urls, list_path)
        reachable_paths = [str(path) for path in paths if host_indices[path] >= DEAD_HOST_COUNT]
        local_s, local_count = time_classify(reachable_paths, list_path)
    if web_count != local_count:
        raise SystemExit(f"decoded {web_count} recordings from the servers, but {local_count} from the disk")
    measurements = [
        Measurement(
            "URLs: speed relative to local files",
            f"{local_s / web_s:.0%}",
            f"{len(paths):,} URLs in {web_s:.1f} s; the {local_count:,} reachable files in {local_s:.1f} s",
        ),
        Measurement(
            "Peak connections to one server",
            str(max(servers.peak_connections)),
            f"one worker, with a limit of {MAX_CONNECTIONS_PER_HOST}",
        ),
    ]
    print(format_measurements(measurements))
