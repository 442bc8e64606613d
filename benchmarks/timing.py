"""Time and memory of commands and calls. On one core, wall time includes every process that they start."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.paths import EARSIFT_COMMAND

REPEAT_COUNT = 3
MIN_CPU_UTILIZATION = 0.9  # CPU time / wall time below which a one-core command is logged as blocked
_COMMANDS_WITHOUT_WORKERS = ("status", "report")
_MAX_LOGGED_CHARACTERS = 90


class CommandResult(NamedTuple):
    """The wall time, standard output and peak resident memory of a command."""

    elapsed_s: float
    stdout: str
    client_mb: float = 0  # the command's own process
    worker_mb: float = 0  # the largest child process, with its decoder
    total_mb: float = 0  # the command's own process with its children

    @property
    def summary(self) -> dict[str, Any]:
        """The output of `--json`."""
        return json.loads(self.stdout)


@contextmanager
def pin_to_one_core() -> Iterator[None]:
    """Restrict this thread, and the processes that it starts, to one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def get_child_cpu_seconds() -> float:
    """Return the user and system time of all terminated child processes."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_call(function: Callable[[], object]) -> float:
    """Call `function`, and return the wall time in seconds."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def measure_best_times(*timers: Callable[[], float]) -> list[float]:
    """Call `timers` round-robin, and return the minimum number of seconds that each reports.

    Contention on a virtual machine comes in bursts and only adds time, so the minimum is the best estimate.
    """
    rounds = [[timer() for timer in timers] for _ in range(REPEAT_COUNT)]
    return [min(times_s) for times_s in zip(*rounds, strict=True)]


def _abbreviate_command(arguments: Sequence[str]) -> str:
    return " ".join(Path(argument).name for argument in arguments)[:_MAX_LOGGED_CHARACTERS]


def time_command(*command: object) -> CommandResult:
    """Run `command` on one core, and exit if it fails."""
    arguments = list(map(str, command))
    with pin_to_one_core():
        start_time = time.perf_counter()
        start_cpu_s = get_child_cpu_seconds()
        process = subprocess.run(arguments, capture_output=True, text=True, check=False)
        elapsed_s = time.perf_counter() - start_time
        cpu_s = get_child_cpu_seconds() - start_cpu_s
    if process.returncode:
        sys.exit(f"{' '.join(arguments)} failed:\n{process.stderr}")
    note = "" if cpu_s > MIN_CPU_UTILIZATION * elapsed_s else "  (blocked)"
    message = f"  {elapsed_s:7.2f} s, {cpu_s:7.2f} s of CPU: {_abbreviate_command(arguments)}{note}"
    print(message, file=sys.stderr)
    return CommandResult(elapsed_s, process.stdout)


def time_script(path: Path, *arguments: object) -> CommandResult:
    """Run the Python script at `path` on one core, without its directory on `sys.path`."""
    return time_command(sys.executable, "-P", path, *arguments)


def time_earsift(*arguments: object, executable: Path | None = None) -> CommandResult:
    """Run an earsift command with one worker on one core.

    `executable` selects another installation, which must not import this checkout through PYTHONPATH.
    """
    command = ("env", "-u", "PYTHONPATH", executable) if executable else (EARSIFT_COMMAND,)
    return time_command(*command, *arguments, "--workers", 1, "--json")


def _get_resident_mb(*processes: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in processes) / 1e6


def monitor_earsift(
    *arguments: object, worker_count: int = 2, poll_interval_s: float = 0.25, check: bool = True
) -> CommandResult:
    """Run an earsift command on all cores, and sample its memory. With `check`, exit if it fails."""
    command = list(map(str, (EARSIFT_COMMAND, *arguments, "--json", "--quiet")))
    if arguments[0] not in _COMMANDS_WITHOUT_WORKERS:
        command += ["--workers", str(worker_count)]
    client_mb = worker_mb = total_mb = 0.0
    exit_code = None
    with tempfile.TemporaryFile("w+") as stdout:
        start_time = time.perf_counter()
        process = psutil.Popen(command, stdout=stdout)
        while exit_code is None:
            with suppress(psutil.NoSuchProcess):
                children = process.children()
                client_mb = max(client_mb, _get_resident_mb(process))
                total_mb = max(total_mb, _get_resident_mb(process, *children))
                for child in children:
                    worker_mb = max(worker_mb, _get_resident_mb(child, *child.children()))
            with suppress(psutil.TimeoutExpired):
                exit_code = process.wait(poll_interval_s)
        elapsed_s = time.perf_counter() - start_time
        if check and exit_code:
            sys.exit(f"{' '.join(command)} failed with exit code {exit_code}")
        print(f"  {elapsed_s:7.2f} s: {_abbreviate_command(command)}", file=sys.stderr)
        stdout.seek(0)
        return CommandResult(elapsed_s, stdout.read(), client_mb, worker_mb, total_mb)
