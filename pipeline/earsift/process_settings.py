"""Start-up and tuning of processes that each use one core."""

import ctypes
import os
import subprocess
import sys

# With Dask's default thresholds, glibc returns every freed block to the kernel, so each NumPy temporary
# causes page faults.
_TRIM_THRESHOLD_BYTES = 64 << 20
_MMAP_THRESHOLD_BYTES = 16 << 20
_M_TRIM_THRESHOLD = -1  # from <malloc.h>
_M_MMAP_THRESHOLD = -3

SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": 1, "MKL_NUM_THREADS": 1, "OPENBLAS_NUM_THREADS": 1}
WORKER_ENVIRONMENT = {
    "MALLOC_TRIM_THRESHOLD_": _TRIM_THRESHOLD_BYTES,
    "MALLOC_MMAP_THRESHOLD_": _MMAP_THRESHOLD_BYTES,
} | SINGLE_THREAD_ENVIRONMENT


def start_child_process(
    module: str, descriptors: list[int], environment: dict[str, str], *arguments: str
) -> subprocess.Popen:
    """Run `python -m module`. The child inherits `descriptors`, and gets them before `arguments` in argv."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, descriptors), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=descriptors,
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        process_group=0,  # Ctrl-C reaches only the parent, which shuts its children down in order
    )


def tune_process() -> None:
    """Apply the settings of `WORKER_ENVIRONMENT` to the running process."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    if "CS_GNU_LIBC_VERSION" in os.confstr_names:  # other C libraries have no such thresholds
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
