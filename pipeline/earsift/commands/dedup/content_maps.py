"""Content maps: for each recording that shares sound, where that sound lies on a reference timeline.

Two intervals hold the same sound if they map to the same time of the same reference. The maps are keyed by
file digest and say nothing about which recording to keep, so they stay valid for any filter and after any
change to the store. A reference is a recording whose timeline the others are mapped to; it need not be
exported.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import batched, count
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from earsift import storage
from earsift.commands.dedup.graph import find_components
from earsift.commands.dedup.intervals import (
    INTERVALS_TYPE,
    Intervals,
    intersect_intervals,
    shift_intervals,
    subtract_intervals,
)
from earsift.store.layout import Store
from earsift.store.lease import StoreWriter

# A time in `intervals`, plus `offset_s`, is a time in the recording whose content ID is `reference`.
_MAPPING_TYPE = pa.struct({"reference": pa.int64(), "offset_s": pa.float64(), "intervals": INTERVALS_TYPE})
CONTENT_MAP_SCHEMA = pa.schema(
    {
        "digest": pa.string(),
        "content_id": pa.int64(),  # a hash of the decoded audio
        "component_id": pa.int64(),  # recordings in different components share no sound
        "sounding": INTERVALS_TYPE,  # the non-silent intervals
        "mappings": pa.list_(_MAPPING_TYPE),
    }
)
WHOLE_TIMELINE = [(0.0, math.inf)]

_MIN_INTERVAL_S = 0.01  # shorter remainders come from the rounding of offsets
_COMPONENTS_PER_BATCH = 1024


class _Edge(NamedTuple):
    """`intervals` of a recording occur `offset_s` later in `neighbor`."""

    neighbor: int
    offset_s: float
    intervals: Intervals
    overlap: float


def get_content_maps_url(store: Store) -> str:
    """Return the URL of the store's content maps."""
    return store.get_url("fingerprints", "content_maps.parquet")


def build_identity_mapping(content_id: Any) -> dict[str, Any]:
    """Return the mapping of a recording that is its own reference."""
    return {"reference": content_id, "offset_s": 0.0, "intervals": WHOLE_TIMELINE}


def write_content_maps(members: pa.Table, links: pa.Table, writer: StoreWriter) -> None:
    """Build the content maps, and replace the stored ones."""
    writer.write(
        get_content_maps_url(writer.store), storage.serialize_table(build_content_maps(members, links))
    )


def build_content_maps(members: pa.Table, links: pa.Table) -> pa.Table:
    """Return a row of CONTENT_MAP_SCHEMA for each digest of `members` that has a fingerprint.

    `members` holds the recordings that are linked or identical to another, with the columns `digest`,
    `content_id` and `sounding`. `links` has LINK_SCHEMA.
    """
    members = members.filter(members["sounding"].is_valid())
    _, first_indices = np.unique(members["digest"].to_numpy().astype("S"), return_index=True)
    members = members.take(first_indices)
    links = links.filter(pc.greater(pc.list_value_length(links["matches"]), 0)).sort_by("first")
    links = links.combine_chunks()
    first_ids = links["first"].to_numpy()
    content_ids = members["content_id"].to_numpy()

    # Each content ID is linked to itself, so that it is in a component even if it has no other link.
    components = find_components(
        np.r_[first_ids, content_ids], np.r_[links["second"].to_numpy(), content_ids]
    )
    schema = pa.schema([field for field in CONTENT_MAP_SCHEMA if field.name not in ("digest", "sounding")])
    tables = [schema.empty_table()]
    for batch in batched(components, _COMPONENTS_PER_BATCH, strict=False):
        nodes = np.concatenate(batch)
        starts = first_ids.searchsorted(nodes)
        link_ranges = map(np.arange, starts, first_ids.searchsorted(nodes, "right"), strict=True)
        edges = _build_edges(links.take(np.concatenate(list(link_ranges))))
        rows = [
            {"content_id": content_id, "component_id": component[0], "mappings": mappings}
            for component in batch
            for content_id, mappings in _map_component(component, edges).items()
        ]
        tables.append(pa.Table.from_pylist(rows, schema))
    maps = pa.concat_tables(tables)
    maps = maps.take(pc.index_in(members["content_id"], maps["content_id"]))
    maps = maps.append_column("digest", members["digest"]).append_column("sounding", members["sounding"])
    return maps.select(CONTENT_MAP_SCHEMA.names)


def _build_edges(links: pa.Table) -> dict[int, list[_Edge]]:
    edges: dict[int, list[_Edge]] = defaultdict(list)
    for link in _iterate_rows(links):
        overlap = min(link["first_overlap"], link["second_overlap"])
        for match in link["matches"]:
            offset_s = match["offset_s"]
            second_intervals = shift_intervals(match["intervals"], offset_s)
            edges[link["first"]].append(_Edge(link["second"], offset_s, match["intervals"], overlap))
            edges[link["second"]].append(_Edge(link["first"], -offset_s, second_intervals, overlap))
    return edges


def _iterate_rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    for batch in table.to_batches(4096):
        yield from batch.to_pylist()


def _map_component(component: list[int], edges: Mapping[int, list[_Edge]]) -> dict[int, list[dict[str, Any]]]:
    """Return the mappings of each content ID, by a flood fill from each, largest `overlap` first.

    Every instant is mapped once. A union of all matches would instead merge a whole timeline into one instant
    wherever the offsets around a cycle of links do not sum to exactly 0.
    """
    mappings: dict[int, list[dict[str, Any]]] = {content_id: [] for content_id in component}
    unmapped: dict[int, Intervals] = dict.fromkeys(component, WHOLE_TIMELINE)
    sequence = count()  # breaks ties in the heap, in breadth-first order
    for reference in component:
        heap = [(0.0, next(sequence), reference, 0.0, unmapped[reference])]
        while heap:
            _, _, content_id, offset_s, reached = heapq.heappop(heap)
            reached = intersect_intervals(reached, unmapped[content_id])
            intervals = [(start, end) for start, end in reached if end - start >= _MIN_INTERVAL_S]
            if not intervals:
                continue
            unmapped[content_id] = subtract_intervals(unmapped[content_id], intervals)
            mappings[content_id].append(
                {"reference": reference, "offset_s": offset_s, "intervals": intervals}
            )
            for edge in edges.get(content_id, ()):
                shared = shift_intervals(intersect_intervals(intervals, edge.intervals), edge.offset_s)
                if shared:
                    entry = (-edge.overlap, next(sequence), edge.neighbor, offset_s - edge.offset_s, shared)
                    heapq.heappush(heap, entry)
    return mappings
