"""Utterances, background music and levels, on concatenations of real clips."""

import dataclasses
from itertools import pairwise

import numpy as np
import pytest
import soundfile

import earsift
from earsift.audio.decode.recording import compute_frames_from_array
from earsift.audio.features.frames import compute_mean_squares
from earsift.errors import UsageError
from earsift.models.segmentation import segmenter
from earsift.models.segmentation.utterances import MAX_UTTERANCE_FRAMES
from tests.models.signals import CONTENT_MODEL, GENDER_MODEL, SAMPLE_RATE, load_samples, synthesize_frames
from tests.support import read_store_rows

PAUSE = np.zeros(SAMPLE_RATE, np.float32)


@pytest.fixture(scope="module")
def signals(data_directory):
    def load_normalized(pattern):
        paths = sorted((data_directory / "clips").glob(pattern))
        signal = load_samples(*paths)
        return np.resize(signal * 0.05 / signal.std(), 12 * SAMPLE_RATE)

    return {
        "woman": load_normalized("speech/allison*"),
        "man": load_normalized("speech/carlo*"),
        "music": load_normalized("music/robot-dity*"),
    }


@pytest.fixture(scope="module")
def broadcast(signals):
    """Concatenate a woman for 12 s, a man from 13 s, the woman over music from 26 s, and music from 38 s."""
    woman, man, music = signals.values()
    return np.concatenate([woman, PAUSE, man, PAUSE, woman + music / 4, music])


def test_utterances_have_one_speaker_and_background(broadcast):
    rows = earsift.load_model("gender").utterances(broadcast, rate=SAMPLE_RATE)
    for start_s, end_s, gender, has_music in [
        (0, 13, "female", False),
        (12, 26, "male", False),
        (25, 39, "female", True),
    ]:
        section_rows = [row for row in rows if start_s <= row["start_s"] and row["end_s"] <= end_s]
        assert sum(row["end_s"] - row["start_s"] for row in section_rows) > 10
        assert {(row["gender"], row["music_background"] >= 0.2) for row in section_rows} == {
            (gender, has_music)
        }
        rows = [row for row in rows if row not in section_rows]
    assert not rows


def test_segment_splits_at_background_music(signals):
    signal = np.concatenate([signals["woman"], signals["woman"] + signals["music"] / 4])
    clean, with_music = earsift.load_model().segments(signal, rate=SAMPLE_RATE)
    assert (clean["label"], with_music["label"], with_music["end_s"]) == ("speech", "speech", 24)
    assert clean["music_background"] < 0.2 < with_music["music_background"]
    assert clean["end_s"] == pytest.approx(12, abs=1)


@pytest.mark.parametrize("snr_db", [5, 20])
def test_snr_and_loudness(signals, snr_db):
    noise = np.random.default_rng(0).normal(0, 0.05 * 10 ** (-snr_db / 20), 14 * SAMPLE_RATE)
    rows = earsift.load_model().utterances(np.pad(signals["woman"], SAMPLE_RATE) + noise, rate=SAMPLE_RATE)
    assert np.median([row["snr_db"] for row in rows]) == pytest.approx(snr_db, abs=3)
    assert np.median([row["loudness_db"] for row in rows]) == pytest.approx(20 * np.log10(0.05), abs=3)


@pytest.mark.parametrize("frequency_hz", [200, 1000, 5000])
def test_frame_power_matches_sample_power(frequency_hz):
    tone = 0.1 * np.sin(2 * np.pi * frequency_hz * np.arange(SAMPLE_RATE) / SAMPLE_RATE)
    assert np.median(compute_mean_squares(compute_frames_from_array(tone, SAMPLE_RATE))) == pytest.approx(
        0.005, rel=0.1
    )


def synthesize_speech(rng, duration_s):
    """Return frames of alternating phrases and pauses, and a mask of the pauses."""
    frames = synthesize_frames(("speech female", duration_s))
    frames[:, 4:] = 250
    is_pause = np.zeros(len(frames), bool)
    phrase_lengths = [40, 200, 900, 1300]
    pause_start = rng.choice(phrase_lengths)
    while pause_start < len(frames):
        pause_end = pause_start + rng.choice([25, 60, 120])
        is_pause[pause_start:pause_end] = True
        pause_start = pause_end + rng.choice(phrase_lengths)
    frames[is_pause, 4:] = 70
    return frames, is_pause


@pytest.mark.parametrize("seed", range(4))
def test_utterances_cover_speech_and_end_in_pauses(seed):
    frames, is_pause = synthesize_speech(np.random.default_rng(seed), 620)
    rows = segmenter.build_utterance_rows(
        segmenter.segment_recording([CONTENT_MODEL, GENDER_MODEL], np.split(frames, 2), with_utterances=True)
    )
    intervals = [(round(row["start_s"] * 100), round(row["end_s"] * 100)) for row in rows]
    is_covered = np.zeros(len(frames), bool)
    for start, end in intervals:
        is_covered[start:end] = True
    assert is_covered[~is_pause].all()
    inner_boundaries = [frame for frame in np.ravel(intervals) if 0 < frame < len(frames)]
    assert all(is_pause[frame - 1 : frame + 1].any() for frame in inner_boundaries)
    assert all(previous[1] <= following[0] for previous, following in pairwise(intervals))
    lengths = np.diff(intervals)[:, 0]
    assert lengths.max() <= MAX_UTTERANCE_FRAMES
    assert np.mean(lengths >= 300) > 0.9


def test_continuous_speech_is_split():
    (block,) = segmenter.segment_recording(
        [CONTENT_MODEL], [synthesize_frames(("speech", 100))], with_utterances=True
    )
    lengths = np.diff([row["frame interval"] for row in block.utterances])
    assert lengths.max() <= MAX_UTTERANCE_FRAMES
    assert lengths.sum() == 10_000


def test_stored_rows_match_model_methods(broadcast, tmp_path):
    path = tmp_path / "broadcast.wav"
    soundfile.write(path, broadcast, SAMPLE_RATE)
    store = tmp_path / "store"
    model = earsift.load_model("gender")
    earsift.classify(path, store=store, workers=1)
    result = earsift.classify(
        path, store=store, models=model, utterances=True, out=tmp_path / "o.csv", workers=1
    )
    assert result.summary["decoded"] == 0
    assert (tmp_path / "o.utterances.csv").exists()

    segments = [row for row in read_store_rows(store, "segments") if row["task"] == "gender"]
    for audio in (path, path.read_bytes()):
        for rows, expected in [
            (model.utterances(audio), read_store_rows(store, "utterances")),
            (model.segments(audio), segments),
        ]:
            assert rows == [
                pytest.approx({name: row[name] for name in rows[0]}, abs=1e-4) for row in expected
            ]
    assert earsift.classify(path, store=store, workers=1).summary["classified"] == 0

    earsift.prune(store, tasks=["gender"], workers=1)
    assert "gender" not in earsift.utterances(store).compute()
    assert earsift.classify(path, store=store, workers=1).summary["classified"] == 0
    earsift.prune(store, segments=True, workers=1)
    assert not list((store / "utterances").iterdir())


def test_model_without_speech_label_is_rejected(broadcast):
    with pytest.raises(UsageError, match="'speech'"):
        dataclasses.replace(CONTENT_MODEL, labels=("a", "b")).speech_activity(broadcast, rate=SAMPLE_RATE)
