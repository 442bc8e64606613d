"""Timestamps and track selection must match those of a media player."""

import io

import av
import numpy as np
import pytest
import soundfile

from earsift.audio.decode.recording import decode_to_mono
from earsift.audio.decode.supervisor import get_decoder
from tests.audio.synthetic import SAMPLE_RATE, decode_outcome, encode_audio, make_noise, make_sine

CODECS = {"matroska": "flac", "webm": "libopus", "mp4": "aac", "flv": "aac", "mpegts": "mp2"}


def mux_tracks(container, *tracks, codec=None, video=False, default=0, options=None):
    """Each track is a list of (start in seconds, samples). A video starts at 0."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        streams = [output.add_stream(codec or CODECS[container], SAMPLE_RATE, layout="mono") for _ in tracks]
        for index, stream in enumerate(streams):
            stream.disposition = int(index == default)
        if video:
            video_stream = output.add_stream(
                "libvpx" if container == "webm" else "libx264", 5, width=16, height=16
            )
            images = [av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8)) for _ in range(30)]
            output.mux([packet for image in [*images, None] for packet in video_stream.encode(image)])
        for stream, track in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(
                np.concatenate([chunk for _, chunk in track])[None], "fltp", "mono"
            )
            frame.sample_rate = SAMPLE_RATE
            frame.pts = 0
            ends = np.cumsum([len(chunk) / SAMPLE_RATE for _, chunk in track])
            for packet in filter(lambda packet: packet.size, [*stream.encode(frame), *stream.encode(None)]):
                chunk_index = np.searchsorted(ends[:-1], float(packet.pts * packet.time_base), "right")
                shift = track[chunk_index][0] - (ends[chunk_index - 1] if chunk_index else 0)
                packet.pts = packet.dts = packet.pts + round(shift / packet.time_base)
                output.mux(packet)
    return file.getvalue()


def measure_frequencies(signal):
    """Return the strongest frequency at the center of each second, or 0 for silence."""
    windows = [
        signal[start : start + SAMPLE_RATE // 4]
        for start in range(3 * SAMPLE_RATE // 8, len(signal) - SAMPLE_RATE // 4, SAMPLE_RATE)
    ]
    return [4 * int(np.abs(np.fft.rfft(window)).argmax()) if window.std() > 0.01 else 0 for window in windows]


def decode_frequencies(data, name=""):
    return measure_frequencies(np.concatenate(list(decode_to_mono(data, name))))


@pytest.mark.parametrize("container", CODECS)
def test_start_delay_and_gap_become_silence(container):
    data = mux_tracks(container, [(2, make_sine(400, 1)), (5, make_sine(1000, 1))], video=True)
    assert decode_frequencies(data) == [0, 0, 400, 0, 0, 1000]
    assert decode_outcome(data).status == "ok"
    clips = get_decoder().encode_clips(data, "a", [(2, 3), (5, 6)], "flac", rate=SAMPLE_RATE)
    assert [measure_frequencies(soundfile.read(io.BytesIO(clip))[0]) for clip in clips] == [[400], [1000]]


@pytest.mark.parametrize("container", ["matroska", "flv", "mpegts"])
def test_nonzero_start_time_adds_no_silence(container):
    assert decode_frequencies(mux_tracks(container, [(3600, make_sine(400, 2))])) == [400, 400]


def test_corrupt_interval_keeps_duration():
    data = bytearray(mux_tracks("matroska", [(0, make_noise(20))]))
    data[len(data) // 3 : len(data) // 2] = bytes(len(data) // 2 - len(data) // 3)
    outcome = decode_outcome(bytes(data))
    assert (outcome.status, round(outcome.duration_s)) == ("partial", 20)


@pytest.mark.parametrize("container", ["matroska", "mp4"])
@pytest.mark.parametrize(
    ("levels", "default", "pitch"), [((1, 1), 1, 1000), ((1, 1), 0, 400), ((0, 1), 0, 1000)]
)
def test_default_track_is_selected_unless_silent(container, levels, default, pitch):
    tracks = [
        [(0, level * make_sine(frequency_hz, 1))]
        for level, frequency_hz in zip(levels, (400, 1000), strict=True)
    ]
    assert decode_frequencies(mux_tracks(container, *tracks, default=default)) == [pitch]


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("mp2", {}),
        ("mp2", {"mpegts_start_pid": "400"}),
        ("aac", {"mpegts_start_pid": "400"}),
        ("mp2", {"mpegts_start_pid": "400", "mpegts_pmt_start_pid": "500", "mpegts_service_id": "7"}),
    ],
    ids=["same", "PID", "codec", "program"],
)
def test_mpegts_continues_after_stream_change(codec, options):
    first = mux_tracks("mpegts", [(0, make_sine(400, 8))])  # longer than FFmpeg looks ahead
    data = first + mux_tracks("mpegts", [(0, make_sine(1000, 2))], codec=codec, options=options)
    assert (decode_frequencies(data), decode_outcome(data).status) == ([400] * 8 + [1000] * 2, "ok")


def test_second_language_is_not_continuation():
    assert (
        decode_frequencies(mux_tracks("mpegts", [(0, make_sine(400, 3))], [(0, make_sine(1000, 3.3))]))
        == [400] * 3
    )


@pytest.mark.parametrize("codec", ["libopus", "flac"])
@pytest.mark.parametrize("count", [5_001, 37_520])
def test_ogg_duration_is_exact(codec, count):
    assert decode_outcome(encode_audio(make_noise(3)[:count], "ogg", codec)).duration_s == pytest.approx(
        count / SAMPLE_RATE, abs=1e-4
    )


@pytest.mark.parametrize("count", [5_001, 37_520])
def test_vorbis_duration_is_exact(count):
    soundfile.write(file := io.BytesIO(), make_noise(3)[:count], SAMPLE_RATE, format="OGG")
    assert decode_outcome(file.getvalue()).duration_s == pytest.approx(count / SAMPLE_RATE, abs=1e-4)
