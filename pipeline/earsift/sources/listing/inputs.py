"""Resolving input arguments into files, directories, globs and lists."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earsift import storage
from earsift.arrays import BoolArray
from earsift.errors import UnreadableInputError, UsageError, describe_error
from earsift.redaction import strip_login
from earsift.storage import read
from earsift.storage.uris import (
    add_hash_fragment,
    escape_name,
    get_identity_uri,
    get_scheme,
    is_web,
    join,
    to_absolute_uri,
)

WILDCARD_PATTERN = re.compile(r"[*?\[]")


@dataclass(frozen=True)
class Input:
    """One input argument: a file, a directory, a glob or a list of files."""

    name: str  # the URI, without the secret query parameters of a signed URL
    kind: Literal["file", "folder", "glob", "list"]
    pattern: str = ""  # for a glob, the part of `name` from the first component that has a wildcard
    url: str = field(default="", repr=False)  # for a file or a list, the URL to request, with any signature
    is_stdin: bool = False  # a list on standard input, named "-" in the working directory
    spool_url: str = ""  # for a list, the URL of its temporary JSON Lines copy, if any; see `spool`

    @property
    def root(self) -> str:
        """The URI of the file, or of the directory that contains every file of this input."""
        if not self.pattern:
            return self.name
        return self.name[: -len(self.pattern) - 1] or "/"

    def match_uris(self, uris: pa.Array | pa.ChunkedArray) -> BoolArray:
        """Return a mask of the `uris` that a listing of this input would contain if they existed.

        The mask is all false for a list, whose entries cannot be derived from its name.
        """
        if self.kind == "list":
            return np.zeros(len(uris), bool)
        if self.kind == "file":
            is_in_root = pc.equal(uris, self.name)
        else:
            is_in_root = pc.starts_with(uris, join(self.root, ""))
        is_match = np.array(is_in_root.to_pylist(), bool)
        if self.pattern:
            is_match[is_match] = [self.match_file(uri) for uri in uris.filter(is_in_root).to_pylist()]
        return is_match

    def match_file(self, uri: str) -> bool:
        """Return whether `pattern` matches `uri`, a file below `root`, or one of its parent directories."""
        return not self.pattern or self._regex.match(uri) is not None

    def can_match_below(self, directory: str) -> bool:
        """Return whether `pattern` could match a file below `directory`, a subdirectory of `root`."""
        names = directory[len(join(self.root, "")) :].split("/")
        pattern_components = self.pattern.split("/") if self.pattern else []
        for name, component in zip(names, pattern_components, strict=False):
            if component == "**":
                break
            if not fnmatchcase(name, component):
                return False
        return True

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        from fsspec.utils import glob_translate

        # "**" is recursive only as a whole component.
        pattern = "/".join(
            component if component == "**" else re.sub(r"\*+", "*", component)
            for component in self.pattern.split("/")
        )
        root = re.escape(join(self.root, ""))
        return re.compile(f"{root}(?:{glob_translate(pattern)}|{glob_translate(pattern + '/**')})")


def resolve_inputs(inputs: Sequence[str], lists: Sequence[str] = ()) -> list[Input]:
    """Return an Input for each distinct path, URL or glob in `inputs` and each list file in `lists`."""
    arguments = [(os.fspath(location), False) for location in inputs]
    arguments += [(os.fspath(location), True) for location in lists]

    def resolve_argument(argument: tuple[str, bool]) -> Input:
        location, is_list = argument
        return _resolve_input(location, is_list=is_list)

    map_function = read.prefetch_items if any(get_scheme(location) for location, _ in arguments) else map
    sources = list(dict.fromkeys(map_function(resolve_argument, arguments)))
    name_counts = Counter((source.name, source.kind) for source in sources)
    return [
        _disambiguate_input(source) if name_counts[source.name, source.kind] > 1 else source
        for source in sources
    ]


def check_inputs_accessible(inputs: Sequence[Input]) -> None:
    """Raise the error of `resolve_inputs` if this process, such as a worker, cannot access `inputs`."""
    for source in inputs:
        if not source.is_stdin:
            _resolve_input(source.url or source.name, is_list=source.kind == "list")


def list_candidate_inputs(location: str, *, include_glob: bool) -> list[Input]:
    """Return every Input that `location` could have resolved to, for an input that may no longer exist."""
    uri = get_identity_uri(parse_user_uri(os.fspath(location)))
    sources = [Input(uri, "file"), Input(uri, "folder"), Input(uri, "list")]
    if include_glob and WILDCARD_PATTERN.search(uri) and not is_web(uri):
        sources.append(_parse_glob(uri))
    return sources


def parse_user_uri(location: str) -> str:
    """Return the canonical URI of `location`, a path or URL from the user."""
    if not location:
        raise UsageError("a path is empty")
    if strip_login(location) != location:
        raise UsageError(
            f"{location}: a login in a URL would be saved with the results; "
            "put it in ~/.netrc, the AWS environment variables or fsspec's configuration"
        )
    uri = to_absolute_uri(location)
    return uri if get_scheme(uri) else escape_name(uri)


def _disambiguate_input(source: Input) -> Input:
    """Give `source` a distinct name from other URLs that differ only in their secrets."""
    url = add_hash_fragment(source.url)
    return replace(source, name=get_identity_uri(url), url=url)


def _resolve_input(location: str, *, is_list: bool) -> Input:
    uri = parse_user_uri(location)
    if is_list and location == "-":
        return Input(uri, "list", url=uri, is_stdin=True)
    try:
        if not is_list and storage.is_directory(uri):
            return Input(uri, "folder")
        try:
            storage.stat_file(uri)
        except FileNotFoundError, PermissionError:  # S3 may return 403 for a missing key
            if is_list or is_web(uri) or not WILDCARD_PATTERN.search(location):
                raise
            glob_input = _parse_glob(uri)
            if not storage.is_directory(glob_input.root):
                raise
            return glob_input
    except OSError as error:
        raise UnreadableInputError(f"cannot read {escape_name(location)}: {describe_error(error)}") from None
    return Input(get_identity_uri(uri), "list" if is_list else "file", url=uri)


def _parse_glob(uri: str) -> Input:
    """Split `uri` into a root and a pattern. A component that names an existing directory is literal."""
    components = uri.split("/")
    literal_count = 1
    while literal_count < len(components) - 1:
        has_wildcard = WILDCARD_PATTERN.search(components[literal_count])
        if has_wildcard and not storage.is_directory("/".join(components[: literal_count + 1])):
            break
        literal_count += 1
    return Input(uri, "glob", "/".join(components[literal_count:]))
