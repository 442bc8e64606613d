"""Canonical URIs: each file is identified by one absolute path or URL."""

import os
import re
from urllib.parse import urljoin

from earsift.redaction import compute_short_hash, redact

_SCHEME_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+]+(?:::[A-Za-z0-9+]+)*)://")
# A surrogate that encodes an undecodable byte, or a backslash that would be read as an escape sequence.
_NEEDS_ESCAPE_PATTERN = re.compile(r"[\udc80-\udcff]|\\(?=x(?:5c|[89a-f][0-9a-f]))")
_ESCAPE_SEQUENCE_PATTERN = re.compile(rb"\\x(5c|[89a-f][0-9a-f])")


def escape_name(name: str) -> str:
    r"""Return the file or member `name` as valid Unicode, with each non-UTF-8 byte written as \xNN."""
    if name.isascii() and "\\" not in name:
        return name
    return _NEEDS_ESCAPE_PATTERN.sub(lambda match: f"\\x{ord(match[0]) & 0xFF:02x}", name)


def to_system_path(uri: str) -> str:
    """Return the operating system's path for the local `uri`. This is the inverse of `escape_name`."""
    if "\\" not in uri:
        return uri
    return os.fsdecode(_ESCAPE_SEQUENCE_PATTERN.sub(lambda match: bytes([int(match[1], 16)]), uri.encode()))


def get_scheme(uri: str) -> str:
    """Return the scheme of `uri` in lowercase, or an empty string for a local path."""
    match = _SCHEME_PATTERN.match(uri)
    return match[1].lower() if match else ""


def is_local(uri: str) -> bool:
    """Return whether `uri` is a path with no scheme."""
    return not get_scheme(uri)


def is_web(uri: str) -> bool:
    """Return whether `uri` is an HTTP or HTTPS URL."""
    return get_scheme(uri) in ("http", "https")


def get_identity_uri(url: str) -> str:
    """Return the value of the `uri` column for `url`, which excludes the signature of an HTTP URL.

    Other schemes have no query string: there, "?" is an ordinary character in a name.
    """
    return redact(url) if is_web(url) else url


def add_hash_fragment(url: str) -> str:
    """Return `url` with its hash as the fragment, which changes its `uri` value but not the request.

    This distinguishes URLs in which only a redacted token identifies the file.
    """
    return f"{url.partition('#')[0]}#{compute_short_hash(url)}"


def to_absolute_uri(location: str | os.PathLike[str], base_uri: str | None = None) -> str:
    """Return the canonical URI of `location`, a path or URL.

    A relative path is resolved against the directory of the file `base_uri`, or else the working directory.
    """
    location = os.fspath(location)
    if get_scheme(location):
        return _normalize_url(location)
    if base_uri is None:
        return os.path.abspath(os.path.expanduser(location))
    if is_web(base_uri):
        return urljoin(base_uri, location)
    if get_scheme(base_uri) and not os.path.isabs(location):
        base_scheme, _, base_path = base_uri.partition("://")
        return f"{base_scheme}://{os.path.normpath(os.path.join(os.path.dirname(base_path), location))}"
    return os.path.normpath(os.path.join(os.path.dirname(base_uri), os.path.expanduser(location)))


def _normalize_url(url: str) -> str:
    url_scheme = get_scheme(url)
    remainder = url.partition("://")[2]
    if url_scheme in ("file", "local"):
        return os.path.abspath(remainder)
    if url_scheme == "s3a":
        url_scheme = "s3"
    if not is_web(url):
        remainder = remainder.rstrip("/")
    return f"{url_scheme}://{remainder}"


def join(directory: str, *names: str) -> str:
    """Append `names` to `directory`, separated by slashes."""
    return "/".join((directory.removesuffix("/"), *names))


def get_file_name(uri: str) -> str:
    """Return the last component of the path of `uri`, without the query or fragment of an HTTP URL."""
    if is_web(uri):
        uri = re.split("[?#]", uri, maxsplit=1)[0]
    return uri.rpartition("/")[2]
