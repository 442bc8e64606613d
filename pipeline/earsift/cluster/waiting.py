"""Waiting for Dask futures, with detection of a cluster that cannot run them."""

import time
from collections.abc import Sequence
from contextlib import suppress

import dask
from distributed import Client, Future, Scheduler, as_completed

from earsift.errors import TransientError, describe_error

_DEFAULT_WORKER_TIMEOUT_S = 120
_STALL_CHECK_INTERVAL_S = 1.0
# `as_completed` creates one asyncio task per future on each call. Only the oldest futures are watched;
# the others are checked when one of those completes, or after _STALL_CHECK_INTERVAL_S.
_MAX_WATCHED_FUTURES = 32


def get_worker_timeout() -> float:
    """Return the timeout in seconds for a cluster that has no usable worker."""
    return dask.config.get("earsift.worker-timeout", _DEFAULT_WORKER_TIMEOUT_S)


def wait_for_any(client: Client, futures: Sequence[Future]) -> int:
    """Return the index of a completed future, blocking until there is one.

    Raise `TransientError` if no worker can run tasks for longer than the worker timeout.
    """
    last_healthy_time = time.monotonic()
    while True:
        watched = futures[:_MAX_WATCHED_FUTURES]
        completions = as_completed(watched, loop=client.loop, timeout=_STALL_CHECK_INTERVAL_S)
        with suppress(TimeoutError):
            next(completions)  # a failed or canceled future also counts as completed
        completions.clear()  # releases its references, which keep the results in cluster memory
        for index, future in enumerate(futures):
            if future.done():
                return index

        try:
            stall_cause = client.run_on_scheduler(_describe_stall)
        except (OSError, RuntimeError) as error:
            stall_cause = f"the scheduler has not responded ({describe_error(error)})"
        if stall_cause is None:
            last_healthy_time = time.monotonic()
        elif time.monotonic() - last_healthy_time > get_worker_timeout():
            raise TransientError(f"for {get_worker_timeout():g} s {stall_cause}")


def _describe_stall(dask_scheduler: Scheduler) -> str | None:
    """Return why no task can run, or None. Dask passes `dask_scheduler` by name."""
    workers = dask_scheduler.workers.values()
    if not workers:
        return "the cluster has had no workers"
    paused_addresses = [worker.address for worker in workers if worker.status.name == "paused"]
    if paused_addresses and not any(worker.executing for worker in workers):
        return f"worker {paused_addresses[0]} has been paused by high memory use; raise its --memory-limit"
    return None
