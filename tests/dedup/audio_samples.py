"""Long test signals concatenated from the real clips."""

from functools import cache
from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

from earsift.audio.decode.recording import decode_to_mono

SAMPLE_RATE = 16_000
CLIPS_DIRECTORY = Path(__file__).parents[1] / "data" / "clips"


@cache
def _concatenate_clips(label):
    paths = sorted((CLIPS_DIRECTORY / label).iterdir())
    clips = [np.concatenate(list(decode_to_mono(path.read_bytes(), path.name))) for path in paths]
    return np.concatenate([0.05 * clip / clip.std() for clip in clips])


def load_excerpt(label, start_s, end_s):
    start, end = round(start_s * SAMPLE_RATE), round(end_s * SAMPLE_RATE)
    excerpt = _concatenate_clips(label)[start:end]
    assert len(excerpt) == end - start
    return excerpt


def make_silence(duration_s):
    return np.zeros(round(duration_s * SAMPLE_RATE))


def apply_telephone_filter(audio):
    return signal.sosfilt(signal.butter(8, (300, 3400), "bandpass", fs=SAMPLE_RATE, output="sos"), audio)


def write_audio(path, audio):
    """Write 16-bit samples in the format that the suffix of `path` names."""
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, (np.clip(audio, -1, 1) * 32767).astype(np.int16), SAMPLE_RATE)
