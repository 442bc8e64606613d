"""Fingerprints, and the alignment of two recordings.

A fingerprint has hashes, which find candidate pairs, and a sketch, the compact features on which a pair is
aligned. `overlaps` is the fraction of each recording's non-silent time that the other contains.
"""

import numpy as np
import pytest
from scipy import signal

from earsift.audio.features.spectrum import compute_log_mel
from earsift.commands.dedup.align import align_sketches
from earsift.commands.dedup.fingerprint import Sketch, compute_fingerprint
from tests.dedup.audio_samples import SAMPLE_RATE, apply_telephone_filter, load_excerpt

TIMES_S = np.arange(12 * SAMPLE_RATE) / SAMPLE_RATE


def fingerprint_audio(audio):
    return compute_fingerprint([compute_log_mel(audio)])


def align_audio(first, second):
    return align_sketches(*(Sketch.from_bytes(fingerprint_audio(audio).sketch) for audio in (first, second)))


def make_noise(seed, duration_s=12):
    return np.random.default_rng(seed).normal(0, 0.05, duration_s * SAMPLE_RATE)


@pytest.mark.parametrize("seed", range(12))
def test_overlap_invariant_to_gain_offset_and_bandwidth(seed):
    rng = np.random.default_rng(seed)
    start_s = rng.uniform(0, 20)
    original = load_excerpt(["speech", "music"][seed % 2], start_s, start_s + 20)
    first_sample = rng.integers(4 * SAMPLE_RATE)
    trimmed = original[first_sample : first_sample + 16 * SAMPLE_RATE]
    duplicate = np.insert(
        trimmed, rng.integers(2 * SAMPLE_RATE, 14 * SAMPLE_RATE), make_noise(seed, 4)
    ) * rng.uniform(0.1, 2)
    if seed % 3:
        duplicate = apply_telephone_filter(duplicate)
    # Both recordings last 20 s, and they share 16 s.
    assert align_audio(original, duplicate).overlaps == pytest.approx((0.8, 0.8), abs=0.1)
    assert len(np.intersect1d(fingerprint_audio(original).hashes, fingerprint_audio(duplicate).hashes)) >= 10


@pytest.mark.parametrize(
    "make_audio",
    [
        make_noise,
        lambda variant: 0.1 * np.sin(2 * np.pi * (440 + variant) * TIMES_S),
        lambda variant: (
            0.1 * np.sin(2 * np.pi * (1000 + 5 * variant) * TIMES_S) * ((TIMES_S + 0.3 * variant) % 1 < 0.4)
        ),
        lambda variant: 0.1 * np.sign(np.sin(2 * np.pi * 50 * TIMES_S + variant)) + make_noise(variant) / 100,
        lambda variant: np.roll(np.resize(load_excerpt("music", 0, 1.87), len(TIMES_S)), 5000 * variant),
        lambda variant: 0.1 * signal.chirp(TIMES_S, 300, 12, 3000 + 100 * variant, "logarithmic"),
        lambda variant: make_noise(variant) / 1e4,
        lambda variant: np.r_[load_excerpt("music", 0, 1), np.zeros((10 + variant) * SAMPLE_RATE)],
        lambda variant: (
            load_excerpt("music", 0, 12) + load_excerpt("speech", 12 * variant, 12 * variant + 12)
        ),
    ],
    ids=[
        "noise",
        "tone",
        "beeps",
        "hum",
        "loop",
        "sweep",
        "faint noise",
        "short sound and silence",
        "different speech over the same music",
    ],
)
def test_similar_sounds_do_not_match(make_audio):
    assert align_audio(make_audio(0), make_audio(1)) == ((0, 0), [])


def test_overlap_excludes_silence():
    prefix = np.r_[load_excerpt("music", 0, 8), np.zeros(60 * SAMPLE_RATE)]
    assert align_audio(np.r_[prefix, load_excerpt("speech", 0, 8)], prefix).overlaps == pytest.approx(
        (0.5, 1), abs=0.07
    )


def test_shared_theme_matches_without_overlap():
    theme = load_excerpt("music", 0, 25)
    overlaps, matches = align_audio(
        np.r_[theme, load_excerpt("speech", 0, 5)], np.r_[theme, load_excerpt("speech", 9, 14)]
    )
    assert overlaps == (0, 0)
    assert matches[0].offset_s == pytest.approx(0, abs=0.02)
    np.testing.assert_allclose(matches[0].intervals, [(0, 25)], atol=0.5)


def test_overlap_counts_repetition_once():
    speech = load_excerpt("speech", 0, 8)
    assert align_audio(np.tile(speech, 3), speech).overlaps == pytest.approx((1 / 3, 1), abs=0.05)


def test_hashes_bounded_and_independent_of_frame_blocks():
    frames = compute_log_mel(
        np.r_[load_excerpt("speech", 0, 45), load_excerpt("music", 0, 45), load_excerpt("other", 0, 45)]
    )
    first = compute_fingerprint([frames])
    second = compute_fingerprint([frames[1003:7001], frames[7001:]])
    assert max(len(first.hashes), len(second.hashes)) <= 768
    assert len(np.intersect1d(first.hashes, second.hashes)) >= 50
    alignment = align_sketches(Sketch.from_bytes(first.sketch), Sketch.from_bytes(second.sketch))
    # `second` lacks the first 1003 frames, which are 10 s of the 135 s.
    assert alignment.overlaps == pytest.approx((125 / 135, 1), abs=0.03)


@pytest.mark.parametrize("frame_count", [1, 2, 5, 51, 290])
def test_short_recording_has_no_hashes(frame_count):
    assert not len(compute_fingerprint([compute_log_mel(make_noise(0, 3))[:frame_count]]).hashes)


@pytest.mark.parametrize("seed", range(4))
def test_replaced_word_is_not_matched(seed):
    original = load_excerpt("speech", 4 * seed, 4 * seed + 12)
    word_length = round(0.3 * SAMPLE_RATE)
    words = original[: len(original) // word_length * word_length].reshape(-1, word_length)
    replaced_index, source_index = 5 + np.argsort(words[5:-5].std(axis=1))[[-1, -8]]
    edited = words.copy()
    edited[replaced_index] = words[source_index]

    def covers_word(alignment):
        word_center_s = (replaced_index + 0.5) * word_length / SAMPLE_RATE
        return any(start_s < word_center_s < end_s for start_s, end_s in alignment.matches[0].intervals)

    assert covers_word(align_audio(original, apply_telephone_filter(original)))
    assert not covers_word(align_audio(original, edited.ravel()))
