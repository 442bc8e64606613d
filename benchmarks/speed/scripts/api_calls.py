"""Call the functions of the Python API in sequence, and print the seconds that each takes as JSON.

Usage: python api_calls.py INPUT_DIRECTORY LABEL_TABLE OUTPUT_DIRECTORY
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import earsift


def time_api_calls(input_directory: Path, table_path: Path, output_directory: Path) -> dict[str, float]:
    """Return the wall time of each call. Later calls use the outputs of earlier ones."""
    store = output_directory / "store"
    job_path = output_directory / "job.toml"
    job_path.write_text(f"store = 'store'\n[classify]\ninputs = ['{input_directory}']\n")
    paths = sorted(input_directory.rglob("*.*"))
    model = earsift.load_model("content")
    scores: dict[str, Any] = {}
    calls: dict[str, Callable[[], object]] = {
        "`classify`, to `rows`": lambda: earsift.classify(input_directory, workers=2),
        "`classify` with `store` and `segments`": lambda: earsift.classify(
            input_directory, store=store, segments=True, workers=2
        ),
        "`run`, with unchanged inputs": lambda: earsift.run(job_path, workers=2),
        "`results`, computed": lambda: earsift.results(store).compute(),
        "`segments`, computed": lambda: earsift.segments(store).compute(),
        "`status`": lambda: earsift.status(store),
        "`export` to CSV": lambda: earsift.export(store, out=output_directory / "rows.csv", workers=2),
        "`report`": lambda: earsift.report(store, out=output_directory / "report.html"),
        "`prune`": lambda: earsift.prune(store, workers=2),
        "`evaluate`": lambda: scores.update(earsift.evaluate(table_path, model=model, workers=2)),
        "`report_evaluation`": lambda: earsift.report_evaluation(
            scores, model, out=output_directory / "scores.html"
        ),
        "`Model.predict` on each file": lambda: [model.predict(path) for path in paths],
    }
    if len(paths) > 1:
        calls["`train`"] = lambda: earsift.train(table_path, workers=2)
    times_s = {}
    for name, call in calls.items():
        start_time = time.perf_counter()
        call()
        times_s[name] = time.perf_counter() - start_time
    return times_s


if __name__ == "__main__":
    print(json.dumps(time_api_calls(*map(Path, sys.argv[1:]))))
