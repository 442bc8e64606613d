"""Measure worker utilization on a single .tar.gz, on archives of skewed sizes, and on a high-latency bucket.

Clusters are started and warmed up before anything is timed. Each time in a ratio is the best of three runs.
"""

import argparse
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from distributed import Client, get_task_stream

import earsift
from benchmarks.audio_files import write_tar
from benchmarks.loopback import serve_bucket
from benchmarks.paths import CLIPS_DIRECTORY, replicate_clips
from benchmarks.tables import Measurement, format_measurements
from benchmarks.timing import measure_best_times, pin_to_one_core
from earsift.cluster.local_cluster import start_local_cluster

LATENCY_S = 0.05
SMALL_ARCHIVE_COUNT = 4
SKEW_FACTOR = 10  # the size of the large archive, relative to a small one
WARM_UP_FILES = 200


def time_classify(source: Path | str, expected_count: int, **options: Any) -> float:
    """Return the seconds that `classify` takes, and exit unless it decodes `expected_count` recordings."""
    start_time = time.perf_counter()
    decoded_count = earsift.classify(str(source), **options).summary["decoded"]
    if decoded_count != expected_count:
        raise SystemExit(f"expected {expected_count} recordings in {source}, decoded {decoded_count}")
    return time.perf_counter() - start_time


def measure_compressed_tar(
    paths: list[Path], directory: Path, one_worker: Client, two_workers: Client
) -> Measurement:
    """Measure the speedup from a second worker when all `paths` are in one .tar.gz."""
    archive_path = directory / "all.tar.gz"
    write_tar(archive_path, paths)
    time_archive = partial(time_classify, archive_path, len(paths))
    serial_s, parallel_s = measure_best_times(
        partial(time_archive, client=one_worker), partial(time_archive, client=two_workers)
    )
    return Measurement(
        "One .tar.gz: speedup from two workers",
        f"{serial_s / parallel_s:.2f}",
        f"{serial_s:.1f} s, {parallel_s:.1f} s",
    )


def measure_skewed_archives(paths: list[Path], directory: Path, two_workers: Client) -> Measurement:
    """Measure the utilization of two workers when one archive holds most of `paths`."""
    directory.mkdir()
    small_size = len(paths) // (SMALL_ARCHIVE_COUNT + SKEW_FACTOR)
    for index in range(SMALL_ARCHIVE_COUNT):
        write_tar(directory / f"{index}.tar", paths[index * small_size : (index + 1) * small_size])
    write_tar(directory / f"{SMALL_ARCHIVE_COUNT}.tar", paths[SMALL_ARCHIVE_COUNT * small_size :])
    with get_task_stream(two_workers) as task_stream:
        elapsed_s = time_classify(directory, len(paths), client=two_workers)
    compute_s = sum(
        phase["stop"] - phase["start"]
        for task in task_stream.data
        for phase in task["startstops"]
        if phase["action"] == "compute"
    )
    return Measurement(
        f"One tar {SKEW_FACTOR} times as large as the others: utilization of two workers",
        f"{compute_s / (2 * elapsed_s):.0%}",
        f"of {elapsed_s:.1f} s",
    )


def measure_slow_bucket(paths: list[Path]) -> Measurement:
    """Measure the speed of reading `paths` from S3, relative to the local disk, on one core."""
    directory = paths[0].parent
    with serve_bucket(directory, LATENCY_S) as bucket_url, pin_to_one_core():
        for warm_up_source in (paths[0], f"{bucket_url}/{paths[0].name}"):
            time_classify(warm_up_source, 1, workers=1)
        local_s, remote_s = measure_best_times(
            partial(time_classify, directory, len(paths), workers=1),
            partial(time_classify, bucket_url, len(paths), workers=1),
        )
    return Measurement(
        f"S3 with {1000 * LATENCY_S:.0f} ms of latency: speed relative to local files",
        f"{local_s / remote_s:.0%}",
        f"{remote_s:.1f} s, {local_s:.1f} s",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("--files", type=int, default=2000)
    parser.add_argument(
        "--clips",
        type=Path,
        default=CLIPS_DIRECTORY,
        help="a directory with recordings in its subdirectories",
    )


def run_benchmark(args: argparse.Namespace) -> None:
    """Print the three measurements."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        paths = replicate_clips(args.clips, directory / "clips", args.files)
        with start_local_cluster(1) as one_worker, start_local_cluster(2) as two_workers:
            for client in (one_worker, two_workers):
                earsift.classify(paths[:WARM_UP_FILES], client=client)
            measurements = [
                measure_compressed_tar(paths, directory, one_worker, two_workers),
                measure_skewed_archives(paths, directory / "archives", two_workers),
            ]
        measurements.append(measure_slow_bucket(paths))
    print(format_measurements(measurements))
