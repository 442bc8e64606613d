"""Connection to a Dask scheduler, and upload of shared values."""

import json
import os
import pickle
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Future, Security

from earsift.cluster.tls import clear_errors_on_close
from earsift.errors import TransientError, UsageError, describe_error

CONNECT_TIMEOUT_S = 5


@contextmanager
def connect_to_scheduler(scheduler: str) -> Iterator[Client]:
    """Yield a client for `scheduler`, an address or a scheduler file. TLS uses Dask's configuration."""
    clear_errors_on_close()
    is_file = os.path.isfile(scheduler)
    if scheduler.endswith(".json") and not is_file:
        raise UsageError(f"no scheduler file at {scheduler}")
    try:
        address = json.loads(Path(scheduler).read_bytes())["address"] if is_file else scheduler
        if address.startswith("tls://") and not Security().get_connection_args("client")["ssl_context"]:
            raise ValueError("Dask's configuration names no certificates (distributed.comm.tls)")
        client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except Exception as error:  # Dask raises different types for an invalid address, certificate or peer
        cause = f" ({describe_error(error.__cause__)})" if error.__cause__ else ""
        error_class = TransientError if isinstance(error, OSError) else UsageError
        raise error_class(
            f"cannot reach the scheduler at {scheduler}: {describe_error(error)}{cause}"
        ) from None
    try:
        yield client
    finally:
        with suppress(TimeoutError):  # the scheduler may be down
            client.close(timeout=CONNECT_TIMEOUT_S)


def upload_value(client: Client, value: Any) -> Future:
    """Return a future for `value` on the cluster."""
    # Unlike scattered data, a task is recomputed by the scheduler if the worker that holds it is lost.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
        return client.submit(pickle.loads, pickle.dumps(value), key=f"share-{uuid.uuid4().hex}")
