"""Deciding from a file's name, MIME type and first bytes whether it may contain audio."""

import io
import random

import av
import pytest

from earsift.audio.decode.sniff import HEAD_BYTES, is_audio_candidate
from tests.audio.synthetic import make_noise

HTML_PAGE = b"<!doctype html><title>Not found</title>"


@pytest.mark.parametrize(
    ("name", "mime"),
    [
        ("a.MP3", None),
        ("list.m3u8", None),
        ("take #2.wav", None),
        ("https://example.org/a.ogg?download=1", None),
        ("https://example.org/42", "Audio/MPEG; charset=binary"),
        ("https://example.org/42", "application/vnd.apple.mpegurl"),
    ],
)
def test_name_or_mime_type_makes_candidate(name, mime):
    assert is_audio_candidate(HTML_PAGE, name, mime)


@pytest.mark.parametrize(
    ("head", "name"),
    [
        (HTML_PAGE, "a.mp3.html"),
        (b"", "empty"),
        (b"\0\x05\x16\x07\0\x02\0\0Mac OS X", "._song.mp3"),
        (b"\xff\xd8\xff\xe0\0\x10JFIF", "cover"),
        (b"\0\0\0\x1cftypavif", "cover"),
        (b"RIFF\0\0\0\0WEBP", "cover"),
        (b"The free software", "notes.txt"),
        (b"GET / " * 900, "log"),
        ("a transcript ".encode("utf-16") * 200, "a.txt"),
        ("расшифровка".encode("koi8-r") * 200, "a.txt"),
    ],
)
def test_non_audio_is_not_candidate(head, name):
    assert not is_audio_candidate(head, name, "text/plain")


def test_compressed_data_is_not_candidate():
    rng = random.Random(0)
    assert not any(is_audio_candidate(b"PK" + rng.randbytes(HEAD_BYTES), "blob") for _ in range(2000))


def test_mp3_is_detected_at_any_offset(data_directory):
    mp3 = (data_directory / "awkward/formats/speech_mp3.mp3").read_bytes()
    assert all(
        is_audio_candidate(mp3[start : start + HEAD_BYTES], "range") for start in range(1, 30_000, 997)
    )


@pytest.mark.parametrize(
    ("muxer", "codec"),
    [("adts", "aac"), ("latm", "aac"), ("ac3", "ac3"), ("eac3", "eac3")],
)
def test_elementary_stream_is_detected_without_name(muxer, codec):
    file = io.BytesIO()
    with av.open(file, "w", format=muxer) as container:
        stream = container.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(make_noise(0.5, 48_000)[None], "flt", "mono")
        frame.sample_rate = 48_000
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert is_audio_candidate(file.getvalue()[:HEAD_BYTES], "download")
