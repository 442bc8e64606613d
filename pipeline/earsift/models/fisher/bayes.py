"""Bayes' rule over one mixture for each class (Moreno and Rifkin, equation 2)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, override

import numpy as np

from earsift.arrays import FloatArray, Frames, IntArray
from earsift.audio.features.cepstra import CepstraSettings, compute_cepstra
from earsift.models.base import Encoder, Head
from earsift.models.calibration import Calibration
from earsift.models.fisher.gmm import GaussianMixture, compute_log_densities
from earsift.models.schema import register_schema

Priors = Literal["balanced", "files"]  # equal, or proportional to each class's number of recordings


@register_schema("LikelihoodEncoder", ["cepstra", "mixtures", "passage_frames"])
@dataclass(frozen=True, eq=False)
class LikelihoodEncoder(Encoder):
    """Encodes a passage as its mean log-likelihood per frame under each mixture, then its frame count."""

    cepstra: CepstraSettings
    mixtures: tuple[GaussianMixture, ...]
    passage_frames: int

    @override
    def encode(self, passages: Sequence[Frames]) -> FloatArray:
        vectors = np.empty((len(passages), len(self.mixtures) + 1), np.float32)
        for vector, passage in zip(vectors, passages, strict=True):
            features = compute_cepstra(passage, self.cepstra)
            vector[:-1] = [compute_log_densities(mixture, features).mean() for mixture in self.mixtures]
            vector[-1] = len(features)
        return vectors


def compute_log_priors(file_counts: IntArray, priors: Priors) -> FloatArray:
    """Return log P(c), up to a constant, from the `file_counts` of the classes."""
    if priors == "balanced":
        return np.zeros(len(file_counts))
    return np.log(file_counts / file_counts.sum())


def compute_log_posteriors(vectors: FloatArray, class_log_priors: FloatArray) -> FloatArray:
    """Return log(P(X | c) P(c)) / n_frames for the `vectors` of a `LikelihoodEncoder`.

    Frames are strongly correlated, so the sum over frames would be overconfident.
    """
    mean_log_likelihoods = vectors[:, :-1]
    frame_counts = vectors[:, -1:]
    return mean_log_likelihoods + class_log_priors / frame_counts


@register_schema("BayesHead", ["log_priors", "calibration"])
@dataclass(frozen=True, eq=False)
class BayesHead(Head):
    """Maps the vectors of a `LikelihoodEncoder` to calibrated posteriors."""

    log_priors: FloatArray  # (n_labels,)
    calibration: Calibration

    @override
    def predict(self, vectors: FloatArray) -> FloatArray:
        return self.calibration.apply(compute_log_posteriors(vectors, self.log_priors))
