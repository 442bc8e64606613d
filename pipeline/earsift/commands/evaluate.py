"""The `evaluate` command, which scores a model on a label table."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from earsift.arrays import BoolArray, FloatArray, IntArray
from earsift.commands.classify.predict import BlockFeatures, predict_recordings
from earsift.commands.dataset.context import TaskContext
from earsift.commands.dataset.duplicates import merge_duplicate_groups
from earsift.commands.dataset.examples import Examples
from earsift.commands.dataset.extract import describe_skipped_row, extract_examples, format_skipped_row
from earsift.commands.session import open_session
from earsift.errors import UsageError
from earsift.models import validation
from earsift.models.model import Model, Prediction
from earsift.redaction import redact, redact_all
from earsift.settings import suggest_choice
from earsift.sources.labels import LabelTable, read_labels
from earsift.sources.member import Row, compute_recording_id
from earsift.store.layout import StoreContents
from earsift.store.models import load_model

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger(__name__)

MAX_MISTAKES = 20
MAX_COLUMN_VALUES = 1000  # distinct values of the `by` column
_RELATIVE_COST = 1  # approximate CPU time of prediction, divided by that of decoding
_UNKNOWN_LABEL = -1


def evaluate(
    labels: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str] | Model,
    where: Sequence[str] = (),
    by: str | None = None,
    precision: float = 0.95,
    report: str | os.PathLike[str] | None = None,
    store: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: "Client | None" = None,
) -> dict[str, Any]:
    """Score a model on the recordings of a label table.

    Every row is scored, even if the model is limited to one label of another task.

    Parameters
    ----------
    labels : str or path-like
        A label table, or a directory with one subdirectory per label.
    model : str, path-like or Model
        A bundled model's name, a model file or a loaded model.
    where : sequence of str, default=()
        Conditions of the form ``COLUMN=VALUE`` or ``COLUMN!=VALUE``. Only matching rows are scored.
    by : str, optional
        A column of the table. Scores are also computed for each of its values.
    precision : float, default=0.95
        The precision, in (0, 1], that the reported confidence thresholds must reach.
    report : str or path-like, optional
        The path of an HTML report to write.
    store : str or path-like, optional
        A store whose cached frames are reused, and to which new ones are added. By default, a temporary one.
    workers : int, optional
        The maximum number of local worker processes. By default, the number of CPUs.
    scheduler : str, optional
        The address or scheduler file of a Dask cluster.
    client : distributed.Client, optional
        A connected Dask client. Give at most one of `workers`, `scheduler` and `client`.

    Returns
    -------
    dict
        Scores such as ``accuracy``, ``balanced_accuracy`` and ``confusion``, the most confident ``mistakes``
        and the confidence ``threshold`` for `precision`. ``left_out`` lists the rows that cannot be decoded
        or whose label the model does not have.

    Raises
    ------
    UsageError
        If an argument is invalid, or no row can be scored.
    EarsiftError
        If the cluster or the storage fails.

    Examples
    --------
    >>> scores = evaluate("labels.csv", model="content", where=["label=speech"], workers=1)
    >>> scores["accuracy"] > 0.8
    True
    """
    if not 0 < precision <= 1:
        raise UsageError(f"precision must be above 0 and at most 1, not {precision}")
    if report is not None:
        from earsift.commands.report.report import check_report_path, report_evaluation

        check_report_path(report, store=store)
    model = load_model(model)
    table = read_labels(labels, where, task=model.task)
    by_column = None if by is None else _resolve_column(table, by)
    true_labels = _encode_true_labels(table, model)
    for note in table.notes:
        log.warning("%s", redact(note))

    with open_session(store, workers, scheduler, client) as (runner, store_url):
        context = TaskContext(runner, store_url)
        examples, failed_rows = extract_examples(table, context, relative_cost=_RELATIVE_COST)
        examples = merge_duplicate_groups(examples, table).select(true_labels != _UNKNOWN_LABEL)
        if not examples.is_usable.any():
            raise UsageError(f"no recording could be scored; {format_skipped_row(failed_rows[0])}")
        predictions = _predict_examples(model, table, true_labels, examples, context)

    unknown_rows = np.flatnonzero(true_labels == _UNKNOWN_LABEL).tolist()
    unknown_labels = {row_index: table.rows["label"][row_index].as_py() for row_index in unknown_rows}
    skipped_rows = _list_skipped_rows(table, failed_rows, unknown_labels)
    if skipped_rows:
        log.warning(
            "skipped %d of %d rows; they are listed under left_out", len(skipped_rows), len(true_labels)
        )
    scores = {
        "model": model.name,
        "task": model.task,
        "labels": list(model.labels),
        "table": table.name,
        **predictions.compute_scores(),
        # The scores for each value of the `by` column.
        "by": by_column and _score_by_column(predictions, table, by_column),
        "mistakes": _list_mistakes(predictions, table, examples.duration_s),
        "threshold": _compute_thresholds(predictions, precision),
        "left_out": skipped_rows,  # the rows that were not scored
        "unknown_labels": dict(Counter(unknown_labels.values())),
        "notes": list(table.notes),
    }
    scores = redact_all(scores)
    if report is not None:
        report_evaluation(scores, model, out=report, urls=table.signed_urls)
    return scores


@dataclass(frozen=True, eq=False)
class _Predictions:
    """True and predicted labels. Each array has one entry per scored recording."""

    labels: tuple[str, ...]
    row_indices: IntArray  # into the label table
    groups: IntArray
    true_labels: IntArray
    predicted_labels: IntArray
    probabilities: FloatArray  # (n_recordings, n_labels)

    @property
    def confidence(self) -> FloatArray:
        """The probability of each predicted label."""
        return self.probabilities[np.arange(len(self.row_indices)), self.predicted_labels]

    def compute_scores(self, mask: BoolArray | slice = slice(None)) -> dict[str, Any]:
        """Return the classification metrics of the recordings in `mask`."""
        return validation.compute_metrics(
            self.true_labels[mask],
            self.probabilities[mask],
            self.labels,
            predicted=self.predicted_labels[mask],
            groups=self.groups[mask],
        )


def _resolve_column(table: LabelTable, name: str) -> str:
    column = name.strip().lower()
    if column not in table.rows.column_names:
        hint = suggest_choice(name, table.rows.column_names)
        raise UsageError(f"the label table has no column {name!r}; {hint}")
    value_count = len(table.rows[column].unique())
    if value_count > MAX_COLUMN_VALUES:
        raise UsageError(
            f"by={name!r} has {value_count:,} distinct values; the limit is {MAX_COLUMN_VALUES:,}"
        )
    return column


def _encode_true_labels(table: LabelTable, model: Model) -> IntArray:
    """Return each row's index into `model.labels`, ignoring case."""
    indices = {label.casefold(): index for index, label in enumerate(model.labels)}
    row_labels = table.rows["label"].to_pylist()
    true_labels = np.array([indices.get(label.casefold(), _UNKNOWN_LABEL) for label in row_labels])
    if np.all(true_labels == _UNKNOWN_LABEL):
        table_labels = ", ".join(map(repr, table.rows["label"].unique()[:5].to_pylist()))
        raise UsageError(
            f"the model has none of the table's labels ({table_labels}); it has {', '.join(model.labels)}"
        )
    return true_labels


def _predict_examples(
    model: Model, table: LabelTable, true_labels: IntArray, examples: Examples, context: TaskContext
) -> _Predictions:
    keys = table.rows.select(["uri", "member", "occurrence"]).to_pylist()
    recording_ids = np.array([compute_recording_id(**key) for key in keys], np.bytes_)
    ungated_model = replace(model, only=None)
    results = context.map_tasks(
        "scoring", _predict_partition, examples.partitions, ungated_model, examples, recording_ids
    )
    example_indices, predictions = zip(*sorted(chain(*results), key=itemgetter(0)), strict=True)
    row_indices = np.array(example_indices)
    return _Predictions(
        labels=model.labels,
        row_indices=row_indices,
        groups=examples.group[row_indices],
        true_labels=true_labels[row_indices],
        predicted_labels=np.array([model.labels.index(prediction.label) for prediction in predictions]),
        probabilities=np.array([list(prediction.probabilities.values()) for prediction in predictions]),
    )


def _predict_partition(
    partition: str, model: Model, examples: Examples, recording_ids: np.ndarray
) -> list[tuple[int, Prediction]]:
    """Return (example, prediction) for each usable example of `partition`."""
    example_indices = []

    def stream_recordings() -> Iterator[BlockFeatures | Row]:
        for example, blocks in groupby(examples.read_blocks(partition), itemgetter(0)):
            example_indices.append(example)
            yield from (BlockFeatures(len(frames), frames) for _, frames in blocks)
            yield {"id": recording_ids[example].decode(), "status": "ok"}

    contents = StoreContents([model], segments=False, keep="none")
    predictions = [
        recording.predictions[model.task] for recording in predict_recordings(stream_recordings(), contents)
    ]
    return list(zip(example_indices, predictions, strict=True))


def _list_skipped_rows(
    table: LabelTable, failed_rows: list[dict[str, Any]], unknown_labels: dict[int, str]
) -> list[dict[str, Any]]:
    """Return one entry per skipped line, in order. An unknown label takes precedence over a decode error."""
    entries_by_line = {entry["row"]: entry for entry in failed_rows}
    for row_index, label in unknown_labels.items():
        entry = describe_skipped_row(table, row_index, "unknown_label", f"the model has no label {label!r}")
        entries_by_line[entry["row"]] = entry
    return sorted(entries_by_line.values(), key=itemgetter("row"))


def _score_by_column(predictions: _Predictions, table: LabelTable, column: str) -> dict[str, Any]:
    cells = table.rows[column].take(predictions.row_indices).to_pylist()
    values = np.array(["" if cell is None else str(cell) for cell in cells])
    scores = {str(value): predictions.compute_scores(values == value) for value in np.unique(values)}
    return {"column": column, "values": scores}


def _list_mistakes(
    predictions: _Predictions, table: LabelTable, duration_s: FloatArray
) -> list[dict[str, Any]]:
    """Return the misclassified recordings with the highest confidence."""
    confidence = predictions.confidence
    misclassified = np.flatnonzero(predictions.true_labels != predictions.predicted_labels)
    indices = misclassified[np.argsort(-confidence[misclassified], kind="stable")[:MAX_MISTAKES]]
    rows = table.rows.take(predictions.row_indices[indices]).to_pylist()
    return [
        {
            "uri": row["uri"],
            "member": row["member"],
            "occurrence": row["occurrence"],
            "row": row["line"],
            "duration_s": float(duration_s[predictions.row_indices[index]]),
            "label": predictions.labels[predictions.true_labels[index]],
            "predicted": predictions.labels[predictions.predicted_labels[index]],
            "confidence": float(confidence[index]),
        }
        for index, row in zip(indices, rows, strict=True)
    ]


def _compute_thresholds(predictions: _Predictions, precision: float) -> dict[str, Any]:
    """Return the confidence thresholds that reach `precision`, overall and for each label."""
    is_correct = predictions.true_labels == predictions.predicted_labels

    def find_threshold(mask: BoolArray, positive_count: int) -> dict[str, Any] | None:
        threshold = validation.find_threshold(predictions.confidence[mask], is_correct[mask], precision)
        if not threshold:
            return None
        return threshold | {"recall": threshold["precision"] * threshold["items"] / positive_count}

    return {
        "wanted": precision,  # the target precision
        "overall": find_threshold(np.ones(len(is_correct), bool), len(is_correct)),
        "labels": {
            label: find_threshold(
                predictions.predicted_labels == index, int(np.sum(predictions.true_labels == index))
            )
            for index, label in enumerate(predictions.labels)
        },
    }
