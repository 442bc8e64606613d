"""Results as Markdown tables, and their insertion into the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple


class Measurement(NamedTuple):
    """A row of a results table."""

    name: str
    value: str  # formatted, with its unit
    details: str  # the figures from which `value` was computed


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of `rows`."""
    separator = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, separator, *rows))


def format_measurements(measurements: Iterable[Measurement]) -> str:
    """Return a Markdown table of `measurements`."""
    return format_table(("measurement", "value", "details"), measurements)


def replace_marked_section(page_path: Path, marker: str, text: str) -> None:
    """Replace the text between `<!-- marker -->` and `<!-- /marker -->`, if the page has those comments."""
    pattern = rf"(?<=<!-- {marker} -->\n).*?(?=<!-- /{marker} -->)"
    page = page_path.read_text("utf-8")
    page_path.write_text(re.sub(pattern, lambda _: f"\n{text}\n\n", page, flags=re.DOTALL), "utf-8")
