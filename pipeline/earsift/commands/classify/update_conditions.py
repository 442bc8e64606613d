"""The conditions that the decision tables of `update_rules` test, with one class for each table.

A file is selected if it belongs to the inputs of the current run; a store may also hold the inputs of other
runs. A validator is the modification time or ETag from which a file's version is derived. A loose file is
a file outside an archive, and an archive split is the part of an archive that one shard holds.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earsift.arrays import BoolArray
from earsift.commands.classify.plan import ClassifyPlan
from earsift.storage.streams import DIGEST_VERSION_MARKER
from earsift.store.arrow_compute import align_rows, is_in, to_numpy_mask
from earsift.store.recording_status import LABELED_STATUSES, is_retryable, rank_statuses
from earsift.store.shard_metadata import ShardMetadata


def is_archive_placeholder(rows: pa.Table) -> BoolArray:
    """Return a mask of the `rows` that represent an unreadable archive instead of one of its members."""
    return to_numpy_mask(rows["member"].is_null()) & is_in(rows["status"], ["unreadable"])


@dataclass(frozen=True)
class LooseFiles:
    """The catalog `entries` of a shard of loose files, compared with its stored `rows` and `metadata`."""

    entries: pa.Table
    rows: pa.Table
    metadata: ShardMetadata
    is_selected: BoolArray | bool = False
    is_reread: bool = False

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def _stored_versions(self) -> dict[str, str]:
        row_versions = zip(self.rows["uri"].to_pylist(), self.rows["version"].to_pylist(), strict=True)
        return self.metadata.skipped_versions | dict(row_versions)

    @property
    def is_new(self) -> BoolArray:
        """Whether the file has no row and has not been skipped as non-audio."""
        return ~is_in(self.entries["uri"], list(self._stored_versions))

    @cached_property
    def lacks_validator(self) -> BoolArray:
        """Whether the listing gave no validator, in which case the version ends in a hyphen."""
        return to_numpy_mask(pc.ends_with(self.entries["version"], "-"))

    @property
    def has_other_version(self) -> BoolArray:
        """Whether the catalog's version differs from the version that was last read."""
        listed = zip(self.entries["uri"].to_pylist(), self.entries["version"].to_pylist(), strict=True)
        return np.array([self._stored_versions.get(uri) != version for uri, version in listed], bool)


@dataclass(frozen=True)
class ArchiveSplit:
    """An archive split with this catalog `version`, compared with its stored `rows` and `metadata`."""

    version: str
    rows: pa.Table
    metadata: ShardMetadata
    retries_failed: bool = False  # the run has `retry_failed`, and the archive is selected
    is_reread: bool = False

    @property
    def is_complete(self) -> bool:
        """Whether an earlier run read the split to its end."""
        return self.metadata.is_complete

    @property
    def has_other_version(self) -> bool:
        """Whether the catalog has a version, and any row was read from a different one."""
        return bool(self.version) and not is_in(self.rows["version"], [self.version]).all()

    @property
    def is_corrupt(self) -> bool:
        """Whether an earlier run found corrupt regions in the split."""
        return bool(self.metadata.corruption_reasons)


@dataclass(frozen=True)
class StoredRows:
    """The stored `rows` of a shard, compared with the options of the run."""

    rows: pa.Table
    metadata: ShardMetadata
    plan: ClassifyPlan
    is_selected: BoolArray | bool = False
    is_reread: bool = False
    is_shard_stale: bool = False  # its models, algorithm or interval tables differ from those of `plan`

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def has_transient_error(self) -> BoolArray:
        """Whether the row's error is transient, so that a retry may succeed."""
        return is_retryable(self.rows)

    @property
    def is_retried(self) -> BoolArray:
        """Whether the run has `retry_failed`, and the row has no decoded audio."""
        return (rank_statuses(self.rows["status"]) == 0) & self.plan.retry_failed

    @property
    def is_undersampled(self) -> BoolArray:
        """Whether the row was labeled from excerpts, and the run requests more audio than they hold."""
        requested_s = self.plan.listen
        undersampled_ids = [
            row_id
            for row_id, sampled_s in self.metadata.sampled_seconds.items()
            if requested_s is None or requested_s > sampled_s
        ]
        return is_in(self.rows["id"], undersampled_ids)

    @property
    def has_labels(self) -> BoolArray:
        """Whether the row's status is in `LABELED_STATUSES`."""
        return is_in(self.rows["status"], LABELED_STATUSES)

    @property
    def is_marked_stale(self) -> BoolArray:
        """Whether an earlier run had to relabel the row, and could not."""
        return is_in(self.rows["id"], self.metadata.stale_ids)


class NewRows:
    """The `rows` that a task produced, each compared with its stored row and its catalog entry.

    A loose file that is not audio has a row with the status `skipped`.
    """

    def __init__(self, rows: pa.Table, stored_rows: pa.Table, entries: pa.Table, plan: ClassifyPlan) -> None:
        self.plan = plan
        self._rows = rows
        self._stored_rows = align_rows(stored_rows, rows["id"], "id")
        self._entries = align_rows(entries, rows["uri"], "uri")

    def __len__(self) -> int:
        return len(self._rows)

    def _has_status(self, status: str) -> BoolArray:
        return is_in(self._rows["status"], [status])

    @property
    def has_stored_row(self) -> BoolArray:
        """Whether the shard has a row with the same id."""
        return to_numpy_mask(self._stored_rows["id"].is_valid())

    @property
    def became_unreadable(self) -> BoolArray:
        """Whether the status is `unreadable`, and the stored status is not."""
        return self._has_status("unreadable") & to_numpy_mask(
            pc.not_equal(self._stored_rows["status"], "unreadable")
        )

    @property
    def is_disallowed(self) -> BoolArray:
        """Whether the status is `disallowed`: the server signals an opt-out for the recording."""
        return self._has_status("disallowed")

    @property
    def has_crashed(self) -> BoolArray:
        """Whether the decoder crashed on the recording."""
        return self._has_status("crashed")

    @property
    def is_degraded(self) -> BoolArray:
        """Whether the status indicates less decoded audio than the stored status; see `rank_statuses`."""
        return rank_statuses(self._rows["status"]) < rank_statuses(self._stored_rows["status"])

    @property
    def has_transient_error(self) -> BoolArray:
        """Whether the row's error is transient, so that a retry may succeed."""
        return is_retryable(self._rows)

    @property
    def matches_stored_version(self) -> BoolArray:
        """Whether the version equals that of the stored row."""
        return to_numpy_mask(pc.equal(self._rows["version"], self._stored_rows["version"]))

    @property
    def matches_catalog_version(self) -> BoolArray:
        """Whether the version equals the one that the scan recorded."""
        return to_numpy_mask(pc.equal(self._rows["version"], self._entries["version"]))

    @property
    def has_same_content(self) -> BoolArray:
        """Whether `digest` equals the stored one. `version` is compared if the stored row has no digest."""
        has_same_digest = to_numpy_mask(pc.equal(self._rows["digest"], self._stored_rows["digest"]))
        was_sampled = to_numpy_mask(self._stored_rows["digest"].is_null())
        return has_same_digest | (was_sampled & self.matches_stored_version & ~self._has_status("skipped"))

    @property
    def lacks_validator(self) -> BoolArray:
        """Whether the source gave no validator, so that the version is a digest of the download."""
        return to_numpy_mask(pc.match_substring(self._rows["version"], DIGEST_VERSION_MARKER))

    @property
    def is_non_audio_http_response(self) -> BoolArray:
        """Whether an HTTP server returned content that is not audio."""
        return self._has_status("skipped") & to_numpy_mask(pc.starts_with(self._rows["uri"], "http"))

    @property
    def is_selected(self) -> BoolArray:
        """Whether the row's file belongs to the inputs of the run."""
        return self.plan.selection.match_entries(self._entries)


@dataclass(frozen=True)
class RemovalCandidates:
    """The stored `rows` of a shard, after `NEW_ROW_RULES` has divided the new rows."""

    rows: pa.Table
    entries: pa.Table
    accepted_rows: pa.Table
    rejected_rows: pa.Table
    was_split_read: bool = False  # the shard is an archive split that the task read from its start
    has_read_error: bool = False  # that read did not reach the end of the split
    is_reread: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_replaced(self) -> BoolArray:
        """Whether an accepted row has the same id."""
        return is_in(self.rows["id"], self.accepted_rows["id"])

    @property
    def has_rejected_replacement(self) -> BoolArray:
        """Whether a rejected row has the same id."""
        return is_in(self.rows["id"], self.rejected_rows["id"])

    @property
    def is_archive_placeholder(self) -> BoolArray:
        """Whether the row represents an archive that an earlier run could not read."""
        return is_archive_placeholder(self.rows)

    @property
    def has_other_version(self) -> BoolArray:
        """Whether the row's version is not in the catalog."""
        return ~is_in(self.rows["version"], self.entries["version"])


@dataclass(frozen=True)
class ArchiveVersion:
    """The `staged_rows` of a new version of an archive, compared with the `stored_rows` of its members."""

    staged_rows: pa.Table
    stored_rows: pa.Table
    entry: pa.Table  # the catalog entry of the new version, as one row
    corruption_reasons: list[str]  # of the new version
    plan: ClassifyPlan

    @cached_property
    def _replacements(self) -> pa.Table:
        return align_rows(self.staged_rows, self.stored_rows["id"], "id")

    @cached_property
    def _is_lost(self) -> BoolArray:
        """Whether each stored row would be removed or degraded. An opt-out is not a loss."""
        archive_statuses = self.staged_rows["status"].filter(self.staged_rows["member"].is_null())
        if is_in(archive_statuses, ["disallowed"]).any():
            return np.zeros(len(self.stored_rows), bool)
        is_degraded = rank_statuses(self._replacements["status"]) < rank_statuses(self.stored_rows["status"])
        return is_degraded & ~is_in(self._replacements["status"], ["disallowed"])

    @property
    def read_errors(self) -> list[str]:
        """The errors of the staged rows whose status is `unreadable`."""
        return self.staged_rows["error"].filter(is_in(self.staged_rows["status"], ["unreadable"])).to_pylist()

    @property
    def transient_loss_errors(self) -> list[str]:
        """The transient errors of the staged rows that would degrade a stored row."""
        return (
            self._replacements["error"].filter(self._is_lost & is_retryable(self._replacements)).to_pylist()
        )

    @property
    def is_possibly_truncated(self) -> bool:
        """Whether rows would be lost to a corrupt download that had no validator."""
        lacks_validator = DIGEST_VERSION_MARKER in self.entry["version"][0].as_py()
        return lacks_validator and bool(self.corruption_reasons) and bool(self._is_lost.any())

    @property
    def losses(self) -> Counter[str]:
        """The number of stored rows that would be lost, by selected input."""
        return self.plan.selection.sum_by_input(self.entry, np.array([self._is_lost.sum()]))
