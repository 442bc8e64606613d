"""Atomic and conditional writes, on a local disk and on S3."""

import pytest

from earsift import storage


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket_url")


def test_failed_write_keeps_only_original_file(directory):
    url = storage.join(directory, "a.bin")
    storage.write_bytes(url, b"old")

    def write_and_fail():
        with storage.open_writer(url) as file:
            file.write(b"partial content")
            raise RuntimeError

    with pytest.raises(RuntimeError):
        write_and_fail()
    assert storage.read_bytes(url) == b"old"
    assert storage.list_file_sizes(directory) == {"a.bin": 3}


def test_conditional_write_requires_current_revision(directory):
    url = storage.join(directory, "a.bin")
    storage.replace_if_unchanged(url, b"first", None)
    first_revision = storage.get_revision(url)
    with pytest.raises(storage.WriteConflictError):
        storage.replace_if_unchanged(url, b"also first", None)
    storage.replace_if_unchanged(url, b"second", first_revision)
    with pytest.raises(storage.WriteConflictError):
        storage.replace_if_unchanged(url, b"stale", first_revision)
    assert storage.read_bytes(url) == b"second"


def test_paths_are_not_expanded_as_globs(directory):
    for name in ("a1.bin", "a[1].bin"):
        storage.write_bytes(storage.join(directory, name), name.encode())
    assert storage.read_bytes(storage.join(directory, "a[1].bin")) == b"a[1].bin"
    storage.remove(storage.join(directory, "a[1].bin"))
    assert storage.list_names(directory) == ["a1.bin"]
