"""Scaling with large stores and inputs, on two workers. Each function yields the rows of one table."""

import json
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import cast

from benchmarks.paths import CLIPS_DIRECTORY, list_files
from benchmarks.speed.datasets import Datasets, create_links, write_label_table
from benchmarks.speed.scripts import API_CALLS_SCRIPT
from benchmarks.tables import Measurement
from benchmarks.timing import CommandResult, monitor_earsift
from earsift import load_model, save_model
from earsift.models.neural.fused import FusedEncoder

# Maps an input directory, its label table and an output directory to the seconds of each operation.
type OperationTimer = Callable[[Path, Path, Path], dict[str, float]]


@contextmanager
def _create_temporary_directory(datasets: Datasets) -> Iterator[Path]:
    """Yield a directory on the cache's file system, so that it can hold hard links to the datasets."""
    with tempfile.TemporaryDirectory(dir=datasets.cache_directory) as directory:
        yield Path(directory)


def _get_file_sizes(directory: Path) -> dict[tuple[Path, int], int]:
    """Return the sizes by path and modification time, so that a rewritten file has a new key."""
    stats = {path: path.stat() for path in directory.rglob("*") if path.is_file()}
    return {(path, stat.st_mtime_ns): stat.st_size for path, stat in stats.items()}


def _describe_run(result: CommandResult) -> str:
    summary = result.summary
    return f"{result.elapsed_s:.1f} s; {summary['decoded']:,} decoded, {summary['classified']:,} classified"


def _write_model_variants(directory: Path) -> tuple[Path, Path]:
    """Write variants of `content` with another encoder and with another head, and return their paths.

    The encoder maps frames to the vectors that a store caches, and the head maps vectors to probabilities.
    """
    new_encoder_path = directory / "new-encoder.model"
    new_head_path = directory / "new-head.model"
    model = load_model("content")
    encoder = cast(FusedEncoder, model.encoder)
    # Any change invalidates the stored vectors, and this one does not alter the cost of encoding.
    new_encoder = replace(encoder, passage_frames=encoder.passage_frames + 1)
    save_model(replace(model, encoder=new_encoder), new_encoder_path)
    monitor_earsift("train", CLIPS_DIRECTORY / "labels.csv", "--extend", "content", "--out", new_head_path)
    return new_encoder_path, new_head_path


def measure_incremental_runs(datasets: Datasets) -> Iterator[Measurement]:
    """Compare a first run with reruns after changes to the inputs and to the model."""
    recording_count = datasets.sizes.store_recordings
    with _create_temporary_directory(datasets) as directory:
        crawl = directory / "crawl"
        store = directory / "store"

        def run_classify(*options: object, decoded: int, classified: int) -> CommandResult:
            result = monitor_earsift("classify", crawl, "--store", store, *options)
            if (result.summary["decoded"], result.summary["classified"]) != (decoded, classified):
                sys.exit(f"expected {decoded} decoded and {classified} classified, got {result.summary}")
            return result

        create_links(datasets.get_sample(), crawl, range(recording_count))
        first_run = run_classify(decoded=recording_count, classified=recording_count)
        first_s = first_run.elapsed_s
        hours = first_run.summary["audio_seconds"] / 3600
        yield Measurement(
            "First run", f"{first_s:.0f} s", f"{recording_count:,} recordings, {hours:,.0f} hours"
        )
        for name in ("frames", "vectors", "results", "catalog"):
            size_bytes = sum(_get_file_sizes(store / name).values())
            details = (
                f"{size_bytes / hours / 1e6:.2f} MB per hour, "
                f"{size_bytes / recording_count:,.0f} bytes per recording"
            )
            yield Measurement(f"Stored {name}", f"{size_bytes / 1e6:,.0f} MB", details)

        run = run_classify(decoded=0, classified=0)
        name = "Unchanged inputs: time relative to the first run"
        yield Measurement(name, f"{run.elapsed_s / first_s:.1%}", _describe_run(run))

        old_sizes = _get_file_sizes(store)
        changed_count = recording_count // 1000
        for path in random.Random(0).sample(list_files(crawl), changed_count):
            # Replace the link, since modifying it would change every link to the same file.
            shutil.copy(path, directory / "copy")
            (directory / "copy").replace(path)
        run = run_classify(decoded=changed_count, classified=changed_count)
        written_bytes = sum(size for key, size in _get_file_sizes(store).items() if key not in old_sizes)
        name = "0.1% changed: bytes written relative to the store's size"
        yield Measurement(name, f"{written_bytes / sum(old_sizes.values()):.1%}", _describe_run(run))

        added_count = recording_count // 100
        total_count = recording_count + added_count
        create_links(datasets.get_sample(), crawl, range(recording_count, total_count))
        run = run_classify(decoded=added_count, classified=added_count)
        name = "1% new: time relative to the first run"
        yield Measurement(name, f"{run.elapsed_s / first_s:.1%}", _describe_run(run))

        new_encoder_path, new_head_path = _write_model_variants(directory)
        for title, model in (
            ("A new model, from frames", new_encoder_path),
            ("A new model, from vectors", new_head_path),
            ("The first model again", "content"),
        ):
            run = run_classify("--model", model, decoded=0, classified=total_count)
            name = f"{title}: speed relative to the first run"
            yield Measurement(name, f"{first_s / run.elapsed_s:.1f}", _describe_run(run))


def _time_commands(input_directory: Path, table_path: Path, output_directory: Path) -> dict[str, float]:
    store = output_directory / "store"
    classify_arguments = ["classify", input_directory, "--store", store]
    commands = {
        "`classify --store`": classify_arguments,
        "an unchanged rerun": classify_arguments,
        "an unchanged rerun with `--out` CSV": [*classify_arguments, "--out", output_directory / "out.csv"],
        "adding `gender`": [*classify_arguments, "--model", "gender"],
        "`status`": ["status", store],
        "`export` to CSV": ["export", store, "--out", output_directory / "rows.csv"],
        "`report`": ["report", store, "--out", output_directory / "report.html"],
        "`prune`": ["prune", store],
        "`evaluate`": ["evaluate", table_path, "--model", "content"],
    }
    if len(list_files(input_directory)) > 1:
        commands["`train`"] = ["train", table_path, "--out", output_directory / "trained.model"]
    return {name: monitor_earsift(*arguments).elapsed_s for name, arguments in commands.items()}


def _time_api_calls(input_directory: Path, table_path: Path, output_directory: Path) -> dict[str, float]:
    command = [sys.executable, "-P", API_CALLS_SCRIPT, input_directory, table_path, output_directory]
    return json.loads(subprocess.check_output(list(map(str, command))))


def _measure_scaling(datasets: Datasets, time_operations: OperationTimer) -> Iterator[Measurement]:
    """Yield each operation's time per recording on a full store, relative to a store of a tenth the size."""
    large_count = datasets.sizes.store_recordings
    small_count = large_count // 10
    times_by_count = {}
    for recording_count in (1, small_count, large_count):
        input_directory = datasets.get_tiny_files(recording_count)
        with _create_temporary_directory(datasets) as directory:
            # A file's name starts with its label, and each file is a group.
            rows = ((path, path.name.split("-")[0], path.stem) for path in list_files(input_directory))
            write_label_table(directory / "labels.csv", rows)
            times_by_count[recording_count] = time_operations(
                input_directory, directory / "labels.csv", directory
            )
    for name, large_s in times_by_count[large_count].items():
        ratio = large_s / times_by_count[small_count][name] / 10
        details = ", ".join(
            f"{times_s[name]:.1f} s for {count:,}"
            for count, times_s in times_by_count.items()
            if name in times_s
        )
        yield Measurement(f"Relative time per recording at 10x the size: {name}", f"{ratio:.2f}", details)


def measure_command_scaling(datasets: Datasets) -> Iterator[Measurement]:
    """Measure how the time of each command grows with the number of recordings."""
    return _measure_scaling(datasets, _time_commands)


def measure_api_scaling(datasets: Datasets) -> Iterator[Measurement]:
    """Measure how the time of each API function grows with the number of recordings."""
    return _measure_scaling(datasets, _time_api_calls)


def _classify_twice(datasets: Datasets, recording_count: int) -> tuple[CommandResult, CommandResult]:
    """Return a first run and an unchanged rerun on `recording_count` tiny files."""
    with _create_temporary_directory(datasets) as store:
        arguments = ("classify", datasets.get_tiny_files(recording_count), "--store", store)
        first_run = monitor_earsift(*arguments)
        if first_run.summary["items"] != recording_count:
            sys.exit(f"expected {recording_count:,} rows, got {first_run.summary['items']:,}")
        return first_run, monitor_earsift(*arguments)


def measure_large_store(datasets: Datasets) -> Iterator[Measurement]:
    """Compare `classify` on 10 times `--stored` recordings, a million by default, with `--stored`."""
    small_count = datasets.sizes.store_recordings
    large_count = 10 * small_count
    small_run, small_rerun = _classify_twice(datasets, small_count)
    large_run, large_rerun = _classify_twice(datasets, large_count)
    sizes = f"{large_count:,} relative to {small_count:,}"
    for title, small, large in (
        ("First run", small_run, large_run),
        ("Unchanged rerun", small_rerun, large_rerun),
    ):
        yield Measurement(
            f"{title}, time per recording: {sizes}",
            f"{large.elapsed_s / small.elapsed_s / 10:.2f}",
            f"{large.elapsed_s:.1f} s against {small.elapsed_s:.1f} s",
        )
    yield Measurement(
        f"Client memory: {sizes}",
        f"{large_run.client_mb / small_run.client_mb:.2f}",
        f"{large_run.client_mb:.0f} MB against {small_run.client_mb:.0f} MB, including the scheduler",
    )


def measure_worker_memory(datasets: Datasets) -> Iterator[Measurement]:
    """Measure the peak memory of a worker on a very long recording and on a large tar archive."""
    with _create_temporary_directory(datasets) as directory:
        archive_path = directory / "large.tar"
        datasets.write_large_tar(archive_path)
        long_recordings = datasets.get_long_recordings()
        for title, source, options in (
            (f"An MP3 of {datasets.sizes.long_recording_hours:g} hours", long_recordings, []),
            (
                "The same, with `gender` and `--segments`",
                long_recordings,
                ["--model", "gender", "--segments"],
            ),
            (f"A tar of {archive_path.stat().st_size / 1e9:.1f} GB", archive_path, []),
        ):
            with _create_temporary_directory(datasets) as store:
                result = monitor_earsift("classify", source, "--store", store, *options)
            details = f"{result.summary['status']['ok']:,} of {result.summary['items']:,} recordings `ok`"
            yield Measurement(f"{title}: a worker and its decoder", f"{result.worker_mb:,.0f} MB", details)


# Keyed by the value of `--only`.
SCALE_MEASUREMENTS: dict[str, Callable[[Datasets], Iterator[Measurement]]] = {
    "incremental": measure_incremental_runs,
    "commands": measure_command_scaling,
    "functions": measure_api_scaling,
    "million": measure_large_store,
    "memory": measure_worker_memory,
}
