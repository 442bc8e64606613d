"""Decoded clips, and synthetic frames with rule-based models whose correct timelines are known.

A passage is a bounded-length interval of frames that a model scores as one input. An encoder maps each
passage to a vector, and a head maps each vector to probabilities.
"""

from dataclasses import dataclass

import numpy as np

from earsift.audio.decode.recording import decode_to_mono
from earsift.models.base import Encoder, Gate, Head
from earsift.models.model import Model

SAMPLE_RATE = 16_000
LABEL_BANDS = {"music": 0, "speech": 1, "female": 2, "male": 3}


def load_samples(*paths):
    """Decode `paths` into one mono signal at `SAMPLE_RATE`."""
    return np.concatenate([block for path in paths for block in decode_to_mono(path.read_bytes(), path.name)])


@dataclass(frozen=True)
class BandEncoder(Encoder):
    """Encodes a passage as the fraction of its frames that are loud in each of `bands`."""

    bands: tuple[int, int]
    passage_frames: int = 1000

    def encode(self, passages):
        return np.array([(passage[:, self.bands] > 150).mean(axis=0) for passage in passages], np.float32)


class NormalizingHead(Head):
    """Normalizes vectors into probabilities, and appends 0.25 as the non-label output in `Model.extras`."""

    def predict(self, vectors):
        probabilities = (vectors + 1e-3) / (vectors + 1e-3).sum(axis=1, keepdims=True)
        return np.column_stack([probabilities, np.full(len(probabilities), 0.25)])


CONTENT_MODEL = Model(
    "content", ("music", "speech"), "", BandEncoder((0, 1)), NormalizingHead(), extras=("music_background",)
)
GENDER_MODEL = Model(
    "gender", ("female", "male"), "", BandEncoder((2, 3)), NormalizingHead(), Gate("content", "speech")
)


def synthesize_frames(*sections):
    """Return frames for `sections` of (space-separated labels, duration_s), loud in the labels' bands."""
    section_frames = []
    for labels, duration_s in sections:
        frames = np.full((round(duration_s * 100), 40), 0 if labels == "silence" else 100, np.uint8)
        frames[:, [LABEL_BANDS[label] for label in labels.split() if label in LABEL_BANDS]] = 200
        section_frames.append(frames)
    return np.concatenate(section_frames)
