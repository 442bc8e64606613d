"""Grouped cross-validation folds, and classification metrics as JSON-compatible values."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support, recall_score
from sklearn.model_selection import StratifiedGroupKFold

from earsift.arrays import BoolArray, FloatArray, IntArray

FOLD_COUNT = 5
CALIBRATION_BIN_COUNT = 10
BOOTSTRAP_RESAMPLE_COUNT = 1000
_BUCKETS_PER_FOLD = 40  # for each label; a bucket is a set of groups that is assigned to a fold as one


def assign_grouped_folds(
    y_true: IntArray, groups: ArrayLike, seed: int, fold_count: int = FOLD_COUNT
) -> IntArray:
    """Return a fold index for each sample. Folds are stratified by label, and never split a group."""
    _, first_samples, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    group_count = len(first_samples)
    group_labels = y_true[first_samples]

    # StratifiedGroupKFold loops over groups in Python, so each label's groups are shuffled into a bounded
    # number of buckets.
    shuffle_keys = np.random.default_rng(seed).random(group_count)
    group_ranks = np.argsort(np.lexsort([shuffle_keys, group_labels]))
    buckets_per_label = _BUCKETS_PER_FOLD * fold_count
    buckets = (group_ranks % buckets_per_label + group_labels * buckets_per_label)[group_indices]

    folds = np.zeros(len(y_true), np.int64)
    split_count = min(fold_count, group_count, int(np.bincount(y_true, minlength=1).max()))
    if split_count > 1:
        # The splitter warns about labels that have fewer samples than there are folds.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            splits = StratifiedGroupKFold(split_count).split(y_true, y_true, buckets)
            for fold, (_, test_indices) in enumerate(splits):
                folds[test_indices] = fold
    return folds


def compute_metrics(
    y_true: IntArray,
    probabilities: FloatArray,
    labels: Sequence[str],
    *,
    predicted: IntArray | None = None,
    groups: ArrayLike | None = None,
) -> dict[str, Any]:
    """Return all metrics for one or more samples. An undefined metric is None.

    `y_true` and `predicted` are indices into `labels`, and `predicted` defaults to the most probable label.
    The bootstrap resamples whole `groups`; by default, every sample is a group.
    """
    sample_count = len(y_true)
    if predicted is None:
        predicted = probabilities[:, : len(labels)].argmax(axis=1)
    if groups is None:
        groups = np.arange(sample_count)
    confidences = probabilities[np.arange(sample_count), predicted]
    label_indices = np.arange(len(labels))
    confusion = confusion_matrix(y_true, predicted, labels=label_indices).tolist()
    class_metrics = precision_recall_fscore_support(
        y_true, predicted, labels=label_indices, average=None, zero_division=np.nan
    )
    curve = compute_calibration_curve(confidences, y_true == predicted)
    total_gap = sum(point["items"] * abs(point["accuracy"] - point["confidence"]) for point in curve)
    return {
        "items": sample_count,  # throughout the metrics, "items" is a sample count
        "accuracy": float(np.mean(y_true == predicted)),
        "balanced_accuracy": compute_balanced_accuracy(y_true, predicted),
        "classes": {
            label: _format_class_metrics(*values)
            for label, *values in zip(labels, *class_metrics, strict=True)
        },
        "confusion": {
            label: dict(zip(labels, counts, strict=True))
            for label, counts in zip(labels, confusion, strict=True)
        },
        "calibration_error": total_gap / sample_count,
        "calibration_curve": curve,
        "intervals": compute_confidence_intervals(y_true, predicted, groups),
    }


def compute_balanced_accuracy(y_true: IntArray, predicted: IntArray) -> float:
    """Return the mean recall over the labels that occur in `y_true`."""
    return float(recall_score(y_true, predicted, labels=np.unique(y_true), average="macro"))


def _format_class_metrics(precision: float, recall: float, f1: float, support: int) -> dict[str, Any]:
    formatted: dict[str, Any] = {"items": int(support)}
    for name, value in {"precision": precision, "recall": recall, "f1": f1}.items():
        formatted[name] = None if np.isnan(value) else float(value)
    return formatted


def compute_calibration_curve(confidences: FloatArray, is_correct: BoolArray) -> list[dict[str, Any]]:
    """Return the mean confidence, the accuracy and the sample count of each non-empty confidence bin."""
    bins = np.minimum((confidences * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    return [
        {
            "confidence": float(confidences[bins == index].mean()),
            "accuracy": float(is_correct[bins == index].mean()),
            "items": int(np.sum(bins == index)),
        }
        for index in np.unique(bins)
    ]


def compute_confidence_intervals(
    y_true: IntArray, predicted: IntArray, groups: ArrayLike
) -> dict[str, list[float] | None]:
    """Return 95% percentile intervals from a bootstrap over `groups`, or None for a single group."""
    unique_groups, group_indices = np.unique(np.asarray(groups), return_inverse=True)
    group_count = len(unique_groups)
    if group_count < 2:
        return {"accuracy": None, "balanced_accuracy": None}

    is_correct = y_true == predicted
    if is_correct.all() or not is_correct.any():
        # Every resample would be identical, so use the Clopper-Pearson interval, with a trial per group.
        bound = 0.025 ** (1 / group_count)
        interval = [bound, 1.0] if is_correct.all() else [0.0, 1 - bound]
        return {"accuracy": interval, "balanced_accuracy": interval}

    present_labels, label_indices = np.unique(y_true, return_inverse=True)
    counts = np.zeros((2, group_count, len(present_labels)))  # all samples, then the correct ones
    np.add.at(counts[0], (group_indices, label_indices), 1)
    np.add.at(counts[1], (group_indices, label_indices), is_correct)
    overall_recalls = counts[1].sum(axis=0) / counts[0].sum(axis=0)

    rng = np.random.default_rng(0)
    resampled_metrics = np.empty((2, BOOTSTRAP_RESAMPLE_COUNT))
    for resample in range(BOOTSTRAP_RESAMPLE_COUNT):
        multiplicities = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
        totals, correct = multiplicities @ counts
        # A label that is absent from the resample keeps its overall recall, so that it stays in the mean.
        recalls = np.divide(correct, totals, out=overall_recalls.copy(), where=totals > 0)
        resampled_metrics[:, resample] = correct.sum() / totals.sum(), recalls.mean()
    accuracy_interval, balanced_interval = np.percentile(resampled_metrics, [2.5, 97.5], axis=1).T.tolist()
    return {"accuracy": accuracy_interval, "balanced_accuracy": balanced_interval}


def find_threshold(confidences: FloatArray, is_correct: BoolArray, precision: float) -> dict[str, Any] | None:
    """Return the lowest confidence threshold that achieves `precision`, or None if none does."""
    order = np.argsort(-confidences, kind="stable")
    sorted_confidences = confidences[order]
    selected_counts = np.arange(1, len(order) + 1)
    precisions = np.cumsum(is_correct[order]) / selected_counts
    # A threshold cannot separate samples of equal confidence.
    is_last_of_tie = sorted_confidences > np.append(sorted_confidences[1:], -np.inf)
    candidates = np.flatnonzero((precisions >= precision) & is_last_of_tie)
    if not len(candidates):
        return None
    index = candidates[-1]
    return {
        "confidence": float(sorted_confidences[index]),
        "precision": float(precisions[index]),
        "items": int(selected_counts[index]),
    }
