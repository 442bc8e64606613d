"""The datasets that are timed. Each is built from the corpus on first use, and cached."""

import csv
import itertools
import os
import random
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter

from benchmarks.audio_files import write_tar
from benchmarks.paths import list_files
from benchmarks.speed.synthesis import Section, plan_podcast, write_looped_wav, write_recording

# The file name prefix of podcasts in which one label covers over two thirds of the duration.
MAJORITY_PREFIX = "majority"
SHORT_ORIGINAL_COUNT = 120
_MAIN_LABEL_FRACTIONS = (0.67, 0.75, 0.85, 0.95, 0.55)
_SUFFIXES = (".mp3", ".m4a", ".mp3")
_WEB_MEAN_DURATION_S = 48
_FILES_PER_DIRECTORY = 1000


@dataclass(frozen=True)
class DatasetSizes:
    """The size of each dataset. A stride of n selects every n-th recording of the corpus."""

    corpus_stride: int = 1
    sample_stride: int = 5
    training_stride: int = 2
    clips_per_label: int = 16  # from which the synthetic recordings are concatenated
    web_files: int = 400
    podcasts: int = 20
    podcast_minutes: tuple[float, float] = (10, 60)
    links_per_podcast: int = 5
    short_files: int = 8000
    em_frames: int = 300_000
    profiled_bytes: int = 12 << 20  # of each dataset, for the per-stage table
    store_recordings: int = 100_000  # compared with stores that are 10 times smaller and larger
    long_recording_hours: float = 10
    tar_bytes: int = 5 * 10**9


QUICK_SIZES = DatasetSizes(
    corpus_stride=200,
    sample_stride=200,
    training_stride=50,
    clips_per_label=1,
    web_files=3,
    podcasts=2,
    podcast_minutes=(2, 3),
    links_per_podcast=2,
    short_files=40,
    em_frames=20_000,
    profiled_bytes=1 << 18,
    store_recordings=1000,
    long_recording_hours=0.1,
    tar_bytes=10**8,
)


@dataclass(frozen=True)
class Datasets:
    """The dataset cache. Each `get_*` method returns the path of a dataset, and builds it if necessary."""

    corpus_directory: Path
    cache_directory: Path
    sizes: DatasetSizes

    @cached_property
    def _rows(self) -> list[dict[str, str]]:
        rows = csv.DictReader((self.corpus_directory / "content.csv").read_text().splitlines())
        return [row | {"path": str((self.corpus_directory / row["path"]).resolve())} for row in rows]

    @cached_property
    def _clips_by_label(self) -> dict[str, list[Path]]:
        rng = random.Random(0)
        test_rows = [row for row in self._rows if row["split"] == "test"]
        clips_by_label = {}
        for label in ("speech", "music", "other"):
            paths = [Path(row["path"]) for row in test_rows if row["label"] == label]
            clips_by_label[label] = rng.sample(paths, self.sizes.clips_per_label)
        return clips_by_label

    def _get_cached(self, name: str, populate: Callable[[Path], object]) -> Path:
        """Return the cache's directory `name`. If it is missing, create it atomically with `populate`."""
        directory = self.cache_directory / name
        if not directory.exists():
            staging_directory = self.cache_directory / "staging" / name
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir(parents=True)
            populate(staging_directory)
            staging_directory.rename(directory)
        return directory

    def _get_strided_corpus(self, stride: int) -> Path:
        audio_directory = self.corpus_directory / "audio"
        if stride == 1:
            return audio_directory

        def copy_files(directory: Path) -> None:
            for path in list_files(audio_directory)[::stride]:
                shutil.copy(path, directory)

        return self._get_cached(f"stride-{stride}", copy_files)

    def get_corpus(self) -> Path:
        """Return the corpus's audio."""
        return self._get_strided_corpus(self.sizes.corpus_stride)

    def get_sample(self) -> Path:
        """Return a subset of the corpus's audio."""
        return self._get_strided_corpus(self.sizes.sample_stride)

    def get_training_table(self) -> Path:
        """Return a label table with a subset of the training split."""
        rows = [row for row in self._rows if row["split"] == "train"][:: self.sizes.training_stride]
        table_path = self.cache_directory / "training.csv"
        write_label_table(table_path, ((row["path"], row["label"], row["group"]) for row in rows))
        return table_path

    def _get_single_label_recordings(self, name: str, durations_s: list[float]) -> Path:
        def write_recordings(directory: Path) -> None:
            rng = random.Random(1)
            for index, duration_s in enumerate(durations_s):
                [label] = rng.choices(list(self._clips_by_label), weights=(5, 4, 1))
                path = directory / f"{label}-{index}{_SUFFIXES[index % len(_SUFFIXES)]}"
                write_recording(path, [Section(self._clips_by_label[label], duration_s)], rng)

        return self._get_cached(name, write_recordings)

    def get_web_mix(self) -> Path:
        """Return recordings with log-normal durations."""
        rng = random.Random(2)
        weights = [rng.lognormvariate(0, 0.9) for _ in range(self.sizes.web_files)]
        scale_s = _WEB_MEAN_DURATION_S * len(weights) / sum(weights)
        return self._get_single_label_recordings("web-mix", [scale_s * weight for weight in weights])

    def get_short_files(self, file_count: int) -> Path:
        """Return `file_count` recordings of 0.5 s."""
        originals = self._get_single_label_recordings("short", [0.5] * SHORT_ORIGINAL_COUNT)
        return self.get_links(originals, file_count)

    def get_podcasts(self) -> Path:
        """Return long recordings in which speech and music alternate. A quarter are mainly music."""

        def write_podcasts(directory: Path) -> None:
            rng = random.Random(3)
            speech = self._clips_by_label["speech"]
            music = self._clips_by_label["music"]
            for index in range(self.sizes.podcasts):
                main_fraction = _MAIN_LABEL_FRACTIONS[index % len(_MAIN_LABEL_FRACTIONS)]
                duration_s = 60 * rng.uniform(*self.sizes.podcast_minutes)
                main_clips, other_clips = (music, speech) if index % 4 == 3 else (speech, music)
                sections = plan_podcast(main_clips, other_clips, duration_s, main_fraction, rng)
                prefix = MAJORITY_PREFIX if main_fraction > 2 / 3 else "mixed"
                suffix = _SUFFIXES[index % len(_SUFFIXES)]
                write_recording(directory / f"{prefix}-{index}{suffix}", sections, rng)

        return self._get_cached("podcasts", write_podcasts)

    def get_links(self, source_directory: Path, link_count: int) -> Path:
        """Return `link_count` hard links to the files under `source_directory`."""
        return self._get_cached(
            f"{source_directory.name}-{link_count}",
            lambda directory: create_links(source_directory, directory, range(link_count)),
        )

    def get_tiny_files(self, file_count: int) -> Path:
        """Return `file_count` WAV files of 0.2 s, whose cost is mostly per-file overhead."""

        def write_originals(directory: Path) -> None:
            for label, clip_paths in self._clips_by_label.items():
                for index, clip_path in enumerate(clip_paths):
                    write_looped_wav(directory / f"{label}-{index}.wav", clip_path, 0.2)

        return self.get_links(self._get_cached("tiny", write_originals), file_count)

    def get_long_recordings(self) -> Path:
        """Return two links to one long MP3, one for each worker."""

        def write_original(directory: Path) -> None:
            section = Section(self._clips_by_label["speech"], 3600 * self.sizes.long_recording_hours)
            write_recording(directory / "long.mp3", [section], random.Random(4))

        return self.get_links(self._get_cached("long", write_original), 2)

    def get_archive(self, archive_format: str) -> Path:
        """Return the corpus as one archive. `archive_format` is a key of ARCHIVE_WRITERS."""
        file_name, write_archive = ARCHIVE_WRITERS[archive_format]
        archive_directory = self._get_cached(
            f"archive-{archive_format}",
            lambda directory: write_archive(directory / file_name, list_files(self.get_corpus())),
        )
        return archive_directory / file_name

    def write_large_tar(self, archive_path: Path) -> None:
        """Write members of 1 MB to 500 MB. They are 192 kHz WAV, since size matters here and not duration."""
        sample_rate = 192_000
        member_path = archive_path.with_suffix(".wav")
        with tarfile.open(archive_path, "w") as archive:
            for index in itertools.count():
                if index % 100 == 0:
                    member_bytes = self.sizes.tar_bytes // 10
                elif index % 10 == 0:
                    member_bytes = self.sizes.tar_bytes // 100
                else:
                    member_bytes = self.sizes.tar_bytes // 5000
                duration_s = member_bytes / (2 * sample_rate)
                write_looped_wav(member_path, self._clips_by_label["music"][0], duration_s, sample_rate)
                archive.add(member_path, f"{index}.wav")
                if archive.offset >= self.sizes.tar_bytes:
                    return


def create_links(source_directory: Path, output_directory: Path, indices: Iterable[int]) -> None:
    """Create a hard link for each of `indices`, cycling through the files under `source_directory`."""
    paths = list_files(source_directory)
    for index in indices:
        path = paths[index % len(paths)]
        subdirectory = output_directory / str(index // _FILES_PER_DIRECTORY)
        subdirectory.mkdir(parents=True, exist_ok=True)
        os.link(path, subdirectory / f"{path.stem}-{index}{path.suffix}")


def write_label_table(path: Path, rows: Iterable[tuple[object, str, str]]) -> None:
    """Write `rows` of path, label and group as CSV."""
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "group"), *rows])


def _write_zip(archive_path: Path, paths: list[Path]) -> None:
    with zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in paths:
            archive.write(path, path.name)


def _write_warc(archive_path: Path, paths: list[Path]) -> None:
    with archive_path.open("wb") as file:
        writer = WARCWriter(file, gzip=True)
        for path in paths:
            headers = StatusAndHeaders("200 OK", [("Content-Length", str(path.stat().st_size))], "HTTP/1.1")
            uri = f"https://example.org/{path.name}"
            payload = BytesIO(path.read_bytes())
            writer.write_record(writer.create_warc_record(uri, "response", payload, http_headers=headers))


def _write_parquet(archive_path: Path, paths: list[Path]) -> None:
    cells = [{"bytes": path.read_bytes(), "path": path.name} for path in paths]
    pq.write_table(pa.table({"audio": cells}), archive_path, row_group_size=100)


# The file name and the writer of each format.
ARCHIVE_WRITERS: dict[str, tuple[str, Callable[[Path, list[Path]], None]]] = {
    "tar": ("corpus.tar", write_tar),
    "zip": ("corpus.zip", _write_zip),
    "WARC": ("corpus.warc.gz", _write_warc),
    "Parquet": ("corpus.parquet", _write_parquet),
}
