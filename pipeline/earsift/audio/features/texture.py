"""Texture features: summary statistics of a passage's timbre, modulation, spectral stability and rhythm.

A passage is a bounded-length interval of a recording's frames that a model classifies independently.
"""

import math
from functools import cache

import numpy as np

from earsift.arrays import FloatArray, Frames
from earsift.audio.features.cepstra import build_dct_matrix
from earsift.audio.features.frames import FRAME_SETTINGS

_DYNAMIC_RANGE_LEVELS = 140  # 70 dB; anything further below the peak depends on the codec and the gain
_CEPSTRUM_COUNT = 20
_GROUP_COUNT = 8  # groups of adjacent mel bands; `groups` arrays hold their mean dB per frame
_GROUP_PAIRS = np.triu_indices(_GROUP_COUNT, 1)
_MODULATION_EDGES_HZ = (0.3, 1, 2, 3.2, 5, 8, 13, 22, 35)
_STABILITY_LAGS = (1, 2, 4, 8, 16, 32)  # in pairs of frames
_RHYTHM_LAG_EDGES = (8, 16, 30, 55, 100, 200, 400)  # in frames
_EPSILON = np.float32(1e-2)


def compute_texture(frames: Frames) -> FloatArray:
    """Return one gain-invariant float32 vector for a passage of any length."""
    peak = int(frames.max())
    floored = np.maximum(frames, max(0, peak - _DYNAMIC_RANGE_LEVELS))
    db = (floored - np.float32(peak)) * np.float32(FRAME_SETTINGS.step_db)
    trajectories = _build_projection_matrix() @ db.T  # (cepstra + groups, frames)
    means = trajectories.mean(axis=1)
    trajectories -= means[:, None]
    deviations = _compute_rms(trajectories)

    cepstra = trajectories[:_CEPSTRUM_COUNT]
    groups = trajectories[_CEPSTRUM_COUNT:]
    standardized = groups / deviations[_CEPSTRUM_COUNT:, None]
    frame_count = np.float32(len(frames))
    correlations = (standardized @ standardized.T)[_GROUP_PAIRS] / frame_count
    skewness = np.einsum("gt,gt->g", standardized * standardized, standardized) / frame_count
    features = (
        means,
        np.log(deviations),
        np.log(_compute_rms(cepstra[:, 2:] - cepstra[:, :-2])),
        np.log(_compute_rms(cepstra[:, 10:] - cepstra[:, :-10])),
        correlations,
        np.arcsinh(skewness),
        compute_modulation_spectrum(groups),
        compute_peak_stability(db),
        compute_rhythm_features(groups),
    )
    return np.concatenate(features, axis=None, dtype=np.float32)


def compute_modulation_spectrum(groups: FloatArray) -> FloatArray:
    """Return the log power of each row of `groups` per modulation band. Syllables modulate at about 4 Hz."""
    frame_count = groups.shape[1]
    fft_size = max(256, 1 << (frame_count - 1).bit_length())
    edge_bins = (
        np.array(_MODULATION_EDGES_HZ) * fft_size * FRAME_SETTINGS.hop_length / FRAME_SETTINGS.sample_rate
    ).astype(int)
    energies = np.add.reduceat(_compute_power_spectrum(groups, fft_size), edge_bins, axis=1)
    return np.log(energies / (fft_size * frame_count) + _EPSILON)


def compute_peak_stability(db: FloatArray) -> FloatArray:
    """Return the strength and autocorrelation of spectral peaks in four frequency ranges.

    Peaks keep their frequency in music, change it in speech, and are absent in noise. The rows are the log
    energy of the constant peaks, the log energy of the varying peaks, and the autocorrelation at each lag.
    """
    even_length = len(db) // 2 * 2
    peaks = (db[0:even_length:2] + db[1:even_length:2]) @ _build_peak_filter()
    pair_count = len(peaks)
    mean_peaks = peaks.sum(axis=0) / max(1, pair_count)
    peaks -= mean_peaks
    lag_products = [
        np.einsum("tb,tb->b", peaks[lag:], peaks[: -lag or None]) for lag in (0, *_STABILITY_LAGS)
    ]
    band_sums = np.stack([mean_peaks**2 * pair_count, *lag_products])
    moments = band_sums.reshape(-1, 4, FRAME_SETTINGS.band_count // 4).sum(axis=2) / max(1, pair_count)
    return np.vstack([np.log(moments[:2] + 1), moments[2:] / (moments[1] + 1)])


def compute_rhythm_features(groups: FloatArray) -> FloatArray:
    """Return the onset strength in four frequency ranges, and its autocorrelation extremes per lag range."""
    ranges = np.pad(groups[0::2] + groups[1::2], ((0, 0), (3, 0)), mode="edge")
    onsets = np.maximum(ranges[:, 3:] - ranges[:, :-3], 0)
    frame_count = onsets.shape[1]
    means = onsets.mean(axis=1)
    onsets -= means[:, None]

    max_lag = _RHYTHM_LAG_EDGES[-1]
    fft_size = math.ceil((frame_count + max_lag) / 256) * 256  # avoids wraparound, and is fast to transform
    power_spectrum = _compute_power_spectrum(onsets, fft_size)
    autocovariance = np.fft.irfft(power_spectrum, fft_size)[:, :max_lag] / frame_count
    variances = autocovariance[:, :1] + _EPSILON
    autocorrelation = autocovariance / variances
    autocorrelation = np.vstack([autocorrelation, autocorrelation.mean(axis=0)])
    maxima = np.maximum.reduceat(autocorrelation, _RHYTHM_LAG_EDGES[:-1], axis=1)
    minima = np.minimum.reduceat(autocorrelation, _RHYTHM_LAG_EDGES[:-1], axis=1)
    return np.concatenate([np.log(means + _EPSILON), np.log(variances), maxima, minima], axis=None)


def _compute_rms(rows: FloatArray) -> FloatArray:
    return np.sqrt(np.einsum("rt,rt->r", rows, rows) / max(1, rows.shape[1]) + _EPSILON)


def _compute_power_spectrum(rows: FloatArray, fft_size: int) -> FloatArray:
    # With norm="forward", NumPy computes the transform in float32.
    spectrum = np.fft.rfft(rows, fft_size, norm="forward") * np.float32(fft_size)
    return spectrum.real**2 + spectrum.imag**2


@cache
def _build_projection_matrix() -> FloatArray:
    """Return the matrix from bands in dB to the cepstra, followed by the mean of each group."""
    dct_matrix = build_dct_matrix(_CEPSTRUM_COUNT, FRAME_SETTINGS.band_count) / FRAME_SETTINGS.step_db
    group_width = FRAME_SETTINGS.band_count // _GROUP_COUNT
    averaging_matrix = np.kron(np.eye(_GROUP_COUNT), np.ones(group_width) / group_width)
    return np.vstack([dct_matrix, averaging_matrix], dtype=np.float32)


@cache
def _build_peak_filter() -> FloatArray:
    """Return the matrix that subtracts from each band the mean of its two neighbors."""
    matrix = (
        np.eye(FRAME_SETTINGS.band_count)
        - (np.eye(FRAME_SETTINGS.band_count, k=1) + np.eye(FRAME_SETTINGS.band_count, k=-1)) / 2
    )
    return (matrix - np.diag(matrix.sum(axis=0))).astype(np.float32)
