"""Replacement of an earlier export: ownership of files, kills, outages and concurrent exports."""

import errno
import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tarfile

import fsspec
import pytest

import earsift
from earsift import storage
from earsift.commands.export import destination
from earsift.commands.export.destination import Destination, get_staged_url
from earsift.commands.export.export import FORMATS
from earsift.errors import EarsiftError, UsageError
from earsift.storage.export_files import SHARDS
from tests.support import run_earsift, write_tar


def make_tar(member_name, content):
    file = io.BytesIO()
    with tarfile.TarFile(fileobj=file, mode="w") as archive:
        member = tarfile.TarInfo(member_name)
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


OUTPUT_NAMES = {
    "csv": "rows.csv",
    "parquet": "rows.parquet",
    "jsonl": "rows.jsonl",
    "lhotse": "cuts.jsonl.gz",
    "nemo": "manifest.json",
    "audacity": "tracks",
    "webdataset": "shards",
    "audiofolder": "clips",
}
ROW_ID = "0" * 24
OLD_SHARDS = {f"earsift-00000{index}.tar": make_tar(f"{ROW_ID}.flac", b"old") for index in range(3)}
NEW_SHARDS = {f"earsift-00000{index}.tar": make_tar(f"{ROW_ID}.flac", b"new") for index in range(2)}
USER_FILES = {"splits/train.txt": b"user", **{f"notes{index}.txt": b"notes" for index in range(5)}}
SIMILARLY_NAMED_FILES = {
    "earsift-20270108.tar": make_tar("backup.mp3", b"user"),
    "earsift-270108.tar": make_tar("backup.mp3", b"user"),
    "earsift-0123456789abcdef.tar": make_tar("backup.flac", b"user"),
    f"earsift-{ROW_ID}.flac": b"fLaC of the user",
    f"earsift-{ROW_ID}-01234567.flac": b"fLaC of the user",
    f"earsift-{ROW_ID}.txt": b"0.000000\t1.000000\tuser\n",
    "earsift-left-out.csv": b"path,reason\n",
}
ARCHIVE_MEMBER = "member = 'shows/programme.wav'"


def read_tree(directory):
    """Return the content of every file below `directory` but the inventories, by relative path."""
    paths = [path for path in directory.rglob("*") if path.is_file() and path.suffix != ".inventory"]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def publish_files(output_directory, contents, format="webdataset"):
    target = Destination(str(output_directory), FORMATS[format])
    with target.open_staging_directory() as staging_directory:
        for name, content in contents.items():
            storage.write_bytes(get_staged_url(staging_directory, name), content)
        target.publish(staging_directory, list(contents))


@pytest.fixture
def output_directory(tmp_path):
    """Return a directory with the shards of a 0.2.0 export and files of the user."""
    for name, content in (OLD_SHARDS | USER_FILES).items():
        storage.write_bytes(f"{tmp_path}/out/{name}", content)
    return tmp_path / "out"


@pytest.mark.parametrize("location", ["disk", "s3"])
@pytest.mark.parametrize("format", ["nemo", "lhotse", "audacity", "webdataset", "audiofolder"])
def test_only_exported_files_are_replaced(store, tmp_path, request, format, location):
    parent = request.getfixturevalue("bucket_url") if location == "s3" else tmp_path
    out = f"{parent}/{OUTPUT_NAMES[format]}"
    directory = Destination(out, FORMATS[format]).directory
    for name, content in SIMILARLY_NAMED_FILES.items():
        storage.write_bytes(f"{directory}/{name}", content)

    def export_rows(where):
        summary = earsift.export(store, out=out, format=format, where=where, segments=True, workers=1)
        names = set(storage.list_names(directory)).difference(SIMILARLY_NAMED_FILES)
        return summary, set(filter(FORMATS[format].data_kind.matches_name, names))

    def remove_inventory():  # which leaves the export as 0.3.0 wrote it
        storage.remove(f"{directory}/{FORMATS[format].data_kind.inventory_name}")

    _, first_names = export_rows(ARCHIVE_MEMBER)
    assert first_names
    remove_inventory()
    summary, names = export_rows(ARCHIVE_MEMBER)
    assert names == first_names
    assert summary.get("reused") == summary.get("audio_files")
    remove_inventory()
    _, second_names = export_rows("uri LIKE '%programme%' AND member IS NULL AND start_s = 0")
    assert second_names.isdisjoint(first_names)
    assert export_rows(ARCHIVE_MEMBER)[1] == first_names
    for name, content in SIMILARLY_NAMED_FILES.items():
        assert storage.read_bytes(f"{directory}/{name}") == content


def test_unrecorded_copy_of_shard_is_kept(output_directory):
    publish_files(output_directory, NEW_SHARDS)
    backup = output_directory / "earsift-270108.tar"
    shutil.copy(output_directory / "earsift-000000.tar", backup)
    publish_files(output_directory, OLD_SHARDS)
    assert backup.read_bytes() == NEW_SHARDS["earsift-000000.tar"]


@pytest.mark.parametrize("name", ["earsift-000001.tar", "earsift-left-out.csv"])
def test_user_file_with_exported_name_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(b"user")
    with pytest.raises(UsageError, match=name):
        publish_files(tmp_path, NEW_SHARDS | {"earsift-left-out.csv": b"table"})
    assert read_tree(tmp_path) == {name: b"user"}


@pytest.mark.parametrize(("format", "name"), OUTPUT_NAMES.items())
def test_empty_export_replaces_only_empty_export(store, tmp_path, format, name, caplog):
    def export_rows(where):
        return earsift.export(store, out=tmp_path / name, format=format, where=where, workers=1)["rows"]

    assert export_rows("false") == export_rows("false") == 0
    assert "empty" in caplog.text
    assert export_rows(ARCHIVE_MEMBER) > 0
    expected_files = read_tree(tmp_path)
    with pytest.raises(EarsiftError, match=f"earlier export .*{name}"):
        export_rows("false")
    if format in ("lhotse", "nemo", "webdataset", "audiofolder"):
        with pytest.raises(EarsiftError, match=f"earlier export .*{name}"):
            export_rows("status = 'undecodable'")
    assert read_tree(tmp_path) == expected_files


def test_exit_code_is_1_if_earlier_export_is_kept(store, output_directory):
    process = run_earsift(
        "export", store, "--out", output_directory, "--format", "webdataset", "--where", "false", "-q"
    )
    assert process.returncode == 1
    assert read_tree(output_directory) == OLD_SHARDS | USER_FILES
    assert str(output_directory) in process.stderr


@pytest.mark.parametrize("format", ["nemo", "webdataset"])
def test_export_with_over_a_tenth_missing_replaces_nothing(clips, tmp_path, format):
    paths = [shutil.copy(clip, tmp_path) for clip in clips["speech"][:10]]
    earsift.classify(paths, store=tmp_path / "store", workers=1)

    def export_store():
        out = tmp_path / "out" / OUTPUT_NAMES[format]
        return earsift.export(tmp_path / "store", out=out, format=format, workers=1)

    export_store()
    os.remove(paths[0])
    assert export_store()["rows"] == 9
    expected_files = read_tree(tmp_path / "out")
    os.remove(paths[1])
    with pytest.raises(EarsiftError, match="2 of 10"):
        export_store()
    assert read_tree(tmp_path / "out") == expected_files


# For each number on standard input, forks an export that is killed before that change to the file system.
_KILL_SCRIPT = """
import itertools, os, signal, sys
from tests.export.test_replacing import NEW_SHARDS, publish_files

def publish_until_killed(kill_step):
    steps = itertools.count(1)

    def kill_at_step(event, _):
        is_change = event in ("os.link", "os.rename", "os.remove", "os.rmdir", "os.mkdir")
        if is_change and next(steps) == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_step)
    publish_files(sys.argv[1], NEW_SHARDS)
    os._exit(0)

for line in sys.stdin:
    process_id = os.fork() or publish_until_killed(int(line))
    print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)
"""


def test_kill_at_any_step_leaves_complete_export(output_directory, data_directory):
    old_files = OLD_SHARDS | USER_FILES
    new_files = NEW_SHARDS | USER_FILES
    states = []
    arguments = [sys.executable, "-c", _KILL_SCRIPT, output_directory]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, cwd=data_directory.parents[1], **pipes) as process:
        for step in itertools.count(1):
            print(step, file=process.stdin, flush=True)
            if int(process.stdout.readline()) != -signal.SIGKILL:
                break
            states.append(read_tree(output_directory))
            assert states[-1] in (old_files, new_files)
            publish_files(output_directory, OLD_SHARDS)
            assert os.listdir(output_directory.parent) == ["out"]
            assert read_tree(output_directory) == old_files
            assert SHARDS.read_inventory(str(output_directory)) == set(OLD_SHARDS)
    assert states[0] == old_files
    assert states[-1] == read_tree(output_directory) == new_files


@pytest.mark.parametrize("location", ["s3", "no exchange", "working directory"])
def test_index_always_names_complete_export(location, output_directory, request, monkeypatch):
    def raise_error(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    url = f"{request.getfixturevalue('bucket_url')}/out" if location == "s3" else str(output_directory)
    if location == "working directory":
        monkeypatch.chdir(output_directory)
    else:
        monkeypatch.setattr(destination, "exchange_directories", raise_error)
    filesystem, root = fsspec.url_to_fs(url, use_listings_cache=False)
    filesystem.pipe({f"{root}/{name}": content for name, content in USER_FILES.items()})
    publish_files(url, OLD_SHARDS)
    expected_paths = filesystem.find(os.path.dirname(root))

    def fail_from_step(function, steps, failure_step):
        return lambda *arguments: function(*arguments) if next(steps) < failure_step else raise_error()

    for step in itertools.count():
        steps = itertools.count()
        with monkeypatch.context() as patch:  # every write from this step on fails, as in an outage
            for name in ("remove", "write_bytes", "copy"):
                patch.setattr(storage, name, fail_from_step(getattr(storage, name), steps, step))
            try:
                publish_files(url, NEW_SHARDS)
                break
            except OSError:
                pass
        for _ in range(2):
            paths = filesystem.cat_file(f"{root}/earsift-webdataset.index").decode().split()
            contents = [filesystem.cat_file(os.path.normpath(f"{root}/{path}")) for path in paths]
            assert contents in ([*OLD_SHARDS.values()], [*NEW_SHARDS.values()])
            assert len({filesystem.cat_file(path) for path in filesystem.glob(f"{root}/**/*.tar")}) <= 1
            with Destination(
                url, FORMATS["webdataset"]
            ).open_staging_directory():  # an export that publishes nothing
                assert Destination(url, FORMATS["webdataset"]).has_data()
        publish_files(url, OLD_SHARDS)
        assert filesystem.find(os.path.dirname(root)) == expected_paths
    assert step > len(OLD_SHARDS) + len(NEW_SHARDS)


def test_exchange_keeps_inode_and_concurrent_user_writes(output_directory, monkeypatch):
    exchange_directories = destination.exchange_directories
    exchange_indices = itertools.count()
    inode = output_directory.stat().st_ino

    def write_and_exchange(*directories):
        (output_directory / "splits" / f"{next(exchange_indices)}.txt").write_bytes(b"late")
        exchange_directories(*directories)

    monkeypatch.setattr(destination, "exchange_directories", write_and_exchange)
    link = output_directory.parent / "link"
    link.symlink_to(output_directory)
    publish_files(link, NEW_SHARDS)
    late_files = {"splits/0.txt": b"late", "splits/1.txt": b"late"}
    assert read_tree(output_directory) == NEW_SHARDS | USER_FILES | late_files
    assert output_directory.stat().st_ino == inode
    assert link.is_symlink()


def test_concurrent_local_exports_publish_completely(output_directory):
    tracks = {f"earsift-{ROW_ID}.txt": b"track"}
    slow_export = Destination(str(output_directory), FORMATS["webdataset"])
    with slow_export.open_staging_directory() as staging_directory:
        storage.write_bytes(get_staged_url(staging_directory, "earsift-000000.tar"), b"slow")
        publish_files(output_directory, NEW_SHARDS)
        publish_files(output_directory, tracks, "audacity")
        slow_export.publish(staging_directory, ["earsift-000000.tar"])
    assert read_tree(output_directory) == {"earsift-000000.tar": b"slow"} | tracks | USER_FILES


@pytest.mark.parametrize("names", [[], ["earsift-000000.tar"]])
def test_superseded_s3_export_publishes_nothing(bucket_url, names):
    slow_export = Destination(f"{bucket_url}/out", FORMATS["webdataset"])
    with slow_export.open_staging_directory() as staging_directory:
        for name in names:
            storage.write_bytes(get_staged_url(staging_directory, name), b"slow")
        publish_files(f"{bucket_url}/out", NEW_SHARDS)
        with pytest.raises(EarsiftError, match=f"{bucket_url}/out"):
            slow_export.publish(staging_directory, names)
    assert {name: storage.read_bytes(f"{bucket_url}/out/{name}") for name in NEW_SHARDS} == NEW_SHARDS


def test_late_write_of_killed_export_is_not_published(output_directory):
    with Destination(
        str(output_directory), FORMATS["webdataset"]
    ).open_staging_directory() as staging_directory:
        pass
    storage.write_bytes(get_staged_url(staging_directory, "earsift-000007.tar"), b"late")
    assert sorted(path.name for path in output_directory.parent.rglob("*.tar")) == list(OLD_SHARDS)
    publish_files(output_directory, NEW_SHARDS)
    assert not os.path.exists(staging_directory)


def test_failed_manifest_write_keeps_referenced_audio(clips, tmp_path, monkeypatch):
    copy_file = storage.copy

    def export_clip(clip):
        write_tar(tmp_path / "dump.tar", {"a": clip.read_bytes()})
        earsift.classify(tmp_path / "dump.tar", store=tmp_path / "store", allow_removals=True, workers=1)
        earsift.export(tmp_path / "store", out=tmp_path / "out" / "m.json", format="nemo", workers=1)

    def copy_unless_manifest(source, target):
        if target.endswith(".json"):
            raise OSError(errno.ENOSPC, "No space left on device")
        copy_file(source, target)

    export_clip(clips["speech"][0])
    first_files = read_tree(tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "copy", copy_unless_manifest)
        with pytest.raises(OSError, match="No space"):
            export_clip(clips["music"][0])
    assert first_files.items() < read_tree(tmp_path / "out").items()
    export_clip(clips["music"][0])
    assert len(read_tree(tmp_path / "out")) == 2
