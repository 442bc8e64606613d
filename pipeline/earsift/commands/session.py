"""Set-up shared by the commands that run tasks: a runner, and a store that all workers can access."""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from earsift import storage
from earsift.cluster.runner import Runner
from earsift.cluster.startup import resolve_cluster
from earsift.errors import UsageError
from earsift.store.layout import Store

if TYPE_CHECKING:
    from distributed import Client


@contextmanager
def open_session(
    store: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: Client | None = None,
) -> Iterator[tuple[Runner, str]]:
    """Yield a runner and the URL of `store`, or of a temporary store. A given cluster is checked first."""
    with ExitStack() as stack:
        worker_count, client = stack.enter_context(resolve_cluster(workers, scheduler, client))
        store_path = store or stack.enter_context(tempfile.TemporaryDirectory(prefix="earsift-"))
        store_url = Store.create(store_path).url
        if client is not None:
            from earsift.cluster.preflight import prepare_cluster

            prepare_cluster(client)
            _check_store_is_shared(client, store_url, is_temporary=store is None)
        stack.enter_context(threadpool_limits(1))  # as on a worker, so that results are bit-identical
        yield stack.enter_context(Runner(worker_count, client)), store_url


def _check_store_is_shared(client: Client, store_url: str, *, is_temporary: bool) -> None:
    from earsift.cluster.preflight import check_workers

    probe_url = storage.join(store_url, "runs", f".probe-{uuid.uuid4().hex}")
    storage.write_bytes(probe_url, b"probe")
    hint = "; give a --store that all workers share" if is_temporary else ""
    try:
        check_workers(client, f"cannot use the store {store_url}{hint}", _check_read_write_access, probe_url)
    finally:
        storage.remove(probe_url)


def _check_read_write_access(probe_url: str) -> None:
    if not storage.exists(probe_url):
        raise UsageError("a file written by the client is not visible to the worker")
    worker_probe_url = f"{probe_url}-{uuid.uuid4().hex}"
    storage.write_bytes(worker_probe_url, b"")
    storage.remove(worker_probe_url)
