"""Score speech activity detection on 10 ms frames, against a table of reference speech intervals."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

import earsift
from benchmarks.audio_files import SAMPLE_RATE, load_samples

FRAMES_PER_SECOND = 100

type Intervals = list[tuple[float, float]]  # start and end, in seconds
type Detector = Callable[[Path], Intervals]


def build_frame_mask(intervals: Intervals, frame_count: int) -> np.ndarray:
    """Return a mask of the frames that lie in `intervals`."""
    mask = np.zeros(frame_count, bool)
    for start_s, end_s in intervals:
        mask[round(start_s * FRAMES_PER_SECOND) : round(end_s * FRAMES_PER_SECOND)] = True
    return mask


def load_silero_detector() -> Detector:
    """Return a detector that runs Silero VAD with its default settings."""
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model = load_silero_vad(onnx=True)

    def detect_speech(path: Path) -> Intervals:
        timestamps = get_speech_timestamps(torch.from_numpy(load_samples(path)), model)
        return [(interval["start"] / SAMPLE_RATE, interval["end"] / SAMPLE_RATE) for interval in timestamps]

    return detect_speech


def report_accuracy(title: str, detect_speech: Detector, table_path: Path) -> None:
    """Print the recall, specificity and balanced accuracy of `detect_speech`."""
    reference_masks = []
    predicted_masks = []
    for relative_path, rows in pd.read_csv(table_path).groupby("path"):
        path = table_path.parent / relative_path
        frame_count = len(load_samples(path)) * FRAMES_PER_SECOND // SAMPLE_RATE
        reference_masks.append(build_frame_mask(rows[["start_s", "end_s"]].to_numpy().tolist(), frame_count))
        predicted_masks.append(build_frame_mask(detect_speech(path), frame_count))
    reference = np.concatenate(reference_masks)
    predicted = np.concatenate(predicted_masks)
    recall = predicted[reference].mean()
    specificity = 1 - predicted[~reference].mean()
    print(
        f"{title}: recall {recall:.1%}, specificity {specificity:.1%}, "
        f"balanced accuracy {(recall + specificity) / 2:.3f}"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    parser.add_argument("table", type=Path, help="a CSV file with the columns path, start_s and end_s")
    parser.add_argument("--silero", action="store_true", help="also score Silero VAD; requires silero-vad")


def run_benchmark(args: argparse.Namespace) -> None:
    """Score the bundled `content` model, and Silero VAD if requested."""
    report_accuracy("earsift", earsift.load_model("content").speech_activity, args.table)
    if args.silero:
        report_accuracy("Silero VAD", load_silero_detector(), args.table)
