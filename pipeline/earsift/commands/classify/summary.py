"""The counts and error lists of a `classify` run, which are summed over shards."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from earsift.sources.archives.formats import is_table
from earsift.sources.archives.table_schema import NO_AUDIO_ERROR
from earsift.sources.git_lfs import POINTER_ERROR
from earsift.store.arrow_compute import is_in, to_numpy_mask
from earsift.store.recording_status import TRANSIENT_STATUSES
from earsift.store.shard_metadata import ShardMetadata

if TYPE_CHECKING:
    from earsift.commands.classify.scan.selection import InputSelection

MAX_FAILED_FRACTION = 0.01  # a run with more failed or outdated rows is incomplete
_MAX_LISTED_FAILURES = 20
# Documented summary keys. `items` counts rows, `skipped` counts files and members that are not audio, and
# `outdated` counts stored rows that needed an update but were kept unchanged.
_TOTAL_NAMES = ("items", "skipped", "audio_seconds", "decoded", "classified", "removed", "outdated")
# `damaged` lists corrupt regions of archives, `unopened` containers that could not be opened,
# `unread_archives` archives whose read failed, and `repaired` corrupt store files that were recomputed.
_LIST_NAMES = ("failures", "damaged", "unopened", "unread_archives", "repaired")


@dataclass
class Summary:
    """Counts and error lists that can be added with `+=`.

    Attributes
    ----------
    counts : Counter
        Each key is a tuple: the name of a total, such as `("items",)`, or a path, such as `("status", "ok")`.
    lists : dict of str to list
        The failed recordings and the files with errors, by summary key.
    """

    counts: Counter[tuple[Any, ...]] = field(default_factory=Counter)
    lists: dict[str, list[Any]] = field(default_factory=lambda: {name: [] for name in _LIST_NAMES})

    def __iadd__(self, other: Summary) -> Summary:
        self.counts.update(other.counts)
        for name, items in other.lists.items():
            self.lists[name] += items
        del self.lists["failures"][_MAX_LISTED_FAILURES:]
        return self

    def add_totals(self, **totals: Any) -> None:
        """Add each value of `totals` to the total of that name."""
        self.counts.update({(name,): value for name, value in totals.items()})

    def get_counts(self, *prefix: str) -> Counter[str]:
        """Return the nonzero counts directly below the key `prefix`, by the last element of their key."""
        return Counter({key[-1]: count for key, count in self.counts.items() if key[:-1] == prefix and count})

    def add_rows(self, rows: pa.Table, tasks: Iterable[str]) -> None:
        """Add the number, duration, statuses and failures of `rows`, and their labels for `tasks`."""
        self.add_totals(items=len(rows), audio_seconds=pc.sum(rows["duration_s"]).as_py() or 0.0)
        self.add_totals(git_lfs_pointers=int(is_in(rows["error"], [POINTER_ERROR]).sum()))
        self.counts.update(("status", status) for status in rows["status"].to_pylist())
        for task in set(tasks).intersection(rows.column_names):
            self.counts.update(("labels", task, label) for label in rows[task].drop_null().to_pylist())
        self.add_failures(rows.filter(is_in(rows["status"], TRANSIENT_STATUSES)))

    def add_failures(self, rows: pa.Table) -> None:
        """List up to `_MAX_LISTED_FAILURES` of `rows` under `failures`."""
        failures = rows.select(["id", "uri", "member", "status", "error"]).slice(0, _MAX_LISTED_FAILURES)
        self.lists["failures"] += failures.to_pylist()

    def add_file_errors(self, uris: list[str], row_count: int, metadata: ShardMetadata) -> None:
        """Add the corrupt and unopened files among `uris` from the `metadata` of a shard."""
        self.lists["damaged"] += [{"uri": uris[0], "error": reason} for reason in metadata.corruption_reasons]
        self.lists["unopened"] += [
            {"uri": uri, "error": reason} for uri, reason in metadata.unopened_files if uri in uris
        ]
        if is_table(uris[0]) and (row_count or metadata.skipped_member_count):
            self.counts["tables", uris[0]] += row_count

    def add_changes(self, old_rows: pa.Table, new_rows: pa.Table, tasks: Iterable[str]) -> None:
        """Count the `old_rows` that `new_rows` lacks, and the changed labels of the others for `tasks`."""
        new_indices = pc.index_in(old_rows["id"], new_rows["id"])
        self.add_totals(removed=new_indices.null_count)
        for task in set(tasks).intersection(old_rows.column_names, new_rows.column_names):
            old_labels = old_rows[task].filter(new_indices.is_valid())
            new_labels = new_rows[task].take(new_indices.drop_null())
            is_changed = to_numpy_mask(pc.not_equal(old_labels.fill_null(""), new_labels.fill_null("")))
            changes = zip(
                old_labels.filter(is_changed).to_pylist(),
                new_labels.filter(is_changed).to_pylist(),
                strict=True,
            )
            self.counts.update(("drift", task, old_label, new_label) for old_label, new_label in changes)

    def list_unopened_files(self) -> list[dict[str, str]]:
        """Return the files that could not be opened, and the tables with no audio in any of their splits."""
        empty_table_uris = [key[1] for key, count in self.counts.items() if key[0] == "tables" and not count]
        return self.lists["unopened"] + [{"uri": uri, "error": NO_AUDIO_ERROR} for uri in empty_table_uris]

    def serialize(self) -> dict[str, Any]:
        """Return the form that shard metadata stores, which can be encoded as JSON."""
        return {"counts": list(self.counts.items()), "lists": self.lists}

    @classmethod
    def deserialize(cls, serialized: dict[str, Any]) -> Summary:
        """Return the summary that `serialize` turned into `serialized`."""
        return cls(Counter({tuple(key): count for key, count in serialized["counts"]}), serialized["lists"])

    def to_dict(self, violation: str | None = None) -> dict[str, Any]:
        """Return the documented summary. `violation` is the message of the removal guard, if any."""
        totals = {name: round(self.counts[name,], 3) for name in _TOTAL_NAMES}
        status_counts = self.get_counts("status")
        tasks = sorted({key[1] for key in self.counts if key[0] == "labels"})
        drift = [
            {"task": key[1], "from": key[2], "to": key[3], "count": count}
            for key, count in self.counts.most_common()
            if key[0] == "drift"
        ]
        # Each split of an archive reports its own error.
        unread_archives = list({entry["uri"]: entry for entry in self.lists["unread_archives"]}.values())

        shortfall = []
        if violation:
            shortfall.append(
                f"{violation}, so the stored rows were kept; pass --allow-removals to replace them"
            )
        if unread_archives:
            shortfall.append(
                f"{len(unread_archives):,} of the archives could not be read; the next run retries them"
            )
        failed_count = sum(status_counts[status] for status in TRANSIENT_STATUSES) + totals["outdated"]
        if failed_count > MAX_FAILED_FRACTION * totals["items"]:
            shortfall.append(
                f"over {MAX_FAILED_FRACTION:.0%} of the recordings could not be read or decoded; "
                "the next run retries them"
            )
        return {
            **totals,
            **self.lists,
            "unopened": self.list_unopened_files(),
            "unread_archives": unread_archives,
            "status": dict(status_counts.most_common()),
            "labels": {task: dict(sorted(self.get_counts("labels", task).items())) for task in tasks},
            "drift": drift,
            "shortfall": shortfall,  # the reasons why the run is incomplete
        }


def summarize_shard(
    entries: pa.Table,
    rows: pa.Table,
    metadata: ShardMetadata,
    selection: InputSelection,
    tasks: Iterable[str],
) -> Summary:
    """Summarize the catalog `entries` and `rows` of a shard that belong to the inputs in `selection`."""
    summary = Summary()
    selected_uris = entries["uri"].filter(selection.match_entries(entries))
    if len(selected_uris) == 0:
        return summary
    selected_rows = rows.filter(is_in(rows["uri"], selected_uris))
    summary.add_rows(selected_rows, tasks)
    entries_with_rows = entries.filter(is_in(entries["uri"], selected_rows["uri"]))
    summary.counts.update(("inputs", name) for name in selection.list_matching_inputs(entries_with_rows))
    skipped_file_count = int(is_in(selected_uris, list(metadata.skipped_versions)).sum())
    summary.add_totals(skipped=metadata.skipped_member_count + skipped_file_count)
    summary.add_file_errors(selected_uris.to_pylist(), len(selected_rows), metadata)
    return summary
