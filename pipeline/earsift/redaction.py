"""Removal of logins, signatures and tokens from URLs.

`redact` is for URLs and log messages. It defines the `uri`, and therefore the `id`, of a remote recording,
so it must not change a URL that contains no secret. `redact_prose` is for transcripts and other natural
language, where a URL may be joined to the surrounding words without spaces.
"""

import hashlib
import re
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

_SCHEME = r"[a-z][a-z0-9+]{1,20}://"
_HOST = r"(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[\w:]+\]|[\w-]+(?=:\d))(?::\d+)?"
# Passwords often contain unescaped / # ? and @. The text after the colon therefore decides whether the URL
# starts with user:password or with host:port.
_LOGIN = re.compile(
    rf"""\b(?P<scheme>{_SCHEME})(?:
        (?P<user>[^/?\#:\[\s]*):(?!\d*(?:[/?\#\s'",;)]|:?$|:\s))  # the colon is not followed by a port
            (?:(?:(?!://).){{0,300}}?@(?={_HOST}/) | [^/?\#\n]*@ | (?:(?!://).){{0,300}}?@)
      | (?P<bare>(?!localhost)[\w-]*):\d*[/?\#][^/\s]*@(?={_HOST}/)  # a password that starts like a port
      | (?P<token>[^/?\#:\s]*)@
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_URL = re.compile(r"""(?P<path>://[^\s?#]*)(?P<suffix>[?#](?:[^\s'"]|['"](?=[\w%&=]))*)?""")

# There is no word boundary before the scheme, which may directly follow a word.
_PROSE_LOGIN = re.compile(
    rf"""(?P<scheme>{_SCHEME})(?P<login>(?:(?!://)\S){{1,300}}?)@
        (?={_HOST}|[\w-]+(?!\S{{0,300}}@))  # a host follows
        (?![^\s/]{{0,300}}@{_HOST}/)  # and this @ is not part of the password
    """,
    re.IGNORECASE | re.VERBOSE,
)
_PROSE_USER = re.compile(r"[\w.%+@~-]*")
_PROSE_TOKEN = re.compile(r"[\w%+=~-]+", re.ASCII)
_DOMAIN_NAME = re.compile(r"[^@]*\.(?:com|org|net|edu|gov|info|[a-z]{2})\b[^@]*", re.IGNORECASE)
_PORT = re.compile(r"\d*[/?#'\",;)]")
_HOST_WITH_PATH = re.compile(rf"{_HOST}/", re.ASCII)
_QUERY_CHARACTER = r"[\w%&=+/?#:;.~*!$@-]"
# A query ends at a comma or at a character that is not valid in a URL, unless another parameter follows.
_PROSE_URL = re.compile(
    rf"""(?P<path>://[^\s?\#]*)
        (?P<suffix>[?\#]{_QUERY_CHARACTER}*+(?:(?:(?!://)[^\s&])++&(?=[\w;-]+=){_QUERY_CHARACTER}*+)*)?""",
    re.ASCII | re.VERBOSE,
)
_SENTENCE_PUNCTUATION = ".;:!?*"

_NAME_PREFIX = r"(?:.*[-_.])?"
_SIGNATURE_NAME = re.compile(
    rf"x-(?:amz|goog|oss|cos|ms|bz)-.*|q-(?:sign.*|ak|key-time)|{_NAME_PREFIX}(?:sig|sign|pwd|pass|jwt)"
    r"|.*(?:signature|hmac|password|passwd|secret|credentials?|access_?key_?(?:id)?|api[-_]?key|accessid)"
    r"|.*(?:access|security|auth|session)[-_]?token|auth_key|authorization|hdnts|hdnea|policy|key-pair-id"
    r"|lsig|upsig|sigh|hdntl|wmsauthsign"
)
# Unlike a signature, a token may be the only part of the URL that identifies the file.
_TOKEN_NAME = re.compile(rf".*token_*|{_NAME_PREFIX}(?:auth|ticket|session(?:_?id)?)")
_HASH_PARAMETER_NAME = re.compile(
    r"key|hash|md5|h|st|verify"
)  # a token only if the URL has an expiry parameter
_EXPIRY_NAME = re.compile(r".*expires?(?:_at)?|exp(?:iry)?|e|ttl|valid(?:to|from|until)")
_AZURE_SAS_NAME = re.compile(r"s(?:[eiprstv]|ip|pr|rt|dd|es|k[a-z]{1,3})")
# These are also common parameters of web pages, as in ?policy=privacy.
_AMBIGUOUS_NAME = re.compile(rf"{_NAME_PREFIX}(?:sign|pass|policy|ticket|session|auth|key|hash|h|st|verify)")
# googlevideo.com URLs have an `itag` parameter. They include a proof-of-origin token and the client address.
_GOOGLEVIDEO_NAMES = ("pot", "ip")
_GOOGLEVIDEO_PATH = re.compile(r"/itag/\d|/sparams/|\.googlevideo\.com/")
_GOOGLEVIDEO_PATH_SECRET = re.compile(r"/(?:l?sig|signature|pot|ip)/[\w%=.:,~-]*[\w=-]", re.ASCII)
_PATH_SIGNATURE = re.compile(r"/(?:l?sig|signature)/(?P<value>[\w%=~-]+)(?=/|$)", re.ASCII)
_AKAMAI_PATH_TOKEN = re.compile(r"/(?=[\w-]+=)[!-.0-~]*?hmac=[\w%=~-]+", re.ASCII)

_FILE_EXTENSION = re.compile(r"\.(?!php|aspx?|jsp|cgi|ashx|do$|pl$)[a-z]\w{1,6}$|\.3g\w$", re.IGNORECASE)
_DIGIT_BEFORE_LETTER = re.compile(r"\d[A-Za-z]")
_MIN_RANDOM_LENGTH = 8
_MIN_KEY_LENGTH = 16
_MAX_URL_NESTING = 8


class _Parameter(NamedTuple):
    name: str  # percent-decoded and in lower case
    value: str | None  # None if there is no equals sign
    text: str  # as written in the URL


def redact(text: str, depth: int = 0) -> str:
    """Remove the secrets from each URL in `text`. URLs that differ only in signature give the same result.

    `depth` is the number of URLs that contain `text` as a parameter value.

    >>> redact("cannot read https://ann:se/cret@example.org/a.mp3?v=2&Expires=1&Signature=abc")
    'cannot read https://example.org/a.mp3?v=2'
    """
    if "://" not in text or depth > _MAX_URL_NESTING:
        return text
    return _URL.sub(partial(_redact_url, depth=depth), strip_login(text))


def redact_all(value: Any) -> Any:
    """Apply `redact` to every string in nested lists and dictionaries."""
    if isinstance(value, dict):
        return {redact_all(key): redact_all(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_all(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def redact_prose(text: str) -> str:
    """Remove the secrets from each URL in the natural-language `text`, preserving all other characters.

    >>> redact_prose("See (https://example.org/a.mp3?sig=abc), or https://example.org,ann@example.org.")
    'See (https://example.org/a.mp3), or https://example.org,ann@example.org.'
    """
    if "://" not in text:
        return text
    if "@" in text:
        text = _PROSE_LOGIN.sub(_strip_prose_login, text)
    return _PROSE_URL.sub(_redact_prose_url, text)


def strip_login(text: str) -> str:
    """Remove the login from each URL in `text`."""

    def strip_match(match: re.Match[str]) -> str:
        return _format_url_prefix(match["scheme"], match["user"] or match["bare"] or match["token"])

    return _LOGIN.sub(strip_match, text) if "@" in text else text


def compute_short_hash(secret: str) -> str:
    """Return the first 12 hexadecimal digits of the SHA-256 hash of `secret`."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()[:12]


def is_random_string(value: str) -> bool:
    """Return whether `value` alternates digits and letters like a generated key, unlike "Episode12"."""
    return len(value) >= _MIN_RANDOM_LENGTH and len(_DIGIT_BEFORE_LETTER.findall(value)) >= 2


def _format_url_prefix(scheme: str, user: str | None) -> str:
    """Return the text before the host. Except in HTTP and S3, `user` is an account or container name."""
    if user and not scheme.lower().startswith(("http", "s3")):
        return f"{scheme}{user}@"
    return scheme


def _strip_prose_login(match: re.Match[str]) -> str:
    """Remove a matched login, unless the match is a host name followed by text and an email address."""
    user, colon, password = match["login"].partition(":")
    has_path = _HOST_WITH_PATH.match(match.string, match.end()) is not None
    may_be_host = "." in user or user == "localhost"
    if not colon:
        is_login = _PROSE_TOKEN.fullmatch(user) is not None
    elif not _PROSE_USER.fullmatch(user):
        is_login = False
    elif _PORT.match(password):
        is_login = has_path and not may_be_host and password.count("/") < 2
    elif may_be_host:
        is_login = match["login"].isascii() and (has_path or not _DOMAIN_NAME.fullmatch(user))
    else:
        is_login = user.isascii() or has_path
    if not is_login:
        return match[0]
    scheme = match["scheme"]  # may include the end of the preceding word
    return scheme if "http" in scheme.lower() else _format_url_prefix(scheme, user)


def _redact_url(match: re.Match[str], depth: int) -> str:
    path = _strip_path_signatures(match["path"])
    if not match["suffix"]:
        return path
    suffix, tokens = _redact_suffix(match["suffix"], depth, in_prose=False)
    resource_path = path.removeprefix("://").partition("/")[2]
    if tokens and not suffix and not _FILE_EXTENSION.search(resource_path):
        # Only the tokens distinguish this file from the other files on the host.
        suffix = f"#{compute_short_hash(tokens)}"
    return path + suffix


def _redact_prose_url(match: re.Match[str]) -> str:
    matched_suffix = match["suffix"] or ""
    suffix = matched_suffix.rstrip(_SENTENCE_PUNCTUATION)
    punctuation = matched_suffix[len(suffix) :]
    redacted_suffix, _ = _redact_suffix(suffix, 0, in_prose=True)
    return _strip_path_signatures(match["path"]) + redacted_suffix + punctuation


def _strip_path_signatures(path: str) -> str:
    """Remove `/NAME/VALUE` signatures and Akamai `exp=...~hmac=...` segments from `path`."""
    if _GOOGLEVIDEO_PATH.search(path):
        path = _GOOGLEVIDEO_PATH_SECRET.sub("", path)
    if "sig" in path:
        path = _PATH_SIGNATURE.sub(lambda match: "" if is_random_string(match["value"]) else match[0], path)
    return _AKAMAI_PATH_TOKEN.sub("", path) if "hmac=" in path else path


def _redact_suffix(suffix: str, depth: int, *, in_prose: bool) -> tuple[str, str]:
    """Return the query and fragment in `suffix` without secrets, and the tokens removed from the query."""
    query, _, fragment = suffix.removeprefix("?").partition("#")
    safe_query, tokens = _redact_parameters(query, depth, in_prose=in_prose)
    safe_fragment, _ = _redact_parameters(fragment, depth, in_prose=in_prose)
    if safe_query == query and safe_fragment == fragment:
        return suffix, ""
    safe_suffix = f"?{safe_query}" if safe_query else ""
    if safe_fragment:
        safe_suffix += f"#{safe_fragment}"
    return safe_suffix, tokens


def _redact_parameters(query: str, depth: int, *, in_prose: bool) -> tuple[str, str]:
    """Return `query` without secrets, and its tokens as a sorted query string."""
    parameters = [_parse_parameter(text) for text in query.split("&")]
    signatures, tokens = _find_secrets(parameters)
    secrets = signatures | tokens
    if not secrets and "%" not in query and "://" not in query:
        return query, ""
    if in_prose and not any(map(_is_unambiguous_secret, secrets)):
        secrets = set()
    if secrets:
        secrets |= {
            parameter
            for parameter in parameters
            if _EXPIRY_NAME.fullmatch(parameter.name) or _AZURE_SAS_NAME.fullmatch(parameter.name)
        }
    safe_texts = [
        _redact_nested_url(parameter.text, depth) for parameter in parameters if parameter not in secrets
    ]
    return "&".join(safe_texts), "&".join(sorted(token.text for token in tokens - signatures))


def _parse_parameter(text: str) -> _Parameter:
    name, equals_sign, value = text.partition("=")
    return _Parameter(unquote(name).lower().removeprefix("amp;"), value if equals_sign else None, text)


def _find_secrets(parameters: list[_Parameter]) -> tuple[set[_Parameter], set[_Parameter]]:
    """Return the `parameters` that are signatures, and those that are tokens."""
    has_expiry = any(_EXPIRY_NAME.fullmatch(parameter.name) for parameter in parameters)
    is_googlevideo = any(parameter.name == "itag" for parameter in parameters)
    signatures = set()
    tokens = set()
    for parameter in parameters:
        name, value, _ = parameter
        if value is None:
            continue
        if _SIGNATURE_NAME.fullmatch(name) or (is_googlevideo and name in _GOOGLEVIDEO_NAMES):
            signatures.add(parameter)
        is_token = (
            _TOKEN_NAME.fullmatch(name)
            or (has_expiry and _HASH_PARAMETER_NAME.fullmatch(name))
            or (name == "key" and len(value) >= _MIN_KEY_LENGTH)
        )
        if is_token and not _FILE_EXTENSION.search(value):
            tokens.add(parameter)
    return signatures, tokens


def _is_unambiguous_secret(parameter: _Parameter) -> bool:
    value = parameter.value or ""
    if _AMBIGUOUS_NAME.fullmatch(parameter.name):
        return len(value) >= _MIN_KEY_LENGTH or is_random_string(value)
    return bool(value)


def _redact_nested_url(parameter: str, depth: int) -> str:
    """Redact the value of `parameter`, which is a URL in the case of a redirect service."""
    name, _, value = parameter.partition("=")
    decoded_value = unquote(value)
    safe_value = redact(decoded_value, depth + 1)
    return parameter if safe_value == decoded_value else f"{name}={quote(safe_value, safe='')}"
