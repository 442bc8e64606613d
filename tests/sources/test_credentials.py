"""Credentials are removed from metadata of any origin, and all other values are preserved."""

import json
import shutil

import pyarrow as pa
import pytest

import earsift
from earsift.sources import metadata
from tests.sources.archive_builders import build_parquet

SECRET = "Zq7Hw3Kx9Lm2"
STREAM_URL = "https://media.example.org/api/itag/140"
FORMAT = {
    "url": f"{STREAM_URL}?lsig={SECRET}",
    "manifest_url": f"{STREAM_URL}/sig/{SECRET}/index.m3u8",
    "fragments": [{"path": f"1.m4s?token={SECRET}", "duration": 5.0}],
    "cookies": f"SID={SECRET}; Domain=.example.org",
    "http_headers": {"User-Agent": "Mozilla/5.0", "Authorization": SECRET, "Client-Proof": SECRET},
    "hls_aes": {"key": SECRET},
    "extra_param_to_segment_url": f"t={SECRET}",
}
SAFE_FORMAT = {
    "url": STREAM_URL,
    "manifest_url": f"{STREAM_URL}/index.m3u8",
    "fragments": [{"path": "1.m4s", "duration": 5.0}],
    "http_headers": {"User-Agent": "Mozilla/5.0"},
}
HARMLESS_VALUES = {
    "title": "Basic Training2",
    "description": "Cookie: a history. Write to https://example.com或info@example.org",
    "text": "Authorization: Bearer of bad news",
    "author": "Ann",
    "client_id": "9f86d081884c7d659a2feaa0c55ad015",
    "session_id": "9f86d081-884c-7d65",
    "extractor_key": "Youtube",
    "key": "F minor",
    "signature": "4/4",
    "credentials": "PhD",
    "has_password": False,
    "word_counts": {"cookie": 2, "secret": 1},
    "words": [{"token": "password"}, ["secret", "NOUN"]],
    "tags": ["cookies", "baking"],
    "notes": '{"take":  "1.10"}',
}


@pytest.mark.parametrize(
    "values",
    [
        {"entries": [{"requested_formats": [FORMAT]}]},
        {"http_headers.Cookie": SECRET},
        {"Set-Cookie": [SECRET]},
        {"request": {"accessToken": SECRET, "X-Api-Key": SECRET}},
        {"headers": [("cookie", SECRET)]},
        {"headers": [{"name": "Authorization", "value": SECRET}]},
        {"cipher": {"key": SECRET, "iv": "0"}},
        {"token": SECRET},
        {"info": json.dumps(FORMAT)},
        {"info": repr({"http_headers": {"Cookie": SECRET}})},
        {"json": json.dumps({"cookies": SECRET})[:-2]},
        {"ffmpeg_args": ["-headers", f"Accept: */*\r\nCookie: SID={SECRET}\r\n"]},
        {"comment": f"Bearer {SECRET}"},
        {"comment": f"{STREAM_URL}/signature/{SECRET}"},
    ],
)
def test_credentials_removed_from_new_and_stored_metadata(values):
    assert SECRET not in metadata.serialize_metadata(values)
    stored_table = pa.table({"metadata": [json.dumps(values)]})
    assert SECRET not in metadata.redact_metadata_column(stored_table)["metadata"][0].as_py()


def test_harmless_values_unchanged():
    assert json.loads(metadata.serialize_metadata(HARMLESS_VALUES)) == HARMLESS_VALUES


def test_redact_metadata_column_changes_only_affected_rows():
    clean_texts = [None, json.dumps(HARMLESS_VALUES), json.dumps(SAFE_FORMAT)]
    table = pa.table({"metadata": pa.chunked_array([clean_texts, [json.dumps(FORMAT)]])})
    redacted_table = metadata.redact_metadata_column(table)
    *unchanged_texts, changed_text = redacted_table["metadata"].to_pylist()
    assert unchanged_texts == clean_texts
    assert json.loads(changed_text) == SAFE_FORMAT
    assert metadata.redact_metadata_column(redacted_table) is redacted_table


def test_credentials_removed_from_each_metadata_source(write_input, mp3, tmp_path):
    transcript = "https://example.com或者发送邮件至info@example.org"
    write_input("sidecar.mp3", mp3)
    write_input("sidecar.info.json", json.dumps({"formats": [FORMAT]}))
    write_input("sidecar.txt", transcript)
    shutil.copy(tmp_path / "sidecar.mp3", tmp_path / "column.mp3")
    write_input(
        "rows.parquet", build_parquet({"audio": [{"bytes": mp3, "path": "a.mp3"}], "cookies": [SECRET]})
    )
    table = write_input(
        "list.csv", f"path,title,Cookie\nsidecar.mp3\ncolumn.mp3,Tides,{SECRET}\nrows.parquet\n"
    )

    rows = earsift.classify(from_list=table, workers=1).rows.to_pylist()

    assert {row["uri"].rpartition("/")[2]: json.loads(row["metadata"]) for row in rows} == {
        "sidecar.mp3": {"formats": [SAFE_FORMAT], "text": transcript},
        "column.mp3": {"title": "Tides"},
        "rows.parquet": {"path": "a.mp3"},
    }
