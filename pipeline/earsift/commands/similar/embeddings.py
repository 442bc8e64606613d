"""Reading the passage embeddings of a store.

A passage is a bounded-length interval that a model classifies, and a frame block is a run of consecutive
passages that is stored as one row. The model's encoder turns each passage into a vector, from which the
embedding is extracted.
"""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from earsift import storage
from earsift.arrays import FloatArray, IntArray
from earsift.audio.features.frames import FRAME_BLOCK_LENGTH, FRAME_SETTINGS, FRAMES_PER_SECOND
from earsift.errors import UsageError
from earsift.models.model import Model
from earsift.redaction import redact, redact_all
from earsift.store.arrow_compute import is_in, to_numpy_mask
from earsift.store.blobs import read_latest_blobs
from earsift.store.layout import Store, get_vectors_directory
from earsift.store.models import load_model
from earsift.store.recording_status import LABELED_STATUSES
from earsift.store.results import ShardMetadata

log = logging.getLogger(__name__)

PASSAGE_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "uri": pa.string(),
        "member": pa.string(),
        "start_s": pa.float64(),
        "end_s": pa.float64(),
    }
)
BATCH_BYTES = 1 << 20  # of vectors, so that a batch stays in the CPU cache

# Indices into a row of `blobs.VECTORS_SCHEMA`, which describes one frame block.
_ID = 0
_POSITION = slice(2, 5)  # the block's index, the recording's block count and the block's frame count
_WEIGHTS = -2
_VECTORS = -1

_RECOMPUTE_ADVICE = "run `prune --task {task}` and then classify with its model"
_ADVICE_BY_CAUSE = {
    "sampled": "only sampled by --listen; classify without --listen",
    "scores": "stored by earsift 0.2.0, without embeddings; classify with --model content, or "
    + _RECOMPUTE_ADVICE,
    "absent": f"stored without vectors; {_RECOMPUTE_ADVICE} and --keep frames",
}


@dataclass(frozen=True, eq=False)
class PassageBatch:
    """The concatenated passages of several frame blocks."""

    results: pa.Table  # of one shard
    block_rows: IntArray  # (n_blocks,): indices into `results`
    vector_rows: list[tuple[Any, ...]]  # of `blobs.VECTORS_SCHEMA`, one for each block
    block_offsets: IntArray  # (n_blocks + 1,): the index of each block's first passage
    embeddings: FloatArray  # (n_passages, embedding_size), of unit length

    @property
    def weights(self) -> FloatArray:
        """The weight of each passage within its recording."""
        return np.frombuffer(b"".join(block[_WEIGHTS] for block in self.vector_rows), np.float32)

    def compute_row_indices(self) -> IntArray:
        """Return each passage's index into `results`."""
        return np.repeat(self.block_rows, np.diff(self.block_offsets))

    def locate_passages(self, passage_indices: IntArray) -> pa.Table:
        """Return the recording and the interval of each of `passage_indices`, with PASSAGE_SCHEMA."""
        blocks = np.searchsorted(self.block_offsets, passage_indices, "right") - 1
        rows = self.results.take(self.block_rows[blocks])
        positions = np.array([self.vector_rows[block][_POSITION] for block in blocks], np.int64)
        block_index, block_count, frame_count = positions.reshape(-1, 3).T
        index_in_block = passage_indices - self.block_offsets[blocks]
        passage_count = np.diff(self.block_offsets)[blocks]
        duration_s = rows["duration_s"].to_numpy()

        # The block before the last may be short, so the last is positioned from the recording's end.
        is_last_block = block_index == block_count - 1
        total_frames = (
            np.round(duration_s * FRAME_SETTINGS.sample_rate) - FRAME_SETTINGS.window_length
        ) // FRAME_SETTINGS.hop_length + 1
        first_frame = np.where(
            is_last_block & (block_index > 0), total_frames - frame_count, block_index * FRAME_BLOCK_LENGTH
        )
        start_s = (first_frame + index_in_block * frame_count // passage_count) / FRAMES_PER_SECOND
        end_s = (first_frame + (index_in_block + 1) * frame_count // passage_count) / FRAMES_PER_SECOND
        end_s = np.where(is_last_block & (index_in_block + 1 == passage_count), duration_s, end_s)
        names = (pa.array(redact_all(rows[name].to_pylist()), pa.string()) for name in ("uri", "member"))
        return pa.table([rows["id"], *names, start_s, end_s], schema=PASSAGE_SCHEMA)


@dataclass(frozen=True, eq=False)
class EmbeddingReader:
    """A reader of the vectors that one model has written to a store."""

    store: Store
    model: Model
    vector_directory: str
    vector_size: int  # of a stored vector that contains an embedding
    embedding_size: int

    @classmethod
    def open(
        cls, url: str | os.PathLike[str], model: str | os.PathLike[str] | Model | None
    ) -> EmbeddingReader:
        """Open the store at `url` for `model`, a task or a model; by default the first with embeddings."""
        store = Store.open(url)
        store_models = store.load_models()
        if not store_models:
            raise UsageError(f"{redact(store.url)} holds no recordings; classify into it first")
        candidates = sorted(
            store_models, key=lambda stored: (stored.only is not None, stored.task != "content")
        )
        if model is not None:
            matches = [stored for stored in store_models if model in (stored.task, stored.name)]
            requested = matches[0] if matches else load_model(model)
            candidates = [stored for stored in candidates if stored.encoder_name == requested.encoder_name]
            if not candidates:
                raise UsageError(
                    f"the store has no vectors of {requested.name}; classify with it first, "
                    f"or name one of the store's tasks: {', '.join(stored.task for stored in store_models)}"
                )
        for candidate in candidates:
            vector = candidate.encoder.encode(
                [np.zeros((FRAMES_PER_SECOND, FRAME_SETTINGS.band_count), np.uint8)]
            )
            embedding = candidate.encoder.extract_embeddings(vector)
            if embedding is not None:
                directory = get_vectors_directory(candidate.encoder_name)
                return cls(store, candidate, directory, vector.shape[1], embedding.shape[1])
        raise UsageError(
            f"the vectors of {', '.join(candidate.name for candidate in candidates)} are not embeddings; "
            "classify with --model content, or with a fisher-svm model"
        )

    def read_batches(
        self, shard: str, recording_counts: Counter[str], ids: Collection[str] = ()
    ) -> Iterator[PassageBatch]:
        """Yield the passages of the recordings in `shard`, or only of those in `ids`.

        Each recording is added to `recording_counts`, under "found" or the cause of its missing embedding.
        """
        columns = ["id", "uri", "member", "status", "duration_s", "version"]
        if self.model.only:
            columns.append(self.model.task)
        try:
            results = storage.read_table(self.store.get_results_url(shard), columns)
        except FileNotFoundError:  # a run has removed the shard since the store was listed
            return
        metadata = ShardMetadata.from_table(results)
        is_selected = is_in(results["status"], LABELED_STATUSES)
        if self.model.only and self.model.task in results.column_names:
            is_selected &= to_numpy_mask(results[self.model.task].is_valid())
        if ids:
            is_selected &= is_in(results["id"], list(ids))
        results = results.filter(is_selected)

        row_ids = results["id"].to_pylist()
        row_index_by_id = dict(zip(row_ids, range(len(row_ids)), strict=True))
        versions = dict(zip(row_ids, results["version"].to_pylist(), strict=True))
        sampled_versions = [versions.pop(row_id) for row_id in metadata.sampled_seconds if row_id in versions]
        blob_names = metadata.blobs.get(self.vector_directory, [])
        urls = [self.store.get_url(self.vector_directory, name) for name in blob_names]

        found_ids: set[str] = set()
        score_only_ids: set[str] = set()
        blocks: list[tuple[Any, ...]] = []
        byte_count = 0
        for block in read_latest_blobs(urls, versions):
            if len(block[_VECTORS]) != len(block[_WEIGHTS]) * self.vector_size:
                score_only_ids.add(block[_ID])
                continue
            if byte_count >= BATCH_BYTES and block[_ID] not in found_ids:
                yield self._build_batch(results, row_index_by_id, blocks)
                blocks = []
                byte_count = 0
            found_ids.add(block[_ID])
            blocks.append(block)
            byte_count += len(block[_VECTORS])
        if blocks:
            yield self._build_batch(results, row_index_by_id, blocks)
        recording_counts.update(
            found=len(found_ids),
            sampled=len(sampled_versions),
            scores=len(score_only_ids - found_ids),
            absent=len(versions) - len(found_ids | score_only_ids),
        )

    def _build_batch(
        self, results: pa.Table, row_index_by_id: dict[str, int], blocks: list[tuple[Any, ...]]
    ) -> PassageBatch:
        vectors = np.frombuffer(b"".join([block[_VECTORS] for block in blocks]), np.float32)
        passage_embeddings = self.model.encoder.extract_embeddings(vectors.reshape(-1, self.vector_size))
        assert passage_embeddings is not None
        offsets = np.cumsum([0] + [len(block[_WEIGHTS]) for block in blocks]) // vectors.itemsize
        block_rows = np.array([row_index_by_id[block[_ID]] for block in blocks])
        return PassageBatch(results, block_rows, blocks, offsets, passage_embeddings)

    def describe_missing(self, recording_counts: Counter[str]) -> list[str]:
        """Return a message with a remedy for each cause of missing embeddings in `recording_counts`."""
        messages = []
        for cause, advice in _ADVICE_BY_CAUSE.items():
            if count := recording_counts[cause]:
                subject = "recording was" if count == 1 else "recordings were"
                messages.append(f"{count:,} {subject} {advice.format(task=self.model.task)}")
        return messages

    def report_missing(self, recording_counts: Counter[str]) -> None:
        """Log the recordings that have no embedding, or raise UsageError if no recording has one."""
        messages = self.describe_missing(recording_counts)
        if not recording_counts["found"]:
            reason = ". ".join(messages) or f"no recording has a label for {self.model.task}"
            raise UsageError(f"the store has no embeddings: {reason}")
        for message in messages:
            log.warning("skipped recordings without embeddings: %s", message)


def embeddings(
    store: str | os.PathLike[str], *, model: str | os.PathLike[str] | Model | None = None
) -> pa.RecordBatchReader:
    """Stream the embedding of every passage in a store.

    Parameters
    ----------
    store : str or path-like
        Path or URL of the store.
    model : str, path-like or Model, optional
        A task of the store, or a model whose vectors it holds. The default is `content`, or else the first
        task with embeddings.

    Returns
    -------
    pyarrow.RecordBatchReader
        Batches with the columns `id`, `uri`, `member`, `start_s`, `end_s` and `embedding`, which has unit
        length. Iterate over it, or call `read_all()`.

    Raises
    ------
    UsageError
        If `store` is not a store, or has no embeddings of `model`.

    Examples
    --------
    >>> table = embeddings("store").read_all()
    >>> matrix = np.stack(table["embedding"].to_numpy())
    >>> bool(np.allclose(np.linalg.norm(matrix, axis=1), 1, atol=1e-4))
    True
    """
    reader = EmbeddingReader.open(store, model)
    field = pa.field("embedding", pa.list_(pa.float32(), reader.embedding_size))

    def read_record_batches() -> Iterator[pa.RecordBatch]:
        recording_counts = Counter[str]()
        for shard in reader.store.list_shards():
            for batch in reader.read_batches(shard, recording_counts):
                values = pa.FixedSizeListArray.from_arrays(batch.embeddings.ravel(), reader.embedding_size)
                passages = batch.locate_passages(np.arange(len(values)))
                yield from passages.append_column(field, values).to_batches()
        reader.report_missing(recording_counts)

    return pa.RecordBatchReader.from_batches(PASSAGE_SCHEMA.append(field), read_record_batches())
