"""Duplicate recordings in a label table must not leak between folds or splits."""

import re
import shutil

import numpy as np
import pytest
import soundfile

import earsift
from earsift.cluster.runner import Runner
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.duplicates import merge_duplicate_groups
from earsift.commands.dataset.extract import extract_examples
from earsift.sources.labels import read_labels

TRAIN_OPTIONS = {"method": "gmm", "settings": {"components": 2}, "workers": 1}


@pytest.fixture
def write_labels(clips, tmp_path):
    def write_rows(rows):
        """Copy the clips and write a table. Each row is (clip directory, clip index, label, group, split)."""
        lines = ["path,label,group,split"]
        for row_index, (clip_directory, index, *cells) in enumerate(rows):
            clip = clips[clip_directory][index]
            copy = shutil.copy(clip, tmp_path / f"{row_index}{clip.suffix}")
            lines.append(",".join(map(str, (copy, *cells))))
        (tmp_path / "labels.csv").write_text("\n".join(lines))
        return tmp_path / "labels.csv"

    return write_rows


DISTINCT_ROWS = [
    (clip_directory, index, clip_directory, f"{clip_directory}{index}", "train")
    for clip_directory in ("speech", "music")
    for index in range(3)
]


@pytest.mark.parametrize("seed", range(3))
def test_duplicates_and_groups_share_a_fold(write_labels, tmp_path, seed):
    clip_indices, groups = np.random.default_rng(seed).integers(16, size=(2, 14))
    rows = [("other", index, "a", group, "") for index, group in zip(clip_indices, groups, strict=True)]
    table = read_labels(write_labels(rows))
    for _ in ("decoded", "cached"):
        examples, _ = extract_examples(table, TaskContext(Runner(), str(tmp_path)), relative_cost=0)
        folds = merge_duplicate_groups(examples, table).assign_folds(seed).fold
        must_share_fold = (clip_indices[:, None] == clip_indices) | (groups[:, None] == groups)
        assert (folds[:, None] == folds)[must_share_fold].all()
        assert len(set(folds)) > 1


def test_conflicting_labels_warning(write_labels, caplog):
    labels = write_labels([*DISTINCT_ROWS, ("speech", 0, "music", "group-a", "train")])
    assert earsift.train(labels, **TRAIN_OPTIONS).card["data"]["groups"] == 6
    earsift.evaluate(labels, model="content", workers=1)
    assert len(re.findall(r"'music'.*line 8.*'speech'.*line 2", caplog.text)) == 2


def test_duplicate_in_another_container(tmp_path):
    noise = np.random.default_rng(0).integers(-900, 900, 16_000, np.int16)
    for name in ("a.wav", "b.flac"):
        soundfile.write(tmp_path / name, noise, 16_000)
    (tmp_path / "labels.csv").write_text("path,label\na.wav,other\nb.flac,other\n")
    scores = earsift.evaluate(tmp_path / "labels.csv", model="content", workers=1)
    assert (scores["items"], scores["intervals"]["accuracy"]) == (2, None)  # one group gives no interval


def test_duplicate_of_test_row_is_skipped(write_labels):
    labels = write_labels(
        [*DISTINCT_ROWS, ("music", 1, "music", "group-a", "test"), ("music", 5, "music", "group-b", "test")]
    )
    (entry,) = earsift.train(labels, where=["split=train"], **TRAIN_OPTIONS).card["left_out"]
    assert (entry["row"], entry["status"]) == (6, "copy")
    assert "line 8" in entry["error"]
