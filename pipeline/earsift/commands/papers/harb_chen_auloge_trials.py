"""One trial of Harb, Chen and Auloge: split by speaker or artist, fit a mixture of experts, and test it."""

import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from earsift.arrays import FloatArray, IntArray
from earsift.audio.features.frames import FRAMES_PER_SECOND
from earsift.audio.features.windows import compute_gaussian_features, compute_window_starts
from earsift.commands.dataset.examples import Examples
from earsift.commands.papers.experiment import TrialResult
from earsift.errors import UsageError
from earsift.models.experts.fitting import ExpertsHyperparameters, LabeledWindows, fit_experts
from earsift.models.experts.mixture import CombinationRule

_MAX_TRAINING_FRACTION = 2 / 3  # of a class that is too small for the paper's durations


@dataclass(frozen=True)
class ProtocolDurations:
    """The durations of an experiment. Windows last 1 s and do not overlap, so these are window counts too."""

    training_s: int  # per class
    test_s: int  # per class
    decisions_s: tuple[int, ...]  # the durations over which posteriors are averaged


def split_examples(
    examples: Examples, durations: ProtocolDurations, *, seed: int, repeat: int
) -> tuple[IntArray, IntArray]:
    """Return training and test indices, taking groups in random order until each class has its duration.

    No group is in both sets. Training examples are ordered by source and then by group, so that adjacent
    examples are acoustically similar, as in the paper's broadcasts.
    """
    rng = np.random.default_rng([seed, repeat])
    group_ranks = rng.permutation(examples.group.max() + 1)[examples.group]
    shuffled = np.argsort(group_ranks, kind="stable")
    shuffled = shuffled[examples.is_usable[shuffled]]
    indices_by_class = [shuffled[examples.label[shuffled] == label] for label in range(len(examples.labels))]

    training_by_class = []
    for indices in indices_by_class:
        training_s = min(durations.training_s, _MAX_TRAINING_FRACTION * examples.duration_s[indices].sum())
        reserved_test_group = examples.group[indices[-1]]
        candidates = indices[examples.group[indices] != reserved_test_group]
        training_by_class.append(_take_duration(examples, candidates, training_s))
    training = np.concatenate(training_by_class)

    is_unseen = ~np.isin(examples.group, examples.group[training])
    test_by_class = [
        _take_duration(examples, indices[is_unseen[indices]], durations.test_s)
        for indices in indices_by_class
    ]
    for label, class_training, class_test in zip(
        examples.labels, training_by_class, test_by_class, strict=True
    ):
        if len(class_training) == 0 or len(class_test) == 0:
            raise UsageError(f"label {label!r} has too few groups for disjoint training and test sets")
    return training[np.argsort(examples.source[training], kind="stable")], np.concatenate(test_by_class)


def _take_duration(examples: Examples, indices: IntArray, duration_s: float) -> IntArray:
    """Return the shortest prefix of `indices` that has `duration_s` windows, or all of them."""
    # The last frame of a window extends 16 ms past its end.
    window_counts = np.maximum(np.floor(examples.duration_s[indices] - 0.02), 1)
    preceding_counts = window_counts.cumsum() - window_counts
    return indices[preceding_counts < duration_s]


def _compute_windows(examples: Examples, indices: IntArray, max_windows_per_class: int) -> LabeledWindows:
    """Return the piecewise Gaussian features of the examples at `indices`, in that order."""
    selected = examples.select(np.isin(np.arange(len(examples.is_usable)), indices))
    block_features = defaultdict(list)
    for partition in examples.partitions:
        for example_index, frames in selected.read_blocks(partition):
            starts = compute_window_starts(len(frames), FRAMES_PER_SECOND, FRAMES_PER_SECOND)
            block_features[example_index].append(compute_gaussian_features(frames, starts, FRAMES_PER_SECOND))
    features = [np.concatenate(block_features[index])[:max_windows_per_class] for index in indices]
    window_examples = np.repeat(indices, [len(example_features) for example_features in features])
    labels = examples.label[window_examples]
    class_count = len(examples.labels)
    running_counts = np.eye(class_count, dtype=int)[labels].cumsum(axis=0)
    rank_in_class = running_counts[np.arange(len(labels)), labels]  # starts at 1
    windows = LabeledWindows(np.concatenate(features), labels, examples.group[window_examples], class_count)
    return windows[rank_in_class <= max_windows_per_class]


def compute_split_windows(
    examples: Examples, durations: ProtocolDurations, seed: int, repeat: int
) -> tuple[LabeledWindows, LabeledWindows]:
    """Return the training and test windows that all trials of `repeat` share."""
    training, test = split_examples(examples, durations, seed=seed, repeat=repeat)
    return (
        _compute_windows(examples, training, durations.training_s),
        _compute_windows(examples, test, durations.test_s),
    )


def compute_recalls(posteriors: FloatArray, test: LabeledWindows, decision_s: int) -> list[float]:
    """Return each class's recall when a decision averages `decision_s` consecutive windows of one group.

    A group's trailing windows that do not fill a decision are dropped, unless the class has no full decision.
    """
    recalls = []
    for label in range(test.class_count):
        indices = np.flatnonzero(test.labels == label)
        indices_by_group = np.split(indices, np.flatnonzero(np.diff(test.groups[indices])) + 1)
        full_decisions = [
            group_indices[start : start + decision_s]
            for group_indices in indices_by_group
            for start in range(0, len(group_indices) - decision_s + 1, decision_s)
        ]
        decisions = full_decisions or indices_by_group
        is_correct = [posteriors[decision].sum(axis=0).argmax() == label for decision in decisions]
        recalls.append(float(np.mean(is_correct)))
    return recalls


def run_experts_trial(
    windows: tuple[LabeledWindows, LabeledWindows],
    durations: ProtocolDurations,
    hyperparameters: ExpertsHyperparameters,
    seed: int,
    *,
    repeat: int,
    **overrides: Any,
) -> TrialResult:
    """Fit a mixture with `overrides` applied to `hyperparameters`, and test every combination rule."""
    training, test = windows
    start_cpu_s = time.thread_time()
    mixture = fit_experts(training, replace(hyperparameters, **overrides), seed + 1000 * repeat)
    training_cpu_s = time.thread_time() - start_cpu_s
    recalls_by_rule = {}
    for rule in get_args(CombinationRule):
        combined_mixture = replace(mixture, combination=rule)
        posteriors = combined_mixture.predict_proba(test.features)
        recalls_by_rule[rule] = {
            str(decision_s): compute_recalls(posteriors, test, decision_s)
            for decision_s in durations.decisions_s
        }
    return {
        "recalls": recalls_by_rule,
        "weights": mixture.weights.tolist(),
        "training_cpu_s": training_cpu_s,
        "training_s": np.bincount(training.labels).tolist(),
        "test_s": np.bincount(test.labels).tolist(),
    }
