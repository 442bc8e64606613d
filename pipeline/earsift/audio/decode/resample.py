"""Polyphase resampling to 16 kHz.

The filter is FFmpeg's default, a Kaiser-windowed sinc. Its weights are computed once per sample rate,
whereas FFmpeg computes them for every file.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, lru_cache

import numba
import numpy as np

from earsift.arrays import FloatArray, IntArray
from earsift.audio.features.frames import FRAME_SETTINGS
from earsift.audio.jit import REASSOCIATION_FLAGS, compile_kernel

_TAP_COUNT = 32  # at the lower of the two sample rates
_CUTOFF = 0.97  # relative to the output's Nyquist frequency
_KAISER_BETA = 9
_SIMD_WIDTH = 8  # the taps are padded to a multiple of this
_MAX_PHASES = 2000  # exact for every common sample rate; others deviate by at most 1 part in 4,000

type _Vector4 = tuple[np.float32, np.float32, np.float32, np.float32]


@dataclass(frozen=True)
class _FilterBank:
    """The weights for one period, which maps `input_count` samples to `output_count` samples."""

    input_count: int
    output_count: int
    left_padding: int  # copies of the first sample to prepend, which center the filter on it
    input_span: int  # the number of input samples that one period reads
    input_offsets: IntArray  # (output pairs,): the first input sample that each pair of outputs reads
    weights: FloatArray  # (output pairs, 2, taps)


@cache
def _get_kaiser_table() -> tuple[FloatArray, FloatArray]:
    """Return positions in [-1, 1] and the window's values, dense enough for linear interpolation."""
    return np.linspace(-1, 1, 8193), np.kaiser(8193, _KAISER_BETA)


@lru_cache(maxsize=16)
def _design_filter_bank(sample_rate: int) -> _FilterBank:
    ratio = Fraction(sample_rate, FRAME_SETTINGS.sample_rate).limit_denominator(_MAX_PHASES)
    cutoff = min(1.0, _CUTOFF / ratio)
    half_width = math.ceil(_TAP_COUNT / cutoff / 2)
    output_count = math.lcm(ratio.denominator, 2)
    output_positions = np.arange(output_count).reshape(-1, 2, 1) * float(ratio)  # in input samples
    input_offsets = output_positions[:, 0, 0].astype(np.intp)
    tap_count = math.ceil((2 * half_width + ratio + 1) / _SIMD_WIDTH) * _SIMD_WIDTH

    weights = np.empty((len(input_offsets), 2, tap_count), np.float32)
    for pair, offset in enumerate(input_offsets):
        distances = np.arange(offset - half_width, offset - half_width + tap_count) - output_positions[pair]
        window = np.interp(distances / half_width, *_get_kaiser_table(), left=0, right=0)
        response = np.sinc(distances * cutoff) * window
        weights[pair] = response / response.sum(axis=1, keepdims=True)
    return _FilterBank(
        input_count=int(output_count * ratio),
        output_count=output_count,
        left_padding=half_width,
        input_span=int(input_offsets[-1]) + tap_count,
        input_offsets=input_offsets,
        weights=weights,
    )


@numba.njit(fastmath=REASSOCIATION_FLAGS)
def _multiply_add(sums: _Vector4, weight: np.float32, values: _Vector4) -> _Vector4:
    return (
        sums[0] + weight * values[0],
        sums[1] + weight * values[1],
        sums[2] + weight * values[2],
        sums[3] + weight * values[3],
    )


@compile_kernel("(float32[::1], intp, intp, intp[::1], float32[:, :, ::1])", reassociate=True)
def _apply_filter_bank(
    samples: FloatArray, period_count: int, input_count: int, input_offsets: IntArray, weights: FloatArray
) -> FloatArray:
    """Return the output, of shape (period_count, output_count).

    Two outputs of four periods are accumulated together, so that they share memory loads.
    """
    output = np.empty((period_count + 3, 2 * len(input_offsets)), np.float32)
    zero = np.float32(0)
    last_start = (period_count - 1) * input_count
    for period in range(0, period_count, 4):
        start = period * input_count
        period_starts = (
            start,
            min(start + input_count, last_start),
            min(start + 2 * input_count, last_start),
            min(start + 3 * input_count, last_start),
        )
        for pair, offset in enumerate(input_offsets):
            # Unsigned, since Numba tests each signed index for wraparound.
            base0 = np.uintp(period_starts[0] + offset)
            base1 = np.uintp(period_starts[1] + offset)
            base2 = np.uintp(period_starts[2] + offset)
            base3 = np.uintp(period_starts[3] + offset)
            even_sums = odd_sums = (zero, zero, zero, zero)
            for tap in range(np.uintp(weights.shape[2])):
                values = (
                    samples[base0 + tap],
                    samples[base1 + tap],
                    samples[base2 + tap],
                    samples[base3 + tap],
                )
                even_sums = _multiply_add(even_sums, weights[pair, 0, tap], values)
                odd_sums = _multiply_add(odd_sums, weights[pair, 1, tap], values)
            for row in range(4):
                output[period + row, 2 * pair] = even_sums[row]
                output[period + row, 2 * pair + 1] = odd_sums[row]
    return output[:period_count]


class Resampler:
    """A streaming resampler for mono samples. The output does not depend on the block boundaries."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._filter_bank = _design_filter_bank(sample_rate)
        self._pending: FloatArray = np.zeros(0, np.float32)

    def __call__(self, samples: FloatArray, *, last: bool = False) -> FloatArray:
        """Return the next 16 kHz samples. `last` flushes the filter."""
        if self._sample_rate == FRAME_SETTINGS.sample_rate:
            return samples
        bank = self._filter_bank
        # The edge samples are repeated, since zero padding would turn a DC offset into two clicks.
        prefix = self._pending if len(self._pending) else samples[:1].repeat(bank.left_padding)
        last_sample = (samples if len(samples) else prefix)[-1:]
        suffix = last_sample.repeat(bank.input_span if last else 0)
        padded = np.concatenate([prefix, samples, suffix])
        if not len(padded):
            return padded

        period_count = max(0, (len(padded) - bank.input_span) // bank.input_count + 1)
        output = _apply_filter_bank(padded, period_count, bank.input_count, bank.input_offsets, bank.weights)
        self._pending = padded[period_count * bank.input_count :]
        if last:
            unpadded_length = len(padded) - len(suffix) - bank.left_padding
            return output.ravel()[: math.ceil(unpadded_length * bank.output_count / bank.input_count)]
        return output.ravel()
