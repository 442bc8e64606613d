"""Progress reporting through log records, which the command line renders as a progress bar."""

import logging
import time
from dataclasses import dataclass, field

log = logging.getLogger(__name__)


@dataclass
class Progress:
    """The progress of one stage.

    `total` and `completed` share a unit, which the caller chooses. If it is estimated CPU seconds, the
    remaining time is accurate even if the tasks differ in size.
    """

    stage: str
    total: float
    completed: float = 0.0
    recordings: int = 0
    audio_seconds: float = 0.0
    start_time: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.advance(0)

    def advance(self, amount: float, recordings: int = 0, audio_seconds: float = 0.0) -> None:
        """Add `amount` of completed work, and log a record whose `progress` attribute is this object."""
        self.completed += amount
        self.recordings += recordings
        self.audio_seconds += audio_seconds
        fraction = self.completed / (self.total or 1)
        log.info(
            "%s: %.0f%% %s", self.stage, 100 * fraction, self.format_throughput(), extra={"progress": self}
        )

    def format_throughput(self) -> str:
        """Format the file count, audio duration and speed; empty until a recording is complete."""
        if not self.recordings:
            return ""
        speed = self.audio_seconds / max(1e-3, time.monotonic() - self.start_time)
        return f"{self.recordings:,} files, {self.audio_seconds / 3600:,.1f} h, {speed:,.0f}x real time"
