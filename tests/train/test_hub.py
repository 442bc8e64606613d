"""Errors of the model hub, against a loopback mock."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from earsift import errors

pytest.importorskip("huggingface_hub")
pytest.importorskip("safetensors")

# The hub client reads HF_ENDPOINT on import, so it needs a new process. Its backoff is disabled.
SCRIPT = """
import json, sys, time
time.sleep = lambda duration_s: None
from earsift.commands.train.neural.pretrained import load_encoder
from earsift.errors import EarsiftError
results = {}
for name in sys.argv[1:]:
    try:
        load_encoder(name)
    except EarsiftError as error:
        results[name] = [type(error).__name__, str(error)]
print(json.dumps(results))
"""
EXPECTED_ERRORS = {
    "mock/status-503": errors.TransientError,
    "mock/status-429": errors.TransientError,
    "mock/disconnect": errors.TransientError,
    "mock/failed-download": errors.TransientError,
    "mock/status-404": errors.UsageError,
    "mock/status-401": errors.UsageError,
    "mock/status-403": errors.UsageError,
    "not a/valid/name": errors.UsageError,
}


class HubHandler(BaseHTTPRequestHandler):
    """Fails in the way that the requested model's name describes."""

    def do_HEAD(self):
        behavior = self.path.split("/")[2]
        if behavior == "failed-download":
            self.send_headers(200, {"ETag": '"abc"', "X-Repo-Commit": "0" * 40, "Content-Length": "2"})
        elif behavior.startswith("status-"):
            status = int(behavior.removeprefix("status-"))
            self.send_headers(status, {"X-Error-Code": "RepoNotFound"} if status == 404 else {})

    def do_GET(self):
        self.send_headers(502, {"Content-Length": "0"})

    def send_headers(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture(scope="module")
def errors_by_name(tmp_path_factory):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        environment["HF_HOME"] = str(tmp_path_factory.mktemp("hub"))
        environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
        command = [sys.executable, "-c", SCRIPT, *EXPECTED_ERRORS]
        process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        server.shutdown()
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize(("name", "expected_type"), EXPECTED_ERRORS.items())
def test_hub_error_type(errors_by_name, name, expected_type):
    actual_type, message = errors_by_name[name]
    assert actual_type == expected_type.__name__
    assert name in message
