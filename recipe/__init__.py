"""Rebuild the open training set from its pinned sources."""
