"""Recovery from corrupt or missing store files, and from a full disk."""

import errno
import os
import shutil

import pytest

import earsift
from earsift.sources.archives import splits
from earsift.store.lease import StoreWriter
from tests.support import read_store_rows, write_tar

CORRUPTIONS = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "deleted": os.unlink,
}


@pytest.fixture
def store(crawl, clips, tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MEMBERS_PER_SPLIT", 2)
    write_tar(crawl / "a.tar", {path.name: path.read_bytes() for path in clips["speech"][:3]})
    earsift.classify(crawl, store=tmp_path / "store", segments=True, workers=1)
    return tmp_path / "store"


def read_tables(store):
    return read_store_rows(store), read_store_rows(store, "segments")


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["catalog/*", "results/*", "segments/*", "models/*", "lease.json"])
def test_corrupt_file_is_logged_and_rebuilt(store, crawl, caplog, pattern, corruption):
    expected = read_tables(store)
    paths = list(store.glob(pattern))
    for path in paths:
        CORRUPTIONS[corruption](path)
    assert earsift.classify(crawl, store=store, workers=1).complete
    assert read_tables(store) == expected
    if corruption != "deleted":
        assert all(str(path) in caplog.text for path in paths)
    assert earsift.classify(crawl, store=store, workers=1).summary["decoded"] == 0


def test_rows_survive_deleted_catalog(store, clips):
    expected = read_store_rows(store)
    shutil.rmtree(store / "catalog")
    earsift.classify(clips["music"][9], store=store, workers=1)
    earsift.prune(store, workers=1)
    assert [row for row in read_store_rows(store) if row["uri"] != str(clips["music"][9])] == expected


@pytest.mark.parametrize("directory", ["frames", "vectors"])
def test_bit_flip_in_features_is_detected(store, crawl, relabeled_model, tmp_path, caplog, directory):
    paths = list(store.glob(f"{directory}/*/*"))
    for path in paths:
        content = bytearray(path.read_bytes())
        offset = len(content) // 2 if directory == "frames" else 60
        content[offset] ^= 1
        path.write_bytes(content)
    for store_path in (store, tmp_path / "fresh"):
        earsift.classify(crawl, models=relabeled_model, store=store_path, segments=True, workers=1)
    assert read_tables(store) == read_tables(tmp_path / "fresh")
    assert all(str(path) in caplog.text for path in paths)


def test_status_and_prune_log_corrupt_files(store, caplog):
    paths = [*store.glob("runs/*/run.json"), *store.glob("frames/*/*")]
    for path in paths:
        path.write_bytes(b"")
    assert earsift.status(store)["runs"] == []
    earsift.prune(store, workers=1)
    assert all(str(path) in caplog.text for path in paths)


def test_prune_resumes_after_keyboard_interrupt(store, crawl, monkeypatch):
    expected = read_tables(store)
    earsift.classify(crawl, models="gender", store=store, workers=1)
    original_replace = StoreWriter.replace
    results_urls = []

    def interrupt_second_shard(writer, url, *arguments):
        if "/results/" in url:
            results_urls.append(url)
            if len(results_urls) == 2:
                raise KeyboardInterrupt
        original_replace(writer, url, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(StoreWriter, "replace", interrupt_second_shard)
        with pytest.raises(KeyboardInterrupt):
            earsift.prune(store, tasks=["gender"], workers=1)
    earsift.prune(store, tasks=["gender"], workers=1)
    earsift.classify(crawl, store=store, workers=1)
    assert read_tables(store) == expected


@pytest.mark.parametrize("has_reserve", [True, False])
def test_prune_on_full_disk(store, crawl, monkeypatch, has_reserve):
    def get_used_bytes():
        return sum(path.stat().st_size for path in store.rglob("*") if path.is_file())

    def check_capacity(_):
        if get_used_bytes() > capacity_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")

    if not has_reserve:
        (store / ".reserve").unlink()
    capacity_bytes = get_used_bytes()
    frame_file_count = len(list(store.glob("frames/*/*")))
    monkeypatch.setattr(os, "fsync", check_capacity)
    assert earsift.prune(store, forget=[str(crawl / "a.tar")], workers=1)["removed"] == 3
    assert len(read_store_rows(store)) == 12
    assert len(list(store.glob("frames/*/*"))) == frame_file_count - 2
