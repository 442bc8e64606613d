"""Viterbi decoding and run detection."""

import itertools

import librosa
import numpy as np
import pytest

from earsift.models.segmentation.intervals import decode_viterbi, find_runs


@pytest.mark.parametrize("seed", range(20))
def test_viterbi_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(6, 3))
    penalty = rng.uniform(0, 2)

    def score_path(path):
        return scores[np.arange(6), path].sum() - penalty * np.count_nonzero(np.diff(path))

    expected = max(itertools.product(range(3), repeat=6), key=score_path)
    assert tuple(decode_viterbi(scores, penalty)) == expected


def test_viterbi_matches_librosa():
    probabilities = np.random.default_rng(0).dirichlet(np.ones(3) / 2, 2000)
    penalty = 3.0
    transitions = librosa.sequence.transition_loop(3, 1 / (1 + 2 * np.exp(-penalty)))
    expected = librosa.sequence.viterbi(probabilities.T, transitions)
    np.testing.assert_array_equal(decode_viterbi(np.log(probabilities), penalty), expected)


def test_find_runs():
    assert find_runs(np.array([4, 4, 1, 4])) == [(0, 2), (2, 3), (3, 4)]
    assert find_runs(np.array([])) == []
