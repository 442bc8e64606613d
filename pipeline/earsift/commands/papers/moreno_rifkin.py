"""The experiments, the four tables and the figure of Moreno and Rifkin."""

import io
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from earsift import storage
from earsift.arrays import FloatArray
from earsift.commands.dataset.examples import Examples
from earsift.commands.papers.experiment import (
    ExperimentOutput,
    ResultTable,
    TrialResult,
    TrialRunner,
    filter_results,
    format_mean_and_std,
)
from earsift.commands.papers.moreno_rifkin_trials import (
    MorenoSettings,
    compute_split_statistics,
    run_bayes_trial,
    run_svm_trial,
    sample_cepstra,
)
from earsift.errors import UsageError
from earsift.sources.labels import LabelTable
from earsift.storage.overwrite import read_head

TITLE = "Using the Fisher kernel method for web audio classification (Moreno and Rifkin, 2000)"
HISTOGRAM_FILE_NAME = "durations.png"

# The first chunks of the histogram: RGBA, 704 x 352 pixels, 110 dpi, and no text chunk naming the software.
_HISTOGRAM_HEADER = bytes.fromhex(
    "89504e470d0a1a0a"  # PNG signature
    "0000000d49484452000002c0000001600806000000b5dbcf9c"  # IHDR chunk
    "0000000970485973000010eb000010eb015094e87c"  # pHYs chunk
)

# The mixture parameter of the Fisher scores, and the polynomial degree or 0 for the Gaussian kernel.
_SVM_VARIANTS = [("priors", 0), ("means", 0), ("variances", 0), ("means", 2), ("means", 3)]

_PUBLISHED_DATA = {  # file count and total duration
    "speech": ("7,121", "101:40:00"),
    "music": ("4,282", "60:37:00"),
    "other": ("1,631", "11:21:00"),
}
_PUBLISHED_BAYES = {  # accuracy by component count
    20: "0.623 (0.020)",
    68: "0.684 (0.012)",
    100: "0.674 (0.011)",
    116: "0.673 (0.012)",
    132: "0.670 (0.011)",
}
# Accuracy by C: prior scores, mean scores, and mean scores with one-vs-all.
_PUBLISHED_SVM: dict[float, tuple[str, str, str]] = {
    1: ("0.765 (0.015)", "0.774 (0.013)", "0.773 (0.007)"),
    10: ("0.785 (0.014)", "0.799 (0.012)", "0.797 (0.005)"),
    100: ("0.795 (0.012)", "0.797 (0.012)", "0.781 (0.009)"),
    1000: ("0.784 (0.012)", "0.764 (0.007)", "0.730 (0.009)"),
    10_000: ("0.767 (0.013)", "0.749 (0.009)", "0.690 (0.005)"),
}
_NOT_PUBLISHED = ("", "", "")


def run_content_experiment(
    table: LabelTable, examples: Examples, trial_runner: TrialRunner[MorenoSettings]
) -> ExperimentOutput:
    """Write the duration histogram, and compare Bayes' rule (Table 2) with Fisher SVMs (Tables 3 and 4)."""
    settings = trial_runner.settings
    histogram = render_duration_histogram(examples.duration_s[examples.is_usable])
    storage.write_bytes(storage.join(trial_runner.output_directory, HISTOGRAM_FILE_NAME), histogram)
    bayes_results, svm_results = _run_trials(_sample_and_assign_folds(examples, settings), trial_runner)
    tables = [
        _build_dataset_table(examples),
        _build_bayes_table(bayes_results, settings),
        _build_score_table(svm_results, settings),
        *(_build_multiclass_table(svm_results, scaling, settings) for scaling in settings.scalings),
        _build_variant_table(svm_results, settings),
    ]
    return ExperimentOutput(tables, {"bayes": bayes_results, "svm": svm_results})


def _sample_and_assign_folds(examples: Examples, settings: MorenoSettings) -> Examples:
    shuffled = np.random.default_rng(settings.seed).permutation(np.flatnonzero(examples.is_usable))
    examples = examples.select(np.isin(examples.row, shuffled[: settings.recordings]))
    examples = examples.assign_folds(settings.seed, settings.folds)
    for label_index, label in enumerate(examples.labels):
        label_folds = np.unique(examples.fold[examples.is_usable & (examples.label == label_index)])
        if len(label_folds) < settings.folds:
            raise UsageError(f"label {label!r} has too few groups for {settings.folds} folds; reduce `folds`")
    return examples


def _run_trials(
    examples: Examples, trial_runner: TrialRunner[MorenoSettings]
) -> tuple[list[TrialResult], list[TrialResult]]:
    """Return the results of the Bayes trials and of the SVM trials."""
    settings = trial_runner.settings
    runner = trial_runner.context.runner

    @cache
    def get_shared_inputs() -> list[Any]:
        return [
            sample_cepstra(examples, settings, trial_runner.context),
            runner.broadcast(examples),
            settings,
        ]

    @lru_cache(1)  # trials are ordered by split, so only a few splits' statistics are in memory at a time
    def get_split_inputs(split: int) -> list[Any]:
        return [runner.submit("statistics", compute_split_statistics, *get_shared_inputs(), split), settings]

    bayes_grid = [
        {"fold": fold, "components": component_count}
        for fold in range(settings.folds)
        for component_count in settings.components
    ]
    bayes_results = trial_runner.run_trials(
        "bayes", run_bayes_trial, bayes_grid, examples, lambda _: get_shared_inputs()
    )
    svm_grid = [
        {"split": split, "scaling": scaling, "parameter": parameter, "degree": degree}
        for split in range(settings.folds)
        for scaling in settings.scalings
        for parameter, degree in _SVM_VARIANTS
    ]
    svm_results = trial_runner.run_trials(
        "svm", run_svm_trial, svm_grid, examples, lambda parameters: get_split_inputs(parameters["split"])
    )
    return bayes_results, svm_results


def render_duration_histogram(durations_s: FloatArray) -> bytes:
    """Return Figure 1 as a PNG file."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.hist(durations_s, bins=50, range=(0, float(durations_s.max())), log=True, color="#3b6ea5")
    axes.set(xlabel="duration (s)", ylabel="recordings", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    # A matplotlibrc file must not change the image size, which is part of `_HISTOGRAM_HEADER`.
    with rc_context({"savefig.bbox": "standard"}):
        figure.savefig(buffer, format="png", dpi=110, metadata={"Software": None})
    return buffer.getvalue()


def is_duration_histogram(url: str) -> bool:
    """Return whether `url` is an output of `render_duration_histogram`."""
    return read_head(url, len(_HISTOGRAM_HEADER)) == _HISTOGRAM_HEADER


def _build_dataset_table(examples: Examples) -> ResultTable:
    rows = []
    for label_index, label in enumerate(examples.labels):
        class_durations_s = examples.duration_s[examples.is_usable & (examples.label == label_index)]
        total_s = round(class_durations_s.sum())
        total_hms = f"{total_s // 3600}:{total_s // 60 % 60:02}:{total_s % 60:02}"
        rows.append([label, f"{len(class_durations_s):,}", total_hms, *_PUBLISHED_DATA.get(label, ("", ""))])
    durations_s = examples.duration_s[examples.is_usable]
    note = (
        f"Recordings last from {durations_s.min():.1f} to {durations_s.max():.0f} s, and "
        f"{durations_s.mean():.1f} s on average (published: 0.5 to 420 s, and 48 s). "
        f"Figure 1 is {HISTOGRAM_FILE_NAME}."
    )
    columns = ["class", "files", "h:m:s", "published files", "published h:m:s"]
    return ResultTable("Table 1: the data", columns, rows, note)


def _build_bayes_table(results: Sequence[TrialResult], settings: MorenoSettings) -> ResultTable:
    rows = []
    for component_count in settings.components:
        fold_results = filter_results(results, components=component_count)
        accuracy = format_mean_and_std(result["accuracy"] for result in fold_results)
        rows.append([str(component_count), accuracy, _PUBLISHED_BAYES.get(component_count, "")])
    title = "Table 2: Bayes' rule over Gaussian mixtures"
    note = f"Each mixture sees at most {settings.frames:,} frames and {settings.passes} passes of EM."
    return ResultTable(title, ["components", "accuracy", "published"], rows, note)


def _format_svm_metric(
    results: Sequence[TrialResult], capacity_index: int, scheme: str = "one-vs-one", metric: str = "accuracy"
) -> str:
    return format_mean_and_std(result["capacities"][capacity_index][scheme][metric] for result in results)


def _build_score_table(results: Sequence[TrialResult], settings: MorenoSettings) -> ResultTable:
    variants = [(parameter, scaling) for scaling in settings.scalings for parameter in ("priors", "means")]
    results_by_variant = [
        filter_results(results, parameter=parameter, scaling=scaling, degree=0)
        for parameter, scaling in variants
    ]
    rows = []
    for index, capacity in enumerate(settings.capacities):
        accuracies = [_format_svm_metric(variant_results, index) for variant_results in results_by_variant]
        rows.append([f"{capacity:g}", *accuracies, *_PUBLISHED_SVM.get(capacity, _NOT_PUBLISHED)[:2]])
    measured_columns = [f"{parameter}, {scaling}" for parameter, scaling in variants]
    columns = ["C", *measured_columns, "published priors", "published means"]
    note = (
        'The paper\'s "var" is too large for a variance of accuracies, and is read as a standard deviation.'
    )
    return ResultTable("Table 3: prior against mean scores, one-vs-one", columns, rows, note)


def _build_multiclass_table(
    results: Sequence[TrialResult], scaling: str, settings: MorenoSettings
) -> ResultTable:
    schemes = ("one-vs-one", "one-vs-all", "hybrid")
    mean_score_results = filter_results(results, scaling=scaling, parameter="means", degree=0)
    rows = []
    for index, capacity in enumerate(settings.capacities):
        accuracies = [_format_svm_metric(mean_score_results, index, scheme) for scheme in schemes]
        ambiguous_fraction = _format_svm_metric(mean_score_results, index, "one-vs-all", "ambiguous")
        published = _PUBLISHED_SVM.get(capacity, _NOT_PUBLISHED)[1:]
        rows.append([f"{capacity:g}", *accuracies, ambiguous_fraction, *published])
    columns = ["C", *schemes, "ambiguous share", "published one-vs-one", "published one-vs-all"]
    note = "The published hybrid reaches 0.8179 (0.0457) at C = 100, with an ambiguous share of about 0.1."
    return ResultTable(f"Table 4: multiclass schemes on {scaling} mean scores", columns, rows, note)


def _format_tuned_accuracy(results: Sequence[TrialResult]) -> str:
    """Format the one-vs-one test accuracy at the C with the best validation accuracy in each split."""
    best_scores = [max(result["capacities"], key=lambda scores: scores["validation"]) for result in results]
    return format_mean_and_std(scores["one-vs-one"]["accuracy"] for scores in best_scores)


def _build_variant_table(results: Sequence[TrialResult], settings: MorenoSettings) -> ResultTable:
    rows = []
    for parameter, degree in _SVM_VARIANTS:
        kernel_name = f"polynomial, degree {degree}" if degree else "Gaussian"
        accuracies = [
            _format_tuned_accuracy(
                filter_results(results, parameter=parameter, degree=degree, scaling=scaling)
            )
            for scaling in settings.scalings
        ]
        rows.append([parameter, kernel_name, *accuracies])
    note = "One-vs-one, with C chosen on the validation part. The paper calls the last three rows poor."
    return ResultTable("Every kind of score and kernel", ["scores", "kernel", *settings.scalings], rows, note)
