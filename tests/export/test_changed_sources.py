"""Exports of recordings that were changed or deleted after they were classified."""

import csv
import os
import shutil

import pytest

import earsift
from earsift.errors import EarsiftError, UsageError
from tests.export.exports import export_shards, read_jsonl, read_shard_samples


def test_changed_and_missing_recordings_are_skipped(small_store, tmp_path):
    """A recording whose modification time alone has changed is still exported."""
    crawl, store = small_store
    changed_path, missing_path, touched_path = sorted(crawl.iterdir())
    shutil.copy(touched_path, changed_path)
    missing_path.unlink()
    os.utime(touched_path, (0, 0))
    out = tmp_path / "shards"
    summary = export_shards(store, out)
    assert (summary["rows"], summary["left_out"]) == (1, 2)
    assert [row["uri"] for row, _ in read_shard_samples(out)] == [str(touched_path)]
    with (out / "earsift-left-out.csv").open() as file:
        error_by_uri = {row["uri"]: row["error"] for row in csv.DictReader(file)}
    assert "changed" in error_by_uri[str(changed_path)]
    assert "No such file" in error_by_uri[str(missing_path)]

    export_shards(store, out, where="uri LIKE '%/c.%'")
    assert not (out / "earsift-left-out.csv").exists()


def test_manifest_omits_missing_file(small_store, tmp_path):
    crawl, store = small_store
    min(crawl.iterdir()).unlink()
    summary = earsift.export(store, out=tmp_path / "manifest.json", format="nemo", workers=1)
    assert len(read_jsonl(tmp_path / "manifest.json")) == 2
    assert summary["left_out"] == 1


def test_parquet_input_detects_change_on_workers(small_store, client, tmp_path):
    crawl, store = small_store
    table_path = tmp_path / "rows.parquet"
    earsift.classify(crawl, store=store, out=table_path, workers=1)
    changed_path, _, other_path = sorted(crawl.iterdir())
    shutil.copy(other_path, changed_path)
    summary = earsift.export(table_path, out=tmp_path / "cuts.jsonl", format="lhotse", client=client)
    assert (summary["rows"], summary["left_out"]) == (2, 1)
    assert "changed" in (tmp_path / "cuts.jsonl.audio" / "earsift-left-out.csv").read_text()


def test_previous_export_survives_loss_of_all_sources(small_store, tmp_path):
    crawl, store = small_store
    out = tmp_path / "shards"
    export_shards(store, out)
    shutil.rmtree(crawl)
    with pytest.raises(EarsiftError, match=str(out)):
        export_shards(store, out)
    assert len(read_shard_samples(out)) == 3


def test_incomplete_shard_is_rebuilt_when_source_returns(small_store, tmp_path):
    crawl, store = small_store
    out = tmp_path / "shards"
    source_path = min(crawl.iterdir())
    backup_path = source_path.rename(tmp_path / "backup")
    assert export_shards(store, out)["left_out"] == 1
    with pytest.raises(EarsiftError, match="1 of 3"):
        export_shards(store, out)
    backup_path.rename(source_path)
    export_shards(store, out)
    assert len(read_shard_samples(out)) == 3


def test_export_does_not_overwrite_source_shards(small_store, tmp_path):
    _, store = small_store
    out = tmp_path / "shards"
    export_shards(store, out)
    earsift.classify(out, store=tmp_path / "shard-store", workers=1)
    with pytest.raises(UsageError, match=f"{out}.*--out"):
        export_shards(tmp_path / "shard-store", out)
