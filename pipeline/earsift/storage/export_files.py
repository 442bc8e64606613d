"""Which files in a directory belong to an export.

An export writes the names of its data files to a hidden text file, the inventory, before it moves them from
its staging directory to the destination. Releases up to 0.3.0 wrote no inventory: their files are recognized
from the export's table or manifest, and their tar shards by the first member. A file is never treated as
exported because of its name alone.
"""

import gzip
import io
import posixpath
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pyarrow.parquet as pq

from earsift.storage import read
from earsift.storage.overwrite import match_prefix, read_head
from earsift.storage.uris import join

EXPORT_FILE_PREFIX = "earsift-"  # of the names of exported files
SKIPPED_ROWS_TABLE = (
    EXPORT_FILE_PREFIX + "left-out.csv"
)  # lists the rows that could not be exported, with the error
TRACK_TABLE = EXPORT_FILE_PREFIX + "index.csv"  # maps each Audacity label track to its recording
AUDIOFOLDER_TABLE = "metadata.parquet"
AUDIOFOLDER_KEY = b"earsift-export"  # in the schema metadata of AUDIOFOLDER_TABLE
MANIFEST_AUDIO_SUFFIX = ".audio"  # appended to a manifest's path to name the directory of its clips
STAGING_PATTERN = rf"/\.{EXPORT_FILE_PREFIX}[^/]+/[0-9a-f]{{32}}/"  # occurs in the path of every staged file

_SHARD_HEAD_BYTES = 4 * tarfile.BLOCKSIZE  # the first header, with a PAX extension


@dataclass(frozen=True)
class ExportFileKind:
    """A kind of exported data file: tar shards, FLAC clips or Audacity label tracks."""

    name: str
    pattern: str  # a regular expression for the part of a file name after EXPORT_FILE_PREFIX
    # Maps a directory that has no inventory and candidate file names to the names that an export wrote.
    select_without_inventory: Callable[[str, Collection[str]], set[str]]
    has_exported_content: Callable[[str], bool]  # whether the file at a URL starts like an exported one

    @property
    def inventory_name(self) -> str:
        """The name of the file that lists an export's files of this kind."""
        return f".{EXPORT_FILE_PREFIX}{self.name}.inventory"

    def matches_name(self, name: str) -> bool:
        """Return whether the file `name` matches EXPORT_FILE_PREFIX followed by `pattern`."""
        return re.fullmatch(EXPORT_FILE_PREFIX + self.pattern, name) is not None

    def read_inventory(self, directory: str) -> set[str] | None:
        """Return the names in the inventory of `directory`, or None if it has no inventory."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return set(read.read_bytes(join(directory, self.inventory_name)).decode(errors="replace").split())
        return None

    def select_exported(self, directory: str, names: Iterable[str]) -> set[str]:
        """Return the subset of `names` that are exported files of this kind in `directory`."""
        candidates = set(filter(self.matches_name, names))
        if not candidates:
            return candidates
        inventory = self.read_inventory(directory)
        if inventory is None:
            return self.select_without_inventory(directory, candidates)
        return candidates & inventory


def is_audiofolder_table(url: str) -> bool:
    """Return whether `url` is the metadata table of an export in the `audiofolder` format."""
    with suppress(FileNotFoundError, IsADirectoryError, ValueError), read.open_reader(url) as file:
        return AUDIOFOLDER_KEY in (pq.read_schema(file).metadata or {})
    return False


is_skipped_rows_table = match_prefix('"uri","member","id","rows","error"\n')
is_track_table = match_prefix('"labels","uri","member","id"\n')


def _is_shard(url: str) -> bool:
    """Return whether the tar file `url` starts with a FLAC file named by a row ID with mtime 0."""
    with suppress(FileNotFoundError, IsADirectoryError, PermissionError, tarfile.TarError):
        head = io.BytesIO(read_head(url, _SHARD_HEAD_BYTES))
        with tarfile.TarFile(fileobj=head) as archive:
            member = archive.next()
        if member is not None and member.mtime == 0:
            return re.fullmatch(r"[0-9a-f]{24}[^./]*\.flac", member.name) is not None
    return False


def _select_shards(directory: str, names: Collection[str]) -> set[str]:
    is_shard = read.prefetch_items(_is_shard, map(partial(join, directory), names))
    return {name for name, is_exported in zip(names, is_shard, strict=True) if is_exported}


def _select_clips(directory: str, names: Collection[str]) -> set[str]:
    table_url = join(directory, AUDIOFOLDER_TABLE)
    if is_audiofolder_table(table_url):
        with read.open_reader(table_url) as file:
            file_names = pq.ParquetFile(file).read(["file_name"])["file_name"]
        return set(names).intersection(file_names.to_pylist())
    if directory.endswith(MANIFEST_AUDIO_SUFFIX):
        manifest_url = directory.removesuffix(MANIFEST_AUDIO_SUFFIX)
        # A manifest also lists source files, which may be the clips of another export and must not match.
        pattern = rf'{re.escape(MANIFEST_AUDIO_SUFFIX)}/({EXPORT_FILE_PREFIX}[^"/]+)"'
        return _find_references(manifest_url, pattern).intersection(names)
    return set()


def _select_tracks(directory: str, names: Collection[str]) -> set[str]:
    return _find_references(join(directory, TRACK_TABLE), rf'^"({EXPORT_FILE_PREFIX}[^"]+)",').intersection(
        names
    )


def _find_references(url: str, pattern: str) -> set[str]:
    """Return the group of every match of `pattern` in the lines of `url`, which may be gzipped or absent."""
    expression = re.compile(pattern.encode())
    references: set[str] = set()
    unreadable_errors = (FileNotFoundError, IsADirectoryError, EOFError, gzip.BadGzipFile, zlib.error)
    with suppress(*unreadable_errors), read.open_reader(url) as file:
        is_gzipped = posixpath.splitext(url)[1].lower() == ".gz"
        for line in gzip.GzipFile(fileobj=file) if is_gzipped else file:
            references.update(name.decode(errors="replace") for name in expression.findall(line))
    return references


# 0.2.0 numbered its shards. Later releases name a shard by a digest.
SHARDS = ExportFileKind("shards", r"(\d{6}|[0-9a-f]{16})\.tar", _select_shards, _is_shard)
# A clip's name is a recording ID, an optional interval suffix and, since 0.3.0, a hash.
CLIPS = ExportFileKind(
    "clips", r"[0-9a-f]{24}(-[^.]+-\d+)?(-[0-9a-f]{8})?\.flac", _select_clips, match_prefix("fLaC")
)
# Audacity saves label tracks in the same format, so content cannot identify an exported track.
TRACKS = ExportFileKind("tracks", r"[0-9a-f]{24}\.txt", _select_tracks, lambda _: False)
