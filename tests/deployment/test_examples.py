"""Tests of the examples in cluster/ that need no Kubernetes, systemd or Slurm installation."""

import argparse
import configparser
import os
import runpy
import shutil
import socket
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from distributed import Client

import earsift
from earsift.jobs.job import read_job

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "cluster"
LEASE_DURATION_S = 60


@pytest.fixture
def install_script(tmp_path, monkeypatch):
    """Return a function that installs a shell script on the PATH."""
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    monkeypatch.setenv("PATH", str(bin_directory), prepend=os.pathsep)

    def install(name, script):
        (bin_directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (bin_directory / name).chmod(0o755)

    return install


def test_cronjob_retry_policy_and_deadline():
    cronjob = yaml.safe_load((EXAMPLES_DIRECTORY / "kubernetes" / "nightly.yaml").read_text())
    job_spec = cronjob["spec"]["jobTemplate"]["spec"]
    # The Kubernetes backoff starts at 10 s and doubles up to 6 minutes.
    total_backoff_s = sum(min(360, 10 * 2**retry) for retry in range(job_spec["backoffLimit"]))
    assert total_backoff_s > 5 * LEASE_DURATION_S
    assert job_spec["activeDeadlineSeconds"] < 24 * 3600
    rules = job_spec["podFailurePolicy"]["rules"]
    permanent_exit_codes = [rule["onExitCodes"] for rule in rules if rule["action"] == "FailJob"]
    assert permanent_exit_codes == [{"operator": "In", "values": [2]}]


def test_systemd_service_state_directory_and_retry_policy(tmp_path):
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(EXAMPLES_DIRECTORY / "systemd" / "earsift-nightly.service")
    service = unit["Service"]
    job_path = tmp_path / service["ExecStart"].split()[-1].lstrip("/")
    earsift.init(job_path.parent)
    job = read_job(job_path)
    for output_path in (job.store, job.steps["report"]["out"]):
        assert Path(output_path).is_relative_to(tmp_path / "var/lib" / service["StateDirectory"])
    assert service["Restart"] == "on-failure"
    assert service["RestartPreventExitStatus"] == "2"
    assert int(unit["Unit"]["StartLimitBurst"]) > 1


def test_certificates_from_openssl_1_pass_strict_handshake(install_script, tmp_path):
    # The wrapper rejects `req -CA`, which OpenSSL 1 lacks.
    install_script(
        "openssl", f'case "$*" in req*" -CA "*) exit 1;; esac; exec {shutil.which("openssl")} "$@"'
    )
    tls_directory = tmp_path / "tls"
    environment = os.environ | {"EARSIFT_TLS": str(tls_directory)}
    subprocess.run(["sh", EXAMPLES_DIRECTORY / "node.sh", "certificates"], env=environment, check=True)
    assert sorted(os.listdir(tls_directory)) == ["ca.crt", "tls.crt", "tls.key"]

    def exchange_byte(plain_socket, protocol):
        context = ssl.SSLContext(protocol)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_STRICT  # the default since Python 3.13
        context.load_verify_locations(tls_directory / "ca.crt")
        context.load_cert_chain(tls_directory / "tls.crt", tls_directory / "tls.key")
        with context.wrap_socket(plain_socket, server_side=protocol == ssl.PROTOCOL_TLS_SERVER) as tls_socket:
            tls_socket.sendall(b"!")
            return tls_socket.recv(1)

    with ThreadPoolExecutor(2) as pool:
        protocols = (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)
        assert list(pool.map(exchange_byte, socket.socketpair(), protocols)) == [b"!", b"!"]


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    """Load cluster/slurm.py with a temporary home directory."""
    pytest.importorskip("dask_jobqueue")
    monkeypatch.setenv("HOME", str(tmp_path))
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES_DIRECTORY / "slurm.py")))


def test_parse_walltime_formats(slurm):
    expected_seconds = {
        "90": 5400,
        "90:30": 5430,
        "08:00:00": 28_800,
        "2-12": 216_000,
        "1-00:30": 88_200,
        "1-00:00:30": 86_430,
    }
    assert {walltime: slurm.parse_walltime(walltime) for walltime in expected_seconds} == expected_seconds


def test_slurm_job_is_replaced_after_workers_exit(slurm, install_script, tmp_path):
    log_path = tmp_path / "submitted"
    install_script(
        "sbatch", f'bash -c "$(cat "$1")" >/dev/null 2>&1 & echo $! >>{log_path}; echo Submitted batch job $!'
    )
    install_script("scancel", 'kill "$1" 2>/dev/null; true')
    options = argparse.Namespace(cores=2, queue=None, walltime=600, interface="lo")
    with (
        slurm.create_cluster(options) as cluster,
        slurm.maintain_jobs(cluster, 1, poll_interval_s=0.1),
        Client(cluster, set_as_default=False) as client,
    ):
        assert "--lifetime 540s" in cluster.job_script()
        client.wait_for_workers(2, timeout=120)
        time.sleep(1)  # at least one poll must observe the workers
        original_workers = set(client.nthreads())
        client.retire_workers(list(original_workers), close_workers=True)  # simulates the end of --lifetime
        client.wait_for_workers(2, timeout=120)
        assert original_workers.isdisjoint(client.nthreads())
    assert len(log_path.read_text().split()) == 2
