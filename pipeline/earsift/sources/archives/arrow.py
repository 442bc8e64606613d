"""Reading Arrow IPC files and streams, such as those that Hugging Face's `save_to_disk` writes."""

import io
import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

import pyarrow as pa

from earsift.audio.decode.sniff import detect_archive_format
from earsift.sources.archives.entries import Archive, Entry, raise_if_io_error
from earsift.sources.archives.table_rows import RowGroupReader
from earsift.sources.archives.table_schema import NO_AUDIO_ERROR, AudioSchema
from earsift.sources.member import ArchiveFailure

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
_FILE_MAGIC = b"ARROW1\0\0"  # followed by an IPC stream and a footer
_SLICE_BYTES = 8 << 20  # approximate size of the memory map that is resident at a time


def has_signature(head: bytes) -> bool:
    """Return whether `head` starts an Arrow IPC file or stream."""
    return detect_archive_format(head) == "Arrow"


def iter_entries(archive: Archive, start: int) -> Iterator[Entry | ArchiveFailure]:
    """Yield an entry for each row of `archive` from the row index `start`."""
    source, memory_map = _open_source(archive)
    batch_start = 0
    try:
        has_footer = source.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        schema, batches = _open_batches(source, has_footer=has_footer)
        audio_schema = AudioSchema(schema)
        if audio_schema.is_missing_audio:
            yield ArchiveFailure(NO_AUDIO_ERROR, is_unsupported=True)
        if not audio_schema.audio_fields:
            return
        for batch in batches:
            if batch_start + len(batch) > start:
                batch.validate(full=True)
                open_slices = partial(_iter_slices, batch.select(audio_schema.column_names), memory_map)
                reader = RowGroupReader(audio_schema, len(batch), batch.nbytes, open_slices)
                yield from reader.iter_entries(batch_start, start, split_step=1)
            batch_start += len(batch)
        # Arrow interprets a zeroed message header as the end-of-stream marker.
        if not has_footer and source.read(1):
            raise ValueError("data follows the end-of-stream marker")
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise_if_io_error(error)
        yield ArchiveFailure(f"the Arrow file is truncated or corrupt after {batch_start:,} rows")


def _open_source(archive: Archive) -> tuple[pa.NativeFile, mmap.mmap | None]:
    """Open `archive` for Arrow. A local file is memory-mapped, since one batch can occupy gigabytes."""
    try:
        memory_map = mmap.mmap(archive.file.fileno(), 0, access=mmap.ACCESS_READ)
    except io.UnsupportedOperation:
        return pa.PythonFile(_BoundedReader(archive), "r"), None
    return pa.BufferReader(pa.py_buffer(memory_map)), memory_map


def _open_batches(source: pa.NativeFile, *, has_footer: bool) -> tuple[pa.Schema, Iterable[pa.RecordBatch]]:
    """Return the schema and the record batches of `source`.

    The footer is preferred, since the stream that Polars embeds in a file is malformed. If the file is
    truncated, the embedded stream recovers its complete batches.
    """
    if has_footer:
        with suppress(pa.ArrowInvalid):
            file_reader = pa.ipc.open_file(source)
            return file_reader.schema, map(file_reader.get_batch, range(file_reader.num_record_batches))
    source.seek(len(_FILE_MAGIC) if has_footer else 0)
    stream_reader = pa.ipc.open_stream(source)
    return stream_reader.schema, stream_reader


def _iter_slices(batch: pa.RecordBatch, memory_map: mmap.mmap | None) -> Iterator[pa.RecordBatch]:
    """Yield slices of `batch`, and release the resident pages of `memory_map` before each."""
    rows_per_slice = max(1, _SLICE_BYTES * len(batch) // max(1, batch.nbytes))
    for slice_start in range(0, len(batch), rows_per_slice):
        if memory_map:
            memory_map.madvise(mmap.MADV_DONTNEED)
        yield batch.slice(slice_start, rows_per_slice)


class _BoundedReader:
    """A file that caps each read at the archive's size, so that a corrupt length cannot exhaust memory."""

    closed = False

    def __init__(self, archive: Archive) -> None:
        self._file = archive.file
        self._size = archive.size or 0
        self.seek = archive.file.seek
        self.tell = archive.file.tell

    def read(self, size: int) -> bytes:
        """Return at most `size` bytes."""
        return self._file.read(min(size, self._size))

    def close(self) -> None:
        """Leave the archive's file open for its owner."""
