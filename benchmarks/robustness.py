"""Score the models on degraded audio: DC offset, hum, rumble, clipping, whispering, reverberation and babble.

The table must have speech and music clips. The gender model is scored on the split=validation rows of
`--voices`.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score

from benchmarks import degradations
from benchmarks.audio_files import SAMPLE_RATE, load_samples, write_wav
from benchmarks.labeled_clips import Clip, add_table_arguments, read_clips, run_classify
from earsift.arrays import FloatArray

CLIP_COUNT = 30
MIN_DURATION_S = 3
BACKGROUND_SNR_DB = 20
BABBLE_VOICES = 6


def sample_audio(clips: list[Clip], label: str, rng: np.random.Generator) -> list[FloatArray]:
    """Return the samples of CLIP_COUNT random clips with `label` that last at least MIN_DURATION_S."""
    candidates = [clip for clip in clips if clip.label == label]
    selected = []
    for index in rng.permutation(len(candidates)):
        audio = load_samples(candidates[index].path)
        if len(audio) >= MIN_DURATION_S * SAMPLE_RATE:
            selected.append(audio)
        if len(selected) == CLIP_COUNT:
            return selected
    raise SystemExit(
        f"expected {CLIP_COUNT} {label} clips of {MIN_DURATION_S} s or more, got {len(selected)}"
    )


def classify_conditions(conditions: Mapping[str, list[FloatArray]], *models: str) -> dict[str, pd.DataFrame]:
    """Classify the signals of all `conditions` in one run, and return the rows of each, in order."""
    with tempfile.TemporaryDirectory() as directory:
        audio_directory = Path(directory, "audio")
        results_path = Path(directory, "results.parquet")
        audio_directory.mkdir()
        for condition_index, signals in enumerate(conditions.values()):
            for index, audio in enumerate(signals):
                write_wav(audio_directory / f"{condition_index:02}-{index:05}.wav", audio)
        run_classify(audio_directory, results_path, models)
        rows = pd.read_parquet(results_path).sort_values("uri")
    condition_indices = rows["uri"].map(lambda uri: int(Path(uri).name.partition("-")[0]))
    return {name: rows[condition_indices == index] for index, name in enumerate(conditions)}


def report_content_errors(
    speech: list[FloatArray], music: list[FloatArray], model: str, rng: np.random.Generator
) -> None:
    """Print the number of incorrect `content` labels under each condition."""
    conditions = {}
    expected_labels = {}
    for name, degrade in degradations.SPEECH_DEGRADATIONS.items():
        conditions[name] = [degrade(audio, rng) for audio in speech]
        expected_labels[name] = "speech"
    for name, generate_noise in degradations.NOISE_GENERATORS.items():
        conditions[name] = [generate_noise(5 * SAMPLE_RATE, rng) for _ in speech]
        expected_labels[name] = "other"
    name = "3 s of music, zero-padded to 10 s"
    conditions[name] = [
        np.pad(audio[: 3 * SAMPLE_RATE], (2 * SAMPLE_RATE, 5 * SAMPLE_RATE)) for audio in music
    ]
    expected_labels[name] = "music"
    for name, rows in classify_conditions(conditions, model).items():
        error_count = (rows["content"].fillna("other") != expected_labels[name]).sum()
        print(f"{name}: {error_count} errors in {len(rows)} clips")


def report_music_background(
    speech: list[FloatArray], music: list[FloatArray], model: str, rng: np.random.Generator
) -> None:
    """Print the fraction of `speech` that passes the `music_background` filter with each background."""
    backgrounds = {
        "music": music,
        "hum": [degradations.generate_hum(len(audio), rng) for audio in speech],
        "room tone": [degradations.generate_room_tone(len(audio), rng) for audio in speech],
    }
    conditions = {"no background": speech}
    for name, signals in backgrounds.items():
        conditions[f"{name} at {BACKGROUND_SNR_DB} dB SNR"] = [
            degradations.add_background(audio, background, BACKGROUND_SNR_DB)
            for audio, background in zip(speech, signals, strict=True)
        ]
    for name, rows in classify_conditions(conditions, model).items():
        print(f"{name}: {(rows['music_background'] < 0.2).mean():.0%} pass music_background < 0.2")


def report_gender_accuracy(
    voices: list[Clip], speech: list[FloatArray], music: list[FloatArray], *models: str
) -> None:
    """Print the balanced accuracy of `gender`. A clip that is not labeled speech counts as an error."""
    rng = np.random.default_rng(0)
    conditions = defaultdict(list)
    for clip in voices:
        audio = load_samples(clip.path)
        talkers = [speech[index] for index in rng.choice(CLIP_COUNT, BABBLE_VOICES, replace=False)]
        babble = np.sum([np.resize(talker, len(audio)) / talker.std() for talker in talkers], axis=0)
        conditions["unmodified"].append(audio)
        conditions["babble at 5 to 10 dB SNR"].append(
            degradations.add_background(audio, babble, rng.uniform(5, 10))
        )
        song = music[rng.integers(CLIP_COUNT)]
        conditions["music at 5 to 10 dB SNR"].append(
            degradations.add_background(audio, song, rng.uniform(5, 10))
        )
        conditions["room reverberation"].append(degradations.add_reverb(audio, rng.uniform(0.4, 0.9), 3, rng))
        conditions["telephone band"].append(degradations.apply_filter(audio, 6, (300, 3400), "bandpass"))
    expected = [clip.label for clip in voices]
    clips_per_speaker = Counter(clip.group for clip in voices)
    weights = [1 / clips_per_speaker[clip.group] for clip in voices]
    for name, rows in classify_conditions(conditions, *models).items():
        predicted = rows["gender"].fillna("")
        speaker_score = balanced_accuracy_score(expected, predicted, sample_weight=weights)
        clip_score = balanced_accuracy_score(expected, predicted)
        print(f"gender, {name}: {speaker_score:.3f} by speaker, {clip_score:.3f} by clip")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    add_table_arguments(parser)
    parser.add_argument("--voices", type=Path, metavar="TABLE", help="a table of clips labeled by gender")
    parser.add_argument("--gender", default="gender", metavar="MODEL")


def run_benchmark(args: argparse.Namespace) -> None:
    """Score the content model, and the gender model if `--voices` is given."""
    clips = read_clips(args.table, args.where)
    rng = np.random.default_rng(args.seed)
    speech = sample_audio(clips, "speech", rng)
    music = sample_audio(clips, "music", rng)
    report_content_errors(speech, music, args.model, rng)
    report_music_background(speech, music, args.model, rng)
    if args.voices:
        voices = read_clips(args.voices, ["split=validation"])
        report_gender_accuracy(voices, speech, music, args.model, args.gender)
