"""Decoding valid, truncated and corrupt files: status, duration, sample values and length limits."""

import csv
import io
import random
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from earsift.audio.decode import limits
from earsift.audio.decode.outcome import DecodeError
from earsift.audio.decode.recording import RecordingDecoder, decode_to_mono, load_frame_blocks
from earsift.audio.decode.sniff import HEAD_BYTES, is_audio_candidate
from earsift.audio.features.streaming import compute_frames
from earsift.errors import UsageError
from tests.audio.synthetic import (
    CountingFile,
    decode_frames,
    decode_outcome,
    encode_audio,
    encode_wav,
    make_noise,
    make_sine,
)

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "data" / "awkward"
EXPECTED_ROWS = list(csv.DictReader((FIXTURE_DIRECTORY / "expected.csv").read_text().splitlines()))
FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "w64": ("w64", "pcm_s24le"),
    "aiff": ("aiff", "pcm_s16be"),
    "au": ("au", "pcm_mulaw"),
    "caf": ("caf", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "adts": ("adts", "aac"),
    "m4a": ("mp4", "aac"),
    "opus": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
    "wma": ("asf", "wmav2"),
    "avi": ("avi", "libmp3lame"),
    "mpegts": ("mpegts", "aac"),
}


@cache
def encode_three_seconds(format_name, piped=False):
    options = {"movflags": "empty_moov", "frag_duration": "500000"} if format_name == "m4a" else None
    return encode_audio(make_noise(3), *FORMATS[format_name], piped=piped, options=options)


def frames_match(frames, signal):
    return np.abs(frames.astype(int) - compute_frames(signal)).max() <= 1


@pytest.mark.parametrize("row", EXPECTED_ROWS, ids=lambda row: row["path"])
def test_fixture_status_and_duration(row):
    content = (FIXTURE_DIRECTORY / row["path"]).read_bytes()
    frames, outcome = decode_frames(content)
    assert outcome.status == row["expected_status"]
    assert (outcome.duration_s or 0) == pytest.approx(float(row["expected_seconds"]), abs=0.25)
    assert (outcome.error is None) == (outcome.status == "ok")
    assert len(frames) == pytest.approx(100 * (outcome.duration_s or 0), abs=3)
    from_file = decode_frames(io.BytesIO(content))
    assert from_file[1] == outcome
    assert np.array_equal(from_file[0], frames)
    assert is_audio_candidate(content[:HEAD_BYTES], "no-hint" if row["content"] else row["path"])


def test_outcome_describes_source():
    outcome = decode_outcome((FIXTURE_DIRECTORY / "formats/speech_mp3.mp3").read_bytes())
    assert (outcome.codec, outcome.sample_rate, outcome.channels) == ("mp3", 44_100, 2)


@pytest.mark.parametrize("format_name", FORMATS)
def test_truncated_file_is_partial(format_name):
    intact = encode_three_seconds(format_name)
    assert decode_outcome(intact).status == "ok"
    for fraction in (0.6, 0.85):
        outcome = decode_outcome(intact[: int(len(intact) * fraction) + 7])
        assert outcome.status == "partial"
        assert 0.9 < outcome.duration_s < 3


@pytest.mark.parametrize("format_name", ["wav", "au", "flac", "mp3", "webm", "wma", "avi"])
def test_piped_file_is_ok(format_name):
    outcome = decode_outcome(encode_three_seconds(format_name, piped=True))
    assert (outcome.status, outcome.duration_s) == ("ok", pytest.approx(3, abs=0.15))


@pytest.mark.parametrize("format_name", [format_name for format_name in FORMATS if format_name != "caf"])
def test_concatenated_files_are_fully_decoded(format_name):
    outcome = decode_outcome(encode_three_seconds(format_name) * 3)
    assert (outcome.status, outcome.duration_s) == ("ok", pytest.approx(9, abs=0.4))


@pytest.mark.parametrize("format_name", ["flac", "mp3", "adts", "m4a", "opus", "webm"])
def test_zeroed_bytes_give_partial(format_name):
    corrupted = bytearray(encode_three_seconds(format_name))
    corrupted[len(corrupted) // 2 : len(corrupted) // 2 + 2500] = bytes(2500)
    outcome = decode_outcome(bytes(corrupted))
    assert outcome.status == "partial"
    assert outcome.duration_s > 1


@pytest.mark.parametrize("format_name", ["wav", "flac", "mp3", "adts", "m4a", "opus"])
def test_surrounding_tags_and_text_are_ignored(format_name):
    large_tag = b"ID3\x03\0\0\0\x50\0\0" + random.Random(0).randbytes(0x50 << 14)
    for trailer in (b"TAG" + bytes(125), b"<p>Warning: headers already sent</p>\n" * 9):
        outcome = decode_outcome(large_tag + encode_three_seconds(format_name) + trailer)
        assert (outcome.status, outcome.duration_s) == ("ok", pytest.approx(3, abs=0.15))


def test_chained_ogg_survives_truncated_link():
    vorbis = (FIXTURE_DIRECTORY / "formats/speech_vorbis.ogg").read_bytes()
    assert decode_outcome(encode_three_seconds("opus") + vorbis).duration_s == pytest.approx(8, abs=0.05)
    outcome = decode_outcome(encode_three_seconds("opus")[:100] + vorbis[:20] + vorbis)
    assert (outcome.status, outcome.duration_s) == ("partial", pytest.approx(5, abs=0.05))


@pytest.mark.parametrize("length", [0, 0xFFFFFFFF, 0x7FFFFFFF, 0x7FFFF000, 2_000_000_000])
def test_placeholder_length_is_ok(length):
    outcome = decode_outcome(encode_wav((make_noise(1) * 32768).astype(np.int16), length=length))
    assert (outcome.status, outcome.duration_s) == ("ok", 1)


@pytest.mark.parametrize(
    ("gains", "expected_gain"),
    [
        ((1, 0.5), 0.75),
        ((0, 1), 0.5),
        ((1, -1), 1),
        ((-0.9, 1), 0.9),
        ((1, -1, 0, 0, 0.5, -0.5), 1),
        ((1,) * 10, 1),
    ],
)
def test_channels_are_averaged_unless_they_cancel(gains, expected_gain):
    signal = make_noise(0.5)
    frames, outcome = decode_frames(encode_wav(np.outer(gains, signal).astype(np.float32)))
    assert outcome.channels == len(gains)
    assert frames_match(frames, expected_gain * signal)


@pytest.mark.parametrize("scale", [2**15, 2**23, 2**31])
def test_integer_scaled_floats_are_normalized(scale):
    assert frames_match(decode_frames(encode_wav(make_noise(0.5) * scale))[0], make_noise(0.5))


def test_non_finite_samples_become_zero():
    corrupted, repaired = make_noise(0.5), make_noise(0.5)
    corrupted[[10, 2000, 4000]], repaired[[10, 2000, 4000]] = [np.nan, np.inf, -np.inf], 0
    assert frames_match(decode_frames(encode_wav(corrupted))[0], repaired)


def test_unsigned_samples_are_centered():
    integers = np.rint(make_noise(0.5) * 128 + 128).astype(np.uint8)
    assert frames_match(decode_frames(encode_wav(integers))[0], (integers - np.float32(128)) / 128)


@pytest.mark.parametrize("format_name", ["opus", "m4a", "wma", "au"])
def test_digital_silence_is_silent(format_name):
    assert (
        decode_outcome(encode_audio(np.zeros(16_000, np.float32), *FORMATS[format_name])).status == "silent"
    )


@pytest.mark.parametrize(("dtype", "low", "high"), [("i2", -1, 0), ("i2", 1000, 1008), ("u1", 127, 129)])
def test_lsb_noise_is_silent(dtype, low, high):
    lsb_noise = np.random.default_rng(0).integers(low, high, 16_000, endpoint=True).astype(dtype)
    assert decode_outcome(encode_wav(lsb_noise)).status == "silent"
    lsb_noise[9000] += high - low + 9
    assert decode_outcome(encode_wav(lsb_noise)).status == "ok"


def test_random_bytes_are_undecodable():
    rng = random.Random(1)
    assert {decode_outcome(rng.randbytes(size)).status for size in [1, 50, 3000, 40_000] * 5} == {
        "undecodable"
    }


@pytest.mark.parametrize("format_name", FORMATS)
def test_corrupt_header_gives_handled_error(format_name):
    rng = random.Random(2)
    for _ in range(8):
        corrupted = bytearray(encode_three_seconds(format_name)[: rng.choice([30, 200, 5000, 10_000])])
        for _ in range(3):
            corrupted[rng.randrange(min(len(corrupted), 300))] = rng.choice([0, 255, rng.randrange(256)])
        outcome = decode_outcome(bytes(corrupted))
        assert outcome.status not in ("crashed", "timeout")
        assert "Error:" not in (outcome.error or "")


def test_overlong_recording_is_rejected_early():
    class ThirtyHourFile(CountingFile):
        """Thirty hours of 8-bit WAV."""

        def seek(self, offset, whence=0):
            return 30 * 3600 * 8000 if whence == 2 else super().seek(offset)

    file = ThirtyHourFile(encode_wav(np.arange(1 << 21).astype(np.uint8), 8000, length=30 * 3600 * 8000 - 44))
    outcome = decode_outcome(file)
    assert outcome.status == "too_large"
    assert "24 hours" in outcome.error
    assert file.bytes_read < 1 << 20


@pytest.mark.parametrize("piped", [False, True])
def test_decompression_bomb_is_rejected_early(monkeypatch, piped):
    monkeypatch.setattr(limits, "MAX_HOURS", 0.25)
    bomb = encode_audio(np.zeros(8000 * 1000, np.float32), "flac", "flac", 8000, piped=piped)
    durations_s = []
    with pytest.raises(DecodeError, match=r"0\.25 hours"):
        durations_s.extend(len(block) / 16_000 for block in RecordingDecoder(bomb).decode_samples())
    assert 0 < sum(durations_s) < 600


def test_overstated_duration_is_partial():
    flac = bytearray(encode_audio(make_sine(300, 70, 8000), "flac", "flac", 8000))
    flac[21] |= 0x0F  # the top bits of the sample count
    outcome = decode_outcome(bytes(flac))
    assert (outcome.status, outcome.duration_s) == ("partial", pytest.approx(70))


def test_16_khz_samples_round_trip():
    signal = make_noise(20)
    assert np.array_equal(np.concatenate(list(decode_to_mono(encode_wav(signal), "a"))), signal)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("error_page.mp3", "text"), ("digital_silence.mp3", "significant bits"), ("gone", "No such")],
)
def test_unusable_file_raises_with_name(name, cause):
    with pytest.raises(UsageError, match=f"{name}: .*{cause}"):
        load_frame_blocks(FIXTURE_DIRECTORY / "cases" / name)
