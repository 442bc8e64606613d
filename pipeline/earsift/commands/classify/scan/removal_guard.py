"""The guard that keeps a run from removing or degrading many of an input's rows by accident.

A row is degraded if it is replaced by one with less decoded audio. Removed and degraded rows count as lost.
"""

from collections import Counter
from dataclasses import dataclass

MAX_LOST_FRACTION = 0.1


@dataclass(frozen=True)
class RemovalGuard:
    """Counts of successfully decoded rows by input, checked before any of them is removed or degraded."""

    row_counts: Counter[str]  # before the run
    lost_counts: Counter[str]  # so far in the run
    allow_removals: bool

    def find_violation(self, additional_losses: Counter[str]) -> str | None:
        """Return why `additional_losses` would exceed `MAX_LOST_FRACTION` of an input, or None."""
        if self.allow_removals:
            return None
        for input_name, lost_count in (self.lost_counts + additional_losses).items():
            row_count = self.row_counts[input_name]
            if input_name in additional_losses and lost_count > MAX_LOST_FRACTION * row_count:
                return f"{input_name} has lost {lost_count:,} of {row_count:,} recordings"
        return None
