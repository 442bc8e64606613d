"""Output of the clips, the label tables and the credits."""

import csv
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from recipe.audio import SAMPLE_RATE, augment_samples, write_encoded_audio
from recipe.clips import Clip, create_rng, extract_clips
from recipe.download import SourceFiles
from recipe.sources import SPLITS, Source, select_files
from recipe.vocoder import generate_vocoded_clips

COLUMNS = ("path", "label", "group", "source", "kind", "gender", "licence", "split", "seconds")
_CENTISECONDS_PER_HOUR = 360_000

Row = dict[str, str]


def generate_source_clips(
    source: Source, files: SourceFiles, *, seed: int, use_vocoder: bool
) -> Iterator[Clip]:
    """Yield the clips of `source`, each followed by any vocoded variants.

    Raise ValueError if the rules do not match exactly `source.files` files.
    """
    selection = select_files(source, files.paths, files.read_file)
    file_count = sum(len(paths) for groups in selection.values() for paths in groups.values())
    if file_count != source.files:
        raise ValueError(f"the rules match {file_count} files, but the source has files = {source.files}")
    rng = create_rng(seed, source.name, "vocoder")
    for clip in extract_clips(source, selection, files.read_file, seed):
        yield clip
        if use_vocoder and clip.label != "music" and rng.random() < source.vocode:
            yield from generate_vocoded_clips(clip, rng)


def write_table(path: Path, rows: Iterable[Row]) -> None:
    """Write `rows` to a CSV file with the header `COLUMNS`."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def write_clips(
    clips: Iterable[Clip], output_directory: Path, *, source_name: str, split: str, seed: int
) -> None:
    """Replace the directory of one source. Its table is written last, so an incomplete source has none."""
    source_directory = output_directory / "audio" / source_name
    shutil.rmtree(source_directory, ignore_errors=True)
    source_directory.mkdir(parents=True)
    rows = []
    for index, clip in enumerate(clips):
        rng = create_rng(seed, source_name, "finish", str(index))
        path = write_encoded_audio(augment_samples(clip.samples, rng), source_directory / f"{index:05}", rng)
        rows.append(
            {
                "path": path.relative_to(output_directory).as_posix(),
                "label": clip.label,
                "group": clip.group,
                "source": source_name,
                "kind": clip.kind,
                "gender": clip.gender,
                "licence": clip.licence,
                "split": split,
                "seconds": f"{len(clip.samples) / SAMPLE_RATE:.2f}",
            }
        )
    write_table(source_directory / "rows.csv", rows)


def write_label_tables(output_directory: Path, source_names: Iterable[str]) -> list[Row]:
    """Write content.csv and gender.csv from the sources that have been built, and return the content rows."""
    rows: list[Row] = []
    for name in source_names:
        table_path = output_directory / "audio" / name / "rows.csv"
        if table_path.exists():
            rows += csv.DictReader(table_path.read_text("utf-8").splitlines())
    write_table(output_directory / "content.csv", rows)
    gender_rows = [
        row | {"label": row["gender"]} for row in rows if row["label"] == "speech" and row["gender"]
    ]
    write_table(output_directory / "gender.csv", gender_rows)
    return rows


def format_credits(sources: Iterable[Source]) -> str:
    """Return a Markdown page with the authors, origin and license of each of `sources`."""
    lines = [
        "# Credits",
        "",
        "The recordings were cut, joined, filtered and encoded again, and some were mixed or resynthesised.",
        "Each clip stays under its source's licence. Speakers and genders are as the sources state them.",
    ]
    for source in sources:
        origin = f"https://github.com/{source.github}" if source.github else f"Debian's {source.debian}"
        lines += ["", f"## {source.name}", "", f"- {source.credit}", f"- From {origin} at {source.version}"]
        lines.append(f"- Licence: {source.licence}. Stated in: {source.stated_in}")
        rule_credits = [
            f"- In part by {rule.credit}: {rule.licence or source.licence}"
            for rule in source.rules
            if rule.credit
        ]
        lines += dict.fromkeys(rule_credits)  # removes duplicates and keeps the order
    return "\n".join(lines) + "\n"


def format_duration_table(rows: Iterable[Row]) -> str:
    """Return a Markdown table of the hours of audio by label, kind and split."""
    centiseconds = Counter[tuple[str, str, str]]()
    for row in rows:
        for kind in (row["kind"], "all"):
            centiseconds[row["label"], kind, row["split"]] += round(100 * float(row["seconds"]))
    categories = {(label, kind) for label, kind, _ in centiseconds}
    lines = ["| label | kind | train | validation |", "| --- | --- | --- | --- |"]
    # Within a label, the total comes first.
    for label, kind in sorted(categories, key=lambda pair: (pair[0], pair[1] != "all", pair[1])):
        hours_by_split = [centiseconds[label, kind, split] / _CENTISECONDS_PER_HOUR for split in SPLITS]
        cells = [label, kind, *(f"{hours:.2f}" if hours else "" for hours in hours_by_split)]
        lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)
