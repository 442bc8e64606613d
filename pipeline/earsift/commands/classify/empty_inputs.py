"""Diagnosis of inputs that produced no rows."""

import logging
from collections.abc import Collection, Iterable

import pyarrow as pa

from earsift import storage
from earsift.audio.decode import sniff
from earsift.sources.archives.formats import is_archive
from earsift.sources.listing.inputs import Input

log = logging.getLogger(__name__)

_MAX_REPORTED_INPUTS = 10


def report_empty_inputs(inputs: Iterable[Input], excluded_names: Collection[str]) -> list[dict[str, str]]:
    """Log why the first few `inputs` outside `excluded_names` have no rows, and return their URIs and causes.

    `excluded_names` holds the inputs that have rows, or whose errors are reported elsewhere.
    """
    empty_inputs = [source for source in inputs if source.name not in excluded_names]
    entries = [
        {"uri": source.name, "error": _diagnose_input(source)}
        for source in empty_inputs[:_MAX_REPORTED_INPUTS]
    ]
    for entry in entries:
        log.warning("%(uri)s produced no rows: %(error)s", entry)
    if len(empty_inputs) > len(entries):
        log.warning("%d more inputs produced no rows", len(empty_inputs) - len(entries))
    return entries


def _diagnose_input(source: Input) -> str:
    if source.kind != "file":
        return "it contains no audio files"
    if is_archive(pa.array([source.name]))[0]:
        return "the archive contains no audio members"
    try:
        with storage.open_reader(source.url) as file:
            header = file.read(sniff.HEAD_BYTES)
    except storage.READ_ERRORS:
        return "it is not audio"
    if not header:
        return "it is empty"
    if sniff.is_text(header) and header.strip():
        if markup := sniff.detect_markup(header.decode(errors="replace")):
            return (
                f"it is {markup}, whose links are not followed; "
                "list the URLs of its recordings in a file, and pass that with --from-list"
            )
        return "it is text; if it lists paths or URLs, pass it with --from-list"
    if sniff.is_image(header):
        return "it is an image"
    return "it is not in a known audio format"
