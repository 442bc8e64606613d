"""Calibration of a classifier's scores into probabilities, from held-out data."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from earsift.arrays import FloatArray, IntArray
from earsift.models.schema import register_schema

MIN_SCALE = 1e-3  # positive, so that scores keep their order even if they are no better than chance


def softmax(scores: FloatArray) -> FloatArray:
    """Return the softmax of `scores` along the last axis."""
    exponentials = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True)


def compute_balanced_weights(y_true: IntArray, sources: IntArray | None = None) -> FloatArray:
    """Return sample weights with mean 1 that give every class the same total.

    `sources` has the index of each sample's data source. Within a class, a source's total weight is
    proportional to the square root of its sample count, so neither large nor tiny sources are overweighted.
    """
    weights = np.ones(len(y_true))
    if sources is not None:
        _, stratum_indices, stratum_sizes = np.unique(
            [y_true, sources], axis=1, return_inverse=True, return_counts=True
        )
        weights /= np.sqrt(stratum_sizes[stratum_indices.ravel()])
    weights /= np.bincount(y_true, weights)[y_true]
    return weights / weights.mean()


@register_schema("Calibration", ["scale", "bias"])
@dataclass(frozen=True, eq=False)
class Calibration:
    """Temperature scaling with a bias: probabilities = softmax(scale * scores + bias)."""

    scale: float
    bias: FloatArray  # (n_labels,)

    def apply(self, scores: FloatArray) -> FloatArray:
        """Map `scores` of shape (n_samples, n_labels) to float64 probabilities."""
        return softmax(self.scale * scores.astype(np.float64) + self.bias)


def log_loss(probabilities: FloatArray, y_true: IntArray, weights: FloatArray | None = None) -> float:
    """Return the weighted mean of the negative log-probability of the true labels."""
    true_label_probabilities = probabilities[np.arange(len(y_true)), y_true]
    return float(np.average(-np.log(np.maximum(true_label_probabilities, 1e-12)), weights=weights))


def smooth_targets(y_true: IntArray, label_count: int, weights: FloatArray) -> FloatArray:
    """Return weighted one-hot targets with Laplace smoothing.

    As in Platt scaling, this keeps a few correct predictions from implying certainty.
    """
    sample_count = len(y_true)
    return weights[:, None] * (sample_count * np.eye(label_count)[y_true] + 1) / (sample_count + label_count)


def find_minimum(
    loss_and_gradient: Callable[..., object], initial_parameters: FloatArray, bounds: object
) -> FloatArray:
    """Return the parameters within `bounds` that minimize the loss, by L-BFGS-B."""
    from scipy.optimize import minimize  # slow to import, and inference does not need it

    return minimize(loss_and_gradient, initial_parameters, jac=True, bounds=bounds, method="L-BFGS-B").x


def calibrate(
    scores: FloatArray, y_true: IntArray, weights: FloatArray | None = None, *, bias: bool = True
) -> Calibration:
    """Fit a `Calibration` to held-out `scores` of shape (n_samples, n_labels) by maximum likelihood.

    Classes are balanced unless `weights` is given. With `bias=False`, the order of scores is preserved.
    """
    label_count = scores.shape[1]
    if weights is None:
        weights = compute_balanced_weights(y_true)
    targets = smooth_targets(y_true, label_count, weights / weights.sum())
    standardized = scores.astype(np.float64) - scores.mean(axis=1, keepdims=True)
    score_std = float(standardized.std()) or 1.0
    standardized /= score_std

    def compute_loss(parameters: FloatArray) -> tuple[float, FloatArray]:
        logits = parameters[0] * standardized + parameters[1:]
        log_probabilities = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        logit_gradient = targets.sum(axis=1, keepdims=True) * np.exp(log_probabilities) - targets
        gradient = np.r_[(logit_gradient * standardized).sum(), logit_gradient.sum(axis=0)]
        return -float((targets * log_probabilities).sum()), gradient

    bias_bounds = (None, None) if bias else (0, 0)
    bounds = [(MIN_SCALE, None), *[bias_bounds] * label_count]
    solution = find_minimum(compute_loss, np.r_[1.0, np.zeros(label_count)], bounds)
    if solution[0] <= MIN_SCALE:
        solution[1:] = 0  # otherwise the bias would outweigh every score, and predict a single label
    return Calibration(float(solution[0] / score_std), solution[1:])
