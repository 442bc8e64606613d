"""Seeded trials that inject a fault into a real cluster during a run, and then repeat the run.

For more trials than the tests run: `python -m tests.faults.cluster_trials 50`.
"""

import logging
import os
import random
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

import earsift
from earsift import storage
from tests.s3 import create_bucket, start_s3_server
from tests.support import BIN_DIRECTORY, read_store_rows

CLIPS_DIRECTORY = Path(__file__).parents[1] / "data" / "clips"
FAULTS = ("client", "worker", "scheduler", "s3", "client_then_new_model")
# A job is "train", or the `--model` of a `classify` run.
TRAIN_ARGUMENTS = ["train", CLIPS_DIRECTORY / "labels.csv", "--set", "components=4"]
WORKER_COUNT = 2
RUN_TIMEOUT_S = 300


class TCPProxy:
    """A loopback proxy for the S3 server, which drops all connections while `is_disconnected`."""

    def __init__(self, s3_endpoint):
        self.is_disconnected = False
        self._upstream_address = ("127.0.0.1", int(s3_endpoint.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                downstream, _ = self._listener.accept()
                threading.Thread(target=self._forward_traffic, args=[downstream], daemon=True).start()

    def _forward_traffic(self, downstream):
        with suppress(OSError), downstream, socket.create_connection(self._upstream_address) as upstream:
            while not self.is_disconnected:
                readable_sockets, _, _ = select.select([downstream, upstream], [], [], 0.05)
                for source in readable_sockets:
                    chunk = source.recv(1 << 16)
                    if not chunk:
                        return
                    destination = upstream if source is downstream else downstream
                    destination.sendall(chunk)

    def close(self):
        self._listener.close()


class Baseline(NamedTuple):
    """The outcome of a job that ran without faults."""

    output: Any
    duration_s: float  # excluding start-up


class ProcessCluster:
    """A Dask scheduler and workers in separate processes, with the inputs and baselines of the trials."""

    def __init__(self, directory, bucket):
        self.directory = directory
        self.bucket = bucket
        self.new_model_path = directory / "new.model"
        self._input_directory = directory / "crawl"
        self._scheduler_file = directory / "scheduler.json"
        self._log_path = directory / "log"
        self._proxy = TCPProxy(os.environ["AWS_ENDPOINT_URL"])
        self._environment = os.environ | {"AWS_ENDPOINT_URL": self._proxy.endpoint}
        self._scheduler = None
        self._workers = []
        self._baselines = {}
        self._job_start_time = None

        for name in ("a", "b"):
            shutil.copytree(CLIPS_DIRECTORY, self._input_directory / name)
        shutil.copy(CLIPS_DIRECTORY.parent / "dumps" / "crawl.warc.gz", self._input_directory)
        content_model = earsift.load_model("content")
        earsift.save_model(replace(content_model, labels=content_model.labels[::-1]), self.new_model_path)

    def _start_process(self, program, *arguments):
        with self._log_path.open("ab") as log:
            return subprocess.Popen(
                [BIN_DIRECTORY / program, *map(str, arguments)], env=self._environment, stdout=log, stderr=log
            )

    def _kill_processes(self):
        for process in filter(None, [self._scheduler, *self._workers]):
            process.kill()
            process.wait()

    def ensure_running(self):
        """Start the scheduler and the workers that are not running."""
        flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        flags += ["--scheduler-file", self._scheduler_file]
        if self._scheduler is None or self._scheduler.poll() is not None:
            self._kill_processes()
            self._scheduler_file.unlink(missing_ok=True)
            self._scheduler = self._start_process("dask", "scheduler", "--port", 0, *flags)
        self._workers = [worker for worker in self._workers if worker.poll() is None]
        while len(self._workers) < WORKER_COUNT:
            self._workers.append(self._start_process("dask", "worker", "--nthreads", 1, "--no-nanny", *flags))
        wait_until(lambda: self._scheduler_file.exists() and self._scheduler_file.read_text().endswith("}"))

    def start_job(self, job, store):
        """Start `job`, and return its client process once it has created `store`."""
        if job == "train":
            arguments = [*TRAIN_ARGUMENTS, "--out", f"{store}/trained.model"]
        else:
            arguments = ["classify", self._input_directory, "--segments", "--model", job]
        client = self._start_process(
            "earsift", *arguments, "--store", store, "--scheduler", self._scheduler_file
        )
        wait_until(lambda: storage.exists(f"{store}/store.json") or client.poll() is not None)
        self._job_start_time = time.monotonic()
        return client

    def run_job(self, job, store):
        """Run `job` to completion, and return the trained model's name, or the rows and segments."""
        exit_code = self.start_job(job, store).wait(RUN_TIMEOUT_S)
        assert exit_code == 0, self._log_path.read_text()[-3000:]
        if job == "train":
            return earsift.load_model(f"{store}/trained.model").name
        return read_store_rows(store), read_store_rows(store, "segments")

    def get_baseline(self, job):
        """Return the baseline of `job`, running it on first use."""
        if job not in self._baselines:
            output = self.run_job(job, self.directory / f"baseline{len(self._baselines)}")
            self._baselines[job] = Baseline(output, time.monotonic() - self._job_start_time)
        return self._baselines[job]

    def inject_fault(self, fault, client, rng):
        """Disconnect S3 temporarily, or kill the process that `fault` names."""
        if fault == "s3":
            self._proxy.is_disconnected = True
            time.sleep(rng.uniform(0.5, 6))
            self._proxy.is_disconnected = False
        else:
            process = {"worker": rng.choice(self._workers), "scheduler": self._scheduler}.get(fault, client)
            process.kill()
            process.wait()

    def close(self):
        self._kill_processes()
        self._proxy.close()


@contextmanager
def open_cluster(directory, bucket):
    cluster = ProcessCluster(directory, bucket)
    try:
        yield cluster
    finally:
        cluster.close()


def wait_until(condition):
    """Poll `condition` for about two minutes, and raise `TimeoutError` if it never holds."""
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.02)
    raise TimeoutError


@contextmanager
def check_concurrent_reads(store):
    """Read the results of `store` repeatedly, and assert that no read fails or finds duplicate ids."""
    filesystem, root = fsspec.url_to_fs(store, use_listings_cache=False)
    stop_event = threading.Event()
    errors = []

    def poll_results():
        while not stop_event.wait(0.25):
            try:
                id_counts = Counter()
                for path in filesystem.glob(f"{root}/results/*.parquet"):
                    table = pq.read_table(pa.BufferReader(filesystem.cat_file(path)))
                    id_counts.update(table["id"].to_pylist())
                errors.extend(f"duplicate id {row_id}" for row_id, count in id_counts.items() if count > 1)
            except Exception as error:
                errors.append(error)

    reader_thread = threading.Thread(target=poll_results)
    reader_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        reader_thread.join()
    assert not errors


def has_finished(job, store):
    if job == "train":
        return storage.exists(f"{store}/trained.model")
    return any(run["state"] == "finished" for run in earsift.status(store)["runs"])


def run_trial(cluster, seed):
    """Assert that a rerun after a fault equals the baseline. Return the command, the fault and its delay."""
    rng = random.Random(seed)
    round_index, fault_index = divmod(seed, len(FAULTS))
    fault = FAULTS[fault_index]
    if fault == "client_then_new_model":
        job = "content"
        rerun_job = cluster.new_model_path
    else:
        job = "train" if round_index % 3 == 1 else "content"
        rerun_job = job
    store_parent = cluster.bucket if fault == "s3" or rng.random() < 0.3 else cluster.directory

    cluster.ensure_running()
    delay_s = rng.uniform(0, cluster.get_baseline(job).duration_s)
    expected_output = cluster.get_baseline(rerun_job).output
    while True:
        store = f"{store_parent}/store{seed}-{delay_s}"
        with check_concurrent_reads(store):
            client = cluster.start_job(job, store)
            time.sleep(delay_s)
            if not has_finished(job, store):
                cluster.inject_fault(fault, client, rng)
                client.wait(RUN_TIMEOUT_S)
                cluster.ensure_running()
                assert cluster.run_job(rerun_job, store) == expected_output
                return "train" if job == "train" else "classify", fault, round(delay_s, 2)
            client.wait(RUN_TIMEOUT_S)
        delay_s = rng.uniform(0, delay_s)  # the job finished before the fault, so retry with less delay


def main():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with (
        start_s3_server(),
        tempfile.TemporaryDirectory() as directory,
        open_cluster(Path(directory), create_bucket()) as cluster,
    ):
        for seed in range(*map(int, sys.argv[1:])):
            print(seed, *run_trial(cluster, seed), flush=True)


if __name__ == "__main__":
    main()
