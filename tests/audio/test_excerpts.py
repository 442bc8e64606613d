"""Decoding short excerpts of a recording by seeking, and encoding clips of given intervals."""

from functools import cache

import numpy as np
import pytest

from earsift.audio.decode.recording import decode_to_mono
from earsift.audio.decode.supervisor import get_decoder
from earsift.audio.features.frames import count_frames
from earsift.audio.features.spectrum import compute_log_mel
from earsift.errors import EarsiftError
from tests.audio.synthetic import (
    CountingFile,
    decode_outcome,
    encode_audio,
    encode_wav,
    make_noise,
    make_sine,
)

FREQUENCIES_HZ = (300, 900, 2000, 3200)
QUARTER_CENTERS = (0.125, 0.375, 0.625, 0.875)
FORMATS = {
    "mp3": ("mp3", "libmp3lame"),
    "mp2": ("mp2", "mp2"),
    "adts": ("adts", "aac"),
    "m4a": ("mp4", "aac"),
    "opus": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
    "flac": ("flac", "flac"),
    "wma": ("asf", "wmav2"),
    "wav": ("wav", "pcm_s16le"),
}


@cache
def encode_four_sines(format_name):
    """Encode 24 s with a different frequency in each quarter."""
    return encode_audio(
        np.concatenate([make_sine(frequency_hz, 6) for frequency_hz in FREQUENCIES_HZ]) + make_noise(24) / 20,
        *FORMATS[format_name],
    )


def find_loudest_band(frames):
    return frames.mean(axis=0).argmax()


@pytest.mark.parametrize("format_name", FORMATS)
def test_excerpts_match_positions(format_name):
    positions, order = [0.875, 0, 0.375, 1, 0.625], [3, 0, 1, 3, 2]
    excerpts, outcome = get_decoder().decode_excerpts(encode_four_sines(format_name), positions, 1, 10)
    assert list(map(find_loudest_band, excerpts)) == [
        find_loudest_band(compute_log_mel(make_sine(FREQUENCIES_HZ[i], 1))) for i in order
    ]
    assert all(90 <= len(excerpt) <= count_frames(16_000) for excerpt in excerpts)
    assert (outcome.status, outcome.heard_s) == ("ok", pytest.approx(5, abs=0.1))
    assert outcome.duration_s == pytest.approx(24, abs=0.7)


def test_excerpts_read_little_of_long_file():
    file = CountingFile(encode_audio(make_noise(10), "mp3", "libmp3lame", piped=True) * 360)
    _, outcome = get_decoder().decode_excerpts(file, np.linspace(0, 1, 10).tolist(), 3, 30)
    assert outcome.duration_s == pytest.approx(3600, rel=0.02)
    assert file.bytes_read < len(file.getvalue()) / 25


def test_duration_estimate_with_variable_bit_rate():
    start, rest = (
        encode_audio(make_noise(10), "mp3", "libmp3lame", piped=True, bit_rate=n) for n in (8000, 64_000)
    )
    _, outcome = get_decoder().decode_excerpts(start + rest * 29, QUARTER_CENTERS, 3, 30)
    assert outcome.duration_s == pytest.approx(300, rel=0.05)


def test_excerpts_span_concatenated_mp3_files():
    concatenated = (
        encode_four_sines("mp3")
        + encode_audio(make_sine(5000, 8) + make_noise(8) / 20, "mp3", "libmp3lame") * 3
    )
    (excerpt,), outcome = get_decoder().decode_excerpts(concatenated, [0.8], 1, 10)
    assert find_loudest_band(excerpt) == find_loudest_band(compute_log_mel(make_sine(5000, 1)))
    assert outcome.duration_s == pytest.approx(48, rel=0.05)


@pytest.mark.parametrize(
    "make_file",
    [
        pytest.param(lambda: encode_wav(make_noise(9)), id="short"),
        pytest.param(lambda: b"<html>", id="not audio"),
        pytest.param(lambda: encode_four_sines("mp3")[:100_000], id="truncated"),
        pytest.param(lambda: encode_four_sines("flac")[:200_000], id="truncated flac"),
        pytest.param(
            lambda: encode_four_sines("opus") + encode_audio(make_noise(12), "ogg", "libopus"), id="chained"
        ),
        pytest.param(lambda: encode_four_sines("wav") * 2, id="concatenated"),
        pytest.param(lambda: encode_wav(np.zeros(20 * 16_000, np.int16)), id="silent"),
    ],
)
def test_unreliable_input_requires_full_decode(make_file):
    assert get_decoder().decode_excerpts(make_file(), QUARTER_CENTERS, 1, 10) is None


def test_flac_clips_follow_interval_order():
    signal = (make_noise(20) * 32768).astype(np.int16)
    intervals = [(12, 19.5), (0, 0.25), (0.125, 13), (19, 25)]
    for (start, end), clip in zip(
        intervals, get_decoder().encode_clips(encode_wav(signal), "a", intervals, "flac"), strict=True
    ):
        actual = np.concatenate(list(decode_to_mono(clip, "clip"))) * 32768
        assert np.array_equal(actual, signal[int(start * 16_000) : int(end * 16_000)])


def test_mp3_clip_is_mono_at_requested_rate():
    stereo = encode_wav(np.stack([make_noise(3, 44_100)] * 2), 44_100)
    (clip,) = get_decoder().encode_clips(stereo, "a", [(1, 2.5)], "mp3", rate=16_000)
    outcome = decode_outcome(clip)
    assert (outcome.status, outcome.codec, outcome.sample_rate, outcome.channels) == ("ok", "mp3", 16_000, 1)
    assert outcome.duration_s == pytest.approx(1.5, abs=0.05)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"<html>", "text"), (encode_wav(make_noise(1)), "no audio at 5 s")], ids=range(2)
)
def test_clip_error_names_recording(content, cause):
    with pytest.raises(EarsiftError, match=f"talk: {cause}"):
        list(get_decoder().encode_clips(content, "talk", [(5, 6)], "flac"))
