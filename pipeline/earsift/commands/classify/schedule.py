"""Scheduling the update of all shards of a store, in two passes around the removal guard.

A loss is a stored row that would be removed or degraded; see `update_rules`. A new version of an archive is
staged: it is read into separate shards, which replace the current shards only if the version is accepted.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple

from earsift.cluster.runner import Future, Runner
from earsift.commands.classify.backlog import inspect_shards
from earsift.commands.classify.empty_inputs import report_empty_inputs
from earsift.commands.classify.plan import ClassifyPlan
from earsift.commands.classify.scan.scan import ScanResult
from earsift.commands.classify.scan.write_catalog import ArchiveEdit
from earsift.commands.classify.shard import ShardUpdate, update_shard
from earsift.commands.classify.summary import Summary
from earsift.commands.classify.update_conditions import ArchiveVersion, is_archive_placeholder
from earsift.commands.classify.update_rules import ARCHIVE_VERSION_RULES, Action, match_rule
from earsift.errors import EarsiftError
from earsift.progress import Progress
from earsift.sources.git_lfs import POINTER_ERROR
from earsift.store.catalog import Shard, commit_staged_archive, read_entries
from earsift.store.drift import read_model_changes
from earsift.store.lease import LeaseLostError
from earsift.store.results import ShardResults, concatenate_rows, read_rows
from earsift.store.runs import Run
from earsift.store.status import MAX_RUNS_SEARCHED, read_latest_runs

log = logging.getLogger(__name__)

_SHARDS_PER_INSPECTION_TASK = 50
_SHARD_OVERHEAD_S = 0.015
_MAX_FAILED_SHARDS = 5  # more failures indicate a systematic cause, which would fail the other shards too


class _ArchiveDecision(NamedTuple):
    """The outcome of `ARCHIVE_VERSION_RULES` for the staged version of an archive."""

    edit: ArchiveEdit
    action: Action
    changes: Summary  # the removals and label changes that committing the version would cause
    deferred_losses: Counter[str]  # by input
    error: str | None  # why the version is rejected


def update_store(
    runner: Runner, run: Run, plan: ClassifyPlan, scan_result: ScanResult
) -> tuple[list[Shard], dict[str, Any]]:
    """Bring every shard up to date, and return the store's shards and the run's summary."""
    summary = Summary()
    violation = None
    changed_archives = [edit for edit in scan_result.archive_edits if edit.staged_shards]
    superseded_shards = {shard for edit in changed_archives for shard in edit.shards}
    current_shards = [shard for shard in scan_result.shards if shard not in superseded_shards]
    staged_shards = [shard for edit in changed_archives for shard in edit.staged_shards]
    try:
        # The first pass applies everything except losses, which it only counts.
        deferred_updates = _update_shards(runner, run, plan, [*current_shards, *staged_shards], summary)
        decisions = list(
            runner.map("compare-archive", _compare_versions, changed_archives, runner.broadcast(plan))
        )
        losses = Counter[str]()
        for update in deferred_updates:
            losses += update.deferred_losses
        for decision in decisions:
            losses += decision.deferred_losses
        violation = scan_result.guard.find_violation(losses)

        # The second pass applies the losses if the guard accepts them, and updates the changed archives.
        second_pass_shards = []
        for update in deferred_updates:
            if violation:
                summary += update.shard_summary
            else:
                second_pass_shards.append(update.shard)
        second_pass_shards += _commit_archives(runner, plan, decisions, violation, summary)
        second_pass_plan = replace(plan, losses_accepted=True)
        for update in _update_shards(runner, run, second_pass_plan, second_pass_shards, summary):
            summary += update.shard_summary

        for edit in scan_result.archive_edits:
            summary.add_totals(removed=edit.removed_row_count)
            if edit.error:
                _add_outdated_archive(edit, plan, summary)
    finally:
        result = summary.to_dict(violation)
        counts = {name: value for name, value in result.items() if name not in ("drift", "shortfall")}
        run.record |= {"counts": counts, "drift": result["drift"], "missing": scan_result.missing_inputs}

    store = plan.writer.store
    _, ended_runs = read_latest_runs(store, MAX_RUNS_SEARCHED)
    run.record["model_changes"] = read_model_changes(store, ended_runs)
    _log_warnings(result, summary.counts["git_lfs_pointers",])
    reported_inputs = set(summary.get_counts("inputs"))
    for name in ("damaged", "unopened", "unread_archives"):
        reported_inputs.update(entry["uri"] for entry in result[name])
    result["empty_inputs"] = report_empty_inputs(plan.selection.inputs, reported_inputs)
    result["missing"] = scan_result.missing_inputs
    return sorted({*current_shards, *second_pass_shards}), result


def _update_shards(
    runner: Runner, run: Run, plan: ClassifyPlan, shards: list[Shard], summary: Summary
) -> list[ShardUpdate]:
    """Update `shards`, add them to `summary`, and return the updates that have deferred losses.

    The `shard_summary` of a returned update is not added, because a second pass may change it.
    """
    shared_plan = runner.broadcast(plan)
    estimated_seconds: dict[Shard, float] = {}
    shard_batches = batched(shards, _SHARDS_PER_INSPECTION_TASK, strict=False)
    for batch_summary, pending_seconds in runner.map(
        "inspect-shards", inspect_shards, shard_batches, shared_plan
    ):
        summary += batch_summary
        estimated_seconds |= {
            shard: seconds + _SHARD_OVERHEAD_S for shard, seconds in pending_seconds.items()
        }
    if not estimated_seconds:
        return []

    shard_count = len(estimated_seconds)
    progress = Progress("classifying", sum(estimated_seconds.values()))
    if shard_count > 1:
        runner.expect_work(progress.total)
    largest_first = sorted(estimated_seconds, key=estimated_seconds.__getitem__, reverse=True)
    futures = runner.map_futures("classify", update_shard, largest_first, shared_plan)
    deferred_updates = []
    for finished_count, update in enumerate(_collect_updates(futures, shard_count), start=1):
        summary += update.task_summary
        if update.deferred_losses:
            deferred_updates.append(update)
        elif not update.shard.is_staged:
            summary += update.shard_summary
        shard_counts = update.shard_summary.counts
        progress.advance(
            estimated_seconds[update.shard], shard_counts["items",], shard_counts["audio_seconds",]
        )
        run.lease.progress = {
            "shards_done": finished_count,
            "shards": shard_count,
            "decoded": summary.counts["decoded",],
        }
    return deferred_updates


def _collect_updates(futures: Iterable[Future[ShardUpdate]], shard_count: int) -> Iterator[ShardUpdate]:
    """Yield the results of `futures`, continuing past up to `_MAX_FAILED_SHARDS` failures before raising."""
    errors = []
    pending_count = shard_count
    for future in futures:
        try:
            update = future.result()
        except LeaseLostError:
            raise
        except Exception as error:
            if future.remote is not None and future.remote.cancelled():
                raise
            log.debug("a shard update failed", exc_info=True)
            errors.append(error)
            if len(errors) > _MAX_FAILED_SHARDS:
                break
        else:
            pending_count -= 1
            yield update
    if errors:
        raise EarsiftError(f"{pending_count} shards were not updated: {errors[0]}")


def _compare_versions(edit: ArchiveEdit, plan: ClassifyPlan) -> _ArchiveDecision:
    """Decide whether the staged version of the archive of `edit` may replace the stored version."""
    store = plan.writer.store
    stored_rows = read_rows(store, [shard.name for shard in edit.shards])
    stored_rows = stored_rows.filter(~is_archive_placeholder(stored_rows))
    staged_results = [ShardResults.read(store, shard.name) for shard in edit.staged_shards]
    staged_rows = concatenate_rows(staged_results)
    corruption_reasons = [
        reason for results in staged_results for reason in results.metadata.corruption_reasons
    ]
    entry = read_entries(store, edit.staged_shards[0])
    version = ArchiveVersion(staged_rows, stored_rows, entry, corruption_reasons, plan)

    action = match_rule(ARCHIVE_VERSION_RULES, version).action
    changes = Summary()
    changes.add_changes(stored_rows, staged_rows, plan.contents.tasks)
    deferred_losses = version.losses if action == Action.DEFER else Counter()
    error = None
    if action == Action.REJECT:
        error = (version.read_errors or version.transient_loss_errors or corruption_reasons)[0]
    return _ArchiveDecision(edit, action, changes, deferred_losses, error)


def _commit_archives(
    runner: Runner,
    plan: ClassifyPlan,
    decisions: list[_ArchiveDecision],
    violation: str | None,
    summary: Summary,
) -> list[Shard]:
    """Commit the accepted archive versions, and return the shards that are then current for `decisions`.

    Deferred versions are accepted unless the removal guard reported a `violation`.
    """
    shards: list[Shard] = []
    for decision in decisions:
        edit = decision.edit
        if decision.action == Action.REJECT or (decision.action == Action.DEFER and violation):
            shards += edit.shards
            _add_outdated_archive(edit._replace(error=decision.error), plan, summary)
        else:
            shards += runner.submit(
                "commit-archive", commit_staged_archive, edit.staged_shards[0].catalog, plan.writer
            ).result()
            summary += decision.changes
    return shards


def _add_outdated_archive(edit: ArchiveEdit, plan: ClassifyPlan, summary: Summary) -> None:
    """Count the stored rows of the archive of `edit` as outdated, and list its error, if any."""
    stored_ids = read_rows(plan.writer.store, [shard.name for shard in edit.shards], ["id"])
    summary.add_totals(outdated=len(stored_ids))
    if edit.error:
        summary.lists["unread_archives"].append({"uri": edit.uri, "error": edit.error})


def _log_warnings(result: dict[str, Any], git_lfs_pointer_count: int) -> None:
    for message in result["repaired"]:
        log.warning("%s; its recordings were processed again", message)
    for name, description in {"damaged": "damaged archives", "unopened": "not opened"}.items():
        if entries := result[name]:
            example = entries[0]
            log.warning("%s: %d, such as %s: %s", description, len(entries), example["uri"], example["error"])
    if git_lfs_pointer_count:
        log.warning("%d recordings or archives were not read: %s", git_lfs_pointer_count, POINTER_ERROR)
