"""Numba kernels for the high-pass filter and the log-mel spectrogram.

Library FFTs transform one frame at a time, and copying the frames costs more than the transform. Here a
batch of frames is interleaved in the CPU cache, and each innermost loop is vectorized across the batch.
A lane is the index of a frame within its batch.
"""

from collections.abc import Iterable, Iterator

import numba
import numpy as np

from earsift.arrays import FloatArray, Frames
from earsift.audio.features.frames import FRAME_SETTINGS, count_frames, load_mel_filters
from earsift.audio.jit import compile_kernel

MEL_FILTERS = load_mel_filters()
_BAND_COUNT = FRAME_SETTINGS.band_count
_BAND_BIN_RANGES = np.array([np.flatnonzero(weights)[[0, -1]] for weights in MEL_FILTERS])  # inclusive
_BATCH_SIZE = 64  # frames

_WINDOW_LENGTH = FRAME_SETTINGS.window_length
_HOP_LENGTH = FRAME_SETTINGS.hop_length
_OVERLAP_HOPS = _WINDOW_LENGTH // _HOP_LENGTH  # the number of later hops that a frame overlaps
_WINDOW = np.hamming(_WINDOW_LENGTH + 1).astype(np.float32) / 2  # includes the 1/2 of `_compute_powers`

# Even and odd samples are the real and imaginary parts of a complex FFT of half the size.
_FFT_SIZE = FRAME_SETTINGS.fft_size // 2
_TWIDDLES = np.exp(-1j * np.pi * np.arange(2 * _FFT_SIZE) / _FFT_SIZE).astype(np.complex64)
_DIGIT_REVERSAL = np.arange(_FFT_SIZE).reshape(4, 4, 4, 4).T.ravel()  # the output row of each bin

# The lowest power that rounds to level 0.
_MIN_POWER = np.float32(10 ** ((FRAME_SETTINGS.floor_db - FRAME_SETTINGS.step_db / 2) / 10))
_BIT_VALUES = 2 ** np.arange(7, -1, -1, dtype=np.float32)  # the value of each bit of a uint8 level
_BIT_POWER_RATIOS = (10 ** (_BIT_VALUES.astype(float) * FRAME_SETTINGS.step_db / 10)).astype(np.float32)

HIGH_PASS_HZ = 20
# A second-order Butterworth high-pass filter, by the bilinear transform.
_WARPED_CUTOFF = np.tan(np.pi * HIGH_PASS_HZ / FRAME_SETTINGS.sample_rate)
_GAIN = 1 / (1 + np.sqrt(2) * _WARPED_CUTOFF + _WARPED_CUTOFF**2)
_FEEDBACK_1 = 2 * (1 - _WARPED_CUTOFF**2) * _GAIN
_FEEDBACK_2 = -(1 - np.sqrt(2) * _WARPED_CUTOFF + _WARPED_CUTOFF**2) * _GAIN
_SUBNORMAL_GUARD = 1e-20  # keeps a decaying output out of the subnormal range, which is slow


def apply_high_pass(blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
    """Remove the DC offset and infrasound from consecutive `blocks` of 16 kHz samples."""
    state = None
    for block in filter(len, blocks):
        if state is None:  # the steady state for the first sample, so that a DC offset causes no click
            state = np.array([block[0], block[0], 0, 0], np.float64)
        yield _filter_block(np.require(block, np.float32, ("C", "A", "W")), state)


def compute_log_mel(samples: FloatArray) -> Frames:
    """Return the frames of 16 kHz mono `samples` in [-1, 1]. Each frame depends only on its own window."""
    return _compute_mel_levels(np.require(samples, np.float32, ("C", "A", "W")), count_frames(len(samples)))


@compile_kernel("(float32[::1], float64[::1])")
def _filter_block(samples: FloatArray, state: FloatArray) -> FloatArray:
    """Apply the biquad. `state` holds x[n-1], x[n-2], y[n-1] and y[n-2], and is updated in place."""
    output = np.empty_like(samples)
    x1, x2, y1, y2 = state
    for index, x in enumerate(samples):
        y = _GAIN * (x - 2 * x1 + x2) + _SUBNORMAL_GUARD + _FEEDBACK_2 * y2 + _FEEDBACK_1 * y1
        x1, x2 = x, x1
        y1, y2 = y, y1
        output[index] = y
    state[:] = x1, x2, y1, y2
    return output


@numba.njit(inline="always")
def _multiply_complex(z: complex, w: complex) -> complex:
    """Return z * w. Numba's operator checks for infinities, which prevents vectorization."""
    return complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


@numba.njit(inline="always")
def _load_complex(row: FloatArray, lane: int) -> complex:
    """Read from a row that holds all real parts and then all imaginary parts, to avoid SIMD shuffles."""
    return complex(row[lane], row[lane + _BATCH_SIZE])


@numba.njit(inline="always")
def _store_complex(row: FloatArray, lane: int, value: complex) -> None:
    row[lane] = value.real
    row[lane + _BATCH_SIZE] = value.imag


@numba.njit(inline="always")
def _load_batch(
    samples: FloatArray, first_frame: int, count: int, hops: FloatArray, rows: FloatArray
) -> None:
    """Write `count` windowed, zero-padded frames to `rows`. `hops` is scratch space."""
    for lane in range(count + _OVERLAP_HOPS):  # frames overlap, so each hop is transposed only once
        start = (first_frame + lane) * _HOP_LENGTH
        for index, sample in enumerate(samples[start : start + _HOP_LENGTH]):
            hops[index, lane] = sample
    for index in range(_WINDOW_LENGTH):
        target = rows[index // 2, index % 2 * _BATCH_SIZE :]
        source = hops[index % _HOP_LENGTH, index // _HOP_LENGTH :]
        weight = _WINDOW[index]
        for lane in range(_BATCH_SIZE):
            target[lane] = source[lane] * weight
    rows[_WINDOW_LENGTH // 2 :] = 0


@numba.njit(inline="always")
def _apply_fft(rows: FloatArray) -> None:
    """Apply a radix-4 decimation-in-frequency FFT in place. The output is in digit-reversed order."""
    for stride in (64, 16, 4, 1):
        for group in range(0, _FFT_SIZE, 4 * stride):
            for index in range(group, group + stride):
                exponent = (index - group) * _FFT_SIZE // (2 * stride)
                twiddle1 = _TWIDDLES[exponent]
                twiddle2 = _TWIDDLES[2 * exponent]
                twiddle3 = _TWIDDLES[3 * exponent]
                row0 = rows[index]
                row1 = rows[index + stride]
                row2 = rows[index + 2 * stride]
                row3 = rows[index + 3 * stride]
                for lane in range(_BATCH_SIZE):
                    even_sum = _load_complex(row0, lane) + _load_complex(row2, lane)
                    even_difference = _load_complex(row0, lane) - _load_complex(row2, lane)
                    odd_sum = _load_complex(row1, lane) + _load_complex(row3, lane)
                    odd_difference = _load_complex(row1, lane) - _load_complex(row3, lane)
                    rotated = complex(-odd_difference.imag, odd_difference.real)  # multiplied by i
                    _store_complex(row0, lane, even_sum + odd_sum)
                    _store_complex(row1, lane, _multiply_complex(even_difference - rotated, twiddle1))
                    _store_complex(row2, lane, _multiply_complex(even_sum - odd_sum, twiddle2))
                    _store_complex(row3, lane, _multiply_complex(even_difference + rotated, twiddle3))


@numba.njit(inline="always")
def _compute_powers(rows: FloatArray, powers: FloatArray) -> None:
    """Write the power spectrum of the real signal to `powers`, given its half-size transform Z in `rows`.

    Bin k is (Z[k] + Z[-k]* - i twiddle (Z[k] - Z[-k]*)) / 2.
    """
    for k in range(1, _FFT_SIZE):
        row = rows[_DIGIT_REVERSAL[k]]
        mirrored_row = rows[_DIGIT_REVERSAL[_FFT_SIZE - k]]
        twiddle = _TWIDDLES[k] * np.complex64(1j)
        for lane in range(_BATCH_SIZE):
            direct = _load_complex(row, lane)
            mirrored = _load_complex(mirrored_row, lane).conjugate()
            value = direct + mirrored - _multiply_complex(direct - mirrored, twiddle)
            powers[k, lane] = value.real**2 + value.imag**2


@numba.njit
def _quantize_powers(powers: FloatArray) -> None:
    """Convert `powers` to levels in place, by binary search, since Numba cannot vectorize a logarithm."""
    for lane in range(len(powers)):
        level = np.float32(0)
        threshold = _MIN_POWER
        for bit in range(8):
            if powers[lane] >= threshold * _BIT_POWER_RATIOS[bit]:
                level = level + _BIT_VALUES[bit]
                threshold = threshold * _BIT_POWER_RATIOS[bit]
        powers[lane] = level


@compile_kernel("(float32[::1], intp)")
def _compute_mel_levels(samples: FloatArray, frame_count: int) -> Frames:
    frames = np.empty((frame_count, _BAND_COUNT), np.uint8)
    band_values = np.empty(_BATCH_SIZE, np.float32)
    rows = np.empty((_FFT_SIZE, 2 * _BATCH_SIZE), np.float32)
    powers = np.zeros((_FFT_SIZE + 1, _BATCH_SIZE), np.float32)
    hops = np.zeros((_HOP_LENGTH, _BATCH_SIZE + _OVERLAP_HOPS), np.float32)
    for first_frame in range(0, frame_count, _BATCH_SIZE):
        count = min(_BATCH_SIZE, frame_count - first_frame)
        _load_batch(samples, first_frame, count, hops, rows)
        _apply_fft(rows)
        _compute_powers(rows, powers)
        for band in range(_BAND_COUNT):
            band_values[:] = 0
            for k in range(_BAND_BIN_RANGES[band, 0], _BAND_BIN_RANGES[band, 1] + 1):
                for lane in range(_BATCH_SIZE):
                    band_values[lane] += MEL_FILTERS[band, k] * powers[k, lane]
            _quantize_powers(band_values)
            for lane in range(count):
                frames[first_frame + lane, band] = band_values[lane]
    return frames
