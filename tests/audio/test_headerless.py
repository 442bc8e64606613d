"""Recordings that cannot be identified by their magic bytes."""

import numpy as np
import pytest

from earsift.audio.decode.recording import decode_to_mono
from earsift.audio.decode.sniff import HEAD_BYTES, is_audio_candidate
from earsift.audio.decode.supervisor import get_decoder
from tests.audio.synthetic import SAMPLE_RATE, encode_audio, make_noise, make_sine


@pytest.mark.parametrize(
    ("name", "container", "codec", "rate"),
    [
        ("a.ulaw", "mulaw", "pcm_mulaw", 8000),
        ("A.ALAW", "alaw", "pcm_alaw", 8000),
        ("a.sln", "s16le", "pcm_s16le", 8000),
        ("a.sln16", "s16le", "pcm_s16le", 16_000),
        ("http://h/a.sln48?id=1", "s16le", "pcm_s16le", 48_000),
        ("a.g722", "g722", "g722", 16_000),
    ],
)
@pytest.mark.filterwarnings("error")
def test_raw_audio_is_detected_by_extension(name, container, codec, rate):
    data = encode_audio(make_sine(440, 1, rate), container, codec, rate, bit_rate=64_000)
    signal = np.concatenate(list(decode_to_mono(data, name)))
    assert is_audio_candidate(data[:HEAD_BYTES], name)
    assert (len(signal), np.abs(np.fft.rfft(signal)).argmax()) == (SAMPLE_RATE, 440)


def test_visual_studio_solution_is_not_audio():
    assert not is_audio_candidate("\ufeff\r\nMicrosoft Visual Studio Solution File\r\n".encode(), "a.sln")


def test_mpegts_after_image_header_is_decoded():
    data = b"\x89PNG\r\n\x1a\n" + bytes(60) + encode_audio(make_noise(2), "mpegts", "mp2")
    assert is_audio_candidate(data[:HEAD_BYTES], "segment.png")
    assert list(get_decoder().decode(data))[-1].duration_s == pytest.approx(2, abs=0.1)


def test_flac_without_start_is_decoded():
    data = encode_audio(make_noise(4), "flac", "flac")
    outcome = list(get_decoder().decode(data[len(data) // 2 :], "a.flac"))[-1]
    assert outcome.status in ("ok", "partial")
    assert 1.7 < outcome.duration_s < 2.3
