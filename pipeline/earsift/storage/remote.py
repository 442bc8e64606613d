"""Files on any fsspec file system."""

import errno
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from earsift.storage.streams import BLOCK_BYTES, FileStat
from earsift.storage.uris import get_scheme, to_system_path

# The keys of fsspec's `info` whose values change with a file's content (validators), in order of preference.
_VALIDATOR_KEYS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "mtime",
    "modify",
    "last_modified",
    "updated",
    "modificationTime",
)
# fsspec parses these characters as a query, a fragment, a URL chain or whitespace, but they are literal in
# a crawled file name. They are mapped to private-use code points while fsspec parses the URL.
_ESCAPE_TABLE = {ord(character): 0x10FF00 + ord(character) for character in "?#:\t\r\n"}
_UNESCAPE_TABLE = {escaped: original for original, escaped in _ESCAPE_TABLE.items()}


def resolve_filesystem(uri: str, **options: Any) -> tuple[Any, str]:
    """Return the fsspec file system of `uri`, created with `options`, and the literal path on it."""
    match = re.fullmatch(r"(?s)([^/]*://[^/]*)(.*)", uri)
    if not match:
        return fsspec.filesystem("file"), to_system_path(uri)
    origin, path = match.groups()
    escaped_url = origin + path.translate(_ESCAPE_TABLE)
    try:
        filesystem, escaped_path = fsspec.url_to_fs(escaped_url, use_listings_cache=False, **options)
    except ImportError as error:
        raise ImportError(f"{error}; install earsift[s3]" if get_scheme(uri) == "s3" else error) from None
    return filesystem, escaped_path.translate(_UNESCAPE_TABLE)


def get_refresh_options(uri: str) -> dict[str, Any]:
    """Return the options that bypass HfFileSystem's listing cache, which ignores `use_listings_cache`."""
    return {"refresh": True} if get_scheme(uri) == "hf" else {}


def convert_stat(filesystem: Any, info: Mapping[str, Any]) -> FileStat:
    """Convert fsspec's `info` to a FileStat, querying `filesystem` if `info` has no validator."""
    validator = next((info[key] for key in _VALIDATOR_KEYS if info.get(key)), "")
    # The default implementation of `ukey` only hashes `info`.
    if not validator and type(filesystem).ukey is not fsspec.AbstractFileSystem.ukey:
        validator = filesystem.ukey(info["name"])
    if not validator:
        with suppress(NotImplementedError):
            validator = filesystem.modified(info["name"])
    return FileStat(info["size"], f"{info['size']}-" + str(validator).strip('"'))


def stat_file(uri: str) -> FileStat:
    """Return the size and version of the file `uri`."""
    filesystem, path = resolve_filesystem(uri)
    options = get_refresh_options(uri)
    try:
        if options and filesystem.resolve_path(path).path:  # not a repository's root
            options["expand_info"] = True  # otherwise the result lacks the `blob_id` that listings have
        info = filesystem.info(path, **options)
    except FileNotFoundError:
        filesystem.invalidate_cache(path)  # HfFileSystem also caches that a repository or revision is missing
        raise
    if info["type"] == "directory":
        raise IsADirectoryError(errno.EISDIR, "Is a directory")
    return convert_stat(filesystem, {**info, "name": path})


@contextmanager
def open_stream(uri: str, byte_range: range | None = None) -> Iterator[tuple[FileStat, Iterator[bytes]]]:
    """Open `uri` or its `byte_range`, and yield the whole file's stat and an iterator over blocks."""
    filesystem, path = resolve_filesystem(uri)
    # HfFileSystem would take the size of an opened file from its listing cache.
    stat = stat_file(uri) if get_scheme(uri) == "hf" else None
    options = {"size": stat.size} if stat else {}
    if byte_range is not None:
        data = filesystem.cat_file(path, start=byte_range.start, end=byte_range.stop, **options)
        yield stat_file(uri), iter([data])
        return
    with filesystem.open(path, "rb", cache_type="none", **options) as file:
        yield stat or stat_file(uri), iter(lambda: file.read(4 * BLOCK_BYTES), b"")


def list_entries(directory: str) -> dict[str, Mapping[str, Any]]:
    """Return fsspec's `info` for each file and subdirectory of `directory`, by name."""
    filesystem, path = resolve_filesystem(directory)
    entries = filesystem.ls(path, detail=True, **get_refresh_options(directory))
    children = [info for info in entries if info["name"].strip("/") != path.strip("/")]
    return {info["name"].rstrip("/").rpartition("/")[2]: info for info in children}
