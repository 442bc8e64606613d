"""Generate the compatibility fixtures of a release: `python -m tests.releases EARSIFT OUTPUT_DIRECTORY`.

EARSIFT is that release's command, with the `s3` and `neural` extras. It reads and writes only on a loopback
S3 server, so no fixture contains a local path.
"""

import subprocess
import sys
from pathlib import Path

import fsspec

from tests.s3 import start_s3_server

DATA = Path(__file__).parent / "data"
CRAWL = "s3://release/crawl"
# The `--set` overrides that keep the model of each method small.
METHODS = {
    "gmm": ["components=4"],
    "fisher-svm": ["components=2", "dimensions=12"],
    "experts": ["units=8", "experts=2", "weighting=gate"],
    "fused": [
        'kinds=["convnet", "texture"]',
        "channels=[4, 4, 8, 16]",
        "networks=1",
        "epochs=40",
        "least_gain=0",
        "sure=0.95",
    ],
}
EXPORT_OPTIONS = {"format": "webdataset", "rate": 8000, "where": "duration_s < 4"}

_OUTPUT_URL = "s3://release/out"
_CRAWL_FILES = (
    "clips/speech/allison-1.mp3",
    "clips/speech/carlo-2.opus",
    "clips/music/awakening-1.m4a",
    "clips/music/by-product-1.ogg",
    "clips/other/fire-3.mp3",
    "clips/other/train-1.m4a",
    "awkward/cases/truncated.mp3",
    "awkward/cases/error_page.mp3",
    "dumps/upload.zip",
)


def upload_crawl() -> None:
    """Upload the crawl. An ETag depends only on content, so the versions match those in the stores."""
    s3 = fsspec.filesystem("s3")
    s3.mkdirs("release", exist_ok=True)
    s3.pipe({f"{CRAWL}/{Path(name).name}": (DATA / name).read_bytes() for name in _CRAWL_FILES})


def write_fixtures(executable: str, output_directory: str) -> None:
    """Run `executable` to write models, results, a store and an export into `output_directory`."""

    def run_command(*arguments: str) -> None:
        subprocess.run([executable, *arguments, "--workers", "1", "--quiet"], check=True)

    def train_and_classify(name: str, *train_arguments: str) -> None:
        model_url = f"{_OUTPUT_URL}/{name}.model"
        results_url = f"{_OUTPUT_URL}/{name}.jsonl"
        run_command("train", *train_arguments, "--out", model_url)
        run_command("classify", CRAWL, "--model", model_url, "--segments", "--out", results_url)

    s3 = fsspec.filesystem("s3")
    upload_crawl()
    s3.put(str(DATA / "clips"), "release/clips", recursive=True)
    for method, settings in METHODS.items():
        overrides = [f"--set={setting}" for setting in settings]
        labels_url = "s3://release/clips/labels.csv"
        train_and_classify(method, labels_url, "--method", method, "--task", "content", *overrides)

    fused_url = f"{_OUTPUT_URL}/fused.model"
    fire_rows = [f"other/{path.name},fire\n" for path in sorted(DATA.glob("clips/other/fire-*"))]
    s3.pipe("release/clips/fire.csv", "".join(["path,label\n", *fire_rows]).encode())
    train_and_classify("extended", "s3://release/clips/fire.csv", "--extend", fused_url)

    store_url = f"{_OUTPUT_URL}/store"
    run_command("classify", CRAWL, "--model", fused_url, "--utterances", "--store", store_url)
    run_command("dedup", store_url)
    export_flags = [f"--{name}={value}" for name, value in EXPORT_OPTIONS.items()]
    run_command("export", store_url, *export_flags, "--out", f"{_OUTPUT_URL}/webdataset")
    s3.get(f"{_OUTPUT_URL}/", output_directory, recursive=True)


if __name__ == "__main__":
    with start_s3_server():
        write_fixtures(*sys.argv[1:])
