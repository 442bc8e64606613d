"""Runs against HTTP and S3 servers that fail at random."""

from collections import Counter

import pytest

from tests.faults.network_trials import FAULTY_RUN_COUNT, run_trial


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2, 3))])
def test_network_faults_lose_no_rows(seed, s3_endpoint):
    assert len(run_trial(seed, s3_endpoint, Counter())) == FAULTY_RUN_COUNT
