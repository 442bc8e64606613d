"""Classification metrics, confidence intervals, thresholds and cross-validation folds."""

import json

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as reference

from earsift.models import validation


@pytest.mark.parametrize("seed", range(3))
def test_metrics_match_sklearn(seed):
    rng = np.random.default_rng(seed)
    y_true = rng.integers(3, size=80)
    probabilities = rng.dirichlet(np.ones(3), 80)
    predicted = probabilities.argmax(axis=1)
    metrics = json.loads(json.dumps(validation.compute_metrics(y_true, probabilities, "abc")))
    assert metrics["accuracy"] == pytest.approx(reference.accuracy_score(y_true, predicted))
    assert metrics["balanced_accuracy"] == pytest.approx(reference.balanced_accuracy_score(y_true, predicted))
    counts = [list(row.values()) for row in metrics["confusion"].values()]
    assert counts == reference.confusion_matrix(y_true, predicted).tolist()
    actual = [
        [class_metrics[key] for class_metrics in metrics["classes"].values()]
        for key in ("precision", "recall", "f1", "items")
    ]
    np.testing.assert_allclose(
        actual, reference.precision_recall_fscore_support(y_true, predicted, average=None)
    )


def test_absent_class_has_no_recall():
    metrics = validation.compute_metrics(np.array([0, 1]), np.eye(3)[:2], "abc")
    assert metrics["balanced_accuracy"] == 1
    assert metrics["classes"]["c"] == {"items": 0, "precision": None, "recall": None, "f1": None}


def test_calibration_error():
    probabilities = np.array([[1.0, 0.0]] * 4 + [[0.65, 0.35]] * 2)
    metrics = validation.compute_metrics(np.array([0, 0, 0, 1, 0, 0]), probabilities, "ab")
    assert metrics["calibration_error"] == pytest.approx((4 * 0.25 + 2 * 0.35) / 6)
    assert [point["items"] for point in metrics["calibration_curve"]] == [2, 4]


def test_confidence_is_of_predicted_label():
    metrics = validation.compute_metrics(np.array([1]), np.array([[0.7, 0.3]]), "ab", predicted=np.array([1]))
    assert metrics["calibration_curve"] == [{"confidence": 0.3, "accuracy": 1.0, "items": 1}]


def test_intervals_depend_on_group_count():
    y_true = np.zeros(400, int)
    predicted = (np.arange(400) < 80).astype(int)
    low, high = validation.compute_confidence_intervals(y_true, predicted, np.arange(400))["accuracy"]
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(0.8 * 0.2 / 400), rel=0.15)
    low, high = validation.compute_confidence_intervals(y_true, predicted, np.arange(400) // 4)["accuracy"]
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(0.8 * 0.2 / 100), rel=0.15)
    assert validation.compute_confidence_intervals(y_true, predicted, np.zeros(400))["accuracy"] is None


def test_constant_prediction_has_balanced_accuracy_half():
    y_true = np.repeat([0, 0, 0, 1], 5)
    intervals = validation.compute_confidence_intervals(y_true, np.zeros_like(y_true), np.arange(20) // 5)
    assert intervals["balanced_accuracy"] == [0.5, 0.5]


@pytest.mark.parametrize(("predicted_label", "correct_group_count"), [(0, 30), (1, 0)])
def test_all_correct_or_wrong_uses_exact_interval(predicted_label, correct_group_count):
    result = validation.compute_confidence_intervals(
        np.zeros(90, int), np.full(90, predicted_label), np.arange(90) // 3
    )
    expected = binomtest(correct_group_count, 30).proportion_ci()
    assert result["accuracy"] == pytest.approx(list(expected))


@pytest.mark.parametrize("seed", range(20))
def test_threshold_is_lowest_with_precision(seed):
    rng = np.random.default_rng(seed)
    confidence = rng.integers(5, 11, size=12) / 10
    is_correct = rng.random(12) < 0.7
    valid_thresholds = [value for value in confidence if is_correct[confidence >= value].mean() >= 0.8]
    result = validation.find_threshold(confidence, is_correct, 0.8)
    if valid_thresholds:
        assert result["confidence"] == min(valid_thresholds)
    else:
        assert result is None


@pytest.mark.parametrize("group_count", [60, 3000])
@pytest.mark.parametrize("seed", range(5))
def test_folds_are_grouped_and_stratified(seed, group_count):
    groups = np.random.default_rng(seed).integers(group_count, size=8 * group_count)
    folds = validation.assign_grouped_folds(groups % 3, groups, seed)
    assert len(set(zip(groups, folds, strict=True))) == len(set(groups))
    counts = np.bincount(3 * folds + groups % 3)
    assert len(counts) == 15
    assert counts.min() > 0.6 * counts.max()
    assert not np.array_equal(folds, validation.assign_grouped_folds(groups % 3, groups, seed + 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("majority_count", [2, 5000])
def test_rare_class_spans_two_folds(majority_count):
    labels = np.repeat([0, 1], [2, majority_count])
    assert len(set(validation.assign_grouped_folds(labels, np.arange(len(labels)), 0)[:2])) == 2


@pytest.mark.parametrize("sample_count", [0, 1, 9])
def test_single_group_gives_one_fold(sample_count):
    folds = validation.assign_grouped_folds(np.arange(sample_count) % 2, np.zeros(sample_count), 0)
    assert folds.tolist() == [0] * sample_count
