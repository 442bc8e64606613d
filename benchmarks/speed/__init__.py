"""Measure throughput relative to baselines that are timed in the same run, and scaling with store size.

Unless `--quick` is given, a table that has markers in docs/benchmarks.md is also written to that page.
"""

import argparse
import hashlib
import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from threadpoolctl import threadpool_info

from benchmarks.paths import CORPUS_DIRECTORY, ROOT_DIRECTORY
from benchmarks.speed.comparisons import COMPARISONS
from benchmarks.speed.datasets import QUICK_SIZES, Datasets, DatasetSizes
from benchmarks.speed.end_to_end import build_end_to_end_table
from benchmarks.speed.scale import SCALE_MEASUREMENTS
from benchmarks.speed.stages import build_stage_table
from benchmarks.tables import format_measurements, replace_marked_section

DOCS_PAGE = ROOT_DIRECTORY / "docs" / "benchmarks.md"
DEFAULT_TABLES = ("job", *COMPARISONS, "stages")
REPORTED_LIBRARIES = ("av", "numpy", "numba", "onnxruntime", "librosa", "scikit-learn")


def describe_machine() -> str:
    """Return a sentence that names the processor, the library versions and the BLAS kernels."""
    match = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = match[1] if match else platform.machine()
    libraries = ", ".join(f"{name} {version(name)}" for name in REPORTED_LIBRARIES)
    architecture = next(pool.get("architecture") for pool in threadpool_info() if pool["user_api"] == "blas")
    return (
        f"Measured on {len(os.sched_getaffinity(0))} cores of {processor}, "
        f"with Python {platform.python_version()}, {libraries}, BLAS for {architecture}."
    )


def build_table(name: str, datasets: Datasets, baseline_executable: Path | None) -> str:
    """Run the measurements of the table `name`, and return it as Markdown."""
    if name == "job":
        return build_end_to_end_table(datasets, baseline_executable)
    if name == "stages":
        return build_stage_table(datasets)
    measure = (COMPARISONS | SCALE_MEASUREMENTS)[name]
    return format_measurements(measure(datasets))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add this benchmark's arguments to `parser`."""
    table_names = (*DEFAULT_TABLES, *SCALE_MEASUREMENTS)
    cache_directory = ROOT_DIRECTORY / "out" / "benchmarks"
    parser.add_argument("--corpus", type=Path, default=CORPUS_DIRECTORY, help="has content.csv and audio/")
    parser.add_argument("--quick", action="store_true", help="a smoke test on tiny datasets")
    parser.add_argument("--scale", action="store_true", help="large stores and inputs, on two workers")
    parser.add_argument("--only", choices=table_names, action="append", help="may be repeated")
    parser.add_argument("--against", type=Path, metavar="EARSIFT", help="also time this 0.2.0 executable")
    parser.add_argument(
        "--stored", type=int, default=DatasetSizes.store_recordings, help="recordings per store, for --scale"
    )
    parser.add_argument("--cache", type=Path, default=cache_directory, help="for the generated datasets")


def run_benchmark(args: argparse.Namespace) -> None:
    """Print the selected tables, and update the docs."""
    labels_path = args.corpus / "content.csv"
    if not labels_path.is_file():
        sys.exit(f"--corpus {args.corpus} has no content.csv")
    sizes = QUICK_SIZES if args.quick else DatasetSizes(store_recordings=args.stored)
    cache_key = hashlib.sha256(repr(sizes).encode() + labels_path.read_bytes()).hexdigest()[:8]
    datasets = Datasets(args.corpus, args.cache.resolve() / cache_key, sizes)
    datasets.cache_directory.mkdir(parents=True, exist_ok=True)
    machine_description = describe_machine()
    print(machine_description)
    for name in args.only or (SCALE_MEASUREMENTS if args.scale else DEFAULT_TABLES):
        print(name, file=sys.stderr)
        table = build_table(name, datasets, args.against)
        print(f"\n{table}\n", flush=True)
        if not args.quick:
            replace_marked_section(DOCS_PAGE, name, table)
            replace_marked_section(DOCS_PAGE, "machine", machine_description)
