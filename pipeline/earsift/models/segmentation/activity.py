"""Speech activity detection from per-frame probabilities or from signal level."""

import numpy as np

from earsift.arrays import BoolArray, FloatArray, Frames
from earsift.audio.features.frames import compute_band_powers
from earsift.models.segmentation.intervals import Interval, merge_intervals, to_frames, to_intervals, to_mask

MIN_PAUSE_FRAMES = to_frames(0.2)
_MIN_PHRASE_FRAMES = to_frames(0.07)  # anything shorter is treated as a click
# Hysteresis: speech must exceed the peak threshold somewhere, and lasts while above the sustain threshold.
_PEAK_THRESHOLD = 0.55
_SUSTAIN_THRESHOLD = 0.45
_VOICE_BANDS = slice(2, 32)  # 150 Hz to 4.5 kHz
_NOISE_FLOOR_MARGIN_DB = 9
# The level threshold is the noise floor plus the margin, clipped to this range below the peak.
_MIN_BELOW_PEAK_DB = 20
_MAX_BELOW_PEAK_DB = 38


def find_phrases(speech_probabilities: FloatArray) -> list[Interval]:
    """Return the intervals of speech between pauses, given a probability for each frame."""
    candidates = to_intervals(speech_probabilities > _SUSTAIN_THRESHOLD)
    if not candidates:
        return []
    peaks = np.maximum.reduceat(speech_probabilities, [start for start, _ in candidates]).tolist()
    confirmed = [interval for interval, peak in zip(candidates, peaks, strict=True) if peak > _PEAK_THRESHOLD]
    phrases = merge_intervals(confirmed, MIN_PAUSE_FRAMES)
    return [(start, end) for start, end in phrases if end - start >= _MIN_PHRASE_FRAMES]


def compute_speech_mask(speech_probabilities: FloatArray) -> BoolArray:
    """Return a mask of the frames that lie within `find_phrases(speech_probabilities)`."""
    return to_mask(find_phrases(speech_probabilities), len(speech_probabilities))


def detect_activity_by_level(frames: Frames) -> BoolArray:
    """Return a mask of the loud frames of clean speech, including its short pauses.

    Training computes the mask before it mixes in other audio, and uses it as the speech activity target.
    """
    level_db = 10 * np.log10(compute_band_powers(frames[:, _VOICE_BANDS]).sum(axis=1))
    noise_floor_db, peak_db = np.percentile(level_db, (8, 98))
    min_threshold_db, max_threshold_db = peak_db - np.array([_MAX_BELOW_PEAK_DB, _MIN_BELOW_PEAK_DB])
    threshold_db = np.clip(noise_floor_db + _NOISE_FLOOR_MARGIN_DB, min_threshold_db, max_threshold_db)
    return compute_speech_mask((level_db > threshold_db).astype(np.float64))
