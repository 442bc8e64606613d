"""Inference with the mixture of experts of Harb, Chen and Auloge (section 3)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, override

import numpy as np

from earsift.arrays import FloatArray, Frames, IntArray
from earsift.audio.features.windows import (
    GAUSSIAN_FEATURE_COUNT,
    compute_gaussian_features,
    compute_window_sums,
)
from earsift.models.base import Encoder, Head
from earsift.models.calibration import Calibration, softmax
from earsift.models.passages import find_silent_frames
from earsift.models.schema import make_key_metadata, register_schema

CombinationRule = Literal["sum", "product", "vote"]

_MIN_POSTERIOR = 1e-7  # so that a single expert cannot zero a product
_TIE_BREAK_WEIGHT = 1e-4  # the weight of the sum rule in a vote
_LOG_OFFSET = 1e-3  # added before taking a logarithm, since a class can get no votes
_BATCH_PASSAGES = 64  # few enough that the hidden activations stay in the CPU cache


@register_schema("Standardiser", ["centre", "spread"])
@dataclass(frozen=True, eq=False)
class Standardizer:
    """Scales each feature to zero mean and unit variance on the training data."""

    mean: FloatArray = field(metadata=make_key_metadata("centre"))
    std: FloatArray = field(metadata=make_key_metadata("spread"))

    @classmethod
    def fit(cls, features: FloatArray) -> Standardizer:
        """Estimate the parameters from `features`. A constant feature is centered but not scaled."""
        mean = features.mean(axis=0, dtype=np.float64).astype(features.dtype)
        std = features.std(axis=0, dtype=np.float64).astype(features.dtype)
        return cls(mean, np.where(std > 1e-6, std, 1))

    def apply(self, features: FloatArray) -> FloatArray:
        """Return the standardized `features`."""
        return (features - self.mean) / self.std


@register_schema("Perceptron", ["hidden", "hidden_bias", "output", "output_bias"])
@dataclass(frozen=True, eq=False)
class MLP:
    """A multilayer perceptron with one ReLU hidden layer and a softmax output."""

    hidden_weights: FloatArray = field(metadata=make_key_metadata("hidden"))  # (n_features, n_units)
    hidden_bias: FloatArray
    output_weights: FloatArray = field(metadata=make_key_metadata("output"))  # (n_units, n_classes)
    output_bias: FloatArray

    @classmethod
    def from_sklearn(cls, classifier: Any) -> MLP:
        """Copy the weights of a fitted `MLPClassifier`, so that inference needs no scikit-learn or pickle."""
        hidden_weights, output_weights = classifier.coefs_
        hidden_bias, output_bias = classifier.intercepts_
        if len(output_bias) == 1:
            # For two classes scikit-learn has one logistic unit z, which equals softmax(0, z).
            output_weights = np.pad(output_weights, ((0, 0), (1, 0)))
            output_bias = np.pad(output_bias, (1, 0))
        return cls(hidden_weights, hidden_bias, output_weights, output_bias)

    def predict_proba(self, features: FloatArray) -> FloatArray:
        """Map `features` of shape (..., n_features) to posteriors of shape (..., n_classes).

        Each matrix of a stack is multiplied separately, so its result does not depend on the others.
        """
        activations = features @ self.hidden_weights
        activations += self.hidden_bias
        np.maximum(activations, 0, out=activations)
        return softmax(activations @ self.output_weights + self.output_bias)

    def remove_priors(self, priors: FloatArray) -> MLP:
        """Return a copy whose posteriors assume equal class priors, given the training `priors`."""
        return replace(self, output_bias=(self.output_bias - np.log(priors)).astype(self.output_bias.dtype))


def combine_posteriors(posteriors: FloatArray, weights: FloatArray, rule: CombinationRule) -> FloatArray:
    """Reduce `posteriors` of shape (n_experts, ..., n_classes) over the experts.

    `weights` sum to 1 along their first axis. The rules are:

    - "sum": Σ w p.
    - "product": Π p ** (n_experts * w), normalized. With equal weights this is the plain product.
    - "vote": Σ w over the experts that rank the class first. The sum rule breaks ties.
    """
    weights = weights[..., None]
    if rule == "product":
        log_posteriors = np.log(np.maximum(posteriors, _MIN_POSTERIOR))
        return softmax(len(posteriors) * (weights * log_posteriors).sum(axis=0))
    if rule == "vote":
        votes = np.eye(posteriors.shape[-1])[posteriors.argmax(axis=-1)]
        posteriors = (1 - _TIE_BREAK_WEIGHT) * votes + _TIE_BREAK_WEIGHT * posteriors
    return (weights * posteriors).sum(axis=0)


@register_schema("Experts", ["standardiser", "members", "weights", "combination", "gate"])
@dataclass(frozen=True, eq=False)
class ExpertMixture:
    """MLPs that were each trained on one subset of the windows, and the rule that combines them."""

    standardizer: Standardizer = field(metadata=make_key_metadata("standardiser"))
    members: tuple[MLP, ...]  # the experts
    weights: FloatArray  # (n_experts,), summing to 1
    combination: CombinationRule = "sum"
    # The gating network. For each window, it redistributes the total weight of the experts that it was
    # trained with. Experts that were added later keep their fixed `weights`.
    gate: MLP | None = None

    def predict_proba(self, windows: FloatArray) -> FloatArray:
        """Map `windows` of shape (..., n_features) to posteriors of shape (..., n_classes)."""
        standardized = self.standardizer.apply(windows)
        member_posteriors = np.stack([member.predict_proba(standardized) for member in self.members])
        weights = np.tile(self.weights, (*windows.shape[:-1], 1))
        if self.gate is not None:
            gated_count = len(self.gate.output_bias)
            weights[..., :gated_count] = (
                self.gate.predict_proba(standardized) * self.weights[:gated_count].sum()
            )
        return combine_posteriors(member_posteriors, np.moveaxis(weights, -1, 0), self.combination)

    def add_expert(self, member: MLP) -> ExpertMixture:
        """Return a copy with `member` added at weight 1 / n_experts. The others keep their ratios."""
        member_count = len(self.members)
        weights = np.append(self.weights * member_count, 1) / (member_count + 1)
        return replace(self, members=(*self.members, member), weights=weights)


@register_schema("WindowEncoder", ["window_frames", "hop_frames", "passage_frames", "log_variance"])
@dataclass(frozen=True)
class WindowEncoder(Encoder):
    """Encodes a passage as the features and the non-silent frame count of each of its windows."""

    window_frames: int
    hop_frames: int
    passage_frames: int  # the length of a passage, over whose windows the posteriors are averaged
    log_variance: bool = False

    @property
    def window_count(self) -> int:
        """The number of windows in each vector."""
        return -(-(self.passage_frames - self.window_frames) // self.hop_frames) + 1

    def compute_features(self, frames: Frames, starts: IntArray) -> FloatArray:
        """Return the band means and variances of the windows that begin at `starts`, one row each."""
        features = compute_gaussian_features(frames, starts, self.window_frames)
        if self.log_variance:
            features[:, GAUSSIAN_FEATURE_COUNT // 2 :] = np.log1p(features[:, GAUSSIAN_FEATURE_COUNT // 2 :])
        return features

    @override
    def encode(self, passages: Sequence[Frames]) -> FloatArray:
        window_count = self.window_count
        vectors = np.empty((len(passages), window_count, GAUSSIAN_FEATURE_COUNT + 1), np.float32)
        for vector, passage in zip(vectors, passages, strict=True):
            # The windows of a short passage overlap more, so that all vectors have the same length.
            last_start = max(len(passage) - self.window_frames, 0)
            starts = np.arange(window_count) * last_start // max(window_count - 1, 1)
            vector[:, :GAUSSIAN_FEATURE_COUNT] = self.compute_features(passage, starts)
            vector[:, GAUSSIAN_FEATURE_COUNT] = count_nonsilent_frames(passage, starts, self.window_frames)
        return vectors.reshape(len(passages), window_count * (GAUSSIAN_FEATURE_COUNT + 1))


def count_nonsilent_frames(frames: Frames, starts: IntArray, window_frames: int) -> IntArray:
    """Return the number of non-silent frames in each window that begins at `starts`."""
    return compute_window_sums((~find_silent_frames(frames)).view(np.uint8), starts, window_frames)


def score_passages(mixture: ExpertMixture, vectors: FloatArray) -> FloatArray:
    """Return the log of the posteriors averaged over each passage's windows: (n_passages, n_classes)."""
    mean_posteriors = np.empty((len(vectors), len(mixture.members[0].output_bias)))
    for start in range(0, len(vectors), _BATCH_PASSAGES):
        batch = vectors[start : start + _BATCH_PASSAGES]
        windows = batch.reshape(len(batch), -1, GAUSSIAN_FEATURE_COUNT + 1)
        # The non-silent frame counts, with an offset so that a silent passage still gets a label.
        weights = windows[..., GAUSSIAN_FEATURE_COUNT:].astype(np.float64) + 1e-3
        sums = (weights * mixture.predict_proba(windows[..., :GAUSSIAN_FEATURE_COUNT])).sum(axis=1)
        mean_posteriors[start : start + len(batch)] = sums / sums.sum(axis=1, keepdims=True)
    return np.log(mean_posteriors + _LOG_OFFSET)


@register_schema("ExpertsHead", ["experts", "calibration", "kept_windows", "kept_labels"])
@dataclass(frozen=True, eq=False)
class ExpertsHead(Head):
    """A calibrated mixture, with a sample of its training windows.

    `replay_windows` is that sample. `--extend` trains on it for the labels that the new data lacks.
    """

    experts: ExpertMixture
    calibration: Calibration
    replay_windows: FloatArray = field(metadata=make_key_metadata("kept_windows"))
    replay_labels: IntArray = field(metadata=make_key_metadata("kept_labels"))

    @override
    def predict(self, vectors: FloatArray) -> FloatArray:
        return self.calibration.apply(score_passages(self.experts, vectors))
