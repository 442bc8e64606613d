"""At least one case for each rule of the decision tables that update a store.

Where possible, a case also satisfies a later rule with another action, so that it tests the order.
A loose file is a file outside any archive, and a split is a part of an archive that one task reads.
"""

import pyarrow as pa
import pytest

from earsift.commands.classify import update_conditions, update_rules
from earsift.commands.classify.plan import ClassifyPlan
from earsift.commands.classify.scan.selection import InputSelection
from earsift.sources.listing.inputs import Input
from earsift.store.catalog import CATALOG_SCHEMA
from earsift.store.schemas import RECORDING_SCHEMA
from earsift.store.shard_metadata import ShardMetadata

URI = "/crawl/a"
HTTP_URI = "https://example.org/a"
OTHER_INPUT_URI = "/other/a"
# Versions of a 100-byte file that has no validator (an ETag or a modification time).
LISTED_WITHOUT_VALIDATOR = "100-"
READ_WITHOUT_VALIDATOR = "100-sha256:ab"
REPRODUCIBLE_CRASH = {"status": "crashed", "error": "signal 11, on two runs"}


def make_rows(*overrides):
    defaults = {"uri": URI, "id": "a", "member": "a.mp3", "status": "ok", "version": "v1", "digest": "d1"}
    return pa.Table.from_pylist([defaults | row for row in overrides], RECORDING_SCHEMA)


def make_entries(version, uri=URI):
    return pa.Table.from_pylist([{"uri": uri, "version": version}], CATALOG_SCHEMA)


def make_plan(**options):
    return ClassifyPlan(None, InputSelection([Input(URI, "file"), Input(HTTP_URI, "file")]), None, **options)


def make_loose_file(version="v1", rows=({},), metadata=None, **flags):
    return update_conditions.LooseFiles(
        make_entries(version), make_rows(*rows), metadata or ShardMetadata(), **flags
    )


def make_split(version="v1", is_complete=True, corruption_reasons=(), **flags):
    metadata = ShardMetadata(is_complete=is_complete, corruption_reasons=list(corruption_reasons))
    return update_conditions.ArchiveSplit(version, make_rows({}), metadata, **flags)


def make_stored_row(row=None, metadata=None, options=None, is_selected=True, **flags):
    plan = make_plan(**options or {})
    return update_conditions.StoredRows(
        make_rows(row or {}), metadata or ShardMetadata(), plan, is_selected, **flags
    )


def make_new_row(row=None, stored_row=None, uri=URI, catalog_version="v2", **options):
    """Describe a new row; by default, that of a selected file that has changed and become undecodable."""
    new_rows = make_rows({"uri": uri, "status": "undecodable", "version": "v2", "digest": "d2"} | (row or {}))
    stored_rows = make_rows({"uri": uri} | (stored_row or {}))
    entries = make_entries(catalog_version, uri)
    return update_conditions.NewRows(new_rows, stored_rows, entries, make_plan(**options))


def make_candidate(row=None, accepted=(), rejected=(), was_split_read=True, **flags):
    return update_conditions.RemovalCandidates(
        make_rows(row or {}),
        make_entries("v1"),
        make_rows(*accepted),
        make_rows(*rejected),
        was_split_read,
        **flags,
    )


def make_archive_version(staged_rows, version="v2", corruption_reasons=(), **options):
    """Compare `staged_rows` with a stored version that has one decodable member."""
    return update_conditions.ArchiveVersion(
        make_rows(*staged_rows),
        make_rows({}),
        make_entries(version),
        list(corruption_reasons),
        make_plan(**options),
    )


LOOSE_FILE_CASES = [
    ("reread", "read", make_loose_file(LISTED_WITHOUT_VALIDATOR, is_reread=True)),
    ("new_file", "read", make_loose_file(LISTED_WITHOUT_VALIDATOR, rows=[])),
    ("no_validator_selected", "read", make_loose_file(LISTED_WITHOUT_VALIDATOR, is_selected=True)),
    ("no_validator", "skip", make_loose_file(LISTED_WITHOUT_VALIDATOR)),
    ("changed_file", "read", make_loose_file("v2")),
    (
        "changed_file",
        "read",
        make_loose_file("v2", rows=[], metadata=ShardMetadata(skipped_versions={URI: "v1"})),
    ),
    ("unchanged_file", "skip", make_loose_file(is_selected=True)),
    (
        "unchanged_file",
        "skip",
        make_loose_file(rows=[], metadata=ShardMetadata(skipped_versions={URI: "v1"})),
    ),
]

ARCHIVE_SPLIT_CASES = [
    ("reread", "read", make_split(is_reread=True)),
    ("incomplete_split", "read", make_split(is_complete=False)),
    ("changed_split", "read", make_split("v2")),
    ("retry_corrupt_split", "read", make_split(corruption_reasons=["truncated"], retries_failed=True)),
    ("unchanged_split", "skip", make_split(corruption_reasons=["truncated"])),
    ("unchanged_split", "skip", make_split(retries_failed=True)),
    ("unchanged_split", "skip", make_split("")),
]

SAMPLED = ShardMetadata(sampled_seconds={"a": 30.0})
RETRY = {"retry_failed": True}
STORED_ROW_CASES = [
    ("reread", "decode", make_stored_row(is_reread=True, is_shard_stale=True)),
    ("transient_error", "decode", make_stored_row({"status": "timeout"}, is_selected=False)),
    ("retry_permanent_error", "decode", make_stored_row({"status": "undecodable"}, options=RETRY)),
    ("undersampled", "decode", make_stored_row(metadata=SAMPLED, is_shard_stale=True)),
    ("undersampled", "decode", make_stored_row(metadata=SAMPLED, options={"listen": 60})),
    ("unlabeled_status", "keep", make_stored_row({"status": "silent"}, options=RETRY, is_shard_stale=True)),
    ("unlabeled_status", "keep", make_stored_row(REPRODUCIBLE_CRASH)),
    (
        "unlabeled_status",
        "keep",
        make_stored_row({"status": "undecodable"}, options=RETRY, is_selected=False),
    ),
    ("stale_shard", "relabel", make_stored_row(is_selected=False, is_shard_stale=True)),
    ("stale_row", "relabel", make_stored_row(metadata=ShardMetadata(stale_ids=["a"]))),
    ("up_to_date", "keep", make_stored_row({"status": "partial"}, options=RETRY)),
    ("up_to_date", "keep", make_stored_row(metadata=SAMPLED, options={"listen": 30})),
    ("up_to_date", "keep", make_stored_row(metadata=SAMPLED, is_selected=False)),
]

NEW_ROW_CASES = [
    ("new_recording", "accept", make_new_row({"id": "b", "status": "unreadable"})),
    ("became_unreadable", "reject", make_new_row({"status": "unreadable"}, {"status": "undecodable"})),
    ("opt_out", "accept", make_new_row({"status": "disallowed", "version": "v1"})),
    ("not_degraded", "accept", make_new_row({"status": "silent"})),
    ("not_degraded", "accept", make_new_row({"status": "unreadable"}, {"status": "unreadable"})),
    ("transient_error", "reject", make_new_row({"status": "timeout", "digest": "d1"}, allow_removals=True)),
    ("same_content", "accept", make_new_row({"status": "partial", "digest": "d1"})),
    ("same_content", "accept", make_new_row({"status": "partial", "version": "v1"}, {"digest": None})),
    ("removals_allowed", "accept", make_new_row({"version": READ_WITHOUT_VALIDATOR}, allow_removals=True)),
    ("no_validator", "reject", make_new_row({"version": READ_WITHOUT_VALIDATOR}, losses_accepted=True)),
    (
        "non_audio_http_response",
        "reject",
        make_new_row({"status": "skipped"}, uri=HTTP_URI, losses_accepted=True),
    ),
    ("same_version", "reject", make_new_row({"version": "v1"}, catalog_version="v1", losses_accepted=True)),
    ("same_version", "reject", make_new_row(REPRODUCIBLE_CRASH | {"version": "v1", "digest": "d1"})),
    ("same_version", "reject", make_new_row({"status": "skipped", "version": "v1"}, {"digest": None})),
    ("changed_since_scan", "reject", make_new_row({"version": "v3"}, losses_accepted=True)),
    ("not_selected", "reject", make_new_row(uri=OTHER_INPUT_URI, losses_accepted=True)),
    ("loss_accepted", "accept", make_new_row(losses_accepted=True)),
    ("loss_pending", "defer", make_new_row()),
    ("loss_pending", "defer", make_new_row({"status": "partial"}, uri=HTTP_URI)),
    ("loss_pending", "defer", make_new_row({"status": "skipped"})),
]

PLACEHOLDER = {"member": None, "status": "unreadable"}
ROW_REMOVAL_CASES = [
    ("replaced", "remove", make_candidate(accepted=[{}], was_split_read=False)),
    ("split_not_read", "keep", make_candidate(PLACEHOLDER, was_split_read=False)),
    ("archive_placeholder", "remove", make_candidate(PLACEHOLDER, has_read_error=True)),
    ("split_read_failed", "keep", make_candidate({"version": "v0"}, has_read_error=True, is_reread=True)),
    ("other_version", "remove", make_candidate({"version": "v0"}, rejected=[{}])),
    ("replacement_rejected", "keep", make_candidate(rejected=[{}], is_reread=True)),
    ("absent_from_reread", "remove", make_candidate(accepted=[{"id": "b"}], is_reread=True)),
    ("retained", "keep", make_candidate({"status": "unreadable"}, accepted=[{"id": "b"}])),
]

TIMEOUT = {"status": "timeout", "error": "no progress"}
ARCHIVE_VERSION_CASES = [
    (
        "unreadable",
        "reject",
        make_archive_version([PLACEHOLDER | {"error": "HTTP 503"}], allow_removals=True),
    ),
    ("removals_allowed", "accept", make_archive_version([TIMEOUT], allow_removals=True)),
    ("transient_error", "reject", make_archive_version([TIMEOUT])),
    ("possibly_truncated", "reject", make_archive_version([], READ_WITHOUT_VALIDATOR, ["truncated"])),
    ("loss_pending", "defer", make_archive_version([], corruption_reasons=["truncated"])),
    ("loss_pending", "defer", make_archive_version([{"status": "undecodable"}], READ_WITHOUT_VALIDATOR)),
    ("no_loss", "accept", make_archive_version([{}], READ_WITHOUT_VALIDATOR, ["truncated"])),
    ("no_loss", "accept", make_archive_version([{}, TIMEOUT | {"id": "b"}])),
    ("no_loss", "accept", make_archive_version([{"status": "disallowed"}])),
    ("no_loss", "accept", make_archive_version([{"id": "b", "member": None, "status": "disallowed"}])),
]

ITEM_TABLES = [
    (update_rules.LOOSE_FILE_RULES, LOOSE_FILE_CASES),
    (update_rules.STORED_ROW_RULES, STORED_ROW_CASES),
    (update_rules.NEW_ROW_RULES, NEW_ROW_CASES),
    (update_rules.ROW_REMOVAL_RULES, ROW_REMOVAL_CASES),
]
ARCHIVE_TABLES = [
    (update_rules.ARCHIVE_SPLIT_RULES, ARCHIVE_SPLIT_CASES),
    (update_rules.ARCHIVE_VERSION_RULES, ARCHIVE_VERSION_CASES),
]


def build_parameters(tables):
    return [
        pytest.param(rules, subject, name, action, id=f"{type(subject).__name__}-{name}")
        for rules, cases in tables
        for name, action, subject in cases
    ]


@pytest.mark.parametrize(
    ("rules", "subject", "expected_name", "expected_action"), build_parameters(ITEM_TABLES)
)
def test_item_rule(rules, subject, expected_name, expected_action):
    (index,) = update_rules.match_rule_indices(rules, subject)
    assert rules[index].name == expected_name
    assert update_rules.select_actions(rules, subject).tolist() == [expected_action]


@pytest.mark.parametrize(
    ("rules", "subject", "expected_name", "expected_action"), build_parameters(ARCHIVE_TABLES)
)
def test_archive_rule(rules, subject, expected_name, expected_action):
    rule = update_rules.match_rule(rules, subject)
    assert (rule.name, rule.action) == (expected_name, expected_action)


def test_cases_cover_every_rule():
    for rules, cases in ITEM_TABLES + ARCHIVE_TABLES:
        assert {name for name, _, _ in cases} == {rule.name for rule in rules}


def test_new_rows_are_matched_by_id():
    stored_rows = make_rows({"id": "b", "status": "undecodable"}, {"id": "a"})
    new_rows = make_rows(*(TIMEOUT | {"id": row_id} for row_id in "abc"))
    subject = update_conditions.NewRows(new_rows, stored_rows, make_entries("v1"), make_plan())
    assert update_rules.select_actions(update_rules.NEW_ROW_RULES, subject).tolist() == [
        "reject",
        "accept",
        "accept",
    ]
