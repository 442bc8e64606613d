"""Checks and set-up of an existing cluster, before any task is submitted."""

import importlib.metadata
import logging
import os
from collections.abc import Callable
from typing import Any, override

from distributed import Client, WorkerPlugin

from earsift.cluster.runner import Runner
from earsift.cluster.waiting import get_worker_timeout
from earsift.errors import TransientError, UsageError, describe_error
from earsift.process_settings import tune_process
from earsift.version import __version__

log = logging.getLogger(__name__)


class TuningPlugin(WorkerPlugin):
    """Call `tune_process` on every worker, including those that join later."""

    name = "earsift-tuning"
    idempotent = True

    @override
    def setup(self, worker: Any) -> None:
        tune_process()


def prepare_cluster(client: Client) -> None:
    """Check the cluster's earsift version, wait for at least one worker, and tune the workers."""
    # The version checks send only standard library functions, since earsift may not be installed there.
    try:
        _check_version("the scheduler", client.run_on_scheduler(importlib.metadata.version, "earsift"))
    except importlib.metadata.PackageNotFoundError as error:
        _check_version("the scheduler", error)
    if not client.nthreads():
        log.warning("the cluster has no workers; waiting up to %s s for one", get_worker_timeout())
        # An adaptive cluster scales up only if a task is pending.
        Runner(client=client).submit("request-worker", os.getpid).result()
    for address, version in client.run(importlib.metadata.version, "earsift", on_error="return").items():
        _check_version(f"worker {address}", version)
    client.register_plugin(TuningPlugin())


def check_workers(client: Client, message: str, check: Callable[[Any], None], argument: Any) -> None:
    """Run `check(argument)` on every worker. If it fails, raise an error with the worker and `message`."""
    for address, failure in client.run(_run_check, check, argument, on_error="return").items():
        if isinstance(failure, tuple):  # an exception object means that the worker disconnected
            error_class, cause = failure
            raise error_class(f"worker {address} {message}: {cause}")


def _run_check(check: Callable[[Any], None], argument: Any) -> tuple[type[Exception], str] | None:
    try:
        check(argument)
    except Exception as error:
        error_class = TransientError if isinstance(error, TransientError) else UsageError
        return error_class, describe_error(error)
    return None


def _check_version(process_name: str, version: str | Exception) -> None:
    if isinstance(version, importlib.metadata.PackageNotFoundError):
        raise UsageError(f"{process_name} has no earsift; install earsift {__version__} there")
    if isinstance(version, str) and version != __version__:
        raise UsageError(f"{process_name} has earsift {version}, but this is earsift {__version__}")
