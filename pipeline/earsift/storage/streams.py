"""File versions, and byte streams with a limit on decompression."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

BLOCK_BYTES = 1 << 20
FIRST_BLOCK_BYTES = 1 << 16  # small, because the first block may show that the file is not audio
MAX_COMPRESSION_RATIO = 100  # decompressed bytes per compressed byte
RATIO_EXEMPT_BYTES = 256 << 20  # smaller output has no ratio limit, because silence compresses 1000:1
DIGEST_VERSION_MARKER = "-sha256:"  # in the version of a file whose server sent no validator
ROBOTS_SUFFIX = ";x-robots-tag="  # followed by a directive, at the end of the version of a disallowed file


class FileStat(NamedTuple):
    """A file's size in bytes, version, support for range requests and MIME type.

    `version` is "SIZE-VALIDATOR". The validator is an ETag or a modification time, or empty if there is none.
    An X-Robots-Tag opt-out is appended to it, so adding or removing one invalidates rows and cached output.
    """

    size: int | None
    version: str
    seekable: bool = True
    content_type: str | None = None


def get_validator(version: str) -> str:
    """Return the ETag, modification time or digest in `version`, or an empty string."""
    return version.partition(ROBOTS_SUFFIX)[0].partition("-")[2]


def add_robots_directive(version: str, directive: str | None) -> str:
    """Return `version` with the X-Robots-Tag `directive` appended, if there is one."""
    return f"{version}{ROBOTS_SUFFIX}{directive}" if directive else version


def get_robots_directive(version: str) -> str | None:
    """Return the X-Robots-Tag directive that disallows this `version` of a file, if any."""
    return version.partition(ROBOTS_SUFFIX)[2] or None


def format_digest_version(size: int | None, sha256: str | None) -> str:
    """Return the version of a file that has no validator, from its `size` and hexadecimal `sha256`."""
    return f"{size}{DIGEST_VERSION_MARKER}{(sha256 or '')[:20]}"


class CorruptDataError(Exception):
    """The data was read successfully but is truncated or malformed, so a retry cannot succeed."""


class SizeLimitError(CorruptDataError):
    """The data exceeds a limit on its size or compression ratio."""


def iterate_blocks(read: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield the results of `read(block_size)` until one is empty. The first block is smaller."""
    block_size = FIRST_BLOCK_BYTES
    while block := read(block_size):
        yield block
        block_size = BLOCK_BYTES


def check_compression_ratio(
    decompressed_blocks: Iterable[bytes],
    get_compressed_size: Callable[[], int],
    exempt_bytes: int | None = None,
    declared_size: int = 0,
) -> Iterator[bytes]:
    """Yield `decompressed_blocks`, raising SizeLimitError if their compression ratio is too high.

    `get_compressed_size()` returns the number of input bytes consumed so far. The first `exempt_bytes` of
    output have no limit. `declared_size` is the decompressed size that a header states. It is checked only
    from the second block, so that the caller can detect the file type from the first.
    """
    exempt_bytes = exempt_bytes or RATIO_EXEMPT_BYTES
    yielded_bytes = 0
    for block in decompressed_blocks:
        min_output_size = yielded_bytes + len(block)
        if yielded_bytes:
            min_output_size = max(min_output_size, declared_size)
        if min_output_size > max(exempt_bytes, MAX_COMPRESSION_RATIO * get_compressed_size()):
            raise SizeLimitError(
                f"the data expands to over {MAX_COMPRESSION_RATIO} times its compressed size"
            )
        yielded_bytes += len(block)
        yield block
