"""Splits of a solid archive, which is compressed as one stream and can only be read from its start.

The splits are ranges of decompressed offsets. Planning reads only the probe (the first PROBE_BYTES of the
file) and extrapolates from it. A worker thread keeps its read position between consecutive splits, and
therefore decompresses the archive at most once if it reads them in order.
"""

import io
import math
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, BinaryIO

from earsift.audio.decode.sniff import is_audio_candidate
from earsift.sources.archives.entries import Entry
from earsift.sources.archives.formats import open_entries
from earsift.sources.archives.members import assign_occurrences
from earsift.sources.archives.sidecars import remove_split_positions_in_groups
from earsift.sources.compression import DecompressingReader
from earsift.sources.member import ArchiveFailure
from earsift.storage import read

MEMBERS_PER_SPLIT = 2000
PROBE_BYTES = 1 << 20

_MAX_SPLIT_BYTES = 256 << 20  # in compressed bytes; bounds a split if the probe has too few members
_MAX_UNSPLIT_REMOTE_MEMBERS = 25_000  # a remote archive in one split is downloaded only once
_SPLITS_PER_WORKER = 8
_REMOTE_PROBE_DIVISOR = 20  # the probe of a remote archive is at most 5% of its size
_MAX_DECOMPRESSED_PROBE_BYTES = 32 << 20


def plan_solid_splits(
    file: BinaryIO, size: int, workers: int, *, is_remote: bool
) -> list[dict[str, Any]] | None:
    """Return enough splits of the compressed `file` to occupy `workers` and to bound a task's memory.

    Return None for a local archive whose records are compressed separately, since it is seekable.
    """
    file.seek(0)
    probe_size = min(PROBE_BYTES, size // _REMOTE_PROBE_DIVISOR) if is_remote else PROBE_BYTES
    probe = io.BytesIO(file.read(probe_size))
    entries = _read_probe_entries(probe, size)
    if not is_remote and entries and all(entry.split_position is not None for entry in entries):
        return None

    compressed_bytes = probe.tell()
    scale = size / max(1, compressed_bytes)
    estimated_member_count = scale * sum(map(_is_likely_recording, entries))
    split_count = _choose_split_count(estimated_member_count, size, workers, is_remote=is_remote)
    if split_count <= 1:
        return [{}]

    probe_reader = DecompressingReader(io.BytesIO(probe.getvalue()[:compressed_bytes]))
    decompressed_bytes = probe_reader.seek(2 * _MAX_DECOMPRESSED_PROBE_BYTES)  # stops at the probe's end
    estimated_size = max(decompressed_bytes, compressed_bytes) * scale
    offsets = [int(estimated_size * index / split_count) for index in range(split_count)]
    return [{"from": start, "to": stop} for start, stop in pairwise([*offsets, None])]


def _read_probe_entries(probe: BinaryIO, archive_size: int) -> list[Entry]:
    entries = []
    for entry in open_entries(probe, archive_size, ("", "")) or ():
        if isinstance(entry, Entry):
            entries.append(entry)
            if (entry.decompressed_offset or 0) > _MAX_DECOMPRESSED_PROBE_BYTES:
                break
    return entries


def _is_likely_recording(entry: Entry) -> bool:
    # A tar entry has a group key and a file name. The URI of a WARC entry need not have an audio suffix.
    return entry.may_be_audio and (not entry.group_key or is_audio_candidate(b"", entry.name))


def _choose_split_count(member_count: float, size: int, workers: int, *, is_remote: bool) -> int:
    count_by_members = math.ceil(member_count / MEMBERS_PER_SPLIT)
    if is_remote:
        return count_by_members if member_count > _MAX_UNSPLIT_REMOTE_MEMBERS else 1
    count_by_size = math.ceil(size / _MAX_SPLIT_BYTES)
    count_by_workers = _SPLITS_PER_WORKER * workers if workers > 1 else 1
    return max(count_by_members, count_by_size, count_by_workers)


@dataclass
class _Cursor:
    """A read position in an open solid archive."""

    cache_key: tuple[str, str]  # URL and version
    file: BinaryIO
    entries: Iterator[Entry | ArchiveFailure]
    offset: int = 0  # all entries before this decompressed offset are consumed
    lookahead: Entry | None = None  # the first entry after the previous split


_thread_state = threading.local()


def iter_solid_entries(
    url: str, version: str, start: int, stop: int | None
) -> Iterator[Entry | ArchiveFailure]:
    """Yield the entries at decompressed offsets from `start` to before `stop`, and any errors among them.

    The entries have their `occurrence` set. A `stop` of None is the end of the archive.
    """
    cursor = _acquire_cursor(url, version, start)
    entries = chain([cursor.lookahead] if cursor.lookahead else [], cursor.entries)
    cursor.lookahead = None
    is_in_split = start == 0
    try:
        for entry in entries:
            # An item without an offset belongs to the same split as the item before it.
            if isinstance(entry, Entry) and entry.decompressed_offset is not None:
                if stop is not None and entry.decompressed_offset >= stop:
                    cursor.lookahead = entry
                    break
                is_in_split = entry.decompressed_offset >= start
            if is_in_split:
                yield entry
        if stop is not None:
            cursor.offset = stop
            _thread_state.cursor = cursor
    finally:
        if cursor.lookahead is None:
            cursor.file.close()


def _acquire_cursor(url: str, version: str, start: int) -> _Cursor:
    """Take this thread's cached cursor if it has not passed `start`, or else open the archive."""
    cursor = getattr(_thread_state, "cursor", None)
    _thread_state.cursor = None
    if cursor:
        if cursor.cache_key == (url, version) and cursor.offset <= start:
            return cursor
        cursor.file.close()
    file, stat = read.open_file(url)
    entries = assign_occurrences(open_entries(file, stat.size or 0, (url, version)) or (), {})
    return _Cursor((url, stat.version), file, remove_split_positions_in_groups(entries))
