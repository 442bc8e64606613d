"""Systematic sampling of training rows under a size limit."""

import numpy as np
import pytest

from earsift.commands.dataset.examples import ExampleRows
from earsift.commands.train.sampling import SystematicSampler, compute_sampling_fractions


def test_cap_trims_longest_first():
    sizes = np.array([1.0, 2, 50, 100, 0])
    assert compute_sampling_fractions(sizes, 13) * sizes == pytest.approx([1, 2, 5, 5, 0])
    assert compute_sampling_fractions(sizes, np.inf).tolist() == [1, 1, 1, 1, 0]


def test_unused_class_budget_is_redistributed():
    sizes = np.array([4.0, 100, 2, 100, 100])
    label_indices = np.array([0, 1, 1, 2, 2])
    assert compute_sampling_fractions(sizes, 44, label_indices) * sizes == pytest.approx([4, 18, 2, 10, 10])


def create_rows(examples, row_count):
    return ExampleRows.concatenate(
        [ExampleRows.from_values(example, np.arange(row_count)[:, None]) for example in examples]
    )


@pytest.mark.parametrize("seed", range(5))
def test_sampling_is_partition_invariant(seed):
    label_indices = np.arange(40) % 2
    sampler = SystematicSampler.from_fractions(np.full(40, 0.5), np.ones(40), label_indices, seed)
    expected = sampler.sample_rows(create_rows(range(40), 1)).example_indices
    assert np.bincount(label_indices[expected]).tolist() == [10, 10]
    partitioned = ExampleRows.concatenate(
        [sampler.sample_rows(create_rows(chunk, 1)) for chunk in np.array_split(range(40), 7)]
    )
    assert partitioned.example_indices.tolist() == expected.tolist()


def test_rows_are_evenly_spaced():
    sampled_rows = SystematicSampler.from_fractions(
        np.array([0.125]), np.array([80]), np.zeros(1, int), 0
    ).sample_rows(create_rows([0], 80))
    assert np.diff(sampled_rows.values[:, 0]).tolist() == [8] * 9
