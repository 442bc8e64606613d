"""Fusion of experts whose scores are scaled log-likelihoods, so that the optimal weights are known.

A passage is a bounded-length interval of frames that a model scores as one input.
"""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.special import softmax

from earsift.models.calibration import Calibration
from earsift.models.neural.fused import FusedEncoder, FusedHead
from earsift.models.neural.fusion_fitting import HeldOutScores, fit_fusion, select_experts

SAMPLE_COUNT = 6000


def make_scores(*factors):
    """Return log-likelihoods of x ~ N(one-hot, I), scaled by each factor. Factor 0 gives pure noise."""
    rng = np.random.default_rng(0)
    y_true = np.arange(SAMPLE_COUNT) % 3
    scores = []
    for factor in factors:
        noise = rng.normal(size=(SAMPLE_COUNT, 3))
        if factor == 0:
            scores.append(noise)
        else:
            scores.append(factor * (np.eye(3)[y_true] + noise))
    return HeldOutScores(np.stack(scores, axis=1), np.arange(SAMPLE_COUNT), np.ones(SAMPLE_COUNT), y_true)


def test_weights_undo_overconfidence():
    assert fit_fusion(make_scores(1, 4, 0), [0, 1, 2]).weights == pytest.approx([1, 0.25, 0], abs=0.05)


def test_worse_than_chance_expert_keeps_labels():
    held_out = make_scores(-1)
    probabilities = fit_fusion(held_out, [0]).predict_passages(held_out)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), held_out.scores[:, 0].argmax(axis=1))


def test_bias_is_shrunk_to_a_quarter():
    held_out = make_scores(1)
    held_out.scores[:, 0] += [2, 0, -2]
    assert fit_fusion(held_out, [0]).bias == pytest.approx([-0.5, 0, 0.5], abs=0.04)


def test_useless_expert_is_dropped_unless_required():
    assert select_experts(make_scores(0, 1, 2), 0.01).expert_indices == (1, 2)
    assert select_experts(make_scores(0, 1, 2), 0.01, required_indices=[0]).expert_indices == (0, 1, 2)


def test_calibration_is_per_recording():
    single_passage = make_scores(1)
    held_out = HeldOutScores(
        single_passage.scores,
        np.arange(SAMPLE_COUNT) % 1500,
        np.full(SAMPLE_COUNT, 0.25),
        single_passage.y_true[:1500],
    )
    probabilities = held_out.average_by_recording(fit_fusion(held_out, [0]).predict_passages(held_out))
    # Calibrating individual passages would give a confidence of about 0.55, against an accuracy of 0.85.
    assert probabilities.max(axis=1).mean() > 0.62


@dataclass
class CountingExpert:
    """Returns the first frame's lowest bands times `factor` as scores, and counts its calls."""

    factor: float
    call_count: int = 0

    def score_passage(self, passage):
        self.call_count += 1
        return passage[0, :3] * np.float32(self.factor)


def test_early_exit_skips_later_experts():
    first = CountingExpert(1)
    second = CountingExpert(-3)
    calibration = Calibration(1.0, np.zeros(2))
    encoder = FusedEncoder(
        (first, second), calibration, early_exit_confidence=0.9, extra_count=1, passage_frames=100
    )
    head = FusedHead(
        np.array([1.0, 0.5]), np.array([0.0, 0.2]), calibration, (Calibration(1.0, np.zeros(2)),)
    )
    confident_passage = np.array([[9, 0, 2]], np.uint8)
    uncertain_passage = np.array([[1, 0, 0]], np.uint8)
    outputs = head.predict(encoder.encode([confident_passage, uncertain_passage]))
    assert (first.call_count, second.call_count) == (2, 1)
    expected = [[*softmax([9, 0]), 1 / (1 + np.exp(-2))], [*softmax([1 - 1.5, 0.2]), 0.5]]
    np.testing.assert_allclose(outputs, expected, rtol=1e-6)
