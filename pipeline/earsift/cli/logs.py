"""Logging to standard error: a progress bar on a terminal, and timestamped lines otherwise."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

from earsift.progress import Progress
from earsift.redaction import redact
from earsift.text import escape_unprintable

_PROGRESS_LOG_INTERVAL_S = 30.0


class _SanitizingFormatter(logging.Formatter):
    """Redacts credentials and escapes control characters, since records hold crawled names and URLs."""

    @override
    def formatMessage(self, record: logging.LogRecord) -> str:
        # Newlines are escaped here, so that a message cannot forge a log line.
        return escape_unprintable(redact(super().formatMessage(record)))

    @override
    def format(self, record: logging.LogRecord) -> str:
        # The newlines of a traceback are kept.
        lines = redact(super().format(record)).split("\n")
        return "\n".join(map(escape_unprintable, lines))


class _LineHandler(logging.StreamHandler):
    """Writes timestamped lines, and limits the rate of progress records."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self.setFormatter(_SanitizingFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%S"))
        self._last_progress_time = time.monotonic()

    @override
    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "progress"):
            if time.monotonic() < self._last_progress_time + _PROGRESS_LOG_INTERVAL_S:
                return
            self._last_progress_time = time.monotonic()
        super().emit(record)


class _ProgressBarHandler(logging.Handler):
    """Renders progress records as a Rich progress bar, and prints other records above it."""

    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console

        super().__init__()
        self.setFormatter(_SanitizingFormatter())
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[throughput]}"),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
        )
        self._current_progress: Progress | None = None
        self._task_id = progress.TaskID(0)

    @override
    def emit(self, record: logging.LogRecord) -> None:
        progress: Progress | None = getattr(record, "progress", None)
        if progress is None:
            self._bar.console.out(self.format(record), highlight=False)
            return
        if progress is not self._current_progress:
            for task_id in self._bar.task_ids:
                self._bar.remove_task(task_id)
            self._current_progress = progress
            self._task_id = self._bar.add_task(progress.stage, total=progress.total, throughput="")
            self._bar.start()
        self._bar.update(self._task_id, completed=progress.completed, throughput=progress.format_throughput())

    @override
    def close(self) -> None:
        if self._current_progress is not None:
            self._bar.stop()
        super().close()


@contextmanager
def configure_logging(*, quiet: bool, verbose: bool) -> Iterator[None]:
    """Send earsift's log records to standard error. `verbose` takes precedence over `quiet`."""
    handler = _ProgressBarHandler() if sys.stderr.isatty() else _LineHandler()
    logger = logging.getLogger("earsift")
    if verbose:
        logger.setLevel(logging.DEBUG)
    elif quiet:
        logger.setLevel(logging.WARNING)
    else:
        logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    if logging.lastResort:  # the handler that prints the warnings of other libraries
        logging.lastResort.setFormatter(_SanitizingFormatter())
    try:
        yield
    finally:
        handler.close()
