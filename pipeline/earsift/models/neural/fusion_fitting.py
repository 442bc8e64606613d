"""Fitting the weights of a fused model to its experts' held-out scores, and selecting the experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from earsift.arrays import FloatArray, IntArray
from earsift.models.calibration import (
    MIN_SCALE,
    compute_balanced_weights,
    find_minimum,
    smooth_targets,
    softmax,
)
from earsift.models.passages import average_by_recording

# Gaussian priors, so that a small dataset gives nearly equal weights and nearly no bias.
_WEIGHT_PRIOR_STD = 0.3
_BIAS_PRIOR_STD = 0.4
# The fitted bias is multiplied by this. Experts train on balanced classes, so the bias mostly reflects which
# groups were held out, and the final experts are trained on those groups too.
_BIAS_SHRINKAGE = 0.25


@dataclass(frozen=True, eq=False)
class HeldOutScores:
    """Each expert's scores for passages that it was not trained on."""

    scores: FloatArray  # (n_passages, n_experts, n_labels)
    recording_indices: IntArray  # (n_passages,)
    passage_weights: FloatArray  # (n_passages,), summing to 1 within each recording
    y_true: IntArray  # (n_recordings,): label indices

    def average_by_recording(self, values: FloatArray) -> FloatArray:
        """Average per-passage `values` within each recording, as a model does at inference."""
        return average_by_recording(values, self.passage_weights, self.recording_indices, len(self.y_true))


@dataclass(frozen=True, eq=False)
class Fusion:
    """Fitted fusion parameters: probabilities = softmax(Σ weight * expert scores + bias)."""

    expert_indices: tuple[int, ...]
    weights: FloatArray
    bias: FloatArray
    loss: float  # the class-balanced mean log loss over recordings

    def predict_passages(self, held_out: HeldOutScores) -> FloatArray:
        """Return probabilities of shape (n_passages, n_labels)."""
        return softmax(self.weights @ held_out.scores[:, self.expert_indices] + self.bias)


def fit_fusion(held_out: HeldOutScores, expert_indices: Sequence[int]) -> Fusion:
    """Fit non-negative weights and a shrunk bias by MAP estimation on the recordings' labels."""
    scores = held_out.scores[:, list(expert_indices)].astype(np.float64)
    _, expert_count, label_count = scores.shape
    targets = smooth_targets(held_out.y_true, label_count, compute_balanced_weights(held_out.y_true))

    def compute_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
        probabilities = softmax(parameters[:expert_count] @ scores + parameters[expert_count:])
        recording_probabilities = held_out.average_by_recording(probabilities) + 1e-12
        # Backpropagate through the average over passages, then through the softmax.
        recording_gradient = -targets / recording_probabilities
        passage_gradient = recording_gradient[held_out.recording_indices] * held_out.passage_weights[:, None]
        expected_gradient = (probabilities * passage_gradient).sum(axis=1, keepdims=True)
        logit_gradient = probabilities * (passage_gradient - expected_gradient)
        gradient = np.r_[np.einsum("pl,pel->e", logit_gradient, scores), logit_gradient.sum(axis=0)]
        return -float((targets * np.log(recording_probabilities)).sum()), gradient

    def compute_regularized_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
        weights, bias = np.split(parameters, [expert_count])
        prior_gradient = np.r_[(weights - weights.mean()) / _WEIGHT_PRIOR_STD**2, bias / _BIAS_PRIOR_STD**2]
        loss, gradient = compute_loss(parameters)
        return loss + prior_gradient @ parameters / 2, gradient + prior_gradient

    initial_parameters = np.r_[np.full(expert_count, 1 / expert_count), np.zeros(label_count)]
    bounds = [(0, None)] * expert_count + [(None, None)] * label_count
    solution = find_minimum(compute_regularized_loss, initial_parameters, bounds)
    solution[expert_count:] *= _BIAS_SHRINKAGE
    if solution[:expert_count].max() < MIN_SCALE:
        solution = MIN_SCALE * initial_parameters  # otherwise the bias would predict a single label
    mean_loss = compute_loss(solution)[0] / len(held_out.y_true)
    return Fusion(tuple(expert_indices), solution[:expert_count], solution[expert_count:], mean_loss)


def select_experts(held_out: HeldOutScores, min_gain: float, required_indices: Sequence[int] = ()) -> Fusion:
    """Select experts by backward elimination, never removing those in `required_indices`.

    Elimination stops when every removal would raise the loss by at least the fraction `min_gain`.
    """
    best_fusion = fit_fusion(held_out, range(held_out.scores.shape[1]))
    while len(best_fusion.expert_indices) > 1:
        candidates = [
            fit_fusion(held_out, [index for index in best_fusion.expert_indices if index != removed_index])
            for removed_index in best_fusion.expert_indices
            if removed_index not in required_indices
        ]
        best_candidate = min(candidates, key=lambda fusion: fusion.loss, default=None)
        if best_candidate is None or best_candidate.loss >= best_fusion.loss * (1 + min_gain):
            break
        best_fusion = best_candidate
    return best_fusion
