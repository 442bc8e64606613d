"""Pytest configuration for the docstring examples of the package."""

import csv
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

import earsift

CLIPS_DIRECTORY = Path(__file__).parents[1] / "tests" / "data" / "clips"

# Doctest collection imports every module, and this one needs the optional PyTorch.
collect_ignore_glob = [] if find_spec("torch") else ["*/convnet_fitting.py"]


@pytest.fixture(scope="session")
def example_directory(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Create the `crawl` directory, `labels.csv` and `store` that the examples refer to."""
    directory = tmp_path_factory.mktemp("examples")
    crawl = directory / "crawl"
    crawl.mkdir()
    with (directory / "labels.csv").open("w", newline="") as labels_file:
        writer = csv.writer(labels_file)
        writer.writerow(["path", "label"])
        for label in ("speech", "music", "other"):
            paths = sorted((CLIPS_DIRECTORY / label).iterdir())
            writer.writerows([path, label] for path in paths)
            for index, path in enumerate(paths[:2]):
                shutil.copy(path, crawl / f"{label}{index}{path.suffix}")
    earsift.classify(
        crawl, store=directory / "store", models=["content", "gender"], utterances=True, workers=1
    )
    return directory


@pytest.fixture(autouse=True)
def example_working_directory(
    example_directory: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    """Run each example in a temporary directory, with its own copy of the store."""
    (tmp_path / "crawl").symlink_to(example_directory / "crawl")
    shutil.copy(example_directory / "labels.csv", tmp_path)
    shutil.copytree(example_directory / "store", tmp_path / "store")
    monkeypatch.chdir(tmp_path)
