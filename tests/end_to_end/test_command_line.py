import json
import os
import socket

import pytest
from click.testing import CliRunner

from earsift.cli.commands import earsift_command
from tests.support import run_earsift, write_tar

SLOW_IMPORTS = {"distributed", "sklearn", "librosa", "torch", "matplotlib", "pydantic"}


@pytest.mark.parametrize("command_name", ["", *earsift_command.commands])
def test_help_has_example(command_name):
    help_text = CliRunner().invoke(earsift_command, [*command_name.split(), "--help"]).output
    assert f"Example:\n    earsift {command_name}" in help_text


def test_single_file_prints_table_without_slow_imports(clips):
    process = run_earsift("classify", clips["speech"][0], env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    _, status, _, label, *_ = process.stdout.splitlines()[1].split()
    assert (status, label) == ("ok", "speech")
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "numpy" in imported_modules
    assert not imported_modules & SLOW_IMPORTS


def test_json_flag_prints_only_json(crawl, tmp_path):
    store = tmp_path / "store"
    summary = json.loads(run_earsift("classify", crawl, "--store", store, "--json").stdout)
    expected = {
        "items": 12,
        "decoded": 12,
        "classified": 12,
        "removed": 0,
        "skipped": 0,
        "status": {"ok": 12},
    }
    assert summary.items() >= expected.items()
    status = json.loads(run_earsift("status", store, "--json").stdout)
    assert status["current"] is None
    assert status["runs"][0]["counts"]["items"] == 12
    assert "classify: finished" in run_earsift("status", store).stdout


@pytest.mark.parametrize(
    ("command_line", "expected_name"),
    [
        ("classify missing", "missing"),
        ("classify empty", "/empty"),
        ("classify crawl --out rows.xlsx", ".parquet"),
        ("classify crawl --model empty.txt", "empty.txt"),
        ("classify crawl --listen 30 --segments", "listen"),
        ("classify crawl --wrokers 2", "--workers"),
        ("classify crawl --scheduler tls://127.0.0.1:{closed_port}", "certificates"),
        ("status crawl", "crawl"),
    ],
)
def test_usage_error_exits_2_with_one_line(crawl, tmp_path, command_line, expected_name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty.txt").touch()
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        arguments = command_line.format(closed_port=reserved_socket.getsockname()[1]).split()
        process = run_earsift(*arguments, cwd=tmp_path)
    assert process.returncode == 2
    assert process.stdout == ""
    assert len(process.stderr.splitlines()) == 1
    assert expected_name in process.stderr


def test_over_one_percent_unreadable_exits_1_and_writes_rows(clips, tmp_path):
    (tmp_path / "list.txt").write_text(f"{clips['music'][0]}\nmissing.mp3\n")
    process = run_earsift("classify", "--from-list", "list.txt", "--out", "rows.jsonl", cwd=tmp_path)
    assert process.returncode == 1
    assert "unreadable: missing.mp3" in process.stderr
    assert len((tmp_path / "rows.jsonl").read_text().splitlines()) == 2


def test_control_characters_in_names_are_escaped(clips, tmp_path):
    write_tar(tmp_path / "a.tar", {"\x1b[2J\u202e[red]<script>.mp3": clips["music"][0].read_bytes()})
    stdout = run_earsift("classify", tmp_path / "a.tar").stdout
    assert r"\x1b[2J\u202e[red]<script>.mp3" in stdout
    assert "\x1b" not in stdout


def test_url_signature_is_redacted_from_logs_and_run_record(s3_endpoint, tmp_path):
    signature = "DUMMYSIGNATURE"
    (tmp_path / "list.txt").write_text(f"{s3_endpoint}/no-bucket/a.mp3?X-Amz-Signature={signature}\n")
    process = run_earsift("classify", "--from-list", "list.txt", "--store", "store", "--json", cwd=tmp_path)
    (record_path,) = tmp_path.glob("store/runs/*/run.json")
    assert "no-bucket/a.mp3" in process.stderr
    assert signature not in process.stdout + process.stderr + record_path.read_text()
