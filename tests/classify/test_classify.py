"""The results of a single `classify` run."""

import csv
import hashlib
import shutil
import wave
from dataclasses import replace
from pathlib import Path

import duckdb
import fsspec
import numpy as np
import pandas as pd
import pytest

import earsift
from earsift.audio.decode.recording import decode_to_mono
from earsift.models.base import Gate
from tests.support import read_rows_by_name, read_store_rows

SAMPLE_RATE = 16_000


def load_clip(path):
    return np.concatenate([*decode_to_mono(path.read_bytes(), "")])


def write_concatenated_wav(path, sections):
    """Write a WAV file of (clip, duration_s) `sections`, each clip repeated to fill its duration."""
    signal = np.concatenate(
        [np.resize(load_clip(clip), duration_s * SAMPLE_RATE) for clip, duration_s in sections]
    )
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((signal.clip(-1, 1) * 32767).astype("<i2").tobytes())


def test_one_row_per_recording(crawl, tmp_path):
    (crawl / "page.html").write_text("<html>hello</html>")
    (crawl / "fake.mp3").write_text("<html>not found</html>")
    output_path = tmp_path / "results.parquet"
    summary = earsift.classify([crawl, crawl / "*.mp3"], out=output_path, workers=1).summary
    assert (summary["items"], summary["skipped"], summary["status"]) == (13, 1, {"ok": 12, "undecodable": 1})
    assert duckdb.sql(f"select count(distinct id), count(content) from '{output_path}'").fetchall() == [
        (13, 12)
    ]

    ok_rows = pd.read_parquet(output_path).query("status == 'ok'")
    probabilities = ok_rows[["content_p_music", "content_p_other", "content_p_speech"]]
    assert np.allclose(probabilities.sum(axis=1), 1, atol=1e-4)
    assert list(probabilities.idxmax(axis=1)) == [f"content_p_{label}" for label in ok_rows.content]
    assert list(probabilities.max(axis=1)) == list(ok_rows.content_confidence)
    expected_digests = [hashlib.sha256((crawl / uri).read_bytes()).hexdigest() for uri in ok_rows.uri]
    assert list(ok_rows.digest) == expected_digests


def test_bundled_model_accuracy(data_directory):
    rows = earsift.classify(data_directory / "clips", workers=1).rows.to_pylist()
    assert np.mean([row["content"] == Path(row["uri"]).parent.name for row in rows]) > 0.85


@pytest.mark.parametrize("backend", ["disk", "s3"])
def test_archives_match_expected_rows(data_directory, backend, request):
    input_directory = str(data_directory / "dumps")
    with (data_directory / "dumps" / "expected.csv").open(encoding="utf-8") as file:
        expected_rows = [row for row in csv.DictReader(file) if row["expected_status"] != "skipped"]
    expected_rows.sort(key=lambda row: row["dump"])
    if backend == "s3":
        input_directory = request.getfixturevalue("bucket_url")
        for name in {row["dump"] for row in expected_rows}:
            fsspec.filesystem("s3").put_file(data_directory / "dumps" / name, f"{input_directory}/{name}")

    result = earsift.classify(input_directory, workers=1)
    rows = sorted(result.rows.to_pylist(), key=lambda row: row["uri"])
    assert [(row["member"], row["status"]) for row in rows] == [
        (row["member"], row["expected_status"]) for row in expected_rows
    ]
    expected_durations = [float(row["expected_seconds"]) for row in expected_rows]
    assert [row["duration_s"] or 0 for row in rows] == pytest.approx(expected_durations, abs=0.25)
    assert len({row["id"] for row in rows}) == len(rows)
    assert {entry["uri"].rpartition("/")[2] for entry in result.summary["damaged"]} == {
        "cut.tar",
        "cut.warc.gz",
    }


def test_parallel_s3_run_equals_serial_run(data_directory, client, bucket_url, tmp_path):
    options = {
        "inputs": [data_directory / "clips", data_directory / "dumps"],
        "models": ["gender"],
        "segments": True,
    }
    earsift.classify(**options, store=tmp_path / "store", workers=1)
    earsift.classify(**options, store=f"{bucket_url}/store", out=f"{bucket_url}/rows.csv", client=client)
    for kind in ("results", "segments"):
        assert read_store_rows(f"{bucket_url}/store", kind) == read_store_rows(tmp_path / "store", kind)
    assert len(pd.read_csv(f"{bucket_url}/rows.segments.csv")) == len(earsift.segments(tmp_path / "store"))
    assert earsift.results(tmp_path / "store").compute().id.is_unique


def test_gender_model_adds_content_gate(crawl):
    rows = earsift.classify(crawl, models="gender", workers=1).rows.to_pylist()
    assert {row["content"] for row in rows} > {"speech"}
    assert [row["gender"] is not None for row in rows] == [row["content"] == "speech" for row in rows]


def test_custom_model_gate(crawl, gmm_model):
    genre_model = replace(gmm_model, task="genre", only=Gate("content", "music"))
    rows = earsift.classify(crawl, models=[genre_model], workers=1).rows.to_pylist()
    assert [row["genre"] is not None for row in rows] == [row["content"] == "music" for row in rows]
    with pytest.raises(earsift.UsageError, match="birds"):
        earsift.classify(crawl, models=[replace(genre_model, only=Gate("content", "birds"))], workers=1)


def test_model_predict_matches_classify(clips):
    model = earsift.load_model("content")
    path = clips["speech"][0]
    (row,) = earsift.classify(path, workers=1).rows.to_pylist()
    assert model.predict(path).probabilities == {label: row[f"content_p_{label}"] for label in model.labels}
    array_prediction = model.predict(load_clip(path), rate=SAMPLE_RATE)
    assert array_prediction.confidence == pytest.approx(row["content_confidence"], abs=0.01)


def test_long_recording_gets_dominant_label(clips, gmm_model, tmp_path):
    path = tmp_path / "mixed.wav"
    store = tmp_path / "store"
    write_concatenated_wav(path, [(clips["music"][6], 200), (clips["speech"][0], 460)])
    earsift.classify(path, segments=True, store=store, workers=1)
    (row,) = read_store_rows(store)
    segments = read_store_rows(store, "segments")
    assert row["content"] == "speech"
    assert row["content_seconds_music"] == pytest.approx(200, abs=30)
    assert (segments[0]["start_s"], segments[-1]["end_s"]) == (0, 660)

    # Relabeling from cached frame blocks gives the same result.
    for model in (gmm_model, "content"):
        assert earsift.classify(path, models=model, store=store, workers=1).summary["decoded"] == 0
    assert read_store_rows(store) == [row]
    assert read_store_rows(store, "segments") == segments


def test_listen_samples_adaptively_until_full_run(clips, tmp_path):
    input_directory = tmp_path / "long"
    store = tmp_path / "store"
    input_directory.mkdir()
    write_concatenated_wav(input_directory / "speech.wav", [(clips["speech"][0], 150)])
    write_concatenated_wav(input_directory / "mixed.wav", [(clips["speech"][0], 75), (clips["music"][6], 75)])
    shutil.copy(clips["music"][6], input_directory / "short")

    earsift.classify(input_directory, listen=30, store=store, workers=1)
    rows = read_rows_by_name(store)
    assert rows["speech.wav"]["heard_s"] == pytest.approx(30, abs=1)
    assert rows["mixed.wav"]["heard_s"] > 59
    assert rows["short"]["heard_s"] == rows["short"]["duration_s"]
    assert earsift.classify(input_directory, listen=30, store=store, workers=1).summary["decoded"] == 0

    assert earsift.classify(input_directory, store=store, workers=1).summary["decoded"] == 2
    earsift.classify(input_directory, store=tmp_path / "fresh", workers=1)
    assert read_store_rows(store) == read_store_rows(tmp_path / "fresh")


def test_out_overwrites_only_earlier_results(crawl, data_directory, tmp_path):
    archive_path = Path(shutil.copy(next((data_directory / "dumps").glob("*.parquet")), crawl))
    list_path = tmp_path / "list.csv"
    list_path.write_text(f"{archive_path}\n")
    original_contents = {path: path.read_bytes() for path in (archive_path, list_path)}
    for arguments in (
        {"inputs": archive_path, "out": archive_path},
        {"inputs": crawl, "out": archive_path},
        {"from_list": list_path, "out": list_path},
        {"inputs": crawl, "store": tmp_path / "store", "out": tmp_path / "store/results/all.parquet"},
    ):
        with pytest.raises(earsift.UsageError, match="--out"):
            earsift.classify(**arguments)
    assert {path: path.read_bytes() for path in original_contents} == original_contents

    first_result = earsift.classify(crawl, out=crawl / "results.parquet", workers=1)
    second_result = earsift.classify(crawl, out=crawl / "results.parquet", workers=1)
    assert first_result.summary["status"] == second_result.summary["status"]
