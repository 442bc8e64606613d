"""Loading a store's content maps (see `content_maps`), whichever version of `dedup` ran on it last."""

import pyarrow as pa

from earsift import storage
from earsift.commands.dedup.candidates import PAIR_SCHEMA
from earsift.commands.dedup.content_maps import CONTENT_MAP_SCHEMA, build_content_maps, get_content_maps_url
from earsift.commands.dedup.fingerprint import Sketch, convert_to_intervals
from earsift.commands.dedup.fingerprint_store import (
    HASHES_DIRECTORY,
    CorruptFingerprintsError,
    FingerprintStore,
)
from earsift.commands.dedup.intervals import INTERVALS_TYPE
from earsift.commands.dedup.links import LINK_SCHEMA, align_pairs, get_links_url
from earsift.errors import CorruptFileError, EarsiftError
from earsift.store.arrow_compute import is_in
from earsift.store.layout import Store, is_shard_file

_MEMBER_SCHEMA = pa.schema({"digest": pa.string(), "content_id": pa.int64(), "sounding": INTERVALS_TYPE})


def load_content_maps(store: Store) -> pa.Table:
    """Return the store's table of CONTENT_MAP_SCHEMA, which is empty if `dedup` has not run."""
    try:
        if storage.exists(get_content_maps_url(store)):
            return storage.read_table(get_content_maps_url(store))
        return _build_from_format_1(store)
    except FileNotFoundError:
        return CONTENT_MAP_SCHEMA.empty_table()
    except CorruptFileError as error:
        raise EarsiftError(f"{error}; run dedup again to remake it") from None
    except CorruptFingerprintsError as error:
        raise EarsiftError(f"{CorruptFileError(error.args[0])}; run dedup again to remake it") from None


def _build_from_format_1(store: Store) -> pa.Table:
    """Build the maps from the files of version 0.3.0, by aligning its linked pairs again.

    Its links have no intervals. Their columns `one` and `other` are the truncated digests (`sound`) of a
    pair, and `share` is the overlap. The store is not modified.
    """
    stored_links = storage.read_table(get_links_url(store))
    if "one" not in stored_links.column_names:
        return CONTENT_MAP_SCHEMA.empty_table()
    linked_keys = pa.chunked_array(stored_links["one"].chunks + stored_links["other"].chunks, pa.int64())
    file_names = sorted(filter(is_shard_file, storage.list_names(store.get_url(HASHES_DIRECTORY))))
    shards = [name.removesuffix(".parquet") for name in file_names if name.endswith(".parquet")]
    fingerprints = FingerprintStore(store, shards)

    members = []
    row_keys = {}
    for shard_index in range(len(shards)):
        table = fingerprints.read_hash_table(shard_index, ["digest", "sound", "round"]).drop_null()
        table = table.filter(is_in(table["sound"], linked_keys))
        sketches = fingerprints.read_sketches(table["row_key"].to_numpy())
        for row in table.to_pylist():
            sketch_row = sketches[row["row_key"]]
            if sketch_row["sound"] != row["sound"]:  # a run was killed between the shard's two files
                continue
            intervals = convert_to_intervals(Sketch.from_bytes(sketch_row["sketch"]).is_non_silent)
            members.append({"digest": row["digest"], "content_id": row["sound"], "sounding": intervals})
            row_keys[row["sound"]] = row["row_key"]

    pairs = [
        {"first": row_keys[link["one"]], "second": row_keys[link["other"]]}
        for link in stored_links.to_pylist()
        if link["share"] and link["one"] in row_keys and link["other"] in row_keys
    ]
    links = list(align_pairs(pa.Table.from_pylist(pairs, PAIR_SCHEMA), fingerprints, "sound"))
    return build_content_maps(
        pa.Table.from_pylist(members, _MEMBER_SCHEMA), pa.Table.from_pylist(links, LINK_SCHEMA)
    )
