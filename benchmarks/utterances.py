"""Score utterances on synthetic programs with pauses, speaker changes and background music, and their SNR.

A program is a synthetic recording of several speaker turns. An utterance is a speech interval between pauses.
The music comes from the table, and the voices from gender.csv in the same directory.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np

import earsift
from benchmarks.audio_files import SAMPLE_RATE, load_samples, write_wav
from benchmarks.labeled_clips import (
    Clip,
    Ratios,
    add_table_arguments,
    print_pooled_ratios,
    read_clips,
    run_classify,
)

UTTERANCE_FILTER = "end_s - start_s >= 3 and confidence > 0.8 and music_background < 0.2"
TURNS_PER_PROGRAM = 12
MUSIC_PROBABILITY = 0.35  # per speaker turn
PARTIAL_MUSIC_PROBABILITY = 1 / 3  # the probability that the music covers only part of a turn
FRAMES_PER_SECOND = 100  # of the reference annotation
FRAME_LENGTH = SAMPLE_RATE // FRAMES_PER_SECOND
SPEECH_RANGE_DB = 25  # a frame is speech if its level is within this range of the clip's peak level
WORD_FRAMES = 7  # a frame is inside a word if there is speech for 30 ms on both sides
MAX_MUSIC_FRAMES = 20  # an utterance with more music frames counts as containing music
SPEECH_RMS = 0.05
MAX_SNR_CLIPS = 150


class Reference(NamedTuple):
    """The annotation of each frame."""

    gender: np.ndarray
    is_speech: np.ndarray
    is_inside_word: np.ndarray
    has_music: np.ndarray


def detect_speech_frames(audio: np.ndarray) -> np.ndarray:
    """Return a mask of the frames of clean `audio` within SPEECH_RANGE_DB of the 98th percentile level."""
    frames = audio[: len(audio) // FRAME_LENGTH * FRAME_LENGTH].reshape(-1, FRAME_LENGTH)
    levels_db = 10 * np.log10(np.mean(frames**2, axis=1) + 1e-12)
    return levels_db - np.percentile(levels_db, 98) > -SPEECH_RANGE_DB


def load_trimmed_speech(clip: Clip) -> np.ndarray:
    """Return the whole frames of `clip` from 50 ms before its speech to 50 ms after, scaled to SPEECH_RMS."""
    audio = load_samples(clip.path)
    speech_indices = np.flatnonzero(detect_speech_frames(audio))
    audio = audio[max(0, speech_indices[0] - 5) * FRAME_LENGTH : (speech_indices[-1] + 6) * FRAME_LENGTH]
    return audio[: len(audio) // FRAME_LENGTH * FRAME_LENGTH] * SPEECH_RMS / audio.std()


def synthesize_turn(
    voices: list[Clip], music: list[Clip], rng: np.random.Generator
) -> tuple[np.ndarray, Reference]:
    """Return the samples and annotation of one to three sentences by one speaker, possibly over music."""
    speaker = voices[rng.integers(len(voices))]
    speaker_clips = [clip for clip in voices if clip.group == speaker.group]
    clip_indices = rng.integers(len(speaker_clips), size=rng.integers(1, 4))
    pause_lengths = rng.integers(25, 110, len(clip_indices))  # in frames
    sentences = []
    speech_masks = []
    for clip_index, pause_frames in zip(clip_indices, pause_lengths, strict=True):
        sentence = load_trimmed_speech(speaker_clips[clip_index])
        sentences.append(np.pad(sentence, (0, FRAME_LENGTH * pause_frames)))
        speech_masks.append(np.pad(detect_speech_frames(sentence), (0, pause_frames)))
    speech = np.concatenate(sentences)
    is_speech = np.concatenate(speech_masks)
    frame_count = len(is_speech)

    has_music = np.full(frame_count, rng.random() < MUSIC_PROBABILITY)
    if rng.random() < PARTIAL_MUSIC_PROBABILITY:
        boundary = round(frame_count * rng.uniform(0.3, 0.7))
        halves = (slice(None, boundary), slice(boundary, None))
        has_music[halves[rng.permutation(2)[0]]] = False
    background = np.resize(load_samples(music[rng.integers(len(music))].path), len(speech))
    snr_db = rng.uniform(10, 20)
    background *= has_music.repeat(FRAME_LENGTH) * SPEECH_RMS / background.std() * 10 ** (-snr_db / 20)

    gain_db = rng.uniform(-3, 3)
    is_inside_word = np.convolve(is_speech, np.ones(WORD_FRAMES), "same") == WORD_FRAMES
    reference = Reference(np.full(frame_count, speaker.label), is_speech, is_inside_word, has_music)
    return (speech + background) * 10 ** (gain_db / 20), reference


def write_program(path: Path, voices: list[Clip], music: list[Clip], rng: np.random.Generator) -> Reference:
    """Write speaker turns over a noise floor of -80 dBFS to `path`, and return their annotation."""
    turns = [synthesize_turn(voices, music, rng) for _ in range(TURNS_PER_PROGRAM)]
    chunks, references = zip(*turns, strict=True)
    audio = np.concatenate(chunks)
    write_wav(path, audio + rng.normal(0, 1e-4, len(audio)))
    return Reference(*map(np.concatenate, zip(*references, strict=True)))


def score_program(reference: Reference, utterances: list[tuple[float, float, str]]) -> Ratios:
    """Return the metrics of one program, given the start, end and gender of its selected `utterances`."""
    frame_count = len(reference.is_speech)
    is_selected = np.zeros(frame_count, bool)
    has_wrong_gender = np.zeros(frame_count, bool)
    in_utterance_with_music = np.zeros(frame_count, bool)
    boundaries = []
    for start_s, end_s, gender in utterances:
        start = round(start_s * FRAMES_PER_SECOND)
        end = min(round(end_s * FRAMES_PER_SECOND), frame_count - 1)
        is_selected[start:end] = True
        has_wrong_gender[start:end] = reference.gender[start:end] != gender
        in_utterance_with_music[start:end] = reference.has_music[start:end].sum() > MAX_MUSIC_FRAMES
        boundaries += [start, end]
    is_clean_speech = reference.is_speech & ~reference.has_music
    selected_count = is_selected.sum()
    return {
        "recall of clean speech": ((is_selected & is_clean_speech).sum(), is_clean_speech.sum()),
        "selected time with background music": ((is_selected & reference.has_music).sum(), selected_count),
        "selected time in utterances with over 0.2 s of music": (
            in_utterance_with_music.sum(),
            selected_count,
        ),
        "selected speech with the wrong gender": (
            (has_wrong_gender & reference.is_speech).sum(),
            (is_selected & reference.is_speech).sum(),
        ),
        "boundaries inside a word": (reference.is_inside_word[boundaries].sum(), len(boundaries)),
    }


def generate_colored_noise(sample_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return white, pink or brown noise, with nothing below 100 Hz."""
    frequencies_hz = np.maximum(np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE), 100)
    spectrum = np.fft.rfft(rng.normal(size=sample_count))
    spectrum *= frequencies_hz ** -rng.choice([0, 0.5, 1])
    spectrum[frequencies_hz <= 100] = 0
    return np.fft.irfft(spectrum)


def compute_snr_errors(voices: list[Clip], rng: np.random.Generator) -> np.ndarray:
    """Return the errors of `snr_db` at true SNRs of 0 to 30 dB, defined by the power of the speech frames."""
    model = earsift.load_model("content")
    errors_db = []
    for clip in voices:
        speech = load_trimmed_speech(clip)
        speech_power = np.mean(speech[detect_speech_frames(speech).repeat(FRAME_LENGTH)] ** 2)
        padded = np.pad(speech, SAMPLE_RATE)
        snr_db = rng.uniform(0, 30)
        noise = generate_colored_noise(len(padded), rng)
        mixture = padded + noise * np.sqrt(speech_power / noise.var() / 10 ** (snr_db / 10))
        errors_db += [row["snr_db"] - snr_db for row in model.utterances(mixture, rate=SAMPLE_RATE)]
    return np.array(errors_db)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    add_table_arguments(parser)
    parser.add_argument("--programs", type=int, default=30)
    parser.add_argument("--gender", default="gender", metavar="MODEL")


def run_benchmark(args: argparse.Namespace) -> None:
    """Print the pooled metrics of the programs, and the median error of `snr_db`."""
    rng = np.random.default_rng(args.seed)
    music = [clip for clip in read_clips(args.table, args.where) if clip.label == "music"]
    voices = read_clips(args.table.with_name("gender.csv"), args.where)
    names = [f"{index}.wav" for index in range(args.programs)]
    with tempfile.TemporaryDirectory() as directory:
        audio_directory = Path(directory, "audio")
        audio_directory.mkdir()
        references = {name: write_program(audio_directory / name, voices, music, rng) for name in names}
        run_classify(
            audio_directory, Path(directory, "rows.parquet"), [args.model, args.gender], "--utterances"
        )
        table = duckdb.read_parquet(f"{directory}/rows.utterances.parquet")
        rows = table.filter(UTTERANCE_FILTER).select("uri, start_s, end_s, gender").fetchall()
    utterances = defaultdict(list)
    for uri, start_s, end_s, gender in rows:
        utterances[Path(uri).name].append((start_s, end_s, gender))
    duration_s = sum(len(reference.is_speech) for reference in references.values()) / FRAMES_PER_SECOND
    print(f"{len(names)} programs, {duration_s / 60:.0f} minutes")
    print_pooled_ratios({name: score_program(references[name], utterances[name]) for name in names})
    errors_db = compute_snr_errors(voices[:: 1 + len(voices) // MAX_SNR_CLIPS], rng)
    print(
        f"snr_db of {len(errors_db)} utterances: median absolute error {np.median(np.abs(errors_db)):.1f} dB"
    )
