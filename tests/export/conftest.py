"""Fixtures of the export tests. Those of `tests.stores` override the top-level fixtures of the same name."""

import io
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import soundfile
import soxr

import earsift
from tests.sources.archive_builders import build_tar, build_warc
from tests.stores import crawl, results, segments, small_store, store  # noqa: F401

CHANNEL_PEAKS = [0.8, 0.5]
WARC_URL = "http://site.example/call.wav"


class ClassifiedCrawl(NamedTuple):
    directory: Path  # contains `crawl`, `store` and `rows.parquet`
    wav_by_name: dict[str, bytes]


def concatenate_to_wav(paths, sample_rate, channel_count=1, subtype="PCM_16"):
    """Return a WAV file of the clips at `paths`, each followed by 0.5 s of silence."""
    sections = []
    for path in paths:
        samples, source_rate = soundfile.read(path, always_2d=True)
        sections.append(soxr.resample(samples[:, 0], source_rate, sample_rate))
        sections.append(np.zeros(sample_rate // 2))
    signal = np.concatenate(sections)
    gains = np.array(CHANNEL_PEAKS[:channel_count]) / abs(signal).max()
    file = io.BytesIO()
    soundfile.write(file, signal[:, None] * gains, sample_rate, subtype, format="WAV")
    return file.getvalue()


@pytest.fixture(scope="session")
def multirate(clips, tmp_path_factory):
    """Classify four recordings with different sample rates: a loose file, two in a tar and one in a WARC."""
    speech_paths = [path for path in clips["speech"] if path.suffix in (".ogg", ".flac", ".mp3")]
    music_path = next(path for path in clips["music"] if path.suffix == ".ogg")
    wav_by_name = {
        "talk.wav": concatenate_to_wav(speech_paths[:6], 22_050, channel_count=2),
        "song.wav": concatenate_to_wav([music_path], 44_100, channel_count=2, subtype="PCM_24"),
        "read.wav": concatenate_to_wav(speech_paths[6:8], 48_000),
        WARC_URL: concatenate_to_wav(speech_paths[8:10], 8_000),
    }
    tar_members = {
        "song.wav": wav_by_name["song.wav"],
        "read.wav": wav_by_name["read.wav"],
        "read.txt": b"Some words.",
        "read.json": b'{"language": "en", "year": 2020, "feed": {"title": "=News"}}',
    }
    directory = tmp_path_factory.mktemp("multirate")
    crawl_directory = directory / "crawl"
    crawl_directory.mkdir()
    (crawl_directory / "talk.wav").write_bytes(wav_by_name["talk.wav"])
    (crawl_directory / "dump.tar").write_bytes(build_tar(tar_members.items()))
    (crawl_directory / "site.warc").write_bytes(build_warc([(WARC_URL, wav_by_name[WARC_URL])]))
    earsift.classify(
        crawl_directory,
        store=directory / "store",
        out=directory / "rows.parquet",
        models=["content", "gender"],
        utterances=True,
        workers=1,
    )
    return ClassifiedCrawl(directory, wav_by_name)
