"""Stored embeddings and the search for similar recordings.

A passage is a window of frames that a model scores independently.
"""

import logging
import re
import shutil

import numpy as np
import pytest
import soundfile

import earsift
from earsift.audio.decode import recording
from earsift.commands.similar import embeddings as embeddings_module
from earsift.commands.similar.embeddings import embeddings
from earsift.commands.similar.similar import similar
from tests.support import read_rows_by_name, run_earsift

SAMPLE_RATE = 16_000


def loop_clip(clip, seconds):
    return np.resize(
        np.concatenate(list(recording.decode_to_mono(clip.read_bytes(), clip.name))), seconds * SAMPLE_RATE
    )


@pytest.fixture(scope="module")
def store(clips, tmp_path_factory):
    """Return a store of twelve clips and a show with music from 20 to 30 s, with two vector files."""
    directory = tmp_path_factory.mktemp("similar") / "crawl"
    directory.mkdir()
    for label, paths in clips.items():
        for index, path in enumerate(paths[:12:3]):
            shutil.copy(path, directory / f"{label}{index}{path.suffix}")
    speech = loop_clip(clips["speech"][20], 20)
    music = loop_clip(clips["music"][20], 10)
    for show in (np.r_[music, speech], np.r_[speech, music, speech[: 10 * SAMPLE_RATE]]):
        soundfile.write(directory / "show.wav", 0.8 * show, SAMPLE_RATE)
        earsift.classify(directory, store=directory.parent / "store", workers=1)
    return directory.parent / "store"


def test_stored_embeddings_match_model(store):
    rows = embeddings(store).read_all().to_pylist()
    model = earsift.load_model()
    show = [row for row in rows if row["uri"].endswith("show.wav")]
    assert [row["end_s"] for row in show] == pytest.approx([10, 20, 30, 40], abs=0.03)
    assert [row["start_s"] for row in show] == [0, *(row["end_s"] for row in show[:-1])]
    assert len(rows) == 16
    for row in [row for row in rows if row not in show][:4]:
        assert row["embedding"] == pytest.approx(model.embed(row["uri"]), abs=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_search_matches_brute_force(store, clips, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    model = earsift.load_model()
    monkeypatch.setattr(embeddings_module, "BATCH_BYTES", int(rng.integers(1, 9000)))
    examples = [str(rng.choice(paths)) for paths in clips.values()][: seed + 1]
    top = int(rng.integers(1, 16))
    best = {}
    for example in examples:
        query = model.embed(example)
        for row in embeddings(store).read_all().to_pylist():
            match = (float(query @ row["embedding"]), row["id"], row["start_s"], example)
            best[row["id"]] = max(match, best.get(row["id"], match))
    expected = sorted(best.values(), reverse=True)[:top]
    rows = similar(store, examples, top=top, workers=1).to_pylist()
    assert [(row["id"], row["start_s"], row["example"]) for row in rows] == [row[1:] for row in expected]
    assert [row["similarity"] for row in rows] == pytest.approx([row[0] for row in expected], abs=2e-5)


def test_command_output_is_accepted_as_cuts(store, clips, tmp_path):
    table = tmp_path / "matches.csv"
    process = run_earsift("similar", store, clips["music"][20], "--top", 1, "--out", table, "--workers", 1)
    assert process.returncode == 0, process.stderr
    assert (
        table.read_text().splitlines()[0].replace('"', "") == "id,uri,member,start_s,end_s,similarity,example"
    )
    earsift.export(store, cuts=table, out=tmp_path / "cuts.parquet", workers=1)
    (cut,) = earsift.storage.read_table(str(tmp_path / "cuts.parquet")).to_pylist()
    assert cut["uri"].endswith("show.wav")
    assert (cut["start_s"], cut["end_s"]) == pytest.approx((20, 30), abs=0.05)


def test_id_query_on_cluster_matches_file_query(store, client):
    row = read_rows_by_name(store)["show.wav"]
    by_file = similar(store, row["uri"], workers=1)
    by_id = similar(store, [row["id"]], client=client)
    assert by_id["id"].to_pylist() == by_file["id"].to_pylist()
    assert by_id["similarity"].to_pylist() == pytest.approx(by_file["similarity"].to_pylist(), abs=2e-5)


def test_passage_intervals_span_frame_blocks(tmp_path):
    rng = np.random.default_rng(0)
    noise = rng.integers(-900, 900, 620 * 8000, np.int16)
    soundfile.write(tmp_path / "long.wav", noise, 8000)
    earsift.classify(tmp_path / "long.wav", store=tmp_path / "store", keep="vectors", workers=1)
    starts, ends = embeddings(tmp_path / "store").read_all().select(["start_s", "end_s"]).to_pydict().values()
    assert (starts, ends[-1]) == ([0, *ends[:-1]], 620)


def test_search_with_fisher_model(store, data_directory, tmp_path):
    fisher = earsift.load_model(data_directory / "release-0.2.0" / "fisher-svm.model")
    row = read_rows_by_name(store)["music1.ogg"]
    with pytest.raises(earsift.UsageError, match=fisher.name):
        similar(store, row["uri"], model=fisher, workers=1)
    earsift.classify(store.parent / "crawl", models=[fisher], store=tmp_path / "store", workers=1)
    first, second = similar(tmp_path / "store", row["uri"], model=fisher, top=2, workers=1).to_pylist()
    assert (first["id"], first["similarity"]) == (row["id"], 1)
    assert second["similarity"] == pytest.approx(
        fisher.embed(row["uri"]) @ fisher.embed(second["uri"]), abs=1e-4
    )


def test_store_of_0_2_0_names_upgrade_step(data_directory, clips, tmp_path, bucket_url):
    from tests.releases import CRAWL, upload_crawl

    store = shutil.copytree(data_directory / "release-0.2.0" / "store", tmp_path / "store")
    with pytest.raises(earsift.UsageError, match=r"0\.2\.0.*--model content"):
        similar(store, clips["speech"][0], workers=1)
    upload_crawl()
    earsift.classify(CRAWL, models=["content"], store=store, workers=1)
    assert similar(store, clips["speech"][0], workers=1)["similarity"][0].as_py() > 0.999


def test_store_without_vectors_names_remedy(clips, tmp_path):
    clip = clips["music"][0]
    store = tmp_path / "store"
    earsift.classify(clip, store=store, keep="none", workers=1)
    with pytest.raises(earsift.UsageError, match=r"prune --task content.*--keep frames"):
        similar(store, clip, workers=1)
    earsift.prune(store, tasks=["content"], workers=1)
    earsift.classify(clip, store=store, keep="frames", workers=1)
    assert len(similar(store, clip, workers=1)) == 1


def test_sampled_recordings_are_skipped(store, tmp_path, caplog):
    earsift.classify(store.parent / "crawl", store=tmp_path / "store", listen=9, workers=1)
    rows = read_rows_by_name(tmp_path / "store")
    with caplog.at_level(logging.WARNING):
        assert len(similar(tmp_path / "store", rows["music1.ogg"]["id"], workers=1)) == 12
    assert re.search(r"\b1 .*--listen", caplog.text)
    with pytest.raises(earsift.UsageError, match="--listen"):
        similar(tmp_path / "store", rows["show.wav"]["id"], workers=1)


def test_gated_model_finds_only_speech(store, clips, tmp_path, caplog):
    copy = shutil.copytree(store, tmp_path / "store")
    earsift.classify(store.parent / "crawl", models=["gender"], store=copy, workers=1)
    ids = similar(copy, clips["speech"][1], model="gender", workers=1)["id"].to_pylist()
    assert set(ids) == {row["id"] for row in read_rows_by_name(copy).values() if row["content"] == "speech"}
    assert "without embeddings" not in caplog.text


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"examples": []}, "example"),
        ({"examples": "0" * 24}, "0" * 24),
        ({"examples": "missing.mp3"}, r"missing\.mp3.*No such file"),
        ({"examples": __file__}, r"test_similar\.py.*not audio"),
        ({"top": 0}, r"top .* 0"),
        ({"out": "matches.xlsx"}, r"matches\.xlsx"),
        ({"model": "genre"}, "genre"),
    ],
)
def test_invalid_arguments(store, clips, arguments, pattern):
    with pytest.raises(earsift.UsageError, match=pattern):
        similar(store, **{"examples": clips["music"][0], "workers": 1} | arguments)
