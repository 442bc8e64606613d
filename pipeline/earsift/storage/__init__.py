"""File access for local disks, S3, HTTP servers and other fsspec file systems.

Paths are literal and never expanded as globs. A transient failure is retried, and raises TransientError if it
persists. A permanent failure, such as a missing file, raises OSError.
"""

from earsift.storage.read import (
    READ_ERRORS,
    exists,
    get_revision,
    is_directory,
    list_file_sizes,
    list_names,
    open_file,
    open_reader,
    read_bytes,
    stat_file,
)
from earsift.storage.tables import get_table_metadata, read_json, read_table, serialize_json, serialize_table
from earsift.storage.uris import is_local, join, to_absolute_uri
from earsift.storage.write import (
    WriteConflictError,
    check_writable,
    copy,
    open_writer,
    remove,
    replace_if_unchanged,
    write_bytes,
)
