"""The `python -m benchmarks` entry point. No benchmark is run."""

import subprocess
import sys

import pytest

from benchmarks.__main__ import BENCHMARKS, load_benchmark
from benchmarks.paths import ROOT_DIRECTORY

MODULE_PATHS = sorted((ROOT_DIRECTORY / "benchmarks").rglob("*.py"))


def run_entry_point(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT_DIRECTORY, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_imports_and_prints_help(name, capsys):
    module, parser = load_benchmark(name)
    with pytest.raises(SystemExit) as exit_info:
        parser.parse_args(["--help"])
    assert exit_info.value.code == 0
    assert f"python -m benchmarks {name}" in capsys.readouterr().out
    assert callable(module.run_benchmark)


def test_listing_is_complete_and_lazy():
    names = {
        path.parent.name if path.stem == "__init__" else path.stem
        for path in MODULE_PATHS
        if "\ndef run_benchmark(" in path.read_text("utf-8")
    }
    process = run_entry_point()
    assert process.returncode == 0
    assert {line.split()[0] for line in process.stdout.splitlines() if line.startswith(" ")} == names
    assert "numpy" not in process.stderr


def test_unknown_benchmark_fails():
    process = run_entry_point("no_such_benchmark")
    assert process.returncode == 1
    assert "no_such_benchmark" in process.stderr
