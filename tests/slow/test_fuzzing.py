"""Seeded mutations of archives, tables and recordings, far more of them than the default tests try."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.sources.mutations import REPORTED_ERROR, ROWS, run_mutation

pytestmark = pytest.mark.slow

SEED_COUNT = 100_000
SEEDS_PER_TEST = 10_000
MAX_MEMORY_BYTES = 2 << 30


def find_failures(seeds, directory):
    """Return a description of each of `seeds` that raises, crashes the decoder or silently yields no rows."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    failures = {}
    for seed in seeds:
        try:
            file_name, outcome = run_mutation(seed, directory)
        except Exception as error:
            failures[seed] = repr(error)[:200]
            continue
        if outcome not in (ROWS, REPORTED_ERROR):
            failures[seed] = f"{file_name}: {outcome}"
    return failures


@pytest.mark.parametrize("first_seed", range(0, SEED_COUNT, SEEDS_PER_TEST))
def test_mutated_files_yield_rows_or_errors(first_seed, tmp_path):
    seeds = range(first_seed, first_seed + SEEDS_PER_TEST)
    # The memory limit cannot be raised again, so it is set in a subprocess.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert executor.submit(find_failures, seeds, tmp_path).result() == {}
