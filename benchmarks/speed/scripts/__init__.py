"""Standalone programs that are timed in a subprocess. They import nothing from `benchmarks`."""

from pathlib import Path

API_CALLS_SCRIPT = Path(__file__).with_name("api_calls.py")
DECODE_ONLY_SCRIPT = Path(__file__).with_name("decode_only.py")
LIBROSA_SCRIPT = Path(__file__).with_name("librosa_pipeline.py")
SILERO_SCRIPT = Path(__file__).with_name("silero.py")
