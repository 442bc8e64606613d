"""A Dask `LocalCluster`, hosted by a separate process.

Dask's worker processes re-import their parent's main module, and the caller's script may have no `__main__`
guard. This module is therefore the main module of the process that hosts the cluster.
"""

import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import dask.config

from earsift.errors import EarsiftError
from earsift.process_settings import WORKER_ENVIRONMENT, start_child_process

if TYPE_CHECKING:
    from distributed import Client

_INHERITED_CONFIG_KEYS = ("distributed", "temporary-directory")
_DASK_CONFIG = {
    "distributed.nanny.pre-spawn-environ": WORKER_ENVIRONMENT,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.tick.limit": "1h",
}


@contextmanager
def start_local_cluster(worker_count: int) -> Iterator[Client]:
    """Start `worker_count` single-threaded worker processes on loopback, and yield a client.

    The cluster stops when the context exits or the calling process dies.
    """
    parent_socket, child_socket = socket.socketpair()
    with child_socket:
        config = {key: dask.config.get(key) for key in _INHERITED_CONFIG_KEYS if dask.config.get(key, None)}
        environment = {"DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(config)}
        host_process = start_child_process(__name__, [child_socket.fileno()], environment, str(worker_count))
    with host_process, parent_socket, parent_socket.makefile() as reader:
        from earsift.cluster.connect import connect_to_scheduler  # imports Dask while the cluster starts

        address = reader.readline().strip()
        if not address:
            raise EarsiftError("the local cluster did not start; --workers 1 runs without one")
        with connect_to_scheduler(address) as client:
            yield client


def _host_cluster(parent_socket: socket.socket, worker_count: int) -> None:
    """Send the scheduler's address to `parent_socket`, and run the cluster until that socket closes."""
    from distributed import LocalCluster

    with (
        dask.config.set(_DASK_CONFIG),
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        suppress(ConnectionError),
    ):
        parent_socket.sendall(f"{cluster.scheduler_address}\n".encode())
        parent_socket.recv(1)


if __name__ == "__main__":
    _host_cluster(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
