"""Seeded runs against HTTP and S3 servers that fail at random.

The command runs in this process, with shortened timeouts. For more trials than the tests run:
`python -m tests.faults.network_trials 50`.
"""

import io
import json
import logging
import os
import random
import sys
import tarfile
import tempfile
import zipfile
from collections import Counter
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import fsspec

from earsift import cli, storage
from earsift.sources.archives import splits
from earsift.storage import retries, web
from tests.s3 import create_bucket, start_s3_server
from tests.servers import FileServer, start_s3_proxy
from tests.support import read_store_rows

CLIP_PATHS = sorted((Path(__file__).parents[1] / "data/clips").glob("*/*"), key=os.path.getsize)[:24]
FILE_NAMES = ("0.mp3", "1.ogg", "2.mp3", "a.tar", "b.zip")
FAULTS = (500, 502, 503, 429, "reset", "stall", "cut", "page")
WRITE_FAULTS = (409, "lost")
FAULTY_RUN_COUNT = 2


def generate_content(name, rng):
    """Return a random clip or, if `name` has an archive suffix, an archive of four."""
    buffer = io.BytesIO()
    if name.endswith(".tar"):
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for index in range(4):
                archive.add(rng.choice(CLIP_PATHS), f"{index}.ogg")
    elif name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            for index in range(4):
                archive.write(rng.choice(CLIP_PATHS), f"{index}.ogg")
    else:
        buffer.write(rng.choice(CLIP_PATHS).read_bytes())
    return buffer.getvalue()


def make_fault_injector(rng, fault_counts):
    """Return a function that selects the fault of a request, or None, and counts it in `fault_counts`."""
    failure_rate = rng.choice([0.1, 0.3, 0.6, 1])
    enabled_faults = rng.sample(FAULTS + WRITE_FAULTS, rng.choice([1, 2, 10]))
    path_filter = rng.choice(["", "", "/in", "/store", ".tar", ".zip", "/results/", "get"])
    request_rng = random.Random(rng.random())

    def select_fault(request):
        fault = request_rng.choice(enabled_faults)
        if path_filter not in request.path or request_rng.random() >= failure_rate:
            return None
        if fault in WRITE_FAULTS and request.command != "PUT":
            return None
        fault_counts[fault] += 1
        return fault

    return select_fault


def run_cli(*arguments):
    """Run the command in this process, and return its exit code and its JSON summary, or None."""
    stdout = io.StringIO()
    exit_code = None
    with (
        mock.patch("sys.argv", ["earsift", *arguments]),
        redirect_stdout(stdout),
        redirect_stderr(io.StringIO()),
    ):
        try:
            cli.main()
        except SystemExit as exit_request:
            exit_code = exit_request.code
    logging.getLogger("earsift").handlers.clear()
    return exit_code, json.loads(stdout.getvalue() or "null")


@contextmanager
def patch_limits():
    """Reduce the delays, timeouts and archive split size, and prevent changes to signal handlers."""
    with (
        mock.patch.object(retries, "RETRY_DELAYS_S", (0, 0.01, 0.01)),
        mock.patch.object(web, "READ_TIMEOUT_S", 1),
        mock.patch.object(splits, "MEMBERS_PER_SPLIT", 2),
        mock.patch.dict(fsspec.config.conf, s3={"config_kwargs": {"read_timeout": 1}}),
        mock.patch.object(fsspec.get_filesystem_class("s3"), "retries", 1),
        mock.patch("signal.signal"),
    ):
        yield


class RemoteInputs:
    """Random input files on an HTTP server and in an S3 bucket."""

    def __init__(self, server, bucket, list_path, rng):
        self._server = server
        self._bucket = bucket
        self._list_path = list_path
        self._rng = rng
        http_paths = [f"/{name}" for name in (*FILE_NAMES, "get?id=1", "get?id=2")]
        self.locations = http_paths + [f"{bucket}/in/{name}" for name in FILE_NAMES]

    def write_file(self, location):
        """Write new content to `location`, which is a path on the HTTP server or an S3 URL."""
        content = generate_content(location, self._rng)
        if location.startswith("/"):
            self._server.files[location] = content
        else:
            storage.write_bytes(location, content)
        self._list_path.write_text("".join(f"{self._server.url}{path}\n" for path in self._server.files))

    def change_files(self):
        """Overwrite up to three files. Archives on S3 are not changed."""
        for location in self._rng.sample(self.locations, 3):
            is_s3_archive = location.startswith("s3") and location.endswith((".tar", ".zip"))
            if not is_s3_archive:
                self.write_file(location)

    def classify(self, store, flags):
        """Classify all files into `store`, and return the exit code and the summary."""
        inputs = [f"{self._bucket}/in", "--from-list", str(self._list_path)]
        return run_cli("classify", *inputs, "--store", store, "--workers", "1", "--json", *flags)


def read_rows_if_present(store):
    return read_store_rows(store) if storage.exists(f"{store}/store.json") else []


def select_ok_ids(rows):
    return {row["id"] for row in rows if row["status"] == "ok"}


def run_trial(seed, s3_endpoint, fault_counts):
    """Assert that runs with faults lose no rows and report their outcome. Return their exit codes."""
    rng = random.Random(seed)
    bucket = create_bucket()
    store = f"{bucket}/store"
    exit_codes = []
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(FileServer())
        proxy = stack.enter_context(start_s3_proxy(s3_endpoint))
        stack.enter_context(patch_limits())

        flags = ["--segments"] if rng.randrange(2) else []
        inputs = RemoteInputs(server, bucket, Path(directory, "list.txt"), rng)
        for location in inputs.locations:
            inputs.write_file(location)
        if rng.random() < 0.8:
            assert inputs.classify(store, flags)[0] == 0

        for run_index in range(FAULTY_RUN_COUNT):
            inputs.change_files()
            inputs.write_file(f"/new{run_index}.mp3")
            if rng.random() < 0.3:
                flags += ["--model", "gender"]
            original_ok_ids = select_ok_ids(read_rows_if_present(store))
            fresh_store = f"{directory}/fresh{run_index}"
            assert inputs.classify(fresh_store, flags)[0] == 0

            server.fault = proxy.fault = make_fault_injector(rng, fault_counts)
            exit_code, summary = inputs.classify(store, flags)
            server.fault = proxy.fault = lambda request: None

            rows = read_rows_if_present(store)
            assert original_ok_ids <= select_ok_ids(rows), "a row with status 'ok' was lost"
            assert exit_code in (0, 1), f"unexpected exit code {exit_code}"
            if exit_code == 0:
                assert rows == read_store_rows(fresh_store), (
                    "exit code 0, but the rows differ from a fresh store's"
                )
            if summary:
                assert bool(summary["shortfall"]) == (exit_code == 1)
            exit_codes.append(exit_code)

        assert inputs.classify(store, flags)[0] == 0, "the run without faults failed"
        for kind in ["results", "segments"] if "--segments" in flags else ["results"]:
            assert read_store_rows(store, kind) == read_store_rows(fresh_store, kind), (
                f"{kind} differ from a fresh store's"
            )
    return exit_codes


def main():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    seeds = range(*map(int, sys.argv[1:]))
    fault_counts = Counter()
    exit_code_counts = Counter()
    failed_count = 0
    with start_s3_server() as s3_endpoint:
        for seed in seeds:
            try:
                exit_code_counts.update(run_trial(seed, s3_endpoint, fault_counts))
            except AssertionError as error:
                failed_count += 1
                print(f"trial {seed}: {error!r}", flush=True)
    print(f"{len(seeds) - failed_count} of {len(seeds)} passed")
    print(f"exit codes {dict(exit_code_counts)}; faults {dict(fault_counts)}")
    sys.exit(1 if failed_count else 0)


if __name__ == "__main__":
    main()
