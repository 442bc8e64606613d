"""The maximum duration of a recording, and early detection of recordings that exceed it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched

from earsift.audio.decode import sniff
from earsift.audio.decode.integrity import read_exact_duration
from earsift.audio.decode.outcome import DecodeError
from earsift.audio.decode.track import Track

MAX_HOURS = 24
MAX_SAMPLES = MAX_HOURS * 3600 * 48_000 * 8  # over all channels
_FIRST_CHECK_S = 60.0
_PACKETS_PER_BATCH = 1000


class DurationLimit:
    """Reject a recording that is too long, without decoding all of it.

    The duration is estimated from the header and from the bit rate so far. Either can be wrong, so if only
    one exceeds the limit, the packet durations are summed without decoding.
    """

    def __init__(self, open_tracks: Callable[[], Iterable[Track]], file_size: int) -> None:
        self._open_tracks = open_tracks
        self._file_size = file_size
        self._has_scanned = False
        self.next_check_s = _FIRST_CHECK_S

    def check_duration(self, track: Track, decoded_s: float) -> Iterator[None]:
        """Raise `DecodeError` if the recording is too long. Yield during a scan, to allow heartbeats."""
        samples_per_second = max(1, track.sample_rate * track.channel_count)
        max_duration_s = min(MAX_HOURS * 3600, MAX_SAMPLES / samples_per_second)
        error = DecodeError("too_large", f"longer than the limit of {max_duration_s / 3600:.3g} hours")
        self.next_check_s = min(2 * decoded_s, max_duration_s)

        consumed_bytes = max(1, track.file.byte_range.start + track.file.position)
        extrapolated_s = decoded_s * self._file_size / consumed_bytes
        if decoded_s > max_duration_s:
            raise error
        if extrapolated_s > max_duration_s and _read_header_duration(track) > max_duration_s:
            raise error
        if self._has_scanned or max(extrapolated_s, track.declared_duration_s or 0) <= max_duration_s:
            return

        self._has_scanned = True
        scanned_s = 0.0
        for scanned_track in self._open_tracks():
            durations = (packet.duration or 0 for packet in scanned_track.demux_packets())
            for batch in batched(durations, _PACKETS_PER_BATCH, strict=False):
                scanned_s += sum(batch) * (scanned_track.stream.time_base or 0)
                if scanned_s > max_duration_s:
                    raise error
                yield


def _read_header_duration(track: Track) -> float:
    """Return the duration in seconds from a header, as opposed to an estimate, or 0."""
    if exact_duration_s := read_exact_duration(track):
        return exact_duration_s
    if track.demuxer in sniff.ELEMENTARY_STREAM_DEMUXERS:
        return 0
    return track.declared_duration_s or 0
