"""Validation, filtering and normalization of label tables, which assign a label to each recording.

The optional `group` column names recordings that are not independent, such as those of one speaker.
"""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import pyarrow as pa

from earsift.errors import UsageError, describe_error
from earsift.redaction import redact, strip_login
from earsift.sources.label_tables import (
    RawLabelTable,
    find_task_columns,
    read_label_directory,
    read_label_file,
)
from earsift.sources.listing.inputs import parse_user_uri
from earsift.storage.read import is_directory
from earsift.storage.uris import get_file_name, get_identity_uri, get_scheme, to_absolute_uri, to_system_path

Row = dict[str, Any]

_INTEGER_COLUMNS = ("occurrence", "line")
_HASHED_COLUMNS = ("uri", "member", "occurrence", "label", "group")
# ANSI color codes, control characters, soft hyphens, zero-width spaces and byte order marks.
_INVISIBLE_CHARACTERS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\ufeff]")
_MISSING_VALUES = ("", "#n/a", "n/a", "null", "nan")  # as written by spreadsheets, databases and pandas
_OCCURRENCE = re.compile(r"(?P<integer>\d{1,9})(\.0*)?")
_CONDITION = re.compile(r"(?P<column>.+?)(?P<operator>!=|==?)(?P<value>.*)")
_WINDOWS_SEPARATOR = re.compile(r"\\(?!x[0-9a-f]{2})")  # \xNN is the escape for a byte that is not UTF-8
_MAX_LISTED_VALUES = 10


@dataclass(frozen=True)
class LabelTable:
    """A validated label table with one row for each recording."""

    name: str  # the default name of the classification task that is trained on this table
    rows: pa.Table  # uri, member, label, group and other columns as strings; occurrence and line as integers
    notes: list[str]  # messages about the rows that were changed or skipped
    signed_urls: dict[str, str] = field(default_factory=dict, repr=False)  # signed URLs by uri

    @cached_property
    def content_hash(self) -> str:
        """A hash of the recordings, labels and groups that does not depend on the row order."""
        columns = [self.rows[column].to_pylist() for column in _HASHED_COLUMNS]
        row_texts = sorted(map(repr, zip(*columns, strict=True)))
        return hashlib.sha256("\n".join(row_texts).encode()).hexdigest()


def read_labels(
    path: str | os.PathLike[str], where: Sequence[str] = (), *, task: str | None = None
) -> LabelTable:
    """Read the label table at `path`, which is a file or a directory with one subdirectory per label.

    `where` holds conditions such as "split=train" or "source!=radio". Conditions that give several values
    for one column accept, or exclude, each of those values. A result table has no `label` column, so its
    labels are the predictions in the column that `task` names, or else in its first column of predictions.
    """
    uri = parse_user_uri(os.fspath(path))
    table_name = redact(uri)
    try:
        raw_table = read_label_directory(uri) if is_directory(uri) else read_label_file(uri)
    except OSError as error:
        raise UsageError(f"cannot read {table_name}: {describe_error(error)}") from None
    notes: list[str] = []
    if "label" in raw_table.columns:
        task_name = _derive_task_name(uri)
    else:
        task_name = _select_task_column(raw_table, task, notes)
        raw_table.columns["label"] = raw_table.columns[task_name]

    rows, signed_urls = _parse_rows(raw_table, uri)
    conditions = [where] if isinstance(where, str) else where
    rows = _filter_rows(rows, conditions, table_name, notes)
    rows = _drop_incomplete_rows(rows, notes)
    _unify_spelling(rows, "label", notes)
    _unify_spelling(rows, "group", notes)
    rows = _drop_duplicate_rows(rows, notes)
    if not rows:
        first_cause = f": {notes[0]}" if notes else ""
        raise UsageError(f"{table_name} has no usable rows{first_cause}")
    for row in rows:
        if not row["group"]:  # the recording forms a group by itself
            row["group"] = f"{row['uri']}#{row['member']}" if row["member"] else row["uri"]
    columns = dict.fromkeys(["uri", "member", "label", "group", *rows[0]])
    schema = pa.schema(
        {column: pa.int64() if column in _INTEGER_COLUMNS else pa.string() for column in columns}
    )
    return LabelTable(task_name, pa.Table.from_pylist(rows, schema), notes, signed_urls)


def _derive_task_name(table_uri: str) -> str:
    stem, _ = os.path.splitext(get_file_name(table_uri))
    return re.sub(r"\W+", "_", stem).strip("_").lower() or "label"


def _select_task_column(raw_table: RawLabelTable, task: str | None, notes: list[str]) -> str:
    task_columns = find_task_columns(raw_table.columns)
    if task is not None and task in task_columns:
        return task
    if task is not None and len(task_columns) > 1:
        notes.append(f"the table has no task {task!r}, so the labels of {task_columns[0]!r} are used")
    return task_columns[0]


def _parse_rows(raw_table: RawLabelTable, table_uri: str) -> tuple[list[Row], dict[str, str]]:
    """Return the normalized rows of `raw_table`, and the signed URL of each `uri` that has one."""
    rows = []
    signed_urls = {}
    for line_number, *cells in zip(raw_table.line_numbers, *raw_table.columns.values(), strict=True):
        raw_row = dict(zip(raw_table.columns, cells, strict=True))
        row: Row = {column: cell.strip() for column, cell in raw_row.items()}
        occurrence = _OCCURRENCE.fullmatch(row.get("occurrence") or "0")
        if not occurrence:
            raise UsageError(
                f"{redact(table_uri)}, line {line_number}: "
                f"occurrence {row['occurrence']!r} is not a non-negative integer"
            )
        uri = None
        if row["path"]:
            url = _resolve_path(strip_login(raw_row["path"]), table_uri)
            uri = get_identity_uri(url)
            if url != uri:
                signed_urls[uri] = url
        row |= {
            "uri": uri,
            "member": redact(raw_row["member"]) if row.get("member") else None,
            "label": _clean_value(row["label"]),
            "group": _clean_value(row.get("group", "")),
            "occurrence": int(occurrence["integer"]),
            "line": line_number,
            "path": redact(row["path"]),
        }
        if row["member"] and row["path"].lower().endswith(".parquet"):
            # The member is a row number, and pandas writes an integer column that has nulls as floats.
            row["member"] = row["member"].strip().removesuffix(".0")
        rows.append(row)
    return rows, signed_urls


def _resolve_path(cell: str, table_uri: str) -> str:
    """Resolve `cell`, stripping spaces and converting backslashes unless a file has exactly that name."""
    normalized_uri = to_absolute_uri(_WINDOWS_SEPARATOR.sub("/", cell.strip()), base_uri=table_uri)
    if cell == cell.strip() and "\\" not in cell:
        return normalized_uri
    literal_uri = to_absolute_uri(cell, base_uri=table_uri)
    if get_scheme(cell):
        return literal_uri.strip()
    if not get_scheme(literal_uri) and os.path.lexists(to_system_path(literal_uri)):
        return literal_uri
    return normalized_uri


@lru_cache(4096)
def _clean_value(cell: str) -> str:
    """Remove invisible characters and redundant whitespace from `cell`. Return "" for a missing value."""
    visible_text = _INVISIBLE_CHARACTERS.sub("", unicodedata.normalize("NFC", cell))
    text = " ".join(visible_text.split())
    return "" if text.lower() in _MISSING_VALUES else text


def _compute_comparison_key(cell: str) -> str:
    """Return a key that ignores case, whitespace, character width and a trailing period."""
    return unicodedata.normalize("NFKC", _clean_value(cell)).casefold().removesuffix(".")


def _parse_conditions(conditions: Sequence[str]) -> dict[tuple[str, bool], set[str]]:
    """Group the values of `conditions` by column name and by whether the operator is equality."""
    values: dict[tuple[str, bool], set[str]] = defaultdict(set)
    for condition in conditions:
        match = _CONDITION.fullmatch(condition)
        if not match:
            raise UsageError(f"the condition {condition!r} is not COLUMN=VALUE or COLUMN!=VALUE")
        column = match["column"].strip().lower()
        is_equality = match["operator"] != "!="
        values[column, is_equality].add(_compute_comparison_key(match["value"]))
    return values


def _filter_rows(rows: list[Row], conditions: Sequence[str], table_name: str, notes: list[str]) -> list[Row]:
    for (column, is_equality), values in _parse_conditions(conditions).items():
        if not rows:
            break
        if column not in rows[0]:
            raise UsageError(f"{table_name} has no column {column!r}; its columns are {', '.join(rows[0])}")
        keys = ["" if row[column] is None else _compute_comparison_key(str(row[column])) for row in rows]
        for value in sorted(values.difference(keys)):
            notes.append(f"the condition on {column} matches no {value!r}")
        rows = [row for row, key in zip(rows, keys, strict=True) if (key in values) == is_equality]
        if not rows:
            actual_values = ", ".join(map(repr, sorted(set(keys))[:_MAX_LISTED_VALUES]))
            raise UsageError(
                f"no row of {table_name} has {' and '.join(conditions)}; {column} is one of {actual_values}"
            )
    return rows


def _drop_incomplete_rows(rows: list[Row], notes: list[str]) -> list[Row]:
    complete_rows = []
    for row in rows:
        if row["uri"] and row["label"]:
            complete_rows.append(row)
        else:
            empty_column = "label" if row["uri"] else "path"
            notes.append(f"line {row['line']}: skipped, because it has no {empty_column}")
    return complete_rows


def _unify_spelling(rows: list[Row], column: str, notes: list[str]) -> None:
    """Replace values of `column` that have the same comparison key with their most frequent spelling.

    Ties are resolved in favor of the shortest spelling, and then of lower case.
    """
    counts = Counter(row[column] for row in rows)
    ranked_values = sorted(counts, key=lambda value: (counts[value], -len(value.encode()), value))
    canonical_values = {_compute_comparison_key(value): value for value in ranked_values}  # the last one wins
    for row in rows:
        canonical_value = canonical_values[_compute_comparison_key(row[column])]
        if canonical_value != row[column]:
            notes.append(f"line {row['line']}: {column} {row[column]!r} is read as {canonical_value!r}")
            row[column] = canonical_value


def _drop_duplicate_rows(rows: list[Row], notes: list[str]) -> list[Row]:
    """Keep the first row of each recording, or none of its rows if their labels conflict."""
    rows_by_recording = defaultdict(list)
    for row in rows:
        rows_by_recording[row["uri"], row["member"], row["occurrence"]].append(row)
    unique_rows = []
    for recording_rows in rows_by_recording.values():
        first_row, *duplicate_rows = recording_rows
        labels = {row["label"] for row in recording_rows}
        if len(labels) > 1:
            line_numbers = ", ".join(str(row["line"]) for row in recording_rows)
            label_names = " and ".join(map(repr, sorted(labels)))
            notes.append(
                f"lines {line_numbers}: skipped, because they label {first_row['path']!r} as {label_names}"
            )
            continue
        unique_rows.append(first_row)
        for row in duplicate_rows:
            notes.append(f"line {row['line']}: skipped, because it duplicates line {first_row['line']}")
    return unique_rows
