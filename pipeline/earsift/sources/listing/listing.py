"""Incremental listing of inputs, so that workers share the work and none holds the whole listing."""

from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from earsift.errors import EarsiftError, describe_error
from earsift.sources.listing import buckets, directories, lists
from earsift.sources.listing.exports import find_export_files
from earsift.sources.listing.inputs import Input
from earsift.sources.listing.scope import Listing, Scope
from earsift.storage.uris import get_identity_uri, get_scheme

LISTING_SCHEMA = pa.schema(
    {
        "uri": pa.string(),
        "url": pa.string(),  # null if it equals `uri`
        "size": pa.int64(),
        "version": pa.string(),
        "input": pa.string(),  # the `Input.name` under which the file was listed
        "sidecars": pa.string(),  # JSON entries of the file's sidecars; null if they were not searched for
        "columns": pa.string(),  # JSON of the other columns of the `--from-list` table; null without a table
        "is_export": pa.bool_(),  # true for an exported file that the input does not select explicitly
    }
)


def create_root_scope(source: Input) -> Scope:
    """Return the scope that covers all of `source`."""
    return Scope(source, source.root)


def list_scopes(scopes: Sequence[Scope], max_entries: int) -> tuple[pa.Table, list[Scope]]:
    """Examine about `max_entries` entries of `scopes`. Return the files and the remaining scopes."""
    columns: dict[str, list[Any]] = {name: [] for name in LISTING_SCHEMA.names}
    remaining_scopes: list[Scope] = []
    remaining_entries = max_entries
    for scope in scopes:
        if remaining_entries <= 0:
            remaining_scopes.append(scope)
            continue
        source = scope.input
        try:
            listing = _select_lister(source)(scope, remaining_entries)
            urls = [url for url, _, _ in listing.files]
            is_export = find_export_files(source, urls)
        except OSError as error:
            raise EarsiftError(
                f"cannot list {error.filename or scope.uri}: {describe_error(error)}"
            ) from None
        uris = list(map(get_identity_uri, urls)) if source.url else urls
        columns["uri"] += uris
        columns["url"] += [None if url == uri else url for uri, url in zip(uris, urls, strict=True)]
        columns["size"] += [size for _, size, _ in listing.files]
        columns["version"] += [version for _, _, version in listing.files]
        columns["input"] += [source.name] * len(uris)
        columns["sidecars"] += map(listing.sidecars.get, urls)
        columns["columns"] += map(listing.columns.get, urls)
        columns["is_export"] += is_export.tolist()
        remaining_entries -= max(listing.entry_count, 1)
        remaining_scopes += listing.remaining_scopes
    return pa.table(columns, schema=LISTING_SCHEMA), remaining_scopes


def _select_lister(source: Input) -> Callable[[Scope, int], Listing]:
    if source.kind == "file":
        return lists.list_file
    if source.kind == "list":
        return lists.list_lines
    return buckets.list_keys if get_scheme(source.name) == "s3" else directories.list_tree
