"""Secrets are passed in every argument that takes a URL, and must not appear in any output."""

import gzip
import io
import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from warcio.warcwriter import WARCWriter

import earsift
from earsift.store.models import locate
from tests.servers import FileServer
from tests.support import read_store_rows, run_earsift, write_tar

SECRET = "hush"  # the signatures in the 0.2.0 fixture store contain this string


def make_signature(run_number):
    return f"X-Amz-Date={run_number}&X-Amz-Security-Token={SECRET}&X-Amz-Signature={SECRET}{run_number}"


def read_content(path):
    if path.suffix == ".parquet":
        table = pq.read_table(path)
        return repr([table.schema.metadata, table.to_pylist()]).encode()
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def find_leaking_directories(directory):
    return {
        path.parent.name
        for path in directory.rglob("*")
        if path.is_file() and SECRET.encode() in read_content(path)
    }


@pytest.fixture
def site(clips, tmp_path):
    with FileServer() as site:
        site.files = {
            f"/{label}{index}.ogg": clips[label][index].read_bytes()
            for label in ("speech", "music")
            for index in range(3)
        }
        write_tar(tmp_path / "a.tar", {"a.mp3": site.files["/speech0.ogg"]})
        warc = io.BytesIO()
        writer = WARCWriter(warc, gzip=False)
        for number in range(2):
            uri = f"https://ann:{SECRET}/x@example.org/a.mp3?sig={SECRET}{number}"
            payload = io.BytesIO(site.files[f"/music{number}.ogg"])
            writer.write_record(writer.create_warc_record(uri, "resource", payload))
        site.files |= {"/a.tar": (tmp_path / "a.tar").read_bytes(), "/a.warc": warc.getvalue()}
        yield site


def test_outputs_have_no_secrets_and_ignore_resigning(site, tmp_path):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    audio_paths = list(site.files)
    command_outputs = []
    url_with_login = site.url.replace("//", f"//ann:{SECRET}@")
    site.files["/content.model"] = Path(locate("content")).read_bytes()

    def run_command(*arguments, exit_code=0):
        process = run_earsift(*arguments, "--json", "--verbose", cwd=output_directory)
        command_outputs.append(process.stdout + process.stderr)
        assert process.returncode == exit_code, command_outputs[-1]
        return process.stdout and json.loads(process.stdout)

    def classify_with_signature(run_number):
        signature = make_signature(run_number)
        site.required_token = signature
        lines = [f"{site.url}{path}?{signature}" for path in [*audio_paths[1:], "/gone.mp3"]]
        lines[0] = lines[0].replace("//", f"//ann:{SECRET}#/@")
        site.files["/list.txt"] = "\n".join(lines).encode()
        inputs = [
            f"{site.url}{audio_paths[0]}?{signature}",
            "--from-list",
            f"{site.url}/list.txt?{signature}",
        ]
        model = f"{url_with_login}/content.model?{signature}"
        return run_command(
            "classify",
            *inputs,
            "--model",
            model,
            "--segments",
            "--store",
            "store",
            "--out",
            "a.csv",
            exit_code=1,
        )

    assert classify_with_signature(1)["status"] == {"ok": 9, "unreadable": 1}
    first_rows = read_store_rows(output_directory / "store")
    second_summary = classify_with_signature(2)
    assert (second_summary["decoded"], second_summary["removed"]) == (0, 0)
    assert read_store_rows(output_directory / "store") == first_rows

    # These exports download the audio_paths again, using the latest signature in the catalog.
    # They exit 1 because gone.mp3 left the classify run incomplete.
    for export_format, name in {
        "webdataset": "shards",
        "lhotse": "cuts.jsonl.gz",
        "nemo": "nemo.json",
    }.items():
        assert (
            run_command("export", "store", "--format", export_format, "--out", name, exit_code=1)["rows"] == 9
        )
    run_command("report", "store")
    assert "no excerpt" not in command_outputs[-1]
    run_command("export", "store", "--format", "audacity", "--out", "tracks", exit_code=1)
    run_command("export", "store", "--out", "all.parquet")

    rows = [
        f"{site.url}{path}?{make_signature(2)},{path[1:-5]}" for path in [*audio_paths[:6], "/music9.ogg"]
    ]
    site.files["/labels.csv"] = "\n".join(["path,label", *rows]).encode()
    labels = f"{site.url}/labels.csv?{make_signature(2)}"
    training_summary = run_command(
        "train", labels, "--method", "gmm", "--set", "components=1", "--store", "store", "--out", "a.model"
    )
    assert training_summary["data"]["recordings"] == 6
    assert (
        run_command("evaluate", labels, "--model", "a.model", "--by", "uri", "--report", "scores.html")[
            "items"
        ]
        == 6
    )
    run_command("prune", "store", "--forget", f"{site.url}/a.tar?{make_signature(3)}")

    missing_url = f"{site.url}/gone?{make_signature(2)}".replace("//", f"//ann:{SECRET}/x@")
    for arguments in (
        ["classify", missing_url],
        ["classify", "--from-list", missing_url],
        ["classify", "a.csv", "--model", f"{url_with_login}/gone.model?{make_signature(2)}"],
        ["classify", "a.csv", "--out", f"{url_with_login}/a.txt?{make_signature(2)}"],
        ["classify", "a.csv", "--scheduler", f"tls://ann:{SECRET}@127.0.0.1:1"],
        ["train", missing_url, "--out", "b.model"],
        ["train", labels, "--out", "b.model", "--extend", f"{url_with_login}/gone.model?{make_signature(2)}"],
        ["status", f"{url_with_login}/store"],
        ["prune", "store", "--forget", missing_url],
    ):
        run_command(*arguments, exit_code=2)
    run_command("status", "store", "--runs", "20")

    assert [text for text in command_outputs if SECRET in text] == []
    assert find_leaking_directories(output_directory) == {"catalog"}


def test_token_only_urls_deduplicated_by_content(site, tmp_path):
    speech = site.files["/speech0.ogg"]
    music = site.files["/music0.ogg"]
    site.files = {"/a.ogg?token=1": speech, "/a.ogg?token=2": music, "/b.ogg": speech}
    paths = ["/a.ogg?token=1", "/a.ogg?token=2", "/b.ogg?token=1", "/b.ogg?token=2"]
    (tmp_path / "list.txt").write_text("\n".join(site.url + path for path in paths))
    for inputs, row_count in (
        ({"from_list": tmp_path / "list.txt"}, 3),
        ({"inputs": [site.url + path for path in paths[:2]]}, 2),
    ):
        rows = earsift.classify(**inputs).rows.to_pylist()
        assert (len({row["id"] for row in rows}), {row["bytes"] for row in rows}) == (
            row_count,
            {len(speech), len(music)},
        )


def test_format_1_store_redacted_without_row_loss(data_directory, tmp_path):
    """Version 0.2.0 wrote the store from signed URLs, one listed twice, and a WARC with signed members."""
    store = shutil.copytree(data_directory / "release-0.2.0/signed-store", tmp_path / "out/store")
    assert find_leaking_directories(store) == {"catalog", "results", "segments"}
    earsift.export(store, out=tmp_path / "before/rows.csv", segments=True)
    assert find_leaking_directories(tmp_path / "before") == set()

    expected_labels = {(row["digest"], row["content"]) for row in read_store_rows(store)}
    earsift.prune(store)
    assert find_leaking_directories(store) == {"catalog"}
    rows = read_store_rows(store)
    assert {(row["digest"], row["content"]) for row in rows} == expected_labels
    assert len({row["id"] for row in rows}) == len(rows) == 5
    assert {row["id"] for row in read_store_rows(store, "segments")} == {row["id"] for row in rows}
