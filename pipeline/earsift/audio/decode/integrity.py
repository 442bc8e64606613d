"""Checks that a track was decoded completely. No single check covers every format."""

import re

from earsift.audio.decode import declared_sizes, mpeg, ogg, sniff
from earsift.audio.decode.container import has_unparsed_bytes
from earsift.audio.decode.track import Track

_DEMUXERS_WITH_SAMPLE_COUNT = ("flac", "wv", "ape", "tta", "tak", "mpc", "mpc8", "nistsphere", "dsf")
_RESYNCHRONIZING_DEMUXERS = ("matroska", "asf")  # they silently skip what they cannot parse
# Encoder padding, which the header counts but the decoder does not output.
_PADDING_SAMPLES = {"mp3": 3 * 1152, "ogg": 4800, "mpc": 2 * 1152, "mpc8": 2 * 1152}
_DURATION_TAG = re.compile(r"(\d+):(\d+):(\d+\.?\d*)")


def describe_corruption(track: Track) -> str | None:
    """Return an error message if audio is missing from the fully decoded `track`, or None."""
    if message := describe_truncation(track):
        return message
    exact_duration_s = read_exact_duration(track)
    if exact_duration_s:
        expected_s = exact_duration_s
        tolerance_s = 0.01 + _PADDING_SAMPLES.get(track.demuxer, 0) / max(1, track.sample_rate)
    else:
        expected_s = _read_container_duration(track)
        tolerance_s = 0.25 + expected_s / 200  # timestamps drift from the sample clock

    actual_s = track.decoded_s
    has_matroska_gaps = track.inserted_silence_s and track.demuxer == "matroska"
    if has_matroska_gaps and not has_unparsed_bytes(track.file.byte_range):
        actual_s += track.inserted_silence_s - track.gap_detector.start_delay_s
    if actual_s < expected_s - tolerance_s:
        return f"{actual_s:.2f} s could be decoded of the {expected_s:.2f} s that the file states"

    corrupt_count = track.rejected_count
    if exact_duration_s or track.demuxer == "mp3":
        # The end has been verified, so whatever follows the last audio is a tag or padding.
        corrupt_count -= track.trailing_rejected_count
    return f"corrupt packets were skipped: {corrupt_count:,}" if corrupt_count else None


def describe_truncation(track: Track) -> str | None:
    """Return an error message if the file is truncated, or None. Only its start and end are read."""
    byte_range = track.file.byte_range
    if track.demuxer == "ogg":
        return "cut short: the Ogg stream has no last page" if ogg.is_truncated(byte_range) else None
    return declared_sizes.describe_missing_bytes(track.demuxer, byte_range)


def read_exact_duration(track: Track) -> float | None:
    """Return the duration in seconds from the sample count that the encoder stored, or None.

    FFmpeg's duration is often only an estimate from the bit rate.
    """
    byte_range = track.file.byte_range
    stream = track.stream
    if track.demuxer == "ogg":
        granule = ogg.read_last_granule(byte_range)
        if granule is None or stream.start_time is None or not stream.time_base:
            return None
        return float((granule - max(0, stream.start_time)) * stream.time_base)
    if track.demuxer == "mp3":
        stream_length = mpeg.parse_vbr_header(byte_range.read(0, sniff.HEAD_BYTES))
        return stream_length.duration_s if stream_length else None
    return track.declared_duration_s if track.demuxer in _DEMUXERS_WITH_SAMPLE_COUNT else None


def _read_container_duration(track: Track) -> float:
    """Return the container's audio duration in seconds, or 0 if it is unknown or may be the video's."""
    if track.demuxer not in _RESYNCHRONIZING_DEMUXERS:
        return 0
    if not declared_sizes.read_declared_size(track.demuxer, track.file.byte_range):
        return 0
    start_s = float((track.stream.start_time or 0) * (track.stream.time_base or 0))
    if len(track.container.streams) == 1:
        return (track.declared_duration_s or 0) - start_s
    if match := _DURATION_TAG.fullmatch(track.stream.metadata.get("DURATION", "")):
        hours, minutes, seconds = match.groups()
        return int(hours) * 3600 + int(minutes) * 60 + float(seconds) - start_s
    return 0
