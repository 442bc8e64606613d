"""Accuracy, speed and memory benchmarks. `python -m benchmarks` lists them; see docs/benchmarks.md."""
