"""The clips of a label table, their classification and bootstrap intervals, for the accuracy benchmarks."""

import argparse
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.paths import CORPUS_DIRECTORY, EARSIFT_COMMAND
from earsift.sources.labels import read_labels

BOOTSTRAP_RESAMPLES = 1000

type Ratios = Mapping[str, tuple[float, float]]  # the numerator and denominator of each metric


@dataclass(frozen=True)
class Clip:
    """A row of a label table."""

    path: Path
    label: str
    group: str


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that select the clips, the model and the random seed."""
    parser.add_argument(
        "table", nargs="?", type=Path, default=CORPUS_DIRECTORY / "content.csv", help="a table of local files"
    )
    parser.add_argument("--where", action="append", metavar="COL=VALUE", help="default: split=test")
    parser.add_argument("--model", default="content")
    parser.add_argument("--seed", type=int, default=0)


def read_clips(table_path: Path, where: list[str] | None) -> list[Clip]:
    """Return the rows of a label table that match `where`, or by default its test split."""
    rows = read_labels(table_path, where or ["split=test"]).rows.to_pylist()
    return [Clip(Path(row["uri"]), row["label"], row["group"]) for row in rows]


def run_classify(input_directory: Path, output_path: Path, models: Sequence[str], *options: str) -> None:
    """Run the installed `earsift classify` on `input_directory`."""
    model_options = [f"--model={model}" for model in models]
    subprocess.run(
        [EARSIFT_COMMAND, "classify", input_directory, "--out", output_path, *model_options, *options],
        check=True,
    )


def format_ratio(numerators: ArrayLike, denominators: ArrayLike, groups: ArrayLike) -> str:
    """Format sum(`numerators`) / sum(`denominators`), with a 95% interval from resampling `groups`."""
    _, group_indices = np.unique(groups, return_inverse=True)
    group_numerators = np.bincount(group_indices, np.asarray(numerators))
    group_denominators = np.bincount(group_indices, np.asarray(denominators))
    group_count = len(group_numerators)
    resamples = np.random.default_rng(0).integers(group_count, size=(BOOTSTRAP_RESAMPLES, group_count))
    ratios = group_numerators[resamples].sum(axis=1) / group_denominators[resamples].sum(axis=1)
    lower, upper = np.quantile(ratios, [0.025, 0.975])
    return f"{group_numerators.sum() / group_denominators.sum():.1%} ({lower:.1%} to {upper:.1%})"


def print_pooled_ratios(ratios_by_recording: Mapping[str, Ratios]) -> None:
    """Print each metric, pooled over the recordings, with an interval from resampling them."""
    names = list(ratios_by_recording)
    for metric in ratios_by_recording[names[0]]:
        numerators, denominators = np.transpose([ratios_by_recording[name][metric] for name in names])
        print(f"{metric}: {format_ratio(numerators, denominators, names)}")
