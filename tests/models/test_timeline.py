"""Segmenting a recording into a timeline of labels."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from earsift import load_model
from earsift.audio.decode.recording import compute_frames_from_array
from earsift.models.segmentation import segmenter
from tests.models.signals import CONTENT_MODEL, GENDER_MODEL, SAMPLE_RATE, load_samples, synthesize_frames


def compute_segments(model, frames, block_boundaries=()):
    """Segment `frames`, which are divided into frame blocks at the indices `block_boundaries`."""
    models = [CONTENT_MODEL, model] if model.only else [model]
    blocks = segmenter.segment_recording(models, np.split(frames, block_boundaries))
    duration_s = len(frames) / 100 + 0.02
    return [SimpleNamespace(**row) for row in segmenter.build_segment_rows(blocks, model.task, duration_s)]


def test_boundaries_match_label_changes():
    segments = compute_segments(
        CONTENT_MODEL, synthesize_frames(("music", 8), ("speech", 12), ("silence", 3), ("music", 6))
    )
    assert [segment.label for segment in segments] == ["music", "speech", "silence", "music"]
    assert [segment.end_s for segment in segments] == pytest.approx([8, 20, 23, 29.02], abs=0.3)
    assert [segment.music_background for segment in segments] == [None, 0.25, None, None]


def test_short_interruptions_are_smoothed():
    frames = synthesize_frames(("speech", 6), ("music", 0.4), ("speech", 6), ("silence", 0.7), ("speech", 6))
    assert [segment.label for segment in compute_segments(CONTENT_MODEL, frames)] == ["speech"]


def test_segments_merge_across_blocks():
    segments = compute_segments(
        CONTENT_MODEL, synthesize_frames(("speech", 20), ("music", 10)), block_boundaries=[1000]
    )
    assert [(segment.label, round(segment.end_s)) for segment in segments] == [("speech", 20), ("music", 30)]


@pytest.mark.parametrize("seed", range(15))
def test_segments_tile_recording(seed):
    rng = np.random.default_rng(seed)
    sections = [
        (rng.choice(["music", "speech", "silence"]), rng.choice([0.01, 0.3, 2, 7])) for _ in range(seed + 1)
    ]
    frames = synthesize_frames(*sections)
    segments = compute_segments(
        CONTENT_MODEL, frames, block_boundaries=[len(frames) // 2] if len(frames) > 1 else []
    )
    assert (segments[0].start_s, segments[-1].end_s) == (0, len(frames) / 100 + 0.02)
    assert all(segment.start_s < segment.end_s for segment in segments)
    assert all(
        previous.end_s == following.start_s and previous.label != following.label
        for previous, following in pairwise(segments)
    )


def test_gated_model_covers_only_speech():
    frames = synthesize_frames(("music male", 6), ("speech female", 8), ("speech male", 8))
    speech = [segment for segment in compute_segments(CONTENT_MODEL, frames) if segment.label == "speech"]
    segments = compute_segments(GENDER_MODEL, frames)
    assert [segment.label for segment in segments] == ["female", "male"]
    assert (segments[0].start_s, segments[1].end_s) == (speech[0].start_s, 22.02)
    assert segments[0].end_s == pytest.approx(14, abs=0.3)


def test_bundled_model_segments_real_audio(clips):
    music = [path for path in clips["music"] if path.name.startswith(("cold-day", "robot-dity"))]
    sections = [load_samples(*music[:2]), load_samples(*clips["speech"][:2]), load_samples(*music[3:5])]
    segments = compute_segments(
        load_model("content"), compute_frames_from_array(np.concatenate(sections), SAMPLE_RATE)
    )
    assert [segment.label for segment in segments] == ["music", "speech", "music"]
    expected_ends_s = np.cumsum([len(section) for section in sections]) / SAMPLE_RATE
    assert [segment.end_s for segment in segments] == pytest.approx(expected_ends_s, abs=1)
