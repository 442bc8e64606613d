"""Reading loose files (those that are not archive members) in order, with prefetching of remote files."""

import errno
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import chain

from earsift import storage
from earsift.audio.decode.sniff import HEAD_BYTES, is_audio_candidate, is_text
from earsift.errors import describe_error
from earsift.queues import iterate_bounded
from earsift.sources.compression import decompress_member, is_compressed
from earsift.sources.member import (
    MAX_MEMORY_BYTES,
    Member,
    disallow_member,
    is_audio_or_archive,
    load_member_from_blocks,
    load_member_from_file,
)
from earsift.storage import local, read
from earsift.storage.hosts import interleave_hosts
from earsift.storage.retries import call_with_retries
from earsift.storage.streams import (
    FileStat,
    SizeLimitError,
    format_digest_version,
    get_robots_directive,
    get_validator,
)
from earsift.storage.uris import get_file_name, get_identity_uri, get_scheme, is_web

log = logging.getLogger(__name__)

FileEntry = tuple[str, int | None, str]  # URL with any signature, size, version

MAX_DOWNLOAD_BYTES = 256 << 20  # larger remote files are read by range requests, to limit disk usage
MAX_PREFETCH_BYTES = 64 << 20
LAZY_THRESHOLD_BYTES = 1 << 20  # smaller files are read whole even by a lazy read
LAZY_BLOCK_BYTES = 256 << 10
ERROR_PAGE_MESSAGE = "the server sent a text page instead of the file"
_PLAYLIST_PATTERN = re.compile(rb"\W*(?:#EXT|\[playlist)")
_PLAYLIST_SUFFIXES = (".m3u", ".m3u8", ".pls", ".xspf", ".asx", ".wax", ".ram")
_LOG_INTERVAL_S = 10
_STAT_THREAD_COUNT = 192


def stat_files(urls: Sequence[str]) -> list[FileEntry]:
    """Return the entry of each of `urls`. An unreachable file has size None and an empty version."""
    if not any(map(get_scheme, urls)):
        return list(map(_stat_entry, urls))
    request_order = interleave_hosts(urls)
    entries = read.prefetch_items(_stat_entry, [urls[index] for index in request_order], _STAT_THREAD_COUNT)
    entry_by_index: dict[int, FileEntry] = {}
    last_log_time = time.monotonic()
    for index, entry in zip(request_order, entries, strict=True):
        entry_by_index[index] = entry
        if time.monotonic() > last_log_time + _LOG_INTERVAL_S:
            log.info("requested the size of %d of %d files", len(entry_by_index), len(urls))
            last_log_time = time.monotonic()
    return [entry_by_index[index] for index in range(len(urls))]


def _stat_entry(url: str) -> FileEntry:
    try:
        stat = storage.stat_file(url)
    except storage.READ_ERRORS:
        return url, None, ""
    return url, stat.size, stat.version


def read_files(entries: Sequence[FileEntry], *, lazy: bool = False) -> Iterator[Member]:
    """Yield one member for each of `entries`. With `lazy`, a large file's bytes are fetched on demand."""
    read_entry = partial(read_file, lazy=lazy)
    has_remote_files = any(get_scheme(url) for url, _, _ in entries)
    members = _prefetch_members(read_entry, entries) if has_remote_files else map(read_entry, entries)
    for member in members:
        with closing(member):
            yield member


def _prefetch_members(
    read_entry: Callable[[FileEntry], Member], entries: Sequence[FileEntry]
) -> Iterator[Member]:
    """Yield `read_entry(entry)` in order, buffering up to MAX_PREFETCH_BYTES of later members.

    `Executor.map` can limit only the number of buffered results, whose sizes differ by orders of magnitude.
    """
    max_queue_length = read.PREFETCH_ITEMS_PER_THREAD * read.PREFETCH_THREAD_COUNT

    def is_full(queue: list[tuple[Future[Member], int]]) -> bool:
        return len(queue) > max_queue_length or sum(size for _, size in queue[1:]) > MAX_PREFETCH_BYTES

    executor = ThreadPoolExecutor(read.PREFETCH_THREAD_COUNT, "earsift-read")
    submissions = ((executor.submit(read_entry, entry), _estimate_memory(entry)) for entry in entries)
    try:
        for future, _ in iterate_bounded(submissions, is_full):
            yield future.result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def _estimate_memory(entry: FileEntry) -> int:
    """Return the number of bytes that the member of `entry`, whose size may be unknown, holds in memory."""
    _, size, _ = entry
    return min(size, MAX_MEMORY_BYTES) if size else MAX_MEMORY_BYTES // 4


def read_file(entry: FileEntry, *, lazy: bool = False) -> Member:
    """Return the member for `entry`, decompressed if necessary. A read error makes it unreadable."""
    url, size, version = entry
    empty_member = Member(get_identity_uri(url), name=get_file_name(url), size=size, version=version)
    try:
        if get_scheme(url):
            member = _read_remote(url, empty_member, lazy=lazy)
        else:
            member = call_with_retries(url, lambda: _read_local(empty_member, lazy=lazy))
        if not is_compressed(member.read_head()):
            return member
        with closing(member):
            return decompress_member(member)
    except storage.READ_ERRORS as error:
        return replace(empty_member, status="unreadable", error=describe_error(error))


def _read_local(member: Member, *, lazy: bool) -> Member:
    file, stat = local.open_file(member.uri)
    return load_member_from_file(
        _apply_stat(member, stat), file, LAZY_THRESHOLD_BYTES if lazy else MAX_MEMORY_BYTES
    )


def _read_remote(url: str, member: Member, *, lazy: bool) -> Member:
    max_download_bytes = LAZY_THRESHOLD_BYTES if lazy else MAX_DOWNLOAD_BYTES
    stat = FileStat(member.size, member.version, seekable=False)
    if not stat.version or (stat.size or 0) > max_download_bytes:
        stat = storage.stat_file(url)
    mime_type = stat.content_type
    if directive := get_robots_directive(stat.version):
        # If the headers show that it is audio rather than an error page, the body is not requested.
        if (
            mime_type
            and not mime_type.lower().startswith("text/")
            and is_audio_candidate(b"", member.name, mime_type)
        ):
            return disallow_member(_apply_stat(member, stat), directive)
    elif read.can_read_ranges(stat) and (stat.size or 0) > max_download_bytes:
        file = read.open_ranged_file(url, stat, LAZY_BLOCK_BYTES if lazy else read.BULK_BLOCK_BYTES)
        return load_member_from_file(_apply_stat(member, stat), file, LAZY_THRESHOLD_BYTES, mime_type)
    return call_with_retries(url, lambda: _download_member(url, member, stat))


def _apply_stat(member: Member, stat: FileStat) -> Member:
    return replace(member, size=stat.size, version=stat.version)


def _download_member(url: str, member: Member, expected_stat: FileStat) -> Member:
    with read.get_transport(url).open_stream(url) as (response_stat, body):
        member = replace(member, size=response_stat.size or expected_stat.size)
        robots_stat = response_stat if get_robots_directive(response_stat.version) else expected_stat
        if directive := get_robots_directive(robots_stat.version):
            head = _read_head(body)
            if is_audio_or_archive(head[:HEAD_BYTES], member.name, response_stat.content_type):
                return disallow_member(replace(member, version=robots_stat.version), directive)
            body = chain([head], body)
        member = load_member_from_blocks(member, body, response_stat.content_type)
    if is_web(url) and _is_error_page(member, expected_stat):
        raise OSError(errno.EIO, ERROR_PAGE_MESSAGE)
    version = read.resolve_download_version(expected_stat, response_stat, member.size)
    is_incomplete = member.data is not None and (member.size or 0) < (response_stat.size or 0)
    if response_stat.seekable and is_incomplete:
        member = replace(
            member, truncation_reason=f"the server sent only {member.size:,} of {response_stat.size:,} bytes"
        )
    return replace(member, version=version or format_digest_version(member.size, member.compute_digest()))


def _read_head(body: Iterator[bytes]) -> bytes:
    """Consume blocks of `body` until they hold HEAD_BYTES. A live stream yields none."""
    head = b""
    with suppress(SizeLimitError):
        while len(head) < HEAD_BYTES and (block := next(body, b"")):
            head += block
    return head


def _is_error_page(member: Member, expected_stat: FileStat) -> bool:
    """Return whether `member` is text with an audio file name, or non-audio data of an unexpected size."""
    if member.status == "skipped":
        return bool(get_validator(expected_stat.version)) and member.size != expected_stat.size
    head = member.read_head()
    is_playlist = _PLAYLIST_PATTERN.match(head) or member.name.lower().endswith(_PLAYLIST_SUFFIXES)
    return isinstance(member.data, bytes) and is_text(head, member.name) and not is_playlist
