"""Mutation fuzzing, and regression tests for the seeds that found bugs."""

from collections import Counter

import pytest

from tests.sources.mutations import REPORTED_ERROR, ROWS, run_mutation


def test_mutated_files_yield_rows_or_errors(tmp_path):
    outcome_counts = Counter(run_mutation(seed, tmp_path)[1] for seed in range(400))
    assert outcome_counts.keys() == {ROWS, REPORTED_ERROR}
    assert min(outcome_counts.values()) > 50


@pytest.mark.parametrize(
    ("seed", "name"),
    [
        pytest.param(5090, "deflate.warc", id="merged-headers"),
        pytest.param(11729, "gzip.warc", id="merged-headers-repeat-only-content-type"),
        pytest.param(34749, "samples.arrow", id="early-end-of-stream-marker"),
    ],
)
def test_loss_of_all_members_is_reported(seed, name, tmp_path):
    assert run_mutation(seed, tmp_path) == (name, REPORTED_ERROR)


def test_corrupt_column_statistics_do_not_abort(tmp_path):
    assert run_mutation(59951, tmp_path) == ("large-pages.parquet", ROWS)
