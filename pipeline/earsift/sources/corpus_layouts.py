"""Path conventions of speech corpora: the `clips/` directory of Common Voice and the `wav.scp` of Kaldi."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from earsift import storage
from earsift.errors import UsageError
from earsift.sources.tables import is_common_voice_header
from earsift.storage.uris import escape_name, get_file_name, is_local, to_absolute_uri

_CLIPS_PREFIX = "clips/"
_MAX_LOCAL_PROBES = 100
_MAX_REMOTE_PROBES = 3
_SCP_NAME = re.compile(r"\.scp$|wav[._]scp", re.IGNORECASE)
# An ID followed by an absolute path, a URL or a command. Other lines could be file names with spaces.
_UNAMBIGUOUS_SCP_LINE = re.compile(r"[^\s/,;]+\s+(?:/.*|\w+://.*|.*\s.*\|)")
_ARCHIVE_OFFSET = re.compile(r"\.ark:\d+(?:\[.*\])?$")


def find_clips_prefix(header: Sequence[str], paths: Iterable[str], table_uri: str) -> str:
    """Return "clips/" if the bare file names in `paths` are in that directory beside the table, else ""."""
    is_common_voice = is_common_voice_header(header)
    if not is_common_voice and not is_local(table_uri):
        return ""  # each probe would cost a request
    file_names = [path for path in paths if _is_bare_file_name(path)]
    prefixes = [_CLIPS_PREFIX, ""] if is_common_voice else ["", _CLIPS_PREFIX]
    return _find_prefix(file_names, prefixes, table_uri)


def add_clips_prefix(path: str, prefix: str) -> str:
    """Prepend the result of `find_clips_prefix` to `path` if it is a bare file name."""
    return prefix + path.strip() if prefix and _is_bare_file_name(path) else path


def has_scp_name(uri: str) -> bool:
    """Return whether `uri` is named like a Kaldi script file."""
    return _SCP_NAME.search(get_file_name(uri)) is not None


def has_scp_lines(lines: Sequence[str]) -> bool:
    """Return whether all `lines` have the form of a Kaldi `wav.scp` entry and cannot be plain paths."""
    return bool(lines) and all(map(_UNAMBIGUOUS_SCP_LINE.fullmatch, lines))


def parse_wav_scp(lines: Iterable[tuple[int, str]], name: str) -> Iterator[tuple[str, str]]:
    """Yield the recording ID and the path of each of the numbered `lines` of a Kaldi `wav.scp`.

    Raise UsageError for a command or an archive offset. A command is never run.
    """
    for line_number, line in lines:
        location = f"{name}, line {line_number}"
        recording_id, *remainder = line.split(maxsplit=1)
        if not remainder:
            raise UsageError(f"{location}: each line of a Kaldi wav.scp must have a recording ID and a path")
        path = remainder[0]
        if path.endswith("|") or path.startswith("|"):
            # The arguments are not shown, because they may include a password.
            program = path.strip("| \t").partition(" ")[0]
            raise UsageError(
                f"{location}: the Kaldi wav.scp entry {recording_id!r} is a command ({program} ... |), and "
                "earsift does not run commands; replace it with the path of the audio file"
            )
        if _ARCHIVE_OFFSET.search(path):
            raise UsageError(
                f"{location}: the Kaldi wav.scp entry {recording_id!r} is an offset into an archive "
                f"({path}), which is not supported; extract the audio with wav-copy"
            )
        yield recording_id, path


def find_scp_prefix(paths: Iterable[str], scp_uri: str) -> str:
    """Return the prefix that makes the relative `paths` of a `wav.scp` resolve from `scp_uri`.

    Kaldi resolves paths from the working directory, which in a recipe is two levels above `data/SET/wav.scp`.
    """
    prefixes = ["", "../../"]
    if is_local(scp_uri):
        prefixes.insert(0, os.path.join(escape_name(os.getcwd()), ""))
    return _find_prefix([path for path in paths if is_relative_path(path)], prefixes, scp_uri)


def is_relative_path(path: str) -> bool:
    """Return whether `path` is neither absolute nor a URL."""
    return is_local(path) and not path.startswith(("/", "~"))


def _is_bare_file_name(path: str) -> bool:
    return bool(path.strip()) and "/" not in path and "\\" not in path


def _find_prefix(paths: Sequence[str], prefixes: Sequence[str], table_uri: str) -> str:
    """Return the first of `prefixes` under which a probed path of `paths` exists, or else `prefixes[0]`."""
    max_probes = _MAX_LOCAL_PROBES if is_local(table_uri) else _MAX_REMOTE_PROBES
    for prefix in prefixes:
        if any(
            _is_file(to_absolute_uri(prefix + path.strip(), base_uri=table_uri))
            for path in paths[:max_probes]
        ):
            return prefix
    return prefixes[0]


def _is_file(uri: str) -> bool:
    try:
        storage.stat_file(uri)
    except OSError, ValueError:  # ValueError: the path contains a null character
        return False
    return True
