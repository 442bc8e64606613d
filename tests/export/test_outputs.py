"""The guard on output paths, exports inside an input, and the tables that `classify --out` writes."""

import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import earsift
from earsift import storage
from earsift.errors import UsageError
from earsift.storage.overwrite import is_model, is_table

AUDIO_FORMATS = {"webdataset": "shards", "audiofolder": "clips", "nemo": "manifest.json"}


@pytest.fixture
def workspace(clips, tmp_path, monkeypatch):
    """Change to a directory with a Parquet archive in `crawl` that `store` has classified."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("crawl")
    paths = [clips["speech"][0], clips["music"][0]]
    audio = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    pq.write_table(pa.table({"audio": audio}), "crawl/train.parquet")
    earsift.classify("crawl", store="store", workers=1)
    return tmp_path


@pytest.fixture(params=["classify", "export", "similar"])
def write_output(request, workspace, clips):
    """Return a function that runs a command with the given `out`."""
    return {
        "classify": lambda out: earsift.classify("crawl", store="store", out=out, workers=1),
        "export": lambda out: earsift.export("store", out=out, workers=1),
        "similar": lambda out: earsift.similar("store", clips["speech"][0], out=out, workers=1),
    }[request.param]


def test_foreign_files_are_not_overwritten(write_output):
    os.symlink("crawl/train.parquet", "symbolic.parquet")
    os.link("crawl/train.parquet", "hard.parquet")
    os.symlink("store/results", "results")
    Path("labels.csv").write_text("id,uri,member,start_s,end_s,label\n1,a.mp3,,0,1,speech\n")
    Path("notes.jsonl").write_text('{"id": 1}\n')
    shard = f"results/{min(os.listdir('results'))}"
    archives = ["crawl/train.parquet", "store/../crawl/train.parquet", "symbolic.parquet", "hard.parquet"]
    for out in (*archives, "labels.csv", "notes.jsonl", shard):
        expected = Path(out).read_bytes()
        with pytest.raises(UsageError, match="--out"):
            write_output(out)
        assert Path(out).read_bytes() == expected


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_empty_file_and_earlier_output_are_replaced(write_output, suffix):
    out = Path(f"crawl/rows.{suffix}")
    out.touch()
    write_output(out)
    inode = out.stat().st_ino
    write_output(out)
    assert out.stat().st_ino != inode


def test_foreign_s3_object_is_not_overwritten(workspace, bucket_url):
    storage.write_bytes(f"{bucket_url}/labels.csv", b"path,label\n")
    with pytest.raises(UsageError, match=r"labels\.csv"):
        earsift.export("store", out=f"{bucket_url}/labels.csv")
    assert [earsift.export("store", out=f"{bucket_url}/rows.csv")["rows"] for _ in range(2)] == [2, 2]


def test_earlier_output_is_protected_when_it_is_an_input(workspace, clips):
    earsift.similar("store", clips["speech"][0], out="cuts.csv", workers=1)
    os.link("cuts.csv", "link.csv")
    with pytest.raises(UsageError, match=r"input .*cuts\.csv"):
        earsift.export("store", cuts="cuts.csv", out="link.csv")

    earsift.classify(clips["speech"][0], out="list.csv", workers=1)
    earsift.classify(from_list="list.csv", store="store", workers=1)
    with pytest.raises(UsageError, match=r"input .*list\.csv"):
        earsift.export("store", out="list.csv")


def test_foreign_interval_table_is_not_overwritten(workspace):
    Path("rows.segments.csv").write_text("path,start,end\n")
    earsift.classify("crawl", out="rows.csv", workers=1)
    with pytest.raises(UsageError, match=r"rows\.segments\.csv"):
        earsift.classify("crawl", out="rows.csv", segments=True, workers=1)


def test_report_replaces_only_a_report(workspace):
    Path("index.html").write_text("<title>A crawled page</title>")
    with pytest.raises(UsageError, match=r"index\.html"):
        earsift.report("store", out="index.html")
    for _ in range(2):
        earsift.report("store", out="report.html")


def test_job_is_refused_before_its_first_step(workspace):
    Path("labels.csv").write_text("path,label\n")
    Path("job.toml").write_text('store = "new"\n[classify]\ninputs = "crawl"\n[export]\nout = "labels.csv"\n')
    with pytest.raises(UsageError, match=r"labels\.csv"):
        earsift.run("job.toml", workers=1)
    assert not os.path.exists("new")


def test_outputs_of_0_2_0_are_recognized(data_directory):
    release = data_directory / "release-0.2.0"
    assert is_table(str(release / "gmm.jsonl"))
    assert is_table(str(release / "gmm.segments.jsonl"))
    assert is_model(str(release / "gmm.model"))
    assert not is_model(str(data_directory / "dumps" / "upload.zip"))


@pytest.mark.parametrize("location", ["disk", "s3"])
def test_export_inside_input_is_classified_only_by_name(workspace, clips, request, location):
    crawl = f"{request.getfixturevalue('bucket_url') if location == 's3' else workspace}/inputs"
    storage.write_bytes(f"{crawl}/train.parquet", Path("crawl/train.parquet").read_bytes())
    for format, name in AUDIO_FORMATS.items():
        earsift.export("store", out=f"{crawl}/{name}", format=format, workers=1)
    audio = clips["speech"][0].read_bytes()
    user_file = f"{crawl}/clips/earsift-{'0' * 24}.flac"
    storage.write_bytes(user_file, audio)
    storage.write_bytes(f"{crawl}/.earsift-{'0' * 12}/{'0' * 32}/earsift-{'0' * 24}.flac.part", audio)

    def classify_uris(source):
        return earsift.classify(source, workers=1).rows["uri"].to_pylist()

    expected_uris = {f"{crawl}/train.parquet", user_file}
    assert set(classify_uris(crawl)) == set(classify_uris(f"{crawl}/*")) == expected_uris
    for source in ("shards", "shards/*.tar", "*/earsift-*.tar", "manifest.json.audio"):
        assert len(classify_uris(f"{crawl}/{source}")) == 2
    for path in ("shards/.earsift-shards", "clips/.earsift-clips", "manifest.json.audio/.earsift-clips"):
        storage.remove(f"{crawl}/{path}.inventory")  # which leaves the export as 0.3.0 wrote it
    assert set(classify_uris(crawl)) == expected_uris


def test_ingested_export_keeps_its_rows(workspace):
    earsift.export("store", out="crawl/shards", format="webdataset", workers=1)
    earsift.classify("crawl/shards", store="store", workers=1)
    earsift.classify("crawl", store="store", allow_removals=True, workers=1)
    assert earsift.export("store", out="rows.csv")["rows"] == 4


def test_export_into_input_directory_is_refused(workspace):
    earsift.classify("crawl", out="rows.parquet", workers=1)
    for source in ("store", "rows.parquet"):
        with pytest.raises(UsageError, match="--out"):
            earsift.export(source, out="crawl", format="webdataset", workers=1)
    assert os.listdir("crawl") == ["train.parquet"]


@pytest.mark.parametrize("kind", ["segments", "utterances"])
@pytest.mark.parametrize("has_digest", [True, False])
def test_stale_interval_table_is_not_joined(clips, tmp_path, kind, has_digest):
    results = tmp_path / "rows.parquet"
    intervals = tmp_path / f"rows.{kind}.parquet"

    def classify_clip(clip):
        shutil.copy(clip, tmp_path / "recording")
        earsift.classify(tmp_path / "recording", out=results, utterances=True, workers=1)
        if not has_digest:
            for path in (results, intervals):
                pq.write_table(pq.read_table(path).replace_schema_metadata(), path)

    classify_clip(clips["speech"][0])
    assert earsift.export(results, out=tmp_path / "out.csv", **{kind: True})["rows"] > 0
    stale_content = intervals.read_bytes()
    classify_clip(clips["speech"][1])
    intervals.write_bytes(stale_content)
    if not has_digest:
        os.utime(intervals, (0, results.stat().st_mtime - 1))
    with pytest.raises(UsageError, match=f"--{kind}"):
        earsift.export(results, out=tmp_path / "out.csv", **{kind: True})


@pytest.mark.parametrize("name", ["labels.csv", "notes.model"])
def test_train_does_not_overwrite_user_files(name, data_directory, tmp_path):
    labels = tmp_path / "labels.csv"
    labels.write_text(f"path,label\n{data_directory}/clips/speech/june-1.mp3,speech\n")
    (tmp_path / "notes.model").write_text("a SentencePiece model")
    content = (tmp_path / name).read_bytes()
    with pytest.raises(UsageError, match=name):
        earsift.train(labels, out=tmp_path / name, workers=1)
    assert (tmp_path / name).read_bytes() == content


def test_dedup_keeps_user_files_in_store(small_store):
    _, store = small_store
    earsift.dedup(store, workers=1)
    directories = [store / "copies", *filter(Path.is_dir, (store / "fingerprints").iterdir())]
    for directory in directories:
        directory.mkdir(exist_ok=True)
        (directory / "review.parquet").write_text("notes")
    (store / "fingerprints/dedup.json").unlink()
    earsift.dedup(store, workers=1)
    assert [(directory / "review.parquet").read_text() for directory in directories] == ["notes"] * 3
