"""X-Robots-Tag, live and in WARC records."""

import gzip

import pyarrow.parquet as pq
import pytest

import earsift
from earsift.errors import EarsiftError
from earsift.sources.fetch import fetch_members
from earsift.storage.robots import DIRECTIVES_VARIABLE
from tests.audio.synthetic import encode_wav, make_noise
from tests.servers import ERROR_PAGE_HTML, FileServer
from tests.sources.archive_builders import build_tar, build_warc, read_archive

NOAI = [("X-Robots-Tag", "noai")]


class TaggedFileServer(FileServer):
    """Adds `headers[path]` to each response, and records the paths of requests for a whole file."""

    def __init__(self):
        super().__init__()
        self.headers = {}
        self.downloads = []

    def build_response(self, request, body):
        status, headers, content = super().build_response(request, body)
        if request.byte_range != (0, 1):
            self.downloads.append(request.path)
        return status, headers | dict(self.headers.get(request.path, ())), content


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv(DIRECTIVES_VARIABLE, raising=False)
    with TaggedFileServer() as server:
        yield server


def classify_statuses(inputs, store, **options):
    result = earsift.classify(inputs, store=store, workers=1, **options)
    assert result.complete
    return result.summary["status"]


@pytest.mark.parametrize(
    ("values", "is_disallowed"),
    [
        (["noai"], True),
        (["NoFollow,NOINDEX"], True),
        (["noimageai"], True),
        (["noimageindex"], True),
        (["none"], True),
        (["nofollow", "otherbot: noarchive", "noai"], True),
        (["EarSift: noarchive, noai"], True),
        (["otherbot: nofollow, earsift: noindex"], True),
        (["noindex, unavailable_after: 25 Jun 2010 15:00:00 PST"], True),
        (["unavailable_after: Friday, 25-Jun-10 15:00:00 PST, noai"], True),
        (["max-snippet: 20, noai"], True),
        (["otherbot: nofollow, noindex"], False),
        (["max-image-preview: none"], False),
        (["all, noarchive, noindexifembedded", ""], False),
    ],
)
def test_directives_apply_equally_live_and_in_warc(values, is_disallowed, http_server, write_input, mp3):
    headers = [("x-ROBOTS-tag", value) for value in values]

    def handle_request(request):
        request.send_response(200)
        for name, value in [*headers, ("Content-Length", len(mp3))]:
            request.send_header(name, value)
        request.end_headers()
        request.wfile.write(mp3)

    http_server.pages["/a"] = handle_request
    url = f"{http_server.url}/a"
    archive = write_input("a.warc", build_warc([(url, mp3)], headers=headers))
    members = [member for _, member in fetch_members([(url, None, 0), (archive, url, 0)], {})]
    expected = ("disallowed", None) if is_disallowed else (None, mp3)
    assert [(member.status, member.data) for member in members] == [expected] * 2


@pytest.mark.parametrize(("directives", "expected"), [("", None), ("noai", None), ("NoIndex", "disallowed")])
def test_environment_variable_selects_directives(directives, expected, write_input, mp3, monkeypatch):
    monkeypatch.setenv(DIRECTIVES_VARIABLE, directives)
    [(member, _)], _ = read_archive(
        write_input("a.warc", build_warc([("http://a/a.mp3", mp3)], headers=[("X-Robots-Tag", "none")]))
    )
    assert member.status == expected


def test_record_directive_covers_inner_members_and_adds_no_other_rows(write_input, mp3):
    records = [
        ("http://a/in.tar", build_tar([("a.mp3", mp3)])),
        ("http://a/map.xml.gz", gzip.compress(ERROR_PAGE_HTML)),
    ]
    members, _ = read_archive(
        write_input("a.warc", build_warc([*records, ("http://a/", ERROR_PAGE_HTML)], headers=NOAI))
    )
    assert [(member.status, data) for member, data in members] == [
        ("disallowed", None),
        *[("skipped", None)] * 2,
    ]


@pytest.mark.parametrize("is_minimal", [False, True])
@pytest.mark.parametrize("path", ["/a.wav", "/a.tar"])
def test_rerun_follows_header_of_unchanged_file(path, is_minimal, server, tmp_path):
    audio = encode_wav(make_noise(1))
    server.files[path] = build_tar([("a.wav", audio)]) if path == "/a.tar" else audio
    server.is_minimal = is_minimal
    for headers, expected in [([], "ok"), (NOAI, "disallowed"), (NOAI, "disallowed"), ([], "ok")]:
        server.headers[path] = headers
        assert classify_statuses(server.url + path, tmp_path / "store") == {expected: 1}


def test_replaced_warc_disallows_ok_rows_until_overridden(write_input, tmp_path, monkeypatch):
    records = [("http://a/a.wav", encode_wav(make_noise(1)))]
    store = tmp_path / "store"
    assert classify_statuses(write_input("a.warc", build_warc(records)), store) == {"ok": 1}
    archive = write_input("a.warc", build_warc(records, headers=NOAI))
    assert classify_statuses(archive, store) == {"disallowed": 1}
    monkeypatch.setenv(DIRECTIVES_VARIABLE, "")
    assert classify_statuses(archive, store, retry_failed=True) == {"ok": 1}


def test_error_page_with_noindex_keeps_ok_row(server, tmp_path):
    server.files["/a.wav"] = encode_wav(make_noise(1))
    url = f"{server.url}/a.wav"
    classify_statuses(url, tmp_path / "store")
    server.files["/a.wav"] = ERROR_PAGE_HTML
    server.headers["/a.wav"] = [("X-Robots-Tag", "noindex")]
    assert earsift.classify(url, store=tmp_path / "store", workers=1).summary["status"] == {"ok": 1}


def test_export_omits_audio_disallowed_after_classification(server, tmp_path):
    audio = [encode_wav(make_noise(seconds)) for seconds in (1, 1.1, 1.2)]
    server.files = {"/a.wav": audio[0], "/b.wav": audio[1], "/c.tar": build_tar([("c.wav", audio[2])])}
    store = tmp_path / "store"
    assert classify_statuses([server.url + path for path in server.files], store) == {"ok": 3}
    server.headers = {"/b.wav": [*NOAI, ("Content-Type", "audio/wav")], "/c.tar": NOAI}
    server.downloads.clear()
    earsift.export(store, format="audiofolder", out=tmp_path / "out", workers=1)
    assert pq.read_table(tmp_path / "out/metadata.parquet")["uri"].to_pylist() == [f"{server.url}/a.wav"]
    assert "/b.wav" not in server.downloads


def test_train_does_not_reuse_frames_cached_under_an_override(write_input, tmp_path, monkeypatch):
    records = [(f"http://a/{index}.wav", encode_wav(make_noise(1 + index / 10))) for index in range(12)]
    write_input("a.warc", build_warc(records, headers=NOAI))
    rows = [f"a.warc,{url},{'xy'[index % 2]}" for index, (url, _) in enumerate(records)]
    labels = write_input("labels.csv", "\n".join(["path,member,label", *rows]))
    options = {"method": "gmm", "store": tmp_path / "store", "out": tmp_path / "a.model", "workers": 1}
    with monkeypatch.context() as override:
        override.setenv(DIRECTIVES_VARIABLE, "")
        earsift.train(labels, **options)
    with pytest.raises(EarsiftError, match="X-Robots-Tag"):
        earsift.train(labels, **options)
