"""Detection of audio and archive formats from a file's first bytes, name and MIME type."""

import re
import struct
from typing import NamedTuple

from earsift.audio.decode import mpeg

HEAD_BYTES = 4096  # the length of the `head` that the functions below inspect
_TRANSPORT_PACKETS = re.compile(rb"(?:\x47[\0-\x1f\x40-\x5f].[\x10-\x3f].{184}){4}", re.S)

# Magic bytes by FFmpeg demuxer name.
_DEMUXER_SIGNATURES = {
    "ogg": rb"OggS\0",
    "flac": rb"fLaC",
    "wav": rb"(?:RIF[FX]|RF64|BW64)....WAVE",
    "avi": rb"RIFF....AVI ",
    "mov": rb"....ftyp(?!avi[fs]|hei[cxms]|m[is]f1|crx )|\0...(?:moov|mdat|wide|free|skip|pnot|styp)",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "rm": rb"\.RMF\0|\.ra\xfd",
    "aiff": rb"FORM....AIF[FC]",
    "au": rb"\.snd\0",
    "amr": rb"#!AMR",
    "caf": rb"caff\0\x01",
    "w64": rb"riff\x2e\x91\xcf\x11",
    "flv": rb"FLV\x01",
    "wv": rb"wvpk",
    "ape": rb"MAC .[\x0e\x0f]",
    "tta": rb"TTA1",
    "tak": rb"tBaK",
    "mpc": rb"MP\+[\x07\x17]",
    "mpc8": rb"MPCK",
    "shn": rb"ajkg",
    "dsf": rb"DSD \x1c\0",
    "voc": rb"Creative Voice File",
    "nistsphere": rb"NIST_1A",
    "qcp": rb"RIFF....QLCM",
    "iff": rb"FORM....(?:8SVX|16SV)|FRM8",
    "mpeg": rb"\0\0\x01\xba",
    "mpegts": rb"(?:....)??" + _TRANSPORT_PACKETS.pattern,
}
# Archives, tables and compressed files. An uncompressed archive of MP3 files can be mistaken for an MP3.
_ARCHIVE_SIGNATURES = {
    "zip": rb"PK\x03\x04|PK\x05\x06|PK\x07\x08",
    "tar": rb".{257}ustar[\0 ]",
    "WARC": rb"\s*WARC/",
    "Parquet": rb"PAR1",
    "Arrow": rb"ARROW1\0\0",
    "gzip": rb"\x1f\x8b\x08",
    "bzip2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # pzstd output starts with a skippable frame
    "RAR": rb"Rar!\x1a\x07",
    "SevenZip": rb"7z\xbc\xaf\x27\x1c",  # a group name cannot start with a digit
}
_DEMUXER_MAGIC, _ARCHIVE_MAGIC = (
    re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), magic) for name, magic in signatures.items()), re.S)
    for signatures in (_DEMUXER_SIGNATURES, _ARCHIVE_SIGNATURES)
)

SPLIT_ARCHIVE = "split archive"
SPLIT_ARCHIVE_SUFFIX = r"\.[zr]\d\d|\.(?:zip|7z|tar|t?gz|zst|xz|bz2)\.(?:\d{2,4}|a[a-z]|part[-_.]?\w+)"
_SPLIT_ARCHIVE_EXTENSION = re.compile(f"(?:{SPLIT_ARCHIVE_SUFFIX})$", re.I)
COMPRESSION_FORMATS = ("gzip", "bzip2", "xz", "zstd")

# Headerless telephony audio. Each group is named after its demuxer; digits after `sln` are the rate in kHz.
_RAW_EXTENSION = re.compile(
    r"\.(?:(?P<mulaw>m?u-?law|ul|pcmu|g711u)|(?P<alaw>a-?law|al|pcma|g711a)|(?P<g722>g722)|(?P<g729>g729)"
    r"|(?P<g723_1>g723)|(?P<g726le>g726(?:-32)?)|(?P<s16le>sli?n(?:12|16|24|32|44|48|96|192)?))$",
    re.I,
)

# Frames without a container. A file may start inside a frame, so FFmpeg must search for the first header.
ELEMENTARY_STREAM_DEMUXERS = ("mp3", "aac", "loas", "ac3", "eac3", "dts", "truehd", "gsm")
_ELEMENTARY_STREAM_MAGIC = re.compile(
    rb"ID3[\x02-\x04]|\xff[\xf0\xf1\xf8\xf9]|\x56[\xe0-\xff].\x20\0|\x0b\x77|\x7f\xfe\x80\x01"
    rb"|....\xf8\x72\x6f\xba",
    re.S,
)
_GSM_FRAMES = re.compile(rb"(?:[\xd0-\xdf].{32})+(?:[\xd0-\xdf].{0,31})?", re.S)
_IMAGE_MAGIC = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP", re.S)
_MARKUP_TAGS = {
    "an RSS or Atom feed": r"<(rss|feed)[\s>]",
    "a web page": r"<(!doctype html|html)[\s>]",
    "an XML document": r"<(\?xml|!doctype|urlset|sitemapindex)[\s>]",
}
_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1a]*")
_COMPRESSED_EXTENSION = re.compile(r"\.(?:gz|bz2|xz|zst)$", re.I)
_APPLE_DOUBLE_MAGIC = b"\0\x05\x16\x07"

DEMUXERS = (*_DEMUXER_SIGNATURES, *ELEMENTARY_STREAM_DEMUXERS)

_AUDIO_EXTENSION = re.compile(
    r"\.(?:3g[2ap]|aac|e?ac3|aif[cf]?|amr|ape|as[fx]|au|avi|awb|caf|dsf|dts|flac|flv|gsm|latm|loas|m3u8?"
    r"|m4[abrv]|mk[av]|mov|mp[234ac]|mpe?g|mpga|og[agv]|opus|pls|qt|ram?|rm|rmvb|shn|snd|sph|spx|tak"
    r"|thd|tta|voc|w64|wave?|wax|web[am]|wm[av]|wv|xspf)$",
    re.I,
)
_AUDIO_MIME_TYPE = re.compile(r"\s*(?:audio/|video/|application/\S*(?:ogg|mpegurl|realmedia|ms-asf))", re.I)


class RawFormat(NamedTuple):
    """The parameters of headerless telephony audio."""

    demuxer: str
    sample_rate: int


def is_audio_candidate(head: bytes, name: str, mime: str | None = None) -> bool:
    """Return whether a file's `head`, `name` or `mime` type indicates audio."""
    if head.startswith(_APPLE_DOUBLE_MAGIC):
        return False
    head = head[:HEAD_BYTES]
    path = _COMPRESSED_EXTENSION.sub("", _strip_query(name))
    full_name = _COMPRESSED_EXTENSION.sub("", name)
    if _AUDIO_EXTENSION.search(path) or _AUDIO_EXTENSION.search(full_name):
        return True
    if _AUDIO_MIME_TYPE.match(mime or "") or detect_raw_format(head, path):
        return True
    if is_image(head) or detect_archive_format(head, name):
        return find_disguised_stream(head) > 0
    return bool(detect_demuxer(head)) or is_elementary_stream(head)


def is_elementary_stream(head: bytes) -> bool:
    """Return whether `head` resembles audio frames without a container."""
    return bool(_ELEMENTARY_STREAM_MAGIC.match(head)) or mpeg.find_first_frame(head) is not None


def is_image(head: bytes) -> bool:
    """Return whether `head` starts a JPEG, PNG, GIF or WebP image."""
    return _IMAGE_MAGIC.match(head) is not None


def is_text(head: bytes, name: str = "") -> bool:
    """Return whether `head` is text, which has no binary control characters."""
    if _TEXT.fullmatch(head) is None:
        return False
    if not _RAW_EXTENSION.search(_strip_query(name)):
        return True
    # Quiet telephony audio has no control characters either, but it is not valid UTF-8 with spaces.
    return b" " in head and "\ufffd" not in head.decode(errors="replace")[:-1]


def detect_markup(text: str) -> str | None:
    """Return a description of the document type if `text` starts with a tag, or None."""
    if not text.lstrip("\ufeff \t\r\n").startswith("<"):
        return None
    return next(
        (description for description, tag in _MARKUP_TAGS.items() if re.search(tag, text, re.I)), None
    )


def find_disguised_stream(head: bytes) -> int:
    """Return the offset of MPEG-TS data appended to a small image, or 0.

    Sites disguise stream segments in this way to serve them from image hosts.
    """
    match = _TRANSPORT_PACKETS.search(head) if is_image(head) else None
    return match.start() if match else 0


def detect_archive_format(head: bytes, name: str = "") -> str | None:
    """Return the archive, table or compression format of a file, or None.

    A later volume of a split archive has no magic bytes, so it is detected by `name`.
    """
    if _SPLIT_ARCHIVE_EXTENSION.search(_strip_query(name)):
        return SPLIT_ARCHIVE
    if _is_arrow_stream(head):
        return "Arrow"
    match = _ARCHIVE_MAGIC.match(head)
    return str(match.lastgroup).replace("SevenZip", "7z") if match else None


def detect_raw_format(head: bytes, name: str) -> RawFormat | None:
    """Return the format of headerless audio from the extension of `name`, or None."""
    match = _RAW_EXTENSION.search(_strip_query(name))
    if not match or is_text(head, name) or _DEMUXER_MAGIC.match(head):  # `.sln` is also a text format
        return None
    kilohertz = int(re.sub(r"\D", "", match["s16le"] or "") or 8)
    return RawFormat(str(match.lastgroup), 44_100 if kilohertz == 44 else 1000 * kilohertz)


def detect_demuxer(head: bytes) -> str | None:
    """Return the FFmpeg demuxer for `head` if it is unambiguous, or None."""
    if match := _DEMUXER_MAGIC.match(head):
        return match.lastgroup
    if mpeg.has_frames_at(head):
        return "mp3"
    # Every GSM frame starts with the same four bits. So do Cyrillic and Arabic letters in UTF-8, but text
    # has no bytes below the tab character.
    return "gsm" if len(head) >= 330 and _GSM_FRAMES.fullmatch(head) and min(head) < 9 else None


def _is_arrow_stream(head: bytes) -> bool:
    """Return whether `head` begins with an Arrow IPC message: a marker, a length and a flatbuffer.

    The root table's offset differs between writers, and quiet PCM can begin with the marker.
    """
    if not head.startswith(b"\xff\xff\xff\xff") or len(head) < 12:
        return False
    length, root_offset = struct.unpack_from("<II", head, 4)
    if length >= 1 << 24 or length % 4:
        return False
    if root_offset % 4 or not 4 <= root_offset <= min(length, len(head) - 12):
        return False
    vtable_offset = root_offset - struct.unpack_from("<i", head, 8 + root_offset)[0]
    return 4 <= vtable_offset < length and vtable_offset != root_offset and vtable_offset % 2 == 0


def _strip_query(name: str) -> str:
    """Remove the query and fragment if `name` is a URL."""
    return re.split(r"[?#]", name)[0] if "://" in name else name
