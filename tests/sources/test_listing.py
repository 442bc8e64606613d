"""Resolving and listing directories, globs and lists."""

import glob
import os
import random
import re
import shutil
from itertools import compress

import fsspec
import pyarrow as pa
import pytest

from earsift.errors import EarsiftError, UsageError
from earsift.sources.listing.inputs import list_candidate_inputs, resolve_inputs
from earsift.sources.listing.listing import create_root_scope, list_scopes
from earsift.sources.loose import read_files
from earsift.store.layout import Store
from tests.sources.listings import list_relative_paths, list_rows

TREE_PATHS = ["a.mp3", "a.wav", "ab/c.mp3", "a/b.mp3", "a/b/c.mp3", "a/b/d.wav", "b/a/e.mp3", "b/f.wav"]


@pytest.fixture(params=["disk", "s3", "memory"])
def root(request, tmp_path):
    """Return the URI of an empty directory on each kind of file system."""
    if request.param == "s3":
        return request.getfixturevalue("bucket_url") + "/in"
    return str(tmp_path) if request.param == "disk" else f"memory://{tmp_path.name}"


def create_files(root, paths):
    if "://" in root:
        filesystem = fsspec.filesystem(root.partition("://")[0])
    else:
        filesystem = fsspec.filesystem("file", auto_mkdir=True)
    for path in paths:
        filesystem.pipe_file(f"{root}/{path}", b"x")


def test_each_file_is_listed_once_for_any_max_entries(root):
    rng = random.Random(0)
    paths = {"/".join(rng.choices("01aé", k=rng.randrange(1, 5))) + ".mp3" for _ in range(40)}
    create_files(root, paths)
    for max_entries in (2, 7, 1000):
        assert list_relative_paths(root, root, max_entries=max_entries) == sorted(paths)


def test_large_tree_is_split_into_few_scopes(write_input, tmp_path):
    for index in range(400):
        write_input(f"{index}/a.mp3", "")
    table, remaining_scopes = list_scopes([create_root_scope(*resolve_inputs([str(tmp_path)]))], 100)
    assert len(table) == 50
    assert 2 <= len(remaining_scopes) <= 8


def test_globs_match_standard_library_and_include_directories(root, tmp_path_factory):
    reference_directory = str(tmp_path_factory.mktemp("reference"))
    create_files(root, TREE_PATHS)
    create_files(reference_directory, TREE_PATHS)
    uris = pa.array([f"{root}/{path}" for path in TREE_PATHS] + [f"{root}2/a.mp3"])
    for pattern in ["*.mp3", "**/*.mp3", "a*", "*/b", "?/*.wav", "[b]/**/*.mp3", "a/**", "a**.wav", "*.flac"]:
        matches = glob.glob(pattern, root_dir=reference_directory, recursive=True)
        prefixes = tuple(match.rstrip("/") + "/" for match in matches)
        expected_mask = [f"{path}/".startswith(prefixes) for path in TREE_PATHS]
        assert list_relative_paths(root, f"{root}/{pattern}") == sorted(compress(TREE_PATHS, expected_mask))
        assert resolve_inputs([f"{root}/{pattern}"])[0].match_uris(uris).tolist() == [*expected_mask, False]


def test_literal_name_takes_precedence_over_glob(root):
    create_files(root, ["a[1].mp3", "a1.mp3", "set[1]/b.mp3", "set1/c.mp3"])
    assert list_relative_paths(root, f"{root}/a[1].mp3") == ["a[1].mp3"]
    assert list_relative_paths(root, f"{root}/set[1]/*.mp3") == ["set[1]/b.mp3"]
    assert list_relative_paths(root, f"{root}/a[12].mp3") == ["a1.mp3"]


def test_store_is_skipped_but_unrelated_store_json_is_not(root):
    Store.create(f"{root}/out")
    create_files(root, ["out/results/0.parquet", "out/vectors/a/0.parquet"])
    create_files(root, ["shop/store.json", "shop/results/a.mp3"])
    assert list_relative_paths(root, root, max_entries=2) == ["shop/results/a.mp3", "shop/store.json"]


def test_error_names_missing_input(root):
    create_files(root, ["a.mp3"])
    for location in (f"{root}/missing", f"{root}/missing/*.mp3"):
        with pytest.raises(UsageError, match=re.escape(location) + ".*No such file"):
            resolve_inputs([location])


def test_equivalent_paths_resolve_to_one_input(write_input, tmp_path, monkeypatch):
    write_input("in/a.mp3", "")
    monkeypatch.chdir(tmp_path)
    [source] = resolve_inputs(["in", "in/", "./in/../in", f"file://{tmp_path}/in"])
    assert (source.name, source.kind) == (f"{tmp_path}/in", "folder")
    assert source.match_uris(pa.array([f"{tmp_path}/in/b", f"{tmp_path}/inner/b"])).tolist() == [True, False]


def test_deleted_input_still_matches_its_uris(tmp_path):
    uris = pa.array([f"{tmp_path}/deleted/a.mp3", f"{tmp_path}/deleted/a.wav"])
    sources = list_candidate_inputs(f"{tmp_path}/deleted/*.mp3", include_glob=True)
    masks = [source.match_uris(uris).tolist() for source in sources]
    assert [True, False] in masks
    assert [True, True] not in masks


def test_symlinks_are_followed_except_loops_and_pipes(write_input, tmp_path):
    write_input("in/real/a.mp3", "")
    write_input("outside/b.mp3", "")
    symlinks = {
        "real/up": "..",
        "top": "..",
        "alias": "real",
        "self": "self",
        "away": "../outside",
        "../outside/back": "../in",
        "c.mp3": "real/a.mp3",
        "dangling.mp3": "missing",
    }
    for name, target in symlinks.items():
        (tmp_path / "in" / name).symlink_to(target)
    os.mkfifo(tmp_path / "in/pipe.mp3")
    for max_entries in (1, 100):
        paths = list_relative_paths(tmp_path / "in", tmp_path / "in", max_entries=max_entries)
        assert paths == ["away/b.mp3", "c.mp3", "dangling.mp3", "real/a.mp3"]
    with pytest.raises(UsageError, match=r"pipe\.mp3"):
        resolve_inputs([str(tmp_path / "in/pipe.mp3")])


def test_non_utf8_names_are_listed_and_readable(write_input, tmp_path):
    latin1_path = write_input(os.fsdecode(b"d\xe9j\xe0/caf\xe9.mp3"), "latin")
    write_input(os.fsdecode(b"d\xe9j\xe0/caf\\xe9.mp3"), "literal")
    rows = list_rows(tmp_path, max_entries=1)
    assert rows[1]["uri"] == list_rows(latin1_path)[0]["uri"] == rf"{tmp_path}/d\xe9j\xe0/caf\xe9.mp3"
    members = list(read_files([(row["uri"], row["size"], row["version"]) for row in rows]))
    assert [member.data for member in members] == [b"literal", b"latin"]
    assert [member.version for member in members] == [row["version"] for row in rows]


def test_root_removed_during_listing_is_an_error(write_input, tmp_path):
    for name in "abcd":
        write_input(f"in/{name}/a.mp3", "")
    _, remaining_scopes = list_scopes([create_root_scope(*resolve_inputs([str(tmp_path / "in")]))], 1)
    shutil.rmtree(tmp_path / "in")
    with pytest.raises(EarsiftError, match=re.escape(str(tmp_path / "in"))):
        list_scopes(remaining_scopes[:1], 100)


@pytest.mark.parametrize("max_entries", [1, 3, 1000])
def test_each_list_line_is_listed_once_with_its_size(max_entries, write_input, tmp_path, http_server):
    expected_sizes = {write_input(f"lists/{size}.mp3", "x" * size): size for size in range(20)}
    expected_sizes |= {
        f"{tmp_path}/missing.mp3": None,
        f"{http_server.url}/a.mp3": 3,
        f"{http_server.url}/missing.mp3": None,
    }
    http_server.pages["/a.mp3"] = b"abc"
    lines = [f"{size}.mp3" for size in range(19)] + ["", f"  {tmp_path}/lists/19.mp3 ", "../missing.mp3"]
    lines += [http_server.url.replace("//", "//me:secret@") + "/a.mp3", f"{http_server.url}/missing.mp3"]

    rows = list_rows(
        lists=[write_input("lists/all.txt", "\ufeff" + "\r\n".join(lines))], max_entries=max_entries
    )

    assert [(row["uri"], row["size"]) for row in rows] == sorted(expected_sizes.items())
    assert all((row["version"] == "") == (row["size"] is None) for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        "a, b.mp3\r#1.mp3\r",
        '"a, b.mp3"\r\n""\r\n"#1.mp3"\r\n',
        "# June's crawl\n#\na, b.mp3\n#1.mp3",
        "#EXTM3U\n#EXTINF:5,A\na, b.mp3\n#EXTINF:5,B\n#1.mp3\n",
    ],
)
def test_list_formats_give_same_files(content, write_input):
    paths = [write_input("#1.mp3", "x"), write_input("a, b.mp3", "x")]
    assert [row["uri"] for row in list_rows(lists=[write_input("list.txt", content)])] == paths


@pytest.mark.parametrize(
    ("first_line", "document_type"),
    [
        ('<?xml version="1.0"?>', "XML"),
        ("<urlset>", "XML"),
        ("<rss>", "RSS"),
        ("<!DOCTYPE html>", "web page"),
        ("\ufeff<html lang=en>", "web page"),
    ],
)
def test_markup_is_rejected_as_list(first_line, document_type, write_input):
    with pytest.raises(UsageError, match=rf"list\.txt.*{document_type}"):
        list_rows(lists=[write_input("list.txt", f"{first_line}\n<title>Episodes</title>\n")])


def test_binary_file_is_rejected_as_list(write_input, mp3):
    with pytest.raises(UsageError, match=r"list\.txt.*UTF-8"):
        list_rows(lists=[write_input("list.txt", mp3)])


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("batch-*", ["batch-1/b.mp3", "batch-2/a.mp3"]),
        ("batch-[23]/*.mp3", ["batch-2/a.mp3", "batch-3/b.mp3"]),
        ("**/*.mp3", ["batch-1/b.mp3", "raw/a/a.mp3"]),
    ],
)
def test_glob_follows_symlink_unless_it_matches_target(write_input, tmp_path, pattern, expected):
    write_input("raw/a/a.mp3", "")
    write_input("batch-1/b.mp3", "")
    for name, target in {"batch-2": "raw/a", "batch-3": "batch-1", "raw/a/loop": ".."}.items():
        (tmp_path / name).symlink_to(target)
    assert list_relative_paths(tmp_path, tmp_path / pattern) == expected
