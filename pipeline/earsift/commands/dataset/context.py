"""Task submission and the cache of intermediate results that a rerun reuses."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from earsift import storage
from earsift.cluster.runner import Future, Runner
from earsift.commands.dataset.examples import ExampleRows
from earsift.errors import CorruptFileError
from earsift.progress import Progress
from earsift.store.models import read_serialized, write_serialized

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TaskContext:
    """The executor, the store and the random seed that every training step uses."""

    runner: Runner
    store_url: str  # URL of a store that every worker can reach
    seed: int = 0

    def get_cache_url(self, *names: str) -> str:
        """Return the URL of `names` in the store's training cache."""
        return storage.join(self.store_url, "training", *names)

    def map_tasks[T](
        self, stage: str, task: Callable[..., T], items: Sequence[Any], *arguments: Any
    ) -> list[T]:
        """Return `task(item, *arguments)` for each of `items` in order, logging progress as `stage`."""
        progress = Progress(stage, len(items))
        results = []
        for result in self.runner.map(stage, task, items, *self._share_arguments(arguments), ordered=True):
            results.append(result)
            progress.advance(1)
        return results

    def gather_rows(
        self, task_name: str, task: Callable[..., ExampleRows], items: Sequence[Any], *arguments: Any
    ) -> Future[ExampleRows]:
        """Concatenate the rows of `task(item, *arguments)` for each of `items` on a worker."""
        shared_arguments = self._share_arguments(arguments)
        futures = [self.runner.submit(task_name, task, item, *shared_arguments) for item in items]
        return self.runner.reduce("join", futures, ExampleRows.concatenate)

    def _share_arguments(self, arguments: Iterable[Any]) -> list[Future[Any]]:
        return [value if isinstance(value, Future) else self.runner.broadcast(value) for value in arguments]

    def read_cached_files[T](self, urls: Sequence[str], read_file: Callable[[str], T]) -> dict[str, T]:
        """Return `read_file(url)`, computed on the workers, for each of `urls` that exists and is intact."""
        directories = {url.rpartition("/")[0] for url in urls}
        existing_urls = {
            storage.join(directory, name)
            for directory in directories
            for name in storage.list_names(directory)
        }
        cached_urls = [url for url in urls if url in existing_urls]
        return _collect_intact_values(self.runner.map("verify", _try_read, cached_urls, read_file))

    def submit_checkpointed[T](
        self, task_name: str, url: str, task: Callable[..., T], *arguments: Any
    ) -> Future[T]:
        """Return the checkpoint at `url`, or submit `task(*arguments)` and save its result there."""
        checkpoint = read_checkpoint(url)
        if checkpoint is not None:
            return self.runner.broadcast(checkpoint)
        return self.runner.submit(task_name, _run_and_save, url, task, *arguments)


class _ReadResult(NamedTuple):
    url: str
    value: Any = None
    corrupt_url: str | None = None  # `url`, or a file that it refers to


def read_checkpoint(url: str) -> Any:
    """Return the value saved at `url`, with lists as tuples, or None if it is missing or corrupt."""
    return _collect_intact_values([_try_read(url, read_serialized)]).get(url)


def _run_and_save[T](url: str, task: Callable[..., T], *arguments: Any) -> T:
    value = task(*arguments)
    write_serialized(url, value)
    return value


def _try_read(url: str, read_file: Callable[[str], Any]) -> _ReadResult:
    try:
        return _ReadResult(url, read_file(url))
    except FileNotFoundError:
        return _ReadResult(url)
    except CorruptFileError as error:
        return _ReadResult(url, corrupt_url=error.url)
    except KeyError, TypeError, ValueError:  # the file parses, but has another structure
        return _ReadResult(url, corrupt_url=url)


def _collect_intact_values(results: Iterable[_ReadResult]) -> dict[str, Any]:
    """Return the values by URL. Log and delete each corrupt file."""
    values = {}
    for result in results:
        if result.corrupt_url:
            log.warning("%s and will be recomputed", CorruptFileError(result.corrupt_url))
            storage.remove(result.corrupt_url)
        elif result.value is not None:
            values[result.url] = result.value
    return values
