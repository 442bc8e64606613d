"""Detection of duplicate recordings, and of the intervals that recordings share."""
