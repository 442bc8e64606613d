"""Runs during which the command or a decoder process receives a signal."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import earsift
from earsift.cluster.local_cluster import start_local_cluster
from tests.faults.cluster_trials import wait_until
from tests.support import BIN_DIRECTORY, read_store_rows, run_earsift

FILE_COUNT = 1000


@pytest.fixture
def input_directory(clips, tmp_path):
    """Create a directory of `FILE_COUNT` hard links to one short clip."""
    directory = tmp_path / "inputs"
    directory.mkdir()
    clip_path = shutil.copy(min(clips["other"], key=os.path.getsize), tmp_path)
    for index in range(FILE_COUNT):
        os.link(clip_path, directory / f"{index}.ogg")
    return directory


@pytest.mark.parametrize(
    ("signal_number", "workers"),
    [
        (signal.SIGTERM, "1"),
        pytest.param(signal.SIGINT, "1", marks=pytest.mark.slow),
        pytest.param(signal.SIGINT, "2", marks=pytest.mark.slow),
    ],
)
def test_signal_stops_run_and_keeps_finished_shards(input_directory, tmp_path, signal_number, workers):
    store = tmp_path / "store"
    arguments = ["classify", input_directory, "--store", store, "--workers", workers]
    process = subprocess.Popen(
        [BIN_DIRECTORY / "earsift", *arguments], stderr=subprocess.PIPE, text=True, start_new_session=True
    )
    wait_until(lambda: any(store.glob("results/*.parquet")))
    # Terminals and systemd send the signal to the whole process group, including the decoder.
    os.killpg(process.pid, signal_number)
    _, stderr = process.communicate()
    (message,) = stderr.strip().splitlines()
    assert message.startswith("earsift: ")
    assert process.returncode == 1
    assert earsift.status(store)["runs"][0]["state"] == "stopped"

    stored_count = len(read_store_rows(store))
    summary = json.loads(run_earsift(*arguments, "--json").stdout)
    assert summary["decoded"] == FILE_COUNT - stored_count
    assert summary["status"] == {"ok": FILE_COUNT}


def test_decoder_crash_and_hang_affect_only_their_recordings(input_directory, tmp_path, monkeypatch):
    store = tmp_path / "store"
    monkeypatch.setenv("EARSIFT_DECODE_TIMEOUT", "3")
    for name, signal_number in {"100.ogg": signal.SIGKILL, "700.ogg": signal.SIGSTOP}.items():
        path = input_directory / name
        content = path.read_bytes()
        path.unlink()  # so that the other hard links stay unchanged
        path.write_bytes(content + b"signal=%02d" % signal_number)
    shutil.copy(Path(__file__).with_name("signaling_decoder.py"), tmp_path / "sitecustomize.py")

    with start_local_cluster(2) as client:
        worker_pids = client.run(os.getpid)
        client.run(lambda: sys.path.insert(0, str(tmp_path)))  # decoders inherit their worker's path
        summary = earsift.classify(input_directory, store=store, client=client).summary
        assert client.run(os.getpid) == worker_pids
    assert summary["status"] == {"ok": FILE_COUNT - 2, "crashed": 1, "timeout": 1}
    failure_statuses = {os.path.basename(row["uri"]): row["status"] for row in summary["failures"]}
    assert failure_statuses == {"100.ogg": "crashed", "700.ogg": "timeout"}

    retry_summary = earsift.classify(input_directory, store=store, workers=1).summary
    assert (retry_summary["decoded"], retry_summary["classified"], retry_summary["items"]) == (
        2,
        2,
        FILE_COUNT,
    )
