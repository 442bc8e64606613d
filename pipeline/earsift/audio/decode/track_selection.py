"""Selection of the audio track to decode from a file that has several."""

from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate

from earsift.audio.decode.byte_range import ByteRangeFile
from earsift.audio.decode.downmix import Downmixer
from earsift.audio.decode.outcome import DecodeError
from earsift.audio.decode.track import Track

_MAX_LEADING_SILENCE_S = 900  # a track that is silent for longer is skipped if there are others
_TRANSPORT_PACKET_BYTES = 188
_MIN_CONTINUATION_S = 1.0  # a shorter continuation may be the end of another language's track
_MIN_CONTINUATION_BYTES = 4096


def select_track_index(track: Track, reopen: Callable[[], ByteRangeFile]) -> int:
    """Return the index of the first track with a signal, or 0. The default track has index 0."""
    if track.track_count == 1:
        return 0
    for track_index in range(track.track_count):
        candidate = Track(reopen(), track.demuxer, track_index)
        downmixer = Downmixer()
        with suppress(DecodeError):
            for block in candidate.decode_packets(candidate.demux_packets(), fill_gaps=False):
                downmixer(block.channels, block.sample_rate, last=block.last)
                if downmixer.has_signal:
                    return track_index
                if downmixer.duration_s > _MAX_LEADING_SILENCE_S:
                    break
    return 0


def find_continuation(track: Track) -> Track | None:
    """Return the track that continues a fully decoded MPEG-TS `track` in another program or codec."""
    remainder = track.file.byte_range.slice_from(track.last_packet_offset + _TRANSPORT_PACKET_BYTES)
    if not track.last_packet_offset or remainder.size < _MIN_CONTINUATION_BYTES:
        return None
    with suppress(DecodeError):
        for track_index in range(Track(ByteRangeFile(remainder), "mpegts").track_count):
            candidate = Track(ByteRangeFile(remainder), "mpegts", track_index)
            blocks = candidate.decode_packets(candidate.demux_packets(), fill_gaps=False)
            cumulative_durations = accumulate(block.duration_s for block in blocks)
            if any(duration_s > _MIN_CONTINUATION_S for duration_s in cumulative_durations):
                return Track(ByteRangeFile(remainder), "mpegts", track_index)
    return None
