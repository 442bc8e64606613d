"""Demuxing and decoding of one audio stream."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import av
import numpy as np
from av.audio.frame import format_dtypes
from av.stream import Discard
from numpy.typing import NDArray

from earsift.audio.decode.byte_range import ByteRangeFile
from earsift.audio.decode.container import list_audio_streams, open_container, read_start_time
from earsift.audio.decode.timestamps import GapDetector

_BLOCK_SAMPLES = 1 << 17  # over all channels; smaller blocks add calls, and larger ones exceed the CPU cache
_MAX_DEMUX_ERRORS = 100
_ERROR_CONCEALING_CODECS = ("ac3", "eac3", "dts")  # their decoders report no error for a truncated frame
_TAG_PREFIXES = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")


class SampleBlock(NamedTuple):
    """Consecutive decoded samples."""

    channels: list[NDArray]  # one array per channel, in the decoder's sample type
    sample_rate: int
    last: bool  # the next block, if any, starts a new stream and may have another format
    codec: str = ""

    @property
    def duration_s(self) -> float:
        """The duration in seconds."""
        return len(self.channels[0]) / self.sample_rate


class Track:
    """One audio stream of an open file. `track_index` 0 is the default stream."""

    def __init__(self, file: ByteRangeFile, demuxer: str | None, track_index: int = 0) -> None:
        self.file = file
        self.container = open_container(file, demuxer)
        self.demuxer = self.container.format.name.split(",")[0]
        streams = list_audio_streams(self.container)
        self.stream = streams[track_index]
        self.track_count = len(streams)
        start_s = read_start_time(self.container, file.byte_range)
        self.gap_detector = GapDetector(self.container, self.stream, self.demuxer, start_s)
        self._decoder = self.stream.codec_context
        self.codec: str = self._decoder.codec.canonical_name
        self.sample_rate: int = self._decoder.sample_rate
        self.channel_count: int = self._decoder.channels
        self.rejected_count = 0  # packets that could not be demuxed or decoded
        self.inserted_silence_s = 0.0
        self.last_packet_offset = 0  # MPEG-TS only: the file offset of the last packet that produced audio
        self._consecutive_rejected_count = 0
        self._last_rejection_s = 0.0
        self._drained_s = 0.0
        self._fifo = av.AudioFifo()
        for stream in self.container.streams:
            if stream is not self.stream:
                stream.discard = Discard.all

    @property
    def decoded_s(self) -> float:
        """The duration decoded so far, without inserted silence."""
        fifo = self._fifo
        return self._drained_s + (fifo.samples / fifo.sample_rate if fifo.samples else 0)

    @property
    def trailing_rejected_count(self) -> int:
        """The number of rejected packets since the last decoded audio."""
        return self._consecutive_rejected_count if self.decoded_s - self._last_rejection_s < 1e-6 else 0

    @property
    def declared_duration_s(self) -> float | None:
        """The duration in the header, or FFmpeg's estimate."""
        if self.stream.duration and self.stream.time_base:
            return float(self.stream.duration * self.stream.time_base)
        return self.container.duration / av.time_base if self.container.duration else None

    def demux_packets(self) -> Iterator[av.Packet]:
        """Yield the stream's packets from the current position, resuming after demuxer errors."""
        for _ in range(_MAX_DEMUX_ERRORS):
            try:
                packets = self.container.demux(self.stream)
                if self.codec in _ERROR_CONCEALING_CODECS:
                    packets = self._check_last_packet(packets)
                yield from packets
                return
            except av.FFmpegError:
                self._record_rejection()

    def decode_packets(
        self, packets: Iterator[av.Packet], *, fill_gaps: bool = True
    ) -> Iterator[SampleBlock]:
        """Decode `packets`, skipping corrupt ones. This is the hot path.

        `fill_gaps` inserts silence for timestamp gaps, and requires `packets` to begin at the first packet.
        """
        decode = self._decoder.decode
        detector = self.gap_detector
        fill_gaps = fill_gaps and detector.is_enabled
        fifo = self._fifo = av.AudioFifo()
        block_length = _BLOCK_SAMPLES // (self.channel_count or 2)
        is_transport_stream = self.demuxer == "mpegts"
        for packet in packets:
            gap_s = 0.0
            pts = packet.pts if fill_gaps else None
            if pts is not None and not detector.checked_pts <= pts < detector.next_check_pts:
                gap_s = detector.measure_gap(pts, self.decoded_s + self.inserted_silence_s)
            try:
                frames = decode(packet)
            except av.FFmpegError:
                self._reject_unless_tag(packet)
                continue
            if is_transport_stream and frames:
                self.last_packet_offset = packet.pos or self.last_packet_offset
            for frame in frames:
                # Drained before the write, so that the last block holds at least one frame.
                if fifo.samples >= block_length or (gap_s and fifo.samples):
                    yield self._drain_fifo(last=False)
                if gap_s:
                    yield from self._generate_silence(gap_s, frame)
                    gap_s = 0.0
                frame.pts = None
                try:
                    fifo.write(frame)
                except ValueError:  # the sample rate, channel layout or sample type has changed
                    yield self._drain_fifo(last=True)
                    fifo = self._fifo = av.AudioFifo()
                    fifo.write(frame)
        if fifo.samples_written:
            yield self._drain_fifo(last=True)

    def _check_last_packet(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        """Yield `packets`, and record a rejection if the last is smaller than all the others."""
        min_size = last_size = 0
        for packet in packets:
            if packet.size:
                min_size = min(min_size or last_size, last_size)
                last_size = packet.size
            yield packet
        if last_size < min_size - 2:  # at 44.1 kHz, intact packets differ by one 16-bit word
            self._record_rejection()

    def _generate_silence(self, duration_s: float, next_frame: av.AudioFrame) -> Iterator[SampleBlock]:
        sample_rate = self._fifo.sample_rate if self._fifo.samples_written else next_frame.sample_rate
        # In unsigned 8-bit audio, 0 is negative full scale, so a signed type is used.
        dtype = format_dtypes.get(next_frame.format.name, "i8").replace("u1", "i2")
        zeros = np.zeros(_BLOCK_SAMPLES, dtype)
        sample_count = round(duration_s * sample_rate)
        self.inserted_silence_s += sample_count / sample_rate
        for start in range(0, sample_count, len(zeros)):
            channels = [zeros[: sample_count - start]] * next_frame.layout.nb_channels
            yield SampleBlock(channels, sample_rate, last=False)

    def _reject_unless_tag(self, packet: av.Packet) -> None:
        if not bytes(packet).startswith(_TAG_PREFIXES):
            self._record_rejection()

    def _record_rejection(self) -> None:
        self.rejected_count += 1
        self._consecutive_rejected_count = self.trailing_rejected_count + 1
        self._last_rejection_s = self.decoded_s

    def _drain_fifo(self, *, last: bool) -> SampleBlock:
        frame = self._fifo.read()
        if frame is None:
            return SampleBlock([np.zeros(0, np.float32)], self._fifo.sample_rate, last)
        dtype = format_dtypes.get(frame.format.name, "i8")
        channel_count = frame.layout.nb_channels
        if not self._drained_s:  # headers may omit the format, or describe only the HE-AAC core
            self.sample_rate = frame.sample_rate
            self.channel_count = channel_count
        self._drained_s += frame.samples / frame.sample_rate
        planes: Any = frame.planes  # their type stubs lack the buffer protocol
        if frame.format.is_planar and channel_count > 1:
            channels = [np.frombuffer(plane, dtype, frame.samples) for plane in planes]
        else:
            interleaved = np.frombuffer(planes[0], dtype, frame.samples * channel_count)
            channels = list(interleaved.reshape(-1, channel_count).T)
        return SampleBlock(channels, frame.sample_rate, last, self.codec)
