"""Store fixtures shared by the export and report tests."""

import io
import shutil
import tarfile
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import earsift
from earsift.audio.decode.recording import decode_to_mono

SAMPLE_RATE = 16_000
SECTION_DURATION_S = 6
UNSAFE_NAMES = [
    "<script>alert(1)</script>.mp3",
    "=1+1.mp3",
    "\"><img src=x onerror=alert(2)>, 'quoted'.mp3",
    "\x1b[31mred\u202e\nline.mp3",
    "../../outside.mp3",
]


def select_clips(data, count_per_label):
    """Return `count_per_label` evenly spaced clips of each label, interleaved as speech, music, other."""
    clips_by_label = [sorted((data / "clips" / label).rglob("*.*")) for label in ("speech", "music", "other")]
    return [
        clips[-1 - index * len(clips) // count_per_label]
        for index in range(count_per_label)
        for clips in clips_by_label
    ]


@cache
def make_speech_music_wav(data, section_duration_s):
    """Return a WAV file of speech, 2 s of silence, and music."""
    speech, music = (
        np.resize(
            np.concatenate(list(decode_to_mono(clip.read_bytes(), clip.name))),
            section_duration_s * SAMPLE_RATE,
        )
        for clip in select_clips(data, 1)[:2]
    )
    file = io.BytesIO()
    soundfile.write(
        file, 0.8 * np.concatenate([speech, np.zeros(2 * SAMPLE_RATE), music]), SAMPLE_RATE, format="WAV"
    )
    return file.getvalue()


@pytest.fixture(scope="session")
def crawl(data_directory, tmp_path_factory):
    """Create clip files, a duplicate, a speech and music mix, a corrupt file, and a tar of unsafe names."""
    directory = tmp_path_factory.mktemp("crawl")
    clips = select_clips(data_directory, 6)
    for clip in clips[:12]:
        shutil.copy(clip, directory / f"{clip.parent.name}-{clip.name}")
    shutil.copy(clips[0], directory / f"copy{clips[0].suffix}")
    (directory / "broken.mp3").write_text("<html>Not found</html>")
    (directory / "programme.wav").write_bytes(make_speech_music_wav(data_directory, SECTION_DURATION_S))
    members = dict(zip(UNSAFE_NAMES, (clip.read_bytes() for clip in clips[12:]), strict=False))
    members["shows/programme.wav"] = make_speech_music_wav(data_directory, SECTION_DURATION_S - 1)
    with tarfile.open(directory / "dump.tar", "w") as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return directory


@pytest.fixture(scope="session")
def store(crawl, tmp_path_factory):
    """Return a store shared by all tests, which must copy it before modifying it."""
    directory = tmp_path_factory.mktemp("stores") / "store"
    earsift.classify(crawl, store=directory, segments=True, workers=1)
    return directory


def read_parquet_rows(directory):
    return pa.concat_tables(map(pq.read_table, sorted(directory.glob("*.parquet")))).to_pylist()


@pytest.fixture(scope="session")
def results(store):
    return read_parquet_rows(store / "results")


@pytest.fixture(scope="session")
def segments(store):
    return read_parquet_rows(store / "segments")


@pytest.fixture
def small_store(data_directory, tmp_path):
    """Return a crawl of three clips and its store, which a test may modify."""
    directory = tmp_path / "crawl"
    directory.mkdir()
    for name, clip in zip("abc", select_clips(data_directory, 1), strict=True):
        shutil.copy(clip, directory / f"{name}{clip.suffix}")
    earsift.classify(directory, store=tmp_path / "store", workers=1)
    return directory, tmp_path / "store"
