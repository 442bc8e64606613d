"""Nearest-neighbor search for recordings, by an exhaustive scan of a store's embeddings.

Each embedding describes a passage, which is a bounded-length interval that a model classifies.
"""

import os
import re
from collections import Counter
from collections.abc import Sequence
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from earsift import storage
from earsift.arrays import FloatArray, normalize_l2
from earsift.cluster.runner import Future, Runner
from earsift.commands.outputs import check_output
from earsift.commands.session import open_session
from earsift.commands.similar.embeddings import PASSAGE_SCHEMA, EmbeddingReader, PassageBatch
from earsift.errors import UsageError
from earsift.models import passages
from earsift.models.model import Model
from earsift.progress import Progress
from earsift.redaction import redact
from earsift.sources.decode_member import FrameBlock, decode_members
from earsift.sources.fetch import fetch_members
from earsift.storage.overwrite import is_table
from earsift.storage.tables import check_suffix, write_rows
from earsift.store.recording_status import LABELED_STATUSES

if TYPE_CHECKING:
    from distributed import Client

MATCH_SCHEMA = pa.schema([*PASSAGE_SCHEMA, ("similarity", pa.float64()), ("example", pa.string())])

_ID_PATTERN = re.compile(r"[0-9a-f]{24}")
_MAX_SHARDS_PER_TASK = 16
_TASKS_PER_WORKER = 4
_CPU_SECONDS_PER_SHARD = 0.01  # for a full shard of short clips

Example = str | os.PathLike[str]


def similar(
    store: str | os.PathLike[str],
    examples: Example | Sequence[Example],
    *,
    top: int = 20,
    out: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | Model | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    client: "Client | None" = None,
) -> pa.Table:
    """Find the recordings in a store that are most similar to any of the examples.

    Parameters
    ----------
    store : str or path-like
        Path or URL of the store.
    examples : str, path-like or a sequence of them
        Audio files, or ids of recordings in the store.
    top : int, default=20
        Maximum number of recordings to return.
    out : str or path-like, optional
        A `.parquet`, `.csv` or `.jsonl` file for the result, which `export` accepts as `cuts`.
    model : str, path-like or Model, optional
        A task of the store, or a model whose vectors it holds. The default is `content`, or else the first
        task with embeddings.
    workers : int, optional
        Number of local worker processes.
    scheduler : str, optional
        Address or scheduler file of a Dask cluster.
    client : distributed.Client, optional
        A connected Dask client.

    Returns
    -------
    pyarrow.Table
        The best passage of each recording, most similar first: `id`, `uri`, `member`, `start_s`, `end_s`,
        the cosine `similarity`, and the nearest `example`.

    Raises
    ------
    UsageError
        If `examples` is empty or one of them has no embedding, `top` is less than 1, the store has no
        embeddings of `model`, or `out` is an input or a file that earsift did not write.

    Examples
    --------
    >>> matches = similar("store", "crawl/music1.mp3", top=3, workers=1)
    >>> os.path.basename(matches["uri"][0].as_py())
    'music1.mp3'
    """
    if isinstance(examples, str | os.PathLike):
        examples = [examples]
    names = list(dict.fromkeys(os.fspath(example) for example in examples))
    if not names:
        raise UsageError("give at least one example: an audio file, or the id of a recording")
    if top < 1:
        raise UsageError(f"top must be at least 1, not {top}")
    reader = EmbeddingReader.open(store, model)
    output_url = None if out is None else storage.to_absolute_uri(out)
    if output_url is not None:
        check_suffix(output_url)
        check_output(output_url, is_table, inputs=names, store=store)
    ids = [name for name in names if _ID_PATTERN.fullmatch(name) and not os.path.isfile(name)]
    query_by_name = {name: _embed_file(name, reader.model) for name in names if name not in ids}

    with open_session(store, workers, scheduler, client) as (runner, _):
        shards = reader.store.list_shards()
        shared_reader = runner.broadcast(reader)
        runner.expect_work(len(shards) * _CPU_SECONDS_PER_SHARD)
        group_size = min(_MAX_SHARDS_PER_TASK, len(shards) // (_TASKS_PER_WORKER * runner.worker_count) + 1)
        shard_groups = [list(group) for group in batched(shards, group_size, strict=False)]
        query_by_name |= _fetch_stored_embeddings(ids, shard_groups, reader, shared_reader, runner)
        queries = runner.broadcast(
            np.stack([query_by_name[name] for name in names], axis=1, dtype=np.float32)
        )
        example_names = runner.broadcast(pa.array(map(redact, names), pa.string()))

        matches = MATCH_SCHEMA.empty_table()
        recording_counts = Counter[str]()
        progress = Progress("searching", len(shard_groups))
        for task_matches, task_counts in runner.map(
            "similar", _search_shards, shard_groups, shared_reader, queries, example_names, top
        ):
            matches = _merge_matches([matches, task_matches], top)
            recording_counts += task_counts
            progress.advance(1)
    reader.report_missing(recording_counts)
    if output_url is not None:
        write_rows(matches.to_batches(), MATCH_SCHEMA, output_url)
    return matches


def _embed_file(name: str, model: Model) -> FloatArray:
    """Return what `Model.embed` does, but for any URL, and with the decoder in a separate process."""
    url = storage.to_absolute_uri(name)
    *frame_blocks, row = decode_members(member for _, member in fetch_members([(url, None, 0)], {}))
    assert isinstance(row, dict)
    if row["status"] not in LABELED_STATUSES:
        reason = row["error"] or ("not audio" if row["status"] == "skipped" else row["status"])
        raise UsageError(f"the example {redact(name)} cannot be used: {redact(reason)}")
    weighted_sums = []
    for block in frame_blocks:
        if isinstance(block, FrameBlock):
            block_passages = model.split_passages(block.frames)
            block_embeddings = model.encoder.extract_embeddings(model.encoder.encode(block_passages))
            if block_embeddings is not None:
                weighted_sums.append(passages.compute_weights(block_passages) @ block_embeddings)
    return normalize_l2(np.sum(weighted_sums, axis=0))


def _fetch_stored_embeddings(
    ids: list[str],
    shard_groups: list[list[str]],
    reader: EmbeddingReader,
    shared_reader: Future[EmbeddingReader],
    runner: Runner,
) -> dict[str, FloatArray]:
    """Return the mean embedding of each recording in `ids`, or raise UsageError if one has none."""
    embedding_by_id: dict[str, FloatArray] = {}
    recording_counts = Counter[str]()
    for task_embeddings, task_counts in runner.map(
        "examples", _read_mean_embeddings, shard_groups if ids else [], shared_reader, tuple(ids)
    ):
        embedding_by_id |= task_embeddings
        recording_counts += task_counts
        if len(embedding_by_id) == len(ids):
            break
    missing_ids = [row_id for row_id in ids if row_id not in embedding_by_id]
    if missing_ids:
        reason = ". ".join(reader.describe_missing(recording_counts))
        reason = reason or f"no recording with that id has a {reader.model.task} label"
        raise UsageError(f"the store has no embedding for the example {missing_ids[0]}: {reason}")
    return embedding_by_id


def _read_mean_embeddings(
    shards: list[str], reader: EmbeddingReader, ids: Sequence[str]
) -> tuple[dict[str, FloatArray], Counter[str]]:
    embedding_by_id = {}
    recording_counts = Counter[str]()
    for shard in shards:
        for batch in reader.read_batches(shard, recording_counts, ids):
            row_indices = batch.compute_row_indices()
            weights = batch.weights
            for row_index in np.unique(row_indices).tolist():
                is_in_row = row_indices == row_index
                row_id = batch.results["id"][row_index].as_py()
                embedding_by_id[row_id] = normalize_l2(weights[is_in_row] @ batch.embeddings[is_in_row])
    return embedding_by_id, recording_counts


def _search_shards(
    shards: list[str], reader: EmbeddingReader, queries: FloatArray, example_names: pa.Array, top: int
) -> tuple[pa.Table, Counter[str]]:
    matches = MATCH_SCHEMA.empty_table()
    min_similarity = -np.inf
    recording_counts = Counter[str]()
    for shard in shards:
        for batch in reader.read_batches(shard, recording_counts):
            if candidates := _select_candidates(batch, queries, example_names, min_similarity, top):
                matches = _merge_matches([matches, candidates], top)
                if len(matches) == top:
                    min_similarity = matches["similarity"][-1].as_py()
    return matches, recording_counts


def _select_candidates(
    batch: PassageBatch, queries: FloatArray, example_names: pa.Array, min_similarity: float, top: int
) -> pa.Table | None:
    """Return the best passage of each recording that reaches `min_similarity` and may be among the `top`."""
    cosines = batch.embeddings @ queries
    similarity = np.minimum(cosines.max(axis=1).astype(np.float64).round(5), 1)
    eligible = np.flatnonzero(similarity >= min_similarity)
    if not len(eligible):
        return None
    ranked = eligible[np.argsort(-similarity[eligible], kind="stable")]
    _, first_ranks = np.unique(batch.compute_row_indices()[ranked], return_index=True)
    selected = ranked[np.sort(first_ranks)]
    # Ties with the last of the `top` are kept, since ids break them.
    selected = selected[similarity[selected] >= similarity[selected[:top][-1]]]
    nearest_examples = example_names.take(cosines[selected].argmax(axis=1))
    columns = [*batch.locate_passages(selected).columns, similarity[selected], nearest_examples]
    return pa.table(columns, schema=MATCH_SCHEMA)


def _merge_matches(tables: list[pa.Table], top: int) -> pa.Table:
    return pa.concat_tables(tables).sort_by([("similarity", "descending"), ("id", "ascending")]).slice(0, top)
