"""The time of each stage of classification. The stages run in sequence, in this process.

A passage is a window of frames that a model scores independently. The encoder maps each passage to a vector,
and the head maps that vector to probabilities.
"""

import time
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from benchmarks.paths import list_files
from benchmarks.speed.datasets import SHORT_ORIGINAL_COUNT, Datasets
from benchmarks.tables import format_table
from benchmarks.timing import measure_best_times, pin_to_one_core, time_call
from earsift import load_model
from earsift.arrays import Frames
from earsift.audio.decode.byte_range import ByteRange, ByteRangeFile
from earsift.audio.decode.container import locate_audio
from earsift.audio.decode.downmix import Downmixer
from earsift.audio.decode.recording import RecordingDecoder
from earsift.audio.decode.supervisor import get_decoder
from earsift.audio.decode.track import Track
from earsift.audio.features.streaming import group_into_frame_blocks, stream_frames
from earsift.process_settings import tune_process
from earsift.sources.decode_member import decode_members
from earsift.sources.member import Member

_STAGES = ("open", "demux and decode", "mix and resample", "log-mel", "model", "supervision")
_MAX_FILES = 200
_BATCH_SIZE = 64


@dataclass
class _Profile:
    """The accumulated wall time of each stage, and the duration of the processed audio."""

    stage_times_s: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    audio_s: float = 0.0

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.stage_times_s[stage] += time.perf_counter() - start_time


def _profile_decoding(data: bytes, profile: _Profile) -> Iterator[Frames]:
    """Yield the frames of one recording, in the chunks that the decoder produces."""
    with profile.time_stage("open"):
        byte_range, demuxer = locate_audio(ByteRange.from_data(data))
        track = Track(ByteRangeFile(byte_range), demuxer)
    sample_blocks = track.decode_packets(track.demux_packets())
    downmixer = Downmixer()
    while True:
        with profile.time_stage("demux and decode"):
            block = next(sample_blocks, None)
        if block is None:
            break
        with profile.time_stage("mix and resample"):
            mono = downmixer(block.channels, block.sample_rate, last=block.last, codec=block.codec)
        with profile.time_stage("log-mel"):
            frames = next(stream_frames([mono]))
        yield frames
    profile.audio_s += downmixer.duration_s


def _measure_supervision_overhead(recordings: list[bytes]) -> float:
    """Return the seconds that decoding in the supervised subprocess adds to decoding in this process."""

    def decode_in_process() -> None:
        for data in recordings:
            list(group_into_frame_blocks(stream_frames(RecordingDecoder(data).decode_samples())))

    def decode_in_subprocess() -> None:
        list(decode_members(Member("recording", data=data) for data in recordings))

    in_process_s, subprocess_s = measure_best_times(
        lambda: time_call(decode_in_process), lambda: time_call(decode_in_subprocess)
    )
    return subprocess_s - in_process_s


def _read_sample(directory: Path, max_bytes: int) -> list[bytes]:
    """Read files in a fixed pseudorandom order, until their total size exceeds `max_bytes`."""
    recordings = []
    for path in sorted(list_files(directory), key=lambda path: zlib.crc32(path.name.encode()))[:_MAX_FILES]:
        recordings.append(path.read_bytes())
        if sum(map(len, recordings)) > max_bytes:
            break
    return recordings


def _profile_recordings(recordings: list[bytes]) -> list[str]:
    """Return the cells of one table row."""
    model = load_model("content")
    profile = _Profile()
    profile.stage_times_s["supervision"] = _measure_supervision_overhead(recordings)
    passages = []
    for data in recordings:
        for frame_block in group_into_frame_blocks(_profile_decoding(data, profile)):
            passages += model.split_passages(frame_block)
    model.head.predict(model.encoder.encode(passages[:2]))  # warm-up
    with profile.time_stage("model"):
        for batch in batched(passages, _BATCH_SIZE, strict=False):
            model.head.predict(model.encoder.encode(list(batch)))
    times_s = [profile.stage_times_s[stage] for stage in _STAGES]
    total_s = sum(times_s)
    cells = [f"{1000 * time_s / profile.audio_s:.3f}" for time_s in (*times_s, total_s)]
    return [*cells, f"{profile.stage_times_s['supervision'] / total_s:.1%}"]


def build_stage_table(datasets: Datasets) -> str:
    """Return the milliseconds per audio second of each stage, on three datasets."""
    directories = {
        "corpus": datasets.get_sample(),
        "web mix": datasets.get_web_mix(),
        "half-second files": datasets.get_short_files(SHORT_ORIGINAL_COUNT),
    }
    tune_process()
    rows = []
    with pin_to_one_core():
        get_decoder().close()  # the next decoder process inherits the affinity
        for name, directory in directories.items():
            rows.append([name, *_profile_recordings(_read_sample(directory, datasets.sizes.profiled_bytes))])
    return format_table(["ms per audio second", *_STAGES, "total", "supervision / total"], rows)
