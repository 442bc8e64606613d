"""An export reads each source once, and a repeated export rebuilds only the files that changed."""

import gzip
import os
import shutil

import fsspec
import numpy as np
import pytest

import earsift
from earsift.audio.decode.supervisor import Decoder
from earsift.commands.export import batches
from earsift.sources.archives import solid, splits
from earsift.storage import read
from tests.export.exports import export_shards, read_shard_samples
from tests.sources.archive_builders import build_tar
from tests.support import write_tar


@pytest.fixture
def record_calls(monkeypatch):
    """Return a function that patches `function` on its owners and returns the recorded call arguments."""

    def patch_function(function, *owners):
        calls = []

        def record_and_call(*arguments, **options):
            calls.append(arguments)
            return function(*arguments, **options)

        for owner in owners:
            monkeypatch.setattr(owner, function.__name__, record_and_call)
        return calls

    return patch_function


@pytest.fixture
def one_row_per_shard(monkeypatch):
    monkeypatch.setattr(batches, "MAX_SHARD_ROWS", 1)


def make_members(paths):
    """Return the contents of `paths` by member name, which is the index and the suffix."""
    return {f"{index}{path.suffix}": path.read_bytes() for index, path in enumerate(paths)}


@pytest.mark.usefixtures("one_row_per_shard")
def test_sources_are_read_and_decoded_once(multirate, tmp_path, record_calls):
    decode_calls = record_calls(Decoder.encode_clips, Decoder)
    open_calls = record_calls(read.open_file, read)
    summary = export_shards(multirate.directory / "store", tmp_path, segments=True)
    assert summary["rows"] > summary["audio_files"] == len(decode_calls) == 4
    assert sum(url.endswith("dump.tar") for url, *_ in open_calls) == 1


@pytest.mark.usefixtures("one_row_per_shard")
def test_compressed_tar_is_read_in_one_pass(clips, tmp_path, record_calls, monkeypatch):
    members = make_members(clips["speech"][:6])
    (tmp_path / "dump.tgz").write_bytes(gzip.compress(build_tar(members.items())))
    monkeypatch.setattr(solid, "MEMBERS_PER_SPLIT", 2)
    earsift.classify(tmp_path / "dump.tgz", store=tmp_path / "store", workers=1)
    assert len(os.listdir(tmp_path / "store" / "results")) > 2
    open_calls = record_calls(solid.open_entries, solid, splits)
    assert export_shards(tmp_path / "store", tmp_path / "shards")["audio_files"] == 6
    assert len(open_calls) == 1


def test_stored_split_offset_is_used_until_archive_changes(clips, tmp_path, record_calls, monkeypatch):
    members = make_members(clips["speech"][:4])
    write_tar(tmp_path / "dump.tar", members)
    monkeypatch.setattr(splits, "MEMBERS_PER_SPLIT", 2)
    earsift.classify(tmp_path / "dump.tar", store=tmp_path / "store", workers=1)
    open_calls = record_calls(splits.open_entries, splits)
    export_shards(tmp_path / "store", tmp_path / "first", where="member LIKE '3%'")
    [(_file, _size, _key, start_offset)] = open_calls
    assert start_offset > 0

    write_tar(tmp_path / "dump.tar", dict(reversed(members.items())))
    export_shards(tmp_path / "store", tmp_path / "second", where="member LIKE '3%'")
    assert read_shard_samples(tmp_path / "second") == read_shard_samples(tmp_path / "first")


@pytest.mark.usefixtures("one_row_per_shard")
def test_stale_shards_are_removed_and_user_files_kept(small_store, tmp_path):
    _, store = small_store
    out = tmp_path / "shards"
    export_shards(store, out)
    user_files = {"shard-000002.tar", "earsift-000002.tar.bak", "earsift-notes.txt", "earsift-000002.tar"}
    for name in user_files:
        (out / name).touch()
    export_shards(store, out, where="uri LIKE '%/b.%'")
    assert {path.name for path in out.iterdir()} > user_files
    (out / "earsift-000002.tar").unlink()  # `read_shard_samples` would open this empty file as a shard
    [(row, _)] = read_shard_samples(out)
    assert os.path.basename(row["uri"]).startswith("b.")


@pytest.mark.usefixtures("one_row_per_shard")
@pytest.mark.parametrize(
    ("format_name", "backend"),
    [("webdataset", "disk"), ("webdataset", "s3"), ("audiofolder", "s3"), ("nemo", "disk")],
)
def test_unchanged_files_are_reused(
    small_store, clips, tmp_path, format_name, backend, request, record_calls
):
    crawl, store = small_store
    root_url = request.getfixturevalue("bucket_url") if backend == "s3" else str(tmp_path)
    filesystem, root_path = fsspec.url_to_fs(root_url, use_listings_cache=False)

    def run_export(directory_name, sample_rate=8_000):
        out = f"{root_url}/{directory_name}"
        if format_name == "nemo":
            out += "/manifest.json"
        return earsift.export(store, out=out, format=format_name, rate=sample_rate, workers=1)

    def read_files(directory_name):
        """Return the export's files by name, without `directory_name` in the paths that they contain."""
        contents = filesystem.cat(filesystem.find(f"{root_path}/{directory_name}"))
        return {
            os.path.basename(path): content.replace(f"/{directory_name}/".encode(), b"")
            for path, content in contents.items()
        }

    run_export("incremental")
    min(crawl.iterdir()).unlink()
    shutil.copy(clips["speech"][0], crawl / "new.mp3")
    earsift.classify(crawl, store=store, allow_removals=True, workers=1)
    decode_calls = record_calls(Decoder.encode_clips, Decoder)
    summary = run_export("incremental")
    assert (summary["rows"], summary["reused"]) == (3, 2)
    assert [name for _decoder, _content, name, *_ in decode_calls] == ["new.mp3"]

    run_export("fresh")
    assert read_files("incremental") == read_files("fresh")
    assert run_export("incremental", sample_rate=16_000)["reused"] == 0


def test_added_or_removed_recording_changes_few_shards():
    rng = np.random.default_rng(0)

    def make_recording():
        row = {"id": rng.bytes(12).hex(), "member": None, "duration_s": rng.exponential(300)}
        return batches.Recording([row], keys=[], kind="results", url="", archive_split=None)

    def plan_shards(recordings):
        shards = (shard for task in batches.plan_tasks(recordings) for shard in task)
        return {tuple(recording.first_row["id"] for recording in shard) for shard in shards}

    recordings = [make_recording() for _ in range(1_000)]
    original_shards = plan_shards(recordings)
    assert sum(map(len, original_shards)) == 1_000
    assert 60 < len(original_shards) < 120

    changed_shard_counts = []
    for index in rng.integers(1_000, size=40):
        new_recording = make_recording()
        modified_recordings = recordings.copy()
        if index % 2:
            modified_recordings.insert(index, new_recording)
        else:
            del modified_recordings[index]
        changed_shard_counts.append(len(plan_shards(modified_recordings) - original_shards))
    assert np.mean(changed_shard_counts) < 2
