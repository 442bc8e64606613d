"""Time the export of utterances, relative to decoding the recordings and encoding the clips with PyAV."""

import argparse
import io
import os
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq
import soundfile
import soxr

import earsift
from benchmarks.audio_files import write_tar
from benchmarks.paths import CLIPS_DIRECTORY
from benchmarks.timing import time_call
from earsift.audio.decode.supervisor import get_decoder

SAMPLE_RATE = 44_100
BLOCK_SAMPLES = 1 << 16

type Intervals = list[tuple[float, float]]  # start and end, in seconds


def synthesize_episode(minutes: int) -> bytes:
    """Return a stereo MP3 of speech with pauses, which repeats one minute of encoded frames."""
    chunks = []
    for path in sorted(CLIPS_DIRECTORY.glob("speech/*.ogg")):
        audio, source_rate = soundfile.read(path, always_2d=True)
        chunks += [soxr.resample(audio[:, 0], source_rate, SAMPLE_RATE), np.zeros(SAMPLE_RATE // 3)]
    audio = np.resize(np.concatenate(chunks), 60 * SAMPLE_RATE).astype(np.float32)
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp3", options={"write_xing": "0", "id3v2_version": "0"}) as container:
        stream = container.add_stream("libmp3lame", SAMPLE_RATE, layout="stereo", bit_rate=128_000)
        for chunk in np.split(audio, 60):
            frame = av.AudioFrame.from_ndarray(np.stack([0.8 * chunk, 0.6 * chunk]), "fltp", "stereo")
            frame.sample_rate = SAMPLE_RATE
            container.mux(stream.encode(frame))
    return buffer.getvalue() * minutes


def write_crawl(directory: Path, episode: bytes, episode_count: int) -> None:
    """Write `episode_count` copies of `episode`, half as individual files and half in a tar archive."""
    directory.mkdir()
    paths = [directory / f"{index}.mp3" for index in range(episode_count)]
    for path in paths:
        path.write_bytes(episode)
    archived_paths = paths[1::2]
    write_tar(directory / "dump.tar", archived_paths)
    for path in archived_paths:
        path.unlink()


def decode_with_pyav(data: bytes) -> np.ndarray:
    """Return the 16-bit mono samples of `data`, with shape (1, samples)."""
    fifo = av.AudioFifo()
    resampler = av.AudioResampler("s16", "mono")
    blocks = []
    with av.open(io.BytesIO(data), "r") as container:
        for frame in container.decode(audio=0):
            frame.pts = None
            fifo.write(frame)
            if fifo.samples >= BLOCK_SAMPLES:
                blocks += [block.to_ndarray() for block in resampler.resample(fifo.read())]
    if fifo.samples:
        blocks += [block.to_ndarray() for block in resampler.resample(fifo.read())]
    return np.concatenate(blocks, axis=1)


def run_baseline(episode: bytes, intervals_by_episode: list[Intervals]) -> None:
    """Decode each episode and encode its intervals as FLAC, with no I/O or validation."""
    for intervals in intervals_by_episode:
        audio = decode_with_pyav(episode)
        for start_s, end_s in intervals:
            clip = audio[:, round(start_s * SAMPLE_RATE) : round(end_s * SAMPLE_RATE)]
            with av.open(io.BytesIO(), "w", "flac") as container:
                stream = container.add_stream("flac", SAMPLE_RATE, layout="mono")
                frame = av.AudioFrame.from_ndarray(clip, "s16", "mono")
                frame.sample_rate = SAMPLE_RATE
                container.mux(stream.encode(frame) + stream.encode(None))


def measure_wall_and_cpu(function: Callable[[], object]) -> tuple[float, float]:
    """Return the wall and CPU seconds of `function`, including the lifetime of the decoder process."""

    def call_and_stop_decoder() -> None:
        function()
        get_decoder().close()

    get_decoder().close()
    start_cpu_s = sum(os.times()[:4])  # user and system time, of this process and its terminated children
    wall_s = time_call(call_and_stop_decoder)
    return wall_s, sum(os.times()[:4]) - start_cpu_s


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("--episodes", type=int, default=4, help="half of them are in a tar archive")
    parser.add_argument("--minutes", type=int, default=30, help="duration of each episode")
    parser.add_argument("--repeats", type=int, default=3)


def run_benchmark(args: argparse.Namespace) -> None:
    """Print the best time of the baseline and of each export."""
    episode = synthesize_episode(args.minutes)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        write_crawl(directory / "crawl", episode, args.episodes)
        earsift.classify(directory / "crawl", store=directory / "store", utterances=True, workers=1)
        export = partial(earsift.export, directory / "store", utterances=True, workers=1)
        export(out=directory / "utterances.parquet")
        utterances = pq.read_table(directory / "utterances.parquet").to_pylist()
        intervals_by_id = defaultdict(list)
        for row in utterances:
            intervals_by_id[row["id"]].append((row["start_s"], row["end_s"]))
        print(f"{len(utterances)} utterances, {args.episodes * args.minutes} min of MP3")

        export_webdataset = partial(export, out=directory / "webdataset", format="webdataset")
        cases: dict[str, Callable[[], object]] = {
            "PyAV baseline": partial(run_baseline, episode, list(intervals_by_id.values())),
            "export to webdataset": export_webdataset,
            "unchanged re-export": export_webdataset,
            "export to audiofolder": partial(export, out=directory / "audiofolder", format="audiofolder"),
        }
        rounds = []
        for _ in range(args.repeats):
            rounds.append([measure_wall_and_cpu(function) for function in cases.values()])
            shutil.rmtree(directory / "webdataset")
            shutil.rmtree(directory / "audiofolder")
    best_times = np.min(rounds, axis=0)
    baseline_wall_s, baseline_cpu_s = best_times[0]
    for title, (wall_s, cpu_s) in zip(cases, best_times, strict=True):
        print(
            f"{title:22} wall {wall_s:6.2f} s, ratio {wall_s / baseline_wall_s:.2f}; "
            f"CPU {cpu_s:6.2f} s, ratio {cpu_s / baseline_cpu_s:.2f}"
        )
