"""Decoding keeps descriptive tags, such as the title, and drops those that the muxer adds."""

import pytest

from tests.audio.synthetic import decode_outcome, encode_audio, make_noise


@pytest.mark.parametrize(
    ("container", "codec"),
    [("mp3", "libmp3lame"), ("ogg", "libopus"), ("flac", "flac"), ("ipod", "aac"), ("wav", "pcm_s16le")],
)
def test_technical_tags_are_dropped(container, codec):
    tags = {"title": "Tïtle", "artist": "<b>Someone</b>"}
    assert decode_outcome(encode_audio(make_noise(0.3), container, codec, tags=tags)).tags == tags
