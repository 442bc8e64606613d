"""Files on a local or mounted disk."""

import errno
import os
import stat
from typing import BinaryIO

from earsift.storage.streams import FileStat
from earsift.storage.uris import to_system_path


def convert_stat(stat_result: os.stat_result) -> FileStat:
    """Convert `stat_result` to a FileStat. Raises OSError unless it describes a regular file."""
    if stat.S_ISDIR(stat_result.st_mode):
        raise IsADirectoryError(errno.EISDIR, "Is a directory")
    if not stat.S_ISREG(stat_result.st_mode):  # reading a pipe or a device may never end
        raise OSError(errno.EINVAL, "Not a regular file")
    return FileStat(stat_result.st_size, f"{stat_result.st_size}-{stat_result.st_mtime_ns}")


def stat_file(uri: str) -> FileStat:
    """Return the size and version of the regular file `uri`."""
    return convert_stat(os.stat(to_system_path(uri)))


def open_file(uri: str) -> tuple[BinaryIO, FileStat]:
    """Open the regular file `uri` for reading, and return it with its size and version."""
    stat_file(uri)  # rejects pipes and devices without opening them
    file = open(to_system_path(uri), "rb", opener=_open_nonblocking)  # noqa: SIM115
    try:
        return file, convert_stat(os.fstat(file.fileno()))
    except OSError:
        file.close()
        raise


def _open_nonblocking(path: str, flags: int) -> int:
    """Open `path` without blocking, even if it was replaced by a pipe after it was checked."""
    return os.open(path, flags | os.O_NONBLOCK)
