"""Multi-step changes to a store survive a kill at any point, and repeating the command completes them.

A blob is a file of cached frames or vectors.
"""

import dataclasses
import os
import shutil
import threading

import pyarrow.parquet as pq
import pytest

import earsift
from earsift.store.blobs import read_blobs
from tests.support import read_store_rows, write_tar


def snapshot_kill_points(store, command):
    """Run `command(store)`, and return a copy of the store from before each rename and unlink.

    A copy is what SIGKILL would leave on the disk at that point: no cleanup handler has run on it.
    """
    snapshots = []

    def list_ignored(directory, names):
        """Skip the root's hidden files: another thread renews the lease through a temporary file there."""
        return [name for name in names if directory == str(store) and name.startswith(".")]

    def add_snapshots(operation):
        def snapshot_and_call(path, *arguments, **options):
            is_main_thread = threading.current_thread() is threading.main_thread()
            if is_main_thread and str(path).startswith(str(store)) and os.path.lexists(path):
                destination = store.with_name(f"killed-{len(snapshots)}")
                snapshots.append(shutil.copytree(store, destination, ignore=list_ignored))
            return operation(path, *arguments, **options)

        return snapshot_and_call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "remove", "unlink"):
            patch.setattr(os, name, add_snapshots(getattr(os, name)))
        command(store)
    assert snapshots
    return snapshots


def read_state(store, directories):
    """Return the settings and the contents of every file below `directories`."""
    state = {"store.json": (store / "store.json").read_text()}
    for directory in directories:
        for path in (store / directory).rglob("*"):
            if not path.is_file():
                continue
            name = str(path.relative_to(store))
            if path.suffix != ".parquet":
                state[name] = path.stat().st_size
            elif directory in ("frames", "vectors"):
                state[name] = list(read_blobs(str(path)))
            else:
                table = pq.ParquetFile(path).read()
                state[name] = table.to_pylist(), table.schema.metadata
    return state


def assert_prune_is_resumable(store, **options):
    def run_prune(path):
        earsift.prune(path, workers=1, **options)

    directories = ["catalog", "results", "segments", "utterances", "frames", "vectors", "models"]
    directories += ["training", "staged"]
    snapshots = snapshot_kill_points(store, run_prune)
    expected = read_state(store, directories)
    for snapshot in snapshots:
        ids = [row["id"] for row in read_store_rows(snapshot)]
        assert len(ids) == len(set(ids)), snapshot.name
        run_prune(snapshot)
        assert read_state(snapshot, directories) == expected, snapshot.name


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    """Skip flushing to the disk, which takes much of the time and does not affect a killed process."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="module")
def models(data_directory):
    """Return two models, which are small because every resumed command loads them."""
    content = earsift.load_model(data_directory / "release-0.2.0/gmm.model")
    return [content, dataclasses.replace(content, task="extra")]


@pytest.fixture(scope="module")
def crawl_and_store(clips, models, tmp_path_factory):
    """Return a crawl and its store, which has stale features, an archive and a training checkpoint."""
    root = tmp_path_factory.mktemp("interruption")
    crawl = root / "crawl"
    crawl.mkdir()
    shutil.copy(clips["speech"][0], crawl / "a[1].mp3")
    shutil.copy(clips["music"][0], crawl / "a1.mp3")
    write_tar(crawl / "b.tar", {path.name: path.read_bytes() for path in clips["speech"][1:3]})
    options = {"store": root / "store", "models": models, "utterances": True, "workers": 1}
    earsift.classify(crawl, **options)
    shutil.copy(clips["speech"][4], crawl / "a1.mp3")
    earsift.classify(crawl, **options)
    checkpoint = root / "store/training/mixtures/0123456789ab.npz"
    checkpoint.parent.mkdir(parents=True)
    checkpoint.touch()
    return crawl, root / "store"


@pytest.fixture
def store(crawl_and_store, tmp_path):
    _, shared_store = crawl_and_store
    return shutil.copytree(shared_store, tmp_path / "store")


@pytest.mark.parametrize("options", [{}, {"tasks": ["extra"]}, {"segments": True, "training": True}], ids=str)
def test_prune_resumes(store, options):
    row_count = len(read_store_rows(store))
    assert_prune_is_resumable(store, **options)
    assert len(read_store_rows(store)) == row_count


@pytest.mark.parametrize(("name", "row_count"), [("a[1].mp3", 3), ("b*", 2)])
def test_forget_resumes(crawl_and_store, store, name, row_count):
    """Once `a[1].mp3` is removed, the repeated command must not treat it as a glob matching `a1.mp3`."""
    crawl, _ = crawl_and_store
    assert_prune_is_resumable(store, forget=[str(crawl / name)])
    assert len(read_store_rows(store)) == row_count


def test_catalog_repair_resumes(store):
    expected = (
        read_store_rows(store),
        read_store_rows(store, "segments"),
        read_store_rows(store, "utterances"),
    )
    for path in (store / "catalog").iterdir():
        path.write_bytes(b"")
    assert_prune_is_resumable(store)
    assert (
        read_store_rows(store),
        read_store_rows(store, "segments"),
        read_store_rows(store, "utterances"),
    ) == expected


@pytest.fixture
def signed_store(data_directory, tmp_path):
    return shutil.copytree(data_directory / "release-0.2.0/signed-store", tmp_path / "store")


def assert_is_migrated(store):
    rows = read_store_rows(store)
    assert len({row["digest"] for row in rows}) == len(rows) == 5
    assert {row["id"] for row in read_store_rows(store, "segments")} == {row["id"] for row in rows}
    assert "sig=hush" not in str(rows)


def test_migration_resumes(signed_store):
    assert_prune_is_resumable(signed_store)
    assert_is_migrated(signed_store)


def test_migration_without_catalogs(signed_store):
    shutil.rmtree(signed_store / "catalog")
    earsift.prune(signed_store, workers=1)
    assert_is_migrated(signed_store)


def test_archive_replacement_is_atomic(clips, models, tmp_path):
    """The next run finds all old members or all new members, even if it does not read the archive."""
    archive = tmp_path / "a.tar"
    store = tmp_path / "store"

    def classify_members(path, member_count):
        write_tar(archive, {clip.name: clip.read_bytes() for clip in clips["speech"][:member_count]})
        earsift.classify(archive, store=path, models=models[0], segments=True, workers=1)

    def read_tables(path):
        return read_store_rows(path), read_store_rows(path, "segments")

    classify_members(store, 1)
    old_tables = read_tables(store)
    snapshots = snapshot_kill_points(store, lambda path: classify_members(path, 2))
    new_tables = read_tables(store)
    assert len(new_tables[0]) == 2
    for snapshot in snapshots:
        pruned = shutil.copytree(snapshot, tmp_path / f"pruned-{snapshot.name}")
        earsift.prune(pruned, workers=1)
        assert read_tables(pruned) in (old_tables, new_tables), snapshot.name
        earsift.classify(archive, store=snapshot, workers=1)
        assert read_tables(snapshot) == new_tables, snapshot.name
