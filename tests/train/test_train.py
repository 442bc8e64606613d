"""`train` with the `gmm` and `fisher-svm` methods, on the repository's clips.

A passage is a window of frames that a model scores independently.
"""

import csv
import logging
import re
import shutil
import socket
from collections import Counter

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import norm

from earsift import UsageError, evaluate, load_model, train
from earsift.audio.decode.recording import load_frame_blocks
from earsift.audio.features.cepstra import CepstraSettings, compute_cepstra
from earsift.cluster import connect
from earsift.commands.train import svm_search
from earsift.errors import TransientError
from earsift.models.fisher.svm import select_by_vote
from tests.synthetic_datasets import write_label_table, write_recordings, write_wav

SMALL_SETTINGS = {"components": 4, "dimensions": 16, "em": {"passes": 3}}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("train")


@pytest.fixture(scope="module")
def table(data_directory):
    return data_directory / "clips/labels.csv"


def read_rows(table):
    return list(csv.DictReader(table.read_text().splitlines()))


def get_item_counts(scores):
    return {label: class_scores["items"] for label, class_scores in scores["classes"].items()}


def write_hold_out_table(table, out, get_cell):
    """Copy `table` to `out` with a hold-out column of `get_cell(row)`, and return the original rows."""
    rows = read_rows(table)
    lines = [f"{table.parent / row['path']},{row['label']},{row['group']},{get_cell(row)}" for row in rows]
    out.write_text("\n".join(["path,label,group,Hold Out", *lines]))
    return rows


def test_hold_out_column_defines_first_fold(table, tmp_path, monkeypatch):
    rows = write_hold_out_table(
        table, tmp_path / "a.csv", lambda row: " 1.0" if row["split"] == "test" else ""
    )
    monkeypatch.setattr(svm_search, "MIN_HELD_OUT_RECORDINGS", 1)
    scores = train(tmp_path / "a.csv", settings=SMALL_SETTINGS, workers=1).card["scores"]
    held_out_labels = [row["label"] for row in rows if row["split"] == "test"]
    assert get_item_counts(scores) == Counter(held_out_labels)


@pytest.mark.parametrize(("cell", "pattern"), [("maybe", "line 2.*'maybe'"), ("yes", "hold_out")])
def test_invalid_hold_out_column_raises(table, tmp_path, cell, pattern):
    write_hold_out_table(table, tmp_path / "a.csv", lambda row: cell)
    with pytest.raises(UsageError, match=pattern):
        train(tmp_path / "a.csv")


@pytest.fixture(scope="module")
def train_on_split(table, directory):
    def run_training(settings=SMALL_SETTINGS, **options):
        options.setdefault("store", directory / "store")
        if "client" not in options:
            options["workers"] = 1
        return train(table, where=["split=train"], settings=settings, **options)

    return run_training


@pytest.fixture(scope="module")
def evaluate_on_split(table, directory):
    def run_evaluation(model, split="test"):
        return evaluate(table, model=model, where=[f"split={split}"], store=directory / "store", workers=1)

    return run_evaluation


@pytest.fixture(scope="module")
def model(train_on_split, directory):
    return train_on_split(out=directory / "small.model")


@pytest.fixture(scope="module")
def sample_frames(clips):
    return [load_frame_blocks(path)[0] for paths in clips.values() for path in paths[::5]]


@pytest.mark.parametrize(("method", "settings"), [("gmm", {"components": 16}), ("fisher-svm", {})])
def test_generalizes_to_unseen_groups(train_on_split, evaluate_on_split, method, settings):
    assert evaluate_on_split(train_on_split(settings, method=method))["balanced_accuracy"] > 0.8


def test_defaults_on_small_table(train_on_split, evaluate_on_split):
    default_model = train_on_split({})
    training_scores = evaluate_on_split(default_model, split="train")
    (mixture,) = default_model.card["mixtures"]
    assert (mixture["of"], mixture["components"]) == ("the table", 24)
    assert default_model.card["scores"]["balanced_accuracy"] > 0.85
    assert training_scores["accuracy"] > 0.97
    assert evaluate_on_split(default_model)["calibration_error"] < 0.2


def test_chance_level_warning(data_directory, caplog):
    table = data_directory / "clips/gender.csv"
    chance_model = train(table, where=["split=train"], settings={"components": 2, "few_groups": 0}, workers=1)
    assert "chance" in caplog.text
    assert evaluate(table, model=chance_model, where=["split=train"], workers=1)["accuracy"] > 0.9


@pytest.mark.parametrize("name", ["table.csv", "link.csv"])
def test_out_does_not_overwrite_label_table(synthetic_rows, tmp_path, name):
    (tmp_path / "link.csv").symlink_to(write_label_table(tmp_path / "table.csv", synthetic_rows))
    with pytest.raises(UsageError, match=r"table\.csv"):
        train(tmp_path / name, out=tmp_path / "table.csv", workers=1)


def test_saved_model_round_trip(model, directory, sample_frames):
    loaded = load_model(directory / "small.model")
    assert (loaded.name, loaded.card) == (model.name, model.card)
    assert list(map(loaded.predict_frames, sample_frames)) == list(map(model.predict_frames, sample_frames))


def test_label_has_maximum_probability(model, sample_frames):
    random_frames = np.random.default_rng(0).integers(200, size=(20, 1500, 40), dtype=np.uint8)
    for prediction in map(model.predict_frames, [*sample_frames, *random_frames]):
        probabilities = prediction.probabilities
        assert probabilities[prediction.label] == prediction.confidence == max(probabilities.values())
        assert sum(probabilities.values()) == pytest.approx(1, abs=1e-5)


def test_card_contents(model, table):
    rows = [row for row in read_rows(table) if row["split"] == "train"]
    card = model.card
    svm = model.card["svm"]
    assert card["data"]["recordings"] == card["scores"]["items"] == len(rows)
    assert card["data"]["groups"] == len({row["group"] for row in rows})
    assert card["settings"]["em"]["passes"] == card["mixtures"][0]["passes"] == 3
    best_point = min(svm["grid"], key=lambda point: point["log_loss"])
    assert (svm["width"], svm["capacity"], svm["approximation"]) == (
        best_point["width"],
        best_point["capacity"],
        None,
    )


@pytest.mark.parametrize(("method", "settings"), [("fisher-svm", SMALL_SETTINGS), ("gmm", {"components": 2})])
def test_parallel_uncached_matches_serial_cached(model, train_on_split, client, tmp_path, method, settings):
    options = {"method": method, "settings": settings}
    assert train_on_split(client=client, store=tmp_path, **options).name == train_on_split(**options).name


def test_rerun_writes_nothing(model, train_on_split, directory):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in (directory / "store/training").rglob("*.*")}

    original_times = get_modification_times()
    assert train_on_split().name == model.name
    assert get_modification_times() == original_times
    assert {path.suffix for path in original_times} == {".json", ".npz", ".parquet"}


def test_progress_of_every_stage(train_on_split, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "earsift"):
        train_on_split(store=tmp_path)
    stages = {record.progress.stage: record.progress for record in caplog.records}
    assert list(stages) == ["decoding", "fitting mixtures", "encoding", "reducing", "validating SVMs"]
    assert all(progress.completed == pytest.approx(progress.total) for progress in stages.values())


def test_nystroem_approximation_in_card(model, train_on_split, evaluate_on_split):
    approximate_model = train_on_split(SMALL_SETTINGS | {"svm": {"exact_passages": 20, "landmarks": 30}})
    assert approximate_model.card["svm"]["approximation"] == "Nyström, with 30 landmarks"
    assert evaluate_on_split(approximate_model)["accuracy"] >= evaluate_on_split(model)["accuracy"] - 0.15


def test_passage_sample_keeps_rare_class(tmp_path):
    rare_rows = write_recordings(tmp_path, {"rare": "hum"}, group_count=2, duration_s=0.5)
    common_rows = write_recordings(tmp_path, {"common": "hiss"}, group_count=30, duration_s=0.5)
    table = write_label_table(tmp_path / "table.csv", common_rows + rare_rows)
    card = train(table, settings=SMALL_SETTINGS | {"svm": {"passages": 14}}, workers=1).card
    assert get_item_counts(card["scores"]) == {"common": 10, "rare": 4}
    with pytest.raises(UsageError, match=r"'rare'.*svm\.passages"):
        train(table, settings=SMALL_SETTINGS | {"svm": {"passages": 10, "balance": False}}, workers=1)


def test_encoder_reuse(model, directory, data_directory):
    settings = {"encoder": str(directory / "small.model")}
    gender_model = train(
        data_directory / "clips/gender.csv", settings=settings, only="content=speech", workers=1
    )
    assert (gender_model.encoder_name, gender_model.card["encoder_of"]) == (model.encoder_name, model.name)
    assert (gender_model.task, gender_model.labels, gender_model.only.label) == (
        "gender",
        ("female", "male"),
        "speech",
    )


def test_fisher_paper_preset(train_on_split, sample_frames):
    paper_model = train_on_split(
        {"em": {"passes": 1}, "svm": {"widths": [4], "capacities": [100]}}, preset="paper"
    )
    assert paper_model.encoder.scores.mixture.means.shape == (3 * 68, 26)
    assert paper_model.encoder.scores.scaling == "raw"
    assert paper_model.encoder.encode(sample_frames[:1]).shape == (1, 5304)
    decision_values = paper_model.head.svms.decision_function(paper_model.encoder.encode(sample_frames))
    for frames, decisions in zip(sample_frames, decision_values, strict=True):
        assert (
            paper_model.predict_frames(frames).label
            == paper_model.labels[select_by_vote(decisions, "hybrid", 3)]
        )


def test_gmm_paper_preset_matches_equation_2(train_on_split, sample_frames):
    paper_model = train_on_split({"components": 3}, method="gmm", preset="paper")
    recording_counts = np.array(
        [paper_model.card["data"]["labels"][label]["recordings"] for label in paper_model.labels]
    )
    assert np.allclose(np.exp(paper_model.head.log_priors), recording_counts / recording_counts.sum())
    for frames in sample_frames:
        rows = compute_cepstra(frames, CepstraSettings())[:, None]
        log_joint = np.log(recording_counts)
        for index, mixture in enumerate(paper_model.encoder.mixtures):
            log_densities = norm.logpdf(rows, mixture.means, np.sqrt(mixture.variances)).sum(axis=2)
            log_joint[index] += logsumexp(log_densities, b=mixture.weights, axis=1).sum()
        assert paper_model.predict_frames(frames).label == paper_model.labels[log_joint.argmax()]


@pytest.mark.parametrize("method", ["gmm", "fisher-svm"])
def test_random_labels_score_at_chance(table, tmp_path, method):
    rows = read_rows(table)
    groups = list(dict.fromkeys(row["group"] for row in rows))
    for row in rows:
        row.update(path=table.parent / row["path"], label="ab"[groups.index(row["group"]) % 2])
    chance_model = train(
        write_label_table(tmp_path / "table.csv", rows), method=method, settings={"components": 8}, workers=1
    )
    assert chance_model.card["scores"]["balanced_accuracy"] < 0.7


@pytest.fixture
def synthetic_rows(tmp_path):
    return write_recordings(tmp_path, {"a": "hiss", "b": "hum"}, group_count=2, duration_s=0.5)


def test_skipped_rows_are_reported(synthetic_rows, tmp_path, data_directory, caplog):
    write_wav(tmp_path / "silent.wav", np.zeros(8000))
    shutil.copy(data_directory / "awkward/cases/error_page.mp3", tmp_path)
    unusable_rows = [
        {"path": name, "label": "a", "group": "x"} for name in ("missing.wav", "silent.wav", "error_page.mp3")
    ]
    card = train(
        write_label_table(tmp_path / "table.csv", synthetic_rows + unusable_rows),
        settings=SMALL_SETTINGS,
        workers=1,
    ).card
    assert [(entry["row"], entry["status"]) for entry in card["left_out"]] == [
        (10, "unreadable"),
        (11, "silent"),
        (12, "undecodable"),
    ]
    assert (card["left_out_count"], card["data"]["recordings"]) == (3, 8)
    assert "3 recordings" in caplog.text
    assert "silent.wav" in caplog.text


def invalidate_paths(rows):
    """Return `rows` with paths that do not exist."""
    return [row | {"path": row["path"] + ".missing"} for row in rows]


UNUSABLE_TABLES = {
    "no column": (lambda rows: [{"path": row["path"], "color": "red"} for row in rows], "label"),
    "one class": (lambda rows: rows[:4], "'a'"),
    "one group": (lambda rows: rows[:6], "'b'.*group"),
    "missing class": (lambda rows: rows[:4] + invalidate_paths(rows[4:]), "'b'.*missing"),
    "missing group": (lambda rows: rows[:6] + invalidate_paths(rows[6:]), "'b'.*groups"),
}


@pytest.mark.parametrize("method", ["gmm", "fisher-svm"])
@pytest.mark.parametrize(("transform", "pattern"), UNUSABLE_TABLES.values(), ids=UNUSABLE_TABLES)
def test_unusable_table_raises(synthetic_rows, tmp_path, method, transform, pattern):
    with pytest.raises(UsageError, match=pattern) as error_info:
        train(
            write_label_table(tmp_path / "table.csv", transform(synthetic_rows)),
            method=method,
            out=tmp_path / "a.model",
            workers=1,
        )
    assert "\n" not in str(error_info.value)
    assert not (tmp_path / "a.model").exists()


@pytest.mark.parametrize(
    ("method", "settings"),
    [("gmm", {}), ("fisher-svm", {"few_groups": 0}), ("fisher-svm", {"few_groups": 0, "pooled": True})],
)
def test_suggested_component_count_suffices(synthetic_rows, tmp_path, method, settings):
    options = {
        "labels": write_label_table(tmp_path / "table.csv", synthetic_rows[:5] + synthetic_rows[6:7]),
        "method": method,
        "workers": 1,
    }
    with pytest.raises(UsageError, match=r"components to \d+") as error_info:
        train(settings=settings, **options)
    suggested_count = int(re.search(r"components to (\d+)", str(error_info.value))[1])
    assert train(settings=settings | {"components": suggested_count}, **options).labels == ("a", "b")


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"labels": "missing.csv"}, "missing.csv"),
        ({"labels": "empty"}, "empty"),
        ({"method": "fischer-svm"}, "'fisher-svm'"),
        ({"preset": "papers"}, "'paper'"),
        ({"settings": {"svm": {"kernal": "gaussian"}}}, "'kernel'"),
        ({"settings": {"svm": {"widths": []}}}, "widths"),
        ({"settings": {"svm": {"widths": [1e-12]}}}, "widths"),
        ({"settings": {"components": 0}}, "components"),
        ({"settings": {"em": {"frames": 50}}}, "em.frames"),
        ({"settings": {"encoder": "broken.model"}}, "broken.model"),
        ({"extend": "broken.model"}, "broken.model"),
        ({"only": "speech"}, "TASK=LABEL"),
        ({"task": "status"}, "'status'"),
        ({"out": "broken.model/new.model"}, "broken.model"),
        ({"scheduler": "missing.json"}, "missing.json"),
    ],
)
def test_invalid_argument_raises_before_decoding(table, tmp_path, monkeypatch, options, pattern):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.model").write_bytes(b"PK\3\4 and no more")
    with pytest.raises(UsageError, match=pattern) as error_info:
        train(**{"labels": table, "store": "store"} | options)
    assert "\n" not in str(error_info.value)
    assert not (tmp_path / "store/training").exists()


def test_worker_error_reaches_client(synthetic_rows, tmp_path, client):
    with pytest.raises(UsageError, match=r"^.*'[ab]'.*components.*$"):
        train(
            write_label_table(tmp_path / "table.csv", synthetic_rows),
            method="gmm",
            store=tmp_path / "store",
            client=client,
        )


def test_unreachable_scheduler_raises(table, monkeypatch):
    monkeypatch.setattr(connect, "CONNECT_TIMEOUT_S", 0.2)
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"
        with pytest.raises(TransientError, match=address):
            train(table, scheduler=address)
