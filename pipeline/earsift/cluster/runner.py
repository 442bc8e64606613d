"""The task executor, which runs small jobs in the current process and larger ones on Dask."""

import functools
import operator
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from itertools import batched
from typing import TYPE_CHECKING, Any

from earsift.cluster.startup import LazyCluster
from earsift.errors import TransientError
from earsift.progress import Progress
from earsift.queues import iterate_bounded

if TYPE_CHECKING:
    import distributed

_MAX_PENDING_TASKS_PER_WORKER = 3
_REDUCTION_FAN_IN = 8


class Future[T_co]:
    """The result of a task: `value` if it is in this process, or `remote` if it is on the cluster."""

    def __init__(self, runner: Runner, value: Any = None, remote: distributed.Future | None = None) -> None:
        self._runner = runner
        self.value = value
        self.remote = remote

    def done(self) -> bool:
        """Return whether the task has finished, failed or been canceled."""
        return self.remote is None or self.remote.done()

    def result(self) -> T_co:
        """Wait for the task, and return its result or raise its exception."""
        if self.remote is None:
            return self.value
        self._runner.wait_for_any([self])
        try:
            return self.remote.result()
        except CancelledError:
            raise TransientError(
                "lost the Dask scheduler; with a store, the next run resumes from here"
            ) from None


def sum_values(values: Sequence[Any]) -> Any:
    """Add `values` from left to right, without the initial 0 of `sum`."""
    return functools.reduce(operator.add, values)


class Runner:
    """Run tasks on `client`, or in this process if it is None.

    Without a `client`, `expect_work` may start a local cluster of `workers` processes for later tasks.
    """

    def __init__(self, workers: int = 1, client: distributed.Client | None = None) -> None:
        self._cluster = LazyCluster(workers, client)

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self._cluster.close()

    @property
    def client(self) -> distributed.Client | None:
        """The Dask client, or None while tasks run in this process."""
        return self._cluster.client

    @property
    def worker_count(self) -> int:
        """The number of tasks that the cluster can run concurrently."""
        return self._cluster.count_workers()

    def expect_work(self, cpu_seconds: float) -> None:
        """Start the local cluster if `cpu_seconds` of upcoming work outweigh its start-up time."""
        self._cluster.start_if_needed(cpu_seconds)

    def submit[T](self, name: str, task: Callable[..., T], *arguments: Any) -> Future[T]:
        """Run `task`. An argument may be a future or a list of futures. `name` prefixes the Dask key."""
        values = [self._resolve_argument(argument) for argument in arguments]
        if self.client is None:
            return Future(self, task(*values))
        key = f"{name}-{uuid.uuid4().hex}"
        # With a `fifo_timeout` of 0, tasks are prioritized strictly in submission order.
        return Future(self, remote=self.client.submit(task, *values, key=key, fifo_timeout="0 ms"))

    def broadcast[T](self, value: T) -> Future[T]:
        """Wrap a `value` that many tasks need. It is uploaded once, and survives the loss of any worker."""
        return Future(self, value)

    def map[T](
        self, name: str, task: Callable[..., T], items: Iterable[Any], *arguments: Any, ordered: bool = False
    ) -> Iterator[T]:
        """Yield `task(item, *arguments)` for each of `items`, with a bounded number of pending tasks.

        Results are in completion order, or in the order of `items` if `ordered`.
        """
        return (
            future.result() for future in self.map_futures(name, task, items, *arguments, ordered=ordered)
        )

    def map_futures[T](
        self, name: str, task: Callable[..., T], items: Iterable[Any], *arguments: Any, ordered: bool = False
    ) -> Iterator[Future[T]]:
        """Yield the futures that `map` would resolve, so that the caller can continue after a failed task."""

        def submit_tasks() -> Iterator[Future[T]]:
            start_time = time.monotonic()
            for item in items:
                # The remaining work is estimated as twice the elapsed time.
                self.expect_work(2 * (time.monotonic() - start_time))
                yield self.submit(name, task, item, *arguments)

        def is_full(queue: list[Future[T]]) -> bool:
            return self.client is None or len(queue) >= _MAX_PENDING_TASKS_PER_WORKER * self.worker_count

        if ordered:
            return iterate_bounded(submit_tasks(), is_full)
        return iterate_bounded(submit_tasks(), is_full, self.wait_for_any)

    def reduce[T](
        self, name: str, futures: Sequence[Future[T]], combine: Callable[[list[T]], T] = sum_values
    ) -> Future[T]:
        """Combine `futures` in a tree that depends only on their number, so that rounding is reproducible."""
        while len(futures) > 1:
            groups = batched(futures, _REDUCTION_FAN_IN, strict=False)
            futures = [self.submit(name, combine, list(group)) for group in groups]
        return futures[0]

    def wait_with_progress[T](self, stage: str, count: int, futures: Iterable[Future[T]]) -> list[Future[T]]:
        """Wait for `count` lazily submitted `futures` with small results, and log the progress of `stage`."""
        progress = Progress(stage, count)
        if self.client is not None:  # submit every task before waiting; in-process, submission runs the task
            futures = list(futures)
        completed = []
        for future in futures:
            future.result()
            completed.append(future)
            progress.advance(1)
        return completed

    def wait_for_any(self, futures: Sequence[Future[Any]]) -> int:
        """Return the index of the first completed future. Raise `TransientError` if the cluster stalls."""
        remote_futures = []
        for index, future in enumerate(futures):
            if future.remote is None or future.done():
                return index
            remote_futures.append(future.remote)

        from earsift.cluster.waiting import wait_for_any

        assert self.client is not None
        return wait_for_any(self.client, remote_futures)

    def _resolve_argument(self, argument: Any) -> Any:
        """Replace each `Future` in `argument` with its value, or with its Dask future on a cluster."""
        if type(argument) is list:
            return [self._resolve_argument(item) for item in argument]
        if not isinstance(argument, Future):
            return argument
        if self.client is not None and argument.remote is None:
            from earsift.cluster.connect import upload_value

            argument.remote = upload_value(self.client, argument.value)
            argument.value = None
        return argument.value if argument.remote is None else argument.remote
