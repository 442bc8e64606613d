"""Resumable trials and Markdown result tables, shared by the experiments of both papers."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from earsift import storage
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import Examples
from earsift.models.schema import compute_hash
from earsift.progress import Progress
from earsift.settings import require_setting
from earsift.version import __version__

type TrialParameters = Mapping[str, Any]
type TrialResult = dict[str, Any]  # a trial's parameters and measurements, as JSON values

_MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"([\\`*_\[\]<>|&!])")


@dataclass(frozen=True)
class PaperSettings:
    """The settings common to both papers.

    Field names are `[paper.settings]` keys. They and the subclass name are hashed into checkpoint names.
    """

    where: tuple[str, ...] = ()  # COLUMN=VALUE filters, applied to every label table
    seed: int = 0

    def __post_init__(self) -> None:
        require_setting(self.seed >= 0, f"seed must be non-negative, got {self.seed}")

    def require_positive(self, *field_names: str) -> None:
        """Raise UsageError unless each of `field_names` is a positive number or a non-empty tuple of them."""
        for name in field_names:
            values = np.atleast_1d(getattr(self, name))
            require_setting(
                len(values) > 0 and values.min() > 0, f"{name} must be positive, got {values.tolist()}"
            )


@dataclass
class TrialRunner[SettingsT]:
    """An executor of trials that checkpoints each result as a JSON file under `output_directory`.

    A trial is one fold or repeat with one combination of parameters.
    """

    context: TaskContext
    output_directory: str
    settings: SettingsT
    computed_count: int = 0
    reused_count: int = 0

    def run_trials(
        self,
        name: str,
        task: Callable[..., TrialResult],
        parameter_grid: Sequence[TrialParameters],
        examples: Examples,
        get_inputs: Callable[[TrialParameters], list[Any]],
    ) -> list[TrialResult]:
        """Return `task(*get_inputs(parameters), **parameters)` for each item of `parameter_grid`, in order.

        `get_inputs` may return futures. It is called lazily, and never for a trial that has a checkpoint.
        """
        urls = self._get_checkpoint_urls(name, parameter_grid, examples)
        results = self.context.read_cached_files(urls, storage.read_json)
        self.reused_count += len(results)
        progress = Progress(f"{name} trials", len(parameter_grid), completed=len(results))
        pending_trials = (
            [url, parameters, *get_inputs(parameters)]
            for url, parameters in zip(urls, parameter_grid, strict=True)
            if url not in results
        )
        for url, result in self.context.runner.map(name, _run_trial, pending_trials, task):
            storage.write_bytes(url, storage.serialize_json(result))
            results[url] = result
            self.computed_count += 1
            progress.advance(1)
        return [results[url] for url in urls]

    def _get_checkpoint_urls(
        self, name: str, parameter_grid: Sequence[TrialParameters], examples: Examples
    ) -> list[str]:
        audio_keys = [get_content_key(url) for url in examples.partitions]
        dataset = (
            examples.labels,
            examples.label,
            examples.group,
            examples.source,
            examples.is_usable,
            audio_keys,
        )
        experiment_digest = compute_hash((__version__, self.settings, dataset))
        trial_digests = [compute_hash((experiment_digest, dict(parameters))) for parameters in parameter_grid]
        return [storage.join(self.output_directory, "trials", f"{name}-{key}.json") for key in trial_digests]


def _run_trial(trial: list[Any], task: Callable[..., TrialResult]) -> tuple[str, TrialResult]:
    url, parameters, *inputs = trial
    return url, {**parameters, **task(*inputs, **parameters)}


def get_content_key(partition_url: str) -> str:
    """Return the prefix of a partition's file name, which depends only on the audio that it holds."""
    file_name = partition_url.rpartition("/")[2]
    return file_name.partition("-")[0]


@dataclass(frozen=True)
class ResultTable:
    """A table of formatted results. The field names are keys of results.json.

    A column whose header starts with "published" holds the paper's figures, measured on other data.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""

    def to_markdown(self) -> str:
        """Return the table as a Markdown section."""
        separator = "|" + " --- |" * len(self.columns)
        lines = [_format_row(self.columns), separator, *map(_format_row, self.rows)]
        paragraphs = [f"## {self.title}", "\n".join(lines)]
        if self.note:
            paragraphs.append(_escape_markdown(self.note))
        return "\n\n".join(paragraphs)


class ExperimentOutput(NamedTuple):
    """The tables of an experiment, and the trial results from which they were computed."""

    tables: list[ResultTable]
    results: dict[str, list[TrialResult]]


def _escape_markdown(text: str) -> str:
    """Escape markup and collapse whitespace, because labels come from an untrusted table."""
    return _MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\1", " ".join(text.split()))


def _format_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(map(_escape_markdown, cells)) + " |"


def filter_results(results: Iterable[TrialResult], **parameters: object) -> list[TrialResult]:
    """Return the `results` of the trials that have the given `parameters`."""
    return [result for result in results if all(result[key] == value for key, value in parameters.items())]


def format_mean_and_std(values: Iterable[float], format_spec: str = ".3f") -> str:
    """Format the mean of `values` and, given at least two, their sample standard deviation in parentheses."""
    values = list(values)
    mean = format(np.mean(values), format_spec)
    if len(values) < 2:
        return mean
    standard_deviation = format(np.std(values, ddof=1), format_spec.lstrip("+"))
    return f"{mean} ({standard_deviation})"
