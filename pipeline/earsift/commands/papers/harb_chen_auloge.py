"""The experiments and the three tables of Harb, Chen and Auloge."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

import numpy as np

from earsift.commands.dataset.examples import Examples
from earsift.commands.papers.experiment import (
    ExperimentOutput,
    PaperSettings,
    ResultTable,
    TrialParameters,
    TrialResult,
    TrialRunner,
    filter_results,
    format_mean_and_std,
)
from earsift.commands.papers.harb_chen_auloge_trials import (
    ProtocolDurations,
    compute_split_windows,
    run_experts_trial,
    split_examples,
)
from earsift.commands.papers.low_bit_rate import transcode_partitions
from earsift.models.experts.fitting import ExpertsHyperparameters
from earsift.sources.labels import LabelTable

TITLE = "Mixture of experts for audio classification (Harb, Chen and Auloge, 2004)"

WEIGHTING_DURATIONS = ProtocolDurations(training_s=600, test_s=1000, decisions_s=(1,))
GENDER_DURATIONS = ProtocolDurations(training_s=1000, test_s=1000, decisions_s=(1, 5))
GENRE_DURATIONS = ProtocolDurations(training_s=800, test_s=1600, decisions_s=(4,))
_GENRE_EXPERT_COUNTS = (1, 2, 3)
_GENRE_COLUMNS = ("1 expert", "2 experts", "3 experts")

_PUBLISHED_WEIGHTING = {  # accuracy in % and training speed
    "equal": ("81.3", "fast"),
    "novelty": ("83.5", "slow"),
    "error": ("83.6", "slow"),
    "gate": ("78.7", "very slow"),
}
_PUBLISHED_GENDER = {  # by expert count and decision duration in seconds
    (3, 1): "96, 90, 93.0",
    (3, 5): "99, 95, 97.5",
    (1, 1): "95, 90, 92.5",
    (1, 5): "97, 97, 97.0",
}
_PUBLISHED_GENRE = {  # accuracy in % with 1, 2 and 3 experts
    "metal": ("44.0", "43.5", "55.8"),
    "hip hop": ("24.8", "71.8", "59.5"),
    "new metal": ("47.0", "55.8", "58.8"),
    "smooth jazz": ("75.5", "73.5", "75.5"),
    "soft pop rock": ("58.8", "54.0", "59.3"),
    "disco": ("59.0", "52.8", "60.5"),
    "average": ("51.5", "58.6", "61.6"),
}


@dataclass(frozen=True)
class HarbSettings(PaperSettings):
    """The settings that the paper does not specify."""

    repeats: int = 10  # random splits into training and test groups; the paper has one
    units: int = 128  # in each expert's hidden layer
    epochs: int = 40

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("repeats", "units", "epochs")


def run_gender_experiment(
    table: LabelTable, examples: Examples, trial_runner: TrialRunner[HarbSettings]
) -> ExperimentOutput:
    """Compare expert weightings on low bit rate MP3 (Table 1), and one expert with three (Table 2)."""
    weighting_results = _run_repeats(
        "weighting",
        examples,
        WEIGHTING_DURATIONS,
        [{"experts": 3, "weighting": weighting} for weighting in _PUBLISHED_WEIGHTING],
        trial_runner,
        preprocess=lambda: _transcode_examples(table, examples, trial_runner),
    )
    results = _run_repeats(
        "gender", examples, GENDER_DURATIONS, [{"experts": 3}, {"experts": 1}], trial_runner
    )
    tables = [
        _build_weighting_table(weighting_results),
        _build_gender_table(results, examples.labels),
        _build_combination_table("gender", results, decision_s=1),
    ]
    return ExperimentOutput(tables, {"weighting": weighting_results, "experts": results})


def run_genre_experiment(
    table: LabelTable, examples: Examples, trial_runner: TrialRunner[HarbSettings]
) -> ExperimentOutput:
    """Compare one, two and three experts on musical genres (Table 3)."""
    variants = [{"experts": expert_count} for expert_count in _GENRE_EXPERT_COUNTS]
    results = _run_repeats("genre", examples, GENRE_DURATIONS, variants, trial_runner)
    published_table = ResultTable(
        "Table 3 as published, on other genres",
        ["genre", *(f"published, {column}" for column in _GENRE_COLUMNS)],
        [[genre, *accuracies] for genre, accuracies in _PUBLISHED_GENRE.items()],
    )
    tables = [
        _build_genre_table(results, examples.labels, decision_s=4),
        published_table,
        _build_combination_table("genre", results, decision_s=4),
    ]
    return ExperimentOutput(tables, {"experts": results})


def _transcode_examples(
    table: LabelTable, examples: Examples, trial_runner: TrialRunner[HarbSettings]
) -> Examples:
    """Return `examples` with low bit rate frames for the recordings that any repeat of Table 1 uses."""
    settings = trial_runner.settings
    index_arrays: list[np.ndarray] = []
    for repeat in range(settings.repeats):
        index_arrays += split_examples(examples, WEIGHTING_DURATIONS, seed=settings.seed, repeat=repeat)
    required_examples = examples.select(np.isin(examples.row, np.concatenate(index_arrays)))
    return replace(examples, partitions=transcode_partitions(table, required_examples, trial_runner.context))


def _run_repeats(
    name: str,
    examples: Examples,
    durations: ProtocolDurations,
    variants: Sequence[TrialParameters],
    trial_runner: TrialRunner[HarbSettings],
    preprocess: Callable[[], Examples] | None = None,
) -> list[TrialResult]:
    """Run each of `variants` on each repeat's split.

    `preprocess` returns the examples to use instead of `examples`. It is called only if a trial is pending.
    """
    runner = trial_runner.context.runner
    settings = trial_runner.settings
    hyperparameters = ExpertsHyperparameters(units=settings.units, epochs=settings.epochs, balance=False)

    @cache
    def broadcast_examples() -> Any:
        return runner.broadcast(preprocess() if preprocess else examples)

    @lru_cache(1)  # trials are ordered by repeat
    def get_repeat_inputs(repeat: int) -> list[Any]:
        windows = runner.submit(
            "windows", compute_split_windows, broadcast_examples(), durations, settings.seed, repeat
        )
        return [windows, durations, hyperparameters, settings.seed]

    grid = [{"repeat": repeat, **variant} for repeat in range(settings.repeats) for variant in variants]
    return trial_runner.run_trials(
        name, run_experts_trial, grid, examples, lambda parameters: get_repeat_inputs(parameters["repeat"])
    )


def _get_recall_percentages(results: Sequence[TrialResult], decision_s: int, rule: str = "sum") -> np.ndarray:
    """Return the recalls in %, of shape (n_repeats, n_classes)."""
    return 100 * np.array([result["recalls"][rule][str(decision_s)] for result in results])


def _format_average_recall(results: Sequence[TrialResult], decision_s: int, rule: str = "sum") -> str:
    return format_mean_and_std(_get_recall_percentages(results, decision_s, rule).mean(axis=1), ".1f")


def _format_class_recalls(results: Sequence[TrialResult], decision_s: int) -> list[str]:
    return [format_mean_and_std(column, ".1f") for column in _get_recall_percentages(results, decision_s).T]


def _format_gain(results: Sequence[TrialResult], baseline: Sequence[TrialResult], decision_s: int) -> str:
    """Format the difference in average recall from `baseline`, paired by repeat."""
    if results == baseline:
        return ""
    differences = _get_recall_percentages(results, decision_s) - _get_recall_percentages(baseline, decision_s)
    return format_mean_and_std(differences.mean(axis=1), "+.1f")


def _describe_durations(results: Sequence[TrialResult]) -> str:
    def format_range(key: str) -> str:
        class_means = np.mean([result[key] for result in results], axis=0).round().astype(int)
        return " to ".join(f"{seconds:,}" for seconds in sorted({class_means.min(), class_means.max()}))

    training_range = format_range("training_s")
    test_range = format_range("test_s")
    return f"Each class has {training_range} s for training and {test_range} s for testing."


def _build_weighting_table(results: Sequence[TrialResult]) -> ResultTable:
    baseline = filter_results(results, weighting="equal")
    rows = []
    for weighting, published in _PUBLISHED_WEIGHTING.items():
        row_results = filter_results(results, weighting=weighting)
        time_ratios = [
            result["training_cpu_s"] / baseline_result["training_cpu_s"]
            for result, baseline_result in zip(row_results, baseline, strict=True)
        ]
        accuracy = _format_average_recall(row_results, decision_s=1)
        gain = _format_gain(row_results, baseline, decision_s=1)
        rows.append([weighting, accuracy, gain, f"{np.median(time_ratios):.1f}", *published])
    measured_columns = ["weights", "accuracy %", "gain over equal", "training time, equal = 1"]
    return ResultTable(
        "Table 1: weights for three experts, on MP3 at 8 kbit/s",
        [*measured_columns, "published accuracy %", "published training"],
        rows,
        _describe_durations(results),
    )


def _build_gender_table(results: Sequence[TrialResult], labels: Sequence[str]) -> ResultTable:
    baseline = filter_results(results, experts=1)
    rows = []
    for (expert_count, decision_s), published in _PUBLISHED_GENDER.items():
        row_results = filter_results(results, experts=expert_count)
        class_recalls = _format_class_recalls(row_results, decision_s)
        average = _format_average_recall(row_results, decision_s)
        gain = _format_gain(row_results, baseline, decision_s)
        rows.append([str(expert_count), f"{decision_s} s", *class_recalls, average, gain, published])
    return ResultTable(
        "Table 2: accuracy in % on unseen speakers",
        ["experts", "decision", *labels, "average", "gain over one", "published male, female, average"],
        rows,
        _describe_durations(results),
    )


def _build_genre_table(results: Sequence[TrialResult], labels: Sequence[str], decision_s: int) -> ResultTable:
    baseline = filter_results(results, experts=1)
    columns = [[*labels, "average", "gain over one"]]
    for expert_count in _GENRE_EXPERT_COUNTS:
        column_results = filter_results(results, experts=expert_count)
        class_recalls = _format_class_recalls(column_results, decision_s)
        average = _format_average_recall(column_results, decision_s)
        columns.append([*class_recalls, average, _format_gain(column_results, baseline, decision_s)])
    return ResultTable(
        f"Table 3: accuracy in % for each genre, at {decision_s} s",
        ["genre", *_GENRE_COLUMNS],
        [list(row) for row in zip(*columns, strict=True)],
        _describe_durations(results),
    )


def _build_combination_table(task: str, results: Sequence[TrialResult], decision_s: int) -> ResultTable:
    rules = ("sum", "product", "vote")
    mixture_results = filter_results(results, experts=3)
    row = [_format_average_recall(mixture_results, decision_s, rule) for rule in rules]
    return ResultTable(f"Combining three experts: accuracy in % ({task}, {decision_s} s)", rules, [row])
