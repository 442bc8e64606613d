"""Mutual exclusion of runs on one store, on a local disk and on S3."""

import os
import subprocess
import sys
import threading
import time

import pytest

from earsift import EarsiftError, storage
from earsift.store import lease
from earsift.store.layout import Store
from earsift.store.lease import Lease, LeaseLostError, read_active_lease


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return Store.create(
        tmp_path if request.param == "disk" else request.getfixturevalue("bucket_url") + "/store"
    )


def update_lease_file(store, **changes):
    url = store.get_url("lease.json")
    storage.write_bytes(url, storage.serialize_json(storage.read_json(url) | changes))


def test_second_writer_is_refused(store):
    with Lease(store, "first"), pytest.raises(EarsiftError, match=rf"{os.getpid()}.*first"):
        Lease(store, "second").__enter__()
    with Lease(store, "third"):
        assert read_active_lease(store)["run"] == "third"
    assert read_active_lease(store) is None


def test_killed_local_holder_is_replaced(store):
    script = (
        "import os, sys; from earsift.store.lease import Lease, Store;"
        "Lease(Store(sys.argv[1]), 'killed').__enter__(); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, store.url], check=False)
    assert storage.read_json(store.get_url("lease.json"))["run"] == "killed"
    with Lease(store, "next"):
        assert read_active_lease(store)["run"] == "next"


def test_renewing_remote_holder_keeps_lease(store, monkeypatch):
    def get_machine_id():
        """Return different machine IDs in the main thread and in the renewal thread."""
        return "local" if threading.current_thread() is threading.main_thread() else "remote"

    with Lease(store, "remote-run", duration_s=1.2), monkeypatch.context() as patch:
        patch.setattr(lease, "get_machine_id", get_machine_id)
        with pytest.raises(EarsiftError, match="remote-run"):
            Lease(store, "local-run", duration_s=30).__enter__()


@pytest.mark.parametrize("expires_in_s", [-1, 55])
def test_unrenewed_lease_is_taken_over(store, expires_in_s):
    with Lease(store, "remote-run") as remote_lease:
        update_lease_file(store, machine="elsewhere", pid=1 << 30, expires=time.time() + expires_in_s)
        local_lease = Lease(store, "local-run", duration_s=1).__enter__()
        with pytest.raises(LeaseLostError, match="local-run"):
            remote_lease.writer.write(store.get_url("a"), b"late")
    assert read_active_lease(store)["run"] == "local-run"  # releasing a lost lease has no effect
    assert not storage.exists(store.get_url("a"))
    local_lease.__exit__()


def test_lease_is_renewed(store):
    with Lease(store, "long", duration_s=0.6):
        initial_expiry = storage.read_json(store.get_url("lease.json"))["expires"]
        for _ in range(300):
            latest_expiry = storage.read_json(store.get_url("lease.json"))["expires"]
            if latest_expiry > initial_expiry:
                break
            time.sleep(0.1)
    assert latest_expiry > initial_expiry


def test_write_after_release_raises(store):
    with Lease(store, "ended") as released_lease:
        pass
    with pytest.raises(LeaseLostError):
        released_lease.writer.write(store.get_url("a"), b"late")
