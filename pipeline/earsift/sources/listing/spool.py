"""Conversion of tables and standard input to spool files, which workers can split at any line.

A spool file is a temporary JSON Lines copy of a `--from-list` input. Each line is `[path, columns]`, where
`columns` is the JSON text of the row's other columns. It is null for a plain list (one path or URL per line),
and empty for a table row that has no other values.
"""

import json
import re
import shutil
import sys
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any, BinaryIO

import numpy as np

from earsift import storage
from earsift.audio.decode.sniff import is_audio_candidate
from earsift.errors import UsageError
from earsift.sources import corpus_layouts, metadata, tables
from earsift.sources.listing.inputs import Input
from earsift.sources.listing.lists import parse_list_lines, resolve_list_entry
from earsift.storage.uris import get_scheme

# Names of the column that holds the recordings, in decreasing order of precedence.
_PATH_COLUMNS = (
    *("audio_url", "audio_filepath", "audio_path", "enclosure_url", "url", "uri", "path", "file_name"),
    *("filename", "filepath", "file_path", "file", "audio", "wav", "link", "href"),
)
_TABLE_SUFFIX = re.compile(r"\.(csv|tsv|parquet|jsonl?|ndjson)$", re.IGNORECASE)
_SEPARATOR = re.compile(f"[{tables.SEPARATORS}]")
_SAMPLE_BYTES = 1 << 16
_SAMPLE_ROWS = 1000

_Entry = tuple[str, str | None]  # one line of a spool file


@contextmanager
def spool_lists(inputs: list[Input], directory: str) -> Iterator[list[Input]]:
    """Yield `inputs`, with a temporary spool file in `directory` for each list that needs one."""
    with ExitStack() as stack:
        spooled_inputs = []
        for index, source in enumerate(inputs):
            if _needs_spool(source):
                source = replace(source, spool_url=storage.join(directory, f"{index}.jsonl"))
                stack.callback(storage.remove, source.spool_url)
                with _open_list(source) as file, storage.open_writer(source.spool_url) as spool_file:
                    spool_file.writelines(_encode_entries(_read_entries(file, source), source.root))
            spooled_inputs.append(source)
        yield spooled_inputs


def _needs_spool(source: Input) -> bool:
    if source.kind != "list":
        return False
    has_table_suffix = _TABLE_SUFFIX.search(source.name.partition("?")[0]) is not None
    return source.is_stdin or has_table_suffix or corpus_layouts.has_scp_name(source.name)


@contextmanager
def _open_list(source: Input) -> Iterator[BinaryIO]:
    """Open the list `source` as a seekable file."""
    if source.is_stdin:
        with tempfile.TemporaryFile() as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
            file.seek(0)
            yield file
    else:
        with storage.open_reader(source.url) as file:
            yield file


def _encode_entries(entries: Iterator[_Entry], list_uri: str) -> Iterator[bytes]:
    """Yield the lines of the spool file, with the table rows that refer to one file merged into one line.

    The first pass keeps one URI hash per row in memory. The second buffers a file's rows until its last one.
    """
    uri_hashes = array("q")
    with tempfile.TemporaryFile() as buffer_file:
        for path, columns in entries:
            if columns is None:
                yield _encode_entry(path, columns)
            else:
                buffer_file.write(_encode_entry(path, columns))
                uri_hashes.append(hash(resolve_list_entry(path, list_uri)))
        unique_hashes, row_counts = np.unique(np.asarray(uri_hashes), return_counts=True)
        is_repeated = row_counts > 1
        group_sizes = dict(zip(unique_hashes[is_repeated].tolist(), row_counts[is_repeated], strict=True))
        pending_groups: dict[int, list[bytes]] = defaultdict(list)
        buffer_file.seek(0)
        for uri_hash, line in zip(uri_hashes, buffer_file, strict=True):
            if uri_hash not in group_sizes:
                yield line
                continue
            pending_groups[uri_hash].append(line)
            if len(pending_groups[uri_hash]) == group_sizes[uri_hash]:
                yield from _merge_lines(pending_groups.pop(uri_hash), list_uri)


def _merge_lines(lines: list[bytes], list_uri: str) -> Iterator[bytes]:
    """Yield one spool line for each file in `lines`. There are several files only after a hash collision."""
    paths: dict[str, str] = {}
    column_texts: dict[str, list[str]] = defaultdict(list)
    for path, columns in map(json.loads, lines):
        uri = resolve_list_entry(path, list_uri)
        paths.setdefault(uri, path)
        column_texts[uri].append(columns)
    for uri, path in paths.items():
        distinct_texts = list(dict.fromkeys(column_texts[uri]))
        if len(distinct_texts) == 1:
            yield _encode_entry(path, distinct_texts[0])
        else:
            rows = [metadata.parse_metadata(text) for text in distinct_texts]
            yield _encode_entry(path, metadata.serialize_metadata(metadata.merge_list_rows(rows)))


def _encode_entry(path: str, columns: str | None) -> bytes:
    return json.dumps([path, columns]).encode() + b"\n"


def _read_entries(file: BinaryIO, source: Input) -> Iterator[_Entry]:
    name = "standard input" if source.is_stdin else source.name
    head = file.read(_SAMPLE_BYTES)
    file.seek(0)
    first_lines = _parse_first_lines(head)
    if corpus_layouts.has_scp_name(source.name) and not _TABLE_SUFFIX.search(source.name):
        return _read_wav_scp(file, name, source.root)
    if first_lines is None:
        return _read_table(file, name, source.root)
    if source.is_stdin and corpus_layouts.has_scp_lines(first_lines):
        return _read_wav_scp(file, name, source.root)
    if _is_plain_list(first_lines):
        return ((path, None) for line in file for path in parse_list_lines(line, name))
    return _read_table(file, name, source.root)


def _read_wav_scp(file: BinaryIO, name: str, list_uri: str) -> Iterator[_Entry]:
    lines = ((number, text) for number, line in enumerate(file, 1) for text in parse_list_lines(line, name))
    recordings = corpus_layouts.parse_wav_scp(lines, name)
    first_recordings = list(islice(recordings, _SAMPLE_ROWS))
    prefix = corpus_layouts.find_scp_prefix((path for _, path in first_recordings), list_uri)
    for recording_id, path in chain(first_recordings, recordings):
        full_path = prefix + path if corpus_layouts.is_relative_path(path) else path
        yield full_path, metadata.serialize_metadata({"recording_id": recording_id})


def _read_table(file: BinaryIO, name: str, list_uri: str) -> Iterator[_Entry]:
    table = tables.open_table(file, name, lambda header: any(column in header for column in _PATH_COLUMNS))
    tables.validate_header(table.header, [], name)
    rows = (row for _, row in table.rows)
    first_rows = list(islice(rows, _SAMPLE_ROWS))
    path_column = _select_path_column(table.header, first_rows, name)
    first_paths = (_get_path(row.get(path_column)) for row in first_rows)
    prefix = corpus_layouts.find_clips_prefix(table.header, first_paths, list_uri)
    for row in chain(first_rows, rows):
        path = _get_path(row.pop(path_column, None))
        if path:
            other_values = {column: cell for column, cell in row.items() if cell not in ("", None)}
            yield (
                corpus_layouts.add_clips_prefix(path, prefix),
                metadata.serialize_metadata(other_values) or "",
            )


def _parse_first_lines(head: bytes) -> list[str] | None:
    """Return the first non-empty lines of `head`, or None if it cannot be the start of a plain list."""
    if head.startswith(tables.PARQUET_MAGIC) or tables.is_json(head):
        return None
    try:
        return list(islice(parse_list_lines(head, ""), tables.MAX_HEADER_LINE))
    except UsageError:
        return None


def _is_plain_list(lines: list[str]) -> bool:
    """Return whether each of `lines` is one path or URL, rather than a table row."""
    if not lines:
        return True
    cells = {cell.strip("\"' #").lower() for line in lines for cell in _SEPARATOR.split(line)}
    if not cells.isdisjoint(_PATH_COLUMNS):
        return False
    return _is_url_or_audio_name(lines[0]) or not _SEPARATOR.search(lines[0])


def _get_path(cell: Any) -> str:
    if isinstance(cell, dict):  # the Audio feature of Hugging Face datasets
        cell = cell.get("path")
    return cell.strip() if isinstance(cell, str) else ""


def _is_audio_name(text: str) -> bool:
    return is_audio_candidate(b"", text)


def _is_url_or_audio_name(text: str) -> bool:
    return bool(get_scheme(text)) or _is_audio_name(text)


def _select_path_column(header: list[str], rows: list[dict[str, Any]], name: str) -> str:
    """Return the column that holds the recordings, chosen by its cells and then by its name."""
    ranks = {
        column: _rank_column(column, rows)
        for column in header
        if column and not _is_url_or_audio_name(column)
    }
    best_rank = max(ranks.values(), default=(0, 0))
    if best_rank == (0, 0):
        raise UsageError(
            f"{name} has no column of URLs or paths, such as 'url'; "
            f"its columns are {tables.format_columns(header)}"
        )
    best_columns = [column for column, rank in ranks.items() if rank == best_rank]
    if len(best_columns) > 1:
        raise UsageError(
            f"{name}: both {best_columns[0]!r} and {best_columns[1]!r} may hold the recordings; "
            "rename one of them to 'url'"
        )
    return best_columns[0]


def _rank_column(column: str, rows: list[dict[str, Any]]) -> tuple[int, int]:
    """Return a rank that is higher the more likely `column` holds the recordings, and (0, 0) if it cannot."""
    paths = [path for path in (_get_path(row.get(column)) for row in rows) if path]
    has_audio_names = sum(map(_is_audio_name, paths)) > len(paths) / 2
    has_urls = sum(bool(get_scheme(path)) for path in paths) > len(paths) / 2
    name_rank = 0
    if column.lower() in _PATH_COLUMNS and (paths or not rows):
        name_rank = len(_PATH_COLUMNS) - _PATH_COLUMNS.index(column.lower())
    # In increasing strength. URLs outrank file names, which in a table with both name the downloaded copies.
    evidence = [has_urls, name_rank, has_audio_names, has_urls and name_rank, has_urls and has_audio_names]
    content_rank = max((strength for strength, is_met in enumerate(evidence, 1) if is_met), default=0)
    return content_rank, name_rank
