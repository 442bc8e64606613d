"""Grouped cross-validation over passages: selecting folds, scoring them, and calibrating the scores.

A passage is an interval of a recording, of bounded length, that a model scores as one input.
"""

from collections.abc import Callable, Mapping

import numpy as np

from earsift.arrays import FloatArray, Frames, IntArray
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.examples import ExampleRows, Examples
from earsift.errors import UsageError
from earsift.models.calibration import Calibration, calibrate, compute_balanced_weights

# By fold: a function that scores passages with a model fitted without that fold.
type FoldScorers = Mapping[int, Callable[[list[Frames]], FloatArray]]


def list_validation_folds(examples: Examples) -> list[int]:
    """Return the folds that have original examples. Raise UsageError if a class is in only one fold."""
    for index, label in enumerate(examples.labels):
        if len(np.unique(examples.fold[examples.is_original & (examples.label == index)])) < 2:
            raise UsageError(
                f"the class {label!r} has too few groups for validation; add recordings from more groups"
            )
    return np.unique(examples.fold[examples.is_original]).tolist()


def select_validation_folds(
    examples: Examples, example_indices: IntArray, min_recordings: int, min_folds: int = 1
) -> list[int]:
    """Return the fewest leading folds that hold `min_recordings` of `example_indices` and every label."""
    example_folds = examples.fold[example_indices]
    folds = [fold for fold in list_validation_folds(examples) if fold in example_folds]
    for fold_count in range(min_folds, len(folds)):
        held_out_labels = examples.label[example_indices][np.isin(example_folds, folds[:fold_count])]
        if len(held_out_labels) >= min_recordings and len(np.unique(held_out_labels)) == len(examples.labels):
            return folds[:fold_count]
    return folds


def score_folds(
    examples: Examples, scorers: FoldScorers, passage_frames: int, context: TaskContext
) -> ExampleRows:
    """Return the held-out scores of each original passage in the folds of `scorers`."""
    originals = examples.select(examples.is_original)
    return ExampleRows.concatenate(
        context.map_tasks(
            "validating", _score_partition, examples.partitions, originals, scorers, passage_frames
        )
    )


def _score_partition(
    partition: str, examples: Examples, scorers: FoldScorers, passage_frames: int
) -> ExampleRows:
    rows = examples.read_passages(partition, passage_frames)
    row_folds = examples.fold[rows.example_indices]
    return ExampleRows.concatenate(
        [rows[row_folds == fold].encode_passages(scorer) for fold, scorer in scorers.items()]
    )


def compute_sample_weights(examples: Examples, rows: ExampleRows, *, balance: bool) -> FloatArray:
    """Return weights with a mean of one, dividing each recording's weight among its `rows`.

    Recordings have equal weights, unless `balance` equalizes the classes and sources.
    """
    example_indices, inverse = np.unique(rows.example_indices, return_inverse=True)
    weights = rows.weight / np.bincount(inverse, rows.weight)[inverse]
    if balance:
        weights *= compute_balanced_weights(
            examples.label[example_indices], examples.source[example_indices]
        )[inverse]
    return weights / weights.mean()


def calibrate_rows(
    examples: Examples, rows: ExampleRows, scores: FloatArray, *, balance: bool
) -> Calibration:
    """Fit a calibration to held-out `scores`. Without `balance`, it has no bias and keeps the argmax."""
    true_labels = examples.label[rows.example_indices]
    if len(np.unique(true_labels)) < len(examples.labels):
        return Calibration(1.0, np.zeros(len(examples.labels)))
    return calibrate(
        scores, true_labels, compute_sample_weights(examples, rows, balance=balance), bias=balance
    )
