"""Plain-text tables for standard output.

Rich's tables would add an import to every short run, and are too slow for a row per recording of a crawl.
"""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from earsift.text import escape_unprintable, format_cell

if TYPE_CHECKING:
    import pyarrow as pa

_MAX_PADDED_WIDTH = 100  # a longer cell overflows its column and is not truncated


def format_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Format `rows` as an aligned table, with numeric columns right-aligned."""
    rows = list(rows)
    text_rows = [[format_cell(value) for value in row] for row in (header, *rows)]
    column_formats = []
    for index, text_column in enumerate(zip(*text_rows, strict=True)):
        is_numeric = any(isinstance(row[index], int | float) for row in rows)
        alignment = ">" if is_numeric else "<"
        width = min(_MAX_PADDED_WIDTH, max(map(len, text_column)))
        column_formats.append(f"{{:{alignment}{width}}}")
    row_format = "  ".join(column_formats)
    return "\n".join(row_format.format(*text_row).rstrip() for text_row in text_rows)


def format_recording_table(table: "pa.Table", column_names: Sequence[str] | None = None) -> str:
    """Format the recording name and the `column_names` (by default, all) of each row of `table`."""
    if column_names is None:
        column_names = [name for name in table.column_names if name not in ("id", "uri", "member")]
    rows = ([format_recording_name(row), *map(row.get, column_names)] for row in table.to_pylist())
    return format_table(["recording", *column_names], rows)


def format_recording_name(row: dict[str, Any]) -> str:
    """Format the `uri` of `row`, relative to the working directory if inside it, and its archive `member`."""
    path = row["uri"].removeprefix(os.getcwd() + os.sep)
    if row.get("member") is None:
        return escape_unprintable(path)
    return escape_unprintable(f"{path} [{row['member']}]")
