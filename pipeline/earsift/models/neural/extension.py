"""Heads on a fused model's embedding: corrections added by `--extend`, and classifiers for other tasks.

A point is a whitened embedding. The reference sample, serialized as "background", is a sample of the base
model's training vectors. It is unrelated to background music.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from earsift.arrays import FloatArray, Frames, normalize_l2
from earsift.audio.features.texture import compute_texture
from earsift.models.base import Encoder, Head
from earsift.models.neural.fused import FusedEncoder, FusedHead
from earsift.models.schema import make_key_metadata, register_schema

_VARIANCE_SHRINKAGE = 1.0  # regularization added to each variance, as a multiple of a typical variance
_RIDGE_PENALTY = 0.1
_SUPERSEDING_SIMILARITY = 0.8  # an earlier example is dropped if its kernel value with a new one reaches this
_PROBABILITY_OFFSET = 0.01  # added to a label's probability before boosting it, so that any label can win
_LOG_ODDS_GAIN = 21.0  # per unit of similarity
# The range of the similarity above which a label's probability is boosted.
_MIN_THRESHOLD = 0.14
_MAX_THRESHOLD = 0.6  # low enough that a training example still gets its own label


@register_schema("BackgroundHead", ["weights", "bias", "alone", "extras", "background"])
@dataclass(frozen=True, eq=False)
class ReferenceSampleHead(FusedHead):
    """A fused head with a reference sample of its training vectors, in `background`.

    `--extend` uses the sample to fit the whitener, and to limit how many existing predictions change.
    """

    background: FloatArray = None  # type: ignore[assignment]  # float16: (n_passages, n_dimensions)


@register_schema("TextureEncoder", ["fused", "passage_frames"])
@dataclass(frozen=True, eq=False)
class TextureEncoder(Encoder):
    """Appends texture features, as the embedding, to the vectors of a fused encoder that has no network."""

    fused: FusedEncoder
    passage_frames: int

    @property
    def embedding_start(self) -> int:
        """The offset of the embedding in a vector."""
        return self.fused.embedding_start

    @override
    def encode(self, passages: Sequence[Frames]) -> FloatArray:
        return np.hstack([self.fused.encode(passages), [compute_texture(passage) for passage in passages]])

    @override
    def extract_embeddings(self, vectors: FloatArray) -> FloatArray:
        return normalize_l2(vectors[:, self.embedding_start :])


def ensure_embedding(encoder: Encoder) -> Encoder:
    """Wrap `encoder` in a `TextureEncoder` if it is a fused encoder whose vectors contain only scores."""
    if isinstance(encoder, FusedEncoder) and encoder.network is None:
        return TextureEncoder(encoder, encoder.passage_frames)
    return encoder


@register_schema("EmbeddingHead", ["head", "start", "size"])
@dataclass(frozen=True, eq=False)
class EmbeddingHead(Head):
    """Applies `head` to the embeddings in a fused encoder's vectors, ignoring the scores."""

    head: Head
    # The offset and the length of the embedding in a vector.
    embedding_start: int = field(metadata=make_key_metadata("start"))
    embedding_size: int = field(metadata=make_key_metadata("size"))

    @property
    @override
    def min_vector_size(self) -> int:
        return self.embedding_start + self.embedding_size

    @override
    def predict(self, vectors: FloatArray) -> FloatArray:
        return self.head.predict(normalize_l2(vectors[:, self.embedding_start :]))

    @override
    def select_label(self, outputs: FloatArray, label_count: int, seed: int) -> int:
        return self.head.select_label(outputs, label_count, seed)


@register_schema("Space", ["centre", "scaling", "spherical"])
@dataclass(frozen=True, eq=False)
class EmbeddingWhitener:
    """Maps embeddings to points whose distances have a similar scale for any network."""

    mean: FloatArray = field(metadata=make_key_metadata("centre"))  # (embedding_size,)
    matrix: FloatArray = field(metadata=make_key_metadata("scaling"))  # (embedding_size, embedding_size)
    unit_length: bool = field(metadata=make_key_metadata("spherical"))

    @classmethod
    def from_reference_sample(cls, embeddings: FloatArray) -> EmbeddingWhitener:
        """Fit a whitener to the reference `embeddings`, so that unrelated passages are nearly orthogonal."""
        variances, directions = np.linalg.eigh(np.cov(embeddings.T, bias=True))
        matrix = directions / np.sqrt(variances + _VARIANCE_SHRINKAGE * variances.mean() + 1e-12)
        return cls(embeddings.mean(axis=0), matrix.astype(np.float32), unit_length=True)

    @classmethod
    def from_augmentations(cls, originals: FloatArray, augmented: FloatArray) -> EmbeddingWhitener:
        """Fit a diagonal scaling under which the median distance from an original to its augmentation is 1.

        Each row of `augmented` is the embedding of the same passage as that row of `originals`, with
        simulated room and channel effects. The distance is Euclidean.
        """
        squared_differences = (augmented - originals) ** 2
        variances = squared_differences.mean(axis=0) + 1e-12
        # A quantile is used in place of the mean, since texture features differ greatly in scale.
        variances += _VARIANCE_SHRINKAGE * np.quantile(variances, 0.75)
        median_squared_distance = max(float(np.median(squared_differences @ (1 / variances))), 1e-3)
        matrix = np.diag((variances * median_squared_distance) ** -0.5)
        return cls(originals.mean(axis=0), matrix.astype(np.float32), unit_length=False)

    def apply(self, embeddings: FloatArray) -> FloatArray:
        """Return the whitened `embeddings`."""
        points = _compute_row_products(embeddings - self.mean, self.matrix)
        return normalize_l2(points) if self.unit_length else points

    @property
    def kernel_baseline(self) -> float:
        """The value of exp(-distance²) for two unrelated passages."""
        return math.exp(-2) if self.unit_length else 0.0


@register_schema("KernelExpert", ["points", "weights", "thresholds", "unrelated"])
@dataclass(frozen=True, eq=False)
class KernelCorrection:
    """Corrects a head's probabilities near labeled examples, by kernel ridge regression.

    It leaves a passage unchanged unless the passage's similarity to a label exceeds that label's threshold.
    """

    points: FloatArray  # (n_examples, embedding_size)
    weights: FloatArray  # (n_examples, n_labels)
    thresholds: FloatArray  # (n_labels,), on the outputs of `compute_similarities`
    # The value of exp(-distance²) for two unrelated passages.
    kernel_baseline: float = field(metadata=make_key_metadata("unrelated"))

    @classmethod
    def fit(
        cls, points: FloatArray, targets: FloatArray, earlier_points: FloatArray, kernel_baseline: float
    ) -> KernelCorrection:
        """Fit one-hot `targets` at `points`, and zero at the `earlier_points` of previous corrections."""
        max_similarities = _compute_kernel(earlier_points, points, kernel_baseline).max(axis=1)
        earlier_points = earlier_points[max_similarities < _SUPERSEDING_SIMILARITY]
        points = np.vstack([points, earlier_points])
        targets = np.pad(targets, ((0, len(earlier_points)), (0, 0)))
        gram_matrix = _compute_kernel(points, points, kernel_baseline) + _RIDGE_PENALTY * np.eye(len(points))
        weights = np.linalg.solve(gram_matrix, targets).astype(np.float32)
        return cls(points, weights, np.full(targets.shape[1], _MIN_THRESHOLD), kernel_baseline)

    def fit_thresholds(
        self, reference_points: FloatArray, probabilities: FloatArray, max_fractions: FloatArray
    ) -> KernelCorrection:
        """Return a copy whose thresholds limit how many points of the reference sample change label.

        At most the fraction `max_fractions[i]` of the points change to label i, unless that needs a
        threshold above `_MAX_THRESHOLD`. `probabilities` are their predictions before this correction.
        """
        probabilities = self._pad_labels(probabilities)
        top_probabilities = probabilities.max(axis=1, keepdims=True)
        margins = np.log((top_probabilities + _PROBABILITY_OFFSET) / (probabilities + _PROBABILITY_OFFSET))
        # A passage changes to a label if that label's threshold is below this value.
        critical_thresholds = np.where(
            margins > 0, self.compute_similarities(reference_points) - margins / _LOG_ODDS_GAIN, -1
        )
        thresholds = [
            np.quantile(label_thresholds, 1 - max_fraction)
            for label_thresholds, max_fraction in zip(critical_thresholds.T, max_fractions, strict=True)
        ]
        return replace(self, thresholds=np.clip(thresholds, _MIN_THRESHOLD, _MAX_THRESHOLD))

    def compute_similarities(self, points: FloatArray) -> FloatArray:
        """Return (n_points, n_labels) outputs: near 1 at an example of the label, and 0 far from any."""
        return _compute_row_products(_compute_kernel(points, self.points, self.kernel_baseline), self.weights)

    def update_probabilities(self, probabilities: FloatArray, points: FloatArray) -> FloatArray:
        """Boost the odds of the labels that have examples near `points`. Other rows stay bit-identical."""
        log_boosts = _LOG_ODDS_GAIN * np.clip(self.compute_similarities(points) - self.thresholds, 0, 2)
        original = self._pad_labels(probabilities)
        boosted = original + (original + _PROBABILITY_OFFSET) * np.expm1(log_boosts)
        is_boosted = log_boosts.any(axis=1, keepdims=True)
        return np.where(is_boosted, boosted / boosted.sum(axis=1, keepdims=True), original)

    def _pad_labels(self, probabilities: FloatArray) -> FloatArray:
        return np.pad(probabilities, ((0, 0), (0, len(self.thresholds) - probabilities.shape[1])))


@register_schema("ExtendedHead", ["fused", "start", "space", "experts"])
@dataclass(frozen=True, eq=False)
class ExtendedHead(Head):
    """A fused head, and corrections that are applied to its probabilities in order. New labels come last."""

    fused: FusedHead
    embedding_start: int = field(metadata=make_key_metadata("start"))
    whitener: EmbeddingWhitener = field(metadata=make_key_metadata("space"))
    experts: tuple[KernelCorrection, ...]  # the corrections, one for each `--extend`

    @property
    def extras(self) -> tuple[object, ...]:
        """The calibrations of the fused head's extras."""
        return self.fused.extras

    @property
    @override
    def min_vector_size(self) -> int:
        return self.embedding_start + len(self.whitener.mean)

    def compute_points(self, vectors: FloatArray) -> FloatArray:
        """Return the whitened embeddings of `vectors`."""
        return self.whitener.apply(normalize_l2(vectors[:, self.embedding_start :]))

    @override
    def predict(self, vectors: FloatArray) -> FloatArray:
        probabilities, extras = np.hsplit(self.fused.predict(vectors), [len(self.fused.bias)])
        points = self.compute_points(vectors)
        for correction in self.experts:
            probabilities = correction.update_probabilities(probabilities, points)
        return np.hstack([probabilities, extras])


def _compute_kernel(points: FloatArray, other_points: FloatArray, baseline: float) -> FloatArray:
    """Return exp(-distance²) for every pair, rescaled so that `baseline` maps to 0."""
    squared_norm_sums = (points * points).sum(axis=1)[:, None] + (other_points * other_points).sum(axis=1)
    exponents = np.minimum(2 * _compute_row_products(points, other_points.T) - squared_norm_sums, 0)
    return (np.exp(exponents) - baseline) / (1 - baseline)


def _compute_row_products(rows: FloatArray, matrix: FloatArray) -> FloatArray:
    """Return `rows @ matrix`, with one product per row so that rounding does not depend on the batch."""
    return (rows[:, None] @ matrix)[:, 0]
