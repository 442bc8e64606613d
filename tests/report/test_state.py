"""Tests of interrupted runs, archive errors and model changes, in the report and in `status`."""

import dataclasses
import json
import math
import random
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import earsift
from earsift.commands.classify import schedule
from earsift.commands.classify.scan import assign_shards
from earsift.store import drift
from earsift.store.layout import Store
from earsift.store.runs import start_run
from tests.report.pages import disable_excerpts, generate_page, get_section_text
from tests.stores import select_clips
from tests.support import read_store_rows, write_tar

TAR_BLOCK_BYTES = 512


@pytest.fixture(autouse=True)
def excerpts_disabled(monkeypatch):
    disable_excerpts(monkeypatch)


def reset_last_run_record(store):
    """Restore the last run's record to its initial contents, which is what a killed process leaves."""
    last_run = store.read_runs()[0]
    record = {key: last_run[key] for key in ("run", "command", "started")}
    record |= {"state": "running", "settings": {}, "timings": {}, "drift": []}
    with open(store.get_run_url(record["run"]), "w") as file:
        json.dump(record, file)


@pytest.fixture
def run_classify(data_directory, tmp_path, monkeypatch):
    """Return a function that classifies nine clips in three shards, and returns the store's URL.

    The run is interrupted after `max_shards` shards, as by SIGKILL if `killed` and otherwise by SIGINT.
    """
    monkeypatch.setattr(assign_shards, "SHARD_FILES", 3)
    crawl = tmp_path / "crawl"
    crawl.mkdir()
    for index, clip in enumerate(select_clips(data_directory, 3)):
        shutil.copy(clip, crawl / f"{index}{clip.suffix}")
    store = Store(str(tmp_path / "store"))
    original_update_shard = schedule.update_shard

    def classify_crawl(model="content", max_shards=None, killed=True):
        started_shards = []

        def update_or_interrupt(shard, plan):
            if len(started_shards) == max_shards:
                raise KeyboardInterrupt
            started_shards.append(shard)
            return original_update_shard(shard, plan)

        monkeypatch.setattr(schedule, "update_shard", update_or_interrupt)
        try:
            earsift.classify(crawl, store=store.url, models=model, workers=1)
        except KeyboardInterrupt:
            if killed:
                reset_last_run_record(store)
        return store.url

    return classify_crawl


@pytest.mark.parametrize("state", ["killed", "stopped"])
def test_interrupted_run_notice(run_classify, state, tmp_path):
    store = run_classify(max_shards=1, killed=state == "killed")
    overview = get_section_text(generate_page(store, tmp_path), "overview")
    assert overview.startswith("These totals are not final.")
    assert f"was {state}. 3 of 9 files have been read" in overview
    run_classify()
    assert get_section_text(generate_page(store, tmp_path), "overview").startswith("9 recordings")


def test_active_run_notice(run_classify, tmp_path):
    store = run_classify()
    with start_run(Store(store), "classify", {}):
        overview = get_section_text(generate_page(store, tmp_path), "overview")
    assert "not final. A run has been in progress since" in overview


def test_model_change_across_killed_run(run_classify, relabeled_model, tmp_path):
    old_name = earsift.load_model().name
    store = run_classify()
    assert earsift.status(store)["model_changes"] == []
    run_classify(relabeled_model, max_shards=1)
    page = generate_page(store, tmp_path)
    [change] = earsift.status(store)["model_changes"]
    started = earsift.status(store)["runs"][0]["started"]
    assert (change["changed"], change["finished"], change["started"]) == (3, False, started)
    assert f"multiple models: 6 from {old_name}, 3 from {relabeled_model.name}." in get_section_text(
        page, "overview"
    )
    assert "3 of 3 labels changed so far" in get_section_text(page, "drift")
    assert "changed no label" not in page

    # The first iteration resumes the change, and the second has no pending work.
    for _ in range(2):
        run_classify(relabeled_model)
        page = generate_page(store, tmp_path)
        heading = f"From {old_name} to {relabeled_model.name} started on {started[:10]} {started[11:16]} UTC"
        assert f"{heading} 9 of 9 labels changed." in get_section_text(page, "drift")
        assert "multiple models" not in get_section_text(page, "overview")
        status_line = next(drift.format_model_changes(earsift.status(store)["model_changes"]))
        for expected_text in (started, f"from {old_name} to {relabeled_model.name}", "9 of 9"):
            assert expected_text in status_line


def test_drift_matches_row_comparison_after_interruptions(run_classify, relabeled_model):
    rng = random.Random(0)
    content_model = earsift.load_model()
    first_label, second_label, *other_labels = content_model.labels
    swapped_model = dataclasses.replace(content_model, labels=(second_label, first_label, *other_labels))
    store = run_classify()
    for model in (swapped_model, relabeled_model, content_model, swapped_model):
        old_labels = [row["content"] for row in read_store_rows(store)]
        for _ in range(rng.randrange(3)):
            run_classify(model, max_shards=rng.randrange(3), killed=rng.random() < 0.5)
        run_classify(model)
        new_labels = [row["content"] for row in read_store_rows(store)]
        expected = Counter((old, new) for old, new in zip(old_labels, new_labels, strict=True) if old != new)
        [change] = earsift.status(store)["model_changes"]
        actual = {(entry["from"], entry["to"]): entry["count"] for entry in change["drift"]}
        assert actual == expected
        assert (change["to_model"], change["compared"], change["finished"]) == (model.name, 9, True)


def test_status_reads_no_footers_after_finished_run(run_classify, relabeled_model, monkeypatch):
    run_classify()
    store = run_classify(relabeled_model)
    monkeypatch.setattr(drift, "read_footer", None)
    assert earsift.status(store)["model_changes"][0]["changed"] == 9


def test_drift_from_changed_audio(small_store, tmp_path):
    crawl, store = small_store
    assert "changed no label" in get_section_text(generate_page(store, tmp_path), "drift")
    speech, music, _ = sorted(crawl.iterdir())
    shutil.copy(music, speech)
    earsift.classify(crawl, store=store, workers=1)
    assert get_section_text(generate_page(store, tmp_path), "drift").endswith("1 content speech music")
    assert earsift.status(store)["model_changes"] == []


def test_archive_errors_persist_across_runs(small_store, tmp_path):
    crawl, store = small_store
    clip = min(crawl.iterdir()).read_bytes()
    dumps = tmp_path / "dumps"
    dumps.mkdir()
    tar_path = dumps / "truncated.tar"
    write_tar(tar_path, {f"{index}.mp3": clip for index in range(4)})
    first_member_bytes = TAR_BLOCK_BYTES * (1 + math.ceil(len(clip) / TAR_BLOCK_BYTES))
    tar_path.write_bytes(tar_path.read_bytes()[:first_member_bytes])
    (dumps / "unsupported.7z").write_bytes(b"7z\xbc\xaf\x27\x1c" + bytes(200))
    pq.write_table(pa.table({"text": ["no", "audio"]}), dumps / "text.parquet")

    for inputs in (dumps, crawl):
        earsift.classify(inputs, store=store, workers=1)
        page = generate_page(store, tmp_path)
        failures = get_section_text(page, "failures")
        assert "corrupt dumps/truncated.tar" in failures
        assert "not opened dumps/unsupported.7z" in failures
        assert "not opened dumps/text.parquet" in failures
        assert "No recording failed" not in page
        assert "corrupt or were not opened: 3." in get_section_text(page, "overview")
