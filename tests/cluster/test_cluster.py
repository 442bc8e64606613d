"""Start-up and shutdown of the local Dask cluster that `Runner` starts from a script."""

import subprocess
import sys

import psutil

SCRIPT = """
import os
from earsift.cluster.runner import Runner

print("started")
with Runner(2) as runner:
    runner.expect_work(float("inf"))
    print(runner.submit("pid", os.getpid).result() != os.getpid())
"""


def test_script_without_main_guard_runs_once(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120
    )
    assert result.stdout.split() == ["started", "True"]


def test_local_cluster_exits_with_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text(
        SCRIPT + "    import time; runner.submit('wait', time.sleep, 600).result()"
    )
    with subprocess.Popen([sys.executable, "-u", tmp_path / "script.py"], stdout=subprocess.PIPE) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"started\n", b"True\n"]
        children = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    assert len(children) >= 3
    survivors = psutil.wait_procs(children, timeout=60)[1]
    assert [child for child in survivors if child.status() != psutil.STATUS_ZOMBIE] == []
