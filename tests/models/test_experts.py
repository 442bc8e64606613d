"""The mixture of experts: partitioning, weighting and combination rules.

A passage is a bounded-length interval of frames that a model scores as one input.
"""

import copy
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, log_loss

from earsift.errors import UsageError
from earsift.models.calibration import Calibration
from earsift.models.experts.fitting import (
    ExpertsHyperparameters,
    ExpertsTrainer,
    LabeledWindows,
    fit_experts,
    fit_mlp,
    partition_sequentially,
    score_data_fraction,
    select_expert_count,
    split_validation,
)
from earsift.models.experts.mixture import (
    MLP,
    ExpertsHead,
    WindowEncoder,
    combine_posteriors,
    score_passages,
)

SMALL_HYPERPARAMETERS = ExpertsHyperparameters(units=8, epochs=3, balance=False)
POSTERIORS = np.array([[0.6, 0.3, 0.1], [0.5, 0.4, 0.1], [0.05, 0.9, 0.05]])  # three experts, one window


def make_windows(class_count=2, feature_count=4, window_count=240, separation=1.5, seed=0):
    """Return Gaussian blobs whose means are `separation` from the origin, in groups of four windows."""
    rng = np.random.default_rng(seed)
    labels = np.arange(window_count) % class_count
    means = separation * np.eye(class_count, feature_count)[labels]
    features = rng.normal(size=(window_count, feature_count)) + means
    return LabeledWindows(features.astype(np.float32), labels, np.arange(window_count) // 4, class_count)


def predict_members(mixture, features):
    standardized = mixture.standardizer.apply(features)
    return np.array([member.predict_proba(standardized) for member in mixture.members])


def test_sum_rule():
    actual = combine_posteriors(POSTERIORS, np.array([0.5, 0.3, 0.2]), "sum")
    assert actual == pytest.approx([0.46, 0.45, 0.09])


def test_product_rule():
    product = np.array([0.6 * 0.5 * 0.05, 0.3 * 0.4 * 0.9, 0.1 * 0.1 * 0.05])
    actual = combine_posteriors(POSTERIORS, np.full(3, 1 / 3), "product")
    assert actual == pytest.approx(product / product.sum())

    weighted_product = POSTERIORS[0] ** 2 * POSTERIORS[1]
    actual = combine_posteriors(POSTERIORS, np.array([2, 1, 0]) / 3, "product")
    assert actual == pytest.approx(weighted_product / weighted_product.sum())


@pytest.mark.parametrize(
    ("weights", "expected"), [([1 / 3] * 3, [2 / 3, 1 / 3, 0]), ([0.1, 0.2, 0.7], [0.3, 0.7, 0])]
)
def test_vote_rule(weights, expected):
    assert combine_posteriors(POSTERIORS, np.array(weights), "vote") == pytest.approx(expected, abs=1e-4)


def test_vote_tie_uses_sum_rule():
    assert combine_posteriors(POSTERIORS[1:], np.full(2, 0.5), "vote").argmax() == 1


def test_sequential_partition():
    labels = np.array([0, 0, 1, 0, 0, 1, 0, 0, 1])
    assert partition_sequentially(labels, 3).tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_kmeans_partition_separates_sources():
    windows = make_windows(window_count=90)
    source = np.arange(90) // 2 % 3
    shifted = replace(windows, features=windows.features + np.float32(40) * source[:, None], groups=source)
    subsets = ExpertsTrainer(shifted, replace(SMALL_HYPERPARAMETERS, partition="kmeans"), 0).subsets
    assert sorted(subset.groups.tolist() for subset in subsets) == [[0] * 30, [1] * 30, [2] * 30]


def test_subsets_are_standardized_and_capped():
    windows = make_windows()
    features = np.concatenate(
        [subset.features for subset in ExpertsTrainer(windows, SMALL_HYPERPARAMETERS, 0).subsets]
    )
    np.testing.assert_allclose([features.mean(axis=0), features.var(axis=0) - 1], 0, atol=1e-5)
    capped_subsets = ExpertsTrainer(windows, replace(SMALL_HYPERPARAMETERS, windows_per_expert=50), 0).subsets
    assert [len(subset) for subset in capped_subsets] == [50] * 3


@pytest.mark.parametrize("class_count", [2, 3])
def test_mlp_matches_sklearn(class_count):
    windows = make_windows(class_count)
    classifier = fit_mlp(windows, SMALL_HYPERPARAMETERS, 0)
    actual = MLP.from_sklearn(classifier).predict_proba(windows.features)
    np.testing.assert_allclose(actual, classifier.predict_proba(windows.features), atol=1e-6)


def test_balance_removes_class_priors():
    windows = make_windows()
    windows = windows[(windows.labels == 0) | (windows.groups % 3 == 0)]
    class_priors = [0.75, 0.25]
    unbalanced = fit_experts(windows, replace(SMALL_HYPERPARAMETERS, experts=1))
    balanced = fit_experts(windows, replace(SMALL_HYPERPARAMETERS, experts=1, balance=True))
    likelihoods = unbalanced.predict_proba(windows.features) / class_priors
    expected = likelihoods / likelihoods.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(balanced.predict_proba(windows.features), expected, atol=1e-5)


def test_equal_weights():
    windows = make_windows()
    mixture = fit_experts(windows, SMALL_HYPERPARAMETERS)
    expected = predict_members(mixture, windows.features).mean(axis=0)
    np.testing.assert_allclose(mixture.predict_proba(windows.features), expected, atol=1e-6)


def test_gate_weights():
    windows = make_windows()
    source = np.arange(240) // 80
    windows = replace(windows, features=windows.features + np.float32(8) * np.eye(3, 4, 1)[source])
    mixture = fit_experts(windows, replace(SMALL_HYPERPARAMETERS, weighting="gate", epochs=15))
    gate_posteriors = mixture.gate.predict_proba(mixture.standardizer.apply(windows.features))
    assert np.mean(gate_posteriors.argmax(axis=1) == source) > 0.95
    expected = np.einsum("we,ewc->wc", gate_posteriors, predict_members(mixture, windows.features))
    np.testing.assert_allclose(mixture.predict_proba(windows.features), expected, atol=1e-6)


def test_novelty_weights():
    windows = make_windows(separation=4)
    windows = replace(windows, labels=np.where(np.arange(240) >= 160, 1 - windows.labels, windows.labels))
    settings = replace(
        SMALL_HYPERPARAMETERS, weighting="novelty", epochs=10, novelty_loss=0.3, novelty_epochs=25
    )
    subsets = ExpertsTrainer(windows, settings, 0).subsets

    def count_adaptation_epochs(expert, subset):
        learner = copy.deepcopy(expert)
        for epoch in range(1, 26):
            learner.partial_fit(subset.features, subset.labels)
            if log_loss(subset.labels, learner.predict_proba(subset.features)) <= 0.3:
                return epoch
        return 25

    epoch_counts = np.zeros(3)
    for index, training_subset in enumerate(subsets):
        expert = fit_mlp(training_subset, settings, index)
        other_subsets = [subset for subset in subsets if subset is not training_subset]
        epoch_counts[index] = sum(count_adaptation_epochs(expert, subset) for subset in other_subsets)
    weights = fit_experts(windows, settings).weights
    assert weights == pytest.approx(epoch_counts / epoch_counts.sum())
    assert weights.argmax() == 2  # the expert whose labels are swapped


@pytest.mark.parametrize("separation", [1.5, 30])
def test_error_weights(separation):
    windows = make_windows(separation=separation)
    mixture = fit_experts(windows, replace(SMALL_HYPERPARAMETERS, weighting="error", epochs=8))
    training, validation = split_validation(windows, 0)
    assert not set(training.groups) & set(validation.groups)
    predicted = predict_members(mixture, validation.features).argmax(axis=2)
    inverse_errors = np.array(
        [1 / max(1 - balanced_accuracy_score(validation.labels, labels), 0.01) for labels in predicted]
    )
    assert mixture.weights == pytest.approx(inverse_errors / inverse_errors.sum())


def test_select_expert_count():
    assert select_expert_count([0.90, 0.91, 0.905, 0.88, 0.80], tolerance=0.01) == 3
    assert select_expert_count([0.90, 0.80], tolerance=0.01) == 1


def test_accuracy_falls_with_data_fraction():
    windows = make_windows(class_count=8, feature_count=40, window_count=400, separation=4)
    settings = replace(SMALL_HYPERPARAMETERS, units=32, epochs=6)
    assert score_data_fraction(1, windows, settings, 0) > score_data_fraction(8, windows, settings, 0) + 0.15


@pytest.mark.parametrize("weighting", ["equal", "gate"])
def test_added_expert_gets_equal_weight(weighting):
    windows = make_windows()
    mixture = fit_experts(windows, replace(SMALL_HYPERPARAMETERS, weighting=weighting))
    new_expert = fit_experts(make_windows(seed=1), replace(SMALL_HYPERPARAMETERS, experts=1)).members[0]
    new_posteriors = new_expert.predict_proba(mixture.standardizer.apply(windows.features))
    expected = 0.75 * mixture.predict_proba(windows.features) + 0.25 * new_posteriors
    np.testing.assert_allclose(
        mixture.add_expert(new_expert).predict_proba(windows.features), expected, atol=1e-6
    )


@pytest.mark.parametrize(
    ("window_count", "changes", "pattern"),
    [(4, {}, "experts=3"), (4, {"weighting": "error"}, "weighting=error"), (240, {"epochs": 0}, "epochs")],
)
def test_invalid_settings_are_rejected(window_count, changes, pattern):
    with pytest.raises(UsageError, match=pattern):
        fit_experts(make_windows(window_count=window_count), replace(SMALL_HYPERPARAMETERS, **changes))


def make_head(**changes):
    windows = make_windows(class_count=3, feature_count=80)
    mixture = fit_experts(
        replace(windows, features=30 * windows.features), replace(SMALL_HYPERPARAMETERS, **changes)
    )
    return ExpertsHead(mixture, Calibration(2.0, np.zeros(3)), windows.features, windows.labels)


def make_loud_frames(frame_count, seed=0):
    return np.random.default_rng(seed).integers(100, 200, size=(frame_count, 40), dtype=np.uint8)


def test_passage_scores_ignore_silent_windows():
    experts = make_head().experts
    frames = make_loud_frames(500)
    frames[200:300] = 0
    encoder = WindowEncoder(100, 100, 500)
    posteriors = experts.predict_proba(encoder.compute_features(frames, np.array([0, 100, 300, 400])))
    decision = np.exp(score_passages(experts, encoder.encode([frames])))[0]
    assert decision == pytest.approx(posteriors.mean(axis=0), abs=2e-3)


@pytest.mark.parametrize("passage_frames", [100, 1000])
@pytest.mark.parametrize(
    "changes", [{}, {"combination": "product", "weighting": "gate"}, {"combination": "vote"}]
)
def test_predictions_are_independent_of_batch(passage_frames, changes):
    head = make_head(**changes)
    encoder = WindowEncoder(100, 50, passage_frames, log_variance=True)
    frame_counts = [1, 2, 99, *np.linspace(3, passage_frames, 70, dtype=int)]
    passages = [make_loud_frames(frame_count, seed=frame_count) for frame_count in frame_counts]
    batched = head.predict(encoder.encode(passages))
    individual = np.concatenate([head.predict(encoder.encode([passage])) for passage in passages])
    assert np.array_equal(batched, individual)
    np.testing.assert_allclose(batched.sum(axis=1), 1)
    assert head.predict(encoder.encode([])).shape == (0, 3)
