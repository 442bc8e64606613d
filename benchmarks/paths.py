"""Paths in the checkout, and the listing and replication of input files."""

import os
import shutil
import sys
from pathlib import Path

ROOT_DIRECTORY = Path(__file__).parents[1]
DATA_DIRECTORY = ROOT_DIRECTORY / "data"
CORPUS_DIRECTORY = DATA_DIRECTORY / "corpus"
TEST_DATA_DIRECTORY = ROOT_DIRECTORY / "tests" / "data"
CLIPS_DIRECTORY = TEST_DATA_DIRECTORY / "clips"
EARSIFT_COMMAND = Path(sys.executable).with_name("earsift")


def list_files(directory: Path) -> list[Path]:
    """Return the sorted paths under `directory` that have a suffix."""
    return sorted(directory.rglob("*.*"))


def replicate_clips(clips_directory: Path, output_directory: Path, file_count: int) -> list[Path]:
    """Create `file_count` files in `output_directory`, and return their paths.

    They cycle through the files in the subdirectories of `clips_directory`. Repeats are hard links.
    """
    originals = [path for path in list_files(clips_directory) if path.parent != clips_directory]
    output_directory.mkdir()
    paths: list[Path] = []
    for index in range(file_count):
        original_index = index % len(originals)
        path = output_directory / f"{index:06}{originals[original_index].suffix}"
        if index < len(originals):
            shutil.copyfile(originals[index], path)
        else:
            os.link(paths[original_index], path)
        paths.append(path)
    return paths
