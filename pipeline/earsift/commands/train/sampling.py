"""Subsampling under a budget: the fraction of each example to keep, and which of its rows."""

from dataclasses import dataclass

import numpy as np

from earsift.arrays import FloatArray, IntArray
from earsift.commands.dataset.examples import ExampleRows


def compute_sampling_fractions(
    sizes: FloatArray, max_total: float, labels: IntArray | None = None
) -> FloatArray:
    """Return the fraction of each of `sizes` to keep within `max_total`, reducing the largest first.

    With `labels`, each class has an equal budget, and any unused budget is divided among the other classes.
    """
    if labels is None:
        labels = np.zeros(len(sizes), np.int64)
    class_budget = _compute_quota(np.bincount(labels, sizes).astype(float), max_total)
    kept_sizes = np.zeros(len(sizes))
    for label in np.unique(labels):
        in_class = labels == label
        kept_sizes[in_class] = np.minimum(sizes[in_class], _compute_quota(sizes[in_class], class_budget))
    return np.divide(kept_sizes, sizes, out=kept_sizes, where=sizes > 0)


def _compute_quota(sizes: FloatArray, max_total: float) -> float:
    """Return the largest q with Σ min(size, q) <= `max_total`, or at least the largest size if all fit."""
    sorted_sizes = np.sort(sizes)
    preceding_totals = sorted_sizes.cumsum() - sorted_sizes
    remaining_counts = np.arange(len(sorted_sizes), 0, -1)
    return float(np.max((max_total - preceding_totals) / remaining_counts))


@dataclass(frozen=True, eq=False)
class SystematicSampler:
    """Systematic sampling, which keeps evenly spaced rows of each class however they are partitioned."""

    fractions: FloatArray  # (n_examples,)
    phases: FloatArray  # (n_examples,): the fraction of a row carried over from the class's earlier examples

    @classmethod
    def from_fractions(
        cls, fractions: FloatArray, row_counts: FloatArray, labels: IntArray, seed: int
    ) -> SystematicSampler:
        """Create a sampler that keeps `fractions[i]` of about `row_counts[i]` rows of example i."""
        expected_counts = fractions * row_counts
        phases = np.full(len(fractions), np.random.default_rng(seed).random())
        for label in np.unique(labels):
            in_class = labels == label
            phases[in_class] += expected_counts[in_class].cumsum() - expected_counts[in_class]
        return cls(fractions, phases % 1)

    def sample_rows(self, rows: ExampleRows) -> ExampleRows:
        """Return the sampled subset of `rows`."""
        _, first_rows, inverse = np.unique(rows.example_indices, return_index=True, return_inverse=True)
        index_in_example = np.arange(len(rows)) - first_rows[inverse]
        fractions = self.fractions[rows.example_indices]
        positions = self.phases[rows.example_indices] + fractions * index_in_example
        return rows[np.floor(positions + fractions) > np.floor(positions)]
