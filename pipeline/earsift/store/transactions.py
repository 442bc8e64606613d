"""Changes to several files of a store that complete even if the process is killed.

A transaction stages its new files and then writes a manifest, which is the commit point. Before the manifest
exists, no current file has changed. Once it exists, every run that writes to the store first replays it.
"""

import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from earsift import storage
from earsift.errors import CorruptFileError
from earsift.store.layout import TRANSACTION_MANIFEST_PATTERN, TRANSACTIONS_DIRECTORY, Store
from earsift.store.lease import StoreWriter

log = logging.getLogger(__name__)


def write_atomically(
    writer: StoreWriter, name: str, contents_by_url: Mapping[str, bytes], obsolete_urls: Iterable[str] = ()
) -> None:
    """Write `contents_by_url` in order and delete `obsolete_urls`, in one transaction.

    `name` names the transaction. Pass the shard or catalog name, which is unique among concurrent tasks.
    """
    moves = {}
    for index, (url, content) in enumerate(contents_by_url.items()):
        staged_url = writer.store.get_url(TRANSACTIONS_DIRECTORY, f"{name}.{index}")
        writer.write(staged_url, content)
        moves[staged_url] = url
    move_atomically(writer, name, moves, obsolete_urls)


def move_atomically(
    writer: StoreWriter, name: str, moves: Mapping[str, str], obsolete_urls: Iterable[str] = ()
) -> None:
    """Move each key of `moves` to its value in order and delete `obsolete_urls`, in one transaction.

    A URL in `obsolete_urls` that is also the target of a move is replaced instead of deleted.
    """
    store = writer.store
    removed_urls = sorted(set(obsolete_urls) - set(moves.values()))
    # Paths are relative, so that a store can be copied or moved with a transaction pending.
    prefix = store.get_url("")
    manifest = {
        "remove": [url.removeprefix(prefix) for url in removed_urls],
        "move": {source.removeprefix(prefix): url.removeprefix(prefix) for source, url in moves.items()},
    }
    manifest_url = store.get_url(TRANSACTIONS_DIRECTORY, f"{name}.json")
    writer.write(manifest_url, storage.serialize_json(manifest))
    _apply_manifest(writer, manifest_url, manifest)


def replay_transactions(writer: StoreWriter) -> None:
    """Complete the transactions that earlier runs committed but did not finish."""
    for manifest_url, manifest in _read_manifests(writer.store).items():
        _apply_manifest(writer, manifest_url, manifest)


def list_pending_targets(store: Store) -> list[str]:
    """Return the paths, relative to the store, that unfinished transactions will write."""
    return [path for manifest in _read_manifests(store).values() for path in manifest["move"].values()]


def _read_manifests(store: Store) -> dict[str, dict]:
    manifests = {}
    for name in storage.list_names(store.get_url(TRANSACTIONS_DIRECTORY)):
        if re.fullmatch(TRANSACTION_MANIFEST_PATTERN, name):
            url = store.get_url(TRANSACTIONS_DIRECTORY, name)
            try:
                manifests[url] = storage.read_json(url)
            except CorruptFileError as error:
                log.warning("%s; the transaction is discarded", error)
    return manifests


def _apply_manifest(writer: StoreWriter, manifest_url: str, manifest: dict) -> None:
    """Apply `manifest`. Every step is idempotent."""
    store = writer.store
    # Obsolete files are deleted first, so that a concurrent reader never sees a row twice.
    writer.remove(*map(store.get_url, manifest["remove"]))
    for source, target in manifest["move"].items():
        with suppress(FileNotFoundError):  # a source is deleted only after every target has been written
            writer.write(store.get_url(target), storage.read_bytes(store.get_url(source)))
    writer.remove(*map(store.get_url, reversed(manifest["move"])), manifest_url)
