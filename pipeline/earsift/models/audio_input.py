"""Decoding the audio argument of the Python API, which must be one recording and not a batch."""

import os

import numpy as np

from earsift.arrays import Audio, BoolArray, Frames
from earsift.audio.decode.recording import load_audio
from earsift.errors import UsageError

_WINDOW_SAMPLES = 2048
_MIN_WINDOWS = 8
_MAX_WINDOWS = 128
_MIN_COHERENCE = 0.04  # the expected value is 0 for independent signals, and 1 for scaled copies


def decode_audio(audio: Audio, rate: float | None, channel_axis: int | None) -> tuple[list[Frames], float]:
    """Return one recording's log-mel frames, in blocks of up to ten minutes, and its duration in seconds.

    The shape of a 2-D array does not distinguish channels from stacked recordings. It is accepted if
    `channel_axis` is given, if its shape is (n_samples, 2), or if its channels are coherent.
    """
    decoded = load_audio(audio, rate)  # also rejects invalid dtypes, shapes and rates
    if isinstance(audio, str | os.PathLike | bytes) or np.ndim(audio) != 2:
        return decoded

    samples = np.asarray(audio)
    shorter_axis = int(np.argmin(samples.shape))
    if channel_axis is not None:
        if channel_axis not in (shorter_axis, shorter_axis - 2):
            raise UsageError(
                f"channel_axis must be {shorter_axis}, the shorter axis of an array of shape "
                f"{samples.shape}, got {channel_axis!r}"
            )
    elif samples.shape[1] != 2 and not _is_one_recording(np.moveaxis(samples, shorter_axis, 0)):
        raise UsageError(
            f"an array of shape {samples.shape} contains unrelated signals, so it may be a batch; give one "
            f"recording at a time, or pass channel_axis={shorter_axis} if they are the channels of one"
        )
    return decoded


def _is_one_recording(channels: np.ndarray) -> bool:
    """Return whether all the non-constant `channels` are linked by a chain of coherent pairs."""
    from scipy.sparse.csgraph import connected_components

    varying_indices = [index for index, channel in enumerate(channels) if channel.min() != channel.max()]
    if len(varying_indices) < 2:
        return True
    is_coherent = _find_coherent_pairs(channels)[np.ix_(varying_indices, varying_indices)]
    return connected_components(is_coherent, directed=False, return_labels=False) == 1


def _find_coherent_pairs(channels: np.ndarray) -> BoolArray:
    """Return a square mask of the pairs of `channels` whose phase difference is consistent over time.

    The measure is the pairwise phase consistency, averaged over frequency. Unlike correlation, it is
    insensitive to gain, filtering and the delay between microphones.
    """
    sample_count = channels.shape[1]
    window_samples = min(_WINDOW_SAMPLES, sample_count // _MIN_WINDOWS)
    window_count = min(_MAX_WINDOWS, sample_count // window_samples)
    starts = np.linspace(0, sample_count - window_samples, window_count, dtype=int)
    windows = np.nan_to_num(channels[:, starts[:, None] + np.arange(window_samples)].astype(np.float64))
    windows -= windows.mean(axis=2, keepdims=True)
    # Shape (n_bins, n_channels, n_windows). Digital silence has phasor 0, and is not counted.
    phasors = np.sign(np.fft.rfft(windows * np.hanning(window_samples))).transpose(2, 0, 1)
    resultants = np.abs(phasors @ phasors.conj().mT)
    counts = np.abs(phasors) @ np.abs(phasors).mT
    consistency = (resultants**2 - counts).sum(axis=0)
    return consistency > _MIN_COHERENCE * np.maximum((counts**2 - counts).sum(axis=0), 1)
