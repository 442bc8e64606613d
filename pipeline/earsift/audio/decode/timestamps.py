"""Detection of gaps in packet timestamps, so that times match those that a player shows."""

import av
from av.audio.stream import AudioStream
from av.container import InputContainer

_TIMESTAMPED_DEMUXERS = ("matroska", "mov", "flv", "mpegts", "mpeg")
_COARSE_DEMUXERS = ("asf", "ogg")  # their timestamps are imprecise, and are used only if there is video
_BROADCAST_DEMUXERS = ("mpegts", "mpeg")  # their timestamps are discontinuous where programs are spliced
_MAX_BROADCAST_GAP_S = 60.0
_MIN_GAP_S = 0.1  # a shorter gap is decoder delay or rounding
_MIN_COARSE_GAP_S = 1.0
_CHECK_INTERVAL_S = 0.1


class GapDetector:
    """Compute the silence that precedes a packet.

    Callers skip packets with `checked_pts <= pts < next_check_pts`, and all packets unless `is_enabled`.
    """

    def __init__(self, container: InputContainer, stream: AudioStream, demuxer: str, start_s: float) -> None:
        is_coarse = demuxer in _COARSE_DEMUXERS and bool(container.streams.video)
        has_timestamps = demuxer in _TIMESTAMPED_DEMUXERS or is_coarse
        self._time_base_s = float(stream.time_base or 0) if has_timestamps else 0.0
        self._min_gap_s = _MIN_COARSE_GAP_S if is_coarse else _MIN_GAP_S
        self._origin_s = start_s
        self._duration_s = (container.duration or 0) / av.time_base or _MAX_BROADCAST_GAP_S
        self._allows_discontinuities = demuxer in _BROADCAST_DEMUXERS or not container.duration
        self.is_enabled = bool(self._time_base_s)
        self.checked_pts = 0
        self.next_check_pts = 0
        start_delay_s = (stream.start_time or 0) * self._time_base_s - self._origin_s
        self.start_delay_s = start_delay_s if start_delay_s >= self._min_gap_s else 0.0

    def measure_gap(self, pts: int, elapsed_s: float) -> float:
        """Return the gap before `pts` in seconds. `elapsed_s` covers all earlier audio and gaps."""
        self.checked_pts = pts
        self.next_check_pts = pts + max(1, round(_CHECK_INTERVAL_S / self._time_base_s))
        gap_s = pts * self._time_base_s - self._origin_s - elapsed_s
        max_gap_s = _MAX_BROADCAST_GAP_S if self._allows_discontinuities else self._duration_s - elapsed_s
        if self._allows_discontinuities and not -1 < gap_s <= max_gap_s:
            self._origin_s += gap_s
        return gap_s if self._min_gap_s <= gap_s <= max_gap_s else 0
