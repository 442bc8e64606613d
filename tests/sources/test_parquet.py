"""Audio embedded in Parquet and Arrow tables."""

import io
import json
import random
import tracemalloc
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from earsift.sources.archives import parquet
from earsift.sources.archives.parquet_pages.snappy import decompress_snappy
from earsift.sources.archives.splits import WHOLE_ARCHIVE, plan_splits, read_split
from earsift.sources.archives.table_schema import NO_AUDIO_ERROR
from tests.sources.archive_builders import build_arrow, build_parquet, read_archive

TABLE_BUILDERS = {
    "a.parquet": build_parquet,
    "a.arrow": build_arrow,
    "a.feather": partial(build_arrow, open_writer=pa.ipc.new_file),
}


def make_file_cells(contents):
    """Return `contents` as values of Hugging Face's Audio feature."""
    return [{"bytes": content, "path": None} for content in contents]


@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_member_names_are_table_row_indices(row_group_size, write_input):
    contents = [random.Random(index).randbytes(500) for index in range(100)]
    uri = write_input(
        "a.parquet", build_parquet({"audio": make_file_cells(contents)}, row_group_size=row_group_size)
    )
    archive_splits = plan_splits(uri, None, 10_000)
    assert len(archive_splits) >= 4
    actual = [(member.member, data) for member, data in read_archive(uri, archive_splits)[0]]
    assert actual == [(str(index), content) for index, content in enumerate(contents)]


def test_missing_audio_is_reported_except_for_result_tables(write_input):
    assert read_archive(write_input("a.parquet", build_parquet({"uri": ["a.mp3"], "bytes": [7]}))) == (
        [],
        [NO_AUDIO_ERROR],
    )
    assert read_archive(
        write_input("b.parquet", build_parquet({"id": ["1"], "uri": ["a.mp3"], "member": [""]}))
    ) == ([], [])


def test_declared_features_select_audio_columns(write_input):
    features = {"ask": {"_type": "Audio"}, "photo": {"_type": "Image"}, "reply": {"_type": "Audio"}}
    table = pa.table({name: make_file_cells([name.encode()]) for name in features})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    members, _ = read_archive(write_input("a.parquet", build_parquet(table)))
    actual = [(member.member, member.occurrence, data) for member, data in members]
    assert actual == [("0", 0, b"ask"), ("0", 1, b"reply")]


def test_undeclared_column_is_detected_by_content(write_input, mp3):
    members, _ = read_archive(write_input("a.parquet", build_parquet({"blob": [mp3, b"<html>", None]})))
    actual = [(member.status, data) for member, data in members]
    assert actual == [(None, mp3), ("skipped", None), ("skipped", None)]


def test_path_without_bytes_is_not_opened(write_input, mp3):
    cell_type = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    column = pa.array([{"path": write_input("real.mp3", mp3)}], cell_type)
    [(member, data)], _ = read_archive(write_input("a.parquet", build_parquet({"audio": column})))
    assert (member.status, data) == ("undecodable", None)


def test_waveform_is_encoded_as_wav(write_input):
    tone = np.sin(np.arange(800) / 5) / 2
    [(_, data)], _ = read_archive(
        write_input("a.parquet", build_parquet({"audio": [{"array": tone, "sampling_rate": 8000}]}))
    )
    samples, sample_rate = soundfile.read(io.BytesIO(data))
    assert sample_rate == 8000
    np.testing.assert_allclose(samples, tone, atol=1e-7)
    # Any chunk beyond the canonical 44-byte header would change the stored digest.
    assert data[44:] == tone.astype("<f4").tobytes()


def test_corrupt_row_group_loses_only_its_rows(write_input):
    table = build_parquet({"audio": make_file_cells([b"a", b"b", b"c", b"d"])}, row_group_size=2)
    members, _ = read_archive(write_input("a.parquet", table[:4] + b"\xff" * 12 + table[16:]))
    assert [member.status or data for member, data in members] == ["undecodable", "undecodable", b"c", b"d"]


def test_truncated_file_is_reported(write_input, mp3):
    members, [error] = read_archive(
        write_input("a.parquet", build_parquet({"audio": make_file_cells([mp3])})[:-100])
    )
    assert not members
    assert "truncated" in error


@pytest.mark.parametrize("name", TABLE_BUILDERS)
def test_nested_audio_fields_inherit_metadata(name, write_input):
    turns = [
        [{"text": text, "audio": {"bytes": text.encode(), "path": None}} for text in row]
        for row in ("ab", "", "c")
    ]
    uri = write_input(name, TABLE_BUILDERS[name]({"id": [7, 8, 9], "turns": turns}))
    members, errors = read_archive(uri, plan_splits(uri, None, 1))
    assert [(member.member, member.occurrence, member.metadata, data) for member, data in members] == [
        ("0", 0, {"id": 7, "text": "a"}, b"a"),
        ("0", 1, {"id": 7, "text": "b"}, b"b"),
        ("2", 0, {"id": 9, "text": "c"}, b"c"),
    ]
    assert not errors


def test_int8_list_is_read_as_bytes(write_input, mp3):
    [(_, data)], _ = read_archive(
        write_input("a.parquet", build_parquet({"file": [np.frombuffer(mp3, np.int8)]}))
    )
    assert data == mp3


@pytest.mark.parametrize("is_channels_first", [True, False])
def test_stereo_waveform_with_sample_rate_column(is_channels_first, write_input):
    stereo = np.random.default_rng(0).uniform(-1, 1, (100, 2))
    waveform = (stereo.T if is_channels_first else stereo).tolist()
    [(_, data)], _ = read_archive(
        write_input("a.parquet", build_parquet({"waveform": [waveform], "sr": [22_050]}))
    )
    samples, sample_rate = soundfile.read(io.BytesIO(data))
    assert sample_rate == 22_050
    np.testing.assert_allclose(samples, stereo, atol=1e-7)


@pytest.mark.parametrize("codec", ["snappy", "zstd", "gzip", "brotli", "lz4", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "write_page_checksum": True},
        {"data_page_version": "2.0", "write_batch_size": 3, "dictionary_pagesize_limit": 1000},
        {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
    ],
    ids=["dictionary", "plain", "mixed", "delta"],
)
def test_large_pages_round_trip(codec, options, write_input, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_PAGE_BYTES", 0)
    rng = random.Random(0)
    contents = [rng.randbytes(size) + bytes(size) for size in (1, 200, 70_000, 300_000, 900, 300_000, 5)]
    if "column_encoding" in options:
        rows = [[content] for content in contents]
        audio_column = contents
    else:
        rows = [contents[:3], [], None, [*contents[3:], contents[2]], [None]] * 2
        audio_column = [None if row is None else make_file_cells(row) for row in rows]
    columns = {"audio": audio_column, "text": [str(index) for index in range(len(rows))]}
    uri = write_input("a.parquet", build_parquet(columns, compression=codec, row_group_size=6, **options))

    members, errors = read_archive(uri)

    expected = [(str(index), content) for index, row in enumerate(rows) for content in row or ()]
    assert [(member.metadata["text"], data) for member, data in members] == expected
    assert not errors


@pytest.mark.parametrize("options", [{}, {"compression": "zstd", "data_page_version": "2.0"}])
def test_large_page_memory(options, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_IN_MEMORY_PAGE_BYTES", 1 << 20)
    contents = [b"fLaC" + random.Random(index).randbytes(1 << 20) for index in range(40)]
    path = str(tmp_path / "a.parquet")
    pq.write_table(pa.table({"audio": contents}), path, **options)
    assert plan_splits(path, None, 1) == [WHOLE_ARCHIVE]

    initial_arrow_bytes = pa.total_allocated_bytes()
    tracemalloc.start()
    for member, content in zip(read_split(path, WHOLE_ARCHIVE, ""), contents, strict=True):
        assert member.data == content
        assert pa.total_allocated_bytes() - initial_arrow_bytes < 10 << 20
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak_bytes < 15 << 20


@pytest.mark.parametrize("alphabet_size", [1, 2, 16, 256])
def test_incremental_snappy_round_trip(alphabet_size):
    data = np.random.default_rng(0).integers(0, alphabet_size, 1_100_000, np.uint8).tobytes()
    blocks = list(decompress_snappy(io.BytesIO(pa.compress(data, "snappy", asbytes=True))))
    assert len(blocks) == 2
    assert b"".join(blocks) == data
