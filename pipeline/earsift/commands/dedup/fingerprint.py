"""Audio fingerprints: a sketch of spectral change over time, and hashes of patches of that sketch.

A patch is a short window of the sketch, centered on an anchor, which is a local extremum of loudness.
Changes in decibels are invariant to gain and to any fixed filter. Only the telephone band is used.
"""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from earsift.arrays import BoolArray, FloatArray, Frames, IntArray
from earsift.audio.features.frames import FRAMES_PER_SECOND, convert_levels_to_db
from earsift.commands.dedup.intervals import Intervals, find_true_runs

FINGERPRINT_VERSION = 1  # increment when fingerprints change, so that stores recompute them
STEPS_PER_SECOND = FRAMES_PER_SECOND // 4
N_CEPSTRA = 12
MIN_NON_SILENT_S = 3.0  # of non-silent audio; less cannot distinguish a duplicate from a similar recording

_TELEPHONE_BANDS = slice(4, 28)  # 375 to 2,970 Hz
_N_BANDS = 24
_POWER_BY_LEVEL = 10 ** (convert_levels_to_db(np.arange(256, dtype=np.uint8)) / 10)
_SILENCE_POWER = 1e-9  # of one band
_MASKING_RATIO = 0.1  # of the local mean power: codecs preserve little that is quieter
_LEVELS_PER_DB = 6
_MAX_ANCHORS = 128
_PATCH_TAPS = 12
_TAP_HOP = 4  # rows of 20 ms, so a patch is 0.96 s long
_N_HASH_TABLES = 6
_N_DIRECTIONS = 128
_DIRECTIONS_PER_HASH = 5  # a hash is one of C(128, 5) * 2^5 = 2^33
_MIN_PATCH_RMS_DB = 0.2


def _build_gaussian_kernel(sigma: float) -> FloatArray:
    radius = round(2.5 * sigma)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return (weights / weights.sum()).astype(np.float32)


def _build_cepstral_basis() -> FloatArray:
    """Return a DCT basis, scaled so that all cepstra of typical audio change by similar amounts."""
    basis = np.cos(np.pi / _N_BANDS * np.outer(np.arange(_N_BANDS) + 0.5, np.arange(N_CEPSTRA))) / np.sqrt(12)
    scales = [3.6, 1.14, 0.91, 0.75, 0.66, 0.62, 0.57, 0.54, 0.52, 0.5, 0.48, 0.47]
    return (basis / scales).astype(np.float32)


_POOLING_KERNEL = _build_gaussian_kernel(2)
_SMOOTHING_KERNEL = _build_gaussian_kernel(1.5)
_LOCAL_MEAN_KERNEL = np.full(25, 1 / 25, np.float32)
_PEAK_KERNEL = np.pad(_build_gaussian_kernel(1), 8) - _build_gaussian_kernel(4)
_CEPSTRAL_BASIS = _build_cepstral_basis()


class Sketch(NamedTuple):
    """Cepstral changes, with one row for each step of 40 ms."""

    changes: FloatArray  # (n_steps, N_CEPSTRA), in decibels over 80 ms
    is_non_silent: BoolArray  # (n_steps,), False for silence

    @classmethod
    def from_bytes(cls, data: bytes) -> Sketch:
        """Deserialize `Fingerprint.sketch`."""
        levels = np.frombuffer(data, np.int8).reshape(-1, N_CEPSTRA + 1)
        return cls(levels[:, 1:] / np.float32(_LEVELS_PER_DB), levels[:, 0] > 0)


class Fingerprint(NamedTuple):
    """A recording's serialized sketch, its hashes, and its duration without silence."""

    sketch: bytes
    hashes: IntArray  # distinct uint32, at most 768 for any duration
    non_silent_s: float  # the non-silent duration


def compute_fingerprint(frame_blocks: Iterable[Frames]) -> Fingerprint:
    """Compute a recording's fingerprint. It has no hashes with less than MIN_NON_SILENT_S of sound."""
    sketches, block_hashes, strengths = zip(*map(_fingerprint_block, frame_blocks), strict=True)
    sketch = np.concatenate(sketches)
    non_silent_s = np.count_nonzero(sketch[:, 0]) / STEPS_PER_SECOND
    hashes = np.concatenate(block_hashes)[_select_anchors(np.concatenate(strengths))]
    if non_silent_s < MIN_NON_SILENT_S:
        hashes = hashes[:0]
    return Fingerprint(sketch.tobytes(), np.unique(hashes), non_silent_s)


def convert_to_intervals(step_mask: BoolArray) -> Intervals:
    """Return the runs of True in a mask over a sketch's steps, in seconds."""
    return [(start / STEPS_PER_SECOND, end / STEPS_PER_SECOND) for start, end in find_true_runs(step_mask)]


def interpolate_rows(rows: FloatArray, positions: FloatArray) -> FloatArray:
    """Return `rows` at fractional `positions`, by linear interpolation."""
    indices = positions.astype(np.intp)
    lower = rows.take(indices, 0)
    upper = rows.take(indices + 1, 0, mode="clip")
    return lower + (upper - lower) * (positions - indices).astype(np.float32)[..., None]


def _fingerprint_block(frames: Frames) -> tuple[IntArray, IntArray, FloatArray]:
    """Return the sketch, each anchor's hashes and each anchor's strength. Intermediate rows are 20 ms."""
    power = _smooth_rows(_POWER_BY_LEVEL.take(frames[:, _TELEPHONE_BANDS]), _POOLING_KERNEL, hop=2)
    mean_power = power @ np.full((_N_BANDS, 1), 1 / _N_BANDS, np.float32)
    local_power = _smooth_rows(mean_power, _LOCAL_MEAN_KERNEL)
    power_floor = local_power * np.float32(_MASKING_RATIO) + np.float32(_SILENCE_POWER)
    cepstra = np.log(power + power_floor) @ (_CEPSTRAL_BASIS * np.float32(10 / np.log(10)))
    cepstra = _smooth_rows(cepstra, _SMOOTHING_KERNEL)
    padded = _pad_rows(cepstra, 2)
    changes = padded[4:] - padded[:-4]

    levels = np.rint(changes[::2] * _LEVELS_PER_DB).clip(-127, 127)
    is_non_silent = power_floor[::2] > 2 * _SILENCE_POWER
    sketch = np.hstack([is_non_silent, levels]).astype(np.int8)

    anchor_positions, strengths = _find_anchors(_smooth_rows(cepstra[:, :1], _PEAK_KERNEL)[:, 0])
    tap_offsets = _TAP_HOP * (np.arange(_PATCH_TAPS) - _PATCH_TAPS // 2)
    patches = interpolate_rows(changes[:, 1:], anchor_positions[:, None] + tap_offsets)
    patches = patches.reshape(len(anchor_positions), _PATCH_TAPS * (N_CEPSTRA - 1))
    is_varying = np.einsum("ij,ij->i", patches, patches) > patches.shape[1] * _MIN_PATCH_RMS_DB**2
    return sketch, _hash_patches(patches[is_varying]), strengths[is_varying]


def _pad_rows(rows: FloatArray, width: int) -> FloatArray:
    return np.concatenate([rows[:1].repeat(width, 0), rows, rows[-1:].repeat(width, 0)])


def _smooth_rows(rows: FloatArray, kernel: FloatArray, hop: int = 1) -> FloatArray:
    padded = _pad_rows(rows, len(kernel) // 2)
    if rows.shape[1] == 1:
        return np.correlate(padded[:, 0], kernel)[::hop, None]
    shape = (len(rows), len(kernel), rows.shape[1])
    return kernel @ as_strided(padded, shape, (padded.strides[0], *padded.strides))[::hop]


def _find_anchors(loudness: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the fractional positions and strengths of the extrema, which are invariant to trimming."""
    margin = _PATCH_TAPS * _TAP_HOP // 2 + 1
    slope = np.diff(loudness)
    extrema = np.flatnonzero(slope[:-1] * slope[1:] < 0)
    extrema = extrema[(extrema >= margin) & (extrema < len(loudness) - margin)]
    extrema = extrema[_select_anchors(np.abs(loudness[extrema + 1]))]
    positions = extrema + 0.5 + slope[extrema] / (slope[extrema] - slope[extrema + 1])
    return positions, np.abs(loudness[extrema + 1])


def _select_anchors(strengths: FloatArray) -> IntArray:
    """Return the index of the strongest anchor in each of _MAX_ANCHORS bins, to cover the whole recording."""
    if len(strengths) <= _MAX_ANCHORS:
        return np.arange(len(strengths))
    bins = np.arange(len(strengths)) * _MAX_ANCHORS // len(strengths)
    return np.lexsort((-strengths, bins))[np.searchsorted(bins, np.arange(_MAX_ANCHORS))]


@cache
def _build_hash_tables() -> tuple[FloatArray, IntArray]:
    """Return random directions, and a random code for each signed direction.

    NumPy guarantees that the stream of RandomState never changes, so stored hashes stay valid.
    """
    random_state = np.random.RandomState(0)
    shape = (_PATCH_TAPS * (N_CEPSTRA - 1), _N_DIRECTIONS)
    factorizations = [
        np.linalg.svd(random_state.normal(size=shape), full_matrices=False) for _ in range(_N_HASH_TABLES)
    ]
    directions = np.hstack([left @ right for left, _, right in factorizations]).astype(np.float32)
    codes = random_state.randint(1 << 32, size=(_N_HASH_TABLES, 2 * _N_DIRECTIONS), dtype=np.uint32)
    return directions, codes


def _hash_patches(patches: FloatArray) -> IntArray:
    """Hash the signed directions of each patch's largest projections, into (n_patches, n_tables)."""
    directions, codes = _build_hash_tables()
    bits = (patches @ directions).reshape(-1, _N_HASH_TABLES, _N_DIRECTIONS).view(np.uint32)
    # Float magnitudes sort as their bits do. The lowest byte carries direction and sign, to avoid an argsort.
    sort_keys = bits & 0x7FFFFF00 | bits >> 31 | np.arange(0, 2 * _N_DIRECTIONS, 2, dtype=np.uint32)
    sort_keys.sort()
    signed_directions = sort_keys[..., -_DIRECTIONS_PER_HASH:] & 0xFF
    return codes[np.arange(_N_HASH_TABLES)[:, None], signed_directions].sum(-1, dtype=np.uint32)
