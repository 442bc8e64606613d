"""Corrupt files in a store's training cache, and secrets in the inputs of training."""

import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from earsift import evaluate, run_paper, train
from tests.synthetic_datasets import write_label_table, write_recordings

FISHER_SETTINGS = {"components": 2, "dimensions": 4, "em": {"passes": 2}}
TRAIN_OPTIONS = {
    "method": "fused",
    "settings": {"kinds": ["texture", "fisher-svm"], "fisher": FISHER_SETTINGS, "least_gain": -1},
    "augment": 1,
}
CACHE_FILE_PATTERNS = [
    "frames/*/*.json",
    "frames/*/*.parquet",
    "augmented/*",
    "mixtures/*",
    "vectors/*/*",
    "fused/*",
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def rows(directory):
    return write_recordings(directory, {"a": "hiss", "b": "hum"}, group_count=2, duration_s=2.1)


@pytest.fixture(scope="module")
def model(directory, rows):
    table = write_label_table(directory / "labels.csv", rows)
    return train(table, out=directory / "a.model", store=directory / "store", workers=1, **TRAIN_OPTIONS)


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
@pytest.mark.parametrize("pattern", CACHE_FILE_PATTERNS)
def test_corrupt_cache_file_is_logged_and_recomputed(
    model, directory, tmp_path, caplog, pattern, kept_fraction
):
    shutil.copytree(directory / "store", tmp_path / "backup")
    path = min((directory / "store/training").glob(pattern))
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    for warning_count in (1, 0):
        caplog.clear()
        retrained = train(directory / "labels.csv", store=directory / "store", workers=1, **TRAIN_OPTIONS)
        assert retrained.name == model.name
        warnings = [message for message in caplog.messages if "/training/" in message]
        assert [str(path) in message for message in warnings] == [True] * warning_count
    shutil.rmtree(directory / "store")
    shutil.copytree(tmp_path / "backup", directory / "store")


def test_worker_corruption_is_logged_on_client(directory, rows, tmp_path, client, caplog):
    options = {
        "labels": write_label_table(directory / "labels.csv", rows),
        "settings": FISHER_SETTINGS,
        "store": tmp_path,
    }
    first = train(workers=1, **options)
    (shard_path,) = tmp_path.glob("training/vectors/*/*.parquet")
    shard_path.write_bytes(b"")
    assert train(client=client, **options).name == first.name
    assert str(shard_path) in caplog.text


@pytest.fixture
def server_address(directory):
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_secrets_are_redacted(model, rows, server_address, tmp_path, caplog):
    def sign_url(path):
        return f"http://{server_address}/{path.rpartition('/')[2]}?Expires=1&Signature=DUMMY_SECRET"

    missing_row = rows[0] | {"path": "missing.wav"}
    signed_rows = [
        row | {"path": sign_url(row["path"]), "source": sign_url("feed.xml")} for row in [*rows, missing_row]
    ]
    table = write_label_table(tmp_path / "labels.csv", signed_rows)
    report_path = tmp_path / "page.html"
    settings = {"encoder": f"http://ann:DUMMY_SECRET@{server_address}/a.model"}
    card = train(
        table, settings=settings, notes=sign_url("credits"), out=tmp_path / "b.model", workers=1
    ).card
    scores = evaluate(table, model=model, by="source", report=report_path, workers=1)
    run_paper("experts", {"genre": table}, out=tmp_path, settings={"repeats": 1, "epochs": 1}, workers=1)

    assert card["settings"]["encoder"] == f"http://{server_address}/a.model"
    skipped_paths = [entry["path"] for entry in card["left_out"] + scores["left_out"]]
    assert skipped_paths == [f"http://{server_address}/missing.wav"] * 2
    output_contents = [(tmp_path / name).read_bytes() for name in ("b.model", "page.html", "results.json")]
    assert "DUMMY_SECRET" not in json.dumps([card, scores]) + caplog.text + repr(output_contents)
