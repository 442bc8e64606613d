"""Detection of directories and files that still have rows but no longer exist."""

from bisect import bisect_left
from collections import Counter, deque

import numpy as np
import pyarrow as pa

from earsift import storage
from earsift.sources.archives.formats import is_archive
from earsift.storage.uris import get_scheme, is_web

_MAX_SEARCH_COST = 20_000  # in existence checks of a local path
_REMOTE_CHECK_COST = 200
_AFTER_SLASH = chr(ord("/") + 1)  # `path + _AFTER_SLASH` sorts after every URI below `path`


def count_rows_by_missing_path(entries: pa.Table) -> Counter[str]:
    """Return the number of rows below each topmost directory or file of `entries` that does not exist.

    The search is breadth first and its cost is bounded, because inputs are near the root of the tree.
    Web URLs and remote loose files are not checked.
    """
    entries = entries.sort_by("uri")
    uris = entries["uri"].to_pylist()
    cumulative_rows = np.cumsum([0, *entries["rows"].to_pylist()])
    is_archive_uri = is_archive(entries["uri"])
    row_counts = Counter[str]()
    cost = 0
    # Each item is the length of a parent directory's path, and the range of its unvisited `uris`.
    queue = deque([(1, 0, len(uris))] if uris else [])
    while queue and cost < _MAX_SEARCH_COST:
        parent_length, start, stop = queue.popleft()
        uri = uris[start]
        is_remote = bool(get_scheme(uri))
        scheme_length = len(f"{get_scheme(uri)}://") if is_remote else 0
        slash_index = uri.find("/", max(parent_length, scheme_length))
        is_file = slash_index < 0
        path = uri if is_file else uri[:slash_index]
        path_stop = start + 1 if is_file else bisect_left(uris, path + _AFTER_SLASH, start, stop)
        if path_stop < stop:
            queue.append((parent_length, path_stop, stop))
        if is_web(uri) or (is_remote and is_file and not is_archive_uri[start]):
            cost += 1
            continue

        cost += _REMOTE_CHECK_COST if is_remote else 1
        is_bucket = parent_length <= scheme_length
        try:
            exists = is_bucket or (storage.exists(path) if is_file else storage.is_directory(path))
        except storage.READ_ERRORS:
            break
        if not exists:
            row_counts[path] = int(cumulative_rows[path_stop] - cumulative_rows[start])
        elif not is_file:
            queue.append((slash_index + 1, start, path_stop))
    return +row_counts  # without the zero counts
