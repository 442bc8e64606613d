"""Converting the rows of a Parquet or Arrow table to members, with the other columns as metadata."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from earsift.errors import describe_error
from earsift.sources.archives.entries import Entry, raise_if_io_error
from earsift.sources.archives.table_schema import (
    BINARY_TYPES,
    LIST_TYPES,
    SAMPLE_RATE_FIELD_NAME,
    AudioSchema,
    FieldPath,
    is_bytes_type,
)
from earsift.sources.member import Member, load_member_from_blocks
from earsift.sources.metadata import OMITTED_KEY, Metadata

_MAX_METADATA_LIST_LENGTH = 50_000  # a longer list cannot fit in the metadata size limit
_MAX_CHANNELS = 8
_INT16_FULL_SCALE = 2**15
_WAVE_FORMAT_IEEE_FLOAT = 3
# Chunk size, format tag, channel count, sample rate, bytes per second, bytes per frame and bits per sample.
_WAV_FORMAT_CHUNK = struct.Struct("<IHHIIHH")
_MISSING_BYTES_ERROR = "the row has no audio bytes; to read its path, pass the table with --from-list"
_INVALID_WAVEFORM_ERROR = f"the waveform needs a sample rate and 1 to {_MAX_CHANNELS} channels of samples"

type _ValueResolver = Callable[[bytes], Iterable[bytes]]


class _AudioCell(NamedTuple):
    path: FieldPath
    cell: pa.Scalar
    metadata: Metadata  # the other values of the row and of the enclosing structs


class RowGroupReader:
    """A sequential reader of a Parquet row group or an Arrow record batch.

    Rows are read only when an entry is loaded, so planning splits reads no row data.

    Parameters
    ----------
    audio_schema : AudioSchema
        The audio fields of the table.
    row_count : int
        The number of rows in the group.
    size : int
        The uncompressed size of the group in bytes.
    open_batches : callable
        Returns an iterator over the record batches of the group.
    resolve_value : callable, optional
        Maps the value of a binary cell to the blocks of its file. By default the value is the file.
    """

    def __init__(
        self,
        audio_schema: AudioSchema,
        row_count: int,
        size: int,
        open_batches: Callable[[], Iterator[pa.RecordBatch]],
        resolve_value: _ValueResolver = lambda value: [value],
    ) -> None:
        self._audio_schema = audio_schema
        self._row_count = row_count
        self._row_bytes = estimate_row_bytes(size, row_count)
        self._open_batches = open_batches
        self._resolve_value = resolve_value
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._batch: Any = ()
        self._batch_start = 0  # the index in the group of the current batch's first row
        self._error: str | None = None

    def iter_entries(self, group_start: int, start: int, split_step: int) -> Iterator[Entry]:
        """Yield an entry for each row whose index in the table is at least `start`.

        `group_start` is the table index of the group's first row. A split can start every `split_step` rows.
        """
        for row_index in range(max(start - group_start, 0), self._row_count):
            table_index = group_start + row_index
            split_position = table_index if row_index % split_step == 0 else None
            yield Entry(str(table_index), split_position, self._row_bytes, partial(self._load_row, row_index))

    def _load_row(self, row_index: int, template: Member) -> Iterator[Member]:
        """Yield one member for each audio cell of the row, numbered by `occurrence`."""
        template = replace(template, size=None)
        row = self._read_row(row_index)
        if row is None:
            yield replace(template, status="undecodable", error=self._error)
            return
        audio_fields = self._audio_schema.audio_fields
        audio_cells = _find_audio_in_struct(self._audio_schema, row, (), {})
        for occurrence, (path, cell, metadata) in enumerate(audio_cells):
            column_metadata = {"column": ".".join(path)} if len(audio_fields) > 1 else {}
            member = replace(template, occurrence=occurrence, metadata=column_metadata | metadata)
            if audio_fields[path].is_waveform:
                yield _load_waveform_cell(member, cell)
            else:
                yield _load_file_cell(member, cell, audio_fields[path].mime_type, self._resolve_value)

    def _read_row(self, row_index: int) -> dict[str, pa.Scalar] | None:
        """Return the cells of a row by column name, or None if the group is corrupt at or before it."""
        if self._error:
            return None
        try:
            while row_index >= self._batch_start + len(self._batch):
                if self._batches is None:
                    self._batches = self._open_batches()
                self._batch_start += len(self._batch)
                self._batch = next(self._batches)
            columns = zip(self._batch.schema.names, self._batch.columns, strict=True)
            return {name: column[row_index - self._batch_start] for name, column in columns}
        except (pa.ArrowException, OSError, StopIteration, ValueError) as error:
            raise_if_io_error(error)
            self._error = f"the row group is corrupt: {describe_error(error)}"
            return None


def estimate_row_bytes(size: int, row_count: int) -> int:
    """Return the mean size of `row_count` rows that occupy `size` bytes, which is at least 1."""
    return max(size // max(row_count, 1), 1)


def _find_audio_in_struct(
    audio_schema: AudioSchema, cells: Mapping[str, pa.Scalar], path: FieldPath, parent_metadata: Metadata
) -> Iterator[_AudioCell]:
    metadata_cells = {
        name: cell for name, cell in cells.items() if (*path, name) not in audio_schema.non_metadata_paths
    }
    metadata = parent_metadata | _convert_to_metadata(metadata_cells)
    for name, cell in cells.items():
        if (*path, name) in audio_schema.audio_paths:
            yield from _find_audio_in_cell(audio_schema, cell, (*path, name), metadata)


def _find_audio_in_cell(
    audio_schema: AudioSchema, cell: pa.Scalar, path: FieldPath, metadata: Metadata
) -> Iterator[_AudioCell]:
    if isinstance(cell, pa.ExtensionScalar) and cell.is_valid:
        cell = cell.value
    field = audio_schema.audio_fields.get(path)
    is_list = isinstance(cell.type, LIST_TYPES)
    if field and (field.is_waveform or is_bytes_type(cell.type) or not is_list):
        yield _AudioCell(path, cell, metadata)
    elif cell.is_valid and is_list:
        for element in cell.values:
            yield from _find_audio_in_cell(audio_schema, element, path, metadata)
    elif cell.is_valid:
        yield from _find_audio_in_struct(audio_schema, dict(cell.items()), path, metadata)


def _convert_to_metadata(cells: Mapping[str, pa.Scalar]) -> Metadata:
    """Return the non-null `cells` as Python values, and mark oversized or invalid ones as omitted."""
    metadata: Metadata = {}
    for name, cell in cells.items():
        if isinstance(cell, pa.ListScalar) and cell.is_valid and len(cell) > _MAX_METADATA_LIST_LENGTH:
            metadata[OMITTED_KEY] = [name]
            continue
        try:
            metadata[name] = cell.as_py()
        except ValueError, OverflowError, pa.ArrowException:  # invalid UTF-8, or a date out of range
            metadata[OMITTED_KEY] = [name]
    return {name: value for name, value in metadata.items() if value is not None}


def _load_file_cell(
    member: Member, cell: pa.Scalar, mime_type: str | None, resolve_value: _ValueResolver
) -> Member:
    if isinstance(cell, pa.StructScalar) and cell.is_valid:
        metadata_cells = {name: child for name, child in cell.items() if not is_bytes_type(child.type)}
        metadata = _convert_to_metadata(metadata_cells)
        member = replace(member, name=str(metadata.get("path", "")), metadata=metadata | member.metadata)
        cell = cell["bytes"]
    if cell.is_valid:
        value = cell.as_py() if cell.type in BINARY_TYPES else np.asarray(cell.values.fill_null(0)).tobytes()
        return load_member_from_blocks(member, resolve_value(value), mime_type)
    if mime_type:  # the row's path is untrusted input, so it is never opened
        return replace(member, status="undecodable", error=_MISSING_BYTES_ERROR)
    return replace(member, status="skipped")


def _load_waveform_cell(member: Member, cell: pa.Scalar) -> Member:
    sample_rates = [
        value for name, value in member.metadata.items() if SAMPLE_RATE_FIELD_NAME.fullmatch(name)
    ]
    try:
        sample_rate = int(sample_rates[-1])  # from the innermost struct
        wav_bytes = _encode_wav(_convert_to_samples(cell), sample_rate)
    except ValueError, TypeError, AttributeError, IndexError, OverflowError, struct.error:
        return replace(member, status="undecodable", error=_INVALID_WAVEFORM_ERROR)
    return load_member_from_blocks(replace(member, name="samples.wav"), [wav_bytes])


def _convert_to_samples(cell: pa.Scalar) -> np.ndarray:
    """Return a list `cell` as an array of shape (n_samples, n_channels). The longer axis is time."""
    if isinstance(cell.values.type, LIST_TYPES):
        samples = np.asarray(cell.values.flatten()).reshape(len(cell.values), -1)
    else:
        samples = np.asarray(cell.values)[np.newaxis]
    return samples.T if samples.shape[0] < samples.shape[1] else samples


def _encode_wav(samples: np.ndarray, sample_rate: int) -> bytes:
    """Encode `samples`, of shape (n_samples, n_channels), as a 32-bit float WAV file.

    The store records the digest of these bytes, so they must not change. `soundfile.write` is unsuitable
    because it adds a PEAK chunk that contains the current time.
    """
    channel_count = samples.shape[1]
    if channel_count > _MAX_CHANNELS:
        raise ValueError(_INVALID_WAVEFORM_ERROR)
    full_scale = _INT16_FULL_SCALE if samples.dtype.kind == "i" else 1
    with np.errstate(all="ignore"):
        data = (samples / full_scale).astype("<f4").tobytes()
    frame_bytes = 4 * channel_count
    format_chunk = b"fmt " + _WAV_FORMAT_CHUNK.pack(
        16, _WAVE_FORMAT_IEEE_FLOAT, channel_count, sample_rate, frame_bytes * sample_rate, frame_bytes, 32
    )
    header = b"WAVE" + format_chunk + b"data" + struct.pack("<I", len(data))
    return b"RIFF" + struct.pack("<I", len(header) + len(data)) + header + data
