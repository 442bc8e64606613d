"""The choice between in-process execution, a local cluster and an existing cluster."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from earsift.errors import UsageError

if TYPE_CHECKING:
    from distributed import Client

_MIN_CLUSTER_WORK_S = 6.0  # less CPU time does not offset the start-up of a local cluster
_WORKER_COUNT_TTL_S = 5.0


@contextmanager
def resolve_cluster(
    workers: int | None, scheduler: str | None, client: Client | None
) -> Iterator[tuple[int, Client | None]]:
    """Yield the size for a local cluster, and the client of an existing cluster or None.

    At most one argument may be set. The default is Dask's `scheduler-address`, or else one worker per CPU.
    """
    if sum(argument is not None for argument in (workers, scheduler, client)) > 1:
        raise UsageError("workers, scheduler and client are mutually exclusive")
    if workers is not None and workers < 1:
        raise UsageError(f"workers must be at least 1, not {workers}")
    if client is None and workers is None:
        import dask.config
        from dask.system import CPU_COUNT

        scheduler = scheduler or dask.config.get("scheduler-address", None)
        workers = CPU_COUNT
    with ExitStack() as stack:
        if scheduler:
            from earsift.cluster.connect import connect_to_scheduler

            client = stack.enter_context(connect_to_scheduler(scheduler))
        yield workers or 1, client


class LazyCluster:
    """An existing cluster's `client`, or a local cluster of `worker_count` that is started on demand."""

    def __init__(self, worker_count: int, client: Client | None) -> None:
        self.client = client
        self._worker_count = worker_count
        self._last_count_time = -math.inf
        self._exit_stack = ExitStack()

    def count_workers(self) -> int:
        """Return the number of worker threads, which changes as workers join and leave."""
        if self.client is not None and time.monotonic() > self._last_count_time + _WORKER_COUNT_TTL_S:
            self._worker_count = max(1, sum(self.client.nthreads().values()))
            self._last_count_time = time.monotonic()
        return self._worker_count

    def start_if_needed(self, cpu_seconds: float) -> None:
        """Start the local cluster if `cpu_seconds` of work justify it."""
        if self.client is None and self._worker_count > 1 and cpu_seconds > _MIN_CLUSTER_WORK_S:
            from earsift.cluster.local_cluster import start_local_cluster

            self.client = self._exit_stack.enter_context(start_local_cluster(self._worker_count))

    def close(self) -> None:
        """Stop the local cluster, if one was started."""
        self._exit_stack.close()
