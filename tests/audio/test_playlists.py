"""Crawled files must not make the decoder open other files or URLs."""

import contextlib
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import av
import pytest

import earsift
from earsift.audio.decode.outcome import DecodeError
from earsift.audio.decode.recording import RecordingDecoder
from tests.audio.synthetic import decode_outcome
from tests.sources.archive_builders import build_parquet, build_tar, build_warc, build_zip

PLAYLIST_TEMPLATES = {
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:5,\n{}\n#EXT-X-ENDLIST\n",
    "hls master": "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1000\n{}\n",
    "concat": "ffconcat version 1.0\nfile '{}'\n",
    "ram": "{}\n",
    "pls": "[playlist]\nFile1={}\n",
    "asx": '<asx version="3.0"><entry><ref href="{}"/></entry></asx>',
}


@pytest.fixture
def server():
    """Yield a URL on a loopback server, and the list of requests that the server receives."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

        def log_message(self, *_):
            requests.append(self.requestline)

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}/next.mp3", requests
        http_server.shutdown()


def test_unrestricted_ffmpeg_follows_playlist(server, monkeypatch):
    url, requests = server
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.suppress(av.FFmpegError):
        av.open(io.BytesIO(PLAYLIST_TEMPLATES["hls"].format(url).encode()), format="hls")
    assert requests


@pytest.mark.parametrize("format_name", PLAYLIST_TEMPLATES)
@pytest.mark.parametrize("tag", [b"", b"ID3\x03\0\0\0\0\0\x01\0"])
def test_decoder_ignores_playlist_references(format_name, tag, server, tmp_path, monkeypatch):
    url, requests = server
    fifo_path = tmp_path / "next.mp3"
    os.mkfifo(fifo_path)  # opening it would block, and the status would be timeout
    monkeypatch.setenv("EARSIFT_DECODE_TIMEOUT", "10")
    for target in (url, fifo_path, fifo_path.as_uri()):
        assert (
            decode_outcome(tag + PLAYLIST_TEMPLATES[format_name].format(target).encode()).status
            == "undecodable"
        )
    assert requests == []


def test_classify_ignores_playlist_references(server, tmp_path, monkeypatch):
    url, requests = server
    crawl = tmp_path / "crawl"
    fifo_path = crawl / "next.mp3"
    crawl.mkdir()
    os.mkfifo(fifo_path)  # listing skips a FIFO, and opening it would time out
    monkeypatch.chdir(crawl)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("EARSIFT_DECODE_TIMEOUT", "10")
    suffixes = {"hls": "m3u8", "hls master": "m3u8", "concat": "mp3"}
    playlists = [
        (f"{format_name} {index}.{suffixes.get(format_name, format_name)}", text.format(target).encode())
        for format_name, text in PLAYLIST_TEMPLATES.items()
        for index, target in enumerate((url, fifo_path, fifo_path.name))
    ]
    archives = {
        "a.tar": build_tar(playlists),
        "a.zip": build_zip(playlists),
        "a.warc": build_warc([(f"{url}/{name}", content) for name, content in playlists]),
        "a.parquet": build_parquet({"audio": [{"path": url, "bytes": content} for _, content in playlists]}),
    }
    for name, content in (*playlists, *archives.items()):
        (crawl / name).write_bytes(content)

    with ThreadPoolExecutor(1) as pool:  # a new thread has a new decoder, which starts in this directory
        summary = pool.submit(earsift.classify, crawl, workers=1).result().summary

    assert summary["status"] == {"undecodable": len(playlists) * (1 + len(archives))}
    assert requests == []


def test_concat_script_cannot_open_local_files(data_directory, monkeypatch):
    monkeypatch.chdir(data_directory / "awkward" / "cases")
    concat = PLAYLIST_TEMPLATES["concat"].format("rf64.wav").encode()
    with av.open(io.BytesIO(concat)) as unguarded:
        assert next(unguarded.decode(audio=0)).samples
    with pytest.raises(DecodeError, match="playlist"):
        next(RecordingDecoder(concat).decode_samples())
