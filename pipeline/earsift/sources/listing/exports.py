"""Detection of exports among the listed files of a directory or bucket prefix.

An export is the output of `earsift export`: audio clips, tar shards or label tracks, and their tables.
"""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earsift.arrays import BoolArray
from earsift.sources.listing.inputs import Input
from earsift.storage import export_files
from earsift.storage.export_files import AUDIOFOLDER_TABLE, EXPORT_FILE_PREFIX, STAGING_PATTERN
from earsift.storage.uris import join

_CANDIDATE_PATTERN = rf"/(?:{EXPORT_FILE_PREFIX}[^/]*|{AUDIOFOLDER_TABLE})$"


def find_export_files(source: Input, uris: list[str]) -> BoolArray:
    """Return a mask of the `uris` that are exported files, except those that `source` selects explicitly.

    `source` selects them explicitly if it is a file or a list, if its root is the export's directory, or if
    the last component of its pattern contains `EXPORT_FILE_PREFIX`.
    """
    if source.kind in ("file", "list"):
        return np.zeros(len(uris), bool)
    uri_array = pa.array(uris, pa.string())
    is_export = np.array(pc.match_substring_regex(uri_array, STAGING_PATTERN), bool)
    if EXPORT_FILE_PREFIX in source.pattern.rpartition("/")[2]:
        return is_export

    is_candidate = np.array(pc.match_substring_regex(uri_array, _CANDIDATE_PATTERN), bool) & ~is_export
    indices_by_directory: dict[str, dict[str, int]] = defaultdict(dict)
    for index in np.flatnonzero(is_candidate).tolist():
        directory, _, name = uris[index].rpartition("/")
        indices_by_directory[directory][name] = index
    indices_by_directory.pop(source.root.removesuffix("/"), None)

    for directory, index_by_name in indices_by_directory.items():
        names = export_files.CLIPS.select_exported(directory, index_by_name)
        table_url = join(directory, AUDIOFOLDER_TABLE)
        if names and AUDIOFOLDER_TABLE in index_by_name and export_files.is_audiofolder_table(table_url):
            names.add(AUDIOFOLDER_TABLE)
        names |= export_files.SHARDS.select_exported(directory, index_by_name)
        names |= export_files.TRACKS.select_exported(directory, index_by_name)
        is_export[[index_by_name[name] for name in names]] = True
    return is_export
