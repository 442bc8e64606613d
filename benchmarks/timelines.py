"""Score the timelines (sequences of labeled segments) that `classify --segments` predicts.

A program is a synthetic recording whose segments of 3 to 30 s are concatenated from labeled clips.
"""

import argparse
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from benchmarks.audio_files import SAMPLE_RATE, load_samples, write_wav
from benchmarks.labeled_clips import (
    Clip,
    Ratios,
    add_table_arguments,
    print_pooled_ratios,
    read_clips,
    run_classify,
)

SEGMENTS_PER_PROGRAM = 10
MIN_SEGMENT_S = 3
MAX_SEGMENT_S = 30
BOUNDARY_TOLERANCE_S = 1.0


@dataclass(frozen=True)
class Segment:
    """A labeled interval of a program."""

    start_s: float
    end_s: float
    label: str


def write_program(path: Path, clips: list[Clip], rng: np.random.Generator) -> list[Segment]:
    """Write a program to `path`, and return its reference segments.

    Adjacent segments have different labels. Each is filled with random clips, without gaps or fades.
    """
    labels = {clip.label for clip in clips}
    chunks = []
    segments = []
    label = ""
    start_s = 0.0
    for _ in range(SEGMENTS_PER_PROGRAM):
        label = str(rng.choice(sorted(labels - {label})))
        candidates = [clip for clip in clips if clip.label == label]
        sample_count = round(rng.uniform(MIN_SEGMENT_S, MAX_SEGMENT_S) * SAMPLE_RATE)
        audio = np.zeros(0, np.float32)
        while len(audio) < sample_count:
            clip = candidates[rng.integers(len(candidates))]
            audio = np.concatenate([audio, load_samples(clip.path)])
        chunks.append(audio[:sample_count])
        end_s = start_s + sample_count / SAMPLE_RATE
        segments.append(Segment(start_s, end_s, label))
        start_s = end_s
    write_wav(path, np.concatenate(chunks))
    return segments


def compute_overlap(reference: list[Segment], predicted: list[Segment], label: str | None = None) -> float:
    """Return the seconds in which `predicted` has `label`, or by default the label of `reference`."""
    return sum(
        max(0, min(expected.end_s, actual.end_s) - max(expected.start_s, actual.start_s))
        for expected in reference
        for actual in predicted
        if actual.label == (label or expected.label)
    )


def count_matched_boundaries(segments: list[Segment], other_segments: list[Segment]) -> int:
    """Count the boundaries of `segments` within BOUNDARY_TOLERANCE_S of a boundary of `other_segments`."""
    return sum(
        any(abs(segment.start_s - other.start_s) <= BOUNDARY_TOLERANCE_S for other in other_segments[1:])
        for segment in segments[1:]
    )


def score_program(reference: list[Segment], predicted: list[Segment]) -> Ratios:
    """Return the metrics of one program.

    Reference segments include their clips' pauses, so a predicted `silence` always counts as an error.
    """
    correct_s = compute_overlap(reference, predicted)
    silence_s = compute_overlap(reference, predicted, "silence")
    duration_s = reference[-1].end_s
    return {
        "time labeled correctly": (correct_s, duration_s),
        "time labeled as silence": (silence_s, duration_s),
        "time labeled correctly, excluding silence": (correct_s, duration_s - silence_s),
        "boundary recall at 1 s": (count_matched_boundaries(reference, predicted), len(reference) - 1),
        "boundary precision at 1 s": (count_matched_boundaries(predicted, reference), len(predicted) - 1),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    add_table_arguments(parser)
    parser.add_argument("--programs", type=int, default=40)


def run_benchmark(args: argparse.Namespace) -> None:
    """Segment the programs, and print the pooled metrics."""
    clips = read_clips(args.table, args.where)
    rng = np.random.default_rng(args.seed)
    names = [f"{index}.wav" for index in range(args.programs)]
    with tempfile.TemporaryDirectory() as directory:
        audio_directory = Path(directory, "audio")
        audio_directory.mkdir()
        references = {name: write_program(audio_directory / name, clips, rng) for name in names}
        run_classify(audio_directory, Path(directory, "results.parquet"), [args.model], "--segments")
        rows = pq.read_table(Path(directory, "results.segments.parquet")).sort_by("start_s").to_pylist()
    predictions = defaultdict(list)
    for row in rows:
        predictions[Path(row["uri"]).name].append(Segment(row["start_s"], row["end_s"], row["label"]))
    duration_s = sum(segments[-1].end_s for segments in references.values())
    print(f"{len(names)} programs, {duration_s / 60:.0f} minutes")
    print_pooled_ratios({name: score_program(references[name], predictions[name]) for name in names})
