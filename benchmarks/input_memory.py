"""Measure the peak memory of one worker and its decoder on inputs that must be streamed."""

import argparse
import gzip
import io
import random
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.audio_files import encode_pcm_wav
from benchmarks.tables import Measurement, format_measurements
from benchmarks.timing import monitor_earsift

INPUT_FORMATS = ("parquet", "tar.gz", "zip")
# One tar member in this many is long enough to be labeled. The others are shorter than a frame, to save time.
LABELED_MEMBER_STRIDE = 25


def generate_noise_wav(rng: random.Random, channel_count: int, sample_count: int, sample_rate: int) -> bytes:
    """Return a 16-bit WAV file of full-scale white noise."""
    pcm = np.frombuffer(rng.randbytes(2 * channel_count * sample_count), np.int16)
    return encode_pcm_wav(pcm.reshape(channel_count, -1), sample_rate)


def write_parquet(path: Path, size_mb: int) -> None:
    """Write recordings of 1 MB each with Arrow's defaults, which put 1 GB of them in one page."""
    rng = random.Random(0)
    cells = (
        pa.array([{"bytes": generate_noise_wav(rng, 8, 62_500, 96_000), "path": "a.wav"}])
        for _ in range(size_mb)
    )
    chunks = [pa.concat_arrays(batch) for batch in batched(cells, 1024, strict=False)]
    pq.write_table(pa.table({"audio": pa.chunked_array(chunks)}), path)


def write_compressed_tar(path: Path, member_count: int) -> None:
    """Write a .tar.gz of very short recordings."""
    rng = random.Random(0)
    with gzip.open(path, "wb", compresslevel=1) as file:
        for index in range(member_count):
            sample_count = 800 if index % LABELED_MEMBER_STRIDE == 0 else 100
            data = generate_noise_wav(rng, 1, sample_count, 16_000)
            header = tarfile.TarInfo(f"{index}.wav")
            header.size = len(data)
            padding = bytes(-len(data) % tarfile.BLOCKSIZE)
            file.write(header.tobuf() + data + padding)
        file.write(bytes(2 * tarfile.BLOCKSIZE))  # the end-of-archive marker


def write_zip_bomb(path: Path) -> None:
    """Write four nested levels of 16 members, which expand to 6.5 TB of zeros."""
    data = bytes(100 << 20)
    suffix = "wav"
    for _ in range(4):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            for index in range(16):
                archive.writestr(f"{index}.{suffix}", data)
        data = buffer.getvalue()
        suffix = "zip"
    path.write_bytes(data)


def measure_classify(title: str, path: Path, *options: str) -> Measurement:
    """Classify `path` into a store next to it, and return the peak memory."""
    result = monitor_earsift(
        "classify",
        path,
        "--store",
        f"{path}.store",
        *options,
        worker_count=1,
        poll_interval_s=0.05,
        check=False,
    )
    summary = result.summary
    details = (
        f"{summary['items']:,} rows, {summary['classified']:,} labeled, "
        f"{len(summary['unopened'])} not opened, in {result.elapsed_s:.0f} s"
    )
    return Measurement(title, f"{result.total_mb:.0f} MB", details)


def measure_format(input_format: str, args: argparse.Namespace) -> Iterator[Measurement]:
    """Generate the input of `input_format`, and yield its measurements."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"input.{input_format}")
        if input_format == "zip":
            write_zip_bomb(path)
            yield measure_classify("A nested zip bomb", path)
            return
        if input_format == "parquet":
            title = f"{args.parquet_mb:,} MB in one row group"
            write_parquet(path, args.parquet_mb)
        else:
            title = f"A .tar.gz of {args.members:,} members"
            write_compressed_tar(path, args.members)
        yield measure_classify(title, path)
        yield measure_classify(f"{title}, relabeled", path, "--model", "gender")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("--parquet-mb", type=int, default=2000, help="size of the Parquet file")
    parser.add_argument("--members", type=int, default=1_000_000, help="members of the .tar.gz")
    parser.add_argument("--only", choices=INPUT_FORMATS, action="append", help="may be repeated")


def run_benchmark(args: argparse.Namespace) -> None:
    """Print the peak memory for each input format."""
    measurements: list[Measurement] = []
    for input_format in args.only or INPUT_FORMATS:
        measurements.extend(measure_format(input_format, args))
    print(format_measurements(measurements))
