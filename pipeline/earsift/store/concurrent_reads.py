"""Concurrent reads of a store's files."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

_MAX_CONCURRENT_READS = 16


def read_concurrently[T](read_file: Callable[[str], T], names: Iterable[str]) -> Iterator[T]:
    """Yield `read_file(name)` for each of `names` in order. Threads hide a remote store's latency."""
    with ThreadPoolExecutor(_MAX_CONCURRENT_READS) as executor:
        yield from executor.map(read_file, names, buffersize=_MAX_CONCURRENT_READS)
