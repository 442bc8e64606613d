import csv
import dataclasses
import re
from typing import NamedTuple

import numpy as np
import pytest

import earsift
from earsift import storage
from earsift.jobs import promote
from earsift.jobs.promotion_criteria import (
    compute_promotion_metrics,
    find_incompatibility,
    find_insufficient_gain,
)
from earsift.models import validation
from earsift.models.base import Gate
from tests.support import run_earsift

PERMUTED_LABELS = {"speech": "music", "music": "other", "other": "speech"}


class JobOutcome(NamedTuple):
    retrained: bool
    promoted: bool
    classified_count: int


PROMOTED = JobOutcome(retrained=True, promoted=True, classified_count=12)
REJECTED = JobOutcome(retrained=True, promoted=False, classified_count=0)
CACHED_PROMOTION = JobOutcome(retrained=False, promoted=True, classified_count=0)
CACHED_REJECTION = JobOutcome(retrained=False, promoted=False, classified_count=0)


def write_labels(data, path, *, permute_train_labels=False):
    with (data / "clips" / "labels.csv").open() as source, path.open("w") as target:
        writer = csv.writer(target)
        writer.writerow(["path", "label", "group", "split"])
        for row in csv.DictReader(source):
            label = row["label"]
            if permute_train_labels and row["split"] == "train":
                label = PERMUTED_LABELS[label]
            writer.writerow([data / "clips" / row["path"], label, row["group"], row["split"]])


@pytest.fixture
def job_path(data_directory, crawl, tmp_path):
    write_labels(data_directory, tmp_path / "labels.csv")
    (tmp_path / "job.toml").write_text(
        """
        store = "store"
        workers = 1
        promote = {labels = "labels.csv", where = "split=test"}
        classify = {inputs = "crawl", models = "current.model"}
        [train]
        labels = "labels.csv"
        where = "split=train"
        method = "gmm"
        task = "kind"
        out = "current.model"
        settings = {components = 2}
        """
    )
    return tmp_path / "job.toml"


def run_job(job_path):
    results = earsift.run(job_path)
    decision = results["promote"]
    return JobOutcome(decision["retrained"], decision["promoted"], results["classify"].summary["classified"])


def test_changed_labels_retrain_and_promote_only_better_model(job_path, data_directory, tmp_path):
    labels_path = tmp_path / "labels.csv"
    correct_labels = labels_path.read_text()
    write_labels(data_directory, labels_path, permute_train_labels=True)
    assert run_job(job_path) == PROMOTED
    assert run_job(job_path) == CACHED_PROMOTION

    # The candidate is better, but a test recording is unreadable, so it is rejected on every run.
    unreadable_row = (
        correct_labels.splitlines()[-1].replace(str(data_directory), "/unmounted").replace("train", "test")
    )
    labels_path.write_text(correct_labels + unreadable_row)
    assert run_job(job_path) == REJECTED
    assert run_job(job_path) == REJECTED
    labels_path.write_text(correct_labels)
    assert run_job(job_path) == PROMOTED

    write_labels(data_directory, labels_path, permute_train_labels=True)
    assert run_job(job_path) == REJECTED
    assert run_job(job_path) == CACHED_REJECTION
    decision = earsift.status(tmp_path / "store")["runs"][2]["decision"]
    assert decision["candidate"]["balanced_accuracy"] < decision["current"]["balanced_accuracy"]
    assert decision["current"]["model"] == earsift.load_model(tmp_path / "current.model").name

    job_path.write_text(job_path.read_text().replace("split=test", "split=train"))
    with pytest.raises(earsift.UsageError, match=r"\[promote\].*\[train\]"):
        run_job(job_path)


def test_candidate_without_music_background_is_rejected(job_path, tmp_path, monkeypatch):
    monkeypatch.setattr(promote, "find_insufficient_gain", lambda *metrics: None)
    job_path.write_text(job_path.read_text().replace("kind", "content"))
    assert not earsift.run(job_path)["promote"]["promoted"]
    assert earsift.load_model(tmp_path / "current.model").name == earsift.load_model("content").name
    assert "music_background" in run_earsift("status", tmp_path / "store").stdout


def test_job_continues_after_rejecting_disjoint_labels(job_path, tmp_path):
    run_job(job_path)
    labels_path = tmp_path / "labels.csv"
    labels_path.write_text(re.sub(",(speech|music|other),", r",new_\1,", labels_path.read_text()))
    results = earsift.run(job_path)
    assert "music, other, speech" in results["promote"]["reason"]
    assert results["classify"].complete


@pytest.mark.parametrize(
    ("changed_fields", "expected_name"),
    [
        ({"labels": ("music", "noise", "speech")}, "other"),
        ({"labels": ("music", "other", "Speech")}, "speech"),
        ({"only": Gate("gender", "male")}, "`only`"),
        ({"task": "kind"}, "kind"),
    ],
)
def test_candidate_must_provide_every_current_output(changed_fields, expected_name):
    current = earsift.load_model("content")
    assert expected_name in find_incompatibility(dataclasses.replace(current, **changed_fields), current)
    with_extra_label = dataclasses.replace(current, labels=(*current.labels, "song"))
    assert find_incompatibility(with_extra_label, current) is None


def compute_binary_metrics(class_sizes, correct_counts):
    true_labels = np.repeat([0, 1], class_sizes)
    is_correct = np.concatenate(
        [np.arange(size) < count for size, count in zip(class_sizes, correct_counts, strict=True)]
    )
    probabilities = np.eye(2)[np.where(is_correct, true_labels, 1 - true_labels)]
    scores = validation.compute_metrics(true_labels, probabilities, "ab")
    return compute_promotion_metrics(scores | {"model": "m", "unknown_labels": {}})


@pytest.mark.parametrize(
    ("class_sizes", "candidate_correct", "current_correct", "is_sufficient"),
    [
        ((20, 20), (20, 20), (20, 20), False),
        ((20, 20), (20, 20), (20, 19), False),
        ((20, 20), (17, 17), (16, 15), False),
        ((500, 1), (500, 1), (500, 0), False),
        ((20, 20), (19, 19), (12, 12), True),
        ((2000, 2000), (1700, 1700), (1600, 1500), True),
    ],
)
def test_gain_must_exceed_margin_of_error(class_sizes, candidate_correct, current_correct, is_sufficient):
    candidate_metrics = compute_binary_metrics(class_sizes, candidate_correct)
    current_metrics = compute_binary_metrics(class_sizes, current_correct)
    assert (find_insufficient_gain(candidate_metrics, current_metrics) is None) == is_sufficient


def test_corrupt_decision_is_logged_and_recomputed(job_path, tmp_path, caplog):
    run_job(job_path)
    [decision_path] = (tmp_path / "store" / "decisions").iterdir()
    for content in (b"", b"[1]", decision_path.read_bytes().replace(b'"promoted"', b'"p"')):
        caplog.clear()
        decision_path.write_bytes(content)
        assert run_job(job_path) == REJECTED
        assert str(decision_path) in caplog.text
    assert run_job(job_path) == CACHED_REJECTION


def test_usage_error_while_reading_decision_propagates(job_path, monkeypatch):
    run_job(job_path)
    read_json = storage.read_json

    def fail_for_decisions(url):
        if "/decisions/" in url:
            raise earsift.UsageError(f"cannot read {url}")
        return read_json(url)

    monkeypatch.setattr(storage, "read_json", fail_for_decisions)
    with pytest.raises(earsift.UsageError, match="/decisions/"):
        run_job(job_path)
