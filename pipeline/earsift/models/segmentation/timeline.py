"""Timelines: the labeled segments of a recording.

Per-step scores determine the boundaries. The model then classifies each interval between two boundaries as
if it were a recording, so a segment's confidence has the same calibration as a recording's.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from earsift.arrays import BoolArray, Frames
from earsift.audio.features.frames import FRAME_SETTINGS, convert_db_to_levels
from earsift.models import passages
from earsift.models.segmentation.frame_scores import MUSIC_BACKGROUND, SPEECH, FrameScores
from earsift.models.segmentation.intervals import Interval, find_runs, to_frames, to_intervals, to_seconds

SILENCE = "silence"

_MIN_SILENCE_FRAMES = to_frames(1.5)  # a shorter pause belongs to the surrounding segment
# A frame is also silent if it is both 55 dB below the loudest frame and below _MAX_SILENCE_LEVEL.
_RELATIVE_SILENCE_LEVELS = round(55 / FRAME_SETTINGS.step_db)
_MAX_SILENCE_LEVEL = int(convert_db_to_levels(np.array(-45.0)))
_MUSIC_THRESHOLD = 0.2  # a segment has background music if its music_background is at least this


@dataclass(frozen=True)
class Segment:
    """An interval with one label. Only speech has a `music_background`. The field names are column names."""

    start_s: float
    end_s: float
    label: str
    confidence: float
    music_background: float | None = None

    @property
    def interval(self) -> Interval:
        """The start and the end, in frames."""
        return to_frames(self.start_s), to_frames(self.end_s)

    @property
    def merge_key(self) -> tuple[str, bool]:
        """The label, and whether there is background music. Adjacent segments with equal keys are merged."""
        return self.label, (self.music_background or 0) >= _MUSIC_THRESHOLD


def compute_timeline(scores: FrameScores, intervals: Sequence[Interval] | None = None) -> list[Segment]:
    """Return the segments of one frame block, or only of `intervals`, timed from the start of the block."""
    segments = []
    if intervals is None:
        is_silent = _detect_silence(scores.frames)
        segments = [Segment(*to_seconds(interval), SILENCE, 1.0) for interval in to_intervals(is_silent)]
        intervals = to_intervals(~is_silent)

    label_intervals = [piece for start, end in intervals for piece in scores.split_by_label(start, end)]
    predictions = dict(zip(label_intervals, scores.predict(label_intervals), strict=True))
    speech_intervals = [interval for interval in label_intervals if predictions[interval].label == SPEECH]
    for interval in speech_intervals:
        subintervals = scores.split_by_background_music(*interval)
        if len(subintervals) == 1:
            continue
        speech_prediction = predictions.pop(interval)
        for subinterval, prediction in zip(subintervals, scores.predict(subintervals), strict=True):
            if prediction.label == SPEECH:
                predictions[subinterval] = prediction
            else:
                predictions[subinterval] = replace(speech_prediction, extras=prediction.extras)

    for interval, prediction in predictions.items():
        music_background = prediction.extras.get(MUSIC_BACKGROUND) if prediction.label == SPEECH else None
        segments.append(
            Segment(*to_seconds(interval), prediction.label, prediction.confidence, music_background)
        )
    return _merge_adjacent(sorted(segments, key=lambda segment: segment.start_s))


def concatenate_timelines(
    blocks: Sequence[tuple[int, Sequence[Segment]]], duration_s: float
) -> list[Segment]:
    """Return a recording's timeline, given the frame count and the segments of each of its `blocks`."""
    shifted_segments = []
    offset = 0
    for frame_count, block_segments in blocks:
        for segment in block_segments:
            start_s, end_s = to_seconds(segment.interval, offset)
            shifted_segments.append(replace(segment, start_s=start_s, end_s=end_s) if offset else segment)
        offset += frame_count
    segments = _merge_adjacent(shifted_segments)
    if segments and to_frames(segments[-1].end_s) == offset:
        segments[-1] = replace(segments[-1], end_s=duration_s)  # the last frame ends before the audio does
    return segments


def _detect_silence(frames: Frames) -> BoolArray:
    threshold = min(_MAX_SILENCE_LEVEL, int(frames.max(initial=0)) - _RELATIVE_SILENCE_LEVELS)
    is_silent = passages.find_silent_frames(frames, threshold - 1)
    if is_silent.any():
        for start, end in find_runs(is_silent):
            if end - start < min(_MIN_SILENCE_FRAMES, len(frames)):
                is_silent[start:end] = False
    return is_silent


def _merge_adjacent(segments: Iterable[Segment]) -> list[Segment]:
    merged: list[Segment] = []
    for segment in segments:
        if merged and merged[-1].merge_key == segment.merge_key and merged[-1].end_s == segment.start_s:
            merged[-1] = _merge_pair(merged[-1], segment)
        else:
            merged.append(segment)
    return merged


def _merge_pair(first: Segment, second: Segment) -> Segment:
    first_fraction = (first.end_s - first.start_s) / (second.end_s - first.start_s)

    def average_by_duration(first_value: float, second_value: float) -> float:
        return round(first_fraction * first_value + (1 - first_fraction) * second_value, 6)

    music_background = None
    if first.music_background is not None and second.music_background is not None:
        music_background = average_by_duration(first.music_background, second.music_background)
    confidence = average_by_duration(first.confidence, second.confidence)
    return Segment(first.start_s, second.end_s, first.label, confidence, music_background)
