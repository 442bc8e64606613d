"""Compare the training methods with only a few clips per label.

The training clips are sampled from the rows with split=train. All other rows are scored.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import earsift

# The keyword arguments of `train` for each row of the output.
METHODS: dict[str, dict[str, Any]] = {
    "`gmm`": {"method": "gmm"},
    "`experts`": {"method": "experts"},
    "`fisher-svm`": {"method": "fisher-svm"},
    "`fused`, with its default experts": {"method": "fused"},
    "`fused`, with the `pretrained` expert": {"method": "fused", "settings": {"kinds": ["pretrained"]}},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("table", type=Path, help="a label table with a `split` column")
    parser.add_argument("--column", default="label", help="the target column")
    parser.add_argument("--labels", nargs="+", help="the values of --column to use; default: all")
    parser.add_argument("--clips", type=int, default=20, help="training clips per label")
    parser.add_argument("--trials", type=int, default=3, help="random training samples per method")


def run_benchmark(args: argparse.Namespace) -> None:
    """Print the mean and the range of each method's balanced accuracy."""
    rows = pd.read_csv(args.table)
    rows = rows.assign(label=rows[args.column], path=f"{args.table.absolute().parent}/" + rows["path"])
    if args.labels:
        rows = rows[rows["label"].isin(args.labels)]
    is_training = rows["split"] == "train"
    with tempfile.TemporaryDirectory() as directory:
        training_table = Path(directory, "train.csv")
        test_table = Path(directory, "test.csv")
        store = Path(directory, "store")
        rows[~is_training].to_csv(test_table, index=False)
        print(f"balanced accuracy on {(~is_training).sum()} clips: mean and range of {args.trials} trials")
        for title, train_options in METHODS.items():
            scores = []
            for seed in range(args.trials):
                sample = rows[is_training].groupby("label").sample(args.clips, random_state=seed)
                sample.to_csv(training_table, index=False)
                model = earsift.train(training_table, **train_options, store=store, workers=1)
                evaluation = earsift.evaluate(test_table, model=model, store=store, workers=1)
                scores.append(evaluation["balanced_accuracy"])
            print(f"{title}: {np.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})", flush=True)
