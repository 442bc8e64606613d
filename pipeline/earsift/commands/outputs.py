"""The guard on the output path of every command."""

import os
from collections.abc import Iterable, Iterator

import pyarrow.compute as pc

from earsift import storage
from earsift.errors import UsageError
from earsift.redaction import redact
from earsift.storage.overwrite import OutputRecognizer, check_overwrite, is_same_file
from earsift.store.catalog import get_list_tag, read_catalog
from earsift.store.layout import Store

MAX_RUNS_CHECKED = 30  # number of recent run records that are searched for a store's inputs

type Path = str | os.PathLike[str]


def check_output(
    out: Path, is_earsift_output: OutputRecognizer, *, inputs: Iterable[Path] = (), store: Path | None = None
) -> None:
    """Raise UsageError unless a command may write the file `out`.

    The file must be writable and outside the data directories of `store`. If it exists, it must not be one of
    `inputs` or a list or label table of `store`, and must be empty or accepted by `is_earsift_output`.
    `inputs` may omit recordings, archives and sidecars, because `is_earsift_output` rejects them.
    """
    url = storage.to_absolute_uri(out)
    _check_outside_store(url, store)
    storage.check_writable(url)
    if store and storage.exists(url):
        inputs = [*inputs, *_find_input_tables(Store(storage.to_absolute_uri(store)), url)]
    check_overwrite(url, is_earsift_output, inputs)


def check_output_directory(out: Path, *, store: Path | None = None) -> None:
    """Raise UsageError if the directory `out` is among the data directories of `store`, or is its input."""
    url = storage.to_absolute_uri(out)
    _check_outside_store(url, store)
    if not store or not storage.is_directory(url):
        return
    for record in Store(storage.to_absolute_uri(store)).read_runs(MAX_RUNS_CHECKED):
        if any(is_same_file(url, name) for name in record.get("settings", {}).get("inputs", ())):
            raise UsageError(
                f"the output directory {redact(url)} is an input of the store, so an export there would be "
                "its own source; choose another --out, such as a subdirectory"
            )


def _check_outside_store(url: str, store: Path | None) -> None:
    if not store:
        return
    store_url = storage.to_absolute_uri(store)
    Store(store_url).check_output_location(url)
    if storage.is_local(store_url) and storage.is_local(url):
        Store(os.path.realpath(store_url)).check_output_location(os.path.realpath(url))


def _find_input_tables(store: Store, url: str) -> Iterator[str]:
    """Yield the names under which recent runs on `store` have read `url` as a list or a label table."""
    input_names: set[str] = set()
    for record in store.read_runs(MAX_RUNS_CHECKED):
        settings = record.get("settings", {})
        input_names.update(settings.get("inputs", ()))
        for step in (settings.get("train"), settings.get("promote")):
            if step and is_same_file(url, storage.to_absolute_uri(step["labels"])):
                yield step["labels"]
    # A shell glob can make an earlier output an input. Only the catalog shows which inputs were lists.
    for name in input_names:
        if is_same_file(url, name) and _is_list_in_catalog(store, name):
            yield name


def _is_list_in_catalog(store: Store, name: str) -> bool:
    tag = get_list_tag(name)
    tag_columns = (read_catalog(store, catalog)[0]["tags"] for catalog in store.list_catalogs())
    return any(pc.any(pc.match_substring(tags, tag)).as_py() for tags in tag_columns)
