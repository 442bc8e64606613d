"""Extraction of clips from a source's files, within the duration limits of its rules."""

import hashlib
import logging
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from recipe.audio import SAMPLE_RATE, Samples, decode_audio, shorten_pauses
from recipe.sources import FileReader, FileSelection, Source

MIN_CLIP_SAMPLES = int(1.5 * SAMPLE_RATE)
MAX_CLIP_SAMPLES = 12 * SAMPLE_RATE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Clip:
    """Mono samples at `SAMPLE_RATE`, with the values of their label table columns."""

    samples: Samples
    label: str
    kind: str
    group: str
    gender: str
    licence: str


def create_rng(seed: int, *keys: str) -> Generator:
    """Return the random stream of `keys`, so that changing one source does not change another's clips."""
    return np.random.default_rng([seed, *(zlib.crc32(key.encode()) for key in keys)])


def draw_clip_length(rng: Generator) -> int:
    """Return a log-uniform sample count between `MIN_CLIP_SAMPLES` and `MAX_CLIP_SAMPLES`."""
    return int(MIN_CLIP_SAMPLES * (MAX_CLIP_SAMPLES / MIN_CLIP_SAMPLES) ** rng.random())


@dataclass
class ClipLengthSampler:
    """A sampler that defers lengths that do not fit, so that short files do not bias the distribution."""

    rng: Generator
    pending_lengths: list[int] = field(default_factory=list)

    def draw_length(self, max_length: int) -> int | None:
        """Return the largest pending length up to `max_length`, else a new one if it fits, else None."""
        if not any(length <= max_length for length in self.pending_lengths):
            self.pending_lengths.append(draw_clip_length(self.rng))
        length = max((length for length in self.pending_lengths if length <= max_length), default=None)
        if length is not None:
            self.pending_lengths.remove(length)
        return length


def decode_unique_files(paths: Iterable[str], read_file: FileReader) -> Iterator[Samples]:
    """Yield the samples of each of `paths`, skipping duplicates and files without audio."""
    seen_digests = set()
    for path in paths:
        data = read_file(path)
        digest = hashlib.sha256(data).digest()
        if digest in seen_digests:
            continue
        seen_digests.add(digest)
        samples = decode_audio(data)
        if len(samples):
            yield samples
        else:
            log.warning("skipped %s: no decodable audio", path)


def mix_stems(stems: Iterable[Samples]) -> Samples:
    """Return the sum of `stems`, zero-padded to the longest."""
    mixture = np.zeros(0, np.float32)
    for stem in stems:
        mixture = np.pad(mixture, (0, max(0, len(stem) - len(mixture))))
        mixture[: len(stem)] += stem
    return mixture


def concatenate_recordings(recordings: Iterable[Samples], max_length: int, rng: Generator) -> Samples:
    """Concatenate up to `max_length` samples. The recording that exceeds the limit gives a random excerpt."""
    excerpts = [np.zeros(0, np.float32)]
    remaining_length = max_length
    for samples in map(shorten_pauses, recordings):
        start = rng.integers(max(0, len(samples) - remaining_length) + 1)
        excerpt = samples[start : start + remaining_length].astype(np.float32)
        excerpts.append(excerpt)
        remaining_length -= len(excerpt)
        if remaining_length == 0:
            break
    return np.concatenate(excerpts)


def _shuffle_items[T](items: list[T], rng: Generator) -> list[T]:
    return [items[index] for index in rng.permutation(len(items))]


def extract_clips(
    source: Source, selection: FileSelection, read_file: FileReader, seed: int
) -> Iterator[Clip]:
    """Yield the clips of `selection`, taking groups and their files in a seeded order up to the limits."""
    for rule, paths_by_group in selection.items():
        rng = create_rng(seed, source.name, rule.pattern)
        length_sampler = ClipLengthSampler(rng)
        remaining_length = int(rule.minutes * 60 * SAMPLE_RATE)
        max_group_length = int(rule.group_minutes * 60 * SAMPLE_RATE)
        licence = rule.licence or source.licence
        for group in _shuffle_items(sorted(paths_by_group), rng):
            if remaining_length < MIN_CLIP_SAMPLES:
                break
            recordings = decode_unique_files(_shuffle_items(paths_by_group[group], rng), read_file)
            if rule.mix:
                recordings = iter([mix_stems(recordings)])
            samples = concatenate_recordings(recordings, min(remaining_length, max_group_length), rng)
            group_name = f"{source.name}/{group.name}".rstrip("/")
            while len(samples) >= MIN_CLIP_SAMPLES:
                length = length_sampler.draw_length(len(samples))
                if length is None:
                    break
                yield Clip(samples[:length], rule.label, rule.kind, group_name, group.gender, licence)
                samples = samples[length:]
                remaining_length -= length
