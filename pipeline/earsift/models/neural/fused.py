"""The fused model: a weighted sum of the scores of different experts, with an early exit after the first.

An expert is one classifier of the ensemble. Extras are probabilities besides those of the labels, such as
`music_background`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol, override

import numpy as np

from earsift.arrays import BoolArray, FloatArray, Frames, normalize_l2
from earsift.audio.features.texture import compute_texture
from earsift.models.base import Encoder, Head, Network, NetworkOutputs
from earsift.models.calibration import Calibration, softmax
from earsift.models.experts.mixture import MLP, Standardizer
from earsift.models.passages import compute_weights, split_frames
from earsift.models.schema import make_key_metadata, register_schema

_MIN_PROBABILITY = 1e-4  # so that a single expert cannot rule out a label


class Expert(Protocol):
    """A classifier whose scores can be fused."""

    def score_passage(self, passage: Frames) -> FloatArray:
        """Return a logit for each label. The first expert appends one for each of the model's extras."""


def to_logits(probabilities: FloatArray) -> FloatArray:
    """Return the logarithm of `probabilities`, bounded below."""
    return np.log(probabilities + _MIN_PROBABILITY)


def to_binary_scores(positive_logits: FloatArray) -> FloatArray:
    """Return the two-class scores (0, logit) for each of `positive_logits`."""
    return np.column_stack([np.zeros_like(positive_logits), positive_logits])


def is_uncertain(calibration: Calibration, scores: FloatArray, threshold: float) -> BoolArray:
    """Return a mask of the rows of `scores` whose calibrated confidence is at most `threshold`."""
    return calibration.apply(scores).max(axis=-1) <= threshold


def compute_embedding(outputs: NetworkOutputs) -> FloatArray:
    """Return a passage's embedding, which is used for similarity search and for learning new labels.

    It has two halves of unit length. The first, the last strided layer's standard deviation over time,
    distinguishes sounds that share a label. The second, the attention-pooled last layer, distinguishes
    labels. Square roots keep a few large channels from dominating.
    """
    centered = outputs.early_features - outputs.early_features.mean(axis=0)
    deviations = np.sqrt(np.einsum("sc,sc->c", centered, centered))
    halves = np.array([deviations, outputs.attention @ outputs.features])
    return np.sqrt(halves / (halves.sum(axis=1, keepdims=True) + np.float32(1e-12))).ravel()


@register_schema("TextureExpert", ["standardiser", "perceptron"])
@dataclass(frozen=True, eq=False)
class TextureExpert:
    """An MLP on the texture features of a passage."""

    standardizer: Standardizer = field(metadata=make_key_metadata("standardiser"))
    mlp: MLP = field(metadata=make_key_metadata("perceptron"))

    def score_passage(self, passage: Frames) -> FloatArray:
        """Return a logit for each label."""
        return to_logits(self.mlp.predict_proba(self.standardizer.apply(compute_texture(passage))))


@register_schema("MethodExpert", ["encoder", "head"])
@dataclass(frozen=True, eq=False)
class MethodExpert:
    """Adapts the encoder and the head of another method to the `Expert` protocol."""

    encoder: Encoder
    head: Head

    def score_passage(self, passage: Frames) -> FloatArray:
        """Return a logit for each label. A `passage` too long for `encoder` is split, and averaged."""
        sub_passages = split_frames(passage, self.encoder.passage_frames)
        probabilities = self.head.predict(self.encoder.encode(sub_passages))
        return to_logits(np.average(probabilities, axis=0, weights=compute_weights(sub_passages)))


@register_schema("FusedEncoder", ["experts", "alone", "sure", "extras", "passage_frames"])
@dataclass(frozen=True, eq=False)
class FusedEncoder(Encoder):
    """Encodes a passage as each expert's scores, the extras' logits, and a flag that all experts ran.

    If the first expert is a network, the passage's embedding follows. Vectors stored by release 0.2.0
    have no embedding.
    """

    experts: tuple[Expert, ...]
    # Calibrates the scores of the first expert alone.
    first_calibration: Calibration = field(metadata=make_key_metadata("alone"))
    # If the first expert's calibrated confidence exceeds this, the other experts are skipped.
    early_exit_confidence: float = field(metadata=make_key_metadata("sure"))
    extra_count: int = field(metadata=make_key_metadata("extras"))
    passage_frames: int

    @property
    @override
    def network(self) -> Network | None:
        first_expert = self.experts[0]
        return first_expert if isinstance(first_expert, Network) else None

    @property
    @override
    def network_label_count(self) -> int:
        return len(self.first_calibration.bias)

    @property
    def embedding_start(self) -> int:
        """The offset of the embedding in a vector."""
        return len(self.experts) * self.network_label_count + self.extra_count + 1

    @override
    def encode(self, passages: Sequence[Frames]) -> FloatArray:
        return self.encode_outputs(passages, self.run_network(passages))

    @override
    def encode_outputs(
        self, passages: Sequence[Frames], network_outputs: list[NetworkOutputs] | None, *, embed: bool = True
    ) -> FloatArray:
        label_count = self.network_label_count
        extras_start = len(self.experts) * label_count
        if network_outputs:
            first_scores = [outputs.pool_scores() for outputs in network_outputs]
        else:
            first_scores = [self.experts[0].score_passage(passage) for passage in passages]

        vectors = np.zeros((len(passages), self.embedding_start), np.float32)
        for vector, scores in zip(vectors, first_scores, strict=True):
            vector[:label_count] = scores[:label_count]
            vector[extras_start:-1] = scores[label_count : label_count + self.extra_count]

        needs_all_experts = is_uncertain(
            self.first_calibration, vectors[:, :label_count], self.early_exit_confidence
        )
        for row in np.flatnonzero(needs_all_experts).tolist():
            other_scores = [expert.score_passage(passages[row])[:label_count] for expert in self.experts[1:]]
            vectors[row, label_count:extras_start] = np.ravel(other_scores)
            vectors[row, -1] = 1

        if network_outputs and embed:
            embeddings = [compute_embedding(outputs) for outputs in network_outputs]
            return np.hstack([vectors, embeddings], dtype=np.float32)
        return vectors

    @override
    def extract_embeddings(self, vectors: FloatArray) -> FloatArray | None:
        if vectors.shape[1] <= self.embedding_start:
            return None
        return normalize_l2(vectors[:, self.embedding_start :])


@register_schema("FusedHead", ["weights", "bias", "alone", "extras"])
@dataclass(frozen=True, eq=False)
class FusedHead(Head):
    """The product rule with an exponent for each expert: softmax(Σ weight * scores + bias)."""

    weights: FloatArray  # (n_experts,)
    bias: FloatArray  # (n_labels,)
    # Replaces the fusion for the passages that the first expert scored alone.
    first_calibration: Calibration = field(metadata=make_key_metadata("alone"))
    extras: tuple[Calibration, ...] = ()  # each calibrates the scores (0, logit) of one extra

    @override
    def predict(self, vectors: FloatArray) -> FloatArray:
        expert_count = len(self.weights)
        label_count = len(self.bias)
        extras_start = expert_count * label_count
        scores = vectors[:, :extras_start].reshape(len(vectors), expert_count, label_count)
        fused_probabilities = softmax((scores * self.weights[:, None]).sum(axis=1) + self.bias)
        has_all_scores = vectors[:, extras_start + len(self.extras), None] > 0
        columns = [np.where(has_all_scores, fused_probabilities, self.first_calibration.apply(scores[:, 0]))]
        for column, calibration in enumerate(self.extras, extras_start):
            columns.append(calibration.apply(to_binary_scores(vectors[:, column]))[:, 1:])
        return np.hstack(columns)
