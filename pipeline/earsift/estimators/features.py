"""Feature extraction for the estimators."""

import os
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from earsift.arrays import FloatArray, Frames
from earsift.audio.features.cepstra import CepstraSettings, compute_cepstra
from earsift.audio.features.frames import FRAME_SETTINGS, FRAMES_PER_SECOND
from earsift.audio.features.windows import compute_window_starts
from earsift.errors import UsageError
from earsift.models.audio_input import decode_audio
from earsift.models.experts.mixture import WindowEncoder
from earsift.settings import require_setting

Recording = str | os.PathLike[str] | Frames  # a local path, or the result of `frames_of`


def frames_of(
    audio: str | os.PathLike[str] | ArrayLike, *, rate: float | None = None, channel_axis: int | None = None
) -> Frames:
    """Compute the quantized log-mel frames of one recording.

    Parameters
    ----------
    audio : str, path-like or array-like
        A local path, or the samples of one recording, with up to eight channels.
    rate : int, optional
        The sample rate in Hz. Required if `audio` is an array.
    channel_axis : {0, 1}, optional
        The channel axis of a 2-D array, as for `Model.predict`.

    Returns
    -------
    ndarray of shape (n_frames, 40) and dtype uint8
        One frame for every 10 ms.

    Raises
    ------
    UsageError
        If `audio` is undecodable, silent, too short or a batch.

    Examples
    --------
    >>> frames_of(np.sin(np.arange(16_000)), rate=16_000).shape
    (98, 40)
    """
    frame_blocks, _ = decode_audio(audio, rate, channel_axis)
    return np.concatenate(frame_blocks)


def _load_frames(recording: Recording) -> Frames:
    if isinstance(recording, str | os.PathLike):
        return frames_of(recording)
    frames = np.asarray(recording)
    if frames.dtype != np.uint8 or frames.shape[1:] != (FRAME_SETTINGS.band_count,) or not len(frames):
        raise UsageError(
            "a recording must be a path or the result of frames_of(samples, rate=...), "
            f"got {frames.dtype} of shape {frames.shape}"
        )
    return frames


def windows_of(
    recording: Recording, *, window_s: float = 1.0, overlap: float = 0.5, log_variance: bool = True
) -> FloatArray:
    """Compute piecewise Gaussian features, the input of `MixtureOfExperts`.

    Parameters
    ----------
    recording : str, path-like or ndarray
        A local path, or frames from `frames_of`.
    window_s : float, default=1.0
        The window length in seconds, at least 0.1.
    overlap : float, default=0.5
        The fraction by which consecutive windows overlap, from 0 to 0.9.
    log_variance : bool, default=True
        Whether to return log(1 + variance) in place of the variance.

    Returns
    -------
    ndarray of shape (n_windows, 80)
        The mean of each of the 40 bands, then the variance of each.

    Raises
    ------
    UsageError
        If a parameter is out of range, or `recording` cannot be decoded.

    Examples
    --------
    >>> windows_of(frames_of(np.sin(np.arange(50_000)), rate=16_000), overlap=0).shape
    (3, 80)
    """
    require_setting(window_s >= 0.1, f"window_s must be at least 0.1, got {window_s}")
    require_setting(0 <= overlap <= 0.9, f"overlap must be from 0 to 0.9, got {overlap}")
    frames = _load_frames(recording)
    window_frames = round(window_s * FRAMES_PER_SECOND)
    hop_frames = max(1, round(window_frames * (1 - overlap)))
    encoder = WindowEncoder(window_frames, hop_frames, window_frames, log_variance)
    return encoder.compute_features(frames, compute_window_starts(len(frames), window_frames, hop_frames))


@dataclass(repr=False, eq=False)
class Cepstra(TransformerMixin, BaseEstimator):
    """Transform recordings into MFCC matrices. The defaults give Moreno and Rifkin's 26 features.

    The parameters are the `--set cepstra.NAME` settings of `earsift train`.

    Parameters
    ----------
    count : int, default=13
        The number of cepstral coefficients, including c0.
    deltas : {0, 1, 2}, default=1
        The number of derivative orders to append.
    centred : int, default=40
        The number of leading coefficients from which the recording's mean is subtracted.
    stride : int, default=1
        Keep one frame in every `stride`. Deltas are computed from all frames.
    range_db : float, default=0.0
        Drop the frames whose mean level is this many dB below the loudest frame's. 0 keeps all frames.
    bands : int, default=40
        The number of lowest mel bands to use.

    Examples
    --------
    >>> Cepstra(deltas=2).transform([frames_of(np.sin(np.arange(16_000)), rate=16_000)])[0].shape
    (98, 39)
    """

    count: int = CepstraSettings.count
    _: KW_ONLY
    deltas: int = CepstraSettings.deltas
    centred: int = CepstraSettings.centred
    stride: int = CepstraSettings.stride
    range_db: float = CepstraSettings.range_db
    bands: int = CepstraSettings.bands

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags

    def fit(self, X: Iterable[Recording], y: object = None) -> Cepstra:
        """Do nothing, since this transformer is stateless.

        Parameters
        ----------
        X : iterable of str, path-like or ndarray
            Local paths, or frames from `frames_of`.
        y : None
            Ignored.

        Returns
        -------
        self
            The unchanged transformer.

        Examples
        --------
        >>> Cepstra().fit(["crawl/speech0.mp3"])
        Cepstra()
        """
        return self

    def transform(self, X: Iterable[Recording]) -> list[FloatArray]:
        """Compute the cepstra of each recording.

        Parameters
        ----------
        X : iterable of str, path-like or ndarray
            Local paths, or frames from `frames_of`.

        Returns
        -------
        list of ndarray of shape (n_frames, count * (1 + deltas))
            One matrix for each recording.

        Raises
        ------
        ValueError
            If a parameter is out of range, or a recording cannot be decoded.

        Examples
        --------
        >>> Cepstra().transform(["crawl/speech0.mp3"])[0].shape[1]
        26
        """
        if isinstance(X, str | os.PathLike):
            raise ValueError(f"X must be a list of recordings, got the single path {X}")
        settings = CepstraSettings(**self.get_params())
        return [compute_cepstra(_load_frames(recording), settings) for recording in X]
