"""Measure the recall and false positives of `earsift dedup` on synthetic ("planted") duplicates.

The duplicates are distorted copies of recordings in data/corpus and data/wild.
`--train` uses only the corpus's training split, for choosing thresholds. With `--directory`, the planted
files and the store are retained, and a second run repeats only `dedup` and the export.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import pandas as pd
from scipy import signal

from benchmarks.audio_files import SAMPLE_RATE, load_samples
from benchmarks.paths import CORPUS_DIRECTORY, DATA_DIRECTORY, EARSIFT_COMMAND
from benchmarks.timing import get_child_cpu_seconds
from earsift.arrays import FloatArray
from earsift.store.duplicates import DEDUP_DIRECTORIES


class Codec(NamedTuple):
    """An FFmpeg encoder and its settings."""

    encoder: str
    suffix: str
    kbit_per_s: int


CODECS = [
    Codec("libmp3lame", "mp3", 16),
    Codec("libopus", "opus", 16),
    Codec("aac", "m4a", 16),
    Codec("libmp3lame", "mp3", 48),
    Codec("libopus", "opus", 32),
    Codec("aac", "m4a", 32),
]
DISTORTIONS = ["codec", "telephone", "trimmed", "advert", "telephone trimmed advert"]
N_EPISODES = 20
INTRO_S = 10
MIN_DUPLICATE_CORRELATION = 0.5  # the waveforms of unrelated recordings correlate by under 0.1
MIN_RECALL = 0.98
MAX_FALSE_POSITIVE_RATE = 0.001


def write_audio(stem: Path, audio: FloatArray, codec: Codec, sample_rate: int = SAMPLE_RATE) -> str:
    """Encode `audio` to `stem` with the suffix of `codec`, and return the path."""
    path = f"{stem}.{codec.suffix}"
    with av.open(path, "w") as file:
        stream = file.add_stream(codec.encoder, sample_rate, layout="mono", bit_rate=1000 * codec.kbit_per_s)
        frame = av.AudioFrame.from_ndarray(np.clip(audio, -1, 1).astype(np.float32)[None], "fltp", "mono")
        frame.sample_rate = sample_rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def distort_audio(
    audio: FloatArray, distortion: str, advert: FloatArray, rng: np.random.Generator
) -> tuple[FloatArray, int]:
    """Return the distorted samples and their rate.

    Every `distortion` includes a random gain, and a start offset that is not a multiple of the frame hop.
    """
    if "trimmed" in distortion:
        trimmed_count = len(audio) // 5
        start = rng.integers(trimmed_count + 1)
        audio = audio[start : len(audio) - trimmed_count + start]
    if "advert" in distortion:
        audio = np.insert(audio, rng.integers(len(audio)), advert)
    audio = audio[160 * rng.integers(5) + rng.integers(1, 160) :]
    audio = audio * 10 ** (rng.uniform(-15, 3) / 20)
    if "telephone" not in distortion:
        return audio, SAMPLE_RATE
    bandpass = signal.butter(4, (300, 3400), "bandpass", fs=SAMPLE_RATE, output="sos")
    return signal.resample_poly(signal.sosfilt(bandpass, audio), 1, 2), SAMPLE_RATE // 2


def plant_duplicates(directory: Path, originals: pd.DataFrame, duplicate_count: int) -> pd.DataFrame:
    """Write duplicates, and episodes that share an intro. The adverts are short recordings of the corpus."""
    rng = np.random.default_rng(0)
    long_uris = originals[originals.seconds >= 10].uri.sample(frac=1, random_state=0).tolist()
    short_uris = originals[originals.seconds.between(3, 6)].uri
    adverts = short_uris.sample(10, random_state=0).map(load_samples).tolist()
    rows = []
    for index, uri in enumerate(long_uris[:duplicate_count]):
        distortion = DISTORTIONS[index % len(DISTORTIONS)]
        codec = CODECS[index % len(CODECS)]
        audio, sample_rate = distort_audio(
            load_samples(uri), distortion, adverts[rng.integers(len(adverts))], rng
        )
        path = write_audio(directory / f"copy-{index}", audio, codec, sample_rate)
        codec_name = f"{codec.suffix} {codec.kbit_per_s}"
        rows.append({"uri": path, "original": uri, "change": distortion, "codec": codec_name})
    intro = load_samples(long_uris[duplicate_count])[: INTRO_S * SAMPLE_RATE]
    body_uris = short_uris.sample(3 * N_EPISODES, random_state=1).tolist()
    for index in range(N_EPISODES):
        audio = np.concatenate([intro, *map(load_samples, body_uris[index::N_EPISODES])])
        rows.append(
            {"uri": write_audio(directory / f"episode-{index}", audio, CODECS[3]), "change": "episode"}
        )
    return pd.DataFrame(rows)


def list_originals(*, train_only: bool) -> pd.DataFrame:
    """Return the `uri` and `seconds` of each recording in data/corpus and, unless `train_only`, data/wild."""
    corpus = pd.read_csv(CORPUS_DIRECTORY / "files.csv")
    if train_only:
        train_paths = pd.read_csv(CORPUS_DIRECTORY / "content.csv").query("split == 'train'").path
        corpus = corpus[corpus.path.isin(train_paths)]
    rows = [(str((CORPUS_DIRECTORY / row.path).resolve()), row.seconds) for row in corpus.itertuples()]
    if not train_only:
        for path in sorted((DATA_DIRECTORY / "wild").resolve().rglob("*.opus")):
            with av.open(str(path), "r") as file:
                assert file.duration is not None
                rows.append((str(path), file.duration / av.time_base))
    return pd.DataFrame(rows, columns=["uri", "seconds"])


def run_timed_command(*arguments: str | Path) -> None:
    """Run an earsift command on one worker, and print its CPU time."""
    start_s = get_child_cpu_seconds()
    subprocess.run([EARSIFT_COMMAND, *arguments, "--workers", "1"], check=True)
    print(f"{arguments[0]}: {get_child_cpu_seconds() - start_s:.1f} s of CPU")


def correlate_waveforms(first_uri: str, second_uri: str) -> float:
    """Return the peak normalized cross-correlation, a criterion that is independent of fingerprints."""
    first, second = (np.diff(load_samples(uri)) for uri in (first_uri, second_uri))
    return float(
        np.abs(signal.correlate(first, second)).max() / np.linalg.norm(first) / np.linalg.norm(second)
    )


def report_accuracy(store: Path, planted: pd.DataFrame, exported_uris: set[str]) -> bool:
    """Print the recall and the false positives, and return whether the targets are met."""
    uris = pd.read_parquet(store / "results", columns=["id", "uri"]).set_index("id").uri
    table = pd.read_parquet(store / "copies")
    representatives = dict(zip(uris[table.id], uris[table.copy_of], strict=True))
    duplicates = planted.dropna()
    groups = duplicates[["uri", "original"]].map(lambda uri: representatives.get(uri, uri))
    outcomes = pd.DataFrame(
        {
            "planted": 1,
            "found": groups.uri == groups.original,
            # An export keeps both recordings if the lower-ranked one has audio that the other lacks.
            "exported once": ~(duplicates.uri.isin(exported_uris) & duplicates.original.isin(exported_uris)),
        }
    )
    for column in ("change", "codec"):
        print(outcomes.groupby(duplicates[column]).sum(), "\n")

    originals = dict(zip(duplicates.uri, duplicates.original, strict=True))
    pairs = {(originals.get(uri, uri), originals.get(other, other)) for uri, other in representatives.items()}
    correlations = {pair: correlate_waveforms(*pair) for pair in sorted(pairs) if pair[0] != pair[1]}
    for pair, correlation in correlations.items():
        print(f"also found, with a waveform correlation of {correlation:.2f}:", *pair)
    false_count = sum(correlation < MIN_DUPLICATE_CORRELATION for correlation in correlations.values())
    other_count = len(uris) - len(duplicates)
    episodes = planted[planted.change == "episode"].uri
    kept_episode_count = (episodes.isin(exported_uris) & ~episodes.isin(list(representatives))).sum()
    recall = outcomes.found.mean()
    print(f"found {outcomes.found.sum()} of {len(duplicates)} planted copies ({recall:.1%})")
    print(f"{false_count} false positives in {other_count} others; {len(correlations) - false_count} genuine")
    print(f"kept {kept_episode_count} of {N_EPISODES} episodes that share an intro")
    return (
        recall >= MIN_RECALL
        and false_count <= MAX_FALSE_POSITIVE_RATE * other_count
        and kept_episode_count == N_EPISODES
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("--copies", type=int, default=500, help="number of duplicates to plant")
    parser.add_argument("--train", action="store_true", help="use only the training split")
    parser.add_argument("--directory", type=Path, help="keep the planted files and the store here")


def run_benchmark(args: argparse.Namespace) -> None:
    """Run the benchmark, and exit with status 1 if a target is missed."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = (args.directory or Path(temporary_directory)).resolve()
        store = directory / "store"
        planted_path = directory / "planted.csv"
        if not planted_path.exists():
            (directory / "planted").mkdir(parents=True, exist_ok=True)
            originals = list_originals(train_only=args.train)
            planted = plant_duplicates(directory / "planted", originals, args.copies)
            (directory / "inputs.txt").write_text("\n".join([*originals.uri, *planted.uri]))
            run_timed_command("classify", "--from-list", directory / "inputs.txt", "--store", store)
            planted.to_csv(planted_path, index=False)
        for name in DEDUP_DIRECTORIES:
            shutil.rmtree(store / name, ignore_errors=True)
        run_timed_command("dedup", store)
        export_path = Path(temporary_directory, "unique.parquet")
        run_timed_command("export", store, "--unique", "--out", export_path)
        if not report_accuracy(store, pd.read_csv(planted_path), set(pd.read_parquet(export_path).uri)):
            sys.exit("a target was missed")
