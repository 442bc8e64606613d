"""Measure the precision and speed of `similar`, and how well the embedding transfers to a new task.

precision  The fraction of the top 10 results from other groups that have the query's label. Each clip of
           esc10.csv and genre.csv is a query against the rest of its table. The Fisher model is trained on
           that table's train split.
genre      Balanced accuracy of fisher-svm, and of `--set encoder=MODEL`, trained on genre.csv's train split.
speed      The time of one query over a store of synthetic vectors, and of a sequential read of its files.

A passage is a bounded-length interval of a recording. A model's encoder maps each passage to one vector.
With `--split train`, no test recording is read, and `genre` reports only cross-validation scores.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.paths import CORPUS_DIRECTORY, EARSIFT_COMMAND
from benchmarks.timing import get_child_cpu_seconds
from earsift import Model, classify, embeddings, evaluate, load_model, storage, train
from earsift.arrays import normalize_l2
from earsift.audio.decode.recording import load_frame_blocks
from earsift.models import passages
from earsift.store.blobs import VECTORS_SCHEMA, BlobWriter
from earsift.store.layout import Store, get_vectors_directory
from earsift.store.shard_metadata import ShardMetadata

MEASUREMENTS = ("precision", "genre", "speed")
TOP_K = 10
SHARD_ROWS = 1000
PASSAGE_FRAMES = 1000


class PassageEmbeddings(NamedTuple):
    """The embeddings of all passages of a table's recordings."""

    row_indices: np.ndarray  # (n_passages,), the table row of each passage
    vectors: np.ndarray  # (n_passages, n_features), with unit norm


def compute_precision(rows: pd.DataFrame, passage_embeddings: PassageEmbeddings) -> np.ndarray:
    """Return the precision at TOP_K with each of `rows` as the query.

    As in `similar`, the query's mean embedding is compared with the best passage of each recording.
    """
    order = np.argsort(passage_embeddings.row_indices, kind="stable")
    vectors = passage_embeddings.vectors[order]
    row_offsets = np.flatnonzero(np.diff(passage_embeddings.row_indices[order], prepend=-1))
    queries = normalize_l2(np.add.reduceat(vectors, row_offsets))
    similarities = np.maximum.reduceat(queries @ vectors.T, row_offsets, axis=1)
    groups = rows["group"].to_numpy(str)
    labels = rows["label"].to_numpy(str)
    similarities[groups[:, None] == groups] = -np.inf
    top_indices = np.argsort(-similarities, axis=1)[:, :TOP_K]
    return (labels[top_indices] == labels[:, None]).mean(axis=1)


def embed_with_model(rows: pd.DataFrame, model: Model, store: Path) -> PassageEmbeddings:
    """Classify `rows`, which are indexed by path, and return the stored embeddings."""
    classify(list(rows.index), models=[model], store=store, workers=1)
    table = embeddings(store, model=model).read_all()
    row_indices = rows.index.get_indexer(table["uri"].to_pylist())
    return PassageEmbeddings(row_indices, np.stack(table["embedding"].to_numpy()))


def embed_with_whisper(rows: pd.DataFrame) -> PassageEmbeddings:
    """Return the vectors of Whisper's pretrained encoder, standardized over `rows`."""
    from earsift.commands.train.neural.pretrained import load_encoder

    encoder = load_encoder("openai/whisper-tiny")
    row_indices = []
    passage_vectors = []
    for row_index, path in enumerate(rows.index):
        for passage in passages.split_frames(np.concatenate(load_frame_blocks(path)), PASSAGE_FRAMES):
            row_indices.append(row_index)
            passage_vectors.append(encoder.encode(passage)[0])
    vectors = np.array(passage_vectors)
    return PassageEmbeddings(
        np.array(row_indices), normalize_l2((vectors - vectors.mean(axis=0)) / vectors.std(axis=0))
    )


def report_precision(table_path: Path, fisher_model: Model, store: Path, args: argparse.Namespace) -> None:
    """Print the precision of each encoder on one table, overall and by the split of the query."""
    rows = pd.read_csv(table_path)
    rows = rows[rows["split"].isin(["train", args.split])]
    rows.index = [str(args.corpus.absolute() / path) for path in rows["path"]]
    models = (load_model(args.model), fisher_model)
    embeddings_by_encoder = {model.name: embed_with_model(rows, model, store) for model in models}
    if args.whisper:
        embeddings_by_encoder["whisper"] = embed_with_whisper(rows)
    for encoder_name, passage_embeddings in embeddings_by_encoder.items():
        precisions = pd.Series(compute_precision(rows, passage_embeddings), rows.index)
        split_means = precisions.groupby(rows["split"]).mean()
        by_split = ", ".join(f"{split} {precision:.3f}" for split, precision in split_means.items())
        print(
            f"{table_path.stem}, {len(rows)} clips, {encoder_name}: "
            f"{precisions.mean():.3f} (queries from {by_split})"
        )


def report_genre_accuracy(
    table_path: Path, fisher_model: Model, store: Path, args: argparse.Namespace
) -> None:
    """Print the balanced accuracy of `fisher_model`, and of a classifier on the vectors of `--model`."""
    settings = {"encoder": args.model}
    transfer_model = train(table_path, where=["split=train"], settings=settings, store=store, workers=1)
    for title, model in (("fisher-svm", fisher_model), (f"encoder={args.model}", transfer_model)):
        line = f"genre, {title}: {model.card['scores']['balanced_accuracy']:.3f} in cross-validation"
        if args.split == "test":
            scores = evaluate(table_path, model=model, where=["split=test"], store=store, workers=1)
            line += f", {scores['balanced_accuracy']:.3f} on the test split"
        print(line)


def add_synthetic_vectors(
    store: Store, model: Model, example_path: Path, passage_count: int, passages_per_recording: int
) -> None:
    """Add shards of randomly scaled copies of the vector of `example_path`, the only row of `store`."""
    rng = np.random.default_rng(0)
    directory = get_vectors_directory(model.encoder_name)
    example_row = storage.read_table(store.get_results_url(store.list_shards()[0]))
    version = example_row["version"][0].as_py()
    example_vector = model.encoder.encode(model.split_passages(load_frame_blocks(example_path)[0])[:1])
    shape = (SHARD_ROWS, passages_per_recording, example_vector.shape[1])
    vectors = example_vector * rng.lognormal(0, 0.3, shape).astype(np.float32)
    rows = example_row.take([0] * SHARD_ROWS)
    weights = np.full(passages_per_recording, PASSAGE_FRAMES, np.float32).tobytes()
    frame_count = PASSAGE_FRAMES * passages_per_recording
    shard_count = passage_count // (SHARD_ROWS * passages_per_recording)
    for shard_index in range(1, shard_count + 1):
        shard = f"{shard_index:06}"
        blob_name = f"{shard}-0.parquet"
        ids = [rng.bytes(12).hex() for _ in range(SHARD_ROWS)]
        shard_vectors = vectors * (1 + 0.1 * rng.random(example_vector.shape, np.float32))
        with BlobWriter(store.get_url(directory, blob_name), VECTORS_SCHEMA) as writer:
            for recording_id, recording_vectors in zip(ids, shard_vectors, strict=True):
                # The recording has one frame block, whose index is 0.
                writer.add_row(recording_id, version, 0, 1, frame_count, weights, recording_vectors.tobytes())
        rows = rows.set_column(rows.column_names.index("id"), "id", pa.array(ids))
        metadata = ShardMetadata(blobs={directory: [blob_name]}).to_dict()
        storage.write_bytes(store.get_results_url(shard), storage.serialize_table(rows, metadata))


def report_query_time(store_path: Path, args: argparse.Namespace) -> None:
    """Build a synthetic store at `store_path`, and print the time of a query for each `--workers`."""
    example_path = next((args.corpus / "audio").rglob("*.mp3"))
    model = load_model(args.model)
    classify(example_path, models=[model], store=store_path, workers=1)
    store = Store.open(store_path)
    add_synthetic_vectors(store, model, example_path, args.passages, args.passages_per_recording)

    start_time = time.perf_counter()
    vectors_directory = Path(store.get_url(get_vectors_directory(model.encoder_name)))
    size_bytes = sum(len(path.read_bytes()) for path in vectors_directory.iterdir())
    print(
        f"{args.passages:,} passages, {args.passages_per_recording} per recording: "
        f"{size_bytes / 1e6:,.0f} MB, read in {time.perf_counter() - start_time:.1f} s"
    )
    for worker_count in args.workers:
        command = [
            EARSIFT_COMMAND,
            "similar",
            store.url,
            example_path,
            f"--workers={worker_count}",
            "--quiet",
        ]
        start_time = time.perf_counter()
        start_cpu_s = get_child_cpu_seconds()
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        cpu_s = get_child_cpu_seconds() - start_cpu_s
        print(f"--workers {worker_count}: {time.perf_counter() - start_time:.1f} s, {cpu_s:.1f} s of CPU")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("corpus", nargs="?", type=Path, default=CORPUS_DIRECTORY)
    parser.add_argument("--only", choices=MEASUREMENTS, action="append", help="may be repeated")
    parser.add_argument("--model", default="content")
    parser.add_argument("--split", choices=("train", "test"), default="test")
    parser.add_argument("--whisper", action="store_true", help="also score Whisper's encoder; takes minutes")
    parser.add_argument("--passages", type=int, default=1_000_000, help="size of the synthetic store")
    parser.add_argument("--passages-per-recording", type=int, default=1, help="up to 60; 1 is the slowest")
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 1])


def run_benchmark(args: argparse.Namespace) -> None:
    """Run the selected measurements."""
    selected = args.only or MEASUREMENTS
    with tempfile.TemporaryDirectory() as directory:
        for table_name in ("esc10", "genre"):
            needs_precision = "precision" in selected
            needs_genre = table_name == "genre" and "genre" in selected
            if not needs_precision and not needs_genre:
                continue
            table_path = args.corpus / f"{table_name}.csv"
            store = Path(directory, table_name)
            fisher_model = train(table_path, where=["split=train"], store=store, workers=1)
            if needs_precision:
                report_precision(table_path, fisher_model, store, args)
            if needs_genre:
                report_genre_accuracy(table_path, fisher_model, store, args)
        if "speed" in selected:
            report_query_time(Path(directory, "synthetic"), args)
