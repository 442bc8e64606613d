"""Shared test helpers: running the installed command, reading stores, and writing archives."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

from earsift import storage
from earsift.store.layout import Store

BIN_DIRECTORY = Path(sys.executable).parent
NEURAL_SKIP_REASON = "training networks needs PyTorch; run make test EXTRAS=s3,tls,neural"


def run_earsift(*arguments, **options):
    """Run `earsift` with `arguments` and capture its output. `options` are passed to `subprocess.run`."""
    return subprocess.run(
        [BIN_DIRECTORY / "earsift", *map(str, arguments)], capture_output=True, text=True, **options
    )


def read_store_rows(store, kind="results"):
    """Return all rows of the table `kind` of `store`, in an order that is independent of its shards."""
    opened_store = Store.open(store)
    rows = []
    for shard in opened_store.list_shards():
        rows += storage.read_table(opened_store.get_table_url(kind, shard)).to_pylist()
    return sorted(rows, key=lambda row: (row["id"], row.get("task"), row.get("start_s")))


def read_rows_by_name(store):
    """Return the result rows of `store` by member name or, outside archives, by file name."""
    return {row["member"] or row["uri"].rpartition("/")[2]: row for row in read_store_rows(store)}


def write_tar(path, members):
    """Write a tar archive of `members`, which maps names to bytes."""
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            member_info = tarfile.TarInfo(name)
            member_info.size = len(content)
            archive.addfile(member_info, io.BytesIO(content))
