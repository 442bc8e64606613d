"""Reading Parquet and JSON files, and streaming record batches to Parquet, CSV or JSON Lines."""

import json
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from earsift.errors import CorruptFileError, UsageError
from earsift.storage.read import read_bytes
from earsift.storage.write import open_writer

Batches = Iterable[pa.RecordBatch]
FooterGetter = Callable[[], dict[bytes, str]]

_MIN_ROW_GROUP_ROWS = 65_536
_METADATA_KEY = b"earsift"
# The start of a spreadsheet formula. It includes leading apostrophes, so that a value that begins with '=
# round-trips unchanged.
_FORMULA_PREFIX = r"('*[=+\-@\t\r\n])"
_NEEDS_JSON_ESCAPE = r'["\\\p{Cc}\x{2028}\x{2029}]'


@contextmanager
def detect_corruption(url: str) -> Iterator[None]:
    """Convert errors from parsing `url`, a file that earsift wrote, to CorruptFileError."""
    try:
        yield
    except UsageError:  # a ValueError, but not a sign of corruption
        raise
    except (pa.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        # Arrow reports corruption as an OSError without an errno.
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        raise CorruptFileError(url) from None


def serialize_json(value: Any) -> bytes:
    """Serialize `value` as indented JSON. Values of unsupported types are converted with `str`."""
    return json.dumps(value, indent=1, default=str).encode() + b"\n"


def read_json(url: str) -> dict[str, Any]:
    """Return the JSON object in `url`. Any other content raises CorruptFileError."""
    with detect_corruption(url):
        return {**json.loads(read_bytes(url))}


def serialize_table(table: pa.Table, metadata: dict[str, Any] | None = None) -> bytes:
    """Serialize `table` as Parquet with page checksums, storing `metadata` as JSON in its schema."""
    sink = pa.BufferOutputStream()
    table = table.replace_schema_metadata({_METADATA_KEY: json.dumps(metadata)} if metadata else None)
    pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
    return sink.getvalue().to_pybytes()


def read_table(url: str, columns: Sequence[str] | None = None) -> pa.Table:
    """Read `columns` of the Parquet file `url`, verifying page checksums."""
    with detect_corruption(url):
        file = pq.ParquetFile(pa.BufferReader(read_bytes(url)), page_checksum_verification=True)
        return file.read(columns, use_threads=False)


def get_table_metadata(table: pa.Table) -> dict[str, Any]:
    """Return the `metadata` that `serialize_table` stored with `table`."""
    return json.loads((table.schema.metadata or {}).get(_METADATA_KEY, "{}"))


def write_parquet(
    batches: Batches, schema: pa.Schema, file: BinaryIO, get_footer: FooterGetter | None = None
) -> None:
    """Write `batches` as Parquet. `get_footer` is called after the last one for key-value metadata."""
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for row_group in _group_batches(batches):
            writer.write_table(pa.Table.from_batches(row_group, schema))
        if get_footer:
            writer.add_key_value_metadata(get_footer())


def _group_batches(batches: Batches) -> Iterator[list[pa.RecordBatch]]:
    """Combine `batches` into row groups, because one small row group per batch would be slow to read."""
    row_group = []
    row_count = 0
    for batch in batches:
        row_group.append(batch)
        row_count += len(batch)
        if row_count >= _MIN_ROW_GROUP_ROWS:
            yield row_group
            row_group = []
            row_count = 0
    if row_count:
        yield row_group


def write_csv(batches: Batches, schema: pa.Schema, file: BinaryIO) -> None:
    """Write `batches` as CSV, escaping strings that a spreadsheet would evaluate as formulas."""
    with pyarrow.csv.CSVWriter(file, schema) as writer:
        for batch in batches:
            columns = [
                escape_formulas(column) if column.type == pa.string() else column for column in batch.columns
            ]
            writer.write_batch(pa.record_batch(columns, schema=schema))


def write_jsonl(batches: Batches, schema: pa.Schema, file: BinaryIO) -> None:
    """Write `batches` as JSON Lines.

    Arrow has no JSON writer, and joining columns is much faster than calling `json.dumps` for each row.
    """
    key_prefixes = [f"{',' if index else '{'}{json.dumps(name)}:" for index, name in enumerate(schema.names)]
    for batch in filter(len, batches):
        fragments = []
        for key_prefix, column in zip(key_prefixes, batch.columns, strict=True):
            fragments += [key_prefix, _format_json_values(column)]
        lines = pc.binary_join_element_wise(
            *fragments, "}\n", "", null_handling="replace", null_replacement="null"
        )
        file.write("".join(lines.to_pylist()).encode())


def _format_json_values(column: pa.Array) -> pa.Array:
    """Return the JSON text of each value in `column`. NaN and infinity become null."""
    if pa.types.is_floating(column.type):
        return pc.if_else(pc.is_finite(column), column, None).cast(pa.string())
    if column.type != pa.string():
        return column.cast(pa.string())
    if pc.any(pc.match_substring_regex(column, _NEEDS_JSON_ESCAPE)).as_py():
        return pa.array(map(json.dumps, column.to_pylist()), pa.string())
    return pc.binary_join_element_wise('"', column, '"', "")


WRITERS: dict[str, Callable[[Batches, pa.Schema, BinaryIO], None]] = {
    "parquet": write_parquet,
    "csv": write_csv,
    "jsonl": write_jsonl,
}


def get_suffix(url: str) -> str:
    """Return the extension of `url` in lowercase, without the dot."""
    return posixpath.splitext(str(url))[1][1:].lower()


def check_suffix(url: str) -> None:
    """Raise UsageError unless `write_rows` supports the extension of `url`."""
    if get_suffix(url) not in WRITERS:
        raise UsageError(f"{url}: expected a table name that ends in .parquet, .csv or .jsonl")


def write_rows(batches: Batches, schema: pa.Schema, url: str, get_footer: FooterGetter | None = None) -> None:
    """Write `batches` in the format that the suffix of `url` names. Only Parquet uses `get_footer`."""
    check_suffix(url)
    with open_writer(url) as file:
        if get_suffix(url) == "parquet":
            write_parquet(batches, schema, file, get_footer)
        else:
            WRITERS[get_suffix(url)](batches, schema, file)


def escape_formulas(cells: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each of `cells` that a spreadsheet would evaluate as a formula."""
    if not pc.any(pc.match_substring_regex(cells, f"^{_FORMULA_PREFIX}")).as_py():
        return cells
    return pc.replace_substring_regex(cells, f"^{_FORMULA_PREFIX}", r"'\1")


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that `escape_formulas` added to `cell`, if any."""
    return cell[1:] if cell.startswith("'") and re.match(_FORMULA_PREFIX, cell[1:]) else cell
