"""What `prune` removes from a store, and what it keeps."""

import re
import shutil

import pytest

import earsift
from earsift import storage
from tests.support import read_store_rows


@pytest.fixture
def store(crawl, clips, gmm_model, data_directory, tmp_path):
    """Return a store with frames from two runs, and vectors of a superseded model."""
    store = tmp_path / "store"
    earsift.classify(
        [crawl, data_directory / "dumps" / "upload.zip"], models=gmm_model, store=store, workers=1
    )
    shutil.copy(clips["music"][7], next(crawl.glob("speech0.*")))
    earsift.classify(crawl, models=["content", "gender"], segments=True, store=store, workers=1)
    return store


def get_file_sizes(store):
    return {
        name: size
        for name, size in storage.list_file_sizes(str(store)).items()
        if name.endswith(("parquet", "model"))
    }


def test_prune_compacts_and_keeps_results(store, crawl, gmm_model):
    rows = read_store_rows(store)
    original_sizes = get_file_sizes(store)
    result = earsift.prune(store, workers=1)
    freed_bytes = sum(original_sizes.values()) - sum(get_file_sizes(store).values())
    assert freed_bytes == pytest.approx(result["bytes_freed"], rel=0.1)
    assert len(list(store.glob("frames/*/*"))) == len(list(store.glob("results/*")))
    assert not list(store.glob(f"vectors/{gmm_model.encoder_name}/*"))
    assert read_store_rows(store) == rows
    assert earsift.classify(crawl, store=store, workers=1).summary["classified"] == 0
    assert earsift.classify(crawl, models=gmm_model, store=store, workers=1).summary["decoded"] == 0


def test_dry_run_changes_nothing(store, data_directory):
    original_sizes = get_file_sizes(store)
    options = {"tasks": ["gender"], "forget": [str(data_directory / "dumps")], "workers": 1}
    dry_run_summary = earsift.prune(store, **options, dry_run=True)
    assert get_file_sizes(store) == original_sizes
    assert earsift.status(store)["tasks"].keys() == {"content", "gender"}
    assert dry_run_summary["removed"] == earsift.prune(store, **options)["removed"] == 4


def test_remove_task(store, crawl):
    with pytest.raises(earsift.UsageError, match=r"gender.*content"):
        earsift.prune(store, tasks=["content"], workers=1)
    earsift.prune(store, tasks=["gender"], workers=1)
    assert not any(name.startswith("gender") for row in read_store_rows(store) for name in row)
    assert {row["task"] for row in read_store_rows(store, "segments")} == {"content"}
    assert earsift.classify(crawl, store=store, workers=1).summary["classified"] == 0


def test_forget_deleted_input(store, crawl):
    shutil.rmtree(crawl)
    assert earsift.prune(store, forget=[str(crawl)], workers=1)["removed"] == 12
    assert {row["uri"].rpartition("/")[2] for row in read_store_rows(store)} == {"upload.zip"}
    with pytest.raises(earsift.UsageError, match=re.escape(str(crawl))):
        earsift.prune(store, forget=[str(crawl)], workers=1)


def test_remove_segments(store, crawl):
    earsift.prune(store, segments=True, workers=1)
    assert earsift.classify(crawl, listen=30, store=store, workers=1).summary["classified"] == 0
    assert not list(store.glob("segments/*"))


def test_prune_keeps_user_model(store, gmm_model):
    earsift.save_model(gmm_model, store / "models" / "mine.model")
    earsift.prune(store, workers=1)
    assert (store / "models" / "mine.model").exists()
    assert not (store / "models" / f"{gmm_model.name}.model").exists()


def test_prune_keeps_foreign_files(store, crawl):
    rows = read_store_rows(store)
    directories = ["catalog", "results", "segments", "utterances", "staged", "models", "training", "frames"]
    directories += [path.relative_to(store) for path in store.glob("[fv]*/*")]
    names = ["notes.txt", "analysis.parquet", "20270108.parquet", ".gitkeep", "backup/000000.parquet"]
    paths = [store / directory / name for directory in directories for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("user data")
    earsift.classify(crawl, store=store, workers=1)
    earsift.prune(store, training=True, workers=1)
    assert [path for path in paths if not path.exists()] == []
    assert read_store_rows(store) == rows


def test_prune_removes_training_checkpoints(data_directory, tmp_path):
    options = {"method": "fisher-svm", "task": "content", "settings": {"components": 2}, "workers": 1}
    earsift.train(data_directory / "clips" / "labels.csv", store=tmp_path, **options)
    earsift.prune(tmp_path, workers=1)
    assert storage.list_file_sizes(str(tmp_path / "training"))
    earsift.prune(tmp_path, training=True, workers=1)
    assert storage.list_file_sizes(str(tmp_path / "training")) == {}
