"""`evaluate` with a rule-based model, whose scores can be computed by hand.

A passage is a window of frames that a model scores independently. The encoder maps each passage to a vector,
and the head maps that vector to probabilities.
"""

import json
from dataclasses import dataclass, replace
from typing import override

import numpy as np
import pytest

from earsift.commands.evaluate import evaluate
from earsift.errors import UsageError
from earsift.models.base import Encoder, Gate, Head
from earsift.models.model import Model
from earsift.sources.member import compute_recording_id
from tests.synthetic_datasets import synthesize_signal, write_label_table, write_wav


@dataclass(frozen=True)
class BrightnessEncoder(Encoder):
    passage_frames: int = 100

    def encode(self, passages):
        return np.array([[frames[:, 30:].mean() - frames[:, :4].mean()] for frames in passages], np.float32)


@dataclass(frozen=True)
class ThresholdHead(Head):
    """Predicts "noise" with probability 0.9 for hiss, and "tone" with probability 0.7 for hum."""

    def predict(self, vectors):
        return np.where(vectors > -20, [0.9, 0.1], [0.3, 0.7])


@dataclass(frozen=True)
class SeededHead(ThresholdHead):
    @override
    def select_label(self, outputs, label_count, seed):
        return seed % label_count


MODEL = Model(
    "kind", ("noise", "tone"), "rule", BrightnessEncoder(), ThresholdHead(), only=Gate("content", "speech")
)
# (synthetic signal, label, source). No file is written where the signal is None.
ROWS = [
    ("hiss", "noise", "x"),
    ("hiss", "noise", "x"),
    ("hiss", "noise", "x"),
    ("hiss", "TONE", "y"),
    ("hum", "TONE", "x"),
    ("hum", "noise", "y"),
    ("hum", "bird", "y"),
    ("silence", "noise", "y"),
    (None, "noise", "y"),
]


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    directory = tmp_path_factory.mktemp("evaluate")
    rng = np.random.default_rng(0)
    for index, (kind, _, _) in enumerate(ROWS):
        if kind:
            write_wav(directory / f"{index}.wav", synthesize_signal(kind, 2.5, rng))
    rows = [
        {"path": f"{index}.wav", "label": label, "source": source}
        for index, (_, label, source) in enumerate(ROWS)
    ]
    return write_label_table(directory / "kinds.csv", rows)


@pytest.fixture(scope="module")
def scores(table):
    return json.loads(json.dumps(evaluate(table, model=MODEL, by="Source", precision=0.75, workers=1)))


def test_scores_ignore_gate_and_label_case(scores):
    assert scores["confusion"] == {"noise": {"noise": 3, "tone": 1}, "tone": {"noise": 1, "tone": 1}}
    assert scores["balanced_accuracy"] == pytest.approx((3 / 4 + 1 / 2) / 2)
    assert scores["calibration_error"] == pytest.approx((4 * 0.15 + 2 * 0.2) / 6)


def test_skipped_rows_are_listed(scores):
    actual = [(entry["row"], entry["status"]) for entry in scores["left_out"]]
    assert actual == [(8, "unknown_label"), (9, "silent"), (10, "unreadable")]
    assert scores["unknown_labels"] == {"bird": 1}


def test_scores_by_column(scores):
    actual = {
        value: (value_scores["items"], value_scores["accuracy"])
        for value, value_scores in scores["by"]["values"].items()
    }
    assert actual == {"x": (4, 1), "y": (2, 0)}


def test_mistakes_are_sorted_by_confidence(scores, table):
    actual = [
        (mistake["uri"], mistake["label"], mistake["predicted"], mistake["confidence"])
        for mistake in scores["mistakes"]
    ]
    assert actual == [
        (str(table.parent / "3.wav"), "tone", "noise", 0.9),
        (str(table.parent / "5.wav"), "noise", "tone", 0.7),
    ]


def test_thresholds_reach_precision(scores):
    assert scores["threshold"]["overall"] == {"confidence": 0.9, "precision": 0.75, "items": 4, "recall": 0.5}
    assert scores["threshold"]["labels"]["noise"]["recall"] == 0.75
    assert scores["threshold"]["labels"]["tone"] is None


def test_random_choice_is_seeded_by_recording_id(table):
    recording_ids = [compute_recording_id(str(table.parent / f"{index}.wav"), None, 0) for index in range(6)]
    seeded_labels = [int(hex_id[:8], 16) % 2 for hex_id in recording_ids]
    scores = evaluate(table, model=replace(MODEL, head=SeededHead()), workers=1)
    expected_mistakes = {
        index for index, label in enumerate([0, 0, 0, 1, 1, 0]) if seeded_labels[index] != label
    }
    assert {mistake["row"] - 2 for mistake in scores["mistakes"]} == expected_mistakes


def test_single_class_table(table):
    assert evaluate(table, model=MODEL, where=["label=noise"], workers=1)["balanced_accuracy"] == 0.75


def test_parallel_matches_serial(table, scores, client, tmp_path):
    assert evaluate(table, model=MODEL, by="source", precision=0.75, client=client, store=tmp_path) == scores


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"by": "sorce"}, "'source'"),
        ({"precision": 95}, "precision"),
        ({"where": ["label=bird"]}, "'bird'"),
        ({"where": ["source=y", "label=noise", "path!=5.wav"]}, "line 9"),
    ],
)
def test_invalid_argument_raises(table, options, pattern):
    with pytest.raises(UsageError, match=pattern):
        evaluate(table, model=MODEL, workers=1, **options)
