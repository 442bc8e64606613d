"""Incremental updates of a store over several runs."""

import os
import random
import re
import shutil
from collections import Counter

import pyarrow.parquet as pq
import pytest

import earsift
from earsift import storage
from earsift.commands.classify.plan import READER_VERSION
from earsift.commands.classify.scan import assign_shards, scan
from earsift.sources.archives import members
from earsift.store.layout import Store
from tests.audio.synthetic import encode_wav, make_noise
from tests.sources.archive_builders import build_tar
from tests.support import read_rows_by_name, read_store_rows, write_tar


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run_classify(crawl, store):
    """Return a function that classifies `inputs` into `store` and returns the summary."""

    def run(inputs=crawl, **options):
        return earsift.classify(inputs, store=store, workers=1, **options).summary

    return run


@pytest.fixture
def archive_path(crawl, clips):
    """Create an archive of five clips in `crawl`."""
    path = crawl / "a.tar"
    write_tar(path, {f"{index}.ogg": clip.read_bytes() for index, clip in enumerate(clips["other"][:5])})
    return path


def get_work_counts(summary):
    return summary["decoded"], summary["classified"], summary["removed"]


def read_modification_times(store):
    return {path: path.stat().st_mtime_ns for path in store.rglob("*.parquet")}


def test_rerun_processes_only_changes(run_classify, crawl, clips, store):
    (crawl / "notes.txt").write_text("not audio")
    assert get_work_counts(run_classify()) == (12, 12, 0)

    modification_times = read_modification_times(store)
    summary = run_classify()
    assert get_work_counts(summary) == (0, 0, 0)
    assert (summary["items"], summary["skipped"]) == (12, 1)
    assert read_modification_times(store) == modification_times

    shutil.copy(clips["music"][5], crawl / "new")
    shutil.copy(clips["music"][6], next(crawl.glob("speech0.*")))
    next(crawl.glob("other0.*")).unlink()
    assert get_work_counts(run_classify()) == (2, 2, 1)


@pytest.mark.parametrize(
    ("keep", "expected_decoded_counts"),
    [("frames", [0, 0, 0]), ("vectors", [0, 12, 0]), ("none", [12, 12, 12])],
)
def test_new_model_uses_cached_features(
    run_classify, store, relabeled_model, gmm_model, keep, expected_decoded_counts
):
    run_classify(keep=keep)
    original_rows = read_store_rows(store)
    decoded_counts = [
        run_classify(models=model)["decoded"] for model in (relabeled_model, gmm_model, "content")
    ]
    assert decoded_counts == expected_decoded_counts
    assert read_store_rows(store) == original_rows


def test_status_reports_label_drift(run_classify, store, relabeled_model):
    run_classify()
    old_labels = [row["content"] for row in read_store_rows(store)]
    run_classify(models=relabeled_model)
    new_labels = [row["content"] for row in read_store_rows(store)]
    last_run = earsift.status(store)["runs"][0]
    drift = {(change["from"], change["to"]): change["count"] for change in last_run["drift"]}
    assert drift == Counter(zip(old_labels, new_labels, strict=True))
    assert (last_run["state"], last_run["counts"]["classified"]) == ("finished", 12)


def test_fewer_models_or_inputs_remove_nothing(run_classify, crawl, store, clips):
    run_classify([crawl, clips["speech"][9]], models=["content", "gender"], segments=True)
    original_rows = read_store_rows(store)
    original_segments = read_store_rows(store, "segments")
    summary = run_classify(crawl / "music*", models="content")
    assert get_work_counts(summary) == (0, 0, 0)
    assert summary["items"] == 4
    assert read_store_rows(store) == original_rows
    assert read_store_rows(store, "segments") == original_segments


def test_new_task_updates_all_shards(run_classify, crawl, store, data_directory):
    run_classify([crawl, data_directory / "dumps" / "upload.zip"])
    run_classify(crawl, models="gender")
    assert all("gender" in pq.read_schema(path).names for path in store.glob("results/*.parquet"))


def test_missing_input_removes_nothing(run_classify, crawl, store):
    run_classify()
    original_rows = read_store_rows(store)
    shutil.rmtree(crawl)
    with pytest.raises(earsift.UsageError, match=re.escape(str(crawl))):
        run_classify()
    assert read_store_rows(store) == original_rows


@pytest.mark.parametrize("deleted_count", [6, 12])
def test_mass_deletion_requires_allow_removals(run_classify, crawl, store, deleted_count):
    run_classify()
    original_rows = read_store_rows(store)
    for path in sorted(crawl.iterdir())[:deleted_count]:
        path.unlink()
    with pytest.raises(earsift.EarsiftError, match=f"{deleted_count} of 12"):
        run_classify()
    assert read_store_rows(store) == original_rows
    assert run_classify(allow_removals=True)["removed"] == deleted_count


def test_removal_guard_counts_archive_members(run_classify, archive_path):
    run_classify()
    archive_path.unlink()
    with pytest.raises(earsift.EarsiftError, match="5 of 17"):
        run_classify()


@pytest.mark.parametrize(("is_file_input", "kept_fraction"), [(False, 0), (False, 0.3), (True, 0)])
def test_truncated_archive_removes_nothing(
    run_classify, crawl, archive_path, store, is_file_input, kept_fraction
):
    input_path = archive_path if is_file_input else crawl
    run_classify(input_path)
    original_rows = read_store_rows(store)
    os.truncate(archive_path, int(kept_fraction * archive_path.stat().st_size))
    with pytest.raises(earsift.EarsiftError, match=r"a\.tar.*--allow-removals"):
        run_classify(input_path)
    assert read_store_rows(store) == original_rows


def test_nonempty_directory_rejected_as_store(crawl):
    original_paths = set(crawl.iterdir())
    with pytest.raises(earsift.UsageError, match=re.escape(str(crawl))):
        earsift.classify(crawl, store=crawl)
    assert set(crawl.iterdir()) == original_paths


def test_changed_archive_replaces_its_rows(run_classify, crawl, clips, store):
    speech = clips["speech"][0].read_bytes()
    music = clips["music"][6].read_bytes()
    write_tar(crawl / "a.tar", {"changed": speech, "removed": speech})
    run_classify()
    write_tar(crawl / "a.tar", {"changed": music, "added": music})
    summary = run_classify()
    assert get_work_counts(summary) == (2, 2, 1)
    assert summary["drift"] == [{"task": "content", "from": "speech", "to": "music", "count": 1}]
    assert sorted(row["member"] for row in read_store_rows(store) if row["member"]) == ["added", "changed"]


@pytest.mark.parametrize("name", ["a.ogg", "a.tar"])
def test_unreadable_file_is_retried_and_keeps_row(tmp_path, store, clips, name):
    path = tmp_path / name
    list_path = tmp_path / "list.txt"
    list_path.write_text(f"{path}\n")
    options = {"from_list": list_path, "store": store, "workers": 1}
    assert earsift.classify(**options).summary["status"] == {"unreadable": 1}

    content = clips["speech"][0].read_bytes()
    if name == "a.tar":
        write_tar(path, {"a": content})
    else:
        path.write_bytes(content)
    assert earsift.classify(**options).complete
    original_rows = read_store_rows(store)
    assert [row["status"] for row in original_rows] == ["ok"]

    path.unlink()
    result = earsift.classify(**options)
    assert not result.complete
    if name != "a.tar":
        assert [row["uri"] for row in result.summary["failures"]] == [str(path)]
    assert read_store_rows(store) == original_rows


def test_list_keeps_files_of_other_inputs(run_classify, crawl, store, clips, tmp_path):
    list_path = tmp_path / "list.txt"
    crawl_file = next(crawl.iterdir())
    list_path.write_text(f"{crawl_file}\n{clips['music'][8]}\n{clips['music'][9]}\n")
    assert run_classify(from_list=list_path)["items"] == 14
    list_path.write_text(f"{clips['music'][9]}\n")
    summary = run_classify((), from_list=list_path, allow_removals=True)
    assert (summary["items"], summary["removed"]) == (1, 1)
    assert crawl_file.name in read_rows_by_name(store)


def test_small_runs_share_one_shard(run_classify, crawl, clips, store):
    for index in range(6):
        shutil.copy(clips["other"][index], crawl / f"added{index}")
        run_classify()
    assert len(Store.open(store).list_shards()) == 1


def test_deleted_frames_and_corrupt_results_are_rebuilt(run_classify, store, gmm_model):
    run_classify()
    original_rows = read_store_rows(store)
    shutil.rmtree(store / "frames")
    assert run_classify(models=gmm_model)["decoded"] == 12
    next(store.glob("results/*.parquet")).write_bytes(b"corrupt")
    run_classify(models="content")
    assert read_store_rows(store) == original_rows


def test_reread_updates_earlier_reader_version_once(run_classify, store, tmp_path, monkeypatch):
    wav_bytes = encode_wav(make_noise(0.1))
    input_directory = tmp_path / "inputs"
    input_directory.mkdir()
    (input_directory / "a.wav").write_bytes(wav_bytes)
    (input_directory / "b.tar").write_bytes(build_tar([("in.tar", build_tar([("b.wav", wav_bytes)]))]))

    # Simulate an earlier reader version that did not open nested archives.
    with monkeypatch.context() as patch:
        patch.setattr(members, "MAX_NESTING_DEPTH", 0)
        assert run_classify(input_directory)["decoded"] == 1
    for path in store.glob("results/*.parquet"):
        table = pq.read_table(path)
        path.write_bytes(
            storage.serialize_table(table, storage.get_table_metadata(table) | {"reader": READER_VERSION - 1})
        )

    assert run_classify(input_directory, segments=True)["decoded"] == 0
    assert run_classify(input_directory, reread=True)["decoded"] == 2
    assert run_classify(input_directory, reread=True)["decoded"] == 0
    assert set(read_rows_by_name(store)) == {"a.wav", "in.tar!/b.wav"}


def mutate_random_file(directory, file_contents, rng):
    """Add, overwrite or delete one file below `directory`, with data drawn from `file_contents`."""
    existing_paths = sorted(path for path in directory.rglob("*") if path.is_file())
    new_path = directory / rng.choice("abc") / f"{rng.randrange(99)}{rng.choice(['.mp3', '', '.tar'])}"
    path = rng.choice([new_path, rng.choice(existing_paths)])
    path.parent.mkdir(exist_ok=True)
    if path.exists() and rng.random() < 0.4:
        path.unlink()
    elif path.suffix == ".tar":
        write_tar(path, {f"{rng.randrange(4)}.ogg": rng.choice(file_contents) for _ in range(3)})
    else:
        path.write_bytes(rng.choice(file_contents))


@pytest.mark.parametrize(
    ("seed", "keep", "segments"),
    [(0, "frames", False), (1, "frames", True), (2, "vectors", False), (3, "none", True)],
)
def test_incremental_run_equals_fresh_run(
    run_classify, crawl, store, clips, relabeled_model, gmm_model, tmp_path, monkeypatch, seed, keep, segments
):
    # With these limits, a dozen files need several listings, buckets and shards.
    monkeypatch.setattr(scan, "LISTING_ENTRIES", 7)
    monkeypatch.setattr(scan, "BUCKET_ENTRIES", 5)
    monkeypatch.setattr(assign_shards, "SHARD_FILES", 4)
    rng = random.Random(seed)
    file_contents = [
        min(paths[offset::3], key=os.path.getsize).read_bytes()
        for paths in clips.values()
        for offset in range(3)
    ]
    truncated_clip = file_contents[0][: len(file_contents[0]) // 2]
    file_contents += [b"<html>moved</html>", b"", truncated_clip]
    options = {"models": ["content", "gender"], "segments": segments}

    for run_index in range(8):
        for _ in range(rng.randrange(5)):
            mutate_random_file(crawl, file_contents, rng)
        if rng.random() < 0.5:
            options["models"][0] = rng.choice(["content", relabeled_model, gmm_model])
        summary = run_classify(**options, keep=keep, allow_removals=True)
        if rng.random() < 0.3:
            earsift.prune(store, workers=1)

        fresh_store = tmp_path / f"fresh{run_index}"
        expected_summary = earsift.classify(
            crawl, **options, store=fresh_store, keep="none", workers=1
        ).summary
        assert read_store_rows(store) == read_store_rows(fresh_store)
        if segments:
            assert read_store_rows(store, "segments") == read_store_rows(fresh_store, "segments")
        for key in ("items", "skipped", "status", "labels"):
            assert summary[key] == expected_summary[key]
