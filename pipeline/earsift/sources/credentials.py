"""Removal of credentials from metadata: cookies, authorization headers, keys, tokens and signed URLs.

A field is removed if its name denotes a credential, at any depth. All other fields are kept, and only the
secrets inside their strings are removed.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from earsift.redaction import is_random_string, redact, redact_prose

# The metadata fields that may hold a transcript, in decreasing order of precedence.
TRANSCRIPT_KEYS = ("text", "transcript", "transcription", "sentence", "normalized_text", "raw_text", "txt")
MAX_DEPTH = 32  # containers that are nested more deeply become None

# An RE2 expression for JSON text that may contain a credential. It is a fast filter for stored metadata, so
# it avoids the field names that yt-dlp always writes, such as `http_headers` and `extractor_key`.
CREDENTIAL_HINT = (
    r"(?i)(?:cookie|auth(?:oriz|[^a-z])|passw|passphrase|pwd|secret|token|credential|jwt|sessi|hls_?(?:aes|key)"
    r"|(?:api|access|private|cryption|aes|content|license|stream|signing|subscription)[_ -]?key|playlist_data"
    r"""|extra_param|request_data|rtmp_conn|signature)[\w.-]*\\*["'=:]"""
    r"""|["'](?:auth|sig|iv|x-[\w-]+)\\*["']|(?:sig\w*|hmac|pot|policy|hdn\w+|key)=|/(?:l?sig|signature|pot|ip)/"""
    r"|bearer |eyJ"
)

# Field names are matched in snake case. The last two lines are fields of yt-dlp.
_CREDENTIAL_NAME = re.compile(
    r"(?:(?:set|https?|request|session|auth|login|browser|raw|x)_)*cookies?(?:2|_?(?:jar|header|str|string))?"
    r"|(?:.*_)?(?:authorization(?:_header)?|auth_header|passwd|passphrase|pwd|secret|jwt|phpsessid|sessionid)"
    r"|.*password|x_.*(?:auth|token|key|signature|session).*"
    r"|(?:.*_)?(?:access|auth|oauth|api|bearer|refresh|id|session|security|csrf|xsrf|po)_?token"
    r"|(?:.*_)?(?:api|access|secret|private|(?:de|en)cryption|aes|hls|license|stream|signing|subscription)"
    r"_?key(?:_?id)?"
    r"|hls_aes(?:_.*)?|hls_media_playlist_data|extra_param_to_\w+_url"
    r"|request_data|rtmp_conn|signature_cipher"
)
# These names also denote harmless values, such as a word of a transcript or the time signature "4/4".
_AMBIGUOUS_NAME = re.compile(r"(?:.*_)?(?:token|auth|credentials?)|sig|signature")
_LOGIN_NAMES = ("auth", "credentials")
_HEADERS_NAME = re.compile(r"(?:.*_)?(?:http|request|response)_?headers")
# Sites use arbitrary header names for credentials, so only these headers are kept.
_SAFE_HEADER_NAME = re.compile(
    r"(?:accept|content|sec_fetch|sec_ch)(?:_.*)?|user_agent|referr?er|origin|host|range|connection|date|server"
    r"|cache_control|pragma|etag|last_modified|expires|location|dnt|te|vary|age|icy_.*|x_robots_tag"
)
_URL_NAME = re.compile(r"(?:.*_)?(?:ur[li]|link|href|src|path)s?")
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[\W_]+")

_ABSOLUTE_URL = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_SINGLE_URL = re.compile(r"[!-?A-~]+")  # printable ASCII without spaces or @
_RELATIVE_URL_PREFIX = "https://host/"
_AUTHORIZATION_VALUE = re.compile(
    r"(?:Bearer|OAuth) (?=\S*[\d=_])[\w.~+/=-]{8,}|Basic (?:[\w+/]{8,}==?|(?=\S*\d)[\w+/]{16,})", re.ASCII
)
_HEADER_LINE = re.compile(
    r"(?im)(?:^|(?<=['\"]))(?:(?:set-)?cookie: *[\w.-]+="
    r"|(?:proxy-)?authorization: *(?:bearer|basic|oauth|digest) "
    r"|x-[\w-]*(?:key|token|auth)[\w-]*:)[^\r\n'\"]*"
)
_JSON_WEB_TOKEN = re.compile(r"\beyJ[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*", re.ASCII)
# A field of truncated JSON or of a Python `repr`, whose value is a string or a flat container.
_SERIALIZED_FIELD = re.compile(
    r"""(?P<prefix>(?P<quote>["'])(?P<name>[\w.-]{1,64})(?P=quote)\s*:\s*)
        (?=(?P<value>"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|\{[^{}]*+\}?|\[[^\[\]]*+\]?))""",
    re.VERBOSE,
)
_MIN_TOKEN_LENGTH = 20


def remove_credentials(value: Any, name: str = "", depth: int = 0) -> Any:
    """Return a copy of `value` without credentials.

    `name` is the name of the field or column that holds `value`, and `depth` is its nesting level.

    >>> remove_credentials({"title": "Tides", "formats": [{"cookies": "SID=1", "abr": 128}]})
    {'title': 'Tides', 'formats': [{'abr': 128}]}
    """
    if isinstance(value, bytes):
        value = str(value)
    if isinstance(value, str):
        return _redact_string(value, name, depth)
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth >= MAX_DEPTH:
        return None
    if isinstance(value, Mapping):
        return {
            redact_prose(str(key)): remove_credentials(item, str(key), depth + 1)
            for key, item in value.items()
            if not is_credential(str(key), item, name) and not _is_cipher_parameter(key, value)
        }
    return [
        remove_credentials(item, name, depth + 1) for item in value if not _is_credential_pair(item, name)
    ]


def is_credential(name: str, value: Any, parent_name: str = "") -> bool:
    """Return whether the field `name` of the object `parent_name` holds a credential.

    A dotted `name`, such as the column "http_headers.Cookie", is a flattened path.
    """
    if value is None or isinstance(value, bool):
        return False
    full_name = _to_snake_case(name)
    if "." in name:
        parent_name, _, name = name.rpartition(".")
    name = _to_snake_case(name)
    if _HEADERS_NAME.fullmatch(_to_snake_case(parent_name)):
        # A header in a list may be an object with the fields `name` and `value`.
        return name not in ("name", "key", "value") and not _SAFE_HEADER_NAME.fullmatch(name)
    if _is_credential_name(name) or _is_credential_name(full_name):
        # A number under a name such as "cookie" is a word count or a class score.
        return not isinstance(value, int | float) or (name == "password" and isinstance(value, int))
    if not _AMBIGUOUS_NAME.fullmatch(name):
        return False
    if isinstance(value, str):
        is_one_word = value.isascii() and " " not in value
        return is_one_word and (len(value) >= _MIN_TOKEN_LENGTH or is_random_string(value))
    return name in _LOGIN_NAMES and isinstance(value, Mapping | list | tuple)


@lru_cache(4096)
def _to_snake_case(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name[-100:]).strip("_").lower()


@lru_cache(4096)
def _is_credential_name(name: str) -> bool:
    return _CREDENTIAL_NAME.fullmatch(name) is not None


def _is_cipher_parameter(name: Any, fields: Mapping[Any, Any]) -> bool:
    """Return whether `name` is the key or initialization vector of a cipher, rather than a musical key."""
    return name in ("key", "iv") and "key" in fields and "iv" in fields


def _is_credential_pair(item: Any, list_name: str) -> bool:
    """Return whether `item` is a name-value pair with a credential, as in a Parquet map or a HAR file."""
    if isinstance(item, Mapping) and "value" in item:
        name = item.get("name", item.get("key"))
        value = item["value"]
    elif isinstance(item, list | tuple) and len(item) == 2:
        name, value = item
        # In a list of word pairs, such as ["secret", "NOUN"], the first word is not a field name.
        is_word_pair = isinstance(item, list) and isinstance(value, str) and value.isalpha()
        if is_word_pair and "header" not in list_name.lower():
            return False
    else:
        return False
    return isinstance(name, str) and is_credential(name, value, list_name)


def _redact_string(text: str, name: str, depth: int) -> str:
    field_name = _to_snake_case(name)
    if field_name in TRANSCRIPT_KEYS:
        return redact_prose(text)
    if text.startswith(("{", "[")):
        text = _redact_serialized_value(text, name, depth)
    if _AUTHORIZATION_VALUE.fullmatch(text):
        return ""
    if ":" in text and not _ABSOLUTE_URL.match(text):
        text = _HEADER_LINE.sub("", text)
    if "eyJ" in text:
        text = _JSON_WEB_TOKEN.sub("", text)
    if "/" not in text and "?" not in text:
        return text
    has_url_name = _URL_NAME.fullmatch(field_name) is not None
    if _ABSOLUTE_URL.match(text):
        return redact(text) if has_url_name or _SINGLE_URL.fullmatch(text) else redact_prose(text)
    if has_url_name and "://" not in text:
        return redact(_RELATIVE_URL_PREFIX + text).removeprefix(_RELATIVE_URL_PREFIX)
    return redact_prose(text)


def _redact_serialized_value(text: str, name: str, depth: int) -> str:
    """Remove the credentials from an object that is stored as `text`, as in a CSV cell or a tag."""
    try:
        value = json.loads(text)
    except ValueError, RecursionError:
        return _redact_serialized_fields(text)
    safe_value = remove_credentials(value, name, depth + 1)
    return text if safe_value == value else json.dumps(safe_value, ensure_ascii=False)


def _redact_serialized_fields(text: str) -> str:
    """Replace the value of each credential field in `text`, which is not valid JSON, with an empty string."""
    pieces = []
    position = 0
    for field in _SERIALIZED_FIELD.finditer(text):
        if field.start() >= position and is_credential(field["name"], field["value"].strip("\"'")):
            pieces += [text[position : field.end()], '""']
            position = field.end("value")
    return "".join(pieces) + text[position:]
