"""S3 objects, accessed through s3fs's client.

Every response is validated, because a proxy may return its own HTML page with status 200.
"""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import fsspec

from earsift.storage import remote
from earsift.storage.retries import call_with_retries
from earsift.storage.streams import BLOCK_BYTES, FileStat

_MAX_SINGLE_READ_BYTES = 16 * BLOCK_BYTES


def get_filesystem() -> Any:
    """Return the S3FileSystem, with botocore's retries disabled unless the user has configured them."""
    user_options = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    # Nested retries by botocore, s3fs and `call_with_retries` would take minutes to fail.
    options = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 64, **user_options}
    return remote.resolve_filesystem("s3://", config_kwargs=options)[0]


def split_uri(uri: str) -> tuple[str, str]:
    """Return the bucket and key of `uri`."""
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


def _call_api(method: str, required_field: str, **parameters: Any) -> dict[str, Any]:
    filesystem = get_filesystem()
    response = filesystem.call_s3(method, filesystem.req_kw, **parameters)
    if required_field not in response:
        raise OSError(errno.EIO, f"The response did not come from an S3 server: it has no {required_field}")
    return response


def _call_object_api(uri: str, method: str, **parameters: Any) -> dict[str, Any]:
    bucket, key = split_uri(uri)
    return _call_api(method, "ETag", Bucket=bucket, Key=key, **parameters)


def convert_stat(size: int, fields: Mapping[str, Any]) -> FileStat:
    """Return the FileStat of an object of `size` bytes from the `fields` of a response or a listing item."""
    etag = fields.get("ETag", "").strip('"')
    return FileStat(size, f"{size}-{etag}", content_type=fields.get("ContentType"))


def stat_file(uri: str) -> FileStat:
    """Return the size and version of the object `uri`."""
    response = _call_object_api(uri, "head_object")
    return convert_stat(response["ContentLength"], response)


@contextmanager
def open_stream(uri: str, byte_range: range | None = None) -> Iterator[tuple[FileStat, Iterator[bytes]]]:
    """Request `uri` or its `byte_range`, and yield the whole object's stat and an iterator over blocks."""
    from fsspec.asyn import sync

    parameters = {"Range": f"bytes={byte_range.start}-{byte_range.stop - 1}"} if byte_range else {}
    response = _call_object_api(uri, "get_object", **parameters)
    size = int(response.get("ContentRange", "").rpartition("/")[2] or response["ContentLength"])
    loop = get_filesystem().loop
    body = response["Body"]

    def read_blocks() -> Iterator[bytes]:
        if response["ContentLength"] <= _MAX_SINGLE_READ_BYTES:
            yield sync(loop, body.read)
        else:
            yield from iter(lambda: sync(loop, body.read, BLOCK_BYTES), b"")

    try:
        yield convert_stat(size, response), read_blocks()
    finally:
        loop.call_soon_threadsafe(body.close)


def put_object(uri: str, data: bytes, **preconditions: str) -> None:
    """Write `data` to `uri`, subject to `preconditions` such as IfMatch."""
    _call_object_api(uri, "put_object", Body=data, **preconditions)


def list_pages(directory: str, name_prefix: str = "", **parameters: Any) -> Iterator[dict[str, Any]]:
    """Yield the pages of the keys below `directory` whose relative paths begin with `name_prefix`.

    A truncated page may be short or empty. Each request is retried separately.
    """
    bucket, key = split_uri(directory)
    parameters |= {"Bucket": bucket, "Prefix": f"{key}/{name_prefix}" if key else name_prefix}
    method = "list_objects_v2"
    used_cursors: set[str] = set()
    while True:
        page = call_with_retries(directory, partial(_call_api, method, "IsTruncated", **parameters))
        yield page
        if not page["IsTruncated"]:
            return
        parameters.pop("StartAfter", None)
        if cursor := page.get("NextContinuationToken"):
            parameters["ContinuationToken"] = cursor
        else:  # the server implements only version 1 of ListObjects
            method = "list_objects"
            cursor = _get_next_marker(page)
            parameters.pop("ContinuationToken", None)
            parameters["Marker"] = cursor
        if not cursor or cursor in used_cursors:
            raise OSError(
                errno.EIO, "The S3 listing is truncated but has no new continuation token or marker"
            )
        used_cursors.add(cursor)


def _get_next_marker(page: Mapping[str, Any]) -> str:
    keys = [item["Key"] for item in page.get("Contents", [])]
    prefixes = [item["Prefix"] for item in page.get("CommonPrefixes", [])]
    return page.get("NextMarker") or max(keys[-1:] + prefixes[-1:], default="")


def list_object_sizes(directory: str, **parameters: str) -> dict[str, int]:
    """Return the size of each object below `directory`, by relative path.

    If `parameters` include `Delimiter`, each subdirectory is one entry of size 0.
    """
    prefix_length = len(split_uri(f"{directory}/")[1])
    size_by_name: dict[str, int] = {}
    for page in list_pages(directory, **parameters):
        size_by_name |= {item["Key"][prefix_length:]: item["Size"] for item in page.get("Contents", [])}
        size_by_name |= {item["Prefix"][prefix_length:-1]: 0 for item in page.get("CommonPrefixes", [])}
    # Web consoles represent a directory as an empty object whose key ends in a slash.
    return {name: size for name, size in size_by_name.items() if name and not name.endswith("/")}
