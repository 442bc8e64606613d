"""The record that each run writes to its store, and the disk space that runs reserve for `prune`."""

import os
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import version
from secrets import token_hex
from typing import Any

from earsift import storage
from earsift.errors import EarsiftError, TransientError, UnreadableInputError, UsageError, describe_error
from earsift.redaction import redact_all
from earsift.store.layout import Store
from earsift.store.lease import Lease, StoreWriter
from earsift.version import __version__

_RECORDED_NOTE = "the store has a record of this run"  # added to an exception once it has been recorded
_RESERVE_FILE = ".reserve"
_RESERVE_BYTES = 1 << 20


@dataclass
class Run:
    """A run in progress: its lease, and the record that is saved when it ends."""

    lease: Lease
    record: dict[str, Any] = field(default_factory=dict)

    @property
    def writer(self) -> StoreWriter:
        """The run's write access to the store."""
        return self.lease.writer

    def mark_scanned(self) -> None:
        """Set `scanned` (the catalog lists every input) and save the record, in case the run is killed."""
        self.record["scanned"] = True
        _save_record(self.writer.store, self.record)

    @contextmanager
    def time_stage(self, stage: str) -> Iterator[None]:
        """Record the wall-clock duration of the `with` block as that of `stage`."""
        start_s = time.monotonic()
        try:
            yield
        finally:
            self.record["timings"][stage] = round(time.monotonic() - start_s, 3)


def _create_record(command: str, settings: dict[str, Any]) -> dict[str, Any]:
    started = datetime.now(UTC)
    timestamp = f"{started:%Y%m%dT%H%M%S}.{started.microsecond // 1000:03d}Z"
    library_versions = {library: version(library) for library in ("av", "dask", "numpy", "pyarrow")}
    return {
        "run": f"{timestamp}-{token_hex(2)}",
        "command": command,
        "state": "running",
        "started": started.isoformat(timespec="seconds"),
        "settings": settings,
        "versions": {"earsift": __version__, "python": platform.python_version(), **library_versions},
        "timings": {},
        "drift": [],
    }


def _save_record(store: Store, record: dict[str, Any]) -> None:
    storage.write_bytes(store.get_run_url(record["run"]), storage.serialize_json(redact_all(record)))


def _save_failure(store: Store, record: dict[str, Any], error: BaseException) -> None:
    if isinstance(error, Exception):
        record["state"] = "failed"
        record["error"] = str(error) if isinstance(error, EarsiftError) else describe_error(error)
    else:  # such as KeyboardInterrupt
        record["state"] = "stopped"
    if isinstance(error, UsageError):
        record["usage_error"] = True
    error.add_note(_RECORDED_NOTE)
    with suppress(Exception):  # the store itself may be the cause of `error`
        _save_record(store, record)


@contextmanager
def start_run(store: Store, command: str, settings: dict[str, Any]) -> Iterator[Run]:
    """Hold the lease of `store`, and save the run's record at the start and the end of the `with` block.

    If the block sets `error` in the record without raising, the run's state is "incomplete".
    """
    record = _create_record(command, settings)
    with Lease(store, record["run"]) as lease:
        run = Run(lease, record)
        _save_record(store, record)
        if command != "prune":
            _allocate_reserve(store)
        try:
            with run.time_stage("total"):
                yield run
        except BaseException as error:
            _save_failure(store, record, error)
            raise
        record["state"] = "incomplete" if record.get("error") else "finished"
        _save_record(store, record)


@contextmanager
def record_startup_errors(store_url: str | os.PathLike[str] | None, command: str) -> Iterator[None]:
    """Record a transient error or an unreadable input that precedes the run, so that `status` shows it."""
    try:
        yield
    except (TransientError, UnreadableInputError) as error:
        if store_url and _RECORDED_NOTE not in getattr(error, "__notes__", ()):
            with suppress(EarsiftError, OSError):
                store = (
                    Store.create(store_url) if isinstance(error, TransientError) else Store.open(store_url)
                )
                _save_failure(store, _create_record(command, {}), error)
        raise


def _allocate_reserve(store: Store) -> None:
    """Reserve the space that `prune` needs for its first writes on a full disk."""
    if storage.is_local(store.url):
        # Some platforms have no `posix_fallocate`.
        with suppress(OSError, AttributeError), open(store.get_url(_RESERVE_FILE), "ab") as file:
            os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)


@contextmanager
def release_reserve(store: Store) -> Iterator[None]:
    """Free the reserved disk space of `store` for the duration of the `with` block."""
    if storage.is_local(store.url):
        storage.remove(store.get_url(_RESERVE_FILE))
    try:
        yield
    finally:
        _allocate_reserve(store)
