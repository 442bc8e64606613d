"""Streaming record batches to Parquet, CSV and JSON Lines."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earsift.errors import UsageError
from earsift.storage.tables import write_jsonl, write_rows

SCHEMA = pa.schema({'na"me': pa.string(), "score": pa.float64(), "count": pa.int64()})
ROW_STRATEGY = st.fixed_dictionaries(
    {
        'na"me': st.none() | st.text('a"\\\n\0\x1b\x85\u2028é😀,'),
        "score": st.none() | st.floats(allow_nan=False, allow_infinity=False),
        "count": st.none() | st.integers(-(2**63), 2**63 - 1),
    }
)


def make_batch(*rows):
    return pa.RecordBatch.from_pylist(list(rows), SCHEMA)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(ROW_STRATEGY, max_size=4))
def test_jsonl_round_trip(rows):
    file = io.BytesIO()
    write_jsonl([make_batch(*rows)], SCHEMA, file)
    assert [json.loads(line) for line in file.getvalue().decode().splitlines()] == rows


def test_jsonl_writes_nan_as_null(tmp_path):
    write_rows([make_batch({"score": float("nan")})], SCHEMA, str(tmp_path / "rows.jsonl"))
    assert (tmp_path / "rows.jsonl").read_text() == '{"na\\"me":null,"score":null,"count":null}\n'


@pytest.mark.parametrize("name", ["=1+1.mp3", "+1.mp3", "-1.mp3", "@SUM(A1).mp3", "\t=1.mp3"])
def test_csv_escapes_formulas_but_not_negative_numbers(tmp_path, name):
    write_rows([make_batch({'na"me': name, "score": -1.5})], SCHEMA, str(tmp_path / "rows.csv"))
    with open(tmp_path / "rows.csv", newline="") as file:
        assert list(csv.reader(file))[1] == [f"'{name}", "-1.5", ""]


def test_small_batches_share_row_group(tmp_path):
    write_rows((make_batch({"count": index}) for index in range(50)), SCHEMA, str(tmp_path / "rows.parquet"))
    assert pq.ParquetFile(tmp_path / "rows.parquet").num_row_groups == 1
    assert pq.read_table(tmp_path / "rows.parquet")["count"].to_pylist() == list(range(50))


@pytest.mark.parametrize("extension", ["parquet", "csv", "jsonl"])
def test_failed_write_keeps_original_file(tmp_path, extension):
    def generate_batches():
        yield make_batch({"count": 1})
        raise OSError("disk failure")

    output_path = tmp_path / f"rows.{extension}"
    output_path.write_text("old")
    with pytest.raises(OSError, match="disk failure"):
        write_rows(generate_batches(), SCHEMA, str(output_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"rows\.xlsx.*\.parquet"):
        write_rows([], SCHEMA, str(tmp_path / "rows.xlsx"))
