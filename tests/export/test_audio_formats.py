"""The contents of WebDataset shards, audio directories, and NeMo and Lhotse manifests."""

import gzip
import io
import json
import os
import re

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr

import earsift
from earsift.commands.export import batches
from earsift.errors import UsageError
from tests.export.exports import (
    SPEECH_MUSIC_FILTER,
    assert_matches_source_interval,
    export_shards,
    read_jsonl,
    read_shard_samples,
    read_source_interval,
)
from tests.stores import SAMPLE_RATE


def test_shards_contain_segment_samples(store, segments, data_directory, tmp_path):
    summary = export_shards(store, tmp_path, segments=True, where=SPEECH_MUSIC_FILTER)
    samples = read_shard_samples(tmp_path)
    expected_count = sum("programme" in (segment["member"] or segment["uri"]) for segment in segments)
    assert len(samples) == summary["rows"] == expected_count >= 6
    assert summary["audio_seconds"] == 14 + 12
    for row, flac_bytes in samples:
        actual, _ = soundfile.read(io.BytesIO(flac_bytes))
        assert_matches_source_interval(actual, row, data_directory)


def test_crawled_names_do_not_become_paths(store, results, tmp_path):
    out = tmp_path / "nested" / "shards"
    summary = export_shards(store, out)
    (shard_path,) = tmp_path.rglob("[!.]*.*")
    assert re.fullmatch(r"earsift-\w+\.tar", shard_path.name)
    exported_ids = {row["id"] for row, _ in read_shard_samples(out)}
    assert exported_ids == {row["id"] for row in results if not row["uri"].endswith("broken.mp3")}
    assert (summary["without_audio"], summary["left_out"]) == (1, 0)


def test_parallel_s3_shards_match_serial(small_store, client, bucket_url, tmp_path, monkeypatch):
    _, store = small_store
    out = tmp_path / "shards"
    monkeypatch.setattr(batches, "MAX_SHARD_ROWS", 1)
    export_shards(store, out)
    export_shards(store, f"{bucket_url}/shards", workers=None, client=client)
    local_files = {path.name: path.read_bytes() for path in out.glob("[!.]*")}
    remote_files = fsspec.filesystem("s3", use_listings_cache=False).cat(f"{bucket_url}/shards/earsift-*")
    assert len(local_files) == 3

    def read_source_uri(shard_name):
        [(row, _)] = read_shard_samples(out, shard_name)
        return row["uri"]

    index = remote_files.pop(f"{bucket_url.removeprefix('s3://')}/shards/earsift-webdataset.index")
    assert index.decode().split() == sorted(local_files, key=read_source_uri)
    assert {os.path.basename(path): content for path, content in remote_files.items()} == local_files


@pytest.mark.parametrize("source", ["store", "rows.parquet"])
@pytest.mark.parametrize("utterances", [False, True])
def test_shards_preserve_audio_format(multirate, tmp_path, source, utterances):
    """All audio keeps its sample rate, and whole music recordings also keep their channels and bit depth."""
    export_shards(multirate.directory / source, tmp_path, utterances=utterances)
    sample_rates = set()
    for row, flac_bytes in read_shard_samples(tmp_path):
        is_music = row["member"] == "song.wav"
        expected, expected_rate = read_source_interval(row, multirate.wav_by_name, utterances or not is_music)
        actual, actual_rate = soundfile.read(io.BytesIO(flac_bytes), always_2d=True)
        assert (actual_rate, actual.shape) == (expected_rate, expected.shape)
        bit_depth = 24 if is_music else 16
        np.testing.assert_allclose(actual, expected, atol=2.0 ** (1 - bit_depth), rtol=0)
        sample_rates.add(actual_rate)
    speech_rates = {8_000, 22_050, 48_000}
    assert sample_rates == (speech_rates if utterances else speech_rates | {44_100})


def test_shard_fields_have_consistent_types(multirate, tmp_path):
    export_shards(multirate.directory / "store", tmp_path)
    rows = [row for row, _ in read_shard_samples(tmp_path)]
    schemas = {tuple((name, type(value)) for name, value in row.items()) for row in rows}
    assert len(schemas) == 1
    [music_row] = [row for row in rows if row["content"] == "music"]
    assert music_row["gender"] == ""
    assert np.isnan(music_row["gender_confidence"])


def test_audiofolder_resamples_and_keeps_transcripts(multirate, tmp_path):
    earsift.export(multirate.directory / "store", out=tmp_path, format="audiofolder", rate=24_000, workers=1)
    rows = pq.read_table(tmp_path / "metadata.parquet").to_pylist()
    assert {row["file_name"] for row in rows} == {path.name for path in tmp_path.glob("*.flac")}
    assert [(row["member"], row["text"]) for row in rows if row["text"]] == [("read.wav", "Some words.")]
    for row in rows:
        actual, sample_rate = soundfile.read(tmp_path / row["file_name"], always_2d=True)
        source, source_rate = read_source_interval(row, multirate.wav_by_name, mono=row["content"] != "music")
        expected = soxr.resample(source, source_rate, 24_000)
        assert (sample_rate, actual.shape[1]) == (24_000, expected.shape[1])
        assert abs(len(actual) - len(expected)) <= 1
        sample_count = min(len(actual), len(expected))
        assert np.corrcoef(actual[:sample_count, 0], expected[:sample_count, 0])[0, 1] > 0.995


def test_audiofolder_keeps_user_metadata(small_store, tmp_path):
    _, store = small_store
    metadata_path = tmp_path / "metadata.parquet"
    metadata = pa.table({"file_name": ["mine.wav"]})
    pq.write_table(metadata, metadata_path)
    with pytest.raises(UsageError, match=r"metadata\.parquet"):
        earsift.export(store, out=tmp_path, format="audiofolder", workers=1)
    assert pq.read_table(metadata_path) == metadata


def test_nemo_references_loose_files_and_copies_members(store, crawl, data_directory, tmp_path):
    out = tmp_path / "manifest.json"
    audio_directory = tmp_path / "manifest.json.audio"
    earsift.export(store, out=out, format="nemo", segments=True, where=SPEECH_MUSIC_FILTER, workers=1)
    entries = read_jsonl(out)
    directories = {os.path.dirname(entry["audio_filepath"]) for entry in entries}
    assert directories == {str(crawl), str(audio_directory)}
    for entry in entries:
        actual, _ = soundfile.read(
            entry["audio_filepath"],
            start=round(entry["offset"] * SAMPLE_RATE),
            frames=round(entry["duration"] * SAMPLE_RATE),
        )
        assert_matches_source_interval(actual, entry, data_directory)

    earsift.export(
        store, out=out, format="nemo", where=f"{SPEECH_MUSIC_FILTER} AND member IS NULL", workers=1
    )
    assert not list(audio_directory.iterdir())


def test_lhotse_cuts_match_audio_files(store, results, tmp_path):
    out = tmp_path / "cuts.jsonl.gz"
    earsift.export(store, out=out, format="lhotse", workers=1)
    cuts = [json.loads(line) for line in gzip.decompress(out.read_bytes()).splitlines()]
    expected_labels = [row["content"] for row in results if row["content"]]
    assert [cut["supervisions"][0]["custom"]["label"] for cut in cuts] == expected_labels
    for cut in cuts:
        recording = cut["recording"]
        file_info = soundfile.info(recording["sources"][0]["source"])
        assert cut["duration"] == pytest.approx(file_info.duration, abs=0.05)
        assert recording["sampling_rate"] == file_info.samplerate
        assert len(recording["channel_ids"]) == file_info.channels


def test_manifest_converts_chained_ogg(data_directory, tmp_path):
    """A loader that uses libsndfile would read only the first stream of the original file."""
    stream_paths = sorted((data_directory / "clips" / "music").glob("*.ogg"))[:2]
    (tmp_path / "chained.ogg").write_bytes(b"".join(path.read_bytes() for path in stream_paths))
    earsift.classify(tmp_path / "chained.ogg", store=tmp_path / "store", workers=1)
    earsift.export(tmp_path / "store", out=tmp_path / "manifest.json", format="nemo", workers=1)
    [entry] = read_jsonl(tmp_path / "manifest.json")
    total_duration_s = sum(soundfile.info(path).duration for path in stream_paths)
    assert soundfile.info(entry["audio_filepath"]).duration == pytest.approx(total_duration_s, abs=0.05)


def export_manifest(store, directory, format_name, **options):
    path = directory / "manifest.jsonl"
    earsift.export(store, out=path, format=format_name, workers=1, **options)
    return read_jsonl(path)


def test_nemo_audio_is_mono_and_only_recordings_have_text(multirate, tmp_path):
    store = multirate.directory / "store"
    recording_entries = export_manifest(store, tmp_path, "nemo")
    assert [soundfile.info(entry["audio_filepath"]).channels for entry in recording_entries] == [1] * 4
    assert sorted(entry["text"] for entry in recording_entries) == ["", "", "", "Some words."]
    utterance_entries = export_manifest(store, tmp_path, "nemo", utterances=True)
    assert {entry["text"] for entry in utterance_entries} == {""}


def test_lhotse_channels_text_and_resampling(multirate, tmp_path):
    store = multirate.directory / "store"
    utterance_cuts = export_manifest(store, tmp_path, "lhotse", utterances=True)
    assert {len(cut["recording"]["channel_ids"]) for cut in utterance_cuts} == {1}
    cuts = export_manifest(store, tmp_path, "lhotse", rate=16_000)
    assert {cut["supervisions"][0].get("text") for cut in cuts} == {None, "Some words."}
    for cut in cuts:
        recording = cut["recording"]
        file_info = soundfile.info(recording["sources"][0]["source"])
        assert recording["sampling_rate"] == file_info.samplerate == 16_000
        assert recording["num_samples"] == file_info.frames
        assert len(recording["channel_ids"]) == file_info.channels
