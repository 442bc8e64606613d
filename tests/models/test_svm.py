"""Multiclass SVMs, voting and calibration, compared with scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

from earsift.models.calibration import Calibration, calibrate, compute_balanced_weights, softmax
from earsift.models.fisher.svm import (
    Kernel,
    SVMHead,
    build_code_matrix,
    compute_class_scores,
    select_by_vote,
    select_by_vote_or_chance,
)
from earsift.models.fisher.svm_fitting import ExactSolver, NystroemSolver, SVMProblem, make_scaled_kernel

KERNELS = {
    Kernel("gaussian", 0.2): {"kernel": "rbf", "gamma": 0.2},
    Kernel("polynomial", 0.1, 2): {"kernel": "poly", "gamma": 0.1, "degree": 2, "coef0": 1},
    Kernel("polynomial", 0.1, 3): {"kernel": "poly", "gamma": 0.1, "degree": 3, "coef0": 1},
}


def make_blobs(label_count, sample_count=300, seed=0):
    y_true = np.arange(sample_count) % label_count
    return np.random.default_rng(seed).normal(1.5 * np.eye(5)[y_true]), y_true


def make_problem(scheme, y_true, weights=1.0):
    return SVMProblem(build_code_matrix(scheme, y_true.max() + 1)[:, y_true], np.ones(len(y_true)) * weights)


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize("scheme", ["one-vs-one", "one-vs-all", "hybrid"])
@pytest.mark.parametrize("label_count", [3, 4])
def test_decisions_match_sklearn(kernel, scheme, label_count):
    vectors, y_true = make_blobs(label_count)
    test_vectors = make_blobs(label_count, 270, seed=1)[0]
    one_vs_one = SVC(C=5, decision_function_shape="ovo", **KERNELS[kernel])
    one_vs_all = OneVsRestClassifier(SVC(C=5, **KERNELS[kernel]))
    references_by_scheme = {
        "one-vs-one": [one_vs_one],
        "one-vs-all": [one_vs_all],
        "hybrid": [one_vs_all, one_vs_one],
    }
    references = [svc.fit(vectors, y_true) for svc in references_by_scheme[scheme]]
    expected = np.hstack([svc.decision_function(test_vectors) for svc in references])
    svms = ExactSolver(vectors, kernel).fit(make_problem(scheme, y_true), 5)
    assert np.allclose(
        svms.decision_function(test_vectors), expected, atol=0.03
    )  # libsvm stops at a tolerance


@pytest.mark.parametrize("scheme", ["one-vs-one", "one-vs-all", "hybrid"])
def test_weighted_binary_problem_matches_sklearn(scheme):
    vectors, y_true = make_blobs(2)
    weights = np.random.default_rng(0).uniform(0.1, 3, 300)
    svms = ExactSolver(vectors, Kernel("gaussian", 0.2)).fit(make_problem(scheme, y_true, weights), 2)
    expected = SVC(C=2, gamma=0.2).fit(vectors, y_true, weights).decision_function(vectors)
    assert np.allclose(
        compute_class_scores(svms.decision_function(vectors), scheme, 2),
        np.c_[-expected, expected],
        atol=0.01,
    )


def test_zero_weight_samples_are_excluded():
    vectors, y_true = make_blobs(3, 900)
    is_held_out = np.arange(900) < 200
    solver = ExactSolver(vectors, Kernel("gaussian", 0.2))
    decisions_by_c = solver.fit_and_score(
        make_problem("one-vs-one", y_true, ~is_held_out), [4, 0.5], is_held_out
    )
    for C, decisions in zip([4, 0.5], decisions_by_c, strict=True):
        svc = SVC(C=C, gamma=0.2, decision_function_shape="ovo").fit(
            vectors[~is_held_out], y_true[~is_held_out]
        )
        assert np.allclose(decisions, svc.decision_function(vectors[is_held_out]), atol=0.01)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("C", "converged"), [(1, True), (1e7, False)])
def test_non_convergence_is_reported(C, converged):
    vectors, y_true = make_blobs(2)
    solver = ExactSolver(vectors, Kernel("polynomial", 1, 1))
    solver.fit(make_problem("one-vs-one", y_true), C)
    assert solver.converged == converged


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize("label_count", [3, 5])
def test_nystroem_agrees_with_exact_solver(kernel, label_count):
    vectors, y_true = make_blobs(label_count, 900)
    test_vectors = make_blobs(label_count, 500, seed=1)[0]
    solvers = ExactSolver(vectors, kernel), NystroemSolver(vectors.astype(np.float32), kernel, 150, seed=0)
    exact, approximate = (solver.fit(make_problem("one-vs-one", y_true), 1) for solver in solvers)
    predictions = [
        compute_class_scores(svms.decision_function(test_vectors), "one-vs-one", label_count).argmax(axis=1)
        for svms in (exact, approximate)
    ]
    assert len(approximate.support_vectors) == 150
    assert np.mean(predictions[0] == predictions[1]) > 0.92


def test_nystroem_with_duplicate_landmarks():
    vectors, y_true = make_blobs(3)
    indices_with_duplicates = np.r_[:300, :50]
    vectors = vectors[indices_with_duplicates].astype(np.float32)
    y_true = y_true[indices_with_duplicates]
    kernel = Kernel("gaussian", 0.2)
    solvers = ExactSolver(vectors, kernel), NystroemSolver(vectors, kernel, 350, seed=0)
    exact, approximate = (
        solver.fit(make_problem("one-vs-one", y_true), 1).decision_function(vectors) for solver in solvers
    )
    assert np.corrcoef(approximate.ravel(), exact.ravel())[0, 1] > 0.97


@pytest.mark.parametrize(("kind", "name"), [("gaussian", "rbf"), ("polynomial", "poly")])
def test_kernel_width_is_scale_invariant(kind, name):
    vectors, _ = make_blobs(3)
    scaled_vectors = 1e4 * vectors
    gamma = make_scaled_kernel(vectors, kind, 2).gamma
    expected = pairwise_kernels(vectors, metric=name, filter_params=True, gamma=gamma, degree=2)
    solver = ExactSolver(scaled_vectors, make_scaled_kernel(scaled_vectors, kind, 2))
    assert np.allclose(solver.matrix, expected)


@pytest.mark.parametrize(
    ("scheme", "decisions", "expected_label"),
    [
        ("one-vs-one", [-1, 9, 1], 1),  # the pairs are 0-1, 0-2 and 1-2
        ("one-vs-one", [1, -1, 1], None),
        ("one-vs-all", [-1, -1, 0.1], 2),
        ("one-vs-all", [1, 2, -1], None),
        ("one-vs-all", [-1, -2, -3], None),
        ("hybrid", [1, -1, -1, -1, 9, 1], 0),
        ("hybrid", [1, -1, 1, -1, 9, 1], 1),
        ("hybrid", [-1, -1, -1, 1, -1, 1], None),
    ],
)
def test_voting_rules(scheme, decisions, expected_label):
    assert select_by_vote(np.array(decisions), scheme, 3) == expected_label


def test_ambiguous_vote_is_seeded():
    first, second = (
        [select_by_vote_or_chance(-np.ones(3), "one-vs-all", 3, seed) for seed in range(30)] for _ in range(2)
    )
    assert first == second
    assert set(first) == {0, 1, 2}


def test_predictions_are_independent_of_batch():
    vectors, y_true = make_blobs(3)
    vectors = vectors.astype(np.float32)
    svms = ExactSolver(vectors, Kernel("gaussian", 1)).fit(make_problem("hybrid", y_true), 1)
    head = SVMHead(svms, "hybrid", Calibration(2.0, np.zeros(3)))
    assert np.array_equal(head.predict(vectors), np.vstack([head.predict(row[None]) for row in vectors]))


def test_calibration_recovers_scale_and_bias():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 10, (20_000, 3))
    probabilities = softmax(0.2 * scores + [1, 0, -1])
    y_true = (probabilities.cumsum(axis=1) > rng.random((20_000, 1))).argmax(axis=1)
    assert np.allclose(calibrate(scores, y_true, np.ones(20_000)).apply(scores), probabilities, atol=0.03)


def test_worse_than_chance_scores_keep_order():
    y_true = np.repeat([0, 1, 2], [20, 30, 50])
    probabilities = calibrate(-np.eye(3)[y_true], y_true, np.ones(100)).apply(np.eye(3))
    assert probabilities.argmax(axis=1).tolist() == [0, 1, 2]
    assert np.allclose(probabilities, 1 / 3, atol=0.01)


def test_calibration_smooths_small_samples():
    assert np.allclose(calibrate(np.eye(2), np.arange(2)).apply(np.eye(2)).max(axis=1), 3 / 4, atol=1e-3)


def test_balanced_weights_by_class_and_source():
    labels = np.repeat([0, 0, 1], [9, 1, 2])
    sources = np.repeat([0, 1, 0], [9, 1, 2])
    weights = compute_balanced_weights(labels, sources)
    assert np.allclose([weights[:9].sum(), weights[9], weights[10:].sum()], [4.5, 1.5, 6])
