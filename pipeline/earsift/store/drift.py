"""Label drift between a task's previous and current model.

Each shard's metadata holds its own counts and is written atomically with its rows, so a kill loses no counts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from earsift import storage
from earsift.store.arrow_compute import to_numpy_mask
from earsift.store.concurrent_reads import read_concurrently
from earsift.store.layout import Store, StoreContents
from earsift.store.shard_metadata import ShardMetadata, read_footer
from earsift.text import escape_unprintable

ModelChange = dict[str, Any]


class _DriftEntry(NamedTuple):
    """One item of `ShardMetadata.drift`. It is serialized as a list, so the order of the fields is fixed."""

    task: str
    old_model: str
    new_model: str
    started: str  # the start time of the run, in ISO 8601
    old_label: str | None  # both labels are None for recordings whose label did not change
    new_label: str | None
    recording_count: int


def update_shard_drift(
    metadata: ShardMetadata, old_rows: pa.Table, new_rows: pa.Table, contents: StoreContents, run_id: str
) -> list[list]:
    """Return `metadata.drift` updated with the label changes from `old_rows` to `new_rows`.

    Only the changes that led to the current models are kept. Recordings whose audio changed are not counted.
    """
    entries = [entry for entry in metadata.drift if _DriftEntry(*entry).new_model in contents.model_names]
    started = datetime.fromisoformat(run_id.partition("-")[0]).isoformat(timespec="seconds")
    old_rows = old_rows.take(pc.index_in(new_rows["id"], old_rows["id"]))
    has_same_audio = ~to_numpy_mask(pc.not_equal(old_rows["digest"], new_rows["digest"]))
    for task in contents.tasks:
        model_column = f"{task}_model"
        is_relabeled = has_same_audio & to_numpy_mask(
            pc.not_equal(old_rows[model_column], new_rows[model_column])
        )
        columns = (old_rows[model_column], new_rows[model_column], old_rows[task], new_rows[task])
        transitions = zip(*(column.filter(is_relabeled).to_pylist() for column in columns), strict=True)
        counts = Counter[tuple]()
        for old_model, new_model, old_label, new_label in transitions:
            labels = (None, None) if old_label == new_label else (old_label, new_label)
            counts[old_model, new_model, started, *labels] += 1
        entries += [[task, *key, count] for key, count in counts.items()]
    return entries


class DriftAccumulator:
    """Sums the drift of many shards. `model_names` has the name of each task's current model."""

    def __init__(self, model_names: dict[str, str]) -> None:
        self._model_names = model_names
        # Both are keyed by task and old model.
        self._label_counts: dict[tuple[str, str], Counter[tuple[str | None, str | None]]] = defaultdict(
            Counter
        )
        self._start_times: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._unfinished_tasks: set[str] = set()

    def add_shard(self, metadata: ShardMetadata) -> None:
        """Add the drift in one shard's `metadata`."""
        for entry in map(_DriftEntry._make, metadata.drift):
            if self._model_names.get(entry.task) == entry.new_model:
                key = entry.task, entry.old_model
                self._label_counts[key][entry.old_label, entry.new_label] += entry.recording_count
                self._start_times[key].add(entry.started)
        if metadata.models:
            for task, model_name in self._model_names.items():
                if metadata.stale_ids or model_name not in metadata.models:
                    self._unfinished_tasks.add(task)

    def summarize_changes(self) -> list[ModelChange]:
        """Return one summary for each task and previous model, with the most frequent label changes first."""
        changes = []
        for (task, old_model), label_counts in sorted(self._label_counts.items()):
            drift: list[dict[str, Any]] = [
                {"from": old_label, "to": new_label, "count": count}
                for (old_label, new_label), count in label_counts.items()
                if old_label is not None
            ]
            drift.sort(key=lambda item: (-item["count"], item["from"], item["to"] or ""))
            changes.append(
                {
                    "task": task,
                    "from_model": old_model,
                    "to_model": self._model_names[task],
                    "started": min(self._start_times[task, old_model]),
                    "finished": task not in self._unfinished_tasks,
                    "compared": label_counts.total(),
                    "changed": sum(item["count"] for item in drift),
                    "drift": drift,
                }
            )
        return changes


def read_model_changes(store: Store, ended_runs: list[dict[str, Any]]) -> list[ModelChange]:
    """Return the last model change of each task. `ended_runs` has the last run records, newest first.

    If the last `classify` run completed the change, its record is used and no shard is read.
    """
    model_names = store.read_settings()["tasks"]
    is_first_run = not ended_runs and len(storage.list_names(store.get_url("models"))) <= len(model_names)
    if is_first_run:
        return []
    last_run = next((run for run in ended_runs if run["command"] == "classify"), None)
    if last_run and last_run["settings"].get("tasks") == model_names:
        recorded_changes = last_run.get("model_changes")
        if isinstance(recorded_changes, list) and all(change["finished"] for change in recorded_changes):
            return recorded_changes
    accumulator = DriftAccumulator(model_names)
    for footer in read_concurrently(partial(read_footer, store), store.list_shards()):
        accumulator.add_shard(footer.metadata)
    return accumulator.summarize_changes()


def format_model_changes(changes: Iterable[ModelChange], max_label_pairs: int = 10) -> Iterator[str]:
    """Yield lines that describe `changes` on a terminal, with at most `max_label_pairs` for each."""
    for change in changes:
        heading = (
            f"change of model on {change['started']}, from {change['from_model']} to {change['to_model']}:"
            f" {change['changed']:,} of {change['compared']:,} labels changed"
        )
        yield escape_unprintable(heading if change["finished"] else f"{heading} so far")
        for item in change["drift"][:max_label_pairs]:
            yield escape_unprintable(f"  {item['count']:,} from {item['from']} to {item['to']}")
        omitted_count = len(change["drift"]) - max_label_pairs
        if omitted_count > 0:
            yield f"  and {omitted_count:,} more label pairs, which --json lists"
