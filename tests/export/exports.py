"""Running exports, reading their output, and the reference audio to compare it with."""

import io
import json
import re
import tarfile

import numpy as np
import pyarrow.parquet as pq
import soundfile

import earsift
from tests.stores import SAMPLE_RATE, SECTION_DURATION_S, make_speech_music_wav

# Selects the two recordings of speech followed by music in the `store` fixture.
SPEECH_MUSIC_FILTER = "coalesce(member, uri) LIKE '%programme.wav'"


def export_rows(store, directory, **options):
    """Export `store` to `rows.parquet` in `directory`, and return the rows."""
    path = directory / "rows.parquet"
    earsift.export(store, out=path, **options)
    return pq.read_table(path).to_pylist()


def export_shards(store, out, workers=1, **options):
    """Export `store` as WebDataset shards, and return the summary."""
    return earsift.export(store, out=out, format="webdataset", workers=workers, **options)


def read_shard_samples(directory, pattern="earsift-*.tar"):
    """Return (row, FLAC bytes) for each sample of the shards in `directory` that match `pattern`."""
    samples = []
    for shard_path in sorted(directory.glob(pattern)):
        with tarfile.open(shard_path) as archive:
            members = {entry.name: archive.extractfile(entry).read() for entry in archive}
        assert all(re.fullmatch(r"[\w-]+\.(flac|json)", name) for name in members)
        keys = [name.removesuffix(".json") for name in members if name.endswith(".json")]
        samples += [(json.loads(members[f"{key}.json"]), members[f"{key}.flac"]) for key in keys]
    return samples


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_source_interval(row, wav_by_name, mono=True):
    """Return the samples that `row` refers to as libsndfile decodes them, and their sample rate."""
    wav_bytes = wav_by_name[row["member"] or "talk.wav"]
    samples, sample_rate = soundfile.read(io.BytesIO(wav_bytes), always_2d=True)
    if "start_s" in row:
        samples = samples[round(row["start_s"] * sample_rate) : round(row["end_s"] * sample_rate)]
    if mono:
        samples = samples.mean(axis=1, keepdims=True)
    return samples, sample_rate


def assert_matches_source_interval(actual, row, data_directory):
    """Assert that `actual` is the interval of `row`, which `SPEECH_MUSIC_FILTER` selected."""
    section_duration_s = SECTION_DURATION_S - 1 if row.get("member") else SECTION_DURATION_S
    source_samples, _ = soundfile.read(io.BytesIO(make_speech_music_wav(data_directory, section_duration_s)))
    expected = source_samples[round(row["start_s"] * SAMPLE_RATE) : round(row["end_s"] * SAMPLE_RATE)]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
