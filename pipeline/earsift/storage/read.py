"""Reading and listing files by URI, on any file system."""

import errno
import hashlib
import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import BinaryIO, Protocol, cast

from earsift.errors import TransientError, describe_error
from earsift.storage import local, remote, s3, web
from earsift.storage.ranged import RangedFile
from earsift.storage.retries import call_with_retries
from earsift.storage.streams import (
    FileStat,
    SizeLimitError,
    add_robots_directive,
    format_digest_version,
    get_robots_directive,
    get_validator,
)
from earsift.storage.uris import get_scheme, is_local, is_web, to_system_path

READ_ERRORS = (OSError, TransientError)
PREFETCH_THREAD_COUNT = 48
PREFETCH_ITEMS_PER_THREAD = 4
BULK_BLOCK_BYTES = 8 << 20
FILE_CHANGED_MESSAGE = "the file changed while it was being read"


class Transport(Protocol):
    """The functions of a module that reads remote files. They do not retry."""

    def stat_file(self, uri: str) -> FileStat:
        """Return the size and version of `uri`."""

    def open_stream(
        self, uri: str, byte_range: range | None = None
    ) -> AbstractContextManager[tuple[FileStat, Iterator[bytes]]]:
        """Request `uri` or its `byte_range`, and provide the whole file's stat and the body's blocks."""


_TRANSPORTS: dict[str, Transport] = {"http": web, "https": web, "s3": s3}


def get_transport(uri: str) -> Transport:
    """Return the module that reads the remote file `uri`."""
    return _TRANSPORTS.get(get_scheme(uri), remote)


def stat_file(uri: str) -> FileStat:
    """Return the size and version of the file `uri`."""
    backend = local if is_local(uri) else get_transport(uri)
    return call_with_retries(uri, lambda: backend.stat_file(uri))


def get_revision(uri: str) -> str | None:
    """Return a token that changes whenever `uri` is replaced, or None if the file does not exist."""
    with suppress(FileNotFoundError, NotADirectoryError):
        version = stat_file(uri).version
        if is_local(uri):  # the inode distinguishes two writes that have the same timestamp
            return f"{version}-{os.stat(to_system_path(uri)).st_ino}"
        return version
    return None


def exists(uri: str) -> bool:
    """Return whether `uri` is a file, or a directory on a file system that has directories."""
    with suppress(IsADirectoryError):
        return get_revision(uri) is not None
    return True


def is_directory(uri: str) -> bool:
    """Return whether `uri` is a directory, a bucket or a non-empty key prefix."""
    if is_local(uri):
        return os.path.isdir(to_system_path(uri))
    if is_web(uri):
        return False
    try:
        if get_scheme(uri) == "s3":
            return _is_s3_prefix(uri)
        stat_file(uri)
    except (FileNotFoundError, IsADirectoryError) as error:
        return isinstance(error, IsADirectoryError)
    return False


def _is_s3_prefix(uri: str) -> bool:
    """Return whether `uri` is a bucket or has keys below it. An object needs only s3:GetObject."""
    _, key = s3.split_uri(uri)
    try:
        return any(page.get("Contents") for page in s3.list_pages(uri, MaxKeys=1)) or not key
    except PermissionError:
        if key:
            with suppress(FileNotFoundError, PermissionError):
                stat_file(uri)
                return False
        raise


def list_names(directory: str) -> list[str]:
    """Return the sorted names in `directory`, except hidden ones such as those of unfinished writes."""

    def list_entries() -> Iterable[str]:
        if is_local(directory):
            return os.listdir(to_system_path(directory))
        if get_scheme(directory) == "s3":
            return s3.list_object_sizes(directory, Delimiter="/")
        return remote.list_entries(directory)

    with suppress(FileNotFoundError):
        return sorted(name for name in call_with_retries(directory, list_entries) if not name.startswith("."))
    return []


def list_file_sizes(directory: str) -> dict[str, int]:
    """Return the size in bytes of every file below `directory`, by relative path."""
    if get_scheme(directory) == "s3":
        return call_with_retries(directory, lambda: s3.list_object_sizes(directory))
    filesystem, root = remote.resolve_filesystem(directory)
    options = remote.get_refresh_options(directory)
    info_by_path = call_with_retries(directory, lambda: filesystem.find(root, detail=True, **options))
    return {path.removeprefix(root).lstrip("/"): info["size"] for path, info in info_by_path.items()}


def read_bytes(uri: str) -> bytes:
    """Return the content of the file `uri`."""

    def read_content() -> bytes:
        if is_local(uri):
            with open(to_system_path(uri), "rb") as file:
                return file.read()
        with get_transport(uri).open_stream(uri) as (_, body):
            return b"".join(body)

    return call_with_retries(uri, read_content)


def open_ranged_file(uri: str, stat: FileStat, max_block_bytes: int = BULK_BLOCK_BYTES) -> BinaryIO:
    """Open the version of the remote file `uri` that `stat` describes, for reading by range requests.

    A failed read raises TransientError, which a parser cannot mistake for corrupt data as it could OSError.
    """

    def request_range(byte_range: range) -> bytes:
        with get_transport(uri).open_stream(uri, byte_range) as (response_stat, body):
            if response_stat.version != stat.version or not response_stat.seekable:
                raise OSError(errno.ESTALE, FILE_CHANGED_MESSAGE)
            return b"".join(body)

    def read_range(start: int, stop: int) -> bytes:
        try:
            return call_with_retries(uri, lambda: request_range(range(start, stop)))
        except OSError as error:
            raise TransientError(describe_error(error), uri) from None

    prefetch = max_block_bytes == BULK_BLOCK_BYTES
    return cast(BinaryIO, RangedFile(read_range, stat.size or 0, max_block_bytes, prefetch=prefetch))


def can_read_ranges(stat: FileStat) -> bool:
    """Return whether the file of `stat` can be read by range requests.

    A validator (an ETag or a modification time) is required to verify that all ranges come from one version.
    """
    return stat.seekable and stat.size is not None and bool(get_validator(stat.version))


def open_file(uri: str, stat: FileStat | None = None) -> tuple[BinaryIO, FileStat]:
    """Open `uri` as a seekable file, and return it with its size and version.

    Passing the current `stat` of a remote file saves a request.
    """
    if is_local(uri):
        return call_with_retries(uri, lambda: local.open_file(uri))
    stat = stat or stat_file(uri)
    if can_read_ranges(stat):
        return cast(BinaryIO, io.BufferedReader(open_ranged_file(uri, stat))), stat  # type: ignore[type-var]
    return call_with_retries(uri, lambda: _download_to_temporary_file(uri, stat))


def open_reader(uri: str) -> BinaryIO:
    """Open `uri` as a seekable binary file."""
    return open_file(uri)[0]


def _download_to_temporary_file(uri: str, expected_stat: FileStat) -> tuple[BinaryIO, FileStat]:
    with ExitStack() as cleanup_on_failure, get_transport(uri).open_stream(uri) as (response_stat, body):
        file = cleanup_on_failure.enter_context(tempfile.TemporaryFile())
        try:
            file.writelines(body)
        except SizeLimitError as error:
            raise ValueError(error) from None
        size = file.tell()
        file.seek(0)
        version = resolve_download_version(expected_stat, response_stat, size)
        if not version:
            version = format_digest_version(size, hashlib.file_digest(file, "sha256").hexdigest())
        if not get_robots_directive(version):
            version = add_robots_directive(version, get_robots_directive(response_stat.version))
        file.seek(0)
        cleanup_on_failure.pop_all()
    return cast(BinaryIO, file), FileStat(size, version)


def resolve_download_version(
    expected_stat: FileStat, response_stat: FileStat, size: int | None
) -> str | None:
    """Return the version of a download of `size` bytes, or None if it must be derived from the content.

    Raises OSError if the size differs from `expected_stat` although the response has no new validator.
    """
    expected_validator = get_validator(expected_stat.version)
    response_validator = get_validator(response_stat.version)
    if expected_validator:
        # Mirrors of one file may have different ETags, so an equal size is sufficient.
        if expected_stat.size in (response_stat.size, size):
            return expected_stat.version
        if response_validator in (expected_validator, "") and expected_stat.size is not None:
            raise OSError(errno.EIO, f"The server sent {size or 0:,} bytes; expected {expected_stat.size:,}")
    return response_stat.version if response_validator else None


def check_unchanged(uri: str, version: str) -> None:
    """Raise TransientError if `uri` is a local file whose version differs from `version`.

    A remote file needs no such check, because each range request verifies its version.
    """
    if is_local(uri) and stat_file(uri).version != version:
        raise TransientError(FILE_CHANGED_MESSAGE, uri)


def prefetch_items[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int = PREFETCH_THREAD_COUNT
) -> Iterator[R]:
    """Yield `function(item)` for each of `items` in order, computing the next results in threads.

    Closing the iterator cancels the queued calls and does not wait for the running ones.
    """
    executor = ThreadPoolExecutor(thread_count, "earsift-read")
    try:
        yield from executor.map(function, items, buffersize=PREFETCH_ITEMS_PER_THREAD * thread_count)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
