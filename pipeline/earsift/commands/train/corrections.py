"""Preparing a label table that extends a model: selecting its rows and identifying its new labels."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from earsift.commands.train.checks import MAX_LABELS, parse_boolean_column
from earsift.errors import UsageError
from earsift.models.model import Model
from earsift.models.segmentation.timeline import SILENCE
from earsift.sources.labels import LabelTable


def prepare_corrections(
    table: LabelTable, base_model: Model, where: Sequence[str], *, allow_new_labels: bool
) -> tuple[LabelTable, list[str]]:
    """Return the rows to train on, and the labels of `base_model` followed by the new ones.

    A label that differs from one of `base_model` only in case is converted to the model's spelling.
    """
    filters_by_checked = "checked" in "".join(where).lower()
    if allow_new_labels and "checked" in table.rows.column_names and not filters_by_checked:
        table = _select_reviewed_rows(table)
    spellings = {label.casefold(): label for label in base_model.labels}
    row_labels = [spellings.get(label.casefold(), label) for label in table.rows["label"].to_pylist()]
    new_labels = sorted(set(row_labels) - set(base_model.labels))
    all_labels = [*base_model.labels, *new_labels]

    if new_labels and not allow_new_labels:
        raise UsageError(
            f"{base_model.name} has no label {new_labels[0]!r}; it has {', '.join(base_model.labels)}"
        )
    if len(all_labels) > MAX_LABELS:
        raise UsageError(
            f"{base_model.name} would have {len(all_labels):,} labels; the limit is {MAX_LABELS}"
        )
    if SILENCE in map(str.casefold, new_labels):
        raise UsageError(f"the label {SILENCE!r} is reserved for timelines; choose another name")

    notes = list(table.notes)
    for label in new_labels:
        if matches := difflib.get_close_matches(label.casefold(), spellings, n=1, cutoff=0.8):
            notes.append(f"{label!r} is added as a new label; did you mean {matches[0]!r}?")
    rows = table.rows.set_column(table.rows.column_names.index("label"), "label", pa.array(row_labels))
    return replace(table, rows=rows, notes=notes), all_labels


def _select_reviewed_rows(table: LabelTable) -> LabelTable:
    """Keep the rows that the user checked or edited in a report. The others repeat the prediction."""
    is_reviewed = parse_boolean_column(table, "checked", "checked")
    if "predicted" in table.rows.column_names:
        pairs = zip(table.rows["label"].to_pylist(), table.rows["predicted"].to_pylist(), strict=True)
        is_reviewed |= [
            bool(predicted) and label.casefold() != predicted.casefold() for label, predicted in pairs
        ]
    if not is_reviewed.any():
        raise UsageError("no row of the table is checked; select labels in the report and save it again")
    notes = list(table.notes)
    if not is_reviewed.all():
        notes.append(f"skipped {(~is_reviewed).sum():,} rows that are not checked")
    return replace(table, rows=table.rows.filter(is_reviewed), notes=notes)
