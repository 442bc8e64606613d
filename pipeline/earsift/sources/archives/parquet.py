"""Reading Parquet files with embedded audio, such as Hugging Face datasets."""

import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, BinaryIO, cast

import pyarrow as pa

from earsift.sources.archives.entries import Archive, Entry, raise_if_io_error
from earsift.sources.archives.parquet_pages.spool import ValueSpool
from earsift.sources.archives.table_rows import RowGroupReader, estimate_row_bytes
from earsift.sources.archives.table_schema import NO_AUDIO_ERROR, AudioSchema
from earsift.sources.member import ArchiveFailure
from earsift.storage.ranged import RangedFile
from earsift.storage.streams import BLOCK_BYTES

SUFFIXES = (".parquet",)
MAX_IN_MEMORY_PAGE_BYTES = 64 << 20  # the values of larger pages are spooled to disk

_BATCH_BYTES = 4 << 20
_MAX_BATCH_ROWS = 32
_SPLITS_PER_ROW_GROUP = 8  # few, since a split that starts inside a row group must read the preceding rows
_ROWS_PER_PAGE = 1024  # Arrow's writer checks the page size only once in this many rows


def has_signature(head: bytes) -> bool:
    """Return whether `head` starts a Parquet file."""
    return head.startswith(b"PAR1")


def iter_entries(archive: Archive, start: int) -> Iterator[Entry | ArchiveFailure]:
    """Yield an entry for each row of `archive` from the row index `start`."""
    try:
        parquet_file = _open_parquet_file(archive.file)
        audio_schema = AudioSchema(parquet_file.schema_arrow)
        row_counts = _read_row_counts(parquet_file, archive.size or 0) if audio_schema.audio_fields else []
    except (pa.ArrowException, OSError, ValueError) as error:
        raise_if_io_error(error)
        yield ArchiveFailure("the Parquet file is truncated, or its footer is corrupt")
        return
    if audio_schema.is_missing_audio:
        yield ArchiveFailure(NO_AUDIO_ERROR, is_unsupported=True)
    group_start = 0
    for group_index, row_count in enumerate(row_counts):
        row_group = _RowGroup(parquet_file, audio_schema, group_index, row_count)
        yield from row_group.iter_entries(archive, group_start, start)
        group_start += row_count


def _open_parquet_file(file: BinaryIO, metadata: Any = None) -> Any:
    import pyarrow.parquet as pq

    return pq.ParquetFile(file, metadata=metadata, buffer_size=BLOCK_BYTES, pre_buffer=False)


def _read_row_counts(parquet_file: Any, file_size: int) -> list[int]:
    """Return the row count of each row group. Raise `ValueError` if their sum is implausible."""
    metadata = parquet_file.metadata
    row_counts = [max(0, metadata.row_group(index).num_rows) for index in range(metadata.num_row_groups)]
    if not metadata.num_rows <= sum(row_counts) <= file_size:
        raise ValueError("the row counts in the footer are inconsistent")
    return row_counts


class _ReadAttemptedError(Exception):
    """Arrow accepted the column metadata and requested data."""


class _RowGroup:
    """One row group, which is read directly, or through a `ValueSpool` if its pages are too large."""

    def __init__(self, parquet_file: Any, audio_schema: AudioSchema, index: int, row_count: int) -> None:
        self._parquet_file = parquet_file
        self._audio_schema = audio_schema
        self._index = index
        self._row_count = row_count
        self._metadata = parquet_file.metadata.row_group(index)

    def iter_entries(self, archive: Archive, group_start: int, start: int) -> Iterator[Entry]:
        """Yield the rows from the table index `start`, where the first row has the index `group_start`."""
        row_count = self._row_count
        size = self._metadata.total_byte_size
        row_bytes = estimate_row_bytes(size, row_count)
        batch_rows = min(max(_BATCH_BYTES // row_bytes, 1), _MAX_BATCH_ROWS)
        page_bytes = row_bytes * min(row_count, _ROWS_PER_PAGE)
        if page_bytes <= MAX_IN_MEMORY_PAGE_BYTES:
            reader = RowGroupReader(
                self._audio_schema,
                row_count,
                size,
                lambda: self._iter_batches(self._parquet_file, batch_rows),
            )
            split_step = max(row_count // _SPLITS_PER_ROW_GROUP, 1)
            yield from reader.iter_entries(group_start, start, split_step)
            return
        with closing(ValueSpool(archive.file, archive.size or 0)) as spool:
            reader = RowGroupReader(
                self._audio_schema,
                row_count,
                size,
                lambda: self._iter_batches(self._spool_binary_columns(spool), batch_rows),
                spool.resolve_value,
            )
            yield from reader.iter_entries(group_start, start, split_step=row_count)

    def _iter_batches(self, parquet_file: Any, batch_rows: int) -> Iterator[pa.RecordBatch]:
        column_names = self._audio_schema.column_names
        return parquet_file.iter_batches(batch_rows, [self._index], column_names, use_threads=False)

    def _spool_binary_columns(self, spool: ValueSpool) -> Any:
        """Move the large binary values to `spool`, and return a Parquet file that has references to them."""
        self._validate_column_metadata()
        schema = self._parquet_file.schema
        column_prefixes = tuple(f"{name}." for name in self._audio_schema.column_names)
        for column_index in range(min(self._metadata.num_columns, len(schema))):
            column = schema.column(column_index)
            is_binary = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
            if is_binary and f"{column.path}.".startswith(column_prefixes):
                spool.add_column_chunk(self._metadata.column(column_index), column)
        return _open_parquet_file(spool.open_rewritten_file(), self._parquet_file.metadata)

    def _validate_column_metadata(self) -> None:
        """Let Arrow's reader parse the column metadata, and stop it at its first read.

        The reader raises an exception for corrupt metadata, whereas `RowGroupMetaData.column` aborts the
        process.
        """

        def reject_read(start: int, end: int) -> bytes:
            raise _ReadAttemptedError

        with suppress(_ReadAttemptedError):
            file = cast(BinaryIO, RangedFile(reject_read, sys.maxsize, BLOCK_BYTES))
            parquet_file = _open_parquet_file(file, self._parquet_file.metadata)
            next(self._iter_batches(parquet_file, batch_rows=1), None)
