"""Reconstruction of missing or corrupt catalog files from a store's results."""

import logging
from collections import defaultdict

import pyarrow as pa

from earsift import storage
from earsift.errors import CorruptFileError
from earsift.storage.uris import get_identity_uri
from earsift.store.catalog import (
    CATALOG_SCHEMA,
    PATTERN_TAG,
    get_archive_catalog_name,
    is_archive_name,
    remove_shards,
)
from earsift.store.lease import StoreWriter
from earsift.store.migrations import rewrite_as_one_shard
from earsift.store.results import ShardResults, concatenate_rows

log = logging.getLogger(__name__)


def rebuild_catalogs(corrupt_catalogs: list[str], orphan_shards: list[str], writer: StoreWriter) -> None:
    """Delete `corrupt_catalogs`, and catalog the rows of `orphan_shards`, which no readable catalog lists."""
    store = writer.store
    writer.remove(*map(store.get_catalog_url, corrupt_catalogs))
    for catalog in corrupt_catalogs:
        log.warning("%s; rebuilding it from the results", CorruptFileError(store.get_catalog_url(catalog)))

    shards_by_prefix = defaultdict(list)  # the splits of one version of an archive share a prefix
    for shard in orphan_shards:
        shards_by_prefix[shard.partition("-")[0]].append(shard)
    for prefix, shards in shards_by_prefix.items():
        _rebuild_catalog(prefix, shards, writer)


def _rebuild_catalog(shard_prefix: str, shards: list[str], writer: StoreWriter) -> None:
    store = writer.store
    shard_results = [ShardResults.read(store, shard) for shard in shards]
    entries = [
        {"uri": row["uri"], "size": row["bytes"], "version": row["version"], "tags": PATTERN_TAG}
        for row in concatenate_rows(shard_results).select(["uri", "bytes", "version"]).to_pylist()
    ]
    if not is_archive_name(shard_prefix):
        writer.write(
            store.get_catalog_url(shard_prefix),
            storage.serialize_table(pa.Table.from_pylist(entries, CATALOG_SCHEMA)),
        )
        return
    if entries:
        catalog = get_archive_catalog_name(get_identity_uri(entries[0]["uri"]))
        if not storage.exists(store.get_catalog_url(catalog)):
            archive_entry = entries[0] | {"size": None}  # `bytes` is the size of a member
            rewrite_as_one_shard(writer, catalog, [archive_entry], shard_results, is_complete=False)
            return
    remove_shards(writer, shards)  # they are empty, or belong to a superseded version of the archive
