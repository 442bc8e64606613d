"""Formatting of values as plain text for a terminal or a log."""

from typing import Any


def escape_unprintable(text: str) -> str:
    """Escape non-printable characters, so that crawled `text` cannot inject terminal control sequences."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_cell(value: Any) -> str:
    """Format `value` for a table cell."""
    if isinstance(value, float):
        return f"{value:.3f}"
    return f"{value:,}" if isinstance(value, int) else escape_unprintable("" if value is None else str(value))


def format_counts(counts_by_name: dict[str, int]) -> str:
    """Format `counts_by_name` as in "1,200 ok, 3 silent"."""
    return ", ".join(f"{count:,} {escape_unprintable(name)}" for name, count in counts_by_name.items())


def format_quantity(count: int, singular: str, plural: str) -> str:
    """Format `count` with its noun, as in "1 recording" or "1,200 recordings"."""
    return f"{count:,} {singular if count == 1 else plural}"


def format_duration(seconds: float) -> str:
    """Format a duration in hours, minutes or seconds, depending on its magnitude."""
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.1f} s"
