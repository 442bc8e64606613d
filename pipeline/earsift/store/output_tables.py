"""The tables that `classify --out` writes, and whether they come from one run.

The results file and its NAME.segments and NAME.utterances files have the same hash in their Parquet footers.
"""

import os

import pyarrow.parquet as pq

from earsift import storage
from earsift.storage.tables import detect_corruption
from earsift.storage.write import get_modification_time

RUN_HASH_KEY = b"earsift-run-digest"
# Tolerance for modification times, whose order may change if a directory is copied without timestamps.
_MAX_COPY_DELAY_S = 0.1


def get_interval_table_url(results_url: str, kind: str) -> str:
    """Return the URL of the table of `kind`, segments or utterances, that accompanies `results_url`."""
    stem, extension = os.path.splitext(results_url)
    return f"{stem}.{kind}{extension}"


def is_from_same_run(results_url: str, intervals_url: str) -> bool:
    """Return whether one run of `classify` wrote the Parquet files `results_url` and `intervals_url`."""
    run_hashes = {_read_run_hash(results_url), _read_run_hash(intervals_url)}
    if run_hashes != {None}:
        return len(run_hashes) == 1
    # Releases up to 0.3.0 wrote no hash, but always wrote the results file first.
    results_time = get_modification_time(results_url)
    intervals_time = get_modification_time(intervals_url)
    return (
        results_time is None or intervals_time is None or results_time <= intervals_time + _MAX_COPY_DELAY_S
    )


def _read_run_hash(url: str) -> bytes | None:
    with storage.open_reader(url) as file, detect_corruption(url):
        return (pq.read_metadata(file).metadata or {}).get(RUN_HASH_KEY)
