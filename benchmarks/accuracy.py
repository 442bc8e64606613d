"""Score a label table with an earsift model, and optionally with a linear classifier on Whisper's encoder.

The table's local files go through `classify`. A clip that the model's `only` condition excludes has no
predicted label, and counts as an error. The linear classifier (the head) is trained on the split=train rows
of `--head-from`, and has no `only` condition.
"""

import argparse

import pandas as pd

import earsift
from benchmarks.labeled_clips import format_ratio
from earsift.sources.labels import read_labels

CONFIDENCE_THRESHOLD = 0.9


def report_accuracy(title: str, model: earsift.Model, rows: pd.DataFrame, by_column: str | None) -> None:
    """Print the balanced accuracy of `model` on `rows`, and the counts per label and per `by_column`."""
    results = earsift.classify(rows["uri"].tolist(), models=model).rows
    assert results is not None
    predictions = results.to_pandas().set_index("uri").loc[rows["uri"]]
    is_correct = pd.Series(predictions[model.task].to_numpy() == rows["label"].to_numpy(), rows.index)
    is_confident = (predictions[f"{model.task}_confidence"] > CONFIDENCE_THRESHOLD).to_numpy()
    weights = 1 / rows.groupby("label")["label"].transform("size")
    balanced_accuracy = format_ratio(weights * is_correct, weights, rows["group"])
    print(f"{title}: balanced accuracy {balanced_accuracy}, {len(rows)} clips")
    print(
        f"  confidence over {CONFIDENCE_THRESHOLD}: {is_confident.mean():.1%} of clips, "
        f"{is_correct[is_confident].mean():.1%} correct"
    )
    for column in filter(None, ("label", by_column)):
        for value, outcomes in is_correct.groupby(rows[column]):
            print(f"  {column} {value}: {outcomes.sum()} of {len(outcomes)}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("table", help="a label table of local files")
    parser.add_argument("--where", action="append", default=[], metavar="COL=VALUE")
    parser.add_argument("--model", default="content")
    parser.add_argument("--by", metavar="COLUMN", help="also report each value of this column")
    parser.add_argument("--head-from", metavar="TABLE", help="train the head; requires the `neural` extra")
    parser.add_argument("--store", help="cache the encoder's vectors in this store")
    parser.add_argument("--bfloat16", action="store_true", help="run Whisper's encoder in bfloat16")


def run_benchmark(args: argparse.Namespace) -> None:
    """Score the model, and the Whisper head if `--head-from` is given."""
    rows = read_labels(args.table, args.where).rows.to_pandas()
    model = earsift.load_model(args.model)
    report_accuracy(model.name, model, rows, args.by)
    if args.head_from:
        whisper_model = earsift.train(
            args.head_from,
            method="fused",
            where=["split=train"],
            task=model.task,
            store=args.store,
            settings={"kinds": ["pretrained"], "hours": 60, "bfloat16": args.bfloat16},
        )
        report_accuracy("Whisper", whisper_model, rows, args.by)
