"""Measure the cost of `earsift dedup` on two synthetic stores, and of an incremental run.

The larger store has `--recordings` recordings of distinct random frames, and the smaller a tenth as many.
The incremental run follows the addition of 1% more recordings to the larger store.
CPU time is that of the command and its workers, including start-up. The `duplicates` benchmark compares
`dedup` with `classify`.
"""

import argparse
import hashlib
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from scipy import ndimage

from benchmarks.timing import get_child_cpu_seconds, monitor_earsift
from earsift import storage
from earsift.audio.features.frame_block import FrameBlock
from earsift.audio.features.frames import FRAME_SETTINGS, FRAMES_PER_SECOND
from earsift.store.blobs import write_frames
from earsift.store.layout import FRAMES_DIRECTORY, Store
from earsift.store.schemas import RECORDING_SCHEMA
from earsift.store.shard_metadata import ShardMetadata

SHARD_ROWS = 1000
NOISE_OFFSET_COUNT = 1 << 18  # the number of start offsets in the noise signal


def add_synthetic_recordings(store: Store, indices: range, duration_s: float) -> None:
    """Write shards in which each band of each recording is a random window of one smooth noise signal."""
    rng = np.random.default_rng(indices.start)
    frame_count = round(duration_s * FRAMES_PER_SECOND)
    noise = ndimage.gaussian_filter1d(rng.normal(size=NOISE_OFFSET_COUNT + frame_count), 3)
    levels = (120 + 12 * noise / noise.std()).astype(np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(levels, frame_count)
    for start in indices[::SHARD_ROWS]:
        shard = f"{len(store.list_shards()):06}"
        shard_indices = range(start, min(start + SHARD_ROWS, indices.stop))
        digests = [hashlib.sha256(b"%d" % index).hexdigest() for index in shard_indices]
        frame_blocks = (
            FrameBlock(
                digest[:24],
                "1",
                0,
                windows[rng.integers(NOISE_OFFSET_COUNT, size=FRAME_SETTINGS.band_count)].T,
            )
            for digest in digests
        )
        write_frames(store.get_url(FRAMES_DIRECTORY, f"{shard}-0.parquet"), frame_blocks)
        constants = {"status": "ok", "version": "1", "duration_s": duration_s, "heard_s": duration_s}
        rows = [
            constants | {"uri": f"/{digest}.mp3", "id": digest[:24], "digest": digest} for digest in digests
        ]
        metadata = ShardMetadata(blobs={FRAMES_DIRECTORY: [f"{shard}-0.parquet"]}).to_dict()
        table = pa.Table.from_pylist(rows, RECORDING_SCHEMA)
        storage.write_bytes(store.get_results_url(shard), storage.serialize_table(table, metadata))


def measure_dedup(name: str, store: Store, worker_count: int) -> tuple[float, float]:
    """Run `dedup`, and return its CPU seconds and the client's peak resident memory in MB."""
    start_cpu_s = get_child_cpu_seconds()
    result = monitor_earsift("dedup", store.url, worker_count=worker_count, poll_interval_s=0.02)
    cpu_s = get_child_cpu_seconds() - start_cpu_s
    print(
        f"{name:<11} {result.summary['recordings']:>9,} rows {result.elapsed_s:6.1f} s {cpu_s:6.1f} s of CPU"
        f"   client {result.client_mb:4.0f} MB   {result.summary['copies']} duplicates",
        flush=True,
    )
    return cpu_s, result.client_mb


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("--recordings", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=9, help="duration of each recording")
    parser.add_argument("--workers", type=int, default=2)


def run_benchmark(args: argparse.Namespace) -> None:
    """Run the benchmark, and exit with status 1 if a target is missed."""
    size = args.recordings
    measurements = []
    with tempfile.TemporaryDirectory() as directory:
        for recording_count in (size // 10, size):
            store = Store.create(Path(directory, str(recording_count)))
            add_synthetic_recordings(store, range(recording_count), args.seconds)
            measurements.append(measure_dedup("fresh", store, args.workers))
        add_synthetic_recordings(store, range(size, size + size // 100), args.seconds)
        incremental_cpu_s, _ = measure_dedup("incremental", store, args.workers)
    (small_cpu_s, small_mb), (large_cpu_s, large_mb) = measurements
    incremental_ratio = incremental_cpu_s / large_cpu_s
    cpu_ratio = large_cpu_s / small_cpu_s / 10
    memory_ratio = large_mb / small_mb
    print(f"an incremental run costs {incremental_ratio:.3f} of a fresh run")
    print(f"at 10x the size: {cpu_ratio:.2f}x the CPU per recording, {memory_ratio:.2f}x the client's memory")
    if incremental_ratio > 0.1 or max(cpu_ratio, memory_ratio) > 1.25:
        sys.exit("a target was missed")
