"""Opening of untrusted bytes with FFmpeg, without access to other files or hosts, and reading of tags."""

import re
from collections.abc import Mapping
from contextlib import suppress

import av
from av.audio.stream import AudioStream
from av.container import InputContainer
from av.stream import Disposition

from earsift.audio.decode import sniff
from earsift.audio.decode.byte_range import ByteRange, ByteRangeFile
from earsift.audio.decode.outcome import DecodeError

_OPEN_OPTIONS = {
    # FFmpeg follows playlists and references to other files and hosts. Either whitelist alone prevents it.
    "protocol_whitelist": "none",
    "format_whitelist": ",".join(sniff.DEMUXERS),
    # Applies only while probing. Without it, FFmpeg would initialize a decoder for every stream there.
    "codec_whitelist": "none",
    "fflags": "-genpts+fastseek",
}
_DEMUXER_OPTIONS = {"mpegts": {"merge_pmt_versions": "1"}}  # follow a stream whose PID changes
_FIXED_RATE_DEMUXERS = ("g722", "g723_1", "g729")
_FLAC_FRAME_SYNC = re.compile(rb"\xff[\xf8\xf9]")
_MAX_BLOCK_HEADER_BYTES = 128  # between two Matroska packets

_ID3_HEADER = re.compile(rb"ID3[\x02-\x04].(?P<flags>.)(?P<size>[\0-\x7f]{4})", re.S)
_ID3_HEADER_BYTES = 10  # also the size of the optional footer
_MAX_ID3_TAGS = 16
_MAX_ID3_BYTES = 16 << 20  # a larger tag is skipped without being parsed
_EMPTY_MP3_FRAMES = (b"\xff\xfb\x10\xc4" + bytes(100)) * 3  # FFmpeg reads no tags from a file without frames
# Tags that describe the muxer or the encoder instead of the content.
_TECHNICAL_TAG_NAME = re.compile(
    r"encoder.*|encoded_by|major_brand|minor_version|compatible_brands|handler_name|vendor_id|duration|bps"
    r"|number_of_.*|_statistics.*|id3v2_priv.*|itun.*|metadata_block_picture|coverart|wmfsdk.*|isvbr"
    r"|deviceconformancetemplate|software|tlen|file_?size|hls_.*|variant_bitrate"
)
_PLACEHOLDER_TAG_VALUES = ("", "und", "1970-01-01T00:00:00.000000Z")


def locate_audio(byte_range: ByteRange) -> tuple[ByteRange, str | None]:
    """Return the bytes after any leading ID3 tags, and their demuxer if it is known.

    The tags are skipped because they can hold megabytes of images.
    """
    if not byte_range.size:
        raise DecodeError("undecodable", "the file is empty")
    head = byte_range.read(0, sniff.HEAD_BYTES)
    if stream_offset := sniff.find_disguised_stream(head):
        return byte_range.slice_from(stream_offset), "mpegts"
    if sniff.is_image(head):
        raise DecodeError("no_audio", "the file is a picture")
    if archive_format := sniff.detect_archive_format(head):
        raise DecodeError(
            "undecodable",
            f"it is in the {archive_format} format, but its extension is not that of an archive",
        )
    if raw_format := sniff.detect_raw_format(head, byte_range.name):
        return byte_range, raw_format.demuxer

    for _ in range(_MAX_ID3_TAGS):
        tag_size = _read_id3_size(head)
        if not tag_size:
            break
        byte_range = byte_range.slice_from(tag_size)
        head = byte_range.read(0, sniff.HEAD_BYTES)
    if demuxer := sniff.detect_demuxer(head):
        return byte_range, demuxer
    return byte_range, "flac" if _is_headerless_flac(byte_range, head) else None


def open_container(file: ByteRangeFile, demuxer: str | None) -> InputContainer:
    """Open `file` with `demuxer`, or with the one that FFmpeg detects. Raise `DecodeError` on failure."""
    options = _OPEN_OPTIONS | _DEMUXER_OPTIONS.get(demuxer or "", {})
    if demuxer and demuxer not in sniff.DEMUXERS:
        raw_format = sniff.detect_raw_format(b"\0", file.byte_range.name)
        if raw_format:
            options["format_whitelist"] = demuxer
            if demuxer not in _FIXED_RATE_DEMUXERS:
                options["sample_rate"] = str(raw_format.sample_rate)
    try:
        container = av.open(file, "r", format=demuxer, container_options=options)  # type: ignore[call-overload]
    except av.FFmpegError as error:
        raise DecodeError("undecodable", _describe_open_error(file.byte_range, demuxer, error)) from None
    if not demuxer and container.format.name in _DEMUXER_OPTIONS:
        # Reopen with the options of the detected demuxer.
        file.seek(0)
        return open_container(file, container.format.name)
    return container


def list_audio_streams(container: InputContainer) -> list[AudioStream]:
    """Return the decodable audio streams, the default one first. Raise `DecodeError` if there is none."""
    if not container.streams.audio:
        if container.streams.video:
            raise DecodeError("no_audio", "the file has no audio stream")
        raise DecodeError("undecodable", "the file has no streams")
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not streams:
        raise DecodeError("undecodable", "FFmpeg has no decoder for the audio stream")
    return sorted(streams, key=lambda stream: not stream.disposition & Disposition.default)


def read_start_time(container: InputContainer, byte_range: ByteRange) -> float:
    """Return the earliest start time of all streams, in seconds."""
    start_s = (container.start_time or 0) / av.time_base
    # Without a video decoder, FFmpeg ignores the start time of a Matroska video stream.
    if start_s > 0 and container.streams.video and container.format.name.startswith("matroska"):
        with suppress(av.FFmpegError), open_container(ByteRangeFile(byte_range), "matroska") as reopened:
            packet = next(reopened.demux(), None)
            if packet is not None and packet.pts is not None:
                return min(start_s, float(packet.pts * packet.time_base))
    return start_s


def has_unparsed_bytes(byte_range: ByteRange) -> bool:
    """Return whether a Matroska file has bytes outside any packet, which indicates corrupt data."""
    block_start = block_end = 0
    with suppress(av.FFmpegError), open_container(ByteRangeFile(byte_range), "matroska") as container:
        for packet in container.demux():
            if packet.pos is not None and packet.pos != block_start:  # a block's packets share its offset
                if block_end and packet.pos > block_end + _MAX_BLOCK_HEADER_BYTES:
                    return True
                block_start = block_end = packet.pos
            block_end += packet.size
        return False
    return True


def read_tags(whole_file: ByteRange, container: InputContainer, stream: AudioStream) -> dict[str, str]:
    """Return the descriptive tags, such as title and artist, by lowercase name.

    A leading ID3 tag of `whole_file` takes precedence over `container`, and `container` over `stream`.
    """
    sources = (stream.metadata, container.metadata, _read_id3_tags(whole_file))
    tags = {name.lower(): value.strip() for source in sources for name, value in source.items()}
    return {
        name: value
        for name, value in tags.items()
        if value not in _PLACEHOLDER_TAG_VALUES and not _TECHNICAL_TAG_NAME.fullmatch(name)
    }


def _read_id3_tags(whole_file: ByteRange) -> Mapping[str, str]:
    tag_size = _read_id3_size(whole_file.read(0, _ID3_HEADER_BYTES))
    if 0 < tag_size <= _MAX_ID3_BYTES:
        empty_mp3 = ByteRange.from_data(whole_file.read(0, tag_size) + _EMPTY_MP3_FRAMES)
        with suppress(DecodeError), open_container(ByteRangeFile(empty_mp3), "mp3") as container:
            return dict(container.metadata)
    return {}


def _read_id3_size(head: bytes) -> int:
    """Return the size in bytes of the ID3v2 tag at the start of `head`, or 0."""
    header = _ID3_HEADER.match(head)
    if not header:
        return 0
    body_size = sum(byte << 7 * index for index, byte in enumerate(reversed(header["size"])))
    footer_size = _ID3_HEADER_BYTES if header["flags"][0] & 0x10 else 0
    return _ID3_HEADER_BYTES + body_size + footer_size


def _is_headerless_flac(byte_range: ByteRange, head: bytes) -> bool:
    """Detect FLAC whose start is missing. FFmpeg finds its frames only if it is given the format."""
    if not byte_range.name.lower().endswith(".flac"):
        return False
    if sniff.is_text(head) or sniff.is_elementary_stream(head):
        return False
    return _FLAC_FRAME_SYNC.search(byte_range.read(0, 1 << 16)) is not None


def _describe_open_error(byte_range: ByteRange, demuxer: str | None, error: av.FFmpegError) -> str:
    if demuxer:
        return f"cannot be opened as {demuxer}: {error.strerror}"
    if byte_range.size and sniff.is_text(byte_range.read(0, sniff.HEAD_BYTES)):
        return "text, such as a web page or a playlist, and not audio"
    return "not in a known audio format"
