"""Decode every file and discard the samples, a lower bound for any program that reads all of them.

Usage: python decode_only.py DIRECTORY
"""

import sys
from pathlib import Path

import av

if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).rglob("*.*")):
        with av.open(str(path), "r") as container:
            for _ in container.decode(audio=0):
                pass
