"""Mel-frequency cepstral coefficients and their deltas (Moreno and Rifkin, section 3)."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from earsift.arrays import FloatArray, Frames
from earsift.audio.features.frames import FRAME_SETTINGS
from earsift.settings import require_setting


@dataclass(frozen=True)
class CepstraSettings:
    """The parameters of `compute_cepstra`. The defaults give the paper's 26 features per frame."""

    count: int = 13  # coefficients, including c0
    deltas: int = 1  # orders of time derivative
    centred: int = FRAME_SETTINGS.band_count  # mean normalization applies to the first `centred` coefficients
    stride: int = 1  # keep every n-th frame, after computing the deltas
    range_db: float = 0.0  # drop frames whose mean level is this far below the highest; 0 keeps all
    bands: int = FRAME_SETTINGS.band_count  # use the lowest `bands` mel bands; the first 30 are below 4 kHz

    def __post_init__(self) -> None:
        require_setting(
            1 <= self.count <= self.bands <= FRAME_SETTINGS.band_count,
            f"1 <= count <= bands <= {FRAME_SETTINGS.band_count} must hold",
        )
        require_setting(0 <= self.deltas <= 2, "deltas must be 0, 1 or 2")
        require_setting(self.stride >= 1, "stride must be at least 1")
        require_setting(self.centred >= 0 and self.range_db >= 0, "centred and range_db must be 0 or more")

    @property
    def feature_count(self) -> int:
        """The number of features per frame."""
        return self.count * (1 + self.deltas)


@cache
def build_dct_matrix(coefficient_count: int, band_count: int) -> FloatArray:
    """Return the orthonormal DCT-II, scaled from levels to dB, of shape (coefficient_count, band_count)."""
    phases = np.pi * np.arange(coefficient_count)[:, None] * (np.arange(band_count) + 0.5) / band_count
    matrix = np.cos(phases) * np.sqrt(2 / band_count)
    matrix[0] /= np.sqrt(2)
    return (matrix * FRAME_SETTINGS.step_db).astype(np.float32)


def compute_cepstra(frames: Frames, settings: CepstraSettings) -> FloatArray:
    """Return float32 features of shape (frames, features), in column-major order. `frames` is non-empty."""
    band_levels = frames[:, : settings.bands].astype(np.float32)
    derivatives: list[FloatArray] = [build_dct_matrix(settings.count, settings.bands) @ band_levels.T]
    for _ in range(settings.deltas):
        derivatives.append(_compute_deltas(derivatives[-1]))
    features = np.concatenate([derivative[:, :: settings.stride] for derivative in derivatives])

    c0_per_db = settings.bands**0.5
    if settings.range_db:
        min_c0 = features[0].max() - settings.range_db * c0_per_db
        features = features.compress(features[0] >= min_c0, axis=1)
    if settings.centred:
        centered = features[: min(settings.centred, settings.count)]
        centered -= centered.sum(axis=1, keepdims=True) / features.shape[1]
    else:
        features[0] += FRAME_SETTINGS.floor_db * c0_per_db
    return features.T


def _compute_deltas(rows: FloatArray) -> FloatArray:
    """Return the least-squares slope of each row over +-2 frames, with the edge frames repeated."""
    first = rows[:, :1]
    last = rows[:, -1:]
    padded = np.concatenate([first, first, rows, last, last], axis=1)
    return (padded[:, 3:-1] - padded[:, 1:-3] + 2 * (padded[:, 4:] - padded[:, :-4])) * 0.1
