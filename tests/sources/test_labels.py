"""Reading, validation and filtering of label tables."""

import re

import fsspec
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from earsift.errors import UsageError
from earsift.sources.labels import read_labels
from earsift.storage.tables import escape_formulas, unescape_formula
from tests.sources.archive_builders import build_parquet, build_tar

TABLE_VARIANTS = {
    "plain": "path,label,group\na b.mp3,speech,x\nsub/c.mp3,music,y\n",
    "BOM, CRLF and capitals": "\ufeffPath,LABEL,Group\r\na b.mp3,speech,x\r\nsub/c.mp3,music,y",
    "CR": "path,label,group\ra b.mp3,speech,x\rsub/c.mp3,music,y\r",
    "semicolons": "sep=;\npath;label;group;note\na b.mp3;speech;x;1,5\nsub/c.mp3;music;y;a, b, c\n",
    "tabs": "path\tlabel\tgroup\na b.mp3\tspeech\tx\nsub/c.mp3\tmusic\ty\n",
    "title rows": 'Our "labels, June,,\n\n,,\npath,label,group\na b.mp3,speech,x\n,,\n\nsub/c.mp3,music,y\n',
    "spaces": 'path , label , group\n a b.mp3 , "speech", x\nsub/c.mp3,music\xa0,y\n',
    "index column and trailing commas": ",path,label,group,,\n0,a b.mp3,speech,x,,\n1,sub/c.mp3,music,y\n",
    "concatenated files": "path,label,group\na b.mp3,speech,x\n\ufeffpath,label,group\nsub/c.mp3,music,y\n",
    "invisible characters": "path,label,group\na b.mp3,\x1b[32mspeech\x1b[0m,x\nsub/c.mp3,music\u200b,y\n",
    "Windows": "path,label,group\n.\\a b.mp3,speech,x\nsub\\c.mp3,music,y\n",
    "Parquet": build_parquet(
        {"Path": ["a b.mp3", "sub/c.mp3"], "label": ["speech", "music"], "group": ["x", "y"]}
    ),
}


def get_column(table, name):
    return table.rows[name].to_pylist()


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_formats(variant, write_input, tmp_path):
    table = read_labels(write_input("My Sounds.csv", TABLE_VARIANTS[variant]))
    assert get_column(table, "uri") == [f"{tmp_path}/a b.mp3", f"{tmp_path}/sub/c.mp3"]
    assert (get_column(table, "label"), get_column(table, "group")) == (["speech", "music"], ["x", "y"])
    assert (table.name, table.notes) == ("my_sounds", [])


def test_unicode_label_normalization(write_input):
    table = read_labels(write_input("labels.csv", "path,label\na,№ 1\nb,\uff50op\nc,pop\n"))
    assert get_column(table, "label") == ["№ 1", "pop", "pop"]
    [note] = table.notes
    assert re.match("line 3:.*'\uff50op'.*'pop'", note)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "'path'.*'label'"),
        ("file;label\na;b\n", "'path'.*'file', 'label'"),
        ("path,label\n", "labels.csv"),
        ("path,label,Label\na,b,c\n", "'label'"),
        ("path,label\na,b\nc, d.mp3,speech\n", "line 3"),
        ('path,label,note\na,b,"open\nc,d,e\n', "line 2"),
        ("path,label\na,b\né,c\n".encode("cp1252"), "UTF-8"),
        ("path,label\na,b\n".encode("utf-16-le"), "UTF-8"),
        ("path,label,occurrence\na,b,first\n", "line 2: occurrence 'first'"),
        (b"PK\x03\x04", "workbook"),
        (b"PAR1 and no more", "Parquet"),
    ],
)
def test_invalid_table_rejected(content, message, write_input):
    with pytest.raises(UsageError, match=message):
        read_labels(write_input("labels.csv", content))


def test_notes_name_affected_lines(write_input):
    rows = ["a,hip hop", "./a,hip hop", "b,jazz", "b,rock", "c,Hip  Hop", "d,", ",rock", "e,#N/A"]
    table = read_labels(write_input("labels.csv", "\n".join(["A title", "path,label", *rows])))
    assert list(zip(get_column(table, "line"), get_column(table, "label"), strict=True)) == [
        (3, "hip hop"),
        (7, "hip hop"),
    ]
    expected_patterns = [
        "line 10:.*label",
        "line 4:.*line 3",
        "line 7:.*'Hip Hop'.*'hip hop'",
        "line 8:.*label",
        "line 9:.*path",
        "lines 5, 6:.*'b'.*'jazz'.*'rock'",
    ]
    for pattern, note in zip(expected_patterns, sorted(table.notes), strict=True):
        assert re.match(pattern, note)


def test_archive_members(write_input):
    text = "path,member,occurrence,label\na.tar,x.mp3,,p\na.tar,x.mp3,1,q\na.tar,y.mp3,0,q\nb.mp3,,,p\n"
    table = read_labels(write_input("labels.csv", text))
    assert get_column(table, "member") == ["x.mp3", "x.mp3", "y.mp3", None]
    assert get_column(table, "occurrence") == [0, 1, 0, 0]
    assert len(set(get_column(table, "group"))) == 3


def test_parquet_row_number_saved_as_float(write_input):
    table = read_labels(write_input("labels.csv", "path,member,label\na.parquet,3.0,p\na.tar,3.0,q\n"))
    assert get_column(table, "member") == ["3", "3.0"]


@pytest.mark.parametrize(
    ("where", "labels"),
    [
        (["split=train"], "ab"),
        (["Split = Train", "fold=2"], "b"),
        (["split=test", "split=dev"], "cd"),
        (["split!=train", "split!=dev"], "c"),
    ],
)
def test_conditions_filter_rows(where, labels, write_input):
    text = "path,label,split,fold\n1,a,train,1\n2,b,TRAIN.,2\n3,c,test,2\n4,d,dev,2\n"
    assert get_column(read_labels(write_input("labels.csv", text), where), "label") == list(labels)


@pytest.mark.parametrize(
    ("condition", "message"),
    [("split", "COLUMN=VALUE"), ("spilt=a", "'spilt'"), ("split=tain", "'train'")],
)
def test_invalid_condition_rejected(condition, message, write_input):
    with pytest.raises(UsageError, match=message):
        read_labels(write_input("labels.csv", "path,label,split\n1,a,train\n"), [condition])


def test_relative_paths_in_s3_table(bucket_url):
    text = b"path,label\n../a.mp3,p\n/b.mp3,p\nhttps://me:secret@example.org/c.mp3?id=1,q\n"
    fsspec.filesystem("s3").pipe_file(f"{bucket_url}/tables/labels.csv", text)
    table = read_labels(f"{bucket_url}/tables/labels.csv")
    assert get_column(table, "uri") == [f"{bucket_url}/a.mp3", "/b.mp3", "https://example.org/c.mp3?id=1"]
    assert "secret" not in str(table.rows.to_pylist())


def test_label_directory(write_input, tmp_path, mp3):
    for name in [
        "speech/ann/1.mp3",
        "speech/ann/bare",
        "music/a.mp3",
        "top.mp3",
        "music/._a.mp3",
        ".git/b.mp3",
    ]:
        write_input(f"kinds/{name}", mp3)
    write_input("kinds/music/notes.txt", "text")
    write_input("kinds/music/album.tar", build_tar([("b.mp3", mp3), ("cover.txt", b"text")]))
    table = read_labels(tmp_path / "kinds")
    assert table.name == "kinds"
    assert get_column(table, "label") == ["music", "music", "speech", "speech"]
    assert get_column(table, "member") == [None, "b.mp3", None, None]
    assert get_column(table, "group")[2:] == ["ann", "ann"]


def test_results_as_label_table(write_input, tmp_path):
    text = "uri,member,content,content_confidence,gender,gender_confidence\na.tar,'=1+1.mp3,speech,1,male,1\n"
    path = write_input("export.csv", text + "b.mp3,,,,,\n")
    table = read_labels(path)
    assert (table.name, get_column(table, "member"), get_column(table, "label")) == (
        "content",
        ["=1+1.mp3"],
        ["speech"],
    )
    assert get_column(read_labels(path, task="gender"), "label") == ["male"]


def test_digest_ignores_row_order(write_input):
    texts = ["a,p\nb,q", "b,q\na,p", "a,p\nb,p"]
    original, reordered, relabeled = (
        read_labels(write_input("t.csv", f"path,label\n{text}")).content_hash for text in texts
    )
    assert original == reordered != relabeled


@settings(derandomize=True, deadline=None)
@given(st.lists(st.none() | st.text("'=+-@\t\ra", max_size=4)))
def test_formula_escaping_round_trip(texts):
    guarded = escape_formulas(pa.array(texts, pa.string()))
    assert not any(text.startswith(tuple("=+-@\t\r")) for text in guarded.to_pylist() if text)
    assert [text and unescape_formula(text) for text in guarded.to_pylist()] == texts
