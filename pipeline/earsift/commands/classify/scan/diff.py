"""Tasks that compare a listing of the inputs with the catalog.

Each task compares one bucket, which is a partition of the files by URI. A loose file is a file outside an
archive. `store.catalog` defines the tags.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earsift.arrays import BoolArray, FloatArray
from earsift.commands.classify.scan.missing_inputs import count_rows_by_missing_path
from earsift.commands.classify.scan.selection import InputSelection, get_input_tag
from earsift.errors import CorruptFileError
from earsift.sources.archives.formats import is_archive
from earsift.sources.listing.listing import LISTING_SCHEMA
from earsift.store.arrow_compute import conform_to_schema, is_in, to_numpy_mask
from earsift.store.catalog import (
    CATALOG_SCHEMA,
    PATTERN_TAG,
    Shard,
    get_catalog_shards,
    is_archive_name,
    read_catalog,
)
from earsift.store.layout import Store
from earsift.store.recording_status import rank_statuses
from earsift.store.results import read_rows

_FILE_FIELDS = [field for field in CATALOG_SCHEMA if field.name != "span"]
# One row for each cataloged file, with the number of its result rows and of those that were decoded.
CATALOGED_FILE_SCHEMA = pa.schema(
    [*_FILE_FIELDS, ("catalog", pa.string()), ("rows", pa.int64()), ("decoded_rows", pa.int64())]
)
EDIT_SCHEMA = pa.schema([*_FILE_FIELDS, ("catalog", pa.string()), ("is_removed", pa.bool_())])


class CatalogSummary(NamedTuple):
    """The shards of some catalog files, and the names of the files that are corrupt."""

    shards: list[Shard]
    corrupt_catalogs: list[str]


@dataclass(frozen=True)
class BucketSummary:
    """The part of one bucket's comparison that is sent to the client."""

    # These three count successfully decoded rows, by input.
    row_counts: Counter[str]
    removed_counts: Counter[str]
    truncated_counts: Counter[str]  # estimated from the sizes of archives
    example_lost_uris: list[str]  # at most one
    missing_counts: Counter[str]  # rows of other inputs, by the directory or file that no longer exists
    new_file_count: int
    new_bytes: int
    loose_edit_count: int
    archive_edits: list[dict[str, Any]]  # rows of EDIT_SCHEMA


def read_cataloged_files(catalogs: list[str], store: Store) -> tuple[pa.Table, CatalogSummary]:
    """Read `catalogs` as a table of `CATALOGED_FILE_SCHEMA`, with their summary."""
    tables = [CATALOGED_FILE_SCHEMA.empty_table()]
    summary = CatalogSummary([], [])
    for catalog in catalogs:
        try:
            entries, _ = read_catalog(store, catalog)
        except CorruptFileError:
            summary.corrupt_catalogs.append(catalog)
            continue
        shards = get_catalog_shards(catalog, entries)
        summary.shards.extend(shards)
        if is_archive_name(catalog):
            entries = entries.slice(0, 1)
        rows = read_rows(store, [shard.name for shard in shards], ["uri", "status"])
        # Rows without an entry are counted in an extra last bin, which is dropped.
        entry_indices = np.asarray(pc.index_in(rows["uri"], entries["uri"]).fill_null(len(entries)))
        is_decoded = rank_statuses(rows["status"]) > 0
        row_counts = np.bincount(entry_indices, minlength=len(entries) + 1)[:-1]
        decoded_counts = np.bincount(entry_indices[is_decoded], minlength=len(entries) + 1)[:-1]
        columns = [*entries.drop_columns("span").columns, pa.repeat(catalog, len(entries))]
        tables.append(pa.table([*columns, row_counts, decoded_counts], schema=CATALOGED_FILE_SCHEMA))
    return pa.concat_tables(tables), summary


def compare_bucket(
    listings: list[pa.Table], cataloged_tables: list[pa.Table], selection: InputSelection
) -> tuple[pa.Table, BucketSummary]:
    """Return the edits to loose-file catalogs, in which a new file has no `catalog`, and a summary."""
    listing = pa.concat_tables([LISTING_SCHEMA.empty_table(), *listings])
    cataloged_files = pa.concat_tables([CATALOGED_FILE_SCHEMA.empty_table(), *cataloged_tables])
    # An export inside an input is not ingested, except for its files that are already cataloged.
    is_export = to_numpy_mask(listing["is_export"])
    if is_export.any():
        listing = listing.filter(~is_export | is_in(listing["uri"], cataloged_files["uri"]))
    files = _append_new_files(cataloged_files, listing)
    is_listed = is_in(files["uri"], listing["uri"])
    # Store format 1 has a separate entry for each signed form of a URL.
    is_duplicate = np.asarray(pc.index_in(files["uri"], files["uri"])) != np.arange(len(files))
    is_removed = (~is_listed & selection.match_removable(files)) | is_duplicate
    is_archive_file = is_archive(files["uri"])
    # A release that did not recognize an archive's suffix cataloged it as a loose file.
    leaves_loose_catalog = is_archive_file & to_numpy_mask(pc.match_substring_regex(files["catalog"], r"^\d"))

    updated_columns = _get_updated_columns(files, listing, selection, is_archive_file)
    is_changed = is_removed | (leaves_loose_catalog & is_listed)
    for name in ("version", "url", "tags", "sidecars", "columns"):
        is_changed |= to_numpy_mask(
            pc.not_equal(updated_columns[name].fill_null(""), files[name].fill_null(""))
        )

    def select_edits(is_selected: BoolArray, removed_mask: BoolArray) -> pa.Table:
        columns = {"uri": files["uri"], "catalog": files["catalog"], "is_removed": removed_mask}
        return conform_to_schema(pa.table(columns | updated_columns), EDIT_SCHEMA).filter(is_selected)

    is_loose_entry = ~is_archive_file | leaves_loose_catalog
    loose_edits = select_edits(is_changed & is_loose_entry, is_removed | leaves_loose_catalog)
    archive_edits = select_edits(is_changed & is_archive_file, is_removed)
    new_files = loose_edits.filter(loose_edits["catalog"].is_null())

    truncated_fractions = _compute_truncated_fractions(files, updated_columns["size"], is_archive_file)
    decoded_counts = np.where(is_duplicate, 0, np.asarray(files["decoded_rows"]))
    loses_rows = (is_removed | (truncated_fractions > 0)) & (decoded_counts > 0)
    return loose_edits, BucketSummary(
        row_counts=selection.sum_by_input(files, decoded_counts),
        removed_counts=selection.sum_by_input(files, np.where(is_removed, decoded_counts, 0)),
        truncated_counts=selection.sum_by_input(files, decoded_counts * truncated_fractions),
        example_lost_uris=files["uri"].filter(loses_rows)[:1].to_pylist(),
        missing_counts=count_rows_by_missing_path(files.filter(~is_listed & ~is_removed)),
        new_file_count=len(new_files),
        new_bytes=pc.sum(new_files["size"]).as_py() or 0,
        loose_edit_count=len(loose_edits),
        archive_edits=archive_edits.to_pylist(),
    )


def _append_new_files(cataloged_files: pa.Table, listing: pa.Table) -> pa.Table:
    uris = pc.unique(listing["uri"].filter(~is_in(listing["uri"], cataloged_files["uri"])))
    defaults = {"tags": "", "rows": 0, "decoded_rows": 0}
    new_files = pa.table(
        {"uri": uris} | {name: pa.repeat(value, len(uris)) for name, value in defaults.items()}
    )
    return pa.concat_tables([cataloged_files, conform_to_schema(new_files, CATALOGED_FILE_SCHEMA)])


def _get_updated_columns(
    files: pa.Table, listing: pa.Table, selection: InputSelection, is_archive_file: BoolArray
) -> dict[str, pa.ChunkedArray]:
    """Return the catalog columns of `files`, with the values of `listing` where it has them."""
    listed_files = listing.take(pc.index_in(files["uri"], listing["uri"]))
    is_listed = listed_files["uri"].is_valid()
    columns = {
        name: pc.if_else(is_listed, listed_files[name], files[name]) for name in ("size", "version", "url")
    }
    columns["tags"] = _update_tags(files, listing, selection)
    for name in ("sidecars", "columns"):  # null in a listing means unknown, so the cataloged value stays
        provided = listing.select(["uri", name]).filter(listing[name].is_valid())
        listed_values = provided[name].take(pc.index_in(files["uri"], provided["uri"]))
        columns[name] = pc.coalesce(listed_values, files[name])
    columns["sidecars"] = pc.if_else(is_archive_file, None, columns["sidecars"])
    return columns


def _update_tags(files: pa.Table, listing: pa.Table, selection: InputSelection) -> pa.ChunkedArray:
    """Add the tag of each input that lists a file, and remove the tag of each list that omits it."""
    input_names_by_tag = defaultdict(list)
    for source in selection.inputs:
        input_names_by_tag[get_input_tag(source)].append(source.name)
        if source.is_stdin:  # `PATTERN_TAG` is never removed, so a list on standard input only adds files
            input_names_by_tag[PATTERN_TAG].append(source.name)
    tags = files["tags"]
    for tag, input_names in input_names_by_tag.items():
        is_listed = is_in(files["uri"], listing["uri"].filter(is_in(listing["input"], input_names)))
        has_tag = to_numpy_mask(pc.match_substring(tags, tag))
        tags = pc.if_else(is_listed & ~has_tag, pc.binary_join_element_wise(tags, tag, ""), tags)
        if tag != PATTERN_TAG:
            tags = pc.if_else(has_tag & ~is_listed, pc.replace_substring(tags, tag, ""), tags)
    return tags


def _compute_truncated_fractions(
    files: pa.Table, new_sizes: pa.ChunkedArray, is_archive_file: BoolArray
) -> FloatArray:
    """Return the fraction of its size that each archive has lost, as after a failed copy, and 0 for others.

    Web URLs are exempt: a smaller response is an error page, which is detected when it is read.
    """
    old_bytes = np.asarray(pc.fill_null(files["size"], 0))
    new_bytes = np.asarray(pc.fill_null(new_sizes, 0))
    is_web_url = to_numpy_mask(pc.starts_with(files["uri"], "http"))
    is_truncated = (
        is_archive_file & to_numpy_mask(new_sizes.is_valid()) & (new_bytes < old_bytes) & ~is_web_url
    )
    return np.where(is_truncated, 1 - new_bytes / np.maximum(old_bytes, 1), 0.0)
