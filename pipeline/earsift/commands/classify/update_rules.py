"""The decision tables of the incremental update: what a run redoes, and which rows it overwrites.

Each table is an ordered list of rules, and the first rule whose condition holds decides. The conditions are
defined in `update_conditions`.

==========================  =========================================================  ==================
Table                       Question                                                   Applied in
==========================  =========================================================  ==================
`LOOSE_FILE_RULES`          Is a file outside an archive read?                         `backlog`
`ARCHIVE_SPLIT_RULES`       Is an archive split read from its start?                   `backlog`
`STORED_ROW_RULES`          Is a stored row decoded again, relabeled or kept?          `backlog`
`NEW_ROW_RULES`             Does a new row replace the stored row with the same id?    `merge`
`ROW_REMOVAL_RULES`         Is a stored row removed from its shard?                    `merge`
`ARCHIVE_VERSION_RULES`     Does a new version of an archive replace the stored one?   `schedule`
==========================  =========================================================  ==================

A loss is a row that is removed, or replaced by one with less decoded audio. `Action.DEFER` keeps the stored
data until the losses of all shards have been counted. If `RemovalGuard` accepts the total, a second pass
applies them.
"""

from collections.abc import Callable, Sequence, Sized
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from earsift.arrays import BoolArray
from earsift.commands.classify.update_conditions import (
    ArchiveSplit,
    ArchiveVersion,
    LooseFiles,
    NewRows,
    RemovalCandidates,
    StoredRows,
)


class Action(StrEnum):
    """The outcome of a rule."""

    READ = auto()  # read the file or archive split
    SKIP = auto()  # do not read it
    DECODE = auto()  # decode and label the recording again
    RELABEL = auto()  # label it again, from cached vectors or frames if there are any
    KEEP = auto()  # leave the stored row as it is
    REMOVE = auto()  # remove the stored row
    ACCEPT = auto()  # store the new data
    REJECT = auto()  # discard the new data and keep the stored data
    DEFER = auto()  # reject the new data in this pass, and report the loss to the removal guard


class Rule[Subject](NamedTuple):
    """One row of a decision table. `condition` returns a mask of items, or one boolean for all of them."""

    name: str
    action: Action
    condition: Callable[[Subject], BoolArray | bool]


# fmt: off
LOOSE_FILE_RULES: Sequence[Rule[LooseFiles]] = (
    Rule("reread",                   Action.READ,    lambda files: files.is_reread),
    Rule("new_file",                 Action.READ,    lambda files: files.is_new),
    # Without a validator, a change is detected only by reading, which is limited to this run's inputs.
    Rule("no_validator_selected",    Action.READ,    lambda files: files.lacks_validator & files.is_selected),
    Rule("no_validator",             Action.SKIP,    lambda files: files.lacks_validator),
    Rule("changed_file",             Action.READ,    lambda files: files.has_other_version),
    Rule("unchanged_file",           Action.SKIP,    lambda _: True),
)

ARCHIVE_SPLIT_RULES: Sequence[Rule[ArchiveSplit]] = (
    Rule("reread",                   Action.READ,    lambda split: split.is_reread),
    Rule("incomplete_split",         Action.READ,    lambda split: not split.is_complete),
    Rule("changed_split",            Action.READ,    lambda split: split.has_other_version),
    Rule("retry_corrupt_split",      Action.READ,    lambda split: split.is_corrupt and split.retries_failed),
    Rule("unchanged_split",          Action.SKIP,    lambda _: True),
)

STORED_ROW_RULES: Sequence[Rule[StoredRows]] = (
    Rule("reread",                   Action.DECODE,  lambda rows: rows.is_reread),
    Rule("transient_error",          Action.DECODE,  lambda rows: rows.has_transient_error),
    Rule("retry_permanent_error",    Action.DECODE,  lambda rows: rows.is_retried & rows.is_selected),
    Rule("undersampled",             Action.DECODE,  lambda rows: rows.is_undersampled & rows.is_selected),
    Rule("unlabeled_status",         Action.KEEP,    lambda rows: ~rows.has_labels),
    Rule("stale_shard",              Action.RELABEL, lambda rows: rows.is_shard_stale),
    Rule("stale_row",                Action.RELABEL, lambda rows: rows.is_marked_stale),
    Rule("up_to_date",               Action.KEEP,    lambda _: True),
)

NEW_ROW_RULES: Sequence[Rule[NewRows]] = (
    Rule("new_recording",            Action.ACCEPT,  lambda rows: ~rows.has_stored_row),
    # A failed read gives no information about the recording, so even a stored permanent error is kept.
    Rule("became_unreadable",        Action.REJECT,  lambda rows: rows.became_unreadable),
    # An opt-out applies immediately, however many rows it affects.
    Rule("opt_out",                  Action.ACCEPT,  lambda rows: rows.is_disallowed),
    Rule("not_degraded",             Action.ACCEPT,  lambda rows: ~rows.is_degraded),
    # From here on, the new row has less decoded audio than the stored row.
    Rule("transient_error",          Action.REJECT,  lambda rows: rows.has_transient_error),
    # The new status corrects the stored one, for example if the excerpts of `listen` missed corrupt data.
    Rule("same_content",             Action.ACCEPT,  lambda rows: rows.has_same_content & ~rows.has_crashed),
    Rule("removals_allowed",         Action.ACCEPT,  lambda rows: rows.plan.allow_removals),
    # A truncated download or a server's error page cannot be distinguished from a changed file.
    Rule("no_validator",             Action.REJECT,  lambda rows: rows.lacks_validator),
    Rule("non_audio_http_response",  Action.REJECT,  lambda rows: rows.is_non_audio_http_response),
    # A loss is accepted only if the scan found the file changed, and the file is in an input of this run.
    Rule("same_version",             Action.REJECT,  lambda rows: rows.matches_stored_version),
    Rule("changed_since_scan",       Action.REJECT,  lambda rows: ~rows.matches_catalog_version),
    Rule("not_selected",             Action.REJECT,  lambda rows: ~rows.is_selected),
    Rule("loss_accepted",            Action.ACCEPT,  lambda rows: rows.plan.losses_accepted),
    Rule("loss_pending",             Action.DEFER,   lambda _: True),
)

ROW_REMOVAL_RULES: Sequence[Rule[RemovalCandidates]] = (
    Rule("replaced",                 Action.REMOVE,  lambda rows: rows.is_replaced),
    Rule("split_not_read",           Action.KEEP,    lambda rows: not rows.was_split_read),
    Rule("archive_placeholder",      Action.REMOVE,  lambda rows: rows.is_archive_placeholder),
    Rule("split_read_failed",        Action.KEEP,    lambda rows: rows.has_read_error),
    Rule("other_version",            Action.REMOVE,  lambda rows: rows.has_other_version),
    Rule("replacement_rejected",     Action.KEEP,    lambda rows: rows.has_rejected_replacement),
    # A newer reader may give a member another name, and thus another id.
    Rule("absent_from_reread",       Action.REMOVE,  lambda rows: rows.is_reread),
    Rule("retained",                 Action.KEEP,    lambda _: True),
)

ARCHIVE_VERSION_RULES: Sequence[Rule[ArchiveVersion]] = (
    Rule("unreadable",               Action.REJECT,  lambda version: bool(version.read_errors)),
    Rule("removals_allowed",         Action.ACCEPT,  lambda version: version.plan.allow_removals),
    Rule("transient_error",          Action.REJECT,  lambda version: bool(version.transient_loss_errors)),
    # Without a validator, a truncated download cannot be distinguished from a truncated file.
    Rule("possibly_truncated",       Action.REJECT,  lambda version: version.is_possibly_truncated),
    Rule("loss_pending",             Action.DEFER,   lambda version: bool(version.losses)),
    Rule("no_loss",                  Action.ACCEPT,  lambda _: True),
)
# fmt: on


def match_rule[Subject](rules: Sequence[Rule[Subject]], subject: Subject) -> Rule[Subject]:
    """Return the first of `rules` whose condition holds for `subject`, which is a single item."""
    return next(rule for rule in rules if rule.condition(subject))


def match_rule_indices[Subject: Sized](rules: Sequence[Rule[Subject]], subject: Subject) -> NDArray[np.intp]:
    """Return, for each item of `subject`, the index of the first of `rules` whose condition holds."""
    conditions = np.empty((len(rules), len(subject)), bool)
    for index, rule in enumerate(rules):
        conditions[index] = rule.condition(subject)
    return conditions.argmax(axis=0)


def select_actions[Subject: Sized](rules: Sequence[Rule[Subject]], subject: Subject) -> NDArray[np.str_]:
    """Return, for each item of `subject`, the action of the first of `rules` whose condition holds."""
    actions = np.array([rule.action.value for rule in rules])
    return actions[match_rule_indices(rules, subject)]
