"""Exports without audio: tables of selected rows, and Audacity label tracks."""

import csv
import shutil

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import earsift
from earsift.errors import EarsiftError, UsageError
from earsift.sources.labels import read_labels
from tests.export.exports import export_rows, read_jsonl
from tests.stores import UNSAFE_NAMES


def test_all_rows_are_exported_by_default(store, results, tmp_path):
    earsift.export(store, out=tmp_path / "rows.jsonl")
    assert read_jsonl(tmp_path / "rows.jsonl") == results


def test_where_matches_python_filter(store, results, tmp_path):
    expected = [row for row in results if row["content"] == "speech" and row["duration_s"] > 2]
    assert 0 < len(expected) < len(results)
    assert export_rows(store, tmp_path, where="content = 'speech' AND duration_s > 2 -- clean") == expected


def test_where_uses_segment_and_recording_columns(store, segments, tmp_path):
    where = "label != 'silence' AND length_s > 3 AND codec LIKE 'pcm%' AND member LIKE 'shows/%'"
    rows = export_rows(store, tmp_path, segments=True, where=where)
    expected = [
        segment
        for segment in segments
        if segment["member"] == "shows/programme.wav"
        and segment["label"] != "silence"
        and segment["end_s"] - segment["start_s"] > 3
    ]
    assert [{name: row[name] for name in expected[0]} for row in rows] == expected
    assert {row["duration_s"] for row in rows} == {12}


@pytest.mark.parametrize(
    ("where", "pattern"),
    [
        ("duraton_s > 1", "'duraton_s'.*'duration_s'"),
        ("content = speech", "'speech'.*quotes"),
        ("content = ", "--where.*syntax"),
        ("duration_s", "--where.*Boolean"),
        ("count(*) > 1", "--where.*aggregate"),
        ("row_number() OVER () < 5", "--where.*window"),
        ("uri::INT > 1", "--where.*convert"),
        ("", "--where"),
        ("true) OR (true", "--where.*syntax"),
        ("true; COPY (SELECT 1) TO '{directory}/injected.csv'", "--where"),
        ("uri IN (SELECT content FROM read_text('{directory}/*'))", "--where.*subquery"),
    ],
)
def test_invalid_where_raises_and_writes_nothing(store, tmp_path, where, pattern):
    with pytest.raises(UsageError, match=pattern) as error_info:
        export_rows(store, tmp_path, where=where.format(directory=tmp_path))
    assert "\n" not in str(error_info.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("out", "format_name", "pattern"),
    [
        ("rows.xlsx", None, r"rows\.xlsx.*--format"),
        ("rows.csv", "parquet", r"rows\.csv.*\.parquet"),
        ("cuts.jsonl", "lhoste", "'lhotse'"),
        ("all.tar", "webdataset", "--format webdataset"),
        ("{store}/results/more.parquet", None, r"more\.parquet"),
    ],
)
def test_invalid_destination_raises(store, tmp_path, out, format_name, pattern):
    with pytest.raises(UsageError, match=pattern):
        earsift.export(store, out=tmp_path / out.format(store=store), format=format_name)


def test_store_without_segments_raises(small_store, tmp_path):
    _, store = small_store
    with pytest.raises(UsageError, match="--segments"):
        export_rows(store, tmp_path, segments=True)


def test_unique_applies_after_where(store, results, tmp_path):
    assert len(export_rows(store, tmp_path, unique=True)) == len(results) - 1
    [duplicate] = [row for row in results if "/copy." in row["uri"]]
    [original] = [row for row in results if row["digest"] == duplicate["digest"] and row != duplicate]
    for row in (duplicate, original):
        assert export_rows(store, tmp_path, unique=True, where=f"id = '{row['id']}'") == [row]


def test_unique_warns_about_sampled_recordings(tmp_path, caplog):
    crawl = tmp_path / "crawl"
    crawl.mkdir()
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, 90 * 8000)
    for name in ("a.wav", "b.wav"):
        soundfile.write(crawl / name, noise, 8000)
    earsift.classify(crawl, store=tmp_path / "store", listen=10, workers=1)
    assert len(export_rows(tmp_path / "store", tmp_path, unique=True)) == 2
    [warning] = [message for message in caplog.messages if "--unique" in message]
    assert "--listen" in warning
    assert "2" in warning.split()


def test_missing_task_columns_become_nulls(store, results, tmp_path):
    store_copy = shutil.copytree(store, tmp_path / "store")
    shard_path = min((store_copy / "results").iterdir())
    table = pq.read_table(shard_path)
    task_columns = [name for name in table.column_names if name.startswith("content")]
    outdated_table = table.drop_columns(task_columns).append_column("removed_task", table["content"])
    pq.write_table(outdated_table, shard_path)
    rows = export_rows(store_copy, tmp_path)
    other_shard_labels = [row["content"] for row in results[len(table) :]]
    assert [row["content"] for row in rows] == [None] * len(table) + other_shard_labels
    assert list(rows[0]) == list(results[0])


def test_corrupt_shard_raises(store, tmp_path):
    store_copy = shutil.copytree(store, tmp_path / "store")
    shard_path = min((store_copy / "results").iterdir())
    shard_path.write_bytes(shard_path.read_bytes()[:100])
    with pytest.raises(EarsiftError, match=shard_path.name):
        export_rows(store_copy, tmp_path)


def test_s3_store_exports_to_s3(store, results, bucket_url):
    filesystem = fsspec.filesystem("s3")
    filesystem.put(str(store), f"{bucket_url}/store", recursive=True)
    assert earsift.export(f"{bucket_url}/store", out=f"{bucket_url}/rows.parquet")["rows"] == len(results)
    content = filesystem.cat_file(f"{bucket_url}/rows.parquet")
    assert pq.read_table(pa.BufferReader(content)).to_pylist() == results


def test_csv_escapes_formulas_and_is_valid_label_table(store, results, tmp_path):
    out = tmp_path / "rows.csv"
    earsift.export(store, out=out)
    with out.open(newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert "'=1+1.mp3" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
    assert set(UNSAFE_NAMES) <= set(read_labels(out).rows["member"].to_pylist())

    model = earsift.train(out, method="gmm", settings={"components": 2}, workers=1)
    assert (model.task, model.card["left_out"]) == ("content", [])
    assert model.card["data"]["recordings"] == sum(row["content"] is not None for row in results)


def test_audacity_tracks_match_segments(store, segments, tmp_path):
    earsift.export(store, out=tmp_path, format="audacity")
    earsift.export(store, out=tmp_path, format="audacity", where="member = 'shows/programme.wav'")
    with (tmp_path / "earsift-index.csv").open() as file:
        [entry] = csv.DictReader(file)
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"earsift-index.csv", entry["labels"]}
    track_rows = [line.split("\t") for line in (tmp_path / entry["labels"]).read_text().splitlines()]
    expected = [
        (segment["start_s"], segment["end_s"], segment["label"])
        for segment in segments
        if segment["member"] == entry["member"]
    ]
    assert [(float(start_s), float(end_s), label) for start_s, end_s, label in track_rows] == expected
