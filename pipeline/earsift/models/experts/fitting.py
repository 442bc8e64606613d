"""Training a mixture of experts: partitions, weights and expert count (Harb, Chen and Auloge, section 3)."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from sklearn.neural_network import MLPClassifier

from earsift.arrays import BoolArray, FloatArray, IntArray
from earsift.errors import UsageError
from earsift.models.calibration import log_loss
from earsift.models.experts.mixture import MLP, CombinationRule, ExpertMixture, Standardizer
from earsift.models.fisher.em import run_kmeans
from earsift.models.validation import assign_grouped_folds, compute_balanced_accuracy
from earsift.settings import require_setting

Partitioning = Literal["sequential", "kmeans"]
Weighting = Literal["equal", "gate", "novelty", "error"]

MAX_AUTO_EXPERTS = 8  # the upper limit for experts="auto"
_MIN_ERROR_RATE = 0.01
_MAX_BATCH_SIZE = 128
_MIN_STEPS_PER_EPOCH = 16  # so that a small dataset gets enough updates
_LEARNING_RATE = 2e-3


@dataclass(frozen=True)
class ExpertsHyperparameters:
    """The hyperparameters of a mixture of experts. The field names are `--set` keys."""

    experts: int | Literal["auto"] = 3
    partition: Partitioning = "sequential"
    combination: CombinationRule = "sum"
    weighting: Weighting = "equal"
    units: int = 128  # of the hidden layer
    epochs: int = 15
    penalty: float = 0.01  # the L2 regularization strength
    windows_per_expert: int = 20_000
    balance: bool = True  # predict with equal class priors
    novelty_loss: float = 0.2  # the cross-entropy at which a subset counts as learned
    novelty_epochs: int = 30  # the maximum number of epochs to reach novelty_loss
    tolerance: float = 0.01  # the validation accuracy that experts="auto" may lose for more experts

    def __post_init__(self) -> None:
        for name in ("experts", "units", "epochs", "windows_per_expert", "novelty_epochs"):
            value = getattr(self, name)
            require_setting(value == "auto" or value >= 1, f"{name} must be at least 1")
        for name in ("penalty", "novelty_loss", "tolerance"):
            require_setting(0 <= getattr(self, name) < np.inf, f"{name} must be 0 or more")


@dataclass(frozen=True, eq=False)
class LabeledWindows:
    """Labeled feature windows, in the order that a sequential partition follows."""

    features: FloatArray  # (n_windows, n_features)
    labels: IntArray
    groups: IntArray  # windows of one group are never split between training and validation
    class_count: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, selection: BoolArray | IntArray) -> LabeledWindows:
        return LabeledWindows(
            self.features[selection], self.labels[selection], self.groups[selection], self.class_count
        )

    def subsample(self, max_count: int) -> LabeledWindows:
        """Return at most `max_count` evenly spaced windows."""
        if len(self) <= max_count:
            return self
        return self[np.arange(max_count) * len(self) // max_count]

    def standardize(self, standardizer: Standardizer) -> LabeledWindows:
        """Return a copy with `standardizer` applied to the features."""
        return replace(self, features=standardizer.apply(self.features))

    @property
    def priors(self) -> FloatArray:
        """The class frequencies. An absent class gets 1, so that dividing by them never favors it."""
        counts = np.bincount(self.labels, minlength=self.class_count)
        return np.where(counts, counts, len(self)) / len(self)


def fit_experts(windows: LabeledWindows, settings: ExpertsHyperparameters, seed: int = 0) -> ExpertMixture:
    """Fit a mixture in this process. `train` runs the same steps as separate tasks."""
    if settings.experts == "auto":
        expert_counts = range(1, MAX_AUTO_EXPERTS + 1)
        accuracies = [score_data_fraction(count, windows, settings, seed) for count in expert_counts]
        settings = replace(settings, experts=select_expert_count(accuracies, settings.tolerance))
    trainer = ExpertsTrainer(windows, settings, seed)
    return trainer.assemble([trainer.fit_expert(index) for index in range(len(trainer.subsets))])


class ExpertsTrainer:
    """Standardizes `windows` and partitions them into `subsets`, on which experts train independently."""

    def __init__(self, windows: LabeledWindows, settings: ExpertsHyperparameters, seed: int) -> None:
        self.settings = settings
        self.seed = seed
        self.standardizer = Standardizer.fit(windows.features)
        training = windows.standardize(self.standardizer)
        if settings.weighting == "error":
            training, self.validation = split_validation(training, seed)
        self.priors = training.priors

        expert_count = int(settings.experts)
        if settings.partition == "kmeans":
            n_clusters = min(expert_count, len(training))
            assignments = run_kmeans(training.features, n_clusters, seed % 2**32, n_init=3, max_iter=300)
        else:
            assignments = partition_sequentially(training.labels, expert_count)
        self.subsets = [
            training[assignments == index].subsample(settings.windows_per_expert)
            for index in range(expert_count)
        ]
        if not all(map(len, self.subsets)):
            raise UsageError(f"too few distinct windows ({len(training)}) for experts={expert_count}")

    def fit_expert(self, index: int) -> tuple[MLP, float]:
        """Train an expert on subset `index`, and return it with its unnormalized weight."""
        settings = self.settings
        classifier = fit_mlp(self.subsets[index], settings, self.seed + index)
        expert = _convert_classifier(classifier, self.priors, settings)
        other_subsets = self.subsets[:index] + self.subsets[index + 1 :]
        if settings.weighting == "novelty" and other_subsets:
            return expert, sum(
                count_epochs_to_learn(classifier, subset, settings) for subset in other_subsets
            )
        if settings.weighting == "error":
            error_rate = 1 - _score_expert(expert, self.validation)
            return expert, 1 / max(error_rate, _MIN_ERROR_RATE)
        return expert, 1

    def assemble(self, weighted_experts: Sequence[tuple[MLP, float]]) -> ExpertMixture:
        """Build the mixture from the results of `fit_expert`, and train the gating network if needed."""
        members, weights = zip(*weighted_experts, strict=True)
        gate = None
        if self.settings.weighting == "gate" and len(members) > 1:
            features = np.concatenate([subset.features for subset in self.subsets])
            subset_indices = np.repeat(np.arange(len(members)), [len(subset) for subset in self.subsets])
            gate_windows = LabeledWindows(features, subset_indices, subset_indices, len(members))
            gate = MLP.from_sklearn(fit_mlp(gate_windows, self.settings, self.seed))
        normalized_weights = np.divide(weights, sum(weights))
        return ExpertMixture(self.standardizer, members, normalized_weights, self.settings.combination, gate)


def partition_sequentially(labels: IntArray, expert_count: int) -> IntArray:
    """Return each window's expert index, splitting every class into consecutive runs of equal length."""
    assignments = np.empty(len(labels), int)
    for label in np.unique(labels):
        has_label = labels == label
        window_count = int(has_label.sum())
        assignments[has_label] = np.arange(window_count) * expert_count // window_count
    return assignments


def split_validation(windows: LabeledWindows, seed: int) -> tuple[LabeledWindows, LabeledWindows]:
    """Return training and validation windows. The validation set is one grouped fold."""
    # A label with a single group is assigned to fold 0, so that fold must stay in the training set.
    is_validation = assign_grouped_folds(windows.labels, windows.groups, seed) == 1
    if is_validation.all() or not is_validation.any():
        raise UsageError("weighting=error and experts=auto need a label with recordings from several groups")
    return windows[~is_validation], windows[is_validation]


def fit_single_expert(windows: LabeledWindows, settings: ExpertsHyperparameters, seed: int) -> MLP:
    """Train one expert on `windows`, which must already be standardized."""
    windows = windows.subsample(settings.windows_per_expert)
    return _convert_classifier(fit_mlp(windows, settings, seed), windows.priors, settings)


def score_data_fraction(
    expert_count: int, windows: LabeledWindows, settings: ExpertsHyperparameters, seed: int
) -> float:
    """Return the balanced validation accuracy of an expert trained on 1 / `expert_count` of `windows`."""
    training, validation = split_validation(windows.standardize(Standardizer.fit(windows.features)), seed)
    subset = training[partition_sequentially(training.labels, expert_count) == 0]
    return _score_expert(fit_single_expert(subset, settings, seed), validation)


def select_expert_count(accuracies: Sequence[float], tolerance: float) -> int:
    """Return the largest n for which `accuracies[n - 1]` is within `tolerance` of the best."""
    is_sufficient = np.asarray(accuracies) >= max(accuracies) - tolerance
    return int(np.flatnonzero(is_sufficient)[-1]) + 1


def fit_mlp(windows: LabeledWindows, settings: ExpertsHyperparameters, seed: int) -> MLPClassifier:
    """Train an MLP for exactly `settings.epochs`, with an output for every class, even an absent one."""
    # With an integer seed, every call of partial_fit would shuffle in the same order.
    random_state = np.random.RandomState(np.random.MT19937(seed))
    classifier = MLPClassifier(
        settings.units, alpha=settings.penalty, learning_rate_init=_LEARNING_RATE, random_state=random_state
    )
    for _ in range(settings.epochs):
        _train_epoch(classifier, windows)
    return classifier


def _train_epoch(classifier: MLPClassifier, windows: LabeledWindows) -> None:
    classifier.batch_size = min(_MAX_BATCH_SIZE, -(-len(windows) // _MIN_STEPS_PER_EPOCH))
    classifier.partial_fit(windows.features, windows.labels, classes=np.arange(windows.class_count))


def count_epochs_to_learn(
    classifier: MLPClassifier, windows: LabeledWindows, settings: ExpertsHyperparameters
) -> int:
    """Return the paper's T(E_i, E_j): the epochs until a copy of `classifier` reaches `novelty_loss`."""
    classifier = copy.deepcopy(classifier)
    for epoch in range(1, settings.novelty_epochs):
        _train_epoch(classifier, windows)
        posteriors = MLP.from_sklearn(classifier).predict_proba(windows.features)
        if log_loss(posteriors, windows.labels) <= settings.novelty_loss:
            return epoch
    return settings.novelty_epochs


def _convert_classifier(
    classifier: MLPClassifier, priors: FloatArray, settings: ExpertsHyperparameters
) -> MLP:
    expert = MLP.from_sklearn(classifier)
    return expert.remove_priors(priors) if settings.balance else expert


def _score_expert(expert: MLP, windows: LabeledWindows) -> float:
    return compute_balanced_accuracy(windows.labels, expert.predict_proba(windows.features).argmax(axis=1))
