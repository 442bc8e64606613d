"""Atomic writes, copies and removal of files on any file system."""

import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from earsift.errors import EarsiftError, UsageError, describe_error
from earsift.storage import remote, s3
from earsift.storage.read import get_revision, open_reader, read_bytes, stat_file
from earsift.storage.retries import call_with_retries
from earsift.storage.streams import get_validator
from earsift.storage.uris import get_scheme, is_local, join, to_system_path

_TEMPORARY_SUFFIX = ".tmp"


class WriteConflictError(EarsiftError):
    """A conditional write failed because another writer changed the file first."""


def _resolve_filesystem(url: str) -> tuple[Any, str]:
    return (s3.get_filesystem(), url) if get_scheme(url) == "s3" else remote.resolve_filesystem(url)


def _make_temporary_name() -> str:
    return f".{uuid.uuid4().hex}{_TEMPORARY_SUFFIX}"


def get_modification_time(url: str) -> float | None:
    """Return the POSIX time at which `url` was last written, or None if its file system records none."""
    if is_local(url):
        return os.path.getmtime(to_system_path(url))
    filesystem, path = _resolve_filesystem(url)
    with suppress(NotImplementedError):
        return call_with_retries(url, lambda: filesystem.modified(path)).timestamp()
    return None


def remove(url: str) -> None:
    """Remove the file `url` if it exists."""
    filesystem, path = _resolve_filesystem(url)
    with suppress(FileNotFoundError):
        call_with_retries(url, lambda: filesystem.rm_file(path))


@contextmanager
def open_writer(url: str) -> Iterator[BinaryIO]:
    """Yield a temporary file that atomically replaces `url` on exit, or is discarded after an exception."""
    if not is_local(url):
        with tempfile.TemporaryFile() as spool_file:  # unnamed, so that a killed process leaves no file
            yield spool_file
            call_with_retries(url, lambda: _upload_file(spool_file, url))
        return
    target_path = Path(to_system_path(url))
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(_make_temporary_name())
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _upload_file(file: BinaryIO, url: str) -> None:
    size = file.seek(0, os.SEEK_END)
    filesystem, path = _resolve_filesystem(url)
    file.seek(0)
    filesystem.put_file(f"/dev/fd/{file.fileno()}", path)
    with suppress(FileNotFoundError):
        if stat_file(url).size == size:
            return
    raise OSError(errno.EIO, f"The uploaded file is missing or does not have the expected {size:,} bytes")


def write_bytes(url: str, data: bytes) -> None:
    """Write `data` to `url` atomically."""
    if get_scheme(url) == "s3":
        call_with_retries(url, lambda: s3.put_object(url, data))
        return
    with open_writer(url) as file:
        file.write(data)


def copy(source_url: str, target_url: str) -> None:
    """Copy the immutable file `source_url` to `target_url` on the same file system.

    A hard link or a server-side copy is used where possible.
    """
    filesystem, source_path = _resolve_filesystem(source_url)
    _, target_path = _resolve_filesystem(target_url)
    with suppress(OSError, NotImplementedError):
        if is_local(target_url):
            os.makedirs(os.path.dirname(target_path), exist_ok=True)
            link_path = source_path + _TEMPORARY_SUFFIX
            os.link(source_path, link_path)
            os.replace(link_path, target_path)
            return
        previous_revision = get_revision(target_url)
        call_with_retries(target_url, lambda: filesystem.cp_file(source_path, target_path))
        if (
            get_revision(target_url) != previous_revision
            and stat_file(target_url).size == stat_file(source_url).size
        ):
            return
    with open_reader(source_url) as source_file, open_writer(target_url) as target_file:
        shutil.copyfileobj(source_file, target_file)


def replace_if_unchanged(url: str, data: bytes, expected_revision: str | None) -> None:
    """Write `data` to `url` if it has `expected_revision`, or raise WriteConflictError.

    None means that the file must not exist. The check and the write are atomic on S3; on other file systems
    the caller must hold a lock.
    """
    conflict_error = WriteConflictError(f"another writer has changed {url}")

    def put_conditionally() -> None:
        if expected_revision:
            preconditions = {"IfMatch": f'"{get_validator(expected_revision)}"'}
        else:
            preconditions = {"IfNoneMatch": "*"}
        try:
            s3.put_object(url, data, **preconditions)
        except Exception:  # a write can succeed despite an error response, so the object is checked
            actual_revision = get_revision(url)
            if actual_revision == expected_revision:
                raise
            if actual_revision is None or read_bytes(url) != data:
                raise conflict_error from None

    if get_scheme(url) == "s3":
        call_with_retries(url, put_conditionally)
    elif get_revision(url) == expected_revision:
        write_bytes(url, data)
    else:
        raise conflict_error


def check_writable(url: str) -> None:
    """Raise UsageError if the file `url` cannot be written, or EarsiftError if the disk is full."""
    if is_local(url) and os.path.isdir(url):
        raise UsageError(f"{url} is a directory; expected a file path")
    probe_url = join(url.rpartition("/")[0], _make_temporary_name())
    try:
        write_bytes(probe_url, b"")
        remove(probe_url)
    except OSError as error:
        error_type = EarsiftError if error.errno == errno.ENOSPC else UsageError
        raise error_type(f"cannot write {url}: {describe_error(error)}") from None
