"""The decoder's child process: reuse, recovery from crashes and timeouts, and memory use."""

import io
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import av
import numpy as np
import psutil
import pytest

from earsift.audio.decode.supervisor import get_decoder
from earsift.audio.features.frames import count_frames
from earsift.errors import UsageError
from tests.audio.synthetic import decode_outcome, encode_audio, encode_wav, make_noise

SHORT_WAV = encode_wav(make_noise(3))


@cache
def make_eleven_minute_wav():
    return encode_wav(np.resize((make_noise(1) * 128 + 128).astype(np.uint8), 670 * 16_000))


class CallbackFile(io.BytesIO):
    """A file that calls `on_read` at each read, while the child is decoding."""

    def __init__(self, content, on_read):
        super().__init__(content)
        self.on_read = on_read

    def read(self, size=-1):
        self.on_read()
        return super().read(size)


def list_decoder_pids():
    return {
        child.pid
        for child in psutil.Process().children()
        if child.status() != psutil.STATUS_ZOMBIE and "earsift.audio.decode.child" in child.cmdline()
    }


def restart_decoder():
    """Restart this thread's child process, and return its PID."""
    get_decoder().close()
    other_pids = list_decoder_pids()
    decode_outcome(b"")
    (pid,) = list_decoder_pids() - other_pids
    return pid


def get_decoder_pid():
    """Return the PID of this thread's child process, restarting it only if other threads have one too."""
    decode_outcome(b"")
    pids = list_decoder_pids()
    return pids.pop() if len(pids) == 1 else restart_decoder()


def make_signaling_file(pid, signal_number):
    return CallbackFile(SHORT_WAV, lambda: os.kill(pid, signal_number))


def wait_until_exited(process):
    for _ in range(3000):
        try:
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def test_child_is_reused():
    decode_outcome(b"")
    pids = list_decoder_pids()
    statuses = [decode_outcome(data).status for data in (SHORT_WAV, b"junk", b"", SHORT_WAV)]
    assert statuses == ["ok", "undecodable", "undecodable", "ok"]
    assert list_decoder_pids() == pids


def test_long_recording_yields_frame_blocks():
    *frame_blocks, outcome = get_decoder().decode(make_eleven_minute_wav())
    assert [len(frame_block) for frame_block in frame_blocks] == [60_000, count_frames(670 * 16_000) - 60_000]
    assert outcome.duration_s == pytest.approx(670)


def test_batch_matches_single_decodes():
    batch = [SHORT_WAV, b"junk", encode_wav(make_noise(1)), make_eleven_minute_wav()]
    *short, long = get_decoder().decode_batch([(data, "") for data in batch])
    assert long == []
    for data, (*frame_blocks, outcome) in zip(batch, short, strict=False):
        *expected, expected_outcome = get_decoder().decode(data)
        assert (outcome, [frame_block.tobytes() for frame_block in frame_blocks]) == (
            expected_outcome,
            [frame_block.tobytes() for frame_block in expected],
        )


def test_crash_fails_one_recording():
    outcome = decode_outcome(make_signaling_file(get_decoder_pid(), signal.SIGSEGV))
    assert outcome.status == "crashed"
    assert "signal 11" in outcome.error
    assert decode_outcome(SHORT_WAV).status == "ok"


@pytest.mark.parametrize("phase", ["reading", "receiving"])
def test_hang_fails_one_recording(monkeypatch, phase):
    pid = get_decoder_pid()
    with monkeypatch.context() as patch:
        patch.setenv("EARSIFT_DECODE_TIMEOUT", "0.3")
        if phase == "receiving":
            os.kill(pid, signal.SIGSTOP)
        outcome = decode_outcome(
            make_signaling_file(pid, signal.SIGSTOP) if phase == "reading" else SHORT_WAV * 8
        )
    assert outcome.status == "timeout"
    assert "0.3 s" in outcome.error
    assert not psutil.pid_exists(pid)
    assert decode_outcome(SHORT_WAV).status == "ok"


def test_timeout_excludes_read_time(monkeypatch):
    monkeypatch.setenv("EARSIFT_DECODE_TIMEOUT", "1")
    delays_s = iter([1.2])
    assert decode_outcome(CallbackFile(SHORT_WAV, lambda: time.sleep(next(delays_s, 0)))).status == "ok"


@pytest.mark.parametrize("wait_for_exit", [True, False])
def test_idle_child_is_restarted(wait_for_exit):
    child = psutil.Process(get_decoder_pid())
    child.kill()
    assert not wait_for_exit or wait_until_exited(child)
    assert decode_outcome(SHORT_WAV).status == "ok"


@pytest.mark.parametrize("error", [ConnectionResetError, TimeoutError, KeyboardInterrupt])
def test_read_error_propagates(error):
    def raise_error():
        raise error

    with pytest.raises(error):
        decode_outcome(CallbackFile(SHORT_WAV, raise_error))
    assert decode_outcome(SHORT_WAV).status == "ok"


def test_abandoned_iterator_keeps_decoder_usable():
    unfinished = get_decoder().decode(make_eleven_minute_wav())
    next(unfinished)
    assert decode_outcome(SHORT_WAV).duration_s == 3
    pids = list_decoder_pids()
    unfinished.close()
    assert list_decoder_pids() == pids


def test_each_thread_has_separate_child():
    decode_outcome(b"")
    pids = list_decoder_pids()
    with ThreadPoolExecutor(1) as pool:
        status = pool.submit(decode_outcome, SHORT_WAV).result().status
        assert len(list_decoder_pids() - pids) == 1
    assert status == "ok"


@pytest.mark.skipif(sys.platform != "linux", reason="PR_SET_PDEATHSIG is specific to Linux")
def test_child_ignores_sigint_and_exits_with_parent():
    script = """
import os, signal, sys, psutil
from earsift.audio.decode.supervisor import get_decoder
list(get_decoder().decode(b"junk"))
(before,) = psutil.Process().children()
signal.signal(signal.SIGINT, lambda *_: None)
os.killpg(0, signal.SIGINT)
list(get_decoder().decode(b"junk"))
(after,) = psutil.Process().children()
print(before.pid, after.pid, *sorted({"av", "scipy"} & sys.modules.keys()), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes, start_new_session=True) as parent:
        before, after = parent.stdout.readline().split()
        child = psutil.Process(int(after))
        child.suspend()
        parent.kill()
    assert before == after
    assert wait_until_exited(child)


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_invalid_timeout_raises(monkeypatch, value):
    monkeypatch.setenv("EARSIFT_DECODE_TIMEOUT", value)
    with pytest.raises(UsageError, match="EARSIFT_DECODE_TIMEOUT"):
        decode_outcome(SHORT_WAV)


def test_user_glibc_tunables_are_kept(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.arena_max=3")
    environment = Path(f"/proc/{restart_decoder()}/environ").read_bytes()
    get_decoder().close()
    assert b"glibc.malloc.arena_max=3" in environment
    assert b"glibc.malloc.mxfast=0" in environment


def test_child_memory_is_bounded():
    with (
        av.open(io.BytesIO(encode_audio(make_noise(1), "mp4", "aac"))) as short,
        av.open(file := io.BytesIO(), "w", "mp4") as long,
    ):
        stream = long.add_stream_from_template(short.streams.audio[0])
        content = bytes([*short.demux()][5])
        for index in range(100_000):
            packet = av.Packet(content)
            packet.stream = stream
            packet.time_base = short.streams.audio[0].time_base
            packet.pts = packet.dts = 1024 * index
            long.mux(packet)
    child = psutil.Process(restart_decoder())
    sizes = []
    for _ in range(30):
        assert get_decoder().decode_excerpts(file, [0.5], 1, 30)[1].status == "ok"
        sizes.append(child.memory_info().rss)
    assert max(sizes) - sizes[2] < 20 << 20


def test_kernels_compile_at_startup(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    restart_decoder()  # sends an empty request, which calls no Numba kernel
    assert list(tmp_path.rglob("*.nbc"))
    get_decoder().close()
