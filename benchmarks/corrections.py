"""Measure the accuracy that `train --extend` gains from a few examples, and loses on other data.

New labels: train on 10 examples of each class of esc10.csv. Recall is measured on that class's
rows whose `group` has no training example.
Corrections: train on 40 rows of each of `--sources`, which are absent from the model's training set and on
which it makes errors. The rows are either random or the least confident, which the HTML report lists first.
The regression is the loss of accuracy, in percentage points, on the `--split` rows of content.csv, excluding
the class or source under test. With `--split train`, no test recording is read.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.paths import CORPUS_DIRECTORY
from earsift import Model, load_model, train
from earsift.audio.decode.recording import load_frame_blocks
from earsift.models import passages

NEW_LABEL_EXAMPLES = 10
CORRECTION_COUNT = 40


class ExtensionEvaluator:
    """Extends a model and evaluates the result.

    A model's encoder maps each passage (a bounded-length interval of frames) to a vector, and its head
    classifies the vectors. Extension changes only the head, so each recording is encoded once.
    """

    def __init__(
        self,
        base_model: Model,
        corpus_directory: Path,
        paths: list[str],
        regression_rows: pd.DataFrame,
    ) -> None:
        self.base_model = base_model
        self.corpus_directory = corpus_directory.absolute()
        self.paths = paths
        self.regression_rows = regression_rows
        self.training_cpu_seconds: list[float] = []
        vectors = []
        weights = []
        for path in paths:
            passages_by_block = [
                base_model.split_passages(frames) for frames in load_frame_blocks(corpus_directory / path)
            ]
            vectors.append(np.concatenate([base_model.encoder.encode(block) for block in passages_by_block]))
            weights.append(np.concatenate([passages.compute_weights(block) for block in passages_by_block]))
        self.recording_indices = np.repeat(range(len(paths)), list(map(len, weights)))
        self.vectors = np.concatenate(vectors)
        self.weights = np.concatenate(weights)
        self.base_probabilities = self.predict_proba(base_model)
        self.base_predictions = self.base_probabilities.idxmax(axis=1)

    def predict_proba(self, model: Model) -> pd.DataFrame:
        """Return the probability of each label (columns) for each recording (rows)."""
        outputs = model.head.predict(self.vectors)[:, : len(model.labels)]
        means = passages.average_by_recording(outputs, self.weights, self.recording_indices, len(self.paths))
        return pd.DataFrame(means, self.paths, list(model.labels))

    def extend_and_predict(self, training_rows: pd.DataFrame) -> pd.Series:
        """Extend the base model with `training_rows`, and return its label for every recording."""
        absolute_paths = [self.corpus_directory / path for path in training_rows.index]
        with tempfile.TemporaryDirectory() as directory:
            table_path = Path(directory, "corrections.csv")
            training_rows.assign(path=absolute_paths).to_csv(table_path, index=False)
            start_cpu_s = time.process_time()
            model = train(table_path, extend=self.base_model, workers=1)
            self.training_cpu_seconds.append(time.process_time() - start_cpu_s)
        return self.predict_proba(model).idxmax(axis=1)

    def compute_regression(self, predictions: pd.Series, excluded_rows: pd.DataFrame) -> float:
        """Return the loss of accuracy in percentage points, ignoring `excluded_rows`."""
        rows = self.regression_rows.drop(excluded_rows.index, errors="ignore")
        added_errors = count_errors(predictions, rows) - count_errors(self.base_predictions, rows)
        return 100 * added_errors / len(rows)


def count_errors(predictions: pd.Series, rows: pd.DataFrame) -> int:
    """Count the `rows` whose label differs from `predictions`. Both are indexed by path."""
    return int((predictions[rows.index] != rows["label"]).sum())


def report_new_labels(
    evaluator: ExtensionEvaluator, rows: pd.DataFrame, trial_count: int, rng: np.random.Generator
) -> None:
    """Add each label of `rows` to the model separately, and print the mean recall and regression."""
    trials = []
    for label, label_rows in rows.groupby("label"):
        for _ in range(trial_count):
            groups = rng.permutation(sorted(set(label_rows.query("split == 'train'")["group"])))
            shuffled_rows = pd.concat([label_rows[label_rows["group"] == group] for group in groups])
            training_rows = shuffled_rows[:NEW_LABEL_EXAMPLES]
            held_out_rows = label_rows[~label_rows["group"].isin(training_rows["group"])]
            test_rows = held_out_rows[held_out_rows["split"] == "test"]
            predictions = evaluator.extend_and_predict(training_rows)
            trials.append(
                {
                    "label": label,
                    "training recall": (predictions[training_rows.index] == label).mean(),
                    "held-out recall": (predictions[held_out_rows.index] == label).mean(),
                    "test recall": (predictions[test_rows.index] == label).mean(),
                    "regression": evaluator.compute_regression(predictions, label_rows),
                }
            )
    table = pd.DataFrame(trials).groupby("label").mean()
    table.loc["mean"] = table.mean()
    print(table.round(3).to_string())


def report_corrections(
    title: str, evaluator: ExtensionEvaluator, source_rows: pd.DataFrame, training_sets: list[pd.DataFrame]
) -> None:
    """Train on each of `training_sets`, and print the mean error counts on the other `source_rows`."""
    trials = []
    for training_rows in training_sets:
        predictions = evaluator.extend_and_predict(training_rows)
        held_out_rows = source_rows.drop(training_rows.index)
        trials.append(
            (
                count_errors(evaluator.base_predictions, held_out_rows),
                count_errors(predictions, held_out_rows),
                count_errors(predictions, training_rows),
                evaluator.compute_regression(predictions, source_rows),
            )
        )
    errors_before, errors_after, training_errors, regression = np.mean(trials, axis=0)
    reduction = 1 - errors_after / errors_before if errors_before else 0
    print(
        f"{title}: errors on {len(source_rows) - CORRECTION_COUNT} held-out rows "
        f"{errors_before:.1f} -> {errors_after:.1f} ({reduction:.0%} fewer), "
        f"on the corrected rows {training_errors:.1f}; regression {regression:.2f}"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("corpus", nargs="?", type=Path, default=CORPUS_DIRECTORY)
    parser.add_argument("--model", default="content")
    parser.add_argument("--split", choices=("train", "test"), default="test")
    parser.add_argument("--sources", nargs="+", default=["animal_sounds", "emotify", "tagged_songs"])
    parser.add_argument("--trials", type=int, default=10, help="random samples per label or source")
    parser.add_argument("--max-rows", type=int, default=1500, help="rows on which regressions are measured")
    parser.add_argument("--seed", type=int, default=0)


def run_benchmark(args: argparse.Namespace) -> None:
    """Report on new labels, and then on corrections."""
    logging.getLogger("earsift").setLevel(logging.ERROR)
    content_rows = pd.read_csv(args.corpus / "content.csv", index_col="path")
    esc10_rows = pd.read_csv(args.corpus / "esc10.csv", index_col="path")
    if args.split == "train":
        content_rows = content_rows.query("split == 'train'")
        esc10_rows = esc10_rows.query("split == 'train'")
    split_rows = content_rows[content_rows["split"] == args.split]
    regression_rows = split_rows.sample(min(len(split_rows), args.max_rows), random_state=0)
    new_source_rows = content_rows[content_rows["source"].isin(args.sources)]
    paths = sorted({*regression_rows.index, *esc10_rows.index, *new_source_rows.index})
    model = load_model(args.model)
    evaluator = ExtensionEvaluator(model, args.corpus, paths, regression_rows)
    rng = np.random.default_rng(args.seed)

    print(f"{model.name}; regressions in points, on up to {len(regression_rows)} {args.split} rows")
    report_new_labels(evaluator, esc10_rows, args.trials, rng)
    for source, source_rows in new_source_rows.groupby("source"):
        random_training_sets = [
            source_rows.sample(CORRECTION_COUNT, random_state=rng) for _ in range(args.trials)
        ]
        report_corrections(f"{source}, random", evaluator, source_rows, random_training_sets)
        confidences = evaluator.base_probabilities.loc[source_rows.index].max(axis=1)
        uncertain_rows = source_rows.loc[confidences.nsmallest(CORRECTION_COUNT).index]
        report_corrections(f"{source}, least confident", evaluator, source_rows, [uncertain_rows])
    max_cpu_s = max(evaluator.training_cpu_seconds)
    print(f"CPU time of one `train --extend`, excluding decoding: at most {max_cpu_s:.1f} s")
