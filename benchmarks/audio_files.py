"""Reading and writing the audio that the benchmarks generate."""

import io
import tarfile
import wave
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from earsift.arrays import FloatArray
from earsift.audio.decode.recording import decode_to_mono
from earsift.audio.features.frames import FRAME_SETTINGS

SAMPLE_RATE = FRAME_SETTINGS.sample_rate
INT16_MAX = 32_767


def load_samples(path: Path | str) -> FloatArray:
    """Decode the file at `path` to mono at SAMPLE_RATE."""
    path = Path(path)
    return np.concatenate(list(decode_to_mono(path.read_bytes(), path.name)))


def encode_pcm_wav(pcm: NDArray[np.int16], sample_rate: int) -> bytes:
    """Return a WAV file of `pcm`, which has shape (samples,) or (channels, samples)."""
    channels = np.atleast_2d(pcm)
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(len(channels))
        file.setsampwidth(2)
        file.setframerate(sample_rate)
        file.writeframes(channels.T.tobytes())
    return buffer.getvalue()


def write_wav(path: Path, audio: FloatArray, sample_rate: int = SAMPLE_RATE) -> None:
    """Write mono `audio` as 16-bit WAV, scaled down if it exceeds full scale."""
    scaled = audio / max(1, np.abs(audio).max())
    path.write_bytes(encode_pcm_wav((scaled * INT16_MAX).astype(np.int16), sample_rate))


def write_tar(archive_path: Path, paths: Iterable[Path]) -> None:
    """Write the files at `paths` to a tar archive, which is compressed if `archive_path` ends in `.gz`."""
    mode: Literal["w:gz", "w"] = "w:gz" if archive_path.suffix == ".gz" else "w"
    with tarfile.open(archive_path, mode, dereference=True) as archive:  # store hard links as files
        for path in paths:
            archive.add(path, path.name)
