"""The lease that makes one run the only writer of a store."""

import fcntl
import getpass
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import psutil

from earsift import storage
from earsift.errors import CorruptFileError, EarsiftError, describe_error
from earsift.store.layout import FORMAT_VERSION, Store, StoreContents
from earsift.version import __version__

log = logging.getLogger(__name__)

LEASE_DURATION_S = 60.0
_RENEWALS_PER_LEASE = 6
_POLLS_PER_LEASE = 60
_PROCESS_START_TOLERANCE_S = 2
_LEASE_FILE = "lease.json"
_active_run_ids: set[str] = set()  # the runs in this process that hold a lease


class LeaseLostError(EarsiftError):
    """A run tried to write to a store whose lease it no longer holds."""


def get_machine_id() -> str:
    """Return the host name and the PID namespace, because containers may share a host name."""
    namespace_path = "/proc/self/ns/pid"
    namespace = os.readlink(namespace_path) if os.path.exists(namespace_path) else ""
    return socket.gethostname() + namespace


def _read_lease(store: Store) -> dict[str, Any]:
    try:
        return storage.read_json(store.get_url(_LEASE_FILE))
    except FileNotFoundError:
        return {}
    except CorruptFileError as error:
        log.warning("%s; treating the lease as released", error)
        return {}


def read_active_lease(store: Store) -> dict[str, Any] | None:
    """Return the lease of `store`, or None if it is released, expired or held by a dead local process."""
    lease = _read_lease(store)
    if not lease.get("run") or lease["expires"] < time.time():
        return None
    if lease["machine"] != get_machine_id():
        return lease
    if lease["pid"] == os.getpid():  # may be left by an earlier run that failed to release it
        return lease if lease["run"] in _active_run_ids else None
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(lease["pid"])
        is_same_process = abs(process.create_time() - lease["born"]) < _PROCESS_START_TOLERANCE_S
        if is_same_process and process.status() != psutil.STATUS_ZOMBIE:
            return lease
    return None


@contextmanager
def _lock_store(store: Store) -> Iterator[None]:
    """Hold the file lock of a local store, which makes a check and the following write atomic."""
    if not storage.is_local(store.url):
        yield
        return
    with open(store.get_url(".lock"), "ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _make_in_use_error(store: Store, lease: dict[str, Any]) -> EarsiftError:
    return EarsiftError(f"{store.url} is in use by {lease.get('holder')} (run {lease.get('run')})")


@contextmanager
def lock_idle_store(store: Store) -> Iterator[None]:
    """Keep runs from starting on a local `store`, without writing to it. Raise if a run is in progress."""
    with _lock_store(store):
        if lease := read_active_lease(store):
            raise _make_in_use_error(store, lease)
        yield


@dataclass(frozen=True)
class StoreWriter:
    """Write access to a store, which is passed to tasks and is valid while the run holds the lease."""

    store: Store
    run_id: str
    version: str = __version__  # of the client

    def check_lease(self) -> None:
        """Raise if the run has lost its lease, or if this process has another earsift version."""
        if self.version != __version__:  # the worker joined the cluster after the preflight checks
            raise EarsiftError(
                f"a worker on {socket.gethostname()} has earsift {__version__}, not {self.version}"
            )
        lease_run_id = _read_lease(self.store).get("run")
        if lease_run_id != self.run_id:
            successor = f" to run {lease_run_id}" if lease_run_id else ""
            raise LeaseLostError(f"this run lost its lease on {self.store.url}{successor}")

    def replace(self, url: str, data: bytes, expected_revision: str | None) -> None:
        """Write `data` to `url`. Raise `WriteConflictError` if the file is not at `expected_revision`."""
        with _lock_store(self.store):
            self.check_lease()
            storage.replace_if_unchanged(url, data, expected_revision)

    def write(self, url: str, data: bytes) -> None:
        """Write `data` to `url`, replacing any existing file."""
        self.replace(url, data, storage.get_revision(url))

    def remove(self, *urls: str) -> None:
        """Delete `urls` in order, ignoring missing files."""
        with _lock_store(self.store):
            self.check_lease()
            for url in urls:
                storage.remove(url)

    def save_contents(self, contents: StoreContents) -> None:
        """Save the models and settings of `contents`, which later runs use by default."""
        for model in contents.models:
            self.store.add_model(model)
        settings = {"format": FORMAT_VERSION, **contents.to_settings()}
        self.write(self.store.settings_url, storage.serialize_json(settings))


class Lease:
    """A context manager that acquires a store's lease, renews it in a thread, and releases it."""

    def __init__(self, store: Store, run_id: str, duration_s: float = LEASE_DURATION_S) -> None:
        self.writer = StoreWriter(store, run_id)
        self.progress: dict[str, Any] = {}  # published with each renewal, for `status`
        self._store = store
        self._url = store.get_url(_LEASE_FILE)
        self._duration_s = duration_s
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Lease:
        revision = self._wait_until_available()
        _active_run_ids.add(self.writer.run_id)
        try:
            with _lock_store(self._store):
                storage.replace_if_unchanged(self._url, self._serialize_lease(), revision)
        except BaseException as error:
            _active_run_ids.discard(self.writer.run_id)
            if isinstance(error, storage.WriteConflictError):
                raise _make_in_use_error(self._store, _read_lease(self._store)) from None
            raise
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewal_thread.join()
        try:
            self._update_lease(storage.serialize_json({"run": None, "holder": "a run that has just ended"}))
        finally:
            _active_run_ids.discard(self.writer.run_id)

    def _wait_until_available(self) -> str | None:
        """Return the revision of the lease file once it can be acquired, or raise if its holder is alive.

        A holder on another machine counts as dead if it does not renew the lease within half its duration.
        """
        timeout_s = self._duration_s / 2
        deadline = time.monotonic() + timeout_s
        previous_lease = None
        while True:
            revision = storage.get_revision(self._url)
            lease = read_active_lease(self._store)
            if not lease:
                return revision
            was_renewed = previous_lease is not None and lease != previous_lease
            is_local_process = lease["machine"] == get_machine_id()
            is_long_term = lease["expires"] > time.time() + 2 * LEASE_DURATION_S
            if was_renewed or is_local_process or is_long_term:
                raise _make_in_use_error(self._store, lease)
            if time.monotonic() > deadline:
                return revision
            if previous_lease is None:
                log.info("waiting up to %g s to see whether %s is still running", timeout_s, lease["holder"])
            previous_lease = lease
            time.sleep(self._duration_s / _POLLS_PER_LEASE)

    def _serialize_lease(self) -> bytes:
        user = str(os.getuid())
        with suppress(KeyError, OSError):  # a container's user often has no name
            user = getpass.getuser()
        return storage.serialize_json(
            {
                "run": self.writer.run_id,
                "holder": f"{user}@{socket.gethostname()}, process {os.getpid()}",
                "machine": get_machine_id(),
                "pid": os.getpid(),
                "born": psutil.Process().create_time(),  # process start time, to detect a reused PID
                "expires": time.time() + self._duration_s,
                "progress": self.progress,
            }
        )

    def _renew_until_released(self) -> None:
        while not self._released.wait(self._duration_s / _RENEWALS_PER_LEASE):
            self._update_lease(self._serialize_lease())

    def _update_lease(self, data: bytes) -> None:
        try:
            self.writer.write(self._url, data)
        except LeaseLostError, storage.WriteConflictError:
            pass  # every write checks the lease, so the run stops at its next write
        except Exception as error:  # the store is unreachable; the lease remains valid until it expires
            log.warning("could not update the lease: %s", describe_error(error))
