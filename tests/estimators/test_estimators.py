"""The estimators' conformance to the scikit-learn API, and their accuracy on real clips."""

import csv
import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_estimator

from earsift import UsageError
from earsift.estimators import (
    BayesClassifier,
    Cepstra,
    DiagonalMixture,
    FisherVectors,
    KernelSVM,
    MixtureOfExperts,
    frames_of,
    windows_of,
)
from tests.models.mixtures import compute_log_likelihoods, make_random_mixture, sample_mixture
from tests.models.signals import load_samples

RANDOM_RECORDINGS = list(np.random.default_rng(0).normal(size=(4, 50, 3)))


@pytest.fixture(scope="module")
def splits(data_directory):
    """Return (frames, labels, groups) of the training clips and of the test clips."""
    rows = list(csv.DictReader((data_directory / "clips/labels.csv").read_text().splitlines()))
    rows_by_split = {"train": [], "test": []}
    for row in rows:
        rows_by_split[row["split"]].append(
            (frames_of(data_directory / "clips" / row["path"]), row["label"], row["group"])
        )
    return [[list(column) for column in zip(*items, strict=True)] for items in rows_by_split.values()]


@pytest.mark.parametrize(
    "estimator",
    [DiagonalMixture(2), KernelSVM(), MixtureOfExperts(2, hidden_layer_size=16, max_iter=6)],
    ids=repr,
)
def test_sklearn_estimator_checks(estimator):
    check_estimator(estimator, on_skip=None)


def test_fisher_pipeline_grid_search(splits):
    (frames, labels, groups), (test_frames, test_labels, _) = splits
    pipeline = make_pipeline(Cepstra(stride=2), FisherVectors(4, max_iter=5, random_state=0), KernelSVM())
    search = GridSearchCV(pipeline, {"kernelsvm__width": [1e-4, 1]}, cv=StratifiedGroupKFold(2))
    search.fit(frames, labels, groups=groups)
    assert search.best_params_ == {"kernelsvm__width": 1}
    assert pickle.loads(pickle.dumps(search)).score(test_frames, test_labels) > 0.75


def test_bayes_pipeline_is_reproducible(splits, clips):
    (frames, labels, _), (test_frames, test_labels, _) = splits
    first = make_pipeline(Cepstra(), BayesClassifier(8, max_iter=5, random_state=0)).fit(frames, labels)
    path = clips["music"][0]
    second = clone(first).fit(frames, labels)
    assert np.array_equal(first.predict_proba([path]), second.predict_proba([frames_of(path)]))
    assert first.score(test_frames, test_labels) > 0.75


def test_file_priors_break_ties():
    bayes = BayesClassifier(1, priors="files").fit([RANDOM_RECORDINGS[0]] * 3, ["a", "b", "b"])
    assert np.allclose(bayes.predict_proba([RANDOM_RECORDINGS[1][:1]]), [[1 / 3, 2 / 3]])


def test_mixture_grid_search_recovers_likelihood():
    rng = np.random.default_rng(1)
    mixture = make_random_mixture(rng)
    rows = sample_mixture(mixture, 4000, rng)
    search = GridSearchCV(DiagonalMixture(tol=1e-4, random_state=0), {"n_components": [1, 4]}, cv=2)
    assert search.fit(rows).score(rows) == pytest.approx(
        compute_log_likelihoods(mixture, rows).mean(), abs=0.02
    )


def test_unsupervised_mean_scores_match_equation_4():
    rows = np.concatenate(RANDOM_RECORDINGS)
    expected = [
        (recording - rows.mean(axis=0)).sum(axis=0) / rows.var(axis=0) for recording in RANDOM_RECORDINGS
    ]
    assert np.allclose(
        FisherVectors(1, scores=["means"], scaling="raw").fit_transform(RANDOM_RECORDINGS), expected
    )


@pytest.mark.parametrize("voting", [False, True])
def test_svm_matches_sklearn(voting):
    X, y = load_iris(return_X_y=True)
    estimator = KernelSVM(C=3, voting=voting).fit(X[20:], y[20:])
    reference = SVC(C=3, gamma=estimator.svms_.kernel.gamma, class_weight="balanced").fit(X[20:], y[20:])
    assert np.array_equal(estimator.predict(X), reference.predict(X))
    assert CalibratedClassifierCV(estimator, cv=2).fit(X, y).score(X, y) > 0.9


def test_experts_classify_recording_windows(splits):
    (frames, labels, _), (test_frames, test_labels, _) = splits
    windows = [windows_of(recording) for recording in frames]
    experts = MixtureOfExperts(1, hidden_layer_size=32, random_state=0)
    experts.fit(np.concatenate(windows), np.repeat(labels, list(map(len, windows))))
    probabilities = [experts.predict_proba(windows_of(recording)).mean(axis=0) for recording in test_frames]
    predicted = experts.classes_[np.argmax(probabilities, axis=1)]
    assert np.mean(predicted == test_labels) > 0.75


def test_samples_and_file_give_equal_frames(clips):
    path = clips["speech"][0]
    signal = load_samples(path)
    assert np.abs(frames_of(signal, rate=16_000).astype(int) - frames_of(path)).max() <= 1
    with pytest.raises(UsageError, match="rate="):
        frames_of(signal)


@pytest.mark.parametrize(
    ("estimator", "X", "pattern"),
    [
        (make_pipeline(Cepstra(), FisherVectors()), [np.zeros(16_000)] * 4, "frames_of"),
        (make_pipeline(Cepstra(), FisherVectors()), ["missing.mp3"] * 4, "missing.mp3"),
        (make_pipeline(Cepstra(deltas=3), FisherVectors()), [], "deltas"),
        (FisherVectors(1), RANDOM_RECORDINGS[0][:4], r"X\[0\]"),
        (FisherVectors(1), [*RANDOM_RECORDINGS[:3], np.ones((9, 2))], r"X\[3\]"),
        (FisherVectors(1, scores="means"), RANDOM_RECORDINGS, "scores"),
        (FisherVectors(500), RANDOM_RECORDINGS, "n_components"),
        (BayesClassifier(1), RANDOM_RECORDINGS[:3], "inconsistent"),
        (BayesClassifier(1, priors="equal"), RANDOM_RECORDINGS, "priors"),
        (KernelSVM("rbf"), RANDOM_RECORDINGS[0][:4], "kernel"),
        (KernelSVM(width=0), RANDOM_RECORDINGS[0][:4], "width"),
    ],
)
def test_invalid_input_raises_value_error(estimator, X, pattern):
    with pytest.raises(ValueError, match=pattern):
        estimator.fit(X, list("aabb"))


def test_unfitted_estimator_raises():
    for method in (FisherVectors().transform, BayesClassifier().predict):
        with pytest.raises(NotFittedError):
            method(RANDOM_RECORDINGS)
