"""Comparisons with baselines. Each function times both sides, and yields the rows of one table.

Loose files are standalone files in a directory, as opposed to members of an archive.
"""

import json
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.parquet as pq
from sklearn.mixture import GaussianMixture

from benchmarks.loopback import serve_bucket
from benchmarks.paths import EARSIFT_COMMAND, list_files
from benchmarks.speed.datasets import ARCHIVE_WRITERS, MAJORITY_PREFIX, Datasets
from benchmarks.speed.scripts import DECODE_ONLY_SCRIPT, LIBROSA_SCRIPT
from benchmarks.tables import Measurement
from benchmarks.timing import (
    REPEAT_COUNT,
    measure_best_times,
    pin_to_one_core,
    time_call,
    time_command,
    time_earsift,
    time_script,
)
from earsift import classify
from earsift.audio.decode.recording import load_frame_blocks
from earsift.audio.features.cepstra import CepstraSettings, compute_cepstra
from earsift.cluster.local_cluster import start_local_cluster
from earsift.commands.train.methods.fisher_svm import FisherSVMSettings
from earsift.commands.train.train import resolve_train_options
from earsift.models.fisher.em import EMSettings, initialize_state, update_state
from earsift.models.fisher.gmm import compute_statistics
from earsift.models.validation import FOLD_COUNT
from earsift.process_settings import tune_process

_S3_LATENCY_S = 0.05
_PAPER_COMPONENTS_PER_CLASS = 68
_MFCC_PROGRAM = (
    "import librosa, sys; librosa.feature.mfcc(y=librosa.load(sys.argv[1], sr=16000)[0], sr=16000)"
)


class _ClassifyRun(NamedTuple):
    elapsed_s: float
    rows: list[dict[str, Any]]

    @property
    def audio_s(self) -> float:
        return sum(row["duration_s"] for row in self.rows)

    @property
    def throughput(self) -> float:
        """Audio seconds per second."""
        return self.audio_s / self.elapsed_s

    def get_labels(self, key_column: str) -> dict[str, str]:
        """Return the `content` labels, keyed by the last path component of `key_column`."""
        return {row[key_column].rpartition("/")[2]: row["content"] for row in self.rows}


def _run_classify(source: Path | str, *options: object) -> _ClassifyRun:
    with tempfile.TemporaryDirectory() as directory:
        results_path = Path(directory, "results.parquet")
        result = time_earsift("classify", source, *options, "--out", results_path)
        status_counts = result.summary["status"]
        if not set(status_counts) <= {"ok", "silent"}:
            sys.exit(f"expected only the statuses ok and silent in {source}, got {status_counts}")
        return _ClassifyRun(result.elapsed_s, pq.read_table(results_path).to_pylist())


_run_classify_cached = cache(_run_classify)


def _time_classify(source: Path) -> float:
    return _run_classify(source).elapsed_s


def _time_decoding(directory: Path) -> float:
    return time_script(DECODE_ONLY_SCRIPT, directory).elapsed_s


def _compare_throughput(
    name: str, throughput: float, baseline: float, value_format: str, note: str = ""
) -> Measurement:
    """Return the ratio of two throughputs, which are in audio seconds per second."""
    details = f"{throughput:,.0f} against {baseline:,.0f} audio s/s{note}"
    return Measurement(name, format(throughput / baseline, value_format), details)


def compare_corpus(datasets: Datasets) -> Iterator[Measurement]:
    """Compare `classify` on the corpus with the librosa pipeline and with decoding only."""
    sample = datasets.get_sample()
    corpus = datasets.get_corpus()
    librosa_s, earsift_s, decoding_s = measure_best_times(
        lambda: float(time_script(LIBROSA_SCRIPT, "classify", sample).stdout),
        partial(_time_classify, corpus),
        partial(_time_decoding, corpus),
    )
    corpus_audio_s = _run_classify_cached(corpus).audio_s
    throughput = corpus_audio_s / earsift_s
    librosa_throughput = _run_classify_cached(sample).audio_s / librosa_s
    yield _compare_throughput("Corpus: speed relative to librosa", throughput, librosa_throughput, ".2f")
    yield _compare_throughput(
        "Corpus: speed relative to decoding", throughput, corpus_audio_s / decoding_s, ".0%"
    )


def compare_sampled_podcasts(datasets: Datasets) -> Iterator[Measurement]:
    """Compare `--listen 30` with decoding only, and its labels with those of the full recordings."""
    podcasts = datasets.get_podcasts()
    links = datasets.get_links(podcasts, datasets.sizes.podcasts * datasets.sizes.links_per_podcast)
    decoding_times_s = []
    sampled_runs: dict[Path, list[_ClassifyRun]] = {podcasts: [], links: []}
    for _ in range(REPEAT_COUNT):
        decoding_times_s.append(_time_decoding(podcasts))
        for source, runs in sampled_runs.items():
            runs.append(_run_classify(source, "--listen", 30))
    full_run = _run_classify_cached(podcasts)
    decoding_throughput = full_run.audio_s / min(decoding_times_s)
    for runs in sampled_runs.values():
        best_run = min(runs, key=lambda run: run.elapsed_s)
        mean_sampled_s = np.mean([row["heard_s"] for row in best_run.rows])
        name = f"`--listen 30` on {len(best_run.rows)} podcasts: speed relative to decoding"
        note = f"; {mean_sampled_s:.0f} s sampled per podcast"
        yield _compare_throughput(name, best_run.throughput, decoding_throughput, ".1f", note)

    sampled_labels = sampled_runs[podcasts][0].get_labels("uri")
    matches = [
        sampled_labels[name] == label
        for name, label in full_run.get_labels("uri").items()
        if name.startswith(MAJORITY_PREFIX)
    ]
    yield Measurement(
        "`--listen 30`: agreement with full decoding",
        f"{np.mean(matches):.0%}",
        f"{sum(matches)} of {len(matches)} in which one label has over two thirds of the time",
    )


def compare_short_files(datasets: Datasets) -> Iterator[Measurement]:
    """Compare `classify` with decoding only, on files whose cost is mostly overhead."""
    directory = datasets.get_short_files(datasets.sizes.short_files)
    run = _run_classify_cached(directory)
    decoding_throughput = run.audio_s / _time_decoding(directory)
    yield _compare_throughput(
        "Half-second files: speed relative to decoding", run.throughput, decoding_throughput, ".0%"
    )
    file_count = len(run.rows)
    yield Measurement(
        "Half-second files per second", f"{file_count / run.elapsed_s:,.0f}", f"{file_count:,} files"
    )


def _compare_with_loose_files(title: str, source: Path | str, loose_directory: Path) -> Measurement:
    loose_run = _run_classify_cached(loose_directory)
    run = _run_classify(source)
    if run.get_labels("digest") != loose_run.get_labels("digest"):
        sys.exit(f"the labels of {source} differ from those of {loose_directory}")
    name = f"{title}: speed relative to loose local files"
    return _compare_throughput(name, run.throughput, loose_run.throughput, ".0%", "; same labels")


def compare_archives(datasets: Datasets) -> Iterator[Measurement]:
    """Compare each archive format with loose files."""
    for archive_format in ARCHIVE_WRITERS:
        yield _compare_with_loose_files(
            archive_format, datasets.get_archive(archive_format), datasets.get_corpus()
        )


def compare_s3(datasets: Datasets) -> Iterator[Measurement]:
    """Compare a high-latency loopback bucket with local files."""
    corpus = datasets.get_corpus()
    title = f"S3 with {1000 * _S3_LATENCY_S:.0f} ms of latency"
    with serve_bucket(corpus, _S3_LATENCY_S) as bucket_url:
        measurement = _compare_with_loose_files(title, bucket_url, corpus)
    yield measurement


def compare_worker_counts(datasets: Datasets) -> Iterator[Measurement]:
    """Compare two workers with one, on clusters that are already running."""
    corpus = datasets.get_corpus()
    with start_local_cluster(1) as one_worker, start_local_cluster(2) as two_workers:
        for client in (one_worker, two_workers):
            classify(list_files(datasets.get_sample())[:100], client=client)  # warm-up
        serial_s, parallel_s = measure_best_times(
            partial(time_call, lambda: classify(corpus, client=one_worker)),
            partial(time_call, lambda: classify(corpus, client=two_workers)),
        )
    audio_s = _run_classify_cached(corpus).audio_s
    name = "Speedup from two workers, excluding start-up"
    yield _compare_throughput(name, audio_s / parallel_s, audio_s / serial_s, ".2f")


def compare_em_iteration(datasets: Datasets) -> Iterator[Measurement]:
    """Compare one EM iteration with scikit-learn's."""
    tune_process()
    feature_blocks = []
    for path in list_files(datasets.get_sample()):
        feature_blocks += [compute_cepstra(frames, CepstraSettings()) for frames in load_frame_blocks(path)]
        if sum(map(len, feature_blocks)) >= datasets.sizes.em_frames:
            break
    features = np.ascontiguousarray(np.concatenate(feature_blocks))
    column_major_features = np.asfortranarray(features)  # the layout that `compute_cepstra` returns
    settings = EMSettings()
    state = initialize_state(features[::20], _PAPER_COMPONENTS_PER_CLASS, settings, seed=0)
    sklearn_mixture = GaussianMixture(
        _PAPER_COMPONENTS_PER_CLASS, covariance_type="diag", max_iter=1, reg_covar=0.01, random_state=0
    )

    def run_sklearn_iteration() -> None:
        # `fit` would add a second E step.
        _, log_responsibilities = sklearn_mixture._e_step(features)
        sklearn_mixture._m_step(features, log_responsibilities)

    def run_earsift_iteration() -> None:
        update_state(state, compute_statistics(state.mixture, column_major_features), settings)

    with warnings.catch_warnings(action="ignore"), pin_to_one_core():
        sklearn_mixture.fit(features[::20])
        sklearn_s, earsift_s = measure_best_times(
            partial(time_call, run_sklearn_iteration), partial(time_call, run_earsift_iteration)
        )
    million_frames = len(features) / 1e6
    yield Measurement(
        "EM iteration: speed relative to scikit-learn in float32",
        f"{sklearn_s / earsift_s:.2f}",
        f"{million_frames / earsift_s:.1f} against {million_frames / sklearn_s:.1f} million frames/s",
    )


def _format_set_options(overrides: dict[str, Any], prefix: str = "--set=") -> Iterator[str]:
    for key, value in overrides.items():
        if isinstance(value, dict):
            yield from _format_set_options(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}={value}"


def _serialize_baseline_settings(settings: FisherSVMSettings) -> str:
    """Return the JSON with which the librosa pipeline trains an equivalent model."""
    return json.dumps(
        {
            "deltas": settings.cepstra.deltas,
            "stride": settings.cepstra.stride,
            "passage_frames": settings.passage_frames,
            "components": settings.components,
            "max_iter": settings.em.passes,
            "tolerance": settings.em.tolerance,
            "max_frames": settings.em.frames,
            "dimensions": settings.dimensions,
            "kernel_widths": settings.svm.widths,
            "C": settings.svm.capacities,
            "fold_count": FOLD_COUNT,
        }
    )


def compare_training(datasets: Datasets) -> Iterator[Measurement]:
    """Compare `train` with the librosa pipeline, with the default settings and with the paper's."""
    table_path = datasets.get_training_table()
    recording_count = len(table_path.read_text().splitlines()) - 1
    paper_overrides = {
        "components": _PAPER_COMPONENTS_PER_CLASS,
        "cepstra": {"deltas": 1},
        "em": {"frames": 0},
    }
    for title, overrides in (("Default settings", {}), ("The paper's mixtures", paper_overrides)):
        with tempfile.TemporaryDirectory() as directory:
            options = [*_format_set_options(overrides), "--out", Path(directory, "trained.model")]
            earsift_s = time_earsift("train", table_path, *options).elapsed_s
        baseline_settings = _serialize_baseline_settings(resolve_train_options(settings=overrides).settings)
        baseline_s = time_script(LIBROSA_SCRIPT, "train", table_path, baseline_settings).elapsed_s
        yield Measurement(
            f"{title}: speed relative to librosa and scikit-learn",
            f"{baseline_s / earsift_s:.2f}",
            f"{earsift_s:.0f} s against {baseline_s:.0f} s, {recording_count:,} recordings",
        )


def compare_startup(datasets: Datasets) -> Iterator[Measurement]:
    """Time `--help`, and compare `classify` on one short file with librosa's MFCCs."""
    clip_path = next(path for path in list_files(datasets.get_sample()) if path.suffix == ".mp3")
    help_s, earsift_s, librosa_s = measure_best_times(
        lambda: time_command(EARSIFT_COMMAND, "--help").elapsed_s,
        lambda: time_command(EARSIFT_COMMAND, "classify", clip_path).elapsed_s,
        lambda: time_command(sys.executable, "-c", _MFCC_PROGRAM, clip_path).elapsed_s,
    )
    yield Measurement("`earsift --help`", f"{help_s:.2f} s", f"best of {REPEAT_COUNT}")
    yield Measurement(
        "One short file: time relative to librosa's MFCCs",
        f"{earsift_s / librosa_s:.2f}",
        f"{earsift_s:.2f} s against {librosa_s:.2f} s, best of {REPEAT_COUNT}",
    )


# Keyed by the value of `--only`.
COMPARISONS: dict[str, Callable[[Datasets], Iterator[Measurement]]] = {
    "corpus": compare_corpus,
    "podcasts": compare_sampled_podcasts,
    "short": compare_short_files,
    "archives": compare_archives,
    "s3": compare_s3,
    "workers": compare_worker_counts,
    "em": compare_em_iteration,
    "training": compare_training,
    "startup": compare_startup,
}
