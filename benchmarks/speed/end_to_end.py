"""Throughput of `classify`, compared with decoding only, Silero VAD and release 0.2.0."""

import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from benchmarks.paths import list_files
from benchmarks.speed.datasets import Datasets
from benchmarks.speed.scripts import DECODE_ONLY_SCRIPT, SILERO_SCRIPT
from benchmarks.tables import format_table
from benchmarks.timing import REPEAT_COUNT, CommandResult, time_earsift, time_script

_BASELINE_CASE = "decoding alone"
_LABELS_CASE = "labels"


def _time_classify(
    source: Path, options: tuple[str, ...] = (), executable: Path | None = None
) -> CommandResult:
    """Time `classify`, which writes a store if there are `options`, and otherwise a Parquet file."""
    with tempfile.TemporaryDirectory() as directory:
        output = (
            ("--store", Path(directory, "store")) if options else ("--out", Path(directory, "rows.parquet"))
        )
        return time_earsift("classify", source, *options, *output, executable=executable)


def _find_silero_model() -> Path | None:
    try:
        return Path(str(distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")))
    except PackageNotFoundError:
        return None


def _measure_throughputs(
    cases: dict[str, Callable[[Path], CommandResult]], directory: Path
) -> dict[str, float]:
    """Run `cases` round-robin on `directory`, and return the best audio seconds per second of each."""
    rounds = [{name: run(directory) for name, run in cases.items()} for _ in range(REPEAT_COUNT)]
    audio_s = rounds[0][_LABELS_CASE].summary["audio_seconds"]
    throughputs = {name: audio_s / min(results[name].elapsed_s for results in rounds) for name in cases}
    if silero_model := _find_silero_model():
        throughputs["Silero VAD"] = float(time_script(SILERO_SCRIPT, silero_model, directory).stdout)
    return throughputs


def build_end_to_end_table(datasets: Datasets, baseline_executable: Path | None) -> str:
    """Return the throughputs on the web mix and the podcasts. `baseline_executable` is earsift 0.2.0."""
    cases: dict[str, Callable[[Path], CommandResult]] = {
        _LABELS_CASE: _time_classify,
        "`--utterances --model gender --store`": partial(
            _time_classify, options=("--utterances", "--model=gender")
        ),
    }
    if baseline_executable:
        cases["0.2.0: labels"] = partial(_time_classify, executable=baseline_executable)
        cases["0.2.0: `--segments --model gender --store`"] = partial(
            _time_classify, options=("--segments", "--model=gender"), executable=baseline_executable
        )
    for run in cases.values():  # fill the JIT caches
        run(list_files(datasets.get_web_mix())[0])
    cases = {_BASELINE_CASE: partial(time_script, DECODE_ONLY_SCRIPT), **cases}
    columns = [
        _measure_throughputs(cases, directory)
        for directory in (datasets.get_web_mix(), datasets.get_podcasts())
    ]
    rows = []
    for name in columns[0]:
        cells = [f"{column[name]:,.0f} ({column[name] / column[_BASELINE_CASE]:.0%})" for column in columns]
        rows.append([name, *cells])
    return format_table(("", "web mix", "podcasts"), rows)
