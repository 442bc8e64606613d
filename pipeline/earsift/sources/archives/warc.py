"""Reading WARC files that are uncompressed, compressed per record, or compressed as one stream."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

from earsift.redaction import redact
from earsift.sources.archives.entries import TRUNCATED_ARCHIVE_ERROR, Archive, Entry
from earsift.sources.archives.http_body import decode_body, describe_partial_content
from earsift.sources.member import ArchiveFailure, Member, load_member_from_blocks
from earsift.storage.robots import find_disallowed_directive
from earsift.storage.uris import escape_name, get_file_name
from earsift.storage.web import MAX_HEADER_BYTES, SUCCESS_STATUSES

SUFFIXES = (".warc", ".warc.gz", ".warc.bz2", ".warc.xz", ".warc.zst")
_NON_AUDIO_MIME_TYPE = re.compile(r"text/(?:html|css)|image/|.*(?:javascript|json|xml)", re.IGNORECASE)
_ENTRY_RECORD_TYPES = ("response", "resource", "conversion", "revisit")
_IGNORED_RECORD_TYPES = ("warcinfo", "request", "metadata", "continuation")
_UNIQUE_HEADER_NAMES = ("warc-record-id", "warc-type", "warc-date", "warc-block-digest", "content-type")
_BLANK_LINES = (b"\r\n", b"\n")
_MAX_TRUNCATION_REASON_LENGTH = 40


def has_signature(head: bytes) -> bool:
    """Return whether `head` starts a WARC record."""
    return head.lstrip().startswith(b"WARC/")


def iter_entries(archive: Archive, start: int) -> Iterator[Entry | ArchiveFailure]:
    """Yield the entries of `archive` from the offset `start`, and resume after any corrupt record."""
    file = archive.file
    offset = file.seek(start) if archive.size else 0
    is_in_corrupt_region = False
    while line := file.readline(MAX_HEADER_BYTES):
        if not line.startswith(b"WARC/"):
            if line.strip(b"\r\n\0 ") and not is_in_corrupt_region:
                is_in_corrupt_region = True
                yield ArchiveFailure(
                    f"the WARC record before byte {offset} is corrupt or has a wrong Content-Length"
                )
            offset += len(line)
            continue
        is_in_corrupt_region = False
        record_offset = offset
        split_position = archive.get_split_position(offset)
        warc_headers = _parse_headers(file, line, MAX_HEADER_BYTES)
        content_length = warc_headers.get_header("Content-Length", "") if warc_headers else ""
        offset = file.tell()
        if not re.fullmatch(r"[0-9]{1,18}", content_length):
            is_in_corrupt_region = True
            yield ArchiveFailure(f"the WARC header before byte {offset} is truncated or corrupt")
            continue
        offset += int(content_length)
        if not _is_valid_header(warc_headers):
            yield ArchiveFailure(
                f"the WARC header before byte {offset} is corrupt or has an unknown WARC-Type"
            )
        if entry := _create_entry(archive, warc_headers, split_position, int(content_length)):
            yield replace(entry, decompressed_offset=record_offset)
        reached_offset = file.seek(min(offset, archive.size or offset))
        if reached_offset < offset:
            yield ArchiveFailure(TRUNCATED_ARCHIVE_ERROR)
            return


def _parse_headers(file: BinaryIO, first_line: bytes, max_bytes: int) -> Any:
    """Return warcio's `StatusAndHeaders`, or None if no blank line ends the headers within `max_bytes`."""
    from warcio.statusandheaders import StatusAndHeadersParser

    lines = [first_line]
    remaining_bytes = max_bytes - len(first_line)
    while lines[-1] not in _BLANK_LINES:
        line = file.readline(max(remaining_bytes, 0))
        if not line:
            return None
        lines.append(line)
        remaining_bytes -= len(line)
    return StatusAndHeadersParser([], verify=False).parse(io.BytesIO(b"".join(lines)))


def _get_record_type(warc_headers: Any) -> str:
    return warc_headers.get_header("WARC-Type", "").lower()


def _is_valid_header(warc_headers: Any) -> bool:
    """Return False for an unknown record type, or a repeated field, which indicates two merged headers."""
    names = [name.lower() for name, _ in warc_headers.headers if name.lower() in _UNIQUE_HEADER_NAMES]
    if len(set(names)) < len(names):
        return False
    return _get_record_type(warc_headers) in _ENTRY_RECORD_TYPES + _IGNORED_RECORD_TYPES


def _create_entry(
    archive: Archive, warc_headers: Any, split_position: int | None, content_length: int
) -> Entry | None:
    """Return the entry for the record whose content is next in `archive.file`, or None to ignore it."""
    record_type = _get_record_type(warc_headers)
    if record_type not in _ENTRY_RECORD_TYPES:
        return None
    name = escape_name(redact(warc_headers.get_header("WARC-Target-URI", "").strip("<>")))
    if record_type == "revisit":
        return Entry(name, split_position, content_length, load=None, may_be_audio=False)
    file = archive.file
    end_offset = file.tell() + content_length
    mime_type = warc_headers.get_header("Content-Type", "")
    http_headers = None
    is_http = mime_type.lower().startswith("application/http") or name.lower().startswith("http")
    if record_type == "response" and is_http:
        http_headers = _parse_final_response(file, end_offset)
        if not http_headers or http_headers.get_statuscode() not in map(str, SUCCESS_STATUSES):
            return Entry(name, split_position, content_length, load=None, may_be_audio=False)
        mime_type = http_headers.get_header("Content-Type", "")
    return Entry(
        name=name,
        split_position=split_position,
        size=end_offset - file.tell(),
        load=partial(_load_member, archive, warc_headers, http_headers, mime_type, end_offset),
        may_be_audio=not _NON_AUDIO_MIME_TYPE.match(mime_type),
    )


def _parse_final_response(file: BinaryIO, end_offset: int) -> Any:
    """Return the HTTP headers after any interim responses, such as 100 Continue or 103 Early Hints."""
    max_bytes = min(end_offset - file.tell(), MAX_HEADER_BYTES)
    while True:
        http_headers = _parse_headers(file, file.readline(max_bytes), max_bytes)
        is_interim = http_headers and http_headers.get_statuscode().startswith("1")
        max_bytes = min(max_bytes, end_offset - file.tell())
        if not is_interim or max_bytes <= 0:
            return http_headers


def _load_member(
    archive: Archive, warc_headers: Any, http_headers: Any, mime_type: str, end_offset: int, member: Member
) -> Member:
    start_offset = archive.file.tell()
    stored_size = end_offset - start_offset
    body = archive.iter_blocks(start_offset, stored_size)
    truncation_error = _describe_record_truncation(warc_headers)
    if http_headers:
        body = decode_body(http_headers, body, stored_size)
        truncation_error = truncation_error or describe_partial_content(http_headers)
        member = replace(member, robots_directive=find_disallowed_directive(http_headers.headers))
    fields = {
        "warc_date": warc_headers.get_header("WARC-Date"),
        "warc_type": warc_headers.get_header("WARC-Type"),
        "content_type": mime_type,
    }
    metadata = {name: value for name, value in fields.items() if value}
    member = replace(
        member, name=get_file_name(member.name), truncation_reason=truncation_error, metadata=metadata
    )
    return load_member_from_blocks(member, body, mime_type)


def _describe_record_truncation(warc_headers: Any) -> str | None:
    if reason := warc_headers.get_header("WARC-Truncated"):
        return f"the crawler stopped the download (WARC-Truncated: {reason[:_MAX_TRUNCATION_REASON_LENGTH]})"
    if warc_headers.get_header("WARC-Segment-Number"):
        return "the record is only the first of a segmented download (WARC-Segment-Number)"
    return None
