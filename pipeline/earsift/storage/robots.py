"""The X-Robots-Tag response header, with which a publisher opts a file out of indexing and training."""

import os
import re
from collections.abc import Iterable

DIRECTIVES_VARIABLE = "EARSIFT_DISALLOWED_DIRECTIVES"
DEFAULT_DIRECTIVES = "noai,noimageai,noindex,noimageindex"  # img2dataset's defaults
_MATCHING_USER_AGENTS = ("earsift", "*")
_USER_AGENT_PREFIX = re.compile(r"\s*([a-z*][\w.*-]*)\s*:")
# These have the form `name: value`, like a user-agent prefix.
_DIRECTIVES_WITH_VALUES = ("max-image-preview", "max-snippet", "max-video-preview", "unavailable_after")


def get_disallowed_directives() -> list[str]:
    """Return the directives that exclude a file: those in DIRECTIVES_VARIABLE if set, else the defaults."""
    return sorted(set(_split_directives(os.environ.get(DIRECTIVES_VARIABLE, DEFAULT_DIRECTIVES).lower())))


def find_disallowed_directive(headers: Iterable[tuple[str, str]]) -> str | None:
    """Return a directive in `headers`, which are (name, value) pairs, that excludes the response's body."""
    values = [value for name, value in headers if name.lower() == "x-robots-tag"]
    if not values:
        return None
    directives = {directive for value in values for directive in _parse_directives(value)}
    disallowed = set(get_disallowed_directives())
    if "noindex" in disallowed:
        disallowed.add("none")  # short for "noindex, nofollow"
    return min(directives & disallowed, default=None)


def _parse_directives(header_value: str) -> list[str]:
    """Return the directives that apply to earsift. A user-agent prefix applies up to the next prefix."""
    directives: list[str] = []
    applies = True
    for item in re.split("[,;]", header_value.lower()):
        prefix = _USER_AGENT_PREFIX.match(item)
        if prefix and prefix[1] not in _DIRECTIVES_WITH_VALUES:
            applies = prefix[1] in _MATCHING_USER_AGENTS
            item = item[prefix.end() :]
        if applies and ":" not in item:
            directives += _split_directives(item)
    return directives


def _split_directives(text: str) -> list[str]:
    return re.findall(r"[\w-]+", text)
