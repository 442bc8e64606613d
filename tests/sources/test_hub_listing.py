"""hf:// inputs, against a loopback mock of the Hugging Face Hub."""

import hashlib
import json
from urllib.parse import unquote

import fsspec
import pytest

from earsift import storage
from earsift.sources.loose import read_files
from tests.servers import FileServer
from tests.sources.listings import list_rows

ROOT = "hf://datasets/owner/audio"


class MockHubServer(FileServer):
    is_created = False

    def build_response(self, request, body):
        path = request.path.partition("?")[0]
        if not self.is_created:
            return 404, {"X-Error-Code": "RepoNotFound", "Content-Length": 0}, b""
        if "/resolve/" in path:
            request.path = path.rpartition("/")[2]
            return super().build_response(request, body)
        result = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha256(data).hexdigest()}
            for name, data in self.files.items()
            if "/tree/" in path or name in unquote(body.decode())
        ]
        content = json.dumps(result if "/tree/" in path or body else {"id": "owner/audio"}).encode()
        return 200, {"Content-Type": "application/json", "Content-Length": len(content)}, content


@pytest.fixture
def hub(monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    with MockHubServer() as server:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": server.url, "token": False})
        yield server


def test_changes_are_detected_within_one_process(hub, mp3):
    assert not storage.exists(f"{ROOT}/a.mp3")
    hub.is_created = True
    for files in ({"a.mp3": mp3[:9000], "b.mp3": mp3}, {"a.mp3": mp3, "c.mp3": mp3}):
        hub.files = files
        assert storage.read_bytes(f"{ROOT}/a.mp3") == files["a.mp3"]
        entries = [(row["uri"], row["size"], row["version"]) for row in list_rows(ROOT)]
        assert [storage.stat_file(uri).version for uri, _, _ in entries] == [
            version for _, _, version in entries
        ]
        assert {member.name: member.data for member in read_files(entries)} == files
