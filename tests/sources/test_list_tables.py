"""Tables, manifests and Kaldi script files as the argument of `--from-list`."""

import csv
import io
import json

import pytest

import earsift
from earsift.errors import UsageError
from earsift.sources import metadata
from earsift.sources.labels import read_labels
from earsift.sources.listing.inputs import resolve_inputs
from earsift.sources.listing.spool import spool_lists
from tests.audio.synthetic import encode_wav, make_noise
from tests.sources.archive_builders import build_parquet, build_tar
from tests.support import read_rows_by_name

WAV_BYTES = encode_wav(make_noise(0.1))
EXPECTED_ENTRIES = [["a.wav", {"title": "é, one"}], ["b.wav", {"title": "two"}]]


def read_spooled_entries(path, tmp_path):
    with spool_lists(resolve_inputs([], [path]), str(tmp_path)) as [source], open(source.spool_url) as file:
        return [
            [entry_path, columns and json.loads(columns)] for entry_path, columns in map(json.loads, file)
        ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'path,title\na.wav,"é, one"\nb.wav,two\n'),
        ("a.csv", "\ufeffMy list\r\n\r\ntitle;PATH\r\né, one; a.wav\r\n;\r\ntwo;b.wav\r\n"),
        ("a.tsv", "title\tclip\né, one\ta.wav\ntwo\tb.wav\n"),
        (
            "a.jsonl",
            '{"audio_filepath": "a.wav", "title": "é, one"}\n\n{"audio_filepath": "b.wav", "title": "two"}',
        ),
        (
            "a.parquet",
            build_parquet({"title": ["é, one", "two"], "audio": [{"path": "a.wav"}, {"path": "b.wav"}]}),
        ),
        ("a.csv", '```csv\npath,title\na.wav,"é, one"\nb.wav,two\n```\n'),
        ("a.jsonl", '// June\n{"path": "a.wav", "title": "é, one"}\n{"path": "b.wav", "title": "two"}'),
        ("a.json", '[\n{"path": "a.wav", "title": "é, one"},\n{"path": "b.wav", "title": "two"}\n]'),
    ],
    ids=["plain", "spreadsheet", "unknown header", "JSON Lines", "Parquet", "Markdown", "comment", "array"],
)
def test_table_formats(name, content, write_input, tmp_path):
    assert read_spooled_entries(write_input(name, content), tmp_path) == EXPECTED_ENTRIES


@pytest.mark.parametrize(
    ("content", "expected_path"),
    [
        ("url,media\nhttp://h/page,http://h/a.mp3", "http://h/a.mp3"),
        ("file_name,url\na.mp3,http://h/get?id=1", "http://h/get?id=1"),
        ("licence,clip\nhttp://h/by-4.0,a.mp3", "a.mp3"),
        ("id,source\n1,http://h/get?id=1", "http://h/get?id=1"),
        ("http://h/a,b.mp3\n", "http://h/a,b.mp3"),
    ],
)
def test_path_column_selection(content, expected_path, write_input, tmp_path):
    assert [
        entry_path for entry_path, _ in read_spooled_entries(write_input("a.csv", content), tmp_path)
    ] == [expected_path]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,title\n1,one", "'url'"),
        ("a.wav,one\nb.wav,two", "'url'"),
        ("clean,noisy\na.wav,b.wav", "'clean'.*'noisy'"),
        ("path,title\na.wav,one,two", "line 2"),
        ("path\na.wav".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_table_rejected(content, cause, write_input, tmp_path):
    with pytest.raises(UsageError, match=cause):
        read_spooled_entries(write_input("a.csv", content), tmp_path)


def test_column_updates_need_no_decoding(write_input, tmp_path):
    write_input("a.wav", WAV_BYTES)
    write_input("b.tar", build_tar([("b.wav", WAV_BYTES)]))
    for decoded_count, column in [(2, "old"), (0, "new")]:
        table = write_input("list.csv", f"path,{column}\na.wav,1\nb.tar,2")
        summary = earsift.classify(from_list=table, store=tmp_path / "store", workers=1).summary
        actual_metadata = {
            name: json.loads(row["metadata"]) for name, row in read_rows_by_name(tmp_path / "store").items()
        }
        assert (summary["decoded"], actual_metadata) == (
            decoded_count,
            {"a.wav": {column: "1"}, "b.wav": {column: "2"}},
        )


def test_stdin_lists_accumulate(write_input, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"a.wav": b"a.wav\n", "b.wav": b"path,title\nb.wav,two\n"}.items():
        write_input(name, WAV_BYTES)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text)))
        earsift.classify(from_list="-", store="store", workers=1)
    actual_metadata = {name: row["metadata"] for name, row in read_rows_by_name("store").items()}
    assert actual_metadata == {"a.wav": None, "b.wav": '{"title":"two"}'}


def test_inputs_without_recordings_logged(write_input, caplog):
    causes = {
        write_input("feed.xml", '<?xml version="1.0"?><rss version="2.0"></rss>'): "RSS",
        write_input("page.html", "<!DOCTYPE html>"): "web page",
        write_input("urls.txt", "http://h/a.mp3"): "--from-list",
        write_input("texts.tar", build_tar([("a.txt", b"x")])): "no audio",
    }
    audio_path = write_input("a.wav", WAV_BYTES)
    earsift.classify([*causes, audio_path], workers=1)
    for path, cause in causes.items():
        assert any(message.startswith(path) and cause in message for message in caplog.messages)
    assert audio_path not in caplog.text


@pytest.mark.parametrize("header", ["client_id\tpath\tsentence", "speaker\tpath\tsentence"])
@pytest.mark.parametrize(
    "sentences",
    [
        ['"We should go', "Nobody moved.", 'before dark."'],
        ['"Go back," she said.', '"Why?"'],
        ['"Yes."', "007", "1.10", "'-ish"],
    ],
)
def test_tsv_text_is_verbatim(header, sentences, write_input, tmp_path):
    lines = [f"ann\t{index}.wav\t{sentence}" for index, sentence in enumerate(sentences)]
    entries = read_spooled_entries(write_input("a.tsv", "\n".join([header, *lines])), tmp_path)
    assert [columns["sentence"] for _, columns in entries] == sentences


@pytest.mark.parametrize("text", ['She said "go".', "two\nlines", "a\ttab", 'a "b"\n\nc'])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_tsv_from_csv_writer_round_trip(text, quoting, write_input, tmp_path):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter="\t", quoting=quoting).writerows([["path", "text"], ["a.wav", text]])
    assert read_spooled_entries(write_input("a.tsv", buffer.getvalue()), tmp_path) == [
        ["a.wav", {"text": text}]
    ]


@pytest.mark.parametrize("header", ["client_id\tpath\tsentence", "speaker\tpath\ttext"])
@pytest.mark.parametrize("audio_path", ["clips/a.wav", "a.wav"])
def test_common_voice_clips_directory(header, audio_path, write_input, tmp_path):
    write_input(f"en/{audio_path}", WAV_BYTES)
    table = write_input("en/validated.tsv", f"{header}\tlabel\nann\ta.wav\tHello.\tfemale\n")
    assert [path for path, _ in read_spooled_entries(table, tmp_path)] == [audio_path]
    assert read_labels(table).rows["uri"].to_pylist() == [f"{tmp_path}/en/{audio_path}"]


@pytest.mark.parametrize("audio_directory", ["work", "recipe", "recipe/data/train"])
def test_wav_scp_paths(audio_directory, write_input, tmp_path, monkeypatch):
    expected = {
        write_input("a b.wav", WAV_BYTES): "first",
        write_input(f"{audio_directory}/wav/c.wav", WAV_BYTES): "second",
    }
    (tmp_path / "work").mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / "work")
    scp = write_input("recipe/data/train/wav.scp", f"first {tmp_path}/a b.wav\r\n\nsecond\twav/c.wav\n")
    rows = earsift.classify(from_list=scp, workers=1).rows.to_pylist()
    assert {row["uri"]: json.loads(row["metadata"])["recording_id"] for row in rows} == expected


@pytest.mark.parametrize("from_stdin", [False, True])
@pytest.mark.parametrize(("entry", "cause"), [("touch marker |", "touch"), ("/data/wav.ark:12", "wav.ark")])
def test_wav_scp_command_or_offset_rejected(entry, cause, from_stdin, write_input, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = f"first /a.wav\nsecond {entry}\n"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    with pytest.raises(UsageError, match=f"line 2.*Kaldi.*{cause}"):
        read_spooled_entries("-" if from_stdin else write_input("wav.scp", content), tmp_path)
    assert not (tmp_path / "marker").exists()


def test_manifest_text_applies_only_to_whole_recordings(write_input, tmp_path):
    for name in ("several", "partial", "whole", "repeated"):
        write_input(f"{name}.wav", encode_wav(make_noise(3)))
    lines = [
        {"audio_filepath": "several.wav", "text": "one", "lang": "en"},
        {"audio_filepath": "partial.wav", "offset": 0, "duration": 1, "text": "two"},
        {"audio_filepath": "whole.wav", "offset": 0, "duration": 2.99, "text": "three"},
        {"audio_filepath": "repeated.wav", "text": "four"},
        {"audio_filepath": "repeated.wav", "text": "four"},
        {"audio_filepath": "./several.wav", "text": "five", "lang": "en"},
    ]
    manifest = write_input("manifest.jsonl", "\n".join(map(json.dumps, lines)))
    earsift.classify(from_list=manifest, store=tmp_path / "store", workers=1)
    texts = {name: row["metadata"] for name, row in read_rows_by_name(tmp_path / "store").items()}
    assert {name: metadata.get_transcript(text) for name, text in texts.items()} == {
        "several.wav": None,
        "partial.wav": None,
        "whole.wav": "three",
        "repeated.wav": "four",
    }
    assert json.loads(texts["several.wav"]) == {
        "lang": "en",
        "list_rows": [{"text": "one", "lang": "en"}, {"text": "five", "lang": "en"}],
    }


def test_common_voice_table_with_quoted_header(write_input, tmp_path):
    table = write_input("a.tsv", '"client_id"\t"path"\t"sentence"\n"ann"\t"a.wav"\t"Hello."\n')
    assert read_spooled_entries(table, tmp_path) == [
        ["clips/a.wav", {"client_id": "ann", "sentence": "Hello."}]
    ]
