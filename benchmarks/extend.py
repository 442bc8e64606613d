"""Train an `experts` model without some sources, add an expert for them, and compare the test accuracy.

A source is a value of the table's `source` column. An expert is one classifier of the model's ensemble.
Each source is added separately, and then all are added together.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import cast

import pandas as pd

from earsift import Model, evaluate, load_model, train
from earsift.models.experts.mixture import ExpertsHead
from earsift.models.schema import compute_hash

BASE_SUBSET = "other sources"


def compute_expert_hashes(model: Model) -> list[str]:
    """Return a hash of the parameters of each expert of an `experts` model."""
    head = cast(ExpertsHead, model.head)
    return [compute_hash(expert) for expert in head.experts.members]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("table", type=Path, help="a label table with `source` and `split` columns")
    parser.add_argument("sources", nargs="+", metavar="source", help="a source to add")


def run_benchmark(args: argparse.Namespace) -> None:
    """Print the accuracy per source, and exit with status 1 if an existing expert changes."""
    rows = pd.read_csv(args.table)
    rows["path"] = [args.table.absolute().parent / path for path in rows["path"]]
    rows["subset"] = rows["source"].where(rows["source"].isin(args.sources), BASE_SUBSET)
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "store")
        base_path = Path(directory, "base.model")
        extended_path = Path(directory, "extended.model")

        def write_labels(split: str, subsets: list[str]) -> Path:
            table_path = Path(directory, "labels.csv")
            rows[(rows["split"] == split) & rows["subset"].isin(subsets)].to_csv(table_path, index=False)
            return table_path

        def report_accuracy(title: str, model: Model) -> None:
            test_table = write_labels("test", [*args.sources, BASE_SUBSET])
            evaluation = evaluate(test_table, model=model, by="subset", store=store, workers=1)
            summaries = [
                f"{subset} {scores['accuracy']:.3f} of {scores['items']}"
                for subset, scores in evaluation["by"]["values"].items()
            ]
            print(f"{title}: {', '.join(summaries)}")

        base_table = write_labels("train", [BASE_SUBSET])
        base_model = train(base_table, method="experts", out=base_path, store=store, workers=1)
        report_accuracy("base model", base_model)
        for sources in [*([source] for source in args.sources), args.sources]:
            train(write_labels("train", sources), extend=base_path, out=extended_path, store=store, workers=1)
            extended_model = load_model(extended_path)
            if compute_expert_hashes(extended_model)[:-1] != compute_expert_hashes(base_model):
                sys.exit(f"adding {sources} changed the parameters of the existing experts")
            report_accuracy(f"with {' and '.join(sources)}", extended_model)
    print("the parameters of the existing experts are unchanged")
